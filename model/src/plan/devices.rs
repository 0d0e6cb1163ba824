//! Gets DRA devices allocated to a claim, in a race with the scheduler that neither can win twice:
//!
//! 1. fence the devices, after which the webhook refuses them to others (`fence.rs`);
//! 2. mark our ResourceClaim, so that its watch is known to have passed the fence;
//! 3. drain the allocations that were admitted before the fence, and may still be stored;
//! 4. look: every stage chooses the devices anew, and so leaves out one that a rival has got;
//! 5. allocate (steps 2, 3 and 5 are in `allocation.rs`).
//!
//! The claim's status is written only after that. `docs/dra.md` says why each step is needed.

use std::collections::BTreeMap;

use gpuclaim_api::conditions::WaitReason;

use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::Consumer;
use crate::objects::{Card, Claim, DraSource, Fenced, Key, Name, Node, Pod, ResourceClaim};
use crate::schedule::{self, Ask, Member};

/// A DRA claim that is to have its devices on a node.
#[derive(Clone)]
pub(super) struct Holder<'a> {
    pub claim: &'a Claim,
    pub source: &'a DraSource,
    pub units: u64,
    pub resource_claim: Key,
    pub is_attached: bool,
    /// Whether it may get devices that idle claims offer.
    pub borrows: bool,
    /// The pod that is about to pass the gate.
    pub starting: Option<&'a Pod>,
}

impl<'a> Holder<'a> {
    fn ask(&self) -> Ask<'a> {
        Ask {
            claim: Some(self.claim),
            source: self.source,
            units: self.units,
            borrows_from: self.borrows.then_some(&self.claim.class),
        }
    }
}

/// What a claim's status is to say once its devices are allocated.
pub(super) struct Grant {
    pub cards: Vec<Card>,
    pub resource_claim: Name,
}

impl<'a> Planner<'a> {
    /// `None` unless the member is a DRA claim that exists.
    pub(super) fn holder(&self, member: &Member<'_>, is_attached: bool) -> Option<Holder<'a>> {
        let source = self.ledger.dra_source(&member.class)?;
        let claim = self.ledger.get::<Claim>(&member.key)?;
        let resource_claim = claim.resource_claim_key();
        Some(Holder {
            claim,
            source,
            units: member.units,
            resource_claim,
            is_attached,
            borrows: false,
            starting: None,
        })
    }

    /// The devices go to the ResourceClaims that the consumer names, since a pod cannot change those.
    pub(super) fn holders_for(
        &self,
        consumer: &Consumer<'a>,
        members: &[Member<'_>],
    ) -> Vec<Holder<'a>> {
        let holder = |(entry, member): (usize, &Member<'_>)| {
            let resource_claim =
                member.key.sibling(consumer.device_use(entry)?.resource_claim.clone());
            Some(Holder {
                resource_claim,
                starting: consumer.waiting,
                ..self.holder(member, true)?
            })
        };
        members.iter().enumerate().filter_map(holder).collect()
    }

    /// True once all have their devices. Else the next stage is planned, or there is an obstacle.
    pub(super) fn secure<'n>(
        &mut self,
        holders: impl IntoIterator<Item = (&'n Name, Holder<'a>)>,
    ) -> bool {
        let mut is_secured = true;
        for (node, holders) in by_node(holders) {
            match self.cards_for(node, &holders) {
                Some(cards) => {
                    is_secured &= self.secure_cards(node, holders.into_iter().zip(cards).collect())
                }
                None => {
                    let message = format!(
                        "The free devices of {node} cannot be used together. This ends when others there are given back"
                    );
                    return self.hinder(Wait::new(WaitReason::Capacity, message));
                }
            }
        }
        is_secured
    }

