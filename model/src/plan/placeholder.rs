//! Backs an idle claim with a pod that holds its GPUs, CPU and memory, and a waiting claim with one that asks for a node.

use std::time::Duration;

use gpuclaim_api::conditions::{RESOURCES_HELD, WaitReason};
use serde_json::{Value, json};

use super::claim_status::Waiting;
use super::{Planner, placeholder_pod};
use crate::objects::{Claim, Class, Condition, Key, Kind, Name, Node, Pod};
use crate::purpose::Purpose;
use crate::write::{Regarding, Write};

/// The reason of `ResourcesHeld` for which a claim moves.
const NODE_FULL: &str = "NodeFull";
/// For how long one that the kubelet has rejected stays, so that it is not made again and again.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

impl<'a> Planner<'a> {
    pub(super) fn keep_placeholder(&mut self, key: &Key) {
        let ledger = self.ledger;
        if ledger.is_forecast {
            return;
        }
        let claim = ledger.get::<Claim>(key);
        let wanted = claim.and_then(|claim| {
            let class = ledger.class(&claim.class)?;
            let key = match claim.status.attached {
                Some(_) => ledger
                    .start_placeholder_key(claim)
                    .filter(|_| self.keeps_room_for_start(claim, class)),
                None => {
                    ledger.placeholder_key(claim).filter(|_| self.needs_placeholder(claim, class))
                }
            };
            Some((claim, class, key?))
        });
        if let Some((claim, class, key)) = &wanted {
            self.prepare_successor(claim, class, key);
        }
        if self.has_writes() {
            return;
        }
        let is_wanted = |pod: &&Pod| wanted.as_ref().is_some_and(|(.., key)| *key == pod.meta.key);
        for pod in
            ledger.placeholders_of(key).filter(|pod| !is_wanted(pod) && !pod.meta.is_deleting)
        {
            self.write(delete(pod));
        }
        if self.has_writes() {
            return;
        }
        match (claim, wanted) {
            (_, Some((claim, class, key))) if claim.status.attached.is_none() => {
                self.provide_placeholder(claim, class, &key)
            }
            (Some(claim), _) => self.tell_resources(claim, None),
            (None, _) => {}
        }
    }

    /// A waiting template claim has none: its own pod shows an autoscaler what is needed.
    fn needs_placeholder(&self, claim: &Claim, class: &Class) -> bool {
        if claim.is_template || claim.meta.is_deleting {
            return false;
        }
        if claim.home().is_some() {
            let is_lent = claim.status.lent.is_some();
            return claim.placeholder_load(class, 0).is_some() && !is_lent;
        }
        // A new node would have the claim's own labels. It may not have what a VM or a volume needs.
        let has_owner = || {
            self.ledger.owning_vm(claim).is_some()
                || claim.last_user().is_some()
                || self.ledger.users(claim).next().is_some()
        };
        let waits_for = |reason| claim.status.waits_for(reason);
        !claim.is_released()
            && claim.count <= class.spec.max_count
            && (waits_for(WaitReason::Capacity)
                || waits_for(WaitReason::NodeResources)
                || (waits_for(WaitReason::NodeAffinity) && claim.needs.is_some() && !has_owner()))
    }

    fn provide_placeholder(&mut self, claim: &'a Claim, class: &Class, key: &Key) {
        let ledger = self.ledger;
        let (pod, spec) =
            (ledger.get::<Pod>(key), placeholder_pod::spec(&ledger.rules, class, claim));
        let node = claim.home().and_then(|home| ledger.store.named::<Node>(home));
        if let Some(node) = node {
            self.tell_resources(claim, self.resources_held(claim, node, key, pod));
        }
        if self.has_writes() {
            return;
        }
        let Some(pod) = pod else {
            let is_open = claim.home().is_none() || node.is_some_and(Node::is_in_service);
            // A booking under way is about to make it needless.
            if is_open && ledger.booked_node(&claim.meta.key).is_none() {
                self.write(create(key, claim, placeholder_pod::pod(key, class, claim, &spec)));
            }
            return;
        };
        let Some(own) = pod.placeholder.as_ref().filter(|_| !pod.meta.is_deleting) else { return };
        self.release_successor(claim, pod);
        if self.has_writes() || pod.is_successor() {
            return;
        }
        // One that runs stays through an upgrade, since its successor could lose the room.
        let is_outdated = !own.is_running && own.digest != placeholder_pod::digest_of(&spec);
        if is_outdated || (pod.has_ended && self.has_passed(pod.meta.created, PAUSE_AFTER_FAILURE))
        {
            self.write(delete(pod));
        } else if claim.home().is_none()
            && pod.pending.as_ref().is_some_and(|it| !it.is_unschedulable)
        {
            let message = format!(
                "GPUClaim {} waits for a node with room. This pod shows that to autoscalers, and is never bound",
                claim.meta.key
            );
            let condition = Condition::new("PodScheduled", false, "Unschedulable", &message)
                .after(None, self.stamp());
            self.write(Write::status(
                Kind::Pod,
                &pod.meta,
                Purpose::Explain,
                json!({"conditions": [condition]}),
            ));
        }
    }

