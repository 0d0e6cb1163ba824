//! The states of a claim, and the write that takes it from one to another.

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::{
    EXPIRED, EXPIRING, IDLE, READY, RESIZING, RESOURCES_HELD, WAITING, WaitReason,
};
use serde_json::json;

use super::{Planner, Wait};
use crate::objects::{Card, Claim, ClaimStatus, Condition, ConsumerRef, Kind, Name};
use crate::words::{listed, units};
use crate::{Event, Purpose, Regarding, Waited, Write};

/// What is to become of a claim's `Waiting` condition.
#[derive(Clone, Copy)]
pub(super) enum Waiting<'a> {
    /// Another subject gives the reason on the claim.
    AsItIs,
    Set(Option<&'a Wait>),
    /// Why a new count waits. It is shown as `Waiting` too, while nothing else is.
    Resize(&'a Wait),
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
        let is_staying = claim.home() == Some(node);
        let stayed = old.bound_at.filter(|_| is_staying);
        ClaimStatus {
            phase: if consumer.is_some() { ClaimPhase::Attached } else { ClaimPhase::Bound },
            held,
            node: Some(node.clone()),
            borrowed: if is_staying { old.borrowed } else { 0 },
            bound_at: stayed.or(Some(self.stamp())),
            idle_since: old.idle_since.or(Some(self.stamp())).filter(|_| consumer.is_none()),
            attached: consumer.cloned().map(Box::new),
            requeued_at: None,
            last_use: self.last_use_once_held(claim, consumer),
            ..old.clone()
        }
    }

    pub(super) fn lost(&self, claim: &Claim) -> ClaimStatus {
        ClaimStatus { phase: ClaimPhase::Lost, ..claim.status.clone() }
    }

    /// Holds nothing, and costs nothing.
    pub(super) fn pending(&self, claim: &Claim) -> ClaimStatus {
        let ClaimStatus { conditions, requeued_at, earmarked, last_use, .. } = claim.status.clone();
        ClaimStatus { conditions, requeued_at, earmarked, last_use, ..ClaimStatus::default() }
    }

    pub(super) fn unattached(&self, claim: &Claim) -> ClaimStatus {
        if claim.is_template { self.pending(claim) } else { self.detached(claim) }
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
        let old = &claim.status;
        if let Some(grant) = self.grants.get(&claim.meta.key).filter(|_| new.phase.is_held()) {
            (new.devices, new.resource_claim) =
                (grant.cards.clone(), Some(grant.resource_claim.clone()));
        }
        new.devices.truncate(usize::try_from(new.held).unwrap_or(usize::MAX));
        new.conditions.set(self.ready(claim, &new), claim.meta.generation, self.stamp());
        if !new.phase.is_charged() {
            new.conditions.remove(EXPIRING);
        }
        if new.phase != ClaimPhase::Bound || new.node != old.node {
            new.lent = None;
            new.conditions.remove(RESOURCES_HELD);
        }
        new.lent = new.lent.map(|lent| lent.min(new.held));
        self.set_waits(claim, &mut new, waiting);
        if new == *old {
            return None;
        }
        new.rejected.retain(|rejected| self.ledger.is_in_force(rejected, self.now));
        let attached_to = new.attached.as_ref().map(|consumer| {
            let name = |kind| (consumer.kind == kind).then_some(&consumer.key.name);
            json!({"vmi": name(Kind::Vmi), "pod": name(Kind::Pod), "uid": consumer.uid})
        });
        let mut status = json!({
            "phase": new.phase,
            "heldCount": new.phase.is_charged().then_some(new.held),
            "nodeName": new.node,
            "boundAt": new.bound_at,
            "idleSince": new.idle_since,
            "requeuedAt": new.requeued_at,
            "repackedAt": new.repacked_at,
            "earmarkedNode": new.earmarked,
            "attachedTo": attached_to,
            "rejectedNodes": Some(&new.rejected).filter(|rejected| !rejected.is_empty()),
            "conditions": new.conditions,
        });
        if let Some(last_use) = new.last_use.as_ref().filter(|_| new.last_use != old.last_use) {
            status["lastUse"] = last_use.patch(old.last_use.as_deref());
        }
        if old.lent.or(new.lent).is_some() {
            status["lentCount"] = json!(new.lent);
        }
        if old.borrowed.max(new.borrowed) > 0 {
            status["borrowedCount"] = json!(Some(new.borrowed).filter(|it| *it > 0));
        }
        if !(old.devices.is_empty() && new.devices.is_empty()) {
            status["devices"] = json!(Some(&new.devices).filter(|devices| !devices.is_empty()));
            status["resourceClaimName"] = json!(new.resource_claim);
        }
        let purpose = purpose(old, &new);
        let waited = (!old.phase.is_charged() && new.phase.is_held()).then(|| Waited::ToBind {
            class: claim.class.clone(),
            time: self.since(old.requeued_at.unwrap_or(claim.meta.created)),
        });
        let recalled = old.conditions.get(WAITING).and_then(|it| it.last_transition_time);
        let recalled = recalled.filter(|_| {
            old.waits_for(WaitReason::Reclaiming) && new.attached.is_some() && !new.has_other_wait()
        });
        let waited = waited.or(recalled.map(|since| Waited::ToReclaim {
            class: claim.class.clone(),
            time: self.since(since),
        }));
        let event = event(claim, &new, purpose);
        Some(Write { event, waited, ..Write::status(Kind::Claim, &claim.meta, purpose, status) })
    }

    /// An earmark goes with the wait that is shown.
    fn set_waits(&self, claim: &Claim, new: &mut ClaimStatus, waiting: Waiting<'_>) {
        let (generation, stamp) = (claim.meta.generation, self.stamp());
        let condition =
            |kind, wait: &Wait| Condition::new(kind, true, wait.reason.as_str(), &wait.message);
        let had_other = claim.status.has_other_wait();
        let has_other = match waiting {
            Waiting::Set(Some(wait)) => {
                new.conditions.set(condition(WAITING, wait), generation, stamp);
                new.earmarked = wait.earmark.clone();
                true
            }
            Waiting::Set(None) => false,
            Waiting::AsItIs => had_other,
            Waiting::Resize(wait) => {
                new.conditions.set(condition(RESIZING, wait), generation, stamp);
                had_other
            }
        };
        if !new.phase.is_charged() || new.held == claim.count {
            new.conditions.remove(RESIZING);
        }
        if has_other {
            return;
        }
        let Some(resizing) = new.conditions.get(RESIZING).cloned() else {
            new.earmarked = None;
            return new.conditions.remove(WAITING);
        };
        new.conditions.set(Condition { kind: WAITING.into(), ..resizing }, generation, stamp);
        match waiting {
            Waiting::Resize(wait) => new.earmarked = wait.earmark.clone(),
            _ if had_other => new.earmarked = None,
            _ => {}
        }
    }

    fn ready(&self, claim: &Claim, status: &ClaimStatus) -> Condition {
        let what = units(status.held, &claim.class);
        let node = status.node.as_deref().unwrap_or("its node");
        let (reason, message) = match status.phase {
            ClaimPhase::Bound => ("Bound", format!("Holds {what} on {node}")),
            ClaimPhase::Attached => ("Attached", format!("Holds {what} on {node}")),
            ClaimPhase::Lost => (
                "Lost",
                format!("Lost {what} on {node}. It keeps its budget, and is first in line for another node"),
            ),
            ClaimPhase::Released if claim.is_past_expiry(self.now) => (
                EXPIRED,
                "Past its expiresAt, so it holds and costs nothing. It queues again when that is extended".into(),
            ),
            // Until it has been queued again, this is how we know that it must be.
            ClaimPhase::Released if claim.is_expired() => (EXPIRED, "About to queue again".into()),
            ClaimPhase::Released => (
                IDLE,
                "Idle for too long, so it holds and costs nothing. It queues again when a VM or pod names it".into(),
            ),
            ClaimPhase::Pending => ("Pending", "Holds nothing yet, and costs nothing".into()),
        };
        Condition::new(READY, status.phase.is_held(), reason, &message)
    }
}

