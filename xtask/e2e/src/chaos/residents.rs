//! Claims that are booked before the faults begin, and that none of the restless tenants touches.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;

use super::rig::Rig;
use super::site::{CLASSES, CPU_MODEL, FAILING, LAB, LENDERS_NODE};
use super::tenant;
use crate::client::{Answer, Client};
use crate::harness::{Build, HOSTNAME, lending};
use crate::kinds::{CLAIM, Key, NODE, POD, VM, VMI};
use crate::object::{Object, blank};

/// A VM with a CPU model that has run and is stopped, and its claim.
const OWNER: &str = "owner";

/// A VM, its claim, which lends, and with a number the pods that borrow from it.
const LENDER: &str = "lender";

pub async fn settle(rig: &Rig) -> Result<()> {
    let (claim, vm) = (CLAIM.key(LAB, LENDER), VM.key(LAB, LENDER));
    let order = json!({"className": CLASSES[0], "nodeSelector": {HOSTNAME: LENDERS_NODE}});
    rig.admin.create(&lending(blank(&claim).spec(order))).await?;
    until_phase(rig, &claim, "Bound").await?;
    rig.admin
        .create(&tenant::vm(&vm, None).using(LENDER).spec(json!({"runStrategy": "Halted"})))
        .await?;
    until_phase(rig, &borrow(&rig.admin, 0).await?, "Running").await?;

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

/// A pod that only the lender's unit can serve.
async fn borrow(admin: &Client, number: u64) -> Answer<Key> {
    let key = POD.key(LAB, &format!("{LENDER}-{number}"));
    let pod = tenant::pod(&key).spec(json!({"nodeSelector": {HOSTNAME: LENDERS_NODE}}));
    let pod = pod.asking(&super::site::resource(CLASSES[0]), 1).borrowing().slow_to_stop(3);
    admin.create(&pod).await.map(|_| key)
}

/// Starts and stops the lender's VM, with a new borrower for each stop. Never returns.
pub async fn lend_and_take_back(admin: &Client, mut dice: Rng) {
    for number in 1.. {
        for strategy in ["Always", "Halted"] {
            tokio::time::sleep(Duration::from_secs(dice.u64(4..20))).await;
            // A step that the API server missed is no loss.
            let _ =
                admin.patch(&VM.key(LAB, LENDER), json!({"spec": {"runStrategy": strategy}})).await;
        }
        let _ = admin.delete(&POD.key(LAB, &format!("{LENDER}-{}", number - 1))).await;
        let _ = borrow(admin, number).await;
    }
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

/// No node that they need has failed, so they must run whatever else waits or borrows.
pub async fn start_the_owners(rig: &Rig) -> Result<()> {
    for name in [OWNER, LENDER] {
        rig.admin.patch(&VM.key(LAB, name), json!({"spec": {"runStrategy": "Always"}})).await?;
        until_phase(rig, &VMI.key(LAB, name), "Running").await?;
    }
    Ok(())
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