    /// `None` while a claim's first placeholder is on its way.
    fn resources_held(
        &self,
        claim: &Claim,
        node: &Node,
        key: &Key,
        pod: Option<&Pod>,
    ) -> Option<Condition> {
        let (ledger, name) = (self.ledger, node.meta.name());
        let lost = |reason, why: String| {
            Some(Condition::new(
                RESOURCES_HELD,
                false,
                reason,
                &format!("The claim holds its GPUs, but no CPU or memory. {why}"),
            ))
        };
        let Some(pod) = pod.filter(|pod| !pod.meta.is_deleting) else {
            return match ledger.write_failure_of(Kind::Pod, key) {
                _ if !node.is_in_service() => lost(
                    "NodeClosed",
                    format!(
                        "Node {name} is cordoned or down. This ends when it is back in service"
                    ),
                ),
                Some(why) => lost("PlaceholderRefused", why.to_string()),
                None => claim
                    .status
                    .conditions
                    .get(RESOURCES_HELD)
                    .and(lost("PlaceholderPending", "Its placeholder is being made anew".into())),
            };
        };
        let fault = pod.placeholder.as_ref().and_then(|it| it.fault.as_ref());
        let short_of = || {
            let load = ledger.placeholder_charge(claim, name)?;
            load.iter()
                .map(|(it, _)| it)
                .find(|it| ledger.unclaimed(name, it) > node.allocatable.get(it))
                .cloned()
        };
        let is_too_large = |resource: &Name| {
            ledger
                .placeholder_charge(claim, name)
                .is_some_and(|load| load.get(resource) > node.allocatable.get(resource))
        };
        match (&pod.node, fault) {
            _ if pod.has_ended => lost(
                "PlaceholderFailed",
                format!(
                    "Its placeholder, pod {key}, has ended ({}). It is made anew",
                    fault.map_or("no reason", |it| it)
                ),
            ),
            (Some(_), Some(fault)) => {
                let message = format!(
                    "Its placeholder holds CPU and memory on {name}, but does not run ({fault}). An administrator can see why on pod {key}"
                );
                Some(Condition::new(RESOURCES_HELD, true, "PlaceholderNotRunning", &message))
            }
            (Some(_), None) => Some(Condition::new(
                RESOURCES_HELD,
                true,
                "Held",
                &format!("Its placeholder holds CPU and memory on {name}"),
            )),
            (None, _) if !pod.is_turned_down() => {
                claim.status.conditions.get(RESOURCES_HELD).cloned()
            }
            (None, _) => match short_of() {
                Some(resource) if is_too_large(&resource) => lost(
                    NODE_FULL,
                    format!(
                        "Its placeholder needs more {resource} than {name} has. An administrator can lower spec.placeholder of GPUClass {}",
                        claim.class
                    ),
                ),
                Some(resource) => lost(
                    NODE_FULL,
                    format!(
                        "Other pods have taken the {resource} of {name}. This ends when they leave, or when the claim can move to a node with room"
                    ),
                ),
                None => lost(
                    "PlaceholderUnschedulable",
                    format!(
                        "The scheduler does not place its placeholder on {name}. An administrator can see why on pod {key}"
                    ),
                ),
            },
        }
    }

    fn tell_resources(&mut self, claim: &Claim, condition: Option<Condition>) {
        let (mut status, old) = (claim.status.clone(), claim.status.conditions.get(RESOURCES_HELD));
        let is_trouble = |it: &&Condition| {
            !it.holds()
                && it.reason != "PlaceholderPending"
                && old.is_none_or(|old| old.reason != it.reason)
        };
        let event = condition.as_ref().filter(is_trouble).map(|it| {
            Regarding::new(Kind::Claim, &claim.meta).warning("ResourcesNotHeld", &*it.message)
        });
        match condition {
            Some(condition) => {
                status.conditions.set(condition, claim.meta.generation, self.stamp())
            }
            None => status.conditions.remove(RESOURCES_HELD),
        }
        if status != claim.status {
            self.write(
                self.set_status(claim, status, Waiting::AsItIs)
                    .map(|write| Write { event, ..write }),
            );
        }
    }

    /// Whether other pods have taken what an idle claim's placeholder was to hold.
    pub(super) fn has_lost_its_resources(&self, claim: &Claim) -> bool {
        !claim.meta.is_deleting
            && claim.status.conditions.get(RESOURCES_HELD).is_some_and(|it| it.reason == NODE_FULL)
    }
}

pub(super) fn create(key: &Key, claim: &Claim, pod: Value) -> Write {
    Write::create(
        Kind::Pod,
        key,
        Purpose::CreatePlaceholder,
        pod,
        Regarding::new(Kind::Claim, &claim.meta),
    )
}

fn delete(pod: &Pod) -> Write {
    Write::delete(Kind::Pod, &pod.meta, Purpose::DeletePlaceholder)
}