fn purpose(old: &ClaimStatus, new: &ClaimStatus) -> Purpose {
    let is_waiting = |status: &ClaimStatus| status.conditions.get(WAITING).is_some();
    match (old.phase, new.phase) {
        (from, ClaimPhase::Released) if from != ClaimPhase::Released => Purpose::Release,
        (ClaimPhase::Released, ClaimPhase::Pending) => Purpose::Requeue,
        (from, to) if !from.is_held() && to.is_held() => Purpose::Bind,
        (from, ClaimPhase::Lost) if from.is_held() => Purpose::Lose,
        _ if new.repacked_at > old.repacked_at => Purpose::Repack,
        _ if new.held > old.held => Purpose::Grow,
        (_, to) if to.is_held() && old.node != new.node => Purpose::Move,
        _ if new.held < old.held => Purpose::Shrink,
        _ if old.attached != new.attached && new.attached.is_some() => Purpose::Attach,
        _ if old.attached != new.attached => Purpose::Detach,
        _ if new.borrowed < old.borrowed => Purpose::EndLoan,
        _ if new.lent != old.lent => Purpose::Lend,
        _ if new.devices != old.devices || new.resource_claim != old.resource_claim => {
            Purpose::ReplaceDevices
        }
        _ if new.earmarked.is_some() && new.earmarked != old.earmarked => Purpose::Earmark,
        _ if new.last_use != old.last_use => Purpose::RecordUse,
        _ if is_waiting(old) && is_waiting(new) && old.earmarked == new.earmarked => {
            Purpose::Reword
        }
        _ => Purpose::Explain,
    }
}

