//! Records on each claim what its pod needs. That is done while the pod exists, since it may be gone
//! before the claim is detached, and the leader may have changed by then.

use std::sync::Arc;

use super::Planner;
use super::claim_status::Waiting;
use crate::ledger::Consumer;
use crate::objects::{
    Claim, ClaimStatus, ConsumerRef, Kind, LastUse, Name, Pod, PodNeeds, Resources, Vm,
};

impl Planner<'_> {
    /// What a claim is to remember once it is held for this consumer, or for none.
    pub(super) fn last_use_once_held(
        &self,
        claim: &Claim,
        consumer: Option<&ConsumerRef>,
    ) -> Option<Arc<LastUse>> {
        let old = &claim.status.last_use;
        if claim.is_template {
            return None;
        }
        let newcomer = consumer.filter(|it| !claim.is_attached_to(&it.id()));
        let Some(consumer) = newcomer.and_then(|it| self.ledger.consumer(&it.id())) else {
            // A claim that was booked with no record may have been used, so it is given none.
            return old.clone().or_else(|| (!claim.is_charged()).then(Arc::default));
        };
        let template = self.template_of(&consumer);
        let pod = consumer.pod();
        if let Some(new) = pod.and_then(|pod| self.last_use(&consumer, pod, template.clone())) {
            return Some(new.into());
        }
        if old.as_ref().is_some_and(|old| self.is_same_start(&consumer, old)) {
            return old.clone();
        }
        let user = Some(user(&consumer));
        let needs = PodNeeds::unknown("PodNotSeen");
        Some(LastUse { user, template, needs, requests: Resources::default() }.into())
    }

    /// Whether it is the same VM with the same settings, which will get the same pod again.
    pub(super) fn is_same_start(&self, consumer: &Consumer<'_>, last_use: &LastUse) -> bool {
        last_use.user == Some(user(consumer))
            && last_use.template.is_some()
            && last_use.template == self.template_of(consumer)
    }

    /// For an attached claim whose pod came after the attachment.
    pub(super) fn record_use(&mut self, claim: &Claim, consumer: &ConsumerRef) {
        let consumer = self.ledger.consumer(&consumer.id()).filter(|_| !claim.is_template);
        let Some((consumer, pod)) =
            consumer.and_then(|it| it.placed.first().copied().map(|pod| (it, pod)))
        else {
            return;
        };
        let old = claim.status.last_use.as_deref();
        let template = old.and_then(|old| old.template.clone()).or(self.template_of(&consumer));
        let new = self.last_use(&consumer, pod, template);
        if let Some(new) = new.filter(|new| Some(new) != old) {
            let status = ClaimStatus { last_use: Some(new.into()), ..claim.status.clone() };
            self.write(self.set_status(claim, status, Waiting::AsItIs));
        }
    }

    fn last_use(
        &self,
        consumer: &Consumer<'_>,
        pod: &Pod,
        template: Option<Name>,
    ) -> Option<LastUse> {
        let last_use = LastUse {
            user: Some(user(consumer)),
            template,
            needs: pod.needs.as_deref()?.clone(),
            requests: self.ledger.load(&pod.requests),
        };
        Some(last_use.bounded())
    }

    /// The digest of its VM's template, unless that has been edited or created anew since the VMI was made.
    fn template_of(&self, consumer: &Consumer<'_>) -> Option<Name> {
        let vm = self.ledger.get::<Vm>(&consumer.vm()?)?;
        let vmi = consumer.vmi?;
        let is_current =
            vmi.may_be_of(vm) && vmi.vm_generation.is_none_or(|it| it == vm.generation);
        is_current.then(|| vm.digest.clone())
    }
}

fn user(consumer: &Consumer<'_>) -> (Kind, Name) {
    (consumer.reference.kind, consumer.reference.key.name.clone())
}
