//! Makes the state that a workload's annotations ask for. A state that we did not make is never touched.

use gpuclaim_api::persistent_pod_state::{
    GENERATE_ANNOTATION, MAX_LIST_LENGTH, POD_ANNOTATIONS_ANNOTATION, PREFERRED_ANNOTATION,
    PersistentPodState, PersistentPodStateSpec, PodAnnotation, PreferredTopology,
    REQUIRED_ANNOTATION, RetentionPolicy, TargetRef, Topology,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::validate::key_fault;
use super::{Workload, labels};

/// The label, with its value, that marks a state as generated.
const GENERATED: (&str, &str) = ("app.kubernetes.io/managed-by", "gpuclaim");

#[derive(Clone, Debug, PartialEq)]
pub enum Generation {
    Nothing,
    Create(PersistentPodState),
    /// Carries the `resourceVersion` that it was decided on, as does `Delete`.
    Replace(PersistentPodState),
    Delete(PersistentPodState),
    /// The annotations cannot be followed, and their author should be told why.
    Refuse(String),
}

/// What to do for `workload`, given the states of its namespace.
pub fn generate(workload: &Workload, states: &[&PersistentPodState]) -> Generation {
    let (target, name) = (&workload.target, &workload.target.name);
    let namesake = states.iter().copied().find(|state| state.metadata.name.as_ref() == Some(name));
    if workload.deleting
        || namesake.is_some_and(|state| state.metadata.deletion_timestamp.is_some())
    {
        return Generation::Nothing;
    }
    let ours = namesake.filter(|state| target.has(state) && is_generated(state));
    match workload.annotations.get(GENERATE_ANNOTATION).map(String::as_str) {
        Some("true") => {}
        None | Some("false" | "") => {
            return ours.map_or(Generation::Nothing, |state| Generation::Delete(state.clone()));
        }
        Some(flag) => {
            let shown: String = flag.chars().take(20).collect();
            return Generation::Refuse(format!(
                "{GENERATE_ANNOTATION} is {shown:?}: write \"true\" or \"false\""
            ));
        }
    }
    let spec = match (requested_spec(workload), ours) {
        (Ok(Some(spec)), _) => spec,
        (Ok(None), Some(state)) => return Generation::Delete(state.clone()),
        (Ok(None), None) => {
            return Generation::Refuse(format!(
                "{GENERATE_ANNOTATION} needs node label keys in {REQUIRED_ANNOTATION} or {PREFERRED_ANNOTATION}"
            ));
        }
        (Err(fault), _) => return Generation::Refuse(fault),
    };

    if let Some(current) = ours {
        let mut state = current.clone();
        state.spec = spec;
        own(&mut state, workload);
        return if state == *current { Generation::Nothing } else { Generation::Replace(state) };
    }
    if let Some(other) = namesake.or_else(|| states.iter().copied().find(|state| target.has(state)))
    {
        let other = other.metadata.name.as_deref().unwrap_or_default();
        return Generation::Refuse(format!(
            "PersistentPodState {other:?} was not generated for this workload and stays as it is: delete it, or \
             remove {GENERATE_ANNOTATION}"
        ));
    }
    let mut state = PersistentPodState::new(name, spec);
    state.metadata.namespace = Some(workload.namespace.clone());
    state.metadata.labels = Some([(GENERATED.0.into(), GENERATED.1.into())].into());
    own(&mut state, workload);
    Generation::Create(state)
}

fn is_generated(state: &PersistentPodState) -> bool {
    state
        .metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get(GENERATED.0))
        .is_some_and(|by| by == GENERATED.1)
}

/// Makes `workload` the state's controller, in place of an earlier workload of the same name.
fn own(state: &mut PersistentPodState, workload: &Workload) {
    let owners = state.metadata.owner_references.get_or_insert_default();
    if owners.iter().all(|owner| owner.uid != workload.uid) {
        owners.retain(|owner| owner.controller != Some(true));
        owners.push(OwnerReference {
            api_version: workload.api_version.clone(),
            kind: workload.target.kind.kind.clone(),
            name: workload.target.name.clone(),
            uid: workload.uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        });
    }
}

/// `None` if the annotations list no node label.
fn requested_spec(workload: &Workload) -> Result<Option<PersistentPodStateSpec>, String> {
    let topology = |annotation| {
        let node_topology_keys = listed_keys(workload, annotation, labels::is_key)?;
        Ok::<_, String>((!node_topology_keys.is_empty()).then_some(Topology { node_topology_keys }))
    };
    let (required, preferred) = (topology(REQUIRED_ANNOTATION)?, topology(PREFERRED_ANNOTATION)?);
    let annotations = listed_keys(workload, POD_ANNOTATIONS_ANNOTATION, labels::is_annotation_key)?;
    Ok((required.is_some() || preferred.is_some()).then(|| PersistentPodStateSpec {
        target_ref: TargetRef {
            api_version: workload.api_version.clone(),
            kind: workload.target.kind.kind.clone(),
            name: workload.target.name.clone(),
        },
        required_persistent_topology: required,
        preferred_persistent_topology: Vec::from_iter(
            preferred.map(|preference| PreferredTopology { weight: 100, preference }),
        ),
        persistent_pod_annotations: annotations
            .into_iter()
            .map(|key| PodAnnotation { key })
            .collect(),
        persistent_pod_state_retention_policy: Some(RetentionPolicy::WhenScaled),
    }))
}

