//! Moves idle claims aside when a waiter lacks only room in one place.

use std::time::Duration;

use super::booking::Goal;
use super::{Planner, Wait, Wake};
use crate::ledger::{Link, Supply};
use crate::objects::{Claim, Node, Resources};
use crate::policy;
use crate::schedule::{self, Assignment, Misfit, Request, Search};

/// How long a claim stays where it was put, so that none is moved back and forth.
pub(crate) const REST: Duration = Duration::from_hours(1);

impl<'a> Planner<'a> {
    /// Plans the moves, and keeps the room for the waiter. It is planned again when they have landed.
    pub(super) fn repack(&mut self, request: &Request<'a>, wait: &Wait) {
        let rules = &self.ledger.rules;
        if !rules.repacks || !rules.enabled || wait.misfit < Some(Misfit::Units) {
            return;
        }
        let (all, held) = (request.units(|_| true), request.held(|_| true));
        let mut is_scattered = false;
        for class in request.parts.iter().map(|part| part.class) {
            let (supply, resource) =
                (Supply::Scattered(class.name().clone()), &class.spec.resource);
            let need = all.get(resource).saturating_sub(held.get(resource)).max(1);
            is_scattered |= need <= self.ledger.room(&supply);
            self.plan.wakes.push(Wake::Supply(supply, need));
        }
        if let Some(assignment) = is_scattered.then(|| self.fewest_moves(request)).flatten() {
            self.book(&assignment, Goal::Hold(None));
        }
    }

    fn fewest_moves(&mut self, request: &Request<'a>) -> Option<Assignment<'a>> {
        let ledger = self.ledger;
        let mut best = None;
        let mut search = Search::new(ledger);
        for node in schedule::nodes_to_clear(ledger, request) {
            let missing = schedule::missing_units(ledger, request, node);
            let groups = self.movable_on(node, &missing, request);
            if let Some(displaced) = search.improve(&groups, missing) {
                best = Some(Assignment { displaced, ..Assignment::new(request, node.meta.name()) });
            }
        }
        best
    }

    /// The idle claims there that hold some of what is missing, each with the group that moves with it.
    fn movable_on(
        &mut self,
        node: &Node,
        missing: &Resources,
        waiter: &Request<'a>,
    ) -> Vec<Request<'a>> {
        let ledger = self.ledger;
        let mut groups = Vec::<Request<'_>>::new();
        for claim in ledger.store.linked::<Claim>(Link::HeldOn(node.meta.name().clone())) {
            let is_same = |other: &Claim| other.meta.key == claim.meta.key;
            let could_help = claim.consumer().is_none()
                && ledger.resource_of(&claim.class).is_some_and(|it| missing.get(it) > 0)
                && claim.status.held <= ledger.room(&Supply::OpenUnits(claim.class.clone()))
                && !groups.iter().flat_map(Request::claims).any(is_same);
            // The claims of strangers are watched through the supply, not one by one.
            let wakes = self.plan.wakes.len();
            let group = could_help.then(|| self.move_request(claim).ok()).flatten();
            let added = self.plan.wakes.split_off(wakes);
            self.plan.wakes.extend(added.into_iter().filter(|wake| matches!(wake, Wake::At(_))));
            let Some(group) = group else { continue };
            if group.claims().all(|claim| self.may_move(claim, waiter)) {
                groups.push(Request { is_repair: false, ..group });
            }
        }
        groups
    }

    fn may_move(&mut self, claim: &Claim, waiter: &Request<'_>) -> bool {
        policy::may_be_repacked(self.ledger, claim)
            && !waiter.has(claim)
            && claim.status.repacked_at.is_none_or(|time| self.has_passed(time, REST))
    }
}
