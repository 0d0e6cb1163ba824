//! Nodes and cards that fail, and things that are deleted.

use super::*;
use crate::Outcome;

fn cards(healthy: &[bool]) -> Value {
    Value::from_iter(healthy.iter().map(|healthy| json!({"resourceName": GPU, "healthy": healthy})))
}

fn staying() -> Value {
    class("gpu", GPU).spec(json!({"onCordon": "Stay"}))
}

#[test]
fn case_33_a_dip_within_the_grace_moves_nothing() {
    let mut world = World::new([node("n1", 8), held("a", "n1", 2), node("n2", 2)]);
    for _ in 0..2 {
        world.patch(Kind::Node, "n1", offering(GPU, 0));
        world.store([claim("b", 3)]);
        world.wait(200);
        assert_eq!(world.claims("a b"), "Bound@n1 Pending/Capacity");
        world.patch(Kind::Node, "n1", offering(GPU, 8));
    }
    world.wait(GRACE);
    assert_eq!(world.claims("a b"), "Bound@n1 Bound@n1");
}

#[test]
fn case_34_only_the_idle_excess_leaves_a_short_node() {
    let objects = [
        node("n1", 2),
        node("n2", 4),
        inventory("n1", cards(&[true, true])),
        held("idle", "n1", 1),
        held("busy", "n1", 1),
        vm("v", "busy"),
    ];
    let mut world = World::new(objects);
    world.patch(Kind::Inventory, "n1", json!({"status": {"devices": cards(&[true, false])}}));
    let start = world.api.history[&Kind::Class].len();
    world.wait(GRACE);
    assert_eq!(
        (world.claims("idle busy"), world.pods("v")),
        ("Bound@n2 Attached@n1".into(), "runs@n1".into())
    );
    let was_lost = |change: &crate::ledger::Change| match change {
        crate::ledger::Change::Applied(crate::objects::Object::Class(class)) => {
            class.conditions.get("LostCapacity").unwrap().holds()
        }
        _ => false,
    };
    assert!(world.api.history[&Kind::Class][start..].iter().any(was_lost));
    assert!(
        !world.holds(Kind::Class, "gpu", "LostCapacity")
            && !world.holds(Kind::Inventory, "n1", "LostCapacity")
    );
}

#[test]
fn the_newest_claims_leave_and_no_more_than_must() {
    let objects =
        || [node("n1", 4), held("old", "n1", 1), held("large", "n1", 2), held("new", "n1", 1)];
    for (served, expected) in
        [(3, "Bound@n1 Bound@n1 Lost@n1/Capacity"), (2, "Bound@n1 Lost@n1/Capacity Bound@n1")]
    {
        let mut world = World::new(objects());
        world.patch(Kind::Node, "n1", offering(GPU, served));
        world.wait(GRACE);
        assert_eq!(world.claims("old large new"), expected);
    }
}

#[test]
fn case_35_a_node_that_is_down_loses_its_claims_until_it_returns() {
    let mut world = World::new([
        node("n1", 2),
        node("n2", 4),
        inventory("n1", json!([])),
        held("a", "n1", 1),
        held("b", "n1", 1),
        vm("v", "b"),
    ]);
    world.set_ready("n1", false);
    world.wait(290);
    assert_eq!(world.claims("a b"), "Bound@n1 Attached@n1");
    world.wait(11);
    assert_eq!(world.claims("a b"), "Bound@n2 Lost@n1/Capacity");
    assert!(
        world.holds(Kind::Class, "gpu", "LostCapacity")
            && world.holds(Kind::Inventory, "n1", "LostCapacity")
    );
    world.set_ready("n1", true);
    assert_eq!(
        (world.claims("a b"), world.pods("v")),
        ("Bound@n2 Attached@n1".into(), "runs@n1".into())
    );
}

#[test]
fn case_36_a_vms_claims_are_rebound_together() {
    let objects = [
        node("n0", 2),
        node("n1", 1),
        node("n2", 1),
        held("a", "n0", 1),
        held("b", "n0", 1),
        vm("v", "a b").spec(halted()),
    ];
    let mut world = World::new(objects);
    world.delete(Kind::Node, "n0");
    assert_eq!(world.claims("a b"), "Lost@n0/Capacity Lost@n0/Capacity");
    world.store([node("n3", 2)]);
    assert_eq!(world.claims("a b"), "Bound@n3 Bound@n3");
}

#[test]
fn case_37_lost_claims_are_served_first() {
    let lost = |name, count| in_phase("Lost", name, "gone", count);
    let mut world = World::new([
        claim("order", 1),
        lost("big", 4),
        lost("a", 1),
        lost("b", 1),
        budget("none", json!({}), json!({"total": 7})),
    ]);
    world.store([node("n1", 2)]);
    assert_eq!(
        world.claims("big a b order"),
        "Lost@gone/Capacity Bound@n1 Bound@n1 Pending/Capacity"
    );
}

#[test]
fn case_38_a_staying_claim_outlasts_any_maintenance() {
    let mut world = World::new([staying(), node("n1", 1), node("n2", 1), held("a", "n1", 1)]);
    world.cordon("n1", true);
    world.set_ready("n1", false);
    world.wait(3600);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.store([vm("v", "a")]);
    assert_eq!(world.pods("v"), "gated/Cordoned");
    world.run_strategy("v", "Halted");
    world.cordon("n1", false);
    world.wait(290);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.wait(11);
    assert_eq!(world.claims("a"), "Bound@n2");
}

#[test]
fn case_38_a_moving_claim_leaves_a_cordoned_node_if_it_can() {
    let mut world =
        World::new([node("n1", 2), held("a", "n1", 1), held("b", "n1", 1), vm("v", "b")]);
    world.cordon("n1", true);
    assert_eq!(world.claims("a b"), "Bound@n1/Cordoned Attached@n1");
    world.cordon("n1", false);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.store([node("n2", 2)]);
    world.cordon("n1", true);
    assert_eq!(world.claims("a b"), "Bound@n2 Attached@n1");
}