fn listed_keys(
    workload: &Workload,
    annotation: &str,
    valid: fn(&str) -> bool,
) -> Result<Vec<String>, String> {
    let list = workload.annotations.get(annotation).map_or("", String::as_str);
    let keys = list.split(',').map(str::trim).filter(|key| !key.is_empty());
    let keys: Vec<_> = keys.take(MAX_LIST_LENGTH + 1).map(String::from).collect();
    if keys.len() > MAX_LIST_LENGTH {
        return Err(format!("{annotation} has too many keys: list {MAX_LIST_LENGTH} at most"));
    }
    key_fault(annotation, &keys, valid).map_or(Ok(keys), Err)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::sticky::testing::{
        HOST, ZONE, merged, parse, preferring, requiring, state, stateful_set,
    };

    fn annotated(annotations: Value) -> Workload {
        let mut workload = stateful_set(json!({}));
        workload.annotations = parse(merged(
            json!({GENERATE_ANNOTATION: "true", REQUIRED_ANNOTATION: HOST}),
            annotations,
        ));
        workload
    }

    /// The state that `annotated(json!({}))` asks for, with changes.
    fn generated(changes: Value) -> PersistentPodState {
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "db-uid", "controller": true});
        let ours = json!({
            "metadata": {"labels": {GENERATED.0: GENERATED.1}, "ownerReferences": [owner]},
            "spec": {"persistentPodStateRetentionPolicy": "WhenScaled"},
        });
        state(merged(ours, changes))
    }

    #[test]
    fn annotations_become_a_state_and_their_lists_may_have_spaces() {
        let workload = annotated(json!({
            REQUIRED_ANNOTATION: format!(" {ZONE} ,\n rack,"),
            PREFERRED_ANNOTATION: HOST,
            POD_ANNOTATIONS_ANNOTATION: "ip, mac",
        }));
        let spec = merged(requiring(&[ZONE, "rack"]), preferring(&[(100, &[HOST])]));
        let spec =
            merged(spec, json!({"persistentPodAnnotations": [{"key": "ip"}, {"key": "mac"}]}));
        assert_eq!(generate(&workload, &[]), Generation::Create(generated(json!({"spec": spec}))));
    }

    #[test]
    fn a_generated_state_follows_the_annotations() {
        let current = generated(json!({}));
        let after = |annotations| generate(&annotated(annotations), &[&current]);
        assert_eq!(after(json!({})), Generation::Nothing);
        assert_eq!(
            after(json!({POD_ANNOTATIONS_ANNOTATION: "ip"})),
            Generation::Replace(generated(
                json!({"spec": {"persistentPodAnnotations": [{"key": "ip"}]}})
            ))
        );
        for removal in [
            json!({GENERATE_ANNOTATION: null}),
            json!({GENERATE_ANNOTATION: "false"}),
            json!({REQUIRED_ANNOTATION: " "}),
        ] {
            assert_eq!(after(removal), Generation::Delete(current.clone()));
        }
    }

    #[test]
    fn a_generated_state_that_was_orphaned_is_owned_again() {
        let orphan = generated(json!({"metadata": {"ownerReferences": null}}));
        assert_eq!(
            generate(&annotated(json!({})), &[&orphan]),
            Generation::Replace(generated(json!({})))
        );
    }

    #[test]
    fn a_state_that_we_did_not_generate_is_never_overwritten_or_deleted() {
        for other in [
            generated(json!({"metadata": {"labels": null}, "spec": requiring(&[ZONE])})),
            generated(
                json!({"spec": {"targetRef": {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine"}}}),
            ),
            state(json!({"metadata": {"name": "by-hand"}})),
        ] {
            let verdict = generate(&annotated(json!({})), &[&other]);
            assert!(
                matches!(&verdict, Generation::Refuse(why) if why.contains("stays as it is")),
                "{verdict:?}"
            );
            assert_eq!(
                generate(&annotated(json!({GENERATE_ANNOTATION: null})), &[&other]),
                Generation::Nothing
            );
        }
    }

    #[test]
    fn bad_annotations_are_reported_and_cost_no_records() {
        for (annotations, fault) in [
            (
                json!({PREFERRED_ANNOTATION: "a; b"}),
                "kruise.io/preferred-persistent-topology has \"a; b\"",
            ),
            (json!({REQUIRED_ANNOTATION: "a,".repeat(65)}), "list 64 at most"),
            (json!({GENERATE_ANNOTATION: "True"}), "is \"True\": write \"true\" or"),
        ] {
            let verdict = generate(&annotated(annotations), &[&generated(json!({}))]);
            assert!(
                matches!(&verdict, Generation::Refuse(why) if why.contains(fault)),
                "{verdict:?}"
            );
        }
        let verdict = generate(&annotated(json!({REQUIRED_ANNOTATION: null})), &[]);
        assert!(
            matches!(&verdict, Generation::Refuse(why) if why.contains("needs node label keys")),
            "{verdict:?}"
        );
    }

    #[test]
    fn nothing_is_made_during_a_deletion() {
        let mut workload = annotated(json!({}));
        let deleting =
            generated(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
        assert_eq!(generate(&workload, &[&deleting]), Generation::Nothing);
        workload.deleting = true;
        assert_eq!(generate(&workload, &[]), Generation::Nothing);
    }
}
