//! Idle and waiting claims, as the scheduler, `kubectl drain` and autoscalers see them.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, PINNED, Scenario, World, is_protected, is_unschedulable};
use crate::kinds::{CLAIM, CLASS, NODE, POD, RESOURCE_QUOTA};
use crate::object::{Object, blank};
use crate::simulator::SLOW_STOP;
use crate::{SYSTEM_NAMESPACE, scenario};

const CONTROLLER: &str = "system:serviceaccount:gpuclaim-system:gpuclaim-controller";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(placeholder_keeps_a_stopped_vms_memory),
        scenario!(placeholder_keeps_a_stopped_vms_memory_without_our_scheduler).on(&PINNED),
        scenario!(placeholder_lets_an_urgent_pod_preempt_beside_it),
        scenario!(placeholder_needs_no_force_in_a_drain).local(),
        scenario!(placeholder_asks_for_a_node_until_one_joins),
        scenario!(placeholder_that_cannot_run_leaves_the_gpus_held),
        scenario!(placeholder_of_a_dra_claim_is_restricted_and_asks_for_no_gpu),
        scenario!(placeholder_program_runs_until_it_is_told_to_stop).local(),
        scenario!(nodes_are_protected_while_they_hold_a_claim),
    ]
}

fn filler(w: &World, name: &str, memory: &str) -> Value {
    let mut pod = w.pod(name);
    pod["spec"]["containers"][0]["resources"]["requests"]["memory"] = memory.into();
    pod
}

async fn placeholder_keeps_a_stopped_vms_memory(w: &World) -> Result<()> {
    fill_the_node_and_start(w, true).await
}

async fn fill_the_node_and_start(w: &World, is_routed: bool) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.back_with("24Gi").await?;
    w.hold("a", 2, "n1").await?;
    let large = json!({"spec": {"domain": {"memory": {"guest": "40Gi"}}}});
    w.create(w.vm("v").using("a").running(large)).await?;
    w.vm_runs("v", "n1").await?;
    w.no_placeholder("a").await?;
    w.stop_vm("v").await?;
    let first = w.placeholder_runs("a", "n1").await?;
    w.resources_are("a", "Held", &[]).await?;

    // Of 64 GiB, the placeholder leaves 16.
    w.create(filler(w, "small", "15Gi")).await?;
    w.pod_runs("small", "n1").await?;
    let large = w.create(filler(w, "large", "30Gi")).await?;
    w.unschedulable("large").await?;
    w.back_with("23Gi").await?;
    w.gone(&first.key(POD)).await?;
    let placeholder = w.placeholder_runs("a", "n1").await?;
    if !is_routed {
        // Room cannot be kept from others and not from the owner, if one scheduler places both.
        w.delete(&large.key(POD)).await?;
    }

    // The kubelet would reject a launcher that came while the placeholder has the GPUs.
    w.patch(&placeholder.key(POD), json!({}).annotated(json!({SLOW_STOP: "true"}))).await?;
    w.set_run_strategy("v", "Always").await?;
    w.vm_runs("v", "n1").await?;
    let pods = w.pod_versions().await?;
    let rejected = pods.iter().find(|pod| pod.at("/status/reason") == "UnexpectedAdmissionError");
    ensure!(rejected.is_none(), "the kubelet rejected {rejected:?}");
    w.no_placeholder("a").await?;
    w.never_scheduled("large").await
}

async fn placeholder_keeps_a_stopped_vms_memory_without_our_scheduler(w: &World) -> Result<()> {
    fill_the_node_and_start(w, false).await
}

