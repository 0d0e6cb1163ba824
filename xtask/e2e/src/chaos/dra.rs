//! A tenant on nodes of its own whose GPUs come through DRA, and claimless pods that compete for them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};

use super::checker::devices::Fact;
use super::rig::Rig;
use super::tenant::{pod, vm};
use crate::client::{Answer, Client};
use crate::harness::{Build, is_gated, template};
use crate::kinds::{
    self, CLAIM, CLAIM_SET, CLASS, DEVICE_CLASS, GPU_NODE, Key, NODE, POD, RESOURCE_CLAIM,
    RESOURCE_CLAIM_TEMPLATE, SERVICE_ACCOUNT, VM,
};
use crate::object::{Object, blank};
use crate::simulator::driver::{DRA_CARDS, DRIVER};
use crate::simulator::ready_node;

pub const NAMESPACE: &str = "dra";
/// Each is a GPUClass, a DeviceClass and the type of their devices. Both have the same cards.
const KINDS: [&str; 2] = ["gpu", "vfio"];
const NODES: [&str; 2] = ["d1", "d2"];
const MOST_PODS: usize = 5;

pub fn objects() -> Vec<Value> {
    let mut objects = vec![
        blank(&kinds::NAMESPACE.key("", NAMESPACE)),
        blank(&SERVICE_ACCOUNT.key(NAMESPACE, "default")),
    ];
    objects.extend(NODES.map(|name| ready_node(name).annotated(json!({DRA_CARDS: "4,vfio"}))));
    for kind in KINDS {
        let selector = json!({"cel": {"expression": format!("device.attributes['{DRIVER}'].type == '{kind}'")}});
        let source = json!({"dra": {"driver": DRIVER, "deviceClassName": kind, "attributes": {"type": kind}}});
        objects.push(blank(&DEVICE_CLASS.key("", kind)).spec(json!({"selectors": [selector]})));
        objects.push(blank(&CLASS.key("", kind)).spec(
            json!({"vendor": "NVIDIA", "model": "H100", "mode": "passthrough", "source": source}),
        ));
    }
    let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": KINDS[0]}}]);
    objects.push(
        blank(&RESOURCE_CLAIM_TEMPLATE.key(NAMESPACE, "rival"))
            .spec(json!({"spec": {"devices": {"requests": requests}}})),
    );
    objects
}

/// Never returns.
pub async fn work(client: &Client, mut dice: Rng) {
    let mut pods = VecDeque::new();
    for serial in 0_u64.. {
        let key = POD.key(NAMESPACE, &format!("pod-{serial}"));
        // A request that is refused or lost is one less.
        let _ = act(client, &mut dice, &mut pods, key).await;
        tokio::time::sleep(Duration::from_millis(dice.u64(..800))).await;
    }
}

async fn act(
    client: &Client,
    dice: &mut Rng,
    pods: &mut VecDeque<Key>,
    new_pod: Key,
) -> Answer<()> {
    let kind = KINDS[dice.usize(..2)];
    let (claim, machine, set) =
        (CLAIM.key(NAMESPACE, kind), VM.key(NAMESPACE, "vm"), CLAIM_SET.key(NAMESPACE, "set"));
    let (key, patch) = match dice.u8(..24) {
        0..3 => {
            return client.create(&blank(&claim).spec(json!({"className": kind}))).await.map(drop);
        }
        3 => return client.delete(&claim).await,
        4 => return client.create(&vm(&machine, None).using(KINDS[1])).await.map(drop),
        5 => {
            return client
                .create(
                    &blank(&set).spec(json!({"replicas": 2, "template": {"className": KINDS[0]}})),
                )
                .await
                .map(drop);
        }
        6 => return client.delete(&set).await,
        7..9 => (machine, json!({"runStrategy": if dice.bool() { "Always" } else { "Halted" }})),
        9..11 => (claim, json!({"count": dice.u8(1..=2)})),
        11 => (NODE.key("", NODES[1]), json!({"unschedulable": dice.u8(..3) == 0})),
        _ if pods.len() == MOST_PODS => {
            client.delete(&pods[0]).await?;
            pods.pop_front();
            return Ok(());
        }
        _ => {
            let plain = pod(&new_pod);
            pods.push_back(new_pod);
            let created = match dice.u8(..6) {
                0 => plain.using(KINDS[0]),
                1 => plain.on_set("set"),
                2 | 3 => plain.using(&json!([template(kind, 1)]).to_string()),
                _ => plain.spec(json!({"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "rival"}]})),
            };
            return client.create(&created).await.map(drop);
        }
    };
    client.patch(&key, json!({"spec": patch})).await.map(drop)
}

/// Waits until each held claim has its devices allocated and fenced, nothing else has, and each of our pods runs
/// or says why not.
pub async fn come_to_rest(rig: &Rig) -> Result<()> {
    let admin = &rig.admin;
    rig.until("the DRA tenant to come to rest", async || {
        admin.patch(&NODE.key("", NODES[1]), json!({"spec": {"unschedulable": false}})).await?;
        let (claims, mut allocated) = (admin.list(CLAIM, NAMESPACE).await?, BTreeSet::new());
        let mut held = BTreeSet::new();
        for claim in &claims {
            let devices = claim.items("/status/devices");
            ensure!(
                claim["status"]["heldCount"].as_u64().unwrap_or(0) == devices.len() as u64,
                "{} has {devices:?}",
                claim.name()
            );
            held.extend(devices.iter().map(|it| (claim.uid().to_owned(), name(it))));
        }
        for own in admin.list(RESOURCE_CLAIM, "").await? {
            let Fact::Allocation { held_for: Some(holder), devices, .. } =
                Fact::read(RESOURCE_CLAIM, &own)
            else {
                continue;
            };
            let uid = holder.rsplit('/').next().unwrap_or_default();
            ensure!(held.iter().any(|it| it.0 == uid), "{} serves no claim", own.name());
            allocated.extend(devices.into_iter().map(|it| (uid.to_owned(), it)));
        }
        let nodes = admin.list(GPU_NODE, "").await?;
        let fence = nodes
            .iter()
            .flat_map(|it| it.items("/status/reserved"))
            .filter(|it| it["conflictOf"].is_null());
        let fenced =
            BTreeSet::from_iter(fence.map(|it| (it.text("/claimUID").to_owned(), name(it))));
        ensure!(
            held.is_subset(&allocated) && held == fenced,
            "held: {held:?}, allocated: {allocated:?}, fenced: {fenced:?}"
        );
        for pod in admin.list(POD, NAMESPACE).await? {
            let is_ours =
                pod.text("/spec/resourceClaims/0/resourceClaimName").starts_with("gpuclaim-");
            let reason = pod.condition(crate::harness::CLAIMS_READY).text("/reason");
            let has_cause =
                is_gated(&pod) && !["", "DevicesUnavailable", "WriteRefused"].contains(&reason);
            ensure!(
                !is_ours || pod.phase() == "Running" || has_cause,
                "{} is {}, for {reason:?}",
                pod.name(),
                pod.phase()
            );
        }
        Ok(())
    })
    .await
}

fn name(device: &Value) -> String {
    format!("{}/{}", device.text("/pool"), device.text("/device"))
}
