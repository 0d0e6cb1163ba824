//! The VirtualMachineInstance controller, and virt-handler: gives an instance its pod and follows that pod's life.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    INSTANCE_FINALIZER, KubeVirt, MACHINE_FINALIZER, backoff, difference, launcher, migration,
    not_yet,
};
use crate::client::{Answer, if_unchanged};
use crate::kinds::{NODE, POD, VM, VMI};
use crate::object::{Object, now};

impl KubeVirt {
    pub(super) async fn sync_instance(&self, vmi: &Value) -> Answer<()> {
        let pods = self.pods_of(vmi).await?;
        let pod = current_pod(vmi, &pods);
        if vmi.is_deleting() {
            for pod in &pods {
                self.delete(POD, pod).await?;
            }
        }
        if vmi.has_ended() {
            return self.wind_up(vmi, &pods).await;
        }

        let mut launched = Ok(());
        let phase = match (vmi.phase(), pod) {
            ("", _) => "Pending",
            ("Running", None) if vmi.is_deleting() => "Succeeded",
            ("Running", Some(pod)) if pod.phase() == "Succeeded" => "Succeeded",
            // A guest whose node is down cannot be shut down.
            ("Running", Some(pod))
                if vmi.is_deleting() && pod.is_deleting() && self.is_up(pod.node()) =>
            {
                "Succeeded"
            }
            ("Running", Some(pod)) if !pod.has_ended() => "Running",
            _ if vmi.is_deleting() => "Failed",
            ("Pending", None) => {
                launched = self.launch(vmi).await;
                "Pending"
            }
            ("Pending", Some(pod)) if launcher::binds_volumes(pod) => {
                self.follow_volume_binding(pod).await?
            }
            ("Pending", Some(_)) => "Scheduling",
            (_, None) => "Failed",
            (_, Some(pod)) if pod.has_ended() || pod.is_deleting() => "Failed",
            ("Scheduling", Some(pod)) if pod.phase() == "Running" => "Scheduled",
            ("Scheduled", _) => {
                self.guard_against_eviction(vmi).await?;
                "Running"
            }
            (phase, _) => phase,
        };

        let ready = if phase == "Running" { "True" } else { "False" };
        let mut conditions = vec![json!({"type": "Ready", "status": ready})];
        conditions.extend(backoff::launcher_refused(vmi, &launched));
        if phase == "Running" {
            conditions.push(migration::live_migratable(vmi, &self.configuration()));
        }
        if let Some(unscheduled) =
            pod.map(|pod| pod.condition("PodScheduled")).filter(|it| it["status"] == "False")
        {
            // Copied once and never refreshed, so `SchedulingGated` can hide a later `Unschedulable`.
            conditions.push(
                Some(vmi.condition("PodScheduled"))
                    .filter(|it| !it.is_null())
                    .unwrap_or(unscheduled)
                    .clone(),
            );
        }
        let mut steps = vmi.items("/status/phaseTransitionTimestamps").to_vec();
        if phase != vmi.phase() {
            steps.push(json!({"phase": phase, "phaseTransitionTimestamp": now()}));
        }
        let node = pod.filter(|_| phase == "Scheduled").map_or(vmi.node(), Object::node);
        let node = (!node.is_empty()).then_some(node);
        let status = json!({
            "phase": phase, "phaseTransitionTimestamps": steps, "conditions": conditions,
            "activePods": active_pods(&pods), "nodeName": node,
        });
        if let Some(status) = difference(&vmi["status"], status) {
            let mut patch = json!({"status": status});
            if phase == "Scheduled" {
                patch["metadata"]["labels"]["kubevirt.io/nodeName"] = json!(node);
            }
            if !vmi.is_deleting() && !vmi.has_finalizer(INSTANCE_FINALIZER) {
                let finalizers =
                    [vmi.items("/metadata/finalizers"), &[json!(INSTANCE_FINALIZER)]].concat();
                patch["metadata"]["finalizers"] = json!(finalizers);
            }
            self.client.patch(&vmi.key(VMI), if_unchanged(vmi, patch)).await?;
        }
        self.evacuate(vmi).await?;
        launched
    }

