//! Raw pods that select only nodes outside every class. They get a node and no claim.

use super::fit::{lacking, suits};
use super::{Assignment, Blocked, MOST_RULES, afford, wants};
use crate::ledger::{Ledger, Level, Limit, NodeTest, Purchase, Want};
use crate::objects::{Class, Needs, Node, Pod};

/// The nodes that offer the pod's GPUs and suit it. None, if a class selects one of them.
pub(crate) fn nodes_outside_classes<'a>(
    ledger: &'a Ledger,
    pod: &Pod,
    needs: &Needs,
) -> Vec<&'a Node> {
    if needs.rule_count() > MOST_RULES {
        return Vec::new();
    }
    let gpus = ledger.gpus(&pod.requests);
    let is_suitable = |node: &&Node| {
        gpus.iter().all(|(name, _)| node.allocatable.listed(name).is_some())
            && suits(ledger, needs, pod.meta.namespace(), node)
    };
    let anywhere = || test_of(ledger, pod, needs);
    let in_class = |class: &Class| NodeTest { classes: vec![class.name().clone()], ..anywhere() };
    let classes = || gpus.iter().flat_map(|(name, _)| ledger.classes_with(name));
    for class in classes() {
        let selected = ledger.unrecorded(|| {
            let nodes = ledger.class_nodes(class.name())?.nodes();
            nodes.filter_map(|name| ledger.store.named(name)).find(is_suitable)
        });
        if let Some(node) = selected {
            // It may be the last such node.
            ledger.want(|| Want::loss(node.meta.name(), in_class(class)));
            ledger.want(|| Want::loss(node.meta.name(), anywhere()));
            return Vec::new();
        }
    }
    let nodes: Vec<_> = ledger.unrecorded(|| ledger.all::<Node>().filter(is_suitable).collect());
    match nodes.first() {
        Some(node) => {
            ledger.want(|| Want::loss(node.meta.name(), anywhere()));
            classes().for_each(|it| ledger.want(|| wants::on_any_node(ledger, in_class(it), None)));
        }
        None => ledger.want(|| wants::on_any_node(ledger, anywhere(), None)),
    }
    nodes
}

/// The fullest of `nodes` that has room.
pub(crate) fn assign_outside_classes<'a>(
    ledger: &Ledger,
    pod: &Pod,
    needs: &Needs,
    nodes: Vec<&Node>,
) -> Result<Assignment<'a>, Blocked> {
    let (gpus, load) = (ledger.gpus(&pod.requests), ledger.load(&pod.requests));
    afford_unclaimed(ledger, pod)?;
    let has_room = |node: &&Node| {
        node.admits(needs.tolerations.iter())
            && gpus.iter().all(|(name, units)| ledger.free(node, name) >= units)
            && lacking(ledger, node, &load, None).is_none()
    };
    let free = |node: &&Node| gpus.iter().next().map(|(name, _)| ledger.free(node, name));
    let Some(node) = ledger.unrecorded(|| nodes.into_iter().filter(has_room).min_by_key(free))
    else {
        let test = || NodeTest { level: Level::Free, load, ..test_of(ledger, pod, needs) };
        ledger.want(|| wants::on_any_node(ledger, test(), None));
        return Err(Blocked::NoRoomOutsideClasses(gpus));
    };
    // Tried once more, so that the decision depends on this one node.
    has_room(&node);
    Ok(Assignment::of(Vec::new(), node.meta.name()))
}

pub(super) fn afford_unclaimed(ledger: &Ledger, pod: &Pod) -> Result<(), Blocked> {
    let (gpus, mut purchase) = (ledger.gpus(&pod.requests), Purchase::default());
    gpus.iter().for_each(|(name, units)| purchase.ask([Limit::Raw(name.clone())], units));
    afford(ledger, pod.meta.namespace(), &purchase)
}

fn test_of(ledger: &Ledger, pod: &Pod, needs: &Needs) -> NodeTest {
    let rules = wants::rules_of(ledger, needs, &needs.volumes, pod.meta.namespace());
    NodeTest { units: ledger.gpus(&pod.requests), rules, ..NodeTest::default() }
}
