//! Nothing that is done to an idle claim, or asked for meanwhile, keeps its owner from starting.

use anyhow::{Result, ensure};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World};
use crate::kinds::{CLAIM, NODE, POD, RESOURCE_QUOTA, STATEFUL_SET, VOLUME_CLAIM};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::kubevirt::launcher::SCHEDULABLE;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(owner_keeps_the_node_with_its_cpu_model),
        scenario!(owner_keeps_the_node_with_dedicated_cpus),
        scenario!(owner_keeps_the_node_with_hugepages),
        scenario!(owner_keeps_the_node_that_its_instancetype_selects),
        scenario!(owner_keeps_the_node_with_its_tpm_state),
        scenario!(owner_keeps_the_node_that_runs_vms),
        scenario!(owner_keeps_the_node_with_enough_memory),
        scenario!(owner_keeps_the_node_with_its_statefulsets_volume),
        scenario!(owner_keeps_its_node_through_a_cordon),
        scenario!(owner_that_never_ran_keeps_its_node),
        scenario!(owner_is_moved_to_a_node_that_it_can_run_on),
        scenario!(owner_keeps_its_share_of_a_resource_quota),
        scenario!(owner_keeps_its_quota_from_pods_that_come_at_once).alone(),
    ]
}

fn milan() -> (Value, Value) {
    let node = json!({}).labelled(json!({"cpu-model.node.kubevirt.io/EPYC-Milan": "true"}));
    (node, domain(json!({"cpu": {"model": "EPYC-Milan"}})))
}

fn domain(fields: Value) -> Value {
    json!({"spec": {"domain": fields}})
}

/// n1 has two units and whatever `special` adds. The claim `a` holds one of them.
async fn hold_on_n1(w: &World, special: Value) -> Result<()> {
    w.create(w.class("gpu")).await?;
    w.add_node(w.node("n1", 2).with(special)).await?;
    w.hold("a", 1, "n1").await.map(drop)
}

async fn run_and_stop(w: &World, vm: Value) -> Result<()> {
    w.create(vm.using("a")).await?;
    w.vm_runs("owner", "n1").await?;
    // A busy controller could miss so short a run.
    let is_recorded = |it: &Value| {
        it.at("/status/lastUse").is_object() && it.at("/status/lastUse/unrecorded") != "PodNotSeen"
    };
    w.until(&w.key(CLAIM, "a"), "with the launcher's needs", is_recorded).await?;
    w.stop_vm("owner").await?;
    w.claim_is("a", "Bound", "n1").await.map(drop)
}

/// An order comes that would fit if `a` moved to `n2`. It must wait.
async fn press_for_n1(w: &World, n2: Value) -> Result<()> {
    w.add_node(n2).await?;
    w.free(2).await?;
    // The first order may say that it waits while a move is in flight. The second's reason comes after that move.
    for (order, units) in [("large", 2), ("later", 9)] {
        let key = w.create(w.claim(order, units)).await?.key(CLAIM);
        w.until(&key, "decided on", |claim| claim.is("Waiting") || claim.is("Ready")).await?;
    }
    w.delete(&w.key(CLAIM, "later")).await?;
    stayed_on_n1(w).await?;
    w.claim_waits("large", "Capacity", &[]).await.map(drop)
}

async fn stayed_on_n1(w: &World) -> Result<()> {
    w.never(&w.key(CLAIM, "a"), "moved", |claim| claim.node() == w.name("n2")).await
}

async fn starts_again(w: &World) -> Result<()> {
    stayed_on_n1(w).await?;
    w.set_run_strategy("owner", "Always").await?;
    w.vm_runs("owner", "n1").await?;
    stayed_on_n1(w).await
}

async fn keeps_n1(w: &World, special: Value, vm: Value) -> Result<()> {
    hold_on_n1(w, special).await?;
    run_and_stop(w, vm).await?;
    press_for_n1(w, w.node("n2", 1)).await?;
    starts_again(w).await
}

async fn owner_keeps_the_node_with_its_cpu_model(w: &World) -> Result<()> {
    let (node, vm) = milan();
    keeps_n1(w, node, w.vm("owner").running(vm)).await
}

async fn owner_keeps_the_node_with_dedicated_cpus(w: &World) -> Result<()> {
    let node = json!({}).labelled(json!({"kubevirt.io/cpumanager": "true"}));
    let vm = domain(json!({"cpu": {"dedicatedCpuPlacement": true}}));
    keeps_n1(w, node, w.vm("owner").running(vm)).await
}

async fn owner_keeps_the_node_with_hugepages(w: &World) -> Result<()> {
    let node = json!({"status": {"allocatable": {"hugepages-1Gi": "4Gi"}}});
    let vm = domain(json!({"memory": {"hugepages": {"pageSize": "1Gi"}}}));
    keeps_n1(w, node, w.vm("owner").running(vm)).await
}

async fn owner_keeps_the_node_that_its_instancetype_selects(w: &World) -> Result<()> {
    let tier = json!({"tier": "fast"});
    let fast = w.create(w.instancetype("fast").spec(json!({"nodeSelector": tier}))).await?;
    keeps_n1(w, json!({}).labelled(tier), w.vm_of("owner", &fast)).await
}

