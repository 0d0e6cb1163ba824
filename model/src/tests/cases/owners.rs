//! Nothing that we do to an idle claim makes its owner's next start harder.

use super::*;

/// n1 has two units and whatever `own` adds, and n2 has one. The claim `a` is on n1.
fn two_nodes(own: Value) -> World {
    World::new([node("n1", 2).with(own), held("a", "n1", 1), node("n2", 1)])
}

fn labels(label: &str) -> Value {
    json!({}).labelled(json!({label: "true"}))
}

fn run_and_stop(world: &mut World, machine: Value) {
    world.store([machine]);
    assert_eq!(world.pods("v"), "runs@n1");
    world.run_strategy("v", "Halted");
}

#[track_caller]
fn assert_stays_and_starts(world: &mut World) {
    world.create(claim("large", 2));
    assert_eq!(world.claims("a large"), "Bound@n1 Pending/Capacity");
    world.run_strategy("v", "Always");
    assert_eq!(world.pods("v"), "runs@n1");
}

fn domain(patch: Value) -> Value {
    vm("v", "a").guest(json!({"domain": patch}))
}

#[test]
fn a_claim_is_not_repacked_to_a_node_that_its_launcher_could_not_run_on() {
    let cases = [
        (labels(MILAN), domain(json!({"cpu": {"model": "EPYC-Milan"}}))),
        (labels("kubevirt.io/cpumanager"), domain(json!({"cpu": {"dedicatedCpuPlacement": true}}))),
        (
            offering("hugepages-1Gi", "8Gi"),
            domain(json!({"memory": {"hugepages": {"pageSize": "1Gi"}}})),
        ),
        (labels("fast"), vm("v", "a").spec(json!({"instancetype": {"name": "fast"}}))),
        (json!({}), domain(json!({"devices": {"tpm": {"persistent": true}}}))),
        (offering("memory", "1Ti"), domain(json!({"memory": {"guest": "512Gi"}}))),
    ];
    for (own, machine) in cases {
        let mut world = two_nodes(own);
        run_and_stop(&mut world, machine);
        assert_stays_and_starts(&mut world);
    }
}

#[test]
fn a_claim_is_not_repacked_to_a_node_without_kubevirt() {
    let mut world = two_nodes(json!({}));
    world.patch(Kind::Node, "n2", json!({"metadata": {"labels": {SCHEDULABLE: null}}}));
    run_and_stop(&mut world, vm("v", "a"));
    assert_stays_and_starts(&mut world);
}

#[test]
fn a_claim_is_repacked_once_another_node_suits_its_launcher() {
    let mut world = two_nodes(labels(MILAN));
    run_and_stop(&mut world, domain(json!({"cpu": {"model": "EPYC-Milan"}})));
    world.create(claim("large", 2));
    world.restart();
    world.patch(Kind::Node, "n2", labels(MILAN));
    assert_eq!(world.claims("a large"), "Bound@n2 Bound@n1");
    world.run_strategy("v", "Always");
    assert_eq!(world.pods("v"), "runs@n2");
}

#[test]
fn a_cordon_does_not_move_a_claim_to_where_its_vm_cannot_run() {
    let mut world = two_nodes(labels(MILAN));
    run_and_stop(&mut world, domain(json!({"cpu": {"model": "EPYC-Milan"}})));
    world.cordon("n1", true);
    assert_eq!(world.claims("a"), "Bound@n1/Cordoned");
    assert_names(world.why("a"), &["status.lastUse"]);
    world.cordon("n1", false);
    world.create(raw_pod("rival", 2));
    world.run_strategy("v", "Always");
    assert_eq!(world.pods("v rival"), "runs@n1 gated/Capacity");
}

