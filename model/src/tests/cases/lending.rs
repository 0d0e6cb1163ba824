//! Lending, taking back, and `onExpiry: Stop`.

use gpuclaim_api::conditions::WaitReason;
use serde_json::{Value, json};

use super::{assert_names, dra, routed, warnings};
use crate::admit::Hook;
use crate::objects::Kind;
use crate::rules::{Rules, WhenNotReady};
use crate::tests::world::devices::{card, slice, tainted};
use crate::tests::world::objects::*;
use crate::tests::world::{GRACE, World};
use crate::{Outcome, Purpose};

fn lender(name: &str, count: u64) -> Value {
    claim(name, count).spec(lend())
}

fn borrower(name: &str, units: u64) -> Value {
    borrowing(pod(name, &units.to_string()))
}

/// With pods pinned at the gate, and with our scheduler.
fn both_ways(objects: &[Value]) -> [World; 2] {
    [World::new(objects.to_vec()), routed(objects.to_vec())]
}

/// Those, and through DRA, each with one node.
fn all_ways(units: u64) -> [World; 3] {
    let [pinned, routed] = both_ways(&[node("n1", units)]);
    [pinned, routed, dra(&[("n1", units)])]
}

fn count(world: &World, claim: &str, field: &str) -> Option<u64> {
    world.json(Kind::Claim, claim)["status"][field].as_u64()
}

fn finish_stopping(world: &mut World) {
    world.are_kubelets_slow = false;
    world.settle();
}

#[test]
fn only_a_borrower_gets_lent_units_and_they_count_once() {
    for mut world in all_ways(2) {
        world.store([lender("a", 2)]);
        world.create(pod("rival", "1"));
        world.create(borrower("b", 1));
        assert_eq!(world.pods("b"), "runs@n1");
        assert!(world.pods("rival").ends_with("/Capacity"));
        assert_eq!(
            (count(&world, "a", "lentCount"), count(&world, "b-gpu-0", "borrowedCount")),
            (Some(1), Some(1))
        );
        let census = world.engine.ledger().census();
        assert_eq!(
            (census.classes["gpu"].bound, census.lent.values().sum::<u64>(), world.free("gpu")),
            (2, 1, 0)
        );
        let units = world.engine.ledger().usage()[0].units;
        assert_eq!((units.in_use, units.idle, units.lent), (0, 1, 1));
    }
}

#[test]
fn a_claim_that_keeps_its_units_lends_none() {
    for mut world in all_ways(1) {
        world.store([claim("a", 1)]);
        world.create(borrower("b", 1));
        assert!(world.pods("b").ends_with("/Capacity"));
        world.patch(Kind::Class, "gpu", json!({"spec": {"defaultWhenIdle": "Lend"}}));
        assert_eq!(world.pods("b"), "runs@n1");
    }
}

#[test]
fn free_units_come_first_and_a_borrower_on_those_is_never_stopped() {
    for mut world in both_ways(&[node("n1", 1), node("n2", 1), held("a", "n2", 1).spec(lend())]) {
        world.create(borrower("b", 1));
        world.create(pod("owner", "a"));
        assert_eq!(world.pods("b owner"), "runs@n1 runs@n2");
    }
    for mut world in all_ways(3) {
        world.store([lender("a", 2)]);
        world.create(borrower("b", 2));
        assert_eq!(count(&world, "b-gpu-0", "borrowedCount"), Some(1));
    }
}

#[test]
fn the_owner_waits_until_the_borrower_has_ended_and_no_other_slips_in() {
    for mut world in all_ways(1) {
        world.store([lender("a", 1)]);
        let cards = world.devices("a");
        world.create(borrower("b", 1).spec(json!({"terminationGracePeriodSeconds": 3600})));
        world.create(borrower("next", 1));
        world.are_kubelets_slow = true;
        world.create(vm("owner", "a"));
        assert_eq!(world.pods("b owner"), "runs@n1 gated/Reclaiming");
        assert_eq!(world.claims("a"), "Attached@n1/Reclaiming");
        assert_eq!(world.json(Kind::Pod, "b")["metadata"]["deletionGracePeriodSeconds"], 30);
        assert!(world.holds(Kind::Pod, "b", "DisruptionTarget"));
        assert_eq!(world.warnings("b"), ["Reclaimed"]);

        world.restart();
        finish_stopping(&mut world);
        assert_eq!(world.pods("b owner"), "none runs@n1");
        assert!(world.pods("next").ends_with("/Capacity"));
        assert_eq!(world.devices("a"), cards);

        world.delete(Kind::Vmi, "owner");
        assert_eq!(world.pods("owner"), "runs@n1");
        assert!(world.pods("next").ends_with("/Capacity"));
        world.run_strategy("owner", "Halted");
        world.wait(6);
        assert_eq!(world.pods("next"), "runs@n1");
    }
}

