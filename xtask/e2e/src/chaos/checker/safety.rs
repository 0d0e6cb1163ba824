//! What must hold at every revision: promises 1 to 4, and 6.

use std::collections::BTreeSet;

use super::facts::{Claim, Excess, Limit, Pod, Site, State, owned, total};
use super::replay::Testimony;

pub fn overbooked_nodes(site: &Site, state: &State, excesses: &[Excess]) -> Vec<String> {
    let held = state.claims.values().filter(|claim| claim.is_held());
    let places: BTreeSet<_> = held.map(|claim| (&claim.node, &claim.class)).collect();
    let violation = |(node, class): (&String, &String)| {
        let (held, served) = (owned(state.held_on(node, class)), site.capacity(node, class));
        let here = excesses.iter().filter(|it| it.pod.node == *node && it.class == class);
        let unbooked: u32 = here.map(|excess| excess.units).sum();
        (held + unbooked > served).then(|| {
            let holders = names(state.held_on(node, class));
            format!("promise 1: {node} serves {served} {class}, but {holders} hold {held}, and {unbooked} more are in use")
        })
    };
    places.into_iter().filter_map(violation).collect()
}

pub fn exceeded_limits(site: &Site, state: &State, excesses: &[Excess]) -> Vec<String> {
    let violation = |limit: &Limit| {
        let within = excesses.iter().filter(|it| limit.counts(&it.pod.namespace, it.class));
        let unbooked: u32 = within.map(|excess| excess.units).sum();
        let used = total(state.charged_to(limit));
        (used + unbooked > limit.units).then(|| {
            let holders = names(state.charged_to(limit));
            format!("promise 3: {} allows {}, but {holders} cost {used}, and {unbooked} more are in use", limit.name, limit.units)
        })
    };
    site.limits.iter().filter_map(violation).collect()
}

pub fn misstated_booking(claim: &Claim) -> Option<(u8, String)> {
    let is_wrong = claim.held == 0 || (claim.is_template && claim.held > claim.count);
    (claim.is_charged() && is_wrong)
        .then(|| (6, format!("of {} says that it holds {}", claim.count, claim.held)))
}

/// A claim that is moved away from under a pod shows as a trespasser.
pub fn stopped_work(
    pod: &Pod,
    testimony: &Testimony,
    consenting: &BTreeSet<String>,
) -> Option<String> {
    let has_agreed = consenting.contains(&pod.consumer) || !pod.stands_for.is_empty();
    (!pod.node.is_empty() && !has_agreed && testimony.has_deleted(pod)).then(|| {
        format!(
            "promise 4: we deleted pod {}/{}, which was on {}",
            pod.namespace, pod.name, pod.node
        )
    })
}

pub fn names<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> String {
    let names: Vec<_> =
        claims.into_iter().map(|claim| format!("{}/{}", claim.namespace, claim.name)).collect();
    names.join(", ")
}
