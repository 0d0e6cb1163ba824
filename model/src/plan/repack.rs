//! Moves idle claims aside when a waiter lacks only room in one place.
//!
//! Each move is one write, to units that are free already, so no claim is unheld for a moment.

mod search;

use std::time::Duration;

use self::search::{Move, Search};
use super::booking::Member;
use super::claim_status::Waiting;
use super::order::members;
use super::{Planner, Wait, Wake};
use crate::ledger::{Link, Supply};
use crate::objects::{Claim, ClaimStatus, Name, Node, Resources};
use crate::placement::{Demand, Fault};

/// How long a claim stays where it was put, so that none is moved back and forth.
pub(crate) const REST: Duration = Duration::from_hours(1);
const MOST_NODES: usize = 32;

impl<'a> Planner<'a> {
    /// Plans the moves, and keeps the room for the waiter. It is planned again when they have landed.
    pub(super) fn repack(&mut self, demand: &Demand<'a>, waiter: &[Member<'a>], wait: &Wait) {
        let rules = &self.ledger.rules;
        if !rules.repacks || !rules.enabled || wait.fault < Some(Fault::Units) {
            return;
        }
        let (all, held) = (demand.units(|_| true), demand.held(|_| true));
        let mut is_scattered = false;
        for class in demand.parts.iter().map(|part| part.class) {
            let (supply, resource) =
                (Supply::Scattered(class.name().clone()), &class.spec.resource);
            let need = all.get(resource).saturating_sub(held.get(resource)).max(1);
            is_scattered |= need <= self.ledger.room(&supply);
            self.plan.wakes.push(Wake::Supply(supply, need));
        }
        let Some((node, moves)) = is_scattered.then(|| self.fewest_moves(demand)).flatten() else {
            return;
        };
        waiter.iter().for_each(|member| self.book(member, node, false));
        for Move { group, to } in moves {
            members(&group).iter().for_each(|member| self.book(member, to, false));
            for claim in group.claims().filter(|claim| claim.home() != Some(to)) {
                let moved = self.held(claim, to, claim.status.held, None);
                let status = ClaimStatus { repacked_at: Some(self.stamp()), ..moved };
                self.write(self.set_status(claim, status, Waiting::AsItIs));
            }
        }
    }

    fn fewest_moves(&mut self, demand: &Demand<'a>) -> Option<(&'a Name, Vec<Move<'a>>)> {
        let ledger = self.ledger;
        let mut best = None;
        let mut search = Search::new(ledger);
        for node in self.nodes_to_clear(demand) {
            let missing = ledger.missing_units(demand, node);
            let groups = self.movable_on(node, &missing, demand);
            best = search.improve(&groups, missing).map(|moves| (node.meta.name(), moves)).or(best);
        }
        best
    }

    /// Those on which only idle claims may stand in the way: its own first, then the least used.
    fn nodes_to_clear(&self, demand: &Demand<'a>) -> Vec<&'a Node> {
        let (ledger, all) = (self.ledger, demand.units(|_| true));
        let own = demand.claims().flat_map(|claim| claim.home().into_iter().chain(claim.earmark()));
        let others =
            demand.parts.iter().filter(|_| demand.confined_to.is_none()).flat_map(|part| {
                let nodes = ledger
                    .class_nodes(part.class.name())
                    .into_iter()
                    .flat_map(|it| it.least_used());
                let units = all.get(&part.class.spec.resource);
                nodes.take_while(move |(_, unused)| *unused >= units).map(|(node, _)| node)
            });
        let mut nodes = Vec::<&Node>::new();
        for name in own.chain(others).filter(|name| !demand.starts_in_place(name)) {
            if nodes.len() == MOST_NODES {
                break;
            }
            let is_new = nodes.iter().all(|known| known.meta.name() != name);
            let node = ledger.filter_node(demand, name).ok().filter(|_| is_new);
            nodes.extend(node.filter(|node| ledger.fit_beside_units(demand, node).is_ok()));
        }
        nodes
    }

    /// The idle claims there that hold some of what is missing, each with the group that moves with it.
    fn movable_on(
        &mut self,
        node: &Node,
        missing: &Resources,
        waiter: &Demand<'a>,
    ) -> Vec<Demand<'a>> {
        let ledger = self.ledger;
        let mut groups = Vec::<Demand<'_>>::new();
        for claim in ledger.store.linked::<Claim>(Link::HeldOn(node.meta.name().clone())) {
            let is_same = |other: &Claim| other.meta.key == claim.meta.key;
            let could_help = claim.consumer().is_none()
                && ledger.resource_of(&claim.class).is_some_and(|it| missing.get(it) > 0)
                && claim.status.held <= ledger.room(&Supply::OpenUnits(claim.class.clone()))
                && !groups.iter().flat_map(Demand::claims).any(is_same);
            // The claims of strangers are watched through the supply, not one by one.
            let wakes = self.plan.wakes.len();
            let group = could_help.then(|| self.move_demand(claim).ok()).flatten();
            let added = self.plan.wakes.split_off(wakes);
            self.plan.wakes.extend(added.into_iter().filter(|wake| matches!(wake, Wake::At(_))));
            let Some(group) = group else { continue };
            if group.claims().all(|claim| self.may_move(claim, waiter)) {
                groups.push(Demand { is_repair: false, ..group });
            }
        }
        groups
    }

    fn may_move(&mut self, claim: &Claim, waiter: &Demand<'_>) -> bool {
        let ledger = self.ledger;
        claim.home().is_some()
            && !claim.is_template
            && !claim.meta.is_deleting
            && claim.earmark().is_none()
            && ledger.class(&claim.class).is_some_and(|class| !class.spec.stays_on_cordon)
            && !waiter.has(claim)
            && !ledger.has_unwritable_claim(claim.meta.namespace())
            && ledger.users(claim).next().is_none()
            && claim.status.repacked_at.is_none_or(|time| self.has_passed(time, REST))
    }
}
