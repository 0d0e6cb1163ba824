//! Moves idle claims aside when a waiter lacks only room in one place.

use std::time::Duration;

use super::booking::Goal;
use super::{Planner, Wait};
use crate::ledger::{Link, Supply, Want};
use crate::objects::{Claim, Node, Resources};
use crate::policy;
use crate::schedule::{self, Assignment, Misfit, Part, Request, Search};

/// How long a claim stays where it was put, so that none is moved back and forth.
pub(crate) const REST: Duration = Duration::from_hours(1);

impl<'a> Planner<'a> {
    /// Plans the moves, and keeps the room for the waiter. It is planned again when they have landed.
    pub(super) fn repack(&mut self, request: &Request<'a>, wait: &Wait) {
        let ledger = self.ledger;
        let Some(nearest) = wait.misfit.as_ref().filter(|it| **it >= Misfit::Units) else { return };
        if !ledger.rules.repacks || !ledger.rules.enabled {
            return;
        }
        let (all, held) = (request.units(|_| true), request.held(|_| true));
        let want = |part: &Part<'_>| {
            let resource = &part.class.spec.resource;
            let lacking = all.get(resource).saturating_sub(held.get(resource)).max(1);
            Want::at_least(Supply::Scattered(part.class.name().clone()), lacking)
        };
        let is_met = |want: Want| want.amount <= ledger.room(&want.supply);
        if ledger.unrecorded(|| request.parts.iter().map(want).any(is_met)) {
            let nodes = schedule::nodes_to_clear(ledger, request, nearest);
            if nodes.is_empty() {
                return;
            }
            if let Some(assignment) = ledger.unrecorded(|| self.fewest_moves(request, nodes)) {
                return self.book(&assignment, Goal::Hold(None));
            }
        }
        request.parts.iter().for_each(|part| ledger.want(|| want(part)));
    }

    fn fewest_moves(
        &mut self,
        request: &Request<'a>,
        nodes: Vec<&'a Node>,
    ) -> Option<Assignment<'a>> {
        let ledger = self.ledger;
        let mut best = None;
        let mut search = Search::new(ledger);
        for node in nodes {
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
                && claim.status.held <= ledger.most_open(&claim.class)
                && !groups.iter().flat_map(Request::claims).any(is_same);
            let Some(group) = could_help.then(|| self.move_request(claim).ok()).flatten() else {
                continue;
            };
            if group.claims().all(|claim| self.may_move(claim, waiter)) {
                groups.extend(self.keeping_spread(
                    Request { is_repair: false, ..group },
                    claim,
                    &groups,
                ));
            }
        }
        groups
    }

    /// A move for another's sake leaves a claim set no less evenly spread. So it takes one member at a time.
    fn keeping_spread(
        &self,
        mut group: Request<'a>,
        claim: &Claim,
        others: &[Request<'a>],
    ) -> Option<Request<'a>> {
        let ledger = self.ledger;
        let Some((set, key)) =
            ledger.set_of(claim).and_then(|set| Some((set, set.spread_key.as_ref()?)))
        else {
            return Some(group);
        };
        let counts = ledger.members_by_label(set, key, &claim.meta.key);
        let own = claim.home().and_then(|home| counts.get(ledger.node_label(home, key)?));
        let fuller = counts.iter().filter(|(_, count)| **count > own.copied().unwrap_or(0));
        group.avoided_labels.extend(fuller.map(|(value, _)| (key, *value)));
        (!others.iter().flat_map(Request::claims).any(|other| set.has(other))).then_some(group)
    }

    fn may_move(&mut self, claim: &Claim, waiter: &Request<'_>) -> bool {
        policy::may_be_repacked(self.ledger, claim)
            && !waiter.has(claim)
            && claim.status.repacked_at.is_none_or(|time| self.has_passed(time, REST))
    }
}
