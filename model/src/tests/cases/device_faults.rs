//! DRA devices that fail, vanish or change their names, and ResourceClaims that go.

use super::*;
use crate::Outcome;

/// The card of one slot, under the name of another.
fn renamed(slot: u64, name: u64) -> Value {
    card(slot).with(json!({"name": format!("gpu-{name}")}))
}

#[test]
fn a_start_waits_for_a_faulty_card_through_the_grace_and_then_gets_another() {
    for (devices, words) in [
        (vec![tainted(card(0)), card(1), card(2)], "is tainted"),
        (vec![card(1), card(2)], "no longer published"),
    ] {
        let mut world = dra(&[("n1", 3)]);
        world.create(claim("a", 2));
        world.store([slice("n1", devices)]);
        world.create(vm("v", "a"));
        assert_eq!(
            (world.pods("v"), world.devices("a")),
            ("gated/DevicesUnavailable".into(), "gpu-0 gpu-1".into())
        );
        assert_names(world.why("a"), &["gpu-0", words]);
        world.wait(GRACE);
        assert_eq!(
            (world.pods("v"), world.devices_of_pod("v")),
            ("runs@n1".into(), "n1/gpu-1 n1/gpu-2".into())
        );
        assert!(world.warnings("a").contains(&"DevicesReplaced"));
    }
}

#[test]
fn a_driver_that_restarts_within_the_grace_changes_nothing() {
    let mut world = dra(&[("n1", 2), ("n2", 4)]);
    world.create(claim("a", 2));
    let version = world.json(Kind::ResourceClaim, "gpuclaim-a").clone();
    world.delete(Kind::Slice, "n1");
    world.wait(GRACE - 10);
    world.store([slice("n1", [card(0), card(1)])]);
    world.wait(GRACE);
    assert_eq!(
        (world.claims("a"), world.json(Kind::ResourceClaim, "gpuclaim-a")),
        ("Bound@n1".into(), &version)
    );
}

