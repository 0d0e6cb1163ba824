//! Small orders cannot starve a large one.

use super::*;

const STARVED: u64 = 901;

/// Two full nodes, and an order that needs a whole one. Repacking would serve it early.
fn crowded() -> World {
    let nodes = [node("n1", 2), node("n2", 2)];
    let claims = [("a", "n1"), ("b", "n1"), ("c", "n2"), ("d", "n2")]
        .map(|(name, node)| held(name, node, 1));
    World::under(without_repacking(), nodes.into_iter().chain(claims).chain([claim("large", 2)]))
}

#[test]
fn units_freed_on_the_earmarked_node_go_to_no_newer_order() {
    let mut world = crowded();
    world.wait(890);
    assert_eq!(world.earmarks(), "");
    world.wait(11);
    assert_eq!(world.earmarks(), "large@n2");
    assert_names(world.why("large"), &["node n2 is earmarked"]);
    world.delete(Kind::Claim, "c");
    world.create(claim("small", 1));
    world.create(raw_pod("p", 1));
    assert_eq!(
        (world.claims("small"), world.pods("p")),
        ("Pending/Capacity".into(), "gated/Capacity".into())
    );
    assert_names(world.why("small"), &["earmarked for an order that has waited longer"]);
    world.delete(Kind::Claim, "a");
    assert_eq!(world.claims("small"), "Bound@n1");
    world.delete(Kind::Claim, "d");
    assert_eq!((world.claims("large"), world.earmarks()), ("Bound@n2".into(), String::new()));
}

#[test]
fn the_emptiest_node_is_chosen_and_kept_through_a_restart() {
    let mut world = crowded();
    world.delete(Kind::Claim, "a");
    world.wait(STARVED);
    world.restart();
    world.api.create(claim("small", 1));
    world.settle();
    assert_eq!(
        (world.earmarks(), world.claims("small")),
        ("large@n1".into(), "Pending/Capacity".into())
    );
}

#[test]
fn a_class_has_one_earmark_which_passes_to_the_next_oldest() {
    let mut world = crowded();
    world.create(pod("p", "2"));
    world.create(claim("third", 2));
    world.wait(STARVED);
    assert_eq!(world.earmarks(), "large@n2");
    world.delete(Kind::Claim, "large");
    assert_eq!(world.earmarks(), "p-gpu-0@n2");
}

#[test]
fn the_saved_units_are_offered_to_others_when_the_earmark_ends() {
    let mut world = crowded();
    world.wait(STARVED);
    world.delete(Kind::Claim, "c");
    world.create(claim("small", 1));
    world.delete(Kind::Claim, "large");
    assert_eq!(world.claims("small"), "Bound@n2");
}

#[test]
fn an_order_that_could_never_fit_gets_no_earmark_until_it_could() {
    let mut world =
        World::new([node("n1", 3), held("a", "n1", 3), claim("huge", 4), claim("large", 2)]);
    world.wait(STARVED);
    assert_eq!(world.earmarks(), "large@n1");
    world.patch(Kind::Node, "n1", offering(GPU, 4));
    assert_eq!(world.earmarks(), "huge@n1");
}

#[test]
fn an_order_that_waits_for_its_budget_gets_no_earmark_but_keeps_its_age() {
    let limit = budget("poor", json!({"poor": "yes"}), json!({"total": 0}));
    let poor = namespace("poor").labelled(json!({"poor": "yes"}));
    let mut world = World::new([
        node("n1", 2),
        poor,
        limit,
        held("a", "n1", 1),
        claim("poor/old", 1),
        claim("large", 2),
    ]);
    world.wait(STARVED);
    assert_eq!(world.earmarks(), "large@n1");
    world.delete(Kind::Budget, "poor");
    assert_eq!(
        (world.claims("poor/old"), world.earmarks()),
        ("Bound@n1".into(), "large@n1".into())
    );
}

