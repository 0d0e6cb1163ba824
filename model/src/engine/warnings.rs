//! Warnings that stand for as long as their cause does.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::later;
use crate::Event;
use crate::ledger::Subject;
use crate::objects::{Kind, Name};
use crate::plan::Warning;

/// Kubernetes keeps an event for an hour, and nothing else shows on a VirtualMachine why it waits.
const RENEWAL_PERIOD: Duration = Duration::from_mins(45);

#[derive(Debug)]
struct Sent {
    topic: Name,
    /// Its event, if that is to be renewed.
    renewed: Option<Box<Event>>,
}

#[derive(Debug, Default)]
pub(super) struct Warnings {
    sent: BTreeMap<Subject, Vec<Sent>>,
    renew_at: Option<Timestamp>,
}

impl Warnings {
    /// Returns the events of those that are new.
    pub fn replace(&mut self, subject: &Subject, warnings: Vec<Warning>) -> Vec<Event> {
        let old = self.sent.remove(subject).unwrap_or_default();
        let sent = |it: &Warning| Sent {
            topic: it.topic.clone(),
            renewed: (it.event.regarding.kind == Kind::Vm).then(|| it.event.clone().into()),
        };
        if !warnings.is_empty() {
            self.sent.insert(subject.clone(), warnings.iter().map(sent).collect());
        }
        let is_new = |it: &Warning| !it.is_known && old.iter().all(|old| old.topic != it.topic);
        warnings.into_iter().filter(is_new).map(|warning| warning.event).collect()
    }

    /// The events to send again now.
    pub fn renew(&mut self, now: Timestamp) -> Vec<Event> {
        // A new leader does not know how old its predecessor's events are.
        let due = *self.renew_at.get_or_insert(later(now, RENEWAL_PERIOD / 4));
        if now < due {
            return Vec::new();
        }
        self.renew_at = Some(later(now, RENEWAL_PERIOD));
        self.sent.values().flatten().filter_map(|it| it.renewed.as_deref().cloned()).collect()
    }
}
