//! What the replay of a history must catch.

use super::*;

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

#[test]
fn an_abandoned_pod_counts_against_its_node_and_not_against_the_budget() {
    let (used, stuck) = (attached("x", 1, "n2"), controlled_by("ReplicaSet", true));
    let lost = in_phase(used.clone(), "Lost");
    let abandoned = [used, stuck, lost.clone(), lost.with(json!({"isGone": true}))];
    check(&[&abandoned[..], &[bound("y", 2, "n1"), bound("z", 1, "n2")]].concat(), &[]);
    check(&[&abandoned[..], &[bound("y", 2, "n2")]].concat(), &["promise 1 at 5"]);
}

#[test]
fn a_lost_claim_may_leave_only_a_terminating_pod_that_is_replaced_at_once() {
    let leaves = |owner: &str, is_deleting: bool, phase: &str, expected: &[&str]| {
        let pod = controlled_by(owner, is_deleting);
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
