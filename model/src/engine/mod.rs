//! The loop without its I/O: changes in, conditional writes out.
//!
//! A plan is booked in the ledger before its writes leave, and stays booked until a watch has shown what
//! became of all of them. Its subject is then planned again at once, so nobody slips in between two stages.

mod flights;
mod queue;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;

use self::flights::{Flights, Target};
use self::queue::Queue;
use crate::ledger::{Change, Intent, Ledger, Signal, Subject, Touched};
use crate::objects::{Key, Kind, Name};
use crate::plan::{Plan, Wake, Warning, plan};
use crate::{Event, Outcome, Rules, Write};

const BOOKKEEPING_PERIOD: Duration = Duration::from_secs(1);

/// What the controller is to send.
#[derive(Debug, Default)]
pub struct Step {
    pub writes: Vec<Write>,
    pub events: Vec<Event>,
}

/// A plan whose writes are under way.
#[derive(Debug)]
struct Work {
    intent: Intent,
    flying: usize,
}

#[derive(Debug, Default)]
pub struct Engine {
    ledger: Ledger,
    queue: Queue,
    flights: Flights,
    work: BTreeMap<Subject, Work>,
    /// Objects that some [`Work`] has booked, written or not.
    reserved: BTreeSet<Target>,
    /// Subjects whose writes have all landed.
    resumed: VecDeque<Subject>,
    warned: BTreeMap<Subject, BTreeSet<Name>>,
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
            Change::Listed { kind, .. } => Some((*kind, None)),
            _ => None,
        };
        let touched = self.ledger.take_in(change, now);
        self.absorb(touched);
        if let Some((kind, key)) = scope {
            self.flights.seal(kind, key.as_ref(), &self.ledger);
        }
    }

    pub fn finish(&mut self, id: u64, outcome: Outcome, now: Timestamp) {
        self.events.extend(self.flights.finish(id, outcome, now));
    }

    /// When [`Self::step`] has something to do even if nothing is observed or finished.
    pub fn next_time(&self) -> Option<Timestamp> {
        self.queue.next_time().into_iter().chain(self.flights.next_time()).min()
    }

    /// Plans until nothing is left to do, or about `room` writes are ready.
    pub fn step(&mut self, now: Timestamp, room: usize) -> Step {
        let mut writes = self.flights.due(now);
        self.queue.wake_due(now);
        self.collect_landed();
        if self.is_ready() && std::mem::take(&mut self.wakes_all) {
            self.ledger.subjects().into_iter().for_each(|subject| self.queue.wake(subject));
        }
        while self.is_ready() && writes.len() < room {
            let subject = if let Some(subject) = self.resumed.pop_front() {
                self.unbook(&subject, now);
                subject
            } else if let Some(subject) = self.queue.pop(&self.ledger) {
                subject
            } else {
                break;
            };
            if self.work.contains_key(&subject) {
                // It is planned again when its writes have landed.
            } else if let Some(until) = self.quiet_until.get(&subject).filter(|until| **until > now)
            {
                self.queue.wait(subject, vec![Wake::At(*until)], &self.ledger);
            } else {
                let plan = plan(&self.ledger, &subject, now);
                self.carry_out(subject, plan, now, &mut writes);
            }
        }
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

    fn collect_landed(&mut self) {
        for ((kind, key), subject) in std::mem::take(&mut self.flights.landed) {
            self.queue.signal(&Signal::Writable(kind, key));
            let Some(work) = self.work.get_mut(&subject) else { continue };
            work.flying -= 1;
            if work.flying > 0 {
                continue;
            }
            if work.intent == Intent::default() {
                // It has booked nothing, so it takes its turn like any other.
                self.work.remove(&subject);
                self.queue.wake(subject);
            } else {
                self.resumed.push_back(subject);
            }
        }
    }

    fn unbook(&mut self, subject: &Subject, now: Timestamp) {
        let Some(Work { intent, .. }) = self.work.remove(subject) else { return };
        for (kind, key) in booked(&intent) {
            self.reserved.remove(&(kind, key.clone()));
            self.queue.signal(&Signal::Writable(kind, key));
        }
        let touched = self.ledger.forget(&intent, now);
        self.absorb(touched);
    }

    fn carry_out(
        &mut self,
        subject: Subject,
        mut plan: Plan,
        now: Timestamp,
        writes: &mut Vec<Write>,
    ) {
        if let Some(warnings) = plan.warnings.take() {
            self.warn(&subject, warnings);
        }
        // One that is being booked keeps its turn, or the next earmark could come between two of its stages.
        if plan.starving.is_some() || plan.intent.claims.is_empty() || plan.writes.is_empty() {
            let affected = self.ledger.note_starving(&subject, plan.starving.take());
            affected.into_iter().for_each(|other| self.queue.wake(other));
        }
        let delay = self.delay(&plan, now);
        if plan.writes.is_empty() || delay.is_some() {
            plan.wakes.extend(delay);
            return self.queue.wait(subject, plan.wakes, &self.ledger);
        }
        if plan.is_bookkeeping {
            self.quiet_until.retain(|_, until| *until > now);
            self.quiet_until
                .extend(now.checked_add(BOOKKEEPING_PERIOD).map(|until| (subject.clone(), until)));
        }
        if let Some(rejection) = plan.rejection {
            self.ledger.reject(rejection, now);
        }
        #[cfg(test)]
        if self.skips_booking {
            plan.intent = Intent::default();
        }
        let touched = self.ledger.intend(&plan.intent, now);
        self.absorb(touched);
        self.reserved.extend(booked(&plan.intent));
        self.work.insert(subject.clone(), Work { intent: plan.intent, flying: plan.writes.len() });
        writes.extend(plan.writes.into_iter().map(|write| self.flights.launch(write, &subject)));
    }

    /// What the plan must wait for, if one of its objects cannot be written now.
    fn delay(&self, plan: &Plan, now: Timestamp) -> Option<Wake> {
        let written = || plan.writes.iter().map(|write| (write.kind, write.key.clone()));
        let is_busy =
            |target: &Target| self.flights.is_flying(target) || self.reserved.contains(target);
        let mut targets = written().chain(booked(&plan.intent)).filter(|_| !plan.writes.is_empty());
        if let Some((kind, key)) = targets.find(is_busy) {
            return Some(Wake::Signal(Signal::Writable(kind, key)));
        }
        written().filter_map(|target| self.flights.cools_until(&target, now)).max().map(Wake::At)
    }

    fn warn(&mut self, subject: &Subject, warnings: Vec<Warning>) {
        let old = self.warned.remove(subject).unwrap_or_default();
        let topics: BTreeSet<_> = warnings.iter().map(|warning| warning.topic.clone()).collect();
        let new = warnings
            .into_iter()
            .filter(|warning| !warning.is_known && !old.contains(&warning.topic));
        self.events.extend(new.map(|warning| warning.event));
        if !topics.is_empty() {
            self.warned.insert(subject.clone(), topics);
        }
    }
}

fn booked(intent: &Intent) -> impl Iterator<Item = Target> {
    let claims = intent.claims.iter().map(|(key, _)| (Kind::Claim, key.clone()));
    claims.chain(intent.unprotects.clone().map(|class| (Kind::Class, Key::cluster(class))))
}
