//! Raw pods that select only nodes outside every class. They get a node and no claim.

use super::fit::{lacking, suits};
use super::{Assignment, Blocked};
use crate::ledger::{Ledger, Limit, Purchase};
use crate::objects::{Needs, Node, Pod};

/// The nodes that offer the pod's GPUs and suit it. If a class selects one of them, that one is the error.
pub(crate) fn nodes_outside_classes<'a>(
    ledger: &'a Ledger,
    pod: &Pod,
    needs: &Needs,
) -> Result<Vec<&'a Node>, &'a Node> {
    let gpus = ledger.gpus(&pod.requests);
    let is_suitable = |node: &&Node| {
        gpus.iter().all(|(name, _)| node.allocatable.listed(name).is_some())
            && suits(ledger, needs, pod.meta.namespace(), node)
    };
    let classes = gpus.iter().flat_map(|(name, _)| ledger.classes_with(name));
    let selected =
        classes.filter_map(|class| ledger.class_nodes(class.name())).flat_map(|it| it.nodes());
    match selected.filter_map(|name| ledger.store.named(name)).find(is_suitable) {
        Some(node) => Err(node),
        None => Ok(ledger.all::<Node>().filter(is_suitable).collect()),
    }
}

/// The fullest of `nodes` that has room.
pub(crate) fn assign_outside_classes<'a>(
    ledger: &Ledger,
    pod: &Pod,
    needs: &Needs,
    nodes: Vec<&Node>,
) -> Result<Assignment<'a>, Blocked> {
    let (gpus, load) = (ledger.gpus(&pod.requests), ledger.load(&pod.requests));
    let mut purchase = Purchase::default();
    gpus.iter().for_each(|(name, units)| purchase.ask([Limit::Raw(name.clone())], units));
    ledger.afford(pod.meta.namespace(), &purchase).map_err(Blocked::Budget)?;
    let has_room = |node: &&Node| {
        node.admits(needs.tolerations.iter())
            && gpus.iter().all(|(name, units)| ledger.free(node, name) >= units)
            && lacking(ledger, node, &load, None).is_none()
    };
    let free = |node: &&Node| gpus.iter().next().map(|(name, _)| ledger.free(node, name));
    match nodes.into_iter().filter(has_room).min_by_key(free) {
        Some(node) => Ok(Assignment {
            node: node.meta.name().clone(),
            members: Vec::new(),
            displaced: Vec::new(),
        }),
        None => Err(Blocked::NoRoomOutsideClasses(gpus)),
    }
}
