//! The rest of the cluster: KubeVirt, the scheduler, kubelets and the garbage collector. Each call makes
//! one round, so that a simulation can interleave them with all else.

use serde_json::{Value, json};

use super::World;
use super::api::key_of;
use super::objects::{cluster_wide, launcher_of, namespaced, vmi_of};
use super::stored::{self, items};
use super::sums::{tolerates, volume_claims};
use crate::objects::{Claim, Key, Kind, Node, Pod, Vm, Vmi};

impl World {
    pub fn run_kubevirt(&mut self) {
        for vm in self.api.all::<Vm>().cloned().collect::<Vec<_>>() {
            let (key, json) = (&vm.meta.key, self.api.json(Kind::Vm, &vm.meta.key).unwrap());
            let is_halted = json["spec"]["runStrategy"] == "Halted";
            match self.api.get::<Vmi>(key) {
                None if vm.restarts && !self.is_admitting(key) => {
                    self.create_for(Kind::Vm, key, vmi_of(json))
                }
                Some(vmi) if is_halted || (vmi.has_ended && vm.restarts) => {
                    _ = self.api.delete(Kind::Vmi, key)
                }
                _ => {}
            }
        }
        for vmi in self.api.all::<Vmi>().cloned().collect::<Vec<_>>() {
            // KubeVirt handles a VMI in one worker, which waits for the pod's creation.
            if !self.is_admitting(&vmi.meta.key) {
                self.run_vmi(&vmi);
            }
        }
    }

    fn run_vmi(&mut self, vmi: &Vmi) {
        let key = &vmi.meta.key;
        let json = self.api.json(Kind::Vmi, key).unwrap();
        // After a migration, the VMI names the node of the pod that it runs in.
        let pods = self.api.all::<Pod>().filter(|pod| pod.vmi.as_ref() == Some(&vmi.meta.uid));
        let is_current =
            |pod: &&Pod| !pod.is_migration_target || (pod.node.is_some() && pod.node == vmi.node);
        let pod = pods.filter(is_current).min_by_key(|pod| pod.has_ended).cloned();
        let has_had_pod = json["status"]["phase"].is_string();
        let status = match pod {
            Some(pod) if vmi.meta.is_deleting && !pod.meta.is_deleting => {
                self.api.delete(Kind::Pod, &pod.meta.key);
                return;
            }
            None if vmi.meta.is_deleting => return self.api.remove(Kind::Vmi, key),
            _ if vmi.has_ended => return,
            None if !has_had_pod => return self.create_for(Kind::Vmi, key, launcher_of(json)),
            Some(pod) if pod.has_ended || pod.meta.is_deleting => json!({"phase": "Succeeded"}),
            Some(Pod { node: Some(node), .. }) => json!({"phase": "Running", "nodeName": node}),
            Some(_) => return,
            None => json!({"phase": "Failed"}),
        };
        self.api.patch(Kind::Vmi, key, &json!({"status": status}));
    }

    pub fn is_admitting(&self, key: &Key) -> bool {
        self.admitted
            .iter()
            .any(|(object, vmi)| vmi.as_ref() == Some(key) || key_of(object) == *key)
    }

    /// KubeVirt doubles its wait after each refusal, so here it tries again only when the owner is edited.
    /// The owner's condition keeps the first error.
    fn create_for(&mut self, kind: Kind, key: &Key, object: Value) {
        let owner = self.api.json(kind, key).unwrap();
        let state = ["uid", "generation", "annotations"].map(|field| &owner["metadata"][field]);
        let (state, had_failed) = (json!(state), owner["status"]["conditions"][0].is_object());
        if self.refused.get(&(kind, key.clone())) == Some(&state) {
            return;
        }
        let conditions = match self.admit(object) {
            Ok(object) => {
                self.admitted.push((object, (kind == Kind::Vmi).then(|| key.clone())));
                self.refused.remove(&(kind, key.clone()));
                Value::Null
            }
            Err(refusal) => {
                let message = format!("admission webhook \"vmi.gpu.cozystack.io\": {refusal}");
                self.last_refusal = refusal;
                self.refused.insert((kind, key.clone()), state);
                if had_failed {
                    return;
                }
                let (name, status) =
                    if kind == Kind::Vm { ("Failure", "True") } else { ("Synchronized", "False") };
                json!([{"type": name, "status": status, "reason": "FailedCreate", "message": message, "lastTransitionTime": self.api.stamp()}])
            }
        };
        if had_failed || !conditions.is_null() {
            self.api.patch(kind, key, &json!({"status": {"conditions": conditions}}));
        }
    }

    /// Admits a tenant's object now, to be stored by a later [`Self::persist`].
    pub fn submit(&mut self, object: Value) {
        self.admitted.extend(self.admit(object).ok().map(|object| (object, None)));
    }

    pub fn persist(&mut self) {
        for (object, vmi) in std::mem::take(&mut self.admitted) {
            self.api.create(object);
            vmi.map(|key| {
                self.api.patch(Kind::Vmi, &key, &json!({"status": {"phase": "Scheduling"}}))
            });
        }
    }

