//! Devices that are partitioned, shared, tainted or renamed.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{ALPHA, is_refused_by_the_guard};
use crate::harness::{Build, Scenario, World};
use crate::kinds::{DEVICE_CLASS, EVENT, POD};
use crate::object::Object;
use crate::scenario;
use crate::simulator::driver::{card, slice};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(dra_the_scheduler_charges_our_partition_to_its_card).on(&ALPHA).local(),
        scenario!(dra_we_hold_a_shareable_device_whole).on(&ALPHA).local(),
        scenario!(dra_a_tainted_card_is_replaced_when_its_pod_is_evicted).on(&ALPHA).local(),
        scenario!(dra_an_extended_resource_meets_the_guard).on(&ALPHA).local(),
        scenario!(dra_a_claim_follows_its_card_to_a_new_name),
        scenario!(dra_a_slice_with_no_devices_counts).on(&ALPHA).local(),
    ]
}

/// The class `gpu` of that type, and the node `n1` with a slice that the scenario writes.
async fn offer(w: &World, kind: &str, slice: Value, units: u32) -> Result<()> {
    for object in [w.device_class("gpu"), w.device_class(kind), w.dra_class(kind)] {
        w.client.apply(&object).await?;
    }
    w.add_node(w.dra_node("n1", None)).await?;
    w.client.apply(&slice).await?;
    w.free(units).await
}

async fn publish_anew(w: &World, devices: impl IntoIterator<Item = Value>) -> Result<()> {
    w.client.apply(&slice(&w.name("n1"), devices).spec(json!({"pool": {"generation": 2}}))).await?;
    Ok(())
}

async fn dra_the_scheduler_charges_our_partition_to_its_card(w: &World) -> Result<()> {
    let counters =
        |names: &[&str]| Value::from_iter(names.iter().map(|name| (*name, json!({"value": "1"}))));
    let consuming = |names: &[&str]| json!({"consumesCounters": [{"counterSet": "gpu-0", "counters": counters(names)}]});
    let half = |name| {
        card(0)
            .with(consuming(&[name]))
            .with(json!({"name": name, "attributes": {"type": {"string": "mig"}, "uuid": null}}))
    };
    let devices = [card(0).with(consuming(&["low", "high"])), half("low"), half("high")];
    let shared =
        json!({"sharedCounters": [{"name": "gpu-0", "counters": counters(&["low", "high"])}]});
    offer(w, "mig", slice(&w.name("n1"), devices).spec(shared), 2).await?;
    w.hold("a", 1, "n1").await?;
    w.start_rival("whole", 1).await?;
    w.unschedulable("whole").await?;
    let mut other = w.resource_claim("half", 1);
    other["spec"]["devices"]["requests"][0]["exactly"]["deviceClassName"] = w.name("mig").into();
    w.create(other).await?;
    w.create(w.pod_on("half", "half")).await?;
    w.create(w.pod("ours").using("a")).await?;
    ensure!(
        w.devices_given("half", "n1").await? != w.devices_given("ours", "n1").await?,
        "both have one half"
    );
    w.never_scheduled("whole").await
}

async fn dra_we_hold_a_shareable_device_whole(w: &World) -> Result<()> {
    offer(
        w,
        "gpu",
        slice(&w.name("n1"), [card(0).with(json!({"allowMultipleAllocations": true}))]),
        1,
    )
    .await?;
    w.hold("a", 1, "n1").await?;
    let mut share = w.resource_claim("share", 1);
    share["spec"]["devices"]["requests"][0]["exactly"]["capacity"] =
        json!({"requests": {"memory": "1Gi"}});
    w.create(share).await?;
    w.create(w.pod_on("share", "share")).await?;
    w.until(&w.key(POD, "share"), "turned away", |pod| {
        pod.condition("PodScheduled")["status"] == "False"
    })
    .await?;
    w.create(w.pod("ours").using("a")).await?;
    w.pod_runs("ours", "n1").await?;
    w.never_scheduled("share").await
}

async fn dra_a_tainted_card_is_replaced_when_its_pod_is_evicted(w: &World) -> Result<()> {
    offer(w, "gpu", slice(&w.name("n1"), [card(0), card(1)]), 2).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.pod("first").using("a")).await?;
    ensure!(w.devices_given("first", "n1").await? == "gpu-0", "the pod has another card");
    publish_anew(
        w,
        [card(0).with(json!({"taints": [{"key": "xid", "effect": "NoExecute"}]})), card(1)],
    )
    .await?;
    w.gone(&w.key(POD, "first")).await?;
    w.create(w.pod("second").using("a")).await?;
    ensure!(w.devices_given("second", "n1").await? == "gpu-1", "the pod runs on the tainted card");
    w.until_any(EVENT, "that tells of it", |it| it["reason"] == "DevicesReplaced").await.map(drop)
}

async fn dra_an_extended_resource_meets_the_guard(w: &World) -> Result<()> {
    let resource = format!("example.com/{}", w.id);
    w.offer_dra("gpu", &[("n1", 2)]).await?;
    w.patch(&w.key(DEVICE_CLASS, "gpu"), json!({"spec": {"extendedResourceName": resource}}))
        .await?;
    w.create(w.pod("free").asking(&resource, 1)).await?;
    w.pod_runs("free", "n1").await?;
    w.free(1).await?;
    w.create(w.budget("team", json!({"total": 0}))).await?;
    w.refused(w.claim("a", 1), &[&w.name("team")]).await?;
    w.create(w.pod("limited").asking(&resource, 1)).await?;
    w.until(&w.key(POD, "limited"), "refused by the guard", is_refused_by_the_guard).await?;
    w.delete(&w.key(POD, "limited")).await
}

async fn dra_a_claim_follows_its_card_to_a_new_name(w: &World) -> Result<()> {
    offer(w, "gpu", slice(&w.name("n1"), [card(0), card(1)]), 2).await?;
    let before = w.hold("a", 1, "n1").await?;
    publish_anew(
        w,
        [card(1).with(json!({"name": "gpu-0"})), card(0).with(json!({"name": "gpu-1"}))],
    )
    .await?;
    let after = w.claim_has("a", "gpu-1").await?;
    ensure!(
        before.at("/status/devices/0/uuid") == after.at("/status/devices/0/uuid"),
        "it is another card"
    );
    w.start_rival("rival", 1).await?;
    ensure!(w.devices_given("rival", "n1").await? == "gpu-0", "the rival has our card");
    w.no_device_twice().await
}

async fn dra_a_slice_with_no_devices_counts(w: &World) -> Result<()> {
    let of_two = |devices: Vec<Value>| {
        slice(&w.name("n1"), devices).spec(json!({"pool": {"resourceSliceCount": 2}}))
    };
    w.client.apply(&of_two(vec![]).with(json!({"metadata": {"name": w.name("empty")}}))).await?;
    offer(w, "gpu", of_two(vec![card(0), card(1)]), 2).await?;
    w.hold("a", 1, "n1").await?;

    w.create(w.budget("team", json!({"total": 1}))).await?;
    w.refused(w.claim("b", 1), &[&w.name("team")]).await?;
    w.start_rival("rival", 1).await?;
    w.until(&w.key(POD, "rival"), "refused by the guard", is_refused_by_the_guard).await?;
    w.delete(&w.key(POD, "rival")).await?;

    w.client.apply(&of_two(vec![])).await?;
    w.claim_is("a", "Lost", "n1").await.map(drop)
}
