//! The race with the scheduler for a DRA device, and the guard that decides it.

use super::*;
use crate::{Action, Outcome, RawResourceNames};

/// The rival's allocation is admitted before our fence, and reaches storage when we have done all that we would.
fn worst_order(rules: Rules) -> (World, Outcome) {
    let mut world = World::with_dra(rules, dra_node("n1", 1));
    let late = world.admit_rival("rival", "n1", "gpu-0").unwrap();
    world.create(claim("a", 1));
    assert_eq!(world.devices("a"), "gpu-0");
    let outcome = world.api.apply(&late);
    (world, outcome)
}

#[test]
fn an_allocation_that_was_admitted_before_the_fence_conflicts_and_is_then_refused() {
    let (mut world, outcome) = worst_order(Rules::default());
    assert_eq!(outcome, Outcome::Conflict);
    world.rival_takes("rival", "n1", "gpu-0").unwrap_err();
}

#[test]
fn a_fence_that_is_stored_minutes_after_its_plan_is_drained_all_the_same() {
    let mut world = dra(&[("n1", 1)]);
    world.create(claim("first", 1));
    world.delete(Kind::Claim, "first");
    world.api.create(claim("a", 1));
    Kind::ALL.iter().for_each(|kind| world.deliver(*kind, usize::MAX));
    world.step();
    world.api.now += std::time::Duration::from_mins(3);
    let late = world.admit_rival("rival", "n1", "gpu-0").unwrap();
    world.settle();
    assert_eq!((world.devices("a"), world.api.apply(&late)), ("gpu-0".into(), Outcome::Conflict));
}

#[test]
fn without_the_drain_that_allocation_gives_the_device_twice() {
    let (world, _) = worst_order(Rules { skips_drain: true, ..Rules::default() });
    assert_names(&world.check_no_device_twice().unwrap_err(), &["allocated twice", "gpu-0"]);
}

#[test]
fn a_rival_that_is_stored_in_time_keeps_its_card_and_the_claim_takes_another() {
    let mut world = dra(&[("n1", 2)]);
    let mut late = world.admit_rival("rival", "n1", "gpu-0").ok();
    world.api.create(claim("a", 1));
    world.run_until_quiet(|world, write| {
        late.take_if(|_| write.purpose == Purpose::Mark).map(|late| world.api.apply(&late));
        world.send(write)
    });
    assert_eq!((world.devices("a"), world.fenced("n1")), ("gpu-1".into(), "gpu-1".into()));
    world.check_no_device_twice().unwrap();
}

#[test]
fn a_rival_that_cannot_be_drained_holds_a_booking_up_for_two_minutes() {
    let mut world = dra(&[("n1", 1)]);
    world.admit_rival("rival", "n1", "gpu-0").unwrap();
    world.fault =
        Some(|write| (write.purpose == Purpose::Drain).then(|| Outcome::Refused("no".into())));
    let ordered = world.api.now;
    world.create(claim("a", 1));
    assert_eq!(world.claims("a"), "Bound@n1");
    assert!((120..125).contains(&world.api.now.duration_since(ordered).as_secs()));
}

#[test]
fn a_new_leader_finishes_a_booking_or_a_move_from_any_write() {
    for is_move in [false, true] {
        for last in 1..12 {
            let mut world = publishing([card(0), vfio(0)]);
            world.store([node("n2", 0), slice("n2", [card(0), vfio(0), card(1), vfio(1)])]);
            world.api.create(claim("a", 1));
            if is_move {
                world.settle();
                world.api.patch(
                    Kind::Node,
                    &crate::objects::Key::cluster("n1"),
                    &json!({"spec": {"unschedulable": true}}),
                );
            }
            let mut writes = 0;
            world.run_until_quiet(|world, write| {
                writes += 1;
                if writes > last { Outcome::Applied } else { world.send(write) }
            });
            world.restart();
            world.settle();
            assert_eq!(
                world.claims("a"),
                if is_move { "Bound@n2" } else { "Bound@n1" },
                "after {last} writes"
            );
            world.check_devices_at_rest().unwrap();
        }
    }
}

#[test]
fn a_refused_resource_claim_is_told_of_and_keeps_no_device() {
    let mut world = dra(&[("n1", 1)]);
    world.store([namespace("other")]);
    world.fault = Some(|write| {
        (write.kind == Kind::ResourceClaim && write.key.namespace == "team")
            .then(|| Outcome::Refused("exceeded quota".into()))
    });
    world.create(claim("a", 1));
    assert_eq!(
        (world.claims("a"), world.fenced("n1")),
        ("Pending/WriteRefused".into(), String::new())
    );
    assert_names(world.why("a"), &["exceeded quota"]);
    world.create(claim("other/b", 1));
    assert_eq!(world.claims("other/b"), "Bound@n1");
}

