//! Promise 8: random clusters and workloads, each run with a resource name that has no class and with one
//! that has. The second has idle claims too, on units beyond those of the first.
//!
//! `E2E_SEEDS=0..200` chooses the seeds.

mod judge;
mod layout;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::Value;

use self::judge::{Placement, Preferences};
use self::layout::Layout;
use crate::client::JSON;
use crate::harness::{PINNED, Scenario, World, is_unschedulable};
use crate::kinds::{CLAIM, CLASS, NODE, POD};
use crate::object::Object;
use crate::scenario;

const DEFAULT_SEEDS: Range<u64> = 0..6;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(pods_fare_as_on_stock_kubernetes),
        scenario!(without_our_scheduler_pods_fare_worse_than_on_stock).on(&PINNED),
    ]
}

fn seeds() -> Result<Range<u64>> {
    let Ok(text) = std::env::var("E2E_SEEDS") else { return Ok(DEFAULT_SEEDS) };
    let range =
        text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    range.filter(|seeds| !seeds.is_empty()).context("E2E_SEEDS must be a range, such as 0..200")
}

async fn pods_fare_as_on_stock_kubernetes(w: &World) -> Result<()> {
    let both = async |seed| {
        let layout = Layout::new(seed);
        let sides = tokio::try_join!(play(w, &layout, seed, false), play(w, &layout, seed, true));
        sides.with_context(|| format!("seed {seed}: {layout:?}"))
    };
    let seeds = seeds()?;
    // A seed mostly waits for backoffs. The default run shares its cluster with other scenarios.
    let at_once = if seeds == DEFAULT_SEEDS { 2 } else { 5 };
    let played: Vec<_> =
        stream::iter(seeds).map(both).buffer_unordered(at_once).try_collect().await?;
    let (stock, ours): (Vec<_>, Vec<_>) = played.into_iter().unzip();
    let [stock, ours] = [stock, ours].map(Preferences::sum);
    println!("soft rules on stock: {stock:?}; with a class: {ours:?}");
    // Scores compete, and the two runs break ties at random.
    let allowance = (ours.placed / 20).max(1);
    ensure!(ours.placed > 0, "no pod with a soft rule was placed");
    ensure!(
        ours.missed <= stock.missed + allowance,
        "soft rules are missed more often: {ours:?} against {stock:?}"
    );
    Ok(())
}

/// Shows that the scenario above can fail. A pin is for good, so what this finds is no passing state.
async fn without_our_scheduler_pods_fare_worse_than_on_stock(w: &World) -> Result<()> {
    let layouts = Vec::from_iter(DEFAULT_SEEDS.map(Layout::new));
    let sides =
        try_join_all(layouts.iter().zip(0..).map(|(layout, seed)| build(w, layout, seed, true)))
            .await?;
    w.eventually(
        "a pinned pod that the scheduler refuses, and that fits another node",
        async || {
            for (side, layout) in sides.iter().zip(&layouts) {
                let pods = side.list(POD).await?;
                let placement = Placement::read(side, layout, &pods);
                let is_stuck = |pod: &&Value| {
                    let (pin, room) =
                        (pod.annotation("gpu.cozystack.io/node"), placement.room_for(pod.name()));
                    let is_pinned_elsewhere =
                        pin.is_some_and(|pin| room.iter().all(|node| side.name(node) != pin));
                    is_unschedulable(pod)
                        && pod.node().is_empty()
                        && is_pinned_elsewhere
                        && !room.is_empty()
                };
                if let Some(pod) = pods.iter().find(is_stuck) {
                    ensure!(
                        placement.unsettled().iter().any(|it| it.contains(pod.name())),
                        "the judge misses it"
                    );
                    return Ok(());
                }
            }
            anyhow::bail!("there is none")
        },
    )
    .await
}

async fn build(w: &World, layout: &Layout, seed: u64, has_class: bool) -> Result<World> {
    let id = format!("{}-{seed}{}", w.id, if has_class { "c" } else { "s" });
    let side = World::new(&w.cluster, &id).await?;
    layout.create(&side, has_class).await.map(|()| side)
}

async fn play(w: &World, layout: &Layout, seed: u64, has_class: bool) -> Result<Preferences> {
    let side = build(w, layout, seed, has_class).await?;
    let (pods, placement) = side
        .eventually(&format!("all that fits to run in {}", side.namespace), async || {
            let pods = side.list(POD).await?;
            let placement = Placement::read(&side, layout, &pods);
            let faults = placement.unsettled();
            ensure!(faults.is_empty(), "{}", faults.join("; "));
            Ok((pods, placement))
        })
        .await?;
    let broken = placement.broken_rules();
    ensure!(broken.is_empty(), "in {}: {}", side.namespace, broken.join("; "));
    // Not all or none: the webhook also routes a pod when its read of the classes times out.
    let routed = pods.iter().filter(|pod| pod.text("/spec/schedulerName") == "gpuclaim").count();
    ensure!(
        (routed > pods.len() / 2) == has_class,
        "the wrong scheduler placed the pods of {}",
        side.namespace
    );

    // A long run must not pile up nodes.
    for path in
        [format!("{}?gracePeriodSeconds=0", POD.path(&side.namespace)), CLAIM.path(&side.namespace)]
    {
        side.client.call(Method::DELETE, &path, JSON, &Value::Null).await?;
    }
    for key in
        layout.nodes.iter().map(|node| side.key(NODE, &node.name)).chain([side.key(CLASS, "gpu")])
    {
        side.delete(&key).await?;
    }
    Ok(placement.preferences())
}
