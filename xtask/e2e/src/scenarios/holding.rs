//! A claim's units stay its owner's, and nobody gets more than a claim holds.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, PINNED, Scenario, World, is_gated};
use crate::kinds::{CLAIM, POD, VMI};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_stopped_vm_keeps_its_gpu),
        scenario!(a_pod_gets_no_more_than_its_claim),
        scenario!(a_claim_has_one_consumer_at_a_time),
        scenario!(a_claim_takes_over_a_running_vm),
        scenario!(a_claim_for_a_vm_covers_what_it_can),
        scenario!(a_claim_restored_from_a_backup_binds),
        scenario!(a_restored_pod_loses_its_old_pin).on(&PINNED),
    ]
}

async fn a_stopped_vm_keeps_its_gpu(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let claim = w.hold("a", 1, "n1").await?;
    ensure!(claim.is("Ready") && claim.at("/status/heldCount") == 1, "a Bound claim is {claim}");
    w.create(w.vm("owner").using("a")).await?;
    let vmi = w.vm_runs("owner", "n1").await?;
    let entries = vmi.at("/spec/domain/devices/gpus");
    let expected = json!([{"name": "gpuclaim-0-0", "deviceName": w.resource()}]);
    ensure!(*entries == expected, "the VMI's GPUs are {entries}");
    let claim = w.claim_is("a", "Attached", "n1").await?;
    let consumer = claim.at("/status/attachedTo");
    ensure!(*consumer == json!({"vmi": "owner", "uid": vmi.uid()}), "attached to {consumer}");

    w.create(w.vm("rival").using(&w.templates(&[1]))).await?;
    w.create(w.raw_pod("raw", 1)).await?;
    w.pod_waits("rival", "Capacity", &[]).await?;
    w.pod_waits("raw", "Capacity", &[]).await?;

    w.stop_vm("owner").await?;
    w.claim_is("a", "Bound", "n1").await?;
    w.set_run_strategy("owner", "Always").await?;
    let vmi = w.vm_runs("owner", "n1").await?;
    // A restart, then a shutdown from inside the guest.
    w.delete(&vmi.key(VMI)).await?;
    let vmi = w.vm_runs_anew(&vmi, "n1").await?;
    w.complete(&w.pod_runs("owner", "n1").await?).await?;
    w.vm_runs_anew(&vmi, "n1").await?;
    w.never_scheduled("rival").await?;
    w.never_scheduled("raw").await?;

    // The claim was all that kept them out.
    w.delete(&w.key(POD, "raw")).await?;
    w.stop_vm("owner").await?;
    w.delete(&w.key(CLAIM, "a")).await?;
    w.vm_runs("rival", "n1").await.map(drop)
}

async fn a_pod_gets_no_more_than_its_claim(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    w.hold("b", 1, "n1").await?;
    w.refused(w.raw_pod("greedy", 2).using("a"), &[&w.resource()]).await?;

    // Admission cannot judge a pod whose claim comes later.
    w.create(w.raw_pod("early", 2).using("late")).await?;
    w.pod_waits("early", "ClaimMissing", &["late"]).await?;
    w.delete(&w.key(CLAIM, "a")).await?;
    w.create(w.claim("late", 1)).await?;
    w.pod_waits("early", "ClaimTooSmall", &[&w.resource()]).await?;

    w.create(w.pod("owner").using("b")).await?;
    let owner = w.pod_runs("owner", "n1").await?;
    let gpus = &owner.at("/spec/containers/0/resources/limits")[w.resource()];
    ensure!(gpus == "1", "the pod was given {gpus} GPUs");
    w.never_scheduled("early").await
}

async fn a_claim_has_one_consumer_at_a_time(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    w.hold("b", 1, "n1").await?;
    let twin = |name| w.create(w.pod(name).using("a"));
    tokio::try_join!(twin("left"), twin("right"))?;
    let winner = w.until_any(POD, "running", |pod| pod.phase() == "Running").await?;
    let loser = if winner.name() == "left" { "right" } else { "left" };
    w.pod_waits(loser, "InUse", &[winner.name()]).await?;
    w.refused(w.vmi("third").using("a"), &[winner.name()]).await?;
    w.never_scheduled(loser).await?;

    w.complete(&winner).await?;
    w.pod_runs(loser, "n1").await.map(drop)
}

