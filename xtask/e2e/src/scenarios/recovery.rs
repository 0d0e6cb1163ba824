//! A workload that cannot start says why, and starts by itself once the cause has ended.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, CLAIMS_READY, STRICT, Scenario, World, mentions};
use crate::kinds::{CLAIM, DEPLOYMENT, EVENT, NODE, POD, RESOURCE_QUOTA, STATEFUL_SET, VM, VMI};
use crate::object::{Object, blank};
use crate::scenario;

const RETRY: &str = "gpu.cozystack.io/retry";
const CONTROLLER: &str = "system:serviceaccount:gpuclaim-system:gpuclaim-controller";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_corrected_vm_is_restarted_at_the_gate),
        scenario!(a_corrected_manual_vm_is_told_to_restart),
        scenario!(a_refused_vm_is_woken_when_its_claim_is_created),
        scenario!(a_refused_vm_is_woken_when_its_claim_is_free),
        scenario!(a_refused_vm_is_woken_when_the_webhook_returns).alone(),
        scenario!(a_refused_launcher_is_woken_when_its_claim_is_ready).on(&STRICT),
        scenario!(the_controller_may_only_wake_a_vm),
        scenario!(a_pod_says_that_its_template_claim_is_refused).local(),
        scenario!(a_deployment_leaves_its_pod_on_a_dead_node_behind),
        scenario!(a_vm_and_a_statefulset_wait_for_their_dead_node).local(),
        scenario!(a_claim_follows_a_live_migration).alone(),
    ]
}

/// KubeVirt by itself would wait longer than the scenario does.
async fn is_woken(w: &World, vm: &str) -> Result<()> {
    w.vm_runs(vm, "n1").await?;
    for kind in [VM, VMI] {
        w.until(&w.key(kind, vm), "left as it was", |it| it.annotation(RETRY).is_none()).await?;
    }
    Ok(())
}

async fn a_refused_vm_is_woken_when_its_claim_is_created(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.create(w.vm("vm").using("a")).await?;
    w.exhaust_retries(&w.key(VM, "vm")).await?;
    w.vm_shows("vm", "Stopped").await?;
    w.create(w.claim("a", 1)).await?;
    is_woken(w, "vm").await
}

async fn a_refused_vm_is_woken_when_its_claim_is_free(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.vm("first").using("a")).await?;
    w.vm_runs("first", "n1").await?;
    w.create(w.vm("second").using("a")).await?;
    w.exhaust_retries(&w.key(VM, "second")).await?;
    w.stop_vm("first").await?;
    is_woken(w, "second").await
}

async fn a_refused_vm_is_woken_when_the_webhook_returns(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    let vms = [w.vm("named").using("a"), w.vm("raw").asking(&w.resource(), 1)];
    for vm in &vms {
        w.create(vm.clone().spec(json!({"runStrategy": "Halted"}))).await?;
    }
    w.local()?.stop("webhook").await?;
    for vm in &vms {
        w.set_run_strategy(vm.name(), "Always").await?;
        // It is the VMI that is refused, or else its launcher.
        let is_refused = |vm: &Value| vm.is("Failure") || !vm.condition("Synchronized").is_null();
        let refused = w.until(&vm.key(VM), "refused", is_refused).await?;
        w.exhaust_retries(&vm.key(if refused.is("Failure") { VM } else { VMI })).await?;
    }
    w.local()?.start("webhook").await?;
    is_woken(w, "named").await?;
    is_woken(w, "raw").await
}

async fn a_refused_launcher_is_woken_when_its_claim_is_ready(w: &World) -> Result<()> {
    w.offer(&[("n1", 0)]).await?;
    w.create(w.claim("late", 1)).await?;
    w.create(w.vm("vm").using("late")).await?;
    w.exhaust_retries(&w.key(VMI, "vm")).await?;
    w.set_allocatable("n1", 1).await?;
    is_woken(w, "vm").await
}

