//! Who is planned next, and who waits for what.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use jiff::Timestamp;

use crate::ledger::{Ledger, Signal, Subject, Supply, Touched};
use crate::plan::Wake;
use crate::policy::{Rank, Tier, rank};

/// Scattered units may be of use to nobody, and each waiter searches to find that out. So a change is
/// offered only to the oldest of those that need the same number.
const MOST_SEARCHES: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Ranked only when the next is asked for, since one event follows another.
    woken: BTreeSet<Subject>,
    ranked: BTreeSet<Rank>,
    ranks: BTreeMap<Subject, Rank>,
    waiting: BTreeMap<Subject, (Rank, Vec<Wake>)>,
    /// Flat, since most signals have one waiter. `None` only bounds a range.
    by_signal: BTreeSet<(Signal, Option<Subject>)>,
    by_time: BTreeSet<(Timestamp, Subject)>,
    /// By supply, then by the units needed.
    by_supply: BTreeMap<Supply, BTreeMap<u64, BTreeSet<Rank>>>,
    /// Supplies that have grown, each with the last waiter that was offered it.
    offers: BTreeMap<Supply, Option<Rank>>,
    demoted: BTreeSet<Subject>,
}

impl Queue {
    pub fn wake(&mut self, subject: Subject) {
        self.woken.insert(subject);
    }

    /// Ranks the subject last, until it is restored.
    pub fn demote(&mut self, subject: Subject) {
        self.demoted.insert(subject);
    }

    pub fn restore(&mut self, subject: Subject) {
        if self.demoted.remove(&subject) {
            self.wake(subject);
        }
    }

    pub fn signal(&mut self, signal: &Signal) {
        let first = (signal.clone(), None);
        while let Some(entry) = self.by_signal.range(&first..).next().filter(|it| it.0 == *signal) {
            self.woken.extend(self.by_signal.take(&entry.clone()).and_then(|(_, subject)| subject));
        }
    }

    pub fn absorb(&mut self, touched: Touched) {
        self.woken.extend(touched.subjects);
        touched.signals.iter().for_each(|signal| self.signal(signal));
        self.offers.extend(touched.supplies.into_iter().map(|supply| (supply, None)));
    }

    pub fn wake_due(&mut self, now: Timestamp) {
        while self.next_time().is_some_and(|time| time <= now) {
            self.woken.extend(self.by_time.pop_first().map(|(_, subject)| subject));
        }
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(time, _)| *time)
    }

    /// The first in rank among those woken and those whose need an offered supply meets.
    pub fn pop(&mut self, ledger: &Ledger) -> Option<Subject> {
        for subject in std::mem::take(&mut self.woken) {
            // Its place among the waiters for a supply is by the rank that it had, perhaps as another object of this name.
            self.stop_waiting(&subject, ledger);
            let new = self.rank(ledger, subject.clone());
            self.ranks.insert(subject, new.clone()).map(|old| self.ranked.remove(&old));
            self.ranked.insert(new);
        }
        let mut next = self.ranked.first().cloned();
        self.offers.retain(|supply, last| {
            let first =
                self.by_supply.get(supply).and_then(|needs| owed(supply, needs, last, ledger));
            next = next.iter().chain(first).min().cloned();
            first.is_some()
        });
        let subject = next?.subject;
        self.ranks.remove(&subject).map(|rank| self.ranked.remove(&rank));
        self.stop_waiting(&subject, ledger);
        Some(subject)
    }

    pub fn wait(&mut self, subject: Subject, mut wakes: Vec<Wake>, ledger: &Ledger) {
        if wakes.is_empty() {
            return;
        }
        wakes.sort();
        wakes.dedup();
        wakes.shrink_to_fit();
        let rank = self.rank(ledger, subject.clone());
        for wake in wakes.iter().cloned() {
            match wake {
                Wake::Signal(signal) => self.by_signal.insert((signal, Some(subject.clone()))),
                Wake::At(time) => self.by_time.insert((time, subject.clone())),
                Wake::Supply(supply, need) => self
                    .by_supply
                    .entry(supply)
                    .or_default()
                    .entry(need)
                    .or_default()
                    .insert(rank.clone()),
            };
        }
        self.waiting.insert(subject, (rank, wakes));
    }

    fn rank(&self, ledger: &Ledger, subject: Subject) -> Rank {
        let mut rank = rank(ledger, subject);
        if self.demoted.contains(&rank.subject) {
            rank.tier = Tier::Failing;
        }
        rank
    }

    fn stop_waiting(&mut self, subject: &Subject, ledger: &Ledger) {
        let Some((rank, wakes)) = self.waiting.remove(subject) else { return };
        for wake in wakes {
            match wake {
                Wake::Signal(signal) => _ = self.by_signal.remove(&(signal, Some(subject.clone()))),
                Wake::At(time) => _ = self.by_time.remove(&(time, subject.clone())),
                Wake::Supply(supply, need) => {
                    self.pass_offer(&supply, &rank, ledger);
                    let Some(needs) = self.by_supply.get_mut(&supply) else { continue };
                    remove(needs, &need, &rank);
                    if needs.is_empty() {
                        self.by_supply.remove(&supply);
                    }
                }
            }
        }
    }

    /// Notes that the waiter has had its turn, if nobody before it is still owed one.
    fn pass_offer(&mut self, supply: &Supply, rank: &Rank, ledger: &Ledger) {
        let (Some(last), Some(needs)) = (self.offers.get_mut(supply), self.by_supply.get(supply))
        else {
            return;
        };
        if owed(supply, needs, last, ledger) == Some(rank) {
            *last = Some(rank.clone());
        }
    }
}

/// The first waiter after `last` whose need the supply meets.
fn owed<'a>(
    supply: &Supply,
    needs: &'a BTreeMap<u64, BTreeSet<Rank>>,
    last: &Option<Rank>,
    ledger: &Ledger,
) -> Option<&'a Rank> {
    let after = (last.as_ref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
    let first = |waiters: &'a BTreeSet<Rank>| match supply {
        Supply::Scattered(_) => {
            waiters.iter().take(MOST_SEARCHES).find(|waiter| Some(*waiter) > last.as_ref())
        }
        _ => waiters.range::<Rank, _>(after).next(),
    };
    needs.range(..=ledger.room(supply)).filter_map(|(_, waiters)| first(waiters)).min()
}

fn remove<K: Ord, V: Ord>(index: &mut BTreeMap<K, BTreeSet<V>>, key: &K, value: &V) {
    if index.get_mut(key).is_some_and(|values| values.remove(value) && values.is_empty()) {
        index.remove(key);
    }
}
