//! An owner that could start before one of our moves can start after it.

use std::collections::BTreeMap;

use serde_json::json;

use crate::objects::{Key, Kind};
use crate::tests::world::api::Api;
use crate::tests::world::objects::{With, launcher_of, vmi_of};
use crate::tests::world::stored::{Claim, Node, Pod, Stored, items, names};
use crate::tests::world::sums::tolerates;

#[derive(Default)]
pub struct Owners {
    /// By claim: the pod that had it last, as it was before its pin. `None` if a VMI had it and got no pod.
    last_pods: BTreeMap<Key, Option<Pod>>,
}

/// A pod that would be created, and the claims that it would start on.
struct Owner {
    pod: Pod,
    claims: Vec<Key>,
}

impl Owners {
    pub fn look(&mut self, stored: &Stored) {
        self.last_pods.retain(|key, _| stored.claims.contains_key(key));
        for claim in stored.all_claims().filter(|claim| claim.attached.is_some()) {
            let is_its = |pod: &&Pod| claim.attached.as_ref() == Some(&pod.consumer);
            if !self.last_pod(&claim.key).as_ref().is_some_and(is_its) {
                let pod = stored.live_pods().find(is_its).map(|pod| Pod {
                    spec: pod.spec.clone().with(json!({"affinity": null})),
                    ..pod.clone()
                });
                self.last_pods.insert(claim.key.clone(), pod);
            }
        }
    }

    pub fn was_used(&self, claim: &Key) -> bool {
        self.last_pods.contains_key(claim)
    }

    /// Whether the node is known to suit whatever used the claim last, and that needs no other claim.
    pub fn suits(&self, stored: &Stored, claim: &Key, node: &Node) -> bool {
        let suits = |pod: &Pod| {
            // A claim records only its last pod's name, so an earlier pod of that name counts as the same.
            let namesakes = self.last_pods.values().flatten().filter(|it| it.key == pod.key);
            let is_alone =
                !pod.is_launcher && names(&pod.entries).count() == 1 && namesakes.count() == 1;
            is_alone && stored.suits(pod, node) && stored.has_room_beside_gpus(pod, node)
        };
        !self.was_used(claim) || self.last_pod(claim).is_some_and(suits)
    }

    fn last_pod(&self, claim: &Key) -> Option<&Pod> {
        self.last_pods.get(claim)?.as_ref()
    }

    /// `after` is the cluster once all writes of one step are stored.
    pub fn judge(&self, api: &Api, after: &Stored) -> Result<(), String> {
        let before = &api.stored;
        for old in before.all_claims().filter(|old| old.attached.is_none()) {
            let new = after.claims.get(&old.key).filter(|new| new.attached.is_none());
            let (Some(from), Some(to)) = (&old.home, new.and_then(|new| new.home.as_ref())) else {
                continue;
            };
            if from == to || !is_our_choice(before, old) {
                continue;
            }
            let after = &without_stale_placeholders(after);
            for owner in self.owners_of(api, old) {
                if can_start(before, &owner, from) && !can_start(after, &owner, to) {
                    return Err(format!(
                        "promise 2: {} moves from {from} to {to}, where {} cannot start",
                        old.key, owner.pod.key
                    ));
                }
            }
        }
        Ok(())
    }

    fn owners_of(&self, api: &Api, claim: &Claim) -> Vec<Owner> {
        let stored = &api.stored;
        let named = |pod: &Pod| Vec::from_iter(names(&pod.entries).map(|it| pod.key.sibling(it)));
        let mut owners = Vec::new();
        for vm in stored.vms_of(claim) {
            let pod = Pod::of(&launcher_of(&vmi_of(api.json(Kind::Vm, vm).unwrap())));
            let mut claims = named(&pod);
            claims.push(claim.key.clone());
            owners.push(Owner { pod, claims });
        }
        // A gang's member is for the pods that the gang has now.
        let gang = stored.set_of(claim).filter(|set| set.is_for_gang).map(|set| &set.uid);
        let is_of_gang = |pod: &Pod| stored.set_for(pod).is_some_and(|set| Some(&set.uid) == gang);
        let is_succeeded = |last: &Pod| {
            stored.pods.values().any(|pod| pod.consumer != last.consumer && is_of_gang(pod))
        };
        if let Some(pod) =
            self.last_pod(&claim.key).filter(|pod| !pod.is_launcher && !is_succeeded(pod))
        {
            // It has left a claim that another workload has used since.
            let is_its =
                |key: &Key| self.last_pod(key).is_some_and(|it| it.consumer == pod.consumer);
            owners.push(Owner {
                pod: pod.clone(),
                claims: named(pod).into_iter().filter(is_its).collect(),
            });
        }
        owners
    }
}

/// A placeholder whose claim has left its node is being deleted, and keeps no owner out.
fn without_stale_placeholders(stored: &Stored) -> Stored {
    let is_needed = |pod: &Pod| {
        let is_its = |claim: &Claim| pod.stands_for.as_ref() == Some(&claim.uid);
        stored.all_claims().any(|claim| is_its(claim) && claim.home == pod.node)
    };
    let mut rest = stored.clone();
    rest.pods.retain(|_, pod| !pod.is_placeholder() || is_needed(pod));
    rest
}

/// A claim also moves when it, or another of its VM, is to get units that it does not hold.
fn is_our_choice(stored: &Stored, claim: &Claim) -> bool {
    let vms: Vec<_> = stored.vms_of(claim).collect();
    let is_related =
        |it: &&Claim| it.key == claim.key || stored.vms_of(it).any(|vm| vms.contains(&vm));
    let is_settled = |it: &Claim| {
        it.is_released()
            || (it.count <= it.held && it.home.as_ref().is_some_and(|node| holds(stored, it, node)))
    };
    stored.all_claims().filter(is_related).all(is_settled)
}

/// Whether the node is fit to hold the claim. A cordon is lifted again, so it does not count.
fn holds(stored: &Stored, claim: &Claim, node: &str) -> bool {
    let class = stored.class(&claim.class);
    stored.node(node).is_some_and(|it| {
        it.is_ready
            && class.selects(it)
            && stored.held(node, &class.resource) <= stored.served(it, &class.resource)
    })
}

fn can_start(stored: &Stored, Owner { pod, claims }: &Owner, node: &str) -> bool {
    let has = |node: &Node, key: &Key| {
        stored.claims.get(key).is_some_and(|claim| {
            let tolerations = items(&stored.class(&claim.class).spec["tolerations"]);
            claim.is_on(&node.name)
                && claim.attached.is_none()
                && !claim.is_deleting
                && tolerates(tolerations, node)
        })
    };
    stored.node(node).is_some_and(|node| {
        claims.iter().all(|key| has(node, key))
            && stored.suits(pod, node)
            && stored.has_room_beside_gpus(pod, node)
    })
}
