//! Saves up one node's units for the order that has waited longest, so that small ones cannot starve it.

use std::cmp::Reverse;

use gpuclaim_api::conditions::WaitReason;
use jiff::Timestamp;

use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::{Starving, Subject, Turn};
use crate::objects::{Claim, ClaimStatus, ConsumerRef};
use crate::schedule::{self, Misfit, Request};
use crate::wait::{topology_note, units_of_classes};

impl<'a> Planner<'a> {
    /// Adds an earmark to the wait, if it is due one. The write that tells of the wait puts it in force.
    pub(super) fn earmark(
        &mut self,
        subject: &Subject,
        since: Option<Timestamp>,
        request: &Request<'a>,
        wait: &mut Wait,
    ) {
        let (ledger, since) = (self.ledger, since.unwrap_or(self.stamp()));
        let lacks_only_units = wait.reason == WaitReason::Capacity
            && matches!(wait.misfit, Some(Misfit::Units | Misfit::Earmarked));
        // Free units on a node that is short of memory are no reason to give up the earmark on another.
        let keeps_earmark = wait.reason == WaitReason::NodeResources
            && (request.claims().filter_map(Claim::earmark))
                .any(|node| schedule::fit(ledger, request, node) == Err(Misfit::Units));
        if !(lacks_only_units || keeps_earmark) || !ledger.rules.enabled {
            return;
        }
        let turn = if request.is_repair {
            Turn::Lost(since)
        } else if self.has_passed(since, ledger.rules.starvation_after) {
            Turn::Order(Reverse(request.priority), since)
        } else {
            return;
        };
        // An earmark on such a claim would not count, and it would keep the next in turn from having one.
        let cannot_hold_one =
            |it: &Claim| it.meta.is_deleting || ledger.write_failure(&it.meta.key).is_some();
        if request.claims().any(cannot_hold_one) {
            return;
        }
        // An idle claim writes only its own status, so each of a group has the earmark of its own class.
        let own = if request.consumer.is_some() { &request.parts[..] } else { &request.parts[..1] };
        let classes = own.iter().map(|part| part.class.name().clone()).collect();
        let starving = Starving { turn, classes };
        // The others find out whether they could ever fit when their turn comes.
        if ledger.is_first_to_starve(subject, &starving) {
            let Some(node) = schedule::node_to_earmark(ledger, request) else { return };
            // Of all waiters, this one alone reads its budgets' totals: an earmark ends when they are spent.
            let purchase = schedule::purchase(ledger, request);
            let is_affordable = request.parts.iter().all(|part| part.unpaid() == 0)
                || ledger.afford(&request.namespace, &purchase).is_ok();
            let claims = || own.iter().filter_map(|part| part.claim);
            let has_one = claims().any(|claim| claim.earmark().is_some());
            let is_own = |holder: &Claim| claims().any(|own| own.meta.key == holder.meta.key);
            if is_affordable && self.may_have_earmark(subject, &starving, has_one, is_own) {
                let cause = match turn {
                    Turn::Lost(_) => {
                        format!("No node has {} free", units_of_classes(&request.units_by_class()))
                    }
                    Turn::Order(..) => "It has waited longest".into(),
                };
                wait.message = format!(
                    "{cause}, so node {node} is earmarked for it: units that come free there go to no newer order. This ends when that node, or another, has enough"
                ) + &topology_note(request.domain());
                (wait.reason, wait.earmark) = (WaitReason::Capacity, Some(node.clone()));
            }
        }
        self.plan.starving = Some(starving);
    }

    /// `is_own` tells the subject's claims, and `has_one` whether any of them has an earmark.
    pub(super) fn may_have_earmark(
        &mut self,
        subject: &Subject,
        starving: &Starving,
        has_one: bool,
        is_own: impl Fn(&Claim) -> bool,
    ) -> bool {
        let ledger = self.ledger;
        // After a restart, an older waiter may be planned later in the same step.
        if !ledger.is_starving(subject) && !has_one {
            self.plan.wakes.at(self.now);
            return false;
        }
        // A class has one earmark, so whoever has it now must give it up first.
        starving.classes.iter().flat_map(|class| ledger.earmark_holders(class)).all(is_own)
    }

    /// A consumer that has stopped waiting, as when it is being deleted, writes to its claims no more.
    pub(super) fn drop_earmark(&mut self, claim: &Claim, consumer: &ConsumerRef) -> bool {
        let ledger = self.ledger;
        let is_starting =
            || ledger.consumer(&consumer.id()).is_some_and(|it| ledger.is_starting(&it));
        if claim.earmark().is_some() && claim.status.has_other_wait() && !is_starting() {
            let status = ClaimStatus { earmarked: None, ..claim.status.clone() };
            self.write(self.set_status(claim, status, Waiting::AsItIs));
        }
        self.has_writes()
    }
}
