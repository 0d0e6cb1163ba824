//! Early answers to the order of a claim set, and the admission of workloads that name one.

use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::names::{CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION};
use jiff::Timestamp;
use serde_json::Value;

use super::set::unknown_class;
use super::view::View;
use super::{Decision, Halt, Submission, Verdict, claim, edit, launcher, parse, pod, raw, route};
use crate::objects::{ClaimSet, ConsumerRef, Kind, Name, Node, Pod, Resources};
use crate::wait::Wait;
use crate::{Read, WhenNotReady};

pub(super) fn validate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let (set, old) = (parse::<ClaimSet>(submission.object)?, submission.old::<ClaimSet>()?);
    let (template, old_template) = (&set.template, old.as_ref().map(|old| &old.template));
    let expiry = |object: &Value| object["spec"]["template"]["expiresAt"].clone();
    let mut faults = claim::edit_faults(
        view,
        template,
        old_template,
        [submission.object, submission.old_object].map(expiry),
    )?;
    let grows = old
        .as_ref()
        .is_none_or(|old| set.replicas > old.replicas || template.count > old.template.count);
    let mut verdict = Verdict::default();
    match view.class(&template.class)? {
        _ if !grows => {}
        Some(class) => {
            faults.extend(
                view.obstacles_to_order(class, template.count).map(|it| Wait::from(it).message),
            );
            let wait = view.ledger.lasting_wait(&set, submission.now);
            verdict = verdict.warning(wait.map(|why| format!("The claim set will wait. {why}")));
        }
        None => {
            verdict = verdict.warning(format!(
                "The claim set will wait. {}",
                unknown_class(view, &template.class)
            ))
        }
    }
    if !faults.is_empty() {
        view.fetch_surroundings()?;
        return Ok(Verdict::refuse_all(faults));
    }
    let is_on_a_node =
        |key: &Name| view.ledger.all::<Node>().any(|it| it.labels.get(key).is_some());
    let unknown_key = set.spread_key.as_ref().filter(|key| !is_on_a_node(key));
    let verdict = verdict.warning(unknown_key.map(|key| {
        format!("No node has the label {key}, so spreadTopologyKey has no effect. `kubectl get nodes --show-labels` lists the labels")
    }));
    claim::with_edit_warnings(verdict, view, template, old_template, submission.now)
}

/// What is wrong with the annotation itself, whichever sets exist.
pub(super) fn annotation_fault(name: &Name, has_claims: bool) -> Option<String> {
    if has_claims {
        return Some(format!(
            "A workload cannot have both {CLAIMS_ANNOTATION} and {CLAIM_SET_ANNOTATION}. Remove one"
        ));
    }
    let is_a_name = Claims::new(vec![Entry::Claim(name.to_string())])
        .and_then(|it| it.with_ordinal(None))
        .is_ok();
    (!is_a_name).then(|| {
        let name: String = name.chars().take(80).collect();
        format!("The annotation {CLAIM_SET_ANNOTATION} is {name:?}, which is not the name of one GPUClaimSet. Write the name alone, such as train")
    })
}

/// The set that a workload names, or a sentence that says why it cannot use that now.
pub(super) fn look_up<'a>(
    view: &View<'a>,
    name: &Name,
    now: Timestamp,
) -> Result<Result<&'a ClaimSet, String>, Halt> {
    let key = view.key(name);
    view.fetch([Read::one(Kind::ClaimSet, &key)])?;
    let set = view.get::<ClaimSet>(&key).ok_or_else(|| Wait::no_claim_set(name));
    let usable = |set: &'a ClaimSet| {
        Wait::unusable_set(set, set.template.is_past_expiry(now)).map_or(Ok(set), Err)
    };
    Ok(set.and_then(usable).map_err(|wait| wait.message))
}

/// A workload on a set is given what a `claimTemplate` of one member's size would give it.
pub(super) fn as_template(class: &Name, units: u64) -> Option<Claims> {
    let entry = Entry::Template { class_name: class.to_string(), count: units.try_into().ok()? };
    Claims::new(vec![entry]).ok()
}

/// Only the controller knows which member is idle, so the pod is always gated.
pub(super) fn pod(
    view: &View<'_>,
    submission: &Submission<'_>,
    (pod, vmi): (&Pod, Option<&ConsumerRef>),
    name: &Name,
    object: &mut Value,
    given: &mut Resources,
) -> Result<Verdict, Halt> {
    if let Some(fault) = annotation_fault(name, pod.annotation.is_some()) {
        return Ok(Verdict::refuse(fault));
    }
    if let (Some(vmi), WhenNotReady::Deny) = (vmi, view.ledger.rules.when_not_ready) {
        return denied_launcher(view, pod, vmi, name, object);
    }
    let found = look_up(view, name, submission.now)?;
    let verdict = match found.map(|set| (set, as_template(&set.template.class, set.template.count)))
    {
        Ok((set, Some(claims))) if vmi.is_none() => {
            let verdict = pod::plain(view, submission, pod, &claims, object, given)?;
            let tolerated = parse::<Pod>(object)?.pending.unwrap_or_default();
            edit::tolerate(object, &tolerated.needs, set.template.tolerations());
            verdict
        }
        // Its requests cannot be changed later, so it could only ever start without GPUs.
        Err(why) if raw::gpus(view, &pod.requests)?.is_empty() => Verdict::refuse(why),
        _ => route::send(view, pod, vmi, false, object),
    };
    if verdict.decision == Decision::Allow {
        edit::mark(object);
        edit::gate(object);
    }
    Ok(verdict)
}

/// Under `whenNotReady: deny`, the controller has chosen the VMI's claim before its launcher comes.
fn denied_launcher(
    view: &View<'_>,
    pod: &Pod,
    vmi: &ConsumerRef,
    name: &Name,
    object: &mut Value,
) -> Result<Verdict, Halt> {
    let attached = view.claims_in_namespace()?.into_iter().find(|it| it.is_attached_to(&vmi.id()));
    let claims = attached.and_then(|claim| match claim.is_template {
        true => as_template(&claim.class, claim.count),
        false => Claims::new(vec![Entry::Claim(claim.name().to_string())]).ok(),
    });
    match claims {
        Some(claims) => launcher::admit(view, pod, &claims, vmi, object),
        None if view.live.has_failure() => Ok(route::send(view, pod, Some(vmi), false, object)),
        None => Ok(Verdict::refuse(format!(
            "No member of GPUClaimSet {name} is attached to {vmi} yet. KubeVirt tries again by itself; `kubectl gpu why vm/{}` says what it waits for",
            vmi.key.name
        ))),
    }
}
