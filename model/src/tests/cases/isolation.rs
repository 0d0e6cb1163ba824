//! No tenant's mistake or failing write holds up another tenant.

use super::*;
use crate::ledger::Change;
use crate::{Action, Outcome, Write};

const UNKNOWN: Outcome = Outcome::Unknown { retry_after: None };

fn refused(why: &str) -> Outcome {
    Outcome::Refused(why.into())
}

fn in_team(write: &Write) -> bool {
    write.key.namespace == "team"
}

#[test]
fn a_pod_that_asks_for_too_much_memory_keeps_nobody_from_its_node() {
    let with_memory = |pod: Value, size: &str| pod.spec(asking(json!({GPU: 1, "memory": size})));
    let huge_vm = |size| vm("huge", "a").guest(json!({"domain": {"memory": {"guest": size}}}));
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "30Gi"})))
        .spec(json!({"nodeName": "n1"}));
    // The first is more than the node has, and the second only more than is free.
    let cases = [("64Ti", "gated/NodeResources"), ("60Gi", "pinned@n1")];
    let workloads =
        |(size, state)| [(with_memory(pod("huge", "a"), size), state), (huge_vm(size), state)];
    for (huge, state) in cases.into_iter().flat_map(workloads) {
        let mut world =
            World::new([node("n1", 8), namespace("other"), held("a", "n1", 1), filler.clone()]);
        world.create(huge);
        world.create(with_memory(raw_pod("other/small", 1), "1Gi"));
        assert_eq!(world.pods("huge other/small"), format!("{state} runs@n1"));
        assert_names(&world.claims("a"), &["@n1/NodeResources"]);
    }
}

#[test]
fn an_order_is_freed_from_a_move_that_fails() {
    let faults: [fn(&Write) -> _; 2] =
        [|it| in_team(it).then_some(UNKNOWN), |it| in_team(it).then(|| refused("no"))];
    for fault in faults {
        let mut world =
            World::new([node("n1", 2), node("n2", 1), namespace("other"), held("a", "n1", 1)]);
        world.fault = Some(fault);
        world.create(claim("other/b", 2));
        world.store([node("n3", 2)]);
        world.wait(30);
        assert_eq!((world.claims("a other/b"), world.free("gpu")), ("Bound@n1 Bound@n3".into(), 2));
    }
}

#[test]
fn a_slow_move_does_not_make_a_sound_node_look_short_of_units() {
    let rules =
        Rules { lost_capacity_grace: std::time::Duration::from_secs(3), ..Rules::default() };
    let mut world =
        World::under(rules, [node("n1", 2), node("n2", 1), namespace("other"), held("a", "n1", 1)]);
    world.fault = Some(|write| in_team(write).then_some(UNKNOWN));
    world.create(claim("other/b", 2));
    world.wait(10);
    assert!(!world.holds(Kind::Class, "gpu", "LostCapacity"));
}

#[test]
fn a_namespace_whose_writes_fail_does_not_keep_the_free_units_between_its_orders() {
    let mut world = World::new([node("n1", 2), namespace("other")]);
    world.fault = Some(|write| in_team(write).then_some(UNKNOWN));
    world.store(["a", "b", "c", "d"].map(|name| claim(name, 1)));
    world.wait(7);
    world.store([claim("other/z", 2)]);
    world.wait(60);
    assert_eq!(world.claims("other/z"), "Bound@n1");
    world.fault = Some(|_| None);
    world.api.delete(Kind::Claim, &key("other/z"));
    world.wait(30);
    assert_eq!(world.claims("a b c d").matches("Bound@n1").count(), 2);
}

