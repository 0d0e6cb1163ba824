//! Each check is shown a history that breaks it, and the nearest one that does not.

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

#[test]
fn a_double_booking_is_caught_even_if_it_lasts_one_revision() {
    check(&[bound("x", 2, "n1"), bound("y", 1, "n2")], &[]);
    check(&[bound("x", 2, "n1"), bound("y", 1, "n1"), bound("y", 1, "n2")], &["promise 1 at 2"]);
    check(&[bound("x", 1, "unknown")], &["promise 1 at 1"]);
}

#[test]
fn a_pod_beyond_its_own_claims_is_caught() {
    check(&[attached("x", 1, "n1"), running(1, "n1")], &[]);
    check(&[attached("x", 1, "n1"), running(2, "n1")], &["promise 2 at 2"]);
    check(&[attached("x", 1, "n1"), running(1, "n2")], &["promise 2 at 2"]);
    check(&[bound("x", 1, "n1"), running(1, "n1")], &["promise 2 at 2"]);
}

#[test]
fn two_launchers_of_one_instance_are_covered_once() {
    let owner =
        json!({"kind": "VirtualMachineInstance", "name": "vm", "uid": "p", "controller": true});
    let launcher =
        |uid| running(1, "n1").with(json!({"metadata": {"uid": uid, "ownerReferences": [owner]}}));
    check(&[attached("x", 1, "n1"), launcher("first"), launcher("second")], &["promise 2 at 3"]);
}

#[test]
fn a_claim_that_leaves_a_live_pod_is_caught() {
    let start = [attached("x", 1, "n1"), running(1, "n1")];
    check(
        &[&start[..], &[in_phase(running(1, "n1"), "Succeeded"), bound("x", 1, "n1")]].concat(),
        &[],
    );
    check(&[&start[..], &[bound("x", 1, "n1")]].concat(), &["promise 2 at 3"]);
    check(&[&start[..], &[attached("x", 1, "n2")]].concat(), &["promise 2 at 3"]);
}

#[test]
fn units_that_change_claims_under_a_vm_stay_taken_and_must_arrive() {
    let owner =
        json!({"kind": "VirtualMachineInstance", "name": "vm", "uid": "p", "controller": true});
    let launcher = running(2, "n1").with(json!({"metadata": {"ownerReferences": [owner]}}));
    let template = |claim: Value| {
        claim.with(json!({"metadata": {"labels": {"gpu.cozystack.io/template-claim": ""}}}))
    };
    let tied = |claim: Value, vm| claim.with(json!({"spec": {"for": {"virtualMachine": vm}}}));
    let shrunk = template(attached("vm-gpu-0", 2, "n1")).with(json!({"status": {"heldCount": 1}}));
    let after = |vm, next: Value| {
        [
            template(attached("vm-gpu-0", 2, "n1")),
            launcher.clone(),
            tied(order("x", 1), vm),
            shrunk.clone(),
            next,
        ]
    };
    check(&after("vm", tied(attached("x", 1, "n1"), "vm")), &[]);
    check(&after("other", order("y", 1)), &["promise 2 at 4"]);
    // The new claim is no longer there for the VM. That excuses the takeover that had begun, and no later one.
    let abandoned = after("vm", tied(order("x", 1), "other"));
    let restored = [&abandoned[..], &[template(attached("vm-gpu-0", 2, "n1"))]].concat();
    check(&restored, &[]);
    check(&[&restored[..], std::slice::from_ref(&shrunk)].concat(), &["promise 2 at 7"]);
    // It is deleted while the first write is on its way. That excuses one takeover, and for a minute.
    let at = |time: i64, claim: &Value| claim.clone().with(json!({"seenAt": time}));
    let (whole, taker) =
        (at(0, &template(attached("vm-gpu-0", 2, "n1"))), tied(order("x", 1), "vm"));
    let deleted =
        [whole.clone(), launcher.clone(), at(0, &taker), taker.with(json!({"isGone": true}))];
    check(&[&deleted[..], &[at(60, &shrunk)]].concat(), &[]);
    check(&[&deleted[..], &[at(61, &shrunk)]].concat(), &["promise 2 at 5"]);
    check(&[&deleted[..], &[at(1, &shrunk), whole, at(2, &shrunk)]].concat(), &["promise 2 at 7"]);
    check(&after("vm", bound("y", 1, "n1")), &["promise 1 at 5"]);
    check(&after("vm", bound("y", 2, "n2")), &["promise 3 at 5"]);
    check(&[tied(order("x", 2), "vm"), launcher.clone()], &["promise 2 at 2"]);
    check_rest(&[launcher, tied(waiting("x", 3), "vm")], &["has not booked"]);
}

