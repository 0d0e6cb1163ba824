//! Live migration: a second launcher starts on another node, the VMI's `status.nodeName` changes, and the first
//! launcher ends. That pod stays, as `Succeeded`, until the VMI goes.

use serde_json::{Value, json};

use super::instance::current_pod;
use super::{KubeVirt, launcher, not_yet};
use crate::client::{Answer, if_unchanged};
use crate::kinds::{MIGRATION, NODE, POD, VMI};
use crate::object::{Object, now};

/// The label and the annotation of a target pod.
pub const JOB_UID: &str = "kubevirt.io/migrationJobUID";
pub const JOB_NAME: &str = "kubevirt.io/migrationJobName";
const FINALIZER: &str = "kubevirt.io/migrationJobFinalize";

/// The VMI's condition. Of those with devices, only one with a single vGPU can migrate, behind a feature gate.
pub fn live_migratable(vmi: &Value, configuration: &Value) -> Value {
    let devices = vmi.at("/spec/domain/devices");
    let is_mediated = |gpu: &Value| {
        let table = configuration.items("/permittedHostDevices/mediatedDevices");
        table.iter().any(|row| row["resourceName"] == gpu["deviceName"])
    };
    let gates = configuration.items("/developerConfiguration/featureGates");
    let can_migrate = match (devices.items("/gpus"), devices.items("/hostDevices")) {
        ([], []) => true,
        ([gpu], []) => is_mediated(gpu) && gates.contains(&json!("VGPULiveMigration")),
        _ => false,
    };
    if can_migrate {
        return json!({"type": "LiveMigratable", "status": "True"});
    }
    json!({
        "type": "LiveMigratable", "status": "False",
        "reason": "HostDeviceNotLiveMigratable", "message": "VMI uses a PCI host devices",
    })
}

impl KubeVirt {
    pub(super) async fn sync_migration(&self, migration: &Value) -> Answer<()> {
        let needs_finalizer = !migration.has_ended();
        if self.set_finalizer(MIGRATION, migration, FINALIZER, needs_finalizer).await?
            || migration.has_ended()
        {
            return Ok(());
        }
        let vmi = self.mirror.get(&VMI.key(migration.namespace(), migration.text("/spec/vmiName")));
        let phase = match vmi {
            Some(vmi) => self.advance(migration, &vmi).await?,
            None => "Failed",
        };
        if phase != migration.phase() {
            let patch = if_unchanged(migration, json!({"status": {"phase": phase}}));
            self.client.patch_status(&migration.key(MIGRATION), patch).await?;
        }
        Ok(())
    }

    /// Takes one step, and returns the migration's phase after it.
    async fn advance(&self, migration: &Value, vmi: &Value) -> Answer<&'static str> {
        let pods = self.mirror.read().pods_of(vmi.uid());
        let target = pods.iter().find(|pod| pod.label(JOB_UID) == Some(migration.uid()));
        let state = vmi.at("/status/migrationState");
        if state["migrationUid"] == migration.uid() {
            let source = pods.iter().find(|pod| state["sourcePod"] == pod.name());
            if let Some(source) = source.filter(|pod| !pod.has_ended()) {
                self.end_pod(source, "Succeeded").await?;
            }
            return Ok("Succeeded");
        }
        let may_go_on = vmi.phase() == "Running"
            && vmi.is("LiveMigratable")
            && !vmi.is_deleting()
            && !migration.is_deleting();
        let Some(source) = current_pod(vmi, &pods).filter(|_| may_go_on) else {
            if let Some(target) = target {
                self.delete(POD, target).await?;
            }
            return Ok("Failed");
        };
        match target {
            None if self.has_target(migration).await? => Err(not_yet("the target is not seen yet")),
            None if migration.phase() == "Scheduling" => Ok("Failed"),
            None => {
                self.client.create(&self.render_target(migration, vmi).await?).await?;
                Ok("Scheduling")
            }
            Some(target) if target.has_ended() || target.is_deleting() => Ok("Failed"),
            Some(target) if target.phase() == "Running" => {
                self.hand_over(migration, vmi, source, target).await?;
                Err(not_yet("the VMI has changed"))
            }
            Some(_) => Ok("Scheduling"),
        }
    }

    async fn has_target(&self, migration: &Value) -> Answer<bool> {
        let pods = self.client.list(POD, migration.namespace()).await?;
        Ok(pods.iter().any(|pod| pod.label(JOB_UID) == Some(migration.uid())))
    }

    async fn render_target(&self, migration: &Value, vmi: &Value) -> Answer {
        const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
        let pod = self.render_launcher(vmi).await?;
        let mut apart =
            pod.at("/spec/affinity/podAntiAffinity").items(&format!("/{REQUIRED}")).to_vec();
        apart.push(json!({
            "labelSelector": {"matchLabels": {"kubevirt.io/created-by": vmi.uid()}},
            "topologyKey": "kubernetes.io/hostname",
        }));
        // A guest that took its CPU model from the host needs a node that can offer the same.
        let node = self.mirror.get(&NODE.key("", vmi.node())).unwrap_or_default();
        let same_cpu: Value = (node.entries("/metadata/labels"))
            .filter(|_| launcher::has_host_model(vmi))
            .filter_map(|(key, _)| key.strip_prefix("host-model-cpu.node.kubevirt.io/"))
            .map(|model| (format!("cpu-model-migration.node.kubevirt.io/{model}"), "true"))
            .collect();
        Ok(pod.with(json!({
            "metadata": {"labels": {JOB_UID: migration.uid()}, "annotations": {JOB_NAME: migration.name()}},
            "spec": {"nodeSelector": same_cpu, "affinity": {"podAntiAffinity": {REQUIRED: apart}}},
        })))
    }

    async fn hand_over(
        &self,
        migration: &Value,
        vmi: &Value,
        source: &Value,
        target: &Value,
    ) -> Answer<()> {
        let node = target.node();
        let patch = json!({
            "metadata": {"labels": {"kubevirt.io/nodeName": node, "kubevirt.io/migrationTargetNodeName": node}},
            "status": {"nodeName": node, "migrationState": {
                "migrationUid": migration.uid(), "completed": true, "endTimestamp": now(),
                "sourceNode": source.node(), "sourcePod": source.name(),
                "targetNode": node, "targetPod": target.name(),
            }},
        });
        self.client.patch(&vmi.key(VMI), if_unchanged(vmi, patch)).await.map(drop)
    }
}
