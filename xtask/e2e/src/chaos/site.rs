//! The nodes, classes and budgets of a run. Demand is far above them, so every limit is pressed.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::checker::{Limit, Site, labels};
use super::rig::Rig;
use crate::client::{Answer, Client};
use crate::harness::Build;
use crate::kinds::{BUDGET, CLASS, HELM_RELEASE, NAMESPACE, NODE, SERVICE_ACCOUNT};
use crate::object::{Object, blank, now};
use crate::simulator::hardware::CARDS;
use crate::simulator::ready_node;

const ACME: &str = "tenant-acme";
const DEV: &str = "tenant-acme-dev";
const BETA: &str = "tenant-beta";
pub const LAB: &str = "lab";
/// Every write of the controller there fails, from the first fault until the clean-up.
pub const FAILING: &str = "unwritable";
pub const NAMESPACES: [&str; 5] = [ACME, DEV, BETA, LAB, FAILING];
pub const CLASSES: [&str; 2] = ["a100", Site::BACKED_CLASS];
/// Units of each class.
const NODES: [(&str, [u32; 2]); 6] = [
    (STEADY_NODE, [4, 0]),
    ("n2", [3, 0]),
    ("n3", [2, 2]),
    ("n4", [0, 3]),
    ("n5", [2, 2]),
    (LENDERS_NODE, [1, 0]),
];
/// A claim that lends has all of it.
pub const LENDERS_NODE: &str = "n6";
pub const STEADY_NODE: &str = "n1";
/// Only these go down. Elsewhere, a claim may be Lost only with a card.
pub const FRAIL_NODES: [&str; 2] = ["n2", "n5"];
/// A VM's template does not show that it needs a node with this model. Its launcher's selector does.
pub const CPU_MODEL: &str = "EPYC-Milan";
const NODES_WITH_CPU_MODEL: [&str; 3] = ["n2", "n3", "n4"];

/// What [`build`] means, said without the product's rules for tenants and selectors.
pub fn site() -> Site {
    let units = |counts: [u32; 2]| CLASSES.map(String::from).into_iter().zip(counts).collect();
    Site {
        nodes: NODES.map(|(name, counts)| (name.into(), units(counts))).into(),
        labels: NODES
            .map(|(name, _)| (name.into(), labels(node(name, []).at("/metadata/labels"))))
            .into(),
        limits: vec![
            Limit { name: "acme's total", namespaces: &[ACME, DEV], class: None, units: 8 },
            Limit { name: "dev's class key", namespaces: &[DEV], class: Some("a100"), units: 3 },
            Limit { name: "beta's raw key", namespaces: &[BETA], class: Some("l40"), units: 2 },
            Limit { name: "the GPUBudget", namespaces: &[DEV, BETA], class: None, units: 8 },
        ],
    }
}

/// Returns once the leader has seen it all.
pub async fn build(rig: &Rig) -> Result<()> {
    let mut objects = vec![blank(&NAMESPACE.key("", "tenant-root"))];
    for namespace in NAMESPACES {
        let shares = [DEV, BETA].contains(&namespace).to_string();
        objects.push(blank(&NAMESPACE.key("", namespace)).labelled(json!({"shares": shares})));
        objects.push(blank(&SERVICE_ACCOUNT.key(namespace, "default")));
    }
    objects.extend([
        tenant("tenant-root", "tenant-acme", json!({"gpu.cozystack.io/total": 8})),
        tenant(ACME, "tenant-dev", json!({"gpu.cozystack.io/a100": "3"})),
        tenant("tenant-root", "tenant-beta", json!({resource("l40"): 2})),
    ]);
    objects.extend(NODES.map(|(name, counts)| node(name, CLASSES.into_iter().zip(counts))));
    objects.extend(CLASSES.map(class));
    objects.extend(super::dra::objects());
    let budget = BUDGET.key("", "shared");
    objects.push(blank(&budget).spec(
        json!({"namespaceSelector": {"matchLabels": {"shares": "true"}}, "limits": {"total": 8}}),
    ));
    for object in &objects {
        rig.admin.apply(object).await?;
    }
    rig.until("the controller to see the site", async || {
        ensure!(rig.admin.read(&budget.path()).await?.is("Ready"), "the budget is not Ready");
        for (index, name) in CLASSES.into_iter().enumerate() {
            let units: u32 = NODES.iter().map(|(_, counts)| counts[index]).sum();
            ensure!(
                rig.admin.read(&CLASS.key("", name).path()).await?.at("/status/free") == units,
                "{name} has not {units} free"
            );
        }
        Ok(())
    })
    .await
}

pub fn resource(class: &str) -> String {
    format!("{}{class}", Site::RESOURCE_PREFIX)
}

fn class(name: &str) -> Value {
    let source = json!({"devicePlugin": {"resourceName": resource(name)}});
    let placeholder =
        (name == Site::BACKED_CLASS).then(|| json!({"resourcesPerUnit": {"memory": "1Gi"}}));
    blank(&CLASS.key("", name))
        .spec(json!({"vendor": "NVIDIA", "model": name, "mode": "passthrough", "source": source}))
        .spec(json!({"reclaimGrace": "2s", "placeholder": placeholder}))
}

fn node<'a>(name: &str, units: impl IntoIterator<Item = (&'a str, u32)>) -> Value {
    let units = units.into_iter().filter(|(_, count)| *count > 0);
    let units: Vec<_> = units.map(|(class, count)| (resource(class), count.to_string())).collect();
    let cards: Vec<_> =
        units.iter().map(|(resource, count)| format!("{resource}={count}")).collect();
    let gpus = Value::from_iter(units);
    let has_model = NODES_WITH_CPU_MODEL.contains(&name).then_some("true");
    ready_node(name)
        .labelled(json!({format!("cpu-model.node.kubevirt.io/{CPU_MODEL}"): has_model}))
        .labelled(json!({Site::RACK: if name <= "n2" { "a" } else { "b" }}))
        .annotated(json!({CARDS: cards.join(",")}))
        .with(json!({"status": {"capacity": gpus, "allocatable": gpus}}))
}

fn tenant(parent: &str, release: &str, quotas: Value) -> Value {
    let labels = json!({"apps.cozystack.io/application.kind": "Tenant"});
    blank(&HELM_RELEASE.key(parent, release))
        .labelled(labels)
        .spec(json!({"values": {"resourceQuotas": quotas}}))
}

/// Cordons a node or takes one down, for a while, again and again.
pub async fn trouble_nodes(admin: &Client, mut dice: Rng) {
    loop {
        sleep(Duration::from_secs(dice.u64(3..12))).await;
        let is_down = dice.bool();
        let name = if is_down {
            FRAIL_NODES[dice.usize(..FRAIL_NODES.len())]
        } else {
            NODES[dice.usize(1..NODES.len())].0
        };
        // A trouble that the API server missed is no loss.
        let _ = set_node(admin, name, !is_down, !is_down).await;
        sleep(Duration::from_secs(dice.u64(1..12))).await;
        while set_node(admin, name, true, false).await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
    }
}

pub async fn mend_nodes(admin: &Client) -> Answer<()> {
    for (name, _) in NODES {
        set_node(admin, name, true, false).await?;
    }
    Ok(())
}

async fn set_node(admin: &Client, name: &str, is_ready: bool, is_cordoned: bool) -> Answer<()> {
    let key = NODE.key("", name);
    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now()});
    admin.patch_status(&key, json!({"status": {"conditions": [ready]}})).await?;
    admin.patch(&key, json!({"spec": {"unschedulable": is_cordoned}})).await.map(drop)
}
