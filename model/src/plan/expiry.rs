//! Releases idle claims that are past `expiresAt` or `releaseAfterIdle`, and queues them again.
//!
//! Every time that counts is in the claim, so a new leader keeps the same timers.

use std::time::Duration;

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::{EXPIRED, EXPIRING, IDLE};
use jiff::Timestamp;

use super::Planner;
use super::claim_status::Waiting;
use crate::objects::{Claim, ClaimStatus, Condition, Kind};
use crate::words::duration;
use crate::{Regarding, Write};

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

impl Planner<'_> {
    /// True if nothing else is to be done about the claim now.
    pub(super) fn mind_expiry(&mut self, claim: &Claim) -> bool {
        if claim.is_template {
            return false;
        }
        let is_past_expiry = claim.expires_at.is_some_and(|time| self.has_come(time));
        let is_wanted = || self.ledger.users(claim).next().is_some();
        let idle = self.idle_deadline(claim);
        let is_released = match claim.status.phase {
            _ if claim.status.attached.is_some() => false,
            _ if is_past_expiry => true,
            ClaimPhase::Released => !claim.is_expired() && !is_wanted(),
            _ => idle.as_ref().is_some_and(|it| !is_wanted() && self.has_come(it.time)),
        };
        let write = if is_released {
            let status = ClaimStatus {
                phase: ClaimPhase::Released,
                requeued_at: None,
                ..self.pending(claim)
            };
            self.set_status(claim, status, Waiting::Set(None))
        } else if claim.is_released() {
            let status = ClaimStatus { requeued_at: Some(self.stamp()), ..self.pending(claim) };
            self.set_status(claim, status, Waiting::Set(None))
        } else {
            self.warn_of_release(claim, expiry_deadline(claim).into_iter().chain(idle))
        };
        self.write(write);
        is_released || self.has_writes()
    }

    fn idle_deadline(&self, claim: &Claim) -> Option<Deadline> {
        let since = claim
            .status
            .idle_since
            .filter(|_| claim.is_charged() && claim.status.attached.is_none())?;
        let class = self.ledger.class(&claim.class).map(|class| &class.spec);
        let chosen = claim.release_after_idle.or(class.and_then(|class| class.default_idle));
        let span = chosen.into_iter().chain(class.and_then(|class| class.max_idle)).min()?;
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

    fn warn_of_release(
        &mut self,
        claim: &Claim,
        deadlines: impl Iterator<Item = Deadline>,
    ) -> Option<Write> {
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
    let time = claim.expires_at?;
    let life = time.duration_since(claim.meta.created).try_into().unwrap_or_default();
    let message = format!(
        "From {time:.0} on, it gives up its units as soon as it is idle. To keep them, extend its expiresAt"
    );
    Some(Deadline { reason: EXPIRED, time, notice: notice(life), message })
}
