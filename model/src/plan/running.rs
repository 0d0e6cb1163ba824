//! A consumer whose pod is past the gate. Nothing here moves it.

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::WaitReason;

use super::booking::Member;
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::{Consumer, Signal, Takeover};
use crate::objects::{Claim, Kind, Node, named_claims};

impl<'a> Planner<'a> {
    pub(super) fn running(&mut self, consumer: &Consumer<'a>) {
        let (ledger, id) = (self.ledger, consumer.id());
        if self.takeable(consumer).into_iter().any(|claim| self.take_over(consumer, claim)) {
            return;
        }
        let note = consumer.released.iter().find_map(|pod| self.unscheduled(consumer, pod));
        if self.has_writes() {
            return;
        }
        for claim in ledger.attached_claims(&id) {
            let lost = claim.is_lost().then(|| {
                let node = claim.status.node.as_deref().unwrap_or("its node");
                Wait::new(WaitReason::Capacity, format!("Node {node} has failed under {}. This ends when the node returns, or when the pod is gone and another node has room", consumer.reference))
            });
            self.write(self.set_status(
                claim,
                claim.status.clone(),
                Waiting::Set(lost.as_ref().or(note.as_ref())),
            ));
        }
        self.delete_strays(consumer, &[]);
        consumer.released.iter().for_each(|pod| self.write(self.tell_pod(pod, None)));

        let behind = consumer.released.first().map(|pod| {
            Wait::new(
                WaitReason::InUse,
                format!(
                    "The claims of {} are in use by its pod {}. This ends when that pod is gone",
                    consumer.reference,
                    pod.meta.name()
                ),
            )
        });
        self.write(consumer.pod_to_release().and_then(|pod| self.tell_pod(pod, behind.as_ref())));
        self.warn(consumer, note.as_ref());
    }

    /// The claims of its set that do not cover it.
    fn takeable(&mut self, consumer: &Consumer<'a>) -> Vec<&'a Claim> {
        let (ledger, id, vm) = (self.ledger, consumer.id(), consumer.vm().map(|vm| vm.name));
        let keys: Vec<_> = named_claims(consumer.annotation)
            .map(|name| consumer.reference.key.sibling(name))
            .collect();
        keys.iter().for_each(|key| self.wake_on_object(Kind::Claim, key));
        let is_free = |claim: &&Claim| {
            claim.status.attached.is_none()
                && !claim.is_template
                && claim.status.phase != ClaimPhase::Released
                && (claim.is_protected() || !claim.meta.is_deleting)
                && (claim.for_vm.is_none() || claim.for_vm == vm)
        };
        let free = keys
            .iter()
            .filter_map(|key| ledger.get(key))
            .chain(ledger.claims_for(consumer))
            .filter(is_free);
        ledger.claims_of(&id).filter(|claim| claim.is_lost()).chain(free).collect()
    }

    fn take_over(&mut self, consumer: &Consumer<'a>, claim: &'a Claim) -> bool {
        let Some(takeover) = self.ledger.takeover(consumer, claim) else { return false };
        let node = takeover.node;
        self.wake_on(Signal::Node(node.clone()));
        if !self.has_room_to_take_over(claim, &takeover)
            || self.may_take_over(claim, &takeover).is_err()
        {
            return false;
        }
        if !self.prepare(&[Member::of(claim)], node, Some(&consumer.reference)) {
            return true;
        }
        // The template gives way first, so that the node is never seen to hold more than it serves. In
        // between, the pod itself keeps others off its units.
        let write = match takeover.template {
            Some((template, given)) => {
                let status = match template.status.held - given {
                    0 => self.pending(template),
                    left => self.held(template, node, left, Some(&consumer.reference)),
                };
                self.set_status(template, status, Waiting::Set(None))
            }
            None => self.set_status(
                claim,
                self.held(claim, node, claim.units(), Some(&consumer.reference)),
                Waiting::Set(None),
            ),
        };
        self.write(write);
        true
    }

    fn may_take_over(&mut self, claim: &Claim, takeover: &Takeover<'_>) -> Result<(), Wait> {
        if claim.is_charged() {
            return Ok(());
        }
        self.may_order(claim.meta.namespace(), self.class_of(&claim.class)?, claim.count)?;
        self.may_buy(claim.meta.namespace(), &takeover.purchase)
    }

    fn has_room_to_take_over(&self, claim: &Claim, takeover: &Takeover<'_>) -> bool {
        let (ledger, name) = (self.ledger, takeover.node);
        let (Some(node), Some(resource)) =
            (ledger.facts.named::<Node>(name), ledger.resource_of(&claim.class))
        else {
            return false;
        };
        if claim.home() == Some(name) {
            return node.down_since.is_none();
        }
        let standing = ledger.standing(&claim.class, name);
        let is_returning =
            claim.status.attached.is_some() && claim.status.node.as_ref() == Some(name);
        let extra = claim.units() - takeover.in_use;
        let others = ledger
            .held(name, resource)
            .saturating_sub(takeover.template.map_or(0, |(_, given)| given));
        node.down_since.is_none()
            && others + claim.units() <= ledger.served(node, resource)
            && extra <= ledger.free(node, resource)
            && (is_returning
                || (ledger.rules.enabled
                    && standing
                        .is_some_and(|it| it.is_eligible || (extra == 0 && !it.is_conflicted))))
    }
}
