//! Who has which DRA device.
//!
//! A claim's `status.devices` decides that, or the fence while the claim is being booked. Our ResourceClaims and
//! the rest of the fence only follow, so what they have beyond that counts as free: whoever takes it clears them.

use jiff::Timestamp;

use super::node_devices::NodeDevices;
use super::{Ledger, Link, Source, common_cards};
use crate::objects::{
    Card, Claim, ClaimId, Device, DeviceClass, DeviceId, DraSource, Fenced, Inventory, Key, Kind,
    Name, Node, Pod, ResourceClaim,
};

impl Ledger {
    /// `None` unless that is a DRA class.
    pub(crate) fn dra_source(&self, class: &Name) -> Option<&DraSource> {
        self.class(class)?.spec.dra.as_ref()
    }

    /// A kind that devices cannot be allocated without, and that has never been listed.
    pub(crate) fn unlisted_for_dra(&self) -> Option<Kind> {
        let kinds = [Kind::Slice, Kind::ResourceClaim, Kind::DeviceClass, Kind::Inventory];
        kinds.into_iter().find(|kind| !matches!(self.source(*kind), Source::Listed | Source::Stale))
    }

    /// Why no device of the class can be allocated anywhere, in a whole sentence.
    pub(crate) fn obstacle_to_allocate(&self, class: &Name) -> Option<String> {
        let device_class = &self.dra_source(class)?.device_class;
        if let Some(kind) = self.unlisted_for_dra() {
            return Some(format!(
                "GPUClass {class} has DRA devices, and gpuclaim cannot list {}s. That takes Kubernetes 1.34 or later, and the roles of gpuclaim's present charts",
                kind.endpoint().kind
            ));
        }
        self.store.named::<DeviceClass>(device_class).is_none().then(|| {
            format!("There is no DeviceClass {device_class}, which GPUClass {class} names. Ask an administrator to create it")
        })
    }

    pub(crate) fn claim_with(&self, id: &ClaimId) -> Option<&Claim> {
        self.get::<Claim>(&id.key).filter(|claim| claim.meta.uid == id.uid)
    }

    pub(crate) fn fence_of(&self, node: &Name) -> &[Fenced] {
        self.store.named::<Inventory>(node).map_or(&[], |it| &it.fence)
    }

    /// A time by which all of the node's fence was stored. An entry's own time is of its plan, and the write can be late.
    pub(crate) fn fenced_at(&self, node: &Name) -> Option<Timestamp> {
        self.fenced_at.get(node).copied()
    }

