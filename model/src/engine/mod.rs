//! The loop without its I/O: changes in, conditional writes out.
//!
//! A plan is booked in the ledger before its writes leave, and stays booked until all of them are over.
//! Its subject is then planned again at once, so nobody slips in between two stages.

mod delay;
mod failures;
mod pending_writes;
mod queue;
mod warnings;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;

use self::delay::{Delay, writable_namespace};
use self::failures::Failures;
use self::pending_writes::{Ended, PendingWrites, Target};
use self::queue::Queue;
use self::warnings::Warnings;
use crate::ledger::{Change, Intent, Ledger, Signal, Subject, Touched};
use crate::objects::{Key, Kind};
use crate::plan::{Plan, Wake, plan, report_failure};
use crate::{Event, Outcome, Rules, Write};

const BOOKKEEPING_PERIOD: Duration = Duration::from_secs(1);

/// What the controller is to send.
#[derive(Debug, Default)]
pub struct Step {
    pub writes: Vec<Write>,
    pub events: Vec<Event>,
}

/// What a subject has booked while it waits for writes to end.
#[derive(Debug, Default)]
struct Work {
    intent: Intent,
    awaited: usize,
}

#[derive(Debug, Default)]
pub struct Engine {
    ledger: Ledger,
    queue: Queue,
    pending_writes: PendingWrites,
    failures: Failures,
    work: BTreeMap<Subject, Work>,
    /// Who waits for the write to each object.
    awaiting: BTreeMap<Target, Vec<Subject>>,
    /// Objects that some [`Work`] has booked, written or not.
    reserved: BTreeSet<Target>,
    /// Subjects that have booked something, and whose writes are all over.
    resumed: VecDeque<Subject>,
    warnings: Warnings,
    quiet_until: BTreeMap<Subject, Timestamp>,
    events: Vec<Event>,
    wakes_all: bool,
    /// Lets a test show that its checks fail without the booking.
    #[cfg(test)]
    pub(crate) skips_booking: bool,
}

