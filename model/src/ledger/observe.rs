//! Takes changes into the ledger.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::charges::Holder;
use super::{Booking, Fact, Intent, Ledger, Source, Touched, edits, selections};
use crate::objects::{
    Claim, Class, Inventory, Key, Kind, Name, Node, Object, OtherPod, Pod, Typed, is_dra_resource,
};

/// What a watch reports.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Applied(Object),
    Deleted(Kind, Key),
    /// All objects of the kind. Those in `kept` keep their last value: it is right, or the new one cannot be parsed.
    Listed {
        kind: Kind,
        objects: Vec<Object>,
        kept: Vec<Key>,
        /// Pods that have been left out of `objects` to save memory.
        other_pods: Vec<OtherPod>,
    },
    Unserved(Kind),
    Failing(Kind),
    Recovered(Kind),
    /// Whether our scheduler has renewed its Lease lately.
    SchedulerUp(bool),
}

impl Change {
    pub fn listed(kind: Kind, objects: Vec<Object>) -> Self {
        Self::Listed { kind, objects, kept: Vec::new(), other_pods: Vec::new() }
    }
}

impl Ledger {
    pub fn observe(&mut self, change: Change, now: Timestamp) {
        self.take_in(change, now);
    }

    pub(crate) fn take_in(&mut self, change: Change, now: Timestamp) -> Touched {
        match change {
            Change::Applied(object) => {
                let (kind, key) = (object.kind(), object.meta().key.clone());
                match OtherPod::of(&object) {
                    Some(pod) => {
                        self.put_other_pod(pod);
                        self.put(kind, &key, None, now);
                    }
                    None => self.put_whole(kind, &key, Some(object), now),
                }
            }
            Change::Deleted(kind, key) => self.put_whole(kind, &key, None, now),
            Change::Listed { kind, objects, kept, other_pods } => {
                if kind == Kind::Pod {
                    self.replace_other_pods(other_pods, &kept);
                }
                self.replace_all(kind, objects, kept, now);
                self.set_source(kind, Source::Listed);
            }
            Change::Unserved(kind) => {
                self.replace_all(kind, Vec::new(), Vec::new(), now);
                self.set_source(kind, Source::Unserved);
            }
            Change::Failing(kind) => match self.source(kind) {
                Source::Listed | Source::Stale => self.set_source(kind, Source::Stale),
                _ => self.set_source(kind, Source::Unreachable),
            },
            Change::Recovered(kind) if self.source(kind) == Source::Stale => {
                self.set_source(kind, Source::Listed)
            }
            Change::Recovered(_) => {}
            Change::SchedulerUp(is_up) => {
                self.touched.everything |=
                    std::mem::replace(&mut self.is_scheduler_up, is_up) != is_up
            }
        }
        self.catch_up(now)
    }

    /// Books what is about to be written.
    pub(crate) fn intend(&mut self, intent: &Intent, now: Timestamp) -> Touched {
        self.recharge(&intent.holders(), |ledger| ledger.intents.insert(intent));
        self.announce_bookings(intent);
        self.catch_up(now)
    }

    pub(crate) fn forget(&mut self, intent: &Intent, now: Timestamp) -> Touched {
        self.recharge(&intent.holders(), |ledger| ledger.intents.remove(intent));
        self.announce_bookings(intent);
        // A booking that is stored now may be one too many for a node that has lost a card meanwhile.
        for Booking { class, node, .. } in intent.claims.iter().map(|(_, booking)| booking) {
            let (Some(name), Some(resource)) = (node, self.resource_of(class)) else { continue };
            let served = self.store.named(name).map_or(0, |node| self.served(node, resource));
            // While it was booked, all its fenced devices were taken, even those that it is giving up.
            let frees_devices = is_dra_resource(resource);
            if served < self.held(name, resource) {
                self.stale_nodes.insert(name.clone());
            }
            self.touched.may_repack |= frees_devices;
        }
        self.catch_up(now)
    }

