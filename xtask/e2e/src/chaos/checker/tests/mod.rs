//! Each check is shown a history that breaks it, and the nearest one that does not.

mod at_rest;
mod histories;

use serde_json::{Value, json};

use super::cards::Inventory;
use super::facts::{Claim, Pod};
use super::history::{Event, History, Version};
use super::*;
use crate::object::Object;

/// Two nodes with 2 units each, and 3 units for the namespace `a`. Only n1 has the label `cpu`.
fn site() -> Site {
    Site {
        nodes: ["n1", "n2"].map(|node| (node.into(), [("gpu".into(), 2)].into())).into(),
        labels: [("n1".into(), [("cpu".into(), "new".into())].into())].into(),
        limits: vec![Limit { name: "budget a", namespaces: &["a"], class: None, units: 3 }],
    }
}

fn order(name: &str, count: u32) -> Value {
    json!({"metadata": {"namespace": "a", "name": name, "uid": name}, "spec": {"className": "gpu", "count": count}})
}

fn waiting(name: &str, count: u32) -> Value {
    order(name, count).with(json!({"status": {"conditions": [{"type": "Waiting", "status": "True", "reason": "Capacity", "message": "m"}]}}))
}

fn bound(name: &str, count: u32, node: &str) -> Value {
    order(name, count)
        .with(json!({"status": {"phase": "Bound", "nodeName": node, "heldCount": count}}))
}

/// In use by the pod `p`.
fn attached(name: &str, count: u32, node: &str) -> Value {
    bound(name, count, node).with(json!({
        "metadata": {"finalizers": ["gpu.cozystack.io/claim-protection"]},
        "status": {"phase": "Attached", "attachedTo": {"uid": "p"}},
    }))
}

fn in_phase(object: Value, phase: &str) -> Value {
    object.with(json!({"status": {"phase": phase}}))
}

fn running(units: u32, node: &str) -> Value {
    json!({
        "metadata": {"namespace": "a", "name": "p", "uid": "p"},
        "spec": {"nodeName": node, "containers": [{"resources": {"requests": {"nvidia.com/gpu": units.to_string()}}}]},
        "status": {"phase": "Running"},
    })
}

fn gated(units: u32, claims: &[&str]) -> Value {
    let claims: Value = claims.iter().map(|name| json!({"claim": name})).collect();
    running(units, "").with(json!({
        "metadata": {"annotations": {"gpu.cozystack.io/claims": claims.to_string()}},
        "spec": {"schedulingGates": [{"name": "gpu.cozystack.io/claims"}]},
        "status": {"phase": "Pending", "conditions": [{"type": "gpu.cozystack.io/ClaimsReady", "status": "False", "reason": "Capacity", "message": "m"}]},
    }))
}

/// One revision for each object, from 1.
fn history(objects: &[Value]) -> History {
    let events = (1..).zip(objects).map(|(revision, object)| {
        let is_claim = object["spec"]["className"].is_string();
        let seen_at = object["seenAt"].as_i64();
        let version = if object["isGone"] == true {
            Version::Gone
        } else if is_claim {
            let claim = Claim::read(object);
            Version::Claim(Claim { seen_at: seen_at.unwrap_or(claim.seen_at), ..claim })
        } else if let Some(inventory) = Inventory::read(object) {
            Version::Inventory(Inventory { seen_at: seen_at.unwrap_or_default(), ..inventory })
        } else {
            Version::Pod(Pod::read(object))
        };
        Event { revision, uid: object.uid().into(), version }
    });
    History { events: events.collect(), gaps: Vec::new(), ..History::default() }
}

fn broken(mut history: History, testimony: &Testimony) -> Vec<String> {
    let violations = judge(&site(), &mut history, testimony).violations;
    violations.into_iter().map(|(text, revision)| format!("{text:.9} at {revision}")).collect()
}

#[track_caller]
fn check(objects: &[Value], expected: &[&str]) {
    let testimony = Testimony { downed_nodes: ["n2".into()].into(), ..Testimony::default() };
    assert_eq!(broken(history(objects), &testimony), expected);
}

#[track_caller]
fn check_rest(objects: &[Value], expected: &[&str]) {
    let (claims, pods): (Vec<_>, Vec<_>) =
        objects.iter().cloned().partition(|object| object["spec"]["className"].is_string());
    let faults = unsettled(&site(), &State::read(&claims, &pods), Some("unwritable"));
    assert!(
        faults.len() == expected.len()
            && faults.iter().zip(expected).all(|(fault, part)| fault.contains(part)),
        "{faults:?}"
    );
}

/// The pod `p` with one unit on n2, which goes down.
fn controlled_by(owner: &str, is_deleting: bool) -> Value {
    let deleted_at = is_deleting.then_some("2026-01-01T00:00:00Z");
    running(1, "n2").with(json!({
        "metadata": {"deletionTimestamp": deleted_at, "ownerReferences": [{"kind": owner, "controller": true}]},
    }))
}

fn due(claim: Value, year: u32) -> Value {
    claim.with(json!({"spec": {"expiresAt": format!("{year}-01-01T00:00:00Z")}}))
}

fn at(second: i64, object: Value) -> Value {
    object.with(json!({"seenAt": second}))
}

/// The agent of `node` reports so many of its two cards.
fn serving(node: &str, cards: u32) -> Value {
    let device =
        |slot| json!({"resourceName": "nvidia.com/gpu", "allocatable": u32::from(slot < cards)});
    json!({"metadata": {"name": node, "uid": node}, "status": {"devices": [device(0), device(1)]}})
}

fn particular(pod: Value) -> Value {
    pod.with(json!({"spec": {"nodeSelector": {"cpu": "new"}}}))
}

fn within(namespace: &str, object: Value) -> Value {
    object.with(json!({"metadata": {"namespace": namespace}}))
}

/// The template claim of the pod `p`, on borrowed units.
fn loan() -> Value {
    attached("p-gpu-0", 1, "n1").with(json!({
        "metadata": {"labels": {"gpu.cozystack.io/template-claim": "true"}}, "status": {"borrowedCount": 1},
    }))
}

fn borrower() -> Value {
    running(1, "n1").with(json!({"metadata": {"annotations": {"gpu.cozystack.io/borrow": "true"}}}))
}

fn lender() -> Value {
    bound("x", 2, "n1").with(json!({"spec": {"whenIdle": "Lend"}}))
}

fn placeholder(claim: &str) -> Value {
    let held_for = json!({"gpu.cozystack.io/held-for": format!("a/{claim}/{claim}")});
    running(1, "n1").with(json!({"metadata": {"name": "h", "uid": "h", "annotations": held_for}}))
}