async fn placeholder_lets_an_urgent_pod_preempt_beside_it(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.back_with("8Gi").await?;
    w.create(w.claim("idle", 1)).await?;
    let placeholder = w.placeholder_runs("idle", "n1").await?;
    let class = w.create(w.priority_class("urgent", 1_000_000)).await?;
    let urgent = json!({"priorityClassName": class.name()});
    w.create(w.raw_pod("low", 1)).await?;
    w.create(filler(w, "low-memory", "50Gi")).await?;
    for name in ["low", "low-memory"] {
        w.pod_runs(name, "n1").await?;
    }

    for (pod, victim) in
        [(w.raw_pod("urgent", 1), "low"), (filler(w, "urgent-memory", "50Gi"), "low-memory")]
    {
        let pod = w
            .eventually("the urgent pod admitted", async || {
                w.create(pod.clone().spec(urgent.clone())).await
            })
            .await?;
        w.pod_runs(pod.name(), "n1").await?;
        w.gone(&w.key(POD, victim)).await?;
    }
    w.never(&placeholder.key(POD), "preempted", Object::is_deleting).await
}

async fn placeholder_needs_no_force_in_a_drain(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.back_with("8Gi").await?;
    w.create(w.claim("a", 1)).await?;
    w.placeholder_runs("a", "n1").await?;

    w.note(w.local()?.kubectl(&["drain", &w.name("n1"), "--timeout=60s"]).await?);
    w.resources_are("a", "NodeClosed", &["holds its GPUs"]).await?;
    w.no_placeholder("a").await?;
    w.add_node(w.node("n2", 1)).await?;
    w.placeholder_runs("a", "n2").await?;
    w.until(&w.key(NODE, "n1"), "open to autoscalers", |it| !is_protected(it)).await.map(drop)
}

async fn placeholder_asks_for_a_node_until_one_joins(w: &World) -> Result<()> {
    w.offer(&[]).await?;
    for (each, words) in [
        (json!({"memory": "120m"}), "between"),
        (json!({"memory": 120}), "between"),
        (json!({"memory": "1e30"}), "between"),
        (json!({"hugepages-1Gi": "1Gi"}), "cpu or memory"),
    ] {
        let patch = json!({"spec": {"placeholder": {"resourcesPerUnit": each}}});
        w.patch_refused(&w.key(CLASS, "gpu"), "", patch, &[words]).await?;
    }
    w.back_with("8Gi").await?;
    w.create(w.claim("over-budget", 3)).await?;
    w.placeholder_is("over-budget", "Unschedulable", is_unschedulable).await?;
    w.create(w.budget("team", json!({"total": 2}))).await?;
    w.claim_waits("over-budget", "Budget", &[]).await?;
    w.create(w.claim("a", 2)).await?;
    let pod = w.placeholder_is("a", "Unschedulable", is_unschedulable).await?;
    let asked = json!({"cpu": "2", "memory": (16_u64 << 30).to_string(), w.resource(): "2"});
    let requests = json!({"asked": asked, "seen": pod.at("/spec/containers/0/resources/requests")});
    ensure!(requests.amounts("/asked") == requests.amounts("/seen"), "the requests are {requests}");
    ensure!(
        pod["spec"]["nodeSelector"] == w.selector() && pod["spec"]["affinity"].is_null(),
        "it is {pod}"
    );
    w.no_placeholder("over-budget").await?;

    w.add_node(w.node("n1", 2)).await?;
    w.placeholder_runs("a", "n1").await?;
    w.gone(&pod.key(POD)).await?;
    w.never(&pod.key(POD), "bound", |it| !it.node().is_empty()).await?;

    // One that can never fit keeps no room from others.
    w.back_with("1Ti").await?;
    w.resources_are("a", "NodeFull", &["lower spec.placeholder"]).await?;
    w.create(filler(w, "other", "60Gi")).await?;
    w.pod_runs("other", "n1").await.map(drop)
}

