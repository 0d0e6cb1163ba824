//! A workload of any kind, reduced to what sticky placement needs.

use std::ops::Range;

use gpuclaim_api::persistent_pod_state::{
    GENERATE_ANNOTATION, POD_ANNOTATIONS_ANNOTATION, PREFERRED_ANNOTATION, REQUIRED_ANNOTATION,
};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use super::{Labels, Target, WorkloadKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub target: Target,
    pub api_version: String,
    pub namespace: String,
    pub uid: String,
    pub deleting: bool,
    /// Whether a deleted pod is replaced without anybody's help.
    pub replaces_pods: bool,
    /// Those of its annotations that ask for a state.
    pub(super) annotations: Labels,
    ordinals: Option<Ordinals>,
}

impl Workload {
    pub fn of(api_version: &str, kind: &str, metadata: &ObjectMeta, spec: &Value) -> Option<Self> {
        let kind = WorkloadKind::parse(api_version, kind)?;
        let restarts = spec["running"] == true
            || matches!(spec["runStrategy"].as_str(), Some("Always" | "RerunOnFailure"));
        let annotations = [
            GENERATE_ANNOTATION,
            REQUIRED_ANNOTATION,
            PREFERRED_ANNOTATION,
            POD_ANNOTATIONS_ANNOTATION,
        ]
        .into_iter()
        .filter_map(|key| Some((key.to_owned(), metadata.annotations.as_ref()?.get(key)?.clone())));
        Some(Self {
            replaces_pods: kind != WorkloadKind::virtual_machine() || restarts,
            target: Target { kind, name: metadata.name.clone()? },
            api_version: api_version.into(),
            namespace: metadata.namespace.clone()?,
            uid: metadata.uid.clone()?,
            deleting: metadata.deletion_timestamp.is_some(),
            annotations: annotations.collect(),
            ordinals: Ordinals::of(spec),
        })
    }

    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.clone()),
            kind: Some(self.target.kind.kind.clone()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.target.name.clone()),
            uid: Some(self.uid.clone()),
            ..ObjectReference::default()
        }
    }

    /// Whether the workload has been scaled so that it has no pod of this name. Never for a name without
    /// an ordinal, or a workload without `replicas`.
    pub(super) fn has_scaled_away(&self, pod_name: &str) -> bool {
        let ordinal =
            pod_name.rsplit_once('-').and_then(|(_, ordinal)| ordinal.parse::<u32>().ok());
        self.ordinals
            .as_ref()
            .zip(ordinal)
            .is_some_and(|(ordinals, ordinal)| !ordinals.contains(ordinal.into()))
    }
}

/// The first `replicas` numbers from `start` that are not reserved.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Ordinals {
    start: u64,
    replicas: u64,
    /// Ordered by start. They may overlap, and may be too long to expand.
    reserved: Vec<Range<u64>>,
}

impl Ordinals {
    fn of(spec: &Value) -> Option<Self> {
        let mut reserved: Vec<_> =
            spec["reserveOrdinals"].as_array().into_iter().flatten().filter_map(range).collect();
        reserved.sort_by_key(|range| range.start);
        Some(Self {
            start: spec["ordinals"]["start"].as_u64().unwrap_or(0),
            replicas: spec["replicas"].as_u64()?,
            reserved,
        })
    }

    fn contains(&self, ordinal: u64) -> bool {
        if ordinal < self.start || self.reserved.iter().any(|range| range.contains(&ordinal)) {
            return false;
        }
        let (mut used_before, mut next) = (0, self.start);
        for range in self.reserved.iter().take_while(|range| range.start < ordinal) {
            used_before += range.start.saturating_sub(next);
            next = next.max(range.end);
        }
        used_before + (ordinal - next) < self.replicas
    }
}

/// An entry of Kruise's `reserveOrdinals`: `3`, or `"3-5"` with both ends included.
fn range(entry: &Value) -> Option<Range<u64>> {
    let (first, last) = match entry.as_str() {
        Some(text) => {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            (first.trim().parse().ok()?, last.trim().parse().ok()?)
        }
        None => (entry.as_u64()?, entry.as_u64()?),
    };
    (first <= last).then_some(first..u64::saturating_add(last, 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use crate::sticky::testing::{stateful_set, virtual_machine};

    #[test]
    fn a_huge_reservation_is_not_expanded() {
        let workload = stateful_set(
            json!({"replicas": 2, "reserveOrdinals": ["1-4000000000", "x", -1, "9-3"]}),
        );
        let kept = ["db-0", "db-1", "db-4000000001", "db-4000000002"]
            .map(|name| !workload.has_scaled_away(name));
        assert_eq!(kept, [true, false, true, false]);
    }

    #[test]
    fn only_a_vm_that_restarts_by_itself_replaces_its_pod() {
        let replaces = |spec| virtual_machine(spec).replaces_pods;
        let strategies = ["Always", "RerunOnFailure", "Manual", "Once", "Halted"];
        assert_eq!(
            strategies.map(|it| replaces(json!({"runStrategy": it}))),
            [true, true, false, false, false]
        );
        assert_eq!(
            [true, false].map(|running| replaces(json!({"running": running}))),
            [true, false]
        );
    }

    proptest! {
        #[test]
        fn ordinals_are_those_that_counting_gives(
            start in 0..6u64,
            replicas in 0..8usize,
            reserved in prop::collection::vec((0..16u64, 0..4u64), 0..4),
        ) {
            let entries: Vec<_> = reserved
                .iter()
                .map(|&(first, more)| if more == 0 { json!(first) } else { json!(format!("{first}-{}", first + more)) })
                .collect();
            let workload =
                stateful_set(json!({"replicas": replicas, "ordinals": {"start": start}, "reserveOrdinals": entries}));
            let counted: Vec<_> = (start..)
                .filter(|ordinal| !reserved.iter().any(|&(first, more)| (first..=first + more).contains(ordinal)))
                .take(replicas)
                .collect();
            let kept: Vec<_> = (0..40).filter(|ordinal| !workload.has_scaled_away(&format!("db-{ordinal}"))).collect();
            prop_assert_eq!(kept, counted);
        }
    }
}
