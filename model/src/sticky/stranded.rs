//! Frees pods that would wait for ever for a node that was deleted.
//!
//! It takes two steps, each found from the objects alone, so that a crash between them loses nothing: the
//! record is dropped, then the pod that it was applied to is deleted. The findings rest on caches, and the
//! caller confirms each with the API server before it acts.

use std::collections::BTreeMap;

use gpuclaim_api::persistent_pod_state::PersistentPodState;

use super::{Labels, Member, Stage, labels};

/// A record whose node is gone, and whose required labels no other node has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadEnd {
    pub key: String,
    pub node: String,
    pub required: Labels,
}

/// An unscheduled pod that was sent to labels that no node has, by a record that has since been dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StrandedPod {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub required: Labels,
}

pub fn dead_ends(state: &PersistentPodState, nodes: &BTreeMap<String, Labels>) -> Vec<DeadEnd> {
    let records = state.status.iter().flat_map(|status| &status.pod_states);
    records
        .filter(|(_, record)| !nodes.contains_key(&record.node_name))
        .filter_map(|(key, record)| {
            let required = unmet(state, &record.node_topology_labels, nodes)?;
            Some(DeadEnd { key: key.clone(), node: record.node_name.clone(), required })
        })
        .collect()
}

pub fn stranded_pods(
    state: &PersistentPodState,
    members: &[Member],
    nodes: &BTreeMap<String, Labels>,
) -> Vec<StrandedPod> {
    let stranded = |member: &Member| {
        let Stage::SentBack { by, node_selector, uid, resource_version } = &member.stage else {
            return None;
        };
        if state.metadata.name.as_ref() != Some(by) || state.record(&member.place.key).is_some() {
            return None;
        }
        Some(StrandedPod {
            required: unmet(state, node_selector, nodes)?,
            name: member.name.clone(),
            uid: uid.clone(),
            resource_version: resource_version.clone(),
        })
    };
    members.iter().filter_map(stranded).collect()
}

/// The required ones among `labels`, if there are some and no node has them all.
fn unmet(
    state: &PersistentPodState,
    labels: &Labels,
    nodes: &BTreeMap<String, Labels>,
) -> Option<Labels> {
    let required = labels::select(labels, state.spec.required_keys());
    (!required.is_empty() && !nodes.values().any(|node| labels::includes(node, &required)))
        .then_some(required)
}

#[cfg(test)]
mod tests {
    use gpuclaim_api::persistent_pod_state::INJECTED_ANNOTATION;
    use serde_json::{Value, json};

    use super::*;
    use crate::sticky::testing::{
        HOST, ZONE, members, merged, nodes, parse, pod, preferring, requiring, state,
    };

    fn remembering_n1(spec: Value) -> PersistentPodState {
        let record = json!({"nodeName": "n1", "nodeTopologyLabels": {HOST: "n1", ZONE: "a"}});
        state(json!({"spec": spec, "status": {"podStates": {"db-0": record}}}))
    }

    fn sent_to_n1(changes: Value) -> Vec<Member> {
        let sent = json!({"metadata": {"annotations": {INJECTED_ANNOTATION: "db"}}, "spec": {"nodeSelector": {HOST: "n1", "own": "x"}}});
        members(&[pod("db-0", merged(sent, changes))])
    }

    #[test]
    fn case_52_a_deleted_node_with_no_equal_is_a_dead_end() {
        let expected = DeadEnd {
            key: "db-0".into(),
            node: "n1".into(),
            required: parse(json!({HOST: "n1", ZONE: "a"})),
        };
        assert_eq!(
            dead_ends(&remembering_n1(requiring(&[HOST, ZONE])), &nodes(&[("n2", "a")])),
            [expected]
        );
    }

    #[test]
    fn case_52_a_record_stays_while_its_node_or_an_equal_exists_or_nothing_is_required() {
        let only_preferred = merged(requiring(&[]), preferring(&[(1, &[HOST])]));
        assert_eq!(
            dead_ends(&remembering_n1(requiring(&[ZONE])), &nodes(&[("n1", "relabelled")])),
            []
        );
        assert_eq!(dead_ends(&remembering_n1(requiring(&[ZONE])), &nodes(&[("n2", "a")])), []);
        assert_eq!(dead_ends(&remembering_n1(only_preferred), &nodes(&[])), []);
    }

    #[test]
    fn case_52_a_pod_is_stranded_only_after_its_record_is_dropped() {
        let (pods, nodes) = (sent_to_n1(json!({})), nodes(&[("n2", "a")]));
        assert_eq!(stranded_pods(&remembering_n1(requiring(&[HOST])), &pods, &nodes), []);
        let expected = StrandedPod {
            name: "db-0".into(),
            uid: "pod-uid".into(),
            resource_version: "7".into(),
            required: parse(json!({HOST: "n1"})),
        };
        assert_eq!(stranded_pods(&state(json!({})), &pods, &nodes), [expected]);
    }

    #[test]
    fn a_pod_that_is_bound_or_waits_for_another_reason_is_not_stranded() {
        let state = state(json!({}));
        assert_eq!(stranded_pods(&state, &sent_to_n1(json!({})), &nodes(&[("n1", "a")])), []);
        for changes in [
            json!({"spec": {"nodeName": "n1"}}),
            json!({"spec": {"nodeSelector": {HOST: null}}}),
            json!({"metadata": {"annotations": null}}),
            json!({"metadata": {"annotations": {INJECTED_ANNOTATION: "other"}}}),
        ] {
            assert_eq!(stranded_pods(&state, &sent_to_n1(changes), &nodes(&[("n2", "a")])), []);
        }
    }
}