#[test]
fn a_borrower_keeps_a_shorter_grace_and_one_that_is_ending_loses_a_longer() {
    let mut world = World::new([node("n1", 2), lender("a", 2)]);
    world.create(borrower("quick", 1).spec(json!({"terminationGracePeriodSeconds": 5})));
    world.create(borrower("slow", 1).spec(json!({"terminationGracePeriodSeconds": 3600})));
    world.patch(Kind::Class, "gpu", json!({"spec": {"reclaimGrace": "10s"}}));
    world.are_kubelets_slow = true;
    world.delete(Kind::Pod, "slow");
    world.create(pod("owner", "a"));
    let grace =
        |name| world.json(Kind::Pod, name)["metadata"]["deletionGracePeriodSeconds"].clone();
    assert_eq!([grace("quick"), grace("slow")], [5, 10]);
}

#[test]
fn the_fewest_go_and_of_those_the_lowest_priority_and_then_the_newest() {
    let left = |borrowers: &[(&str, u64, i32)], owner: u64| {
        let total: u64 = borrowers.iter().map(|it| it.1).sum();
        let mut world =
            World::new([node("n1", total), lender("a", owner), lender("other", total - owner)]);
        for (name, units, priority) in borrowers {
            world.create(borrower(name, *units).spec(json!({"priority": priority})));
        }
        world.create(pod("owner", "a"));
        assert_eq!(world.pods("owner"), "runs@n1");
        Vec::from_iter(borrowers.iter().map(|it| it.0).filter(|it| world.pod(it).is_some()))
            .join(" ")
    };
    assert_eq!(left(&[("old", 1, 0), ("new", 1, 0)], 1), "old");
    assert_eq!(left(&[("low", 1, 0), ("high", 1, 9)], 1), "high");
    assert_eq!(left(&[("large", 2, 9), ("x", 1, 0), ("y", 1, 0)], 2), "x y");
}

#[test]
fn nobody_is_stopped_while_other_units_on_the_node_will_do() {
    let mut world =
        World::new([node("n1", 3), lender("a", 1), lender("other", 1), claim("gap", 1)]);
    world.create(borrower("b", 1));
    world.create(pod("first", "a"));
    assert_eq!(count(&world, "other", "lentCount"), Some(1));
    world.delete(Kind::Claim, "gap");
    world.create(pod("second", "other"));
    assert_eq!(world.pods("b first second"), "runs@n1 runs@n1 runs@n1");
    assert_eq!(count(&world, "b-gpu-0", "borrowedCount"), None);
}

#[test]
fn an_owner_that_lends_nothing_does_not_wait_for_anothers_borrower() {
    for mut world in all_ways(2) {
        world.store([lender("a", 1), claim("kept", 1)]);
        world.create(borrower("b", 1));
        world.are_kubelets_slow = true;
        world.create(pod("lender", "a"));
        world.create(pod("keeper", "kept"));
        assert_eq!(world.pods("lender keeper"), "gated/Reclaiming runs@n1");
    }
}

/// The first waits for two borrowers, and a little later the second for one.
fn two_lenders_wait(mut world: World) -> World {
    world.store([lender("z", 2), lender("a", 1)]);
    for name in ["b1", "b2", "b3"] {
        world.create(borrower(name, 1));
        world.wait(1);
    }
    world.are_kubelets_slow = true;
    world.create(pod("first", "z"));
    world.wait(5);
    world.create(pod("second", "a"));
    world
}

fn end_borrower(world: &mut World, name: &str) {
    assert!(world.pod(name).unwrap().meta.is_deleting);
    world.api.remove(Kind::Pod, &key(name));
    world.settle();
}

fn running(world: &World) -> [bool; 2] {
    ["first", "second"].map(|name| world.pods(name) == "runs@n1")
}

