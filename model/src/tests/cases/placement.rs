//! Which node, and what happens at the gate.

use super::*;
use crate::Outcome;

#[test]
fn case_22_the_fullest_node_that_fits_is_chosen() {
    let world = World::new([node("n1", 4), node("n2", 4), held("a", "n2", 2), claim("b", 1)]);
    assert_eq!(world.claims("b"), "Bound@n2");
}

#[test]
fn case_23_free_is_served_less_held_and_uncovered() {
    let lost = in_phase("Lost", "lost", "n1", 4);
    let uncovered = raw_pod("p", 1).spec(json!({"nodeName": "n1"}));
    let owning_vm = vm("w", "lost").spec(halted()).guest(json!({"nodeSelector": zone("nowhere")}));
    let world = World::new([
        node("n1", 8),
        held("a", "n1", 2),
        held("b", "n1", 1),
        vm("v", "b"),
        owning_vm,
        lost,
        uncovered,
    ]);
    assert_eq!(
        (world.claims("a b lost"), world.free("gpu")),
        ("Bound@n1 Attached@n1 Lost@n1/NodeAffinity".into(), 4)
    );
}

#[test]
fn case_24_an_order_that_does_not_fit_blocks_nobody() {
    let nodes = ["n1", "n2", "n3", "n4"].map(|name| node(name, 2));
    let world = World::new(nodes.into_iter().chain([claim("big", 8), claim("small", 1)]));
    assert_eq!(
        (world.claims("big small"), world.free("gpu")),
        ("Pending/Capacity Bound@n1".into(), 7)
    );
    assert_eq!(world.json(Kind::Class, "gpu")["status"]["maxFreePerNode"], 2);
}

#[test]
fn case_25_a_conflict_stops_new_bookings_and_moves_nothing() {
    let mut world = World::new([node("n1", 4), inventory("n1", json!([])), held("a", "n1", 1)]);
    world.store([
        class("twin", GPU),
        claim("b", 1),
        claim("c", 1).spec(of_class("twin")),
        vm("v", "a"),
    ]);
    world.wait(GRACE);
    assert_eq!(
        (world.claims("a b c"), world.pods("v")),
        ("Attached@n1 Pending/Capacity Pending/Capacity".into(), "runs@n1".into())
    );
    for (kind, name) in [(Kind::Class, "gpu"), (Kind::Class, "twin"), (Kind::Inventory, "n1")] {
        assert!(world.holds(kind, name, "ResourceNameConflict"), "{name}");
    }
    world.delete(Kind::Class, "twin");
    assert_eq!(world.claims("b c"), "Bound@n1 Pending/ClassNotFound");
    assert!(!world.holds(Kind::Class, "gpu", "ResourceNameConflict"));
}

#[test]
fn case_26_a_set_on_two_nodes_moves_only_when_one_has_room_for_all() {
    let only_other = node("n2", 0).with(offering(GPU, Value::Null)).with(offering(OTHER_GPU, 1));
    let b = held("b", "n2", 1).spec(of_class("other"));
    let mut world = World::new([
        class("other", OTHER_GPU),
        node("n1", 1),
        only_other,
        held("a", "n1", 1),
        b,
        vm("v", "a b"),
    ]);
    assert_eq!(
        (world.pods("v"), world.claims("a b")),
        ("gated/Capacity".into(), "Bound@n1/Capacity Bound@n2/Capacity".into())
    );
    world.store([node("n3", 1).with(offering(OTHER_GPU, 1))]);
    assert_eq!(
        (world.pods("v"), world.claims("a b")),
        ("runs@n3".into(), "Attached@n3 Attached@n3".into())
    );
}

#[test]
fn case_27_a_held_claim_follows_its_template_or_keeps_it() {
    for (n1, n2, chosen) in [(1, 2, "n2"), (2, 1, "n1"), (4, 2, "n1")] {
        let world =
            World::new([node("n1", n1), node("n2", n2), held("a", "n1", 1), vm("v", "a 1")]);
        assert_eq!(world.claims("a v-gpu-1"), format!("Attached@{chosen} Attached@{chosen}"));
    }
}