#[test]
fn a_booking_that_understates_itself_is_caught() {
    check(&[bound("x", 2, "n1").with(json!({"status": {"heldCount": 1}}))], &["promise 6 at 1"]);
}

#[test]
fn an_exceeded_budget_is_caught_and_lost_claims_count() {
    let elsewhere = bound("y", 2, "n1").with(json!({"metadata": {"namespace": "b"}}));
    check(&[bound("x", 2, "n2"), elsewhere, order("z", 2)], &[]);
    check(&[in_phase(bound("x", 2, "n2"), "Lost"), bound("y", 2, "n1")], &["promise 3 at 2"]);
}

#[test]
fn deleting_a_pod_is_caught_once_it_has_a_node() {
    let testimony = Testimony { deleted_pods: ["a/p".into()].into(), ..Testimony::default() };
    assert!(broken(history(&[attached("x", 1, "n1"), running(1, "")]), &testimony).is_empty());
    assert_eq!(
        broken(history(&[attached("x", 1, "n1"), running(1, "n1")]), &testimony),
        ["promise 4 at 2"]
    );
}

#[test]
fn a_booking_that_is_taken_away_without_cause_is_caught() {
    check(&[bound("x", 1, "n2"), in_phase(bound("x", 1, "n2"), "Lost")], &[]);
    check(&[bound("x", 1, "n1"), in_phase(bound("x", 1, "n1"), "Lost")], &["promise 6 at 2"]);
    check(&[bound("x", 1, "n1"), order("x", 1)], &["promise 6 at 2"]);
}

#[test]
fn the_order_of_arrival_neither_makes_nor_hides_a_violation() {
    let late = |objects: &[Value]| {
        let mut history = history(objects);
        history.events.reverse();
        broken(history, &Testimony::default())
    };
    assert!(late(&[attached("x", 1, "n1"), running(1, "n1")]).is_empty());
    assert_eq!(late(&[running(1, "n1"), attached("x", 1, "n1")]), ["promise 2 at 1"]);
}

#[test]
fn a_gap_excuses_only_its_own_revisions() {
    let with_gap = |second| {
        let mut history = history(&[running(1, "n1"), second]);
        history.gaps.push(1..2);
        broken(history, &Testimony::default())
    };
    assert!(with_gap(attached("x", 1, "n1")).is_empty());
    assert_eq!(with_gap(bound("x", 1, "n1")), ["promise 2 at 2"]);
}

/// The pod `p` with one unit.
fn controlled_by(owner: &str, is_deleting: bool, node: &str) -> Value {
    let deleted_at = is_deleting.then_some("2026-01-01T00:00:00Z");
    running(1, node).with(json!({
        "metadata": {"deletionTimestamp": deleted_at, "ownerReferences": [{"kind": owner, "controller": true}]},
    }))
}

#[test]
fn an_abandoned_pod_counts_against_its_node_and_not_against_the_budget() {
    let (used, stuck) = (attached("x", 1, "n2"), controlled_by("ReplicaSet", true, "n2"));
    let lost = in_phase(used.clone(), "Lost");
    let abandoned = [used, stuck, lost.clone(), lost.with(json!({"isGone": true}))];
    check(&[&abandoned[..], &[bound("y", 2, "n1"), bound("z", 1, "n2")]].concat(), &[]);
    check(&[&abandoned[..], &[bound("y", 2, "n2")]].concat(), &["promise 1 at 5"]);
}

