//! Claim sets: their members, who uses them, and where they lie.

use std::collections::BTreeMap;

use super::{Consumer, Ledger, Link};
use crate::objects::{Claim, ClaimSet, ConsumerId, Key, LastUse, Name, Node, Pod, Vm, Vmi};

impl Ledger {
    /// `None` if there is none, or it is being deleted.
    pub fn claim_set(&self, key: &Key) -> Option<&ClaimSet> {
        self.get::<ClaimSet>(key).filter(|set| !set.meta.is_deleting)
    }

    /// The claim set that the claim is a member of.
    pub fn set_of(&self, claim: &Claim) -> Option<&ClaimSet> {
        self.claim_set(&claim.membership.as_ref()?.set).filter(|set| set.has(claim))
    }

    pub fn members<'a>(&'a self, set: &'a ClaimSet) -> impl Iterator<Item = &'a Claim> {
        self.store.linked(Link::MemberOf(set.meta.key.clone())).filter(|claim| set.has(claim))
    }

    /// The members that nobody uses, whether or not they hold units.
    pub(crate) fn spares<'a>(&'a self, set: &'a ClaimSet) -> impl Iterator<Item = &'a Claim> {
        self.store.linked(Link::SpareOf(set.meta.key.clone())).filter(|claim| set.has(claim))
    }

    /// Whether only the plan of its set may book the claim or take that back.
    pub(crate) fn is_booked_by_its_set(&self, claim: &Claim) -> bool {
        self.set_of(claim).is_some_and(|set| {
            set.is_placing(claim) || (set.is_all_or_nothing && claim.is_pending())
        })
    }

    pub(crate) fn attached_member(&self, id: &ConsumerId) -> Option<&Claim> {
        self.attached_claims(id).find(|claim| claim.membership.is_some())
    }

    /// The consumers that would take a member of the set, and have none.
    pub(crate) fn users_without_member<'a>(
        &'a self,
        set: &Key,
    ) -> impl Iterator<Item = Consumer<'a>> + use<'a> {
        let pods = self.store.linked::<Pod>(Link::Uses(set.clone())).filter_map(Pod::consumer);
        let vmis = self.store.linked::<Vmi>(Link::Uses(set.clone())).map(Vmi::id);
        let ids = pods.chain(vmis).filter(|id| self.attached_member(id).is_none());
        ids.filter_map(|id| self.consumer(&id))
    }

    /// Whether a pod or VM that is starting would take this member, if it could.
    pub(crate) fn is_wanted_member(&self, claim: &Claim) -> bool {
        let mut users = claim.membership.iter().flat_map(|it| self.users_without_member(&it.set));
        users.any(|user| self.is_starting(&user))
    }

    /// The VirtualMachines that would take any member of the claim's set.
    pub(crate) fn vms_on_set_of(&self, claim: &Claim) -> impl Iterator<Item = &Vm> + use<'_> {
        let link = claim.membership.as_ref().map(|it| Link::Uses(it.set.clone()));
        link.into_iter().flat_map(|link| self.store.linked(link))
    }

    /// What the claim's last pod needed. A member that was never used goes by another of its set.
    pub(crate) fn last_use_for<'a>(&'a self, claim: &'a Claim) -> Option<&'a LastUse> {
        let used =
            |claim: &'a Claim| claim.status.last_use.as_deref().filter(|it| it.user.is_some());
        let of_sibling = || self.members(self.set_of(claim)?).find_map(used);
        used(claim).or_else(of_sibling).or(claim.status.last_use.as_deref())
    }

    /// Where a member is being booked, or holds its units, or has left a pod that may yet come back.
    pub(crate) fn place_of<'a>(&'a self, member: &'a Claim) -> Option<&'a Name> {
        let with_pod = member.status.node.as_ref().filter(|_| member.status.attached.is_some());
        self.booked_node(&member.meta.key).or(member.home()).or(with_pod)
    }

    pub(crate) fn node_label(&self, node: &Name, key: &str) -> Option<&Name> {
        self.store.named::<Node>(node)?.labels.get(key)
    }

    /// How many members other than `beside` lie under each value of a node label.
    pub(crate) fn members_by_label<'a>(
        &'a self,
        set: &'a ClaimSet,
        key: &str,
        beside: &Key,
    ) -> BTreeMap<&'a Name, usize> {
        let mut counts = BTreeMap::new();
        let others = self.members(set).filter(|it| it.meta.key != *beside && !it.meta.is_deleting);
        for value in others.filter_map(|it| self.node_label(self.place_of(it)?, key)) {
            *counts.entry(value).or_default() += 1;
        }
        counts
    }
}
