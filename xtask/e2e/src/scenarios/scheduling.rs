//! GPU pods that our scheduler places: the rules of stock Kubernetes hold, and held units stay held.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use http::Method;
use serde_json::{Value, json};

use crate::client::JSON;
use crate::harness::{
    Build, HOSTNAME, Scenario, World, apart, is_gated, is_of, is_unschedulable, mounting,
};
use crate::kinds::{CLAIM, DEPLOYMENT, JOB, NODE, POD, STATEFUL_SET, VOLUME_CLAIM};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(vms_with_a_hard_spread_get_a_node_each),
        scenario!(replicas_with_anti_affinity_all_run),
        scenario!(replicas_spread_and_other_pods_pack),
        scenario!(a_pod_runs_where_its_unbound_volume_can_be),
        scenario!(a_node_is_kept_while_a_volume_is_made_there),
        scenario!(a_pod_with_a_missing_volume_keeps_no_gpu),
        scenario!(an_urgent_pod_preempts_for_cpu_and_for_a_gpu),
        scenario!(a_freed_unit_goes_to_the_urgent_pod),
        scenario!(an_urgent_pod_does_not_preempt_an_owner),
        scenario!(a_pod_too_many_is_unschedulable),
        scenario!(own_tolerations_open_a_tainted_node),
        scenario!(a_pod_for_another_scheduler_leaves_the_gate),
        scenario!(a_pod_that_spells_out_its_scheduler_can_be_applied_twice),
        scenario!(a_pod_without_gpus_may_name_our_scheduler),
        scenario!(two_hundred_pods_woken_at_once_take_no_held_unit).alone().heavy(),
    ]
}

/// Waits until so many pods of `app` run, and returns how many are on each node.
async fn running(w: &World, app: &str, count: usize) -> Result<Vec<usize>> {
    w.eventually(&format!("{count} pods of {app} running"), async || {
        let mut by_node = BTreeMap::<_, usize>::new();
        for pod in w.list(POD).await?.iter().filter(|it| is_of(it, app) && it.phase() == "Running")
        {
            *by_node.entry(pod.node().to_owned()).or_default() += 1;
        }
        ensure!(by_node.values().sum::<usize>() == count, "these run: {by_node:?}");
        Ok(by_node.into_values().collect())
    })
    .await
}

async fn urgency(w: &World) -> Result<Value> {
    w.create(w.priority_class("urgent", 1000)).await?;
    let spec = json!({"priorityClassName": w.name("urgent")});
    // The API server looks the class up in a cache.
    w.admitted(w.pod("trial").spec(spec.clone()), &[]).await.map(|_| spec)
}

/// Case 27.
async fn vms_with_a_hard_spread_get_a_node_each(w: &World) -> Result<()> {
    let spread = |vm: Value, app: &str| {
        let rule = json!({"maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": app}}});
        vm.running(json!({"metadata": {"labels": {"app": app}}, "spec": {"topologySpreadConstraints": [rule]}}))
    };
    w.offer(&[("n1", 2), ("n2", 2)]).await?;
    for name in ["a", "b"] {
        w.create(spread(w.vm(name).asking(&w.resource(), 1), "raw")).await?;
    }
    ensure!(running(w, "raw", 2).await? == [1, 1], "the raw VMs share a node");
    tokio::try_join!(w.stop_vm("a"), w.stop_vm("b"))?;
    w.free(4).await?;

    for name in ["c", "d"] {
        w.hold(name, 1, "n1").await?;
    }
    for name in ["c", "d"] {
        w.create(spread(w.vm(name).using(name), "named")).await?;
    }
    ensure!(running(w, "named", 2).await? == [1, 1], "the VMs on claims share a node");
    w.free(2).await
}

/// Case 28.
async fn replicas_with_anti_affinity_all_run(w: &World) -> Result<()> {
    w.offer(&["n1", "n2", "n3", "n4", "n5"].map(|name| (name, 8))).await?;
    let job = w.raw_pod("", 1).spec(apart("job"));
    w.create(w.workload(JOB, "job", 5, job)).await?;
    let set = w.workload(STATEFUL_SET, "set", 5, w.raw_pod("", 1).spec(apart("set")));
    w.create(set.spec(json!({"podManagementPolicy": "Parallel"}))).await?;
    for app in ["job", "set"] {
        ensure!(running(w, app, 5).await? == [1; 5], "two pods of {app} share a node");
    }
    w.free(30).await
}

async fn replicas_spread_and_other_pods_pack(w: &World) -> Result<()> {
    w.offer(&[("n1", 8), ("n2", 8), ("n3", 8)]).await?;
    for name in ["p1", "p2", "p3"] {
        w.create(w.raw_pod(name, 1).labelled(json!({"app": "bare"}))).await?;
    }
    ensure!(running(w, "bare", 3).await? == [3], "pods with no rule are on several nodes");
    w.create(w.workload(DEPLOYMENT, "web", 3, w.raw_pod("", 1))).await?;
    let spread = running(w, "web", 3).await?;
    ensure!(spread.len() > 1, "all replicas are on one node");
    Ok(())
}

