//! Promises 2 and 4 for idle claims that lend or have a placeholder.

use std::collections::BTreeSet;

use super::facts::{Claim, Pod, Site, State, total};
use super::history::{Event, Version};
use super::safety::names;

/// The consumers that have ever been on borrowed units, or on a claim whose expiry stops them.
pub fn consenting(events: &[Event]) -> BTreeSet<String> {
    let consumer = |event: &Event| match &event.version {
        Version::Claim(claim) if claim.borrowed > 0 || claim.stops => Some(claim.consumer.clone()),
        _ => None,
    };
    events.iter().filter_map(consumer).collect()
}

/// At every revision.
pub fn faults(site: &Site, state: &State) -> Vec<String> {
    let bound = || state.pods.values().filter(|pod| pod.is_live() && !pod.node.is_empty());
    let mut found = Vec::new();
    for (uid, claim) in state.claims.iter().filter(|(_, claim)| !claim.consumer.is_empty()) {
        for pod in bound().filter(|pod| pod.consumer == claim.consumer) {
            if claim.borrowed > 0 && !(pod.borrows && claim.is_template) {
                found.push(format!(
                    "promise 2: {} has lent units, and is no borrower's",
                    names([claim])
                ));
            }
            if bound().any(|it| it.stands_for == *uid && it.node == pod.node) {
                found.push(format!(
                    "promise 2: {} is in use before its placeholder has ended",
                    names([claim])
                ));
            }
        }
    }
    for (node, classes) in &site.nodes {
        for (class, served) in classes {
            let used: u32 = bound()
                .filter(|pod| pod.node == *node)
                .filter_map(|pod| pod.units.get(class))
                .sum();
            let kept =
                total(state.held_on(node, class).filter(|it| !it.lends && it.consumer.is_empty()));
            if used + kept > *served && state.held_on(node, class).any(|it| it.borrowed > 0) {
                found.push(format!("promise 2: {node} serves {served} {class}, but with borrowers {used} are in use and {kept} are kept"));
            }
        }
    }
    found
}

/// At rest.
pub fn left_over(state: &State, is_judged: impl Fn(&str) -> bool) -> Vec<String> {
    let is_backed = |it: &Claim| {
        it.class == Site::BACKED_CLASS && !it.lends && !it.is_template && !it.is_of_gang
    };
    let fault = |(uid, claim): (&String, &Claim)| {
        let runs = |pod: &&Pod| pod.stands_for == *uid && pod.phase == "Running";
        let places = Vec::from_iter(state.pods.values().filter(runs).map(|pod| &pod.node));
        let due =
            Vec::from_iter((claim.phase == "Bound" && is_backed(claim)).then_some(&claim.node));
        let there = || state.held_on(&claim.node, &claim.class);
        let offered = total(there().filter(|it| it.lends && it.consumer.is_empty()));
        if places != due && !claim.is_deleting {
            Some(format!(
                "claim {} has placeholders on {places:?}, and should on {due:?}",
                names([claim])
            ))
        } else {
            (claim.borrowed > 0 && there().map(|it| it.borrowed).sum::<u32>() > offered)
                .then(|| format!("claim {} borrows what nobody lends", names([claim])))
        }
    };
    let orphans = state
        .pods
        .values()
        .filter(|pod| !pod.stands_for.is_empty() && !state.claims.contains_key(&pod.stands_for));
    let claims = state.claims.iter().filter(|(_, claim)| is_judged(&claim.namespace));
    claims
        .filter_map(fault)
        .chain(orphans.map(|pod| format!("placeholder {} has outlived its claim", pod.name)))
        .collect()
}
