//! Sends a new pod back to where its predecessor ran.

use gpuclaim_api::persistent_pod_state::{INJECTED_ANNOTATION, PersistentPodState};
use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, PreferredSchedulingTerm,
};
use serde_json::{Value, json};

use super::{Labels, Place, labels};

const MIGRATION_TARGET_LABEL: &str = "kubevirt.io/migrationJobUID";
const PREFERRED_TERMS: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// The JSON patch for a pod that is being created in `place`, given the states of its namespace. It is
/// empty when there is nothing to add, so a second call changes nothing.
pub fn inject(pod: &Pod, place: &Place, states: &[PersistentPodState]) -> Vec<Value> {
    patch(pod, place, states).unwrap_or_default()
}

fn patch(pod: &Pod, place: &Place, states: &[PersistentPodState]) -> Option<Vec<Value>> {
    let spec = pod.spec.as_ref()?;
    // The kubelet would fail a bound pod whose selector it does not match, and a migration means to leave.
    let bound = spec.node_name.as_ref().is_some_and(|node| !node.is_empty());
    if bound
        || pod
            .metadata
            .labels
            .as_ref()
            .is_some_and(|labels| labels.contains_key(MIGRATION_TARGET_LABEL))
    {
        return None;
    }
    let state = states.iter().find(|state| place.target.has(state))?;
    let recorded = &state.record(&place.key)?.node_topology_labels;

    let required = labels::select(recorded, state.spec.required_keys());
    let mut patch = set_entries("/spec/nodeSelector", spec.node_selector.as_ref(), required);
    let preferred = state.spec.preferred_persistent_topology.iter().filter_map(|item| {
        preferred_term(item.weight, labels::select(recorded, &item.preference.node_topology_keys))
    });
    patch.extend(append_preferred(spec, preferred.collect()));
    if patch.is_empty() {
        return None;
    }
    let mark = Labels::from([(INJECTED_ANNOTATION.to_owned(), state.metadata.name.clone()?)]);
    patch.extend(set_entries("/metadata/annotations", pod.metadata.annotations.as_ref(), mark));
    Some(patch)
}

fn preferred_term(weight: i32, labels: Labels) -> Option<PreferredSchedulingTerm> {
    if labels.is_empty() || !(1..=100).contains(&weight) {
        return None;
    }
    let expressions = labels.into_iter().map(|(key, value)| NodeSelectorRequirement {
        key,
        operator: "In".into(),
        values: Some(vec![value]),
    });
    let preference =
        NodeSelectorTerm { match_expressions: Some(expressions.collect()), match_fields: None };
    Some(PreferredSchedulingTerm { weight, preference })
}

fn set_entries(path: &str, current: Option<&Labels>, entries: Labels) -> Vec<Value> {
    match current {
        None if entries.is_empty() => Vec::new(),
        None => vec![add(path, json!(entries))],
        Some(current) => entries
            .into_iter()
            .filter(|(key, value)| current.get(key) != Some(value))
            .map(|(key, value)| add(&format!("{path}/{}", key.replace('/', "~1")), json!(value)))
            .collect(),
    }
}

fn append_preferred(spec: &PodSpec, mut terms: Vec<PreferredSchedulingTerm>) -> Vec<Value> {
    let node_affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let current = node_affinity
        .and_then(|it| it.preferred_during_scheduling_ignored_during_execution.as_ref());
    terms.retain(|term| current.is_none_or(|current| !current.contains(term)));
    let path = format!("/spec/affinity/nodeAffinity/{PREFERRED_TERMS}");
    if terms.is_empty() {
        Vec::new()
    } else if current.is_some() {
        terms.iter().map(|term| add(&format!("{path}/-"), json!(term))).collect()
    } else if node_affinity.is_some() {
        vec![add(&path, json!(terms))]
    } else if spec.affinity.is_some() {
        vec![add("/spec/affinity/nodeAffinity", json!({PREFERRED_TERMS: terms}))]
    } else {
        vec![add("/spec/affinity", json!({"nodeAffinity": {PREFERRED_TERMS: terms}}))]
    }
}

