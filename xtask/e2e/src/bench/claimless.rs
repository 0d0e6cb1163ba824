//! Pods that ask for a GPU by resource name, scheduled per second beside DRA and beside stock pods, and how
//! often our scheduler and the cluster's give away the same CPUs.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gpuclaim_e2e::harness::{Build, HOSTNAME};
use gpuclaim_e2e::kinds::{CLAIM, POD};
use gpuclaim_e2e::object::Object;
use serde_json::json;

use crate::pods::{self, Claim, pod};
use crate::row::Row;
use crate::site::{self, NODES, OURS, RESOURCE, STOCK_RESOURCE, Site};
use crate::{Options, side_by_side};

const MEASURE: &str = "Pods scheduled, each with no claim";
const RACES: usize = 100;
/// Of a node's 224.
const CPUS: u32 = 150;

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let all = async |site: &Site| {
            pods::offer_devices(site).await?;
            let baselines =
                async || Ok((pods::dra(site, Claim::Template).await?, stock(site).await?));
            side_by_side(run, async || Ok((ours(site).await?, race(site).await?)), baselines).await
        };
        let ((ours, lost), (dra, stock)) = Site::with(options, all).await?;
        eprintln!(
            "pods: {ours:.0} a second, {dra:.0} with DRA, {stock:.0} stock; {lost:.0}% of races overcommit"
        );
        runs.push([ours, dra, stock, lost]);
    }
    let beside = |index: usize| runs.iter().map(move |run| (run[0], run[index]));
    Ok(vec![
        Row::compared(MEASURE, "/s", "with a DRA ResourceClaimTemplate", beside(1)).at_least(1.4),
        Row::compared(MEASURE, "/s", "stock pods", beside(2)),
        Row::alone(
            "Races of the two schedulers that overcommit a node's CPU",
            "%",
            runs.iter().map(|run| run[3]),
        ),
    ])
}

async fn ours(site: &Site) -> Result<f64> {
    site.start_services().await?;
    let submit =
        async |name: &str| site.rig.admin.create(&pod(OURS, name).asking(RESOURCE, 1)).await;
    let rate = site.profiled("ours", pods::rate(site, OURS, submit)).await?;
    pods::count(site, CLAIM, OURS, |claim| claim.phase() == "Attached").await.map(|()| rate)
}

async fn stock(site: &Site) -> Result<f64> {
    site.stop_services().await?;
    let submit = async |name: &str| {
        site.rig.admin.create(&pod("default", name).asking(STOCK_RESOURCE, 1)).await
    };
    site.profiled("stock", pods::rate(site, "default", submit)).await
}

/// The worst case: a GPU pod and another that cannot share one node, and can run on no other, come within 20 ms.
/// Returns the percentage of races after which both are bound.
async fn race(site: &Site) -> Result<f64> {
    const NAMESPACE: &str = "kube-public";
    let admin = &site.rig.admin;
    let claims = admin.list(CLAIM, OURS).await?;
    let nodes =
        (0..NODES).map(site::node_name).filter(|node| claims.iter().all(|it| it.node() != node));
    for (node, index) in nodes.take(RACES).zip(0..) {
        let on_node = |prefix: &str| {
            pod(NAMESPACE, &format!("{prefix}-{node}"))
                .asking("cpu", CPUS)
                .spec(json!({"nodeSelector": {HOSTNAME: node}}))
        };
        let (ours, other) = (on_node("gpu").asking(RESOURCE, 1), on_node("cpu"));
        let later = async {
            tokio::time::sleep(std::time::Duration::from_millis(index % 21)).await;
            admin.create(&other).await
        };
        tokio::try_join!(admin.create(&ours), later)?;
        let is_judged = async || {
            for pod in [&ours, &other] {
                ensure!(
                    admin.read(&pod.key(POD).path()).await?.condition("PodScheduled").is_object(),
                    "it is not"
                );
            }
            Ok(())
        };
        site.rig.until("both pods to be bound or refused", is_judged).await?;
    }
    let (pods, mut bound) = (admin.list(POD, NAMESPACE).await?, BTreeMap::<&str, usize>::new());
    ensure!(pods.len() == 2 * RACES, "too few nodes are empty");
    pods.iter()
        .filter(|pod| !pod.node().is_empty())
        .for_each(|pod| *bound.entry(pod.node()).or_default() += 1);
    Ok(bound.values().filter(|count| **count > 1).count() as f64 * 100.0 / RACES as f64)
}
