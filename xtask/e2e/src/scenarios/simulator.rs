//! What the other scenarios take for granted of the simulator, shown with devices that gpuclaim leaves alone.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::harness::{Build, Scenario, World};
use crate::kinds::{POD, VM, VMI};
use crate::object::Object;
use crate::scenario;

/// One of the standard setup's `ignoredResourceNames`.
const NIC: &str = "nvidia.com/nic";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(without_a_claim_a_stopped_vm_loses_its_device),
        scenario!(simulated_vms_follow_their_run_strategy),
    ]
}

async fn without_a_claim_a_stopped_vm_loses_its_device(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 0).with(json!({"status": {"allocatable": {NIC: "1"}}}))).await?;
    w.create(w.vm("first").asking(NIC, 1)).await?;
    w.vm_runs("first", "n1").await?;
    w.create(w.vm("second").asking(NIC, 1)).await?;
    unschedulable(w, "second").await?;
    w.stop_vm("first").await?;
    w.vm_runs("second", "n1").await?;
    w.set_run_strategy("first", "Always").await?;
    unschedulable(w, "first").await?;

    w.create(w.pod("excess").asking(NIC, 1).spec(json!({"nodeName": w.name("n1")}))).await?;
    let rejected = |pod: &serde_json::Value| pod.at("/status/reason") == "UnexpectedAdmissionError";
    w.until(&w.key(POD, "excess"), "rejected by kubelet", rejected).await.map(drop)
}

async fn unschedulable(w: &World, vm: &str) -> Result<()> {
    let (key, status) = (w.key(VM, vm), "ErrorUnschedulable");
    w.until(&key, status, |vm| vm.at("/status/printableStatus") == status).await.map(drop)
}

async fn simulated_vms_follow_their_run_strategy(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 0)).await?;
    let end = async |vm: &str, phase: &str| {
        let launcher = w.pod_runs(vm, "n1").await?;
        w.patch_status(&launcher.key(POD), json!({"phase": phase})).await
    };
    for (vm, strategy, phase) in
        [("always", "Always", "Succeeded"), ("rerun", "RerunOnFailure", "Failed")]
    {
        w.create(w.vm(vm).spec(json!({"runStrategy": strategy}))).await?;
        let first = w.vm_runs(vm, "n1").await?;
        end(vm, phase).await?;
        w.vm_runs_anew(&first, "n1").await?;
    }
    end("rerun", "Succeeded").await?;
    w.gone(&w.key(VMI, "rerun")).await?;

    w.create(w.vm("manual").spec(json!({"runStrategy": "Manual"}))).await?;
    let ask = async |action: &str| {
        w.patch_status(&w.key(VM, "manual"), json!({"stateChangeRequests": [{"action": action}]}))
            .await
    };
    ask("Start").await?;
    w.vm_runs("manual", "n1").await?;
    w.until(&w.key(VM, "manual"), "ready", |vm| vm.is("Ready")).await?;
    ask("Stop").await?;
    w.gone(&w.key(VMI, "manual")).await?;
    ensure!(
        w.get(&w.key(VMI, "rerun")).await?.is_null(),
        "a guest that powered off was started again"
    );
    Ok(())
}
