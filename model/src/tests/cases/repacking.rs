//! Moving idle claims to make room.

use super::*;
use crate::Outcome;
use crate::explain::Rebooking;

fn moves(world: &World) -> Vec<&str> {
    let moved = world.events.iter().filter(|event| event.reason == "Moved");
    moved.map(|event| event.regarding.key.name.as_str()).collect()
}

/// Two nodes of four units, with two idle on each.
fn scattered() -> [Value; 4] {
    [node("n1", 4), node("n2", 4), held("a", "n1", 2), held("b", "n2", 2)]
}

#[test]
fn an_order_gets_units_that_were_scattered() {
    let mut world = World::new(scattered());
    assert_names(
        &warnings(&world, Hook::ValidateClaim, &claim("large", 4)),
        &["unless idle claims"],
    );
    world.create(claim("large", 4));
    assert_eq!(
        (world.claims("a b large"), moves(&world)),
        ("Bound@n1 Bound@n1 Bound@n2".into(), vec!["b"])
    );
}

#[test]
fn the_fewest_claims_move_and_of_those_the_smallest() {
    let nodes = ["n1", "n2", "n3"].map(|name| node(name, 8));
    let claims = [
        ("a", "n1", 1),
        ("b", "n1", 1),
        ("c", "n1", 2),
        ("d", "n2", 3),
        ("e", "n2", 2),
        ("f", "n3", 5),
    ];
    let claims = claims.map(|(name, node, count)| held(name, node, count));
    let mut world = World::new(nodes.into_iter().chain(claims));
    world.create(claim("large", 6));
    assert_eq!((world.claims("large"), moves(&world)), ("Bound@n1".into(), vec!["c"]));
}

#[test]
fn claims_are_spread_over_holes_that_the_first_choice_would_waste() {
    let nodes = [node("n1", 7), node("n2", 4), node("n3", 3)];
    let mut world = World::new(nodes.into_iter().chain([
        held("a", "n1", 3),
        held("b", "n1", 2),
        held("c", "n1", 2),
    ]));
    world.create(claim("large", 7));
    assert_eq!(world.claims("a b c large"), "Bound@n3 Bound@n2 Bound@n2 Bound@n1");
}

#[test]
fn nothing_moves_unless_it_makes_enough_room() {
    let mut world = World::new([
        node("n1", 4),
        node("n2", 3),
        held("a", "n1", 1),
        held("b", "n1", 1),
        held("c", "n2", 2),
    ]);
    world.create(claim("large", 4));
    assert_eq!((world.claims("large"), moves(&world)), ("Pending/Capacity".into(), vec![]));
}

#[test]
fn claims_in_use_stay_until_one_is_idle() {
    let mut world = World::new(scattered().into_iter().chain([vm("v", "a"), vm("w", "b")]));
    world.create(claim("large", 4));
    assert_eq!(world.claims("a b large"), "Attached@n1 Attached@n2 Pending/Capacity");
    world.run_strategy("v", "Halted");
    assert_eq!(world.claims("a b large"), "Bound@n2 Attached@n2 Bound@n1");
}

#[test]
fn neither_a_stay_class_nor_a_cluster_with_repacking_off_moves_anything() {
    let stay = class("gpu", GPU).spec(json!({"onCordon": "Stay"}));

    for mut world in [
        World::new(scattered().into_iter().chain([stay])),
        World::under(without_repacking(), scattered()),
    ] {
        world.create(claim("large", 4));
        assert_eq!((world.claims("large"), moves(&world)), ("Pending/Capacity".into(), vec![]));
    }
}

#[test]
fn an_order_that_its_budget_refuses_moves_nothing() {
    let limit = budget("all", json!({}), json!({"total": 7}));
    let world = World::new(scattered().into_iter().chain([limit, claim("large", 4)]));
    assert_eq!((world.claims("large"), moves(&world)), ("Pending/Budget".into(), vec![]));
}

#[test]
fn a_stopped_vms_claims_move_together_and_only_where_it_can_run() {
    let on = |node: &str| json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]});
    let volume =
        cluster_wide("PersistentVolume", "pv", json!({"nodeAffinity": {"required": on("n2")}}));
    let disk = namespaced("PersistentVolumeClaim", "disk", json!({"volumeName": "pv"}));
    let with_disk =
        json!({"volumes": [{"name": "root", "persistentVolumeClaim": {"claimName": "disk"}}]});
    let mut world = World::new([
        node("n1", 4).labelled(zone("x")),
        node("n2", 4),
        volume,
        disk,
        vm("v", "a b").guest(json!({"nodeSelector": zone("x")})),
        vm("w", "c").guest(with_disk),
        held("a", "n1", 1),
        held("b", "n1", 1),
        held("c", "n2", 1),
    ]);
    ["v", "w"].into_iter().for_each(|name| world.run_strategy(name, "Halted"));
    world.store([node("n3", 2), claim("large", 4)]);
    assert_eq!((world.claims("large"), moves(&world)), ("Pending/Capacity".into(), vec![]));
    world.patch(Kind::Node, "n3", json!({"metadata": {"labels": zone("x")}}));
    assert_eq!(world.claims("a b c large"), "Bound@n3 Bound@n3 Bound@n2 Bound@n1");
}

