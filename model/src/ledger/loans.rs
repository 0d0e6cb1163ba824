//! Who lends and who borrows on a node.
//!
//! A device plugin's units are all alike, so a borrower has no particular lender: what idle claims offer on a node is one
//! pool. A DRA device is lent when it is in the status of a borrower's claim and of another.

use gpuclaim_api::conditions::WaitReason;

use super::{Account, Ledger, Link};
use crate::objects::{CPU, Card, Claim, ConsumerId, MEMORY, Name, Node, Resources};

impl Ledger {
    pub(crate) fn borrowed(&self, node: &Name, resource: &Name) -> u64 {
        self.total(&Account::Borrowed(node.clone(), resource.clone()))
    }

    pub(crate) fn offered(&self, node: &Name, resource: &Name) -> u64 {
        self.total(&Account::Offered(node.clone(), resource.clone()))
    }

    /// The borrowed units beyond those on offer. They must be given back, or become their borrowers' own.
    pub(crate) fn overdrawn(&self, node: &Name, resource: &Name) -> u64 {
        match self.borrowed(node, resource) {
            0 => 0,
            borrowed => borrowed.saturating_sub(self.offered(node, resource)),
        }
    }

    /// By how many units those held and those used without a claim exceed what the node serves.
    pub(crate) fn shortfall(&self, node: &Node, resource: &Name) -> u64 {
        let name = node.meta.name();
        self.held(name, resource)
            .saturating_add(self.unclaimed(name, resource))
            .saturating_sub(self.served(node, resource))
    }

    /// What a new borrower can get there. The first calls of the pods that `counts` accepts are taken off.
    pub(crate) fn to_borrow(
        &self,
        node: &Node,
        resource: &Name,
        counts: impl Fn(&ConsumerId) -> bool,
    ) -> u64 {
        let name = node.meta.name();
        let offered = self.offered(name, resource);
        // Claims are about to be Lost on a node that serves too few.
        if offered == 0 || self.shortfall(node, resource) > 0 {
            return 0;
        }
        let called = self
            .calls_on(name)
            .filter(|(id, _)| counts(id))
            .map(|(_, call)| call.loan.get(resource));
        let taken = called.fold(self.borrowed(name, resource), u64::saturating_add);
        offered.saturating_sub(taken)
    }

    /// The claims that are stored as holding units of this resource name there.
    pub(crate) fn holders_on<'a>(
        &'a self,
        node: &Name,
        resource: &'a Name,
    ) -> impl Iterator<Item = &'a Claim> + use<'a> {
        let all = self.store.linked::<Claim>(Link::HeldOn(node.clone()));
        all.filter(move |claim| self.resource_of(&claim.class) == Some(resource))
    }

    pub(crate) fn borrowers_on(&self, node: &Name) -> impl Iterator<Item = &Claim> + use<'_> {
        self.store.linked(Link::BorrowsOn(node.clone()))
    }

    /// Whether borrowers may be relying on the claim's offer.
    pub(crate) fn may_be_lent(&self, claim: &Claim) -> bool {
        let place = claim
            .home()
            .zip(self.resource_of(&claim.class))
            .filter(|_| claim.status.lent.is_some());
        place.is_some_and(|(node, resource)| self.borrowed(node, resource) > 0)
    }

    /// How many of the units that an idle claim offers are in use. The claim that has been idle longest lends first.
    pub(crate) fn lent_units(&self, claim: &Claim) -> u64 {
        let Some((node, resource)) = claim.home().zip(self.resource_of(&claim.class)) else {
            return 0;
        };
        let borrowers =
            || self.borrowers_on(node).filter(|it| self.resource_of(&it.class) == Some(resource));
        if borrowers().next().is_none() {
            return 0;
        }
        if !claim.status.devices.is_empty() {
            return borrowers().map(|it| common_cards(claim, it)).sum();
        }
        let turn = |it: &'_ Claim| (it.status.idle_since, it.meta.key.clone());
        let earlier = self
            .holders_on(node, resource)
            .filter(|it| it.status.lent.is_some() && turn(it) < turn(claim));
        let borrowed: u64 = borrowers().map(|it| it.status.borrowed).sum();
        borrowed.saturating_sub(earlier.map(|it| it.status.held).sum()).min(claim.status.held)
    }

    /// The claim's DRA devices that a borrower has, or is being given.
    pub(crate) fn lent_cards<'a>(&'a self, claim: &'a Claim) -> Vec<&'a Card> {
        let Some(node) =
            claim.home().filter(|_| !claim.is_template && !claim.status.devices.is_empty())
        else {
            return Vec::new();
        };
        let lost = self
            .store
            .linked::<Claim>(Link::LostOn(node.clone()))
            .filter(|it| it.status.borrowed > 0);
        let stored = self
            .borrowers_on(node)
            .chain(lost)
            .filter(|it| it.class == claim.class)
            .flat_map(|it| &it.status.devices);
        let is_borrowing = |id: &crate::objects::ClaimId| {
            self.claim_with(id).is_some_and(|it| it.is_template && it.class == claim.class)
                && self.booked_node(&id.key) == Some(node)
        };
        let coming = self
            .fence_of(node)
            .iter()
            .filter(|it| it.claim.uid != claim.meta.uid && is_borrowing(&it.claim));
        let taken = Vec::from_iter(stored.chain(coming.map(|it| &it.card)));
        claim.status.devices.iter().filter(|card| taken.iter().any(|it| it.is_same(card))).collect()
    }

    /// The claims that hold, or have kept through a loss, DRA devices which the borrower has.
    pub(crate) fn lenders_of<'a>(&'a self, borrower: &'a Claim) -> impl Iterator<Item = &'a Claim> {
        let there = borrower.home().into_iter().flat_map(|node| self.held_or_lost_on(node));
        there.filter(|it| {
            !it.is_template
                && it.class == borrower.class
                && common_cards(it, borrower) > 0
                && self.device_home(it).is_some()
        })
    }

    /// Whether an owner waits on the node for borrowers to end.
    pub(crate) fn is_reclaiming(&self, node: &Name) -> bool {
        let mut claims = self.store.linked::<Claim>(Link::HeldOn(node.clone()));
        claims.any(|it| it.status.attached.is_some() && it.status.waits_for(WaitReason::Reclaiming))
    }

    /// The CPU and memory that the pods of a borrower's claim have on its node.
    pub(crate) fn load_of_borrower(&self, claim: &Claim) -> Resources {
        let Some((node, consumer)) = claim.home().zip(claim.consumer()) else {
            return Resources::default();
        };
        [CPU, MEMORY]
            .map(|it| (it.clone(), self.unclaimed_by(&consumer.id(), node, &it)))
            .into_iter()
            .collect()
    }

    /// The same, over all borrowers there.
    pub(crate) fn load_of_borrowers(&self, node: &Name) -> Resources {
        let mut load = Resources::default();
        self.borrowers_on(node)
            .for_each(|it| load.merge(&self.load_of_borrower(it), u64::saturating_add));
        load
    }
}

pub(crate) fn common_cards(one: &Claim, other: &Claim) -> u64 {
    let is_common = |card: &&Card| other.status.devices.iter().any(|it| it.is_same(card));
    one.status.devices.iter().filter(is_common).count() as u64
}
