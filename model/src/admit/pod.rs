//! The pin webhook, and the pass that checks its work after all other mutators.

use gpuclaim_api::annotation::Claims;
use gpuclaim_api::names::{BORROW_ANNOTATION, NODE_ANNOTATION, SCHEDULER_NAME};
use serde_json::Value;

use super::set::Set;
use super::view::View;
use super::{
    Decision, Halt, Submission, Verdict, claim_set, devices, edit, gang, launcher, parse, quota,
    raw, route,
};
use crate::Read;
use crate::objects::{DEFAULT_SCHEDULER, Kind, Pod, Resources, is_dra_resource};
use crate::policy::Unorderable;
use crate::schedule::MOST_RULES;
use crate::wait::Wait;
use crate::words::{NODE_NAME, capital};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

pub(super) fn mutate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let mut object = submission.object.clone();
    let mut pod: Pod = parse(&object)?;
    if is_mirror(submission) {
        return Ok(Verdict::default());
    }
    if !object["metadata"]["annotations"][NODE_ANNOTATION].is_null() {
        edit::unpin(&mut object);
        pod = parse(&object)?;
    }
    if pod.looks_like_launcher && submission.username != launcher::controller(view) {
        // KubeVirt may have been installed a moment ago.
        view.fetch([Read::all(Kind::KubeVirt, "")])?;
    }
    if pod.is_migration_target && !pod.device_uses.is_empty() {
        return Ok(Verdict::refuse(
            "A VM whose GPUs come through DRA cannot be migrated. Stop it and start it again",
        ));
    }
    let vmi = match launcher::identify(view, submission.username, &pod) {
        Ok(vmi) => vmi,
        Err(forgery) => return Ok(Verdict::refuse(forgery)),
    };
    if let Some(fault) = devices::fault(&pod.device_uses, !pod.is_raw()) {
        return Ok(Verdict::refuse(fault));
    }
    // A launcher has those of its VMI, under which KubeVirt looks for the devices.
    if vmi.is_none() && !pod.is_raw() {
        devices::remove_references(&mut object);
        pod.device_uses = Default::default();
    }
    let mut given = Resources::default();
    if let Some(fault) = gang::fault(view, &pod, &object)? {
        return Ok(Verdict::refuse(fault));
    }
    let verdict = match (&pod.annotation, &vmi) {
        _ if pod.claim_set.is_some() && pod.node.is_some() => Verdict::refuse(NODE_NAME),
        _ if let Some(name) = &pod.claim_set => {
            claim_set::pod(view, submission, (&pod, vmi.as_ref()), name, &mut object, &mut given)?
        }
        (None, _) => raw::pod(view, &pod, vmi.as_ref(), &mut object)?,
        (Some(Err(error)), _) => Verdict::refuse(capital(error)),
        (Some(Ok(_)), _) if pod.node.is_some() => Verdict::refuse(NODE_NAME),
        (Some(Ok(claims)), Some(vmi)) => launcher::admit(view, &pod, claims, vmi, &mut object)?,
        (Some(Ok(claims)), None) => plain(view, submission, &pod, claims, &mut object, &mut given)?,
    };
    if verdict.decision != Decision::Allow {
        return Ok(verdict);
    }
    // The quota will count the GPUs that we have added.
    given.iter().for_each(|(resource, units)| pod.requests.add(resource, units));
    let is_routed =
        view.ledger.is_routed(&pod) || object["spec"]["schedulerName"] == SCHEDULER_NAME;
    let is_booked = is_routed || edit::is_gated_or_pinned(&object);
    if is_booked && let Some(message) = quota::refusal(view, &pod, vmi.as_ref())? {
        return Ok(Verdict::refuse(message));
    }
    let mixed = gang::warning(view, &pod, &object).filter(|_| is_booked);
    if is_booked && mixed.is_none() && pod.gang.is_some() && view.ledger.shape_of(&pod).is_some() {
        edit::gate(&mut object);
    }
    let rules = pod.pending.as_ref().map_or(0, |pending| pending.needs.rule_count());
    let too_many = (rules > MOST_RULES && !is_routed && edit::is_gated_or_pinned(&object)).then(|| {
        format!("The pod has {rules} node selectors, affinity values and volumes. With more than {MOST_RULES}, it can start only on the node that already holds its claims. Use fewer")
    });
    Ok(Verdict { warnings: verdict.warnings, ..Verdict::change(submission.object, object) }
        .warning(too_many)
        .warning(futile_borrowing(view, &pod))
        .warning(mixed))
}

/// Only one template claim can be lent units.
fn futile_borrowing(view: &View<'_>, pod: &Pod) -> Option<String> {
    let can_borrow =
        pod.claim_set.is_some() || (pod.gang.is_none() && view.ledger.shape_of(pod).is_some());
    (pod.borrows && !can_borrow).then(|| {
        format!("The annotation {BORROW_ANNOTATION} has no effect: a borrower asks for GPUs of one class, by resource name or with one claimTemplate, names no claim, and is in no gang")
    })
}

