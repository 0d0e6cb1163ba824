//! Gives an owner the units that borrowers or a placeholder have. Its claims are attached first, which ends their offer and
//! has those pods stopped. Its own pod is kept back until the kubelet has confirmed their end.

use std::time::Duration;

use gpuclaim_api::conditions::{WAITING, WaitReason};
use jiff::Timestamp;

use super::Planner;
use super::booking::Goal;
use super::set::Set;
use crate::ledger::{Consumer, Link, Stage};
use crate::objects::{Claim, Kind, Name, Pod};
use crate::schedule::{self, Assignment, Member};
use crate::wait::Wait;

/// For how long past its grace a borrower may take to be seen to have ended.
const OVERDUE_AFTER: Duration = Duration::from_secs(3);

impl<'a> Planner<'a> {
    /// True if nothing else is to be done for the consumer now.
    pub(super) fn hand_over(&mut self, consumer: &Consumer<'a>, set: &Set<'a>) -> bool {
        let Some(preferred) = set.choices.first() else { return false };
        let claims = || preferred.iter().filter_map(|member| member.claim);
        if !claims().any(|claim| self.may_need_hand_over(claim)) {
            return false;
        }
        let (has_begun, is_complete) = (
            claims().any(|it| it.status.is_changing_hands()),
            self.is_complete(consumer, preferred),
        );
        let to = match claims().find_map(Claim::home).filter(|_| has_begun && is_complete) {
            Some(home) => {
                let at_home = Assignment::of(preferred.clone(), home);
                self.away_from_stuck_borrowers(consumer, &at_home).unwrap_or(at_home)
            }
            None => match self.choose(consumer, set) {
                Ok((to, _)) if !self.must_see_pod(consumer, &to.members, Some(&to.node)) => to,
                _ => return false,
            },
        };
        let wait = self.hand_over_wait(consumer, &to);
        // A routed pod gets its claims only at `bind`, and a borrower or a placeholder could come before that.
        let is_shared_at_home = |it: &Member<'_>| {
            it.claim.is_some_and(|it| {
                it.home() == Some(&to.node) && self.ledger.is_shared_when_idle(it)
            })
        };
        let is_at_home =
            to.members.iter().all(|it| it.claim.and_then(Claim::home) == Some(&to.node));
        let comes_first = !is_complete
            && is_at_home
            && to.members.iter().any(is_shared_at_home)
            && consumer.waiting.is_some_and(|pod| self.ledger.is_routed(pod));
        if wait.is_none() && !has_begun && !comes_first {
            return false;
        }
        // The hand-over may be for a booking that is yet undone, and a second waking would hold up the next try.
        let is_woken = matches!(self.stage(), Some(Stage::Woken(_)));
        wait.iter().filter(|_| has_begun || !is_woken).for_each(|wait| self.refuse_bind(wait));
        self.book(&to, Goal::HandOver { consumer, wait: wait.as_ref() });
        if let Some(wait) = wait.filter(|_| !self.has_writes()) {
            self.plan.intent = Default::default();
            // A placeholder is in the way of every start, and for a moment only.
            self.warn(consumer, Some(&wait).filter(|it| it.reason == WaitReason::Reclaiming));
            self.write(consumer.waiting.and_then(|pod| self.tell_pod(pod, Some(&wait))));
        }
        true
    }

    /// Another node with room, if the consumer would wait for borrowers that we cannot stop.
    fn away_from_stuck_borrowers(
        &mut self,
        consumer: &Consumer<'a>,
        at_home: &Assignment<'a>,
    ) -> Option<Assignment<'a>> {
        let ledger = self.ledger;
        let is_stuck = consumer.waiting.is_some()
            && self.has_stuck_borrower(&at_home.node)
            && schedule::must_wait_for_borrowers(ledger, consumer, at_home, &[]);
        let mut request = is_stuck.then(|| self.start_request(consumer, &at_home.members))?.ok()?;
        request.load = ledger.least_load(consumer);
        request.avoided.push(at_home.node.clone());
        schedule::assign(ledger, &request).ok()
    }

    fn has_stuck_borrower(&self, node: &Name) -> bool {
        self.ledger.borrowers_on(node).any(|it| !self.ledger.can_wake_pods(it.meta.namespace()))
    }

    /// A quick test, which most starts fail.
    fn may_need_hand_over(&self, claim: &Claim) -> bool {
        let ledger = self.ledger;
        let place =
            claim.home().zip(ledger.resource_of(&claim.class)).filter(|_| !claim.is_template);
        place.is_some_and(|(node, resource)| {
            claim.status.is_changing_hands()
                || ledger.is_shared_when_idle(claim)
                || ledger.borrowed(node, resource) > 0
                || ledger.placeholders_of(&claim.meta.key).next().is_some()
        })
    }

    /// What the consumer must wait for before it starts on the assignment.
    pub(super) fn hand_over_wait(
        &mut self,
        consumer: &Consumer<'a>,
        to: &Assignment<'_>,
    ) -> Option<Wait> {
        let ledger = self.ledger;
        let there =
            to.members.iter().filter_map(|it| it.claim).filter(|it| it.home() == Some(&to.node));
        let claims = Vec::from_iter(there.filter(|it| self.may_need_hand_over(it)));
        if claims.is_empty() {
            return None;
        }
        // One that is being created would take the units from under the pod.
        self.plan
            .relies_on
            .extend(claims.iter().filter_map(|it| Some((Kind::Pod, ledger.placeholder_key(it)?))));
        let is_unseen = |pod: &Pod| {
            pod.is_successor() && consumer.waiting.is_none_or(Pod::awaits_our_scheduler)
        };
        let is_in_the_way =
            |pod: &Pod| !pod.has_ended && pod.place() == Some(&to.node) && !is_unseen(pod);
        let ahead = self.lenders_ahead(consumer, &claims, &to.node);
        if schedule::must_wait_for_borrowers(ledger, consumer, to, &ahead) {
            Some(Wait::reclaiming(&to.node, self.has_stuck_borrower(&to.node)))
        } else {
            let mut placeholders =
                claims.iter().flat_map(|claim| ledger.placeholders_of(&claim.meta.key));
            placeholders.any(is_in_the_way).then(|| Wait::placeholder_ending(&to.node))
        }
    }

    /// The lenders on the node that began to wait for their units before this one did. If it took what their borrowers
    /// leave, they would wait through its borrowers' grace too. One whose borrowers are overdue holds up nobody.
    fn lenders_ahead(
        &mut self,
        consumer: &Consumer<'a>,
        own: &[&Claim],
        node: &Name,
    ) -> Vec<&'a Claim> {
        let ledger = self.ledger;
        let waits_since = |claim: &Claim| {
            let wait = claim
                .status
                .conditions
                .get(WAITING)
                .filter(|_| claim.status.waits_for(WaitReason::Reclaiming));
            wait?.last_transition_time
        };
        let turns =
            own.iter().filter_map(|it| waits_since(it).or(it.status.lent.map(|_| Timestamp::MAX)));
        let Some(own_turn) = turns.min().map(|since| (since, &consumer.reference.uid)) else {
            return Vec::new();
        };
        let mut is_ahead = |claim: &Claim| {
            let (turn, class) = (
                (waits_since(claim)?, &claim.status.attached.as_ref()?.uid),
                ledger.class(&claim.class)?,
            );
            Some(
                turn < own_turn
                    && !self.has_passed(turn.0, class.spec.reclaim_grace + OVERDUE_AFTER),
            )
        };
        ledger
            .store
            .linked(Link::HeldOn(node.clone()))
            .filter(|it| is_ahead(it) == Some(true))
            .collect()
    }

    /// [`Self::hand_over_wait`] for the node that holds all members, if the consumer's own plan would go there.
    pub(super) fn hand_over_at_home(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Option<Wait> {
        let claim =
            members.iter().filter_map(|it| it.claim).find(|it| self.may_need_hand_over(it))?;
        let wait =
            self.hand_over_wait(consumer, &Assignment::of(members.to_vec(), claim.home()?))?;
        if claim.status.is_changing_hands() {
            return Some(wait);
        }
        // Claims leave a node that other pods have filled, if another has room.
        let is_leaving =
            self.settle(consumer, members).is_ok_and(|(to, _)| Some(&to.node) != claim.home());
        (!is_leaving && self.may_start_at_home(consumer, members)).then_some(wait)
    }

    /// Whether all members are held on one node that suits the consumer by the rules that we know, however full it is.
    pub(super) fn may_start_at_home(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> bool {
        let Ok(mut request) = self.request(consumer, members) else { return false };
        request.avoided.clear();
        let home = request
            .common_home()
            .and_then(|home| self.ledger.store.named::<crate::objects::Node>(home));
        home.is_some_and(|node| {
            self.ledger.least_load(consumer).fits_in(&node.allocatable)
                && schedule::fit(self.ledger, &request, node.meta.name()).is_ok()
        })
    }
}
