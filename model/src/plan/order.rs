//! Binds an idle claim, together with the other claims of its VirtualMachine.

use super::booking::Goal;
use super::gang::rules_of;
use super::{Planner, Wait};
use crate::ledger::Subject;
use crate::objects::{Claim, Name, Node, Vm};
use crate::schedule::{self, Member, Request, Topology};
use crate::{Guard, policy};

impl<'a> Planner<'a> {
    /// For a claim that is Pending or Lost.
    pub(super) fn order(&mut self, claim: &'a Claim) {
        // Else a workload that cannot start would get the units back each time that they are released.
        if claim.status.requeued_at.is_some() && self.ledger.reporting_consumer(claim).is_some() {
            return;
        }
        if let Err(mut wait) = self.book_group(claim, None) {
            // A starting consumer knows better which node will do, and makes way itself.
            if let (None, Ok(request)) =
                (self.ledger.reporting_consumer(claim), self.idle_request(claim))
            {
                let subject = Subject::Claim(claim.meta.key.clone());
                self.repack(&request, &wait);
                self.earmark(&subject, claim.ordered_at(), &request, &mut wait);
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
        guard: Option<&Guard>,
    ) -> Result<(), Wait> {
        let request = self.idle_request(claim)?;
        let mut assignment = schedule::assign(self.ledger, &request)?;
        let ledger = self.ledger;
        if let Some(set) =
            ledger.set_of(claim).filter(|set| !set.is_for_gang() && !request.has_owner())
        {
            let mut request = request.clone();
            let better = ledger.unrecorded(|| {
                self.expect_user_of(set, &mut request)
                    .then(|| schedule::choose_node(ledger, &request))
            });
            assignment.node = better.and_then(Result::ok).unwrap_or(assignment.node);
        }
        // A node that also has CPU and memory for the owner is better, but any will do.
        if request.has_owner()
            && let Ok(node) = schedule::choose_node(self.ledger, &self.with_owners_load(request))
        {
            assignment.node = node;
        }
        self.book(&assignment, Goal::Hold(guard));
        Ok(())
    }

    /// What a claim that must get a node asks of it.
    pub(super) fn idle_request(&mut self, claim: &'a Claim) -> Result<Request<'a>, Wait> {
        let mut request = self.group_request(claim)?;
        self.forget_what_cannot_be_met(&mut request);
        Ok(request)
    }

    /// What is remembered or expected of the owner counts only if some node could meet it, since the claims must go somewhere.
    pub(super) fn forget_what_cannot_be_met(&mut self, request: &mut Request<'a>) {
        let ledger = self.ledger;
        let Some(claim) = request.claims().next().filter(|_| request.has_owner()) else {
            return;
        };
        let is_met = |request: &Request<'_>| schedule::any_node_suits(ledger, request, claim);
        if !is_met(request) {
            // The VM ran on the node that is gone, so what it needs is no guess, and such a node may return.
            let is_gone = |node| ledger.store.named::<Node>(node).is_none();
            let has_run = |vm: &Vm| {
                request.remembered.iter().any(|it| it.template.as_ref() == Some(&vm.digest))
            };
            let is_sure = request.expected.is_some_and(has_run)
                && claim.status.node.as_ref().is_some_and(is_gone);
            request.remembered.clear();
            request.expected = request.expected.filter(|_| is_sure || is_met(request));
        }
    }

    /// All that the claim and its group are known to need of a node.
    pub(super) fn group_request(&mut self, claim: &'a Claim) -> Result<Request<'a>, Wait> {
        let group = self.group(claim);
        if let Some(it) = claim.membership.as_ref().filter(|_| self.ledger.set_of(claim).is_none())
        {
            return Err(Wait::no_claim_set(&it.set.name));
        }
        let uses = group.iter().filter_map(|claim| self.ledger.last_use_for(claim));
        let gang_pod = self.gang_pod_for(claim);
        let is_current = |(_, user): &(_, Name)| gang_pod.is_none_or(|pod| pod.meta.name() == user);
        Ok(Request {
            namespace: claim.meta.namespace().clone(),
            parts: schedule::parts(self.ledger, group.iter().copied().map(Member::of))?,
            needs: self.ledger.owning_vm(claim).map(|vm| &vm.needs).or(gang_pod.and_then(rules_of)),
            topologies: Vec::from_iter(Topology::of_member(self.ledger, claim)),
            remembered: uses.filter(|it| it.user.as_ref().is_some_and(is_current)).collect(),
            expected: self.ledger.owning_vm(claim),
            avoided: claim.home().cloned().into_iter().collect(),
            is_repair: claim.is_charged(),
            priority: policy::claim_priority(self.ledger, claim),
            ..Request::default()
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
            let is_member = |other: &&'a Claim| {
                other.consumer().is_none()
                    && !other.is_template
                    // A member goes where its own set allows.
                    && other.membership.is_none()
                    && claim.membership.is_none()
                    && !other.meta.is_deleting
                    && !other.is_released()
                    && (other.is_charged() || !other.is_past_expiry(now))
                    && (other.is_charged() || !claim.is_charged())
                    && ledger.class(&other.class).is_some()
                    && owning_vm(other) == owning_vm(claim)
                    && !group.iter().any(|known| known.name() == other.name())
            };
            let member = ledger.get::<Claim>(&key).filter(is_member);
            // It leaves the group when it expires.
            let expiry = member.filter(|it| !it.is_charged()).and_then(Claim::expiry);
            expiry.into_iter().for_each(|time| self.plan.wakes.at(time));
            group.extend(member);
        }
        group
    }
}
