//! The priority with which a claim or a workload queues.

use crate::ledger::{Consumer, Ledger};
use crate::objects::{Budget, Claim, Name, PriorityClass};

/// A template claim has that of its workload, and a member of a gang that of its pods.
pub(crate) fn claim_priority(ledger: &Ledger, claim: &Claim) -> i32 {
    let gang = claim.membership.iter().filter(|it| it.is_of_gang);
    if let Some(pod) = gang.flat_map(|it| ledger.gang_pods(&it.set)).next() {
        return capped(ledger, claim.meta.namespace(), pod.priority);
    }
    match claim.owner.as_ref().and_then(|owner| ledger.consumer(&owner.id())) {
        Some(consumer) => consumer_priority(ledger, &consumer),
        None => {
            capped(ledger, claim.meta.namespace(), value_of(ledger, claim.priority_class.as_ref()))
        }
    }
}

pub(crate) fn consumer_priority(ledger: &Ledger, consumer: &Consumer<'_>) -> i32 {
    let of_vmi = || value_of(ledger, consumer.vmi.and_then(|vmi| vmi.priority_class.as_ref()));
    let priority = consumer.pod().map_or_else(of_vmi, |pod| pod.priority);
    capped(ledger, &consumer.reference.key.namespace, priority)
}

/// As for a pod, the default class stands in for none. Here it also does for one that has been deleted.
fn value_of(ledger: &Ledger, name: Option<&Name>) -> i32 {
    let default = || ledger.all::<PriorityClass>().find(|class| class.is_default);
    let named = name.and_then(|name| ledger.store.named::<PriorityClass>(name));
    named.or_else(default).map_or(0, |class| class.value)
}

pub(crate) fn capped(ledger: &Ledger, namespace: &Name, priority: i32) -> i32 {
    let cap = |name: &Name| ledger.store.named::<Budget>(name)?.max_priority;
    ledger.budgets_selecting(namespace).filter_map(cap).fold(priority, i32::min)
}
