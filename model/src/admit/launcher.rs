//! Pods that run a VMI.

use std::collections::BTreeSet;

use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::names::SCHEDULER_NAME;
use serde_json::Value;

use super::set::{Item, Set};
use super::view::View;
use super::{Halt, Verdict, edit, route};
use crate::WhenNotReady;
use crate::ledger::Source;
use crate::objects::{ConsumerRef, Kind, Name, Node, Pod, VolumeClaim};
use crate::schedule::may_start_on;
use crate::words::listed;

/// The only user whose launchers are believed.
pub(super) fn controller(view: &View<'_>) -> String {
    view.ledger.rules.kubevirt_controller(view.all().into_iter())
}

/// The VMI that the pod runs, or why its marks are not believed.
pub(super) fn identify(
    view: &View<'_>,
    username: &str,
    pod: &Pod,
) -> Result<Option<ConsumerRef>, String> {
    if !pod.looks_like_launcher {
        return Ok(None);
    }
    let controller = controller(view);
    if username != controller {
        return Err(format!(
            "The pod has a KubeVirt launcher's owner or labels, but only {controller} may create such a pod with GPUs. Remove them; if KubeVirt runs in another namespace, set gpuclaim's kubevirt.namespace"
        ));
    }
    match pod.controller.as_ref().filter(|owner| owner.kind == Kind::Vmi.endpoint().kind) {
        Some(owner) => Ok(Some(ConsumerRef { kind: Kind::Vmi, key: view.key(&owner.name), uid: owner.uid.clone() })),
        None => Err("The pod has a KubeVirt launcher's labels, but no VirtualMachineInstance owns it. Remove the labels, or start it through a VirtualMachine".into()),
    }
}

pub(super) fn admit(
    view: &View<'_>,
    pod: &Pod,
    claims: &Claims,
    vmi: &ConsumerRef,
    object: &mut Value,
) -> Result<Verdict, Halt> {
    let set = Set::look_up(view, claims, Some(vmi))?;
    let is_known = !view.live.has_failure();
    if set.gaps(view).is_empty() {
        let excess = set.excess(view, &pod.requests)?;
        if !excess.is_empty() && is_known {
            return Ok(Verdict::refuse_all(excess));
        }
    }
    let node = common_node(&set, vmi);
    if node.is_none() && is_known && view.ledger.rules.when_not_ready == WhenNotReady::Deny {
        let states = listed(set.0.iter().enumerate().map(|(index, item)| state(item, index, vmi)));
        return Ok(Verdict::refuse(format!(
            "The claims of {vmi} are not all attached to it on one node: {states}. KubeVirt tries again by itself; `kubectl get gpuclaims` says what they wait for"
        )));
    }
    set.mark_and_tolerate(pod, object);
    let may_be_pinned = is_known
        && pod.device_uses.is_empty()
        && !set.has_dra()
        && !pod.is_gated()
        && set.named().all(|claim| !route::awaits_hand_over(view, claim))
        // The cluster's scheduler would leave the room to a placeholder that is nominated.
        && set.named().all(|claim| view.ledger.placeholders_of(&claim.meta.key).next().is_none())
        && !needs_scheduler(view, pod, &set, vmi);
    let Some(node) = node.filter(|node| may_be_pinned && may_pin(view, pod, &set, vmi, node))
    else {
        return Ok(route::send(view, pod, Some(vmi), set.is_ready(view, Some(vmi)), object));
    };
    edit::pin(object, node);
    let has_hard_rule = pod.pending.as_ref().is_some_and(|it| !it.hard_rules.is_empty());
    Ok(Verdict::default().warning(route::cancelled_rules(pod).filter(|_| has_hard_rule)))
}

/// Whether a scheduler could choose for the pod, and a pin might not meet its rules.
fn needs_scheduler(view: &View<'_>, pod: &Pod, set: &Set<'_>, vmi: &ConsumerRef) -> bool {
    let Some(pending) =
        pod.pending.as_ref().filter(|_| route::scheduler(view, pod, Some(vmi)).is_some())
    else {
        return false;
    };
    let is_unbound = |name: &Name| {
        view.ledger.get::<VolumeClaim>(&view.key(name)).is_some_and(|it| it.volume.is_none())
    };
    pending.scheduler == SCHEDULER_NAME
        || !pending.hard_rules.is_empty()
        || pending.needs.volumes.iter().any(is_unbound)
        || set.named().count() < set.0.len()
}

/// The one node on which all of the set is held for this VMI.
fn common_node<'a>(set: &Set<'a>, vmi: &ConsumerRef) -> Option<&'a Name> {
    let id = vmi.id();
    let home = |item: &Item<'a>| {
        let is_ours = |claim: &&crate::objects::Claim| {
            claim.is_attached_to(&id)
                && claim.status.held == item.most
                && !claim.status.is_changing_hands()
        };
        item.claim.filter(is_ours).filter(|_| item.class.is_some())?.home()
    };
    let homes: BTreeSet<_> = set.0.iter().map(home).collect();
    homes.first().copied().flatten().filter(|_| homes.len() == 1)
}

/// Whatever is in doubt is left to the controller, which can move the set or say why it waits.
fn may_pin(view: &View<'_>, pod: &Pod, set: &Set<'_>, vmi: &ConsumerRef, node: &Name) -> bool {
    let (Some(node), Some(pending)) = (view.ledger.store.named::<Node>(node), &pod.pending) else {
        return false;
    };
    let consulted = [Kind::Node, Kind::Pod, Kind::VolumeClaim, Kind::Volume];
    consulted.iter().all(|kind| view.ledger.source(*kind) == Source::Listed)
        && may_start_on(view.ledger, &pending.needs, &view.namespace, set.tolerations(), node)
        && view.ledger.live_pods(&vmi.id()).next().is_none()
}

fn state(item: &Item<'_>, index: usize, vmi: &ConsumerRef) -> String {
    let Some(claim) = item.claim else {
        return match item.entry {
            Entry::Claim(name) => format!("{name} does not exist"),
            Entry::Template { .. } => {
                format!("{} is not made for it yet", vmi.template_key(index).name)
            }
        };
    };
    let node = claim.status.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    let other = claim.status.attached.as_ref().filter(|other| other.uid != vmi.uid);
    let other = other.map(|other| format!(" for another consumer, {other}")).unwrap_or_default();
    let others = if claim.status.is_changing_hands() {
        ", where other pods have yet to give its units up"
    } else {
        ""
    };
    format!("{} is {:?}{node}{other}{others}", claim.name(), claim.status.phase)
}
