//! Parts of the API fail, or all of it goes back in time.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::operation::set_served;
use crate::chaos::proxy::{Fault, Proxy};
use crate::harness::{Build, Local, Scenario, Setup, World, is_routed, mentions};
use crate::kinds::{CLAIM, CLASS, CONFIG_MAP, GPU_NODE, POD};
use crate::object::{Object, blank};
use crate::scenario;

const WEBHOOKS: [&str; 2] = ["webhook-0", "webhook-1"];

/// Kubernetes' controllers and the simulator are left with views from before the restore, so no other
/// scenario can use this cluster.
const RESTORED: Setup = Setup { name: "restored", values: &[], kubevirt: false, dra: "stock" };

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(webhooks_without_a_view_of_volumes_pin_no_pod).alone(),
        scenario!(without_the_gpunode_kind_pods_still_start).alone(),
        scenario!(both_services_list_again_after_etcd_is_restored)
            .on(&RESTORED)
            .restarting_the_api_server(),
    ]
}

async fn webhooks_without_a_view_of_volumes_pin_no_pod(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 4)]).await?;
    let body = async |proxy: &Proxy| {
        proxy.set_rule(|call| {
            call.uri().path().ends_with("/persistentvolumes").then_some(Fault::Refuse(500))
        });
        proxy.cut_watches();
        for round in ["stale", "never-listed"] {
            if round == "never-listed" {
                local.stop("webhook").await?;
                local.start("webhook").await?;
            }
            let is_failing = |line: &str| {
                mentions(line, &["cozystack_gpu_watch_failing", "\"persistentvolumes\"", "} 1"])
            };
            webhooks_answer(w, "/metrics", |text| text.lines().any(is_failing)).await?;
            webhooks_answer(w, "/readyz", |text| text.contains("200 OK")).await?;
            gpu_workloads_are_left_to_the_controller(w, round).await?;
        }

        proxy.set_rule(|_| Some(Fault::Refuse(503)));
        proxy.cut_watches();
        webhooks_answer(w, "/readyz", |text| mentions(text, &["503 Service", "gpuclasses stale"]))
            .await
    };
    local.behind_proxy("webhook", body).await
}

async fn gpu_workloads_are_left_to_the_controller(w: &World, name: &str) -> Result<()> {
    let pod = w.create(w.raw_pod(&format!("{name}-pod"), 1)).await?;
    ensure!(is_routed(&pod), "the pod was not routed");
    w.pod_runs(pod.name(), "n1").await?;
    w.hold(name, 1, "n1").await?;
    w.create(w.vm(name).using(name)).await?;
    let launcher = w.pod_runs(name, "n1").await?;
    let versions = w.versions(&launcher.key(POD)).await?;
    ensure!(versions.iter().any(|it| is_routed(it)), "the launcher was pinned at admission");
    Ok(())
}

async fn without_the_gpunode_kind_pods_still_start(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 1)]).await?;
    set_served(w, GPU_NODE, false).await?;
    let outcome = async {
        w.eventually("GPUNodes not served", async || {
            ensure!(w.list(GPU_NODE).await.is_err(), "they are");
            Ok(())
        })
        .await?;
        local.stop("controller").await?;
        local.stop("webhook").await?;
        local.start_services().await?;
        ensure!(is_routed(&w.create(w.raw_pod("raw", 1)).await?), "the pod was not routed");
        w.pod_runs("raw", "n1").await.map(drop)
    }
    .await;
    set_served(w, GPU_NODE, true).await?;
    outcome
}

/// The API server accepts a watch from a version in its future, and sends nothing until it gets there.
async fn both_services_list_again_after_etcd_is_restored(w: &World) -> Result<()> {
    let local = w.local()?;
    let (data, backup) = (&local.path("etcd"), &local.path("etcd-backup"));
    w.offer(&[("n1", 1)]).await?;
    with_etcd_stopped(local, || copy_folder(data, backup)).await?;

    // The restored store must not reach the services' versions before they connect again.
    let counter = w.create(blank(&w.key(CONFIG_MAP, "counter"))).await?.key(CONFIG_MAP);
    for count in 0..200 {
        w.client.patch(&counter, json!({"data": {"count": count.to_string()}})).await?;
    }
    // Only its class tells the webhooks that this resource name is a GPU's.
    let resource = format!("example.com/{}", w.id);
    let source = json!({"source": {"devicePlugin": {"resourceName": resource}}});
    let pod = w
        .pod("probe")
        .using(&json!([{"claimTemplate": {"className": w.name("later")}}]).to_string());
    w.create(w.class("later").spec(source)).await?;
    w.eventually("a claim admitted", async || w.create(w.claim("forgotten", 1)).await).await?;
    w.claim_is("forgotten", "Bound", "n1").await?;
    w.admitted(pod.clone(), &[]).await?;

    with_etcd_stopped(local, || fs::remove_dir_all(data).and_then(|()| fs::rename(backup, data)))
        .await?;
    for key in [w.key(CLAIM, "forgotten"), w.key(CLASS, "later")] {
        ensure!(w.get(&key).await?.is_null(), "{key} has outlived the restore");
    }
    w.refused(pod, &[&w.name("later")]).await?;
    w.eventually("a claim admitted", async || w.create(w.claim("new", 1)).await).await?;
    w.claim_is("new", "Bound", "n1").await.map(drop)
}

async fn with_etcd_stopped(local: &Local, work: impl Fn() -> std::io::Result<()>) -> Result<()> {
    local.stop("kube-apiserver").await?;
    local.stop("etcd").await?;
    work().context("cannot copy etcd's data")?;
    local.start("etcd").await?;
    local.start("kube-apiserver").await
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()))?;
        } else {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}

/// Waits until each replica's whole response to a probe, with its status line, `holds`.
async fn webhooks_answer(w: &World, path: &str, holds: impl Fn(&str) -> bool) -> Result<()> {
    for replica in WEBHOOKS {
        w.eventually(&format!("the expected {path} of {replica}"), async || {
            let (head, body) = w.local()?.probe(replica, path).await?;
            let response = head + &body;
            ensure!(holds(&response), "it is {response:.600}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
