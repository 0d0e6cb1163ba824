//! Claims of a DRA class, as their owners and their neighbours see them.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::ALPHA;
use super::is_refused_by_the_guard;
use crate::harness::{BARE, Build, Scenario, World};
use crate::kinds::{
    CLAIM, DEPLOYMENT, DEVICE_CLASS, GPU_NODE, JOB, Key, POD, RESOURCE_CLAIM, RESOURCE_QUOTA,
    WORKLOAD,
};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::EXIT_CODE;
use crate::simulator::driver::slice;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(dra_a_claim_serves_300_pods_in_a_row).on(&ALPHA).heavy(),
        // Another scenario's changes would wake the rivals.
        scenario!(dra_a_vm_has_the_same_cards_at_each_start_while_rivals_wait).alone(),
        scenario!(dra_an_allocation_outlives_its_pods_and_a_rival_gets_the_other_cards),
        scenario!(dra_claims_are_resized_moved_billed_and_released),
        scenario!(dra_claim_sets_and_template_claims_serve_generated_pods),
        scenario!(dra_a_quota_on_the_device_class_counts_our_claims),
        scenario!(dra_a_budget_keeps_claimless_pods_off_its_class),
        scenario!(dra_with_gpuclaim_down_only_claimless_gpu_pods_wait).on(&ALPHA).alone(),
        scenario!(dra_a_cluster_without_it_serves_its_other_classes).on(&BARE).local(),
    ]
}

async fn dra_a_vm_has_the_same_cards_at_each_start_while_rivals_wait(w: &World) -> Result<()> {
    w.offer_dra("vfio", &[("n1", 3)]).await?;
    let config =
        json!({"driver": crate::harness::DRIVER, "parameters": {"kind": "VfioDeviceConfig"}});
    w.patch(&w.key(DEVICE_CLASS, "vfio"), json!({"spec": {"config": [{"opaque": config}]}}))
        .await?;
    w.start_rival("early", 1).await?;
    ensure!(w.devices_given("early", "n1").await? == "gpu-0", "the first rival has another card");
    w.hold("a", 2, "n1").await?;
    // They ask for the same cards under their other names.
    for rival in ["one", "two"] {
        w.start_rival(rival, 1).await?;
        w.unschedulable(rival).await?;
    }
    w.create(w.vm("vm").using("a")).await?;
    for start in 0..4 {
        let devices = w.devices_given("vm", "n1").await?;
        ensure!(devices == "gpu-vfio-1 gpu-vfio-2", "at start {start} the VM has {devices}");
        let asked =
            w.pod_runs("vm", "n1").await?.items("/spec/containers/0/resources/claims").len();
        ensure!(asked == 2, "the launcher asks for {asked} devices");
        w.stop_vm("vm").await?;
        w.claim_has("a", &devices).await?;
        w.set_run_strategy("vm", if start < 3 { "Always" } else { "Halted" }).await?;
    }
    let own = w.get(&w.key(RESOURCE_CLAIM, "gpuclaim-a")).await?;
    ensure!(*own.at("/status/allocation/devices/config/0/opaque") == config, "it is {own}");
    w.never_scheduled("one").await?;
    w.never_scheduled("two").await?;
    w.delete(&w.key(CLAIM, "a")).await?;
    w.pod_runs("one", "n1").await?;
    w.pod_runs("two", "n1").await?;
    w.no_device_twice().await
}

async fn dra_an_allocation_outlives_its_pods_and_a_rival_gets_the_other_cards(
    w: &World,
) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 8)]).await?;
    w.hold("a", 2, "n1").await?;
    for name in ["first", "second", "third"] {
        w.create(w.pod(name).using("a")).await?;
        ensure!(w.devices_given(name, "n1").await? == "gpu-0 gpu-1", "{name} has other cards");
        w.delete(&w.key(POD, name)).await?;
    }
    w.start_rival("rival", 6).await?;
    let devices = w.devices_given("rival", "n1").await?;
    ensure!(devices == "gpu-2 gpu-3 gpu-4 gpu-5 gpu-6 gpu-7", "the rival has {devices}");
    w.free(0).await
}

