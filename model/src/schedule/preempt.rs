//! Corrects the scheduler's choice of victims. It takes every pod's GPUs to come free with the pod, and those
//! of a named claim do not, nor do borrowed ones.

use std::cmp::Reverse;

use super::Request;
use super::fit::{fit_beside_units, missing_units};
use crate::ledger::{Ledger, Link};
use crate::objects::{Claim, Name, Node, Pod, Resources};

/// The UIDs of the pods that must go for the request to fit the node, the highest priority first. `None` if
/// no such set exists.
pub(crate) fn victims(
    ledger: &Ledger,
    request: &Request<'_>,
    preemptor: &Pod,
    name: &Name,
    proposed: &[Name],
) -> Option<Vec<Name>> {
    let node = ledger.store.named::<Node>(name)?;
    fit_beside_units(ledger, &Request { load: Resources::default(), ..request.clone() }, node)
        .ok()?;
    let running: Vec<_> = ledger.store.linked::<Pod>(Link::RunsOn(name.clone())).collect();
    let asked = ledger.gpus(&preemptor.requests);
    let is_owner =
        |pod: &Pod| asked.iter().any(|(it, _)| freed(ledger, pod, it) < pod.requests.get(it));
    let is_proposed = |pod: &Pod| proposed.contains(&pod.meta.uid);

    // An owner that was chosen for its CPU, or for an affinity, stays a victim.
    let staying = || running.iter().filter(|pod| !is_proposed(pod) || is_owner(pod));
    let spares_owners = asked.iter().any(|(it, units)| {
        staying().fold(units, |sum, pod| sum.saturating_add(pod.requests.get(it)))
            > node.allocatable.get(it)
    });
    let (mut chosen, mut others): (Vec<&Pod>, Vec<&Pod>) =
        running.iter().partition(|pod| is_proposed(pod) && !(spares_owners && is_owner(pod)));

    others.retain(|pod| pod.priority < preemptor.priority && !is_owner(pod));
    others.sort_by_key(|pod| (!pod.meta.is_deleting, pod.priority, Reverse(pod.meta.created)));
    for (resource, missing) in missing_units(ledger, request, node).iter() {
        while chosen.iter().map(|pod| freed(ledger, pod, resource)).sum::<u64>() < missing {
            let next = others.iter().position(|pod| pod.requests.get(resource) > 0)?;
            chosen.push(others.remove(next));
        }
    }

    // Pods without devices keep their places: the scheduler has sorted its own choice.
    let mut priority = i32::MAX;
    let mut all = Vec::new();
    for uid in proposed {
        match running.iter().find(|pod| pod.meta.uid == *uid) {
            Some(pod) => priority = pod.priority,
            None => all.push((Reverse(priority), uid)),
        }
    }
    all.extend(chosen.iter().map(|pod| (Reverse(pod.priority), &pod.meta.uid)));
    all.sort_by_key(|(priority, _)| *priority);
    (!all.is_empty()).then(|| all.into_iter().map(|(_, uid)| uid.clone()).collect())
}

/// The units that come free when the pod has ended.
fn freed(ledger: &Ledger, pod: &Pod, resource: &Name) -> u64 {
    let claims = pod.consumer().into_iter().flat_map(|id| ledger.claims_of(&id));
    let kept = |it: &Claim| if it.is_template { it.status.borrowed } else { it.status.held };
    let own = claims.filter(|it| ledger.resource_of(&it.class) == Some(resource));
    pod.requests.get(resource).saturating_sub(own.map(kept).sum())
}