#[test]
fn a_lost_claim_may_leave_only_a_terminating_pod_that_is_replaced_at_once() {
    let leaves = |owner: &str, is_deleting: bool, phase: &str, expected: &[&str]| {
        let pod = controlled_by(owner, is_deleting, "n2");
        let (used, left) = (in_phase(attached("x", 1, "n2"), phase), bound("x", 1, "n2"));
        let left = if phase == "Lost" { in_phase(left, phase) } else { left };
        check(&[attached("x", 1, "n2"), pod, used, left], expected);
    };
    leaves("Job", true, "Lost", &[]);
    leaves("ReplicaSet", true, "Lost", &[]);
    leaves("Job", false, "Lost", &["promise 2 at 4"]);
    leaves("StatefulSet", true, "Lost", &["promise 2 at 4"]);
    leaves("Job", true, "Attached", &["promise 2 at 4"]);
}

#[test]
fn a_gate_is_stranded_only_if_its_set_fits() {
    check_rest(&[gated(2, &[])], &["is stranded"]);
    check_rest(&[bound("x", 2, "n1"), gated(2, &["x"])], &["is stranded"]);
    check_rest(&[bound("x", 2, "n1"), gated(2, &[])], &[]);
    check_rest(&[bound("x", 1, "n1"), bound("y", 1, "n2"), gated(2, &[])], &[]);
    check_rest(&[gated(1, &["missing"])], &[]);
    check_rest(&[attached("x", 1, "n1"), in_phase(running(1, ""), "Pending")], &["does not start"]);
}

#[test]
fn an_order_that_fits_must_not_wait_and_a_wait_needs_a_reason() {
    check_rest(&[waiting("x", 3)], &[]);
    check_rest(&[waiting("x", 2)], &["though it fits n1"]);
    check_rest(&[order("x", 3)], &["waits without a reason"]);
    check_rest(
        &[gated(3, &[]).with(json!({"status": {"conditions": null}}))],
        &["waits without a reason"],
    );
}

#[test]
fn what_is_left_over_is_caught() {
    let marked = |metadata| bound("p-gpu-0", 1, "n1").with(json!({"metadata": metadata}));
    check_rest(&[attached("x", 1, "n1"), running(1, "n1")], &[]);
    check_rest(&[attached("x", 1, "n1")], &["has no live pod"]);
    check_rest(
        &[marked(json!({"finalizers": ["gpu.cozystack.io/claim-protection"]}))],
        &["keeps our finalizer"],
    );
    check_rest(
        &[marked(json!({"labels": {"gpu.cozystack.io/template-claim": ""}}))],
        &["outlived its consumer"],
    );
}

fn due(claim: Value, year: u32) -> Value {
    claim.with(json!({"spec": {"expiresAt": format!("{year}-01-01T00:00:00Z")}}))
}

#[test]
fn only_an_idle_claim_shrinks_or_is_released_and_only_in_its_time() {
    let recounted = |claim: Value| claim.with(json!({"spec": {"count": 1}}));
    check(&[bound("x", 2, "n1"), recounted(bound("x", 2, "n1")), bound("x", 1, "n1")], &[]);
    check(&[attached("x", 2, "n1"), attached("x", 1, "n1")], &["promise 4 at 2"]);
    let released = in_phase(order("x", 1), "Released");
    check(&[due(bound("x", 1, "n1"), 2001), released.clone()], &[]);
    check(&[due(bound("x", 1, "n1"), 2999), released.clone()], &["promise 6 at 2"]);
    check(&[due(attached("x", 1, "n1"), 2001), released.clone()], &["promise 6 at 2"]);
    check_rest(&[due(bound("x", 1, "n1"), 2001)], &["is not released"]);
    check_rest(&[released, gated(1, &["x"])], &["has not queued again"]);
    let waits = waiting("x", 1).with(recounted(bound("x", 2, "n1")));
    check_rest(&[waits], &["has not shrunk"]);
}

#[test]
fn a_claim_that_is_repacked_twice_in_an_hour_is_caught() {
    let moved = |node, time| {
        bound("x", 1, node)
            .with(json!({"status": {"repackedAt": format!("2030-01-01T{time}:00Z")}}))
    };
    check(&[moved("n1", "10:00"), moved("n2", "11:00")], &[]);
    check(&[moved("n1", "10:00"), moved("n2", "10:59")], &["promise 4 at 2"]);
}

