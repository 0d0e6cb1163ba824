//! Planners. Each looks at one subject and the ledger, keeps no state, and says what to write.
//!
//! ```text
//! Subject → claim, start, running, resize, … → Request → schedule::assign → booking → Plan
//! ```
//!
//! A planner places no wake-up: the ledger records what it reads, and [`Planner::has_come`] the times.

mod all_or_nothing;
mod allocation;
mod booking;
mod claim;
mod claim_set_status;
mod claim_status;
mod conditions;
mod devices;
mod earmark;
mod edited;
mod expiry;
mod failure;
mod fence;
mod gang;
mod hand_over;
mod inquiry;
mod last_use;
mod loan;
mod members;
mod migration;
mod moves;
mod order;
mod pick_member;
mod placeholder;
mod placeholder_pod;
mod pod;
mod protection;
mod raw;
mod refused;
mod repack;
mod repair;
mod resize;
mod resource_claim;
mod resources_held;
mod retry;
mod routed;
mod running;
mod set;
mod start;
mod stop;
mod successor;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use self::devices::Grant;
pub(crate) use self::failure::report_failure;
pub(crate) use self::verdicts::{filter, preempt};
use crate::ledger::{Attempt, FirstCall, Intent, Ledger, Reads, Rejection, Starving, Subject};
use crate::objects::{Key, Kind, Name};
use crate::wait::Wait;
use crate::{Event, Write};

/// When a subject is to be planned again.
#[derive(Debug, Default)]
pub(crate) struct Wakes {
    pub reads: Reads,
    pub time: Option<Timestamp>,
}

impl Wakes {
    pub fn at(&mut self, time: Timestamp) {
        self.time = Some(self.time.map_or(time, |known| known.min(time)));
    }

    pub fn extend(&mut self, other: Self) {
        self.reads.signals.extend(other.reads.signals);
        self.reads.wants.extend(other.reads.wants);
        other.time.into_iter().for_each(|time| self.at(time));
    }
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
    /// Objects that it takes to stay as they are. It waits for a write under way that would undo one.
    pub relies_on: Vec<(Kind, Key)>,
    pub wakes: Wakes,
    /// `None` leaves the standing warnings as they are.
    pub warnings: Option<Vec<Warning>>,
    pub rejection: Option<Rejection>,
    /// Set while the subject has waited long enough for an earmark.
    pub starving: Option<Starving>,
    /// Whether its writes only bring numbers up to date. The subject then rests for a moment.
    pub is_bookkeeping: bool,
    /// Of a consumer with a routed pod. These two replace what the ledger has.
    pub attempt: Option<Attempt>,
    pub first_call: Option<FirstCall>,
    /// Why the scheduler's bind fails.
    pub refused_bind: Option<String>,
}

/// A plan in the making.
struct Planner<'a> {
    ledger: &'a Ledger,
    now: Timestamp,
    /// Where the subject's previous plan, whose writes have just ended, began to attach claims.
    begun_on: Option<Name>,
    free_in_loan: Option<u64>,
    /// The nodes that the scheduler has put forward for the consumer's pod, while it asks about them.
    offered: Option<BTreeSet<Name>>,
    /// The DRA devices that are secured for each claim.
    grants: BTreeMap<Key, Grant>,
    /// Why a booking that has a node cannot get its devices.
    obstacle: Option<Wait>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    fn new(ledger: &'a Ledger, now: Timestamp) -> Self {
        Self {
            ledger,
            now,
            begun_on: None,
            free_in_loan: None,
            offered: None,
            grants: BTreeMap::new(),
            obstacle: None,
            plan: Plan::default(),
        }
    }

    /// Runs `decide`, and returns its plan with what it has read.
    fn run(mut self, decide: impl FnOnce(&mut Self)) -> Plan {
        let ledger = self.ledger;
        let ((), reads) = ledger.recording(|| decide(&mut self));
        self.plan.wakes.reads = reads;
        self.plan
    }

    /// Whether the span has passed. If not, the subject is woken when it has.
    fn has_passed(&mut self, since: Timestamp, span: std::time::Duration) -> bool {
        self.has_come(since.checked_add(span).unwrap_or(Timestamp::MAX))
    }

    /// Whether the time has come. If not, the subject is woken when it has.
    fn has_come(&mut self, due: Timestamp) -> bool {
        if due > self.now {
            self.plan.wakes.at(due);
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
    let loan = attaching.map(|(_, booking)| booking).filter(|it| it.borrowed > 0);
    let free_in_loan = loan.map(|it| it.units.saturating_sub(it.borrowed));
    Planner { begun_on, free_in_loan, ..Planner::new(ledger, now) }.run(|planner| {
        match subject {
            Subject::Consumer(id) => planner.consumer(id),
            Subject::Claim(key) => planner.claim(key),
            Subject::Resize(key) => planner.resize(key),
            Subject::Devices(key) => planner.keep_devices(key),
            Subject::Placeholder(key) => planner.keep_placeholder(key),
            Subject::Protection(name) => planner.protect_node(name),
            Subject::ClaimSet(key) => planner.claim_set(key),
            Subject::MemberCount(key) => planner.count_members(key),
            Subject::Class(name) => planner.class(name),
            Subject::Node(name) => planner.inventory(name),
            Subject::Budget(kind, key) => planner.budget(*kind, key),
            Subject::Retry(kind, key) => planner.retry(*kind, key),
        }
        planner.give_up_if_hindered(subject);
    })
}
