//! The pin webhook, and the pass that checks its work after all other mutators.

use gpuclaim_api::annotation::Claims;
use gpuclaim_api::names::{NODE_ANNOTATION, SCHEDULER_NAME};
use serde_json::Value;

use super::set::Set;
use super::view::View;
use super::{Decision, Halt, Submission, Verdict, edit, launcher, parse, quota, raw, route};
use crate::objects::{Pod, Resources};
use crate::policy::Unorderable;
use crate::schedule::MOST_RULES;
use crate::wait::Wait;
use crate::words::{NODE_NAME, capital};

pub(super) fn mutate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let mut object = submission.object.clone();
    let mut pod: Pod = parse(&object)?;
    if !object["metadata"]["annotations"][NODE_ANNOTATION].is_null() {
        edit::unpin(&mut object);
        pod = parse(&object)?;
    }
    let vmi = match launcher::identify(view, submission.username, &pod) {
        Ok(vmi) => vmi,
        Err(forgery) => return Ok(Verdict::refuse(forgery)),
    };
    let mut given = Resources::default();
    let verdict = match (&pod.annotation, &vmi) {
        (None, _) => raw::pod(view, &pod, vmi.as_ref(), &mut object)?,
        (Some(Err(error)), _) => Verdict::refuse(capital(error)),
        (Some(Ok(_)), _) if pod.node.is_some() => Verdict::refuse(NODE_NAME),
        (Some(Ok(claims)), Some(vmi)) => launcher::admit(view, &pod, claims, vmi, &mut object)?,
        (Some(Ok(claims)), None) => plain(view, &pod, claims, &mut object, &mut given)?,
    };
    if verdict.decision != Decision::Allow {
        return Ok(verdict);
    }
    // The quota will count the GPUs that we have added.
    given.iter().for_each(|(resource, units)| pod.requests.add(resource, units));
    let is_routed =
        view.ledger.is_routed(&pod) || object["spec"]["schedulerName"] == SCHEDULER_NAME;
    if (is_routed || edit::is_gated_or_pinned(&object))
        && let Some(message) = quota::refusal(view, &pod, vmi.as_ref())?
    {
        return Ok(Verdict::refuse(message));
    }
    let rules = pod.pending.as_ref().map_or(0, |pending| pending.needs.rule_count());
    let too_many = (rules > MOST_RULES && !is_routed && edit::is_gated_or_pinned(&object)).then(|| {
        format!("The pod has {rules} node selectors, affinity values and volumes. Above {MOST_RULES} gpuclaim searches no node for it, so it starts only where its claims are held already. Use fewer")
    });
    Ok(Verdict { warnings: verdict.warnings, ..Verdict::change(submission.object, object) }
        .warning(too_many))
}

/// `given` gets the units that are added to the pod's requests.
fn plain(
    view: &View<'_>,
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
    *given = set.units(|item| item.units).only(|resource| pod.requests.get(resource) == 0);
    given.iter().for_each(|(resource, units)| edit::give(object, resource, units));
    set.mark_and_tolerate(pod, object);
    Ok(route::send(view, pod, None, set.is_ready(view, None), object))
}

/// The final pod must be routed or at the gate, or be where the pin webhook would put it now.
pub(super) fn validate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let pod: Pod = parse(submission.object)?;
    let expected: Pod = match mutate(view, submission)?.decision {
        Decision::Allow => return Ok(Verdict::default()),
        Decision::Refuse(message) => return Ok(Verdict::refuse(message)),
        Decision::Change(object) => parse(&object)?,
    };
    if view.ledger.waits_for_us(&pod)
        || (!view.ledger.waits_for_us(&expected) && expected.our_pin() == pod.our_pin())
    {
        return Ok(Verdict::default());
    }
    if view.live.has_failure() {
        return Ok(Verdict::refuse(
            "gpuclaim could not read claims or classes from the API server, so it cannot confirm that the pod may have its GPUs. Try again",
        ));
    }
    Ok(Verdict::refuse(
        "The pod uses GPUs, but has neither gpuclaim's scheduler, its scheduling gate nor a pin to the node of its claims. Try again. If this repeats, a mutating webhook that runs after gpuclaim's adds the GPUs, changes the scheduler or undoes the pin: ask for the GPUs in the manifest itself",
    ))
}
