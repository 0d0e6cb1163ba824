//! Writes from the moment they are planned until a watch shows what became of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::ledger::{Ledger, Subject};
use crate::objects::{Key, Kind};
use crate::{Event, Outcome, Write};

pub(super) type Target = (Kind, Key);

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A created object can be deleted again before any watch shows it.
const CREATION_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Flight {
    write: Write,
    subject: Subject,
    /// How often its outcome was unknown. Such an attempt can still be stored at any time.
    doubts: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    Resend,
    GiveUp,
}

/// An object whose writes fail is left alone for a while.
#[derive(Debug)]
struct Cooling {
    until: Timestamp,
    failures: u32,
    was_refused: bool,
}

#[derive(Debug, Default)]
pub(super) struct Flights {
    flights: BTreeMap<Target, Flight>,
    targets: BTreeMap<u64, Target>,
    alarms: BTreeSet<(Timestamp, u64, Alarm)>,
    cooling: BTreeMap<Target, Cooling>,
    last_id: u64,
    /// Those that have ended since this was last emptied.
    pub landed: Vec<(Target, Subject)>,
}

/// Doubles with each failure, and is spread by `salt` so that writes that failed together do not return together.
fn pause(failures: u32, salt: u64) -> Duration {
    let full = FIRST_PAUSE.saturating_mul(1 << failures.min(16)).min(LONGEST_PAUSE);
    let spread = u32::try_from(salt.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56).unwrap_or(0);
    full / 2 + full / 512 * spread
}

fn later(now: Timestamp, span: Duration) -> Timestamp {
    now.checked_add(span).unwrap_or(Timestamp::MAX)
}

impl Flights {
    pub fn is_flying(&self, target: &Target) -> bool {
        self.flights.contains_key(target)
    }

    pub fn cools_until(&self, target: &Target, now: Timestamp) -> Option<Timestamp> {
        self.cooling.get(target).map(|cooling| cooling.until).filter(|until| *until > now)
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(time, ..)| *time)
    }

    pub fn launch(&mut self, mut write: Write, subject: &Subject) -> Write {
        self.last_id += 1;
        write.id = self.last_id;
        let target = (write.kind, write.key.clone());
        self.targets.insert(write.id, target.clone());
        self.flights
            .insert(target, Flight { write: write.clone(), subject: subject.clone(), doubts: 0 });
        write
    }

    /// Ends the flights to this object, or to all of the kind, that can no longer be stored. A write is
    /// conditional on one version, so once another is seen the ledger has the truth, whoever wrote it.
    pub fn seal(&mut self, kind: Kind, key: Option<&Key>, ledger: &Ledger) {
        let first = (kind, key.cloned().unwrap_or_default());
        let is_meant = |(target, _): &(&Target, &Flight)| {
            target.0 == kind && key.is_none_or(|key| *key == target.1)
        };
        let is_overtaken = |(target, flight): &(&Target, &Flight)| {
            ledger.facts.object(kind, &target.1).map(|object| &object.meta().version)
                != flight.write.base.as_ref()
        };
        let sealed = self.flights.range(first..).take_while(is_meant).filter(is_overtaken);
        for id in sealed.map(|(_, flight)| flight.write.id).collect::<Vec<_>>() {
            self.land(id).map(|target| self.cooling.remove(&target));
        }
    }

    /// Returns a warning when an object's writes begin to be refused.
    pub fn finish(&mut self, id: u64, outcome: Outcome, now: Timestamp) -> Option<Event> {
        let flight = self.flights.get_mut(self.targets.get(&id)?)?;
        match outcome {
            Outcome::Applied | Outcome::Conflict => {
                if flight.write.base.is_none() {
                    self.alarms.insert((later(now, CREATION_PATIENCE), id, Alarm::GiveUp));
                }
                None
            }
            // A creation books nothing, so one that is stored late does no harm.
            Outcome::Refused(_) | Outcome::Withheld
                if flight.doubts > 0 && flight.write.base.is_some() =>
            {
                self.doubt(id, None, now)
            }
            Outcome::Unknown { retry_after } => self.doubt(id, retry_after, now),
            Outcome::Unchanged | Outcome::Withheld => self.cool(id, None, now),
            Outcome::Refused(why) => self.cool(id, Some(why), now),
        }
    }

    /// The writes to send again.
    pub fn due(&mut self, now: Timestamp) -> Vec<Write> {
        let mut writes = Vec::new();
        while self.next_time().is_some_and(|time| time <= now) {
            match self.alarms.pop_first() {
                Some((_, id, Alarm::Resend)) => {
                    writes.extend(
                        self.targets
                            .get(&id)
                            .and_then(|target| Some(self.flights.get(target)?.write.clone())),
                    );
                }
                Some((_, id, Alarm::GiveUp)) => _ = self.land(id),
                None => {}
            }
        }
        writes
    }

    fn doubt(&mut self, id: u64, retry_after: Option<Duration>, now: Timestamp) -> Option<Event> {
        let flight = self.flights.get_mut(self.targets.get(&id)?)?;
        // Only an answer to this very write ends the doubt, so a guard must not hold it back now.
        flight.write.guards.clear();
        let pause = pause(flight.doubts, id + u64::from(flight.doubts))
            .max(retry_after.unwrap_or_default());
        flight.doubts += 1;
        self.alarms.insert((later(now, pause), id, Alarm::Resend));
        None
    }

    fn cool(&mut self, id: u64, refusal: Option<String>, now: Timestamp) -> Option<Event> {
        let write = self.flights.get(self.targets.get(&id)?)?.write.clone();
        let target = self.land(id)?;
        self.cooling.retain(|_, cooling| later(cooling.until, LONGEST_PAUSE) > now);
        let cooling = self.cooling.entry(target).or_insert(Cooling {
            until: now,
            failures: 0,
            was_refused: false,
        });
        cooling.until = later(now, pause(cooling.failures, id));
        cooling.failures += 1;
        let why = refusal.filter(|_| !std::mem::replace(&mut cooling.was_refused, true))?;
        let what = format!("{} {}", write.kind.endpoint().kind, write.key.name);
        Some(write.regarding.warning("WriteRefused", format!("The API server refuses gpuclaim's write to {what}, which is tried again until it passes: {why:.600}")))
    }

    fn land(&mut self, id: u64) -> Option<Target> {
        let target = self.targets.remove(&id)?;
        self.landed.push((target.clone(), self.flights.remove(&target)?.subject));
        Some(target)
    }
}
