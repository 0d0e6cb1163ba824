//! When a plan's writes may leave.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::pending_writes::Target;
use super::{Engine, booked};
use crate::ledger::{Fact, Signal, Subject};
use crate::objects::{Key, Kind, Name};
use crate::plan::{Plan, Wakes};
use crate::{Purpose, Write};

/// So that a namespace whose writes time out does not take all the room for writes.
const MOST_DOUBTED_IN_A_NAMESPACE: usize = 8;

/// Why a plan's writes cannot leave now.
pub(super) enum Delay {
    /// Earlier writes are under way: to these of its objects, or for the same subject.
    Writes(Vec<Target>),
    /// Another plan has booked one of its objects, or its namespace has too many writes in doubt.
    Busy(Signal),
    /// A write has failed. Users are told `why`, if that is known.
    Failure { until: Wakes, why: Option<Name> },
}

impl Engine {
    pub(super) fn delay(
        &mut self,
        subject: &Subject,
        plan: &Plan,
        now: Timestamp,
    ) -> Option<Delay> {
        let targets: BTreeSet<_> =
            plan.writes.iter().map(Write::target).chain(booked(&plan.intent)).collect();
        if let Some((kind, key)) = targets.iter().find(|target| self.reserved.contains(target)) {
            return Some(Delay::Busy(Fact::Reserved(*kind, key).signal()));
        }
        if let Some(last) = self.failures.pausing(subject, plan, now) {
            if last.is_lasting {
                self.queue.demote(subject.clone());
            }
            return Some(Delay::Failure {
                until: Wakes { time: Some(last.paused_until), ..Wakes::default() },
                why: last.message.clone(),
            });
        }
        // A drain writes in a rival's namespace, whose trouble must not hold up the booking.
        let is_drained = |target: &Target| {
            plan.writes.iter().any(|it| it.purpose == Purpose::Drain && it.target() == *target)
        };
        let namespaces = || {
            targets
                .iter()
                .filter(|it| !is_drained(it))
                .map(|(_, key)| &key.namespace)
                .filter(|it| !it.is_empty())
        };
        if plan.intent.books()
            && let Some(delay) =
                namespaces().find_map(|namespace| self.booking_delay(namespace, now))
        {
            return Some(delay);
        }
        let undone = plan
            .relies_on
            .iter()
            .filter(|it| self.pending_writes.may_undo(it) && !targets.contains(it));
        let pending: Vec<_> = targets
            .iter()
            .filter(|it| self.pending_writes.is_pending(it))
            .chain(BTreeSet::from_iter(undone))
            .cloned()
            .collect();
        if !pending.is_empty() || self.work.contains_key(subject) {
            return Some(Delay::Writes(pending));
        }
        let is_full = |namespace: &&Name| {
            let is_failing = self.failures.namespace_pause(namespace).is_some();
            let most = if is_failing { 1 } else { MOST_DOUBTED_IN_A_NAMESPACE };
            self.pending_writes.doubted_in(namespace) >= most
        };
        namespaces().find(is_full).map(|namespace| Delay::Busy(writable_namespace(namespace)))
    }

    /// A write with no answer keeps its units for a while. So after one, its namespace books for one
    /// subject at a time and with pauses, until a write passes there. Else it could keep all free units.
    fn booking_delay(&self, namespace: &Name, now: Timestamp) -> Option<Delay> {
        let paused_until = self.failures.namespace_pause(namespace)?;
        let first = self.reserved.range((Kind::Claim, Key::new(namespace.clone(), ""))..).next();
        let is_booking =
            first.is_some_and(|(kind, key)| *kind == Kind::Claim && key.namespace == *namespace);
        if !is_booking && paused_until <= now {
            return None;
        }
        // Any write that passes there ends the pause.
        let mut until = Wakes::default();
        until.reads.signals.push(writable_namespace(namespace));
        if !is_booking {
            until.at(paused_until);
        }
        let why = "The API server does not take gpuclaim's writes in this namespace. They are tried again until they pass, and the controller's log has the errors";
        Some(Delay::Failure { until, why: Some(why.into()) })
    }
}

pub(super) fn writable_namespace(namespace: &Name) -> Signal {
    Fact::Reserved(Kind::Namespace, &Key::cluster(namespace.clone())).signal()
}
