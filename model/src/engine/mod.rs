//! The loop without its I/O: changes in, conditional writes out.
//!
//! ```text
//! observe → ledger → queue → plan → delay? → pending_writes → step ⇢ API server ⇢ finish, observe
//! ```
//!
//! A plan is booked in the ledger before its writes leave, and stays booked until all of them are over.
//! Its subject is then planned again at once, so nobody slips in between two stages.

mod calls;
mod delay;
mod failures;
mod pending_writes;
mod queue;
mod waitlist;
mod warnings;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;

use self::calls::Calls;
use self::delay::{Delay, writable_namespace};
use self::failures::Failures;
use self::pending_writes::{Ended, PendingWrites, Target};
use self::queue::Queue;
use self::warnings::Warnings;
use crate::extender::Answer;
use crate::ledger::{Change, Fact, Intent, Ledger, Subject, Touched};
use crate::objects::{Key, Kind};
use crate::plan::{Plan, Wakes, plan, report_failure};
use crate::{Event, Outcome, Purpose, Rules, Write};

const BOOKKEEPING_PERIOD: Duration = Duration::from_secs(1);
/// A step ends after the plan that takes it past so many reads of the ledger, which is some milliseconds.
const MOST_EFFORT: usize = 100_000;
/// What a plan costs beside its reads.
const EFFORT_OF_A_PLAN: usize = 100;

/// What the controller is to send.
#[derive(Debug, Default)]
pub struct Step {
    pub writes: Vec<Write>,
    pub events: Vec<Event>,
    /// By the ids that [`Engine::ask`] was given.
    pub answers: Vec<(u64, Answer)>,
    /// Whether it ended only to let its caller take in changes and send writes. The next is due at once.
    pub is_cut_short: bool,
    /// The reads and rules that its plans went through.
    pub effort: usize,
    /// The writes that only [`Engine::replan`] has found, each of which is a wake-up that was missed.
    pub missed: Vec<(Purpose, Key)>,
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
    calls: Calls,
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
    /// Those that the replan has yet to come to.
    to_replan: BTreeSet<Subject>,
    cut_short_at: Option<Timestamp>,
    /// Lets a test show that its checks fail without the booking.
    #[cfg(test)]
    pub(crate) skips_booking: bool,
    /// Lets a test show that the replan finds missed wake-ups.
    #[cfg(test)]
    pub(crate) skips_offers: bool,
}

