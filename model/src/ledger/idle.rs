//! What claims that nobody uses now still have a right to.

use std::collections::BTreeSet;

use super::{Account, Fact, Ledger, Link};
use crate::objects::{Claim, ConsumerRef, Key, Name, Node, Pod, Resources, Vm};

impl Ledger {
    /// The VirtualMachines that name the claim, or the one that it is `for`.
    pub(crate) fn owning_vms(&self, claim: &Claim) -> impl Iterator<Item = &Vm> + use<'_> {
        let key = &claim.meta.key;
        let own = claim.for_vm.as_ref().and_then(|vm| self.get::<Vm>(&key.sibling(vm.clone())));
        let naming = claim.for_vm.is_none().then(|| self.store.linked(Link::Names(key.clone())));
        own.into_iter().chain(naming.into_iter().flatten())
    }

    /// The VirtualMachine that an idle claim is kept for.
    pub fn owning_vm(&self, claim: &Claim) -> Option<&Vm> {
        self.owning_vms(claim).next()
    }

    /// The names of all claims that the VM starts on. Some may not exist.
    pub(crate) fn claims_of_vm<'a>(&'a self, vm: &'a Vm) -> impl Iterator<Item = Key> {
        let tied = self.store.linked::<Claim>(Link::For(vm.meta.key.clone()));
        vm.named_claims()
            .map(|name| vm.meta.key.sibling(name))
            .chain(tied.map(|it| it.meta.key.clone()))
    }

    /// The claims that the same VM or pod used last, and that are or were on the same node.
    pub(crate) fn used_with<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Claim> {
        let node = claim.status.node.iter().filter(|_| claim.last_user().is_some());
        let links = node.flat_map(|node| [Link::HeldOn(node.clone()), Link::LostOn(node.clone())]);
        links.flat_map(|link| self.store.linked::<Claim>(link)).filter(|other| {
            // A workload has one member at a time, whichever it had before.
            let are_alternatives = claim.membership.is_some()
                && other.membership == claim.membership
                && other.name() != claim.name();
            !are_alternatives
                && other.meta.namespace() == claim.meta.namespace()
                && other.last_user() == claim.last_user()
        })
    }

    /// The claims that an owner of this one needs on the same node.
    pub(crate) fn companions<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Claim> {
        let of_vms = self.owning_vms(claim).flat_map(|vm| self.claims_of_vm(vm));
        of_vms.filter_map(|key| self.get(&key)).chain(self.used_with(claim))
    }

    /// The claims that are held on the node, or are being booked there.
    pub(crate) fn claims_on<'a>(&'a self, node: &'a Name) -> impl Iterator<Item = &'a Claim> {
        self.note(Fact::Availability(node));
        let coming = self.intents.claims_on(node).filter_map(|key| self.get(key));
        self.store.linked(Link::HeldOn(node.clone())).chain(coming)
    }

    /// The CPU, memory and the like that the owners of a node's claims will ask for, and are not charged for yet.
    pub(crate) fn coming_load(&self, node: &Node, counts: impl Fn(&Claim) -> bool) -> Resources {
        let (mut owners, mut load) = (BTreeSet::new(), Resources::default());
        for claim in self.claims_on(node.meta.name()).filter(|it| counts(it)) {
            let Some(last_use) = &claim.status.last_use else { continue };
            if !owners.insert((claim.meta.namespace(), &last_use.user)) {
                continue;
            }
            // An attached claim's pod may not have reached the node yet, or may have left it.
            let consumer = claim.consumer().map(ConsumerRef::id);
            let mut requests = last_use.requests.clone();
            let pods = consumer.iter().flat_map(|id| self.live_pods(id));
            for pod in pods.filter(|pod| pod.node.is_none()) {
                requests.merge(&self.load(&pod.requests), u64::max);
            }
            // An owner that asks for more than the node has cannot start there anyway.
            if !requests.fits_in(&node.allocatable) {
                continue;
            }
            let placeholder = self.placeholder_charge(claim, node.meta.name()).unwrap_or_default();
            for (resource, amount) in requests.iter() {
                let account = Account::Unclaimed(node.meta.name().clone(), resource.clone());
                let charged = consumer.as_ref().map_or(0, |id| self.share(id, &account));
                load.add(
                    resource,
                    amount.saturating_sub(charged).saturating_sub(placeholder.get(resource)),
                );
            }
        }
        load
    }

    /// The node labels, with their values, under which some pod's anti-affinity may keep off the claim's
    /// owner. Those of its own node are left out, since a move makes those no worse.
    pub(crate) fn repelling_labels(&self, claim: &Claim) -> Vec<(&Name, &Name)> {
        let value =
            |node: Option<&Name>, key: &Name| self.store.named::<Node>(node?)?.labels.get(key);
        let scopes = [claim.meta.namespace().clone(), Name::default()];
        let mut labels = BTreeSet::new();
        for pod in
            scopes.into_iter().flat_map(|scope| self.store.linked::<Pod>(Link::Repels(scope)))
        {
            for key in pod.anti_affinity.iter().flat_map(|rules| &rules.topology_keys) {
                let there = value(pod.node.as_ref(), key)
                    .filter(|it| Some(*it) != value(claim.home(), key));
                labels.extend(there.map(|value| (key, value)));
            }
        }
        labels.into_iter().collect()
    }

    /// The units that a node keeps for the Lost claims that were on it, and that it could hold again.
    pub(crate) fn kept_for_lost(&self, node: &Name, resource: &Name) -> u64 {
        let could_return = |claim: &&Claim| {
            self.resource_of(&claim.class) == Some(resource)
                && self
                    .availability(&claim.class, node)
                    .is_some_and(|it| claim.status.held <= it.served)
                && !self.intents.is_booked_on(&claim.meta.key, node)
        };
        let kept = |claim: &Claim| {
            // What its pod still uses there is not free to begin with.
            let account = Account::Unclaimed(node.clone(), resource.clone());
            let in_use =
                claim.status.attached.as_ref().map_or(0, |it| self.share(&it.id(), &account));
            claim.status.own_units().saturating_sub(in_use)
        };
        self.store.linked(Link::LostOn(node.clone())).filter(could_return).map(kept).sum()
    }
}
