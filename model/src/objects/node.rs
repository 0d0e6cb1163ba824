//! Nodes, and what their agents report.

use jiff::Timestamp;
use serde::Deserialize;

use super::fence::{WireFenced, read_fence};
use super::meta::Wire;
use super::{Condition, Conditions, Fenced, Labels, Meta, Name, Resources, Toleration};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<NodeSpec, NodeStatus>")]
pub struct Node {
    pub meta: Meta,
    pub labels: Labels,
    /// Only those that keep pods off.
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    /// `None` while it is Ready.
    pub down_since: Option<Timestamp>,
    pub allocatable: Resources,
    pub protection: super::Protection,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: Name,
    pub value: Name,
    pub effect: Name,
}

impl Node {
    /// Whether they differ in nothing that a scheduler reads.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (
            &self.meta.uid,
            &self.labels,
            &self.taints,
            self.is_cordoned,
            self.down_since,
            &self.allocatable,
        ) == (
            &other.meta.uid,
            &other.labels,
            &other.taints,
            other.is_cordoned,
            other.down_since,
            &other.allocatable,
        )
    }

    pub fn is_in_service(&self) -> bool {
        self.down_since.is_none() && !self.is_cordoned
    }

    /// Whether a new pod with these tolerations may be placed here.
    pub fn admits<'a>(&self, tolerations: impl Iterator<Item = &'a Toleration> + Clone) -> bool {
        self.is_in_service()
            && self.taints.iter().all(|taint| tolerations.clone().any(|t| t.tolerates(taint)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    allocatable: Resources,
    conditions: Conditions,
}

impl From<Wire<NodeSpec, NodeStatus>> for Node {
    fn from(Wire { metadata, mut spec, status }: Wire<NodeSpec, NodeStatus>) -> Self {
        let protection = super::Protection::read(&metadata.annotations);
        let meta = Meta { version: protection.version(), ..metadata.unversioned() };
        let ready = status.conditions.get("Ready");
        let since = ready.and_then(|ready| ready.last_transition_time).unwrap_or(meta.created);
        spec.taints.retain(|taint| taint.effect != "PreferNoSchedule");
        Self {
            meta,
            labels: metadata.labels,
            taints: spec.taints,
            is_cordoned: spec.unschedulable,
            down_since: (!ready.is_some_and(Condition::holds)).then_some(since),
            allocatable: status.allocatable,
            protection,
        }
    }
}

/// A GPUNode.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<serde::de::IgnoredAny, InventoryStatus>")]
pub struct Inventory {
    pub meta: Meta,
    /// Usable units, for each resource name that a device has.
    pub units: Resources,
    pub resource_names: Vec<Name>,
    pub fence: Vec<Fenced>,
    pub conditions: Conditions,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InventoryStatus {
    resource_names: Vec<Name>,
    devices: Vec<Device>,
    reserved: Vec<WireFenced>,
    conditions: Conditions,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Device {
    resource_name: Option<Name>,
    healthy: Option<bool>,
    allocatable: Option<i64>,
}

impl From<Wire<serde::de::IgnoredAny, InventoryStatus>> for Inventory {
    fn from(Wire { metadata, status, .. }: Wire<serde::de::IgnoredAny, InventoryStatus>) -> Self {
        let units = |device: Device| {
            let units = device.allocatable.unwrap_or((device.healthy == Some(true)).into());
            Some((device.resource_name?, u64::try_from(units).unwrap_or(0)))
        };
        Self {
            meta: metadata.versioned(),
            units: status.devices.into_iter().filter_map(units).collect(),
            resource_names: status.resource_names,
            fence: read_fence(status.reserved),
            conditions: status.conditions,
        }
    }
}
