//! What scenarios do with KubeVirt beyond starting and stopping a VM.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Build, World};
use crate::kinds::{EVENT, INSTANCETYPE, KUBEVIRT, Key, MIGRATION, POOL, VM, VOLUME, VOLUME_CLAIM};
use crate::object::{Object, blank};
use crate::simulator::kubevirt::{EARLIER_REFUSALS, HOME};

/// After so many refusals in a row, KubeVirt waits 1,000 s.
const REFUSALS_TO_LONGEST_WAIT: u64 = 19;

impl World {
    /// With one CPU, 1 GiB and the scenario's selector.
    pub fn instancetype(&self, name: &str) -> Value {
        blank(&self.key(INSTANCETYPE, name)).spec(
            json!({"cpu": {"guest": 1}, "memory": {"guest": "1Gi"}, "nodeSelector": self.selector()}),
        )
    }

    /// [`World::vm`] without all that [`World::instancetype`] sets.
    pub fn vm_of(&self, name: &str, instancetype: &Value) -> Value {
        self.vm(name)
            .spec(json!({"instancetype": {"kind": instancetype["kind"], "name": instancetype.name()}}))
            .running(json!({"spec": {"nodeSelector": null, "domain": {"memory": null}}}))
    }

    /// A VirtualMachinePool of VMs like `vm`, and named after it.
    pub fn pool(&self, replicas: u32, vm: Value) -> Value {
        let labels = json!({"pool": vm.name()});
        blank(&self.key(POOL, vm.name())).spec(json!({
            "replicas": replicas, "selector": {"matchLabels": labels},
            "virtualMachineTemplate": {"metadata": {"labels": labels}, "spec": vm["spec"]},
        }))
    }

    /// A PersistentVolume on `node` for a PersistentVolumeClaim that exists. Waits until they are bound.
    pub async fn bind_local_volume(&self, claim: &Value, node: &str) -> Result<()> {
        let here =
            json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [self.name(node)]});
        self.create(blank(&self.key(VOLUME, claim.name())).spec(json!({
            "claimRef": {"namespace": claim.namespace(), "name": claim.name(), "uid": claim.uid()},
            "accessModes": ["ReadWriteOnce"], "local": {"path": "/mnt/disk"},
            "capacity": claim.at("/spec/resources/requests"),
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        })))
        .await?;
        self.until(&claim.key(VOLUME_CLAIM), "bound", |it| it.phase() == "Bound").await.map(drop)
    }

    /// Waits until the VM's `STATUS` column says so.
    pub async fn vm_shows(&self, vm: &str, status: &str) -> Result<Value> {
        self.until(&self.key(VM, vm), status, |vm| vm.at("/status/printableStatus") == status).await
    }

    /// Waits until a VM or VMI is refused, and takes KubeVirt's wait to its longest, which no scenario outlasts. From
    /// then on only a change to that object starts it.
    pub async fn exhaust_retries(&self, key: &Key) -> Result<()> {
        let condition = if key.kind == VM { "Failure" } else { "Synchronized" };
        let refused = self.until(key, "refused", |it| !it.condition(condition).is_null()).await?;
        let earlier = json!({EARLIER_REFUSALS: REFUSALS_TO_LONGEST_WAIT.to_string()});
        self.patch(key, json!({}).annotated(earlier)).await?;
        let event = self.key(EVENT, &format!("{}.refused", refused.uid()));
        let is_counted = |event: &Value| event["count"].as_u64() > Some(REFUSALS_TO_LONGEST_WAIT);
        self.until(&event, "counted", is_counted).await.map(drop)
    }

    /// Starts a live migration, and returns its key.
    pub async fn start_migration(&self, vm: &str) -> Result<Key> {
        let migration = blank(&self.key(MIGRATION, ""))
            .with(json!({"metadata": {"name": null, "generateName": format!("{vm}-")}}));
        Ok(self.create(migration.spec(json!({"vmiName": vm}))).await?.key(MIGRATION))
    }

    /// Migrates a VM, and waits until it has arrived on `node`.
    pub async fn migrate(&self, vm: &str, node: &str) -> Result<Value> {
        let migration = self.start_migration(vm).await?;
        self.until(&migration, "Succeeded", |it| it.phase() == "Succeeded").await?;
        self.vm_runs(vm, node).await
    }

    /// Drains `node` of one VM, until kubectl reports that the eviction is refused. The node stays cordoned.
    pub async fn eviction_refused(&self, vm: &str, node: &str) -> Result<()> {
        let (node, only) = (self.name(node), format!("--pod-selector=vm.kubevirt.io/name={vm}"));
        let drain = ["drain", &node, &only, "--delete-emptydir-data", "--timeout=2s"];
        self.eventually(&format!("the eviction of {vm} refused"), async || {
            let outcome = self.local()?.kubectl(&drain).await;
            let is_refused =
                outcome.as_ref().is_err_and(|it| it.to_string().contains("Cannot evict"));
            ensure!(is_refused, "the drain gave {outcome:?}");
            Ok(())
        })
        .await
    }

    /// Runs `work` under these fields of KubeVirt's configuration. For scenarios that are marked `alone`.
    pub async fn with_kubevirt_configured(
        &self,
        fields: Value,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let key = KUBEVIRT.key(HOME, "kubevirt");
        let undo: Value = fields.entries("").map(|(field, _)| (field, Value::Null)).collect();
        self.patch(&key, json!({"spec": {"configuration": fields}})).await?;
        let outcome = work.await;
        self.patch(&key, json!({"spec": {"configuration": undo}})).await?;
        outcome
    }

    /// The configuration under which a VM with one of the scenario's GPUs can migrate.
    pub fn vgpu_migration(&self) -> Value {
        let row = json!({"mdevNameSelector": "NVIDIA L40S-24Q", "resourceName": self.resource()});
        json!({
            "developerConfiguration": {"featureGates": ["VGPULiveMigration"]},
            "permittedHostDevices": {"mediatedDevices": [row]},
        })
    }
}
