//! Keeps a state's records true to where the workload's pods run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_api::persistent_pod_state::{
    PersistentPodState, PersistentPodStateStatus, PodState, RetentionPolicy,
};

use super::{Labels, Member, Stage, Workload, labels};

/// The status that `state` should have. `workload` is `None` once it is known to be gone, `members` are
/// its pods, and `nodes` has the labels of each node by name.
pub fn record(
    state: &PersistentPodState,
    workload: Option<&Workload>,
    members: &[Member],
    nodes: &BTreeMap<String, Labels>,
) -> PersistentPodStateStatus {
    let observed_generation = state.metadata.generation.unwrap_or_default();
    let Some(workload) = workload.filter(|workload| !workload.deleting) else {
        return PersistentPodStateStatus { observed_generation, pod_states: BTreeMap::new() };
    };
    let spec = &state.spec;
    let mut pod_states =
        state.status.as_ref().map(|status| status.pod_states.clone()).unwrap_or_default();

    // A migrating VM has two launchers. The older one is written last: the VM is there until that one ends.
    let mut newest_first: Vec<_> = members.iter().collect();
    newest_first.sort_by_key(|member| Reverse((&member.created, &member.name)));
    for member in newest_first {
        let Stage::Ready { node, annotations } = &member.stage else { continue };
        let Some(node_labels) = nodes.get(node) else { continue };
        let preferred = spec
            .preferred_persistent_topology
            .iter()
            .flat_map(|item| &item.preference.node_topology_keys);
        let listed = spec
            .persistent_pod_annotations
            .iter()
            .filter_map(|it| annotations.get_key_value(&it.key));
        let record = PodState {
            node_name: node.clone(),
            node_topology_labels: labels::select(
                node_labels,
                spec.required_keys().iter().chain(preferred),
            ),
            annotations: listed.map(|(key, value)| (key.clone(), value.clone())).collect(),
        };
        pod_states.insert(member.place.key.clone(), record);
    }

    if spec.persistent_pod_state_retention_policy.unwrap_or_default() == RetentionPolicy::WhenScaled
    {
        let filled: BTreeSet<_> = members.iter().map(|member| &member.place.key).collect();
        pod_states.retain(|key, _| filled.contains(key) || !workload.has_scaled_away(key));
    }
    PersistentPodStateStatus { observed_generation, pod_states }
}

