//! What is judged from one state, with no history.

use super::*;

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

#[test]
fn an_earmark_excuses_other_waiters_and_a_class_has_one() {
    let saving = |name, node| waiting(name, 3).with(json!({"status": {"earmarkedNode": node}}));
    check_rest(&[bound("full", 2, "n2"), saving("x", "n1"), waiting("y", 1)], &[]);
    check_rest(&[saving("x", "n1"), waiting("y", 1)], &["though it fits n2"]);
    check_rest(&[saving("x", "n1"), saving("y", "n2")], &["two earmarks"]);
}

#[test]
fn an_agent_that_miscounts_is_caught() {
    assert!(misreported(&site(), &[serving("n1", 2), serving("n2", 2)]).is_empty());
    assert_eq!(misreported(&site(), &[serving("n1", 1), serving("n2", 2)]).len(), 1);
    assert_eq!(misreported(&site(), &[serving("n1", 2)]).len(), 1);
}

#[test]
fn a_gate_is_not_stranded_by_room_on_a_node_that_does_not_suit_it() {
    check_rest(&[bound("x", 2, "n2"), particular(gated(1, &[]))], &["is stranded"]);
    check_rest(&[bound("x", 2, "n1"), particular(gated(1, &[]))], &[]);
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
