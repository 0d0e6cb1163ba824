//! What becomes of borrowers once their units are no longer on offer, and whether an owner must wait for them.
//!
//! Each borrower's claim is planned on its own, so that one whose writes fail holds up no other. All come to the same
//! answer, since it follows from what is stored.

use std::cmp::Reverse;

use super::fit::lacking_beside;
use super::{Assignment, lacking};
use crate::ledger::{Consumer, Ledger, common_cards};
use crate::objects::{CPU, Claim, MEMORY, Name, Node};
use crate::policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// So many of its units are borrowed from now on. The rest are its own.
    Borrows(u64),
    Stops,
}

pub(crate) fn fate(ledger: &Ledger, borrower: &Claim) -> Fate {
    let as_it_is = Fate::Borrows(borrower.status.borrowed);
    // When the node returns, its lender must find the units free.
    let Some(home) = borrower.home() else { return Fate::Stops };
    let (Some(node), Some(resource)) =
        (ledger.store.named::<Node>(home), ledger.resource_of(&borrower.class))
    else {
        return as_it_is;
    };
    // A node that is down, or whose device plugin is restarting, does not tell what it has room for.
    if node.down_since.is_some() || ledger.served(node, resource) == 0 {
        return as_it_is;
    }
    let is_own = |it: &&Claim| it.meta.key == borrower.meta.key;
    if victims(ledger, node).iter().any(is_own) {
        return Fate::Stops;
    }
    // An owner that waits may yet need this borrower's CPU or memory.
    if ledger.is_reclaiming(home) {
        return as_it_is;
    }
    if !borrower.status.devices.is_empty() {
        let lent: u64 = ledger.lenders_of(borrower).map(|it| common_cards(it, borrower)).sum();
        return Fate::Borrows(lent.min(borrower.status.borrowed));
    }
    if ledger.shortfall(node, resource) > 0 {
        return as_it_is;
    }
    // The borrower that would be stopped last is the first to get units of its own.
    let overdrawn =
        stored_overdraft(ledger, node, resource).0.min(ledger.overdrawn(home, resource));
    let all = in_turn(ledger, home)
        .into_iter()
        .rev()
        .filter(|it| ledger.resource_of(&it.class) == Some(resource));
    let ahead: u64 = all.take_while(|it| !is_own(it)).map(|it| it.status.borrowed).sum();
    Fate::Borrows(borrower.status.borrowed.saturating_sub(overdrawn.saturating_sub(ahead)))
}

pub(super) fn is_recalled(ledger: &Ledger, claim: &Claim) -> bool {
    claim.status.borrowed > 0 && fate(ledger, claim) == Fate::Stops
}

/// The borrowed units that are not on offer, and how many of those the node has no room for. Bookings under way are left
/// out: a move is charged on two nodes, and must stop nobody.
fn stored_overdraft(ledger: &Ledger, node: &Node, resource: &Name) -> (u64, u64) {
    let name = node.meta.name();
    let sum = |of: fn(&Claim) -> u64| ledger.holders_on(name, resource).map(of).sum::<u64>();
    let offered = sum(|it| it.status.lent.map_or(0, |_| it.status.held));
    let overdrawn = sum(|it| it.status.borrowed).saturating_sub(offered);
    let taken = (sum(|it| it.status.own_units()) + overdrawn)
        .saturating_add(ledger.unclaimed(name, resource));
    (overdrawn, taken.saturating_sub(ledger.served(node, resource)).min(overdrawn))
}

/// Whether stopping it costs nothing more: it is ending anyway, or has not started.
fn is_leaving(ledger: &Ledger, borrower: &Claim) -> bool {
    let Some(reference) = borrower.consumer() else { return true };
    let is_told =
        || ledger.live_pods(&reference.id()).any(|pod| pod.is_disrupted || pod.meta.is_deleting);
    ledger.is_leaving(reference)
        || is_told()
        || ledger.consumer(&reference.id()).is_some_and(|it| it.placed.is_empty())
}