async fn the_controller_may_only_wake_a_vm(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 0)).await?;
    w.create(w.vm("vm").annotated(json!({"note": "the tenant's"}))).await?;
    w.vm_runs("vm", "n1").await?;
    let controller = w.acting_as(CONTROLLER)?;
    let metadata = |fields: Value| json!({"metadata": fields});
    for (kind, own_fields) in [
        (VM, json!({"spec": {"runStrategy": "Halted"}})),
        (VMI, json!({"status": {"phase": "Failed"}})),
    ] {
        let key = w.key(kind, "vm");
        for value in [json!("1"), json!("2"), Value::Null] {
            controller.patch(&key, metadata(json!({"annotations": {RETRY: value}}))).await?;
        }
        let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "other", "uid": "1"});
        for patch in [
            own_fields,
            json!({"spec": {"hostname": "other"}}),
            metadata(json!({"annotations": {RETRY: "3", "note": "changed"}})),
            metadata(json!({"annotations": null})),
            metadata(json!({"labels": {"added": "yes"}})),
            metadata(json!({"finalizers": null})),
        ] {
            controller.patch_refused(&key, "", patch, &["ValidatingAdmissionPolicy"]).await?;
        }
        let adoption = metadata(json!({"ownerReferences": [owner]}));
        controller.patch_refused(&key, "", adoption, &["forbidden"]).await?;
    }
    Ok(())
}

/// Starts a VM with a mistyped selector, and corrects that once its launcher waits. Returns the launcher.
async fn mistype_and_correct(w: &World, strategy: &str) -> Result<Value> {
    let disk = |kind: &str| json!({"spec": {"nodeSelector": {"disk": kind}}});
    w.create(w.class("gpu")).await?;
    w.add_node(w.node("n1", 1).labelled(json!({"disk": "ssd"}))).await?;
    w.hold("a", 1, "n1").await?;
    let vm = w.vm("vm").using("a").running(disk("sdd")).spec(json!({"runStrategy": strategy}));
    let vm = w.create(vm).await?;
    if strategy == "Manual" {
        request(w, "Start").await?;
    }
    let gated = w.pod_waits("vm", "NodeAffinity", &[]).await?;
    // `kubectl describe` finds events by the object's UID.
    let is_told = |event: &Value| {
        event.at("/involvedObject/uid") == vm.uid()
            && event["type"] == "Warning"
            && event["reason"] == "NodeAffinity"
    };
    w.until_any(EVENT, "on the VM, with the reason", is_told).await?;
    w.patch(&vm.key(VM), json!({"spec": {"template": disk("ssd")}})).await?;
    Ok(gated)
}

async fn request(w: &World, action: &str) -> Result<()> {
    let requests = json!({"stateChangeRequests": [{"action": action}]});
    w.patch_status(&w.key(VM, "vm"), requests).await.map(drop)
}

async fn a_corrected_vm_is_restarted_at_the_gate(w: &World) -> Result<()> {
    let gated = mistype_and_correct(w, "Always").await?;
    ensure!(w.pod_runs("vm", "n1").await?.uid() != gated.uid(), "the mistyped launcher runs");
    Ok(())
}

async fn a_corrected_manual_vm_is_told_to_restart(w: &World) -> Result<()> {
    let gated = mistype_and_correct(w, "Manual").await?;
    let is_told = |pod: &Value| {
        pod.condition(CLAIMS_READY).text("/message").contains("stop it and start it again")
    };
    let told = w.until(&gated.key(POD), "told to restart", is_told).await?;
    ensure!(!told.is_deleting(), "the launcher was deleted, and nothing brings it back");
    request(w, "Stop").await?;
    w.gone(&w.key(VMI, "vm")).await?;
    request(w, "Start").await?;
    w.vm_runs("vm", "n1").await.map(drop)
}

/// Waits until `kubectl gpu why` prints all of `words`.
async fn why_says(w: &World, target: &str, words: &[&str]) -> Result<()> {
    w.eventually(&format!("`why {target}` saying {words:?}"), async || {
        let answer = w.local()?.kubectl(&["gpu", "why", target, "-n", &w.namespace]).await?;
        let flat = answer.split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(mentions(&flat, words), "it says: {answer}");
        Ok(())
    })
    .await
}

