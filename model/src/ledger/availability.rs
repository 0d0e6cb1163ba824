//! What each node has available for each class, and since when it has been in trouble.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Account, Fact, Ledger, Link};
use crate::objects::{Claim, Class, ConsumerId, Inventory, Name, Node, is_dra_resource};

/// A node that a class selects and that offers its resource name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeAvailability {
    pub served: u64,
    pub free: u64,
    /// What would be free if all idle claims left.
    pub unused: u64,
    /// The offered units that no borrower has.
    pub to_borrow: u64,
    pub is_eligible: bool,
    /// Whether a second class with the same resource name selects the node.
    pub is_conflicted: bool,
    /// Whether only taints keep the class off it, which a claim or a pod may tolerate.
    pub is_tainted: bool,
    /// Whether somebody else has allocated a DRA device that a claim holds here.
    pub has_overlap: bool,
    /// Since when it has been down, or has served fewer units than are held.
    pub troubled_since: Option<Timestamp>,
}

/// All nodes of one class.
#[derive(Debug, Default)]
pub struct ClassNodes {
    nodes: BTreeMap<Name, NodeAvailability>,
    eligible: BTreeSet<(u64, Name)>,
    tainted: BTreeSet<(u64, Name)>,
    /// The eligible nodes that have idle claims, by unused and then by free units.
    with_idle: BTreeSet<(u64, u64, Name)>,
    /// The nodes with units to borrow, by those and the free ones together.
    lending: BTreeSet<(u64, Name)>,
    troubled: BTreeSet<(Timestamp, Name)>,
    conflicts: usize,
    overlaps: usize,
    free: u128,
}

impl ClassNodes {
    pub fn get(&self, node: &Name) -> Option<&NodeAvailability> {
        self.nodes.get(node)
    }

    pub fn has(&self, node: &Name) -> bool {
        self.nodes.contains_key(node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Name> + Clone {
        self.nodes.keys()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &NodeAvailability)> {
        self.nodes.iter()
    }

    /// The eligible nodes with at least so many units free, the fullest first.
    pub fn with_room(&self, units: u64) -> impl Iterator<Item = &Name> {
        self.eligible.range((units, Name::default())..).map(|(_, node)| node)
    }

    /// As [`Self::with_room`], for the nodes that the class does not tolerate.
    pub fn tainted_with_room(&self, units: u64) -> impl DoubleEndedIterator<Item = &Name> {
        self.tainted.range((units, Name::default())..).map(|(_, node)| node)
    }

    /// [`Self::with_room`] and then [`Self::tainted_with_room`], with their free units.
    pub fn free_units_from(&self, units: u64) -> impl Iterator<Item = (&Name, u64)> {
        let nodes = [&self.eligible, &self.tainted].map(|it| it.range((units, Name::default())..));
        nodes.into_iter().flatten().map(|(free, node)| (node, *free))
    }

    /// The nodes on which a borrower could get so many units, the fullest first.
    pub fn lending(&self, units: u64) -> impl Iterator<Item = &Name> {
        self.lending.range((units, Name::default())..).map(|(_, node)| node)
    }

    /// The eligible nodes with their free units, the emptiest first.
    pub fn emptiest(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.eligible.iter().rev().map(|(free, node)| (node, *free))
    }

    /// The eligible nodes with idle claims and their unused units, those with the most first.
    pub fn least_used(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.with_idle.iter().rev().map(|(unused, _, node)| (node, *unused))
    }

    /// Over the eligible nodes.
    pub fn free(&self) -> u64 {
        u64::try_from(self.free).unwrap_or(u64::MAX)
    }

    pub fn most_free(&self) -> u64 {
        self.eligible.last().map_or(0, |(free, _)| *free)
    }

    pub fn has_conflict(&self) -> bool {
        self.conflicts > 0
    }

    pub fn has_overlap(&self) -> bool {
        self.overlaps > 0
    }

    /// When the oldest trouble among them began.
    pub fn troubled_since(&self) -> Option<Timestamp> {
        self.troubled.first().map(|(since, _)| *since)
    }

    fn replace(&mut self, node: &Name, new: Option<NodeAvailability>) -> Option<NodeAvailability> {
        let old = self.nodes.remove(node);
        if let Some(old) = old {
            if self.eligible.remove(&(old.free, node.clone())) {
                self.free -= u128::from(old.free);
            }
            self.tainted.remove(&(old.free, node.clone()));
            self.lending.remove(&(old.free.saturating_add(old.to_borrow), node.clone()));
            self.with_idle.remove(&(old.unused, old.free, node.clone()));
            old.troubled_since.map(|since| self.troubled.remove(&(since, node.clone())));
            self.conflicts -= usize::from(old.is_conflicted);
            self.overlaps -= usize::from(old.has_overlap);
        }
        if let Some(new) = new {
            if new.is_eligible {
                self.eligible.insert((new.free, node.clone()));
                self.free += u128::from(new.free);
                if new.unused > new.free {
                    self.with_idle.insert((new.unused, new.free, node.clone()));
                }
            }
            self.lending.extend(
                (new.to_borrow > 0).then(|| (new.free.saturating_add(new.to_borrow), node.clone())),
            );
            self.tainted.extend(new.is_tainted.then(|| (new.free, node.clone())));
            self.troubled.extend(new.troubled_since.map(|since| (since, node.clone())));
            self.conflicts += usize::from(new.is_conflicted);
            self.overlaps += usize::from(new.has_overlap);
            self.nodes.insert(node.clone(), new);
        }
        old
    }
}

/// The times that no object records. A restart starts them again, which can only lengthen a grace.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeHistory {
    /// `None` if it is as it was first seen.
    pub changed_at: Option<Timestamp>,
    /// When it was last seen to lose its cordon, or else was first seen.
    pub uncordoned_at: Timestamp,
    /// By resource name.
    pub short_since: BTreeMap<Name, Timestamp>,
    /// By class, for those that hold units here.
    pub unselected_since: BTreeMap<Name, Timestamp>,
    /// By UID, for the claims that hold a DRA device with a fault here.
    pub faulty_since: BTreeMap<Name, Timestamp>,
}

/// `old` with exactly the keys `current`: those that are new begin now.
fn continued(
    old: &BTreeMap<Name, Timestamp>,
    current: impl Iterator<Item = Name>,
    now: Timestamp,
) -> BTreeMap<Name, Timestamp> {
    current.map(|key| (key.clone(), old.get(&key).copied().unwrap_or(now))).collect()
}

impl Ledger {
    pub fn class_nodes(&self, class: &Name) -> Option<&ClassNodes> {
        self.note(Fact::ClassNodes(class));
        self.class_nodes.get(class)
    }