#[test]
fn an_earmark_excuses_other_waiters_and_a_class_has_one() {
    let saving = |name, node| waiting(name, 3).with(json!({"status": {"earmarkedNode": node}}));
    check_rest(&[bound("full", 2, "n2"), saving("x", "n1"), waiting("y", 1)], &[]);
    check_rest(&[saving("x", "n1"), waiting("y", 1)], &["though it fits n2"]);
    check_rest(&[saving("x", "n1"), saving("y", "n2")], &["two earmarks"]);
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

#[test]
fn a_booking_on_a_card_that_is_long_gone_is_caught() {
    let booked = |second| {
        [at(0, bound("x", 1, "n1")), at(10, serving("n1", 1)), at(second, bound("y", 1, "n1"))]
    };
    check(&booked(70), &[]);
    check(&booked(71), &["promise 1 at 3"]);
    check(&[at(0, serving("n1", 1)), at(90, serving("n1", 2)), at(91, bound("x", 2, "n1"))], &[]);
    check(
        &[at(0, bound("x", 2, "n1")), at(0, serving("n1", 1)), at(99, attached("x", 2, "n1"))],
        &[],
    );
}

#[test]
fn a_lost_card_excuses_the_loss_of_idle_claims_only_and_not_for_ever() {
    let lost = |second, claim: Value| {
        let returned = at(20, serving("n1", 2));
        [
            at(0, claim.clone()),
            at(10, serving("n1", 1)),
            returned,
            at(second, in_phase(claim, "Lost")),
        ]
    };
    check(&lost(30, bound("x", 2, "n1")), &[]);
    check(&lost(30, attached("x", 2, "n1")), &["promise 6 at 4"]);
    check(&lost(81, bound("x", 2, "n1")), &["promise 6 at 4"]);
}

#[test]
fn an_agent_that_miscounts_is_caught() {
    assert!(misreported(&site(), &[serving("n1", 2), serving("n2", 2)]).is_empty());
    assert_eq!(misreported(&site(), &[serving("n1", 1), serving("n2", 2)]).len(), 1);
    assert_eq!(misreported(&site(), &[serving("n1", 2)]).len(), 1);
}

fn particular(pod: Value) -> Value {
    pod.with(json!({"spec": {"nodeSelector": {"cpu": "new"}}}))
}

#[test]
fn a_chosen_move_to_where_the_last_user_cannot_run_is_caught() {
    let after = |pod: Value, rest: &[Value]| {
        let ended = in_phase(pod.clone(), "Succeeded");
        [&[attached("x", 1, "n1"), pod, ended, bound("x", 1, "n1")], rest].concat()
    };
    let moved = bound("x", 1, "n2");
    let repacked = moved.clone().with(json!({"status": {"repackedAt": "2030-01-01T00:00:00Z"}}));
    let (plain, particular) = (running(1, "n1"), particular(running(1, "n1")));
    check(&after(plain, std::slice::from_ref(&moved)), &[]);
    check(&after(particular.clone(), std::slice::from_ref(&moved)), &["promise 2 at 5"]);
    check(&after(particular.clone(), &[serving("n1", 0), moved]), &[]);
    check(&after(particular, &[serving("n1", 0), repacked]), &["promise 2 at 6"]);
}

#[test]
fn a_gate_is_not_stranded_by_room_on_a_node_that_does_not_suit_it() {
    check_rest(&[bound("x", 2, "n2"), particular(gated(1, &[]))], &["is stranded"]);
    check_rest(&[bound("x", 2, "n1"), particular(gated(1, &[]))], &[]);
}

fn within(namespace: &str, object: Value) -> Value {
    object.with(json!({"metadata": {"namespace": namespace}}))
}

#[test]
fn an_unwritable_namespace_excuses_only_itself() {
    let stuck = within("unwritable", order("stuck", 2));
    check_rest(std::slice::from_ref(&stuck), &[]);
    check_rest(&[stuck, waiting("x", 2)], &["though it fits n1"]);
}

#[test]
fn only_running_work_and_unwritable_claims_may_stay_on_a_short_node() {
    check_rest(&[attached("x", 3, "n1"), running(3, "n1")], &[]);
    check_rest(
        &[attached("x", 2, "n1"), running(2, "n1"), bound("y", 1, "n1")],
        &["is idle on n1"],
    );
    check_rest(&[bound("x", 2, "n1"), within("unwritable", bound("y", 1, "n1"))], &[]);
}

#[test]
fn a_lost_claim_keeps_its_last_node_from_others() {
    let full = [within("b", bound("full", 2, "n2")), within("b", bound("half", 1, "n1"))];
    let lost =
        |count, node| waiting("lost", count).with(in_phase(bound("lost", count, node), "Lost"));
    let with = |more: &[Value]| [&full[..], more].concat();
    check_rest(&with(&[lost(2, "n1"), waiting("x", 1)]), &[]);
    check_rest(&with(&[lost(2, "n2"), waiting("x", 1)]), &["though it fits n1"]);
    check_rest(&with(&[lost(1, "n1")]), &["though it fits n1"]);
}

#[test]
fn an_order_that_is_half_booked_or_in_two_racks_is_not_at_rest() {
    let member = |claim: Value| {
        let owner = json!([{"uid": "set", "controller": true}]);
        claim.with(json!({"metadata": {"labels": {"gpu.cozystack.io/claim-set": Site::WHOLE_SET}, "ownerReferences": owner}}))
    };
    let mut site = site();
    site.labels =
        ["n1", "n2"].map(|node| (node.into(), [(Site::RACK.into(), node.into())].into())).into();
    let faults = |claims: [Value; 2], pods: &[Value]| {
        unsettled(&site, &State::read(&claims.map(member), pods), None).join("; ")
    };
    assert_eq!(faults([waiting("m0", 1), waiting("m1", 1)], &[]), "");
    assert_eq!(faults([bound("m0", 1, "n1"), bound("m1", 1, "n1")], &[]), "");
    assert!(faults([bound("m0", 1, "n1"), waiting("m1", 1)], &[]).contains("half booked"));
    assert!(faults([bound("m0", 1, "n1"), bound("m1", 1, "n2")], &[]).contains("racks"));
    let user = gated(1, &[]).with(
        json!({"metadata": {"annotations": {"gpu.cozystack.io/claim-set": Site::WHOLE_SET}}}),
    );
    assert!(faults([bound("m0", 1, "n1"), bound("m1", 1, "n1")], &[user]).contains("m0 is idle"));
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

#[test]
fn only_a_borrower_gets_units_and_only_those_that_are_lent() {
    check(&[lender(), loan(), borrower()], &[]);
    check(&[lender(), loan(), running(1, "n1")], &["promise 2 at 3"]);
    check(&[bound("x", 2, "n1"), loan(), borrower()], &["promise 2 at 3"]);
    check_rest(&[lender(), loan(), borrower()], &[]);
    check_rest(&[loan(), borrower()], &["borrows what nobody lends"]);
}

#[test]
fn an_owner_beside_its_borrower_or_its_placeholder_is_caught() {
    let owned = lender().with(json!({"status": {"phase": "Attached", "attachedTo": {"uid": "o"}}}));
    let owner = running(2, "n1").with(json!({"metadata": {"name": "o", "uid": "o"}}));
    check(&[owned.clone(), loan(), in_phase(borrower(), "Failed"), owner.clone()], &[]);
    check(&[owned.clone(), loan(), borrower(), owner.clone()], &["promise 2 at 4"]);
    check(&[owned, placeholder("x"), owner], &["promise 2 at 3"]);
    check_rest(&[placeholder("x")], &["has outlived its claim"]);
    check_rest(&[bound("x", 1, "n1"), placeholder("x")], &["should on []"]);
}

#[test]
fn a_borrower_may_be_stopped_only_on_borrowed_units() {
    let testimony = Testimony { deleted_pods: ["a/p".into()].into(), ..Testimony::default() };
    assert!(broken(history(&[lender(), loan(), borrower()]), &testimony).is_empty());
    assert_eq!(
        broken(history(&[attached("x", 1, "n1"), borrower()]), &testimony),
        ["promise 4 at 2"]
    );
}