async fn a_pod_says_that_its_template_claim_is_refused(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let (quota, claims) = (w.key(RESOURCE_QUOTA, "no-claims"), "count/gpuclaims.gpu.cozystack.io");
    w.create(blank(&quota).spec(json!({"hard": {claims: "0"}}))).await?;
    // The quota controller may take 30 s to learn of a new kind.
    w.patch_status(&quota, json!({"hard": {claims: "0"}, "used": {claims: "0"}})).await?;
    w.refused(w.claim("probe", 1), &["exceeded quota"]).await?;
    w.create(w.raw_pod("pod", 1)).await?;
    w.pod_waits("pod", "WriteRefused", &["no-claims"]).await?;
    why_says(w, "pod/pod", &["WriteRefused", "no-claims"]).await?;
    w.delete(&quota).await?;
    w.pod_runs("pod", "n1").await.map(drop)
}

/// n1 goes down for good, and its pods are evicted. With no kubelet to confirm it, they stay Terminating.
async fn lose_n1(w: &World, pods: &[&Value]) -> Result<()> {
    w.add_node(w.node("n2", 2)).await?;
    w.set_ready("n1", false).await?;
    // The simulated kubelet must have seen that before it sees the deletions.
    let is_tainted = |node: &Value| !node.items("/spec/taints").is_empty();
    w.until(&w.key(NODE, "n1"), "tainted", is_tainted).await?;
    for pod in pods {
        w.delete(&pod.key(POD)).await?;
    }
    Ok(())
}

async fn a_deployment_leaves_its_pod_on_a_dead_node_behind(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.workload(DEPLOYMENT, "server", 1, w.pod("").using("a"))).await?;
    let stuck = w.pod_runs("server", "n1").await?;
    lose_n1(w, &[&stuck]).await?;
    let successor = w.pod_runs("server", "n2").await?;
    let claim = w.claim_is("a", "Attached", "n2").await?;
    ensure!(claim.at("/status/attachedTo/uid") == successor.uid(), "the claim is {claim}");
    ensure!(w.get(&stuck.key(POD)).await?.is_deleting(), "the old pod is not Terminating");
    Ok(())
}

async fn a_vm_and_a_statefulset_wait_for_their_dead_node(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("vm", 1, "n1").await?;
    w.hold("db", 1, "n1").await?;
    w.create(w.vm("vm").using("vm")).await?;
    w.create(w.workload(STATEFUL_SET, "db", 1, w.pod("").using("db"))).await?;
    w.vm_runs("vm", "n1").await?;
    let stuck = [&w.pod_runs("vm", "n1").await?, &w.pod_runs("db-0", "n1").await?];
    lose_n1(w, &stuck).await?;
    for (claim, target) in [("vm", "vm/vm"), ("db", "pod/db-0")] {
        w.claim_is(claim, "Lost", "n1").await?;
        why_says(w, target, &[&format!("Node {} has failed", w.name("n1"))]).await?;
    }
    w.hold("later", 2, "n2").await?;
    for claim in ["vm", "db"] {
        w.never(&w.key(CLAIM, claim), "moved", |claim| claim.node() == w.name("n2")).await?;
    }
    Ok(())
}

async fn a_claim_follows_a_live_migration(w: &World) -> Result<()> {
    let there_and_back = async {
        w.offer(&[("n1", 1)]).await?;
        w.hold("a", 1, "n1").await?;
        w.create(w.vm("vm").using("a")).await?;
        let vmi = w.vm_runs("vm", "n1").await?;
        w.add_node(w.node("n2", 1)).await?;
        for node in ["n2", "n1"] {
            w.migrate("vm", node).await?;
            let claim = w.claim_is("a", "Attached", node).await?;
            ensure!(claim.at("/status/attachedTo/uid") == vmi.uid(), "the claim is {claim}");
            let is_alone = async || {
                ensure!(w.list(CLAIM).await?.len() == 1, "there are more");
                Ok(())
            };
            w.eventually("no claim but the VM's own", is_alone).await?;
            w.free(1).await?;
        }
        w.stop_vm("vm").await?;
        w.claim_is("a", "Bound", "n1").await.map(drop)
    };
    w.with_kubevirt_configured(w.vgpu_migration(), there_and_back).await
}
