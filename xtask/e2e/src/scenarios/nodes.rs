//! Cards and nodes that fail, are drained or return, with the real agent reporting on them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, STRICT, Scenario, World};
use crate::kinds::{CLAIM, CLASS, GPU_NODE, NODE, POD, VMI};
use crate::object::Object;
use crate::scenario;
use crate::simulator::hardware::Card;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_card_leaves_the_bus).local(),
        scenario!(a_drained_node_gives_up_its_move_claims).local(),
        scenario!(a_drained_node_keeps_its_stay_claims).local(),
        scenario!(a_node_goes_down_under_a_running_vm),
        scenario!(the_claims_of_a_deleted_node_are_first_in_line),
        // Its grace period is the default one, which no run outlasts.
        scenario!(a_restart_of_kubelet_moves_nothing).on(&STRICT).local(),
        scenario!(two_classes_on_one_node_stop_new_bookings),
    ]
}

/// Adds n1, and waits until its agent has reported so many healthy cards.
async fn node_with_agent(w: &World, cards: u32) -> Result<()> {
    w.add_node(w.node_with_agent("n1", cards)).await?;
    serves(w, cards as usize).await
}

async fn serves(w: &World, cards: usize) -> Result<()> {
    let is_served = |device: &&Value| {
        device["healthy"] == true
            && device["allocatable"] != 0
            && device["resourceName"] == w.resource()
    };
    let has =
        |node: &Value| node.items("/status/devices").iter().filter(is_served).count() == cards;
    w.until(&w.key(GPU_NODE, "n1"), &format!("with {cards} healthy cards"), has).await.map(drop)
}

async fn card_is(w: &World, card: Card, what: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
    let has = |node: &Value| {
        let mut devices = node.items("/status/devices").iter();
        devices.any(|device| device["pciAddress"] == card.address() && holds(device))
    };
    w.until(&w.key(GPU_NODE, "n1"), &format!("with {card:?} {what}"), has).await.map(drop)
}

