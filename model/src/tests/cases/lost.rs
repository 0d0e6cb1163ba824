//! The rights of a claim whose node has failed.

use super::*;
use crate::ledger::Change;

fn taints(is_on: bool) -> Value {
    json!({"spec": {"taints": is_on.then(|| json!([{"key": "new", "effect": "NoSchedule"}]))}})
}

#[test]
fn a_lost_claim_keeps_its_turn_while_its_reason_is_written() {
    for late in ["a", "b", "c", "d"] {
        let claims = ["a", "b", "c", "d", "e", "f"].map(|name| claim(name, 1));
        let mut world = World::new([node("n1", 4)].into_iter().chain(claims));
        world.delete(Kind::Node, "n1");
        world.api.create(node("n2", 4).with(taints(true)));
        world.deliver(Kind::Node, usize::MAX);
        world.step();
        let (slow, quick): (Vec<_>, Vec<_>) =
            std::mem::take(&mut world.outbox).into_iter().partition(|write| write.key.name == late);
        assert_eq!(slow.len(), 1);
        quick.iter().for_each(|write| _ = world.send(write));
        world.api.patch(Kind::Node, &crate::objects::Key::cluster("n2"), &taints(false));
        world.run_until_quiet(|world, write| world.send(write));
        world.outbox = slow;
        world.settle();
        assert_eq!(
            world.claims("a b c d e f"),
            "Bound@n2 Bound@n2 Bound@n2 Bound@n2 Pending/Capacity Pending/Capacity"
        );
    }
}

#[test]
fn each_lost_claim_gets_its_own_node_back_in_whatever_order_they_return() {
    let mut world =
        World::new([node("n1", 8), node("n2", 4), held("small", "n2", 4), held("large", "n1", 8)]);
    world.create(raw_pod("rival", 4));
    ["n1", "n2"].into_iter().for_each(|name| world.set_ready(name, false));
    world.wait(GRACE);
    world.set_ready("n1", true);
    world.wait(4);
    world.set_ready("n2", true);
    assert_eq!(
        (world.claims("small large"), world.pods("rival")),
        ("Bound@n2 Bound@n1".into(), "gated/Capacity".into())
    );
}

#[test]
fn a_lost_claim_gets_an_earmark_at_once_and_ahead_of_an_older_order() {
    let others = [held("x", "n2", 1), held("y", "n2", 1), claim("order", 2)];
    let mut world =
        World::new([node("n1", 2), node("n2", 2), held("a", "n1", 2)].into_iter().chain(others));
    world.wait(1000);
    assert_eq!(world.earmarks(), "order@n2");
    world.delete(Kind::Node, "n1");
    assert_eq!(world.earmarks(), "a@n2");
    world.delete(Kind::Claim, "x");
    world.create(claim("small", 1));
    world.delete(Kind::Claim, "y");
    assert_eq!(world.claims("a small"), "Bound@n2 Pending/Capacity");
}

#[test]
fn a_node_that_can_no_longer_hold_a_lost_claim_serves_others() {
    let mut world = World::new([node("n1", 8), held("a", "n1", 8)]);
    world.patch(Kind::Node, "n1", offering(GPU, 7));
    world.wait(GRACE);
    world.create(claim("b", 7));
    assert_eq!(world.claims("a b"), "Lost@n1/Capacity Bound@n1");
}

#[test]
fn a_deleted_claim_that_a_finalizer_keeps_is_still_released_and_lost() {
    let kept = |claim: Value| claim.with(json!({"metadata": {"finalizers": ["example.com/keep"]}}));
    let timed = held("a", "n1", 1).spec(json!({"releaseAfterIdle": "1h"}));
    let mut world =
        World::new([node("n1", 1), node("n2", 1), kept(timed), kept(held("b", "n2", 1))]);
    ["a", "b"].into_iter().for_each(|name| world.delete(Kind::Claim, name));
    world.wait(3600);
    world.delete(Kind::Node, "n2");
    assert_eq!((world.claims("a b"), world.free("gpu")), ("Released Lost@n2".into(), 1));
}

#[test]
fn a_stale_view_of_nodes_marks_nothing_lost() {
    let mut world = World::new([node("n1", 1), held("a", "n1", 1)]);
    world.set_ready("n1", false);
    world.engine.observe(Change::Failing(Kind::Node), world.api.now);
    world.wait(2 * GRACE);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.engine.observe(Change::Recovered(Kind::Node), world.api.now);
    world.settle();
    assert_eq!(world.claims("a"), "Lost@n1/Capacity");
}

fn stuck_on_a_failed_node(owner: &str) -> World {
    let mut world = World::new([node("n1", 1), held("a", "n1", 1)]);
    world.create(pod("old", "a").with(owned_by(owner, "owner", "owner")));
    world.store([node("n2", 1)]);
    world.set_ready("n1", false);
    world.delete(Kind::Pod, "old");
    world.create(pod("new", "a").with(owned_by(owner, "owner", "owner")));
    assert_eq!(world.pods("new"), "gated/InUse");
    world.wait(GRACE);
    world
}

#[test]
fn a_deployment_goes_on_without_its_pod_that_is_stuck_on_a_failed_node() {
    let mut world = stuck_on_a_failed_node("ReplicaSet");
    assert_eq!(
        (world.claims("a"), world.pods("old new")),
        ("Attached@n2".into(), "runs@n1 runs@n2".into())
    );
    world.set_ready("n1", true);
    assert_eq!(
        (world.claims("a"), world.pods("old"), world.free("gpu")),
        ("Attached@n2".into(), "none".into(), 1)
    );
}

#[test]
fn a_stateful_sets_pod_and_a_vm_keep_their_claims_on_a_failed_node_and_name_it() {
    let why = |world: &World, kind, name| {
        let why = world.engine.ledger().why(kind, &key(name), &[], world.api.now).unwrap();
        why.causes[0].message.to_string()
    };
    let world = stuck_on_a_failed_node("StatefulSet");
    assert_eq!(world.pods("new"), "gated/InUse");
    assert_names(&why(&world, Kind::Pod, "new"), &["failed node n1"]);

    let mut world = World::new([node("n1", 1), held("a", "n1", 1), vm("v", "a")]);
    world.store([node("n2", 1)]);
    world.set_ready("n1", false);
    world.delete(Kind::Vmi, "v");
    world.wait(GRACE);
    assert_eq!(world.claims("a"), "Lost@n1/Capacity");
    assert_names(&why(&world, Kind::Vm, "v"), &["n1 has failed"]);
}

#[test]
fn a_lost_claim_does_not_join_the_claim_of_a_replica_that_keeps_apart_from_its_own() {
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}});
    let mut world =
        World::new([node("n1", 2), node("n2", 2), held("a", "n1", 1), held("b", "n2", 1)]);
    for (name, claim) in [("s-0", "a"), ("s-1", "b")] {
        world.create(pod(name, claim).spec(apart.clone()));
        world.delete(Kind::Pod, name);
    }
    world.set_ready("n2", false);
    world.wait(GRACE);
    assert_eq!(world.claims("b"), "Lost@n2/Capacity");
    world.store([node("n3", 2)]);
    assert_eq!(world.claims("b"), "Bound@n3");
}
