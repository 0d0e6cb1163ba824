//! A claim on its own: what becomes of it when its consumer ends, and while it has none.

use gpuclaim_api::conditions::WAITING;

use super::booking::{delete_template, remove_finalizer};
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::objects::{Claim, ClaimStatus, ConsumerRef, Key, Kind, Node, Pod};
use crate::{Guard, Regarding, Write};

impl<'a> Planner<'a> {
    pub(super) fn claim(&mut self, key: &Key) {
        let Some(claim) = self.ledger.get::<Claim>(key) else { return };
        match claim.consumer() {
            Some(consumer) if self.ledger.is_over(consumer) => {
                self.detach(claim, Some(Guard::Ended(consumer.clone())))
            }
            Some(consumer) if self.is_abandoned(claim, consumer) => self.detach(claim, None),
            Some(consumer) => self.claim_in_use(claim, consumer),
            None if claim.lost_on().is_some() && !claim.is_template => self.lost_claim(claim),
            None if claim.is_protected() => self.write(remove_finalizer(claim)),
            None if claim.is_template => self.write(delete_template(claim)),
            // Another party's finalizer keeps it.
            None if claim.meta.is_deleting && !claim.is_charged() => {}
            None if self.release_or_requeue(claim) || self.warn_of_release(claim) => {}
            None if claim.home().is_some() => self.repair(claim),
            None if claim.meta.is_deleting => {}
            None if self.ledger.is_booked_by_its_set(claim) => {}
            None => self.order(claim),
        }
    }

    fn claim_in_use(&mut self, claim: &Claim, consumer: &ConsumerRef) {
        if self.settle_loan(claim, consumer)
            || self.drop_earmark(claim, consumer)
            || self.warn_of_release(claim)
        {
            return;
        }
        if claim.status.attached.is_none() {
            return self.write(claim.is_protected().then(|| remove_finalizer(claim)));
        }
        if self.stop_at_expiry(claim, consumer) {
            return;
        }
        self.check_node(claim);
        if !self.has_writes() {
            self.record_use(claim, consumer);
        }
    }

    /// Its place in the queue comes before any other write, or it could lose its turn during that.
    fn lost_claim(&mut self, claim: &'a Claim) {
        if !self.release_or_requeue(claim) {
            self.order(claim);
        }
        if !self.has_writes() && !self.warn_of_release(claim) && claim.is_protected() {
            self.write(remove_finalizer(claim));
        }
    }

    /// Whether its pod cannot finish terminating, on a failed node, and has an owner that does not wait for
    /// that. A VM or a StatefulSet's pod must not run twice, so those keep their claims.
    fn is_abandoned(&mut self, claim: &Claim, consumer: &ConsumerRef) -> bool {
        let ledger = self.ledger;
        let is_replaced = |pod: &&Pod| {
            pod.meta.uid == consumer.uid
                && pod.meta.is_deleting
                && pod
                    .controller
                    .as_ref()
                    .is_some_and(|it| ["ReplicaSet", "Job"].contains(&&*it.kind))
        };
        let pod = ledger.get::<Pod>(&consumer.key).filter(|_| claim.is_lost()).filter(is_replaced);
        let Some(node) = pod.and_then(|pod| pod.node.as_ref()) else { return false };
        ledger.store.named::<Node>(node).is_none_or(|node| node.down_since.is_some())
    }

    fn detach(&mut self, claim: &Claim, guard: Option<Guard>) {
        let write = if !claim.is_template {
            self.set_status(claim, self.detached(claim), Waiting::Set(None))
        } else if claim.meta.is_deleting && claim.is_protected() {
            Some(remove_finalizer(claim))
        } else if claim.meta.is_deleting {
            // Another's finalizer keeps it, and must not keep its units.
            self.set_status(claim, self.pending(claim), Waiting::Set(None))
        } else {
            delete_template(claim)
        };
        self.write(write.map(|write| write.guarded(guard)));
    }

    /// Writes an idle claim's status. The reason goes with it unless a starting consumer gives its own.
    pub(super) fn set_idle(
        &mut self,
        claim: &Claim,
        status: ClaimStatus,
        wait: Option<&Wait>,
    ) -> Option<Write> {
        if self.ledger.reporting_consumer(claim).is_some() {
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
