//! What Kubernetes does with an allocation that somebody else has written. The controller relies on each of these,
//! so they are the scenarios to run against a new version. Their driver is not ours to guard.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::ALPHA;
use crate::harness::{Build, Scenario, World, allocation, devices_of};
use crate::kinds::{Key, POD, RESOURCE_CLAIM};
use crate::object::{Object, now};
use crate::scenario;
use crate::simulator::NOT_RESERVED;
use crate::simulator::driver::slice;

const DRIVER: &str = "other.example.com";
const PROTECTION: &str = "resource.kubernetes.io/delete-protection";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(dra_kubernetes_clears_an_allocation_unless_it_has_a_lasting_reservation),
        scenario!(dra_kubernetes_leaves_ended_pods_beside_a_lasting_reservation),
        scenario!(dra_kubernetes_lets_an_allocation_be_replaced_but_not_changed),
        scenario!(dra_kubernetes_frees_a_device_when_one_of_two_holders_lets_go),
        scenario!(dra_kubernetes_runs_a_pod_only_once_it_is_in_reserved_for),
        scenario!(dra_kubernetes_starts_no_pod_on_an_allocation_without_a_time).on(&ALPHA).local(),
    ]
}

/// A node with the device `a`.
async fn prepare(w: &World) -> Result<()> {
    w.add_node(w.dra_node("n1", None)).await?;
    w.create(slice(&w.name("n1"), [json!({"name": "a"})]).spec(json!({"driver": DRIVER}))).await?;
    let selector = json!({"cel": {"expression": format!("device.driver == '{DRIVER}'")}});
    w.create(w.device_class("gpu").spec(json!({"selectors": [selector]}))).await.map(drop)
}

fn lasting(uid: &str) -> Value {
    json!({"apiGroup": "example.com", "resource": "holders", "name": "holder", "uid": uid})
}

async fn allocate(w: &World, name: &str, device: &str, is_reserved: bool) -> Result<Key> {
    let key = w.create(w.resource_claim(name, 1)).await?.key(RESOURCE_CLAIM);
    let status = json!({"allocation": allocation(DRIVER, &w.name("n1"), device), "reservedFor": is_reserved.then(|| [lasting("1")])});
    w.patch_status(&key, status).await?;
    Ok(key)
}

fn is_cleared(claim: &Value) -> bool {
    claim.at("/status/allocation").is_null()
}

async fn dra_kubernetes_clears_an_allocation_unless_it_has_a_lasting_reservation(
    w: &World,
) -> Result<()> {
    prepare(w).await?;
    w.add_node(w.dra_node("n2", None)).await?;
    let elsewhere = json!({"nodeSelector": {crate::harness::HOSTNAME: w.name("n2")}});
    let (kept, bare) =
        (allocate(w, "kept", "b", true).await?, allocate(w, "bare", "c", false).await?);
    w.create(w.pod_on("kept", "kept").spec(elsewhere.clone())).await?;
    w.unschedulable("kept").await?;
    w.create(w.pod_on("bare", "bare").spec(elsewhere)).await?;
    w.until(&bare, "cleared for a pod that cannot use it", is_cleared).await?;
    ensure!(!is_cleared(&w.get(&kept).await?), "the reserved one is cleared too");

    let ended = allocate(w, "ended", "d", false).await?;
    w.patch(&ended, json!({"metadata": {"finalizers": [PROTECTION]}})).await?;
    w.create(w.pod_on("ended", "ended")).await?;
    w.complete(&w.pod_runs("ended", "n1").await?).await?;
    w.until(&ended, "cleared at the end of its pod", is_cleared).await.map(drop)
}

async fn dra_kubernetes_leaves_ended_pods_beside_a_lasting_reservation(w: &World) -> Result<()> {
    prepare(w).await?;
    let (kept, plain) =
        (allocate(w, "kept", "a", true).await?, allocate(w, "plain", "b", false).await?);
    for name in ["kept", "plain"] {
        w.create(w.pod_on(name, name)).await?;
        w.complete(&w.pod_runs(name, "n1").await?).await?;
    }
    w.until(&plain, "rid of its pod", |it| it.items("/status/reservedFor").is_empty()).await?;
    let entries = w.get(&kept).await?.items("/status/reservedFor").len();
    ensure!(entries == 2, "it has {entries} entries, so Kubernetes now removes ended pods");

    let full = Value::from_iter((0..256).map(|index| lasting(&index.to_string())));
    w.patch_status(&kept, json!({"reservedFor": full})).await?;
    w.create(w.pod_on("late", "kept")).await?;
    w.until(&w.key(POD, "late"), "turned away", |pod| {
        pod.condition("PodScheduled")["status"] == "False"
    })
    .await?;
    w.patch_status(&kept, json!({"reservedFor": [lasting("1")]})).await?;
    w.pod_runs("late", "n1").await.map(drop)
}

