//! Admission of a state. The schema checks its shape; this checks what a schema cannot explain or see.

use gpuclaim_api::persistent_pod_state::PersistentPodState;

use super::labels::{KEY_SYNTAX, is_annotation_key, is_key};
use super::{Target, WorkloadKinds};

/// Everything that is wrong with `state`, given the states of its namespace.
pub fn validate(
    state: &PersistentPodState,
    neighbours: &[PersistentPodState],
    kinds: &WorkloadKinds,
) -> Vec<String> {
    let spec = &state.spec;
    let mut faults = Vec::from_iter(target_fault(state, neighbours, kinds));

    let preferred = spec
        .preferred_persistent_topology
        .iter()
        .flat_map(|item| &item.preference.node_topology_keys);
    let node_keys: Vec<_> = spec.required_keys().iter().chain(preferred).collect();
    if node_keys.is_empty() {
        faults.push(
            "no node label is listed: add one, such as kubernetes.io/hostname, to nodeTopologyKeys"
                .into(),
        );
    }
    faults.extend(key_fault("nodeTopologyKeys", node_keys, is_key));
    let annotation_keys = spec.persistent_pod_annotations.iter().map(|annotation| &annotation.key);
    faults.extend(key_fault("persistentPodAnnotations", annotation_keys, is_annotation_key));
    faults
}

/// What to say of the first of `keys` that is not `valid`.
pub(super) fn key_fault<'a>(
    field: &str,
    keys: impl IntoIterator<Item = &'a String>,
    valid: fn(&str) -> bool,
) -> Option<String> {
    let shown: String = keys.into_iter().find(|key| !valid(key))?.chars().take(100).collect();
    Some(format!("{field} has {shown:?}, which is no key: {KEY_SYNTAX}"))
}

fn target_fault(
    state: &PersistentPodState,
    neighbours: &[PersistentPodState],
    kinds: &WorkloadKinds,
) -> Option<String> {
    let Some(target) = Target::of(state) else {
        let api_version = &state.spec.target_ref.api_version;
        return Some(format!(
            "targetRef.apiVersion is {api_version:?}: write GROUP/VERSION, such as apps/v1"
        ));
    };
    if !kinds.serves(&target.kind) {
        let served: Vec<_> = kinds.all().iter().map(ToString::to_string).collect();
        return Some(format!(
            "targetRef is a {:?}: use one of {}, or have the kind added to the setting persistentPodState.workloads",
            target.kind.to_string(),
            served.join(", ")
        ));
    }
    let rival = neighbours
        .iter()
        .find(|other| other.metadata.name != state.metadata.name && target.has(other))?;
    let rival = rival.metadata.name.as_deref().unwrap_or_default();
    Some(format!(
        "{} {:?} already has the PersistentPodState {rival:?}: edit or delete that one",
        target.kind, target.name
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::sticky::WorkloadKind;
    use crate::sticky::testing::{preferring, requiring, state};

    #[test]
    fn each_fault_names_its_cause_and_the_mend() {
        for (spec, expected) in [
            (
                json!({"targetRef": {"apiVersion": "a/b/c"}}),
                "targetRef.apiVersion is \"a/b/c\": write GROUP/VERSION",
            ),
            (
                json!({"targetRef": {"kind": "Deployment"}}),
                "targetRef is a \"Deployment.apps\": use one of StatefulSet.apps,",
            ),
            (requiring(&[]), "no node label is listed: add one"),
            (requiring(&["a zone"]), "nodeTopologyKeys has \"a zone\", which is no key: a key is"),
            (preferring(&[(1, &["rack\n"])]), "nodeTopologyKeys has \"rack\\n\", which is no key"),
            (
                json!({"persistentPodAnnotations": [{"key": ""}]}),
                "persistentPodAnnotations has \"\", which is no key",
            ),
        ] {
            let faults = validate(&state(json!({"spec": spec})), &[], &WorkloadKinds::default());
            assert!(matches!(&faults[..], [fault] if fault.starts_with(expected)), "{faults:?}");
        }
    }

    #[test]
    fn a_kind_in_the_settings_is_accepted() {
        let state = state(
            json!({"spec": {"targetRef": {"apiVersion": "example.com/v2", "kind": "Database"}}}),
        );
        assert!(
            validate(
                &state,
                &[],
                &WorkloadKinds::from_iter([WorkloadKind::new("example.com", "Database")])
            )
            .is_empty()
        );
    }

    #[test]
    fn a_workload_has_one_state() {
        let beside =
            |other| validate(&state(json!({})), &[state(other)], &WorkloadKinds::default());
        assert_eq!(
            beside(json!({"metadata": {"name": "older"}})),
            [
                "StatefulSet.apps \"db\" already has the PersistentPodState \"older\": edit or delete that one"
            ]
        );
        assert!(beside(json!({})).is_empty());
        assert!(
            beside(
                json!({"metadata": {"name": "older", "deletionTimestamp": "2026-01-01T00:00:00Z"}})
            )
            .is_empty()
        );
        assert!(
            beside(json!({"metadata": {"name": "older"}, "spec": {"targetRef": {"name": "web"}}}))
                .is_empty()
        );
    }
}