#[test]
fn case_28_a_template_claim_is_never_adopted() {
    let mut world = World::new([node("n1", 4), held("vm1-gpu-1", "n1", 1)]);
    let own = world.json(Kind::Claim, "vm1-gpu-1").clone();
    world.store([vm("vm1", "1 1")]);
    assert_eq!(
        (world.pods("vm1"), world.json(Kind::Claim, "vm1-gpu-1")),
        ("gated/NameTaken".into(), &own)
    );

    world.delete(Kind::Claim, "vm1-gpu-1");
    let uid = |world: &World| world.json(Kind::Claim, "vm1-gpu-0")["metadata"]["uid"].clone();
    let first = uid(&world);
    world.delete(Kind::Vmi, "vm1");
    assert_eq!((world.pods("vm1"), world.free("gpu")), ("runs@n1".into(), 2));
    assert_ne!(uid(&world), first);
}

#[test]
fn case_29_a_claim_moves_to_where_its_pod_may_run() {
    let mut world =
        World::new([node("n1", 1).labelled(zone("b")), node("n2", 1), held("a", "n1", 1)]);
    world.create(pod("p", "a").spec(json!({"nodeSelector": zone("a")})));
    assert_eq!(
        (world.pods("p"), world.claims("a")),
        ("gated/NodeAffinity".into(), "Bound@n1/NodeAffinity".into())
    );
    world.patch(Kind::Node, "n2", json!({"metadata": {"labels": zone("a")}}));
    assert_eq!((world.pods("p"), world.claims("a")), ("runs@n2".into(), "Attached@n2".into()));
}

fn local_volume(node: &str) -> Value {
    let terms =
        json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
    cluster_wide(
        "PersistentVolume",
        "pv",
        json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}),
    )
}

fn with_disk(vm: Value) -> Value {
    vm.guest(json!({"volumes": [{"persistentVolumeClaim": {"claimName": "disk"}}]}))
}

#[test]
fn case_30_a_bound_volume_decides_the_node() {
    for (volume, node_name) in [(json!("pv"), "n2"), (Value::Null, "n1")] {
        let disk = namespaced("PersistentVolumeClaim", "disk", json!({"volumeName": volume}));
        let world = World::new([
            node("n1", 1),
            node("n2", 1),
            local_volume("n2"),
            disk,
            held("a", "n1", 1),
            with_disk(vm("v", "a")),
        ]);
        assert_eq!(world.pods("v"), format!("runs@{node_name}"));
    }
}

#[test]
fn case_30_the_volume_binding_pod_and_the_launcher_share_one_booking() {
    let mut world = World::new([node("n1", 2), node("n2", 2), vm("v", "1")]);
    let binder = world.pod("v").unwrap().meta.key.clone();
    world.api.remove(Kind::Pod, &binder);
    world.api.patch(Kind::Vmi, &key("v"), &json!({"status": {"phase": null, "nodeName": null}}));
    let uid = world.json(Kind::Claim, "v-gpu-0")["metadata"]["uid"].clone();
    world.settle();
    assert_eq!((world.pods("v"), world.free("gpu")), ("runs@n1".into(), 3));
    assert_eq!(world.json(Kind::Claim, "v-gpu-0")["metadata"]["uid"], uid);
}

#[test]
fn an_idle_claim_is_bound_where_its_vm_can_run_with_the_vms_other_claims() {
    let stopped = vm("v", "a b").spec(halted()).guest(json!({"nodeSelector": zone("a")}));
    let nodes =
        [node("n1", 2), node("n2", 1).labelled(zone("a")), node("n3", 4).labelled(zone("a"))];
    let mut world = World::new(nodes.into_iter().chain([stopped, claim("a", 1)]));
    assert_eq!(world.claims("a"), "Bound@n2");
    world.create(claim("b", 1));
    assert_eq!(world.claims("a b"), "Bound@n3 Bound@n3");
}

#[test]
fn a_claim_stops_waiting_for_one_that_another_vm_now_keeps() {
    let mut world =
        World::new([node("n1", 1), vm("w", "a b").spec(halted()), claim("a", 2), claim("b", 1)]);
    assert_eq!(world.claims("b"), "Pending/Capacity");
    world.store([vm("v", "a").spec(halted())]);
    assert_eq!(world.claims("b"), "Bound@n1");
}

#[test]
fn case_31_one_warning_for_each_reason() {
    let mut world = World::new([node("n1", 2), held("a", "n1", 1), claim("idle", 2)]);
    world.create(pod("p", "2"));
    let version = |world: &World| {
        ["idle", "p-gpu-0"]
            .map(|name| world.json(Kind::Claim, name)["metadata"]["resourceVersion"].clone())
    };
    let before = version(&world);
    for _ in 0..3 {
        world.create(claim("passing", 1));
        world.delete(Kind::Claim, "passing");
        world.restart();
    }
    world.settle();
    assert_eq!(
        (world.warnings("p"), world.warnings("idle"), version(&world)),
        (vec!["Capacity"], vec!["Capacity"], before)
    );
    world.store([budget("b", json!({}), json!({"total": 1}))]);
    assert_eq!(
        (world.warnings("p"), world.warnings("idle")),
        (vec!["Capacity", "Budget"], vec!["Capacity", "Budget"])
    );
}