    /// The totals may be as they were, but a node also keeps units and memory for what is booked there.
    fn announce_bookings(&mut self, intent: &Intent) {
        for node in intent.claims.iter().filter_map(|(_, booking)| booking.node.as_ref()) {
            self.touched.announce(Fact::Availability(node));
            self.touched.nodes.insert(node.clone());
        }
    }

    fn set_source(&mut self, kind: Kind, source: Source) {
        self.touched.everything |= self.sources.insert(kind, source) != Some(source);
    }

    fn replace_all(&mut self, kind: Kind, objects: Vec<Object>, kept: Vec<Key>, now: Timestamp) {
        let listed: BTreeSet<_> =
            objects.iter().map(|object| &object.meta().key).chain(&kept).collect();
        let known = self.store.of_kind(kind).map(|object| &object.meta().key);
        let gone: Vec<_> = known.filter(|key| !listed.contains(key)).cloned().collect();
        gone.iter().for_each(|key| self.put(kind, key, None, now));
        for object in objects {
            self.put(kind, &object.meta().key.clone(), Some(object), now);
        }
        self.store.compact(kind);
    }

    fn put_whole(&mut self, kind: Kind, key: &Key, new: Option<Object>, now: Timestamp) {
        self.put(kind, key, new, now);
        if kind == Kind::Pod {
            self.remove_other_pod(key);
        }
    }

    fn put(&mut self, kind: Kind, key: &Key, mut new: Option<Object>, now: Timestamp) {
        if let Some(Object::Pod(pod)) = &mut new {
            pod.check_placeholder(&self.rules.own_namespace);
        }
        let old = self.store.object(kind, key);
        if old == new.as_ref() {
            return;
        }
        let pairs = selections::changed_pairs(&self.store, [old, new.as_ref()]);
        let reselected = Vec::from_iter(pairs.iter().map(|(namespace, _)| namespace.clone()));
        let holders = old.into_iter().chain(&new).flat_map(holders_of);
        let holders = holders.chain(reselected.iter().cloned().map(Holder::Namespace)).collect();
        self.needs_rebuild |= edits::needs_rebuild(old, new.as_ref());
        let old = self.recharge(&holders, |ledger| {
            ledger.selections.toggle(&pairs);
            ledger.store.replace(kind, key, new)
        });
        if let Some(old) = old.as_ref().filter(|_| !self.needs_rebuild) {
            self.note_edit(old, &reselected);
        }
        for object in old.iter().chain(self.store.object(kind, key)) {
            self.touched.add(object);
            let placeholder = self.placeholder_subject(object);
            self.touched.subjects.extend(placeholder);
            let nodes = self.device_nodes(object);
            self.stale_nodes.extend(nodes);
        }
        match kind {
            Kind::Node => {
                let old = old.as_ref().and_then(Node::within);
                self.note_devices(key, old);
                self.note_node(&key.name, old, now)
            }
            Kind::Inventory => {
                self.note_inventory(key, old.as_ref().and_then(Inventory::within), now)
            }
            Kind::Pod => self.note_scheduling(key, old.as_ref().and_then(Pod::within), now),
            Kind::KubeVirt | Kind::PriorityClass | Kind::SchedulingClass => {
                self.touched.everything = true
            }
            _ => {}
        }
    }

    fn note_inventory(&mut self, key: &Key, old: Option<&Inventory>, now: Timestamp) {
        let names =
            |it: Option<&Inventory>| it.map(|it| it.resource_names.clone()).unwrap_or_default();
        if recount(&mut self.reported_names, names(old), names(self.store.get(key))) {
            self.touched.announce(Fact::ReportedNames);
        }
        self.stale_nodes.insert(key.name.clone());
        let fence = self.fence_of(&key.name);
        if fence.is_empty() {
            self.fenced_at.remove(&key.name);
        } else if fence.iter().any(|entry| old.is_none_or(|old| !old.fence.contains(entry))) {
            self.fenced_at.insert(key.name.clone(), now);
        }
    }

