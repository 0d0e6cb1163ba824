//! The status of a claim set. Its own plan says why it waits, and a plan of low rank keeps the numbers.

use gpuclaim_api::conditions::{EXPIRED, IDLE, READY, WAITING};
use serde_json::{Value, json};

use super::{Planner, Wait, Warning};
use crate::objects::{Claim, ClaimSet, ClaimSetStatus, Condition, Key, Kind};
use crate::words::units;
use crate::{Purpose, Regarding, Write};

impl<'a> Planner<'a> {
    /// Sets the condition `Waiting`, and any other fields in `status`. `None` if there is nothing to write.
    pub(super) fn tell_set(
        &mut self,
        set: &ClaimSet,
        wait: Option<&Wait>,
        mut status: Value,
    ) -> Option<Write> {
        let (mut conditions, told) =
            (set.status.conditions.clone(), set.status.conditions.get(WAITING));
        conditions.remove(WAITING);
        if let Some(wait) = wait {
            let reason = wait.reason.as_str();
            conditions = set.status.conditions.clone();
            conditions.set(
                Condition::new(WAITING, true, reason, &wait.message),
                set.meta.generation,
                self.stamp(),
            );
            self.plan.warnings = Some(vec![Warning {
                topic: reason.into(),
                event: Regarding::new(Kind::ClaimSet, &set.meta).warning(reason, &wait.message),
                is_known: told.is_some_and(|told| told.reason == reason),
            }]);
        }
        if conditions == set.status.conditions && status.is_null() {
            return None;
        }
        status["conditions"] = json!(conditions);
        let purpose =
            if told.is_some() && wait.is_some() { Purpose::Reword } else { Purpose::Explain };
        Some(Write::status(Kind::ClaimSet, &set.meta, purpose, status))
    }

    pub(super) fn count_members(&mut self, key: &Key) {
        let ledger = self.ledger;
        let Some(set) = ledger.claim_set(key).filter(|set| set.status.placement.is_none()) else {
            return;
        };
        let members: Vec<_> = ledger.members(set).collect();
        let held = || members.iter().filter(|member| member.home().is_some());
        let value = |key| held().find_map(|member| ledger.node_label(member.home()?, key));
        let mut status = ClaimSetStatus {
            replicas: members.len(),
            held: held().count(),
            in_use: held().filter(|member| member.status.attached.is_some()).count(),
            topology_value: set.same_key.as_deref().and_then(value).cloned(),
            ..set.status.clone()
        };
        let ready = readiness(set, &members);
        let is_news =
            set.status.conditions.get(READY).is_none_or(|old| old.holds() != ready.holds());
        let event = (is_news && ready.holds())
            .then(|| Regarding::new(Kind::ClaimSet, &set.meta).notice("Bound", &*ready.message));
        status.conditions.set(ready, set.meta.generation, self.stamp());
        self.plan.is_bookkeeping = !is_news;
        if status != set.status {
            self.write(Write {
                event,
                ..Write::status(Kind::ClaimSet, &set.meta, Purpose::ClaimSetStatus, json!(status))
            });
        }
    }
}

fn readiness(set: &ClaimSet, members: &[&Claim]) -> Condition {
    let live = || members.iter().filter(|member| !member.meta.is_deleting);
    let any = |test: fn(&Claim) -> bool| live().any(|member| test(member));
    let each = units(set.template.count, &set.template.class);
    let whole =
        live().filter(|it| it.home().is_some() && it.status.held >= set.template.count).count();
    let (reason, message) = if whole >= set.replicas {
        ("Bound", format!("Each member holds {each}"))
    } else if any(Claim::is_lost) {
        (
            "Lost",
            "A member has lost its node. It keeps its budget, and is first in line for another"
                .into(),
        )
    } else if any(Claim::is_expired) {
        (EXPIRED, "Past its expiresAt, so idle members hold and cost nothing. They queue again when that is extended".into())
    } else if any(Claim::is_released) {
        (IDLE, "Members that were idle for too long hold and cost nothing. They queue again when a new VM or pod finds no other".into())
    } else {
        ("Pending", format!("Not every member holds {each} yet"))
    };
    Condition::new(READY, whole >= set.replicas, reason, &message)
}
