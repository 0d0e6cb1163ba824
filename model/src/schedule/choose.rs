//! Searches among a class's nodes: for a booking, for an earmark, and for repacking.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Request;
use super::fit::{Misfit, filter_node, fit, fit_beside_units, fits_when_empty, suits_owner};
use crate::ledger::Ledger;
use crate::objects::{Claim, Name, Node};

const MOST_NODES_TO_CLEAR: usize = 32;

/// The node that holds most of the request already, or else the fullest that fits. If none does, the nearest miss.
pub(crate) fn choose_node(ledger: &Ledger, request: &Request<'_>) -> Result<Name, Misfit> {
    if let Some(node) = request.confined_to {
        return fit(ledger, request, node).map(|()| node.clone());
    }
    let first = request.parts.first().ok_or(Misfit::Unselected)?.class;
    let class_nodes = ledger.class_nodes(first.name()).ok_or(Misfit::Unselected)?;
    let mut homes = BTreeMap::<&Name, u64>::new();
    for part in &request.parts {
        let home = part.home().or(part.claim.and_then(Claim::lost_on));
        home.into_iter().for_each(|home| *homes.entry(home).or_default() += part.units);
    }
    let mut homes = Vec::from_iter(homes);
    homes.sort_by_key(|(node, units)| (Reverse(*units), class_nodes.get(node).map(|it| it.free)));

    let roomy = class_nodes.with_room(request.units(|_| true).get(&first.spec.resource));
    let mut nearest = Misfit::Unselected;
    for node in homes.into_iter().map(|(node, _)| node).chain(roomy) {
        match fit(ledger, request, node) {
            Ok(()) => return Ok(node.clone()),
            Err(misfit) => nearest = nearest.max(misfit),
        }
    }
    // The rest lack units at best, so the first that lacks nothing else settles the reason.
    for (node, _) in class_nodes.iter() {
        if nearest >= Misfit::Units {
            break;
        }
        nearest = nearest.max(fit(ledger, request, node).err().unwrap_or(Misfit::Unselected));
    }
    Err(nearest)
}

/// Whether any node of the first claim's class suits the owner, however full or closed it is.
pub(crate) fn any_node_suits(ledger: &Ledger, request: &Request<'_>, claim: &Claim) -> bool {
    let Some(class_nodes) = ledger.class_nodes(&claim.class) else { return true };
    // Its own node is the likeliest to do.
    let own = claim.status.node.iter().filter(|node| class_nodes.has(node));
    let mut nodes = own.chain(class_nodes.nodes()).filter_map(|it| ledger.store.named(it));
    nodes.any(|node| suits_owner(ledger, request, node))
}

/// The one that it has, or else the one that it lost, or else the emptiest that could ever hold it.
pub(crate) fn node_to_earmark<'a>(ledger: &'a Ledger, request: &Request<'a>) -> Option<&'a Name> {
    let emptiest = ledger.class_nodes(request.parts.first()?.class.name())?.emptiest();
    // By name, so that the claims of a group come to agree.
    let kept: BTreeSet<_> = request.claims().filter_map(Claim::earmark).collect();
    let own = kept
        .into_iter()
        .chain(request.confined_to)
        .chain(request.claims().filter_map(Claim::lost_on));
    let mut nodes = own.chain(emptiest.map(|(node, _)| node));
    nodes.find(|name| fits_when_empty(ledger, request, name) && !request.starts_in_place(name))
}

/// The nodes on which only idle claims may stand in the way: its own first, then the least used.
pub(crate) fn nodes_to_clear<'a>(ledger: &'a Ledger, request: &Request<'a>) -> Vec<&'a Node> {
    let all = request.units(|_| true);
    let own = request.claims().flat_map(|claim| claim.home().into_iter().chain(claim.earmark()));
    let others = request.parts.iter().filter(|_| request.confined_to.is_none()).flat_map(|part| {
        let nodes =
            ledger.class_nodes(part.class.name()).into_iter().flat_map(|it| it.least_used());
        let units = all.get(&part.class.spec.resource);
        nodes.take_while(move |(_, unused)| *unused >= units).map(|(node, _)| node)
    });
    let mut nodes = Vec::<&Node>::new();
    for name in own.chain(others).filter(|name| !request.starts_in_place(name)) {
        if nodes.len() == MOST_NODES_TO_CLEAR {
            break;
        }
        let is_new = nodes.iter().all(|known| known.meta.name() != name);
        let node = filter_node(ledger, request, name).ok().filter(|_| is_new);
        nodes.extend(node.filter(|node| fit_beside_units(ledger, request, node).is_ok()));
    }
    nodes
}
