//! Gives a pod or a VMI the ResourceClaims of its DRA claims. The controller checks them again at the gate.

use gpuclaim_api::annotation::Entry;
use gpuclaim_api::names::{CLAIMS_ANNOTATION, RESOURCE_CLAIM_PREFIX};
use serde_json::{Value, json};

use super::set::Set;
use super::{Submission, edit};
use crate::objects::{
    Class, DeviceUse, entry_of_reference, fresh_resource_claim, own_resource_claim, reference_name,
};

const REFERENCES: [&str; 2] = ["spec", "resourceClaims"];

/// Why the workload may not have these. Admission makes anew all that are under our own entry names.
pub(super) fn fault(uses: &[DeviceUse], names_claims: bool) -> Option<String> {
    let name = &uses.iter().find(|it| it.entry.is_none() || !names_claims)?.resource_claim;
    Some(format!(
        "ResourceClaim {name:.253} is not to be named in resourceClaims: those that begin with {RESOURCE_CLAIM_PREFIX} belong to GPUClaims. Name the GPUClaim in the annotation {CLAIMS_ANNOTATION} instead"
    ))
}

/// Drops the references under our entry names, which come from a restored copy or an earlier call.
pub(super) fn remove_references(object: &mut Value) {
    let Some(Value::Array(references)) = object.pointer_mut("/spec/resourceClaims") else { return };
    references.retain(|it| it["name"].as_str().and_then(entry_of_reference).is_none());
}

/// Adds one reference for each DRA claim of the set, and returns their names.
pub(super) fn add_references(
    submission: &Submission<'_>,
    set: &Set<'_>,
    object: &mut Value,
) -> Vec<String> {
    let mut names = Vec::new();
    for (index, item) in
        set.0.iter().enumerate().filter(|(_, it)| it.class.is_some_and(Class::is_dra))
    {
        let resource_claim = match item.entry {
            Entry::Claim(name) => own_resource_claim(name),
            // It is not known yet which member it gets, or what its template claim is called.
            Entry::Template { .. } => {
                fresh_resource_claim(&format!("{} {index} {}", submission.now, object["metadata"]))
            }
        };
        names.push(reference_name(index));
        edit::append(
            object,
            &REFERENCES,
            [json!({"name": names.last(), "resourceClaimName": resource_claim})],
        );
    }
    names
}

/// Gives all devices of a reference to one container, unless the manifest says which containers have them.
pub(super) fn give(pod: &mut Value, container: usize, reference: &str) -> bool {
    let containers = pod["spec"]["containers"].as_array().into_iter().flatten();
    let mut taken = containers.filter_map(|it| it["resources"]["claims"].as_array()).flatten();
    let is_new = taken.all(|it| it["name"] != reference);
    if let Some(container) =
        pod.pointer_mut(&format!("/spec/containers/{container}")).filter(|_| is_new)
    {
        edit::append(container, &["resources", "claims"], [json!({"name": reference})]);
    }
    is_new
}
