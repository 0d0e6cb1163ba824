//! NVIDIA's DRA driver, as far as the API shows it: one ResourceSlice for each node that has [`DRA_CARDS`].

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::client::{Answer, Client};
use crate::kinds::{Key, NODE, POD, RESOURCE_CLAIM, SLICE};
use crate::mirror::{Change, Mirror};
use crate::object::{Object, blank};

/// On a Node: the number of its cards, such as `8`. With `8,vfio`, each is published for passthrough too.
pub const DRA_CARDS: &str = "simulator.gpu.cozystack.io/dra-cards";
pub const DRIVER: &str = "gpu.nvidia.com";

/// The slice to look at after a change. It has the name of its node.
pub fn affected(change: &Change) -> Option<Key> {
    let is_relevant = |it: &&Value| match change.key.kind {
        NODE => it.annotation(DRA_CARDS).is_some(),
        POD => !it.items("/spec/resourceClaims").is_empty() && !it.node().is_empty(),
        _ => false,
    };
    let object = change.versions().find(is_relevant)?;
    Some(SLICE.key("", if change.key.kind == NODE { object.name() } else { object.node() }))
}

pub async fn sync(client: &Client, mirror: &Mirror, key: &Key) -> Answer<()> {
    let node = mirror.get(&NODE.key("", &key.name)).filter(|node| node.is("Ready"));
    let Some((node, text)) = node.as_ref().and_then(|it| Some((it, it.annotation(DRA_CARDS)?)))
    else {
        return Ok(());
    };
    let (count, has_twins) =
        text.strip_suffix(",vfio").map_or((text, false), |count| (count, true));
    let Ok(count @ ..=64) = count.parse::<u8>() else {
        tracing::error!(%key, "{DRA_CARDS} is {text:?}: write up to 64 cards, as 8 or 8,vfio");
        return Ok(());
    };
    let pods = mirror.read().pods_on(node.name());
    let in_use = devices_in_use(client, &pods).await?;
    let mut devices = Vec::new();
    for slot in 0..count {
        // A card that is in use under one name is withdrawn under the other.
        let (whole, passed) = (card(slot), vfio(slot));
        let is_used = |device: &Value| in_use.contains(device.text("/name"));
        let is_offered = [!is_used(&passed), has_twins && !is_used(&whole)];
        devices
            .extend([whole, passed].into_iter().zip(is_offered).filter(|it| it.1).map(|it| it.0));
    }
    let old = client.get(key).await?.unwrap_or_default();
    if old.items("/spec/devices") != devices {
        let generation = old.at("/spec/pool/generation").as_u64().unwrap_or(0) + 1;
        let owner =
            json!({"apiVersion": "v1", "kind": NODE.name, "name": node.name(), "uid": node.uid()});
        let more = json!({"metadata": {"ownerReferences": [owner]}, "spec": {"pool": {"generation": generation}}});
        client.apply(&slice(node.name(), devices).with(more)).await?;
    }
    Ok(())
}

async fn devices_in_use(client: &Client, pods: &[Arc<Value>]) -> Answer<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for key in
        pods.iter().filter(|pod| pod.phase() == "Running").flat_map(|pod| resource_claims(pod))
    {
        let claim = client.get(&key).await?.unwrap_or_default();
        let results = claim.items("/status/allocation/devices/results").iter();
        names.extend(results.map(|result| result.text("/device").to_owned()));
    }
    Ok(names)
}

/// Those that a pod names, or that were made for it.
pub fn resource_claims(pod: &Value) -> impl Iterator<Item = Key> {
    let entries =
        pod.items("/spec/resourceClaims").iter().chain(pod.items("/status/resourceClaimStatuses"));
    entries.filter_map(|entry| {
        Some(RESOURCE_CLAIM.key(pod.namespace(), entry["resourceClaimName"].as_str()?))
    })
}

/// A node's whole pool.
pub fn slice(node: &str, devices: impl IntoIterator<Item = Value>) -> Value {
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": Value::from_iter(devices)});
    blank(&SLICE.key("", node)).with(json!({"spec": spec}))
}

/// An H100 for containers. Two slots share a PCIe root, and four a NUMA node.
pub fn card(slot: u8) -> Value {
    device(format!("gpu-{slot}"), slot).with(json!({
        "attributes": {
            "type": {"string": "gpu"}, "productName": {"string": "NVIDIA H100 80GB HBM3"},
            "uuid": {"string": format!("GPU-c3dc65d8-c32c-5e3c-b4d9-{slot:012x}")},
            "brand": {"string": "Nvidia"}, "architecture": {"string": "Hopper"}, "addressingMode": {"string": "HMM"},
            "cudaComputeCapability": {"version": "9.0.0"}, "driverVersion": {"version": "580.126.20"},
            "cudaDriverVersion": {"version": "13.0.0"},
        },
        "capacity": {"memory": {"value": "81559Mi"}},
    }))
}

/// The same card for passthrough, with another UUID and product name.
fn vfio(slot: u8) -> Value {
    device(format!("gpu-vfio-{slot}"), slot).with(json!({"attributes": {
        "type": {"string": "vfio"}, "productName": {"string": "GH100 [H100 SXM5 80GB]"},
        "uuid": {"string": format!("6a9cd784-a345-5272-b0a1-{slot:012x}")},
        "vendorID": {"string": "0x10de"}, "deviceID": {"string": "0x2330"},
    }}))
}

fn device(name: String, slot: u8) -> Value {
    json!({"name": name, "attributes": {
        "resource.kubernetes.io/pciBusID": {"string": format!("0000:{:02x}:00.0", 0x18 + slot)},
        "resource.kubernetes.io/pcieRoot": {"string": format!("pci0000:{:02x}", slot / 2)},
        "resource.kubernetes.io/numaNode": {"int": slot / 4},
    }})
}
