//! Usage records, for Cozystack's billing.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World};
use crate::kinds::{CLAIM, EVENT, NODE, POD, WORKLOAD, WORKLOAD_MONITOR};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::install;

const MONITOR: &str = "workloads.cozystack.io/monitor";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_claim_has_a_usage_record_while_it_is_held),
        scenario!(a_usage_record_outlasts_cozystacks_clean_up),
        scenario!(a_foreign_workload_is_not_made_a_usage_record),
        scenario!(usage_records_begin_when_cozystack_is_installed).alone(),
    ]
}

async fn a_claim_has_a_usage_record_while_it_is_held(world: &World) -> Result<()> {
    world.offer(&[("n1", 2)]).await?;
    world.create(world.claim("too-large", 3)).await?;
    world.claim_waits("too-large", "Capacity", &[]).await?;
    let claim = world.hold("train", 2, "n1").await?;

    let (key, class) = (world.key(WORKLOAD, "gpu-train"), world.name("gpu"));
    let resources = json!({format!("gpu.cozystack.io/{class}"): 2});
    let status =
        json!({"kind": "gpu-claim", "type": class, "resources": resources, "operational": true});
    let bills =
        |record: &Value| record["status"] == status && record.controller()["uid"] == claim.uid();
    world.until(&key, "billing 2 units", bills).await?;
    ensure!(world.list(WORKLOAD).await?.len() == 1, "a Pending claim has a record");

    world.patch(&key, json!({"status": {"operational": false}})).await?;
    world.until(&key, "mended", bills).await?;
    world.delete(&key).await?;
    world.until(&key, "made again", bills).await?;

    world.delete(&world.key(NODE, "n1")).await?;
    world.claim_is("train", "Lost", "n1").await?;
    world.gone(&key).await?;
    world.add_node(world.node("n2", 2)).await?;
    world.until(&key, "billing again", bills).await?;

    // Deleted while in use, it keeps its GPUs, and so its record.
    world.create(world.pod("work").using("train")).await?;
    world.pod_runs("work", "n2").await?;
    world.delete(&world.key(CLAIM, "train")).await?;
    world.delete(&key).await?;
    world.until(&key, "billing a deleted claim", bills).await?;
    world.delete(&world.key(POD, "work")).await?;
    world.gone(&key).await
}

async fn a_usage_record_outlasts_cozystacks_clean_up(world: &World) -> Result<()> {
    world.offer(&[("n1", 2)]).await?;
    world.hold("train", 1, "n1").await?;
    let (key, monitor) =
        (world.key(WORKLOAD, "gpu-train"), world.key(WORKLOAD_MONITOR, "gpuclaim"));
    let first = world.until(&key, "there", |record| record.is_object()).await?;
    // These are younger, so Cozystack has looked at the record by the time that they are gone.
    for (name, labels) in [("unlabelled", json!({})), ("orphan", json!({MONITOR: "absent"}))] {
        let stray = world.key(WORKLOAD, name);
        world.create(blank(&stray).labelled(labels)).await?;
        world.gone(&stray).await?;
    }
    world.delete(&monitor).await?;
    world.patch(&world.key(CLAIM, "train"), json!({"spec": {"count": 2}})).await?;
    let bills_two = |record: &Value| {
        record.at("/status/resources")[format!("gpu.cozystack.io/{}", world.name("gpu"))] == 2
    };
    let last = world.until(&key, "billing 2 units", bills_two).await?;
    ensure!(last.uid() == first.uid(), "the record was deleted meanwhile");
    let selector = world.get(&monitor).await?.at("/spec/selector").clone();
    ensure!(
        selector == json!({"gpu.cozystack.io/selects": "nothing"}),
        "the monitor selects {selector}"
    );
    Ok(())
}

async fn a_foreign_workload_is_not_made_a_usage_record(world: &World) -> Result<()> {
    world.offer(&[("n1", 1)]).await?;
    let key = world.key(WORKLOAD, "gpu-train");
    world.create(blank(&world.key(WORKLOAD_MONITOR, "redis"))).await?;
    let foreign = blank(&key).labelled(json!({MONITOR: "redis"}));
    let foreign = world.create(foreign.with(json!({"status": {"kind": "redis"}}))).await?;
    world.hold("train", 1, "n1").await?;
    world
        .until_any(EVENT, "about the name", |event| event["reason"] == "UsageRecordNameTaken")
        .await?;
    ensure!(world.get(&key).await? == foreign, "the foreign Workload was changed");

    world.delete(&key).await?;
    world
        .until(&key, "a usage record", |record| record.text("/status/kind") == "gpu-claim")
        .await
        .map(drop)
}

async fn usage_records_begin_when_cozystack_is_installed(world: &World) -> Result<()> {
    let definition = install::definition_key(WORKLOAD);
    world.delete(&definition).await?;
    world.gone(&definition).await?;
    let held = async {
        world.offer(&[("n1", 1)]).await?;
        world.hold("train", 1, "n1").await
    };
    let held = held.await;
    install::kinds(&world.cluster.admin, &[WORKLOAD]).await?;
    let claim = held?;
    let is_its_record = |record: &Value| record.controller()["uid"] == claim.uid();
    world.until(&world.key(WORKLOAD, "gpu-train"), "the claim's", is_its_record).await.map(drop)
}
