//! What must hold once the faults have stopped: whatever fits runs, every wait has a reason (promise 7),
//! and nothing is left over.

use std::collections::BTreeSet;

use super::facts::{Claim, Excess, Labels, Pod, Site, State, Units, owned, total};
use super::{loans, sets};

/// What is still wrong. It expects every node to be Ready and uncordoned.
///
/// The objects of the `unwritable` namespace are not judged. What they hold counts, and nothing else of
/// theirs excuses another tenant's wait.
pub fn unsettled(site: &Site, state: &State, unwritable: Option<&str>) -> Vec<String> {
    let is_judged = |namespace: &str| Some(namespace) != unwritable;
    let pods = state.pods.values().filter(|pod| is_judged(&pod.namespace)).filter_map(|pod| {
        Some(format!("pod {}/{} {}", pod.namespace, pod.name, pod_fault(site, state, pod)?))
    });
    let claims =
        state.claims.values().filter(|claim| is_judged(&claim.namespace)).filter_map(|claim| {
            Some(format!(
                "claim {}/{} {}",
                claim.namespace,
                claim.name,
                claim_fault(site, state, claim)?
            ))
        });
    let excesses = state.excesses().into_iter().map(|Excess { pod, class, units }| {
        format!("pod {}/{} runs on {units} {class} that it has not booked", pod.namespace, pod.name)
    });
    let earmarked = state.claims.values().filter(|claim| !claim.earmark.is_empty());
    // All earmarks of one order count as one.
    let earmarks =
        earmarked.map(|it| (&it.class, if it.is_of_order { &it.set_uid } else { &it.earmark }));
    let earmarks = Vec::from_iter(BTreeSet::from_iter(earmarks));
    let twins = earmarks.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    let twins = twins.map(|pair| format!("class {} has two earmarks", pair[0].0));
    let stayers = idle_on_short_nodes(site, state, unwritable);
    pods.chain(claims)
        .chain(excesses)
        .chain(twins)
        .chain(stayers)
        .chain(loans::left_over(state, is_judged))
        .chain(sets::faults(site, state, is_judged))
        .collect()
}

/// A node may hold more than it serves only for running work, and for claims that cannot be written.
fn idle_on_short_nodes(site: &Site, state: &State, unwritable: Option<&str>) -> Vec<String> {
    let is_writable = |claim: &&Claim| Some(claim.namespace.as_str()) != unwritable;
    let idle = state.claims.values().filter(is_writable).filter(|claim| claim.phase == "Bound");
    let fault = |claim: &Claim| {
        let held = owned(state.held_on(&claim.node, &claim.class).filter(is_writable));
        let served = site.capacity(&claim.node, &claim.class);
        (held > served).then(|| {
            format!(
                "claim {}/{} is idle on {}, which serves {served} and holds {held}",
                claim.namespace, claim.name, claim.node
            )
        })
    };
    idle.filter_map(fault).collect()
}

fn pod_fault(site: &Site, state: &State, pod: &Pod) -> Option<String> {
    if pod.is_deleting {
        Some("is still being deleted".into())
    } else if !pod.stands_for.is_empty() {
        None
    } else if !pod.waits_for_us() {
        (pod.phase == "Pending").then(|| "is past the gate and does not start".into())
    } else if pod.waits_for.is_empty() {
        Some("waits without a reason".into())
    } else if !pod.set.is_empty() || !pod.gang.is_empty() {
        let member = sets::member_for(site, state, pod)?;
        Some(format!("is stranded ({}), though {} is idle", pod.waits_for, member.name))
    } else {
        let set = usable_set(state, pod)?;
        let node = room(site, state, &pod.namespace, &units_of(pod, &set)?, &set, &pod.selector)?;
        Some(format!("is stranded ({}), though its set fits {node}", pod.waits_for))
    }
}