async fn a_card_leaves_the_bus(w: &World) -> Result<()> {
    let (gpu_node, class) = (&w.key(GPU_NODE, "n1"), &w.key(CLASS, "gpu"));
    w.create(w.class("gpu")).await?;
    node_with_agent(w, 2).await?;
    let owner = w.get(gpu_node).await?.at("/metadata/ownerReferences/0/uid").clone();
    ensure!(owner == w.get(&w.key(NODE, "n1")).await?.uid(), "the Node does not own its GPUNode");
    // The running claim is the newer one, which would be the first to go among idle ones.
    w.hold("idle", 1, "n1").await?;
    w.hold("running", 1, "n1").await?;
    w.create(w.vm("vm").using("running")).await?;
    let vmi = w.vm_runs("vm", "n1").await?;
    let launcher = w.pod_runs("vm", "n1").await?;
    let user = json!({"namespace": w.namespace, "pod": launcher.name()});
    card_is(w, Card(0), "in use", |card| card["usedBy"] == user).await?;

    let sysfs = w.local()?.sysfs(&w.name("n1"));
    w.note("take the second card out".into());
    sysfs.unplug(Card(1))?;
    let is_gone = |card: &Value| card["allocatable"] == 0 && card.text("/problem").contains("bus");
    card_is(w, Card(1), "gone from the bus", is_gone).await?;
    // With nowhere to go, the idle claim is Lost; with another node, it moves there.
    w.claim_is("idle", "Lost", "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    w.claim_is("idle", "Bound", "n2").await?;
    w.free(0).await?;

    // The running VM's own card goes too. Nothing can be done for it, and nothing is done to it.
    sysfs.unplug(Card(0))?;
    w.condition_is(gpu_node, "LostCapacity", true).await?;
    w.condition_is(class, "LostCapacity", true).await?;
    w.note("put both cards back".into());
    sysfs.plug(Card(0))?;
    sysfs.plug(Card(1))?;
    serves(w, 2).await?;
    w.condition_is(gpu_node, "LostCapacity", false).await?;
    w.free(1).await?;

    // With room elsewhere, an idle claim moves and is never Lost.
    w.hold("spare", 1, "n1").await?;
    w.add_node(w.node("n3", 1)).await?;
    w.free(1).await?;
    sysfs.unplug(Card(1))?;
    w.claim_is("spare", "Bound", "n3").await?;
    w.never(&w.key(CLAIM, "spare"), "Lost", |claim| claim.phase() == "Lost").await?;

    ensure!(w.vm_runs("vm", "n1").await?.uid() == vmi.uid(), "the VM was restarted");
    let disturbed = |claim: &Value| claim.phase() == "Lost" || claim.node() == w.name("n2");
    w.never(&w.key(CLAIM, "running"), "disturbed", disturbed).await
}

/// n1 with a running VM and an idle claim, and n2 with room for both. Returns the VMI.
async fn before_maintenance(w: &World, on_cordon: &str) -> Result<Value> {
    w.create(w.class("gpu").spec(json!({"onCordon": on_cordon}))).await?;
    node_with_agent(w, 2).await?;
    w.hold("idle", 1, "n1").await?;
    w.hold("running", 1, "n1").await?;
    w.create(w.vm("vm").using("running")).await?;
    w.add_node(w.node("n2", 2)).await?;
    w.free(2).await?;
    w.vm_runs("vm", "n1").await
}

async fn drain(w: &World) -> Result<()> {
    w.note("drain n1".into());
    let command = ["drain", &w.name("n1"), "--delete-emptydir-data", "--timeout=120s"];
    w.local()?.kubectl(&command).await.map(drop)
}

/// The node stays down for longer than the grace period, and returns before its device plugin does.
async fn reboot(w: &World) -> Result<()> {
    // A claim on a second node that goes down later shows when that period is over.
    let witness = &w.name("witness");
    let source = json!({"devicePlugin": {"resourceName": format!("{}-witness", w.resource())}});
    let offered = json!({"allocatable": {format!("{}-witness", w.resource()): "1"}});
    w.create(w.class("witness").spec(json!({"source": source}))).await?;
    w.add_node(w.node("witness", 0).with(json!({"status": offered}))).await?;
    w.create(w.claim("witness", 1).spec(json!({"className": witness}))).await?;
    w.claim_is("witness", "Bound", "witness").await?;
    w.set_ready("n1", false).await?;
    w.set_allocatable("n1", 0).await?;
    w.set_ready("witness", false).await?;
    w.claim_is("witness", "Lost", "witness").await?;

    w.set_ready("n1", true).await?;
    serves(w, 0).await?;
    w.set_allocatable("n1", 2).await?;
    serves(w, 2).await
}

async fn a_drained_node_gives_up_its_move_claims(w: &World) -> Result<()> {
    let vmi = before_maintenance(w, "Move").await?;
    w.set_cordoned("n1", true).await?;
    w.claim_is("idle", "Bound", "n2").await?;
    w.claim_is("running", "Attached", "n1").await?;
    drain(w).await?;
    w.vm_runs_anew(&vmi, "n2").await?;

    reboot(w).await?;
    w.free(0).await?;
    w.set_cordoned("n1", false).await?;
    w.hold("new", 2, "n1").await?;

    // With no room elsewhere, a claim stays and says why.
    w.set_cordoned("n1", true).await?;
    let claim = w.claim_waits("new", "Cordoned", &[&w.name("n1")]).await?;
    ensure!(claim.phase() == "Bound", "it is {}", claim.phase());
    w.set_cordoned("n1", false).await?;
    w.until(&claim.key(CLAIM), "done waiting", |claim| !claim.is("Waiting")).await.map(drop)
}

async fn a_drained_node_keeps_its_stay_claims(w: &World) -> Result<()> {
    before_maintenance(w, "Stay").await?;
    drain(w).await?;
    w.pod_waits("vm", "Cordoned", &[&w.name("n1")]).await?;
    reboot(w).await?;
    w.set_cordoned("n1", false).await?;
    w.vm_runs("vm", "n1").await?;
    for claim in ["idle", "running"] {
        let left = |claim: &Value| claim.phase() == "Lost" || claim.node() == w.name("n2");
        w.never(&w.key(CLAIM, claim), "taken off its node", left).await?;
    }
    w.free(2).await
}

async fn a_node_goes_down_under_a_running_vm(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("idle", 1, "n1").await?;
    w.hold("running", 1, "n1").await?;
    w.create(w.vm("vm").using("running")).await?;
    let vmi = w.vm_runs("vm", "n1").await?;
    w.add_node(w.node("n2", 2)).await?;

    w.set_ready("n1", false).await?;
    w.claim_is("idle", "Bound", "n2").await?;
    w.claim_is("running", "Lost", "n1").await?;
    w.free(1).await?;
    w.set_ready("n1", true).await?;
    w.claim_is("running", "Attached", "n1").await?;
    ensure!(w.get(&w.key(VMI, "vm")).await?.uid() == vmi.uid(), "the VM was restarted");

    // This time it stays down, and an admin clears the pod away.
    let launcher = w.pod_runs("vm", "n1").await?;
    w.set_ready("n1", false).await?;
    w.claim_is("running", "Lost", "n1").await?;
    w.client.delete_with(&launcher.key(POD), json!({"gracePeriodSeconds": 0})).await?;
    w.vm_runs_anew(&vmi, "n2").await.map(drop)
}

async fn the_claims_of_a_deleted_node_are_first_in_line(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.create(w.claim("older", 3)).await?;
    w.hold("a", 1, "n1").await?;
    w.hold("b", 1, "n1").await?;
    w.create(w.vm("vm").using("a, b").spec(json!({"runStrategy": "Halted"}))).await?;
    w.add_node(w.node("n2", 1)).await?;
    w.add_node(w.node("n3", 1)).await?;
    w.free(2).await?;

    // The VM needs both on one node, so two nodes with one unit each are of no use.
    w.delete(&w.key(NODE, "n1")).await?;
    w.claim_is("a", "Lost", "n1").await?;
    w.claim_is("b", "Lost", "n1").await?;
    w.add_node(w.node("n4", 3)).await?;
    w.claim_is("a", "Bound", "n4").await?;
    w.claim_is("b", "Bound", "n4").await?;
    w.claim_waits("older", "Capacity", &[]).await.map(drop)
}

async fn a_restart_of_kubelet_moves_nothing(w: &World) -> Result<()> {
    w.create(w.class("gpu")).await?;
    node_with_agent(w, 3).await?;
    let held = w.hold("held", 1, "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    w.free(3).await?;

    w.set_allocatable("n1", 0).await?;
    serves(w, 0).await?;
    w.free(1).await?;
    w.create(w.claim("new", 2)).await?;
    w.claim_waits("new", "Capacity", &[]).await?;
    w.set_allocatable("n1", 3).await?;
    w.claim_is("new", "Bound", "n1").await?;
    ensure!(w.get(&held.key(CLAIM)).await? == held, "the held claim was changed");
    Ok(())
}

async fn two_classes_on_one_node_stop_new_bookings(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("held", 1, "n1").await?;
    w.create(w.class("twin").spec(json!({"nodeSelector": {"twin": "true"}}))).await?;
    w.patch(&w.key(NODE, "n1"), json!({}).labelled(json!({"twin": "true"}))).await?;
    for class in ["gpu", "twin"] {
        w.condition_is(&w.key(CLASS, class), "ResourceNameConflict", true).await?;
    }
    w.create(w.claim("new", 1)).await?;
    w.claim_waits("new", "Capacity", &[]).await?;
    w.create(w.vm("vm").using("held")).await?;
    w.vm_runs("vm", "n1").await?;
    w.delete(&w.key(CLASS, "twin")).await?;
    w.claim_is("new", "Bound", "n1").await.map(drop)
}