#[test]
fn a_starting_vm_gets_the_only_node_that_suits_it() {
    let mut world = World::new([
        node("n1", 2).labelled(zone("x")),
        node("n2", 4),
        held("idle", "n1", 2),
        held("own", "n2", 1),
    ]);
    world.store([vm("v", "own 1").guest(json!({"nodeSelector": zone("x")}))]);
    assert_eq!((world.pods("v"), world.claims("idle")), ("runs@n1".into(), "Bound@n2".into()));
}

#[test]
fn a_running_vms_claim_grows_into_the_place_of_an_idle_one() {
    let mut world = World::new(scattered().into_iter().chain([held("c", "n1", 2), vm("v", "a")]));
    world.recount("a", 4);
    assert_eq!((world.claims("a c"), world.held("a")), ("Attached@n1 Bound@n2".into(), vec![4]));
}

#[test]
fn a_moved_claim_rests_for_an_hour_even_through_a_restart() {
    let pinned = |name, at| pod(name, "1").spec(json!({"nodeSelector": zone(at)}));
    let mut world = World::new([
        node("n1", 1).labelled(zone("x")),
        node("n2", 1).labelled(zone("y")),
        held("a", "n1", 1),
    ]);
    world.create(pinned("p", "x"));
    world.delete(Kind::Pod, "p");
    world.restart();
    world.create(pinned("q", "y"));
    world.wait(3590);
    assert_eq!((world.pods("q"), moves(&world)), ("gated/Capacity".into(), vec!["a"]));
    world.wait(10);
    assert_eq!(world.pods("q"), "runs@n2");
}

#[test]
fn the_room_is_kept_for_the_waiter_while_a_move_is_under_way() {
    let mut world = World::new([
        node("n1", 2),
        node("n2", 1),
        node("n3", 1),
        held("a", "n1", 1),
        held("b", "n1", 1),
    ]);
    world.api.create(claim("large", 2));
    let unknown = Outcome::Unknown { retry_after: Some(std::time::Duration::from_secs(5)) };
    let mut delay_b = |world: &mut World, write: &crate::Write| {
        if write.key.name == "b" { unknown.clone() } else { world.send(write) }
    };
    world.run_until_quiet(&mut delay_b);
    world.api.create(claim("small", 1));
    world.run_until_quiet(&mut delay_b);
    assert_eq!(world.claims("a b small"), "Bound@n2 Bound@n1 Pending/Capacity");
    world.wait(10);
    assert_eq!(world.claims("b large small"), "Bound@n3 Bound@n1 Pending/Capacity");
}

#[test]
fn a_hopeless_search_among_many_claims_ends() {
    // Every hole is odd and every claim even, so no packing fills the holes, and there are very many to try.
    let holes = (0..24).map(|index| node(&format!("hole-{index}"), 3));
    let claims = (0..25).map(|index| held(&format!("c{index}"), "n1", 2));
    let mut world = World::new(holes.chain([node("n1", 50)]).chain(claims));
    world.create(claim("large", 50));
    assert_eq!((world.claims("large"), moves(&world)), ("Pending/Capacity".into(), vec![]));
}

#[test]
fn the_forecast_is_what_the_controller_then_does() {
    let mut world =
        World::under(without_repacking(), scattered().into_iter().chain([claim("large", 4)]));
    let mut engine = crate::Engine::new(Rules::default());
    Kind::ALL.iter().for_each(|kind| engine.observe(world.api.list(*kind), world.api.now));
    let forecast = engine.forecast_repacking(world.api.now);
    let told =
        |all: &[Rebooking]| Vec::from_iter(all.iter().map(|it| format!("{}@{}", it.name, it.to)));
    assert_eq!([told(&forecast.moves), told(&forecast.served)], [["b@n1"], ["large@n2"]]);
    world.rules = Rules::default();
    world.restart();
    world.settle();
    assert_eq!(world.claims("b large"), "Bound@n1 Bound@n2");
}
