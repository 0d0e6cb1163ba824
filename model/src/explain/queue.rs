//! Who waits for each class, in the order in which free units are offered.

use std::collections::BTreeMap;

use gpuclaim_api::conditions::WAITING;
use gpuclaim_api::{Queue, QueueEntry};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::ledger::{Ledger, Subject};
use crate::objects::{Claim, Name};
use crate::policy::{Rank, rank};

/// One order that waits.
#[derive(Clone, Debug, PartialEq)]
pub struct Waiter<'a> {
    pub claim: &'a Claim,
    pub entry: QueueEntry,
}

impl Claim {
    /// The units that it queues for.
    pub fn lacking_units(&self) -> u64 {
        match self.home() {
            _ if self.meta.is_deleting || self.is_released() => 0,
            Some(_) => self.count.saturating_sub(self.status.held),
            // Its pod is still on the failed node.
            None if self.is_lost() && self.status.attached.is_some() => 0,
            // One with no reason has only just been ordered.
            None if self.status.conditions.get(WAITING).is_none() && !self.is_lost() => 0,
            None => self.units(),
        }
    }
}

impl Ledger {
    /// By class. It scans all claims, and needs the whole cluster.
    pub fn queues(&self) -> BTreeMap<&Name, Vec<Waiter<'_>>> {
        let waiting = self.all::<Claim>().filter(|claim| claim.lacking_units() > 0);
        let mut ranked: Vec<_> = waiting.map(|claim| (self.best_rank(claim), claim)).collect();
        ranked.sort_by(|a, b| a.0.cmp(&b.0));
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for (rank, claim) in ranked {
            let entry = QueueEntry {
                uid: claim.meta.uid.to_string(),
                units: claim.lacking_units().try_into().unwrap_or(u32::MAX),
                priority: rank.priority.0,
                lost: claim.is_lost(),
                since: Some(Time(rank.created)).filter(|_| claim.ordered_at().is_some()),
            };
            queues.entry(&claim.class).or_default().push(Waiter { claim, entry });
        }
        queues
    }

    /// A claim is booked in its own turn, or in that of a workload that starts on it.
    fn best_rank(&self, claim: &Claim) -> Rank {
        let key = claim.meta.key.clone();
        if claim.home().is_some() {
            return rank(self, Subject::Resize(key));
        }
        if let Some(set) = self.set_of(claim).filter(|_| self.is_booked_by_its_set(claim)) {
            return rank(self, Subject::ClaimSet(set.meta.key.clone()));
        }
        let own = rank(self, Subject::Claim(key));
        match self.reporting_consumer(claim).map(|id| rank(self, Subject::Consumer(id))) {
            Some(of_consumer) if claim.is_template || of_consumer < own => of_consumer,
            _ => own,
        }
    }
}

/// What a class's status shows of its queue.
pub fn published(waiters: &[Waiter<'_>]) -> Option<Queue> {
    let head = waiters.iter().take(Queue::MOST_ENTRIES).map(|it| it.entry.clone()).collect();
    let length = waiters.len().try_into().unwrap_or(u32::MAX);
    (length > 0).then_some(Queue { length, head })
}