#[test]
fn a_claim_stays_with_the_local_volume_of_a_pod_that_is_scaled_away() {
    let mut world = two_nodes(json!({}));
    world.create(pod("db-0", "a").spec(mounting("data-db-0")));
    world.delete(Kind::Pod, "db-0");
    assert_eq!(
        world.json(Kind::Claim, "a")["status"]["lastUse"],
        json!({"pod": "db-0", "volumeClaims": ["data-db-0"], "requests": {"pods": "1"}})
    );
    world.create(claim("large", 2));
    assert_eq!(world.claims("a large"), "Bound@n1 Pending/Capacity");
    world.delete(Kind::VolumeClaim, "data-db-0");
    assert_eq!(world.claims("a large"), "Bound@n2 Bound@n1");
}

#[test]
fn a_claim_moves_only_to_memory_that_is_free_and_that_no_other_idle_owner_needs() {
    let big =
        |name: &str, claim| vm(name, claim).guest(json!({"domain": {"memory": {"guest": "40Gi"}}}));
    let mut world = World::new([node("n1", 2), held("a", "n1", 1), held("b", "n1", 1)]);
    for (name, claim) in [("v", "a"), ("w", "b")] {
        world.store([big(name, claim)]);
        world.run_strategy(name, "Halted");
    }
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "30Gi"})));
    world.store([node("n2", 2), filler.spec(json!({"nodeName": "n2"}))]);
    world.cordon("n1", true);
    assert_eq!(world.claims("a b"), "Bound@n1/Cordoned Bound@n1/Cordoned");
    world.delete(Kind::Pod, "filler");
    assert_eq!(world.claims("a b"), "Bound@n2 Bound@n1/Cordoned");
}

#[test]
fn the_claims_of_one_pod_move_together() {
    let mut world = World::new([node("n1", 2), held("a", "n1", 1), held("b", "n1", 1)]);
    world.create(pod("p", "a b"));
    world.delete(Kind::Pod, "p");
    world.store([node("n2", 1), node("n3", 1)]);
    world.cordon("n1", true);
    assert_eq!(world.claims("a b"), "Bound@n1/Cordoned Bound@n1/Cordoned");
    world.store([node("n4", 2)]);
    assert_eq!(world.claims("a b"), "Bound@n4 Bound@n4");
}

#[test]
fn a_claim_whose_needs_are_unknown_stays_until_its_node_is_lost() {
    let use_once = |world: &mut World, spec: Value| {
        world.create(pod("p", "a").spec(spec));
        world.delete(Kind::Pod, "p");
    };
    let many = Value::from_iter((0..400).map(|index| format!("n{index}")));
    let large = required(
        json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": many}]}]),
    );
    let apart = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}});
    type Prepare<'a> = &'a dyn Fn(&mut World);
    let cases: [(Prepare<'_>, &str); 5] = [
        (&|world| world.patch(Kind::Claim, "a", json!({"status": {"lastUse": null}})), "no record"),
        (&|world| world.store([vm("v", "a").spec(halted())]), "VirtualMachine v"),
        (&|world| use_once(world, large.clone()), "TooLarge"),
        (&|world| use_once(world, apart.clone()), "podAntiAffinity"),
        (
            &|world| {
                run_and_stop(world, vm("v", "a"));
                world.patch(
                    Kind::Vm,
                    "v",
                    json!({}).guest(json!({"domain": {"cpu": {"model": "EPYC-Milan"}}})),
                );
            },
            "other settings",
        ),
    ];
    for (prepare, cause) in cases {
        let mut world = two_nodes(json!({}));
        prepare(&mut world);
        assert!(world.json(Kind::Claim, "a")["status"].to_string().len() < 1000, "{cause}");
        world.create(claim("large", 2));
        world.delete(Kind::Claim, "large");
        world.cordon("n1", true);
        assert_eq!(world.claims("a"), "Bound@n1/Cordoned", "{cause}");
        assert_names(world.why("a"), &[cause]);
        world.delete(Kind::Node, "n1");
        assert_eq!(world.claims("a"), "Bound@n2", "{cause}");
    }
}

#[test]
fn a_start_moves_a_claim_whose_needs_are_unknown() {
    let mut world = two_nodes(json!({}));
    world.store([vm("v", "a").spec(halted())]);
    world.cordon("n1", true);
    world.run_strategy("v", "Always");
    assert_eq!(world.pods("v"), "runs@n2");
}

