//! ResourceSlice: the devices that a DRA driver publishes.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::meta::Wire;
use super::resources::quantity;
use super::{Key, Meta, Name, Taint};

/// The first of each list is Kubernetes' standard name. The others are those of drivers that predate it.
const PCI_ADDRESS: [&str; 3] = ["resource.kubernetes.io/pciBusID", "pciAddr", "pciAddress"];
pub(crate) const PCIE_ROOT: &[&str] = &["resource.kubernetes.io/pcieRoot"];
pub(crate) const NUMA_NODE: &[&str] = &["resource.kubernetes.io/numaNode", "numaNode"];

/// A device, as an allocation names it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(default)]
pub struct DeviceId {
    pub driver: Name,
    pub pool: Name,
    pub device: Name,
}

impl DeviceId {
    pub(crate) fn pool_key(&self) -> Key {
        Key::new(self.driver.clone(), self.pool.clone())
    }

    pub(crate) fn sibling(&self, device: &Name) -> Self {
        Self { device: device.clone(), ..self.clone() }
    }
}

/// A device as a claim remembers it: by its name, and by what stays the same when names change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Card {
    pub pool: Name,
    pub device: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<Name>,
    #[serde(rename = "pciBusID", skip_serializing_if = "Option::is_none")]
    pub pci: Option<Name>,
}

impl Card {
    pub fn id(&self, driver: &Name) -> DeviceId {
        DeviceId { driver: driver.clone(), pool: self.pool.clone(), device: self.device.clone() }
    }

    /// Whether both are the same hardware, whatever they are called.
    pub fn is_same(&self, other: &Self) -> bool {
        self.pool == other.pool
            && match (&self.uuid, &self.pci) {
                (Some(_), _) => self.uuid == other.uuid,
                (None, Some(_)) => self.pci == other.pci,
                (None, None) => self.device == other.device,
            }
    }
}

/// An amount of one counter in one set. It is in thousandths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter {
    pub set: Name,
    pub name: Name,
    pub amount: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub driver: Name,
    pub card: Card,
    /// A key in the driver's own domain is bare.
    attributes: Box<[(Name, Name)]>,
    pub consumes: Box<[Counter]>,
    /// False if a taint keeps pods off it, or if it must be attached to its node first.
    pub is_usable: bool,
}

impl Device {
    pub fn id(&self) -> DeviceId {
        self.card.id(&self.driver)
    }

    pub fn is(&self, id: &DeviceId) -> bool {
        self.card.device == id.device && self.card.pool == id.pool && self.driver == id.driver
    }

    pub fn attribute(&self, key: &str) -> Option<&Name> {
        self.attributes.iter().find(|(known, _)| known == key).map(|(_, value)| value)
    }

    pub(crate) fn any_attribute(&self, keys: &[&str]) -> Option<&Name> {
        keys.iter().find_map(|key| self.attribute(key))
    }

    /// The sizes of the Fabric Manager's partitions that it is in, each with that partition's ID.
    pub(crate) fn partitions(&self) -> impl Iterator<Item = (u64, &Name)> {
        self.attributes
            .iter()
            .filter_map(|(key, id)| Some((key.strip_prefix("partition")?.parse().ok()?, id)))
    }

    pub(crate) fn shares_pool(&self, other: &Self) -> bool {
        self.card.pool == other.card.pool && self.driver == other.driver
    }

    /// Whether both are one card under two types, with no counter that tells the scheduler so.
    pub(crate) fn is_twin_of(&self, other: &Self) -> bool {
        self.card.pci.is_some()
            && self.card.pci == other.card.pci
            && self.shares_pool(other)
            && self.attribute("type") != other.attribute("type")
            && !self.consumes.iter().any(|own| other.consumes.iter().any(|it| it.set == own.set))
    }
}

/// An attribute's key as [`Device`] keeps it.
pub(super) fn bare_key(key: Name, driver: &str) -> Name {
    key.strip_prefix(driver)
        .and_then(|rest| rest.strip_prefix('/'))
        .map(Name::shared)
        .unwrap_or(key)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<WireSpec>")]
pub struct Slice {
    pub meta: Meta,
    /// `None` if its devices are not those of one node.
    pub node: Option<Name>,
    /// The driver, and the pool's name.
    pub pool: Key,
    pub generation: i64,
    /// How many slices the pool has in this generation.
    pub count: usize,
    pub devices: Vec<Device>,
    /// What the devices of the pool can consume together.
    pub counters: Vec<Counter>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    driver: Name,
    node_name: Option<Name>,
    pool: WirePool,
    /// The API server writes an empty list as null.
    devices: Option<Vec<WireDevice>>,
    shared_counters: Vec<WireCounters>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePool {
    name: Name,
    generation: i64,
    resource_slice_count: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireDevice {
    name: Name,
    attributes: BTreeMap<Name, WireAttribute>,
    consumes_counters: Vec<WireCounters>,
    taints: Vec<Taint>,
    binding_conditions: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireAttribute {
    string: Option<Name>,
    version: Option<Name>,
    int: Option<i64>,
    bool: Option<bool>,
}

impl WireAttribute {
    fn text(self) -> Option<Name> {
        let other = self.int.map(|it| it.to_string()).or(self.bool.map(|it| it.to_string()));
        self.string.or(self.version).or(other.as_deref().map(Name::shared))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireCounters {
    #[serde(alias = "counterSet")]
    name: Name,
    counters: BTreeMap<Name, Value>,
}

fn counters<T: FromIterator<Counter>>(sets: Vec<WireCounters>) -> T {
    let of_set = |WireCounters { name: set, counters }| {
        counters.into_iter().map(move |(name, counter): (Name, Value)| Counter {
            set: Name::clone(&set),
            name,
            amount: quantity(&counter["value"]).map_or(u64::MAX, |it| it.rounded_up(3)),
        })
    };
    sets.into_iter().flat_map(of_set).collect()
}

impl WireDevice {
    fn into_device(self, driver: &Name, pool: &Name) -> Device {
        let attribute =
            |(key, value): (Name, WireAttribute)| Some((bare_key(key, driver), value.text()?));
        let keeps_pods_off =
            |taint: &Taint| ["NoSchedule", "NoExecute"].contains(&taint.effect.as_str());
        let mut device = Device {
            driver: driver.clone(),
            card: Card { pool: pool.clone(), device: self.name, ..Card::default() },
            attributes: self.attributes.into_iter().filter_map(attribute).collect(),
            consumes: counters(self.consumes_counters),
            is_usable: self.binding_conditions.is_empty()
                && !self.taints.iter().any(keeps_pods_off),
        };
        device.card.uuid = device.attribute("uuid").cloned();
        device.card.pci = device.any_attribute(&PCI_ADDRESS).cloned();
        device
    }
}

impl From<Wire<WireSpec>> for Slice {
    fn from(Wire { metadata, spec, .. }: Wire<WireSpec>) -> Self {
        let WireSpec { driver, node_name, pool, devices, shared_counters } = spec;
        let devices = devices.unwrap_or_default();
        Self {
            meta: metadata.unversioned(),
            node: node_name.filter(|name| !name.is_empty()),
            generation: pool.generation,
            count: pool.resource_slice_count,
            devices: devices.into_iter().map(|it| it.into_device(&driver, &pool.name)).collect(),
            counters: counters(shared_counters),
            pool: Key::new(driver, pool.name),
        }
    }
}