#[test]
fn a_new_taint_moves_nothing_and_a_class_that_lets_go_moves_idle_claims() {
    let mut world = World::new([
        node("n1", 2),
        node("n2", 4).labelled(zone("a")),
        held("a", "n1", 1),
        held("b", "n1", 1),
        vm("v", "b"),
    ]);
    world.patch(
        Kind::Node,
        "n1",
        json!({"spec": {"taints": [{"key": "new", "effect": "NoSchedule"}]}}),
    );
    world.wait(GRACE);
    world.patch(Kind::Class, "gpu", json!({"spec": {"nodeSelector": zone("a")}}));
    assert_eq!(world.claims("a b"), "Bound@n1 Attached@n1");
    world.wait(GRACE);
    assert_eq!(world.claims("a b"), "Bound@n2 Attached@n1");
    world.run_strategy("v", "Halted");
    assert_eq!(world.claims("b"), "Bound@n2");
}

#[test]
fn case_39_served_is_the_agents_count_capped_by_the_node() {
    let parent = json!([{"resourceName": GPU, "healthy": false, "allocatable": 2}]);
    let mut world =
        World::new([node("n1", 2), inventory("n1", parent.clone()), held("a", "n1", 2)]);
    world.wait(GRACE);
    assert_eq!(world.claims("a"), "Bound@n1");
    assert_eq!(World::new([node("n1", 1), inventory("n1", parent)]).free("gpu"), 1);
}

fn without_kubevirt(world: &mut World) {
    for kind in [Kind::Vmi, Kind::Vm, Kind::KubeVirt] {
        world.api.unserved.insert(kind);
        world
            .api
            .of_kind(kind)
            .map(|it| it.meta().key.clone())
            .collect::<Vec<_>>()
            .iter()
            .for_each(|key| world.api.remove(kind, key));
    }
    world.restart();
}

#[test]
fn case_40_an_unserved_kubevirt_is_a_gap_in_knowledge() {
    let mut world = World::new([node("n1", 3)]);
    without_kubevirt(&mut world);
    world.store([claim("a", 1)]);
    assert_eq!(world.claims("a"), "Bound@n1");

    let mut world = World::new([node("n1", 3), claim("a", 1), vm("v", "a")]);
    without_kubevirt(&mut world);
    world.wait(GRACE);
    assert_eq!((world.pods("v"), world.claims("a")), ("none".into(), "Attached@n1".into()));
    world.api.unserved.clear();
    world.engine.observe(world.api.list(Kind::Vmi), world.api.now);
    world.settle();
    assert_eq!(world.claims("a"), "Bound@n1");
}

#[test]
fn case_41_a_unit_is_not_given_away_until_its_move_is_confirmed() {
    let owning_vm = vm("w", "order").spec(halted()).guest(json!({"nodeSelector": zone("a")}));
    let mut world = World::under(
        without_repacking(),
        [
            node("n1", 1).labelled(zone("a")),
            node("n2", 1).labelled(zone("b")),
            held("a", "n1", 1),
            owning_vm,
            claim("order", 1),
        ],
    );
    world.api.create(world.admit(pod("p", "a").spec(json!({"nodeSelector": zone("b")}))).unwrap());
    let mut conflicts = 0;
    world.run_until_quiet(|world, write| {
        let is_moved = world.claims("a").contains("@n2");
        assert!(is_moved || write.purpose != Purpose::Bind, "{write:?}");
        if write.purpose == Purpose::Move && conflicts < 3 {
            conflicts += 1;
            world.api.patch(
                Kind::Claim,
                &write.key,
                &json!({"metadata": {"labels": {"try": conflicts.to_string()}}}),
            );
            return Outcome::Conflict;
        }
        world.send(write)
    });
    assert_eq!((conflicts, world.claims("a order")), (3, "Attached@n2 Bound@n1".into()));
}

#[test]
fn case_42_deletions_finish_or_say_what_they_wait_for() {
    let mut world = World::new([node("n1", 2), claim("idle", 1), claim("a", 1), vm("v", "a")]);
    world.create(pod("gated", "1"));
    world.delete(Kind::Pod, "gated");
    assert_eq!((world.pods("gated"), world.claims("gated-gpu-0")), ("none".into(), "gone".into()));

    world.delete(Kind::Class, "gpu");
    world.store([claim("late", 1)]);
    assert_eq!(
        (world.claims("late"), world.warnings("gpu")),
        ("Pending/ClassDeleted".into(), vec!["InUse"])
    );
    for (kind, name) in [(Kind::Claim, "idle"), (Kind::Claim, "a"), (Kind::Vm, "v")] {
        assert!(world.json(Kind::Class, "gpu").is_object());
        world.delete(kind, name);
    }
    assert_eq!(
        (world.claims("idle a late"), world.json(Kind::Class, "gpu")),
        ("gone gone Pending/ClassNotFound".into(), &Value::Null)
    );
}

#[test]
fn a_template_claim_that_is_created_late_for_a_vm_on_a_dead_node_has_a_reason() {
    let mut world = World::new([node("n1", 2), raw_vm("v", 2)]);
    let late = world.json(Kind::Claim, "v-gpu-0").clone();
    world.set_ready("n1", false);
    world.run_strategy("v", "Halted");
    world.patch(Kind::Vmi, "v", json!({"status": {"phase": "Failed"}}));
    world.store([late.with(json!({"metadata": {"name": "v-gpu-1"}, "status": null}))]);
    assert_eq!(world.claims("v-gpu-1"), "Pending/InUse");
}
