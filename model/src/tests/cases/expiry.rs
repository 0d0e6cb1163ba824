//! `expiresAt` and `releaseAfterIdle`.

use std::time::Duration;

use super::*;

const HOUR: u64 = 3600;

fn idle_for(span: &str) -> Value {
    json!({"releaseAfterIdle": span})
}

fn expire_in(world: &mut World, claim: &str, seconds: u64) {
    let time = world.api.stamp() + Duration::from_secs(seconds);
    world.patch(Kind::Claim, claim, json!({"spec": {"expiresAt": time}}));
}

fn expiring_units(world: &World) -> u64 {
    world.engine.ledger().census().expiring.values().sum()
}

#[test]
fn an_idle_claim_is_warned_halfway_and_then_released_but_not_deleted() {
    let mut world = World::new([node("n1", 2), claim("a", 2).spec(idle_for("8h")), claim("b", 2)]);
    world.wait(4 * HOUR - 10);
    assert_eq!((world.warnings("a"), expiring_units(&world)), (vec![], 0));
    world.wait(4 * HOUR);
    assert_eq!((world.warnings("a"), expiring_units(&world)), (vec!["Expiring"], 2));
    assert_eq!(world.claims("a b"), "Bound@n1 Pending/Capacity");
    world.wait(10);
    assert_eq!(world.claims("a b"), "Released Bound@n1");
    assert_eq!((world.warnings("a"), expiring_units(&world)), (vec!["Expiring", "Released"], 0));
    world.delete(Kind::Claim, "b");
    assert_eq!(world.claims("a"), "Released");
}

#[test]
fn the_timers_and_the_warning_survive_a_restart() {
    let mut world = World::new([node("n1", 1), claim("a", 1).spec(idle_for("8h"))]);
    for hours in [3, 3, 2] {
        assert_eq!(world.claims("a"), "Bound@n1");
        world.restart();
        world.settle();
        world.wait(hours * HOUR);
    }
    assert_eq!(
        (world.claims("a"), world.warnings("a")),
        ("Released".into(), vec!["Expiring", "Released"])
    );
}

#[test]
fn use_restarts_the_idle_timer_and_withdraws_the_warning() {
    let mut world = World::new([node("n1", 1), claim("a", 1).spec(idle_for("2h"))]);
    world.wait(HOUR + 10);
    world.store([vm("v", "a")]);
    world.wait(10 * HOUR);
    assert_eq!((world.claims("a"), expiring_units(&world)), ("Attached@n1".into(), 0));
    world.run_strategy("v", "Halted");
    world.wait(2 * HOUR - 10);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.wait(10);
    assert_eq!(world.claims("a"), "Released");
}

