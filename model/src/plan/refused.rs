//! Pods that we pinned and the scheduler has not placed.

use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use serde_json::json;

use super::booking::regarding;
use super::{Planner, Wait};
use crate::ledger::{Consumer, REJECTION_SPAN, Rejection};
use crate::objects::{ConsumerId, Kind, Name, Node, Pod, RejectedNode, Vm};
use crate::schedule::{self, Member, Misfit, Request};
use crate::{Guard, Purpose, Regarding, Write};

const PATIENCE: Duration = Duration::from_secs(30);
/// For a pod whose end costs its owner something, or helps only others.
const LONG_PATIENCE: Duration = Duration::from_mins(5);
const MOST_REJECTIONS: usize = 3;

impl<'a> Planner<'a> {
    /// A pin that no held claim backs would let the pod onto units that are, or will be, another's.
    pub(super) fn delete_stale_pins(&mut self, id: &ConsumerId) {
        let ledger = self.ledger;
        let pods = ledger.live_pods(id).filter(|pod| !pod.is_gated() && !pod.meta.is_deleting);
        for (pod, name) in pods.filter_map(|pod| Some((pod, pod.our_pin()?))) {
            let node = ledger.store.named::<Node>(name);
            let claims: Vec<_> =
                ledger.attached_claims(id).filter(|claim| claim.home() == Some(name)).collect();
            let is_unbacked = |(resource, asked): (&Name, u64)| {
                let backing = claims
                    .iter()
                    .filter(|claim| ledger.resource_of(&claim.class) == Some(resource));
                let is_ours = !pod.is_raw()
                    || node.is_none_or(|node| ledger.classes_on(node, resource).next().is_some());
                ledger.is_class_resource(resource)
                    && is_ours
                    && backing.map(|claim| claim.status.held).sum::<u64>() < asked
            };
            let lacks_devices = pod.device_uses.iter().any(|used| {
                claims
                    .iter()
                    .all(|it| it.status.resource_claim.as_ref() != Some(&used.resource_claim))
            });
            if !ledger.rules.exempts(&id.namespace)
                && (lacks_devices || pod.requests.iter().any(is_unbacked))
            {
                let message = format!(
                    "The pod is pinned to {name}, where no claim holds its GPUs any more, so it is deleted"
                );
                let event = Some(Regarding::new(Kind::Pod, &pod.meta).warning("StalePin", message));
                let guard = Guard::Uncovered {
                    consumer: id.clone(),
                    node: name.clone(),
                    claims: claims.len(),
                };
                self.write(
                    Write { event, ..Write::delete(Kind::Pod, &pod.meta, Purpose::DeletePod) }
                        .guarded(guard),
                );
            }
        }
    }

    /// Why the pod is not on its node yet. It may be deleted instead, for its successor to go elsewhere.
    pub(super) fn unscheduled(&mut self, consumer: &Consumer<'a>, pod: &'a Pod) -> Option<Wait> {
        let (ledger, id) = (self.ledger, consumer.id());
        let node = ledger.store.named::<Node>(pod.our_pin().filter(|_| !pod.meta.is_deleting)?)?;
        let name = node.meta.name();
        let load = ledger.load(&pod.requests);
        let is_overdue = ledger
            .unschedulable_since(&pod.meta.key)
            .is_some_and(|since| self.has_passed(since, PATIENCE));
        if is_overdue && consumer.waiting.is_none() {
            self.try_elsewhere(consumer, pod, name);
            self.give_templates_back(consumer, pod, name);
        }
        let mut wait = match schedule::lacking(ledger, node, &load, Some(&id)) {
            Some(resource) if ledger.attached_claims(&id).next().is_some() => Wait {
                misfit: Some(Misfit::Resource(resource.clone())),
                ..Wait::short_of(name, &resource)
            },
            _ if is_overdue => {
                let message = format!(
                    "The scheduler does not place pod {} on {name}, where its GPUs are; the pod's events say why. Mend that, or stop and start the workload to try another node",
                    pod.meta.name()
                );
                Wait {
                    misfit: Some(Misfit::Rejected),
                    ..Wait::new(WaitReason::NodeRejected, message)
                }
            }
            _ => return None,
        };
        if pod.is_turned_down() && !self.has_writes() {
            let request = self.request(consumer, &self.held_members(consumer)).ok();
            self.restart_if_corrected(consumer, request.as_ref(), &mut wait);
        }
        Some(wait)
    }

