//! Reservations that waste nothing: resize, expiry, repacking and earmarks.

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, Setup, World};
use crate::kinds::{CLAIM, CLASS};
use crate::object::Object;
use crate::scenario;

/// Orders starve at once, and nothing is repacked.
pub const IMPATIENT: Setup = Setup {
    name: "impatient",
    values: &["global.starvationAfter=1s", "global.repack.enabled=false"],
    kubevirt: true,
    dra: "stock",
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_vm_gets_a_new_count_at_its_next_start),
        scenario!(growth_is_held_to_the_budget),
        scenario!(an_idle_claim_is_released_and_queues_again_for_its_vm),
        scenario!(an_expired_claim_serves_to_the_end_and_returns_when_extended),
        scenario!(idle_claims_make_way_and_are_never_unheld),
        scenario!(an_earmarked_node_is_saved_for_the_oldest_order).on(&IMPATIENT),
    ]
}

async fn edit(w: &World, claim: &str, spec: Value) -> Result<()> {
    w.patch(&w.key(CLAIM, claim), json!({"spec": spec})).await.map(drop)
}

async fn holds(w: &World, claim: &str, units: u32) -> Result<Value> {
    let what = format!("holding {units}");
    w.until(&w.key(CLAIM, claim), &what, |claim| *claim.at("/status/heldCount") == units).await
}

fn gpus(vmi: &Value) -> usize {
    vmi.items("/spec/domain/devices/gpus").len()
}

async fn a_vm_gets_a_new_count_at_its_next_start(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 4)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.vm("v").using("a")).await?;
    let first = w.vm_runs("v", "n1").await?;
    edit(w, "a", json!({"count": 2})).await?;
    holds(w, "a", 2).await?;
    edit(w, "a", json!({"count": 4})).await?;
    w.claim_waits("a", "Capacity", &["keeps 2 units", "VMI v has stopped"]).await?;
    ensure!(w.vm_runs("v", "n1").await?.uid() == first.uid(), "the VM was restarted");

    w.stop_vm("v").await?;
    w.claim_is("a", "Bound", "n2").await?;
    w.set_run_strategy("v", "Always").await?;
    let grown = w.vm_runs("v", "n2").await?;
    edit(w, "a", json!({"count": 3})).await?;
    w.claim_waits("a", "InUse", &["shrink to 3"]).await?;
    w.delete(&grown.key(crate::kinds::VMI)).await?;
    let shrunk = w.vm_runs_anew(&grown, "n2").await?;
    holds(w, "a", 3).await?;
    let seen = [&first, &grown, &shrunk].map(gpus);
    ensure!(seen == [1, 4, 3], "the VM's runs had {seen:?} GPUs");
    w.free(3).await
}

async fn growth_is_held_to_the_budget(w: &World) -> Result<()> {
    w.offer(&[("n1", 8)]).await?;
    w.create(w.budget("team", json!({"total": 3}))).await?;
    w.hold("a", 2, "n1").await?;
    edit(w, "a", json!({"count": 3})).await?;
    holds(w, "a", 3).await?;
    let over = json!({"spec": {"count": 4}});
    w.patch_refused(&w.key(CLAIM, "a"), "", over, &["allows 3", "1 more"]).await.map(drop)
}

async fn an_idle_claim_is_released_and_queues_again_for_its_vm(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let limits = json!({"defaultReleaseAfterIdle": "6s", "maxReleaseAfterIdle": "1h"});
    w.patch(&w.key(CLASS, "gpu"), json!({"spec": limits})).await?;
    let greedy = w.claim("greedy", 1).spec(json!({"releaseAfterIdle": "2h"}));
    w.refused(greedy, &["1h at most", "maxReleaseAfterIdle"]).await?;
    w.create(w.claim("a", 1)).await?;
    let key = w.key(CLAIM, "a");
    let released = w.until(&key, "Released", |claim| claim.phase() == "Released").await?;
    ensure!(
        released.condition("Ready")["reason"] == "Idle" && released.node().is_empty(),
        "{released}"
    );
    let was_warned = w.versions(&key).await?.iter().any(|it| it.is("Expiring") && it.is("Ready"));
    ensure!(was_warned, "it was released with no warning");
    w.free(1).await?;
    w.create(w.vm("v").using("a")).await?;
    w.vm_runs("v", "n1").await.map(drop)
}

async fn an_expired_claim_serves_to_the_end_and_returns_when_extended(w: &World) -> Result<()> {
    let in_hours = |hours| json!({"expiresAt": format!("{:.0}", Timestamp::now() + SignedDuration::from_hours(hours))});
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.vm("v").using("a")).await?;
    w.vm_runs("v", "n1").await?;
    edit(w, "a", in_hours(-1)).await?;
    let warned = w.condition_is(&w.key(CLAIM, "a"), "Expiring", true).await?;
    ensure!(warned.phase() == "Attached", "a claim in use is {warned}");
    w.stop_vm("v").await?;
    w.until(&w.key(CLAIM, "a"), "Released", |claim| claim.phase() == "Released").await?;
    w.refused(w.pod("p").using("a"), &["has expired", "expiresAt"]).await?;
    edit(w, "a", in_hours(100)).await?;
    w.claim_is("a", "Bound", "n1").await.map(drop)
}

/// Two nodes of two units, with one idle on each.
pub async fn scatter(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 2)]).await?;
    for (claim, node) in [("a", "n1"), ("gap", "n1"), ("b", "n2")] {
        w.hold(claim, 1, node).await?;
    }
    w.delete(&w.key(CLAIM, "gap")).await?;
    w.free(2).await
}

async fn idle_claims_make_way_and_are_never_unheld(w: &World) -> Result<()> {
    scatter(w).await?;
    w.create(w.vm("large").using(&w.templates(&[2]))).await?;
    w.vm_runs("large", "n2").await?;
    w.claim_is("b", "Bound", "n1").await?;
    let versions = w.versions(&w.key(CLAIM, "b")).await?;
    let mut since_bound = versions.iter().skip_while(|claim| !claim.is("Ready"));
    ensure!(since_bound.all(|claim| claim.phase() == "Bound"), "it was unheld on its way");
    w.never(&w.key(CLAIM, "a"), "moved", |claim| claim.node() == w.name("n2")).await
}

async fn an_earmarked_node_is_saved_for_the_oldest_order(w: &World) -> Result<()> {
    scatter(w).await?;
    w.create(w.claim("large", 2)).await?;
    w.claim_waits("large", "Capacity", &[&w.name("n2"), "earmarked"]).await?;
    w.hold("small", 1, "n1").await?;
    w.create(w.raw_pod("rival", 1)).await?;
    w.pod_waits("rival", "Capacity", &["earmarked"]).await?;
    w.delete(&w.key(CLAIM, "b")).await?;
    w.claim_is("large", "Bound", "n2").await?;
    w.never_scheduled("rival").await
}
