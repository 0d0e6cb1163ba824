//! Planners. Each looks at one subject and the ledger, keeps no state, and says what to write and what
//! would make it decide otherwise.

mod assign;
mod booking;
mod claim;
mod claim_status;
mod conditions;
mod earmark;
mod edited;
mod expiry;
mod failure;
mod inquiry;
mod last_use;
mod migration;
mod moves;
mod order;
mod pod;
mod raw;
mod refused;
mod repack;
mod repair;
mod resize;
mod retry;
mod running;
mod set;
mod start;

use jiff::Timestamp;

pub(crate) use self::failure::report_failure;
use crate::ledger::{Intent, Ledger, Rejection, Signal, Starving, Subject, Supply};
use crate::objects::{Key, Kind, Name};
use crate::wait::Wait;
use crate::{Event, Write};

/// What a subject waits for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wake {
    /// Room for so many units.
    Supply(Supply, u64),
    Signal(Signal),
    At(Timestamp),
}

/// A warning that is sent once for as long as its topic stands.
#[derive(Clone, Debug)]
pub(crate) struct Warning {
    pub topic: Name,
    pub event: Event,
    /// Whether an object shows that it has been sent, perhaps by an earlier leader.
    pub is_known: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub writes: Vec<Write>,
    pub intent: Intent,
    pub wakes: Vec<Wake>,
    /// `None` leaves the standing warnings as they are.
    pub warnings: Option<Vec<Warning>>,
    pub rejection: Option<Rejection>,
    /// Set while the subject has waited long enough for an earmark.
    pub starving: Option<Starving>,
    /// Whether its writes only bring numbers up to date. The subject then rests for a moment.
    pub is_bookkeeping: bool,
}

/// A plan in the making.
struct Planner<'a> {
    ledger: &'a Ledger,
    now: Timestamp,
    /// Where the subject's previous plan, whose writes have just ended, began to attach claims.
    begun_on: Option<Name>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn new(ledger: &'a Ledger, now: Timestamp) -> Self {
        Self { ledger, now, begun_on: None, plan: Plan::default() }
    }

    fn wake_on(&mut self, signal: Signal) {
        self.plan.wakes.push(Wake::Signal(signal));
    }

    fn wake_on_object(&mut self, kind: Kind, key: &Key) {
        self.wake_on(Signal::Object(kind, key.clone()));
    }

    /// Whether the span has passed. If not, the subject is woken when it has.
    fn has_passed(&mut self, since: Timestamp, span: std::time::Duration) -> bool {
        self.has_come(since.checked_add(span).unwrap_or(Timestamp::MAX))
    }

    /// Whether the time has come. If not, the subject is woken when it has.
    fn has_come(&mut self, due: Timestamp) -> bool {
        if due > self.now {
            self.plan.wakes.push(Wake::At(due));
        }
        due <= self.now
    }

    /// Now, as precisely as Kubernetes stores times.
    fn stamp(&self) -> Timestamp {
        Timestamp::from_second(self.now.as_second()).unwrap_or(self.now)
    }

    fn since(&self, then: Timestamp) -> std::time::Duration {
        self.now.duration_since(then).try_into().unwrap_or_default()
    }

    fn write(&mut self, write: impl Into<Option<Write>>) {
        self.plan.writes.extend(write.into());
    }

    fn has_writes(&self) -> bool {
        !self.plan.writes.is_empty()
    }
}

pub(crate) fn plan(ledger: &Ledger, subject: &Subject, previous: &Intent, now: Timestamp) -> Plan {
    let attaching = previous.claims.iter().find(|(_, booking)| booking.is_attached);
    let begun_on = attaching.and_then(|(_, booking)| booking.node.clone());
    let mut planner = Planner { begun_on, ..Planner::new(ledger, now) };
    match subject {
        Subject::Consumer(id) => planner.consumer(id),
        Subject::Claim(key) => planner.claim(key),
        Subject::Resize(key) => planner.resize(key),
        Subject::Class(name) => planner.class(name),
        Subject::Node(name) => planner.inventory(name),
        Subject::Budget(kind, key) => planner.budget(*kind, key),
        Subject::Retry(kind, key) => planner.retry(*kind, key),
    }
    planner.plan
}
