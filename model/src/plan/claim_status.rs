//! The states of a claim, and the write that takes it from one to another.

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::{READY, WAITING};
use serde_json::json;

use super::{Planner, Wait};
use crate::objects::{Claim, ClaimStatus, Condition, ConsumerRef, Kind, Name};
use crate::words::units;
use crate::{Event, Regarding, Waited, Write};

/// What is to become of a claim's `Waiting` condition.
#[derive(Clone, Copy)]
pub(super) enum Waiting<'a> {
    /// Another subject speaks for the claim.
    AsItIs,
    Set(Option<&'a Wait>),
}

impl Planner<'_> {
    pub(super) fn held(
        &self,
        claim: &Claim,
        node: &Name,
        held: u64,
        consumer: Option<&ConsumerRef>,
    ) -> ClaimStatus {
        let old = &claim.status;
        let stayed = old.bound_at.filter(|_| claim.home() == Some(node));
        ClaimStatus {
            phase: if consumer.is_some() { ClaimPhase::Attached } else { ClaimPhase::Bound },
            held,
            node: Some(node.clone()),
            bound_at: stayed.or(Some(self.stamp())),
            idle_since: old.idle_since.or(Some(self.stamp())).filter(|_| consumer.is_none()),
            attached: consumer.cloned().map(Box::new),
            ..old.clone()
        }
    }

    pub(super) fn lost(&self, claim: &Claim) -> ClaimStatus {
        ClaimStatus { phase: ClaimPhase::Lost, ..claim.status.clone() }
    }

    /// Holds nothing, and costs nothing.
    pub(super) fn pending(&self, claim: &Claim) -> ClaimStatus {
        ClaimStatus { conditions: claim.status.conditions.clone(), ..ClaimStatus::default() }
    }

    /// With no consumer, and told where the scheduler refused the last one.
    pub(super) fn detached(&self, claim: &Claim) -> ClaimStatus {
        let mut status = match claim.home() {
            Some(node) => self.held(claim, node, claim.status.held, None),
            None if claim.is_charged() => ClaimStatus {
                attached: None,
                idle_since: Some(self.stamp()),
                ..claim.status.clone()
            },
            None => self.pending(claim),
        };
        for rejection in
            self.ledger.rejections(self.now).filter(|it| it.claims.contains(&claim.meta.key))
        {
            status.rejected.retain(|known| known.node_name != rejection.node.node_name);
            status.rejected.push(rejection.node.clone());
        }
        status
    }

    /// `None` if the claim is like that already.
    pub(super) fn set_status(
        &self,
        claim: &Claim,
        mut new: ClaimStatus,
        waiting: Waiting<'_>,
    ) -> Option<Write> {
        let (old, generation) = (&claim.status, claim.meta.generation);
        new.conditions.set(ready(&claim.class, &new), generation, self.stamp());
        match waiting {
            Waiting::AsItIs => {}
            Waiting::Set(None) => new.conditions.remove(WAITING),
            Waiting::Set(Some(wait)) => {
                let condition = Condition::new(WAITING, true, wait.reason.as_str(), &wait.message);
                new.conditions.set(condition, generation, self.stamp());
            }
        }
        if new == *old {
            return None;
        }
        new.rejected.retain(|rejected| self.ledger.is_in_force(rejected, self.now));
        let attached_to = new.attached.as_ref().map(|consumer| {
            let name = |kind| (consumer.kind == kind).then_some(&consumer.key.name);
            json!({"vmi": name(Kind::Vmi), "pod": name(Kind::Pod), "uid": consumer.uid})
        });
        let status = json!({
            "phase": new.phase,
            "heldCount": new.phase.is_charged().then_some(new.held),
            "nodeName": new.node,
            "boundAt": new.bound_at,
            "idleSince": new.idle_since,
            "attachedTo": attached_to,
            "rejectedNodes": Some(&new.rejected).filter(|rejected| !rejected.is_empty()),
            "conditions": new.conditions,
        });
        let purpose = purpose(old, &new);
        let waited = (!old.phase.is_charged() && new.phase.is_held()).then(|| Waited::ToBind {
            class: claim.class.clone(),
            time: self.since(claim.meta.created),
        });
        let event = event(claim, &new, purpose);
        Some(Write { event, waited, ..Write::status(Kind::Claim, &claim.meta, purpose, status) })
    }
}

fn ready(class: &Name, status: &ClaimStatus) -> Condition {
    let (what, node) = (units(status.held, class), status.node.as_deref().unwrap_or("its node"));
    let (reason, message) = match status.phase {
        ClaimPhase::Bound => ("Bound", format!("Holds {what} on {node}")),
        ClaimPhase::Attached => ("Attached", format!("Holds {what} on {node}")),
        ClaimPhase::Lost => (
            "Lost",
            format!(
                "Lost {what} on {node}. It keeps its budget, and is first in line for another node"
            ),
        ),
        _ => ("Pending", "Holds nothing yet, and costs nothing".into()),
    };
    Condition::new(READY, status.phase.is_held(), reason, &message)
}

fn purpose(old: &ClaimStatus, new: &ClaimStatus) -> &'static str {
    match (old.phase.is_held(), new.phase.is_held()) {
        (false, true) => "bind",
        (true, true) if old.node != new.node => "move",
        (true, false) if new.phase == ClaimPhase::Lost => "lose",
        _ if new.held < old.held => "release",
        _ if old.attached == new.attached => "explain",
        _ if new.attached.is_some() => "attach",
        _ => "detach",
    }
}

fn event(claim: &Claim, new: &ClaimStatus, purpose: &str) -> Option<Event> {
    let regarding = Regarding::new(Kind::Claim, &claim.meta);
    let (what, node) = (units(new.held, &claim.class), new.node.as_ref()?);
    match purpose {
        "bind" if !claim.is_template => Some(regarding.notice("Bound", format!("Holds {what} on {node}"))),
        "move" => Some(regarding.notice("Moved", format!("Moved from {} to {node}", claim.home()?))),
        "lose" => Some(regarding.warning("Lost", format!("Node {node} can no longer hold its {what}. It keeps its budget, and is first in line for another node"))),
        _ => None,
    }
}