#[test]
fn a_lender_does_not_take_the_units_that_come_back_for_an_earlier_one() {
    for mut world in both_ways(&[node("n1", 3)]).map(two_lenders_wait) {
        for (borrower, expected) in
            [("b3", [false, false]), ("b2", [true, false]), ("b1", [true, true])]
        {
            end_borrower(&mut world, borrower);
            assert_eq!(running(&world), expected, "after {borrower}");
        }
    }
}

#[test]
fn a_lender_whose_borrower_is_overdue_holds_up_no_other() {
    for mut world in both_ways(&[node("n1", 3)]).map(two_lenders_wait) {
        end_borrower(&mut world, "b1");
        assert_eq!(running(&world), [false, false]);
        world.wait(29);
        assert_eq!(running(&world), [false, true]);
    }
}

#[test]
fn borrowers_become_holders_when_their_lender_goes_shrinks_or_expires() {
    let edits =
        [None, Some(json!({"count": 1})), Some(json!({"expiresAt": "2000-01-01T00:00:00Z"}))];
    for edit in edits {
        for mut world in all_ways(2) {
            world.store([lender("a", 2)]);
            world.create(borrower("b", 2));
            world.create(pod("rival", "1"));
            match &edit {
                Some(spec) => world.patch(Kind::Claim, "a", json!({"spec": spec})),
                None => world.delete(Kind::Claim, "a"),
            }
            assert_eq!(world.pods("b"), "runs@n1");
            assert!(world.pods("rival").ends_with("/Capacity"));
            assert_eq!(count(&world, "b-gpu-0", "borrowedCount"), count(&world, "a", "heldCount"));
        }
    }
}

#[test]
fn a_claim_that_stops_lending_gets_its_units_back() {
    for mut world in all_ways(1) {
        world.store([lender("a", 1)]);
        world.create(borrower("b", 1));
        world.patch(Kind::Claim, "a", json!({"spec": {"whenIdle": "Keep"}}));
        assert_eq!((world.pods("b"), count(&world, "a", "lentCount")), ("none".into(), None));
    }
}

#[test]
fn a_borrowing_vm_is_shut_down_through_its_vmi_and_queues_again() {
    for mut world in all_ways(1) {
        world.store([lender("a", 1)]);
        world.create(borrowing(vm("b", "1")));
        assert_eq!(world.pods("b"), "runs@n1");
        world.create(pod("owner", "a"));
        assert_eq!(world.pods("owner"), "runs@n1");
        assert!(world.pods("b").ends_with("/Capacity"));
        assert!(
            world.events.iter().any(|it| it.regarding.kind == Kind::Vm && it.reason == "Reclaimed")
        );
    }
}

#[test]
fn a_borrower_counts_against_its_own_budget() {
    let mut world =
        World::new([node("n1", 2), namespace("tenant-a"), tenant("a", total(1)), lender("a", 2)]);
    world.create(borrowing(raw_pod("tenant-a/b", 1)));
    world.create(borrowing(raw_pod("tenant-a/c", 1)));
    assert_eq!(world.pods("tenant-a/b tenant-a/c"), "runs@n1 gated/Budget");
}

#[test]
fn a_borrower_that_has_the_owners_memory_goes_though_the_gpus_would_do() {
    for mut world in both_ways(&[node("n1", 2), lender("a", 1), lender("other", 1)]) {
        let large = asking(json!({"memory": "40Gi"}));
        world.create(borrower("b", 1).spec(large.clone()));
        world.create(pod("owner", "a").spec(large));
        assert_eq!(world.pods("b owner"), "none runs@n1");
    }
}

#[test]
fn a_lent_claim_does_not_move() {
    let mut world = World::new([node("n1", 1), lender("a", 1)]);
    world.create(borrower("b", 1));
    world.store([node("n2", 1)]);
    world.cordon("n1", true);
    assert_names(world.why("a"), &["lends its units"]);
    world.delete(Kind::Pod, "b");
    assert_eq!(world.claims("a"), "Bound@n2");
}

#[test]
fn a_borrower_on_a_failed_node_is_stopped_so_that_its_lender_can_return() {
    for mut world in all_ways(1) {
        world.store([lender("a", 1)]);
        world.create(borrower("b", 1));
        world.set_ready("n1", false);
        world.wait(GRACE);
        world.set_ready("n1", true);
        assert_eq!((world.pods("b"), world.claims("a")), ("none".into(), "Bound@n1".into()));
    }
}

