//! A consumer whose pod is past the gate. Nothing here moves it.

use gpuclaim_api::conditions::WaitReason;

use super::booking::Goal;
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::{Account, Consumer};
use crate::objects::{Claim, ConsumerId, Node};
use crate::policy::{self, Unusable, User};
use crate::schedule::{self, Assignment, Cover, Member, Request, Running};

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
        let note = consumer.placed.iter().find_map(|pod| self.unscheduled(consumer, pod));
        if self.has_writes() {
            return;
        }
        self.explain_attached(&id, note.as_ref());
        let owed = ledger.claims_of(&id).filter(|claim| self.owed_to(consumer, claim).is_some());
        self.delete_unused_templates(consumer, &owed.map(Member::of).collect::<Vec<_>>());
        consumer.placed.iter().for_each(|pod| self.write(self.tell_pod(pod, None)));

        let behind = consumer.placed.first().map(|pod| {
            Wait::new(
                WaitReason::InUse,
                format!(
                    "The claims of {} are in use by its pod {}. This ends when that pod is gone",
                    consumer.reference,
                    pod.meta.name()
                ),
            )
        });
        self.write(consumer.pod_to_start().and_then(|pod| self.tell_pod(pod, behind.as_ref())));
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
        let members = self.members_to_take_over(consumer);
        let user = User { id: Some(&id), vm: vm.as_ref(), now: Some(self.now) };
        let is_free = |claim: &&Claim| {
            // With our finalizer on it, the takeover began before the claim was deleted.
            let is_passed = |it: Unusable<'_>| it == Unusable::Deleting && claim.is_protected();
            claim.status.attached.is_none()
                && !claim.is_released()
                && !ledger.is_booked_by_its_set(claim)
                && !claim.is_past_expiry(self.now)
                && policy::obstacles_to_use(claim, user).all(is_passed)
        };
        let free = ledger.chosen_claims(consumer).filter(is_free);
        ledger
            .claims_of(&id)
            .filter(|claim| claim.is_lost() && claim.status.borrowed == 0)
            .chain(self.left_behind(consumer))
            .chain(free)
            .chain(members)
            .collect()
    }

    fn take_over(&mut self, consumer: &Consumer<'a>, claim: &'a Claim) -> bool {
        if !claim.status.devices.is_empty() {
            return self.return_to_node(consumer, claim);
        }
        let Some((assignment, template)) = self.takeover(consumer, claim) else { return false };
        self.book(&assignment, Goal::Cover { consumer: &consumer.reference, template });
        true
    }

    /// Where the claim could cover the consumer now, and what a template claim would give up for that.
    pub(super) fn takeover(
        &mut self,
        consumer: &Consumer<'a>,
        claim: &'a Claim,
    ) -> Option<(Assignment<'a>, Option<(&'a Claim, u64)>)> {
        let takeover = schedule::takeover(self.ledger, consumer, claim)?;
        let (node, template) = (takeover.node, takeover.template);
        let running = Running {
            consumer: consumer.reference.clone(),
            node,
            cover: Cover::Takeover(takeover),
        };
        Some((self.assign_in_place(Member::of(claim), running).ok()?, template))
    }

    /// A Lost DRA claim has kept its devices for its pod, and holds them again once their node is back.
    fn return_to_node(&mut self, consumer: &Consumer<'a>, claim: &'a Claim) -> bool {
        let ledger = self.ledger;
        let own = claim
            .status
            .node
            .as_ref()
            .filter(|_| claim.is_lost() && claim.is_attached_to(&consumer.id()));
        let is_back = |node: &&Node| {
            let (name, resource) = (node.meta.name(), ledger.resource_of(&claim.class));
            node.down_since.is_none()
                && ledger.has_devices_in_use(claim)
                && resource.is_some_and(|it| {
                    ledger.held(name, it) + claim.status.held <= ledger.served(node, it)
                })
        };
        let Some(node) = own.and_then(|name| ledger.store.named::<Node>(name)).filter(is_back)
        else {
            return false;
        };
        let assignment = Assignment::of(vec![Member::of(claim)], node.meta.name());
        self.book(&assignment, Goal::Cover { consumer: &consumer.reference, template: None });
        true
    }

    fn assign_in_place(
        &mut self,
        member: Member<'a>,
        running: Running<'a>,
    ) -> Result<Assignment<'a>, Wait> {
        let request = Request {
            namespace: member.key.namespace.clone(),
            parts: schedule::parts(self.ledger, [member])?,
            running: Some(running),
            ..Request::default()
        };
        Ok(schedule::assign(self.ledger, &request)?)
    }

    /// The node, and the units there that a template claim gave up for a takeover that has not come.
    fn owed_to(&self, consumer: &Consumer<'a>, claim: &Claim) -> Option<(&'a Node, u64)> {
        let node = consumer.placed.iter().find_map(|pod| pod.node.as_ref())?;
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
        let Some((node, owed)) = self.owed_to(consumer, claim) else { return false };
        let member = Member { units: claim.status.held + owed, ..Member::of(claim) };
        let (node, cover) = (node.meta.name(), Cover::Restoration(owed));
        let running = Running { consumer: consumer.reference.clone(), node, cover };
        match self.assign_in_place(member, running) {
            Ok(assignment) => self
                .book(&assignment, Goal::Cover { consumer: &consumer.reference, template: None }),
            Err(_) if claim.is_charged() => {}
            Err(wait) => {
                self.write(self.set_status(claim, claim.status.clone(), Waiting::Set(Some(&wait))))
            }
        }
        self.has_writes()
    }
}