    fn held_members(&self, consumer: &Consumer<'a>) -> Vec<Member<'a>> {
        let held = self.ledger.claims_of(&consumer.id()).filter(|claim| claim.home().is_some());
        held.map(Member::of).collect()
    }

    /// If another node would do, this one is skipped for the workload's next pod.
    fn try_elsewhere(&mut self, consumer: &Consumer<'a>, pod: &'a Pod, node: &Name) -> Option<()> {
        let (ledger, workload) = (self.ledger, consumer.workload());
        let pending = pod.pending.as_ref().filter(|_| pod.is_turned_down())?;
        let earlier = ledger.rejections_of(&workload, self.now).filter(|it| it.pod != pod.meta.uid);
        let expiries: Vec<_> = earlier.map(|it| it.node.until).collect();
        if expiries.len() >= MOST_REJECTIONS {
            expiries.into_iter().for_each(|time| self.plan.wakes.at(time));
            return None;
        }
        let is_recreated = self.is_recreated(consumer, pod);
        if !is_recreated && ledger.has_rejected(pod) {
            return None;
        }
        let needs = pending.needs.without_pin(node);
        let request = self.request(consumer, &self.held_members(consumer)).ok()?;
        let mut request =
            Request { needs: Some(&needs), load: ledger.load(&pod.requests), ..request };
        request.rejected.push(node.clone());
        let other = schedule::place(self.ledger, &request).ok()?;

        self.reject(consumer, pod, node);
        let message = format!(
            "The scheduler did not place pod {} on {node}, so it is deleted. Its successor can go to {other}",
            pod.meta.name()
        );
        let write = Write::delete(Kind::Pod, &pod.meta, Purpose::DeletePod);
        self.write(is_recreated.then(|| with_event(write, consumer, message)));
        Some(())
    }

    /// A pin cannot be taken off, so the units come free only with the pod's end. One that has no owner is
    /// marked as failed, as a kubelet would, and so stays to be read.
    fn give_templates_back(&mut self, consumer: &Consumer<'a>, pod: &'a Pod, node: &Name) {
        let claims: Vec<_> = self.ledger.attached_claims(&consumer.id()).collect();
        let is_at_stake = !claims.is_empty() && claims.iter().all(|claim| claim.is_template);
        let since = self
            .ledger
            .unschedulable_since(&pod.meta.key)
            .filter(|_| is_at_stake && pod.is_turned_down());
        if self.has_writes() || !since.is_some_and(|since| self.has_passed(since, LONG_PATIENCE)) {
            return;
        }
        self.reject(consumer, pod, node);
        let message = format!(
            "The scheduler has not placed pod {} on {node} for five minutes, so the pod is ended and its GPUs go to others. Its events say why",
            pod.meta.name()
        );
        let write = if pod.controller.is_some() {
            Write::delete(Kind::Pod, &pod.meta, Purpose::DeletePod)
        } else {
            let status = json!({"phase": "Failed", "reason": WaitReason::NodeRejected.as_str(), "message": message});
            Write::status(Kind::Pod, &pod.meta, Purpose::FailPod, status)
        };
        self.write(with_event(write, consumer, message));
    }

    fn reject(&mut self, consumer: &Consumer<'a>, pod: &Pod, node: &Name) {
        let until = self.stamp().checked_add(REJECTION_SPAN).unwrap_or(self.now);
        self.plan.rejection = Some(Rejection {
            workload: consumer.workload(),
            pod: pod.meta.uid.clone(),
            is_pending: true,
            claims: self.held_members(consumer).into_iter().map(|member| member.key).collect(),
            node: RejectedNode { node_name: node.clone(), reason: "Unschedulable".into(), until },
        });
    }

    /// Whether something will replace the pod, at no cost to its owner.
    fn is_recreated(&mut self, consumer: &Consumer<'_>, pod: &Pod) -> bool {
        match consumer.vm() {
            Some(vm) => self.ledger.get::<Vm>(&vm).is_some_and(|vm| vm.restarts),
            None => pod
                .controller
                .as_ref()
                .is_some_and(|owner| ["ReplicaSet", "StatefulSet"].contains(&owner.kind.as_str())),
        }
    }
}

fn with_event(write: Write, consumer: &Consumer<'_>, message: String) -> Write {
    let event = regarding(&consumer.reference).warning(WaitReason::NodeRejected.as_str(), message);
    Write { event: Some(event), ..write }
}
