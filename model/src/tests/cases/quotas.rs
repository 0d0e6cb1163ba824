//! A ResourceQuota is kept for the owners of idle claims.

use super::*;
use crate::admit::{self, Live, Submission};
use crate::{Read, objects::Pod};

fn quota(used: u64) -> Value {
    let amount = |units: u64| json!({"requests.nvidia.com/gpu": units.to_string()});
    let status = json!({"status": {"used": amount(used)}});
    namespaced("ResourceQuota", "gpus", json!({"hard": amount(3)})).with(status)
}

/// Of a quota of 3, the idle claim `a` needs 2.
fn with_an_idle_claim() -> World {
    World::new([node("n1", 8), held("a", "n1", 2), quota(0)])
}

#[test]
fn a_pod_may_not_take_the_quota_that_an_idle_claim_needs() {
    let mut world = with_an_idle_claim();
    for greedy in [raw_pod("p", 2), pod("p", "2")] {
        assert_names(&world.admit(greedy).unwrap_err(), &["ResourceQuota gpus", "need 2"]);
    }
    world.create(raw_pod("first", 1));
    world.store([quota(1)]);
    assert!(world.admit(raw_pod("second", 1)).is_err());
    world.create(pod("owner", "a"));
    assert_eq!(world.pods("first owner"), "runs@n1 runs@n1");
    // The quota counts the owner's pod now, and judges the rest by itself.
    world.store([quota(3)]);
    assert!(world.admit(raw_pod("second", 1)).is_ok());
}

#[test]
fn nor_may_a_pod_whose_claim_is_pending_or_has_a_pod_already() {
    let mut world = with_an_idle_claim();
    world.store([claim("large", 9), held("b", "n1", 1)]);
    world.create(pod("old", "b"));
    world.store([quota(1)]);
    for waiter in [pod("p", "large"), pod("surge", "b")] {
        assert_names(&world.admit(waiter).unwrap_err(), &["ResourceQuota gpus"]);
    }
}

#[test]
fn a_pod_that_has_just_been_admitted_counts_too() {
    let world = with_an_idle_claim();
    let (first, second) = (world.admit(raw_pod("first", 1)).unwrap(), raw_pod("second", 1));
    let (mut live, read) = (Live::default(), Read::all(Kind::Quota, "team"));
    live.insert(read.clone(), world.api.read(&read));
    live.admitted.push(serde_json::from_value::<Pod>(first).unwrap());
    let request = Submission {
        now: world.api.now,
        namespace: "team",
        username: "job",
        object: &second,
        old_object: &Value::Null,
    };
    let verdict = admit::admit(Hook::MutatePod, &world.webhook, &live, &request).unwrap();
    assert!(matches!(verdict.decision, Decision::Refuse(why) if why.contains("Pods use 1")));
}