#[test]
fn a_start_moves_no_claim_before_the_launcher_has_shown_its_needs() {
    let mut world = two_nodes(labels(MILAN));
    run_and_stop(&mut world, domain(json!({"cpu": {"model": "EPYC-Milan"}})));
    world.cordon("n1", true);
    world.run_strategy("v", "Always");
    assert_eq!(
        (world.claims("a"), world.pods("v")),
        ("Bound@n1/Cordoned".into(), "gated/Cordoned".into())
    );
}

#[test]
fn a_start_that_gets_no_launcher_first_goes_by_the_last_one() {
    let rules = Rules { when_not_ready: crate::WhenNotReady::Deny, ..Rules::default() };
    let mut world =
        World::under(rules, [node("n1", 1).with(labels(MILAN)), held("a", "n1", 1), node("n2", 1)]);
    run_and_stop(&mut world, domain(json!({"cpu": {"model": "EPYC-Milan"}})));
    world.cordon("n1", true);
    world.run_strategy("v", "Always");
    assert_eq!(world.claims("a"), "Bound@n1/Cordoned");
    world.cordon("n1", false);
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn claims_with_no_record_keep_their_bookings_and_get_one_from_a_running_pod() {
    let unrecorded = |claim: Value| claim.with(json!({"status": {"lastUse": null}}));
    let mut world = World::new([node("n1", 3), held("used", "n1", 1), vm("v", "used")]);
    world.store([held("idle", "n1", 2), in_phase("Lost", "lost", "gone", 4)].map(unrecorded));
    world.api.patch(Kind::Claim, &key("used"), &json!({"status": {"lastUse": null}}));
    world.restart();
    world.settle();
    assert_eq!(world.claims("used idle lost"), "Attached@n1 Bound@n1 Lost@gone/Capacity");
    let last_use = |name| &world.json(Kind::Claim, name)["status"]["lastUse"];
    assert_eq!((&last_use("used")["vmi"], last_use("idle")), (&json!("v"), &Value::Null));
}

#[test]
fn a_new_booking_has_an_empty_record_and_goes_where_its_vm_can_run() {
    let plain = node("n1", 1).labelled(json!({SCHEDULABLE: null}));
    let mut world = World::new([plain, node("n2", 4), vm("v", "a").spec(halted())]);
    world.create(claim("a", 1));
    assert_eq!(world.claims("a"), "Bound@n2");
    assert_eq!(world.json(Kind::Claim, "a")["status"]["lastUse"], json!({}));
}

#[test]
fn a_claim_waits_for_a_node_that_suits_its_vm_even_if_the_only_one_is_deleted() {
    for (own, needs) in [
        (offering("memory", "512Gi"), json!({"memory": {"guest": "200Gi"}})),
        (labels(MILAN), json!({"cpu": {"model": "EPYC-Milan"}})),
    ] {
        let mut world = two_nodes(own.clone());
        run_and_stop(&mut world, domain(needs));
        world.delete(Kind::Node, "n1");
        world.create(claim("rival", 2));
        assert_eq!(world.claims("a"), "Lost@n1/NodeAffinity");
        world.store([node("n1", 2).with(own)]);
        assert_eq!(world.claims("a rival"), "Bound@n1 Pending/Capacity");
    }
}

#[test]
fn a_claim_leaves_memory_for_a_neighbour_whose_pod_has_no_node_yet() {
    let big =
        |name: &str, claim| vm(name, claim).guest(json!({"domain": {"memory": {"guest": "40Gi"}}}));
    let mut world = routed([node("n1", 2), node("n2", 2), held("a", "n1", 1), held("b", "n2", 1)]);
    for (name, claim) in [("v", "a"), ("w", "b")] {
        world.store([big(name, claim)]);
        world.run_strategy(name, "Halted");
    }
    world.create(claim("large", 2));
    world.scheduler.is_up = false;
    world.api.patch(Kind::Vm, &key("v"), &json!({"spec": {"runStrategy": "Always"}}));
    world.run_kubevirt();
    world.persist();
    // The claim is attached ahead of the launcher, which then goes to the scheduler all the same.
    for _finalizer_then_attachment in 0..2 {
        Kind::ALL.iter().for_each(|kind| world.deliver(*kind, usize::MAX));
        world.step();
        for write in std::mem::take(&mut world.outbox) {
            let outcome = world.send(&write);
            world.engine.finish(write.id, outcome, world.api.now);
        }
    }
    assert_eq!(world.claims("a"), "Attached@n1");
    let launcher = launcher_of(world.json(Kind::Vmi, "v"));
    world.api.create(launcher.spec(json!({"schedulerName": "gpuclaim"})));
    world.run_until_quiet(|world, write| world.send(write));
    assert_eq!(world.claims("a b large"), "Attached@n1 Bound@n2 Pending/Capacity");
    world.scheduler.is_up = true;
    world.run_strategy("w", "Always");
    assert_eq!(world.pods("v w"), "runs@n1 runs@n2");
}

#[test]
fn a_lost_claim_waits_for_the_only_node_that_suits_its_last_pod_until_that_is_deleted() {
    let mut world = two_nodes(labels("fast"));
    run_and_stop(&mut world, vm("v", "a").spec(json!({"instancetype": {"name": "fast"}})));
    world.set_ready("n1", false);
    world.wait(GRACE);
    assert_eq!(world.claims("a"), "Lost@n1/Capacity");
    world.delete(Kind::Node, "n1");
    assert_eq!(world.claims("a"), "Bound@n2");
}

#[test]
fn a_new_booking_goes_where_its_vm_is_expected_to_fit() {
    let cases = [
        (offering("memory", "512Gi"), json!({"memory": {"guest": "100Gi"}})),
        (labels(MILAN), json!({"cpu": {"model": "EPYC-Milan"}})),
    ];
    for (own, needs) in cases {
        let machine = domain(needs).spec(halted());
        let mut world = World::new([node("n1", 1), machine.clone(), claim("a", 1)]);
        assert_eq!(world.claims("a"), "Bound@n1", "no node is better");
        world = World::new([node("n1", 1), node("n2", 4).with(own), machine, claim("a", 1)]);
        assert_eq!(world.claims("a"), "Bound@n2");
    }
}

#[test]
fn a_claim_does_not_move_to_where_another_pod_may_keep_its_owner_off() {
    let mut world = two_nodes(json!({}));
    run_and_stop(&mut world, vm("v", "a"));
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {}});
    let affinity =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    let apart = |name| namespaced("Pod", name, json!({"nodeName": "n2", "affinity": affinity}));
    world.store([apart("db"), apart("stranger/db")]);
    world.create(claim("large", 2));
    assert_eq!(world.claims("a large"), "Bound@n1 Pending/Capacity");
    world.delete(Kind::Pod, "db");
    assert_eq!(world.claims("a large"), "Bound@n2 Bound@n1");
}

#[test]
fn a_drain_check_says_that_a_claim_of_unknown_needs_stays_through_the_cordon() {
    let mut world = two_nodes(json!({}));
    world.store([vm("v", "a").spec(halted())]);
    let forecast = world.engine.forecast_drain(&"n1".into(), world.api.now).unwrap();
    assert!(forecast.claims[0].moves_only_if_down, "{forecast:?}");
}

#[test]
fn a_node_that_refused_one_replica_of_a_stateful_set_still_takes_another() {
    let replica = |name, claim| pod(name, claim).with(owned_by("StatefulSet", "s", "s"));
    let mut world =
        World::new([node("n1", 2), held("a", "n1", 1), held("b", "n1", 1), node("n2", 2)]);
    world.refusing.insert("n1".into());
    world.create(replica("s-1", "b"));
    world.wait(31);
    world.create(replica("s-1", "b"));
    world.refusing.clear();
    world.create(replica("s-0", "a"));
    assert_eq!(world.pods("s-0 s-1"), "runs@n1 runs@n2");
}
