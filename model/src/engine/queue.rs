//! Who is planned next, and what wakes the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::waitlist::Waitlist;
use crate::ledger::{Ledger, Signal, Subject, Supply, Touched, Want};
use crate::objects::Name;
use crate::plan::Wakes;
use crate::policy::{Rank, Tier, rank};

/// What one subject's last plan depends on.
#[derive(Debug)]
struct Asleep {
    signals: Box<[Signal]>,
    time: Option<Timestamp>,
    /// With the rank by which it stands in their lines. Most subjects have none.
    wants: Option<Box<(Rank, Vec<Arc<Want>>)>>,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Ranked only when the next is asked for, since one event follows another.
    woken: BTreeSet<Subject>,
    ranked: BTreeSet<Rank>,
    ranks: BTreeMap<Subject, Rank>,
    asleep: BTreeMap<Arc<Subject>, Asleep>,
    /// Flat, since most signals have one reader. `None` only bounds a range.
    by_signal: BTreeSet<(Signal, Option<Arc<Subject>>)>,
    by_time: BTreeSet<(Timestamp, Arc<Subject>)>,
    waitlist: Waitlist,
    /// These three are offered to the waitlist when the next is asked for.
    grown: BTreeSet<Supply>,
    changed_nodes: BTreeSet<Name>,
    may_repack: bool,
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

    pub fn signal(&mut self, signal: Signal) {
        while let Some(entry) =
            self.by_signal.range((signal, None)..).next().filter(|it| it.0 == signal).cloned()
        {
            self.by_signal.remove(&entry);
            self.woken.extend(entry.1.as_deref().cloned());
        }
    }

    pub fn awaits(&self, subject: &Subject, signal: Signal) -> bool {
        self.asleep.get(subject).is_some_and(|asleep| asleep.signals.contains(&signal))
    }

    pub fn absorb(&mut self, touched: Touched) {
        self.woken.extend(touched.subjects);
        touched.signals.into_iter().for_each(|signal| self.signal(signal));
        self.grown.extend(touched.supplies);
        self.changed_nodes.extend(touched.nodes);
        self.may_repack |= touched.may_repack;
    }

    pub fn wake_due(&mut self, now: Timestamp) {
        while self.next_time().is_some_and(|time| time <= now) {
            self.woken
                .extend(self.by_time.pop_first().map(|(_, subject)| Subject::clone(&subject)));
        }
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(time, _)| *time)
    }

    /// The first in rank among those woken and those whose want is met.
    pub fn pop(&mut self, ledger: &Ledger) -> Option<Subject> {
        for subject in std::mem::take(&mut self.woken) {
            // Its place in a line is by the rank that it had, perhaps as another object of this name.
            self.forget(&subject);
            let new = self.rank(ledger, subject.clone());
            self.ranks.insert(subject, new.clone()).map(|old| self.ranked.remove(&old));
            self.ranked.insert(new);
        }
        std::mem::take(&mut self.grown).iter().for_each(|it| self.waitlist.offer(it, ledger));
        std::mem::take(&mut self.changed_nodes)
            .iter()
            .for_each(|it| self.waitlist.offer_node(it, ledger));
        if std::mem::take(&mut self.may_repack) {
            self.waitlist.offer_repacking(ledger);
        }
        let next = self.ranked.first().into_iter().chain(self.waitlist.first(ledger)).min()?;
        let subject = next.subject.clone();
        self.ranks.remove(&subject).map(|rank| self.ranked.remove(&rank));
        self.forget(&subject);
        Some(subject)
    }

    /// In place of whatever the subject waited for before.
    pub fn wait(&mut self, subject: Subject, wakes: Wakes, ledger: &Ledger) {
        self.forget(&subject);
        if !ledger.exists(&subject) {
            return;
        }
        let (subject, Wakes { mut reads, time }) = (Arc::new(subject), wakes);
        reads.signals.sort_unstable();
        reads.signals.dedup();
        self.by_signal.extend(reads.signals.iter().map(|it| (*it, Some(Arc::clone(&subject)))));
        self.by_time.extend(time.map(|time| (time, Arc::clone(&subject))));
        let mut wants = None;
        if !reads.wants.is_empty() {
            let rank = self.rank(ledger, Subject::clone(&subject));
            let shared =
                reads.wants.into_iter().map(|want| self.waitlist.join(want, &rank)).collect();
            wants = Some(Box::new((rank, shared)));
        }
        self.asleep
            .insert(subject, Asleep { signals: reads.signals.as_slice().into(), time, wants });
    }

    pub fn forget(&mut self, subject: &Subject) {
        let Some((subject, asleep)) = self.asleep.remove_entry(subject) else { return };
        for signal in asleep.signals {
            self.by_signal.remove(&(signal, Some(Arc::clone(&subject))));
        }
        asleep.time.map(|time| self.by_time.remove(&(time, subject)));
        if let Some((rank, wants)) = asleep.wants.as_deref() {
            wants.iter().for_each(|want| self.waitlist.leave(want, rank));
        }
    }

    fn rank(&self, ledger: &Ledger, subject: Subject) -> Rank {
        let mut rank = rank(ledger, subject);
        if self.demoted.contains(&rank.subject) {
            rank.tier = Tier::Failing;
        }
        rank
    }
}