    pub(crate) fn availability(&self, class: &Name, node: &Name) -> Option<&NodeAvailability> {
        self.note(Fact::Availability(node));
        self.class_nodes.get(class)?.get(node)
    }

    pub(crate) fn history(&self, node: &Name) -> Option<&NodeHistory> {
        self.note(Fact::History(node));
        self.histories.get(node)
    }

    pub fn served(&self, node: &Node, resource: &Name) -> u64 {
        if is_dra_resource(resource) {
            return self.device_count(node.meta.name(), resource).map_or(0, |it| it.served);
        }
        let allocatable = node.allocatable.get(resource);
        let inventory = self.store.named::<Inventory>(node.meta.name());
        inventory
            .and_then(|it| it.units.listed(resource))
            .map_or(allocatable, |units| units.min(allocatable))
    }

    /// Lent units count once. Borrowed ones that nobody offers any more count as their borrower's.
    pub fn held(&self, node: &Name, resource: &Name) -> u64 {
        self.total(&Account::Held(node.clone(), resource.clone()))
            .saturating_add(self.overdrawn(node, resource))
    }

    /// What pods use there that no claim covers.
    pub fn unclaimed(&self, node: &Name, resource: &Name) -> u64 {
        if is_dra_resource(resource) {
            return self.device_count(node, resource).map_or(0, |it| it.blocked);
        }
        self.total(&Account::Unclaimed(node.clone(), resource.clone()))
    }

    /// Whether the node has the resource name at all, even with no healthy unit.
    pub(crate) fn offers(&self, node: &Node, resource: &Name) -> bool {
        match is_dra_resource(resource) {
            true => self.device_count(node.meta.name(), resource).is_some(),
            false => node.allocatable.listed(resource).is_some(),
        }
    }

    /// The part of [`Self::unclaimed`] that is one consumer's.
    pub(crate) fn unclaimed_by(&self, id: &ConsumerId, node: &Name, resource: &Name) -> u64 {
        self.share(id, &Account::Unclaimed(node.clone(), resource.clone()))
    }

    pub fn free(&self, node: &Node, resource: &Name) -> u64 {
        let name = node.meta.name();
        let used = self.held(name, resource).saturating_add(self.unclaimed(name, resource));
        let used = used.saturating_add(self.called(name, resource, |_, _| true));
        self.served(node, resource).saturating_sub(used)
    }

    /// The free units that are not kept for a Lost claim.
    pub(crate) fn open_units(&self, node: &Node, resource: &Name) -> u64 {
        self.free(node, resource).saturating_sub(self.kept_for_lost(node.meta.name(), resource))
    }

    /// What would be free if all idle claims left.
    pub(crate) fn unused(&self, node: &Node, resource: &Name) -> u64 {
        let name = node.meta.name();
        let attached = self.total(&Account::Attached(name.clone(), resource.clone()));
        let in_use = attached.saturating_add(self.borrowed(name, resource));
        self.served(node, resource)
            .saturating_sub(in_use.saturating_add(self.unclaimed(name, resource)))
    }

    /// The most units that are free on one node of the class that has no earmark.
    pub(crate) fn most_open(&self, class: &Name) -> u64 {
        let mut nodes = self.class_nodes(class).into_iter().flat_map(ClassNodes::emptiest);
        nodes.find(|(node, _)| !self.is_earmarked(class, node)).map_or(0, |(_, free)| free)
    }

