//! Small objects to build cases from. A name is `namespace/name`, or lies in the namespace `team`.

use gpuclaim_api::names::CLAIMS_ANNOTATION;
use serde_json::{Value, json};

use crate::objects::Key;

pub const GPU: &str = "nvidia.com/gpu";
pub const OTHER_GPU: &str = "amd.com/gpu";

pub fn key(name: &str) -> Key {
    let (namespace, name) = name.split_once('/').unwrap_or(("team", name));
    Key::new(namespace, name)
}

pub trait With {
    /// With a merge patch applied.
    fn with(self, patch: Value) -> Value;

    fn spec(self, patch: Value) -> Value
    where
        Self: Sized,
    {
        self.with(json!({"spec": patch}))
    }

    fn labelled(self, labels: Value) -> Value
    where
        Self: Sized,
    {
        self.with(json!({"metadata": {"labels": labels}}))
    }

    /// For a VirtualMachine: its VMI's spec.
    fn guest(self, patch: Value) -> Value
    where
        Self: Sized,
    {
        self.spec(json!({"template": {"spec": patch}}))
    }
}

impl With for Value {
    fn with(mut self, patch: Value) -> Value {
        json_patch::merge(&mut self, &patch);
        self
    }
}

pub fn namespaced(kind: &str, name: &str, spec: Value) -> Value {
    let key = key(name);
    json!({"kind": kind, "metadata": {"namespace": key.namespace, "name": key.name}, "spec": spec})
}

pub fn cluster_wide(kind: &str, name: &str, spec: Value) -> Value {
    json!({"kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn namespace(name: &str) -> Value {
    cluster_wide("Namespace", name, json!({}))
}

pub fn class(name: &str, resource: &str) -> Value {
    cluster_wide(
        "GPUClass",
        name,
        json!({"mode": "passthrough", "source": {"devicePlugin": {"resourceName": resource}}}),
    )
}

pub fn node(name: &str, units: u64) -> Value {
    let status = json!({
        "allocatable": {"cpu": "64", "memory": "64Gi", "pods": "110", GPU: units},
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    cluster_wide("Node", name, json!({})).with(json!({"status": status}))
}

pub fn offering(resource: &str, units: impl Into<Value>) -> Value {
    json!({"status": {"allocatable": {resource: units.into()}}})
}

pub fn inventory(node: &str, devices: Value) -> Value {
    cluster_wide("GPUNode", node, json!({})).with(json!({"status": {"devices": devices}}))
}

/// An order of the class `gpu`.
pub fn claim(name: &str, count: u64) -> Value {
    namespaced("GPUClaim", name, json!({"className": "gpu", "count": count}))
}

pub fn in_phase(phase: &str, name: &str, node: &str, count: u64) -> Value {
    claim(name, count)
        .with(json!({"status": {"phase": phase, "nodeName": node, "heldCount": count}}))
}

pub fn held(name: &str, node: &str, count: u64) -> Value {
    in_phase("Bound", name, node, count)
}

pub fn for_vm(vm: &str) -> Value {
    json!({"for": {"virtualMachine": vm}})
}

/// An annotation. A number is a template of so many units of the class `gpu`.
pub fn set(entries: &str) -> String {
    let entry = |entry: &str| match entry.parse::<u64>() {
        Ok(count) => json!({"claimTemplate": {"className": "gpu", "count": count}}),
        Err(_) => json!({"claim": entry}),
    };
    Value::from_iter(entries.split(' ').map(entry)).to_string()
}

pub fn annotated(text: &str) -> Value {
    json!({"metadata": {"annotations": {CLAIMS_ANNOTATION: text}}})
}

pub fn asking(requests: Value) -> Value {
    json!({"containers": [{"name": "main", "resources": {"limits": requests}}]})
}

pub fn pod(name: &str, entries: &str) -> Value {
    namespaced("Pod", name, asking(json!({}))).with(annotated(&set(entries)))
}

pub fn raw_pod(name: &str, units: u64) -> Value {
    namespaced("Pod", name, asking(json!({GPU: units})))
}

pub fn owned_by(kind: &str, name: &str, uid: &str) -> Value {
    json!({"metadata": {"ownerReferences": [{"kind": kind, "name": name, "uid": uid, "controller": true}]}})
}

fn bare_vm(name: &str) -> Value {
    let guest = json!({"domain": {"memory": {"guest": "4Gi"}}});
    namespaced(
        "VirtualMachine",
        name,
        json!({"runStrategy": "Always", "template": {"metadata": {}, "spec": guest}}),
    )
}

pub fn vm(name: &str, entries: &str) -> Value {
    bare_vm(name).spec(json!({"template": annotated(&set(entries))}))
}

pub fn raw_vm(name: &str, units: usize) -> Value {
    let gpus = Value::from_iter(
        (0..units).map(|unit| json!({"name": format!("gpu{unit}"), "deviceName": GPU})),
    );
    bare_vm(name).guest(json!({"domain": {"devices": {"gpus": gpus}}}))
}

pub fn halted() -> Value {
    json!({"runStrategy": "Halted"})
}

/// The VMI that KubeVirt makes of a VM.
pub fn vmi_of(vm: &Value) -> Value {
    let (metadata, template) = (&vm["metadata"], &vm["spec"]["template"]);
    let name = metadata["name"].as_str().unwrap();
    json!({"kind": "VirtualMachineInstance", "metadata": template["metadata"], "spec": template["spec"]})
        .with(json!({"metadata": {"namespace": metadata["namespace"], "name": name, "finalizers": ["kubevirt.io/vmi"]}}))
        .with(owned_by("VirtualMachine", name, metadata["uid"].as_str().unwrap_or("vm")))
}

/// The launcher that KubeVirt makes of a stored VMI.
pub fn launcher_of(vmi: &Value) -> Value {
    let parsed: crate::objects::Vmi = serde::Deserialize::deserialize(vmi).unwrap();
    let (key, uid, spec) = (&parsed.meta.key, &parsed.meta.uid, &vmi["spec"]);
    let requests = parsed.devices.iter().map(|(name, units)| (name.as_str(), json!(units)));
    let requests = Value::from_iter(
        requests.chain([("memory", json!(parsed.load.get("memory") + (1 << 30)))]),
    );
    namespaced("Pod", &format!("{}/launcher-{}-{uid}", key.namespace, key.name), asking(requests))
        .spec(json!({"nodeSelector": spec["nodeSelector"], "affinity": spec["affinity"], "volumes": spec["volumes"]}))
        .with(json!({"metadata": {"annotations": vmi["metadata"]["annotations"]}}))
        .labelled(json!({"kubevirt.io": "virt-launcher", "kubevirt.io/created-by": uid}))
        .with(owned_by("VirtualMachineInstance", &key.name, uid))
}

/// The release of the tenant with this path, such as `acme-dev`.
pub fn tenant(path: &str, quotas: Value) -> Value {
    let (parent, name) = path.rsplit_once('-').unwrap_or(("root", path));
    namespaced(
        "HelmRelease",
        &format!("tenant-{parent}/tenant-{name}"),
        json!({"values": {"resourceQuotas": quotas}}),
    )
}

pub fn total(limit: impl Into<Value>) -> Value {
    json!({"gpu.cozystack.io/total": limit.into()})
}

pub fn budget(name: &str, labels: Value, limits: Value) -> Value {
    cluster_wide(
        "GPUBudget",
        name,
        json!({"namespaceSelector": {"matchLabels": labels}, "limits": limits}),
    )
}

pub fn required(terms: Value) -> Value {
    json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
}
