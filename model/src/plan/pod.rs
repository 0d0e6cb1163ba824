//! Writes to pods, and what a consumer is told.

use gpuclaim_api::conditions::POD_CLAIMS_READY;
use gpuclaim_api::names::{NODE_ANNOTATION, RETRY_ANNOTATION};
use serde_json::{Value, json};

use super::booking::regarding;
use super::{Planner, Wait, Warning};
use crate::ledger::Consumer;
use crate::objects::{Claim, Condition, Kind, Name, Pod, Toleration, Vm};
use crate::schedule::Member;
use crate::{Purpose, Regarding, Waited, Write};

impl Planner<'_> {
    /// Pins and ungates in one write, so that the scheduler never sees the pod without its pin.
    pub(super) fn ungate_pod(
        &self,
        pod: &Pod,
        node: Option<&Name>,
        members: &[Member<'_>],
    ) -> Option<Write> {
        let needs = &pod.pending.as_ref()?.needs;
        let mut patch = json!({});
        if let Some(node) = node {
            patch["metadata"] = json!({"annotations": {NODE_ANNOTATION: node}});
            let required = json!({"nodeSelectorTerms": needs.terms_pinned_to(node)});
            patch["spec"]["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
        }
        self.add_tolerations(pod, members, &mut patch);
        Some(self.lift_gate(pod, patch))
    }

    /// Lifts our gate, if the pod has it. A new `mark` makes the scheduler try a pod that it has turned down.
    pub(super) fn hand_to_scheduler(
        &self,
        pod: &Pod,
        members: &[Member<'_>],
        mark: Option<&Name>,
    ) -> Write {
        let mut patch = json!({});
        if let Some(mark) = mark {
            patch["metadata"] = json!({"annotations": {RETRY_ANNOTATION: mark}});
        }
        self.add_tolerations(pod, members, &mut patch);
        if pod.is_gated() {
            return self.lift_gate(pod, patch);
        }
        Write::patch(Kind::Pod, &pod.meta, Purpose::WakePod, patch)
    }

    fn lift_gate(&self, pod: &Pod, mut patch: Value) -> Write {
        patch["spec"]["schedulingGates"] = Value::Null;
        let waited = Some(Waited::AtGate(self.since(pod.meta.created)));
        Write { waited, ..Write::patch(Kind::Pod, &pod.meta, Purpose::Ungate, patch) }
    }

    /// Those of its classes and claims that the pod lacks.
    pub(super) fn missing_tolerations(&self, pod: &Pod, members: &[Member<'_>]) -> Vec<Toleration> {
        let classes = members.iter().filter_map(|member| self.ledger.class(&member.class));
        let of_claims =
            members.iter().filter_map(|member| member.claim).flat_map(Claim::tolerations);
        let wanted = classes.flat_map(|class| &class.spec.tolerations).chain(of_claims);
        pod.pending.as_ref().map_or_else(Vec::new, |pending| pending.needs.missing(wanted))
    }

    fn add_tolerations(&self, pod: &Pod, members: &[Member<'_>], patch: &mut Value) {
        let missing = self.missing_tolerations(pod, members);
        if let Some(pending) = pod.pending.as_ref().filter(|_| !missing.is_empty()) {
            patch["spec"]["tolerations"] =
                json!([&pending.needs.tolerations[..], &missing].concat());
        }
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
        let told = consumer.waiting.and_then(|pod| pod.claims_ready.as_ref());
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
