//! The scheduler's victims, corrected for what claims hold.

use super::*;
use crate::objects::Name;

/// `proposed` is such as `n1:a,b n2:c`, and so is the answer.
fn preempt(world: &mut World, proposed: &str) -> String {
    let uid = |name: &str| world.pod(name).unwrap().meta.uid.clone();
    let nodes = proposed.split(' ').map(|it| it.split_once(':').unwrap());
    let proposed =
        nodes.map(|(node, pods)| (node.into(), pods.split(',').map(uid).collect())).collect();
    let Answer::Victims(victims) = ask(world, "urgent", Question::Preempt(proposed)) else {
        panic!()
    };
    let name = |uid: &Name| {
        world
            .api
            .of_kind(Kind::Pod)
            .find(|it| it.meta().uid == *uid)
            .unwrap()
            .meta()
            .name()
            .as_str()
    };
    let on_node = |(node, uids): (&Name, &Vec<_>)| {
        format!("{node}:{}", Vec::from_iter(uids.iter().map(name)).join(","))
    };
    Vec::from_iter(victims.iter().map(on_node)).join(" ")
}

fn with_pods(
    nodes: impl IntoIterator<Item = Value>,
    pods: impl IntoIterator<Item = Value>,
) -> World {
    let mut world = routed(nodes);
    pods.into_iter().for_each(|pod| world.create(pod));
    world
}

/// Case 32.
#[test]
fn the_owner_of_a_claim_is_not_preempted_for_its_gpu() {
    let pods = [pod("owner", "a"), raw_pod("raw", 1), raw_pod("urgent", 1).spec(urgent())];
    let mut world = with_pods([node("n1", 1), node("n2", 1), held("a", "n1", 1)], pods);
    assert_eq!(preempt(&mut world, "n1:owner"), "");
    assert_eq!(preempt(&mut world, "n1:owner n2:raw"), "n2:raw");
}

#[test]
fn a_raw_pod_of_lower_priority_goes_in_the_owners_place() {
    for (priority, victims) in [(0, "n1:raw"), (1000, "")] {
        let raw = raw_pod("raw", 1).spec(json!({"priority": priority}));
        let pods = [pod("owner", "a"), raw, raw_pod("urgent", 1).spec(urgent())];
        let mut world = with_pods([node("n1", 2), held("a", "n1", 1)], pods);
        assert_eq!(preempt(&mut world, "n1:owner"), victims);
    }
}

#[test]
fn more_victims_make_up_for_idle_holds_the_lowest_and_newest_first() {
    let raw = |name, priority: i32| raw_pod(name, 1).spec(json!({"priority": priority}));
    let pods = [
        raw("old", 1),
        raw("high", 2),
        raw("new", 1),
        raw("low", 0),
        raw_pod("urgent", 2).spec(urgent()),
    ];
    let mut world = with_pods([node("n1", 5), held("idle", "n1", 1)], pods);
    assert_eq!(preempt(&mut world, "n1:low"), "n1:new,low");
}

#[test]
fn an_owner_that_was_chosen_for_its_memory_stays_a_victim() {
    let large = || asking(json!({GPU: 1, "memory": "60Gi"}));
    let pods = [pod("owner", "a").spec(large()), raw_pod("urgent", 1).spec(large()).spec(urgent())];
    let mut world = with_pods([node("n1", 2), held("a", "n1", 1)], pods);
    assert_eq!(preempt(&mut world, "n1:owner"), "n1:owner");
}

#[test]
fn a_nominated_pod_gets_the_units_of_its_victims_and_never_those_of_an_owner() {
    let pods = [
        raw_pod("v1", 1),
        raw_pod("v2", 1),
        claim("older", 1),
        raw_pod("urgent", 2).spec(urgent()),
    ];
    let mut world = with_pods([node("n1", 3), held("a", "n1", 1)], pods);
    world.patch(Kind::Pod, "urgent", json!({"status": {"nominatedNodeName": "n1"}}));
    world.create(pod("owner", "a"));
    assert_eq!(world.pods("owner"), "runs@n1");
    world.delete(Kind::Pod, "v1");
    assert_eq!(world.claims("older"), "Pending/Capacity");
    world.delete(Kind::Pod, "v2");
    assert_eq!(world.pods("urgent"), "runs@n1");
}
