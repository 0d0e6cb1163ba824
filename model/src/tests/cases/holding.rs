//! Units stay their owner's.

use super::*;
use crate::Outcome;
use crate::objects::Claim;

#[test]
fn case_08_a_stopped_vm_keeps_its_gpu() {
    let mut world = World::new([node("n1", 1), claim("a", 1), vm("first", "a")]);
    world.store([vm("rival", "1")]);
    world.create(raw_pod("raw", 1));
    let rivals_wait = |world: &World, first: &str| {
        assert_eq!(world.pods("first rival raw"), format!("{first} gated/Capacity gated/Capacity"));
    };
    rivals_wait(&world, "runs@n1");

    world.run_strategy("first", "Halted");
    assert_eq!(world.claims("a"), "Bound@n1");
    rivals_wait(&world, "none");
    world.run_strategy("first", "Always");
    rivals_wait(&world, "runs@n1");
    world.delete(Kind::Vmi, "first");
    rivals_wait(&world, "runs@n1");

    world.run_strategy("first", "Manual");
    let launcher = world.pod("first").unwrap().meta.name().clone();
    world.patch(Kind::Pod, &launcher, json!({"status": {"phase": "Succeeded"}}));
    rivals_wait(&world, "ended");
    assert_eq!(world.json(Kind::Claim, "a")["metadata"]["finalizers"], json!([]));
    world.run_strategy("first", "Always");
    rivals_wait(&world, "runs@n1");
}

#[test]
fn case_09_more_than_a_claim_holds_never_runs() {
    let mut world = World::new([node("n1", 2), held("a", "n1", 1), held("b", "n1", 1)]);
    let greedy = pod("greedy", "a").spec(asking(json!({GPU: 2})));
    assert_names(&world.admit(greedy).unwrap_err(), &["asks for 2", "have 1"]);

    let pair = ["p", "q"].map(|name| world.admit(pod(name, "a")).unwrap());
    world.store(pair);
    assert_eq!(world.pods("p q"), "runs@n1 gated/InUse");
    world.delete(Kind::Pod, "p");
    assert_eq!(
        (world.pods("q"), world.claims("a b")),
        ("runs@n1".into(), "Attached@n1 Bound@n1".into())
    );
}

#[test]
fn case_09_a_pod_that_came_before_its_claim_is_checked_at_the_gate() {
    let mut world = World::new([node("n1", 2)]);
    world.create(pod("greedy", "a").spec(asking(json!({GPU: 2}))));
    assert_eq!(world.pods("greedy"), "gated/ClaimMissing");
    world.create(claim("a", 1));
    assert_eq!(world.pods("greedy"), "gated/ClaimTooSmall");
    assert_names(world.why("a"), &["asks for 2", GPU]);
}

#[test]
fn case_10_a_vm_whose_node_ran_out_of_memory_moves_or_says_so() {
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "62Gi"})))
        .spec(json!({"nodeName": "n1"}));
    let world = World::new([
        node("n1", 1),
        node("n2", 1),
        held("a", "n1", 1),
        filler.clone(),
        vm("v", "a"),
    ]);
    assert_eq!(world.pods("v"), "runs@n2");

    let mut world = World::new([node("n1", 1), held("a", "n1", 1), filler, vm("v", "a")]);
    assert_eq!(
        (world.pods("v"), world.claims("a")),
        ("pinned@n1".into(), "Attached@n1/NodeResources".into())
    );
    assert_names(world.why("a"), &["memory", "n1"]);
    world.delete(Kind::Pod, "filler");
    assert_eq!((world.pods("v"), world.claims("a")), ("runs@n1".into(), "Attached@n1".into()));
}

#[test]
fn case_11_a_bind_whose_reply_is_lost_is_booked_once() {
    let mut world = World::new([node("n1", 1), node("n2", 1), held("other", "n2", 1)]);
    world.api.create(claim("a", 1));
    world.deliver(Kind::Claim, 1);
    world.step();
    let bind = world.outbox.iter().find(|write| write.purpose == Purpose::Bind).unwrap().clone();
    assert_eq!(world.api.apply(&bind), Outcome::Applied);
    world.engine.finish(bind.id, Outcome::Unknown { retry_after: None }, world.api.now);
    world.restart();
    world.store([claim("b", 1)]);
    assert_eq!((world.claims("a b"), world.free("gpu")), ("Bound@n1 Pending/Capacity".into(), 0));
}

#[test]
fn case_12_a_claim_for_a_running_vm_takes_its_units_over_in_place() {
    let mut world =
        World::new([node("n1", 2), budget("b", json!({}), json!({"total": 2})), raw_vm("v", 2)]);
    world.store([claim("older", 1)]);
    let launcher = world.pod("v").unwrap().meta.uid.clone();
    world.create(claim("kept", 2).spec(for_vm("v")));
    assert_eq!(world.claims("kept v-gpu-0 older"), "Attached@n1 gone Pending/Budget");
    assert_eq!(world.pod("v").unwrap().meta.uid, launcher);

    world.delete(Kind::Budget, "b");
    world.run_strategy("v", "Halted");
    world.run_strategy("v", "Always");
    assert_eq!(
        (world.pods("v"), world.claims("kept v-gpu-0 older")),
        ("runs@n1".into(), "Attached@n1 gone Pending/Capacity".into())
    );
}

