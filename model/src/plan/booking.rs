//! Turns an assignment into writes. Every booking takes the same stages, and is planned again after each:
//!
//! 1. finalizers, and the template claims that do not exist yet;
//! 2. the devices of DRA claims, in the stages of `devices.rs`, of which the first goes with stage 1;
//! 3. the claims' statuses;
//! 4. the pod's Binding, or its pin if it waits at the gate.

use gpuclaim_api::names::{
    CLAIM_FINALIZER, CLASS_FINALIZER, EXCLUDE_FROM_BACKUP_LABEL, TEMPLATE_CLAIM_LABEL,
};
use serde_json::json;

use super::Planner;
use super::claim_status::Waiting;
use super::devices::Holder;
use crate::ledger::{Booking, Consumer};
use crate::objects::{Claim, ClaimStatus, ConsumerRef, Kind, Name};
use crate::schedule::{Assignment, Member};
use crate::wait::Wait;
use crate::{Guard, Purpose, Regarding, Write};

/// What an assignment is for.
#[derive(Clone, Copy)]
pub(super) enum Goal<'a, 'b> {
    /// Idle claims get a node. The guard confirms that their old one has failed.
    Hold(Option<&'a Guard>),
    /// A consumer starts on the claims. The note says what it will have to wait for on the node.
    Start { consumer: &'a Consumer<'b>, note: Option<&'a Wait> },
    /// The same up to the pod, which is kept back. The wait is for the pods that have had the units.
    HandOver { consumer: &'a Consumer<'b>, wait: Option<&'a Wait> },
    /// A claim, with its consumer if it has one, gets more units where it is.
    Grow(Option<&'a ConsumerRef>),
    /// A claim covers what a consumer runs on. First a template claim gives up so many units for it.
    Cover { consumer: &'a ConsumerRef, template: Option<(&'a Claim, u64)> },
}

impl<'a> Goal<'a, '_> {
    fn consumer(self) -> Option<&'a ConsumerRef> {
        match self {
            Self::Hold(_) => None,
            Self::Start { consumer, .. } | Self::HandOver { consumer, .. } => {
                Some(&consumer.reference)
            }
            Self::Grow(consumer) => consumer,
            Self::Cover { consumer, .. } => Some(consumer),
        }
    }
}

impl<'a> Planner<'a> {
    /// Charges the assignment in the ledger, and plans the writes of its next stage.
    pub(super) fn book(&mut self, assignment: &Assignment<'_>, goal: Goal<'_, 'a>) {
        let Assignment { node, members, borrowed, displaced } = assignment;
        members
            .iter()
            .for_each(|member| self.charge_loan(member, node, goal.consumer(), *borrowed));
        if !displaced.is_empty() {
            // The charge keeps the room for the waiter, which is planned again when the moves have landed.
            return self.move_aside(displaced);
        }
        if let Goal::Start { consumer, .. } | Goal::HandOver { consumer, .. } = goal {
            self.charge_load(consumer, assignment);
        }
        members.iter().for_each(|member| self.prepare(member, goal.consumer()));
        let holders = match goal {
            Goal::Start { consumer, .. } => self.holders_for(consumer, members),
            Goal::HandOver { consumer, .. } => self
                .holders_for(consumer, members)
                .into_iter()
                .map(|it| Holder { starting: None, ..it })
                .collect(),
            _ => {
                members.iter().filter_map(|it| self.holder(it, goal.consumer().is_some())).collect()
            }
        };
        if !self
            .secure(holders.into_iter().map(|it| (node, Holder { borrows: *borrowed > 0, ..it })))
            || self.has_writes()
        {
            return;
        }
        for (claim, units) in members.iter().filter_map(|it| Some((it.claim?, it.units))) {
            let write = self.status_write(claim, units, assignment, goal);
            self.write(write);
        }
        if let Goal::Start { consumer, .. } = goal
            && let Some(pod) = consumer.waiting
            && !self.has_writes()
        {
            self.write(if self.ledger.is_routed(pod) {
                Some(Write::bind(&pod.meta, node))
            } else {
                self.ungate_pod(pod, Some(node), members)
            });
        }
    }

    /// Charges the member there for as long as this plan's writes are under way.
    pub(super) fn charge(
        &mut self,
        member: &Member<'_>,
        node: &Name,
        consumer: Option<&ConsumerRef>,
    ) {
        let borrowed =
            member.claim.filter(|it| it.home() == Some(node)).map_or(0, |it| it.status.borrowed);
        self.charge_loan(member, node, consumer, borrowed);
    }

    pub(super) fn charge_loan(
        &mut self,
        member: &Member<'_>,
        node: &Name,
        consumer: Option<&ConsumerRef>,
        borrowed: u64,
    ) {
        let (class, node) = (member.class.clone(), Some(node.clone()));
        let booking =
            Booking { class, node, units: member.units, borrowed, is_attached: consumer.is_some() };
        self.plan.intent.claims.push((member.key.clone(), booking));
    }

    /// Its CPU and memory, and its GPUs too if no claim holds them.
    fn charge_load(&mut self, consumer: &Consumer<'_>, assignment: &Assignment<'_>) {
        let requests = consumer.waiting.map(|pod| pod.requests.clone());
        let Some(requests) = requests.or(consumer.vmi.map(|vmi| vmi.generous_load())) else {
            return;
        };
        let load =
            if assignment.members.is_empty() { requests } else { self.ledger.load(&requests) };
        self.plan.intent.load = Some((consumer.id(), assignment.node.clone(), load));
    }

