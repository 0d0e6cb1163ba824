//! The planners' premises, for those who ask about a decision and write nothing.

use jiff::Timestamp;

use super::{Plan, Planner};
use crate::ledger::{Consumer, Ledger};
use crate::objects::{Claim, Class, Condition};
use crate::placement::Demand;

impl Ledger {
    fn planner(&self, now: Timestamp) -> Planner<'_> {
        Planner { ledger: self, now, begun_on: None, plan: Plan::default() }
    }

    /// What an idle or growing claim and its group need of a node. `None` if a class is missing.
    pub(crate) fn demand_of_claim<'a>(
        &'a self,
        claim: &'a Claim,
        now: Timestamp,
    ) -> Option<Demand<'a>> {
        let mut planner = self.planner(now);
        let is_growing = claim.home().is_some() && claim.count > claim.status.held;
        if is_growing && !claim.status.has_other_wait() {
            planner.grown_demand(claim).ok()
        } else {
            planner.idle_demand(claim).ok()
        }
    }

    /// The least that a starting consumer needs of a node. `None` if it has no whole set.
    pub(crate) fn demand_of_consumer<'a>(
        &'a self,
        consumer: &Consumer<'a>,
        now: Timestamp,
    ) -> Option<Demand<'a>> {
        let mut planner = self.planner(now);
        let set = Some(planner.set_of(consumer)).filter(|set| set.obstacle.is_none())?;
        // Among a raw consumer's choices, the one that it waits for has its template claims.
        let chosen = set.choices.iter().find(|members| members.iter().all(|it| it.claim.is_some()));
        let mut demand = planner.demand(consumer, chosen.or(set.choices.first())?).ok()?;
        demand.load = self.least_load(consumer);
        Some(demand).filter(|demand| !demand.parts.is_empty())
    }

    /// The conditions that the controller would raise on a class now, even if it is down.
    pub fn alarms(&self, class: &Class, now: Timestamp) -> Vec<Condition> {
        let alarms = self.planner(now).class_alarms(class, self.class_nodes(class.name()));
        alarms.into_iter().filter(Condition::holds).collect()
    }
}
