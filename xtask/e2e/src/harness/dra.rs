//! What scenarios do with DRA.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Build, World};
use crate::chaos::DeviceJudge;
use crate::kinds::{CLAIM, DEVICE_CLASS, NODE, POD, RESOURCE_CLAIM};
use crate::object::{Object, blank};
pub use crate::simulator::driver::DRIVER;
use crate::simulator::driver::{DRA_CARDS, resource_claims};
use crate::simulator::ready_node;

impl World {
    /// `cards` is the value of [`DRA_CARDS`]. With `None`, the scenario publishes the slices.
    pub fn dra_node(&self, name: &str, cards: Option<&str>) -> Value {
        ready_node(&self.key(NODE, name).name)
            .labelled(self.selector())
            .annotated(json!({DRA_CARDS: cards}))
    }

    /// A DeviceClass that is called after the `type` of its devices.
    pub fn device_class(&self, kind: &str) -> Value {
        let expression = format!(
            "device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == '{kind}'"
        );
        blank(&self.key(DEVICE_CLASS, kind))
            .spec(json!({"selectors": [{"cel": {"expression": expression}}]}))
    }

    /// The class `gpu`, of the devices of that type.
    pub fn dra_class(&self, kind: &str) -> Value {
        let source = json!({"driver": DRIVER, "deviceClassName": self.name(kind), "attributes": {"type": kind}});
        self.class("gpu")
            .spec(json!({"model": "H100", "source": {"devicePlugin": null, "dra": source}}))
    }

    /// [`World::offer`] through DRA. With the type `vfio`, each card is published twice.
    pub async fn offer_dra(&self, kind: &str, nodes: &[(&str, u32)]) -> Result<()> {
        self.create(self.device_class("gpu")).await?;
        let suffix = if kind == "vfio" { ",vfio" } else { "" };
        self.client.apply(&self.device_class(kind)).await?;
        self.create(self.dra_class(kind)).await?;
        for (name, cards) in nodes {
            self.add_node(self.dra_node(name, Some(&format!("{cards}{suffix}")))).await?;
        }
        self.free(nodes.iter().map(|(_, cards)| cards).sum()).await
    }

    /// For so many devices of the DeviceClass `gpu`, with no GPUClaim.
    pub fn resource_claim(&self, name: &str, count: u32) -> Value {
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": self.name("gpu"), "count": count}});
        blank(&self.key(RESOURCE_CLAIM, name)).spec(json!({"devices": {"requests": [request]}}))
    }

    pub fn pod_on(&self, name: &str, resource_claim: &str) -> Value {
        self.pod(name)
            .spec(json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": resource_claim}]}))
    }

    /// Creates a claimless pod, and a ResourceClaim of the same name for it.
    pub async fn start_rival(&self, name: &str, count: u32) -> Result<Value> {
        self.create(self.resource_claim(name, count)).await?;
        self.create(self.pod_on(name, name)).await
    }

    /// Waits until the scheduler has given a pod up for now.
    pub async fn unschedulable(&self, pod: &str) -> Result<Value> {
        self.until(&self.key(POD, pod), "unschedulable", super::is_unschedulable).await
    }

    /// Waits until a pod, or a VM's launcher, runs on `node`. Returns the names of its devices, sorted.
    pub async fn devices_given(&self, name: &str, node: &str) -> Result<String> {
        let (pod, mut devices) = (self.pod_runs(name, node).await?, Vec::new());
        for key in resource_claims(&pod) {
            devices.push(devices_of(&self.get(&key).await?));
        }
        Ok(devices.join(" "))
    }

    /// What [`DeviceJudge`] has against any state that the ResourceClaims on this world's nodes have been in.
    pub async fn double_allocations(&self) -> Result<Vec<String>> {
        for claim in self.list(RESOURCE_CLAIM).await? {
            self.versions(&claim.key(RESOURCE_CLAIM)).await?;
        }
        let (mut judge, mut found) = (DeviceJudge::default(), Vec::new());
        for version in self.cluster.history.of(|key| key.kind == RESOURCE_CLAIM) {
            let is_ours = |claim: &&Value| {
                claim.text("/status/allocation/devices/results/0/pool").starts_with(&self.name(""))
            };
            let claim = version.object.as_deref().filter(is_ours);
            judge.see_resource_claim(&version.key.to_string(), claim);
            found.extend(claim.iter().flat_map(|_| judge.violations()));
        }
        found.dedup();
        Ok(found)
    }

    pub async fn no_device_twice(&self) -> Result<()> {
        let found = self.double_allocations().await?;
        ensure!(found.is_empty(), "{found:#?}");
        Ok(())
    }

    /// Waits until a claim is Bound with these devices.
    pub async fn claim_has(&self, claim: &str, devices: &str) -> Result<Value> {
        let has = |it: &Value| it.phase() == "Bound" && devices_of(it) == devices;
        self.until(&self.key(CLAIM, claim), &format!("Bound with {devices}"), has).await
    }
}

/// The names of the devices of a ResourceClaim or a GPUClaim, sorted.
pub fn devices_of(claim: &Value) -> String {
    let held = if claim["kind"] == CLAIM.name {
        "/status/devices"
    } else {
        "/status/allocation/devices/results"
    };
    let mut names: Vec<_> = claim.items(held).iter().map(|it| it.text("/device")).collect();
    names.sort();
    names.join(" ")
}

/// Of one device, for the request `gpu`.
pub fn allocation(driver: &str, node: &str, device: &str) -> Value {
    json!({
        "devices": {"results": [{"request": "gpu", "driver": driver, "pool": node, "device": device}]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]},
    })
}
