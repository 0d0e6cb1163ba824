//! VMIs get one `gpus` entry for each unit of their claims.

use std::collections::BTreeSet;

use gpuclaim_api::annotation::INDEX;
use gpuclaim_api::names::{
    CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION, MAX_UNITS, gpu_entry_name, is_gpu_entry_name,
};
use serde_json::Value;

use super::set::Set;
use super::view::View;
use super::{Halt, Submission, Verdict, claim_set, devices, edit, gang, parse, raw};
use crate::Read;
use crate::objects::{
    Claim, Class, ConsumerRef, Kind, Name, Pod, Vm, Vmi, reference_name, request_name,
};
use crate::policy::{self, Unusable, User};
use crate::wait::Wait;
use crate::words::{capital, listed};

const GPUS: [&str; 4] = ["spec", "domain", "devices", "gpus"];

pub(super) fn mutate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let vmi: Vmi = parse(submission.object)?;
    let misused = vmi
        .claim_set
        .as_ref()
        .and_then(|name| claim_set::annotation_fault(name, vmi.annotation.is_some()));
    if let Some(fault) = gang::fault_of_vm(submission.object).or(misused).or_else(|| {
        devices::fault(&vmi.device_uses, vmi.annotation.is_some() || vmi.claim_set.is_some())
    }) {
        return Ok(Verdict::refuse(fault));
    }
    let of_set = match vmi
        .claim_set
        .as_ref()
        .map(|name| claim_set::look_up(view, name, submission.now))
        .transpose()?
    {
        Some(Ok(set)) => claim_set::as_template(&set.template.class, set.template.count).map(Ok),
        Some(Err(why)) => return Ok(Verdict::refuse(why)),
        None => None,
    };
    let Some(annotation) = vmi.annotation.as_ref().or(of_set.as_ref()) else {
        return raw::vmi(view, &vmi.devices, vmi.vm.as_ref());
    };
    // Entries under our names come from a restored copy, or are forged. Either way they are made anew.
    let mut object = submission.object.clone();
    if let Some(Value::Array(entries)) = object.pointer_mut("/spec/domain/devices/gpus") {
        entries.retain(|entry| !entry["name"].as_str().is_some_and(is_gpu_entry_name));
    }
    devices::remove_references(&mut object);
    let (set, mut faults) = match annotation {
        Ok(claims) => (Set::look_up(view, claims, None)?, Vec::new()),
        Err(error) => (Set(Vec::new()), vec![capital(error)]),
    };
    faults.extend(set.gaps(view));
    faults.extend(set.misuses(vmi.vm.as_ref()));
    for claim in set.named() {
        faults.extend(unavailable(view, claim, vmi.meta.name())?);
    }
    faults.extend(class_faults(view, &set));
    faults.extend(other_routes(view, &object)?);
    if !faults.is_empty() {
        view.fetch_surroundings()?;
        return Ok(Verdict::refuse_all(faults));
    }
    for (index, item) in set.0.iter().enumerate() {
        let Some(class) = item.class else { continue };
        let units = (0..MAX_UNITS).take_while(|unit| u64::from(*unit) < item.units);
        let entry = |unit| {
            let mut entry = class.gpu_entry(&gpu_entry_name(index, unit));
            if class.is_dra() {
                (entry["claimName"], entry["requestName"]) =
                    (reference_name(index).into(), request_name(unit as usize).into());
            }
            entry
        };
        edit::append(&mut object, &GPUS, units.map(entry));
    }
    devices::add_references(submission, &set, &mut object);
    // Its launcher gets the annotation, and has no index of its own.
    let written =
        object.pointer_mut("/metadata/annotations").and_then(|it| it.get_mut(CLAIMS_ANNOTATION));
    if let (Some(Value::String(text)), Some(ordinal)) = (written, vmi.ordinal) {
        *text = text.replace(INDEX, &ordinal.to_string());
    }
    edit::mark(&mut object);
    Ok(Verdict::change(submission.object, object))
}

/// Why the VMI cannot have the claim now, though it may later.
fn unavailable(view: &View<'_>, claim: &Claim, vmi: &Name) -> Result<Option<String>, Halt> {
    for obstacle in policy::obstacles_to_use(claim, User::default()) {
        match obstacle {
            Unusable::Deleting => return Ok(Some(Wait::unusable(claim, obstacle).message)),
            // A VMI of the same name is this one's predecessor, or this one could not be created.
            Unusable::InUse(other) if other.kind == Kind::Vmi && other.key.name == *vmi => {}
            Unusable::InUse(other) if is_live(view, other)? => {
                let name = claim.name();
                return Ok(Some(format!(
                    "GPUClaim {name} is in use by {other}. Stop that first, or name another claim"
                )));
            }
            _ => {}
        }
    }
    Ok(None)
}