/// `reservedFor` has room for 256 entries.
async fn dra_a_claim_serves_300_pods_in_a_row(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 2)]).await?;
    let own = &w.hold("a", 1, "n1").await?.text("/status/resourceClaimName").to_owned();
    // More than fit in reservedFor. For as long as they exist, the controller manager keeps trying to add the rest.
    let first = run_in_a_row(w, 0..260).await?;
    for key in first.iter().rev() {
        w.delete(key).await?;
    }
    let is_pruned = |it: &Value| it.items("/status/reservedFor").len() == 1;
    w.until(&w.key(RESOURCE_CLAIM, own), "reserved for the claim alone", is_pruned).await?;
    run_in_a_row(w, 260..300).await?;
    w.claim_has("a", "gpu-0").await.map(drop)
}

/// Two at a time wait for the claim. A Job would pause for a second between two pods.
async fn run_in_a_row(w: &World, numbers: Range<usize>) -> Result<Vec<Key>> {
    let keys = Vec::from_iter(numbers.map(|number| w.key(POD, &format!("p-{number}"))));
    for pair in keys.chunks(2) {
        for key in pair {
            w.create(w.pod(&key.name).using("a").annotated(json!({EXIT_CODE: "0"}))).await?;
        }
        for key in pair {
            let ended = w.until(key, "ended", |pod| pod.has_ended()).await?;
            ensure!(ended.phase() == "Succeeded", "{key} has {}", ended["status"]);
        }
    }
    Ok(keys)
}

async fn dra_claims_are_resized_moved_billed_and_released(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 4), ("n2", 6)]).await?;
    let claim = &w.hold("a", 1, "n1").await?.key(CLAIM);
    w.until_any(WORKLOAD, "for the claim", |it| it.controller()["name"] == "a").await?;
    w.create(w.pod("small").using("a")).await?;
    w.pod_runs("small", "n1").await?;
    w.patch(claim, json!({"spec": {"count": 2}})).await?;
    w.until(claim, "grown", |it| it.at("/status/heldCount") == 2).await?;
    w.delete(&w.key(POD, "small")).await?;
    w.create(w.pod("large").using("a")).await?;
    ensure!(w.devices_given("large", "n1").await? == "gpu-0 gpu-1", "the pod lacks a card");
    w.delete(&w.key(POD, "large")).await?;
    w.set_cordoned("n1", true).await?;
    w.claim_is("a", "Bound", "n2").await?;
    w.create(w.pod("moved").using("a")).await?;
    w.complete(&w.pod_runs("moved", "n2").await?).await?;
    w.patch(claim, json!({"spec": {"releaseAfterIdle": "1s"}})).await?;
    w.gone(&w.key(RESOURCE_CLAIM, "gpuclaim-a")).await?;
    for node in ["n1", "n2"] {
        w.until(&w.key(GPU_NODE, node), "without a fence", |it| {
            it.items("/status/reserved").is_empty()
        })
        .await?;
    }
    w.no_device_twice().await
}

async fn dra_claim_sets_and_template_claims_serve_generated_pods(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 2), ("n2", 2)]).await?;
    w.create(w.claim_set("serve", 3, 1)).await?;
    w.create(w.workload(DEPLOYMENT, "web", 2, w.pod("").on_set("serve"))).await?;
    w.set_has("serve", 3, 2).await?;
    w.start_rival("rival", 2).await?;
    w.begin_rollout("web", "2").await?;
    w.rolled_out("web").await?;
    w.create(w.workload(JOB, "once", 1, w.pod("").using(&w.templates(&[1])))).await?;
    let job = w.pods_run("once", 1).await?;
    w.free(0).await?;
    w.complete(&job[0]).await?;
    w.free(1).await?;
    w.never_scheduled("rival").await?;
    w.no_device_twice().await
}

