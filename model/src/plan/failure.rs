//! Tells a waiter that it could be served, and that a write for it fails or its devices cannot be had.

use gpuclaim_api::conditions::WaitReason;
use jiff::Timestamp;
use serde_json::Value;

use super::claim_status::Waiting;
use super::{Plan, Planner, Wait};
use crate::Write;
use crate::ledger::{Ledger, Subject};
use crate::objects::Claim;

/// A plan that shows `why` on whatever the subject's owner looks at.
pub(crate) fn report_failure(
    ledger: &Ledger,
    subject: &Subject,
    why: &str,
    now: Timestamp,
) -> Plan {
    Planner::new(ledger, now).run(|planner| {
        let write = planner.report(subject, &Wait::new(WaitReason::WriteRefused, why));
        // The failure has had its event.
        planner.write(write.map(|write| Write { event: None, ..write }));
    })
}

impl Planner<'_> {
    pub(super) fn give_up_if_hindered(&mut self, subject: &Subject) {
        if let Some(wait) = self.obstacle.take() {
            (self.plan.writes, self.plan.intent, self.plan.relies_on) = Default::default();
            self.grants.clear();
            let write = self.report(subject, &wait);
            self.write(write);
        }
    }

    fn report(&mut self, subject: &Subject, wait: &Wait) -> Option<Write> {
        let ledger = self.ledger;
        match subject {
            Subject::Consumer(id) => {
                let consumer = ledger.consumer(id).filter(|it| ledger.is_starting(it))?;
                self.warn(&consumer, Some(wait));
                self.tell_pod(consumer.waiting?, Some(wait))
            }
            Subject::Claim(key) => {
                let claim = ledger.get::<Claim>(key)?;
                self.set_idle(claim, claim.status.clone(), Some(wait))
            }
            Subject::Resize(key) => {
                let claim = ledger.get::<Claim>(key)?;
                self.set_status(claim, claim.status.clone(), Waiting::Resize(wait))
            }
            Subject::ClaimSet(key) => {
                self.tell_set(ledger.claim_set(key)?, Some(wait), Value::Null)
            }
            _ => None,
        }
    }
}
