//! The condition `ResourcesHeld`: whether an idle claim's placeholder has its CPU and memory.

use gpuclaim_api::conditions::RESOURCES_HELD;

use super::Planner;
use super::claim_status::Waiting;
use crate::objects::{Claim, Condition, Key, Kind, Node, Pod};
use crate::write::{Regarding, Write};

/// The reason of `ResourcesHeld` for which a claim moves.
const NODE_FULL: &str = "NodeFull";

impl Planner<'_> {
    /// `None` while a claim's first placeholder is on its way.
    pub(super) fn resources_held(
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
            let (resource, amount) = load
                .iter()
                .find(|(it, _)| ledger.unclaimed(name, it) > node.allocatable.get(it))?;
            Some((resource.clone(), amount))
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
                Some((resource, amount)) if amount > node.allocatable.get(&resource) => lost(
                    NODE_FULL,
                    format!(
                        "Its placeholder needs more {resource} than {name} has. An administrator can lower spec.placeholder of GPUClass {}",
                        claim.class
                    ),
                ),
                Some((resource, _)) => lost(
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

    pub(super) fn tell_resources(&mut self, claim: &Claim, condition: Option<Condition>) {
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