/// The borrowers on a node, in the order in which they go.
fn in_turn<'a>(ledger: &'a Ledger, node: &Name) -> Vec<&'a Claim> {
    let mut all = Vec::from_iter(ledger.borrowers_on(node));
    all.sort_by_cached_key(|it| {
        (
            !is_leaving(ledger, it),
            policy::claim_priority(ledger, it),
            Reverse((it.status.bound_at, it.meta.created, &it.meta.key)),
        )
    });
    all
}

fn victims<'a>(ledger: &'a Ledger, node: &Node) -> Vec<&'a Claim> {
    let all = in_turn(ledger, node.meta.name());
    let is_wanted_back =
        |it: &Claim| ledger.lenders_of(it).any(|lender| lender.status.lent.is_none());
    let (of_dra, others): (Vec<&Claim>, Vec<_>) =
        all.iter().partition(|it| !it.status.devices.is_empty());
    let mut chosen = Vec::from_iter(of_dra.into_iter().filter(|it| is_wanted_back(it)));
    let resources = std::collections::BTreeSet::from_iter(
        others.iter().filter_map(|it| ledger.resource_of(&it.class)),
    );
    for resource in resources {
        let candidates =
            others.iter().copied().filter(|it| ledger.resource_of(&it.class) == Some(resource));
        chosen.extend(for_units(
            ledger,
            candidates.collect(),
            stored_overdraft(ledger, node, resource).1,
        ));
    }
    for resource in [CPU, MEMORY].iter().filter(|_| ledger.is_reclaiming(node.meta.name())) {
        let lack = ledger
            .unclaimed(node.meta.name(), resource)
            .saturating_sub(node.allocatable.get(resource));
        let has = |it: &Claim| ledger.load_of_borrower(it).get(resource);
        for next in all.iter().filter(|it| has(it) > 0) {
            let is_new = chosen.iter().all(|it| it.meta.key != next.meta.key);
            if is_new && chosen.iter().map(|it| has(it)).fold(0, u64::saturating_add) < lack {
                chosen.push(next);
            }
        }
    }
    chosen
}

/// Those that are leaving count first. Those to whose pods writes fail count only if the others are not enough.
fn for_units<'a>(
    ledger: &Ledger,
    mut candidates: Vec<&'a Claim>,
    mut units: u64,
) -> Vec<&'a Claim> {
    let can_stop = |it: &&Claim| ledger.can_wake_pods(it.meta.namespace());
    if units > 0
        && candidates.iter().copied().filter(can_stop).map(|it| it.status.held).sum::<u64>()
            >= units
    {
        candidates.retain(can_stop);
    }
    let mut chosen = Vec::new();
    while units > 0 && candidates.first().is_some_and(|it| is_leaving(ledger, it)) {
        units = units.saturating_sub(candidates[0].status.held);
        chosen.push(candidates.remove(0));
    }
    let sizes = Vec::from_iter(candidates.iter().map(|it| it.status.held));
    chosen.extend(fewest(&sizes, units).into_iter().map(|index| candidates[index]));
    chosen
}

/// The indexes of the fewest sizes that add up to `units`. Among such choices, the one with the earliest.
fn fewest(sizes: &[u64], mut units: u64) -> Vec<usize> {
    let needed = |sizes: &[u64], units: u64| {
        let mut largest = sizes.to_vec();
        largest.sort_unstable_by_key(|size| Reverse(*size));
        let sums = [0].into_iter().chain(largest).scan(0, |sum, size| {
            *sum += size;
            Some(*sum)
        });
        sums.into_iter().position(|sum| sum >= units)
    };
    let (Some(count), mut chosen) = (needed(sizes, units), Vec::new()) else {
        return (0..sizes.len()).collect();
    };
    for (index, size) in sizes.iter().enumerate() {
        if chosen.len() < count
            && needed(&sizes[index + 1..], units.saturating_sub(*size))
                .is_some_and(|more| chosen.len() + 1 + more <= count)
        {
            units = units.saturating_sub(*size);
            chosen.push(index);
        }
    }
    chosen
}