fn refused_on_n1(objects: impl IntoIterator<Item = Value>) -> World {
    let mut world = World::new([node("n1", 1), node("n2", 2), held("a", "n1", 1)]);
    world.refusing.insert("n1".into());
    let admitted: Vec<_> = objects.into_iter().map(|object| world.admit(object).unwrap()).collect();
    world.store(admitted);
    world
}

#[test]
fn case_32_a_refused_pod_is_replaced_on_another_node() {
    let mut world = refused_on_n1([vm("v", "a")]);
    world.wait(25);
    assert_eq!(world.pods("v"), "pinned@n1");
    world.wait(6);
    assert_eq!((world.pods("v"), world.claims("a")), ("runs@n2".into(), "Attached@n2".into()));
    assert_eq!(world.json(Kind::Claim, "a")["status"]["rejectedNodes"][0]["nodeName"], "n1");
}

#[test]
fn case_32_a_pod_scheduled_between_read_and_delete_stays() {
    let mut world = refused_on_n1([vm("v", "a")]);
    world.api.now += std::time::Duration::from_secs(31);
    world.step();
    let delete =
        world.outbox.iter().find(|write| write.purpose == Purpose::DeletePod).unwrap().clone();
    world.refusing.clear();
    world.run_scheduler();
    assert_eq!(world.api.apply(&delete), Outcome::Conflict);
    world.settle();
    world.delete(Kind::Vmi, "v");
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn case_32_what_nothing_would_recreate_is_kept_with_a_reason() {
    for owner in [owned_by("Job", "j", "j"), json!({})] {
        let mut world = refused_on_n1([pod("p", "a").with(owner)]);
        world.wait(60);
        assert_eq!(
            (world.pods("p"), world.claims("a")),
            ("pinned@n1".into(), "Attached@n1/NodeRejected".into())
        );
    }
    let mut world = refused_on_n1([vm("v", "a")]);
    world.run_strategy("v", "Manual");
    world.wait(60);
    assert_eq!((world.pods("v"), world.warnings("v")), ("pinned@n1".into(), vec!["NodeRejected"]));
}

#[test]
fn a_workload_is_tried_on_three_nodes_in_ten_minutes_at_most() {
    let names = ["n1", "n2", "n3", "n4", "n5"];
    let mut world = World::new(names.map(|name| node(name, 1)));
    world.refusing.extend(names[..4].iter().map(|name| name.to_string()));
    world.store([claim("a", 1), vm("v", "a")]);
    world.wait(500);
    assert_eq!(world.pods("v"), "pinned@n4");
    world.refusing.remove("n1");
    world.wait(200);
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn a_pin_that_no_claim_backs_is_deleted() {
    let mut world = refused_on_n1([pod("p", "a")]);
    world.api.remove(Kind::Claim, &key("a"));
    world.settle();
    assert_eq!((world.pods("p"), world.warnings("p")), ("none".into(), vec!["StalePin"]));
}

#[test]
fn other_gates_go_first() {
    let mut world = World::new([node("n1", 1)]);
    world.create(
        pod("p", "1").spec(json!({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]})),
    );
    assert_eq!((world.claims("p-gpu-0"), world.free("gpu")), ("gone".into(), 1));
    world.patch(
        Kind::Pod,
        "p",
        json!({"spec": {"schedulingGates": [{"name": "gpu.cozystack.io/claims"}]}}),
    );
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_tainted_node_serves_the_class_that_tolerates_it() {
    let mut world = World::new([
        node("n1", 1).spec(json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]}))
    ]);
    world.create(raw_pod("p", 1));
    assert_eq!(world.pods("p"), "gated/Capacity");
    world.patch(
        Kind::Class,
        "gpu",
        json!({"spec": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}}),
    );
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_burst_of_starts_does_not_overfill_one_nodes_memory() {
    let large = |name| vm(name, "1").guest(json!({"domain": {"memory": {"guest": "40Gi"}}}));
    let world = World::new([node("n1", 2), node("n2", 4), large("v"), large("w")]);
    assert_eq!(world.pods("v w"), "runs@n1 runs@n2");
}
