//! Finds nodes for many members at once: under one value of `sameTopologyKey`, and as evenly over the values
//! of `spreadTopologyKey` as they fit. It reads all nodes, so callers do not record it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::fit::Overlay;
use super::{Request, Topology};
use crate::ledger::Ledger;
use crate::objects::Name;

/// So many members that ask the same of a node.
#[derive(Clone)]
pub(crate) struct Batch<'a> {
    pub request: Request<'a>,
    pub count: usize,
}

/// A node, and the most members that its units could hold.
pub(super) type Candidate<'a> = (&'a Name, usize);

/// Whether a node takes one more member beside those in the overlay.
pub(super) type Takes<'a> = dyn Fn(&Request<'_>, &Name, &Overlay) -> bool + 'a;

pub(super) struct Spread<'a, 'b> {
    pub ledger: &'a Ledger,
    pub topology: &'b Topology<'a>,
    pub batches: &'b [Batch<'a>],
    /// How many other members lie under each value of `spreadTopologyKey`.
    pub counts: BTreeMap<&'a Name, usize>,
    /// Whether each of those values takes one member at most.
    pub is_strict: bool,
    /// What counts on a node before the first member is put there.
    pub taken: BTreeMap<&'a Name, Overlay>,
    pub takes: &'b Takes<'b>,
}

impl<'a> Spread<'a, '_> {
    /// The candidates under each value of `sameTopologyKey`, in the order of their first candidates.
    pub fn domains(&self, candidates: Vec<Candidate<'a>>) -> Vec<Vec<Candidate<'a>>> {
        let Some(key) = &self.topology.set.same_key else { return vec![candidates] };
        let is_allowed =
            |value: &Name| self.topology.values.as_ref().is_none_or(|it| it.contains(&value));
        let groups = self.grouped(candidates, key).into_iter();
        groups.filter(|(value, _)| value.is_some_and(is_allowed)).map(|(_, nodes)| nodes).collect()
    }

    /// A node for each member, from the first domain that takes them all.
    pub fn all(&self, domains: &[Vec<Candidate<'a>>]) -> Option<Vec<&'a Name>> {
        let wanted = self.batches.iter().map(|batch| batch.count).sum();
        let large = domains.iter().filter(|domain| room(domain) >= wanted);
        large.map(|domain| self.fill(domain)).find(|nodes| nodes.len() == wanted)
    }

    /// Nodes for as many members as one domain takes.
    pub fn most(&self, domains: &[Vec<Candidate<'a>>]) -> Vec<&'a Name> {
        let filled = domains.iter().map(|domain| self.fill(domain));
        filled.min_by_key(|nodes| Reverse(nodes.len())).unwrap_or_default()
    }

    /// Each member goes to the value that has the fewest so far, and there to the first node that takes it.
    fn fill(&self, domain: &[Candidate<'a>]) -> Vec<&'a Name> {
        let groups = match &self.topology.set.spread_key {
            Some(key) => self.grouped(domain.to_vec(), key),
            None => vec![(None, domain.to_vec())],
        };
        let before = |value: &Option<&Name>| value.and_then(|it| self.counts.get(it)).copied();
        let mut counts = Vec::from_iter(groups.iter().map(|(it, _)| before(it).unwrap_or(0)));
        let (mut taken, mut chosen) = (self.taken.clone(), Vec::new());
        for Batch { request, count } in self.batches {
            let end = chosen.len() + count;
            // Nodes without the label come last.
            let turn = |index: usize, counts: &[usize]| {
                Reverse((groups[index].0.is_none(), counts[index], index))
            };
            let mut turns = BinaryHeap::from_iter((0..groups.len()).map(|it| turn(it, &counts)));
            let mut untried = BTreeMap::new();
            while let Some(Reverse((is_unlabelled, so_far, index))) =
                turns.pop().filter(|_| chosen.len() < end)
            {
                if self.is_strict && so_far > 0 && !is_unlabelled {
                    continue;
                }
                let nodes =
                    untried.entry(index).or_insert_with(|| VecDeque::from(groups[index].1.clone()));
                let mut takes = |node| (self.takes)(request, node, taken.entry(node).or_default());
                while nodes.pop_front_if(|(node, most)| *most == 0 || !takes(*node)).is_some() {}
                let Some((node, most)) = nodes.front_mut() else { continue };
                *most -= 1;
                taken.entry(node).or_default().add(request);
                chosen.push(*node);
                counts[index] += 1;
                turns.push(turn(index, &counts));
            }
        }
        chosen
    }

    /// By the value of a label, in the order of each group's first candidate.
    fn grouped(
        &self,
        candidates: Vec<Candidate<'a>>,
        key: &Name,
    ) -> Vec<(Option<&'a Name>, Vec<Candidate<'a>>)> {
        let (mut places, mut groups) = (BTreeMap::new(), Vec::new());
        for candidate in candidates {
            let value = self.ledger.node_label(candidate.0, key);
            let place = *places.entry(value).or_insert_with(|| {
                groups.push((value, Vec::new()));
                groups.len() - 1
            });
            groups[place].1.push(candidate);
        }
        groups
    }
}

pub(super) fn room(domain: &[Candidate<'_>]) -> usize {
    domain.iter().fold(0, |sum, (_, members)| sum.saturating_add(*members))
}
