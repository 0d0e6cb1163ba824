//! Writes from the moment they are planned until it is known what became of them.
//!
//! A write is conditional on one version of its object, so it is over once a watch shows another. If none
//! comes, the write is sent no more, and a live read settles it when it can no longer be stored.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use jiff::Timestamp;

use super::failures::{Cause, pause};
use super::later;
use crate::ledger::Ledger;
use crate::objects::{Key, Kind, Name};
use crate::{Action, Outcome, Purpose, Write};

pub(super) type Target = (Kind, Key);

/// For how long a write whose outcome is unknown is sent again.
const RESEND_SPAN: Duration = Duration::from_secs(5);
/// The API server is told each write's deadline. So one that is not stored this long after we gave up
/// waiting never will be. A change of leader relies on the same.
const LATEST_STORAGE: Duration = Duration::from_secs(15);
const REREAD_PAUSE: Duration = Duration::from_secs(3);
/// The scheduler's second write follows its first at once. Only one that has not come by then is cut off.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
/// A created object can be deleted again before any watch shows it.
const CREATION_PATIENCE: Duration = Duration::from_secs(30);
/// A ResourceQuota counts a deleted ResourceClaim for a moment longer. If the booking were given up when that refuses
/// its successor, the old one would be made again, and every later try would end the same way.
const QUOTA_LAG: Duration = Duration::from_secs(3);
const QUOTA_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug)]
struct PendingWrite {
    write: Write,
    stage: Stage,
    /// When it is next sent or looked at.
    alarm: Option<Timestamp>,
    doubt: Option<Doubt>,
    /// Until then it is sent again if it is refused.
    quota_lags_until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Sending,
    /// It is sent no more.
    Confirming,
}

/// Of a write that had an attempt with no known outcome.
#[derive(Debug)]
struct Doubt {
    first: Timestamp,
    last: Timestamp,
    attempts: u32,
    refusal: Option<String>,
}

/// A write that is over. It has a cause if its object stayed as it was.
#[derive(Debug)]
pub(super) struct Ended {
    pub write: Write,
    pub cause: Option<Cause>,
}

#[derive(Debug, Default)]
pub(super) struct PendingWrites {
    by_target: BTreeMap<Target, PendingWrite>,
    targets: BTreeMap<u64, Target>,
    alarms: BTreeSet<(Timestamp, u64)>,
    /// Those that are to be sent, as soon as there is room.
    ready: VecDeque<u64>,
    /// Those that have a [`Doubt`], by namespace.
    doubted: BTreeSet<(Name, u64)>,
    /// The namespaces in which we have just deleted a ResourceClaim, and until when a quota may still count that.
    lagging_quotas: BTreeMap<Name, Timestamp>,
    last_id: u64,
    /// Since this was last emptied.
    pub ended: Vec<Ended>,
}

impl PendingWrites {
    pub fn is_pending(&self, target: &Target) -> bool {
        self.by_target.contains_key(target)
    }

    /// Whether a write under way may take something out of the object. Those that add to a fence do not.
    pub fn may_undo(&self, target: &Target) -> bool {
        self.by_target
            .get(target)
            .is_some_and(|it| !matches!(it.write.purpose, Purpose::Fence | Purpose::NodeStatus))
    }

