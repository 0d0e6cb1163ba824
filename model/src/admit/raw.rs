//! Pods and VMIs that ask for GPUs by resource name, with no annotation.

use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::names::{CLAIMS_ANNOTATION, MAX_UNITS};
use serde_json::Value;

use super::view::View;
use super::{Halt, Verdict, edit, route};
use crate::RawResourceNames;
use crate::objects::{Claim, ConsumerRef, Name, Pod, Resources};
use crate::policy::{self, Unusable, User};
use crate::words::{NODE_NAME, listed};

/// The GPUs among the requests.
pub(super) fn gpus(view: &View<'_>, requests: &Resources) -> Result<Resources, Halt> {
    let mut gpus = Resources::default();
    for (name, units) in requests.iter() {
        if view.is_gpu(name)? {
            gpus.add(name, units);
        }
    }
    Ok(gpus)
}

pub(super) fn pod(
    view: &View<'_>,
    pod: &Pod,
    vmi: Option<&ConsumerRef>,
    object: &mut Value,
) -> Result<Verdict, Halt> {
    let rules = &view.ledger.rules;
    let gpus = gpus(view, &pod.requests)?;
    let vm = vmi.filter(|_| !pod.is_migration_target).map(|vmi| &vmi.key.name);
    // A VM's claims can follow it only to units that have been booked for it.
    let brings_claims = |vmi: &ConsumerRef| view.ledger.attached_claims(&vmi.id()).next().is_some();
    let asks_for_gang = pod.gang.as_ref().is_some_and(|gang| gang.owner.is_some());
    let is_always_booked = match rules.raw_resource_names {
        RawResourceNames::Allowed => asks_for_gang || pod.borrows,
        setting => setting == RawResourceNames::Booked,
    };
    let is_routed = route::scheduler(view, pod, vmi).is_some();
    let tied =
        if is_always_booked && !is_routed { Vec::new() } else { claims_for(view, vm, &gpus)? };
    let is_booked = is_always_booked
        || vmi.is_some_and(|vmi| pod.is_migration_target && brings_claims(vmi))
        || !tied.is_empty();
    let has_class = view.classes().iter().any(|class| gpus.get(&class.spec.resource) > 0);
    // What could not be read is left to the controller, which lets go a pod that no class serves.
    let is_in_doubt = view.live.has_failure() && (is_booked || vm.is_some());
    let is_ours = is_booked && has_class;
    if !is_ours && !is_in_doubt {
        return Ok(if is_booked { Verdict::default() } else { unbooked(view, "pod", &gpus) });
    }
    if pod.node.is_some() {
        return Ok(Verdict::refuse(NODE_NAME));
    }
    let classes = view.classes();
    let classes_with = |resource: &Name| {
        Vec::from_iter(classes.iter().copied().filter(|it| it.spec.resource == *resource))
    };
    if let Some(pending) = pod.pending.as_ref().filter(|_| is_routed) {
        // Its class follows from its node, so it gets the tolerations of all that it could have.
        let of_classes =
            gpus.iter().flat_map(|(it, _)| classes_with(it)).flat_map(|it| &it.spec.tolerations);
        edit::tolerate(
            object,
            &pending.needs,
            of_classes.chain(tied.iter().flat_map(|it| it.tolerations())),
        );
    }
    let can_have = |(resource, asked): (&Name, u64)| {
        let own =
            tied.iter().filter(|claim| view.ledger.resource_of(&claim.class) == Some(resource));
        let (units, classes) =
            (asked.saturating_sub(own.map(|it| it.units()).sum()), classes_with(resource));
        units == 0
            || classes.is_empty()
            || classes.into_iter().any(|it| route::can_order(view, [(it, units)]))
    };
    let is_ready = is_routed
        && tied.iter().all(|it| route::is_free_for(view, it, vmi))
        && gpus.iter().all(can_have);
    Ok(route::send(view, pod, vmi, is_ready, object))
}

pub(super) fn vmi(
    view: &View<'_>,
    devices: &Resources,
    vm: Option<&Name>,
) -> Result<Verdict, Halt> {
    let gpus = gpus(view, devices)?;
    let is_booked = view.ledger.rules.raw_resource_names == RawResourceNames::Booked
        || !claims_for(view, vm, &gpus)?.is_empty();
    Ok(if is_booked { Verdict::default() } else { unbooked(view, "VM", &gpus) })
}

fn claims_for<'a>(
    view: &'a View<'_>,
    vm: Option<&Name>,
    gpus: &Resources,
) -> Result<Vec<&'a Claim>, Halt> {
    let mut tied = Vec::new();
    if vm.is_none() || gpus.is_empty() {
        return Ok(tied);
    }
    for claim in view.claims_in_namespace()?.into_iter().filter(|claim| claim.for_vm.as_ref() == vm)
    {
        let rules_out = |obstacle| match obstacle {
            Unusable::Deleting => claim.status.attached.is_none(),
            other => other == Unusable::Expired && !claim.stops_on_expiry,
        };
        if !policy::obstacles_to_use(claim, User { vm, ..User::default() }).any(rules_out)
            && view.class(&claim.class)?.is_some_and(|class| gpus.get(&class.spec.resource) > 0)
        {
            tied.push(claim);
        }
    }
    Ok(tied)
}

/// The answer under `forbidden` and `allowed`.
fn unbooked(view: &View<'_>, what: &str, gpus: &Resources) -> Verdict {
    if gpus.is_empty() {
        return Verdict::default();
    }
    let classes = view.classes();
    let entry = |(resource, units): (&Name, u64)| {
        let class = classes.iter().find(|class| class.spec.resource == *resource)?;
        let count = u32::try_from(units).unwrap_or(MAX_UNITS).min(MAX_UNITS);
        Some(Entry::Template { class_name: class.name().to_string(), count })
    };
    let annotation =
        gpus.iter().map(entry).collect::<Option<_>>().and_then(|entries| Claims::new(entries).ok());
    let advice = match annotation {
        Some(claims) => format!("Use the annotation {CLAIMS_ANNOTATION}: '{claims}' instead"),
        None => format!(
            "Ask an administrator for a GPUClass with that name, and use the annotation {CLAIMS_ANNOTATION}"
        ),
    };
    let asked =
        format!("The {what} asks for {} with no claim", listed(gpus.iter().map(|(name, _)| name)));
    match view.ledger.rules.raw_resource_names {
        RawResourceNames::Forbidden => {
            Verdict::refuse(format!("{asked}, which this cluster forbids. {advice}"))
        }
        _ => {
            Verdict::default().warning(format!("{asked}, so nothing is reserved for it. {advice}"))
        }
    }
}
