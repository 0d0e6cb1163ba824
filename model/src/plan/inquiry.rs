//! The planners' premises, for those who ask about a decision and write nothing.

use jiff::Timestamp;

use super::{Planner, Wait};
use crate::ledger::{Consumer, Ledger};
use crate::objects::{Claim, ClaimSet, Class, Condition};
use crate::schedule::{self, Request};

impl Ledger {
    /// What an idle or growing claim and its group need of a node. `None` if a class is missing.
    pub(crate) fn request_of_claim<'a>(
        &'a self,
        claim: &'a Claim,
        now: Timestamp,
    ) -> Option<Request<'a>> {
        let mut planner = Planner::new(self, now);
        let is_growing = claim.home().is_some() && claim.count > claim.status.held;
        if is_growing && !claim.status.has_other_wait() {
            planner.grown_request(claim).ok()
        } else {
            planner.idle_request(claim).ok()
        }
    }

    /// The least that a starting consumer needs of a node. `None` if it has no whole set.
    pub(crate) fn request_of_consumer<'a>(
        &'a self,
        consumer: &Consumer<'a>,
        now: Timestamp,
    ) -> Option<Request<'a>> {
        let mut planner = Planner::new(self, now);
        let set = Some(planner.set_of(consumer)).filter(|set| set.obstacle.is_none())?;
        // Among a raw consumer's choices, the one that it waits for has its template claims.
        let chosen = set.choices.iter().find(|members| members.iter().all(|it| it.claim.is_some()));
        let request = planner.least_request(consumer, chosen.or(set.choices.first())?).ok()?;
        Some(request).filter(|request| !request.parts.is_empty())
    }

    /// What one more member asks of a node. `None` if the class is missing.
    pub(crate) fn request_of_set<'a>(
        &'a self,
        set: &'a ClaimSet,
        now: Timestamp,
    ) -> Option<Request<'a>> {
        Some(Planner::new(self, now).order_of(set, 1).ok()?.first().clone())
    }

    /// What the members that a new or larger set lacks will wait for, unless that is only for others to leave.
    pub(crate) fn lasting_wait(&self, set: &ClaimSet, now: Timestamp) -> Option<String> {
        let lacking =
            set.replicas.checked_sub(self.members(set).filter(|it| it.is_charged()).count());
        let order = Planner::new(self, now).order_of(set, lacking.filter(|it| *it > 0)?).ok()?;
        let blocked = schedule::may_be_ordered(self, &order)
            .err()
            .or_else(|| schedule::never_fits(self, &order));
        blocked.map(|blocked| Wait::from(blocked).message)
    }

    /// The conditions that the controller would raise on a class now, even if it is down.
    pub fn alarms(&self, class: &Class, now: Timestamp) -> Vec<Condition> {
        let alarms = Planner::new(self, now).class_alarms(class, self.class_nodes(class.name()));
        alarms.into_iter().filter(Condition::holds).collect()
    }
}
