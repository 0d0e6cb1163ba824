//! What a claim's usage record should say, and the step that gets it there.

use gpuclaim_api::{GPUClaim, names};
use gpuclaim_model::objects::Name;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::core::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde_json::json;
use sha2::{Digest, Sha256};

pub const GROUP: &str = "cozystack.io";
pub const VERSION: &str = "v1alpha1";
pub const PLURAL: &str = "workloads";
pub const PREFIX: &str = "gpu-";
pub const KIND: &str = "gpu-claim";
/// The name of the WorkloadMonitor in each namespace that has records.
pub const MONITOR: &str = "gpuclaim";
const MONITOR_LABEL: &str = "workloads.cozystack.io/monitor";
const MAX_NAME_LENGTH: usize = 253;

pub fn resource() -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, VERSION, "Workload"), PLURAL)
}

/// The claim that controls a record.
pub fn owner(record: &DynamicObject) -> Option<&OwnerReference> {
    record.owner_references().iter().find(|owner| {
        owner.controller == Some(true)
            && owner.kind == GPUClaim::kind(&())
            && owner.api_version.starts_with(names::KEY_PREFIX)
    })
}

/// The claim whose record would have this name; `None` if the name may have been cut.
pub fn claim_name(record_name: &str) -> Option<String> {
    record_name
        .strip_prefix(PREFIX)
        .filter(|_| record_name.len() < MAX_NAME_LENGTH / 2)
        .map(String::from)
}

/// A claim, reduced to what its record shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub namespace: Name,
    name: Name,
    uid: Name,
    class: Name,
    /// `None` unless it is Bound or Attached. A claim that is deleted while in use goes on holding.
    held: Option<i32>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    Create(DynamicObject),
    /// Carries the `resourceVersion` that it was decided on, as does `Delete`.
    Replace(DynamicObject),
    Delete(ObjectMeta),
    NameTaken,
}

impl Usage {
    pub fn of(claim: GPUClaim) -> Option<Self> {
        Some(Self {
            held: claim
                .status
                .as_ref()
                .and_then(|status| status.held_count)
                .filter(|_| claim.phase().is_held()),
            namespace: Name::shared(&claim.metadata.namespace?),
            name: Name::shared(&claim.metadata.name?),
            uid: Name::shared(&claim.metadata.uid?),
            class: Name::shared(&claim.spec.class_name),
        })
    }

    /// The claim that a record says it is for.
    pub fn billed_by(record: &DynamicObject) -> Option<Self> {
        let (owner, status) = (owner(record)?, &record.data["status"]);
        let held = status["resources"].as_object()?.values().next()?.as_i64()?;
        Some(Self {
            namespace: Name::shared(record.metadata.namespace.as_ref()?),
            name: Name::shared(&owner.name),
            uid: Name::shared(&owner.uid),
            class: Name::shared(status["type"].as_str()?),
            held: Some(held.try_into().ok()?),
        })
    }

    /// Its record, as it is created.
    pub fn record(&self) -> Option<DynamicObject> {
        self.held.map(|held| self.new_record(held))
    }

    pub fn record_name(&self) -> String {
        let name = format!("{PREFIX}{}", self.name);
        if name.len() <= MAX_NAME_LENGTH {
            return name;
        }
        let hash = format!("-{:.10x}", Sha256::digest(self.name.as_str()));
        let kept: String = name.chars().take(MAX_NAME_LENGTH - hash.len()).collect();
        format!("{}{hash}", kept.trim_end_matches('.'))
    }

    pub fn reference(&self) -> ObjectReference {
        let OwnerReference { api_version, kind, name, uid, .. } = self.as_owner();
        ObjectReference {
            api_version: Some(api_version),
            kind: Some(kind),
            namespace: Some(self.namespace.to_string()),
            name: Some(name),
            uid: Some(uid),
            ..ObjectReference::default()
        }
    }

    /// `current` is the Workload that has the record's name.
    pub fn step(&self, current: Option<&DynamicObject>) -> Step {
        let Some(current) = current else {
            return self.record().map_or(Step::Nothing, Step::Create);
        };
        // The record of an earlier claim of this name is ours too, and must not bill for this one.
        let owner = owner(current).filter(|owner| owner.name == self.name);
        match (owner, self.held) {
            _ if current.metadata.deletion_timestamp.is_some() => Step::Nothing,
            (None, None) => Step::Nothing,
            (None, Some(_)) => Step::NameTaken,
            (Some(owner), Some(held)) if owner.uid == self.uid => {
                let mut record = current.clone();
                self.fill(&mut record, held);
                if record == *current { Step::Nothing } else { Step::Replace(record) }
            }
            (Some(_), _) => Step::Delete(current.metadata.clone()),
        }
    }

    fn new_record(&self, held: i32) -> DynamicObject {
        let mut record =
            DynamicObject::new(&self.record_name(), &resource()).within(&self.namespace);
        record.metadata.owner_references = Some(vec![self.as_owner()]);
        // A restored copy would have no owner, and would bill for ever.
        record.metadata.labels =
            Some([(names::EXCLUDE_FROM_BACKUP_LABEL.into(), "true".into())].into());
        self.fill(&mut record, held);
        record
    }

