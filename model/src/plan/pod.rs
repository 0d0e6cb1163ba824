//! Writes to pods, and what a consumer is told.

use gpuclaim_api::conditions::POD_CLAIMS_READY;
use gpuclaim_api::names::NODE_ANNOTATION;
use serde_json::json;

use super::booking::regarding;
use super::{Planner, Wait, Warning};
use crate::ledger::Consumer;
use crate::objects::{Condition, Kind, Name, Pod, Toleration, Vm};
use crate::{Purpose, Regarding, Waited, Write};

impl Planner<'_> {
    /// Pins and ungates in one write, so that the scheduler never sees the pod without its pin.
    pub(super) fn ungate_pod(
        &self,
        pod: &Pod,
        node: Option<&Name>,
        tolerations: Vec<&Toleration>,
    ) -> Option<Write> {
        let needs = &pod.pending.as_ref()?.needs;
        let mut patch = json!({"spec": {"schedulingGates": null}});
        if let Some(node) = node {
            patch["metadata"] = json!({"annotations": {NODE_ANNOTATION: node}});
            let required = json!({"nodeSelectorTerms": needs.terms_pinned_to(node)});
            patch["spec"]["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        }
        let missing = needs.missing(tolerations);
        if !missing.is_empty() {
            patch["spec"]["tolerations"] = json!([&needs.tolerations[..], &missing].concat());
        }
        let waited = Some(Waited::AtGate(self.since(pod.meta.created)));
        Some(Write { waited, ..Write::patch(Kind::Pod, &pod.meta, Purpose::Ungate, patch) })
    }

    /// A pod that never waited gets no condition.
    pub(super) fn tell_pod(&self, pod: &Pod, wait: Option<&Wait>) -> Option<Write> {
        let old = pod.claims_ready.as_deref();
        let new = match wait {
            Some(wait) => {
                Condition::new(POD_CLAIMS_READY, false, wait.reason.as_str(), &wait.message)
            }
            None => old.map(|_| {
                Condition::new(POD_CLAIMS_READY, true, "Ready", "The pod waits for no claim")
            })?,
        };
        let is_told = old.is_some_and(|old| {
            (&old.status, &old.reason, &old.message) == (&new.status, &new.reason, &new.message)
        });
        let has_waited = old.is_some_and(|old| !old.holds());
        let purpose = if has_waited && wait.is_some() { Purpose::Reword } else { Purpose::Explain };
        let status = json!({"conditions": [new.after(old, self.stamp())]});
        (!is_told && !pod.meta.is_deleting)
            .then(|| Write::status(Kind::Pod, &pod.meta, purpose, status))
    }

    /// One event for each change of reason, on the consumer and on its VirtualMachine.
    pub(super) fn warn(&mut self, consumer: &Consumer<'_>, wait: Option<&Wait>) {
        let told = consumer.gated.and_then(|pod| pod.claims_ready.as_ref());
        let vm = consumer.vm().and_then(|key| self.ledger.get::<Vm>(&key));
        let objects = [regarding(&consumer.reference)].into_iter();
        let objects = objects.chain(vm.map(|vm| Regarding::new(Kind::Vm, &vm.meta)));
        let warning = |object: Regarding| {
            let (reason, message) = wait.map(|wait| (wait.reason.as_str(), &wait.message))?;
            Some(Warning {
                topic: format!("{} {reason}", object.uid).into(),
                event: object.warning(reason, message),
                is_known: told.is_some_and(|told| told.reason == reason),
            })
        };
        self.plan.warnings = Some(objects.filter_map(warning).collect());
    }
}
