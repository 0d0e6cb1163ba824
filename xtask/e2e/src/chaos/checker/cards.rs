//! What the agents have reported, and what the controller can therefore have known.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::facts::{Site, Units};
use crate::object::Object;

/// How old a view a stored write can rest on: a watch stays silent for 23 s, the list after it can fail a
/// few times, and the write is then delayed and resent.
pub const LONGEST_LAG_SECONDS: i64 = 60;

/// One version of a GPUNode.
#[derive(Clone, Debug, Serialize)]
pub struct Inventory {
    pub node: String,
    pub served: Units,
    /// In Unix seconds, and no earlier than this version was stored.
    pub seen_at: i64,
}

impl Inventory {
    /// `None` until the agent has written its status.
    pub fn read(gpu_node: &Value) -> Option<Self> {
        let mut served = Units::new();
        for device in gpu_node.items("/status/devices") {
            let class = device.text("/resourceName").trim_start_matches(Site::RESOURCE_PREFIX);
            *served.entry(class.into()).or_default() +=
                device["allocatable"].as_u64().unwrap_or(0) as u32;
        }
        let seen_at = Timestamp::now().as_second();
        (!served.is_empty()).then(|| Self { node: gpu_node.name().into(), served, seen_at })
    }

    fn units(&self, class: &str) -> u32 {
        self.served.get(class).copied().unwrap_or(0)
    }
}

/// Each node's inventories so far, oldest first.
#[derive(Default)]
pub struct Reports(BTreeMap<String, Vec<Inventory>>);

impl Reports {
    /// Returns by how many units the node has grown.
    pub fn add(&mut self, new: &Inventory) -> i64 {
        let sum = |it: &Inventory| i64::from(it.served.values().sum::<u32>());
        let versions = self.0.entry(new.node.clone()).or_default();
        let growth = versions.last().map_or(0, |old| sum(new) - sum(old));
        versions.push(new.clone());
        growth
    }

    /// The least and the most that the controller can take the node to serve at `time`.
    pub fn bounds(&self, site: &Site, node: &str, class: &str, time: i64) -> (u32, u32) {
        let versions = self.0.get(node).map_or(&[][..], Vec::as_slice);
        let surely_known = versions.iter().rposition(|it| it.seen_at < time - LONGEST_LAG_SECONDS);
        let mut counts: Vec<_> =
            versions[surely_known.unwrap_or(0)..].iter().map(|it| it.units(class)).collect();
        // With no report, a node serves its allocatable.
        counts.extend(surely_known.is_none().then(|| site.capacity(node, class)));
        counts.sort();
        (counts[0], counts[counts.len() - 1])
    }
}

/// The nodes whose agents do not say what the site has.
pub fn misreported(site: &Site, gpu_nodes: &[Value]) -> Vec<String> {
    let inventories: Vec<_> = gpu_nodes.iter().filter_map(Inventory::read).collect();
    let mut faults = Vec::new();
    for (node, units) in &site.nodes {
        let inventory = inventories.iter().find(|it| it.node == *node);
        for (class, present) in units {
            let reported = inventory.map_or(0, |it| it.units(class));
            if reported != *present {
                faults.push(format!(
                    "{node} has {present} {class}, and its agent reports {reported}"
                ));
            }
        }
    }
    faults
}