    /// The nodes on which devices are fenced for the claim.
    pub(crate) fn fenced_nodes(&self, claim: &Claim) -> impl Iterator<Item = &Name> + use<'_> {
        self.store.linked::<Inventory>(Link::Holds(claim.meta.key.clone())).map(|it| it.meta.name())
    }

    /// Those that we made for a claim of this name.
    pub(crate) fn resource_claims_of(
        &self,
        claim: &Key,
    ) -> impl Iterator<Item = &ResourceClaim> + use<'_> {
        self.store.linked(Link::Holds(claim.clone()))
    }

    /// The ResourceClaims to which the device is allocated.
    pub(crate) fn listing<'a, 'b>(
        &'a self,
        id: &'b DeviceId,
    ) -> impl Iterator<Item = &'a ResourceClaim> + use<'a, 'b> {
        self.store
            .linked::<ResourceClaim>(Link::InPool(id.pool_key()))
            .filter(|it| it.devices.contains(id))
    }

    /// Whether somebody else has allocated the device.
    pub(crate) fn is_foreign(&self, id: &DeviceId) -> bool {
        self.listing(id).any(|it| it.held_for.is_none())
    }

    /// The live pods past the gate that name a ResourceClaim of ours.
    pub(crate) fn pods_on(&self, resource_claim: &Key) -> impl Iterator<Item = &Pod> + use<'_> {
        self.store.linked(Link::RunsWith(resource_claim.clone()))
    }

    /// Whether a pod may be running on its devices. One that its claim has left on a failed node does not count.
    pub(crate) fn is_in_use(&self, resource_claim: &ResourceClaim) -> bool {
        let claim = resource_claim.held_for.as_ref().and_then(|id| self.claim_with(id));
        let is_abandoned = |pod: &Pod| {
            let is_down = |node: &Name| {
                self.store.named::<Node>(node).is_none_or(|it| it.down_since.is_some())
            };
            pod.meta.is_deleting
                && pod.node.as_ref().is_some_and(is_down)
                && !claim.zip(pod.consumer()).is_some_and(|(claim, id)| claim.is_attached_to(&id))
        };
        resource_claim.is_allocated
            && self.pods_on(&resource_claim.meta.key).any(|pod| !is_abandoned(pod))
    }

    /// Whether a pod may be running on the claim's devices, so that none of them can be replaced.
    pub(crate) fn has_devices_in_use(&self, claim: &Claim) -> bool {
        let own = self.get::<ResourceClaim>(&claim.resource_claim_key());
        own.is_some_and(|it| it.is_for(claim) && self.is_in_use(it))
    }

    /// The node on which the claim's `status.devices` are kept for it. A Lost claim keeps them if it may return.
    pub(crate) fn device_home<'a>(&self, claim: &'a Claim) -> Option<&'a Name> {
        let source = self.dra_source(&claim.class).filter(|_| !claim.status.devices.is_empty())?;
        let may_return = |node: &&Name| {
            let capacity = self.devices_on(node).capacity(source);
            let has_room = capacity == 0 || capacity >= claim.status.held;
            claim.status.attached.is_some() || (has_room && !self.has_lost_a_card(claim, node))
        };
        claim.home().or_else(|| claim.lost_on().filter(may_return))
    }

    /// Whether another claim got one of a Lost claim's cards while the node had too few for it. It may have the card
    /// under another name, or a partition of it.
    fn has_lost_a_card(&self, lost: &Claim, node: &Name) -> bool {
        let right = |it: &Claim| {
            (!it.is_lost(), it.status.attached.is_some(), it.status.bound_at, it.meta.uid.clone())
        };
        let may_borrow_from_it = |it: &Claim| it.status.borrowed > 0 && it.class == lost.class;
        let ahead = Vec::from_iter(
            self.held_or_lost_on(node)
                .filter(|it| !may_borrow_from_it(it) && right(it) > right(lost)),
        );
        let devices = self.devices_on(node);
        let published = |claim: &Claim| {
            let source = self.dra_source(&claim.class);
            Vec::from_iter(claim.status.devices.iter().filter_map(|it| devices.find(source?, it)))
        };
        let taken = distinct(ahead.iter().flat_map(|it| published(it)).collect());
        let kept_beside = |taken| devices.pack(published(lost).into_iter(), taken).len();
        // A card that is not published just now is known only from the two statuses.
        ahead.iter().any(|it| common_cards(it, lost) > 0) || kept_beside(&taken) < kept_beside(&[])
    }

    pub(super) fn held_or_lost_on(&self, node: &Name) -> impl Iterator<Item = &Claim> + use<'_> {
        let links = [Link::HeldOn(node.clone()), Link::LostOn(node.clone())];
        links.into_iter().flat_map(|link| self.store.linked::<Claim>(link))
    }

    /// Whether a ResourceClaim of ours serves no claim any more.
    pub(crate) fn is_surplus(&self, resource_claim: &ResourceClaim) -> bool {
        let Some(id) = &resource_claim.held_for else { return false };
        let is_needed = |claim: &Claim| {
            let is_current =
                resource_claim.is_spare() || resource_claim.meta.key == claim.resource_claim_key();
            self.booked_node(&id.key).is_some() || (is_current && self.device_home(claim).is_some())
        };
        !self.claim_with(id).is_some_and(is_needed) && !self.is_in_use(resource_claim)
    }

    /// Whether an idle claim's own ResourceClaim has the device only from a booking that was given up.
    pub(crate) fn lists_in_excess(&self, own: &ResourceClaim, node: &Name, id: &DeviceId) -> bool {
        let Some(claim) = own.held_for.as_ref().filter(|_| !own.is_spare()) else { return false };
        let mut entries =
            self.fence_of(node).iter().filter(|it| it.claim == *claim && it.id() == *id);
        !self.is_in_use(own) && !entries.any(|it| self.is_fenced_for_its_holder(node, it))
    }

    /// Whether the entry's own claim holds the device, or is being given it.
    pub(crate) fn is_fenced_for_its_holder(&self, node: &Name, entry: &Fenced) -> bool {
        self.claim_with(&entry.claim).is_some_and(|claim| {
            self.booked_node(&entry.claim.key) == Some(node)
                || (self.device_home(claim) == Some(node)
                    && claim.status.devices.iter().any(|it| it.id(&entry.driver) == entry.id()))
        })
    }

    /// Whether the entry must stay. It goes last, so that a move or a rewrite that is broken off loses nothing.
    pub(crate) fn is_fence_needed(&self, node: &Name, entry: &Fenced) -> bool {
        // The claim may have taken the entry over from one whose ResourceClaim is yet to be cleared.
        let keeps_it = |it: &ResourceClaim| {
            it.held_for.as_ref().is_some_and(|claim| *claim == entry.claim || !it.is_spare())
        };
        // A borrower's entry stays until the lender's has taken its place.
        let is_lenders = |it: &Claim| {
            self.device_home(it).is_some()
                && it.status.devices.iter().any(|card| card.is_same(&entry.card))
        };
        self.is_fenced_for_its_holder(node, entry)
            || self.held_or_lost_on(node).any(|it| it.meta.uid != entry.claim.uid && is_lenders(it))
            || self.listing(&entry.id()).any(keeps_it)
    }

    /// The devices that are not to be had on a node, leaving out those of the claims that `is_own` accepts. The
    /// cards in `on_loan` are not kept by their lender.
    pub(crate) fn taken_devices<'a>(
        &'a self,
        node: &Name,
        devices: &NodeDevices<'a>,
        is_own: impl Fn(&Claim) -> bool,
        on_loan: &[&Card],
    ) -> Vec<&'a Device> {
        let find = |claim: &Claim, card: &Card| {
            let is_given_up = !claim.is_template && on_loan.iter().any(|it| it.is_same(card));
            devices.find(self.dra_source(&claim.class).filter(|_| !is_given_up)?, card)
        };
        let mut taken = Vec::new();

        for claim in
            self.held_or_lost_on(node).filter(|it| !is_own(it) && self.device_home(it).is_some())
        {
            taken.extend(claim.status.devices.iter().filter_map(|card| find(claim, card)));
        }
        for entry in
            self.fence_of(node).iter().filter(|it| self.booked_node(&it.claim.key) == Some(node))
        {
            taken.extend(
                self.claim_with(&entry.claim)
                    .filter(|it| !is_own(it))
                    .and_then(|it| find(it, &entry.card)),
            );
        }

        let cannot_be_cleared = |it: &&ResourceClaim| {
            let Some(id) = &it.held_for else { return true };
            let claim = self.claim_with(id);
            let is_at_home = claim.is_some_and(|claim| self.device_home(claim) == Some(node));
            let is_stuck = self.write_failure_of(Kind::ResourceClaim, &it.meta.key).is_some()
                && !(is_at_home && it.is_spare());
            (is_stuck && !claim.is_some_and(&is_own))
                || (self.is_in_use(it) && !(is_at_home && claim.is_some_and(&is_own)))
        };
        let allocated =
            devices.pools().flat_map(|pool| self.store.linked(Link::InPool(pool.clone())));
        taken.extend(
            allocated
                .filter(cannot_be_cleared)
                .flat_map(|it| &it.devices)
                .filter_map(|id| devices.get(id)),
        );
        distinct(taken)
    }
}

/// A device that is counted twice would consume its counters twice.
fn distinct(mut devices: Vec<&Device>) -> Vec<&Device> {
    devices.sort_by_key(|device| (&device.driver, &device.card.pool, &device.card.device));
    devices.dedup_by(|a, b| std::ptr::eq(*a, *b));
    devices
}
