//! Backs an idle claim with a pod that holds its GPUs, CPU and memory, and a waiting claim with one that asks for a node.

use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use serde_json::{Value, json};

use super::{Planner, placeholder_pod};
use crate::objects::{Claim, Class, Condition, Key, Kind, Node, Pod};
use crate::purpose::Purpose;
use crate::write::{Regarding, Write};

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
                Some(_) if self.keeps_room_for_start(claim, class) => {
                    ledger.start_placeholder_key(claim)
                }
                None if self.needs_placeholder(claim, class) => ledger.placeholder_key(claim),
                _ => None,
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
            (ledger.get::<Pod>(key), || placeholder_pod::spec(&ledger.rules, class, claim));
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
                self.write(create(key, claim, placeholder_pod::pod(key, class, claim, &spec())));
            }
            return;
        };
        let Some(own) = pod.placeholder.as_ref().filter(|_| !pod.meta.is_deleting) else { return };
        self.release_successor(claim, pod);
        if self.has_writes() || pod.is_successor() {
            return;
        }
        // One that runs stays through an upgrade, so that an upgrade does not replace them all at once.
        let is_outdated = !own.is_running && own.digest != placeholder_pod::digest_of(&spec());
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
