//! What may be done to idle claims, and what must have been done once all is at rest.

use std::collections::BTreeSet;

use super::fits::{Want, fitting_node};
use super::judge::ensure;
use super::owners::Owners;
use crate::tests::world::api::Api;
use crate::tests::world::stored::{Claim, Class, Node, Stored};

/// Past its `expiresAt`, or idle for longer than it may be.
pub fn is_overdue(api: &Api, claim: &Claim) -> bool {
    let class = api.stored.class(&claim.class);
    let spans = claim.release_after_idle.or(class.default_idle).into_iter().chain(class.max_idle);
    let idle_until = spans.filter_map(|span| Some(claim.idle_since? + span));
    idle_until.chain(claim.expires_at).any(|time| time <= api.now)
}

/// Only an idle claim gives up units: all when it is overdue, or those above its count.
pub fn may_give_up(api: &Api, old: &Claim, new: &Claim) -> bool {
    old.attached.is_none()
        && if new.is_released() { is_overdue(api, old) } else { new.held == old.count }
}

pub fn check_at_rest(api: &Api, owners: &Owners) -> Result<(), String> {
    let stored = &api.stored;
    for claim in stored.all_claims().filter(|it| !it.is_template && it.attached.is_none()) {
        let (key, class) = (&claim.key, stored.class(&claim.class));
        let is_awaited = stored.is_named(claim) && !claim.is_deleting && class.max_idle.is_none();
        ensure(is_awaited || claim.held == 0 || !is_overdue(api, claim), || {
            format!("release: {key} is overdue, and still charged")
        })?;
        let is_up = |node: &Node| node.is_ready || (class.stays && node.is_cordoned);
        ensure(claim.home.iter().all(|home| stored.node(home).is_some_and(is_up)), || {
            format!("loss: {key} is held on a failed node")
        })?;
    }
    for claim in stored.all_claims().filter(|it| !it.is_template && !it.is_deleting) {
        let (key, held) = (&claim.key, claim.held);
        let is_alone = claim.attached.is_none() && !stored.is_named(claim);
        ensure(!is_alone || !is_overdue(api, claim) || claim.is_released(), || {
            format!("{key} is not released")
        })?;
        ensure(!claim.is_expired || is_overdue(api, claim), || {
            format!("{key} was extended in vain")
        })?;
        ensure(!is_alone || held <= claim.count, || format!("{key} has not shrunk"))?;
        let is_resizing = held > 0 && held != claim.count;
        ensure(
            is_resizing == claim.is_resizing && (!is_resizing || claim.reason.is_some()),
            || format!("promise 7: a new count is not explained: {claim:?}"),
        )?;
        if claim.home.is_some() && held < claim.count && stored.stands_alone(claim) {
            let want = [Want { units: claim.count, ..Want::of(claim) }];
            let is_lent = claim.lent.is_some()
                && stored.all_claims().any(|it| it.home == claim.home && it.borrowed > 0);
            let is_free_to_go =
                |node: &Node| claim.is_on(&node.name) || !(owners.was_used(key) || is_lent);
            let node = fitting_node(stored, &key.namespace, &want, is_free_to_go);
            ensure(node.is_none(), || format!("{key} has not grown, but fits {node:?}"))?;
        }
    }
    stored.classes.values().try_for_each(|class| check_earmarks(stored, class, owners))
}

/// Every timer has run out, so all who wait are starving.
fn check_earmarks(stored: &Stored, class: &Class, owners: &Owners) -> Result<(), String> {
    let claims = || stored.all_claims().filter(|claim| claim.class == class.name);
    let nodes: BTreeSet<_> = claims().filter_map(|claim| claim.earmark.as_ref()).collect();
    let holders: BTreeSet<_> = claims()
        .filter(|it| it.earmark.is_some())
        .map(|it| it.owner.as_ref().filter(|_| it.is_member))
        .collect();
    let is_one_order = holders.len() == 1 && !holders.contains(&None);
    ensure(nodes.len() <= 1 || is_one_order, || {
        format!("class {} has the earmarks {nodes:?}", class.name)
    })?;
    let waits = |claim: &Claim| claim.reason.as_deref() == Some("Capacity");
    if let Some(claim) = claims().find(|claim| claim.earmark.is_some() && !waits(claim)) {
        return Err(format!("{} has an earmark, and does not wait for capacity", claim.key));
    }
    // Any older waiter could be of two classes, and be held up in the other.
    if stored.all_claims().any(|claim| claim.earmark.is_some()) {
        return Ok(());
    }
    let could_fit = |claim: &Claim| {
        stored.nodes.values().any(|node| {
            stored.is_eligible(class, node) && claim.units() <= stored.served(node, &class.resource)
        })
    };
    let starves = |claim: &&Claim| {
        claim.home.is_none()
            && stored.stands_alone(claim)
            && !owners.was_used(&claim.key)
            && waits(claim)
            && could_fit(claim)
    };
    match claims().find(starves) {
        Some(claim) => Err(format!("{} starves, and no node is earmarked", claim.key)),
        None => Ok(()),
    }
}
