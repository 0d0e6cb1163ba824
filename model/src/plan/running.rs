//! A consumer whose pod is past the gate. Nothing here moves it.

use gpuclaim_api::conditions::WaitReason;

use super::booking::Member;
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::{Account, Consumer, Limit, Purchase, Signal, Takeover};
use crate::objects::{Claim, ConsumerId, Kind, Node, named_claims};

impl<'a> Planner<'a> {
    pub(super) fn running(&mut self, consumer: &Consumer<'a>) {
        let (ledger, id) = (self.ledger, consumer.id());
        self.complete_migration(consumer);
        if self.has_writes()
            || self.takeable(consumer).into_iter().any(|claim| self.take_over(consumer, claim))
        {
            return;
        }
        if ledger.claims_of(&id).any(|claim| self.restore_template(consumer, claim)) {
            return;
        }
        let note = consumer.ungated.iter().find_map(|pod| self.unscheduled(consumer, pod));
        if self.has_writes() {
            return;
        }
        self.explain_attached(&id, note.as_ref());
        let owed = ledger.claims_of(&id).filter(|claim| self.owed_to(consumer, claim).is_some());
        self.delete_unused_templates(consumer, &owed.map(Member::of).collect::<Vec<_>>());
        consumer.ungated.iter().for_each(|pod| self.write(self.tell_pod(pod, None)));

        let behind = consumer.ungated.first().map(|pod| {
            Wait::new(
                WaitReason::InUse,
                format!(
                    "The claims of {} are in use by its pod {}. This ends when that pod is gone",
                    consumer.reference,
                    pod.meta.name()
                ),
            )
        });
        self.write(consumer.pod_to_ungate().and_then(|pod| self.tell_pod(pod, behind.as_ref())));
        self.warn(consumer, note.as_ref());
    }

    pub(super) fn explain_attached(&mut self, id: &ConsumerId, note: Option<&Wait>) {
        for claim in self.ledger.attached_claims(id) {
            let lost = claim.consumer().filter(|_| claim.is_lost()).map(|consumer| {
                let node = claim.status.node.as_deref().unwrap_or("its node");
                Wait::new(WaitReason::Capacity, format!("Node {node} has failed under {consumer}. This ends when the node returns, or when the pod is gone and another node has room"))
            });
            self.write(self.set_status(
                claim,
                claim.status.clone(),
                Waiting::Set(lost.as_ref().or(note)),
            ));
        }
    }

    /// Template claims that hold nothing, of a VMI that has ended before its pod.
    pub(super) fn explain_leftovers(&mut self, id: &ConsumerId) {
        let wait = Wait::new(
            WaitReason::InUse,
            "Its VMI has ended, and so it is not booked. It is deleted when the VMI's pod is gone",
        );
        let is_left = |claim: &&Claim| !claim.is_charged() && !claim.is_attached_to(id);
        for claim in self.ledger.claims_of(id).filter(is_left) {
            self.write(self.set_status(claim, claim.status.clone(), Waiting::Set(Some(&wait))));
        }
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
                && !claim.is_released()
                && !claim.is_past_expiry(self.now)
                && (claim.is_protected() || !claim.meta.is_deleting)
                && (claim.for_vm.is_none() || claim.for_vm == vm)
        };
        let free = keys
            .iter()
            .filter_map(|key| ledger.get(key))
            .chain(ledger.claims_for(consumer))
            .filter(is_free);
        ledger
            .claims_of(&id)
            .filter(|claim| claim.is_lost())
            .chain(self.left_behind(consumer))
            .chain(free)
            .collect()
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

    /// The node, and the units there that a template claim gave up for a takeover that has not come.
    fn owed_to(&self, consumer: &Consumer<'a>, claim: &Claim) -> Option<(&'a Node, u64)> {
        let node = consumer.ungated.iter().find_map(|pod| pod.node.as_ref())?;
        let account =
            Account::Unclaimed(node.clone(), self.ledger.resource_of(&claim.class)?.clone());
        let owed = self
            .ledger
            .share(&consumer.id(), &account)
            .min(claim.count.saturating_sub(claim.status.held));
        let is_its_place = claim
            .home()
            .map_or(!claim.is_charged() && !claim.meta.is_deleting, |home| home == node);
        Some((self.ledger.store.named(node)?, owed))
            .filter(|_| claim.is_template && is_its_place && owed > 0)
    }

    /// Otherwise a takeover that failed halfway would leave its VM outside budgets and bills for good.
    fn restore_template(&mut self, consumer: &Consumer<'a>, claim: &'a Claim) -> bool {
        let ledger = self.ledger;
        let (Some((node, owed)), Some(resource)) =
            (self.owed_to(consumer, claim), ledger.resource_of(&claim.class))
        else {
            return false;
        };
        let name = node.meta.name();
        self.wake_on(Signal::Node(name.clone()));
        let mut purchase = Purchase::default();
        purchase.ask([Limit::Total, Limit::Class(claim.class.clone())], owed);
        let mut wait = self.may_buy(claim.meta.namespace(), &purchase).err();
        if node.down_since.is_some()
            || ledger.held(name, resource) + owed > ledger.served(node, resource)
        {
            wait = Some(Wait::new(
                WaitReason::Capacity,
                format!(
                    "Node {name} does not serve the units that {} runs on. This ends when it does",
                    consumer.reference
                ),
            ));
        }
        let units = claim.status.held + owed;
        if wait.is_some() {
            let write = self.set_status(claim, claim.status.clone(), Waiting::Set(wait.as_ref()));
            self.write(write.filter(|_| !claim.is_charged()));
        } else if self.prepare(
            &[Member { units, ..Member::of(claim) }],
            name,
            Some(&consumer.reference),
        ) {
            let status = self.held(claim, name, units, Some(&consumer.reference));
            self.write(self.set_status(claim, status, Waiting::Set(None)));
        }
        self.has_writes()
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
            (ledger.store.named::<Node>(name), ledger.resource_of(&claim.class))
        else {
            return false;
        };
        if claim.home() == Some(name) {
            return node.down_since.is_none();
        }
        let availability = ledger.availability(&claim.class, name);
        let is_returning =
            claim.status.attached.is_some() && claim.status.node.as_ref() == Some(name);
        let extra = claim.units() - takeover.in_use;
        let is_saved_for_another = !claim.is_charged()
            && claim.earmark() != Some(name)
            && ledger.is_earmarked(&claim.class, name);
        let kept =
            if claim.lost_on() == Some(name) { 0 } else { ledger.kept_for_lost(name, resource) };
        let others = ledger
            .held(name, resource)
            .saturating_sub(takeover.template.map_or(0, |(_, given)| given));
        node.down_since.is_none()
            && others + claim.units() <= ledger.served(node, resource)
            && extra <= ledger.free(node, resource).saturating_sub(kept)
            && (extra == 0 || !is_saved_for_another)
            && (is_returning
                || (ledger.rules.enabled
                    && availability
                        .is_some_and(|it| it.is_eligible || (extra == 0 && !it.is_conflicted))))
    }
}
