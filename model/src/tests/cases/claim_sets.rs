//! Claim sets: their members, both ways of booking, and both topology keys.

use super::*;
use crate::Outcome;

fn racked(name: &str, units: u64, rack: &str) -> Value {
    node(name, units).labelled(json!({"rack": rack}))
}

fn in_one_rack() -> Value {
    json!({"sameTopologyKey": "rack"})
}

fn nodes(count: usize, units: u64) -> Vec<Value> {
    (1..=count).map(|index| node(&format!("n{index}"), units)).collect()
}

#[test]
fn an_order_is_booked_whole_or_not_at_all() {
    let mut world = World::new(nodes(6, 8));
    world.store([claim_set("a", 4, 8), claim_set("b", 4, 8)]);
    assert_eq!(world.members("a"), "Bound@n1 Bound@n2 Bound@n3 Bound@n4");
    assert_eq!(world.members("b"), ["Pending/Capacity"; 4].join(" "));
    assert_eq!(
        (world.set_state("a"), world.set_state("b")),
        ("4/4, 0 used".into(), "0/4, 0 used/Capacity".into())
    );
    assert_eq!((world.free("gpu"), world.warnings("b")), (16, vec!["Capacity"]));

    world.delete(Kind::ClaimSet, "a");
    assert_eq!((world.claims("a-0"), world.set_state("b")), ("gone".into(), "4/4, 0 used".into()));
    assert!(world.holds(Kind::ClaimSet, "b", "Ready"));
}

#[test]
fn members_of_each_queue_on_their_own() {
    let mut world = World::new(nodes(2, 1));
    world.create(claim_set("s", 3, 1).spec(each()));
    assert_eq!(world.members("s"), "Bound@n1 Bound@n2 Pending/Capacity");
    assert_names(world.why_set("s"), &["could never hold more than 2", "room for 3 members"]);
    world.store([node("n3", 1)]);
    assert_eq!(world.set_state("s"), "3/3, 0 used");
}

#[test]
fn a_budget_must_have_room_for_all_members() {
    let mut world =
        World::new(nodes(4, 2).into_iter().chain([budget("b", json!({}), json!({"total": 5}))]));
    assert_names(
        &warnings(&world, Hook::ValidateClaimSet, &claim_set("s", 3, 2)),
        &["GPUBudget b", "6 more"],
    );
    world.create(claim_set("s", 3, 2));
    assert_eq!((world.set_state("s"), world.free("gpu")), ("0/3, 0 used/Budget".into(), 8));
    world.patch(Kind::Budget, "b", json!({"spec": {"limits": {"total": 6}}}));
    assert_eq!(world.set_state("s"), "3/3, 0 used");
}

#[test]
fn a_set_that_can_never_fit_is_told_so() {
    let mut world = World::new([racked("n1", 8, "a"), racked("n2", 8, "a"), racked("n3", 8, "b")]);
    for (set, words) in [
        (claim_set("s", 4, 8), "could never hold more than 3"),
        (claim_set("s", 3, 8).spec(in_one_rack()), "could never hold more than 2"),
        (claim_set("s", 2, 16), "the largest node that it can use serves 8"),
        (
            claim_set("s", 2, 1).spec(json!({"sameTopologyKey": "rakc"})),
            "Only nodes with the label rakc count",
        ),
    ] {
        assert_names(&warnings(&world, Hook::ValidateClaimSet, &set), &[words]);
        world.create(set);
        world.wait(1000);
        assert_names(world.why_set("s"), &[words]);
        assert_eq!((world.earmarks(), world.free("gpu")), (String::new(), 24));
        world.delete(Kind::ClaimSet, "s");
    }
    world.cordon("n3", true);
    world.create(claim_set("s", 3, 8));
    assert_names(world.why_set("s"), &["cordoned"]);
    world.cordon("n3", false);
    assert_eq!(world.set_state("s"), "3/3, 0 used");
}

#[test]
fn more_replicas_are_one_further_order() {
    let mut world = World::new(nodes(3, 1));
    world.create(claim_set("s", 2, 1));
    world.scale("s", 4);
    assert_eq!(world.members("s"), "Bound@n1 Bound@n2 Pending/Capacity Pending/Capacity");
    world.store([node("n4", 1)]);
    assert_eq!(world.set_state("s"), "4/4, 0 used");
}