    /// Each move is to units that are free already, so no claim is unheld for a moment.
    fn move_aside(&mut self, groups: &[Assignment<'_>]) {
        let moves =
            || groups.iter().flat_map(|it| it.members.iter().map(move |member| (&it.node, member)));
        moves().for_each(|(node, member)| self.charge(member, node, None));
        let holders = Vec::from_iter(
            moves().filter_map(|(node, member)| Some((node, self.holder(member, false)?))),
        );
        if !self.secure(holders) {
            return;
        }
        for (node, member) in moves() {
            let Some(claim) = member.claim.filter(|claim| claim.home() != Some(node)) else {
                continue;
            };
            let moved = self.held(claim, node, member.units, None);
            let status = ClaimStatus { repacked_at: Some(self.stamp()), ..moved };
            self.write(self.set_status(claim, status, Waiting::AsItIs));
        }
    }

    fn prepare(&mut self, member: &Member<'_>, consumer: Option<&ConsumerRef>) {
        self.protect_class(&member.class);
        let Some(consumer) = consumer else { return };
        match member.claim {
            None => self.write(create_template(member, consumer, &[CLAIM_FINALIZER])),
            Some(claim) if claim.is_protected() || claim.meta.is_deleting => {}
            Some(claim) => self.write(add_finalizer(claim)),
        }
    }

    /// `None` if the claim is as it should be.
    fn status_write(
        &mut self,
        claim: &Claim,
        units: u64,
        &Assignment { ref node, borrowed, .. }: &Assignment<'_>,
        goal: Goal<'_, '_>,
    ) -> Option<Write> {
        match goal {
            Goal::Hold(_) if claim.home() == Some(node) && claim.status.held == units => None,
            Goal::Hold(guard) => {
                let status = ClaimStatus { earmarked: None, ..self.held(claim, node, units, None) };
                Some(self.set_idle(claim, status, None)?.guarded(guard.cloned()))
            }
            Goal::Start { consumer, note } | Goal::HandOver { consumer, wait: note } => {
                let is_leaving = claim.is_attached_to(&consumer.id())
                    && claim.home().is_some_and(|home| home != node);
                let status = if is_leaving && consumer.waiting.is_none() {
                    // An attached claim moves only under a pod that waits.
                    self.unattached(claim)
                } else {
                    ClaimStatus {
                        borrowed,
                        ..self.held(claim, node, units, Some(&consumer.reference))
                    }
                };
                let guard = is_leaving.then(|| Guard::NotStarted(consumer.reference.clone()));
                Some(self.set_status(claim, status, Waiting::Set(note))?.guarded(guard))
            }
            Goal::Grow(_) => {
                let status = ClaimStatus { held: units, ..claim.status.clone() };
                self.set_status(claim, status, Waiting::AsItIs)
            }
            // The template gives way first, so that the node is never seen to hold more than it serves. In
            // between, the pod itself keeps others off its units.
            Goal::Cover { consumer, template: Some((template, given)) } => {
                let status = match template.status.held - given {
                    0 => self.pending(template),
                    left => self.held(template, node, left, Some(consumer)),
                };
                self.set_status(template, status, Waiting::Set(None))
            }
            Goal::Cover { consumer, template: None } => {
                let status = self.held(claim, node, units, Some(consumer));
                self.set_status(claim, status, Waiting::Set(None))
            }
        }
    }

    pub(super) fn protect_class(&mut self, name: &Name) {
        let is_planned = self
            .plan
            .writes
            .iter()
            .any(|write| write.kind == Kind::Class && write.key.name == *name);
        let class = self.ledger.class(name).filter(|class| !self.ledger.is_protected(class));
        if let Some(class) = class.filter(|class| !is_planned && !class.meta.is_deleting) {
            self.write(Write::add_finalizer(
                Kind::Class,
                &class.meta,
                &class.finalizers,
                CLASS_FINALIZER,
            ));
        }
    }
}

fn add_finalizer(claim: &Claim) -> Write {
    Write::add_finalizer(Kind::Claim, &claim.meta, &claim.finalizers, CLAIM_FINALIZER)
}

pub(super) fn remove_finalizer(claim: &Claim) -> Write {
    Write::remove_finalizer(Kind::Claim, &claim.meta, &claim.finalizers, CLAIM_FINALIZER)
}

/// One that is about to be attached has its finalizer from the start, which saves a write.
pub(super) fn create_template(
    member: &Member<'_>,
    consumer: &ConsumerRef,
    finalizers: &[&str],
) -> Write {
    let (endpoint, owner) = (Kind::Claim.endpoint(), consumer.kind.endpoint());
    let claim = json!({
        "apiVersion": endpoint.api_version(),
        "kind": endpoint.kind,
        "metadata": {
            "namespace": member.key.namespace,
            "name": member.key.name,
            "labels": {TEMPLATE_CLAIM_LABEL: "true", EXCLUDE_FROM_BACKUP_LABEL: "true"},
            "finalizers": finalizers,
            "ownerReferences": [{"apiVersion": owner.api_version(), "kind": owner.kind, "name": consumer.key.name, "uid": consumer.uid, "controller": true}],
        },
        "spec": {"className": member.class, "count": member.units},
    });
    Write::create(Kind::Claim, &member.key, Purpose::CreateTemplate, claim, regarding(consumer))
}

pub(super) fn delete_template(claim: &Claim) -> Option<Write> {
    (!claim.meta.is_deleting)
        .then(|| Write::delete(Kind::Claim, &claim.meta, Purpose::DeleteTemplate))
}

pub(super) fn regarding(consumer: &ConsumerRef) -> Regarding {
    Regarding { kind: consumer.kind, key: consumer.key.clone(), uid: consumer.uid.clone() }
}
