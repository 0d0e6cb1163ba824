//! A pod of a workload, reduced to what sticky placement needs.

use gpuclaim_api::persistent_pod_state::INJECTED_ANNOTATION;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

use super::{Labels, Target, WorkloadKind, WorkloadKinds};

/// The place in a workload that a pod fills, and that its successor takes over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub target: Target,
    /// The name of its record: the pod's, or the VM's for a launcher, whose own name is random.
    pub key: String,
}

impl Place {
    /// `None` unless the pod's controller is of a served kind and the pod has a name that can recur.
    pub fn of(pod: &ObjectMeta, kinds: &WorkloadKinds) -> Option<Self> {
        let owner =
            pod.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
        let (kind, name) =
            (WorkloadKind::parse(&owner.api_version, &owner.kind)?, owner.name.clone());
        if kind.is_virtual_machine_instance() {
            return Some(Self {
                key: name.clone(),
                target: Target { kind: WorkloadKind::virtual_machine(), name },
            });
        }
        let key = pod
            .name
            .clone()
            .filter(|name| !name.is_empty() && !is_random(name, pod.generate_name.as_deref()))?;
        kinds.serves(&kind).then_some(Self { target: Target { kind, name }, key })
    }
}

/// Whether the API server made the name up. Records under such names would only pile up. A StatefulSet's
/// pods have a `generateName` too, but end in a number.
fn is_random(name: &str, generate_name: Option<&str>) -> bool {
    let suffix = generate_name
        .filter(|prefix| !prefix.is_empty())
        .and_then(|prefix| name.strip_prefix(prefix));
    suffix.is_some_and(|suffix| suffix.len() == 5 && suffix.parse::<u32>().is_err())
}

/// A pod that fills a place and has neither ended nor been deleted.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub place: Place,
    pub name: String,
    pub created: Option<Time>,
    pub stage: Stage,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Changed by the named state at admission, and not yet scheduled.
    SentBack {
        by: String,
        node_selector: Labels,
        uid: String,
        resource_version: String,
    },
    Ready {
        node: String,
        annotations: Labels,
    },
    Other,
}

impl Member {
    pub fn of(pod: Pod, kinds: &WorkloadKinds) -> Option<Self> {
        let place = Place::of(&pod.metadata, kinds)?;
        let (metadata, spec, status) = (pod.metadata, pod.spec?, pod.status.unwrap_or_default());
        if metadata.deletion_timestamp.is_some()
            || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
        {
            return None;
        }
        let ready =
            status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        let annotations = metadata.annotations.unwrap_or_default();
        let stage = match (
            spec.node_name.filter(|node| !node.is_empty()),
            annotations.get(INJECTED_ANNOTATION),
        ) {
            (Some(node), _) if ready => Stage::Ready { node, annotations },
            (None, Some(by)) => Stage::SentBack {
                by: by.clone(),
                node_selector: spec.node_selector.unwrap_or_default(),
                uid: metadata.uid?,
                resource_version: metadata.resource_version?,
            },
            _ => Stage::Other,
        };
        Some(Self { place, name: metadata.name?, created: metadata.creation_timestamp, stage })
    }
}