#[test]
fn a_claim_that_a_quota_keeps_from_growing_still_serves_its_owner() {
    for is_in_use in [false, true] {
        let mut world = dra(&[("n1", 2)]);
        world.create(claim("a", 1));
        world.store(is_in_use.then(|| pod("first", "a")));
        world.fault = Some(|write| {
            (write.kind == Kind::ResourceClaim && write.base.is_none())
                .then(|| Outcome::Refused("exceeded quota".into()))
        });
        world.recount("a", 2);
        assert_names(world.why("a"), &["exceeded quota"]);
        world.api.delete(Kind::Pod, &key("first"));
        world.create(pod("p", "a"));
        assert_eq!(
            (world.pods("p"), world.devices_of_pod("p")),
            ("runs@n1".into(), "n1/gpu-0".into())
        );
        world.fault = None;
        world.delete(Kind::Pod, "p");
        world.wait(11);
        assert_eq!(
            (world.devices("a"), world.api.of_kind(Kind::ResourceClaim).count()),
            ("gpu-0 gpu-1".into(), 1)
        );
    }
}

#[test]
fn a_claim_grows_into_a_quota_that_just_fits_and_counts_deletions_late() {
    let mut world = dra(&[("n1", 2)]);
    world.create(claim("a", 1));
    world.api.patch(Kind::Claim, &key("a"), &json!({"spec": {"count": 2}}));
    let requests = |new: &Value| new["spec"]["devices"]["requests"].as_array().unwrap().len();
    let (mut counted, mut recount_at) = (1, None);
    world.run_until_quiet(|world, write| {
        if recount_at.take_if(|time| *time <= world.api.now).is_some() {
            counted = world.api.all::<crate::objects::ResourceClaim>().map(|it| it.requests).sum();
        }
        match (write.kind, &write.action) {
            (Kind::ResourceClaim, Action::Delete { .. }) => {
                recount_at = Some(world.api.now + std::time::Duration::from_millis(50));
            }
            (Kind::ResourceClaim, Action::Create(new)) if counted + requests(new) > 2 => {
                return Outcome::Refused("exceeded quota".into());
            }
            (Kind::ResourceClaim, Action::Create(new)) => counted += requests(new),
            _ => {}
        }
        world.send(write)
    });
    assert_eq!(world.devices("a"), "gpu-0 gpu-1");
    assert!(world.events.iter().all(|it| it.reason != "WriteRefused"));
}

#[test]
fn a_resource_claim_that_cannot_be_taken_away_keeps_only_its_own_devices() {
    let mut world = dra(&[("n1", 2)]);
    world.store([namespace("other"), claim("a", 1).spec(json!({"releaseAfterIdle": "1m"}))]);
    world.fault = Some(|write| {
        (write.kind == Kind::ResourceClaim && write.key.namespace == "team")
            .then(|| Outcome::Refused("no".into()))
    });
    world.wait(61);
    world.create(claim("other/b", 1));
    assert_eq!(world.devices("other/b"), "gpu-1");
}

#[test]
fn the_guard_refuses_what_it_cannot_judge_and_leaves_other_drivers_alone() {
    let mut world = dra(&[("n1", 1)]);
    let old = namespaced("ResourceClaim", "r", json!({}));
    let is_refused = |world: &World, result: Value| {
        let new =
            old.clone().with(json!({"status": {"allocation": {"devices": {"results": [result]}}}}));
        world.review(Hook::ValidateAllocation, "scheduler", &new, &old).unwrap().decision
            != Decision::Allow
    };
    let gpu = json!({"driver": DRIVER, "pool": "n1", "device": "gpu-0"});
    assert!(is_refused(&world, gpu.clone()), "it has no finalizer");
    assert!(!is_refused(&world, gpu.clone().with(json!({"driver": "dra.net"}))));
    assert!(!is_refused(&world, gpu.with(json!({"adminAccess": true}))));
    world.webhook_reads_fail = true;
    assert_names(&world.admit_rival("r", "n1", "gpu-0").unwrap_err(), &["could not read"]);
}

#[test]
fn a_claimless_allocation_is_refused_where_the_class_is_forbidden_or_budgeted() {
    use RawResourceNames::*;
    for (setting, limits, namespace, refusal) in [
        (Booked, json!({"other": 1}), "team", None),
        (Booked, json!({"gpu": 8}), "team", Some("GPUBudget all limits")),
        (Booked, json!({"total": 8}), "team", Some("GPUBudget all limits")),
        (Allowed, json!({"gpu": 8}), "team", None),
        (Forbidden, json!({}), "team", Some("forbids")),
        (Forbidden, json!({}), "kube-system", None),
    ] {
        let rules = Rules { raw_resource_names: setting, ..Rules::default() };
        let objects =
            [node("n1", 0), slice("n1", [card(0), vfio(1)]), budget("all", json!({}), limits)];
        let mut world = World::with_dra(rules, objects);
        let told = world.admit_rival(&format!("{namespace}/r"), "n1", "gpu-0").err();
        assert_eq!(told.is_some(), refusal.is_some(), "{setting:?}: {told:?}");
        told.zip(refusal)
            .into_iter()
            .for_each(|(told, words)| assert_names(&told, &[words, "claimTemplate"]));
        world.admit_rival("unclassed", "n1", "vfio-1").unwrap();
    }
}