fn is_live(view: &View<'_>, consumer: &ConsumerRef) -> Result<bool, Halt> {
    view.fetch([Read::one(consumer.kind, &consumer.key)])?;
    let state = match consumer.kind {
        Kind::Vmi => view.get::<Vmi>(&consumer.key).map(|it| (&it.meta, it.has_ended)),
        _ => view.get::<Pod>(&consumer.key).map(|it| (&it.meta, it.has_ended)),
    };
    Ok(state.is_some_and(|(meta, has_ended)| {
        meta.uid == consumer.uid && !meta.is_deleting && !has_ended
    }))
}

fn class_faults(view: &View<'_>, set: &Set<'_>) -> Vec<String> {
    let obstacles = set.obstacles_to_order(view).into_iter();
    let mut faults: Vec<_> = obstacles.map(|it| Wait::from(it).message).collect();
    for class in set.classes() {
        let (name, resource) = (class.name(), &class.spec.resource);
        if !view.ledger.permits(class) {
            faults.push(format!("KubeVirt does not permit {resource}, the resource name of class {name}. Ask an administrator to add it to permittedHostDevices"));
        }
    }
    if set.has_dra() && !set.classes().all(Class::is_dra) {
        faults.push("KubeVirt cannot give one VM GPUs both from DRA and from a device plugin. Name claims of one kind".into());
    }
    let vgpus: BTreeSet<_> =
        set.classes().filter(|class| class.spec.is_vgpu).map(Class::name).collect();
    if vgpus.len() > 1 {
        faults.push(format!(
            "A VM can have vGPUs of one class only, not of {}. Keep one of them",
            listed(vgpus)
        ));
    }
    let total: u64 = set.0.iter().map(|item| item.units).sum();
    if total > MAX_UNITS.into() {
        faults.push(format!(
            "The claims add up to {total} units, and a VM can have {MAX_UNITS} at most. Name fewer"
        ));
    }
    faults
}

/// Beside the annotation, these would raise what the launcher asks for past what its claims hold.
fn other_routes(view: &View<'_>, object: &Value) -> Result<Vec<String>, Halt> {
    let domain = &object["spec"]["domain"];
    let entries = |list: &str| domain["devices"][list].as_array().into_iter().flatten();
    let device = |entry: &Value| Name::from(entry["deviceName"].as_str().unwrap_or_default());
    let mut routes = Vec::new();
    // An entry with no resource name gets its GPU through DRA.
    if entries("gpus").any(|entry| device(entry).is_empty()) {
        routes.push("spec.domain.devices.gpus".to_owned());
    }
    let gpus = entries("gpus").map(|entry| ("spec.domain.devices.gpus", device(entry)));
    let host_devices =
        entries("hostDevices").map(|entry| ("spec.domain.devices.hostDevices", device(entry)));
    let lists =
        ["requests", "limits"].into_iter().filter_map(|list| domain["resources"][list].as_object());
    let resources =
        lists.flat_map(|list| list.keys()).map(|name| ("spec.domain.resources", name.into()));
    for (path, name) in gpus.chain(host_devices).chain(resources) {
        if view.is_gpu(&name)? {
            routes.push(format!("{path} ({name})"));
        }
    }
    let fault = |route| {
        format!(
            "With the annotation {CLAIMS_ANNOTATION} or {CLAIM_SET_ANNOTATION}, all GPUs must come from claims. Remove those in {route}. If a device is not a GPU, ask an administrator to add it to ignoredResourceNames"
        )
    };
    Ok(routes.into_iter().map(fault).collect())
}

pub(super) fn validate_vm(submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let vm: Vm = parse(submission.object)?;
    let misplaced = vm.own_annotation.map(|key| {
        format!("The annotation {key} has no effect on the VirtualMachine itself. Put it in spec.template.metadata.annotations")
    });
    let of_set = vm
        .claim_set
        .as_ref()
        .and_then(|name| claim_set::annotation_fault(name, vm.annotation.is_some()));
    let misused = gang::fault_of_vm(&submission.object["spec"]["template"]).or(of_set);
    let unreadable = vm.annotation.and_then(Result::err).map(|error| error.to_string());
    let unreadable = unreadable.or(misused).map(|why| format!("The VM will not start: {why}"));
    Ok(Verdict::default().warning(misplaced).warning(unreadable))
}
