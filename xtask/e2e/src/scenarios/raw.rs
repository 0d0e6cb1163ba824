//! Pods and VMs that ask for a resource name and have no claim.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{BARE, Build, STRICT, Scenario, World, is_gated};
use crate::kinds::{CLAIM, CLASS, NODE, POD};
use crate::object::Object;
use crate::scenario;
use crate::simulator::kubevirt::{self, launcher};

const ANNOTATION: &str = "gpu.cozystack.io/claims";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(raw_requests_are_booked),
        scenario!(a_migration_target_needs_units_of_its_own),
        scenario!(raw_pods_reach_nodes_that_no_class_selects),
        scenario!(exempt_namespaces_and_ignored_names_pass_untouched),
        scenario!(a_class_outside_the_prefixes_is_unguarded),
        scenario!(raw_requests_can_be_forbidden).on(&STRICT),
        scenario!(raw_requests_can_be_allowed).on(&BARE),
    ]
}

async fn raw_requests_are_booked(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 3)]).await?;
    w.hold("idle", 2, "n1").await?;
    w.create(w.raw_pod("pod", 2)).await?;
    w.create(w.vm("vm").asking(&w.resource(), 1)).await?;
    w.pod_runs("pod", "n2").await?;
    w.vm_runs("vm", "n2").await?;
    let claim = w.claim_is("pod-gpu-0", "Attached", "n2").await?;
    ensure!(claim.at("/status/heldCount") == 2, "the pod's claim is {claim}");
    w.claim_is("vm-gpu-0", "Attached", "n2").await?;
    w.free(0).await?;

    w.delete(&w.key(POD, "pod")).await?;
    w.stop_vm("vm").await?;
    w.gone(&w.key(CLAIM, "pod-gpu-0")).await?;
    w.gone(&w.key(CLAIM, "vm-gpu-0")).await?;
    w.free(3).await
}

async fn a_migration_target_needs_units_of_its_own(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.vm("vm").using("a")).await?;
    let vmi = w.vm_runs("vm", "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    let idle = w.hold("idle", 1, "n2").await?;
    let target = launcher::render(&vmi, &Value::Null)
        .labelled(json!({"kubevirt.io/migrationJobUID": "f1b0", "app": "target"}));
    w.acting_as(kubevirt::USER)?.create(target).await?;
    w.pod_waits("target", "Capacity", &[]).await?;
    w.delete(&idle.key(CLAIM)).await?;
    w.pod_runs("target", "n2").await?;
    w.free(0).await?;
    w.claim_is("a", "Attached", "n1").await.map(drop)
}

async fn raw_pods_reach_nodes_that_no_class_selects(w: &World) -> Result<()> {
    let pool = |name: &str| json!({"pool": name});
    w.create(w.class("gpu").spec(json!({"nodeSelector": pool("reserved")}))).await?;
    w.add_node(w.node("n1", 1).labelled(pool("reserved"))).await?;
    w.add_node(w.node("n2", 1).labelled(pool("open"))).await?;
    w.free(1).await?;
    w.create(w.raw_pod("open", 1).spec(json!({"nodeSelector": pool("open")}))).await?;
    let pod = w.pod_runs("open", "n2").await?;
    let pin = pod.annotation("gpu.cozystack.io/node");
    ensure!(pin == Some(&w.name("n2")), "it is pinned to {pin:?}");

    // Once no class has the name, a pod that waits is the scheduler's again.
    w.set_allocatable("n1", 0).await?;
    w.free(0).await?;
    w.create(w.raw_pod("waiting", 1).spec(json!({"nodeSelector": pool("reserved")}))).await?;
    w.pod_waits("waiting", "Capacity", &[]).await?;
    w.delete(&w.key(CLASS, "gpu")).await?;
    let pod = w.until(&w.key(POD, "waiting"), "released", |pod| !is_gated(pod)).await?;
    ensure!(pod.at("/spec/affinity").is_null(), "it was pinned");
    w.set_allocatable("n1", 1).await?;
    w.pod_runs("waiting", "n1").await.map(drop)
}

async fn exempt_namespaces_and_ignored_names_pass_untouched(w: &World) -> Result<()> {
    const NIC: &str = "nvidia.com/nic";
    w.offer(&[("n1", 2)]).await?;
    w.patch_status(&w.key(NODE, "n1"), json!({"allocatable": {NIC: "1"}})).await?;
    let router = w.create(w.pod("router").asking(NIC, 1)).await?;
    ensure!(!is_gated(&router), "a pod with an ignored name was gated");

    let operator = &w.within("gpu-operator", json!({})).await?;
    let name = &w.name("validator");
    let validator = operator.create(operator.raw_pod(name, 1)).await?;
    ensure!(!is_gated(&validator), "a pod in an exempt namespace was gated");
    let validator = operator.pod_runs(name, "n1").await?;
    w.free(1).await?;
    operator.complete(&validator).await?;
    w.free(2).await
}

async fn a_class_outside_the_prefixes_is_unguarded(w: &World) -> Result<()> {
    let name = format!("example.com/{}", w.id);
    let source = json!({"source": {"devicePlugin": {"resourceName": name}}});
    w.create(w.class("exotic").spec(source)).await?;
    let class = w.condition_is(&w.key(CLASS, "exotic"), "Unguarded", true).await?;
    let message = class.condition("Unguarded").text("/message");
    ensure!(message.contains("resourceNamePrefixes"), "it does not name the mend: {message}");

    // This pod passes while its resource name has no class, and then waits at the scheduler.
    w.create(w.raw_pod("older", 1)).await?;
    w.until(&w.key(POD, "older"), "ungated", |pod| !is_gated(pod)).await?;
    let class = &w.create(w.class("gpu")).await?.key(CLASS);
    w.condition_is(class, "Unguarded", true).await?;
    w.delete(&w.key(POD, "older")).await?;
    w.until(class, "guarded", |class: &Value| !class.is("Unguarded")).await.map(drop)
}

async fn raw_requests_can_be_forbidden(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    let mend = [ANNOTATION, &w.name("gpu")];
    w.refused(w.raw_pod("pod", 1), &mend).await?;
    w.refused(w.vmi("vm").asking(&w.resource(), 1), &mend).await?;

    w.create(w.raw_pod("pod", 1).using(&w.templates(&[1]))).await?;
    w.pod_runs("pod", "n1").await?;
    w.create(w.claim_for("keep", 1, "vm")).await?;
    w.create(w.vm("vm").asking(&w.resource(), 1)).await?;
    w.vm_runs("vm", "n1").await?;
    w.claim_is("keep", "Attached", "n1").await.map(drop)
}

async fn raw_requests_can_be_allowed(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.admitted(w.raw_pod("pod", 1), &[&w.resource()]).await?;
    let pod = w.create(w.raw_pod("pod", 1)).await?;
    ensure!(!is_gated(&pod), "it was gated");
    w.pod_runs("pod", "n1").await?;
    w.free(1).await?;
    ensure!(w.list(CLAIM).await?.is_empty(), "it was given a claim");
    w.create(w.claim("both", 2)).await?;
    w.claim_waits("both", "Capacity", &[]).await?;
    w.complete(&pod).await?;
    w.claim_is("both", "Bound", "n1").await.map(drop)
}
