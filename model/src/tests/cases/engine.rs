//! Writes that fail, and the order and pace of those that do not.

use std::time::Duration;

use super::*;
use crate::Outcome;
use crate::ledger::Change;

#[test]
fn nothing_is_decided_before_every_kind_is_listed() {
    let mut world = World::new([node("n1", 1)]);
    world.api.create(claim("a", 1));
    world.restart();
    Kind::ALL.iter().filter(|kind| **kind != Kind::Pod).for_each(|kind| world.deliver(*kind, 1));
    world.engine.observe(Change::Failing(Kind::Pod), world.api.now);
    world.step();
    assert_eq!(world.outbox, []);
    world.settle();
    assert_eq!(world.claims("a"), "Bound@n1");
}

#[test]
fn freed_units_go_to_the_oldest_waiter_that_they_suit() {
    let mut world =
        World::new([node("n1", 2), held("holder", "n1", 2), claim("z-large", 3), claim("y", 1)]);
    world.create(pod("x", "1"));
    world.create(claim("w", 1));
    world.delete(Kind::Claim, "holder");
    assert_eq!(
        (world.claims("z-large y w"), world.pods("x")),
        ("Pending/Capacity Bound@n1 Pending/Capacity".into(), "runs@n1".into())
    );
}

#[test]
fn an_object_whose_writes_are_refused_delays_nobody_else_and_is_told_once() {
    let mut world = World::new([node("n1", 1)]);
    ["a", "b"].into_iter().for_each(|name| _ = world.api.create(claim(name, 1)));
    world.run_until_quiet(|world, write| {
        if write.key.name == "a" {
            Outcome::Refused("policy says no".into())
        } else {
            world.send(write)
        }
    });
    assert_eq!(
        (world.claims("a b"), world.warnings("a")),
        ("Pending Bound@n1".into(), vec!["WriteRefused"])
    );
}

#[test]
fn a_write_of_unknown_outcome_keeps_its_units_and_is_resent_when_the_server_allows() {
    let mut world = World::new([node("n1", 2), held("other", "n1", 1)]);
    ["a", "b"].into_iter().for_each(|name| _ = world.api.create(claim(name, 1)));
    let mut sent = Vec::new();
    world.run_until_quiet(|world, write| match write.key.name.as_str() {
        "a" => {
            sent.push(write.clone());
            Outcome::Unknown { retry_after: Some(Duration::from_secs(20)) }
        }
        _ => world.send(write),
    });
    world.api.now += Duration::from_secs(15);
    world.step();
    assert_eq!(
        (sent.len(), world.outbox.len(), world.claims("a b")),
        (1, 0, "Pending Pending/Capacity".into())
    );
    world.api.now += Duration::from_secs(5);
    world.step();
    assert_eq!(world.outbox, sent);
}

#[test]
fn a_relist_keeps_an_object_that_has_become_unreadable() {
    let mut world = World::new([node("n1", 1), held("a", "n1", 1), claim("b", 1)]);
    let objects = world.api.of_kind(Kind::Claim).skip(1).cloned().collect();
    world.engine.observe(
        Change::Listed { kind: Kind::Claim, objects, kept: vec![key("a")], other_pods: Vec::new() },
        world.api.now,
    );
    world.settle();
    assert_eq!(world.claims("b"), "Pending/Capacity");
}

#[test]
fn a_classes_totals_are_written_once_a_second_at_most() {
    let mut world = World::new([node("n1", 100), held("other", "n1", 1)]);
    let before = world.api.history[&Kind::Class].len();
    for index in 0..40 {
        world.api.now += Duration::from_millis(50);
        world.api.create(claim(&format!("c{index}"), 1));
        Kind::ALL.iter().for_each(|kind| world.deliver(*kind, usize::MAX));
        world.step();
        std::mem::take(&mut world.outbox).iter().for_each(|write| _ = world.send(write));
    }
    world.settle();
    assert_eq!(world.free("gpu"), 59);
    assert!(world.api.history[&Kind::Class].len() - before <= 3);
}

#[test]
fn the_census_counts_units_by_class_and_phase() {
    let mut world = World::new([
        node("n1", 4),
        held("a", "n1", 2),
        vm("v", "1"),
        in_phase("Lost", "l", "gone", 5),
        claim("typo", 1).spec(of_class("x")),
    ]);
    world.create(pod("p", "3"));
    let census = world.engine.ledger().census();
    let expected = crate::ledger::ClassCensus { capacity: 4, bound: 3, lost: 5, waiting: 3 };
    assert_eq!(
        (Vec::from_iter(census.classes), census.gated_pods),
        (vec![("gpu".into(), expected)], Some(1))
    );
    let charged: Vec<_> =
        census.charged.into_iter().map(|((.., phase), units)| (phase, units)).collect();
    assert_eq!(charged, [("Attached", 1), ("Bound", 2), ("Lost", 5)]);
}

#[test]
fn a_claim_that_is_made_anew_does_not_have_the_old_ones_place() {
    let mut world =
        World::new([node("n1", 1), held("holder", "n1", 1), claim("a", 1), claim("b", 1)]);
    world.api.remove(Kind::Claim, &key("holder"));
    world.store([claim("a", 1)]);
    assert_eq!(world.claims("a b"), "Pending/Capacity Bound@n1");
}
