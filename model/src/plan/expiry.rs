//! Releases idle claims that are past `expiresAt` or `releaseAfterIdle`, and queues them again.
//!
//! Every time that counts is in the claim, so a new leader keeps the same timers.

use std::time::Duration;

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::{EXPIRED, EXPIRING, IDLE};
use jiff::Timestamp;

use super::Planner;
use super::claim_status::Waiting;
use crate::ledger::Consumer;
use crate::objects::{Claim, ClaimStatus, Condition, ConsumerRef, Kind};
use crate::words::duration;
use crate::{Guard, Regarding, Write};

const LONGEST_NOTICE: Duration = Duration::from_hours(24);

/// When a claim is to be released, and why.
struct Deadline {
    reason: &'static str,
    time: Timestamp,
    /// How long before that it is warned.
    notice: Duration,
    message: String,
}

fn notice(span: Duration) -> Duration {
    (span / 2).min(LONGEST_NOTICE)
}

fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

impl<'a> Planner<'a> {
    /// For a claim with no consumer. True if nothing else is to be done about it now.
    pub(super) fn release_or_requeue(&mut self, claim: &'a Claim) -> bool {
        let ledger = self.ledger;
        let is_past_expiry = claim.expiry().is_some_and(|time| self.has_come(time));
        let is_released = if is_past_expiry {
            true
        } else if claim.is_released() {
            // One that waits behind another party's gate has no use for the units, nor one that runs without them.
            let is_needed = |user: Consumer<'a>| {
                ledger.is_starting(&user) || self.takeover(&user, claim).is_some()
            };
            !claim.is_expired() && !ledger.users(claim).any(is_needed)
        } else {
            self.is_idle_for_too_long(claim)
        };
        let status = if is_released {
            ClaimStatus { phase: ClaimPhase::Released, requeued_at: None, ..self.pending(claim) }
        } else if claim.is_released() {
            ClaimStatus { requeued_at: Some(self.stamp()), ..self.pending(claim) }
        } else {
            return false;
        };
        self.write(self.set_status(claim, status, Waiting::Set(None)));
        true
    }

    /// A workload that waits for the claim puts its release off, but not past the class's maximum.
    fn is_idle_for_too_long(&mut self, claim: &Claim) -> bool {
        let Some(mut deadline) = self.idle_deadline(claim, self.ledger.idle_span(claim)) else {
            return false;
        };
        if !claim.meta.is_deleting
            && (self.ledger.users(claim).next().is_some() || self.ledger.is_wanted_member(claim))
        {
            let most = self.ledger.class(&claim.class).and_then(|class| class.spec.max_idle);
            let Some(last) = self.idle_deadline(claim, most) else { return false };
            deadline = last;
        }
        self.has_come(deadline.time)
    }

    fn idle_deadline(&self, claim: &Claim, span: Option<Duration>) -> Option<Deadline> {
        let is_idle = claim.is_charged() && claim.status.attached.is_none();
        let (since, span) = claim.status.idle_since.filter(|_| is_idle).zip(span)?;
        let (mut time, notice) = (after(since, span), notice(span));
        if claim.release_after_idle != Some(span) {
            // A class's limit may be news to a claim that has long been idle. It gets its full notice.
            let warned =
                claim.status.conditions.get(EXPIRING).and_then(|it| it.last_transition_time);
            time = time.max(after(warned.unwrap_or(self.stamp()), notice));
        }
        let message = format!(
            "It may be idle for {}, so it gives up its units at {time:.0}. To keep them, start a VM or pod on it",
            duration(span)
        );
        Some(Deadline { reason: IDLE, time, notice, message })
    }

    /// For a claim in use that has had its warning. True if that takes a write.
    pub(super) fn stop_at_expiry(&mut self, claim: &Claim, consumer: &ConsumerRef) -> bool {
        if claim.expiry().is_some_and(|time| claim.stops_on_expiry && self.has_come(time)) {
            let message =
                format!("GPUClaim {} has expired, and its onExpiry is Stop", claim.name());
            // The watch may not show yet that it has been extended.
            let guard = Guard::unchanged(Kind::Claim, &claim.meta);
            let writes = self.writes_to_stop(claim, consumer, EXPIRED, &message);
            writes.into_iter().for_each(|write| self.write(write.guarded(guard.clone())));
        }
        self.has_writes()
    }

    /// True if that takes a write.
    pub(super) fn warn_of_release(&mut self, claim: &Claim) -> bool {
        let write = (!claim.is_template).then(|| self.release_warning(claim)).flatten();
        self.write(write);
        self.has_writes()
    }

    fn release_warning(&mut self, claim: &Claim) -> Option<Write> {
        let idle = self.idle_deadline(claim, self.ledger.idle_span(claim));
        let deadlines = expiry_deadline(claim).into_iter().chain(idle);
        let is_near =
            |it: &Deadline| self.has_come(it.time.checked_sub(it.notice).unwrap_or(Timestamp::MIN));
        let next =
            deadlines.filter(|_| claim.is_charged()).filter(is_near).min_by_key(|it| it.time);
        let (mut status, told) = (claim.status.clone(), claim.status.conditions.get(EXPIRING));
        let Some(Deadline { reason, message, .. }) = next else {
            status.conditions.remove(EXPIRING);
            return told.and_then(|_| self.set_status(claim, status, Waiting::AsItIs));
        };
        let condition = Condition::new(EXPIRING, true, reason, &message);
        status.conditions.set(condition, claim.meta.generation, self.stamp());
        if status == claim.status {
            return None;
        }
        let is_news = told.is_none_or(|told| told.message != message);
        let event =
            is_news.then(|| Regarding::new(Kind::Claim, &claim.meta).warning(EXPIRING, message));
        self.set_status(claim, status, Waiting::AsItIs).map(|write| Write { event, ..write })
    }
}

fn expiry_deadline(claim: &Claim) -> Option<Deadline> {
    let time = claim.expiry()?;
    let life = time.duration_since(claim.meta.created).try_into().unwrap_or_default();
    let message = match claim.stops_on_expiry {
        true => format!(
            "At {time:.0} the VM or pod on it is stopped, and it gives up its units. To prevent that, extend its expiresAt"
        ),
        false => format!(
            "From {time:.0} on, it gives up its units as soon as it is idle. To keep them, extend its expiresAt"
        ),
    };
    Some(Deadline { reason: EXPIRED, time, notice: notice(life), message })
}
