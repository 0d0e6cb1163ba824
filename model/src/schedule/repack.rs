//! Which groups of claims to move off one node, and where to: a branch-and-bound search with a limit on its steps.

use std::cmp::Reverse;

use super::fit::{Overlay, fits_beside};
use super::{Assignment, Request};
use crate::ledger::Ledger;
use crate::objects::{Name, Resources};

/// For each node. A step is one look at a group or at a destination.
const MOST_STEPS: usize = 1000;
/// For each group, the fullest first.
const MOST_DESTINATIONS: usize = 3;

/// Claims moved, then units moved.
type Cost = (u64, u64);

struct Candidate<'a, 'b> {
    group: &'b Request<'a>,
    /// What it holds on the node to clear.
    frees: Resources,
    takes: Resources,
}

pub(crate) struct Search<'a> {
    ledger: &'a Ledger,
    /// Of the best plan on any node so far.
    least: Cost,
    steps_left: usize,
    chosen: Vec<(usize, &'a Name)>,
    best: Option<Vec<(usize, &'a Name)>>,
}

fn sum(units: &Resources) -> u64 {
    units.iter().fold(0, |sum, (_, units)| sum.saturating_add(units))
}

impl<'a> Search<'a> {
    pub fn new(ledger: &'a Ledger) -> Self {
        Self { ledger, least: (u64::MAX, u64::MAX), steps_left: 0, chosen: Vec::new(), best: None }
    }

    /// Moves that free what is missing, if there are any that cost less than all found before.
    pub fn improve(
        &mut self,
        groups: &[Request<'a>],
        missing: Resources,
    ) -> Option<Vec<Assignment<'a>>> {
        let mut candidates = Vec::from_iter(groups.iter().map(|group| Candidate {
            group,
            frees: group.held(|claim| claim.home() == group.avoided.first()),
            takes: group.units(|_| true),
        }));
        candidates.sort_by_key(|candidate| Reverse(sum(&candidate.frees)));
        self.steps_left = MOST_STEPS;
        self.descend(&candidates, 0, &missing, (0, 0));
        let to_move = |(index, to): (usize, _)| Assignment::new(candidates[index].group, to);
        self.best
            .take()
            .filter(|best| !best.is_empty())
            .map(|best| best.into_iter().map(to_move).collect())
    }

    fn descend(&mut self, all: &[Candidate<'a, '_>], from: usize, missing: &Resources, cost: Cost) {
        let lack = sum(missing);
        if lack == 0 {
            if cost < self.least {
                (self.least, self.best) = (cost, Some(self.chosen.clone()));
            }
            return;
        }
        let mut left: u64 = all[from..].iter().map(|it| sum(&it.frees)).sum();
        for (index, candidate) in all.iter().enumerate().skip(from) {
            // The rest are no larger than this one.
            let largest = sum(&candidate.frees).max(1);
            let at_best = (cost.0 + lack.div_ceil(largest), cost.1 + lack);
            if left < lack || at_best >= self.least || !self.step() {
                return;
            }
            left -= sum(&candidate.frees);
            let rest = missing
                .iter()
                .map(|(it, units)| (it.clone(), units.saturating_sub(candidate.frees.get(it))));
            let rest: Resources = rest.collect();
            let cost =
                (cost.0 + candidate.group.parts.len() as u64, cost.1 + sum(&candidate.takes));
            for node in self.destinations(all, candidate) {
                self.chosen.push((index, node));
                self.descend(all, index + 1, &rest, cost);
                self.chosen.pop();
            }
        }
    }

    fn destinations(
        &mut self,
        all: &[Candidate<'a, '_>],
        candidate: &Candidate<'a, '_>,
    ) -> Vec<&'a Name> {
        let (ledger, group) = (self.ledger, candidate.group);
        let roomy = group.parts.iter().take(1).flat_map(|part| {
            let units = candidate.takes.get(&part.class.spec.resource);
            ledger
                .class_nodes(part.class.name())
                .into_iter()
                .flat_map(move |it| it.with_room(units))
        });
        let mut found = Vec::new();
        for name in roomy {
            if found.len() == MOST_DESTINATIONS || !self.step() {
                break;
            }
            let mut overlay = Overlay::default();
            for (index, _) in self.chosen.iter().filter(|(_, to)| *to == name) {
                overlay.add(all[*index].group);
            }
            if fits_beside(ledger, group, name, overlay) {
                found.push(name);
            }
        }
        found
    }

    fn step(&mut self) -> bool {
        self.steps_left.checked_sub(1).map(|left| self.steps_left = left).is_some()
    }
}
