//! The rest of the cluster: KubeVirt, the scheduler, kubelets and the garbage collector. Each call makes
//! one round, so that a simulation can interleave them with all else.

use serde_json::{Value, json};

use super::World;
use super::api::key_of;
use super::objects::{launcher_of, vmi_of};
use crate::objects::{Claim, Key, Kind, Node, Pod, Vm, Vmi};

impl World {
    pub fn run_kubevirt(&mut self) {
        for vm in self.api.all::<Vm>().cloned().collect::<Vec<_>>() {
            let (key, json) = (&vm.meta.key, self.api.json(Kind::Vm, &vm.meta.key).unwrap());
            let is_halted = json["spec"]["runStrategy"] == "Halted";
            match self.api.get::<Vmi>(key) {
                None if vm.restarts && !self.is_admitting(key) => self.submit(vmi_of(json), None),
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
        let pod = self
            .api
            .all::<Pod>()
            .find(|pod| pod.vmi.as_ref() == Some(&vmi.meta.uid) && !pod.is_migration_target)
            .cloned();
        let has_had_pod = json["status"]["phase"].is_string();
        let status = match pod {
            Some(pod) if vmi.meta.is_deleting && !pod.meta.is_deleting => {
                self.api.delete(Kind::Pod, &pod.meta.key);
                return;
            }
            None if vmi.meta.is_deleting => return self.api.remove(Kind::Vmi, key),
            _ if vmi.has_ended => return,
            None if !has_had_pod => return self.submit(launcher_of(json), Some(key.clone())),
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

    /// Admits an object now, to be stored by a later [`Self::persist`].
    pub fn submit(&mut self, object: Value, vmi: Option<Key>) {
        match self.admit(object) {
            Ok(object) => self.admitted.push((object, vmi)),
            Err(refusal) => self.last_refusal = refusal,
        }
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
        let is_ready = |pod: &&Pod| {
            !pod.has_ended
                && !pod.meta.is_deleting
                && pod.pending.as_ref().is_some_and(|it| it.gates.is_empty())
        };
        for pod in self.api.all::<Pod>().filter(is_ready).cloned().collect::<Vec<_>>() {
            let needs = &pod.pending.as_ref().unwrap().needs;
            let fits = |node: &&Node| {
                let there = || {
                    self.api.all::<Pod>().filter(|other| {
                        !other.has_ended && other.node.as_ref() == Some(node.meta.name())
                    })
                };
                let used = |name| there().map(|other| other.requests.get(name)).sum::<u64>();
                needs.selects(node)
                    && node.admits(needs.tolerations.iter())
                    && !self.refusing.contains(node.meta.name().as_str())
                    && pod
                        .requests
                        .iter()
                        .all(|(name, asked)| used(name) + asked <= node.allocatable.get(name))
            };
            match self.api.all::<Node>().filter(fits).last().map(|node| node.meta.name().clone()) {
                Some(node) => {
                    self.api.patch(Kind::Pod, &pod.meta.key, &json!({"spec": {"nodeName": node}}))
                }
                None => self.api.set_pod_condition(
                    &pod.meta.key,
                    json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}),
                ),
            };
        }
    }

    /// Stops deleted pods on nodes that are up. Pods of deleted nodes go too.
    pub fn run_kubelets(&mut self) {
        let is_done = |pod: &&Pod| match pod
            .node
            .clone()
            .map(|name| self.api.get::<Node>(&Key::cluster(name)))
        {
            Some(Some(node)) => pod.meta.is_deleting && node.down_since.is_none(),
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
        let claims = api
            .all::<Claim>()
            .filter(|claim| claim.owner.as_ref().is_some_and(|it| is_gone(it.kind, &it.uid)));
        let pods = api
            .all::<Pod>()
            .filter(|pod| pod.vmi.as_ref().is_some_and(|uid| is_gone(Kind::Vmi, uid)));
        let vmis = api
            .all::<Vmi>()
            .filter(|vmi| vmi.vm.is_some() && api.get::<Vm>(&vmi.meta.key).is_none());
        let orphans = (claims.map(|it| (Kind::Claim, it.meta.key.clone())))
            .chain(pods.map(|it| (Kind::Pod, it.meta.key.clone())))
            .chain(vmis.map(|it| (Kind::Vmi, it.meta.key.clone())));
        for (kind, key) in orphans.collect::<Vec<_>>() {
            self.api.delete(kind, &key);
        }
    }
}
