//! The last seen value of every object, and the indexes over them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use super::reads::Recorder;
use super::{Fact, Ledger};
use crate::objects::{ConsumerId, Key, Kind, Name, Object, Typed, named_claims};

/// What a group of objects of one kind has in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Link {
    /// Is, belongs to, is attached to or was made for this consumer.
    Consumer(ConsumerId),
    /// Names this claim in its annotation.
    Names(Key),
    /// Is a claim `for` this VirtualMachine.
    For(Key),
    /// Is a claim that holds units on this node.
    HeldOn(Name),
    /// Is a claim that holds borrowed units on this node.
    BorrowsOn(Name),
    /// Is a live pod with devices on this node.
    RunsOn(Name),
    /// Is a Lost claim that was on this node.
    LostOn(Name),
    /// Is a live pod whose anti-affinity may select pods of this namespace, or of any if that is empty.
    Repels(Name),
    /// Is a claim of this class for which a node is earmarked.
    Earmarks(Name),
    /// Is a claim for which this node is earmarked.
    EarmarksNode(Name),
    MemberOf(Key),
    /// Is a member of this claim set that nobody uses, and that is not being deleted.
    SpareOf(Key),
    /// Would take any member of this claim set.
    Uses(Key),
    /// Is a pod of the gang that this claim set is, or would be, made for.
    InGang(Key),
    /// Is a ResourceSlice of this node.
    PublishedBy(Name),
    /// Is a ResourceSlice of this driver's pool, or a ResourceClaim that has devices of it.
    InPool(Key),
    /// Is a ResourceClaim or a placeholder made for this claim, or a GPUNode that fences devices for it.
    Holds(Key),
    /// Is a live pod past the gate that names this ResourceClaim of ours.
    RunsWith(Key),
    /// Is such a pod that has ended.
    RanWith(Key),
    /// Is another's ResourceClaim whose allocation may be on its way.
    BeingAllocated,
}

pub(super) fn links(object: &Object) -> Vec<Link> {
    let key = &object.meta().key;
    let names = |annotation| named_claims(annotation).map(|name| Link::Names(key.sibling(name)));
    let uses = |set: &Option<Name>| set.clone().map(|name| Link::Uses(key.sibling(name)));
    match object {
        Object::Pod(pod) => {
            let own = pod.annotation.as_ref().filter(|_| pod.is_plain() && !pod.has_ended);
            let repels = pod.anti_affinity.as_ref().filter(|_| !pod.has_ended).map(|rules| {
                Link::Repels(if rules.is_cluster_wide {
                    Name::default()
                } else {
                    key.namespace.clone()
                })
            });
            let consumer = pod.consumer().map(Link::Consumer);
            let node = pod.node.clone().filter(|_| consumer.is_some() && !pod.has_ended);
            let set = uses(&pod.claim_set).or(pod.gang_set().map(Link::Uses));
            let set = set.filter(|_| pod.is_plain() && !pod.has_ended);
            let sets = set.into_iter().chain(pod.gang_set().map(Link::InGang));
            let devices = pod.device_uses.iter().filter(|_| !pod.is_gated());
            let with = if pod.has_ended { Link::RanWith } else { Link::RunsWith };
            names(own)
                .chain(devices.map(|it| with(key.sibling(it.resource_claim.clone()))))
                .chain(consumer)
                .chain(repels)
                .chain(node.map(Link::RunsOn))
                .chain(sets)
                .chain(pod.placeholder.iter().map(|it| Link::Holds(it.claim.key.clone())))
                .collect()
        }
        Object::Vmi(vmi) => names(vmi.annotation.as_ref())
            .chain(uses(&vmi.claim_set))
            .chain([Link::Consumer(vmi.id())])
            .collect(),
        Object::Vm(vm) => names(vm.annotation.as_ref()).chain(uses(&vm.claim_set)).collect(),
        Object::Claim(claim) => (claim.status.attached.iter().chain(&claim.owner))
            .map(|consumer| Link::Consumer(consumer.id()))
            .chain(claim.for_vm.clone().map(|vm| Link::For(key.sibling(vm))))
            .chain(claim.home().cloned().map(Link::HeldOn))
            .chain(claim.home().filter(|_| claim.status.borrowed > 0).cloned().map(Link::BorrowsOn))
            .chain(claim.lost_on().cloned().map(Link::LostOn))
            .chain(claim.earmark().map(|_| Link::Earmarks(claim.class.clone())))
            .chain(claim.earmark().cloned().map(Link::EarmarksNode))
            .chain(claim.membership.iter().flat_map(|it| {
                let is_spare = claim.status.attached.is_none() && !claim.meta.is_deleting;
                [Link::MemberOf(it.set.clone())]
                    .into_iter()
                    .chain(is_spare.then(|| Link::SpareOf(it.set.clone())))
            }))
            .collect(),
        Object::Slice(slice) => slice
            .node
            .iter()
            .cloned()
            .map(Link::PublishedBy)
            .chain([Link::InPool(slice.pool.clone())])
            .collect(),
        Object::ResourceClaim(it) => {
            let pools = it.devices.iter().map(|id| Link::InPool(id.pool_key()));
            pools
                .chain(it.is_being_allocated().then_some(Link::BeingAllocated))
                .chain(it.held_for.iter().map(|claim| Link::Holds(claim.key.clone())))
                .collect()
        }
        Object::Inventory(it) => {
            it.fence.iter().map(|entry| Link::Holds(entry.claim.key.clone())).collect()
        }
        _ => Vec::new(),
    }
}

