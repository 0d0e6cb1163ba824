//! What must hold of claim sets once the faults have stopped.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Claim, Pod, Site, State, owned};
use super::safety::names;

/// The run's `AllOrNothing` sets are never scaled, so each is one order. They all keep to one rack.
pub fn faults(site: &Site, state: &State, is_judged: impl Fn(&str) -> bool) -> Vec<String> {
    let mut sets = BTreeMap::<_, Vec<&Claim>>::new();
    for member in state
        .claims
        .values()
        .filter(|it| it.is_of_order && !it.is_deleting && is_judged(&it.namespace))
    {
        sets.entry(&member.set_uid).or_default().push(member);
    }
    let fault = |members: Vec<&Claim>| {
        let (booked, waiting): (Vec<&Claim>, Vec<_>) =
            members.iter().partition(|it| it.is_charged());
        let rack = |member: &&&Claim| site.labels.get(&member.node)?.get(Site::RACK);
        let racks: BTreeSet<_> = booked
            .iter()
            .filter(|it| it.is_held() && !it.is_of_gang)
            .filter_map(|it| rack(&it))
            .collect();
        if !booked.is_empty() && !waiting.is_empty() {
            Some(format!(
                "an order is half booked: {} are charged, and {} wait",
                names(booked),
                names(waiting)
            ))
        } else {
            (racks.len() > 1).then(|| format!("{} lie in the racks {racks:?}", names(booked)))
        }
    };
    sets.into_values().filter_map(fault).collect()
}

/// An idle member of the pod's set or gang, on which it could start.
pub fn member_for<'a>(site: &Site, state: &'a State, pod: &Pod) -> Option<&'a Claim> {
    state.claims.values().find(|member| {
        member.is_member_for(pod)
            && member.phase == "Bound"
            && !member.is_deleting
            && pod.units.get(&member.class).is_some_and(|asked| *asked <= member.held)
            && site.suits(&member.node, &pod.selector)
            && owned(state.held_on(&member.node, &member.class))
                <= site.capacity(&member.node, &member.class)
    })
}