#[test]
fn a_claim_released_for_idleness_queues_as_a_new_order_when_it_is_named() {
    let mut world = World::new([node("n1", 1), claim("a", 1).spec(idle_for("1m")), claim("b", 1)]);
    world.wait(60);
    world.create(claim("c", 1));
    world.store([vm("v", "a")]);
    assert_eq!(
        (world.claims("a"), world.pods("v")),
        ("Pending/Capacity".into(), "gated/Capacity".into())
    );
    world.delete(Kind::Claim, "b");
    assert_eq!(world.claims("a c"), "Pending/Capacity Bound@n1");
    world.delete(Kind::Claim, "c");
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn a_claim_is_not_released_under_a_consumer_that_waits_for_its_others() {
    let mut world = World::new([node("n1", 1), claim("a", 1).spec(idle_for("1m"))]);
    world.create(pod("p", "a 1"));
    world.wait(HOUR);
    assert_eq!(world.claims("a"), "Bound@n1/Capacity");
    world.delete(Kind::Pod, "p");
    assert_eq!(world.claims("a"), "Released");
}

#[test]
fn an_expired_claim_serves_its_vm_to_the_end_and_no_other_until_it_is_extended() {
    let mut world = World::new([node("n1", 1), claim("a", 1), vm("v", "a")]);
    expire_in(&mut world, "a", HOUR);
    world.wait(2 * HOUR);
    assert_eq!((world.claims("a"), world.warnings("a")), ("Attached@n1".into(), vec!["Expiring"]));
    world.run_strategy("v", "Halted");
    world.run_strategy("v", "Always");
    assert_eq!((world.claims("a"), world.pods("v")), ("Released".into(), "none".into()));
    assert_names(&world.last_refusal, &["GPUClaim a has expired", "kubectl gpu extend a"]);
    expire_in(&mut world, "a", HOUR);
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn a_claim_that_expires_in_the_queue_is_never_booked_and_its_pod_is_told() {
    let mut world = World::new([node("n1", 1), claim("holder", 1), claim("a", 1)]);
    world.create(pod("p", "a"));
    expire_in(&mut world, "a", 60);
    world.wait(60);
    world.delete(Kind::Claim, "holder");
    assert_eq!(
        (world.claims("a"), world.pods("p")),
        ("Released".into(), "gated/ClaimMissing".into())
    );
}

#[test]
fn a_vm_whose_own_claim_has_expired_runs_as_it_did_before_it_had_one() {
    let mut world = World::new([node("n1", 1), claim("a", 1).spec(for_vm("v"))]);
    expire_in(&mut world, "a", 0);
    world.store([raw_vm("v", 1)]);
    assert_eq!(world.claims("a v-gpu-0"), "Released Attached@n1");
    expire_in(&mut world, "a", HOUR);
    assert_eq!(world.claims("a v-gpu-0"), "Attached@n1 gone");
}

#[test]
fn a_class_sets_a_default_and_a_maximum() {
    let limits = json!({"defaultReleaseAfterIdle": "1h", "maxReleaseAfterIdle": "3h"});
    let claims = [
        claim("plain", 1),
        claim("own", 1).spec(idle_for("2h")),
        claim("older", 1).spec(idle_for("9h")),
    ];
    let mut world =
        World::new([class("gpu", GPU).spec(limits), node("n1", 3)].into_iter().chain(claims));
    for expected in
        ["Released Bound@n1 Bound@n1", "Released Released Bound@n1", "Released Released Released"]
    {
        world.wait(HOUR + 1);
        assert_eq!(world.claims("plain own older"), expected);
    }
    let refusal = world.admit(claim("new", 1).spec(idle_for("3h1s"))).unwrap_err();
    assert_names(&refusal, &["3h at most", "not 3h1s", "Shorten releaseAfterIdle"]);
}

#[test]
fn a_new_limit_on_a_class_gives_notice_to_a_claim_that_has_long_been_idle() {
    let mut world = World::new([node("n1", 1), claim("a", 1)]);
    world.wait(100 * HOUR);
    world.patch(Kind::Class, "gpu", json!({"spec": {"maxReleaseAfterIdle": "2h"}}));
    world.wait(HOUR - 10);
    assert_eq!((world.claims("a"), world.warnings("a")), ("Bound@n1".into(), vec!["Expiring"]));
    world.wait(10);
    assert_eq!(world.claims("a"), "Released");
}

#[test]
fn a_lost_claim_that_is_released_frees_its_budget() {
    let limit = budget("all", json!({}), json!({"total": 1}));
    let mut world =
        World::new([node("n1", 1), limit, claim("a", 1).spec(idle_for("1h")), claim("b", 1)]);
    world.delete(Kind::Node, "n1");
    assert_eq!(world.claims("a b"), "Lost@n1/Capacity Pending/Budget");
    world.wait(HOUR);
    assert_eq!(world.claims("a b"), "Released Pending/Capacity");
}

#[test]
fn a_time_that_cannot_be_read_is_refused_and_hides_no_stored_claim() {
    let odd = claim("a", 1).spec(json!({"expiresAt": "9999-12-31T23:59:59Z"}));
    let world = World::new([node("n1", 1), odd.clone()]);
    assert_eq!(world.claims("a"), "Bound@n1");
    assert_names(&world.admit(odd).unwrap_err(), &["expiresAt", "before the year 9999"]);
}