#[test]
fn fewer_replicas_take_idle_members_first_and_stop_nothing() {
    let mut world = World::new(nodes(3, 1));
    world.create(claim_set("s", 3, 1));
    ["a", "b", "p"].into_iter().for_each(|name| world.create(on_set(bare_pod(name), "s")));
    ["a", "b"].into_iter().for_each(|name| world.delete(Kind::Pod, name));
    world.scale("s", 1);
    assert_eq!(world.claims("s-0 s-1 s-2"), "gone gone Attached@n3");
    world.scale("s", 0);
    assert_eq!((world.pods("p"), world.set_state("s")), ("runs@n3".into(), "1/1, 1 used".into()));
    world.delete(Kind::Pod, "p");
    assert_eq!((world.claims("s-2"), world.free("gpu")), ("gone".into(), 3));
}

#[test]
fn members_follow_the_template() {
    let mut world = World::new([node("n1", 4).labelled(zone("x"))]);
    let first = json!({"nodeSelector": zone("x"), "releaseAfterIdle": "1h", "tolerations": [{"operator": "Exists"}]});
    world.create(claim_set("s", 2, 1).spec(json!({"template": first})));
    let second =
        json!({"count": 2, "nodeSelector": null, "releaseAfterIdle": null, "tolerations": null});
    world.patch(Kind::ClaimSet, "s", json!({"spec": {"template": second}}));
    assert_eq!(world.held("s-0 s-1"), [2, 2]);
    assert_eq!(
        world.json(Kind::Claim, "s-1")["spec"],
        json!({"className": "gpu", "count": 2, "nodeSelector": {}})
    );
}

#[test]
fn a_member_never_replaces_a_tenants_own_claim() {
    let mut world = World::new([node("n1", 4), held("s-1", "n1", 1)]);
    world.create(claim_set("s", 2, 1));
    assert_eq!(world.claims("s-0 s-1"), "Pending/NameTaken Bound@n1");
    assert_names(world.why_set("s"), &["s-1"]);
    world.delete(Kind::Claim, "s-1");
    assert_eq!(world.set_state("s"), "2/2, 0 used");
}

/// Crashes the leader after so many writes. Returns whether the booking had as many.
fn crash_after(world: &mut World, writes: usize) -> bool {
    let mut sent = 0;
    while sent < writes {
        Kind::ALL.iter().for_each(|kind| world.deliver(*kind, usize::MAX));
        world.step();
        let Some(write) = world.outbox.pop() else { break };
        let outcome = world.send(&write);
        world.engine.finish(write.id, outcome, world.api.now);
        sent += 1;
    }
    world.restart();
    sent == writes
}

#[test]
fn a_new_leader_finishes_or_undoes_the_order_after_any_write() {
    let mut half_written = 0;
    for (loses_nodes, writes) in (0..40).flat_map(|writes| [(false, writes), (true, writes)]) {
        let mut world =
            World::under(crate::Rules { protects_nodes: false, ..Default::default() }, nodes(6, 8));
        world.api.create(claim_set("a", 4, 8));
        world.api.create(claim_set("b", 4, 8));
        let was_cut_off = crash_after(&mut world, writes);
        assert!(!was_cut_off || writes < 39, "the booking has more writes");
        let homes: Vec<_> =
            world.api.stored.all_claims().filter_map(|it| it.home.clone()).collect();
        half_written += usize::from((1..4).contains(&homes.len()));
        let free = world
            .api
            .stored
            .nodes
            .values()
            .map(|it| it.name.clone())
            .filter(|it| !homes.contains(it));
        for name in free.take(if loses_nodes { 3 } else { 0 }).collect::<Vec<_>>() {
            world.api.remove(Kind::Node, &crate::objects::Key::cluster(name));
        }
        world.settle();
        let expected =
            if loses_nodes && homes.len() < 4 { "0/4, 0 used/Capacity" } else { "4/4, 0 used" };
        assert_eq!(
            [world.set_state("a"), world.set_state("b")],
            [expected, "0/4, 0 used/Capacity"],
            "after {writes}"
        );
    }
    assert_eq!(half_written, 6);
}

#[test]
fn a_member_that_cannot_be_written_keeps_no_other_booked() {
    let mut world = World::new(nodes(3, 1));
    world.fault = Some(|write| {
        (write.key.name == "s-1" && write.purpose == Purpose::Bind)
            .then(|| Outcome::Refused("no".into()))
    });
    world.create(claim_set("s", 3, 1));
    world.create(on_set(bare_pod("p"), "s"));
    world.wait(45);
    assert_eq!(
        (world.held("s-0 s-1 s-2"), world.pods("p")),
        (vec![0; 3], "gated/WriteRefused".into())
    );
    world.fault = None;
    world.wait(15);
    assert_eq!(world.set_state("s"), "3/3, 1 used");
}