impl Engine {
    pub fn new(rules: Rules) -> Self {
        Self { ledger: Ledger::new(rules), ..Self::default() }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Whether every kind has been listed. Until then nothing is decided.
    pub fn is_ready(&self) -> bool {
        self.ledger.knows(Kind::ALL)
    }

    /// Whether no write is under way.
    pub fn is_idle(&self) -> bool {
        self.work.is_empty()
    }

    pub fn observe(&mut self, change: Change, now: Timestamp) {
        let scope = match &change {
            Change::Applied(object) => Some((object.kind(), Some(object.meta().key.clone()))),
            Change::Deleted(kind, key) => Some((*kind, Some(key.clone()))),
            Change::Listed { kind, .. } | Change::Unserved(kind) => Some((*kind, None)),
            _ => None,
        };
        let touched = self.ledger.take_in(change, now);
        self.absorb(touched);
        if let Some((kind, key)) = scope {
            self.pending_writes.end_overtaken(kind, key.as_ref(), &self.ledger);
        }
    }

    pub fn finish(&mut self, id: u64, outcome: Outcome, now: Timestamp) {
        self.pending_writes.finish(id, outcome, now);
    }

    /// When [`Self::step`] has something to do even if nothing is observed or finished.
    pub fn next_time(&self) -> Option<Timestamp> {
        let times =
            [self.queue.next_time(), self.pending_writes.next_time(), self.failures.next_time()];
        times.into_iter().flatten().min()
    }

    /// Plans until nothing is left to do, or `room` writes are ready.
    pub fn step(&mut self, now: Timestamp, room: usize) -> Step {
        self.pending_writes.wake_due(now);
        self.queue.wake_due(now);
        self.collect_ended(now);
        if self.is_ready() && std::mem::take(&mut self.wakes_all) {
            self.ledger.subjects().into_iter().for_each(|subject| self.queue.wake(subject));
        }
        let mut writes = Vec::new();
        while writes.len() < room {
            if let Some(write) = self.pending_writes.next() {
                writes.push(write);
            } else if let Some((subject, previous)) = self.next_subject(now) {
                self.attend_to(subject, &previous, now);
            } else {
                break;
            }
        }
        self.events.extend(self.warnings.renew(now));
        Step { writes, events: std::mem::take(&mut self.events) }
    }

    /// Plans everything again. Unless a wake-up was missed, that changes nothing.
    pub fn wake_all(&mut self) {
        self.wakes_all = true;
    }

    fn absorb(&mut self, touched: Touched) {
        self.wakes_all |= touched.everything;
        self.queue.absorb(touched);
    }

    /// With what it had booked until now, if it is between two stages of a booking.
    fn next_subject(&mut self, now: Timestamp) -> Option<(Subject, Intent)> {
        if !self.is_ready() {
            return None;
        }
        let Some(subject) = self.resumed.pop_front() else {
            return Some((self.queue.pop(&self.ledger)?, Intent::default()));
        };
        let previous = self.unbook(&subject, now);
        Some((subject, previous))
    }

    fn attend_to(&mut self, subject: Subject, previous: &Intent, now: Timestamp) {
        if self.work.get(&subject).is_some_and(|work| work.intent != Intent::default()) {
            // It is planned again when its writes are over.
        } else if let Some(until) = self.quiet_until.get(&subject).filter(|until| **until > now) {
            self.queue.wait(subject, vec![Wake::At(*until)], &self.ledger);
        } else {
            let mut plan = plan(&self.ledger, &subject, previous, now);
            // One that is being booked keeps its turn, or the next earmark could come between two of its stages.
            if plan.starving.is_some() || plan.intent.claims.is_empty() || plan.writes.is_empty() {
                let affected = self.ledger.note_starving(&subject, plan.starving.take());
                affected.into_iter().for_each(|other| self.queue.wake(other));
            }
            self.carry_out(subject, plan, now);
        }
    }

    fn collect_ended(&mut self, now: Timestamp) {
        for Ended { write, cause } in std::mem::take(&mut self.pending_writes.ended) {
            match cause {
                Some(cause) => self.events.extend(self.failures.add(&write, cause, now)),
                None => self.failures.clear(&write),
            }
            self.queue.signal(&writable_namespace(&write.key.namespace));
            for subject in self.awaiting.remove(&write.target()).unwrap_or_default() {
                self.count_ended(subject);
            }
        }
        self.failures.forget_old(now);
        std::mem::take(&mut self.failures.recovered)
            .into_iter()
            .for_each(|it| self.queue.restore(it));
        for key in std::mem::take(&mut self.failures.changed_claims) {
            let why = self.failures.message(Kind::Claim, &key).cloned();
            let touched = self.ledger.note_unwritable(&key, why);
            self.absorb(touched);
        }
    }

    fn count_ended(&mut self, subject: Subject) {
        let Some(work) = self.work.get_mut(&subject) else { return };
        work.awaited -= 1;
        if work.awaited > 0 {
            return;
        }
        if work.intent == Intent::default() {
            // It has booked nothing, so it takes its turn like any other.
            self.work.remove(&subject);
            self.queue.wake(subject);
        } else {
            self.resumed.push_back(subject);
        }
    }

    fn carry_out(&mut self, subject: Subject, mut plan: Plan, now: Timestamp) {
        let is_retry = plan
            .writes
            .iter()
            .any(|write| self.failures.of(write).is_some_and(|it| it.message.is_some()));
        // While a booking fails, the warning about that stands.
        if let Some(warnings) = plan.warnings.take().filter(|_| !(is_retry && plan.intent.books()))
        {
            self.events.extend(self.warnings.replace(&subject, warnings));
        }
        if plan.writes.is_empty() {
            return self.queue.wait(subject, plan.wakes, &self.ledger);
        }
        match self.delay(&subject, &plan, now) {
            None => self.launch(subject, plan, now),
            Some(Delay::Writes(targets)) => {
                // A waiter keeps its place by booking what it would get. One whose writes fail does not.
                let is_failing =
                    targets.iter().any(|(kind, key)| self.failures.message(*kind, key).is_some());
                let intent = if plan.intent.books() && !is_failing {
                    plan.intent
                } else {
                    Intent::default()
                };
                self.await_writes(subject, targets, intent, plan.wakes, now);
            }
            Some(Delay::Busy(signal)) => {
                plan.wakes.push(Wake::Signal(signal));
                self.queue.wait(subject, plan.wakes, &self.ledger);
            }
            Some(Delay::Failure { until, why }) => {
                plan.wakes.push(until);
                let why = why.filter(|_| plan.intent.books());
                let mut report = why
                    .map(|why| report_failure(&self.ledger, &subject, &why, now))
                    .unwrap_or_default();
                // The object of a write that fails has had an event about that.
                for warning in report.warnings.iter_mut().flatten() {
                    warning.is_known |=
                        plan.writes.iter().any(|it| it.regarding == warning.event.regarding);
                }
                report.wakes.append(&mut plan.wakes);
                self.carry_out(subject, report, now);
            }
        }
    }

    fn launch(&mut self, subject: Subject, plan: Plan, now: Timestamp) {
        if plan.is_bookkeeping {
            self.quiet_until.retain(|_, until| *until > now);
            self.quiet_until.insert(subject.clone(), later(now, BOOKKEEPING_PERIOD));
        }
        if let Some(rejection) = plan.rejection {
            self.ledger.reject(rejection, now);
        }
        let targets = plan.writes.iter().map(Write::target).collect();
        plan.writes.into_iter().for_each(|write| self.pending_writes.add(write));
        self.await_writes(subject, targets, plan.intent, plan.wakes, now);
    }

    /// Books `intent` until the writes to `targets` are over. With nothing booked, the subject stays in the queue.
    fn await_writes(
        &mut self,
        subject: Subject,
        targets: Vec<Target>,
        intent: Intent,
        wakes: Vec<Wake>,
        now: Timestamp,
    ) {
        #[cfg(test)]
        let intent = if self.skips_booking { Intent::default() } else { intent };
        if intent == Intent::default() {
            self.queue.wait(subject.clone(), wakes, &self.ledger);
        } else {
            let touched = self.ledger.intend(&intent, now);
            self.absorb(touched);
            self.reserved.extend(booked(&intent));
        }
        let is_new = !self.work.contains_key(&subject);
        let work = self.work.entry(subject.clone()).or_default();
        work.intent = intent;
        for target in targets {
            let subjects = self.awaiting.entry(target).or_default();
            if is_new || !subjects.contains(&subject) {
                subjects.push(subject.clone());
                work.awaited += 1;
            }
        }
    }

    fn unbook(&mut self, subject: &Subject, now: Timestamp) -> Intent {
        let Some(Work { intent, .. }) = self.work.remove(subject) else { return Intent::default() };
        for (kind, key) in booked(&intent) {
            self.reserved.remove(&(kind, key.clone()));
            self.queue.signal(&writable_namespace(&key.namespace));
            self.queue.signal(&Signal::Writable(kind, key));
        }
        let touched = self.ledger.forget(&intent, now);
        self.absorb(touched);
        intent
    }
}

fn later(now: Timestamp, span: Duration) -> Timestamp {
    now.checked_add(span).unwrap_or(Timestamp::MAX)
}

fn booked(intent: &Intent) -> impl Iterator<Item = Target> {
    let claims = intent.claims.iter().map(|(key, _)| (Kind::Claim, key.clone()));
    claims.chain(intent.unprotects.clone().map(|class| (Kind::Class, Key::cluster(class))))
}
