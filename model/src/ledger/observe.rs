//! Takes changes into the ledger.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::charges::Holder;
use super::{Booking, Intent, Ledger, Link, Signal, Source, Subject, Supply, Touched};
use crate::objects::{
    Annotation, Claim, Class, Key, Kind, Name, Node, Object, Pod, Typed, Vmi, named_claims,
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
    },
    Unserved(Kind),
    Failing(Kind),
    Recovered(Kind),
}

impl Ledger {
    pub fn observe(&mut self, change: Change, now: Timestamp) {
        self.take_in(change, now);
    }

    pub(crate) fn take_in(&mut self, change: Change, now: Timestamp) -> Touched {
        match change {
            Change::Applied(object) => {
                self.put(object.kind(), &object.meta().key.clone(), Some(object), now)
            }
            Change::Deleted(kind, key) => self.put(kind, &key, None, now),
            Change::Listed { kind, objects, kept } => {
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
        }
        self.catch_up(now)
    }

    /// Books what is about to be written.
    pub(crate) fn intend(&mut self, intent: &Intent, now: Timestamp) -> Touched {
        self.recharge(&intent.holders(), |ledger| ledger.intents.insert(intent));
        self.catch_up(now)
    }

    pub(crate) fn forget(&mut self, intent: &Intent, now: Timestamp) -> Touched {
        self.recharge(&intent.holders(), |ledger| ledger.intents.remove(intent));
        // A booking that is stored now may be one too many for a node that has lost a card meanwhile.
        for Booking { class, node, .. } in intent.claims.iter().map(|(_, booking)| booking) {
            let (Some(name), Some(resource)) = (node, self.resource_of(class)) else { continue };
            let served = self.store.named(name).map_or(0, |node| self.served(node, resource));
            if served < self.held(name, resource) {
                self.stale_nodes.insert(name.clone());
            }
        }
        self.catch_up(now)
    }

    /// Everything that can be planned.
    pub(crate) fn subjects(&self) -> BTreeSet<Subject> {
        let objects = Kind::ALL.iter().flat_map(|kind| self.store.of_kind(*kind));
        let resizes = self.all::<Claim>().filter_map(resize_of);
        objects.flat_map(|it| [subject_of(it), retry_of(it)]).flatten().chain(resizes).collect()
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
    }

    fn put(&mut self, kind: Kind, key: &Key, new: Option<Object>, now: Timestamp) {
        let old = self.store.object(kind, key);
        if old == new.as_ref() {
            return;
        }
        let holders = old.into_iter().chain(&new).flat_map(holders_of).collect();
        self.needs_rebuild |= alters_the_rules(old, new.as_ref());
        let old = self.recharge(&holders, |ledger| ledger.store.replace(kind, key, new));
        self.note(kind, key, old.as_ref(), now);

        let mut touched = std::mem::take(&mut self.touched);
        touched.signals.insert(Signal::Object(kind, key.clone()));
        for object in old.iter().chain(self.store.object(kind, key)) {
            self.touch(object, &mut touched);
        }
        self.touched = touched;
    }

    /// Keeps what is derived from single objects in step.
    fn note(&mut self, kind: Kind, key: &Key, old: Option<&Object>, now: Timestamp) {
        if old.and_then(Pod::within).is_some_and(|pod| pod.anti_affinity.is_some()) {
            // It may have kept idle claims from any node of its zone.
            self.touched.signals.insert(Signal::AntiAffinity);
            self.touched.supplies.extend(self.class_nodes.keys().cloned().map(Supply::Scattered));
        }
        let new = self.store.object(kind, key);
        match (old, new) {
            _ if kind == Kind::Node => self.note_node(&key.name, old.and_then(Node::within), now),
            _ if kind == Kind::Inventory => {
                for (object, step) in [(old, -1), (new, 1)] {
                    let Some(Object::Inventory(inventory)) = object else { continue };
                    for name in &inventory.resource_names {
                        let count = self
                            .reported_names
                            .remove(name)
                            .unwrap_or(0)
                            .saturating_add_signed(step);
                        self.reported_names.extend((count > 0).then(|| (name.clone(), count)));
                    }
                }
                self.stale_nodes.insert(key.name.clone());
            }
            (Some(Object::Claim(old)), new) => {
                let new = new.and_then(Claim::within);
                if old.earmark().is_some_and(|node| new.and_then(Claim::earmark) != Some(node)) {
                    self.touched.offer_units(&old.class);
                    self.touched.signals.extend(old.earmark().cloned().map(Signal::Node));
                }
                if let Some(node) = old.lost_on() {
                    // Units there may have been kept for it.
                    self.touched.offer_units(&old.class);
                    self.touched.signals.insert(Signal::Node(node.clone()));
                }
                let has_owner = old.last_user().is_some() || self.owning_vm(old).is_some();
                if old.status.attached.is_none() && old.is_charged() && has_owner {
                    // The rest of its group may be free to move without it.
                    let classes = self.class_nodes.keys().cloned();
                    self.touched.supplies.extend(classes.map(Supply::Scattered));
                    // Its owner's CPU and memory may have kept other idle claims from its node.
                    old.home().into_iter().for_each(|node| self.note_room(node));
                }
            }
            (_, Some(Object::Pod(pod))) => {
                let is_same = old.is_some_and(|old| old.meta().uid == pod.meta.uid);
                let since = self.unschedulable_since.remove(key).filter(|_| is_same).unwrap_or(now);
                if pod.pending.as_ref().is_some_and(|pending| pending.is_unschedulable) {
                    self.unschedulable_since.insert(key.clone(), since);
                }
                if pod.node.is_some() {
                    // The scheduler found room after all.
                    self.rejections.retain(|rejection| rejection.pod != pod.meta.uid);
                }
            }
            _ if matches!(kind, Kind::Volume | Kind::VolumeClaim) => {
                // It may have kept an idle claim on its node.
                self.touched
                    .supplies
                    .extend(self.class_nodes.keys().cloned().map(Supply::Scattered));
            }
            (Some(Object::Pod(_)), None) => _ = self.unschedulable_since.remove(key),
            _ => {}
        }
    }

    fn touch(&self, object: &Object, touched: &mut Touched) {
        let subject = subject_of(object);
        if let Some(Subject::Consumer(id)) = &subject {
            touched.signals.insert(Signal::Consumer(id.clone()));
        }
        touched.subjects.extend(subject.into_iter().chain(retry_of(object)));
        match object {
            Object::Claim(claim) => {
                touched.signals.insert(Signal::Claims(claim.meta.namespace().clone()));
                touched.subjects.extend(claim.consumer().map(|it| Subject::Consumer(it.id())));
                // Those that name it wait for it by name. This one cannot know its name.
                if claim.for_vm.is_some() {
                    touched
                        .subjects
                        .extend(self.possible_users(claim).into_iter().map(Subject::Consumer));
                }
                // Which claims are a short node's excess depends on all that are there.
                let is_troubled =
                    |node: &&Name| self.history(node).is_some_and(|it| it.is_troubled());
                touched
                    .signals
                    .extend(claim.home().filter(is_troubled).cloned().map(Signal::Health));
                touched.signals.extend(claim.home().cloned().map(Signal::Node));
            }
            // A starting consumer gives the reason on the idle claims of its set, which must learn of that.
            Object::Pod(pod) if pod.is_plain() => {
                touch_named(pod.annotation.as_ref(), &pod.meta.key, touched)
            }
            Object::Pod(pod) => {
                let vmis = pod
                    .consumer()
                    .into_iter()
                    .flat_map(|id| self.store.linked::<Vmi>(Link::Consumer(id)));
                vmis.for_each(|vmi| {
                    self.touch_set(vmi.annotation.as_ref(), &vmi.meta.key, touched)
                });
            }
            Object::Vmi(vmi) => self.touch_set(vmi.annotation.as_ref(), &vmi.meta.key, touched),
            Object::Vm(vm) => {
                self.touch_set(vm.annotation.as_ref(), &vm.meta.key, touched);
                // It may take a claim out of another VM's group, whose other members wait for that claim.
                touched.signals.extend(
                    vm.named_claims()
                        .map(|name| Signal::Object(Kind::Claim, vm.meta.key.sibling(name))),
                );
            }
            Object::KubeVirt(_) => touched.everything = true,
            _ => {}
        }
    }

    /// The claims that a VM or its VMI names, and those that are `for` it.
    fn touch_set(&self, annotation: Option<&Annotation>, vm: &Key, touched: &mut Touched) {
        touch_named(annotation, vm, touched);
        let tied = self.store.linked::<Claim>(Link::For(vm.clone()));
        touched.subjects.extend(tied.map(|claim| Subject::Claim(claim.meta.key.clone())));
    }

    fn catch_up(&mut self, now: Timestamp) -> Touched {
        if std::mem::take(&mut self.needs_rebuild) {
            self.rebuild();
        }
        for node in std::mem::take(&mut self.stale_nodes) {
            self.refresh_node(&node, now);
        }
        let mut touched = std::mem::take(&mut self.touched);
        let claims = touched.subjects.iter().filter_map(|subject| match subject {
            Subject::Claim(key) => self.get::<Claim>(key),
            _ => None,
        });
        // What matters to a claim can also let it shrink, or be moved.
        for claim in claims.collect::<Vec<_>>() {
            touched.subjects.extend(resize_of(claim));
            if claim.home().is_some() && claim.status.attached.is_none() {
                touched.supplies.insert(Supply::Scattered(claim.class.clone()));
            }
        }
        touched
    }

    fn rebuild(&mut self) {
        self.classes_by_resource.clear();
        for class in self.store.all::<Class>() {
            let names = self.classes_by_resource.entry(class.spec.resource.clone()).or_default();
            names.push(class.name().clone());
        }
        self.budgets = self.read_budgets();
        self.totals.clear();
        self.class_nodes.clear();
        let objects =
            [Kind::Claim, Kind::Pod].into_iter().flat_map(|kind| self.store.of_kind(kind));
        let holders: BTreeSet<_> =
            objects.flat_map(holders_of).chain(self.intents.holders()).collect();
        for holder in &holders {
            self.charge(holder)
                .into_iter()
                .for_each(|(account, amount)| self.post(account, amount));
        }
        self.stale_nodes.extend(self.store.all::<Node>().map(|node| node.meta.name().clone()));
        self.touched.everything = true;
    }
}

fn touch_named(annotation: Option<&Annotation>, holder: &Key, touched: &mut Touched) {
    touched
        .subjects
        .extend(named_claims(annotation).map(|name| Subject::Claim(holder.sibling(name))));
}

/// Whether totals that the old value went into no longer mean the same.
fn alters_the_rules(old: Option<&Object>, new: Option<&Object>) -> bool {
    match (old, new) {
        (Some(Object::Class(old)), Some(Object::Class(new))) => {
            old.spec != new.spec || old.meta.is_deleting != new.meta.is_deleting
        }
        (Some(Object::Budget(old)), Some(Object::Budget(new))) => {
            old.selector != new.selector || old.quotas != new.quotas
        }
        _ => matches!(old.or(new), Some(Object::Class(_) | Object::Budget(_) | Object::Tenant(_))),
    }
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

fn resize_of(claim: &Claim) -> Option<Subject> {
    claim.is_resizing().then(|| Subject::Resize(claim.meta.key.clone()))
}

fn retry_of(object: &Object) -> Option<Subject> {
    object.retry().map(|_| Subject::Retry(object.kind(), object.meta().key.clone()))
}

fn subject_of(object: &Object) -> Option<Subject> {
    let key = || object.meta().key.clone();
    match object {
        Object::Claim(_) => Some(Subject::Claim(key())),
        Object::Pod(pod) => pod.consumer().map(Subject::Consumer),
        Object::Vmi(vmi) => Some(Subject::Consumer(vmi.id())),
        Object::Class(_) => Some(Subject::Class(key().name)),
        Object::Inventory(_) => Some(Subject::Node(key().name)),
        Object::Budget(_) | Object::Tenant(_) => Some(Subject::Budget(object.kind(), key())),
        _ => None,
    }
}