#[test]
fn an_earmark_keeps_no_owner_from_starting_and_no_lost_claim_from_a_node() {
    let mut world = crowded();
    world.wait(STARVED);
    world.delete(Kind::Claim, "c");
    world.store([vm("v", "d"), in_phase("Lost", "lost", "gone", 1)]);
    assert_eq!((world.pods("v"), world.claims("lost")), ("runs@n2".into(), "Bound@n2".into()));
}

#[test]
fn growth_respects_an_earmark_and_can_have_one() {
    let mut world = crowded();
    world.wait(STARVED);
    world.delete(Kind::Claim, "c");
    world.recount("d", 2);
    assert_eq!(world.held("d"), [1]);

    let mut world = crowded();
    world.delete(Kind::Claim, "large");
    world.store([vm("v", "a")]);
    world.recount("a", 2);
    world.wait(STARVED);
    assert_eq!(world.earmarks(), "a@n1");
}

#[test]
fn the_earmark_moves_on_when_its_node_closes() {
    let mut world = crowded();
    world.wait(STARVED);
    world.cordon("n2", true);
    assert_eq!(world.earmarks(), "large@n1");
}

#[test]
fn a_pod_that_is_stuck_in_deletion_keeps_no_earmark() {
    let mut world = crowded();
    world.delete(Kind::Claim, "large");
    world.create(pod("p", "2").with(json!({"metadata": {"finalizers": ["example.com/keep"]}})));
    world.wait(STARVED);
    assert_eq!(world.earmarks(), "p-gpu-0@n2");
    world.delete(Kind::Pod, "p");
    assert_eq!(world.earmarks(), "");
}

#[test]
fn why_shows_the_earmark_to_those_it_holds_up() {
    let mut world = crowded();
    world.wait(STARVED);
    world.delete(Kind::Claim, "c");
    world.create(claim("small", 1));
    let why = world.engine.ledger().why(Kind::Claim, &key("small"), &[], world.api.now).unwrap();
    assert_eq!(
        (why.nodes[0].verdict.as_str(), &why.nodes[0].nodes[..]),
        ("earmarked for an older order", &["n2".into()][..])
    );
}

#[test]
fn a_stopped_vms_claims_have_one_node_earmarked_in_each_of_their_classes() {
    let both = |name| node(name, 1).with(offering(OTHER_GPU, 1));
    let other = |claim: Value| claim.spec(of_class("other"));
    let mut world = World::under(
        without_repacking(),
        [
            class("other", OTHER_GPU),
            both("n1"),
            both("n2"),
            held("x", "n2", 1),
            other(held("y", "n1", 1)),
        ]
        .into_iter()
        .chain([vm("v", "a b").spec(halted()), claim("a", 1), other(claim("b", 1))]),
    );
    world.wait(STARVED);
    assert_eq!(world.earmarks(), "a@n1 b@n1");
    world.delete(Kind::Claim, "y");
    assert_eq!(world.claims("a b"), "Bound@n1 Bound@n1");
}

#[test]
fn an_older_order_that_lacks_memory_leaves_the_earmark_alone() {
    let with_memory = |pod: Value| pod.spec(asking(json!({GPU: 1, "memory": "40Gi"})));
    let mut world = World::new([node("n1", 2)]);
    world.create(with_memory(raw_pod("first", 1)));
    world.create(with_memory(raw_pod("older", 1)));
    world.wait(10);
    world.create(claim("large", 2));
    world.wait(STARVED);
    assert_eq!(
        (world.earmarks(), world.pods("older")),
        ("large@n1".into(), "gated/NodeResources".into())
    );
}

#[test]
fn an_earmark_does_not_undo_a_booking_that_has_begun() {
    let mut world = crowded();
    world.delete(Kind::Claim, "c");
    world.api.now += std::time::Duration::from_secs(STARVED);
    world.create(raw_pod("p", 1));
    assert_eq!((world.earmarks(), world.pods("p")), ("large@n2".into(), "runs@n2".into()));
}
