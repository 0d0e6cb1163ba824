//! DRA claims bound per second from a backlog, beside the same writes with no controller; and what slices cost.

use anyhow::Result;
use gpuclaim_e2e::client::{Answer, if_unchanged};
use gpuclaim_e2e::harness::{Build, allocation};
use gpuclaim_e2e::kinds::{CLAIM, CLASS, DEVICE_CLASS, GPU_NODE, RESOURCE_CLAIM};
use gpuclaim_e2e::object::{Object, blank, now};
use gpuclaim_e2e::simulator::driver::{DRIVER, card, slice};
use serde_json::{Value, json};

use crate::claims::{backlog, ours, rate};
use crate::row::Row;
use crate::site::{self, BACKLOG, BASELINE, GPUS_PER_NODE, NODES, Site, each, node_name};
use crate::{Options, memory, side_by_side};

const CLASS_NAME: &str = "h100-dra";

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let both = async |site: &Site| {
            publish(site).await?;
            side_by_side(run, async || ours(site, CLASS_NAME).await, async || bare(site).await)
                .await
        };
        let (ours, bare) = Site::with(options, both).await?;
        eprintln!("dra: {ours:.0} bound a second, {bare:.0} with bare writes");
        runs.push((ours, bare));
    }
    let rate = Row::compared("DRA claims bound, backlog of 2,000", "/s", "with bare writes", runs)
        .at_least(0.7);
    Ok([rate].into_iter().chain(memory::of_slices(options).await?).collect())
}

pub fn slice_of(node: &str) -> Value {
    slice(node, (0..).take(GPUS_PER_NODE).map(card))
}

pub fn class() -> Value {
    let source = json!({"devicePlugin": null, "dra": {"driver": DRIVER, "deviceClassName": DRIVER, "attributes": {"type": "gpu"}}});
    site::class().with(blank(&CLASS.key("", CLASS_NAME))).spec(json!({"source": source}))
}

async fn publish(site: &Site) -> Result<()> {
    let admin = &site.rig.admin;
    admin.create(&blank(&DEVICE_CLASS.key("", DRIVER)).spec(json!({}))).await?;
    admin.create(&class()).await?;
    let of_node = async |index| {
        admin.create(&blank(&GPU_NODE.key("", &node_name(index)))).await?;
        admin.create(&slice_of(&node_name(index))).await
    };
    each(NODES, of_node).await.map(drop)
}

async fn bare(site: &Site) -> Result<f64> {
    let claims = backlog(site, BASELINE, CLASS_NAME).await?;
    let bound = site.watch(CLAIM, BASELINE).await?;
    // The controller fills the nodes from the first on.
    let fill = async |index: usize| {
        let (node, mut fence) = (node_name(NODES - 1 - index), Vec::new());
        for (slot, claim) in (0..).zip(&claims[index * GPUS_PER_NODE..][..GPUS_PER_NODE]) {
            book(site, claim, &node, slot, &mut fence).await?;
        }
        Ok(())
    };
    let writes = each(BACKLOG / GPUS_PER_NODE, fill);
    Ok(site.profiled("bare", async { tokio::try_join!(rate(bound), writes) }).await?.0)
}

/// The four writes of a booking that nobody contests: fence, mark, allocate and bind.
async fn book(
    site: &Site,
    claim: &Value,
    node: &str,
    slot: u8,
    fence: &mut Vec<Value>,
) -> Answer<()> {
    let (client, published) = (&site.as_controller, card(slot));
    let device = json!({
        "pool": node, "device": published["name"], "uuid": published.at("/attributes/uuid/string"),
        "pciBusID": published["attributes"]["resource.kubernetes.io/pciBusID"]["string"],
    });
    fence.push(device.clone().with(json!({"driver": DRIVER, "claimNamespace": BASELINE, "claimName": claim.name(), "claimUID": claim.uid(), "since": now(), "serial": "1"})));
    client.patch_status(&GPU_NODE.key("", node), json!({"status": {"reserved": fence}})).await?;

    let key = RESOURCE_CLAIM.key(BASELINE, &format!("gpuclaim-{}", claim.name()));
    let owner = json!({"apiVersion": CLAIM.api_version, "kind": CLAIM.name, "name": claim.name(), "uid": claim.uid(), "controller": true});
    let request = json!({"name": "gpu-0", "exactly": {"deviceClassName": DRIVER, "count": 1, "selectors": [{"cel": {"expression": "false"}}]}});
    let held_for = format!("{BASELINE}/{}/{}", claim.name(), claim.uid());
    let marked = blank(&key)
        .with(json!({"metadata": {"ownerReferences": [owner]}, "spec": {"devices": {"requests": [request]}}}))
        .annotated(json!({"gpu.cozystack.io/held-for": held_for, "gpu.cozystack.io/fence": "0"}));
    let marked = client.create(&marked).await?;

    let mut allocation = allocation(DRIVER, node, published.text("/name"))
        .with(json!({"allocationTimestamp": now()}));
    allocation["devices"]["results"][0]["request"] = "gpu-0".into();
    let entry = json!({"apiGroup": "gpu.cozystack.io", "resource": CLAIM.plural, "name": claim.name(), "uid": claim.uid()});
    let status = json!({"status": {"allocation": allocation, "reservedFor": [entry]}});
    client.patch_status(&key, if_unchanged(&marked, status)).await?;

    let status = site::bound_status(node, 1)
        .with(json!({"devices": [device], "resourceClaimName": key.name}));
    client
        .patch_status(&claim.key(CLAIM), if_unchanged(claim, json!({"status": status})))
        .await
        .map(drop)
}