/// Case 29.
async fn a_pod_runs_where_its_unbound_volume_can_be(w: &World) -> Result<()> {
    w.offer(&[("n1", 1), ("n2", 4)]).await?;
    for object in [w.storage_class(), w.local_volume("data", "n2"), w.volume_claim("data")] {
        w.create(object).await?;
    }
    w.create(w.raw_pod("pod", 1).spec(mounting("data"))).await?;
    w.pod_runs("pod", "n2").await?;
    w.claim_is("pod-gpu-0", "Attached", "n2").await.map(drop)
}

async fn a_node_is_kept_while_a_volume_is_made_there(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.create(w.storage_class().with(json!({"provisioner": "e2e.gpu.cozystack.io/local"}))).await?;
    let claim = w.create(w.volume_claim("data")).await?;
    w.create(w.raw_pod("pod", 1).spec(mounting("data"))).await?;
    w.free(0).await?;
    w.create(w.claim("rival", 1)).await?;
    w.claim_waits("rival", "Capacity", &[]).await?;
    ensure!(
        w.get(&w.key(VOLUME_CLAIM, "data")).await?.phase() == "Pending",
        "the volume came by itself"
    );

    // As a provisioner would.
    let reference = json!({"namespace": w.namespace, "name": "data", "uid": claim.uid()});
    w.create(w.local_volume("data", "n1").spec(json!({"claimRef": reference}))).await?;
    w.pod_runs("pod", "n1").await.map(drop)
}

/// Case 30.
async fn a_pod_with_a_missing_volume_keeps_no_gpu(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.create(w.raw_pod("broken", 1).spec(mounting("misspelt"))).await?;
    w.pod_waits("broken", "NodeRejected", &["PodScheduled"]).await?;
    w.create(w.raw_pod("healthy", 1)).await?;
    w.pod_runs("healthy", "n1").await?;
    w.never(&w.key(CLAIM, "broken-gpu-0"), "booked", |claim| !claim.node().is_empty()).await
}

/// Case 31.
async fn an_urgent_pod_preempts_for_cpu_and_for_a_gpu(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("idle", 1, "n1").await?;
    let urgent = urgency(w).await?;
    w.create(w.pod("cpu").asking("cpu", 16)).await?;
    w.pod_runs("cpu", "n1").await?;
    let first = w.create(w.raw_pod("first", 1).asking("cpu", 1).spec(urgent.clone())).await?;
    w.pod_runs("first", "n1").await?;
    w.gone(&w.key(POD, "cpu")).await?;
    w.delete(&first.key(POD)).await?;

    w.create(w.pod("owner").using("idle")).await?;
    w.create(w.raw_pod("gpu", 1)).await?;
    tokio::try_join!(w.pod_runs("owner", "n1"), w.pod_runs("gpu", "n1"))?;
    w.create(w.claim("older", 1)).await?;
    w.create(w.raw_pod("second", 1).spec(urgent)).await?;
    w.pod_runs("second", "n1").await?;
    w.gone(&w.key(POD, "gpu")).await?;
    w.never(&w.key(POD, "owner"), "preempted", Object::is_deleting).await
}

/// Case 31.
async fn a_freed_unit_goes_to_the_urgent_pod(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let (first, urgent) = (w.hold("first", 1, "n1").await?, urgency(w).await?);
    for (name, spec) in [("ordinary", json!({})), ("urgent", urgent)] {
        w.create(w.raw_pod(name, 1).spec(spec)).await?;
        w.pod_waits(name, "Capacity", &[]).await?;
        w.until(&w.key(POD, name), "unschedulable", is_unschedulable).await?;
    }
    w.delete(&first.key(CLAIM)).await?;
    w.pod_runs("urgent", "n1").await?;
    w.never_scheduled("ordinary").await
}

/// Case 32.
async fn an_urgent_pod_does_not_preempt_an_owner(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await?;
    w.create(w.raw_pod("urgent", 1).spec(urgency(w).await?)).await?;
    w.until(&w.key(POD, "urgent"), "unschedulable", is_unschedulable).await?;
    // By the time that it runs, a preemption would have shown.
    w.add_node(w.node("n2", 1)).await?;
    w.pod_runs("urgent", "n2").await?;
    w.never(&w.key(POD, "owner"), "preempted", Object::is_deleting).await
}

/// Case 33.
async fn a_pod_too_many_is_unschedulable(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let idle = w.hold("idle", 1, "n1").await?;
    for (name, words) in [("first", "reserved"), ("second", "Insufficient")] {
        let pod = w.create(w.raw_pod(name, 1)).await?;
        ensure!(!is_gated(&pod), "{name} was gated");
        let says = |pod: &Value| {
            is_unschedulable(pod) && pod.condition("PodScheduled").text("/message").contains(words)
        };
        w.until(&pod.key(POD), &format!("unschedulable, for {words}"), says).await?;
        w.pod_waits(name, "Capacity", &[]).await?;
        w.delete(&idle.key(CLAIM)).await?;
        w.pod_runs("first", "n1").await?;
    }
    Ok(())
}

