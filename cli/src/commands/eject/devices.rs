//! Hands our ResourceClaims back to Kubernetes. Nothing would ever free their devices otherwise.

use gpuclaim_api::names::CLAIM_FINALIZER;
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{DELETE_PROTECTION, Kind, Name, Pod, ResourceClaim};
use serde_json::json;

use super::{Change, Step, removal};
use crate::cluster::object_path;

/// One that no pod names is deleted. Any other stays until its pod has ended, as the scheduler's own do.
pub(super) fn steps(ledger: &Ledger, own: &ResourceClaim) -> Vec<Step> {
    let (key, Some(claim)) = (&own.meta.key, &own.held_for) else { return Vec::new() };
    let path = object_path(Kind::ResourceClaim, &key.namespace, &key.name);
    let names_it = |pod: &Pod| {
        !pod.has_ended
            && !pod.is_gated()
            && *pod.meta.namespace() == key.namespace
            && pod.device_uses.iter().any(|it| it.resource_claim == key.name)
    };
    let lift = removal(Kind::ResourceClaim, key, &own.finalizers, CLAIM_FINALIZER);
    if !ledger.all::<Pod>().any(names_it) {
        let change = Change::Delete(json!({"uid": own.meta.uid}));
        return lift
            .into_iter()
            .chain([Step { title: format!("delete ResourceClaim {key}"), path, change }])
            .collect();
    }

    let others = own
        .finalizers
        .iter()
        .map(Name::as_str)
        .filter(|it| ![CLAIM_FINALIZER, DELETE_PROTECTION].contains(it));
    let protect = lift.map(|_| Step {
        title: format!("leave ResourceClaim {key} to Kubernetes, which frees it when its pod has ended"),
        path: path.clone(),
        change: Change::Patch(json!([
            {"op": "test", "path": "/metadata/finalizers", "value": own.finalizers},
            {"op": "replace", "path": "/metadata/finalizers", "value": Vec::from_iter(others.chain([DELETE_PROTECTION]))},
        ])),
    });
    let unreserve = own.reserved_for.iter().position(|uid| *uid == claim.uid).map(|index| {
        let entry = format!("/status/reservedFor/{index}");
        Step {
            title: format!("lift the reservation of ResourceClaim {key}"),
            path: format!("{path}/status"),
            change: Change::Patch(json!([{"op": "test", "path": format!("{entry}/uid"), "value": claim.uid}, {"op": "remove", "path": entry}])),
        }
    });
    protect.into_iter().chain(unreserve).collect()
}