    pub fn doubted_in(&self, namespace: &Name) -> usize {
        self.doubted.range((namespace.clone(), 0)..=(namespace.clone(), u64::MAX)).count()
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(time, _)| *time)
    }

    pub fn add(&mut self, mut write: Write, now: Timestamp) {
        self.last_id += 1;
        write.id = self.last_id;
        self.targets.insert(write.id, write.target());
        let (id, is_drain) = (write.id, write.purpose == Purpose::Drain);
        let quota_lags_until = self.track_quota_lag(&write, now);
        self.by_target.insert(
            write.target(),
            PendingWrite {
                write,
                stage: Stage::Sending,
                alarm: None,
                doubt: None,
                quota_lags_until,
            },
        );
        if is_drain {
            self.set_alarm(id, Stage::Sending, later(now, DRAIN_PATIENCE));
        } else {
            self.ready.push_back(id);
        }
    }

    /// Remembers the deletion of a ResourceClaim. For the creation of one, returns until when a quota may lag.
    fn track_quota_lag(&mut self, write: &Write, now: Timestamp) -> Option<Timestamp> {
        let namespace = &write.key.namespace;
        match (write.kind, &write.action) {
            (Kind::ResourceClaim, Action::Delete { .. }) => {
                self.lagging_quotas.retain(|_, until| *until > now);
                self.lagging_quotas.insert(namespace.clone(), later(now, QUOTA_LAG));
                None
            }
            (Kind::ResourceClaim, Action::Create(_)) => self.lagging_quotas.get(namespace).copied(),
            _ => None,
        }
    }

    /// Those that [`Self::next`] is yet to give.
    pub fn unsent(&self) -> impl Iterator<Item = &Write> {
        self.ready.iter().filter_map(|id| Some(&self.by_target.get(self.targets.get(id)?)?.write))
    }

    /// The next write to send.
    pub fn next(&mut self) -> Option<Write> {
        while let Some(id) = self.ready.pop_front() {
            match self.targets.get(&id).and_then(|target| self.by_target.get(target)) {
                Some(PendingWrite { stage: Stage::Sending, write, .. }) => {
                    return Some(write.clone());
                }
                Some(PendingWrite { stage: Stage::Confirming, write, .. }) => {
                    return Some(write.confirmation());
                }
                None => {}
            }
        }
        None
    }

    /// Ends the writes to this object, or to all of the kind, whose object has another version now. The
    /// ledger then has the truth, whoever wrote it.
    pub fn end_overtaken(&mut self, kind: Kind, key: Option<&Key>, ledger: &Ledger) {
        let first = (kind, key.cloned().unwrap_or_default());
        let is_meant = |(target, _): &(&Target, &PendingWrite)| {
            target.0 == kind && key.is_none_or(|key| *key == target.1)
        };
        let is_overtaken = |(target, pending): &(&Target, &PendingWrite)| {
            ledger.store.object(kind, &target.1).map(|object| &object.meta().version)
                != pending.write.base.as_ref()
        };
        let overtaken = self.by_target.range(first..).take_while(is_meant).filter(is_overtaken);
        for id in overtaken.map(|(_, pending)| pending.write.id).collect::<Vec<_>>() {
            self.end(id, None);
        }
    }

    pub fn finish(&mut self, id: u64, outcome: Outcome, now: Timestamp) {
        let Some(pending) = self.pending(id) else { return };
        let is_creation = pending.write.base.is_none();
        // A creation books nothing, so one that is stored late does no harm.
        let is_doubted = pending.doubt.is_some() && !is_creation;
        match (pending.stage, outcome) {
            (Stage::Confirming, Outcome::Unchanged) => {
                let refusal = pending.doubt.as_ref().and_then(|doubt| doubt.refusal.clone());
                self.end(id, Some(Cause::Unanswered(refusal)));
            }
            // The object has changed, which a watch will show, or it could not be read.
            (Stage::Confirming, _) => {
                self.set_alarm(id, Stage::Confirming, later(now, REREAD_PAUSE))
            }
            (_, Outcome::Applied | Outcome::Conflict) => {
                let patience = if is_creation { CREATION_PATIENCE } else { LATEST_STORAGE };
                self.set_alarm(id, Stage::Confirming, later(now, patience));
            }
            (_, outcome @ Outcome::Unknown { .. }) => self.doubt(id, outcome, now),
            (_, outcome @ (Outcome::Refused(_) | Outcome::Withheld)) if is_doubted => {
                self.doubt(id, outcome, now)
            }
            (_, Outcome::Refused(_)) if pending.quota_lags_until.is_some_and(|it| now < it) => {
                self.set_alarm(id, Stage::Sending, later(now, QUOTA_PAUSE))
            }
            (_, Outcome::Refused(why)) => self.end(id, Some(Cause::Refused(why))),
            (_, Outcome::Withheld) => self.end(id, Some(Cause::Withheld)),
            (_, Outcome::Unchanged) => self.end(id, Some(Cause::Unchanged)),
        }
    }

    /// Makes ready what is due.
    pub fn wake_due(&mut self, now: Timestamp) {
        while let Some((_, id)) = self.alarms.first().copied().filter(|(time, _)| *time <= now) {
            self.alarms.pop_first();
            match self.pending(id) {
                Some(pending)
                    if pending.stage == Stage::Confirming && pending.write.base.is_none() =>
                {
                    self.end(id, None)
                }
                _ => self.ready.push_back(id),
            }
        }
    }

    fn doubt(&mut self, id: u64, outcome: Outcome, now: Timestamp) {
        let Some(pending) = self.pending(id) else { return };
        let doubt = pending.doubt.get_or_insert(Doubt {
            first: now,
            last: now,
            attempts: 0,
            refusal: None,
        });
        let mut pause = pause(doubt.attempts, id + u64::from(doubt.attempts));
        doubt.attempts += 1;
        match outcome {
            Outcome::Unknown { retry_after } => {
                doubt.last = now;
                pause = pause.max(retry_after.unwrap_or_default());
            }
            Outcome::Refused(why) => doubt.refusal = Some(why),
            _ => {}
        }
        let (resend_until, stored_by) =
            (later(doubt.first, RESEND_SPAN), later(doubt.last, LATEST_STORAGE));
        let (namespace, is_creation) =
            (pending.write.key.namespace.clone(), pending.write.base.is_none());
        self.doubted.insert((namespace, id));
        if now < resend_until {
            self.set_alarm(id, Stage::Sending, later(now, pause));
        } else if is_creation {
            self.end(id, Some(Cause::Unanswered(None)));
        } else {
            self.set_alarm(id, Stage::Confirming, stored_by);
        }
    }

    fn pending(&mut self, id: u64) -> Option<&mut PendingWrite> {
        self.by_target.get_mut(self.targets.get(&id)?)
    }

    fn set_alarm(&mut self, id: u64, stage: Stage, time: Timestamp) {
        let Some(pending) = self.pending(id) else { return };
        (pending.stage, pending.alarm) = (stage, Some(time));
        self.alarms.insert((time, id));
    }

    fn end(&mut self, id: u64, cause: Option<Cause>) {
        let pending = self.targets.remove(&id).and_then(|target| self.by_target.remove(&target));
        let Some(PendingWrite { write, alarm, .. }) = pending else { return };
        alarm.map(|time| self.alarms.remove(&(time, id)));
        self.doubted.remove(&(write.key.namespace.clone(), id));
        self.ended.push(Ended { write, cause });
    }
}