    /// Knows nothing of claims, and takes the last node that fits: any choice that we leave it is a bad one.
    pub fn run_scheduler(&mut self) {
        self.run_our_scheduler();
        let waiting = self.api.stored.live_pods().filter(|pod| {
            !pod.is_deleting
                && pod.node.is_none()
                && pod.gates.is_empty()
                && !pod.is_routed()
                && pod.spec["schedulerName"] != "gpuclaim-placeholder"
        });
        let mut waiting = Vec::from_iter(waiting.cloned());
        waiting.sort_by_key(|pod| !pod.is_placeholder());
        for pod in waiting {
            let stored = &self.api.stored;
            let node = stored.nodes.values().rfind(|node| {
                self.is_open_to(&pod, node)
                    && stored.has_room(&self.with_nominees(&pod, node), node, |_| true)
            });
            let Some(node) = node.map(|node| node.name.clone()) else {
                let refusal =
                    json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
                self.api.set_pod_condition(&pod.key, refusal);
                continue;
            };
            volume_claims(&pod).for_each(|claim| self.provide_local_volume(&claim, &node));
            self.api.patch(Kind::Pod, &pod.key, &json!({"spec": {"nodeName": node}}));
        }
    }

    /// The pod, with the requests of the placeholders for which the cluster's scheduler keeps room there.
    fn with_nominees(&self, pod: &stored::Pod, node: &stored::Node) -> stored::Pod {
        let waiting = self
            .api
            .stored
            .live_pods()
            .filter(|it| it.is_placeholder() && it.node.is_none() && it.key != pod.key);
        let is_nominated = |it: &&stored::Pod| {
            self.api
                .json(Kind::Pod, &it.key)
                .is_some_and(|it| it["status"]["nominatedNodeName"] == node.name)
        };
        let mut larger = pod.clone();
        for nominee in waiting.filter(is_nominated) {
            larger
                .requests
                .iter_mut()
                .for_each(|(name, amount)| *amount = amount.saturating_add(nominee.asks(name)));
        }
        larger
    }

    /// However full it is.
    pub(super) fn is_open_to(&self, pod: &stored::Pod, node: &stored::Node) -> bool {
        node.is_ready
            && !node.is_cordoned
            && !self.refusing.contains(&node.name)
            && tolerates(items(&pod.spec["tolerations"]), node)
            && self.api.stored.suits(pod, node)
            && self.has_its_devices(pod, &node.name)
    }

    /// A volume that does not exist yet is made on the node of its first pod.
    pub(super) fn provide_local_volume(&mut self, claim: &Key, node: &str) {
        if self.api.json(Kind::VolumeClaim, claim).is_some() {
            return;
        }
        let name = format!("{}.{}", claim.namespace, claim.name);
        let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}});
        self.api.create(cluster_wide("PersistentVolume", &name, json!({"nodeAffinity": affinity})));
        let spec = json!({"volumeName": name});
        self.api.create(namespaced("PersistentVolumeClaim", &claim.to_string(), spec));
    }

    /// Stops deleted pods on nodes that are up. Pods of deleted nodes go too.
    pub fn run_kubelets(&mut self) {
        let is_done = |pod: &&Pod| match pod
            .node
            .clone()
            .map(|name| self.api.get::<Node>(&Key::cluster(name)))
        {
            Some(Some(node)) => {
                pod.meta.is_deleting && node.down_since.is_none() && !self.are_kubelets_slow
            }
            Some(None) => true,
            None => false,
        };
        for key in self
            .api
            .all::<Pod>()
            .filter(is_done)
            .map(|pod| pod.meta.key.clone())
            .collect::<Vec<_>>()
        {
            self.api.remove(Kind::Pod, &key);
        }
    }

    pub fn collect_garbage(&mut self) {
        let api = &self.api;
        let is_gone = |kind, uid: &str| api.of_kind(kind).all(|object| object.meta().uid != uid);
        let claims = api.all::<Claim>().filter(|claim| {
            claim.owner.as_ref().is_some_and(|it| is_gone(it.kind, &it.uid))
                || claim.membership.as_ref().is_some_and(|it| is_gone(Kind::ClaimSet, &it.uid))
        });
        let pods = api
            .all::<Pod>()
            .filter(|pod| pod.vmi.as_ref().is_some_and(|uid| is_gone(Kind::Vmi, uid)));
        let vmis = api
            .all::<Vmi>()
            .filter(|vmi| vmi.vm.is_some() && api.get::<Vm>(&vmi.meta.key).is_none());
        let orphans = (claims.map(|it| (Kind::Claim, it.meta.key.clone())))
            .chain(pods.map(|it| (Kind::Pod, it.meta.key.clone())))
            .chain(vmis.map(|it| (Kind::Vmi, it.meta.key.clone())))
            .chain(api.stored.others(Kind::ResourceClaim).filter_map(|it| {
                let owner = it["metadata"]["ownerReferences"][0]["uid"].as_str()?;
                is_gone(Kind::Claim, owner).then(|| (Kind::ResourceClaim, key_of(it)))
            }));
        for (kind, key) in orphans.collect::<Vec<_>>() {
            self.api.delete(kind, &key);
        }
    }
}