async fn a_claim_takes_over_a_running_vm(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 1)).await?;
    // It is older than its class, so it has neither a claim nor a pin.
    w.create(w.vm("old").asking(&w.resource(), 1)).await?;
    let vmi = w.vm_runs("old", "n1").await?;
    w.create(w.class("gpu")).await?;
    w.free(0).await?;
    takes_over(w, &vmi).await?;

    // One that is younger runs on a template claim, and the budget has no room for a second charge.
    let w = &w.within(&w.name("young"), json!({})).await?;
    let elsewhere = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": w.name("n2")}}});
    w.create(w.budget("one", json!({"total": 1}))).await?;
    w.add_node(w.node("n2", 2)).await?;
    w.create(w.vm("young").asking(&w.resource(), 1).running(elsewhere)).await?;
    let vmi = w.vm_runs("young", "n2").await?;
    w.admitted(w.claim_for("keep", 1, "young"), &[]).await?;
    w.create(w.claim_for("keep", 1, "young")).await?;
    w.claim_is("keep", "Attached", "n2").await?;
    w.gone(&w.key(CLAIM, "young-gpu-0")).await?;
    ensure!(w.vm_runs("young", "n2").await?.uid() == vmi.uid(), "the VM was restarted");
    Ok(())
}

/// The claim goes past an older one that waits, and outlasts a stop.
async fn takes_over(w: &World, vmi: &Value) -> Result<()> {
    w.create(w.claim("earlier", 1)).await?;
    w.claim_waits("earlier", "Capacity", &[]).await?;
    w.create(w.claim_for("keep", 1, vmi.name())).await?;
    let claim = w.claim_is("keep", "Attached", "n1").await?;
    ensure!(claim.at("/status/attachedTo/uid") == vmi.uid(), "the claim has another consumer");
    ensure!(w.vm_runs(vmi.name(), "n1").await?.uid() == vmi.uid(), "the VM was restarted");

    w.stop_vm(vmi.name()).await?;
    w.claim_is("keep", "Bound", "n1").await?;
    w.set_run_strategy(vmi.name(), "Always").await?;
    w.vm_runs(vmi.name(), "n1").await?;
    w.claim_is("keep", "Attached", "n1").await?;
    w.never(&w.key(CLAIM, "earlier"), "booked", |claim| !claim.node().is_empty()).await
}

async fn a_claim_for_a_vm_covers_what_it_can(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    w.create(w.claim_for("keep", 2, "big")).await?;
    w.claim_is("keep", "Bound", "n1").await?;
    w.refused(w.vmi("other").using("keep"), &["keep", "big"]).await?;
    w.create(w.vm("big").asking(&w.resource(), 3)).await?;
    w.vm_runs("big", "n1").await?;
    w.claim_is("keep", "Attached", "n1").await?;
    let is_rest = |claim: &Value| claim.name() != "keep" && claim.phase() == "Attached";
    let rest = w.until_any(CLAIM, "for the remainder", is_rest).await?;
    ensure!(rest.at("/status/heldCount") == 1, "the remainder is {rest}");
    w.stop_vm("big").await?;
    w.gone(&rest.key(CLAIM)).await?;
    w.free(1).await
}

async fn a_claim_restored_from_a_backup_binds(w: &World) -> Result<()> {
    const PROTECTION: &str = "gpu.cozystack.io/claim-protection";
    w.offer(&[("n1", 1)]).await?;
    let tenant = w.user_with("gpuclaim-edit").await?;
    let restored = w.claim("a", 1).with(json!({"metadata": {"finalizers": [PROTECTION]}}));
    w.eventually("the tenant's rights", async || Ok(tenant.client.dry_run(&restored).await?))
        .await?;
    tenant.create(restored).await?;
    w.claim_is("a", "Bound", "n1").await?;
    w.until(&w.key(CLAIM, "a"), "unprotected", |claim| !claim.has_finalizer(PROTECTION)).await?;
    w.create(w.vm("owner").using("a")).await?;
    w.vm_runs("owner", "n1").await.map(drop)
}

async fn a_restored_pod_loses_its_old_pin(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.pod("work").using("a")).await?;
    let saved = w.pod_runs("work", "n1").await?;
    w.delete(&saved.key(POD)).await?;
    w.gone(&saved.key(POD)).await?;
    w.add_node(w.node("n2", 1)).await?;
    w.set_cordoned("n1", true).await?;
    w.claim_is("a", "Bound", "n2").await?;

    // What a backup tool leaves out.
    let copy = saved.with(json!({
        "metadata": {"uid": null, "resourceVersion": null, "managedFields": null},
        "spec": {"nodeName": null}, "status": null,
    }));
    let stored = w.create(copy).await?;
    let old_pin = json!([stored.at("/spec/affinity"), stored.at("/metadata/annotations")]);
    ensure!(is_gated(&stored), "the copy is not gated");
    ensure!(!old_pin.to_string().contains(&w.name("n1")), "the copy is still pinned: {old_pin}");
    w.pod_runs("work", "n2").await.map(drop)
}
