//! The DRA devices that one node publishes, and which of them can be used together.

use std::collections::BTreeMap;

use super::{Ledger, Link};
use crate::objects::{Card, Counter, Device, DeviceId, DraSource, Key, Name, Slice};

pub(crate) struct NodeDevices<'a> {
    /// Of the pools that are complete.
    slices: Vec<&'a Slice>,
}

impl Ledger {
    pub(crate) fn devices_on(&self, node: &Name) -> NodeDevices<'_> {
        let mut slices: Vec<&Slice> = self.store.linked(Link::PublishedBy(node.clone())).collect();
        // The newest generation of each pool, and how many slices of it there are.
        let mut pools = BTreeMap::<&Key, (i64, usize)>::new();
        for slice in &slices {
            let newest = pools.entry(&slice.pool).or_insert((slice.generation, 0));
            *newest = (*newest).max((slice.generation, 0));
            newest.1 += usize::from(newest.0 == slice.generation);
        }
        slices.retain(|slice| {
            pools[&slice.pool].0 == slice.generation && pools[&slice.pool].1 >= slice.count
        });
        NodeDevices { slices }
    }
}

impl<'a> NodeDevices<'a> {
    pub fn all(&self) -> impl Iterator<Item = &'a Device> + Clone {
        self.slices.iter().flat_map(|slice| &slice.devices)
    }

    pub fn pools(&self) -> impl Iterator<Item = &'a Key> {
        std::collections::BTreeSet::from_iter(self.slices.iter().map(|slice| &slice.pool))
            .into_iter()
    }

    pub fn get(&self, id: &DeviceId) -> Option<&'a Device> {
        self.all().find(|device| device.is(id))
    }

    /// Those of a class that may be given to a pod.
    pub fn usable(&self, source: &DraSource) -> impl Iterator<Item = &'a Device> + Clone {
        self.all().filter(|device| device.is_usable && source.selects(device))
    }

    /// The device that is this card now, under whichever name.
    pub fn find(&self, source: &DraSource, card: &Card) -> Option<&'a Device> {
        let same = self.all().filter(|device| card.is_same(&device.card) && source.selects(device));
        same.min_by_key(|device| device.card.device != card.device)
    }

    /// Whether the device can be allocated while `taken` are.
    pub fn fits(&self, device: &Device, taken: &[&Device]) -> bool {
        let is_same =
            |other: &Device| other.card.device == device.card.device && other.shares_pool(device);
        if taken.iter().any(|other| is_same(other) || other.is_twin_of(device)) {
            return false;
        }
        device.consumes.chunk_by(|a, b| a.set == b.set).all(|needed| {
            let others =
                taken.iter().filter(|other| other.shares_pool(device)).flat_map(|it| &it.consumes);
            let used: Vec<_> = others.filter(|it| it.set == needed[0].set).collect();
            let shared: Vec<_> =
                self.counters(device).filter(|it| it.set == needed[0].set).collect();
            needed
                .iter()
                .all(|it| amount(&used, it).saturating_add(it.amount) <= amount(&shared, it))
        })
    }

    fn counters(&self, device: &Device) -> impl Iterator<Item = &'a Counter> {
        let is_its =
            |it: &&&Slice| it.pool.namespace == device.driver && it.pool.name == device.card.pool;
        self.slices.iter().filter(is_its).flat_map(|slice| &slice.counters)
    }

    /// The others that cannot be allocated beside this one.
    pub fn conflicts(&self, device: &'a Device) -> impl Iterator<Item = &'a Device> {
        self.all().filter(move |other| {
            other.card.device != device.card.device
                && other.shares_pool(device)
                && !self.fits(other, &[device])
        })
    }

    /// As many of the candidates as go together beside `taken`, the earlier ones first.
    pub fn pack(
        &self,
        candidates: impl Iterator<Item = &'a Device>,
        taken: &[&'a Device],
    ) -> Vec<&'a Device> {
        let mut all = taken.to_vec();
        for device in candidates {
            if self.fits(device, &all) {
                all.push(device);
            }
        }
        all.split_off(taken.len())
    }

    /// How many units of a class the node has, if nothing else is allocated.
    pub fn capacity(&self, source: &DraSource) -> u64 {
        self.pack(self.usable(source), &[]).len() as u64
    }
}

/// The sum over those of `counters` that have the name of `like`.
fn amount(counters: &[&Counter], like: &Counter) -> u64 {
    counters
        .iter()
        .filter(|it| it.name == like.name)
        .fold(0, |sum, it| sum.saturating_add(it.amount))
}