/// Whether borrowers have what the consumer is to start on: its units, or for a lender the CPU or memory.
/// The claims `ahead` get the first units that come back.
pub(crate) fn must_wait_for_borrowers(
    ledger: &Ledger,
    consumer: &Consumer<'_>,
    to: &Assignment<'_>,
    ahead: &[&Claim],
) -> bool {
    let (name, id) = (&to.node, consumer.id());
    let named = || {
        to.members
            .iter()
            .filter_map(|it| it.claim)
            .filter(|it| !it.is_template && it.home() == Some(name))
    };
    let Some(node) = ledger.store.named::<Node>(name) else { return false };
    let lacks_units = |claim: &Claim| {
        let Some(resource) =
            ledger.resource_of(&claim.class).filter(|it| ledger.borrowed(name, it) > 0)
        else {
            return false;
        };
        if !claim.status.devices.is_empty() {
            return !ledger.lent_cards(claim).is_empty();
        }
        let members =
            || to.members.iter().filter(|it| ledger.resource_of(&it.class) == Some(resource));
        let coming: u64 = members()
            .filter(|it| it.claim.and_then(Claim::home) != Some(name))
            .map(|it| it.units)
            .sum();
        let withdrawn: u64 = members()
            .filter_map(|it| it.claim)
            .filter(|it| it.home() == Some(name) && it.status.lent.is_some())
            .map(|it| it.status.held)
            .sum();
        // The borrowers may as well be those that another owner waits for.
        let still_waits = |it: &&Claim| {
            it.status.is_changing_hands()
                && !it.is_attached_to(&id)
                && !ledger.is_being_attached(&it.meta.key)
                && ahead.iter().all(|first| first.meta.key != it.meta.key)
        };
        let of_others: u64 =
            ledger.holders_on(name, resource).filter(still_waits).map(|it| it.status.held).sum();
        let overdrawn = ledger
            .borrowed(name, resource)
            .saturating_sub(ledger.offered(name, resource).saturating_sub(withdrawn) + of_others);
        let held =
            ledger.held(name, resource) - ledger.overdrawn(name, resource) + coming + overdrawn;
        overdrawn > 0
            && held.saturating_add(ledger.unclaimed(name, resource)) > ledger.served(node, resource)
    };
    let lacks_load = || {
        let all = consumer
            .waiting
            .map(|pod| ledger.load(&pod.requests))
            .or(consumer.vmi.map(|vmi| vmi.generous_load()));
        let of_borrowers = ledger.load_of_borrowers(name);
        let load = all.unwrap_or_default().only(|it| of_borrowers.get(it) > 0);
        // If their end would not be enough, each new borrower would be stopped in vain.
        let least = ledger.least_load(consumer);
        lacking(ledger, node, &load, Some(&id)).is_some()
            && lacking_beside(ledger, node, &least, Some(&id), &of_borrowers).is_none()
    };
    named().any(lacks_units)
        || (named().any(|it| ledger.class(&it.class).is_some_and(|class| it.lends(class)))
            && lacks_load())
}

#[cfg(test)]
mod tests {
    use super::fewest;

    #[test]
    fn the_fewest_go_and_among_those_the_earliest() {
        assert_eq!(fewest(&[1, 1, 2], 2), [2]);
        assert_eq!(fewest(&[1, 1, 2], 3), [0, 2]);
        assert_eq!(fewest(&[1, 4, 2], 1), [0]);
        assert_eq!(fewest(&[1, 1], 5), [0, 1]);
        assert!(fewest(&[1, 1], 0).is_empty());
    }

    #[test]
    fn no_subset_that_is_enough_is_smaller_or_earlier() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let sizes = Vec::from_iter((0..rng.usize(1..7)).map(|_| rng.u64(1..6)));
            let units = rng.u64(1..=sizes.iter().sum());
            let subsets = (0..1 << sizes.len())
                .map(|bits| Vec::from_iter((0..sizes.len()).filter(|it| bits >> it & 1 == 1)));
            let enough =
                subsets.filter(|it| it.iter().map(|index| sizes[*index]).sum::<u64>() >= units);
            assert_eq!(
                Some(fewest(&sizes, units)),
                enough.min_by_key(|it| (it.len(), it.clone())),
                "{sizes:?} {units}"
            );
        }
    }
}