#[test]
fn pods_that_cannot_be_woken_do_not_keep_a_unit_between_them() {
    let faults: [fn(&Write) -> Option<Outcome>; 2] = [
        |write| in_team(write).then_some(UNKNOWN),
        |write| in_team(write).then(|| Outcome::Refused("no".into())),
    ];
    for fault in faults {
        let mut world = routed([node("n1", 1), namespace("other"), claim("other/first", 1)]);
        ["p", "q", "r"].into_iter().for_each(|name| world.create(raw_pod(name, 1)));
        world.wait(1);
        world.create(claim("other/z", 1));
        world.fault = Some(fault);
        world.delete(Kind::Claim, "other/first");
        world.wait(25);
        assert_eq!(world.claims("other/z"), "Bound@n1");
    }
}

#[test]
fn a_write_that_no_new_version_follows_is_sent_again() {
    let mut world = World::new([node("n1", 2), held("other", "n1", 1)]);
    world.api.create(claim("a", 1));
    world.run_until_quiet(|_, _| Outcome::Conflict);
    assert_eq!(world.claims("a"), "Pending");
    world.api.now += std::time::Duration::from_secs(20);
    world.settle();
    assert_eq!(world.claims("a"), "Bound@n1");
}

#[test]
fn a_write_that_is_throttled_and_then_refused_gives_its_units_back_and_is_reported() {
    let mut world = World::new([node("n1", 2), namespace("other"), held("x", "n1", 1)]);
    world.api.create(claim("a", 1));
    world.deliver(Kind::Claim, usize::MAX);
    world.step();
    let first = world.outbox.remove(0);
    world.engine.finish(first.id, UNKNOWN, world.api.now);
    world.fault =
        Some(|it| (in_team(it) && it.purpose == Purpose::Bind).then(|| refused("policy says no")));
    world.wait(30);
    assert_eq!(
        (world.claims("a"), world.warnings("a")),
        ("Pending/WriteRefused".into(), vec!["WriteRefused"])
    );
    assert_names(world.why("a"), &["policy says no"]);
    world.create(claim("other/b", 1));
    assert_eq!(world.claims("other/b"), "Bound@n1");
}

#[test]
fn a_write_is_resent_with_its_guards_and_within_the_limit() {
    let mut world = World::new([node("n1", 6)]);
    for index in 0..6 {
        world.store([held(&format!("c{index}"), "n1", 1)]);
        world.create(pod(&format!("p{index}"), &format!("c{index}")));
    }
    (0..6).for_each(|index| world.api.remove(Kind::Pod, &key(&format!("p{index}"))));
    world.deliver(Kind::Pod, usize::MAX);
    let is_detach = |write: &Write| write.kind == Kind::Claim;
    let first: Vec<_> =
        world.engine.step(world.api.now, 64).writes.into_iter().filter(is_detach).collect();
    assert!(first.len() == 6 && first.iter().all(|write| !write.guards.is_empty()));
    first.iter().for_each(|write| world.engine.finish(write.id, UNKNOWN, world.api.now));
    world.api.now += std::time::Duration::from_secs(1);
    let again = [0, 4, 4].map(|room| world.engine.step(world.api.now, room).writes);
    assert_eq!(again.each_ref().map(Vec::len), [0, 4, 2]);
    assert!(again.concat().iter().all(|write| first.contains(write)));
}

#[test]
fn a_pod_is_told_when_its_template_claim_or_its_pin_is_refused() {
    let faults: [(fn(&Write) -> _, _); 3] = [
        (
            |it| matches!(it.action, Action::Create(_)).then(|| refused("exceeded quota")),
            "exceeded quota",
        ),
        (|it| (it.purpose == Purpose::Ungate).then(|| refused("too large (HTTP 413)")), "413"),
        (|it| (it.purpose == Purpose::Ungate).then_some(UNKNOWN), "fails or times out"),
    ];
    for (fault, cause) in faults {
        let mut world = World::new([node("n1", 1)]);
        world.fault = Some(fault);
        world.create(raw_pod("p", 1));
        world.wait(120);
        assert_eq!(
            (world.pods("p"), world.warnings("p")),
            ("gated/WriteRefused".into(), vec!["WriteRefused"])
        );
        let why = world.engine.ledger().why(Kind::Pod, &key("p"), &[], world.api.now).unwrap();
        assert_names(&why.causes[0].message, &[cause]);
        world.fault = None;
        world.wait(30);
        assert_eq!(world.pods("p"), "runs@n1");
    }
}

