//! What the other scenarios take for granted of the simulator, shown with devices that gpuclaim leaves alone.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World};
use crate::kinds::{EVENT, INSTANCETYPE, POD, POOL, RESOURCE_QUOTA, VM, VMI, VOLUME_CLAIM};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::kubevirt::VM_GENERATION;

/// One of the standard setup's `ignoredResourceNames`.
const NIC: &str = "nvidia.com/nic";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(without_a_claim_a_stopped_vm_loses_its_device),
        scenario!(simulated_vms_follow_their_run_strategy),
        scenario!(simulated_vms_wait_after_a_deleted_launcher),
        scenario!(simulated_launchers_need_what_the_domain_implies),
        scenario!(simulated_refusals_keep_the_first_error_until_a_change),
        scenario!(simulated_edits_reach_the_vmi_and_not_its_launcher),
        scenario!(simulated_pools_use_instancetypes),
        scenario!(simulated_vms_migrate_or_refuse_eviction).local(),
    ]
}

async fn without_a_claim_a_stopped_vm_loses_its_device(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 0).with(json!({"status": {"allocatable": {NIC: "1"}}}))).await?;
    w.create(w.vm("first").asking(NIC, 1)).await?;
    w.vm_runs("first", "n1").await?;
    w.create(w.vm("second").asking(NIC, 1)).await?;
    w.vm_shows("second", "ErrorUnschedulable").await?;
    w.stop_vm("first").await?;
    w.vm_runs("second", "n1").await?;
    w.set_run_strategy("first", "Always").await?;
    w.vm_shows("first", "ErrorUnschedulable").await?;

    w.create(w.pod("excess").asking(NIC, 1).spec(json!({"nodeName": w.name("n1")}))).await?;
    let rejected = |pod: &Value| pod.at("/status/reason") == "UnexpectedAdmissionError";
    w.until(&w.key(POD, "excess"), "rejected by kubelet", rejected).await.map(drop)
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

async fn simulated_vms_wait_after_a_deleted_launcher(w: &World) -> Result<()> {
    w.create(w.vm("vm")).await?;
    let waiting = w.vm_shows("vm", "ErrorUnschedulable").await?;
    ensure!(waiting.condition("PodScheduled")["status"] == "False", "no condition was copied");
    w.delete(&w.until_any(POD, "there", |_| true).await?.key(POD)).await?;
    let failed = w.vm_shows("vm", "CrashLoopBackOff").await?;
    w.add_node(w.node("n1", 0)).await?;
    let vmi = w.vm_runs("vm", "n1").await?;
    let (made, due) = (
        vmi.text("/metadata/creationTimestamp"),
        failed.text("/status/startFailure/retryAfterTimestamp"),
    );
    ensure!(!due.is_empty() && made >= due, "it was started at {made}, and was due at {due}");
    Ok(())
}

async fn simulated_launchers_need_what_the_domain_implies(w: &World) -> Result<()> {
    w.add_node(w.node("plain", 0)).await?;
    w.create(w.vm("vm").running(json!({"spec": {"domain": {
        "cpu": {"model": "EPYC-Milan", "dedicatedCpuPlacement": true},
        "memory": {"hugepages": {"pageSize": "2Mi"}}, "devices": {"tpm": {"persistent": true}},
    }}})))
    .await?;
    let is_state = |claim: &Value| claim.name().starts_with("persistent-state-for-vm-");
    let state = w.until_any(VOLUME_CLAIM, "for the VM's state", is_state).await?;
    w.bind_local_volume(&state, "able").await?;
    w.vm_shows("vm", "ErrorUnschedulable").await?;
    let labels =
        json!({"cpu-model.node.kubevirt.io/EPYC-Milan": "true", "kubevirt.io/cpumanager": "true"});
    let pages = json!({"status": {"allocatable": {"hugepages-2Mi": "2Gi"}}});
    w.add_node(w.node("able", 0).labelled(labels).with(pages)).await?;
    w.vm_runs("vm", "able").await?;

    w.stop_vm("vm").await?;
    w.set_run_strategy("vm", "Always").await?;
    let launcher = w.pod_runs("vm", "able").await?;
    let mounted = launcher.at("/spec/volumes/1/persistentVolumeClaim/claimName");
    ensure!(mounted == state.name(), "the second launcher mounts {mounted}");
    Ok(())
}

