//! Writes that have ended without being stored, and the pause before each is tried again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::later;
use crate::ledger::Subject;
use crate::objects::{Key, Kind, Name};
use crate::plan::Plan;
use crate::{Event, Purpose, Write, backoff};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A write that was not sent has cost the API server little.
const LONGEST_PAUSE_IF_WITHHELD: Duration = Duration::from_secs(3);
/// A failure is forgotten when the write has not failed again for this long.
const MEMORY: Duration = Duration::from_mins(1);
/// After a write with no answer, others get this long to take the units that it had booked.
const NAMESPACE_PAUSE: Duration = Duration::from_secs(1);

pub(super) fn pause(failures: u32, salt: u64) -> Duration {
    backoff::pause(FIRST_PAUSE, LONGEST_PAUSE, failures, salt)
}

/// Why a write was not stored.
#[derive(Clone, Debug)]
pub(super) enum Cause {
    Withheld,
    Unchanged,
    Refused(String),
    /// Its outcome was unknown, so it kept its units until a read had settled that. With the last error.
    Unanswered(Option<String>),
}

/// Other writes to the same object may pass, so each purpose fails apart. The last part is a UID.
type Attempt = (Kind, Key, Purpose, Name);

fn attempt(write: &Write) -> Attempt {
    (write.kind, write.key.clone(), write.purpose, write.regarding.uid.clone())
}

#[derive(Debug)]
pub(super) struct Failure {
    pub paused_until: Timestamp,
    count: u32,
    /// Whether it was refused twice, or had no answer to any attempt.
    pub is_lasting: bool,
    /// For users. It keeps the first error, since a message that changed would be written again and again.
    pub message: Option<Name>,
    /// Those whose plans it has held up.
    subjects: BTreeSet<Subject>,
}

#[derive(Debug, Default)]
pub(super) struct Failures {
    failures: BTreeMap<Attempt, Failure>,
    by_expiry: BTreeSet<(Timestamp, Attempt)>,
    /// Namespaces whose last write had no answer, and until when they make no booking.
    unanswered: BTreeMap<Name, Timestamp>,
    /// The claims, claim sets, ResourceClaims and placeholders whose failures have changed since this was last emptied.
    pub changed_claims: BTreeSet<(Kind, Key)>,
    /// The namespaces for which [`Self::can_write_pods`] may have changed since this was last emptied.
    pub changed_namespaces: BTreeSet<Name>,
    /// The failure that has last held up each subject.
    by_subject: BTreeMap<Subject, Attempt>,
    /// The subjects whose failure has ended since this was last emptied.
    pub recovered: Vec<Subject>,
}

impl Failures {
    pub fn of(&self, write: &Write) -> Option<&Failure> {
        self.failures.get(&attempt(write))
    }

    /// The failure that the plan must pause for longest, if any. A booking pauses as a whole, or its
    /// earlier stages would be written and undone again and again.
    pub fn pausing(&mut self, subject: &Subject, plan: &Plan, now: Timestamp) -> Option<&Failure> {
        let earlier = self.by_subject.get(subject).filter(|_| plan.intent.books()).cloned();
        let attempts = plan.writes.iter().filter(|_| !self.failures.is_empty()).map(attempt);
        let until = |it: Attempt| Some((self.failures.get(&it)?.paused_until, it));
        let (_, last) = attempts.chain(earlier).filter_map(until).filter(|it| it.0 > now).max()?;
        self.by_subject.insert(subject.clone(), last.clone());
        let failure = self.failures.get_mut(&last)?;
        failure.subjects.insert(subject.clone());
        Some(failure)
    }

    pub fn is_paused(&self, subject: &Subject, now: Timestamp) -> bool {
        let last = self.by_subject.get(subject).and_then(|it| self.failures.get(it));
        last.is_some_and(|failure| failure.paused_until > now)
    }

    /// What users are told of the failing writes to an object.
    pub fn message(&self, kind: Kind, key: &Key) -> Option<&Name> {
        let from = self.failures.range((kind, key.clone(), Purpose::FIRST, Name::default())..);
        let mut own = from.take_while(|((other, name, ..), _)| *other == kind && name == key);
        own.find_map(|(_, failure)| failure.message.as_ref())
    }

    /// If the namespace's last write had no answer: until when it makes no booking.
    pub fn namespace_pause(&self, namespace: &Name) -> Option<Timestamp> {
        self.unanswered.get(namespace).copied()
    }

