//! Where a consumer's claims go, and what the real scheduler then makes of its pod.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, PINNED, Scenario, World, is_gated, is_of, is_unschedulable, template};
use crate::kinds::{
    BUDGET, CLAIM, DEPLOYMENT, EVENT, JOB, NODE, POD, STORAGE_CLASS, VM, VOLUME, VOLUME_CLAIM,
};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::kubevirt::launcher;

const PIN: &str = "gpu.cozystack.io/node";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_pod_that_the_scheduler_refuses_is_sent_elsewhere).on(&PINNED),
        scenario!(a_vm_whose_node_lacks_memory_moves_or_says_so),
        scenario!(a_set_runs_on_one_node_or_waits),
        scenario!(a_claim_follows_its_pods_selector),
        scenario!(a_claim_follows_a_local_volume),
        scenario!(a_claim_leaves_a_node_that_only_the_launcher_rules_out),
        scenario!(the_volume_binding_pod_and_the_launcher_share_a_claim),
        scenario!(a_wait_is_reported_once_per_reason),
        scenario!(other_gates_go_first),
        scenario!(a_class_lends_its_tolerations),
    ]
}

/// The controller knows nothing of pod anti-affinity, so only the scheduler objects to n1.
async fn a_pod_that_the_scheduler_refuses_is_sent_elsewhere(w: &World) -> Result<()> {
    w.offer(&[("n1", 4)]).await?;
    w.create(w.pod("blocker").labelled(json!({"blocks": "yes"}))).await?;
    w.pod_runs("blocker", "n1").await?;
    for claim in ["always", "manual", "job"] {
        w.hold(claim, 1, "n1").await?;
    }
    w.add_node(w.node("n2", 8)).await?;
    w.free(9).await?;

    let shy = json!({"spec": {"affinity": {"podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [{
            "labelSelector": {"matchLabels": {"blocks": "yes"}},
            "topologyKey": "kubernetes.io/hostname",
        }],
    }}}});
    let pod = |claims: &str| w.pod("").using(claims).running(shy.clone());
    let vm = |name: &str| w.vm(name).using(name).running(shy.clone());
    // Those that must be kept come first, so that their time is up when the others have moved.
    w.create(vm("manual").spec(json!({"runStrategy": "Manual"}))).await?;
    let start = json!({"stateChangeRequests": [{"action": "Start"}]});
    w.patch_status(&w.key(VM, "manual"), start).await?;
    w.create(w.workload(JOB, "job", 1, pod("job"))).await?;
    let kept = [refused_on(w, "manual", "n1").await?, refused_on(w, "job", "n1").await?];
    w.create(vm("always")).await?;
    w.create(w.workload(DEPLOYMENT, "replica", 1, pod(&w.templates(&[1])))).await?;
    refused_on(w, "always", "n1").await?;
    refused_on(w, "replica", "n1").await?;

    w.vm_runs("always", "n2").await?;
    w.pod_runs("replica", "n2").await?;
    for (claim, pod) in ["manual", "job"].into_iter().zip(kept) {
        w.claim_waits(claim, "NodeRejected", &[&w.name("n1")]).await?;
        let now = w.get(&pod.key(POD)).await?;
        ensure!(now.uid() == pod.uid() && !now.is_deleting(), "the pod of {claim} was deleted");
    }
    w.delete(&w.key(POD, "blocker")).await?;
    w.vm_runs("manual", "n1").await?;
    w.pod_runs("job", "n1").await?;
    w.until(&w.key(CLAIM, "job"), "done waiting", |claim| !claim.is("Waiting")).await.map(drop)
}

async fn refused_on(w: &World, name: &str, node: &str) -> Result<Value> {
    let node = w.name(node);
    let refused = |pod: &Value| {
        is_of(pod, name)
            && pod.annotation(PIN) == Some(&node)
            && pod.condition("PodScheduled")["reason"] == "Unschedulable"
    };
    w.until_any(POD, &format!("of {name} pinned to {node} and unschedulable"), refused).await
}