#[test]
fn members_share_a_rack_and_the_smallest_that_will_do() {
    let racks = [("n1", "a"), ("n2", "b"), ("n3", "b"), ("n4", "b"), ("n5", "c"), ("n6", "c")];
    for booking in [json!({}), each()] {
        let mut world = World::new(racks.map(|(name, rack)| racked(name, 8, rack)));
        world.create(claim_set("s", 2, 8).spec(in_one_rack()).spec(booking));
        assert_eq!(world.members("s"), "Bound@n5 Bound@n6");
        assert_eq!(world.json(Kind::ClaimSet, "s")["status"]["topologyValue"], "c");
        world.scale("s", 3);
        assert_eq!(world.claims("s-2"), "Pending/Capacity");
        assert_names(world.why_set("s"), &["rack=c"]);
    }
}

#[test]
fn a_member_whose_node_dies_is_replaced_within_its_rack() {
    let mut world = World::new([racked("n1", 8, "a"), racked("n2", 8, "a")]);
    world.create(claim_set("s", 2, 8).spec(in_one_rack()));
    world.store([racked("n3", 8, "b")]);
    world.set_ready("n1", false);
    world.wait(GRACE);
    assert_eq!(
        (world.members("s"), world.set_state("s")),
        ("Lost@n1/Capacity Bound@n2".into(), "1/2, 0 used/Capacity".into())
    );
    world.store([racked("n4", 8, "a")]);
    assert_eq!(world.members("s"), "Bound@n4 Bound@n2");
}

#[test]
fn a_set_whose_whole_rack_dies_goes_to_one_that_can_hold_it() {
    let mut world = World::new([racked("n1", 8, "a"), racked("n2", 8, "a")]);
    world.create(claim_set("s", 2, 8).spec(in_one_rack()));
    world.store([racked("n3", 8, "b")]);
    ["n1", "n2"].into_iter().for_each(|node| world.set_ready(node, false));
    world.wait(GRACE);
    assert_eq!(world.set_state("s"), "0/2, 0 used/Capacity");
    world.store([racked("n4", 8, "c"), racked("n5", 8, "c")]);
    assert_eq!((world.set_state("s"), world.free("gpu")), ("2/2, 0 used".into(), 8));
    assert_eq!(world.json(Kind::ClaimSet, "s")["status"]["topologyValue"], "c");
}

#[test]
fn a_cordon_a_repack_and_a_start_keep_a_member_in_its_rack() {
    let mut world = World::new([racked("n1", 2, "a"), racked("n2", 1, "a")]);
    world.create(claim_set("s", 2, 1).spec(in_one_rack()));
    world.store([racked("n3", 1, "b").labelled(zone("x"))]);
    let before = world.members("s");
    world.create(claim("large", 2));
    world.create(pod("p", "s-0").spec(json!({"nodeSelector": zone("x")})));
    assert_eq!(
        (world.claims("large"), world.pods("p")),
        ("Pending/Capacity".into(), "gated/NodeAffinity".into())
    );
    world.delete(Kind::Pod, "p");
    world.cordon("n1", true);
    assert_eq!(world.members("s"), before.replace("n1", "n1/Cordoned"));
}

#[test]
fn members_spread_as_evenly_as_they_fit() {
    for booking in [json!({}), each()] {
        let mut world = World::new([
            racked("n1", 8, "a"),
            racked("n2", 8, "a"),
            racked("n3", 8, "b"),
            racked("n4", 1, "c"),
        ]);
        world.create(claim_set("s", 7, 1).spec(json!({"spreadTopologyKey": "rack"})).spec(booking));
        let on = |node| world.members("s").matches(node).count();
        assert_eq!([on("n1") + on("n2"), on("n3"), on("n4")], [3, 3, 1]);
    }
}

#[test]
fn a_repack_leaves_a_set_no_less_evenly_spread() {
    let spread = json!({"spreadTopologyKey": "kubernetes.io/hostname"});
    let mut world = World::new(nodes(2, 2));
    world.create(claim_set("s", 2, 1).spec(spread));
    world.create(claim("large", 2));
    assert_eq!(world.claims("s-0 s-1 large"), "Bound@n1 Bound@n2 Pending/Capacity");
    world.store([node("n3", 1)]);
    assert_eq!(world.claims("s-0 s-1 large"), "Bound@n1 Bound@n3 Bound@n2");
}

