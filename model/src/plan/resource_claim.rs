//! The writes to ResourceClaims.

use gpuclaim_api::names::{
    CLAIM_FINALIZER, EXCLUDE_FROM_BACKUP_LABEL, FENCE_ANNOTATION, HELD_FOR_ANNOTATION,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::allocation::Wanted;
use crate::objects::{
    Claim, DELETE_PROTECTION, DeviceClass, DeviceId, Kind, Name, Pod, Requirement, ResourceClaim,
    request_name,
};
use crate::{Purpose, Regarding, Write};

/// Its requests select no device, so the scheduler can never allocate it.
pub(super) fn create(wanted: &Wanted<'_, '_>) -> Write {
    let (claim, endpoint, owner) =
        (wanted.holder.claim, Kind::ResourceClaim.endpoint(), Kind::Claim.endpoint());
    let request = |unit| {
        let selectors = json!([{"cel": {"expression": "false"}}]);
        json!({"name": request_name(unit), "exactly": {"deviceClassName": wanted.holder.source.device_class, "count": 1, "selectors": selectors}})
    };
    let mut object = json!({
        "apiVersion": endpoint.api_version(),
        "kind": endpoint.kind,
        "metadata": {
            "namespace": wanted.key.namespace,
            "name": wanted.key.name,
            "labels": {EXCLUDE_FROM_BACKUP_LABEL: "true"},
            "annotations": {
                HELD_FOR_ANNOTATION: format!("{}/{}", claim.meta.key, claim.meta.uid),
                FENCE_ANNOTATION: wanted.mark(),
            },
        },
        "spec": {"devices": {"requests": Value::from_iter((0..wanted.requests()).map(request))}},
    });
    // The spare is in another namespace than its claim, and no pod uses it.
    if !wanted.is_spare {
        object["metadata"]["ownerReferences"] = json!([{"apiVersion": owner.api_version(), "kind": owner.kind,
            "name": claim.name(), "uid": claim.meta.uid, "controller": true}]);
        object["metadata"]["finalizers"] =
            Value::from_iter(wanted.holder.is_attached.then_some(CLAIM_FINALIZER));
    }
    Write::create(
        Kind::ResourceClaim,
        &wanted.key,
        Purpose::Mark,
        object,
        Regarding::new(Kind::Claim, &claim.meta),
    )
}

pub(super) fn mark(own: &ResourceClaim, mark: &Name) -> Write {
    Write::patch(
        Kind::ResourceClaim,
        &own.meta,
        Purpose::Mark,
        json!({"metadata": {"annotations": {FENCE_ANNOTATION: mark}}}),
    )
}

/// Any new version would do. Without the finalizer, the webhook also refuses a second try of the same write.
pub(super) fn drain(other: &ResourceClaim) -> Write {
    let write = Write::remove_finalizer(
        Kind::ResourceClaim,
        &other.meta,
        &other.finalizers,
        DELETE_PROTECTION,
    );
    Write { purpose: Purpose::Drain, ..write }
}

pub(super) fn allocate(
    own: &ResourceClaim,
    wanted: &Wanted<'_, '_>,
    class: &DeviceClass,
    pods: &[&Pod],
    now: Timestamp,
) -> Write {
    let result = |(unit, DeviceId { driver, pool, device }): (usize, &DeviceId)| json!({"request": request_name(unit.min(wanted.requests() - 1)), "driver": driver, "pool": pool, "device": device});
    // A driver reads its config only from the allocation.
    let config =
        class.config.iter().map(|it| json!({"source": "FromClass", "opaque": it["opaque"]}));
    let allocation = json!({
        "devices": {"results": Value::from_iter(wanted.devices.iter().enumerate().map(result)), "config": Value::from_iter(config)},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [Requirement::pin(wanted.node)]}]},
        // Without it, a scheduler that knows binding conditions tries to add one, and no pod starts.
        "allocationTimestamp": now,
    });
    let status =
        json!({"allocation": allocation, "reservedFor": reservations(wanted.holder.claim, pods)});
    Write::status(Kind::ResourceClaim, &own.meta, Purpose::Allocate, status)
}

pub(super) fn reserve(own: &ResourceClaim, claim: &Claim, pods: &[&Pod]) -> Write {
    Write::status(
        Kind::ResourceClaim,
        &own.meta,
        Purpose::Reserve,
        json!({"reservedFor": reservations(claim, pods)}),
    )
}

/// The scheduler clears an allocation that is reserved for nobody, so the GPUClaim is always in the list.
fn reservations(claim: &Claim, pods: &[&Pod]) -> Value {
    let endpoint = Kind::Claim.endpoint();
    let ours = json!({"apiGroup": endpoint.group, "resource": endpoint.plural, "name": claim.name(), "uid": claim.meta.uid});
    let of_pods = pods
        .iter()
        .map(|pod| json!({"resource": "pods", "name": pod.meta.name(), "uid": pod.meta.uid}));
    [ours].into_iter().chain(of_pods).collect()
}

pub(super) fn clear(own: &ResourceClaim) -> Write {
    let status = json!({"allocation": null, "reservedFor": null, "devices": null});
    Write::status(Kind::ResourceClaim, &own.meta, Purpose::Deallocate, status)
}