async fn a_vm_whose_node_lacks_memory_moves_or_says_so(w: &World) -> Result<()> {
    let fill = async |node: &str| {
        let mut pod = w.pod(node).spec(json!({"nodeName": w.name(node)}));
        pod["spec"]["containers"][0]["resources"] = json!({"requests": {"memory": "63Gi"}});
        w.create(pod).await?;
        w.pod_runs(node, node).await
    };
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    fill("n1").await?;
    w.free(1).await?;
    w.create(w.vm("owner").using("a")).await?;
    w.vm_runs("owner", "n2").await?;

    w.stop_vm("owner").await?;
    let filler = fill("n2").await?;
    w.set_run_strategy("owner", "Always").await?;
    w.until_any(POD, "of owner unschedulable", |pod| is_of(pod, "owner") && is_unschedulable(pod))
        .await?;
    w.claim_waits("a", "NodeResources", &["memory"]).await?;
    w.delete(&filler.key(POD)).await?;
    w.vm_runs("owner", "n2").await.map(drop)
}

async fn a_set_runs_on_one_node_or_waits(w: &World) -> Result<()> {
    let other = format!("{}-other", w.resource());
    let with_other = |node: Value| node.with(json!({"status": {"allocatable": {&other: "1"}}}));
    let source = json!({"source": {"devicePlugin": {"resourceName": other}}});
    w.offer(&[("n1", 1)]).await?;
    w.create(w.class("other").spec(source)).await?;
    w.add_node(with_other(w.node("n2", 0))).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.claim("b", 1).spec(json!({"className": w.name("other")}))).await?;
    w.claim_is("b", "Bound", "n2").await?;

    let set = json!([{"claim": "a"}, {"claim": "b"}, template(&w.name("gpu"), 1)]);
    w.create(w.vm("wide").using(&set.to_string())).await?;
    w.pod_waits("wide", "Capacity", &[]).await?;
    w.claim_is("a", "Bound", "n1").await?;
    w.claim_is("b", "Bound", "n2").await?;

    w.add_node(with_other(w.node("n3", 2))).await?;
    w.vm_runs("wide", "n3").await?;
    for claim in ["a", "b", "wide-gpu-2"] {
        w.claim_is(claim, "Attached", "n3").await?;
    }
    w.free(1).await
}

async fn a_claim_follows_its_pods_selector(w: &World) -> Result<()> {
    let zone = json!({"topology.kubernetes.io/zone": "a"});
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    w.create(w.pod("picky").using("a").spec(json!({"nodeSelector": zone}))).await?;
    w.pod_waits("picky", "NodeAffinity", &[]).await?;
    w.claim_waits("a", "NodeAffinity", &[]).await?;
    w.patch(&w.key(NODE, "n2"), json!({}).labelled(zone)).await?;
    w.pod_runs("picky", "n2").await?;
    w.claim_is("a", "Attached", "n2").await.map(drop)
}

/// KubeVirt adds selectors of its own, which the VMI does not show.
async fn a_claim_leaves_a_node_that_only_the_launcher_rules_out(w: &World) -> Result<()> {
    w.create(w.class("gpu")).await?;
    w.add_node(w.node("n1", 1).labelled(json!({launcher::SCHEDULABLE: "false"}))).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.vm("owner").using("a")).await?;
    let gated = w.pod_waits("owner", "NodeAffinity", &[]).await?;
    w.add_node(w.node("n2", 1)).await?;
    ensure!(w.pod_runs("owner", "n2").await?.uid() == gated.uid(), "the launcher was replaced");
    w.claim_is("a", "Attached", "n2").await.map(drop)
}

async fn a_claim_follows_a_local_volume(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    disk(w, "Immediate", &["n2"]).await?;
    w.until(&w.key(VOLUME_CLAIM, "disk"), "bound", |disk| disk.phase() == "Bound").await?;
    w.create(vm_with_disk(w).using("a")).await?;
    w.vm_runs("owner", "n2").await?;
    w.claim_is("a", "Attached", "n2").await.map(drop)
}

async fn the_volume_binding_pod_and_the_launcher_share_a_claim(w: &World) -> Result<()> {
    w.offer(&[("n1", 1), ("n2", 2)]).await?;
    w.create(w.budget("one", json!({"total": 1}))).await?;
    disk(w, "WaitForFirstConsumer", &["n1", "n2"]).await?;
    w.create(vm_with_disk(w).using(&w.templates(&[1]))).await?;
    w.vm_runs("owner", "n1").await?;

    let pods = w.pod_versions().await?;
    let temporary = pods.iter().filter(|pod| launcher::binds_volumes(pod));
    let pins: Vec<_> = temporary.filter_map(|pod| pod.annotation(PIN)).collect();
    let n1 = w.name("n1");
    ensure!(!pins.is_empty() && pins.iter().all(|pin| *pin == n1), "its pins were {pins:?}");
    let claims = w.versions(&w.key(CLAIM, "owner-gpu-0")).await?;
    ensure!(claims.iter().all(|claim| claim.uid() == claims[0].uid()), "the claim was replaced");
    w.free(2).await
}