/// Case 34.
async fn own_tolerations_open_a_tainted_node(w: &World) -> Result<()> {
    let taints = json!([{"key": "team", "value": "vision", "effect": "NoSchedule"}]);
    w.create(w.class("gpu")).await?;
    w.add_node(w.node("n1", 4).spec(json!({"taints": taints}))).await?;
    w.create(w.raw_pod("plain", 1)).await?;
    w.create(w.raw_pod("tolerant", 1).spec(json!({"tolerations": taints}))).await?;
    w.create(w.claim("own", 1).spec(json!({"tolerations": taints}))).await?;
    w.create(w.pod("user").using("own")).await?;
    tokio::try_join!(w.pod_runs("tolerant", "n1"), w.pod_runs("user", "n1"))?;
    w.pod_waits("plain", "Capacity", &["tainted"]).await?;
    w.never_scheduled("plain").await
}

/// Case 35.
async fn a_pod_for_another_scheduler_leaves_the_gate(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let pod = w
        .raw_pod("pod", 1)
        .asking("nvidia.com/gpumem", 3000)
        .spec(json!({"schedulerName": "hami-scheduler"}));
    w.admitted(pod.clone().spec(apart("pod")), &["podAntiAffinity"]).await?;
    let key = w.create(pod).await?.key(POD);
    let pod = w.until(&key, "ungated", |pod| !is_gated(pod)).await?;
    ensure!(pod.annotation("gpu.cozystack.io/node") == Some(&w.name("n1")), "it is not pinned");
    Ok(())
}

async fn a_pod_that_spells_out_its_scheduler_can_be_applied_twice(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let pod = w.raw_pod("pod", 1).spec(json!({"schedulerName": "default-scheduler"}));
    for round in ["first", "second"] {
        let stored = w.client.apply(&pod.clone().labelled(json!({"round": round}))).await?;
        ensure!(
            stored.text("/spec/schedulerName") == "gpuclaim",
            "the {round} apply left {}",
            stored["spec"]
        );
        w.pod_runs("pod", "n1").await?;
    }
    Ok(())
}

async fn a_pod_without_gpus_may_name_our_scheduler(w: &World) -> Result<()> {
    w.add_node(w.node("n1", 0)).await?;
    w.create(w.pod("pod").spec(json!({"schedulerName": "gpuclaim"}))).await?;
    w.pod_runs("pod", "n1").await.map(drop)
}

async fn two_hundred_pods_woken_at_once_take_no_held_unit(w: &World) -> Result<()> {
    let nodes = Vec::from_iter((0..30).map(|index| format!("n{index}")));
    w.create(w.class("gpu")).await?;
    let hold = async |node: &String| {
        w.add_node(w.node(node, 8)).await?;
        w.create(w.claim_on(&format!("held-{node}"), 3, node)).await?;
        w.create(
            w.claim_on(&format!("filler-{node}"), 5, node).labelled(json!({"filler": "true"})),
        )
        .await?;
        w.claim_is(&format!("held-{node}"), "Bound", node).await?;
        w.claim_is(&format!("filler-{node}"), "Bound", node).await
    };
    try_join_all(nodes.iter().map(hold)).await?;
    w.create(w.workload(JOB, "burst", 200, w.raw_pod("", 1))).await?;
    let refused = async |count: usize| {
        let is_refused = |pod: &&Value| pod.node().is_empty() && is_unschedulable(pod);
        let found = w.list(POD).await?.iter().filter(is_refused).count();
        ensure!(found == count, "{found} are");
        Ok(())
    };
    w.eventually("200 pods refused", async || refused(200).await).await?;

    let delete_all =
        async |path: String| w.client.call(Method::DELETE, &path, JSON, &Value::Null).await;
    delete_all(format!("{}?labelSelector=filler", CLAIM.path(&w.namespace))).await?;
    ensure!(running(w, "burst", 150).await? == [5; 30], "a pod runs on a held unit");
    w.eventually("50 pods refused", async || refused(50).await).await?;
    let mut placed = BTreeMap::new();
    for pod in w.pod_versions().await?.iter().filter(|pod| !pod.node().is_empty()) {
        placed.insert(pod.uid().to_owned(), pod.node().to_owned());
    }
    ensure!(placed.len() == 150, "{} pods have had a node", placed.len());

    // The scenarios that follow restart services, which would list all this again and again.
    w.patch(&w.key(JOB, "burst"), json!({"spec": {"suspend": true}})).await?;
    w.free(150).await?;
    delete_all(CLAIM.path(&w.namespace)).await?;
    try_join_all(nodes.iter().map(async |node| w.delete(&w.key(NODE, node)).await)).await.map(drop)
}