#[derive(Debug, Default)]
pub(crate) struct Store {
    objects: BTreeMap<Kind, BTreeMap<Key, Object>>,
    /// Flat, since most groups have one member, and a set for each would be mostly empty.
    linked: BTreeMap<Kind, BTreeSet<(Link, Key)>>,
    pub(super) recorder: Recorder,
}

impl Ledger {
    /// Whether observing the object would change nothing.
    pub fn has(&self, object: &Object) -> bool {
        self.store.object(object.kind(), &object.meta().key) == Some(object)
    }
}

impl Store {
    pub fn object(&self, kind: Kind, key: &Key) -> Option<&Object> {
        self.recorder.note(Fact::Object(kind, key));
        self.objects.get(&kind)?.get(key)
    }

    pub fn get<T: Typed>(&self, key: &Key) -> Option<&T> {
        self.object(T::KIND, key).and_then(T::within)
    }

    /// An object of a kind that has no namespace.
    pub fn named<T: Typed>(&self, name: &Name) -> Option<&T> {
        self.get(&Key::cluster(name.clone()))
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.recorder.note(Fact::All(kind));
        self.objects.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    /// In the order of their keys.
    pub fn all<T: Typed>(&self) -> impl Iterator<Item = &T> {
        self.of_kind(T::KIND).filter_map(T::within)
    }

    pub fn in_namespace<'a, T: Typed>(
        &'a self,
        namespace: &'a Name,
    ) -> impl Iterator<Item = &'a T> {
        self.of_kind_in(T::KIND, namespace).filter_map(T::within)
    }

    pub fn of_kind_in<'a>(
        &'a self,
        kind: Kind,
        namespace: &'a Name,
    ) -> impl Iterator<Item = &'a Object> {
        self.recorder.note(Fact::InNamespace(kind, namespace));
        let from = self.objects.get(&kind).map(|all| all.range(Key::new(namespace.clone(), "")..));
        let within =
            from.into_iter().flatten().take_while(move |(key, _)| key.namespace == *namespace);
        within.map(|(_, object)| object)
    }

    pub fn linked<T: Typed>(&self, link: Link) -> impl Iterator<Item = &T> {
        self.recorder.note(Fact::Linked(T::KIND, &link));
        let group = self.links_from(T::KIND, link.clone()).take_while(move |(it, _)| *it == link);
        group.filter_map(|(_, key)| {
            self.recorder.count_effort(1);
            T::within(self.objects.get(&T::KIND)?.get(key)?)
        })
    }

    /// The nodes that Lost claims were on.
    pub(super) fn lost_nodes(&self) -> impl Iterator<Item = &Name> {
        self.links_from(Kind::Claim, Link::LostOn(Name::default())).map_while(
            |(link, _)| match link {
                Link::LostOn(node) => Some(node),
                _ => None,
            },
        )
    }

    fn links_from(&self, kind: Kind, first: Link) -> impl Iterator<Item = &(Link, Key)> {
        self.linked.get(&kind).map(|all| all.range((first, Key::default())..)).unwrap_or_default()
    }

    /// A list comes in order, which leaves half of each node of a tree empty. Collecting fills them.
    pub(super) fn compact(&mut self, kind: Kind) {
        self.objects.entry(kind).and_modify(|it| *it = take(it).into_iter().collect());
        self.linked.entry(kind).and_modify(|it| *it = take(it).into_iter().collect());
    }

    /// Stores or removes an object, and returns the one that was there.
    pub fn replace(&mut self, kind: Kind, key: &Key, new: Option<Object>) -> Option<Object> {
        let objects = self.objects.entry(kind).or_default();
        let linked = self.linked.entry(kind).or_default();
        let old = objects.remove(key);
        for link in old.iter().flat_map(links) {
            linked.remove(&(link, key.clone()));
        }
        if let Some(new) = new {
            for link in links(&new) {
                linked.insert((link, key.clone()));
            }
            objects.insert(key.clone(), new);
        }
        old
    }
}