/// A kubelet's record of a static pod. That runs already, and a refusal would only hide its GPUs from the ledger.
fn is_mirror(submission: &Submission<'_>) -> bool {
    submission.username.starts_with("system:node:")
        && submission.object["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
}

/// `given` gets the units that are added to the pod's requests.
pub(super) fn plain(
    view: &View<'_>,
    submission: &Submission<'_>,
    pod: &Pod,
    claims: &Claims,
    object: &mut Value,
    given: &mut Resources,
) -> Result<Verdict, Halt> {
    let set = Set::look_up(view, claims, None)?;
    let (mut faults, gaps) = (set.misuses(None), set.gaps(view));
    // A pod can wait at the gate for the other obstacles to end.
    let is_lasting = |it: &Unorderable| matches!(it, Unorderable::AboveMaxCount { .. });
    let lasting = set.obstacles_to_order(view).into_iter().filter(is_lasting);
    faults.extend(lasting.map(|it| Wait::from(it).message));
    if gaps.is_empty() {
        faults.extend(set.excess(view, &pod.requests)?);
    } else if raw::gpus(view, &pod.requests)?.is_empty() {
        // Its requests cannot be changed later, so it could only ever start without GPUs.
        faults.extend(gaps);
    }
    if !faults.is_empty() {
        return Ok(Verdict::refuse_all(faults));
    }
    *given = set
        .units(|item| item.units)
        .only(|resource| pod.requests.get(resource) == 0 && !is_dra_resource(resource));
    let (receiver, doubt) = receiver(object);
    given.iter().for_each(|(resource, units)| edit::give(object, receiver, resource, units));
    let references = devices::add_references(submission, &set, object);
    let given_devices = references.iter().filter(|it| devices::give(object, receiver, it)).count();
    set.mark_and_tolerate(pod, object);
    let verdict = if references.is_empty() {
        route::send(view, pod, None, set.is_ready(view, None), object)
    } else {
        // Our scheduler would only hand it back, and may be down.
        if object["spec"]["schedulerName"] == SCHEDULER_NAME {
            object["spec"]["schedulerName"] = DEFAULT_SCHEDULER.into();
        }
        route::gate(pod, object)
    };
    Ok(verdict.warning(doubt.filter(|_| !given.is_empty() || given_devices > 0)))
}

/// The index of the container that gets the units for which none asks, and a warning if that is a guess.
fn receiver(pod: &Value) -> (usize, Option<String>) {
    let containers = pod["spec"]["containers"].as_array().map_or(&[][..], Vec::as_slice);
    let hint = pod["metadata"]["annotations"][DEFAULT_CONTAINER].as_str();
    if let Some(index) = hint.and_then(|hint| containers.iter().position(|it| it["name"] == hint)) {
        return (index, None);
    }
    let doubt = (containers.len() > 1).then(|| {
        format!(
            "The GPUs go to the first container, {}. For another, name it in the annotation {DEFAULT_CONTAINER}",
            containers[0]["name"]
        )
    });
    (0, doubt)
}

/// The final pod must be routed or at the gate, or be where the pin webhook would put it now.
pub(super) fn validate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let pod: Pod = parse(submission.object)?;
    // The controller judges a pod that waits for us once more, so only a refusal needs its claims read again.
    if view.ledger.waits_for_us(&pod) {
        let verdict = mutate(&View { trusts_claims: true, ..view.clone() }, submission)?;
        if !matches!(verdict.decision, Decision::Refuse(_)) {
            return Ok(Verdict::default());
        }
    }
    let expected: Pod = match mutate(view, submission)?.decision {
        Decision::Allow => return Ok(Verdict::default()),
        Decision::Refuse(message) => return Ok(Verdict::refuse(message)),
        Decision::Change(object) => parse(&object)?,
    };
    let is_as_expected = !view.ledger.waits_for_us(&expected)
        && expected.our_pin() == pod.our_pin()
        && pod.device_uses.is_empty();
    if view.ledger.waits_for_us(&pod) || is_as_expected {
        return Ok(Verdict::default());
    }
    if view.live.has_failure() {
        return Ok(Verdict::refuse(
            "gpuclaim could not read claims or classes from the API server, so it cannot confirm that the pod may have its GPUs. Try again",
        ));
    }
    Ok(Verdict::refuse(
        "The pod would start without its GPUs being booked. Try again. If this repeats, another mutating webhook adds GPUs or changes the pod's scheduler, scheduling gates or node affinity after gpuclaim's has run. If it adds GPUs, ask for them in the manifest itself",
    ))
}