    /// The kind has no status subresource, so the status is written with the object.
    fn fill(&self, record: &mut DynamicObject, held: i32) {
        let resources = json!({format!("{}{}", names::KEY_PREFIX, self.class): held});
        record.labels_mut().insert(MONITOR_LABEL.into(), MONITOR.into());
        let status = &mut record.data["status"];
        if !status.is_object() {
            *status = json!({});
        }
        status["kind"] = json!(KIND);
        status["type"] = json!(self.class);
        status["resources"] = resources;
        status["operational"] = json!(true);
    }

    fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: GPUClaim::api_version(&()).into(),
            kind: GPUClaim::kind(&()).into(),
            name: self.name.to_string(),
            uid: self.uid.to_string(),
            controller: Some(true),
            block_owner_deletion: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(name: &str, phase: &str, held: i32) -> Usage {
        let claim = json!({
            "metadata": {"name": name, "namespace": "shop", "uid": "u1"},
            "spec": {"className": "h100", "count": 7},
            "status": {"phase": phase, "heldCount": held},
        });
        Usage::of(serde_json::from_value(claim).unwrap()).unwrap()
    }

    fn record(held: i32) -> DynamicObject {
        claim("train", "Bound", held).new_record(held)
    }

    #[test]
    fn a_held_claim_gets_a_record_of_what_it_holds() {
        let expected = json!({
            "apiVersion": "cozystack.io/v1alpha1",
            "kind": "Workload",
            "metadata": {
                "name": "gpu-train",
                "namespace": "shop",
                "labels": {"velero.io/exclude-from-backup": "true", "workloads.cozystack.io/monitor": "gpuclaim"},
                "ownerReferences": [
                    {"apiVersion": "gpu.cozystack.io/v1alpha1", "kind": "GPUClaim", "name": "train", "uid": "u1", "controller": true},
                ],
            },
            "status": {"kind": "gpu-claim", "type": "h100", "resources": {"gpu.cozystack.io/h100": 2}, "operational": true},
        });
        for phase in ["Bound", "Attached"] {
            let Step::Create(record) = claim("train", phase, 2).step(None) else {
                panic!("{phase}")
            };
            assert_eq!(json!(record), expected);
        }
    }

    #[test]
    fn a_claim_that_holds_nothing_has_no_record() {
        for phase in ["Pending", "Lost", "Released"] {
            assert_eq!(claim("train", phase, 2).step(None), Step::Nothing);
            assert_eq!(
                claim("train", phase, 2).step(Some(&record(2))),
                Step::Delete(record(2).metadata)
            );
        }
    }

    #[test]
    fn a_record_is_written_only_when_it_is_wrong_and_keeps_what_others_added() {
        let annotated = |held| {
            let mut record = record(held);
            record.annotations_mut().insert("invoice".into(), "7".into());
            record.data["status"]["invented"] = json!(1);
            record
        };
        assert_eq!(claim("train", "Attached", 2).step(Some(&annotated(2))), Step::Nothing);
        assert_eq!(
            claim("train", "Bound", 3).step(Some(&annotated(2))),
            Step::Replace(annotated(3))
        );
    }

    #[test]
    fn a_record_that_names_no_monitor_is_given_ours() {
        let mut unlabelled = record(2);
        unlabelled.labels_mut().remove(MONITOR_LABEL);
        assert_eq!(claim("train", "Bound", 2).step(Some(&unlabelled)), Step::Replace(record(2)));
    }

    #[test]
    fn a_record_that_is_not_ours_is_never_touched() {
        let changes: [fn(&mut OwnerReference); 4] = [
            |owner| owner.controller = None,
            |owner| owner.kind = "WorkloadMonitor".into(),
            |owner| owner.api_version = "example.com/v1".into(),
            |owner| owner.name = "other".into(),
        ];
        for change in changes {
            let mut foreign = record(1);
            change(&mut foreign.owner_references_mut()[0]);
            assert_eq!(claim("train", "Bound", 2).step(Some(&foreign)), Step::NameTaken);
            assert_eq!(claim("train", "Lost", 2).step(Some(&foreign)), Step::Nothing);
        }
    }

    #[test]
    fn the_record_of_an_earlier_claim_of_the_same_name_is_removed() {
        let successor = Usage { uid: "u2".into(), ..claim("train", "Bound", 2) };
        assert_eq!(successor.step(Some(&record(2))), Step::Delete(record(2).metadata));
    }

    #[test]
    fn a_deleting_claim_is_billed_for_as_long_as_it_is_held() {
        let claim = json!({
            "metadata": {"name": "train", "namespace": "shop", "uid": "u1", "deletionTimestamp": "2026-01-01T00:00:00Z"},
            "spec": {"className": "h100"},
            "status": {"phase": "Attached", "heldCount": 2},
        });
        let deleting = Usage::of(serde_json::from_value(claim).unwrap()).unwrap();
        assert_eq!(deleting.step(Some(&record(2))), Step::Nothing);
        assert_eq!(deleting.step(None), Step::Create(record(2)));
    }

    #[test]
    fn a_name_that_would_be_too_long_is_cut_and_hashed() {
        let name = |claim_name: String| claim(&claim_name, "Bound", 1).record_name();
        assert_eq!(name("a".repeat(249)), format!("gpu-{}", "a".repeat(249)));
        let (first, second) = (name("a".repeat(250)), name("a".repeat(251)));
        assert_ne!(first, second);
        assert!(first.len() <= MAX_NAME_LENGTH && first.starts_with("gpu-aaa"));
        assert_eq!((claim_name(&first), claim_name("gpu-train")), (None, Some("train".into())));
    }
}