    /// Whether [`Self::secure`] would find devices for all.
    pub(super) fn have_devices<'n>(
        &self,
        holders: impl IntoIterator<Item = (&'n Name, Holder<'a>)>,
    ) -> bool {
        by_node(holders).into_iter().all(|(node, holders)| self.cards_for(node, &holders).is_some())
    }

    fn cards_for(&self, node: &Name, holders: &[Holder<'a>]) -> Option<Vec<Vec<Card>>> {
        schedule::choose_devices(
            self.ledger,
            node,
            &Vec::from_iter(holders.iter().map(Holder::ask)),
        )
    }

    fn secure_cards(&mut self, node: &Name, granted: Vec<(Holder<'a>, Vec<Card>)>) -> bool {
        let mut is_secured = true;
        if !self.ledger.is_forecast {
            if !granted.iter().all(|(holder, _)| self.can_have_name(holder)) {
                return false;
            }
            // A lent card is fenced and allocated for its borrower.
            let unlent = |(holder, cards): &(Holder<'a>, Vec<Card>)| {
                let lent = self.ledger.lent_cards(holder.claim);
                (
                    holder.clone(),
                    Vec::from_iter(
                        cards
                            .iter()
                            .filter(|card| lent.iter().all(|it| !it.is_same(card)))
                            .cloned(),
                    ),
                )
            };
            let unlent = Vec::from_iter(granted.iter().map(unlent));
            let Some(fences) = self.fence(node, &unlent) else { return false };
            for ((holder, cards), fence) in granted.iter().zip(fences) {
                is_secured &= self.allocate_fenced(node, holder, &fence, cards.len());
            }
        }
        for (holder, cards) in granted.into_iter().filter(|_| is_secured) {
            let grant = Grant { cards, resource_claim: holder.resource_claim.name };
            self.grants.insert(holder.claim.meta.key.clone(), grant);
        }
        is_secured
    }

    fn allocate_fenced(
        &mut self,
        node: &Name,
        holder: &Holder<'a>,
        fence: &[Fenced],
        cards: usize,
    ) -> bool {
        match fence.len() < cards {
            true => self.allocate_unlent(node, holder, fence),
            false => self.allocate_all(node, holder, fence),
        }
    }

    /// Gives the booking up, and has its subject told why. Returns false.
    pub(super) fn hinder(&mut self, wait: Wait) -> bool {
        self.obstacle.get_or_insert(wait);
        false
    }

    /// Keeps the ResourceClaims and the fence of a claim as its status says, and replaces devices that have failed.
    pub(super) fn keep_devices(&mut self, key: &Key) {
        let ledger = self.ledger;
        // A booking under way does all this itself.
        if ledger.is_forecast
            || ledger.unlisted_for_dra().is_some()
            || ledger.booked_node(key).is_some()
        {
            return;
        }
        if let Some(claim) = ledger.get::<Claim>(key)
            && let Some(holder) = self.holder(&Member::of(claim), claim.status.attached.is_some())
        {
            let node = claim.home().and_then(|home| ledger.store.named::<Node>(home));
            let is_idle = !holder.is_attached && !claim.meta.is_deleting;
            if let Some(lost_on) = ledger.device_home(claim).filter(|_| claim.is_lost() && is_idle)
            {
                self.keep_while_lost(lost_on, &holder);
            }
            let own =
                ledger.get::<ResourceClaim>(&holder.resource_claim).filter(|it| it.is_for(claim));
            match (node, own) {
                (Some(node), _) if holder.is_attached || !claim.meta.is_deleting => {
                    self.renew_devices(node, holder)
                }
                (_, Some(own)) if !ledger.is_surplus(own) && !self.has_writes() => {
                    self.follow_consumer(own, &holder)
                }
                _ => {}
            }
        }
        if !self.has_writes() {
            ledger
                .resource_claims_of(key)
                .filter(|it| ledger.is_surplus(it))
                .for_each(|it| _ = self.release(it));
        }
    }

    /// Allocates the cards that are still fenced for a Lost claim, such as those that a borrower has left. Else the
    /// scheduler would propose them for other pods, and be refused, until the claim has a node again.
    fn keep_while_lost(&mut self, node: &Name, holder: &Holder<'a>) {
        let (ledger, claim) = (self.ledger, holder.claim);
        let is_left_to_it = |entry: &&Fenced| {
            entry.claim == claim.id() || !ledger.is_fenced_for_its_holder(node, entry)
        };
        let left = Vec::from_iter(ledger.fence_of(node).iter().filter(is_left_to_it));
        let cards = &claim.status.devices;
        let is_fenced = |card: &&Card| left.iter().any(|it| it.card == **card);
        let kept = Vec::from_iter(cards.iter().filter(is_fenced).cloned());
        if kept.is_empty() || !self.can_have_name(holder) {
            return;
        }
        let fence = self.fence(node, &[(holder.clone(), kept)]).and_then(|mut all| all.pop());
        if !fence.is_some_and(|fence| self.allocate_fenced(node, holder, &fence, cards.len())) {
            self.charge(&Member::of(claim), node, None);
        }
    }

    fn renew_devices(&mut self, node: &'a Node, holder: Holder<'a>) {
        let (claim, name) = (holder.claim, node.meta.name());
        let is_faulty =
            self.ledger.device_fault(claim).is_some_and(|(_, fault)| fault.is_failure());
        let chosen = match is_faulty && !self.is_past_device_grace(claim, node) {
            true => None,
            false => {
                self.cards_for(name, std::slice::from_ref(&holder)).and_then(|mut all| all.pop())
            }
        };
        let Some(cards) = chosen.or_else(|| is_faulty.then(|| claim.status.devices.clone())) else {
            return;
        };

        let is_secured = self.secure_cards(name, vec![(holder, cards)]);
        let is_changed =
            self.grants.get(&claim.meta.key).is_some_and(|it| it.cards != claim.status.devices);
        if is_changed {
            self.write(self.set_status(claim, claim.status.clone(), Waiting::AsItIs));
        }
        if is_changed || !is_secured {
            self.charge(&Member::of(claim), name, claim.status.attached.as_deref());
        }
    }

    fn is_past_device_grace(&mut self, claim: &Claim, node: &Node) -> bool {
        let history = self.ledger.history(node.meta.name());
        let since = history.and_then(|it| it.faulty_since.get(&claim.meta.uid)).copied();
        self.ledger.unlisted_for_dra().is_none() && self.is_past_grace(claim, node, since)
    }

    /// Whether an idle claim must leave its node, which has nothing to replace a failed device with.
    pub(super) fn lacks_devices(&mut self, claim: &'a Claim, node: &Node) -> bool {
        let holder = self.holder(&Member::of(claim), false);
        self.is_past_device_grace(claim, node)
            && !self.have_devices(holder.map(|it| (node.meta.name(), it)))
    }

    /// Why the consumer cannot start on these members as it was admitted, or not yet.
    pub(super) fn check_devices(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Result<(), Wait> {
        let ledger = self.ledger;
        let mut of_dra =
            members.iter().enumerate().filter(|(_, it)| ledger.dra_source(&it.class).is_some());
        let is_as_admitted = |(entry, member): (usize, &Member<'_>)| {
            consumer.device_use(entry).is_some_and(|it| it.units <= member.units)
        };
        if of_dra.clone().count() != consumer.device_uses().len()
            || !of_dra.clone().all(is_as_admitted)
        {
            let message = "Its claims were missing, larger or of another class when it was created, and its DRA devices cannot be changed. Create the pod anew, or stop and start the VM";
            return Err(Wait::new(WaitReason::ClaimTooSmall, message));
        }
        // The scheduler would start it on a device that has failed, and any member of a set will do as well.
        let faulty = of_dra.find_map(|(_, member)| {
            let claim = member.claim.filter(|claim| !consumer.takes_as_any(claim))?;
            let node = ledger.store.named::<Node>(claim.home()?).filter(|it| it.is_in_service())?;
            let (card, fault) =
                ledger.device_fault(claim).filter(|(_, fault)| fault.is_failure())?;
            (!self.is_past_device_grace(claim, node))
                .then(|| Wait::faulty_device(claim, card, fault))
        });
        faulty.map_or(Ok(()), Err)
    }
}

fn by_node<'a, 'n>(
    holders: impl IntoIterator<Item = (&'n Name, Holder<'a>)>,
) -> BTreeMap<&'n Name, Vec<Holder<'a>>> {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    holders.into_iter().for_each(|(node, holder)| by_node.entry(node).or_default().push(holder));
    by_node
}