    /// The classes with this resource name that select the node.
    pub(crate) fn classes_on(&self, node: &Node, resource: &Name) -> impl Iterator<Item = &Class> {
        self.classes_with(resource).filter(|class| class.spec.selector.selects(&node.labels))
    }

    /// CPU, memory or the like has come free on the node.
    pub(super) fn note_room(&mut self, node: &Name) {
        self.touched.nodes.insert(node.clone());
        // An idle claim may now be able to move there.
        let mut classes = self.class_nodes.values().filter_map(|it| it.get(node));
        self.touched.may_repack |= classes.any(|it| it.free > 0);
    }

    pub(super) fn note_node(&mut self, name: &Name, old: Option<&Node>, now: Timestamp) {
        self.stale_nodes.insert(name.clone());
        self.touched.announce(Fact::History(name));
        let Some(new) = self.store.named::<Node>(name) else {
            self.histories.remove(name);
            return;
        };
        if old.is_some_and(|old| old.is_like(new)) {
            return;
        }
        let history = self.histories.entry(name.clone()).or_default();
        history.changed_at = old.map(|_| now);
        if old.is_none_or(|old| old.is_cordoned) {
            history.uncordoned_at = now;
        }
    }

    pub(super) fn refresh_node(&mut self, name: &Name, now: Timestamp) {
        self.refresh_device_counts(name);
        self.refresh_history(name, now);
        let node = self.store.named::<Node>(name);
        let class_nodes: Vec<_> = (self.store.all::<Class>())
            .map(|class| {
                (class.name().clone(), node.and_then(|node| self.availability_of(class, node)))
            })
            .collect();
        for (class, new) in class_nodes {
            let old = self.class_nodes.entry(class.clone()).or_default().replace(name, new);
            if new != old {
                self.touched.announce(Fact::Availability(name));
                self.touched.announce(Fact::ClassNodes(&class));
                let room =
                    |it: NodeAvailability| (it.is_eligible, it.free.saturating_add(it.unused));
                self.touched.may_repack |= new.map(room) > old.map(room);
            }
        }
        self.touched.nodes.insert(name.clone());
    }

    fn refresh_history(&mut self, name: &Name, now: Timestamp) {
        let (Some(node), Some(old)) = (self.store.named::<Node>(name), self.histories.get(name))
        else {
            return;
        };
        // Only stored bookings count: while claims make way for a waiter, the node is charged for both.
        let stored = |resource: &Name| -> u64 {
            let claims = self.store.linked::<Claim>(Link::HeldOn(name.clone()));
            let claims = claims.filter(|claim| self.resource_of(&claim.class) == Some(resource));
            claims.map(|claim| claim.status.own_units()).sum()
        };
        let is_short = |resource: &&Name| {
            let served = self.served(node, resource);
            served < self.held(name, resource) && served < stored(resource)
        };
        let short = self.classes_by_resource.keys().filter(is_short).cloned();
        let is_held_here = |class: &&Class| {
            let mut claims = self.store.linked::<Claim>(Link::HeldOn(name.clone()));
            self.held(name, &class.spec.resource) > 0
                && claims.any(|claim| claim.class == *class.name())
        };
        let unselected = (self.store.all::<Class>())
            .filter(|class| !class.spec.selector.selects(&node.labels))
            .filter(is_held_here)
            .map(|class| class.name().clone());
        let has_dra = self.classes_by_resource.keys().any(|it| is_dra_resource(it));
        let held = has_dra.then(|| self.store.linked::<Claim>(Link::HeldOn(name.clone())));
        let faulty = held.into_iter().flatten().filter(|claim| self.device_fault(claim).is_some());
        let new = NodeHistory {
            faulty_since: continued(&old.faulty_since, faulty.map(|it| it.meta.uid.clone()), now),
            short_since: continued(&old.short_since, short, now),
            unselected_since: continued(&old.unselected_since, unselected, now),
            ..*old
        };
        if new != *old {
            self.touched.announce(Fact::History(name));
        }
        self.histories.insert(name.clone(), new);
    }

    fn availability_of(&self, class: &Class, node: &Node) -> Option<NodeAvailability> {
        let (name, resource) = (node.meta.name(), &class.spec.resource);
        let offers = self.offers(node, resource) || self.held(name, resource) > 0;
        if !offers || !class.spec.selector.selects(&node.labels) {
            return None;
        }
        let is_conflicted = self.classes_on(node, resource).nth(1).is_some();
        let short_since = self.history(name).and_then(|history| history.short_since.get(resource));
        let is_eligible = !is_conflicted && node.admits(class.spec.tolerations.iter());
        Some(NodeAvailability {
            served: self.served(node, resource),
            unused: self.unused(node, resource),
            free: self.free(node, resource),
            to_borrow: self.to_borrow(node, resource, |_| true),
            is_eligible,
            is_tainted: !is_eligible && !is_conflicted && node.is_in_service(),
            is_conflicted,
            has_overlap: class.is_dra()
                && self.device_count(name, resource).is_some_and(|it| it.has_overlap),
            troubled_since: node.down_since.iter().chain(short_since).min().copied(),
        })
    }
}
