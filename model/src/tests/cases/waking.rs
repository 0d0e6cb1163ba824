//! Who is planned again after a change, and what that costs. Cost is counted in the engine's effort, not timed.

use super::*;
use crate::objects::Key;

/// The effort and the writes from a change until rest.
fn cost(world: &mut World, change: impl FnOnce(&mut World)) -> (usize, usize) {
    world.wait(2);
    let (effort, mut writes) = (world.effort, 0);
    change(world);
    world.run_until_quiet(|world, write| {
        writes += usize::from(!write.purpose.is_report());
        world.send(write)
    });
    (world.effort - effort, writes)
}

fn ordinary(name: &str, node: &str, memory: &str) -> Value {
    namespaced("Pod", name, asking(json!({"memory": memory}))).spec(json!({"nodeName": node}))
}

/// Nodes with free units, an idle claim and most of their memory used, and gated pods that cannot use them.
fn with_waiters(waiters: impl Iterator<Item = Value>) -> World {
    let on_each = |index| {
        let name = format!("n{index}");
        let (idle, large) = (format!("other/idle-{index}"), format!("other/large-{index}"));
        [node(&name, 4), held(&idle, &name, 1), ordinary(&large, &name, "40Gi")]
    };
    let mut world = World::new((0..100).flat_map(on_each).chain([namespace("other")]));
    let waiters: Vec<_> = waiters.map(|it| world.admit(it).unwrap()).collect();
    world.store(waiters.into_iter().chain([ordinary("other/small", "n0", "1Gi")]));
    world
}

/// Of another tenant's order, a node's label, an ordinary pod's end and a freed unit.
fn costs_to_others(world: &mut World) -> [(usize, usize); 4] {
    let label = json!({"metadata": {"labels": {"rack": "7"}}});
    let costs = [
        cost(world, |world| _ = world.api.create(claim("other/order", 1))),
        cost(world, |world| _ = world.api.patch(Kind::Node, &Key::cluster("n0"), &label)),
        cost(world, |world| world.api.remove(Kind::Pod, &key("other/small"))),
        cost(world, |world| world.api.remove(Kind::Claim, &key("other/idle-0"))),
    ];
    world.settle();
    assert_eq!(world.claims("other/order"), "Bound@n0");
    costs
}

#[test]
fn case_24_waiters_that_a_selector_or_memory_blocks_cost_others_nothing() {
    let alone = costs_to_others(&mut with_waiters(std::iter::empty()));
    let mistyped: fn(usize) -> Value =
        |index| json!({"nodeSelector": zone(&format!("typo-{index}"))});
    let too_large: fn(usize) -> Value =
        |index| asking(json!({GPU: 1, "memory": format!("{}Mi", 30_000 + index)}));
    for (spec, reason) in [(mistyped, "gated/NodeAffinity"), (too_large, "gated/NodeResources")] {
        for count in [30, 300] {
            let waiter = |index| raw_pod(&format!("p{index}"), 1).spec(spec(index));
            let mut world = with_waiters((0..count).map(waiter));
            assert_eq!(world.pods("p0"), reason);
            assert_eq!(costs_to_others(&mut world), alone, "{count} with {reason}");
        }
    }
}

fn with_terms(pod: Value, hosts: impl Iterator<Item = String>) -> Value {
    let term = |host| json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [host]}]});
    pod.spec(required(hosts.map(term).collect()))
}

fn absent_hosts(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|index| format!("absent-{index}"))
}

#[test]
fn case_24_pods_with_thousands_of_affinity_terms_cost_others_nothing() {
    let alone = costs_to_others(&mut with_waiters(std::iter::empty()));
    let huge = |index| with_terms(raw_pod(&format!("p{index}"), 1), absent_hosts(5000));
    let mut world = with_waiters((0..10).map(huge));
    assert_eq!(world.pods("p0"), "gated/NodeAffinity");
    assert_names(world.why("p0-gpu-0"), &["more than 1000", "Use fewer"]);
    assert_names(&warnings(&world, Hook::MutatePod, &huge(10)), &["5000", "more than 1000"]);
    assert_eq!(costs_to_others(&mut world), alone);
}