/// Quotas do the refusing, since gpuclaim wakes the VMs that it has refused itself.
async fn simulated_refusals_keep_the_first_error_until_a_change(w: &World) -> Result<()> {
    let forbid = async |quota: &str| {
        let (key, hard) = (w.key(RESOURCE_QUOTA, quota), json!({"pods": "0"}));
        w.create(blank(&key).spec(json!({"hard": hard}))).await?;
        w.until(&key, "counted", |quota| quota.at("/status/used").is_object()).await
    };
    let first = forbid("first").await?;
    w.add_node(w.node("n1", 0)).await?;
    w.refused(w.pod("probe"), &["exceeded quota: first"]).await?;
    w.create(w.vm("vm")).await?;
    w.condition_is(&w.key(VM, "vm"), "Synchronized", false).await?;
    let second = forbid("second").await?;
    w.delete(&first.key(RESOURCE_QUOTA)).await?;
    w.refused(w.pod("probe"), &["exceeded quota: second"]).await?;
    let vmi = w.key(VMI, "vm");
    w.exhaust_retries(&vmi).await?;
    w.until_any(EVENT, "with the latest error", |it| it.text("/message").contains("quota: second"))
        .await?;

    w.delete(&second.key(RESOURCE_QUOTA)).await?;
    w.admitted(w.pod("probe"), &[]).await?;
    w.create(w.vm("later")).await?;
    w.vm_runs("later", "n1").await?;
    let stale = w.get(&vmi).await?.condition("Synchronized").clone();
    ensure!(stale.text("/message").contains("quota: first"), "the condition is {stale}");
    w.patch(&vmi, json!({}).annotated(json!({"note": "any"}))).await?;
    w.vm_runs("vm", "n1").await.map(drop)
}

async fn simulated_edits_reach_the_vmi_and_not_its_launcher(w: &World) -> Result<()> {
    let (vm, vmi) = (w.key(VM, "vm"), w.key(VMI, "vm"));
    let template = |spec: Value| json!({"spec": {"template": {"spec": spec}}});
    w.create(w.vm("vm").with(template(json!({"nodeSelector": {"disk": "sdd"}})))).await?;
    w.vm_shows("vm", "ErrorUnschedulable").await?;
    w.set_run_strategy("vm", "RerunOnFailure").await?;
    w.until(&vmi, "of generation 2", |vmi| vmi.annotation(VM_GENERATION) == Some("2")).await?;

    w.patch(&vm, template(json!({"nodeSelector": {"disk": "ssd"}}))).await?;
    let updated =
        w.until(&vmi, "corrected", |vmi| vmi.at("/spec/nodeSelector/disk") == "ssd").await?;
    let launcher = w.until_any(POD, "there", |_| true).await?;
    let generations = [&updated, &launcher].map(|it| it.annotation(VM_GENERATION));
    ensure!(generations == [Some("2"), Some("1")], "the VMI and its pod are of {generations:?}");
    ensure!(launcher.at("/spec/nodeSelector/disk") == "sdd", "the launcher was corrected");

    w.patch(&vm, template(json!({"domain": {"cpu": {"model": "EPYC"}}}))).await?;
    w.condition_is(&vm, "RestartRequired", true).await.map(drop)
}

async fn simulated_pools_use_instancetypes(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 0).with(json!({"status": {"allocatable": {NIC: "2"}}}))).await?;
    let extras =
        json!({"annotations": {"size": "small"}, "gpus": [{"name": "nic", "deviceName": NIC}]});
    let small = w.create(w.instancetype("small").spec(extras)).await?;
    let pool = w.create(w.pool(2, w.vm_of("desk", &small))).await?.key(POOL);
    let first = w.vm_runs("desk-0", "n1").await?;
    let launcher = w.pod_runs("desk-1", "n1").await?;
    let has_all = launcher.annotation("size") == Some("small")
        && launcher.at("/spec/containers/0/resources/limits")[NIC] == "1"
        && w.selector()
            .entries("")
            .all(|(key, value)| launcher.at("/spec/nodeSelector")[key] == *value);
    ensure!(has_all, "the launcher is {launcher}");

    // A VM keeps the instancetype that it first saw.
    w.patch(&small.key(INSTANCETYPE), json!({"spec": {"annotations": {"size": "large"}}})).await?;
    let vm = json!({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}});
    w.patch(&pool, json!({"spec": {"replicas": 1, "virtualMachineTemplate": vm}})).await?;
    w.gone(&w.key(VM, "desk-1")).await?;
    let second = w.vm_runs_anew(&first, "n1").await?;
    let seen = (second.label("version"), second.annotation("size"));
    ensure!(seen == (Some("2"), Some("small")), "the restarted VM has {seen:?}");
    Ok(())
}

async fn simulated_vms_migrate_or_refuse_eviction(w: &World) -> Result<()> {
    let vm = |name| w.vm(name).running(json!({"spec": {"evictionStrategy": "LiveMigrate"}}));
    w.add_node(w.node("n1", 0).with(json!({"status": {"allocatable": {NIC: "1"}}}))).await?;
    w.create(vm("mobile")).await?;
    w.create(vm("fixed").asking(NIC, 1)).await?;
    let vmi = w.vm_runs("mobile", "n1").await?;
    let source = w.pod_runs("mobile", "n1").await?;
    w.add_node(w.node("n2", 0)).await?;
    w.migrate("mobile", "n2").await?;
    w.until(&source.key(POD), "Succeeded", |pod| pod.phase() == "Succeeded").await?;
    w.set_cordoned("n2", true).await?;
    ensure!(w.vm_runs("mobile", "n1").await?.uid() == vmi.uid(), "the VM was restarted");

    w.condition_is(&w.key(VM, "fixed"), "LiveMigratable", false).await?;
    w.eviction_refused("fixed", "n1").await?;
    let migration = w.start_migration("fixed").await?;
    w.until(&migration, "Failed", |it| it.phase() == "Failed").await.map(drop)
}
