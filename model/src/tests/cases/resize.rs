//! A changed `count`.

use super::*;

#[test]
fn an_idle_claim_grows_and_shrinks_where_it_is() {
    let mut world = World::new([node("n1", 4), node("n2", 8), claim("a", 2)]);
    for count in [4, 1] {
        world.recount("a", count);
        assert_eq!(
            (world.claims("a"), world.held("a"), world.free("gpu")),
            ("Bound@n1".into(), vec![count], 12 - count)
        );
    }
}

#[test]
fn a_claim_keeps_what_it_holds_until_the_new_count_fits() {
    let mut world = World::new([node("n1", 4), claim("a", 2), claim("b", 1)]);
    world.recount("a", 4);
    assert_eq!((world.claims("a"), world.held("a")), ("Bound@n1/Capacity".into(), vec![2]));
    assert!(world.holds(Kind::Claim, "a", "Ready") && world.holds(Kind::Claim, "a", "Resizing"));
    assert_names(world.why("a"), &["keeps 2 units of gpu", "grow to 4", "No node has 4"]);
    world.store([vm("v", "a")]);
    assert_eq!((world.pods("v"), world.pod("v").unwrap().requests.get(GPU)), ("runs@n1".into(), 2));
    world.delete(Kind::Claim, "b");
    assert_eq!((world.claims("a"), world.held("a")), ("Attached@n1".into(), vec![4]));
}

#[test]
fn taking_the_count_back_ends_the_wait() {
    let mut world = World::new([node("n1", 2), claim("a", 2)]);
    world.recount("a", 3);
    world.recount("a", 2);
    assert_eq!(world.claims("a"), "Bound@n1");
    assert!(!world.json(Kind::Claim, "a").to_string().contains("Resizing"));
}

#[test]
fn only_the_difference_is_charged() {
    let limit = budget("all", json!({}), json!({"total": 4}));
    let mut world = World::new([node("n1", 8), limit, claim("a", 3)]);
    world.recount("a", 4);
    world.recount("a", 5);
    assert_eq!((world.claims("a"), world.held("a")), ("Bound@n1/Budget".into(), vec![4]));
    assert_names(world.why("a"), &["no room for 1 more"]);
}

#[test]
fn a_claim_moves_to_grow_only_once_its_vm_has_stopped() {
    let mut world = World::new([node("n1", 2), node("n2", 4), claim("a", 2), vm("v", "a")]);
    let old = world.json(Kind::Claim, "a");
    let verdict =
        world.review(Hook::ValidateClaim, "tenant", &old.clone().spec(json!({"count": 4})), old);
    assert_names(&verdict.unwrap().warnings.concat(), &["in use by VMI v", "started anew"]);
    world.recount("a", 4);
    assert_eq!(
        (world.claims("a"), world.pods("v")),
        ("Attached@n1/Capacity".into(), "runs@n1".into())
    );
    assert_names(world.why("a"), &["Node n1", "VMI v has stopped"]);
    world.run_strategy("v", "Halted");
    world.run_strategy("v", "Always");
    assert_eq!((world.pods("v"), world.pod("v").unwrap().requests.get(GPU)), ("runs@n2".into(), 4));
}

#[test]
fn a_move_to_grow_takes_the_vms_other_claims_along_and_obeys_its_selector() {
    let nodes = [("n1", 2, "x"), ("n2", 4, "y"), ("n3", 8, "x")];
    let nodes = nodes.map(|(name, units, at)| node(name, units).labelled(zone(at)));
    let machine = vm("v", "a b").spec(halted()).guest(json!({"nodeSelector": zone("x")}));
    let mut world =
        World::new(nodes.into_iter().chain([machine, held("a", "n1", 1), held("b", "n1", 1)]));
    world.recount("a", 2);
    assert_eq!((world.claims("a b"), world.held("a b")), ("Bound@n3 Bound@n3".into(), vec![2, 1]));
}

#[test]
fn a_claim_in_use_shrinks_between_two_runs_of_its_vm() {
    let mut world = World::new([node("n1", 4), claim("a", 4), vm("v", "a"), claim("b", 3)]);
    world.recount("a", 1);
    assert_eq!(
        (world.claims("a b"), world.held("a")),
        ("Attached@n1/InUse Pending/Capacity".into(), vec![4])
    );
    world.delete(Kind::Vmi, "v");
    assert_eq!((world.claims("a b"), world.held("a")), ("Attached@n1 Bound@n1".into(), vec![1]));
    assert_eq!((world.pods("v"), world.pod("v").unwrap().requests.get(GPU)), ("runs@n1".into(), 1));
}

#[test]
fn a_pod_that_was_admitted_with_the_old_count_still_gets_it() {
    let mut world = World::new([node("n1", 2), claim("a", 2)]);
    ["p", "q"].into_iter().for_each(|name| world.create(pod(name, "a")));
    world.recount("a", 1);
    world.delete(Kind::Pod, "p");
    assert_eq!((world.pods("q"), world.held("a")), ("runs@n1".into(), vec![2]));
    world.delete(Kind::Pod, "q");
    assert_eq!((world.claims("a"), world.held("a")), ("Bound@n1".into(), vec![1]));
}

#[test]
fn a_vm_that_was_started_just_before_its_claim_shrank_is_told_to_start_again() {
    let mut world = World::new([node("n1", 2), claim("a", 2)]);
    let admitted = world.admit(vmi_of(&vm("v", "a"))).unwrap();
    world.recount("a", 1);
    world.store([admitted.with(json!({"metadata": {"ownerReferences": null}}))]);
    assert_eq!(world.claims("a"), "Bound@n1/ClaimTooSmall");
    assert_names(world.why("a"), &["started with 2", "start it again"]);
}

#[test]
fn a_pod_may_ask_for_the_new_count_and_waits_for_it() {
    let mut world = World::new([node("n1", 2), claim("a", 1), claim("b", 1)]);
    world.recount("a", 2);
    world.create(pod("p", "a").spec(asking(json!({GPU: 2}))));
    assert_eq!(world.pods("p"), "gated/ClaimTooSmall");
    world.delete(Kind::Claim, "b");
    assert_eq!((world.pods("p"), world.claims("a")), ("runs@n1".into(), "Attached@n1".into()));
}

#[test]
fn growth_queues_behind_the_orders_that_were_there_first() {
    let mut world = World::new([node("n1", 2), claim("old", 1), claim("b", 1), claim("waiter", 1)]);
    world.wait(5);
    world.recount("old", 2);
    world.wait(5);
    world.create(claim("late", 1));
    world.delete(Kind::Claim, "b");
    assert_eq!(world.held("old waiter late"), [1, 1, 0]);
    world.delete(Kind::Claim, "waiter");
    assert_eq!(world.held("old late"), [2, 0]);
}

#[test]
fn a_lost_claim_gets_its_old_count_back_first() {
    let mut world = World::new([in_phase("Lost", "a", "gone", 2)]);
    world.recount("a", 4);
    world.store([node("n1", 3)]);
    assert_eq!((world.claims("a"), world.held("a")), ("Bound@n1/Capacity".into(), vec![2]));
}
