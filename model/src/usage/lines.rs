//! The lines of one record, and how they are kept within its size.

use std::collections::BTreeMap;

use gpuclaim_api::{UsageAmounts, UsageLine};

use crate::objects::Name;

/// Stands for `now` among the days of a month.
pub(super) const NOW: u8 = 0;

/// What a line is about, with the names of [`UsageLine`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    pub class: Name,
    pub claim: Name,
    pub workload: Name,
}

/// Each with its days in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lines(BTreeMap<Item, Vec<(u8, UsageAmounts)>>);

/// Adds `more` so many times.
pub(super) fn add(sum: &mut UsageAmounts, more: UsageAmounts, times: u64) {
    let grown = |sum: u64, more: u64| sum.saturating_add(more.saturating_mul(times));
    *sum = UsageAmounts {
        held: grown(sum.held, more.held),
        in_use: grown(sum.in_use, more.in_use),
        lent: grown(sum.lent, more.lent),
        borrowed: grown(sum.borrowed, more.borrowed),
    };
}

impl Lines {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, item: &Item, day: u8, amounts: UsageAmounts, times: u64) {
        let days = self.0.entry(item.clone()).or_insert_with(|| Vec::with_capacity(1));
        let place = days.binary_search_by_key(&day, |(day, _)| *day).unwrap_or_else(|place| {
            days.insert(place, (day, UsageAmounts::default()));
            place
        });
        add(&mut days[place].1, amounts, times);
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Item, u8, UsageAmounts)> {
        self.0.iter().flat_map(|(item, days)| days.iter().map(move |(day, it)| (item, *day, *it)))
    }

    /// If they would be too long, the smallest are first added up: by workload, and then by claim too. The sum
    /// of each class and day stays.
    pub fn written(&mut self, most_bytes: usize) -> Vec<String> {
        let all =
            |lines: &Self| Vec::from_iter(lines.0.iter().map(|(item, days)| text(item, days)));
        let texts = all(self);
        let mut size: usize = texts.iter().map(String::len).sum();
        if size <= most_bytes {
            return texts;
        }
        for coarser in [Self::without_workloads, Self::without_claims] {
            let mut merges = coarser(self);
            merges.retain(|(item, into)| item != into);
            merges.sort_by_cached_key(|(item, _)| self.held(item));
            for (item, into) in merges {
                // The room that this leaves spares the next writes the same work.
                if size <= most_bytes / 4 * 3 {
                    break;
                }
                size -= self.size(&item) + self.size(&into);
                for (day, amounts) in self.0.remove(&item).unwrap_or_default() {
                    self.add(&into, day, amounts, 1);
                }
                size += self.size(&into);
            }
        }
        all(self)
    }

    /// A claim with one workload would lose its name for nothing.
    fn without_workloads(&self) -> Vec<(Item, Item)> {
        let used = Vec::from_iter(self.0.keys().filter(|item| !item.workload.is_empty()));
        let by_claim = used.chunk_by(|a, b| (&a.class, &a.claim) == (&b.class, &b.claim));
        let merged = |item: &&Item| ((*item).clone(), Item { workload: many(), ..(*item).clone() });
        by_claim.filter(|items| items.len() > 1).flatten().map(merged).collect()
    }

    fn without_claims(&self) -> Vec<(Item, Item)> {
        let merged =
            |item: &Item| Item { class: item.class.clone(), claim: many(), workload: many() };
        self.0.keys().map(|item| (item.clone(), merged(item))).collect()
    }

    fn held(&self, item: &Item) -> u64 {
        self.0.get(item).into_iter().flatten().fold(0, |sum, (_, it)| sum.saturating_add(it.held))
    }

    fn size(&self, item: &Item) -> usize {
        self.0.get(item).map_or(0, |days| text(item, days).len())
    }
}

fn many() -> Name {
    Name::shared(UsageLine::MANY)
}

fn text(item: &Item, days: &[(u8, UsageAmounts)]) -> String {
    let (now, days) = match days {
        [(NOW, now), days @ ..] => (*now, days),
        days => (UsageAmounts::default(), days),
    };
    let [class, claim, workload] = [&item.class, &item.claim, &item.workload].map(Name::to_string);
    UsageLine { class, claim, workload, now, days: days.into() }.to_string()
}
