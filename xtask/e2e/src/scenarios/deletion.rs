//! Whatever is deleted goes, or says what it waits for.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, Setup, World, mentions};
use crate::kinds::{
    CLAIM, CLASS, MUTATING_WEBHOOKS, NAMESPACE, POD, POLICY, POLICY_BINDING, VALIDATING_WEBHOOKS,
};
use crate::object::Object;
use crate::scenario;

/// For one scenario, which leaves the cluster of no use to another.
const DOOMED: Setup = Setup { name: "doomed", values: &[], kubevirt: false, dra: "stock" };

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_deleted_namespace_frees_all_that_it_held),
        scenario!(a_deleted_claim_or_class_waits_for_its_users),
        scenario!(what_is_left_after_an_uninstall_can_be_deleted).on(&DOOMED).local(),
    ]
}

async fn a_deleted_namespace_frees_all_that_it_held(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    w.hold("idle", 1, "n1").await?;
    w.hold("used", 1, "n1").await?;
    // A VirtualMachine's finalizer would cost the namespace controller one more pass over all kinds.
    w.create(w.vmi("vm").using("used")).await?;
    w.create(w.raw_pod("raw", 1)).await?;
    w.vm_runs("vm", "n1").await?;
    w.pod_runs("raw", "n1").await?;
    for pod in ["gated", "given-up"] {
        w.create(w.raw_pod(pod, 1)).await?;
        w.pod_waits(pod, "Capacity", &[]).await?;
    }
    w.delete(&w.key(POD, "given-up")).await?;
    w.gone(&w.key(POD, "given-up")).await?;
    w.gone(&w.key(CLAIM, "given-up-gpu-0")).await?;

    let namespace = &NAMESPACE.key("", &w.namespace);
    w.delete(namespace).await?;
    w.free(3).await?;
    w.gone(namespace).await
}

async fn a_deleted_claim_or_class_waits_for_its_users(w: &World) -> Result<()> {
    let (claim, class) = (&w.key(CLAIM, "used"), &w.key(CLASS, "gpu"));
    w.offer(&[("n1", 1)]).await?;
    w.hold("used", 1, "n1").await?;
    w.create(w.vm("vm").using("used")).await?;
    let vmi = w.vm_runs("vm", "n1").await?;
    w.create(w.claim("waiting", 1)).await?;
    w.claim_waits("waiting", "Capacity", &[]).await?;

    w.delete(claim).await?;
    w.delete(class).await?;
    w.claim_waits("waiting", "ClassDeleted", &[&class.name]).await?;
    w.refused(w.claim("new", 1), &[&class.name, "delet"]).await?;
    let held = w.claim_is("used", "Attached", "n1").await?;
    ensure!(held.is_deleting() && held.at("/status/attachedTo/vmi") == "vm", "the claim is {held}");
    ensure!(w.get(class).await?.is_deleting(), "the class did not wait for its claim");
    ensure!(w.vm_runs("vm", "n1").await?.uid() == vmi.uid(), "the VM was restarted");

    w.stop_vm("vm").await?;
    w.gone(claim).await?;
    w.gone(class).await?;
    w.claim_waits("waiting", "ClassNotFound", &[&class.name]).await.map(drop)
}

/// Helm takes the services, hooks and policies away, and keeps the CRDs with all their objects.
async fn what_is_left_after_an_uninstall_can_be_deleted(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("idle", 1, "n1").await?;
    w.hold("used", 1, "n1").await?;
    w.create(w.pod("running").using("used")).await?;
    w.pod_runs("running", "n1").await?;
    w.create(w.raw_pod("gated", 1)).await?;
    w.pod_waits("gated", "Capacity", &[]).await?;

    for kind in [MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS, POLICY_BINDING, POLICY] {
        for object in w.client.list(kind, "").await? {
            w.delete(&object.key(kind)).await?;
        }
    }
    w.local()?.stop("webhook").await?;
    w.local()?.stop("controller").await?;
    w.admitted(w.raw_pod("new", 1), &[]).await?;
    w.create(w.raw_pod("new", 1)).await?;
    w.pod_runs("new", "n1").await?;
    w.pod_runs("running", "n1").await?;

    // Only the claim that was in use is left, and the namespace names its finalizer.
    let namespace = &NAMESPACE.key("", &w.namespace);
    w.delete(namespace).await?;
    let explains = |namespace: &Value| {
        let message = namespace.condition("NamespaceFinalizersRemaining").text("/message");
        mentions(message, &["gpu.cozystack.io/claim-protection in 1 "])
    };
    w.until(namespace, "waiting for one claim", explains).await?;
    let class = w.key(CLASS, "gpu");
    w.delete(&class).await?;
    for key in [w.key(CLAIM, "used"), class] {
        w.patch(&key, json!({"metadata": {"finalizers": null}})).await?;
        w.gone(&key).await?;
    }
    w.gone(namespace).await
}
