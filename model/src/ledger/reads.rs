//! Records what a decision reads, so that it is made again when any of that changes.
//!
//! Each accessor of the ledger notes a [`Fact`], and each change announces the facts that it alters. Only a
//! search over many nodes or waiters turns this off, and it then says with a [`Want`] what it is waiting for.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Account, Ledger, Link, Want};
use crate::objects::{Key, Kind, Name};

/// A part of the ledger that can be read and changed on its own.
#[derive(Hash)]
pub(crate) enum Fact<'a> {
    Object(Kind, &'a Key),
    Linked(Kind, &'a Link),
    InNamespace(Kind, &'a Name),
    All(Kind),
    /// A class's spec. Its status changes all the time, and matters to nobody else.
    ClassSpec(&'a Name),
    Total(&'a Account),
    /// What a node has available, and what is being booked there.
    Availability(&'a Name),
    /// The same, over all nodes of a class.
    ClassNodes(&'a Name),
    History(&'a Name),
    /// By workload.
    Rejections(&'a Key),
    /// Whether writes to a claim or claim set fail.
    Unwritable(Kind, &'a Key),
    /// Whether writes to a namespace's pods fail.
    Unwakeable(&'a Name),
    /// The resource names that agents report.
    ReportedNames,
    /// Whether a plan has the object booked. For a namespace: which writes are under way there.
    Reserved(Kind, &'a Key),
}

/// A fact's hash, since each subject keeps about ten. A collision only wakes a subject in vain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Signal(u64);

impl Fact<'_> {
    pub fn signal(&self) -> Signal {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        Signal(hasher.finish())
    }

    /// A change to the rules in these kinds wakes all whom it may concern, and their statuses matter to nobody else.
    fn is_about_rules(&self) -> bool {
        matches!(
            self,
            Self::Object(kind, _) | Self::All(kind)
                if matches!(kind, Kind::Class | Kind::Budget | Kind::Tenant | Kind::KubeVirt | Kind::PriorityClass | Kind::SchedulingClass)
        )
    }
}

/// What a decision depends on.
#[derive(Debug, Default)]
pub(crate) struct Reads {
    pub signals: Vec<Signal>,
    pub wants: Vec<Want>,
}

/// Only the engine records, from one task. The atomics are there because the webhook's threads share a ledger.
#[derive(Debug, Default)]
pub(crate) struct Recorder {
    is_deciding: AtomicBool,
    is_paused: AtomicBool,
    effort: AtomicUsize,
    reads: Mutex<Reads>,
}

impl Recorder {
    pub fn note(&self, fact: Fact<'_>) {
        self.count_effort(1);
        let fact = match fact {
            Fact::Object(Kind::Class, key) => Fact::ClassSpec(&key.name),
            other => other,
        };
        if self.is_recording() && !fact.is_about_rules() {
            self.reads().signals.push(fact.signal());
        }
    }

    pub fn count_effort(&self, amount: usize) {
        if self.is_deciding.load(Relaxed) {
            self.effort.store(self.effort.load(Relaxed).saturating_add(amount), Relaxed);
        }
    }

    fn is_recording(&self) -> bool {
        self.is_deciding.load(Relaxed) && !self.is_paused.load(Relaxed)
    }

    fn reads(&self) -> MutexGuard<'_, Reads> {
        self.reads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    /// Makes a decision, and returns what it read.
    pub(crate) fn recording<T>(&self, decide: impl FnOnce() -> T) -> (T, Reads) {
        let recorder = &self.store.recorder;
        recorder.is_deciding.store(true, Relaxed);
        let decision = decide();
        recorder.is_deciding.store(false, Relaxed);
        (decision, std::mem::take(&mut recorder.reads()))
    }

    /// For a search whose reads would have it woken by every change. If it fails, it must [`Self::want`].
    pub(crate) fn unrecorded<T>(&self, search: impl FnOnce() -> T) -> T {
        let is_paused = &self.store.recorder.is_paused;
        let was_paused = is_paused.swap(true, Relaxed);
        let found = search();
        is_paused.store(was_paused, Relaxed);
        found
    }

    /// For a decision that any change to how many units any node serves may alter.
    pub(crate) fn depend_on_capacity(&self) {
        [Kind::Node, Kind::Inventory, Kind::Slice]
            .into_iter()
            .for_each(|kind| self.note(Fact::All(kind)));
    }

    /// Notes what would end a search's failure.
    pub(crate) fn want(&self, want: impl FnOnce() -> Want) {
        if self.store.recorder.is_recording() {
            let want = want();
            self.store.recorder.reads().wants.push(want);
        }
    }

    pub(super) fn note(&self, fact: Fact<'_>) {
        self.store.recorder.note(fact);
    }

    /// For work that is not a read, such as matching a workload's rules.
    pub(crate) fn count_effort(&self, amount: usize) {
        self.store.recorder.count_effort(amount);
    }

    /// The reads and rules that decisions have gone through since this was last called. It stands in for time.
    pub(crate) fn take_effort(&self) -> usize {
        self.store.recorder.effort.swap(0, Relaxed)
    }
}
