//! Searches among a class's nodes: for a booking, for an earmark, and for repacking.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::fit::{
    Misfit, filter_node, fit, fit_load, fits_when_empty, is_saved_for_another, missing_units,
    suits_owner,
};
use super::order::node_for_member;
use super::{Request, wants};
use crate::ledger::{Ledger, Level, Want};
use crate::objects::{Claim, Name, Node, Resources};

const MOST_NODES_TO_CLEAR: usize = 32;

/// The node that holds most of the request already, or else the fullest that fits. If none does, the nearest miss.
pub(crate) fn choose_node(ledger: &Ledger, request: &Request<'_>) -> Result<Name, Misfit> {
    if let Some(node) = request.confined_to {
        return fit(ledger, request, node).map(|()| node.clone());
    }
    let mut nearest = Misfit::Unselected;
    let called = request.consumer.as_ref().and_then(|id| ledger.first_call(id)).map(|it| &it.node);
    // A booking of DRA devices has several stages, and goes on where it has begun.
    let of_dra =
        request.parts.iter().filter(|part| part.class.is_dra()).filter_map(|part| part.claim);
    let begun =
        of_dra.flat_map(|claim| ledger.fenced_nodes(claim).filter(|it| claim.home() != Some(it)));
    for node in own_nodes(ledger, request).into_iter().chain(called).chain(begun) {
        match fit(ledger, request, node) {
            Ok(()) => return Ok(node.clone()),
            Err(misfit) => nearest = nearest.max(misfit),
        }
    }
    if request.has_too_many_rules() {
        return Err(Misfit::TooManyRules);
    }
    match ledger.unrecorded(|| search(ledger, request, nearest)) {
        // Fitted once more, so that the decision depends on this one node.
        Ok(node) => fit(ledger, request, node).map(|()| node.clone()),
        Err(nearest) => {
            // No want knows that the request may pass its own earmark.
            request.claims().filter_map(Claim::earmark).for_each(|it| _ = fit(ledger, request, it));
            ledger.want(|| wants::past(ledger, request, &nearest));
            Err(nearest)
        }
    }
}

/// Where its claims are or were, the node with most of their units first.
pub(super) fn own_nodes<'a>(ledger: &Ledger, request: &Request<'a>) -> Vec<&'a Name> {
    let mut units = BTreeMap::<&Name, u64>::new();
    for part in &request.parts {
        if let Some(node) = part.home().or(part.claim.and_then(Claim::lost_on)) {
            *units.entry(node).or_default() += part.units;
        }
    }
    let free = |node| Some(ledger.availability(request.parts.first()?.class.name(), node)?.free);
    let mut nodes = Vec::from_iter(units.keys().copied());
    nodes.sort_by_key(|node| (Reverse(units[node]), free(node)));
    nodes
}

fn search<'a>(
    ledger: &'a Ledger,
    request: &Request<'a>,
    mut nearest: Misfit,
) -> Result<&'a Name, Misfit> {
    if let Some(node) =
        request.topologies.first().and_then(|it| node_for_member(ledger, request, it))
    {
        return Ok(node);
    }
    let first = request.parts.first().ok_or(Misfit::Unselected)?.class;
    let class_nodes = ledger.class_nodes(first.name()).ok_or(Misfit::Unselected)?;
    let units = request.units(|_| true).get(&first.spec.resource);
    for node in class_nodes.with_room(units).chain(class_nodes.tainted_with_room(units)) {
        match fit(ledger, request, node) {
            Ok(()) => return Ok(node),
            Err(misfit) => nearest = nearest.max(misfit),
        }
    }
    // The rest lack units at best, so the first that lacks nothing else settles the reason.
    for (node, _) in class_nodes.iter().filter(|(_, it)| !it.is_eligible || it.free < units) {
        if nearest >= Misfit::Units {
            break;
        }
        nearest = nearest.max(fit(ledger, request, node).err().unwrap_or(Misfit::Unselected));
    }
    Err(nearest)
}