#[test]
fn rules_up_to_the_limit_get_a_node_and_an_owner_starts_with_any_number() {
    let hosts = |count: usize| absent_hosts(count - 1).chain(["n1".into()]);
    let mut world = World::new([node("n1", 3), held("a", "n1", 1)]);
    world.create(with_terms(raw_pod("at-limit", 1), hosts(1000)));
    world.create(with_terms(raw_pod("above", 1), hosts(1001)));
    world.create(with_terms(pod("owner", "a"), hosts(5000)));
    assert_eq!(world.pods("at-limit above owner"), "runs@n1 gated/NodeAffinity runs@n1");
}

#[test]
fn a_step_ends_before_a_long_queue_does_and_a_lost_claim_is_served_meanwhile() {
    let mut world = with_waiters(std::iter::empty());
    for index in 0..20 {
        let pod = world.admit(with_terms(raw_pod(&format!("p{index}"), 1), absent_hosts(1000)));
        world.api.create(pod.unwrap());
    }
    world.deliver(Kind::Pod, usize::MAX);
    let first = world.engine.step(world.api.now, usize::MAX);
    assert!(first.is_cut_short && first.writes.len() < 20, "{first:?}");
    assert_eq!(world.engine.next_time(), Some(world.api.now));

    world.api.create(in_phase("Lost", "other/lost", "gone", 1));
    world.deliver(Kind::Claim, usize::MAX);
    let second = world.engine.step(world.api.now, usize::MAX);
    assert_eq!(
        (second.writes[0].purpose, &second.writes[0].key),
        (Purpose::Bind, &key("other/lost"))
    );
}

#[test]
fn a_waiter_starts_when_one_node_comes_to_suit_it() {
    let waiters = [
        raw_pod("labelled", 1).spec(json!({"nodeSelector": zone("x")})),
        raw_pod("large", 1).spec(asking(json!({GPU: 1, "memory": "30Gi"}))),
    ];
    let mut world = with_waiters(waiters.into_iter());
    world.patch(Kind::Node, "n7", json!({"metadata": {"labels": zone("x")}}));
    world.delete(Kind::Pod, "other/large-9");
    assert_eq!(world.pods("labelled large"), "runs@n7 runs@n9");
}

#[test]
fn case_25_a_hand_over_takes_the_same_writes_however_many_wait() {
    let hand_over = |waiting| {
        let mut world = World::new([node("n1", 1), held("a", "n1", 1)]);
        (0..=waiting).for_each(|index| world.create(pod(&format!("p{index}"), "a")));
        let (_, writes) = cost(&mut world, |world| _ = world.api.delete(Kind::Pod, &key("p0")));
        world.settle();
        assert_eq!(world.pods("p1 p2 p3"), "runs@n1 gated/InUse gated/InUse");
        let told = |pod| world.json(Kind::Pod, pod)["status"]["conditions"].to_string();
        assert_names(&told("p2"), &["in use by pod p1"]);
        assert_names(&told("p3"), &["older workloads wait for it"]);
        writes
    };
    assert_eq!(hand_over(30), hand_over(3));
}

#[test]
fn case_26_an_order_larger_than_any_node_is_told_not_to_wait_for_others() {
    let mut world =
        World::new([node("n1", 4), node("n2", 8), held("a", "n2", 8), claim("huge", 16)]);
    world.set_ready("n1", false);
    world.wait(1000);
    assert_eq!(
        (world.claims("huge"), world.earmarks()),
        ("Pending/Capacity".into(), String::new())
    );
    assert_names(world.why("huge"), &["16 units", "largest node", "serves 8", "does not help"]);

    world.store([node("n3", 16).spec(json!({"unschedulable": true}))]);
    assert_names(world.why("huge"), &["cordoned"]);
    world.cordon("n3", false);
    assert_eq!(world.claims("huge"), "Bound@n3");
}

