//! What an earlier version stored and offered. `crate::upgrade` has the full upgrade, which needs that version's source.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World};
use crate::kinds::{CLAIM, CLAIM_SET, NODE};
use crate::object::Object;
use crate::scenario;
use crate::upgrade::{Revision, SETUP, interface, stored};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(claims_stored_without_last_use_keep_their_bookings).alone(),
        scenario!(upgrade_keeps_the_interface_of_the_last_release).on(&SETUP).local(),
        scenario!(upgrade_keeps_what_the_last_release_stored).on(&SETUP).alone(),
    ]
}

async fn upgrade_keeps_the_interface_of_the_last_release(_: &World) -> Result<()> {
    interface::check_kept(&interface::recorded()?, &interface::of(&Revision::ours()?).await?)
}

async fn upgrade_keeps_what_the_last_release_stored(w: &World) -> Result<()> {
    let mut tenant = stored::restore(w).await?;
    // The answer shows that the controller has read them all, and still counts the idle claim's unit as held.
    let old = &tenant.world;
    old.create(old.claim("rival", 1)).await?;
    old.claim_waits("rival", "Capacity", &[]).await?;
    old.delete(&old.key(CLAIM, "rival")).await?;
    tenant.check().await?;
    tenant.start_what_waits().await?;
    // A claim set finds the one unit that is free beside what the last release booked.
    let old = &tenant.world;
    old.create(old.claim_set("new", 2, 1)).await?;
    old.set_waits("new", "Capacity", &[]).await?;
    old.patch(&old.key(CLAIM_SET, "new"), json!({"spec": {"replicas": 1}})).await?;
    old.claim_is("new-0", "Bound", "n1").await?;
    // A claim that the last release stored can lend, and its class can get placeholders.
    old.back_with("1Gi").await?;
    old.placeholder_runs("new-0", "n1").await?;
    old.patch(&old.key(CLAIM, "of-vm"), json!({"spec": {"whenIdle": "Lend"}})).await?;
    old.create(old.raw_pod("borrower", 1).borrowing()).await?;
    old.pod_runs("borrower", "n1").await?;
    old.lends("of-vm", 1).await?;
    tenant.check().await
}

async fn claims_stored_without_last_use_keep_their_bookings(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n3", 3)]).await?;
    w.hold("lost", 3, "n3").await?;
    w.add_node(w.node("n1", 2)).await?;
    w.hold("bound", 1, "n1").await?;
    w.hold("filler", 1, "n1").await?;
    w.add_node(w.node("n2", 2)).await?;
    w.hold("attached", 1, "n2").await?;
    w.create(w.vm("running").using("attached")).await?;
    let vmi = w.vm_runs("running", "n2").await?;
    w.delete(&w.key(CLAIM, "filler")).await?;
    w.delete(&w.key(NODE, "n3")).await?;
    w.claim_is("lost", "Lost", "n3").await?;

    local.stop("controller").await?;
    let mut stored = Vec::new();
    for name in ["bound", "attached", "lost"] {
        let older = json!({"lastUse": null, "earmarkedNode": null});
        stored.push(w.patch_status(&w.key(CLAIM, name), older).await?);
    }
    local.start("controller").await?;

    // Moving `bound` to n2 would make room for it.
    w.create(w.claim("order", 2)).await?;
    let order = w.key(CLAIM, "order");
    w.until(&order, "answered", |it| it.is("Waiting") || it.phase() == "Bound").await?;
    for old in &stored {
        let (old, new) = (booking(old), booking(&w.get(&old.key(CLAIM)).await?));
        ensure!(new == old, "the booking {old} became {new}");
    }
    w.claim_waits("order", "Capacity", &[]).await?;

    w.add_node(w.node("n3", 3)).await?;
    w.claim_is("lost", "Bound", "n3").await?;
    w.create(w.vm("stopped").using("bound")).await?;
    w.vm_runs("stopped", "n1").await?;
    w.never(&w.key(CLAIM, "bound"), "moved", |it| it.node() == w.name("n2")).await?;
    ensure!(w.vm_runs("running", "n2").await?.uid() == vmi.uid(), "the VM was restarted");
    Ok(())
}

fn booking(claim: &Value) -> Value {
    let fields = ["phase", "nodeName", "heldCount", "boundAt", "attachedTo", "repackedAt"];
    fields.into_iter().map(|field| (field, claim["status"][field].clone())).collect()
}
