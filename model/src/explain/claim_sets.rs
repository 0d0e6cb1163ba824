//! What a claim set holds, and why it waits.

use gpuclaim_api::conditions::{READY, WAITING};
use jiff::Timestamp;
use serde::Serialize;

use super::Why;
use crate::ledger::Ledger;
use crate::objects::{Claim, ClaimSet, Name};
use crate::schedule::{Part, Request};
use crate::words::{listed, units};

/// Counted from the members, so it is right while the controller is down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SetUsage {
    pub namespace: Name,
    pub name: Name,
    /// Of each member.
    pub units: u64,
    pub replicas: usize,
    pub held: usize,
    pub in_use: usize,
    pub lost: usize,
}

impl Ledger {
    pub fn set_usage(&self, set: &ClaimSet) -> SetUsage {
        let count = |test: fn(&Claim) -> bool| self.members(set).filter(|it| test(it)).count();
        SetUsage {
            namespace: set.meta.namespace().clone(),
            name: set.name().clone(),
            units: set.template.count,
            replicas: set.replicas,
            held: count(|it| it.home().is_some()),
            in_use: count(|it| it.home().is_some() && it.status.attached.is_some()),
            lost: count(Claim::is_lost),
        }
    }

    /// With the request of one member.
    pub(super) fn why_set<'a>(
        &'a self,
        set: &'a ClaimSet,
        now: Timestamp,
    ) -> (Why, Option<Request<'a>>) {
        let SetUsage { replicas, held, in_use, .. } = self.set_usage(set);
        let each = units(set.template.count, &set.template.class);
        let place = set.same_key.as_ref().zip(set.status.topology_value.as_ref());
        let place = place.map(|(key, value)| format!(" under {key}={value}")).unwrap_or_default();
        let state =
            format!("holds {held} of {replicas} members{place}, each of {each}. In use: {in_use}");
        match set.status.conditions.get(WAITING) {
            Some(wait) => (Why::waiting(&state, [wait]), self.request_of_set(set, now)),
            None if self.members(set).count() < replicas
                || self.spares(set).any(Claim::is_pending) =>
            {
                (Why::waiting(&state, []), None)
            }
            None => (Why::settled(state), None),
        }
    }

    /// All members together, for the sums of units.
    pub(super) fn whole_request<'a>(&'a self, set: &'a ClaimSet, one: &Request<'a>) -> Request<'a> {
        let part = |(claim, model): (&'a Claim, &Part<'a>)| Part {
            key: claim.meta.key.clone(),
            claim: Some(claim),
            ..model.clone()
        };
        let members = self.members(set).filter(|it| !it.is_released());
        Request { parts: members.zip(one.parts.iter().cycle()).map(part).collect(), ..one.clone() }
    }

    pub(super) fn set_notes(&self, set: &ClaimSet) -> Vec<String> {
        let is_released = self.members(set).any(Claim::is_released);
        let released = set.status.conditions.get(READY).filter(|_| is_released);
        let surplus = self.members(set).count() > set.replicas;
        let beyond = self.users_without_member(&set.meta.key).filter(|it| !it.placed.is_empty());
        let beyond = listed(beyond.map(|it| super::reference(&it.reference)));
        let notes = [
            released.map(|it| it.message.to_string()),
            surplus.then(|| {
                "It has more members than replicas. Each that is too many goes when it is idle"
                    .into()
            }),
            (!beyond.is_empty()).then(|| {
                format!("Running beyond the set, on units that are not kept for it: {beyond}")
            }),
            (!beyond.is_empty() && set.is_all_or_nothing && self.spares(set).any(Claim::is_pending)).then(|| {
  "The set is booked whole or not at all, and those workloads have units that it may need. With booking: Each, its members take them over one by one".into() }),
 (self.members(set).any(Claim::is_resizing)).then(|| "Some members do not have their new count yet".into()),
 set.is_for_gang().then(|| {
                "It was made for a gang, and is deleted when the gang's pods have ended".into()
            }),
        ];
        notes.into_iter().flatten().collect()
    }
}
