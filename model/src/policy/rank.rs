//! Who is served first.

use jiff::Timestamp;

use crate::ledger::{Ledger, Subject};
use crate::objects::{Claim, Key};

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
    created: Timestamp,
    key: Key,
    pub subject: Subject,
}

pub(crate) fn rank(ledger: &Ledger, subject: Subject) -> Rank {
    let known = match &subject {
        Subject::Consumer(id) => ledger.consumer(id).map(|consumer| {
            let is_under_way =
                !consumer.ungated.is_empty() || ledger.attached_claims(id).next().is_some();
            (
                if is_under_way { Tier::UnderWay } else { Tier::Order },
                consumer.created,
                consumer.reference.key,
            )
        }),
        Subject::Claim(key) => ledger.get::<Claim>(key).map(|claim| {
            let held = if claim.is_charged() { Tier::Held } else { Tier::Order };
            let created = claim.status.requeued_at.unwrap_or(claim.meta.created);
            (if claim.is_lost() { Tier::Lost } else { held }, created, key.clone())
        }),
        // A claim shrinks before its next consumer gets it. More units are a new order.
        Subject::Resize(key) => ledger.get::<Claim>(key).map(|claim| {
            let tier = if claim.count < claim.status.held { Tier::Held } else { Tier::Order };
            (tier, claim.ordered_at().unwrap_or(Timestamp::MAX), key.clone())
        }),
        _ => None,
    };
    let (tier, created, key) = known.unwrap_or((Tier::Bookkeeping, Timestamp::MIN, Key::default()));
    Rank { tier, created, key, subject }
}
