//! Those who wait for room, in one line for each [`Want`].
//!
//! When a node or a budget changes, only the wants that it could meet are looked at. Each that it does meet
//! becomes an offer, which goes down its line by rank until the want is no longer met.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use crate::ledger::{Ledger, Supply, Want};
use crate::objects::{Name, Node};
use crate::policy::Rank;

/// Idle claims may be movable for nobody, and each waiter searches to find that out. So a change is offered
/// only to the oldest of those with the same want.
const MOST_SEARCHES: usize = 8;

#[derive(Debug, Default)]
struct Line {
    waiters: BTreeSet<Rank>,
    offer: Option<Offer>,
}

#[derive(Debug)]
struct Offer {
    /// The waiter whose turn it is.
    to: Rank,
    turns_left: usize,
    /// Those that met the want, if it is about one node.
    nodes: BTreeSet<Name>,
}

#[derive(Debug, Default)]
pub(super) struct Waitlist {
    lines: BTreeMap<Arc<Want>, Line>,
    /// The lines that have an offer, by whose turn it is.
    turns: BTreeSet<(Rank, Arc<Want>)>,
}

impl Waitlist {
    /// Returns the want as its line shares it.
    pub fn join(&mut self, want: Want, rank: &Rank) -> Arc<Want> {
        let line = self.lines.entry(Arc::new(want));
        let shared = Arc::clone(line.key());
        line.or_default().waiters.insert(rank.clone());
        shared
    }

    pub fn leave(&mut self, want: &Arc<Want>, rank: &Rank) {
        let Some(line) = self.lines.get_mut(want) else { return };
        line.waiters.remove(rank);
        if let Some(offer) = line.offer.take_if(|offer| offer.to == *rank) {
            self.turns.remove(&(offer.to, Arc::clone(want)));
            if let Some(next) = line.waiters.range(rank..).next().filter(|_| offer.turns_left > 1) {
                self.turns.insert((next.clone(), Arc::clone(want)));
                line.offer = Some(Offer {
                    to: next.clone(),
                    turns_left: offer.turns_left - 1,
                    nodes: offer.nodes,
                });
            }
        }
        if line.waiters.is_empty() {
            self.lines.remove(want);
        }
    }

    /// The best-ranked waiter that has an offer which still stands.
    pub fn first(&mut self, ledger: &Ledger) -> Option<&Rank> {
        while let Some((_, want)) = self.turns.first() {
            let line = self.lines.get_mut(want)?;
            if line.offer.as_mut().is_some_and(|offer| offer.stands(want, ledger)) {
                break;
            }
            line.offer = None;
            self.turns.pop_first();
        }
        self.turns.first().map(|(rank, _)| rank)
    }

    /// For a supply that is not about one node.
    pub fn offer(&mut self, supply: &Supply, ledger: &Ledger) {
        for want in self.wants_up_to(supply, ledger.room(supply)) {
            self.open(want, None);
        }
    }

    pub fn offer_repacking(&mut self, ledger: &Ledger) {
        let supplies = self.supplies_from(Supply::Scattered(Name::default()));
        let scattered = supplies.take_while(|it| matches!(it, Supply::Scattered(_)));
        for supply in Vec::from_iter(scattered.cloned()) {
            self.offer(&supply, ledger);
        }
    }

    pub fn offer_node(&mut self, name: &Name, ledger: &Ledger) {
        if self.lines.is_empty() {
            return;
        }
        let mut wants = self.wants_up_to(&Supply::Loss(name.clone()), 0);
        if let Some(node) = ledger.store.named::<Node>(name) {
            for own in node.labels.iter().cloned().map(Some).chain([None]) {
                for supply in self
                    .supplies_from(Supply::Node { label: own.clone(), resource: Name::default() })
                {
                    match supply {
                        Supply::Node { label, resource } if *label == own => {
                            wants.extend(self.wants_up_to(supply, ledger.left_on(node, resource)))
                        }
                        _ => break,
                    }
                }
            }
        }
        for want in wants.into_iter().filter(|want| is_met_by(want, name, ledger)) {
            self.open(want, Some(name));
        }
    }

    /// Each supply that somebody wants, in order.
    fn supplies_from(&self, first: Supply) -> impl Iterator<Item = &Supply> {
        let after = |bound| {
            self.lines.range::<Want, _>((bound, Unbounded)).next().map(|(want, _)| &want.supply)
        };
        let first = self
            .lines
            .range::<Want, _>(Want::at_least(first, 0)..)
            .next()
            .map(|(want, _)| &want.supply);
        std::iter::successors(first, move |last| {
            after(Excluded(Want::at_least((*last).clone(), u64::MAX)))
        })
    }

    fn wants_up_to(&self, supply: &Supply, amount: u64) -> Vec<Arc<Want>> {
        let wants =
            self.lines.range::<Want, _>(Want::at_least(supply.clone(), 0)..).map(|(want, _)| want);
        wants.take_while(|want| want.supply == *supply && want.amount <= amount).cloned().collect()
    }

    /// Begins again at the head of the line.
    fn open(&mut self, want: Arc<Want>, node: Option<&Name>) {
        let Some(line) = self.lines.get_mut(&want) else { return };
        let Some(first) = line.waiters.first().cloned() else { return };
        let mut nodes = BTreeSet::new();
        if let Some(old) = line.offer.take() {
            self.turns.remove(&(old.to, Arc::clone(&want)));
            nodes = old.nodes;
        }
        nodes.extend(node.cloned());
        let turns_left = if want.is_for_repacking() { MOST_SEARCHES } else { usize::MAX };
        line.offer = Some(Offer { to: first.clone(), turns_left, nodes });
        self.turns.insert((first, want));
    }
}

impl Offer {
    fn stands(&mut self, want: &Want, ledger: &Ledger) -> bool {
        if want.test.is_none() {
            return want.amount <= ledger.room(&want.supply);
        }
        while self.nodes.first().is_some_and(|node| !is_met_by(want, node, ledger)) {
            self.nodes.pop_first();
        }
        !self.nodes.is_empty()
    }
}

fn is_met_by(want: &Want, node: &Name, ledger: &Ledger) -> bool {
    let passes = want.test.as_ref().is_some_and(|test| ledger.passes(node, test));
    if matches!(want.supply, Supply::Loss(_)) { !passes } else { passes }
}