fn add(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sticky::testing::{
        HOST, ZONE, launcher, merged, parse, pod, preferring, requiring, state,
    };
    use crate::sticky::{WorkloadKind, WorkloadKinds};

    /// The pod after admission. A second pass must find nothing to do.
    fn admit(mut pod: Value, states: &[PersistentPodState]) -> Value {
        let patch_for = |pod: &Value| {
            let pod: Pod = parse(pod.clone());
            let place = Place::of(&pod.metadata, &WorkloadKinds::default());
            place.map(|place| inject(&pod, &place, states)).unwrap_or_default()
        };
        let patch: json_patch::Patch = parse(json!(patch_for(&pod)));
        json_patch::patch(&mut pod, &patch).unwrap();
        assert_eq!(patch_for(&pod), Vec::<Value>::new());
        pod
    }

    fn remembering(spec: Value) -> Value {
        json!({"spec": spec, "status": {"podStates": {"db-0": {"nodeTopologyLabels": {HOST: "n1", ZONE: "a"}}}}})
    }

    fn term(weight: i32, key: &str, value: &str) -> Value {
        json!({"weight": weight, "preference": {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}})
    }

    #[test]
    fn case_50_a_pod_without_a_usable_record_is_left_alone() {
        let with = |changes| state(merged(remembering(requiring(&[HOST])), changes));
        for state in [
            state(json!({})),
            with(
                json!({"status": {"podStates": {"db-0": null, "db-1": {"nodeTopologyLabels": {HOST: "n1"}}}}}),
            ),
            with(
                json!({"status": {"podStates": {"db-0": {"nodeName": "n1", "nodeTopologyLabels": null}}}}),
            ),
            with(json!({"spec": requiring(&["rack"])})),
            with(json!({"spec": {"targetRef": {"name": "other"}}})),
            with(json!({"spec": {"targetRef": {"apiVersion": "apps.kruise.io/v1beta1"}}})),
            with(json!({"spec": {"targetRef": {"apiVersion": "apps/v1/x"}}})),
        ] {
            assert_eq!(admit(pod("db-0", json!({})), &[state]), pod("db-0", json!({})));
        }
    }

    #[test]
    fn case_50_a_deleting_state_is_skipped_for_the_next() {
        let deleting = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
        let next = json!({"metadata": {"name": "next"}, "spec": {"targetRef": {"apiVersion": "apps/v1beta2"}}});
        let states = [
            state(merged(remembering(requiring(&[HOST])), deleting)),
            state(merged(remembering(requiring(&[ZONE])), next)),
        ];
        let changes = json!({"metadata": {"annotations": {INJECTED_ANNOTATION: "next"}}, "spec": {"nodeSelector": {ZONE: "a"}}});
        assert_eq!(admit(pod("db-0", json!({})), &states), pod("db-0", changes));
    }

    #[test]
    fn case_50_only_pods_of_served_kinds_have_a_place() {
        let owned_by = |kind, controller| {
            let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "db", "uid": "u", "controller": controller});
            parse::<Pod>(pod("db-0", json!({"metadata": {"ownerReferences": [owner]}}))).metadata
        };
        assert_eq!(Place::of(&owned_by("ReplicaSet", true), &WorkloadKinds::default()), None);
        assert_eq!(Place::of(&owned_by("StatefulSet", false), &WorkloadKinds::default()), None);

        let kinds = WorkloadKinds::from_iter([WorkloadKind::new("apps", "ReplicaSet")]);
        let mut metadata = owned_by("ReplicaSet", true);
        assert_eq!(Place::of(&metadata, &kinds).unwrap().key, "db-0");
        metadata.name = Some("db-x7k2p".into());
        assert_eq!(Place::of(&metadata, &kinds), None);
    }

    #[test]
    fn case_51_required_keys_overwrite_only_themselves() {
        let before = pod(
            "db-0",
            json!({"metadata": {"annotations": {"a": "b"}}, "spec": {"nodeSelector": {HOST: "n9", "rack": "7"}, "invented": 1}}),
        );
        let changes = json!({"metadata": {"annotations": {INJECTED_ANNOTATION: "db"}}, "spec": {"nodeSelector": {HOST: "n1"}}});
        assert_eq!(
            admit(before.clone(), &[state(remembering(requiring(&[HOST, "rack"])))]),
            merged(before, changes)
        );
    }

    #[test]
    fn case_51_preferred_terms_are_appended_once_with_their_weights_and_never_empty() {
        let items = preferring(&[(80, &[HOST, "rack"]), (50, &["rack"]), (9, &[]), (20, &[ZONE])]);
        let states = [state(remembering(merged(requiring(&[]), items)))];
        let ours = [term(80, HOST, "n1"), term(20, ZONE, "a")];
        for affinity in
            [json!(null), json!({"podAffinity": {}}), json!({"nodeAffinity": {"invented": 1}})]
        {
            let before = pod("db-0", json!({"spec": {"affinity": affinity}}));
            let changes = json!({
                "metadata": {"annotations": {INJECTED_ANNOTATION: "db"}},
                "spec": {"affinity": {"nodeAffinity": {PREFERRED_TERMS: ours}}},
            });
            assert_eq!(admit(before.clone(), &states), merged(before, changes));
        }
        let own = term(1, "disk", "ssd");
        let before =
            pod("db-0", json!({"spec": {"affinity": {"nodeAffinity": {PREFERRED_TERMS: [own]}}}}));
        assert_eq!(
            admit(before, &states)["spec"]["affinity"]["nodeAffinity"][PREFERRED_TERMS],
            json!([own, ours[0], ours[1]])
        );
    }

    #[test]
    fn a_state_that_escaped_validation_cannot_make_a_pod_invalid() {
        let spec = merged(
            requiring(&["no key", HOST]),
            preferring(&[(0, &[ZONE]), (101, &[ZONE]), (5, &[HOST])]),
        );
        let labels = json!({"no key": "v", HOST: "no value", ZONE: "a"});
        let state = state(
            json!({"spec": spec, "status": {"podStates": {"db-0": {"nodeTopologyLabels": labels}}}}),
        );
        assert_eq!(admit(pod("db-0", json!({})), &[state]), pod("db-0", json!({})));
    }

    #[test]
    fn a_launcher_returns_by_the_name_of_its_vm_unless_it_migrates() {
        let target =
            json!({"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "name": "db-0"});
        let states = [state(remembering(merged(requiring(&[HOST]), json!({"targetRef": target}))))];
        assert_eq!(
            admit(launcher("db-0", json!({})), &states)["spec"]["nodeSelector"],
            json!({HOST: "n1"})
        );

        let migrating =
            launcher("db-0", json!({"metadata": {"labels": {MIGRATION_TARGET_LABEL: "1"}}}));
        assert_eq!(admit(migrating.clone(), &states), migrating);
    }

    #[test]
    fn a_pod_that_names_its_node_is_left_alone() {
        let bound = pod("db-0", json!({"spec": {"nodeName": "n2"}}));
        assert_eq!(admit(bound.clone(), &[state(remembering(requiring(&[HOST])))]), bound);
    }
}
