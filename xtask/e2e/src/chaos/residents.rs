//! Claims that are booked before the faults begin, and that no tenant touches.

use anyhow::{Result, ensure};
use serde_json::json;

use super::rig::Rig;
use super::site::{CLASSES, CPU_MODEL, FAILING, LAB};
use super::tenant;
use crate::harness::Build;
use crate::kinds::{CLAIM, Key, NODE, VM, VMI};
use crate::object::{Object, blank};

/// A VM with a CPU model that has run and is stopped, and its claim.
const OWNER: &str = "owner";

pub async fn settle(rig: &Rig) -> Result<()> {
    // Repacking and cordons will try to move these, and never can.
    for class in CLASSES {
        hold(rig, &CLAIM.key(FAILING, &format!("idle-{class}")), class).await?;
    }
    let (claim, vm) = (CLAIM.key(LAB, OWNER), VM.key(LAB, OWNER));
    hold(rig, &claim, CLASSES[1]).await?;
    rig.admin.create(&tenant::vm(&vm, Some(CPU_MODEL)).using(OWNER)).await?;
    until_phase(rig, &VMI.key(LAB, OWNER), "Running").await?;
    rig.admin.patch(&vm, json!({"spec": {"runStrategy": "Halted"}})).await?;
    until_phase(rig, &claim, "Bound").await
}

/// While there is room, so that every run has one such move to judge. The fullest node with room lacks the
/// owner's CPU model.
pub async fn cordon_the_owners_node(rig: &Rig) -> Result<()> {
    let claim = CLAIM.key(LAB, OWNER).path();
    let home = NODE.key("", rig.admin.read(&claim).await?.node());
    rig.admin.patch(&home, json!({"spec": {"unschedulable": true}})).await?;
    rig.until("the owner's claim to leave its cordoned node", async || {
        ensure!(rig.admin.read(&claim).await?.node() != home.name, "it is on {}", home.name);
        Ok(())
    })
    .await?;
    rig.admin.patch(&home, json!({"spec": {"unschedulable": false}})).await?;
    Ok(())
}

/// No node with its model and class has failed, so it must run whatever else waits.
pub async fn start_the_owner(rig: &Rig) -> Result<()> {
    rig.admin.patch(&VM.key(LAB, OWNER), json!({"spec": {"runStrategy": "Always"}})).await?;
    until_phase(rig, &VMI.key(LAB, OWNER), "Running").await
}

async fn hold(rig: &Rig, claim: &Key, class: &str) -> Result<()> {
    rig.admin.create(&blank(claim).spec(json!({"className": class}))).await?;
    until_phase(rig, claim, "Bound").await
}

async fn until_phase(rig: &Rig, key: &Key, phase: &str) -> Result<()> {
    rig.until(&format!("{key} to be {phase}"), async || {
        let object = rig.admin.read(&key.path()).await?;
        ensure!(object.phase() == phase, "its status is {}", object["status"]);
        Ok(())
    })
    .await
}