impl Engine {
    pub fn new(rules: Rules) -> Self {
        Self { ledger: Ledger::new(rules), ..Self::default() }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn begin_forecast(&mut self) {
        self.ledger.is_forecast = true;
    }

    /// Whether every kind has been listed. Until then nothing is decided.
    pub fn is_ready(&self) -> bool {
        self.ledger.knows(Kind::ALL)
    }

    /// Plans until nothing is left to do, however long that takes.
    pub fn step_to_rest(&mut self, now: Timestamp) -> Vec<Write> {
        let mut writes = Vec::new();
        loop {
            let step = self.step(now, usize::MAX);
            writes.extend(step.writes);
            if !step.is_cut_short {
                return writes;
            }
        }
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
        let times = [
            self.queue.next_time(),
            self.pending_writes.next_time(),
            self.failures.next_time(),
            self.calls.next_time(),
            self.cut_short_at,
        ];
        times.into_iter().flatten().min()
    }

    /// Plans until nothing is left to do, `room` writes are ready, or the step has been long enough.
    pub fn step(&mut self, now: Timestamp, room: usize) -> Step {
        self.pending_writes.wake_due(now);
        self.queue.wake_due(now);
        self.collect_ended(now);
        if self.is_ready() && std::mem::take(&mut self.wakes_all) {
            self.ledger.subjects().into_iter().for_each(|subject| self.queue.wake(subject));
        }
        let mut step = Step::default();
        while step.writes.len() < room {
            if let Some(write) = self.pending_writes.next() {
                step.writes.push(write);
                continue;
            }
            if step.effort >= MOST_EFFORT {
                step.is_cut_short = true;
                break;
            }
            if let Some((subject, previous)) = self.next_subject(now) {
                self.attend_to(subject, &previous, now);
            } else if self.answer_calls(&mut step.answers, true, now) {
                // Those that it woke come next.
            } else if let Some(subject) = self.next_to_replan(now) {
                step.missed.extend(self.plan_again(subject, now));
            } else {
                break;
            }
            step.effort += EFFORT_OF_A_PLAN + self.ledger.take_effort();
        }
        if step.is_cut_short || step.writes.len() >= room {
            step.is_cut_short |= self.answer_calls(&mut step.answers, false, now);
        }
        self.cut_short_at = step.is_cut_short.then_some(now);
        self.events.extend(self.warnings.renew(now));
        Step { events: std::mem::take(&mut self.events), ..step }
    }

    /// Has the next steps plan everything again, whenever they have nothing else to do. Unless a wake-up was
    /// missed, that only brings some reasons for waiting up to date.
    /// False if the last replan is still under way, or nothing can be decided yet.
    pub fn replan(&mut self) -> bool {
        let begins = self.is_ready() && self.to_replan.is_empty();
        if begins {
            self.to_replan = self.ledger.subjects();
        }
        begins
    }

    /// None while a subject is due in the next step, since its writes are not missed.
    fn next_to_replan(&mut self, now: Timestamp) -> Option<Subject> {
        let is_any_due = self.queue.next_time().is_some_and(|time| time <= now);
        if is_any_due { None } else { self.to_replan.pop_first() }
    }

    /// Returns the writes that a wake-up should have led to.
    fn plan_again(&mut self, subject: Subject, now: Timestamp) -> Vec<(Purpose, Key)> {
        // One that waits for a booking, its own or another's, or pauses after a failure, is planned when that ends.
        let awaits =
            |(kind, key): &Target| self.queue.awaits(&subject, Fact::Reserved(*kind, key).signal());
        if !self.work.contains_key(&subject)
            && !self.reserved.iter().any(awaits)
            && !self.failures.is_paused(&subject, now)
        {
            self.queue.forget(&subject);
            self.attend_to(subject, &Intent::default(), now);
        }
        let found = self.pending_writes.unsent().filter(|write| write.purpose != Purpose::Reword);
        found.map(|write| (write.purpose, write.key.clone())).collect()
    }

    fn absorb(&mut self, touched: Touched) {
        #[cfg(test)]
        let touched =
            if self.skips_offers { Touched { nodes: BTreeSet::new(), ..touched } } else { touched };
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

    fn is_booking(&self, subject: &Subject) -> bool {
        self.work.get(subject).is_some_and(|work| work.intent != Intent::default())
    }

    fn attend_to(&mut self, subject: Subject, previous: &Intent, now: Timestamp) {
        if let Subject::Consumer(id) = &subject {
            self.calls.wake_binds(id);
        }
        if self.is_booking(&subject) {
            // It is planned again when its writes are over.
        } else if let Some(until) = self.quiet_until.get(&subject).filter(|until| **until > now) {
            let wakes = Wakes { time: Some(*until), ..Wakes::default() };
            self.queue.wait(subject, wakes, &self.ledger);
        } else {
            let mut plan = plan(&self.ledger, &subject, previous, now);
            // One that is being booked keeps its turn, or the next earmark could come between two of its stages.
            if plan.starving.is_some() || plan.intent.claims.is_empty() || plan.writes.is_empty() {
                let affected = self.ledger.note_starving(&subject, plan.starving.take());
                affected.into_iter().for_each(|other| self.queue.wake(other));
            }
            if let Some(rejection) = plan.rejection.take() {
                let touched = self.ledger.reject(rejection, now);
                self.absorb(touched);
            }
            if let Subject::Consumer(id) = &subject {
                if let (Some(attempt), Some(why)) = (&plan.attempt, &plan.refused_bind) {
                    self.calls.refuse_bind(attempt, why);
                }
                self.ledger.set_attempt(id, plan.attempt.take());
                let touched = self.ledger.set_first_call(id, plan.first_call.take(), now);
                self.absorb(touched);
            }
            self.carry_out(subject, plan, now);
        }
    }

    fn collect_ended(&mut self, now: Timestamp) {
        for Ended { write, cause } in std::mem::take(&mut self.pending_writes.ended) {
            match cause {
                // The booking keeps its fence and tries again, since a drain also ends with time.
                _ if write.purpose == Purpose::Drain => {}
                Some(cause) => self.events.extend(self.failures.add(&write, cause, now)),
                None => self.failures.clear(&write),
            }
            self.queue.signal(writable_namespace(&write.key.namespace));
            for subject in self.awaiting.remove(&write.target()).unwrap_or_default() {
                self.count_ended(subject);
            }
        }
        for namespace in self.failures.forget_old(now) {
            self.queue.signal(writable_namespace(&namespace));
        }
        std::mem::take(&mut self.failures.recovered)
            .into_iter()
            .for_each(|it| self.queue.restore(it));
        for target in std::mem::take(&mut self.failures.changed_claims) {
            let why = self.failures.message(target.0, &target.1).cloned();
            let touched = self.ledger.note_unwritable(&target, why, now);
            self.absorb(touched);
        }
        for namespace in std::mem::take(&mut self.failures.changed_namespaces) {
            let can_wake = self.failures.can_write_pods(&namespace);
            let touched = self.ledger.note_can_wake_pods(namespace, can_wake);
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
        let is_failing = is_retry && plan.intent.books();
        // A claim that another plan is booking counts against its own pod until that is stored.
        let is_premature = plan.writes.iter().any(|write| self.reserved.contains(&write.target()));
        if let Some(warnings) = plan.warnings.take().filter(|_| !is_failing && !is_premature) {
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
                plan.wakes.reads.signals.push(signal);
                self.queue.wait(subject, plan.wakes, &self.ledger);
            }
            Some(Delay::Failure { until, why }) => {
                plan.wakes.extend(until);
                let why = why.filter(|_| plan.intent.books());
                let mut report = why
                    .map(|why| report_failure(&self.ledger, &subject, &why, now))
                    .unwrap_or_default();
                // The object of a write that fails has had an event about that.
                for warning in report.warnings.iter_mut().flatten() {
                    warning.is_known |=
                        plan.writes.iter().any(|it| it.regarding == warning.event.regarding);
                }
                report.wakes.extend(plan.wakes);
                self.carry_out(subject, report, now);
            }
        }
    }

    fn launch(&mut self, subject: Subject, plan: Plan, now: Timestamp) {
        if plan.is_bookkeeping {
            self.quiet_until.retain(|_, until| *until > now);
            self.quiet_until.insert(subject.clone(), later(now, BOOKKEEPING_PERIOD));
        }

        let targets = plan.writes.iter().map(Write::target).collect();
        plan.writes.into_iter().for_each(|write| self.pending_writes.add(write, now));
        self.await_writes(subject, targets, plan.intent, plan.wakes, now);
    }

    /// Books `intent` until the writes to `targets` are over. With nothing booked, the subject stays in the queue.
    fn await_writes(
        &mut self,
        subject: Subject,
        targets: Vec<Target>,
        intent: Intent,
        wakes: Wakes,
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
            self.queue.signal(writable_namespace(&key.namespace));
            self.queue.signal(Fact::Reserved(kind, &key).signal());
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
