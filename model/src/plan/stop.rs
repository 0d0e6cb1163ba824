//! Stops work that has agreed to it. These are deletions and not evictions, so no disruption budget holds them up:
//!
//! 1. its pods get the condition `DisruptionTarget`, which a Job's failure policy reads;
//! 2. its VMI is deleted, so that KubeVirt shuts the guest down;
//! 3. its pods are deleted, or their grace is cut short.

use serde_json::json;

use super::Planner;
use crate::objects::{
    Claim, Condition, ConsumerRef, DISRUPTION_TARGET, Kind, STOP_REASON, Vm, Vmi,
};
use crate::purpose::Purpose;
use crate::write::{Regarding, Write};

impl Planner<'_> {
    /// Those of the next stage.
    pub(super) fn writes_to_stop(
        &self,
        claim: &Claim,
        consumer: &ConsumerRef,
        reason: &'static str,
        message: &str,
    ) -> Vec<Write> {
        let ledger = self.ledger;
        let Some(class) = ledger.class(&claim.class) else { return Vec::new() };
        let pods = || ledger.live_pods(&consumer.id());
        let event = |kind, meta| Some(Regarding::new(kind, meta).warning(reason, message));
        // A write that is refused must not keep the deletion from being tried.
        let untold =
            pods().filter(|pod| !pod.is_disrupted && ledger.can_wake_pods(pod.meta.namespace()));
        let conditions = Vec::from_iter(untold.map(|pod| {
            let condition = Condition::new(DISRUPTION_TARGET, true, STOP_REASON, message)
                .after(None, self.stamp());
            let write = Write::status(
                Kind::Pod,
                &pod.meta,
                Purpose::Disrupt,
                json!({"conditions": [condition]}),
            );
            Write { event: event(Kind::Pod, &pod.meta), ..write.on_any_version() }
        }));
        if !conditions.is_empty() {
            return conditions;
        }
        let vmi = ledger
            .get::<Vmi>(&consumer.key)
            .filter(|it| it.meta.uid == consumer.uid && !it.meta.is_deleting && !it.has_ended);
        if let Some(vmi) = vmi {
            let vm = vmi.vm.as_ref().and_then(|_| ledger.get::<Vm>(&consumer.key));
            let event =
                vm.map_or_else(|| event(Kind::Vmi, &vmi.meta), |vm| event(Kind::Vm, &vm.meta));
            return vec![Write { event, ..Write::stop(Kind::Vmi, &vmi.meta, None) }];
        }
        // With no grace at all the pod would be gone at once, and nobody would confirm that its containers are.
        let most = class.spec.reclaim_grace.as_secs().max(1);
        pods()
            .filter(|pod| !pod.meta.is_deleting || u64::from(pod.grace) > most)
            .map(|pod| Write::stop(Kind::Pod, &pod.meta, Some(u64::from(pod.grace).clamp(1, most))))
            .collect()
    }
}
