//! Changes to an object as JSON, which leave all else in it as it is.

use gpuclaim_api::names::{CLAIM_REFERENCE_LABEL, NODE_ANNOTATION, SCHEDULING_GATE};
use serde_json::{Map, Value, json};

use crate::objects::{Name, Needs, Requirement, Toleration};

const TERMS: [&str; 5] = [
    "spec",
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
];

/// The value at a path. What is missing or no object on the way becomes one.
pub(super) fn at<'a>(value: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(value, |value, key| {
        if !value.is_object() {
            *value = Map::new().into();
        }
        &mut value[*key]
    })
}

pub(super) fn append(value: &mut Value, path: &[&str], items: impl IntoIterator<Item = Value>) {
    for item in items {
        match at(value, path) {
            Value::Array(list) => list.push(item),
            other => *other = json!([item]),
        }
    }
}

/// Removes the value at a path, and each object above it that is then empty, short of the top level.
fn remove(value: &mut Value, path: &[&str]) {
    for end in (1..path.len()).rev() {
        let parent = path[..end].iter().try_fold(&mut *value, |value, key| value.get_mut(key));
        let Some(parent) = parent.and_then(Value::as_object_mut) else { return };
        parent.remove(path[end]);
        if !parent.is_empty() {
            return;
        }
    }
}

pub(super) fn mark(object: &mut Value) {
    *at(object, &["metadata", "labels", CLAIM_REFERENCE_LABEL]) = "true".into();
}

fn is_gated(pod: &Value) -> bool {
    let gates = pod["spec"]["schedulingGates"].as_array();
    gates.into_iter().flatten().any(|gate| gate["name"] == SCHEDULING_GATE)
}

pub(super) fn is_gated_or_pinned(pod: &Value) -> bool {
    is_gated(pod) || pod["metadata"]["annotations"][NODE_ANNOTATION].is_string()
}

pub(super) fn gate(pod: &mut Value) {
    if !is_gated(pod) {
        append(pod, &["spec", "schedulingGates"], [json!({"name": SCHEDULING_GATE})]);
    }
}

pub(super) fn tolerate<'a>(
    pod: &mut Value,
    needs: &Needs,
    wanted: impl IntoIterator<Item = &'a Toleration>,
) {
    append(pod, &["spec", "tolerations"], needs.missing(wanted).into_iter().map(|it| json!(it)));
}

pub(super) fn pin(pod: &mut Value, node: &Name) {
    *at(pod, &["metadata", "annotations", NODE_ANNOTATION]) = json!(node);
    let pin = json!(Requirement::pin(node));
    let has = |term: &Value, key| term[key].as_array().is_some_and(|rules| !rules.is_empty());
    match at(pod, &TERMS) {
        Value::Array(terms) if !terms.is_empty() => {
            // An empty term matches nothing, and a pin would widen it.
            let usable = terms
                .iter_mut()
                .filter(|term| has(term, "matchExpressions") || has(term, "matchFields"));
            usable.for_each(|term| append(term, &["matchFields"], [pin.clone()]));
        }
        none => *none = json!([{"matchFields": [pin]}]),
    }
}

/// Undoes [`pin`], for a restored copy of a pod or a second call.
pub(super) fn unpin(pod: &mut Value) {
    let Some(node) = pod["metadata"]["annotations"][NODE_ANNOTATION].as_str() else { return };
    let pin = json!(Requirement::pin(&node.into()));
    remove(pod, &["metadata", "annotations", NODE_ANNOTATION]);
    let Some(Value::Array(terms)) =
        TERMS.iter().try_fold(&mut *pod, |value, key| value.get_mut(key))
    else {
        return;
    };
    if *terms == [json!({"matchFields": [pin]})] {
        return remove(pod, &TERMS);
    }
    for term in terms.iter_mut().filter_map(Value::as_object_mut) {
        let Some(Value::Array(fields)) = term.get_mut("matchFields") else { continue };
        fields.iter().rposition(|rule| *rule == pin).map(|last| fields.remove(last));
        if fields.is_empty() {
            term.remove("matchFields");
        }
    }
}

/// Gives units of a resource to the container with this index.
pub(super) fn give(pod: &mut Value, container: usize, resource: &Name, units: u64) {
    let Some(container) = pod.pointer_mut(&format!("/spec/containers/{container}")) else { return };
    for list in ["requests", "limits"] {
        *at(container, &["resources", list, resource]) = units.to_string().into();
    }
}