async fn placeholder_that_cannot_run_leaves_the_gpus_held(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.back_with("8Gi").await?;
    let quota = RESOURCE_QUOTA.key(SYSTEM_NAMESPACE, &w.name("none"));
    w.create(blank(&quota).spec(json!({"hard": {format!("requests.{}", w.resource()): "0"}})))
        .await?;
    w.until(&quota, "counted", |it| it.at("/status/used").is_object()).await?;
    w.create(w.claim("a", 1)).await?;
    w.resources_are("a", "PlaceholderRefused", &["holds its GPUs", "quota"]).await?;

    w.create(w.raw_pod("rival", 1)).await?;
    w.pod_waits("rival", "Capacity", &[]).await?;
    w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await?;
    w.delete(&quota).await?;
    w.never_scheduled("rival").await
}

async fn placeholder_of_a_dra_claim_is_restricted_and_asks_for_no_gpu(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 1)]).await?;
    w.back_with("8Gi").await?;
    w.create(w.claim("a", 1)).await?;
    let pod = w.placeholder_runs("a", "n1").await?;
    let requests = pod.amounts("/spec/containers/0/resources/requests");
    ensure!(
        requests.keys().eq(["cpu", "memory"]) && pod["spec"]["resourceClaims"].is_null(),
        "it is {pod}"
    );

    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let restricted = w.within(&w.name("restricted"), labels).await?;
    let copy = blank(&restricted.key(POD, "copy"))
        .spec(pod["spec"].clone())
        .spec(json!({"nodeName": null}));
    restricted.refused(copy.clone(), &["for gpuclaim's placeholders alone"]).await?;
    let ordinary = json!({"priorityClassName": null, "priority": null, "preemptionPolicy": null});
    restricted.refused(restricted.pod("plain"), &["restricted"]).await?;
    restricted.admitted(copy.spec(ordinary), &[]).await?;

    let with_account =
        blank(&POD.key(SYSTEM_NAMESPACE, &w.name("other"))).spec(w.pod("")["spec"].clone());
    w.acting_as(CONTROLLER)?.refused(with_account, &["gpuclaim-placeholders"]).await?;
    w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await.map(drop)
}

async fn placeholder_program_runs_until_it_is_told_to_stop(w: &World) -> Result<()> {
    let program = std::env::current_exe()?.with_file_name("gpuclaim-controller");
    let mut command = tokio::process::Command::new(program);
    let mut child =
        command.arg("--placeholder").env_clear().stdin(Stdio::null()).kill_on_drop(true).spawn()?;
    let pid = child.id().context("it has ended")?.to_string();
    w.eventually("a handler for SIGTERM", async || {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let caught =
            status.lines().find_map(|line| line.strip_prefix("SigCgt:")).context("no mask")?;
        ensure!(u64::from_str_radix(caught.trim(), 16)? >> 14 & 1 == 1, "it has none");
        Ok(())
    })
    .await?;
    ensure!(child.try_wait()?.is_none(), "it has ended by itself");
    tokio::process::Command::new("sh").args(["-c", &format!("kill {pid}")]).status().await?;
    let status = tokio::time::timeout(std::time::Duration::from_mins(1), child.wait()).await??;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}

async fn nodes_are_protected_while_they_hold_a_claim(w: &World) -> Result<()> {
    let (ours, theirs) =
        ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt");
    let node = &w.key(NODE, "n1");
    w.offer(&[("n1", 1)]).await?;
    w.patch(node, json!({}).annotated(json!({theirs: "true"}))).await?;
    w.hold("a", 1, "n1").await?;
    w.until(node, "protected", |it| it.annotation(ours) == Some("true")).await?;
    w.delete(&w.key(CLAIM, "a")).await?;
    let left = w.until(node, "without ours", |it| it.annotation(ours).is_none()).await?;
    ensure!(left.annotation(theirs) == Some("true"), "the admin's annotation is gone");

    let controller = w.acting_as(CONTROLLER)?;
    for patch in [
        json!({"spec": {"unschedulable": true}}),
        json!({}).labelled(json!({"pool": "other"})),
        json!({}).annotated(json!({"example.com/note": "x"})),
    ] {
        controller.patch_refused(node, "", patch, &["gpuclaim-node-annotations"]).await?;
    }
    Ok(())
}
