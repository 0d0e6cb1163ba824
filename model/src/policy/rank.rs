//! Who is served first.

use std::cmp::{Ordering, Reverse};

use jiff::Timestamp;

use super::{claim_priority, consumer_priority};
use crate::ledger::{Ledger, Stage, Subject};
use crate::objects::{Claim, ClaimSet, Key};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    /// Half-written or running: finished before anything newer begins.
    UnderWay,
    Lost,
    Held,
    Order,
    Bookkeeping,
    /// Its writes fail again and again, so it gets only the units and the turns that nobody else wants.
    Failing,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub tier: Tier,
    pub priority: Reverse<i32>,
    pub created: Timestamp,
    key: Key,
    pub subject: Subject,
}

pub(crate) fn rank(ledger: &Ledger, subject: Subject) -> Rank {
    let known = match &subject {
        Subject::Consumer(id) => ledger.consumer(id).map(|consumer| {
            let attempt = consumer.waiting.and_then(|pod| ledger.attempt(pod));
            let is_under_way = !consumer.placed.is_empty()
                || attempt.is_some_and(|it| matches!(it.stage, Stage::Binding(_)))
                || ledger.attached_claims(id).next().is_some();
            let tier = if is_under_way { Tier::UnderWay } else { Tier::Order };
            (tier, consumer_priority(ledger, &consumer), consumer.created, consumer.reference.key)
        }),
        Subject::Claim(key) => ledger.get::<Claim>(key).map(|claim| {
            let held = if claim.is_charged() { Tier::Held } else { Tier::Order };
            let created = claim.status.requeued_at.unwrap_or(claim.meta.created);
            let tier = if claim.is_lost() { Tier::Lost } else { held };
            (tier, claim_priority(ledger, claim), created, key.clone())
        }),
        // A claim shrinks before its next consumer gets it. More units are a new order.
        Subject::Resize(key) => ledger.get::<Claim>(key).map(|claim| {
            let tier = if claim.count < claim.status.held { Tier::Held } else { Tier::Order };
            let created = claim.ordered_at().unwrap_or(Timestamp::MAX);
            (tier, claim_priority(ledger, claim), created, key.clone())
        }),
        Subject::Devices(key) => Some((Tier::Held, 0, Timestamp::MIN, key.clone())),
        // An owner waits for its placeholder to go, and an idle claim's memory is open to others until it comes.
        Subject::Placeholder(key) => {
            ledger.get::<Claim>(key).filter(|it| it.home().is_some()).map(|claim| {
                let tier =
                    if claim.status.attached.is_some() { Tier::UnderWay } else { Tier::Held };
                (tier, 0, Timestamp::MIN, key.clone())
            })
        }
        Subject::ClaimSet(key) => match ledger.claim_set(key) {
            Some(set) => {
                let (tier, created) = turn_of_set(ledger, set);
                Some((tier, claim_priority(ledger, &set.template), created, key.clone()))
            }
            // A gang's set is created in the turn of its oldest pod.
            None => ledger
                .gang_pods(key)
                .map(|pod| pod.meta.created)
                .min()
                .map(|created| (Tier::Order, 0, created, key.clone())),
        },
        _ => None,
    };
    let (tier, priority, created, key) =
        known.unwrap_or((Tier::Bookkeeping, 0, Timestamp::MIN, Key::default()));
    Rank { tier, priority: Reverse(priority), created, key, subject }
}

/// An order is as old as its newest member. A member that is one too many goes before a workload can take it.
fn turn_of_set(ledger: &Ledger, set: &ClaimSet) -> (Tier, Timestamp) {
    let members = || ledger.members(set).filter(|member| !member.meta.is_deleting);
    let newest = members().filter(|it| it.is_pending()).filter_map(Claim::ordered_at).max();
    match members().count().cmp(&set.replicas) {
        _ if set.status.placement.is_some() => (Tier::UnderWay, set.meta.created),
        Ordering::Greater => (Tier::Held, set.meta.created),
        Ordering::Less if members().next().is_none() => (Tier::Order, set.meta.created),
        _ => (Tier::Order, newest.unwrap_or(Timestamp::MAX)),
    }
}