    /// False if a write to one of its pods fails, or its last write had no answer.
    pub fn can_write_pods(&self, namespace: &Name) -> bool {
        let first = (Kind::Pod, Key::new(namespace.clone(), ""), Purpose::FIRST, Name::default());
        let mut own = (self.failures.range(first..))
            .take_while(|((kind, key, ..), _)| *kind == Kind::Pod && key.namespace == *namespace);
        !self.unanswered.contains_key(namespace) && own.all(|(_, it)| it.message.is_none())
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        let of_namespaces = self.unanswered.values().map(|until| later(*until, MEMORY));
        of_namespaces.chain(self.by_expiry.first().map(|(time, _)| *time)).min()
    }

    /// Returns a warning when the writes to an object begin to fail.
    pub fn add(&mut self, write: &Write, cause: Cause, now: Timestamp) -> Option<Event> {
        let (attempt, has_warned) =
            (attempt(write), self.message(write.kind, &write.key).is_some());
        let old = self.remove(&attempt);
        let (count, told, subjects) =
            old.map(|old| (old.count, old.message, old.subjects)).unwrap_or_default();
        let mut pause = pause(count, write.id);
        let is_lasting =
            matches!((&cause, count), (Cause::Unanswered(_), _) | (Cause::Refused(_), 1..));
        let error = match cause {
            Cause::Withheld => {
                pause = pause.min(LONGEST_PAUSE_IF_WITHHELD);
                None
            }
            Cause::Unchanged => None,
            Cause::Refused(error) => Some(error),
            Cause::Unanswered(error) => {
                self.unanswered.insert(write.key.namespace.clone(), later(now, NAMESPACE_PAUSE));
                Some(error.unwrap_or_else(|| {
                    "it fails or times out, and the controller's log says how".into()
                }))
            }
        };
        let what = format!("{} {}", write.kind.endpoint().kind, write.key.name);
        let news = error.filter(|_| told.is_none()).map(|error| {
            format!("The API server refuses gpuclaim's write to {what}, which is tried again until it passes: {error:.600}")
        });
        let (paused_until, message) = (later(now, pause), told.or(news.as_ref().map(Name::from)));
        self.note_change(&attempt);
        self.by_expiry.insert((later(paused_until, MEMORY), attempt.clone()));
        self.failures.insert(
            attempt,
            Failure { paused_until, count: count + 1, is_lasting, message, subjects },
        );
        Some(write.regarding.clone().warning("WriteRefused", news.filter(|_| !has_warned)?))
    }

    /// The write's object has changed.
    pub fn clear(&mut self, write: &Write) {
        let answered = self.unanswered.remove_entry(&write.key.namespace);
        self.changed_namespaces.extend(answered.map(|(namespace, _)| namespace));
        self.end(&attempt(write));
    }

    /// Returns the namespaces that are no longer held back.
    pub fn forget_old(&mut self, now: Timestamp) -> Vec<Name> {
        while let Some((_, attempt)) = self.by_expiry.first().filter(|(time, _)| *time <= now) {
            self.end(&attempt.clone());
        }
        let forgotten = self.unanswered.extract_if(.., |_, until| later(*until, MEMORY) <= now);
        let forgotten: Vec<_> = forgotten.map(|(namespace, _)| namespace).collect();
        self.changed_namespaces.extend(forgotten.iter().cloned());
        forgotten
    }

    fn end(&mut self, attempt: &Attempt) {
        for subject in self.remove(attempt).into_iter().flat_map(|failure| failure.subjects) {
            if self.by_subject.get(&subject) == Some(attempt) {
                self.by_subject.remove(&subject);
                self.recovered.push(subject);
            }
        }
    }

    fn remove(&mut self, attempt: &Attempt) -> Option<Failure> {
        let failure = self.failures.remove(attempt)?;
        self.by_expiry.remove(&(later(failure.paused_until, MEMORY), attempt.clone()));
        self.note_change(attempt);
        Some(failure)
    }

    fn note_change(&mut self, (kind, key, purpose, _): &Attempt) {
        self.changed_claims.extend(
            (matches!(kind, Kind::Claim | Kind::ClaimSet | Kind::ResourceClaim)
                || matches!(purpose, Purpose::CreatePlaceholder | Purpose::EditPlaceholder))
            .then(|| (*kind, key.clone())),
        );
        self.changed_namespaces.insert(key.namespace.clone());
    }
}
