//! Small objects to build cases from. A name is `namespace/name`, or lies in the namespace `team`.

use std::collections::BTreeMap;

use gpuclaim_api::names::{CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION, GANG_SIZE_ANNOTATION};
use serde_json::{Value, json};

use super::api::key_of;
use super::stored::{amount, fields, items};
use crate::objects::Key;

pub const GPU: &str = "nvidia.com/gpu";
pub const SCHEDULABLE: &str = "kubevirt.io/schedulable";
pub const MILAN: &str = "cpu-model.node.kubevirt.io/EPYC-Milan";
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
    let labels = json!({"kubernetes.io/hostname": name, SCHEDULABLE: "true"});
    cluster_wide("Node", name, json!({})).labelled(labels).with(json!({"status": status}))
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
    let status = json!({"phase": phase, "nodeName": node, "heldCount": count, "lastUse": {}});
    claim(name, count).with(json!({"status": status}))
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

/// So many members of the class `gpu`.
pub fn claim_set(name: &str, replicas: u64, count: u64) -> Value {
    namespaced(
        "GPUClaimSet",
        name,
        json!({"replicas": replicas, "template": {"className": "gpu", "count": count}}),
    )
}

pub fn each() -> Value {
    json!({"booking": "Each"})
}

/// A pod or VM that takes any member.
pub fn on_set(workload: Value, set: &str) -> Value {
    let named = json!({"metadata": {"annotations": {CLAIM_SET_ANNOTATION: set}}});
    if workload["kind"] == "Pod" {
        workload.with(named)
    } else {
        workload.spec(json!({"template": named}))
    }
}

/// A pod or VM that agrees to be stopped.
pub fn borrowing(workload: Value) -> Value {
    let agreed = json!({"metadata": {"annotations": {"gpu.cozystack.io/borrow": "true"}}});
    if workload["kind"] == "Pod" {
        workload.with(agreed)
    } else {
        workload.spec(json!({"template": agreed}))
    }
}

pub fn lend() -> Value {
    json!({"whenIdle": "Lend"})
}

/// For the spec of a class.
pub fn with_placeholders(memory: &str) -> Value {
    json!({"placeholder": {"resourcesPerUnit": {"memory": memory}}})
}

pub fn of_gang(pod: Value, job: &str, size: u64) -> Value {
    pod.with(owned_by("Job", job, job))
        .with(json!({"metadata": {"annotations": {GANG_SIZE_ANNOTATION: size.to_string()}}}))
}

pub fn bare_pod(name: &str) -> Value {
    namespaced("Pod", name, asking(json!({})))
}

pub fn pod(name: &str, entries: &str) -> Value {
    bare_pod(name).with(annotated(&set(entries)))
}

pub fn raw_pod(name: &str, units: u64) -> Value {
    namespaced("Pod", name, asking(json!({GPU: units})))
}

pub fn owned_by(kind: &str, name: &str, uid: &str) -> Value {
    json!({"metadata": {"ownerReferences": [{"kind": kind, "name": name, "uid": uid, "controller": true}]}})
}

pub fn bare_vm(name: &str) -> Value {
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

pub fn mounting(volume_claim: &str) -> Value {
    json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": volume_claim}}]})
}

/// The VMI that KubeVirt makes of a VM. An instancetype selects the nodes that have its name as a label.
pub fn vmi_of(vm: &Value) -> Value {
    let (metadata, template) = (&vm["metadata"], &vm["spec"]["template"]);
    let name = metadata["name"].as_str().unwrap();
    let generation = metadata["generation"].as_u64().unwrap_or(1).to_string();
    let selector = vm["spec"]["instancetype"]["name"].as_str().map(|label| json!({label: "true"}));
    json!({"kind": "VirtualMachineInstance", "metadata": template["metadata"], "spec": template["spec"]})
        .with(json!({"metadata": {"namespace": metadata["namespace"], "name": name, "finalizers": ["kubevirt.io/vmi"]}}))
        .with(json!({"metadata": {"annotations": {"kubevirt.io/vm-generation": generation}}}))
        .spec(selector.map_or(json!({}), |selector| json!({"nodeSelector": selector})))
        .with(owned_by("VirtualMachine", name, metadata["uid"].as_str().unwrap_or("vm")))
}

/// The launcher that KubeVirt makes of a stored VMI, with needs that the VMI does not spell out.
pub fn launcher_of(vmi: &Value) -> Value {
    let (key, spec) = (key_of(vmi), &vmi["spec"]);
    let (uid, domain) = (vmi["metadata"]["uid"].as_str().unwrap_or_default(), &spec["domain"]);

    let mut requests = json!({"memory": 1 << 30});
    let mut add = |name: &str, more: u64| {
        requests[name] = json!(requests[name].as_u64().unwrap_or(0) + more);
    };
    let devices = items(&domain["devices"]["gpus"]).chain(items(&domain["devices"]["hostDevices"]));
    devices.filter_map(|it| it["deviceName"].as_str()).for_each(|name| add(name, 1));
    let pages = domain["memory"]["hugepages"]["pageSize"].as_str();
    let memory = pages.map_or("memory".into(), |size| format!("hugepages-{size}"));
    add(&memory, amount("memory", &domain["memory"]["guest"]));

    let mut selector = json!({SCHEDULABLE: "true"});
    if let Some(model) = domain["cpu"]["model"].as_str() {
        selector[format!("cpu-model.node.kubevirt.io/{model}")] = json!("true");
    }
    if domain["cpu"]["dedicatedCpuPlacement"] == true {
        selector["kubevirt.io/cpumanager"] = json!("true");
    }
    let state = mounting(&format!("persistent-state-for-{}", key.name));
    let state = items(&state["volumes"]).filter(|_| domain["devices"]["tpm"]["persistent"] == true);
    let volumes = Value::from_iter(items(&spec["volumes"]).chain(state).cloned());

    let requests =
        requests.with(json!(fields(&domain["resources"]["limits"]).collect::<BTreeMap<_, _>>()));
    let mut pod = asking(requests);
    let of_dra = items(&domain["devices"]["gpus"]).filter(|it| it["claimName"].is_string());
    let claims = Vec::from_iter(
        of_dra.map(|it| json!({"name": it["claimName"], "request": it["requestName"]})),
    );
    if !claims.is_empty() {
        (pod["containers"][0]["resources"]["claims"], pod["resourceClaims"]) =
            (claims.into(), spec["resourceClaims"].clone());
    }
    namespaced("Pod", &format!("{}/launcher-{}-{uid}", key.namespace, key.name), pod)
        .spec(json!({"nodeSelector": spec["nodeSelector"], "affinity": spec["affinity"], "volumes": volumes}))
        .spec(json!({"nodeSelector": selector}))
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
