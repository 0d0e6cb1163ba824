//! A lender's offer, and the end of a borrower's loan.

use std::time::Duration;

use super::Planner;
use super::claim_status::Waiting;
use crate::objects::{Claim, ClaimStatus, ConsumerRef};
use crate::schedule::{self, Fate, Member};

/// For how long a claim is idle before it offers its units. A VM that restarts, or the next pod, comes in this time.
const OFFER_DELAY: Duration = Duration::from_secs(5);

impl Planner<'_> {
    /// What an idle claim's `status.lentCount` is to be. An offer stands until an owner is about to start.
    pub(super) fn offer_units(&mut self, claim: &Claim) -> Option<u64> {
        let ledger = self.ledger;
        ledger.class(&claim.class).filter(|class| claim.lends(class))?;
        if claim.status.lent.is_none() {
            let stopped = claim.status.idle_since.filter(|_| claim.last_user().is_some());
            let is_free = !claim.meta.is_deleting
                && stopped.is_none_or(|since| self.has_passed(since, OFFER_DELAY))
                && ledger
                    .placeholders_of(&claim.meta.key)
                    .all(|pod| pod.has_ended || pod.place() != claim.home())
                && !ledger.is_booked_by_its_set(claim);
            is_free.then_some(())?;
        }
        Some(ledger.lent_units(claim))
    }

    /// Stops a borrower whose units are wanted back, or makes them its own if nobody wants them. True if that takes a write.
    pub(super) fn settle_loan(&mut self, claim: &Claim, consumer: &ConsumerRef) -> bool {
        let ledger = self.ledger;
        if claim.status.borrowed == 0 {
            return false;
        }
        // One whose pod we have not let go yet gives the units back in its own plan, and waits again.
        let is_kept_back = || {
            ledger
                .consumer(&consumer.id())
                .is_some_and(|it| it.waiting.is_some() && ledger.is_starting(&it))
        };
        match (schedule::fate(ledger, claim), claim.home()) {
            (Fate::Stops, _) if is_kept_back() => {}
            (Fate::Stops, _) => {
                let message = "It ran on borrowed GPUs, and those are taken back for their owner";
                let writes = self.writes_to_stop(claim, consumer, "Reclaimed", message);
                self.plan.writes.extend(writes);
            }
            (Fate::Borrows(borrowed), Some(home)) if borrowed < claim.status.borrowed => {
                self.charge_loan(&Member::of(claim), home, Some(consumer), borrowed);
                self.write(self.set_status(
                    claim,
                    ClaimStatus { borrowed, ..claim.status.clone() },
                    Waiting::AsItIs,
                ));
            }
            (Fate::Borrows(_), _) => {}
        }
        self.has_writes()
    }
}
