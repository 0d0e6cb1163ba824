//! What may be done to idle claims, and what must have been done once all is at rest.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuclaim_api::conditions::{RESIZING, WAITING};

use super::judge::ensure;
use super::rest::{fitting_node, is_kept};
use crate::objects::{Claim, Class, Needs, Node, Pod, Vmi, named_claims};
use crate::tests::world::api::Api;
use crate::tests::world::{World, naive};

/// Past its `expiresAt`, or idle for longer than it may be.
fn is_overdue(api: &Api, claim: &Claim) -> bool {
    let class = &naive::class_of(api, &claim.class).unwrap().spec;
    let spans = claim.release_after_idle.or(class.default_idle).into_iter().chain(class.max_idle);
    let idle_until = spans.filter_map(|span| Some(claim.status.idle_since? + span));
    idle_until.chain(claim.expires_at).any(|time| time <= api.now)
}

/// Whether a VMI or pod that has not ended could have the claim in its set.
fn is_named(api: &Api, claim: &Claim) -> bool {
    let is_near = |key: &crate::objects::Key| key.namespace == claim.meta.key.namespace;
    let vmis = api.all::<Vmi>().filter(|vmi| !vmi.has_ended && is_near(&vmi.meta.key));
    let pods = api.all::<Pod>().filter(|pod| !pod.has_ended && is_near(&pod.meta.key));
    let annotations = vmis.map(|it| &it.annotation).chain(pods.map(|it| &it.annotation));
    claim.for_vm.is_some()
        || annotations.flat_map(|it| named_claims(it.as_ref())).any(|name| name == claim.name())
}

/// Only an idle claim gives up units: all when it is overdue, or those above its count.
pub fn may_give_up(api: &Api, old: &Claim, new: &Claim) -> bool {
    old.status.attached.is_none()
        && if new.is_released() { is_overdue(api, old) } else { new.status.held == old.count }
}

pub fn judge_repacking(api: &Api, old: &Claim, new: &Claim) -> Result<(), String> {
    let (key, Some(time)) = (&old.meta.key, new.status.repacked_at) else { return Ok(()) };
    if old.status.repacked_at == Some(time) {
        return Ok(());
    }
    let has_rested =
        old.status.repacked_at.is_none_or(|last| last + Duration::from_hours(1) <= time);
    let is_move =
        old.home().is_some() && new.home().is_some() && old.status.held == new.status.held;
    ensure(
        has_rested
            && is_move
            && old.status.attached.is_none()
            && !naive::class_of(api, &old.class).unwrap().spec.stays_on_cordon,
        || format!("{key} was repacked, but had to stay: {:?}", old.status),
    )
}

pub fn check_at_rest(world: &World) -> Result<(), String> {
    let api = &world.api;
    for claim in api.all::<Claim>().filter(|it| !it.is_template && !it.meta.is_deleting) {
        let (key, held) = (&claim.meta.key, claim.status.held);
        let is_alone = claim.status.attached.is_none() && !is_named(api, claim);
        ensure(!is_alone || !is_overdue(api, claim) || claim.is_released(), || {
            format!("{key} is not released")
        })?;
        ensure(!claim.is_expired() || is_overdue(api, claim), || {
            format!("{key} was extended in vain")
        })?;
        ensure(!is_alone || held <= claim.count, || format!("{key} has not shrunk"))?;
        let has = |kind| claim.status.conditions.get(kind).is_some();
        ensure(
            claim.is_resizing() == (has(RESIZING) && has(WAITING))
                && claim.is_resizing() == has(RESIZING),
            || {
                format!(
                    "promise 7: {key} holds {held} of {}: {:?}",
                    claim.count, claim.status.conditions
                )
            },
        )?;
        if claim.home().is_some() && held < claim.count && is_alone && !is_kept(api, claim) {
            let want = [(claim.class.clone(), claim.count, Some(claim))];
            let node = fitting_node(api, &key.namespace, &want, &Needs::default());
            ensure(node.is_none(), || format!("{key} has not grown, but fits {node:?}"))?;
        }
    }
    api.all::<Class>().try_for_each(|class| check_earmarks(api, class))
}

/// Every timer has run out, so all who wait are starving.
fn check_earmarks(api: &Api, class: &Class) -> Result<(), String> {
    let claims = || api.all::<Claim>().filter(|claim| claim.class == *class.name());
    let nodes: BTreeSet<_> = claims().filter_map(Claim::earmark).collect();
    ensure(nodes.len() <= 1, || format!("class {} has the earmarks {nodes:?}", class.name()))?;
    let waits = |claim: &Claim| {
        claim.status.conditions.get(WAITING).is_some_and(|it| it.reason == "Capacity")
    };
    if let Some(claim) = claims().find(|claim| claim.earmark().is_some() && !waits(claim)) {
        return Err(format!("{} has an earmark, and does not wait for capacity", claim.meta.key));
    }
    // Any older waiter could be of two classes, and be held up in the other.
    let has_any = api.all::<Claim>().any(|claim| claim.earmark().is_some());
    let could_fit = |claim: &Claim| {
        let is_large = |node: &Node| claim.count <= naive::served(api, node, &class.spec.resource);
        api.all::<Node>().any(|node| naive::is_eligible(api, class, node) && is_large(node))
    };
    let is_plain = |claim: &Claim| {
        !claim.is_charged()
            && !claim.is_template
            && !claim.meta.is_deleting
            && !is_kept(api, claim)
            && !is_named(api, claim)
    };
    match claims().find(|claim| !has_any && is_plain(claim) && waits(claim) && could_fit(claim)) {
        Some(claim) => Err(format!("{} starves, and no node is earmarked", claim.meta.key)),
        None => Ok(()),
    }
}