    /// The instance's pods, with one that was only just created.
    async fn pods_of(&self, vmi: &Value) -> Answer<Vec<Arc<Value>>> {
        let mut pods = self.mirror.read().pods_of(vmi.uid());
        pods.retain(|pod| pod.namespace() == vmi.namespace() && pod.label("kubevirt.io").is_some());
        let launched = self.memory().launched.get(&vmi.key(VMI)).cloned();
        if let Some((uid, key)) = launched {
            let unseen = uid == vmi.uid() && pods.iter().all(|pod| pod.name() != key.name);
            match if unseen { self.client.get(&key).await? } else { None } {
                Some(pod) => pods.push(Arc::new(pod)),
                None => drop(self.memory().launched.remove(&vmi.key(VMI))),
            }
        }
        Ok(pods)
    }

    async fn launch(&self, vmi: &Value) -> Answer<()> {
        let mut pod = self.render_launcher(vmi).await?;
        if self.waits_for_data_volumes(vmi).await? {
            pod = launcher::for_volume_binding(pod);
        }
        self.with_backoff(VMI, vmi, async {
            let pod = self.client.create(&pod).await?;
            self.memory().launched.insert(vmi.key(VMI), (vmi.uid().to_owned(), pod.key(POD)));
            Ok(())
        })
        .await
    }

    pub(super) async fn render_launcher(&self, vmi: &Value) -> Answer {
        let pod = launcher::render(vmi, &self.configuration());
        Ok(match self.persistent_state(vmi).await? {
            Some(claim) => launcher::with_volume(pod, "vm-state", &claim),
            None => pod,
        })
    }

    /// The temporary pod exits as soon as it runs, and is then deleted. Returns the instance's phase.
    async fn follow_volume_binding(&self, pod: &Value) -> Answer<&'static str> {
        match pod.phase() {
            "Succeeded" => self.delete(POD, pod).await?,
            "Running" if !pod.is_deleting() => self.end_pod(pod, "Succeeded").await?,
            "Pending" if !pod.is_deleting() => {}
            _ => return Ok("Failed"),
        }
        Ok("Pending")
    }

    /// After the guest has ended its launcher exits, and once no pod is left the finalizers go.
    async fn wind_up(&self, vmi: &Value, pods: &[Arc<Value>]) -> Answer<()> {
        for pod in
            pods.iter().filter(|pod| !pod.has_ended() && !pod.is_deleting() && !vmi.is_deleting())
        {
            match pod.phase() {
                "Running" if self.is_up(pod.node()) => self.end_pod(pod, vmi.phase()).await?,
                "Running" => return Err(not_yet("the launcher's node is down")),
                _ => self.delete(POD, pod).await?,
            }
        }
        if let Some(status) = difference(&vmi["status"], json!({"activePods": active_pods(pods)})) {
            return self
                .client
                .patch(&vmi.key(VMI), if_unchanged(vmi, json!({"status": status})))
                .await
                .map(drop);
        }
        if pods.is_empty() && self.set_finalizer(VMI, vmi, INSTANCE_FINALIZER, false).await? {
            return Ok(());
        }
        if self.mirror.get(&vmi.key(VM)).is_none_or(|vm| vmi.controller()["uid"] != vm.uid()) {
            self.set_finalizer(VMI, vmi, MACHINE_FINALIZER, false).await?;
        }
        Ok(())
    }

    pub(super) async fn end_pod(&self, pod: &Value, phase: &str) -> Answer<()> {
        let patch = if_unchanged(pod, json!({"status": {"phase": phase}}));
        self.client.patch_status(&pod.key(POD), patch).await.map(drop)
    }

    fn is_up(&self, node: &str) -> bool {
        self.mirror.get(&NODE.key("", node)).is_some_and(|node| node.is("Ready"))
    }
}

/// The pod that runs the guest, or is to. Migrations leave ended pods behind, on any node.
pub(super) fn current_pod<'a>(vmi: &Value, pods: &'a [Arc<Value>]) -> Option<&'a Value> {
    let own = pods
        .iter()
        .map(Arc::as_ref)
        .filter(|pod| vmi.node().is_empty() || pod.node() == vmi.node());
    own.max_by_key(|pod| {
        (!launcher::binds_volumes(pod), !pod.has_ended(), pod.text("/metadata/creationTimestamp"))
    })
}

fn active_pods(pods: &[Arc<Value>]) -> Value {
    if pods.is_empty() {
        return Value::Null;
    }
    pods.iter().map(|pod| (pod.uid(), pod.node())).collect()
}
