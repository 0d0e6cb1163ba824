//! At rest, each idle claim of a class with placeholders has one, nothing else has, and only nodes that hold claims are protected.

use super::fits::Want;
use super::judge::ensure;
use crate::objects::{Key, Kind};
use crate::tests::world::World;
use crate::tests::world::objects::GPU;
use crate::tests::world::stored::{Claim, Node, Pod, Stored, amount};

pub fn check_at_rest(world: &World) -> Result<(), String> {
    let stored = &world.api.stored;
    let is_up = |node: &str| stored.node(node).is_some_and(|it| it.is_ready);
    let placeholders = || stored.live_pods().filter(|pod| pod.is_placeholder() && !pod.is_deleting);
    for pod in placeholders() {
        let claim = stored.all_claims().find(|it| pod.stands_for.as_ref() == Some(&it.uid));
        let is_needed = |it: &Claim| match &it.home {
            Some(home) => stored.is_backed(it) && pod.node.as_ref().is_none_or(|node| node == home),
            None => pod.node.is_none() && it.reason.as_deref().is_some_and(|why| why != "Budget"),
        };
        let is_right = claim.is_some_and(|it| {
            let is_starting = |consumer: &String| {
                stored
                    .live_pods()
                    .all(|it| it.consumer != *consumer || it.is_routed() && it.node.is_none())
            };
            it.attached
                .as_ref()
                .map_or(pod.gates.is_empty(), |it| !pod.gates.is_empty() && is_starting(it))
                && is_needed(it)
                && pod.asks(GPU) == it.units()
        });
        ensure(is_right, || format!("{} stands for {claim:?}", pod.key))?;
    }
    for claim in stored
        .all_claims()
        .filter(|it| stored.is_backed(it) && it.attached.is_none() && !it.is_deleting)
    {
        let Some(node) = claim.home.as_ref().filter(|it| is_up(it)).and_then(|it| stored.node(it))
        else {
            continue;
        };
        let own = Vec::from_iter(
            placeholders().filter(|pod| pod.stands_for.as_ref() == Some(&claim.uid)),
        );
        ensure(own.len() == 1 || (own.is_empty() && node.is_cordoned), || {
            format!("{} has {} placeholders", claim.key, own.len())
        })?;
        let is_bound = own.iter().any(|pod| pod.node.is_some());
        ensure(claim.resources_held == Some(is_bound), || {
            format!("{} says ResourcesHeld {:?}", claim.key, claim.resources_held)
        })?;
    }
    stored.nodes.values().try_for_each(|node| {
        let annotations = &world.api.json(Kind::Node, &Key::cluster(node.name.as_str())).unwrap()["metadata"]["annotations"];
        let is_due = world.rules.protects_nodes && stored.all_claims().any(|claim| claim.is_on(&node.name));
        let keys = ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
        ensure(keys.iter().all(|key| (annotations[key] == "true") == is_due), || format!("{} has the annotations {annotations}", node.name))
    })
}

fn memory_per_unit(stored: &Stored, claim: &Claim) -> u64 {
    let each = &stored.class(&claim.class).spec["placeholder"]["resourcesPerUnit"]["memory"];
    if stored.is_backed(claim) && claim.attached.is_none() { amount("memory", each) } else { 0 }
}

/// Whether the pod fits beside GPUs, if placeholders that are not bound yet count too.
pub fn leave_room_for(stored: &Stored, pod: &Pod, node: &Node) -> bool {
    let is_bound = |claim: &Claim| {
        stored.live_pods().any(|it| it.node.is_some() && it.stands_for.as_ref() == Some(&claim.uid))
    };
    let unbound = stored.all_claims().filter(|it| it.is_on(&node.name) && !is_bound(it));
    let mut larger = pod.clone();
    let more: u64 = unbound.map(|it| it.held * memory_per_unit(stored, it)).sum();
    larger
        .requests
        .entry("memory".into())
        .and_modify(|memory| *memory = memory.saturating_add(more));
    stored.has_room_beside_gpus(&larger, node)
}

/// Whether the placeholders of these claims fit the node, whatever the owners of its other claims will ask for.
pub fn surely_fit(stored: &Stored, wants: &[Want<'_>], node: &Node) -> bool {
    let needed: u64 =
        wants.iter().filter_map(|it| Some(it.units * memory_per_unit(stored, it.claim?))).sum();
    let is_large = |pod: &Pod| !pod.is_placeholder() && pod.asks("memory") > 8 << 30;
    needed == 0
        || (stored.all_claims().all(|it| !it.is_on(&node.name) || it.last_memory <= 8 << 30)
            && !stored
                .live_pods()
                .any(|pod| is_large(pod) && pod.place().is_none_or(|it| it == node.name)))
}