#[test]
fn case_26_a_claim_that_is_too_small_is_not_missing() {
    let mut world = World::new([node("n1", 2)]);
    world.create(pod("p", "a").spec(asking(json!({GPU: 2}))));
    assert_eq!(world.pods("p"), "gated/ClaimMissing");
    world.create(claim("a", 1));
    assert_eq!(world.pods("p"), "gated/ClaimTooSmall");
    world.recount("a", 2);
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_pod_that_is_seen_just_before_its_claim_is_not_told_that_it_is_missing() {
    let mut world = World::new([node("n1", 2)]);
    world.api.create(claim("a", 1));
    let pod = world.admit(pod("p", "a")).unwrap();
    world.api.create(pod);
    world.deliver(Kind::Pod, usize::MAX);
    world.step();
    assert!(world.outbox.is_empty());
    world.settle();
    assert_eq!(world.pods("p"), "runs@n1");
    assert_eq!(world.events.iter().find(|it| it.reason == "ClaimMissing"), None);
}

#[test]
fn case_23_a_resize_loses_its_earmark_when_its_budget_is_spent() {
    let nodes = [node("n1", 2), node("n2", 1)];
    let claims = [held("a", "n1", 1), held("other/b", "n1", 1)];
    let limited = [
        namespace("team").labelled(zone("x")),
        namespace("other"),
        budget("team", zone("x"), json!({"total": 2})),
    ];
    let mut world =
        World::under(without_repacking(), limited.into_iter().chain(nodes).chain(claims));
    world.recount("a", 2);
    world.wait(901);
    assert_eq!((world.claims("a"), world.earmarks()), ("Bound@n1/Capacity".into(), "a@n1".into()));
    world.api.create(claim("elsewhere", 1));
    // With no replan, which would renew the reason by itself.
    cost(&mut world, |_| ());
    assert_eq!(
        (world.claims("a elsewhere"), world.earmarks()),
        ("Bound@n1/Budget Bound@n2".into(), String::new())
    );
}

#[test]
fn case_23_an_order_loses_its_earmark_when_no_node_that_it_selects_can_serve_it() {
    let nodes = [node("n1", 2).labelled(zone("x")), node("n2", 2)];
    let mut world = World::under(
        without_repacking(),
        nodes.into_iter().chain([held("a", "n1", 1), held("b", "n2", 1)]),
    );
    world.create(raw_pod("p", 2).spec(json!({"nodeSelector": zone("x")})));
    world.create(claim("next", 2));
    world.wait(901);
    assert_eq!(world.earmarks(), "p-gpu-0@n1");
    world.patch(Kind::Node, "n1", offering(GPU, 1));
    assert_eq!(world.earmarks(), "next@n2");
}

#[test]
fn an_edit_to_a_class_or_a_budget_costs_the_same_however_many_claims_others_have() {
    let costs = |others: u64| {
        let of_other = |index| held(&format!("other/idle-{index}"), "n0", 1);
        let own = [
            namespace("other"),
            namespace("team").labelled(zone("x")),
            node("n0", others),
            node("n1", 0).with(offering(OTHER_GPU, 1)),
            class("rare", OTHER_GPU),
            held("own", "n1", 1).spec(of_class("rare")),
            budget("b", zone("x"), json!({"total": 5})),
        ];
        let mut world = World::new(own.into_iter().chain((0..others).map(of_other)));
        [
            (Kind::Budget, "b", json!({"limits": {"total": 6}})),
            (Kind::Budget, "b", json!({"namespaceSelector": {"matchLabels": zone("y")}})),
            (Kind::Class, "rare", json!({"maxCount": 2})),
        ]
        .map(|(kind, name, spec)| {
            cost(&mut world, |world| {
                assert!(world.api.patch(kind, &Key::cluster(name), &json!({"spec": spec})))
            })
            .0
        })
    };
    assert_eq!(costs(2), costs(40));
}

#[test]
fn only_an_order_that_had_to_wait_gets_an_event_when_it_is_bound() {
    let mut world = World::new([node("n1", 1), claim("first", 1), claim("second", 1)]);
    world.delete(Kind::Claim, "first");
    let bound = world.events.iter().filter(|event| event.reason == "Bound");
    assert_eq!(Vec::from_iter(bound.map(|it| it.regarding.key.name.as_str())), ["second"]);
}