fn claim_fault(site: &Site, state: &State, claim: &Claim) -> Option<String> {
    let live =
        || state.pods.values().filter(|pod| pod.is_live() && pod.namespace == claim.namespace);
    let is_in_use = live().any(|pod| pod.consumer == claim.consumer);
    let is_wanted = live().any(|pod| is_in_set(claim, pod) || claim.is_template_of(pod));
    if !claim.consumer.is_empty() && !is_in_use {
        Some("is attached to a consumer that has no live pod".into())
    } else if claim.has_finalizer != is_in_use {
        Some(
            if is_in_use {
                "is in use without our finalizer"
            } else {
                "is idle and keeps our finalizer"
            }
            .into(),
        )
    } else if claim.is_template && !is_wanted {
        Some("is a template claim that has outlived its consumer".into())
    } else if claim.phase == "Released" {
        let has_expired = claim.due_at.is_some_and(|due| due <= claim.seen_at);
        (is_wanted && !has_expired).then(|| "is named, and has not queued again".into())
    } else if !is_wanted && claim.due_at.is_some_and(|due| due <= claim.seen_at) {
        Some("is past its time, and is not released".into())
    } else if claim.is_held() && (claim.held == claim.count || claim.is_template) {
        (!claim.earmark.is_empty() && claim.waits_for.is_empty())
            .then(|| "has an earmark, and does not wait".into())
    } else if claim.is_deleting && claim.is_held() {
        None
    } else if claim.waits_for.is_empty() {
        Some("waits without a reason".into())
    } else if claim.is_held() && is_wanted {
        None
    } else if claim.held > claim.count {
        Some("is idle, and has not shrunk".into())
    } else if is_wanted && !is_in_use {
        // It is booked with the rest of a set, which is judged with its pod.
        None
    } else if claim.is_of_order && !is_in_use {
        // Where it may go depends on the other members.
        None
    } else if is_in_use {
        (!live().any(|pod| pod.consumer == claim.consumer && pod.waits_for_us()))
            .then(|| "is not held, though its pod is past the gate".into())
    } else {
        // A held claim may not grow by moving away from its owner. Any other takes what there is.
        let selector = if claim.is_held() { &claim.recorded_selector } else { &Labels::new() };
        let node = room(
            site,
            state,
            &claim.namespace,
            &[(claim.class.clone(), claim.count)].into(),
            &[claim],
            selector,
        )?;
        Some(format!("waits ({}), though it fits {node}", claim.waits_for))
    }
}

fn is_in_set(claim: &Claim, pod: &Pod) -> bool {
    claim.is_for(pod) || claim.namespace == pod.namespace && pod.named.contains(&claim.name)
}

/// The claims that the pod names or that are for its VM; `None` if it has to wait for one of them.
fn usable_set<'a>(state: &'a State, pod: &Pod) -> Option<Vec<&'a Claim>> {
    let set: Vec<_> = state
        .claims
        .values()
        .filter(|claim| is_in_set(claim, pod) || claim.consumer == pod.consumer)
        .collect();
    let is_complete = pod.named.iter().all(|name| set.iter().any(|claim| claim.name == *name));
    let is_free = |claim: &&Claim| {
        !claim.is_deleting
            && claim.phase != "Released"
            && (claim.consumer.is_empty() || claim.consumer == pod.consumer)
    };
    (is_complete && set.iter().all(is_free)).then_some(set)
}

/// What the set takes of a node, which is more than the pod asks for if a claim has grown. `None` if it is less.
fn units_of(pod: &Pod, set: &[&Claim]) -> Option<Units> {
    if pod.named.is_empty() {
        return Some(pod.units.clone());
    }
    let mut units = pod.templates.clone();
    for claim in set.iter().filter(|claim| !claim.is_template) {
        *units.entry(claim.class.clone()).or_default() += claim.units();
    }
    pod.units.iter().all(|(class, asked)| units.get(class) >= Some(asked)).then_some(units)
}

/// A node with room for `units`, if the budgets allow them. What `set` has already is not needed again.
fn room<'a>(
    site: &'a Site,
    state: &State,
    namespace: &str,
    units: &Units,
    set: &[&Claim],
    selector: &Labels,
) -> Option<&'a String> {
    let is_other = |claim: &&Claim| !set.contains(claim);
    let within_limits = site.limits.iter().all(|limit| {
        let wanted: u32 = units
            .iter()
            .filter(|(class, _)| limit.counts(namespace, class))
            .map(|(_, units)| units)
            .sum();
        wanted + total(state.charged_to(limit).filter(is_other)) <= limit.units
    });
    let has_room = |node: &&String| {
        units.iter().all(|(class, wanted)| {
            let saves = |claim: &&Claim| {
                claim.class == *class && claim.earmark == **node && !claim.is_deleting
            };
            let served = site.capacity(node, class);
            let taken = owned(state.held_on(node, class).filter(is_other));
            if *wanted <= owned(state.held_on(node, class).filter(|claim| !is_other(claim))) {
                return wanted + taken <= served;
            }
            // A Lost claim has first right to its last node.
            let is_lost_here = |claim: &&Claim| {
                claim.phase == "Lost"
                    && claim.node == **node
                    && claim.class == *class
                    && claim.held <= served
            };
            let is_returning = set.iter().any(is_lost_here);
            let kept =
                if is_returning { 0 } else { total(state.claims.values().filter(is_lost_here)) };
            state.claims.values().filter(saves).all(|claim| !is_other(&claim))
                && wanted + taken + kept <= served
        })
    };
    site.nodes
        .keys()
        .filter(|node| site.suits(node, selector))
        .find(has_room)
        .filter(|_| within_limits)
}
