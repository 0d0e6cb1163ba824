//! A ResourceQuota counts a pod from its creation, even while it waits. So a pod that asks for GPUs beyond
//! its claims must leave enough of the quota for the owners of its namespace's idle claims.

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
    let vm = vmi.filter(|_| pod.annotation.is_none() && !pod.is_migration_target);
    let is_own = |claim: &Claim| {
        named.contains(&claim.name().as_str())
            || vm.is_some_and(|vm| claim.for_vm.as_ref() == Some(&vm.key.name))
    };
    for (resource, asked) in pod.requests.iter().filter(|(name, _)| ledger.is_class_resource(name))
    {
        let has_resource = |claim: &&Claim| ledger.resource_of(&claim.class) == Some(resource);
        let own = named.iter().filter_map(|name| view.get::<Claim>(&view.key(name)));
        if asked <= own.filter(has_resource).map(Claim::units).sum() {
            continue;
        }
        let claims = ledger.facts.in_namespace::<Claim>(&view.namespace);
        let claims =
            claims.filter(|claim| !claim.is_template && claim.is_charged()).filter(has_resource);
        let (own, others): (Vec<_>, Vec<_>) = claims.partition(|claim| is_own(claim));
        let idle = others.into_iter().filter(|claim| awaits_its_pod(ledger, claim));
        let needed: u64 = idle.map(Claim::units).sum();
        if needed == 0 || asked <= own.into_iter().map(Claim::units).sum() {
            continue;
        }
        for quota in view.quotas()?.filter(|quota| !quota.is_scoped) {
            let Some((most, used)) = quota.on(resource) else { continue };
            if used.saturating_add(asked).saturating_add(needed) > most {
                return Ok(Some(message(quota.meta.name(), resource, [most, used, needed, asked])));
            }
        }
    }
    Ok(None)
}

/// Whether a pod is yet to come for the claim, so that no quota counts its units now.
fn awaits_its_pod(ledger: &Ledger, claim: &Claim) -> bool {
    let has_pod = |user: Consumer<'_>| user.gated.is_some() || !user.released.is_empty();
    !claim.meta.is_deleting && !ledger.users(claim).any(has_pod)
}

fn message(quota: &Name, resource: &Name, [most, used, needed, asked]: [u64; 4]) -> String {
    format!(
        "ResourceQuota {quota} allows {most} of {resource}. Pods use {used}, and idle GPUClaims need {needed} for their owners' next start, which leaves no room for {asked} more. Name one of those claims, delete one, or ask for a higher quota"
    )
}