async fn owner_keeps_the_node_with_enough_memory(w: &World) -> Result<()> {
    let node = json!({"status": {"allocatable": {"memory": "1Ti"}}});
    let vm = domain(json!({"memory": {"guest": "512Gi"}}));
    keeps_n1(w, node, w.vm("owner").running(vm)).await
}

async fn owner_keeps_the_node_with_its_tpm_state(w: &World) -> Result<()> {
    let vm = w.vm("owner").running(domain(json!({"devices": {"tpm": {"persistent": true}}})));
    let provision = async {
        let state = w.until_any(VOLUME_CLAIM, "for the VM's state", |_| true).await?;
        w.bind_local_volume(&state, "n1").await
    };
    tokio::try_join!(keeps_n1(w, json!({}), vm), provision).map(drop)
}

async fn owner_keeps_the_node_that_runs_vms(w: &World) -> Result<()> {
    hold_on_n1(w, json!({})).await?;
    run_and_stop(w, w.vm("owner")).await?;
    press_for_n1(w, w.node("n2", 1).labelled(json!({SCHEDULABLE: null}))).await?;
    starts_again(w).await
}

async fn owner_that_never_ran_keeps_its_node(w: &World) -> Result<()> {
    let (node, vm) = milan();
    hold_on_n1(w, node).await?;
    w.create(w.vm("owner").running(vm).using("a").spec(json!({"runStrategy": "Halted"}))).await?;
    press_for_n1(w, w.node("n2", 1)).await?;
    starts_again(w).await
}

async fn owner_keeps_the_node_with_its_statefulsets_volume(w: &World) -> Result<()> {
    hold_on_n1(w, json!({})).await?;
    let size =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let disk = w.create(blank(&w.key(VOLUME_CLAIM, "data-db-0")).spec(size.clone())).await?;
    w.bind_local_volume(&disk, "n1").await?;
    let disks = json!({"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": size}]});
    w.create(w.workload(STATEFUL_SET, "db", 1, w.pod("").using("a")).spec(disks)).await?;
    let scale = async |replicas: u32| {
        w.patch(&w.key(STATEFUL_SET, "db"), json!({"spec": {"replicas": replicas}})).await
    };
    w.pod_runs("db-0", "n1").await?;
    scale(0).await?;
    w.gone(&w.key(POD, "db-0")).await?;
    w.claim_is("a", "Bound", "n1").await?;
    press_for_n1(w, w.node("n2", 1)).await?;
    scale(1).await?;
    w.pod_runs("db-0", "n1").await?;
    stayed_on_n1(w).await
}

async fn owner_keeps_its_node_through_a_cordon(w: &World) -> Result<()> {
    let (node, vm) = milan();
    hold_on_n1(w, node).await?;
    run_and_stop(w, w.vm("owner").running(vm)).await?;
    w.add_node(w.node("n2", 1)).await?;
    w.free(2).await?;
    w.set_cordoned("n1", true).await?;
    let is_decided = |claim: &Value| claim.is("Waiting") || claim.node() != w.name("n1");
    w.until(&w.key(CLAIM, "a"), "decided on", is_decided).await?;
    stayed_on_n1(w).await?;
    w.set_cordoned("n1", false).await?;
    w.free(2).await?;
    w.create(w.raw_pod("rival", 2)).await?;
    w.pod_waits("rival", "Capacity", &[]).await?;
    starts_again(w).await?;
    w.never_scheduled("rival").await
}

async fn owner_is_moved_to_a_node_that_it_can_run_on(w: &World) -> Result<()> {
    let (node, vm) = milan();
    hold_on_n1(w, node.clone()).await?;
    run_and_stop(w, w.vm("owner").running(vm)).await?;
    press_for_n1(w, w.node("n2", 1)).await?;
    w.patch(&w.key(NODE, "n2"), node).await?;
    w.claim_is("large", "Bound", "n1").await?;
    w.set_run_strategy("owner", "Always").await?;
    w.vm_runs("owner", "n2").await.map(drop)
}

async fn limit_gpus(w: &World, name: &str, most: &str) -> Result<()> {
    let hard = json!({"hard": {format!("requests.{}", w.resource()): most}});
    let quota = w.create(blank(&w.key(RESOURCE_QUOTA, name)).spec(hard)).await?;
    w.until(&quota.key(RESOURCE_QUOTA), "counted", |it| it.at("/status/used").is_object())
        .await
        .map(drop)
}

async fn owner_keeps_its_quota_from_pods_that_come_at_once(w: &World) -> Result<()> {
    // Replicas do not know of each other's admissions.
    w.local()?.stop("webhook-1").await?;
    w.offer(&[("n1", 8)]).await?;
    limit_gpus(w, "gpus", "4").await?;
    w.hold("a", 2, "n1").await?;
    w.refused(w.raw_pod("large", 3), &["idle GPUClaims"]).await?;
    let pods = (0..8).map(|index| w.create(w.raw_pod(&format!("job-{index}"), 1)));
    let created = join_all(pods).await.into_iter().flatten().count();
    ensure!(created == 2, "{created} pods were let in, where the quota has room for 2");
    w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await.map(drop)
}

async fn owner_keeps_its_share_of_a_resource_quota(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    limit_gpus(w, "two-gpus", "2").await?;
    w.admitted(w.raw_pod("rival", 1), &[]).await?;
    w.hold("a", 2, "n1").await?;
    w.refused(w.raw_pod("rival", 1), &["ResourceQuota", "two-gpus"]).await?;
    w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await.map(drop)
}
