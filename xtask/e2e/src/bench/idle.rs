//! What is written to the API server in a minute in which nothing happens.
//!
//! The cluster has agents, running VMs, usage records, a budget, and work that waits. The count is the API
//! server's own and is of all clients, Kubernetes' included.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuclaim_e2e::chaos::rig::Rig;
use gpuclaim_e2e::harness::{Build, Setup};
use gpuclaim_e2e::kinds::{
    BUDGET, CLAIM, CONFIG_MAP, GPU_NODE, Kind, NAMESPACE, POD, SERVICE_ACCOUNT, USAGE, VM, VMI,
    WORKLOAD,
};
use gpuclaim_e2e::object::{Object, blank};
use gpuclaim_e2e::simulator::hardware::CARDS;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::Options;
use crate::row::Row;
use crate::site::{self, CLASS_NAME, GPUS_PER_NODE, OURS, RESOURCE};

const SETUP: Setup = Setup { name: "bench", values: &[], kubevirt: true, dra: "stock" };
const NODES: usize = 3;
const RUNNING: usize = 10;
/// Longer than the pause between two writes of a total.
const CALM: Duration = Duration::from_secs(4);
const MINUTE: Duration = Duration::from_secs(60);

/// A count has no noise, so there is one run.
pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let local = options.place.local(SETUP.name);
    let work = async {
        local.up(&SETUP, &["--release"]).await?;
        let rig = Rig::new(&local, Duration::from_secs(options.place.patience)).await?;
        populate(&rig).await?;
        // A cluster that never calms down is measured all the same.
        for _ in 0..5 {
            if writes_within(&rig, CALM).await?.keys().all(|resource| resource == "leases") {
                break;
            }
        }
        writes_within(&rig, MINUTE).await
    };
    let mut writes = local.ended_after(work).await?;
    eprintln!("idle: {writes:?}");
    let leases = writes.remove("leases").context("not even the Lease was counted")?;
    let others = writes.values().fold(0.0, |sum, count| sum + count);
    Ok(vec![
        Row::alone("Writes in an idle minute, Leases aside", "writes", [others]).at_most(0.0),
        Row::alone("Writes to Leases, ours and the API server's", "writes", [leases]),
    ])
}

async fn populate(rig: &Rig) -> Result<()> {
    let own = json!({"matchLabels": {"kubernetes.io/metadata.name": OURS}});
    let mut objects = vec![
        blank(&NAMESPACE.key("", OURS)),
        blank(&SERVICE_ACCOUNT.key(OURS, "default")),
        blank(&BUDGET.key("", OURS))
            .spec(json!({"namespaceSelector": own, "limits": {"total": 100}})),
        site::class(),
    ];
    let cards = json!({CARDS: format!("{RESOURCE}={GPUS_PER_NODE}")});
    objects.extend(
        (0..NODES).map(|index| site::node(&site::node_name(index)).annotated(cards.clone())),
    );
    for name in (0..RUNNING).map(|index| format!("running-{index}")) {
        objects.extend([site::claim(OURS, &name), vm(&name)]);
    }
    let too_large = site::claim(OURS, "waiting").spec(json!({"count": GPUS_PER_NODE + 1}));
    objects.extend([site::claim(OURS, "idle"), too_large, vm("waiting")]);
    for object in &objects {
        rig.admin.apply(object).await?;
    }
    until(rig, GPU_NODE, NODES, |node| !node.items("/status/devices").is_empty()).await?;
    until(rig, VMI, RUNNING, |vmi| vmi.phase() == "Running").await?;
    until(rig, CLAIM, 1, |claim| claim.phase() == "Pending").await?;
    until(rig, POD, 1, gpuclaim_e2e::harness::is_gated).await?;
    until(rig, WORKLOAD, RUNNING + 1, |record| record.at("/status/type") == CLASS_NAME).await?;
    until(rig, CONFIG_MAP, 1, |map| map.name() == "gpuclaim-budget").await?;
    until(rig, USAGE, 1, |record| {
        record["spec"]["lines"].to_string().matches(" now=1,1").count() == RUNNING
    })
    .await?;
    let is_copied = async || {
        let (records, copy) = (
            rig.admin.list(USAGE, "").await?,
            rig.admin.read(&CONFIG_MAP.key(OURS, "gpuclaim-usage").path()).await?,
        );
        let copied = copy.annotation("gpu.cozystack.io/usage-versions").unwrap_or_default();
        ensure!(
            records
                .iter()
                .all(|it| copied.contains(&it["metadata"]["resourceVersion"].to_string())),
            "it has {copied}"
        );
        Ok(())
    };
    rig.until("the tenant's copy of its usage", is_copied).await
}

fn vm(name: &str) -> Value {
    let template = json!({"spec": {"domain": {"memory": {"guest": "1Gi"}, "devices": {}}}});
    blank(&VM.key(OURS, name))
        .spec(json!({"runStrategy": "Always", "template": template}))
        .using(name)
}

async fn until(rig: &Rig, kind: Kind, count: usize, holds: fn(&Value) -> bool) -> Result<()> {
    let seen = async || {
        let found = rig.admin.list(kind, OURS).await?.into_iter().filter(holds).count();
        ensure!(found == count, "{found} are");
        Ok(())
    };
    rig.until(&format!("{count} {} to be as planned", kind.plural), seen).await
}

/// By resource, whether they were stored, refused or changed nothing.
async fn writes_within(rig: &Rig, span: Duration) -> Result<BTreeMap<String, f64>> {
    let before = writes(rig).await?;
    sleep(span).await;
    let mut writes = writes(rig).await?;
    writes.retain(|resource, count| {
        *count -= before.get(resource).unwrap_or(&0.0);
        *count > 0.0
    });
    Ok(writes)
}

async fn writes(rig: &Rig) -> Result<BTreeMap<String, f64>> {
    let metrics = rig.admin.read("/metrics").await?;
    let mut writes = BTreeMap::new();
    for line in metrics.as_str().unwrap_or_default().lines() {
        let Some(series) = line.strip_prefix("apiserver_request_total{") else { continue };
        let label = |name| Some(series.split_once(&format!(",{name}=\""))?.1.split_once('"')?.0);
        if !matches!(label("verb"), Some("GET" | "LIST" | "WATCH")) {
            let count: f64 = series.rsplit(' ').next().unwrap_or_default().parse()?;
            *writes.entry(label("resource").unwrap_or_default().into()).or_default() += count;
        }
    }
    Ok(writes)
}
