//! A ResourceQuota counts a pod from its creation, even while it waits. So a pod that asks for more than its
//! own idle claims hold must leave enough of the quota for the owners of its namespace's other idle claims.

use std::cell::LazyCell;

use super::Halt;
use super::view::View;
use crate::ledger::{Consumer, Ledger};
use crate::objects::{Claim, ConsumerRef, Name, Pod, named_claims};

/// Why the pod is refused, if it is.
pub(super) fn refusal(
    view: &View<'_>,
    pod: &Pod,
    vmi: Option<&ConsumerRef>,
) -> Result<Option<String>, Halt> {
    let ledger = view.ledger;
    let named: Vec<_> = named_claims(pod.annotation.as_ref()).collect();
    let vm = vmi.filter(|_| pod.is_raw() && !pod.is_migration_target);
    let set = pod.claim_set.as_ref().or(pod.gang.as_ref().map(|gang| &gang.set));
    let is_own = |claim: &Claim| {
        named.contains(&claim.name().as_str())
            || claim.membership.as_ref().is_some_and(|it| Some(&it.set.name) == set)
            || vm.is_some_and(|vm| claim.for_vm.as_ref() == Some(&vm.key.name))
    };
    for (resource, asked) in pod.requests.iter().filter(|(name, _)| ledger.is_class_resource(name))
    {
        let is_idle = |claim: &&Claim| {
            awaits_its_pod(ledger, claim) && ledger.resource_of(&claim.class) == Some(resource)
        };
        // The usual owner is let in with no look at the rest of its namespace.
        let own = named.iter().filter_map(|name| view.get::<Claim>(&view.key(name)));
        if asked <= own.filter(is_idle).map(Claim::units).sum() {
            continue;
        }
        let idle = ledger.store.in_namespace::<Claim>(&view.namespace).filter(is_idle);
        let (own, others): (Vec<_>, Vec<_>) = idle.partition(|claim| is_own(claim));
        let needed: u64 = others.into_iter().map(Claim::units).sum();
        if needed == 0 || asked <= own.into_iter().map(Claim::units).sum() {
            continue;
        }
        let by_others = LazyCell::new(|| asked_by_other_pods(view, pod, resource));
        for quota in view.quotas()?.filter(|quota| !quota.is_scoped) {
            let Some((most, counted)) = quota.on(resource) else { continue };
            let used = counted.max(*by_others);
            if used.saturating_add(asked).saturating_add(needed) > most {
                return Ok(Some(message(quota.meta.name(), resource, [most, used, needed, asked])));
            }
        }
    }
    Ok(None)
}

/// Whether the claim has its units and a pod is yet to come for it, so that no quota counts them now.
fn awaits_its_pod(ledger: &Ledger, claim: &Claim) -> bool {
    let has_pod = |user: Consumer<'_>| user.waiting.is_some() || !user.placed.is_empty();
    // This runs for each claim of a namespace, and most are told by one lookup.
    let is_used = |by: &ConsumerRef| ledger.live_pods(&by.id()).next().is_some();
    claim.is_charged()
        && !claim.is_template
        && !claim.meta.is_deleting
        && !claim.status.attached.as_deref().is_some_and(is_used)
        && !ledger.users(claim).any(has_pod)
}

/// A quota counts a pod only after all webhooks have passed it, and a Job creates many at once.
fn asked_by_other_pods(view: &View<'_>, pod: &Pod, resource: &Name) -> u64 {
    let store = &view.ledger.store;
    // The quota stops counting a deleted pod when its grace is over, even if the pod stays.
    let stored = store
        .in_namespace::<Pod>(&view.namespace)
        .filter(|it| !it.has_ended && !it.meta.is_deleting);
    let is_coming = |other: &&Pod| {
        other.meta.key != pod.meta.key && store.get::<Pod>(&other.meta.key).is_none()
    };
    let coming = view.live.admitted.iter().filter(is_coming);
    stored.chain(coming).fold(0, |sum, pod| sum.saturating_add(pod.requests.get(resource)))
}

fn message(quota: &Name, resource: &Name, [most, used, needed, asked]: [u64; 4]) -> String {
    format!(
        "ResourceQuota {quota} allows {most} of {resource}. Pods use {used}, and idle GPUClaims need {needed} for their owners' next start, which leaves no room for {asked} more. Name one of those claims, delete one, or ask for a higher quota"
    )
}
