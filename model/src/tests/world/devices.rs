//! DRA in the small: a driver's slices, a rival that allocates as the scheduler does, and judges of the result.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::World;
use super::api::key_of;
use super::objects::{With, cluster_wide, key, namespaced, node};
use super::stored::{Pod, items, text};
use crate::admit::{Decision, Hook};
use crate::objects::{Key, Kind};
use crate::{Action, Purpose, Rules, Write};

pub const DRIVER: &str = "gpu.nvidia.com";
pub const PROTECTION: &str = "resource.kubernetes.io/delete-protection";

/// The card in a slot, as `gpu-<slot>`. Two slots share a PCIe root, and four a NUMA node.
pub fn card(slot: u64) -> Value {
    json!({"name": format!("gpu-{slot}"), "attributes": {
        "type": {"string": "gpu"},
        "uuid": {"string": format!("GPU-{slot}")},
        "resource.kubernetes.io/pciBusID": {"string": format!("0000:{slot:02}:00.0")},
        "resource.kubernetes.io/pcieRoot": {"string": format!("pci0000:{}", slot / 2)},
        "resource.kubernetes.io/numaNode": {"int": slot / 4},
    }})
}

/// The same card once more, for passthrough.
pub fn vfio(slot: u64) -> Value {
    let attributes =
        json!({"type": {"string": "vfio"}, "uuid": {"string": format!("vfio-{slot}")}});
    card(slot).with(json!({"name": format!("vfio-{slot}"), "attributes": attributes}))
}

pub fn tainted(device: Value) -> Value {
    device.with(json!({"taints": [{"key": "xid", "effect": "NoSchedule"}]}))
}

/// The whole pool of a node.
pub fn slice(node: &str, devices: impl IntoIterator<Item = Value>) -> Value {
    let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": Value::from_iter(devices)});
    cluster_wide("ResourceSlice", node, spec)
}

pub fn dra_class(name: &str, attributes: Value) -> Value {
    let source = json!({"driver": DRIVER, "deviceClassName": DRIVER, "attributes": attributes});
    cluster_wide("GPUClass", name, json!({"mode": "passthrough", "source": {"dra": source}}))
}

pub fn dra_node(name: &str, cards: u64) -> [Value; 2] {
    [node(name, 0), slice(name, (0..cards).map(card))]
}

/// Its devices, each as `<pool>/<name>`.
fn allocated(resource_claim: &Value) -> Vec<String> {
    items(&resource_claim["status"]["allocation"]["devices"]["results"]).map(name_of).collect()
}

fn name_of(device: &Value) -> String {
    format!("{}/{}", text(&device["pool"]).unwrap(), text(&device["device"]).unwrap())
}

fn held_for(resource_claim: &Value) -> Option<&str> {
    resource_claim["metadata"]["annotations"]["gpu.cozystack.io/held-for"]
        .as_str()?
        .rsplit('/')
        .next()
}

impl World {
    /// Whose class `gpu` has the devices of the type `gpu`.
    pub fn with_dra(rules: Rules, objects: impl IntoIterator<Item = Value>) -> Self {
        let config = json!([{"opaque": {"driver": DRIVER, "parameters": {"kind": "GpuConfig"}}}]);
        let classes = [
            cluster_wide("DeviceClass", DRIVER, json!({"config": config})),
            dra_class("gpu", json!({"type": "gpu"})),
        ];
        Self::under(rules, classes.into_iter().chain(objects))
    }

    /// Such as `gpu-0 gpu-1`: what a claim's status says.
    pub fn devices(&self, claim: &str) -> String {
        let devices = items(&self.json(Kind::Claim, claim)["status"]["devices"]);
        devices.filter_map(|it| text(&it["device"])).collect::<Vec<_>>().join(" ")
    }

    /// What a pod, or the launcher of a VM, is given.
    pub fn devices_of_pod(&self, name: &str) -> String {
        self.devices_given_to(&self.api.stored.pods[&self.pod(name).unwrap().meta.key]).join(" ")
    }

    pub fn devices_given_to(&self, pod: &Pod) -> Vec<String> {
        self.resource_claims_of(pod).flat_map(allocated).collect()
    }

    /// All allocated devices, sorted.
    pub fn allocated(&self) -> String {
        let mut all =
            Vec::from_iter(self.api.stored.others(Kind::ResourceClaim).flat_map(allocated));
        all.sort();
        all.join(" ")
    }

    /// The fence of a node, sorted.
    pub fn fenced(&self, node: &str) -> String {
        let entries = items(&self.json(Kind::Inventory, node)["status"]["reserved"]);
        Vec::from_iter(BTreeSet::from_iter(entries.filter_map(|it| text(&it["device"])))).join(" ")
    }

    fn resource_claims_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Value> {
        let names =
            items(&pod.spec["resourceClaims"]).filter_map(|it| text(&it["resourceClaimName"]));
        names.map(|name| self.api.stored.other(Kind::ResourceClaim, &pod.key.sibling(name)))
    }

    /// Whether each of the pod's ResourceClaims is allocated on the node, and reserved for the pod.
    pub(super) fn has_its_devices(&self, pod: &Pod, node: &str) -> bool {
        self.resource_claims_of(pod).all(|it| {
            let term = &it["status"]["allocation"]["nodeSelector"]["nodeSelectorTerms"][0];
            term["matchFields"][0]["values"][0] == node
                && items(&it["status"]["reservedFor"])
                    .any(|entry| entry["name"] == pod.key.name.as_str())
        })
    }

