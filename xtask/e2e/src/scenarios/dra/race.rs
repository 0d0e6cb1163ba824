//! The scheduler and our controller want the same device at the same time.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use super::ALPHA;
use crate::harness::{Build, HOSTNAME, Hook, Scenario, World, devices_of};
use crate::kinds::{CLAIM, POD, RESOURCE_CLAIM, VALIDATING_WEBHOOKS};
use crate::object::{Object, blank};
use crate::scenario;

const TRIALS: usize = 300;
/// Each has one card, and one trial at a time.
const NODES: usize = 10;
/// The controller lets an allocation be under way for a second before it steps in.
const LONGEST_DELAY_MS: u64 = 1_500;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(dra_contested_bookings_give_no_device_twice).on(&ALPHA).alone(),
        scenario!(dra_in_the_worst_order_only_the_drain_keeps_a_device_single).on(&ALPHA).alone(),
    ]
}

/// Holds each allocation in the world's namespace between its admission and its storage, until `pause` ends. The
/// API server calls validating webhooks side by side, so our guard has answered meanwhile.
async fn delay_allocations<F: Future<Output = ()> + Send + 'static>(
    w: &World,
    pause: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> Result<Hook> {
    let hook = Hook::serve(move |request: Value| {
        let is_new = request.at("/oldObject/status/allocation").is_null()
            && request.at("/object/status/allocation").is_object();
        let pause =
            (is_new && request.text("/userInfo/username") == "system:kube-scheduler").then(&pause);
        async move {
            futures::future::OptionFuture::from(pause).await;
            json!({"warnings": ["delayed"]})
        }
    })
    .await?;
    let rule = json!({"operations": ["*"], "apiGroups": ["resource.k8s.io"], "apiVersions": ["v1"], "resources": ["resourceclaims", "resourceclaims/status"]});
    let mut registration = hook.registration(&w.namespace, rule);
    registration["webhooks"][0]["failurePolicy"] = "Ignore".into();
    w.create(blank(&w.key(VALIDATING_WEBHOOKS, &w.namespace)).with(registration)).await?;
    w.admitted(w.resource_claim("probe", 1), &["delayed"]).await?;
    Ok(hook)
}

async fn dra_contested_bookings_give_no_device_twice(w: &World) -> Result<()> {
    let nodes = Vec::from_iter((0..NODES).map(|index| format!("n{index}")));
    w.offer_dra("gpu", &Vec::from_iter(nodes.iter().map(|name| (name.as_str(), 1)))).await?;
    let delayed = &w.within(&w.name("delayed"), json!({})).await?;
    let count = Arc::new(AtomicU32::new(0));
    let pause = move || {
        let serial = count.fetch_add(1, Ordering::Relaxed);
        sleep(Duration::from_millis(
            fastrand::Rng::with_seed(serial.into()).u64(..LONGEST_DELAY_MS),
        ))
    };
    let _hook = delay_allocations(delayed, pause).await?;

    for rivals in [w, delayed] {
        // By how many milliseconds the pod comes before the order. Each loss moves it, so both sides keep winning.
        let (lead, wins) = (Cell::new(0_i64), Cell::new(0));
        let series = async |node: &String| {
            for round in 0..TRIALS / 2 / NODES {
                let has_won = contest(
                    w,
                    rivals,
                    node,
                    &format!("{}-{node}-{round}", rivals.namespace),
                    lead.get(),
                )
                .await?;
                lead.set(lead.get() + if has_won { 10 } else { -10 });
                wins.set(wins.get() + usize::from(has_won));
            }
            anyhow::Ok(())
        };
        stream::iter(&nodes).map(series).buffer_unordered(NODES).try_collect::<()>().await?;
        w.note(format!(
            "against {}, the claim won {} of {}",
            rivals.namespace,
            wins.get(),
            TRIALS / 2
        ));
        ensure!(
            (10..TRIALS / 2 - 10).contains(&wins.get()),
            "the claim won {}, which is no contest",
            wins.get()
        );
    }
    delayed.no_device_twice().await?;
    w.no_device_twice().await
}

