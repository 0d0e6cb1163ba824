//! Keeps a placeholder's room while it is replaced, by its owner or by one of another size.
//!
//! The scheduler gives freed room to a waiting pod at once. But it leaves room for a pod of a higher priority that is
//! nominated to the node, even one that is gated. So such a pod is put there before the placeholder goes.

use gpuclaim_api::names::PLACEHOLDER_LABEL;
use serde_json::json;

use super::{Planner, placeholder, placeholder_pod};
use crate::objects::{Claim, Class, Key, Kind, Node, Pod};
use crate::{Purpose, RouteTo, WhenNotReady, Write};

impl<'a> Planner<'a> {
    /// The cluster's scheduler would keep the room from the owner too, so this is only for a pod that ours will place.
    pub(super) fn keeps_room_for_start(&self, claim: &Claim, class: &Class) -> bool {
        let ledger = self.ledger;
        let consumer = claim.consumer().and_then(|it| ledger.consumer(&it.id()));
        let will_be_ours = || {
            ledger.rules.when_not_ready == WhenNotReady::Gate
                && ledger.rules.route_to == RouteTo::Gpuclaim
        };
        !class.is_dra()
            && claim.placeholder_load(class, 0).is_some()
            && consumer.is_some_and(|it| {
                it.placed.is_empty()
                    && it.waiting.map_or_else(will_be_ours, Pod::awaits_our_scheduler)
            })
    }

    /// Makes the pod of this name, and nominates it. If that fails, the old placeholder goes all the same.
    pub(super) fn prepare_successor(&mut self, claim: &'a Claim, class: &Class, key: &Key) {
        let ledger = self.ledger;
        let is_open = |home: &&_| ledger.store.named::<Node>(home).is_some_and(Node::is_in_service);
        let Some(home) = claim.home().filter(is_open) else { return };
        if self.predecessors(claim, key).all(|pod| pod.meta.is_deleting)
            || ledger.write_failure_of(Kind::Pod, key).is_some()
        {
            return;
        }
        match ledger.get::<Pod>(key) {
            None => {
                let mut pod = placeholder_pod::pod(
                    key,
                    class,
                    claim,
                    &placeholder_pod::spec(&ledger.rules, class, claim),
                );
                pod["spec"]["schedulingGates"] = json!([{"name": PLACEHOLDER_LABEL}]);
                self.write(placeholder::create(key, claim, pod));
            }
            Some(pod)
                if pod.is_successor() && !pod.meta.is_deleting && pod.nominated().is_none() =>
            {
                self.write(Write::status(
                    Kind::Pod,
                    &pod.meta,
                    Purpose::EditPlaceholder,
                    json!({"nominatedNodeName": home}),
                ));
            }
            Some(_) => {}
        }
    }

    /// Lets it be scheduled once the room is free. If it does not fit then, it must not keep others off the node.
    pub(super) fn release_successor(&mut self, claim: &'a Claim, pod: &Pod) {
        if pod.nominated().is_some() && pod.pending.as_ref().is_some_and(|it| it.is_unschedulable) {
            self.write(Write::status(
                Kind::Pod,
                &pod.meta,
                Purpose::EditPlaceholder,
                json!({"nominatedNodeName": null}),
            ));
        } else if pod.is_successor() && self.predecessors(claim, &pod.meta.key).next().is_none() {
            self.write(Write::patch(
                Kind::Pod,
                &pod.meta,
                Purpose::EditPlaceholder,
                json!({"spec": {"schedulingGates": null}}),
            ));
        }
    }

    /// The claim's other placeholders that have room on its node.
    fn predecessors(&self, claim: &'a Claim, key: &Key) -> impl Iterator<Item = &'a Pod> {
        let has_room =
            |pod: &Pod| !pod.has_ended && pod.node.as_ref().or(pod.nominated()) == claim.home();
        self.ledger
            .placeholders_of(&claim.meta.key)
            .filter(move |pod| pod.meta.key != *key && has_room(pod))
    }
}