#[test]
fn a_pod_is_told_when_its_claim_cannot_be_detached_from_the_one_before() {
    let mut world = World::new([node("n1", 1), held("a", "n1", 1)]);
    world.create(pod("first", "a"));
    world.fault = Some(|write| (write.kind == Kind::Claim).then(|| refused("no")));
    world.delete(Kind::Pod, "first");
    world.create(pod("second", "a"));
    assert_eq!(world.pods("second"), "gated/WriteRefused");
}

#[test]
fn a_pod_may_have_no_more_of_a_class_than_a_vm() {
    let small = class("gpu", GPU).spec(json!({"maxCount": 2}));
    let world = World::new([small, node("n1", 4), held("a", "n1", 2), held("b", "n1", 1)]);
    for workload in [pod("p", "a b"), vmi_of(&vm("v", "a b"))] {
        assert_names(&world.admit(workload).unwrap_err(), &["maxCount", "not 3"]);
    }
}

#[test]
fn a_launcher_is_gated_while_the_webhook_does_not_know_the_volumes() {
    let mut world = World::new([node("n1", 1), held("a", "n1", 1)]);
    world.api.create(
        vmi_of(&vm("v", "a").spec(halted()))
            .with(json!({"metadata": {"ownerReferences": null}, "status": {"phase": "Pending"}})),
    );
    for _ in 0..4 {
        Kind::ALL.iter().for_each(|kind| world.deliver(*kind, usize::MAX));
        world.step();
        std::mem::take(&mut world.outbox).iter().for_each(|write| _ = world.send(write));
    }
    let is_gated = |world: &World| {
        let launcher = world.admit(launcher_of(world.json(Kind::Vmi, "v"))).unwrap();
        launcher["spec"]["schedulingGates"].is_array()
    };
    assert!(!is_gated(&world));
    world.webhook.observe(Change::Failing(Kind::Volume), world.api.now);
    assert!(is_gated(&world));
}

#[test]
fn booking_goes_on_without_the_gpu_node_kind() {
    let mut world = World::new([node("n1", 1)]);
    world.api.unserved.insert(Kind::Inventory);
    world.restart();
    world.create(raw_pod("p", 1));
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_workload_that_cannot_start_does_not_keep_a_claim_past_the_classes_maximum() {
    let typo = json!({"nodeSelector": {"disk": "sdd"}});
    let launcher_only = json!({"domain": {"cpu": {"model": "EPYC-Mialn"}}});
    for workload in [pod("p", "a").spec(typo), vm("p", "a").guest(launcher_only)] {
        let limited = class("gpu", GPU).spec(json!({"maxReleaseAfterIdle": "1h"}));
        let mut world = World::new([limited, node("n1", 1), claim("a", 1)]);
        world.create(workload);
        world.wait(3500);
        assert_eq!(world.claims("a"), "Bound@n1/NodeAffinity");
        world.wait(200);
        assert_eq!((world.claims("a"), world.free("gpu")), ("Pending/NodeAffinity".into(), 1));
    }
}

#[test]
fn control_characters_in_a_vm_are_escaped_in_events_and_conditions() {
    let pages = json!({"domain": {"memory": {"hugepages": {"pageSize": "1Gi\u{1b}[2J\rok"}}}});
    let world = World::new([node("n1", 1), vm("v", "1").guest(pages)]);
    let mut messages: Vec<_> = world.events.iter().map(|event| event.message.as_str()).collect();
    messages.push(world.why("v-gpu-0"));
    assert!(
        messages.len() > 1 && messages.iter().all(|it| it.contains(r"1Gi\u{1b}[2J\rok")),
        "{messages:?}"
    );
}
