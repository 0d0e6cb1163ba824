//! Binds an idle claim, together with the other claims of its VirtualMachine.

use gpuclaim_api::ClaimPhase;

use super::booking::Member;
use super::{Planner, Wait};
use crate::Guard;
use crate::ledger::Link;
use crate::objects::{Claim, Kind};
use crate::placement::{Demand, Part};

impl<'a> Planner<'a> {
    /// For a claim that is Pending or Lost.
    pub(super) fn order(&mut self, claim: &'a Claim) {
        if let Err(wait) = self.rehouse(claim, None) {
            let status = if claim.is_lost() { claim.status.clone() } else { self.pending(claim) };
            let write = self.set_idle(claim, status, Some(&wait));
            self.write(write);
        }
    }

    /// Finds one node for the claim and its family, and books them there.
    pub(super) fn rehouse(&mut self, claim: &'a Claim, guard: Option<Guard>) -> Result<(), Wait> {
        let demand = self.idle_demand(claim)?;
        let family: Vec<_> = demand.parts.iter().filter_map(|part| part.claim).collect();
        let node = self.seat(&demand)?;
        let members: Vec<_> = family.iter().copied().map(Member::of).collect();
        if self.prepare(&members, &node, None) {
            for member in family.into_iter().filter(|member| member.home() != Some(&node)) {
                let write =
                    self.set_idle(member, self.held(member, &node, member.units(), None), None);
                self.write(write.map(|write| write.guarded(guard.clone())));
            }
        }
        Ok(())
    }

    /// What the claim and its family need of a node.
    pub(super) fn idle_demand(&mut self, claim: &'a Claim) -> Result<Demand<'a>, Wait> {
        let family = self.family(claim);
        let part = |claim: &&'a Claim| {
            Ok(Part {
                class: self.class_of(&claim.class)?,
                units: claim.units(),
                claim: Some(*claim),
            })
        };
        Ok(Demand {
            namespace: claim.meta.namespace().clone(),
            parts: family.iter().map(part).collect::<Result<_, Wait>>()?,
            needs: self.ledger.keeper(claim).map(|vm| &vm.needs),
            avoided: claim.home().cloned().into_iter().collect(),
            ..Demand::default()
        })
    }

    /// The claim, and the idle claims that must share its node. One that has paid for its place does not
    /// wait for one that has not.
    fn family(&mut self, claim: &'a Claim) -> Vec<&'a Claim> {
        let ledger = self.ledger;
        let mut family = vec![claim];
        let Some(vm) = ledger.keeper(claim) else { return family };
        let tied = ledger
            .facts
            .linked::<Claim>(Link::For(vm.meta.key.clone()))
            .map(|it| it.meta.key.clone());
        for key in vm.named_claims().map(|name| vm.meta.key.sibling(name)).chain(tied) {
            self.wake_on_object(Kind::Claim, &key);
            let is_kin = |other: &&Claim| {
                other.consumer().is_none()
                    && !other.is_template
                    && !other.meta.is_deleting
                    && other.status.phase != ClaimPhase::Released
                    && (other.is_charged() || !claim.is_charged())
                    && ledger.class(&other.class).is_some()
                    && ledger.keeper(other).is_some_and(|keeper| keeper.meta.key == vm.meta.key)
                    && !family.iter().any(|known| known.name() == other.name())
            };
            let kin = ledger.get::<Claim>(&key).filter(is_kin);
            family.extend(kin);
        }
        family
    }
}