/// The PersistentVolumeClaim `disk`, and a local volume for it on each of `nodes`.
async fn disk(w: &World, binding: &str, nodes: &[&str]) -> Result<()> {
    let class =
        json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": binding});
    w.create(blank(&w.key(STORAGE_CLASS, "local")).with(class)).await?;
    let common = json!({"storageClassName": w.name("local"), "accessModes": ["ReadWriteOnce"]});
    for node in nodes {
        let here =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [w.name(node)]});
        w.create(blank(&w.key(VOLUME, node)).spec(common.clone()).spec(json!({
            "capacity": {"storage": "1Gi"}, "local": {"path": "/mnt/disk"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        })))
        .await?;
    }
    let size = json!({"resources": {"requests": {"storage": "1Gi"}}});
    w.create(blank(&w.key(VOLUME_CLAIM, "disk")).spec(common).spec(size)).await.map(drop)
}

fn vm_with_disk(w: &World) -> Value {
    let volume = json!({"name": "root", "dataVolume": {"name": "disk"}});
    w.vm("owner").running(json!({"spec": {"volumes": [volume]}}))
}

async fn a_wait_is_reported_once_per_reason(w: &World) -> Result<()> {
    let warnings = async |expected: &[&str]| {
        let seen = async || {
            let mut reasons = Vec::new();
            for event in w.list(EVENT).await? {
                let is_ours = event["type"] == "Warning" && event["reason"] != "FailedScheduling";
                if is_ours && event.at("/involvedObject/name") == "big" {
                    let repeats = event.at("/series/count").as_u64().or(event["count"].as_u64());
                    let reason = event.text("/reason").to_owned();
                    reasons.extend((0..repeats.unwrap_or(1).max(1)).map(|_| reason.clone()));
                }
            }
            reasons.sort();
            ensure!(reasons == expected, "the warnings are {reasons:?}");
            Ok(())
        };
        w.eventually(&format!("the warnings {expected:?}"), seen).await
    };
    w.offer(&[("n1", 1)]).await?;
    w.create(w.raw_pod("big", 4)).await?;
    w.pod_waits("big", "Capacity", &[]).await?;
    for units in [3, 2, 3] {
        w.set_allocatable("n1", units).await?;
        w.free(units).await?;
        w.hold("passing", 1, "n1").await?;
        w.delete(&w.key(CLAIM, "passing")).await?;
    }
    warnings(&["Capacity"]).await?;

    w.create(w.budget("small", json!({"total": 3}))).await?;
    w.condition_is(&w.key(BUDGET, "small"), "Ready", true).await?;
    w.set_allocatable("n1", 4).await?;
    w.pod_waits("big", "Budget", &[&w.name("small")]).await?;
    warnings(&["Budget", "Capacity"]).await
}

/// As with Kueue, which has not admitted the pod while its own gate is there.
async fn other_gates_go_first(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let queued = json!({"schedulingGates": [{"name": "example.com/queue"}]});
    let stored = w.create(w.raw_pod("queued", 1).spec(queued)).await?;
    ensure!(is_gated(&stored), "the pod lacks our gate");
    w.create(w.raw_pod("direct", 1)).await?;
    let direct = w.pod_runs("direct", "n1").await?;

    let ours = json!({"spec": {"schedulingGates": [{"name": "gpu.cozystack.io/claims"}]}});
    w.patch(&stored.key(POD), ours).await?;
    w.pod_waits("queued", "Capacity", &[]).await?;
    w.complete(&direct).await?;
    w.pod_runs("queued", "n1").await.map(drop)
}

async fn a_class_lends_its_tolerations(w: &World) -> Result<()> {
    let taint = json!({"key": "example.com/gpu", "effect": "NoSchedule"});
    let toleration = taint.clone().with(json!({"operator": "Exists"}));
    w.create(w.class("gpu").spec(json!({"tolerations": [toleration]}))).await?;
    w.add_node(w.node("n1", 3).spec(json!({"taints": [taint]}))).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.vm("vm").using("a")).await?;
    w.create(w.pod("pod").using(&w.templates(&[1]))).await?;
    w.create(w.raw_pod("raw", 1)).await?;
    for name in ["vm", "pod", "raw"] {
        w.pod_runs(name, "n1").await?;
    }
    Ok(())
}
