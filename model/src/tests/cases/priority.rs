//! Rank by priority, and the queue that shows it.

use super::*;

fn priority_class(name: &str, value: i32) -> Value {
    json!({"kind": "PriorityClass", "metadata": {"name": name}, "value": value})
}

fn high() -> Value {
    json!({"priorityClassName": "high"})
}

fn queue(world: &World) -> String {
    let queues = world.engine.ledger().queues();
    Vec::from_iter(queues.values().flatten().map(|it| it.claim.name().as_str())).join(" ")
}

/// Case 31.
#[test]
fn a_freed_unit_goes_by_priority_and_then_by_age_to_claims_and_pods_alike() {
    for is_routed in [true, false] {
        let mut world = World::new([priority_class("high", 500), node("n1", 1), claim("first", 1)]);
        world.set_scheduler_up(is_routed);
        let orders = [
            raw_pod("old", 1),
            claim("new", 1),
            claim("high", 1).spec(high()),
            raw_pod("urgent", 1).spec(urgent()),
        ];
        orders.into_iter().for_each(|it| world.create(it));
        assert_eq!(world.claims("first"), "Bound@n1");
        assert_eq!(queue(&world), "urgent-gpu-0 high old-gpu-0 new");
        world.delete(Kind::Claim, "first");
        assert_eq!(world.pods("urgent"), "runs@n1");
        world.delete(Kind::Pod, "urgent");
        assert_eq!(world.claims("high"), "Bound@n1");
        world.delete(Kind::Claim, "high");
        assert_eq!((&*world.pods("old"), &*queue(&world)), ("runs@n1", "new"));
    }
}

#[test]
fn a_lost_claim_comes_before_any_priority() {
    let objects = [
        priority_class("high", 500),
        claim("high", 1).spec(high()),
        in_phase("Lost", "lost", "gone", 1),
    ];
    let mut world = World::new(objects);
    assert_eq!(queue(&world), "lost high");
    world.store([node("n1", 1)]);
    assert_eq!(world.claims("lost high"), "Bound@n1 Pending/Capacity");
}

#[test]
fn a_budget_caps_the_priority_and_the_default_class_stands_in_for_none() {
    let orders =
        [claim("plain", 1), claim("high", 1).spec(high()), raw_pod("urgent", 1).spec(urgent())];
    let mut world = World::new([priority_class("high", 500)]);
    orders.into_iter().for_each(|it| world.create(it));
    world.store([budget("b", json!({}), json!({})).spec(json!({"maxPriority": 100}))]);
    assert_eq!(queue(&world), "high urgent-gpu-0 plain");
    assert_names(
        &warnings(&world, Hook::ValidateClaim, &claim("c", 1).spec(high())),
        &["maxPriority", "100"],
    );
    world.store([priority_class("usual", 100).with(json!({"globalDefault": true}))]);
    assert_eq!(queue(&world), "plain high urgent-gpu-0");
    let mistyped = claim("c", 1).spec(json!({"priorityClassName": "hihg"}));
    assert_names(&warnings(&world, Hook::ValidateClaim, &mistyped), &["no PriorityClass hihg"]);
}

#[test]
fn a_higher_priority_passes_an_earmark() {
    let mut world =
        World::new([priority_class("high", 500), node("n1", 2), claim("a", 1), claim("large", 2)]);
    world.wait(901);
    assert_eq!(world.earmarks(), "large@n1");
    world.create(claim("small", 1));
    world.create(claim("high", 1).spec(high()));
    assert_eq!(world.claims("small high"), "Pending/Capacity Bound@n1");
}