async fn dra_a_quota_on_the_device_class_counts_our_claims(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 4)]).await?;
    let devices = format!("{}.deviceclass.resource.k8s.io/devices", w.name("gpu"));
    let quota = &w
        .create(blank(&w.key(RESOURCE_QUOTA, "devices")).spec(json!({"hard": {&devices: "1"}})))
        .await?
        .key(RESOURCE_QUOTA);
    w.until(quota, "counted", |it| it.at("/status/used").is_object()).await?;
    w.create(w.claim("a", 2)).await?;
    w.claim_waits("a", "WriteRefused", &["exceeded quota"]).await?;
    let neighbour = w.within(&w.name("neighbour"), json!({})).await?;
    neighbour.hold("all", 4, "n1").await?;
    neighbour.delete(&neighbour.key(CLAIM, "all")).await?;

    // A resize that the quota refuses leaves the claim as it is, and one that just fits passes.
    let (claim, count) = (&w.key(CLAIM, "a"), |count: u32| json!({"spec": {"count": count}}));
    w.patch(claim, count(1)).await?;
    w.claim_has("a", "gpu-0").await?;
    w.patch(claim, count(2)).await?;
    w.until(claim, "told of the quota", |it| {
        it["status"]["conditions"].to_string().contains("exceeded quota")
    })
    .await?;
    w.create(w.pod("owner").using("a")).await?;
    w.complete(&w.pod_runs("owner", "n1").await?).await?;
    w.patch(quota, json!({"spec": {"hard": {&devices: "2"}}})).await?;
    w.claim_has("a", "gpu-0 gpu-1").await.map(drop)
}

async fn dra_a_budget_keeps_claimless_pods_off_its_class(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 4)]).await?;
    w.create(w.budget("team", json!({w.name("gpu"): 1}))).await?;
    w.refused(w.claim("large", 2), &[&w.name("team")]).await?;
    w.refused(w.claim_for("a", 1, "vm"), &["spec.for", "kubectl gpu attach"]).await?;
    w.start_rival("rival", 2).await?;
    let is_told =
        |pod: &Value| pod.condition("PodScheduled").text("/message").contains("claimTemplate");
    w.until(&w.key(POD, "rival"), "told of the budget", is_told).await?;
    w.never_scheduled("rival").await?;
    w.delete(&w.key(POD, "rival")).await
}

async fn dra_with_gpuclaim_down_only_claimless_gpu_pods_wait(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 1)]).await?;
    let cards = slice(&w.name("n1"), [json!({"name": "eth1"})]).spec(json!({"driver": "dra.net"}));
    w.create(cards.with(json!({"metadata": {"name": w.name("net")}}))).await?;
    w.create(
        w.device_class("net")
            .spec(json!({"selectors": [{"cel": {"expression": "device.driver == 'dra.net'"}}]})),
    )
    .await?;
    for service in ["webhook", "controller", "scheduler", "agent"] {
        w.local()?.stop(service).await?;
    }
    let mut network = w.resource_claim("network", 1);
    network["spec"]["devices"]["requests"][0]["exactly"]["deviceClassName"] = w.name("net").into();
    w.create(network).await?;
    w.create(w.pod_on("network", "network")).await?;
    w.create(w.pod("plain")).await?;
    w.start_rival("gpu", 1).await?;
    ensure!(w.devices_given("network", "n1").await? == "eth1", "the pod has no network card");
    w.pod_runs("plain", "n1").await?;
    w.until(&w.key(POD, "gpu"), "waiting for the guard", is_refused_by_the_guard).await?;
    w.local()?.start_services().await?;
    w.pod_runs("gpu", "n1").await.map(drop)
}

async fn dra_a_cluster_without_it_serves_its_other_classes(w: &World) -> Result<()> {
    ensure!(w.list(RESOURCE_CLAIM).await.is_err(), "this cluster has DRA");
    w.offer(&[("n1", 1)]).await?;
    w.create(w.dra_class("gpu").with(json!({"metadata": {"name": w.name("dra")}}))).await?;
    w.create(w.claim("waits", 1).spec(json!({"className": w.name("dra")}))).await?;
    w.claim_waits("waits", "DevicesUnavailable", &["1.34"]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.pod("pod").using("a")).await?;
    w.pod_runs("pod", "n1").await.map(drop)
}