#[test]
fn case_12_a_vm_older_than_its_class_is_taken_over_too() {
    let mut world = World::new([node("n1", 1)]);
    world.delete(Kind::Class, "gpu");
    world.store([raw_vm("v", 1)]);
    world.store([class("gpu", GPU), claim("older", 1)]);
    world.create(claim("kept", 1).spec(for_vm("v")));
    assert_eq!(
        (world.pods("v"), world.claims("kept older")),
        ("runs@n1".into(), "Attached@n1 Pending/Capacity".into())
    );
}

#[test]
fn a_takeover_that_fails_halfway_gives_the_units_back_to_the_template() {
    for count in [1, 2] {
        let mut world = World::new([node("n1", 2), raw_vm("v", 2)]);
        world.api.create(claim("kept", count).spec(for_vm("v")));
        let mut released = 0;
        world.run_until_quiet(|world, write| {
            released += usize::from(write.purpose == Purpose::Shrink);
            if write.purpose == Purpose::Bind {
                world.api.remove(Kind::Claim, &key("kept"));
            }
            world.send(write)
        });
        let held = &world.json(Kind::Claim, "v-gpu-0")["status"]["heldCount"];
        assert_eq!((released, world.claims("v-gpu-0"), held), (1, "Attached@n1".into(), &json!(2)));
    }
}

#[test]
fn a_waiting_template_claim_is_replaced_when_its_share_changes() {
    let mut world = World::new([node("n1", 1), claim("kept", 1).spec(for_vm("v")), raw_vm("v", 2)]);
    world.delete(Kind::Claim, "kept");
    world.store([node("n2", 2)]);
    let sizes: Vec<_> =
        world.api.all::<Claim>().map(|claim| (claim.count, claim.status.held)).collect();
    assert_eq!((world.pods("v"), sizes), ("runs@n2".into(), vec![(2, 2)]));
}

#[test]
fn a_template_claim_that_waits_blocks_no_deletion() {
    let mut world = World::new([node("n1", 1)]);
    world.create(raw_pod("p", 2));
    assert_eq!(world.json(Kind::Claim, "p-gpu-0")["metadata"]["finalizers"], json!([]));
}

#[test]
fn a_smaller_claim_for_a_vm_leaves_the_rest_to_a_template() {
    let mut world = World::new([node("n1", 3), raw_vm("v", 3), claim("kept", 1).spec(for_vm("v"))]);
    let held = |world: &World| {
        ["kept", "v-gpu-0"].map(|name| world.api.get::<Claim>(&key(name)).map(|it| it.status.held))
    };
    assert_eq!((world.pods("v"), held(&world)), ("runs@n1".into(), [Some(1), Some(2)]));
    world.create(claim("more", 1).spec(for_vm("v")));
    assert_eq!((world.claims("more"), held(&world)), ("Attached@n1".into(), [Some(1), Some(1)]));
}

#[test]
fn case_13_a_finished_pod_gives_its_template_claim_back() {
    let mut world = World::new([node("n1", 1)]);
    world.create(pod("job-1", "1"));
    world.create(pod("job-2", "1"));
    assert_eq!(world.pods("job-1 job-2"), "runs@n1 gated/Capacity");
    world.patch(Kind::Pod, "job-1", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(
        (world.pods("job-1 job-2"), world.claims("job-1-gpu-0")),
        ("ended runs@n1".into(), "gone".into())
    );
}

#[test]
fn a_claim_restored_with_its_finalizer_and_no_status_binds() {
    let restored = claim("a", 1)
        .with(json!({"metadata": {"finalizers": ["gpu.cozystack.io/claim-protection"]}}));
    let mut world = World::new([node("n1", 1), restored]);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.delete(Kind::Claim, "a");
    assert_eq!(world.claims("a"), "gone");
}

#[test]
fn a_deleted_claim_stays_with_its_running_consumer() {
    let mut world = World::new([node("n1", 1), claim("a", 1), vm("v", "a"), claim("next", 1)]);
    world.delete(Kind::Claim, "a");
    assert_eq!(world.claims("a next"), "Attached@n1 Pending/Capacity");
    world.run_strategy("v", "Halted");
    assert_eq!(world.claims("a next"), "gone Bound@n1");
}

#[test]
fn a_deployments_new_pod_is_told_how_to_roll() {
    let mut world = World::new([node("n1", 1), claim("a", 1)]);
    ["old", "new"]
        .into_iter()
        .for_each(|name| world.create(pod(name, "a").with(owned_by("ReplicaSet", name, name))));
    assert_names(
        &world.pod("new").unwrap().claims_ready.as_ref().unwrap().message,
        &["pod old", "Recreate", "maxSurge: 0"],
    );
}

#[test]
fn each_pod_of_a_stateful_set_has_its_own_claim() {
    let mut world =
        World::new([node("n1", 1), node("n2", 1), held("db-0", "n2", 1), held("db-1", "n1", 1)]);
    ["db-0", "db-1"].into_iter().for_each(|name| {
        world.create(pod(name, "db-{index}").with(owned_by("StatefulSet", "db", "db")))
    });
    assert_eq!(world.pods("db-0 db-1"), "runs@n2 runs@n1");
}

#[test]
fn with_booking_off_held_sets_start_and_nothing_else() {
    let rules = Rules { enabled: false, ..Rules::default() };
    let mut world = World::under(
        rules,
        [node("n1", 4), held("a", "n1", 1), claim("b", 1), vm("v", "a"), vm("w", "1")],
    );
    assert_eq!(
        (world.pods("v w"), world.claims("b")),
        ("runs@n1 gated/BookingDisabled".into(), "Pending/BookingDisabled".into())
    );
    world.run_strategy("v", "Halted");
    assert_eq!(world.claims("a"), "Bound@n1");
}