#[test]
fn the_claim_whose_card_has_failed_moves_or_is_lost_and_the_others_stay() {
    let mut world = dra(&[("n1", 2)]);
    world.store([claim("old", 1), claim("new", 1)]);
    world.store([slice("n1", [card(1)])]);
    world.wait(GRACE);
    assert_eq!(world.claims("old new"), "Lost@n1/Capacity Bound@n1");
    world.store(dra_node("n2", 1));
    assert_eq!(
        (world.claims("old"), world.allocated()),
        ("Bound@n2".into(), "n1/gpu-1 n2/gpu-0".into())
    );
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_card_in_use_is_replaced_only_when_its_pod_has_ended() {
    let mut world = dra(&[("n1", 2)]);
    world.create(claim("a", 1));
    world.create(pod("p", "a"));
    world.store([slice("n1", [tainted(card(0)), card(1)])]);
    world.wait(GRACE);
    assert_eq!(world.devices_of_pod("p"), "n1/gpu-0");
    world.delete(Kind::Pod, "p");
    assert_eq!((world.devices("a"), world.allocated()), ("gpu-1".into(), "n1/gpu-1".into()));
}

#[test]
fn lost_claims_keep_their_cards_for_the_return_of_their_node() {
    let mut world = dra(&[("n1", 2)]);
    world.store([claim("idle", 1), claim("used", 1)]);
    world.create(vm("v", "used"));
    world.set_ready("n1", false);
    world.delete(Kind::Slice, "n1");
    world.wait(GRACE);
    assert_eq!(
        (world.claims("idle used"), world.fenced("n1")),
        ("Lost@n1/Capacity Lost@n1/Capacity".into(), "gpu-0 gpu-1".into())
    );
    world.set_ready("n1", true);
    world.store([slice("n1", [card(0), card(1)])]);
    assert_eq!(
        (world.claims("idle used"), world.devices("idle")),
        ("Bound@n1 Attached@n1".into(), "gpu-0".into())
    );
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_deployments_claim_leaves_the_pod_that_hangs_on_a_dead_node() {
    let mut world = dra(&[("n1", 1), ("n2", 2)]);
    let replica = |name| pod(name, "a").with(owned_by("ReplicaSet", "r", "r"));
    world.create(claim("a", 1));
    world.create(replica("old"));
    world.set_ready("n1", false);
    world.wait(GRACE);
    world.delete(Kind::Pod, "old");
    world.create(replica("new"));
    assert_eq!(
        (world.pods("new"), world.devices_of_pod("new")),
        ("runs@n2".into(), "n2/gpu-0".into())
    );
}

#[test]
fn claims_follow_their_cards_when_the_names_are_swapped() {
    let mut world = dra(&[("n1", 2)]);
    world.store([claim("a", 1), claim("b", 1)]);
    world.store([slice("n1", [renamed(1, 0), renamed(0, 1), card(2)]), claim("c", 1)]);
    assert_eq!(["a", "b", "c"].map(|name| world.devices(name)), ["gpu-1", "gpu-0", "gpu-2"]);
    assert_eq!(world.warnings("a"), [""; 0]);
    world.check_devices_at_rest().unwrap();
}

#[test]
fn if_a_rival_has_the_renamed_card_the_claim_keeps_its_count_and_says_so() {
    let mut world = dra(&[("n1", 2)]);
    world.create(claim("a", 1));
    world.rival_takes("rival", "n1", "gpu-1").unwrap();
    world.store([slice("n1", [renamed(1, 0), renamed(0, 1)])]);
    assert_eq!(world.json(Kind::Claim, "a")["status"]["devices"][0]["uuid"], "GPU-1");
    assert_eq!(world.warnings("a"), ["DevicesReplaced"]);
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_resource_claim_or_a_fence_that_is_gone_is_made_again() {
    let mut world = dra(&[("n1", 2)]);
    world.create(claim("a", 1));
    world.delete(Kind::ResourceClaim, "gpuclaim-a");
    world.delete(Kind::Inventory, "n1");
    assert_eq!((world.allocated(), world.fenced("n1")), ("n1/gpu-0".into(), "gpu-0".into()));
}

#[test]
fn an_order_whose_resource_claims_name_is_taken_waits_for_that_to_go() {
    let mut world = dra(&[("n1", 1)]);
    world.store([namespaced("ResourceClaim", "gpuclaim-a", json!({})), claim("a", 1)]);
    assert_eq!(
        (world.claims("a"), world.fenced("n1")),
        ("Pending/DevicesUnavailable".into(), String::new())
    );
    assert_names(world.why("a"), &["ResourceClaim gpuclaim-a"]);
    world.delete(Kind::ResourceClaim, "gpuclaim-a");
    assert_eq!(world.claims("a"), "Bound@n1");
}

#[test]
fn the_devices_of_a_claim_that_is_forced_away_stay_taken_until_its_pod_has_ended() {
    let mut world = dra(&[("n1", 1)]);
    world.create(claim("a", 1));
    world.create(pod("p", "a"));
    world.api.remove(Kind::Claim, &key("a"));
    world.create(claim("b", 1));
    assert_eq!(
        (world.claims("b"), world.devices_of_pod("p")),
        ("Pending/Capacity".into(), "n1/gpu-0".into())
    );
    world.delete(Kind::Pod, "p");
    assert_eq!(world.claims("b"), "Bound@n1");
}

#[test]
fn an_overlap_is_reported_and_ours_is_allocated_anew_when_it_ends() {
    let mut world = dra(&[("n1", 1)]);
    let unseen = world.admit_rival("rival", "n1", "gpu-0").unwrap();
    world.create(claim("a", 1));
    world.allows_overlap = true;
    world.force(&unseen);
    world.settle();
    assert!(world.holds(Kind::Class, "gpu", "Unguarded"));

    world.api.remove(Kind::ResourceClaim, &key("rival"));
    let mut purposes = Vec::new();
    world.run_until_quiet(|world, write| {
        purposes.extend((write.kind == Kind::ResourceClaim).then_some(write.purpose));
        world.send(write)
    });
    assert_eq!(purposes, [Purpose::Deallocate, Purpose::Mark, Purpose::Allocate]);
    assert!(!world.holds(Kind::Class, "gpu", "Unguarded"));
}

#[test]
fn a_lost_claim_that_shrinks_does_not_get_back_a_card_that_went_to_another() {
    let mut world = dra(&[("n1", 3)]);
    world.create(claim("a", 3));
    world.store([slice("n1", [card(0), card(1)])]);
    world.wait(GRACE);
    world.create(claim("b", 2));
    world.recount("a", 1);
    assert_eq!(world.claims("a b"), "Lost@n1/Capacity Bound@n1");
    world.create(pod("p", "b"));
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_lost_claim_that_shrinks_does_not_get_back_a_card_that_another_has_under_its_other_name() {
    let both = |cards| [slice("n1", (0..cards).flat_map(|slot| [card(slot), vfio(slot)]))];
    let mut world = dra(&[("n1", 3)]);
    world.store(both(3));
    world.store([dra_class("vfio", json!({"type": "vfio"}))]);
    world.create(claim("a", 3).spec(of_class("vfio")));
    world.store(both(2));
    world.wait(GRACE);
    world.create(claim("b", 2));
    world.recount("a", 1);
    assert_eq!(world.claims("a b"), "Lost@n1/Capacity Bound@n1");
    world.create(pod("p", "b"));
    assert_eq!(world.pods("p"), "runs@n1");
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_pod_whose_member_fails_before_the_start_gets_another_member() {
    let mut world = dra(&[("n1", 1), ("n2", 1)]);
    world.create(claim_set("s", 2, 1));
    world.fault = Some(|it| (it.purpose == Purpose::Ungate).then(|| Outcome::Refused("no".into())));
    world.create(on_set(bare_pod("p"), "s"));
    assert_eq!(world.claims("s-0 s-1"), "Bound@n1 Attached@n2");
    world.store([slice("n2", [tainted(card(0))])]);
    world.fault = None;
    world.wait(2 * GRACE);
    assert_eq!((world.pods("p"), world.devices_of_pod("p")), ("runs@n1".into(), "n1/gpu-0".into()));
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_shrink_gives_up_the_card_that_has_failed() {
    let mut world = dra(&[("n1", 3)]);
    world.create(claim("a", 3));
    world.store([slice("n1", [card(1), card(2)])]);
    world.recount("a", 2);
    world.create(pod("p", "a"));
    assert_eq!((world.pods("p"), world.devices("a")), ("runs@n1".into(), "gpu-1 gpu-2".into()));
}