/// What to say if a running pod's node lacks a required label. The pod is then not sent back by that
/// label, and a misspelt key would otherwise go unnoticed until a pod has moved.
pub fn missing_label(
    state: &PersistentPodState,
    members: &[Member],
    nodes: &BTreeMap<String, Labels>,
) -> Option<String> {
    members.iter().find_map(|member| {
        let Stage::Ready { node, .. } = &member.stage else { return None };
        let has = nodes.get(node)?;
        let key = state.spec.required_keys().iter().find(|key| !has.contains_key(*key))?;
        Some(format!(
            "node {node} has no label {key:.317}, so pods there are not sent back by it: label the node, or correct the key"
        ))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::sticky::testing::{
        HOST, ZONE, launcher, members, merged, nodes, pod, preferring, ready_on, requiring, state,
        stateful_set, virtual_machine,
    };

    fn records(state: &PersistentPodState, workload: &Workload, pods: &[Value]) -> Value {
        json!(
            record(state, Some(workload), &members(pods), &nodes(&[("n1", "a"), ("n2", "b")]))
                .pod_states
        )
    }

    fn on(node: &str) -> Value {
        json!({"nodeName": node, "nodeTopologyLabels": {HOST: node}})
    }

    /// Which of five records are kept.
    fn kept(policy: Option<&str>, workload: Option<&Workload>, pods: &[Value]) -> Vec<String> {
        let state = state(json!({
            "spec": {"persistentPodStateRetentionPolicy": policy},
            "status": {"podStates": {"db-0": {}, "db-1": {}, "db-2": {}, "db-3": {}, "db-main": {}}},
        }));
        record(&state, workload, &members(pods), &BTreeMap::new()).pod_states.into_keys().collect()
    }

    #[test]
    fn a_record_has_the_listed_labels_and_annotations_that_exist() {
        let annotations = json!({"persistentPodAnnotations": [{"key": "ip"}, {"key": "absent"}]});
        let state = state(
            json!({"spec": merged(merged(requiring(&[ZONE, "rack"]), preferring(&[(1, &[HOST])])), annotations)}),
        );
        let pod = pod(
            "db-0",
            merged(
                ready_on("n1"),
                json!({"metadata": {"annotations": {"ip": "10.0.0.1/24", "x": "y"}}}),
            ),
        );
        let expected = json!({"nodeName": "n1", "nodeTopologyLabels": {HOST: "n1", ZONE: "a"}, "annotations": {"ip": "10.0.0.1/24"}});
        assert_eq!(
            records(&state, &stateful_set(json!({"replicas": 1})), &[pod]),
            json!({"db-0": expected})
        );
    }

    #[test]
    fn only_a_ready_pod_on_a_known_node_replaces_a_record() {
        let state = state(json!({"status": {"podStates": {"db-0": on("n1")}}}));
        let after = |changes| {
            records(&state, &stateful_set(json!({"replicas": 1})), &[pod("db-0", changes)])
        };
        assert_eq!(after(ready_on("n2")), json!({"db-0": on("n2")}));
        for changes in [
            json!({}),
            ready_on("unknown"),
            merged(
                ready_on("n2"),
                json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
            ),
            merged(ready_on("n2"), json!({"status": {"phase": "Failed"}})),
            merged(
                ready_on("n2"),
                json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
            ),
        ] {
            assert_eq!(after(changes), json!({"db-0": on("n1")}));
        }
    }

    #[test]
    fn a_required_label_that_a_running_pods_node_lacks_is_reported() {
        let missing = |keys, changes| {
            let pods = members(&[pod("db-0", changes)]);
            missing_label(&state(json!({"spec": requiring(keys)})), &pods, &nodes(&[("n1", "a")]))
        };
        let report = missing(&[HOST, "rack"], ready_on("n1")).unwrap();
        assert!(report.starts_with("node n1 has no label rack,"), "{report}");
        assert_eq!(missing(&[HOST, ZONE], ready_on("n1")), None);
        assert_eq!(missing(&["rack"], json!({})), None);
    }

    #[test]
    fn a_changed_label_value_is_noticed() {
        let before = json!({"db-0": {"nodeName": "n1", "nodeTopologyLabels": {ZONE: "old"}}});
        let state = state(json!({"spec": requiring(&[ZONE]), "status": {"podStates": before}}));
        let after =
            records(&state, &stateful_set(json!({"replicas": 1})), &[pod("db-0", ready_on("n1"))]);
        assert_eq!(after["db-0"]["nodeTopologyLabels"], json!({ZONE: "a"}));
    }

    #[test]
    fn a_second_pass_changes_nothing() {
        let mut state = state(
            json!({"metadata": {"generation": 4}, "spec": {"persistentPodAnnotations": [{"key": "ip"}]}}),
        );
        let pods = members(&[pod(
            "db-0",
            merged(ready_on("n1"), json!({"metadata": {"annotations": {"ip": "1"}}})),
        )]);
        let pass = |state: &_| {
            record(
                state,
                Some(&stateful_set(json!({"replicas": 1}))),
                &pods,
                &nodes(&[("n1", "a")]),
            )
        };
        let first = pass(&state);
        assert_eq!((first.observed_generation, first.pod_states.len()), (4, 1));
        state.status = Some(first.clone());
        assert_eq!(pass(&state), first);
    }

    #[test]
    fn scaling_down_drops_a_record_once_its_pod_is_gone() {
        let workload = stateful_set(json!({"replicas": 1}));
        for policy in [None, Some("WhenScaled")] {
            assert_eq!(
                kept(policy, Some(&workload), &[pod("db-2", json!({}))]),
                ["db-0", "db-2", "db-main"]
            );
        }
        assert_eq!(kept(Some("WhenDeleted"), Some(&workload), &[]).len(), 5);
    }

    #[test]
    fn the_start_of_the_ordinals_and_reserved_ones_are_honoured() {
        let workload =
            stateful_set(json!({"replicas": 2, "ordinals": {"start": 1}, "reserveOrdinals": [2]}));
        assert_eq!(kept(None, Some(&workload), &[]), ["db-1", "db-3", "db-main"]);
    }

    #[test]
    fn a_workload_without_replicas_is_never_scaled() {
        assert_eq!(
            kept(None, Some(&virtual_machine(json!({"runStrategy": "Halted"}))), &[]).len(),
            5
        );
    }

    #[test]
    fn a_missing_or_deleting_workload_loses_its_records_under_both_policies() {
        let mut deleting = stateful_set(json!({"replicas": 4}));
        deleting.deleting = true;
        for policy in [Some("WhenScaled"), Some("WhenDeleted")] {
            assert!(kept(policy, None, &[]).is_empty());
            assert!(kept(policy, Some(&deleting), &[pod("db-0", json!({}))]).is_empty());
        }
    }

    #[test]
    fn a_migrating_vm_is_recorded_at_its_source_until_that_launcher_ends() {
        let launcher = |name, created, node| {
            launcher(
                "vm",
                merged(
                    ready_on(node),
                    json!({"metadata": {"name": name, "creationTimestamp": created}}),
                ),
            )
        };
        let (source, target) = (
            launcher("z", "2026-01-01T00:00:00Z", "n1"),
            launcher("a", "2026-01-02T00:00:00Z", "n2"),
        );
        let after = |pods: &[Value]| records(&state(json!({})), &virtual_machine(json!({})), pods);
        assert_eq!(after(&[source.clone(), target.clone()]), json!({"vm": on("n1")}));
        assert_eq!(after(&[target.clone(), source]), json!({"vm": on("n1")}));
        assert_eq!(after(&[target]), json!({"vm": on("n2")}));
    }
}
