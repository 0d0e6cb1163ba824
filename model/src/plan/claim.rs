//! A claim on its own: what becomes of it when its consumer ends, and while it has none.

use gpuclaim_api::conditions::WAITING;

use super::booking::{delete_template, protect};
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::Signal;
use crate::objects::{Claim, ClaimStatus, ConsumerRef, Key, Kind};
use crate::{Guard, Regarding, Write};

impl<'a> Planner<'a> {
    pub(super) fn claim(&mut self, key: &Key) {
        let Some(claim) = self.ledger.get::<Claim>(key) else { return };
        match claim.consumer() {
            Some(consumer) if self.ledger.is_over(consumer) => self.let_go(claim, consumer),
            Some(consumer) => {
                self.wake_on(Signal::Consumer(consumer.id()));
                if self.drop_earmark(claim, consumer) || self.mind_expiry(claim) {
                    return;
                }
                if claim.status.attached.is_some() {
                    self.watch_over(claim);
                } else if claim.is_protected() {
                    self.write(protect(claim, false));
                }
            }
            None if claim.is_protected() => self.write(protect(claim, false)),
            None if claim.is_template => self.write(delete_template(claim)),
            None if claim.meta.is_deleting => {}
            None if self.mind_expiry(claim) => {}
            None if claim.home().is_some() => self.repair(claim),
            None => self.order(claim),
        }
    }

    fn let_go(&mut self, claim: &Claim, consumer: &ConsumerRef) {
        let write = if !claim.is_template {
            self.set_status(claim, self.detached(claim), Waiting::Set(None))
        } else if claim.meta.is_deleting && claim.is_protected() {
            Some(protect(claim, false))
        } else if claim.meta.is_deleting {
            // Another's finalizer keeps it, and must not keep its units.
            self.set_status(claim, self.pending(claim), Waiting::Set(None))
        } else {
            delete_template(claim)
        };
        self.wake_on(Signal::Consumer(consumer.id()));
        self.write(write.map(|write| write.guarded(Guard::Ended(consumer.clone()))));
    }

    /// Writes an idle claim's status. The reason goes with it unless a starting consumer gives its own.
    pub(super) fn set_idle(
        &mut self,
        claim: &Claim,
        status: ClaimStatus,
        wait: Option<&Wait>,
    ) -> Option<Write> {
        if let Some(speaker) = self.ledger.speaker(claim) {
            self.wake_on(Signal::Consumer(speaker));
            return self.set_status(claim, status, Waiting::AsItIs);
        }
        let mut write = self.set_status(claim, status, Waiting::Set(wait))?;
        let told = claim.status.conditions.get(WAITING).map(|condition| condition.reason.as_str());
        if let Some(wait) = wait.filter(|wait| told != Some(wait.reason.as_str())) {
            let regarding = Regarding::new(Kind::Claim, &claim.meta);
            write.event.get_or_insert(regarding.warning(wait.reason.as_str(), &wait.message));
        }
        Some(write)
    }
}
