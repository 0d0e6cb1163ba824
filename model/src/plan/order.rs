//! Binds an idle claim, together with the other claims of its VirtualMachine.

use super::booking::Member;
use super::{Planner, Wait};
use crate::Guard;
use crate::ledger::{Signal, Subject};
use crate::objects::{Claim, ClaimStatus, Kind, Name};
use crate::placement::{Demand, Part};

impl<'a> Planner<'a> {
    /// For a claim that is Pending or Lost.
    pub(super) fn order(&mut self, claim: &'a Claim) {
        // Else a workload that cannot start would get the units back each time that they are released.
        if let Some(reporting_consumer) =
            claim.status.requeued_at.and_then(|_| self.ledger.reporting_consumer(claim))
        {
            return self.wake_on(Signal::Consumer(reporting_consumer));
        }
        if let Err(mut wait) = self.book_group(claim, None) {
            // A starting consumer knows better which node will do, and makes way itself.
            if let (None, Ok(demand)) =
                (self.ledger.reporting_consumer(claim), self.idle_demand(claim))
            {
                let subject = Subject::Claim(claim.meta.key.clone());
                self.repack(&demand, &members(&demand), &wait);
                self.earmark(&subject, claim.ordered_at(), &demand, &mut wait);
            }
            let status = if claim.is_lost() { claim.status.clone() } else { self.pending(claim) };
            let write = self.set_idle(claim, status, Some(&wait));
            self.write(write);
        }
    }

    /// Finds one node for the claim and its group, and books them there.
    pub(super) fn book_group(
        &mut self,
        claim: &'a Claim,
        guard: Option<Guard>,
    ) -> Result<(), Wait> {
        let demand = self.idle_demand(claim)?;
        let mut node = self.assign(&demand)?;
        if demand.has_owner() {
            node = self.ledger.place(&self.with_owners_load(demand.clone())).unwrap_or(node);
        }
        self.book_idle(&demand, &node, guard);
        Ok(())
    }

    /// Books claims that no consumer is about to start on.
    pub(super) fn book_idle(&mut self, demand: &Demand<'a>, node: &Name, guard: Option<Guard>) {
        let members = members(demand);
        if !self.prepare(&members, node, None) {
            return;
        }
        for member in members {
            let is_changed =
                |it: &&Claim| it.home() != Some(node) || it.status.held != member.units;
            let Some(claim) = member.claim.filter(is_changed) else { continue };
            let status =
                ClaimStatus { earmarked: None, ..self.held(claim, node, member.units, None) };
            let write = self.set_idle(claim, status, None);
            self.write(write.map(|write| write.guarded(guard.clone())));
        }
    }

    /// What a claim that must get a node asks of it.
    pub(super) fn idle_demand(&mut self, claim: &'a Claim) -> Result<Demand<'a>, Wait> {
        let mut demand = self.group_demand(claim)?;
        self.forget_what_cannot_be_met(&mut demand);
        Ok(demand)
    }

    /// What is remembered or expected of the owner counts only if some node could meet it, since the claims must go somewhere.
    pub(super) fn forget_what_cannot_be_met(&mut self, demand: &mut Demand<'a>) {
        let ledger = self.ledger;
        let Some(claim) = demand.claims().next().filter(|_| demand.has_owner()) else {
            return;
        };
        self.wake_on(Signal::Nodes(claim.class.clone()));
        self.wake_on_volumes(demand);
        let Some(class_nodes) = ledger.class_nodes(&claim.class) else { return };
        // Its own node is the likeliest to do.
        let own = claim.status.node.iter().filter(|node| class_nodes.has(node));
        let nodes = own.chain(class_nodes.nodes()).filter_map(|it| ledger.store.named(it));
        let is_met =
            |demand: &Demand<'_>| nodes.clone().any(|node| ledger.suits_owner(demand, node));
        if !is_met(demand) {
            demand.remembered.clear();
            demand.expected = demand.expected.filter(|_| is_met(demand));
        }
    }

    /// All that the claim and its group are known to need of a node.
    pub(super) fn group_demand(&mut self, claim: &'a Claim) -> Result<Demand<'a>, Wait> {
        let group = self.group(claim);
        let part = |claim: &&'a Claim| {
            Ok(Part {
                class: self.class_of(&claim.class)?,
                units: claim.units(),
                claim: Some(*claim),
            })
        };
        let uses = group.iter().filter_map(|claim| claim.status.last_use.as_deref());
        Ok(Demand {
            namespace: claim.meta.namespace().clone(),
            parts: group.iter().map(part).collect::<Result<_, Wait>>()?,
            needs: self.ledger.owning_vm(claim).map(|vm| &vm.needs),
            remembered: uses.filter(|it| it.user.is_some()).collect(),
            expected: self.ledger.owning_vm(claim),
            avoided: claim.home().cloned().into_iter().collect(),
            is_repair: claim.is_charged(),
            ..Demand::default()
        })
    }

    /// The claim, and the idle claims that must share its node: those of its VM, or else of its last pod.
    /// A claim that is already charged to a budget is placed without its Pending siblings.
    fn group(&mut self, claim: &'a Claim) -> Vec<&'a Claim> {
        let (ledger, now) = (self.ledger, self.now);
        let mut group = vec![claim];
        let owning_vm = |claim| ledger.owning_vm(claim).map(|vm| &vm.meta.key);
        let siblings: Vec<_> = match ledger.owning_vm(claim) {
            Some(vm) => ledger.claims_of_vm(vm).collect(),
            None => ledger.used_with(claim).map(|it| it.meta.key.clone()).collect(),
        };
        for key in siblings {
            self.wake_on_object(Kind::Claim, &key);
            let is_member = |other: &&'a Claim| {
                other.consumer().is_none()
                    && !other.is_template
                    && !other.meta.is_deleting
                    && !other.is_released()
                    && (other.is_charged() || !other.is_past_expiry(now))
                    && (other.is_charged() || !claim.is_charged())
                    && ledger.class(&other.class).is_some()
                    && owning_vm(other) == owning_vm(claim)
                    && !group.iter().any(|known| known.name() == other.name())
            };
            let member = ledger.get::<Claim>(&key).filter(is_member);
            group.extend(member);
        }
        group
    }
}

pub(super) fn members<'a>(demand: &Demand<'a>) -> Vec<Member<'a>> {
    let member = |part: &Part<'a>| Some(Member { units: part.units, ..Member::of(part.claim?) });
    demand.parts.iter().filter_map(member).collect()
}
