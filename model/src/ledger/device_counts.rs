//! DRA devices as numbers, so that budgets, the queue and the search for a node treat them like any other units.
//! The numbers may promise more than goes together. `schedule::devices` has the last word.

use std::collections::BTreeSet;

use super::node_devices::NodeDevices;
use super::{Fact, Ledger, Link};
use crate::objects::{Card, Claim, Class, Device, DraSource, Name, Object, Slice};

/// Of one DRA class on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeviceCount {
    pub served: u64,
    /// Those that claimless pods or other classes make unavailable.
    pub blocked: u64,
    /// The only counts above 1 that a claim can have, if the Fabric Manager's partitions limit that.
    pub partition_sizes: BTreeSet<u64>,
    /// Whether somebody else has allocated a device that a claim holds.
    pub has_overlap: bool,
}

/// What is wrong with a device that a claim holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Missing,
    Tainted,
    /// Somebody else has allocated it too.
    Overlap,
    /// Its card has another name now, or its name means another card.
    Renamed,
}

impl Fault {
    /// A renamed card still works.
    pub fn is_failure(self) -> bool {
        self != Self::Renamed
    }
}

impl Ledger {
    /// `None` if the node publishes no device of that class.
    pub(crate) fn device_count(&self, node: &Name, resource: &Name) -> Option<&DeviceCount> {
        self.note(Fact::Availability(node));
        self.device_counts
            .get(node)?
            .iter()
            .find(|(known, _)| known == resource)
            .map(|(_, count)| count)
    }

    /// A fault of one of the claim's devices. A new name comes first, since that is mended with no wait.
    pub(crate) fn device_fault<'a>(&self, claim: &'a Claim) -> Option<(&'a Card, Fault)> {
        let (source, node) = (self.dra_source(&claim.class)?, claim.status.node.as_ref()?);
        let devices = self.devices_on(node);
        let faults = claim
            .status
            .devices
            .iter()
            .filter_map(|card| Some((card, self.fault_of(card, source, &devices)?)));
        faults.min_by_key(|(_, fault)| fault.is_failure())
    }

    /// The cards that a claim keeps when it shrinks to its count. Failed ones go first, and then lent ones, whose
    /// borrowers then need not stop.
    pub(crate) fn cards_after_shrink(&self, claim: &Claim) -> Vec<Card> {
        let mut cards = claim.status.devices.clone();
        if let Some((source, node)) = self.dra_source(&claim.class).zip(claim.status.node.as_ref())
        {
            let (devices, lent) = (self.devices_on(node), self.lent_cards(claim));
            cards.sort_by_key(|card| {
                let fault = self.fault_of(card, source, &devices);
                (fault.is_some_and(Fault::is_failure), lent.contains(&card))
            });
        }
        cards.truncate(usize::try_from(claim.count).unwrap_or(usize::MAX));
        cards
    }

    fn fault_of(
        &self,
        card: &Card,
        source: &DraSource,
        devices: &NodeDevices<'_>,
    ) -> Option<Fault> {
        let id = card.id(&source.driver);
        match devices.find(source, card) {
            Some(device) if !device.is(&id) => Some(Fault::Renamed),
            Some(device) if !device.is_usable => Some(Fault::Tainted),
            Some(_) => self.is_foreign(&id).then_some(Fault::Overlap),
            None if devices.get(&id).is_some() => Some(Fault::Renamed),
            None => Some(Fault::Missing),
        }
    }

    /// The nodes whose numbers the object goes into, if it is about DRA.
    pub(super) fn device_nodes(&self, object: &Object) -> Vec<Name> {
        match object {
            Object::Slice(slice) => Vec::from_iter(slice.node.clone()),
            Object::ResourceClaim(it) => {
                let pools = BTreeSet::from_iter(it.devices.iter().map(|id| id.pool_key()));
                let slices = pools
                    .into_iter()
                    .flat_map(|pool| self.store.linked::<Slice>(Link::InPool(pool)));
                slices.filter_map(|slice| slice.node.clone()).collect()
            }
            Object::Claim(claim) if !claim.status.devices.is_empty() => {
                Vec::from_iter(claim.status.node.clone())
            }
            Object::Pod(pod) if !pod.device_uses.is_empty() => Vec::from_iter(pod.place().cloned()),
            _ => Vec::new(),
        }
    }

    pub(super) fn refresh_device_counts(&mut self, node: &Name) {
        let devices = self.devices_on(node);
        let count =
            |class: &Class| Some((class.spec.resource.clone(), self.count(class, node, &devices)?));
        let new: Vec<_> = self.store.all::<Class>().filter_map(count).collect();
        if self.device_counts.remove(node).unwrap_or_default() != new {
            self.touched.announce(Fact::Availability(node));
        }
        self.device_counts.extend((!new.is_empty()).then(|| (node.clone(), new)));
    }

    fn count<'a>(
        &'a self,
        class: &Class,
        node: &Name,
        devices: &NodeDevices<'a>,
    ) -> Option<DeviceCount> {
        let source =
            class.spec.dra.as_ref().filter(|source| devices.all().any(|it| source.selects(it)))?;
        let is_own = |claim: &Claim| claim.class == *class.name();
        let (served, taken) =
            (devices.capacity(source), self.taken_devices(node, devices, is_own, &[]));
        let is_overlapped = |card: &Card| {
            let id = card.id(&source.driver);
            taken.iter().any(|it| it.is(&id)) && self.is_foreign(&id)
        };
        let held = self.store.linked::<Claim>(Link::HeldOn(node.clone())).filter(|it| is_own(it));
        Some(DeviceCount {
            served,
            blocked: served
                .saturating_sub(devices.pack(devices.usable(source), &taken).len() as u64),
            partition_sizes: devices
                .usable(source)
                .flat_map(Device::partitions)
                .map(|(size, _)| size)
                .collect(),
            has_overlap: held.flat_map(|claim| &claim.status.devices).any(is_overlapped),
        })
    }
}