/// True if the claim got the node's card. It leaves the card free.
async fn contest(w: &World, rivals: &World, node: &str, name: &str, lead: i64) -> Result<bool> {
    let (claim, rival) = (
        w.key(CLAIM, name),
        rivals.create(rivals.resource_claim(name, 1)).await?.key(RESOURCE_CLAIM),
    );
    let after = async |milliseconds: i64, object: Value| {
        sleep(Duration::from_millis(milliseconds.try_into().unwrap_or(0))).await;
        w.create(object).await
    };
    let pod = rivals.pod_on(name, name).spec(json!({"nodeSelector": {HOSTNAME: w.name(node)}}));
    tokio::try_join!(after(-lead, pod), after(lead, w.claim_on(name, 1, node)))?;
    // Both sides must have come to an end, or a second allocation could still be on its way.
    let decided = async || {
        let (ours, theirs, pod) =
            (w.get(&claim).await?, w.get(&rival).await?, w.get(&rivals.key(POD, name)).await?);
        let has_ended =
            |it: &Value| it.phase() == "Bound" || it.condition("Waiting")["reason"] == "Capacity";
        let has_one = ours.phase() == "Bound" || !devices_of(&theirs).is_empty();
        ensure!(
            has_one && has_ended(&ours) && !pod.condition("PodScheduled").is_null(),
            "it is open"
        );
        Ok(ours.phase() == "Bound")
    };
    let has_won = w.eventually(&format!("{name} decided"), decided).await?;
    // The loser goes first, so that it does not get the card after all.
    let pod = rivals.key(POD, name);
    for key in if has_won { [&pod, &rival, &claim] } else { [&claim, &pod, &rival] } {
        w.delete(key).await?;
    }
    w.gone(&rival).await?;
    w.gone(&w.key(RESOURCE_CLAIM, &format!("gpuclaim-{name}"))).await?;
    Ok(has_won)
}

async fn dra_in_the_worst_order_only_the_drain_keeps_a_device_single(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("with", 1), ("without", 1)]).await?;
    let (held, is_open) = (watch::Sender::new(0), watch::Sender::new(false));
    let (count, gate) = (held.clone(), is_open.subscribe());
    let pause = move || {
        count.send_modify(|count| *count += 1);
        let mut gate = gate.clone();
        async move { _ = gate.wait_for(|is_open| *is_open).await }
    };
    let _hook = delay_allocations(w, pause).await?;
    // The rival's allocation is admitted before the fence, and reaches storage only when the claim is Bound.
    let worst_order = async |node: &str| {
        let before = *held.borrow();
        let guard_calls = allocations_admitted(w).await?;
        is_open.send_replace(false);
        w.create(w.resource_claim(node, 1)).await?;
        w.create(w.pod_on(node, node).spec(json!({"nodeSelector": {HOSTNAME: w.name(node)}})))
            .await?;
        let is_held = async || {
            ensure!(
                *held.borrow() > before && allocations_admitted(w).await? > guard_calls,
                "it is not"
            );
            Ok(())
        };
        w.eventually("the allocation admitted and held", is_held).await?;
        w.create(w.claim_on(node, 1, node)).await?;
        w.claim_has(node, "gpu-0").await?;
        is_open.send_replace(true);
        w.until(&w.key(POD, node), "decided", |pod| !pod.condition("PodScheduled").is_null())
            .await?;
        w.double_allocations().await
    };
    let found = worst_order("with").await?;
    ensure!(found.is_empty(), "{found:?}");
    w.local()?.restart_controller_with("TEST_SKIP_DRAIN", Some("1")).await?;
    let found = worst_order("without").await;
    w.local()?.restart_controller_with("TEST_SKIP_DRAIN", None).await?;
    ensure!(!found?.is_empty(), "without the drain, the device was not given twice either");
    Ok(())
}

/// By our guard, as the API server counts them.
async fn allocations_admitted(w: &World) -> Result<u64> {
    let page = w.cluster.admin.read("/metrics").await?;
    let words = [
        "apiserver_admission_webhook_request_total",
        "allocation.gpu.cozystack.io",
        r#"rejected="false""#,
    ];
    let lines = page
        .as_str()
        .unwrap_or_default()
        .lines()
        .filter(|line| crate::harness::mentions(line, &words));
    Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
}