#[test]
fn a_set_that_starves_is_earmarked_as_a_whole_within_its_budget() {
    let mut world =
        World::new(nodes(3, 2).into_iter().chain([budget("b", json!({}), json!({"total": 100}))]));
    (0..6).for_each(|index| world.create(raw_pod(&format!("p{index}"), 1)));
    world.create(claim_set("s", 2, 2));
    world.wait(901);
    assert_eq!(world.earmarks(), "s-0@n1 s-1@n2");
    world.create(raw_pod("small", 1));
    ["p0", "p1", "p2"].into_iter().for_each(|pod| world.delete(Kind::Pod, pod));
    assert_eq!((world.pods("small"), world.free("gpu")), ("gated/Capacity".into(), 3));

    world.patch(Kind::Budget, "b", json!({"spec": {"limits": {"total": 6}}}));
    assert_eq!(
        (world.earmarks(), world.set_state("s")),
        (String::new(), "0/2, 0 used/Budget".into())
    );
    world.delete(Kind::Pod, "small");
    world.patch(Kind::Budget, "b", json!({"spec": {"limits": {"total": 100}}}));
    world.delete(Kind::Pod, "p3");
    assert_eq!((world.members("s"), world.earmarks()), ("Bound@n1 Bound@n2".into(), String::new()));
}

#[test]
fn a_starving_set_gets_the_first_nodes_that_come_free_whichever_it_had_earmarked() {
    let mut world = World::new(nodes(4, 2));
    (1..=4).for_each(|index| world.create(raw_pod(&format!("on-n{index}"), 2)));
    world.create(claim_set("s", 2, 2));
    world.create(claim("small", 1));
    world.wait(901);
    assert_eq!(world.earmarks(), "s-0@n1 s-1@n2");
    world.delete(Kind::Pod, "on-n3");
    assert_eq!(
        (world.earmarks(), world.claims("small")),
        ("s-0@n1 s-1@n3".into(), "Pending/Capacity".into())
    );
    world.delete(Kind::Pod, "on-n4");
    assert_eq!(
        (world.members("s"), world.claims("small")),
        ("Bound@n3 Bound@n4".into(), "Pending/Capacity".into())
    );
}

#[test]
fn idle_claims_are_moved_off_the_nodes_of_a_starving_set() {
    let small = [node("n3", 1), node("n4", 1), held("a", "n1", 1), held("b", "n2", 1)];
    let mut world = World::new(nodes(2, 2).into_iter().chain(small));
    world.create(claim_set("s", 2, 2));
    world.wait(901);
    assert_eq!(world.claims("s-0 s-1 a b"), "Bound@n1 Bound@n2 Bound@n3 Bound@n4");
}

#[test]
fn an_expired_set_queues_again_as_one_order() {
    let mut world = World::new(nodes(2, 1));
    let expiry = |time: &str| json!({"spec": {"template": {"expiresAt": time}}});
    world.create(claim_set("s", 2, 1).with(expiry("2020-01-01T00:00:00Z")));
    assert_eq!(world.members("s"), "Released Released");
    assert_names(&world.admit(on_set(bare_pod("p"), "s")).unwrap_err(), &["has expired"]);
    world.create(claim("other", 1));
    world.patch(Kind::ClaimSet, "s", expiry("2040-01-01T00:00:00Z"));
    assert_eq!(world.set_state("s"), "0/2, 0 used/Capacity");
    world.delete(Kind::Claim, "other");
    assert_eq!(world.set_state("s"), "2/2, 0 used");
}

#[test]
fn released_members_come_back_for_a_new_workload() {
    for (booking, expected) in [(json!({}), "3/3, 1 used"), (each(), "1/3, 1 used")] {
        let mut world = World::new(nodes(3, 1));
        world.create(
            claim_set("s", 3, 1)
                .spec(booking)
                .spec(json!({"template": {"releaseAfterIdle": "1m"}})),
        );
        world.wait(61);
        assert_eq!(world.free("gpu"), 3);
        world.create(on_set(bare_pod("p"), "s"));
        assert_eq!(
            (world.set_state("s"), world.claims("p-gpu-0")),
            (expected.into(), "gone".into())
        );
    }
}

#[test]
fn the_only_member_leaves_the_rack_of_a_node_that_has_become_too_small() {
    let set = claim_set("s", 2, 2).spec(each()).spec(in_one_rack());
    let mut world = World::new([racked("n1", 2, "a"), set]);
    world.store([racked("n1", 1, "a"), racked("n2", 2, "b")]);
    world.create(pod("p", "s-0"));
    assert_eq!(world.pods("p"), "runs@n2");
}