#[test]
fn a_borrower_that_cannot_be_deleted_is_passed_over_if_another_will_do() {
    let mut world =
        World::new([node("n1", 2), namespace("stuck"), lender("a", 1), lender("other", 1)]);
    world.create(borrower("b", 1));
    world.create(borrower("stuck/b", 1));
    world.fault =
        Some(|write| (write.key.namespace == "stuck").then(|| Outcome::Refused("no".into())));
    world.create(pod("owner", "a"));
    assert_eq!(world.pods("b stuck/b owner"), "none runs@n1 runs@n1");
}

#[test]
fn a_refused_condition_does_not_keep_a_borrower_running() {
    let mut world = World::new([node("n1", 1), lender("a", 1)]);
    world.create(borrower("b", 1));
    world.fault =
        Some(|write| (write.purpose == Purpose::Disrupt).then(|| Outcome::Refused("no".into())));
    world.create(pod("owner", "a"));
    assert_eq!(world.pods("b owner"), "none runs@n1");
}

#[test]
fn under_deny_no_launcher_comes_until_the_borrower_has_ended() {
    let rules = Rules { when_not_ready: WhenNotReady::Deny, ..Rules::default() };
    let mut world = World::under(rules, [node("n1", 1), lender("a", 1)]);
    world.create(borrower("b", 1));
    world.are_kubelets_slow = true;
    world.create(vm("owner", "a"));
    assert_eq!(
        (world.pods("owner"), world.claims("a")),
        ("none".into(), format!("Attached@n1/{}", WaitReason::Reclaiming))
    );
    finish_stopping(&mut world);
    assert_eq!(world.pods("owner"), "runs@n1");
}

#[test]
fn a_pod_takes_the_member_of_its_set_that_is_not_lent() {
    let set = claim_set("s", 2, 1).spec(json!({"template": lend()}));
    for mut world in both_ways(&[node("n1", 1), node("n2", 1), set]) {
        world.create(borrower("b", 1));
        world.create(on_set(bare_pod("p"), "s"));
        assert!(world.pods("b").starts_with("runs"));
        world.create(on_set(bare_pod("q"), "s"));
        assert_eq!((world.pods("b"), world.set_state("s")), ("none".into(), "2/2, 2 used".into()));
    }
}

#[test]
fn lent_dra_devices_stay_fenced_and_return_to_their_owner() {
    let mut world = dra(&[("n1", 2)]);
    world.store([lender("a", 2)]);
    world.create(borrower("b", 1));
    assert_eq!(
        (world.devices_of_pod("b"), world.allocated()),
        ("n1/gpu-0".into(), "n1/gpu-0 n1/gpu-1".into())
    );
    assert!(["gpu-0", "gpu-1"].iter().all(|card| world.rival_takes(card, "n1", card).is_err()));
    world.api.delete(Kind::Pod, &key("b"));
    world.run_until_quiet(|world, write| {
        let outcome = world.send(write);
        assert_eq!(world.fenced("n1"), "gpu-0 gpu-1");
        outcome
    });
    world.check_devices_at_rest().unwrap();
    world.create(pod("owner", "a"));
    assert_eq!(world.devices_of_pod("owner"), "n1/gpu-0 n1/gpu-1");
}