    fn note_devices(&mut self, key: &Key, old: Option<&Node>) {
        let names = |node: Option<&Node>| {
            let names = node.into_iter().flat_map(|node| node.allocatable.names());
            names.filter(|name| name.contains('/')).cloned().collect()
        };
        // What counts as a pod's load depends on them.
        self.needs_rebuild |=
            recount(&mut self.listed_names, names(old), names(self.store.get(key)));
    }

    fn note_scheduling(&mut self, key: &Key, old: Option<&Pod>, now: Timestamp) {
        // The node of its claims may have kept room for it.
        let waiter = old.filter(|old| old.node.is_none()).and_then(Pod::consumer);
        let home = waiter.and_then(|id| self.attached_claims(&id).find_map(Claim::home).cloned());
        home.iter().for_each(|node| self.note_room(node));
        let since = self.unschedulable_since.remove(key);
        let live = self.store.get::<Pod>(key).filter(|pod| !pod.has_ended).map(|pod| &pod.meta.uid);
        if let Some(old) = old.filter(|old| old.pending.is_some() && live != Some(&old.meta.uid)) {
            self.renew_rejection(&old.meta.uid, now);
        }
        let Some(pod) = self.store.get::<Pod>(key) else { return };
        if pod.pending.as_ref().is_some_and(|pending| pending.is_unschedulable) {
            let is_same = old.is_some_and(|old| old.meta.uid == pod.meta.uid);
            self.unschedulable_since.insert(key.clone(), since.filter(|_| is_same).unwrap_or(now));
        }
        if pod.node.is_some() {
            // The scheduler found room after all.
            for ended in self.rejections.extract_if(.., |it| it.pod == pod.meta.uid) {
                self.touched.announce(Fact::Rejections(&ended.workload));
            }
        }
    }

    pub(super) fn catch_up(&mut self, now: Timestamp) -> Touched {
        if std::mem::take(&mut self.needs_rebuild) {
            self.rebuild();
        }
        for node in std::mem::take(&mut self.stale_nodes) {
            self.refresh_node(&node, now);
        }
        std::mem::take(&mut self.touched)
    }

    fn rebuild(&mut self) {
        self.classes_by_resource.clear();
        for class in self.store.all::<Class>() {
            let names = self.classes_by_resource.entry(class.spec.resource.clone()).or_default();
            names.push(class.name().clone());
        }
        self.budgets = self.read_budgets(None);
        self.totals.clear();
        self.class_nodes.clear();
        let objects =
            [Kind::Claim, Kind::Pod].into_iter().flat_map(|kind| self.store.of_kind(kind));
        let holders: BTreeSet<_> = objects
            .flat_map(holders_of)
            .chain(self.intents.holders())
            .chain(self.first_calls.holders())
            .collect();
        for holder in &holders {
            self.charge(holder)
                .into_iter()
                .for_each(|(account, amount)| self.post(account, amount));
        }
        self.post_other_pods();
        self.stale_nodes.extend(self.store.all::<Node>().map(|node| node.meta.name().clone()));
        self.touched.everything = true;
    }
}

/// Returns whether a name has come or gone.
fn recount(counts: &mut BTreeMap<Name, usize>, old: Vec<Name>, new: Vec<Name>) -> bool {
    let known = counts.len();
    new.into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    let most = counts.len();
    for name in old {
        let left = counts.remove(&name).unwrap_or(0).saturating_sub(1);
        counts.extend((left > 0).then_some((name, left)));
    }
    most != known || most != counts.len()
}

fn holders_of(object: &Object) -> Vec<Holder> {
    let key = object.meta().key.clone();
    match object {
        Object::Claim(claim) => {
            let consumer = claim.status.attached.as_ref().map(|it| Holder::Consumer(it.id()));
            consumer.into_iter().chain([Holder::Claim(key)]).collect()
        }
        Object::Pod(pod) => vec![pod.consumer().map_or(Holder::Pod(key), Holder::Consumer)],
        Object::Vmi(vmi) => vec![Holder::Consumer(vmi.id())],
        Object::Namespace(_) => vec![Holder::Namespace(key.name)],
        _ => Vec::new(),
    }
}