/// Whether any node of the claim's class suits the owner, however full or closed it is.
pub(crate) fn any_node_suits(ledger: &Ledger, request: &Request<'_>, claim: &Claim) -> bool {
    if request.has_too_many_rules() {
        return true;
    }
    let found = ledger.unrecorded(|| {
        let class_nodes = ledger.class_nodes(&claim.class)?;
        // Its own node is the likeliest to do.
        let own = claim.status.node.iter().filter(|node| class_nodes.has(node));
        let mut nodes = own.chain(class_nodes.nodes()).filter_map(|it| ledger.store.named(it));
        nodes.find(|node| suits_owner(ledger, request, node))
    });
    ledger.want(|| {
        let mut test = wants::test_of(ledger, request, Level::Suitable);
        (test.classes, test.excluded) = (vec![claim.class.clone()], Vec::new());
        match found {
            Some(node) => Want::loss(node.meta.name(), test),
            None => wants::on_any_node(ledger, test, None),
        }
    });
    found.is_some()
}

/// The one that it has, or else the one that it lost, or else the emptiest that could ever hold it.
pub(crate) fn node_to_earmark<'a>(ledger: &'a Ledger, request: &Request<'a>) -> Option<&'a Name> {
    let will_do =
        |name: &&Name| fits_when_empty(ledger, request, name) && !request.starts_in_place(name);
    // By name, so that the claims of a group come to agree.
    let kept: BTreeSet<_> = request.claims().filter_map(Claim::earmark).collect();
    let lost = request.claims().filter_map(Claim::lost_on);
    let own = kept.into_iter().chain(request.confined_to).chain(lost).find(will_do);
    if own.is_some() || request.confined_to.is_some() {
        return own;
    }
    let class = request.parts.first()?.class.name();
    let emptiest = ledger.unrecorded(|| {
        let nodes = ledger.class_nodes(class)?;
        nodes.emptiest().map(|(node, _)| node).chain(nodes.tainted_with_room(0).rev()).find(will_do)
    });
    if emptiest.is_none() {
        ledger.want(|| {
            let mut test = wants::test_of(ledger, request, Level::Eligible);
            test.size.merge(&request.whole_load(), u64::max);
            test.excluded.extend_from_slice(&request.rejected);
            wants::on_any_node(ledger, test, None)
        });
    }
    // Tried once more, so that the decision depends on this one node.
    emptiest.filter(will_do)
}

/// The nodes on which only idle claims may stand in the way: its own first, then the least used.
pub(crate) fn nodes_to_clear<'a>(
    ledger: &'a Ledger,
    request: &Request<'a>,
    nearest: &Misfit,
) -> Vec<&'a Node> {
    let nodes = ledger.unrecorded(|| clearable(ledger, request));
    if nodes.is_empty() && request.confined_to.is_none() {
        ledger.want(|| {
            wants::on_any_node(
                ledger,
                wants::test_of(ledger, request, Level::Clearable),
                nearest.lacking(),
            )
        });
    }
    nodes
}

fn clearable<'a>(ledger: &'a Ledger, request: &Request<'a>) -> Vec<&'a Node> {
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
        let has_room = |node: &&Node| {
            fit_load(ledger, request, node, of_leaving_placeholders(ledger, request, node)).is_ok()
        };
        nodes.extend(
            node.filter(has_room).filter(|node| !is_saved_for_another(ledger, request, node)),
        );
    }
    nodes
}

/// What comes free beside GPUs when idle claims with placeholders make room there.
fn of_leaving_placeholders(ledger: &Ledger, request: &Request<'_>, node: &Node) -> Resources {
    let mut freed = Resources::default();
    for (class, each) in
        request.parts.iter().filter_map(|it| Some((it.class, it.class.spec.placeholder.as_ref()?)))
    {
        freed.merge(
            &each.times(missing_units(ledger, request, node).get(&class.spec.resource)),
            u64::max,
        );
    }
    freed
}