#[test]
fn a_lender_that_shrinks_leaves_the_lent_card_to_its_borrower() {
    let mut world = dra(&[("n1", 3)]);
    world.store([lender("a", 3)]);
    world.create(borrower("b", 1));
    world.recount("a", 1);
    world.create(pod("owner", "a"));
    assert_eq!([world.pods("owner"), world.pods("b")], ["runs@n1"; 2]);
    assert_eq!(
        [world.devices_of_pod("owner"), world.devices_of_pod("b")],
        ["n1/gpu-1", "n1/gpu-0"]
    );
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_lost_lender_allocates_the_card_that_its_borrower_has_left() {
    let mut world = dra(&[("n1", 3)]);
    world.store([lender("a", 2)]);
    world.rival_takes("x", "n1", "gpu-2").unwrap();
    world.create(borrower("b", 1));
    world.store([slice("n1", [card(0), tainted(card(1)), card(2)])]);
    world.wait(GRACE);
    assert_eq!((world.claims("a"), world.pods("b")), ("Lost@n1/Capacity".into(), "none".into()));
    assert_eq!(world.allocated(), "n1/gpu-0 n1/gpu-1 n1/gpu-2");
    world.check_devices_at_rest().unwrap();
    world.store([slice("n1", (0..3).map(card))]);
    world.create(pod("owner", "a"));
    assert_eq!(world.devices_of_pod("owner"), "n1/gpu-0 n1/gpu-1");
}

#[test]
fn a_workload_that_cannot_borrow_is_told_so() {
    let world = World::new([node("n1", 2), claim("a", 1)]);
    assert_names(
        &warnings(&world, Hook::MutatePod, &borrowing(pod("p", "a"))),
        &["borrow has no effect"],
    );
    assert_eq!(warnings(&world, Hook::MutatePod, &borrower("p", 1)), "");
}

#[test]
fn on_expiry_stop_ends_the_consumer_and_its_vm_waits_until_the_claim_is_extended() {
    for (order, machine) in
        [(claim("a", 1), vm("v", "a")), (claim("a", 1).spec(for_vm("v")), raw_vm("v", 1))]
    {
        for mut world in both_ways(&[node("n1", 2)]) {
            let in_seconds = |world: &World, seconds| json!({"expiresAt": world.api.stamp() + std::time::Duration::from_secs(seconds)});
            world.store([
                order.clone().spec(json!({"onExpiry": "Stop"})).spec(in_seconds(&world, 100)),
                machine.clone(),
            ]);
            world.wait(80);
            assert_eq!(
                (world.pods("v"), world.warnings("a")),
                ("runs@n1".into(), vec!["Expiring"])
            );
            world.wait(30);
            assert_eq!(world.claims("a"), "Released");
            assert!(!world.pods("v").starts_with("runs"), "{}", world.sketch());
            world.patch(Kind::Claim, "a", json!({"spec": in_seconds(&world, 1000)}));
            assert_eq!(
                (world.pods("v"), world.claims("a")),
                ("runs@n1".into(), "Attached@n1".into())
            );
        }
    }
}

#[test]
fn a_borrower_of_a_lower_priority_leaves_free_units_to_a_starving_claim() {
    for mut world in both_ways(&[node("n1", 2)]) {
        world.create(pod("p", "2"));
        world.store([claim("large", 2)]);
        world.wait(1000);
        world.store([node("n2", 1)]);
        world.create(borrower("low", 1).spec(json!({"priority": -1})));
        assert!(world.pods("low").ends_with("/Capacity"), "{}", world.sketch());

        // It may still borrow.
        world.store([lender("a", 1)]);
        assert_eq!(world.pods("low"), "runs@n2");
        world.store([node("n3", 1), node("n4", 1)]);
        world.create(borrower("next", 1).spec(json!({"priority": -1})));
        world.create(borrower("equal", 1));
        assert!(
            world.pods("equal").starts_with("runs") && world.pods("next").ends_with("/Capacity")
        );
        world.delete(Kind::Claim, "large");
        assert!(world.pods("next").starts_with("runs"), "{}", world.sketch());
    }
}

#[test]
fn a_booking_that_begins_as_a_loan_takes_no_earmarked_unit() {
    for mut world in both_ways(&[node("n1", 2), lender("a", 1), claim("large", 2)]) {
        world.wait(1000);
        world.create(borrower("b", 1));
        assert_eq!(
            (world.pods("b"), count(&world, "b-gpu-0", "borrowedCount")),
            ("runs@n1".into(), Some(1))
        );
    }
}

#[test]
fn an_extension_that_the_watch_does_not_show_yet_prevents_the_stop() {
    let mut world = World::new([node("n1", 1)]);
    let in_seconds = |world: &World, seconds| json!({"expiresAt": world.api.stamp() + std::time::Duration::from_secs(seconds)});
    world.store([claim("a", 1).spec(json!({"onExpiry": "Stop"})).spec(in_seconds(&world, 100))]);
    world.create(pod("p", "a"));
    world.wait(80);
    world.api.patch(Kind::Claim, &key("a"), &json!({"spec": in_seconds(&world, 1000)}));
    world.api.now += std::time::Duration::from_secs(30);
    world.step();
    let writes = std::mem::take(&mut world.outbox);
    let outcomes = Vec::from_iter(writes.iter().map(|it| (it.purpose, world.send(it))));
    assert_eq!(outcomes, [(Purpose::Disrupt, Outcome::Withheld)]);
}