fn event(claim: &Claim, new: &ClaimStatus, purpose: Purpose) -> Option<Event> {
    let regarding = Regarding::new(Kind::Claim, &claim.meta);
    let ready = || new.conditions.get(READY).map(|ready| ready.message.as_str());
    let moved = || Some(format!("Moved from {} to {}", claim.home()?, new.node.as_ref()?));
    let is_gone = |old: &&Card| !new.devices.iter().any(|it| old.is_same(it));
    let gone = Vec::from_iter(claim.status.devices.iter().filter(is_gone).map(|card| &card.device));
    match purpose {
        _ if !gone.is_empty() && new.node == claim.status.node && new.held >= claim.status.held => {
            let now = listed(new.devices.iter().map(|card| &card.device));
            let message = format!(
                "It no longer has the card that was {}. Its devices are {now}",
                listed(gone)
            );
            Some(regarding.warning("DevicesReplaced", message))
        }
        Purpose::Lose => {
            let (what, node) = (units(new.held, &claim.class), new.node.as_ref()?);
            Some(regarding.warning("Lost", format!("Node {node} can no longer hold its {what}. It keeps its budget, and is first in line for another node")))
        }
        Purpose::Move => Some(regarding.notice("Moved", moved()?)),
        _ if claim.is_template => None,
        // An order that is booked at once has nothing to tell, and an event costs the API server a write.
        Purpose::Bind if claim.status == ClaimStatus::default() => None,
        Purpose::Bind => Some(regarding.notice("Bound", ready()?)),
        Purpose::Repack => {
            Some(regarding.notice("Moved", format!("{}, to make room for another order", moved()?)))
        }
        Purpose::Grow | Purpose::Shrink => Some(regarding.notice("Resized", ready()?)),
        Purpose::Release => Some(regarding.warning("Released", ready()?)),
        _ => None,
    }
}