    /// The scheduler's first write and the admission of its second, which is returned to be stored later.
    pub fn admit_rival(&mut self, name: &str, node: &str, device: &str) -> Result<Write, String> {
        let (key, kind) = (key(name), Kind::ResourceClaim);
        self.api.create(namespaced(
            "ResourceClaim",
            name,
            json!({"devices": {"requests": [{"name": "gpu"}]}}),
        ));
        self.api.patch(kind, &key, &json!({"metadata": {"finalizers": [PROTECTION]}}));
        let old = self.api.json(kind, &key).unwrap().clone();
        let status = json!({"allocation": {"devices": {"results": [{"driver": DRIVER, "pool": node, "device": device}]}}});
        let new = old.clone().with(json!({"status": status}));
        if let Decision::Refuse(why) =
            self.review(Hook::ValidateAllocation, "scheduler", &new, &old)?.decision
        {
            return Err(why);
        }
        let meta = self.api.of_kind(kind).map(|it| it.meta()).find(|it| it.key == key).unwrap();
        Ok(Write::status(kind, meta, Purpose::Allocate, status))
    }

    /// Both writes at once.
    pub fn rival_takes(&mut self, name: &str, node: &str, device: &str) -> Result<(), String> {
        let outcome = self.admit_rival(name, node, device).map(|write| _ = self.api.apply(&write));
        self.settle();
        outcome
    }

    /// As if the webhook had been away.
    pub fn force(&mut self, write: &Write) {
        let Action::PatchStatus(patch) = &write.action else { panic!("{write:?}") };
        self.api.patch(write.kind, &write.key, patch);
    }

    /// The published devices that no ResourceClaim lists, each with its node.
    pub fn unallocated(&self) -> Vec<(String, String)> {
        let taken = self.allocated();
        let all = self.api.stored.others(Kind::Slice).flat_map(|slice| {
            items(&slice["spec"]["devices"])
                .map(|it| (key_of(slice).name.to_string(), text(&it["name"]).unwrap()))
        });
        all.filter(|(node, device)| taken.split(' ').all(|it| it != format!("{node}/{device}")))
            .collect()
    }

    /// No device is in two ResourceClaims, and no card of ours is also another's under its second name.
    pub fn check_no_device_twice(&self) -> Result<(), String> {
        let mut holders = BTreeMap::<String, Vec<(String, &Value)>>::new();
        for claim in self.api.stored.others(Kind::ResourceClaim).filter(|_| !self.allows_overlap) {
            for device in allocated(claim) {
                let others = holders.entry(device.replace("vfio-", "gpu-")).or_default();
                let is_spare = |it: &Value| key_of(it).namespace == "gpuclaim-system";
                // A spare only keeps a device from the scheduler, and rivals' twins are their own affair.
                let clashes = |(name, other): &&(String, &Value)| {
                    *name == device
                        || (held_for(other) != held_for(claim)
                            && !is_spare(other)
                            && !is_spare(claim))
                };
                if let Some((name, other)) = others.iter().find(clashes) {
                    return Err(format!(
                        "allocated twice: {} has {device}, and {} has {name}",
                        key_of(claim),
                        key_of(other)
                    ));
                }
                others.push((device, claim));
            }
        }
        Ok(())
    }

    /// Each held claim has its devices allocated and fenced, and nothing else is.
    pub fn check_devices_at_rest(&self) -> Result<(), String> {
        let stored = &self.api.stored;
        let status = |key: &Key| &self.api.json(Kind::Claim, key).unwrap()["status"];
        let fence =
            || stored.others(Kind::Inventory).flat_map(|it| items(&it["status"]["reserved"]));
        for claim in stored.all_claims().filter(|claim| claim.home.is_some()) {
            let own =
                stored.others(Kind::ResourceClaim).filter(|it| held_for(it) == Some(&claim.uid));
            let (allocated, held) = (
                Vec::from_iter(own.flat_map(allocated)),
                Vec::from_iter(items(&status(&claim.key)["devices"]).map(name_of)),
            );
            let fenced = fence()
                .filter(|it| it["claimUID"] == claim.uid && it["conflictOf"].is_null())
                .map(name_of);
            let fenced = BTreeSet::from_iter(fenced);
            // A lent device is allocated and fenced for its borrower.
            let borrowers =
                stored.all_claims().filter(|it| it.borrowed > 0 && claim.lent.is_some());
            let lent = Vec::from_iter(
                borrowers.flat_map(|it| items(&status(&it.key)["devices"]).map(name_of)),
            );
            let kept = BTreeSet::from_iter(held.iter().filter(|it| !lent.contains(it)).cloned());
            if held.len() as u64 != claim.held
                || !kept.iter().all(|it| allocated.contains(it))
                || fenced != kept
                || claim.lent.unwrap_or(0) != (held.len() - kept.len()) as u64
            {
                return Err(format!(
                    "{} holds {held:?}, but has {allocated:?} allocated and {fenced:?} fenced",
                    claim.key
                ));
            }
        }
        // The scheduler would propose it again and again, and be refused.
        let fenced = Vec::from_iter(fence().filter(|it| it["conflictOf"].is_null()).map(name_of));
        let mut unallocated =
            self.unallocated().into_iter().map(|(node, it)| format!("{node}/{it}"));
        if let Some(device) = unallocated.find(|it| fenced.contains(it)) {
            return Err(format!("{device} is fenced, and looks free to the scheduler"));
        }
        let is_charged =
            |uid: &str| stored.all_claims().any(|claim| claim.uid == uid && claim.held > 0);
        let of_fence = fence().filter_map(|it| it["claimUID"].as_str());
        let mut uids = stored.others(Kind::ResourceClaim).filter_map(held_for).chain(of_fence);
        uids.find(|uid| !is_charged(uid)).map_or(Ok(()), |uid| {
            Err(format!("{uid} holds nothing, and still has a fence or a ResourceClaim"))
        })
    }
}