async fn dra_kubernetes_lets_an_allocation_be_replaced_but_not_changed(w: &World) -> Result<()> {
    prepare(w).await?;
    let (key, other) =
        (&allocate(w, "claim", "b", true).await?, allocation(DRIVER, &w.name("n1"), "a"));
    w.patch_refused(key, "", json!({"spec": w.resource_claim("claim", 2)["spec"]}), &["immutable"])
        .await?;
    w.patch_refused(key, "/status", json!({"status": {"allocation": other}}), &["immutable"])
        .await?;
    w.patch_status(key, json!({"allocation": null, "reservedFor": null})).await?;
    let mut many = other.clone();
    many["devices"]["results"] = vec![other.at("/devices/results/0").clone(); 33].into();
    w.patch_refused(key, "/status", json!({"status": {"allocation": many}}), &["at most 32"])
        .await?;
    let request = |index| json!({"name": format!("gpu-{index}"), "exactly": {"deviceClassName": w.name("gpu")}});
    let requests = json!({"devices": {"requests": Value::from_iter((0..33).map(request))}});
    w.refused(w.resource_claim("many", 1).spec(requests), &["at most 32"]).await?;
    w.patch_status(key, json!({"allocation": other, "reservedFor": [lasting("1")]})).await?;

    // With a finalizer it keeps its device, and serves no new pod.
    w.patch(key, json!({"metadata": {"finalizers": ["example.com/keep"]}})).await?;
    w.delete(key).await?;
    w.create(w.pod_on("new", "claim")).await?;
    w.start_rival("rival", 1).await?;
    w.unschedulable("rival").await?;
    w.never_scheduled("new").await?;
    let unprotected = &allocate(w, "unprotected", "c", true).await?;
    w.delete(unprotected).await?;
    ensure!(w.get(unprotected).await?.is_null(), "one without a finalizer is still there");
    w.patch_status(key, json!({"allocation": null, "reservedFor": null})).await?;
    w.pod_runs("rival", "n1").await?;
    w.patch(key, json!({"metadata": {"finalizers": null}})).await.map(drop)
}

async fn dra_kubernetes_frees_a_device_when_one_of_two_holders_lets_go(w: &World) -> Result<()> {
    prepare(w).await?;
    let (first, second) =
        (allocate(w, "first", "a", true).await?, allocate(w, "second", "a", true).await?);
    w.start_rival("third", 1).await?;
    w.unschedulable("third").await?;
    w.patch_status(&first, json!({"allocation": null, "reservedFor": null})).await?;
    let given = (w.devices_given("third", "n1").await?, devices_of(&w.get(&second).await?));
    ensure!(given == ("a".into(), "a".into()), "they have {given:?}");
    Ok(())
}

async fn dra_kubernetes_runs_a_pod_only_once_it_is_in_reserved_for(w: &World) -> Result<()> {
    prepare(w).await?;
    let on_node = |name| w.pod_on(name, name).spec(json!({"nodeName": w.name("n1")}));
    w.create(w.resource_claim("unallocated", 1)).await?;
    let refused = w.create(on_node("unallocated")).await?.key(POD);
    w.until(&refused, "failed", |pod| pod.at("/status/reason") == NOT_RESERVED).await?;

    // No scheduler sees this one, and the controller manager adds it while its kubelet is away.
    w.set_ready("n1", false).await?;
    let claim = allocate(w, "placed", "a", true).await?;
    let pod = w.create(on_node("placed")).await?;
    w.until(&claim, "reserved for the pod", |it| it.at("/status/reservedFor/1/uid") == pod.uid())
        .await?;
    w.set_ready("n1", true).await?;
    w.pod_runs("placed", "n1").await?;

    // Without the alpha gates the time is dropped, so after an upgrade such an allocation has none.
    let timed = allocation(DRIVER, &w.name("n1"), "b").with(json!({"allocationTimestamp": now()}));
    let stored =
        w.patch_status(&w.key(RESOURCE_CLAIM, "unallocated"), json!({"allocation": timed})).await?;
    ensure!(
        stored.at("/status/allocation/allocationTimestamp").is_null(),
        "this server keeps the time"
    );
    Ok(())
}

async fn dra_kubernetes_starts_no_pod_on_an_allocation_without_a_time(w: &World) -> Result<()> {
    prepare(w).await?;
    let claim = allocate(w, "claim", "a", true).await?;
    let pod = w.create(w.pod_on("pod", "claim")).await?;
    let is_stuck =
        |pod: &Value| pod.condition("PodScheduled").text("/message").contains("immutable");
    w.until(&pod.key(POD), "stuck", is_stuck).await?;
    let entry = json!({"resource": "pods", "name": pod.name(), "uid": pod.uid()});
    w.patch_status(&claim, json!({"reservedFor": [lasting("1"), entry]})).await?;
    w.pod_runs("pod", "n1").await.map(drop)
}
