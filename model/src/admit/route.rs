//! Whether a pod goes to a scheduler that asks our extender, and whether it waits at the gate first.

use gpuclaim_api::names::SCHEDULER_NAME;
use serde_json::Value;

use super::view::View;
use super::{Halt, Verdict, edit};
use crate::ledger::Purchase;
use crate::objects::{Claim, Class, ConsumerRef, DEFAULT_SCHEDULER, Kind, Pod};
use crate::policy::{self, Unusable, User};
use crate::words::listed;
use crate::{Read, WhenNotReady};

/// The scheduler that is to place the pod. With none, the controller chooses its node and pins it.
pub(super) fn scheduler(
    view: &View<'_>,
    pod: &Pod,
    vmi: Option<&ConsumerRef>,
) -> Option<&'static str> {
    let is_denied = vmi.is_some() && view.ledger.rules.when_not_ready == WhenNotReady::Deny;
    match pod.pending.as_ref()?.scheduler.as_str() {
        // Its devices must be allocated before a scheduler sees it.
        _ if !pod.device_uses.is_empty() => None,
        SCHEDULER_NAME => Some(SCHEDULER_NAME),
        DEFAULT_SCHEDULER if !is_denied => view.ledger.route(),
        _ => None,
    }
}

/// Routes the pod, or else gates it. One that is routed is gated too, unless `is_ready`.
pub(super) fn send(
    view: &View<'_>,
    pod: &Pod,
    vmi: Option<&ConsumerRef>,
    is_ready: bool,
    object: &mut Value,
) -> Verdict {
    let Some(scheduler) = scheduler(view, pod, vmi) else { return gate(pod, object) };
    *edit::at(object, &["spec", "schedulerName"]) = scheduler.into();
    // Behind another party's gate, what is ready now may not be by the time that is lifted.
    if !is_ready || pod.has_foreign_gate() || view.live.has_failure() {
        edit::gate(object);
    }
    Verdict::default()
}

/// Leaves the choice of its node to the controller.
pub(super) fn gate(pod: &Pod, object: &mut Value) -> Verdict {
    edit::gate(object);
    Verdict::default().warning(cancelled_rules(pod))
}

/// Whether the namespace may order and can afford these units now.
pub(super) fn can_order<'a>(
    view: &View<'_>,
    orders: impl IntoIterator<Item = (&'a Class, u64)>,
) -> bool {
    let mut purchase = Purchase::default();
    for (class, units) in orders {
        if !view.ledger.rules.enabled || view.obstacles_to_order(class, units).next().is_some() {
            return false;
        }
        purchase.ask(view.ledger.limits_on(class.name()), units);
    }
    purchase.is_empty() || view.ledger.afford(&view.namespace, &purchase).is_ok()
}

/// Whether the claim holds its units, and no other workload has it or waits for it.
pub(super) fn is_free_for(view: &View<'_>, claim: &Claim, vmi: Option<&ConsumerRef>) -> bool {
    let id = vmi.map(ConsumerRef::id);
    let user = User { id: id.as_ref(), vm: vmi.map(|vmi| &vmi.key.name), now: None };
    let is_attached = id.as_ref().is_some_and(|id| claim.is_attached_to(id));
    claim.home().is_some()
        && !awaits_hand_over(view, claim)
        && !claim.is_resizing()
        && policy::obstacles_to_use(claim, user).all(|it| it == Unusable::Template)
        && (is_attached
            || view
                .ledger
                .users(claim)
                .all(|other| Some(other.id()) == id || other.waiting.is_none()))
}

/// Whether borrowers or a placeholder may have the claim's units. The scheduler would preempt others for those.
pub(super) fn awaits_hand_over(view: &View<'_>, claim: &Claim) -> bool {
    let is_shared = view.ledger.is_shared_when_idle(claim);
    claim.status.is_changing_hands()
        || (is_shared && (claim.status.attached.is_none() || claim.status.has_other_wait()))
}

pub(super) fn cancelled_rules(pod: &Pod) -> Option<String> {
    let pending = pod.pending.as_ref()?;
    let rules = listed(pending.hard_rules.iter().chain(&pending.soft_rules));
    (!rules.is_empty()).then(|| {
        format!("gpuclaim chooses this pod's node itself, with no regard for its {rules}. A required rule can leave it Pending")
    })
}

/// A manifest that spells out the default scheduler could otherwise not be applied a second time.
pub(super) fn restore_scheduler(object: &Value, old: &Value) -> Verdict {
    let mut new = object.clone();
    if old["spec"]["schedulerName"] == SCHEDULER_NAME
        && object["spec"]["schedulerName"] == DEFAULT_SCHEDULER
    {
        new["spec"]["schedulerName"] = SCHEDULER_NAME.into();
    }
    Verdict::change(object, new)
}

/// A routed pod has neither gate nor pin, so whoever may bind it could take units that are held.
pub(super) fn validate_binding(view: &View<'_>, binding: &Value) -> Result<Verdict, Halt> {
    let name = binding["metadata"]["name"].as_str().filter(|_| binding["target"].is_object());
    let malformed = || Halt::Malformed("the review's object is not a Binding".into());
    let key = view.key(name.ok_or_else(malformed)?);
    view.fetch([Read::one(Kind::Pod, &key)])?;
    let is_ours =
        |pod: &Pod| view.ledger.is_routed(pod) && !view.ledger.gpus(&pod.requests).is_empty();
    Ok(if view.get(&key).is_some_and(is_ours) {
        Verdict::refuse(
            "this pod's GPUs are booked when the scheduler binds it, so it cannot be bound by hand. To choose its node, give it a nodeSelector",
        )
    } else {
        Verdict::default()
    })
}
