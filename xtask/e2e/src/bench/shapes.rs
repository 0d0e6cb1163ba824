//! Objects as large as a real cluster's. The files are recordings from KubeVirt 1.9.
//!
//! Words such as `$NODE` stand for what differs from one object to the next.

use anyhow::Result;

use gpuclaim_e2e::harness::Build;
use gpuclaim_e2e::kinds::{CONFIG_MAP, GPU_NODE, HELM_RELEASE, NAMESPACE, POD, WORKLOAD};
use gpuclaim_e2e::object::{Object, blank, controlled_by, now};
use serde_json::{Map, Value, json};

use crate::site::{self, CLASS_NAME, GPUS_PER_NODE, RESOURCE};

pub const GPUS_PER_VM: usize = 2;
const BUDGET: usize = 100;

/// As admission sees it.
pub fn new_launcher() -> Result<Value> {
    Ok(serde_json::from_str(include_str!("shapes/launcher.json"))?)
}

pub fn running_launcher() -> Result<Value> {
    let container = |name| {
        json!({
            "name": name, "ready": true, "started": true, "restartCount": 0, "lastState": {},
            "state": {"running": {"startedAt": now()}}, "containerID": format!("containerd://{:064}", 0),
            "image": "registry.example/virt-launcher:v1.9.0",
            "imageID": format!("registry.example/virt-launcher@sha256:{:064}", 0),
        })
    };
    let conditions =
        ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"];
    let mut pod = new_launcher()?.with(json!({
        "metadata": {"name": "virt-launcher-$VM_NAME-x7k2p", "uid": "$POD_UID"},
        "spec": {"nodeName": "$NODE"},
        "status": {
            "phase": "Running", "qosClass": "Burstable", "startTime": now(), "hostIP": "192.0.2.1", "podIP": "192.0.2.2",
            "conditions": conditions.map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now()})),
            "containerStatuses": [container("compute")],
            "initContainerStatuses": [container("guest-console-log"), container("volumeroot")],
        },
    }));
    pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        [0]["matchFields"] =
        json!([{"key": "metadata.name", "operator": "In", "values": ["$NODE"]}]);
    Ok(pod.annotated(json!({"gpu.cozystack.io/node": "$NODE"})))
}

/// A plain pod of the same size.
pub fn without_vmi(launcher: Value) -> Value {
    let labels = json!({"kubevirt.io": null, "kubevirt.io/created-by": null});
    launcher.with(json!({"metadata": {"ownerReferences": null, "labels": labels}}))
}

/// A replica of a Deployment with no GPUs. It has ten variables of so many bytes.
pub fn other_pod(app: u8, bytes: usize) -> Value {
    let env = (0..10)
        .map(|index| json!({"name": format!("SETTING_{index}"), "value": "x".repeat(bytes)}));
    let requests = json!({"cpu": format!("{app}00m"), "memory": format!("{app}00Mi")});
    let (set, uid) = (format!("service-{app}-7c9f8d6b54"), format!("{app}$OWN_UID"));
    blank(&POD.key("$NAMESPACE", &format!("{set}-$CLAIM"))).with(json!({
        "metadata": {
            "uid": uid, "labels": {"app": format!("service-{app}"), "pod-template-hash": "7c9f8d6b54"},
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": set, "uid": "u", "controller": true}],
        },
        "spec": {
            "nodeName": "$NODE",
            "containers": [{"name": "main", "image": "registry.example/service", "env": env.collect::<Value>(), "resources": {"requests": requests}}],
        },
        "status": {"phase": "Running"},
    }))
}

pub fn vmi() -> Result<Value> {
    Ok(serde_json::from_str(include_str!("shapes/vmi.json"))?)
}

pub fn vm() -> Result<Value> {
    Ok(serde_json::from_str(include_str!("shapes/vm.json"))?)
}

pub fn attached_claim() -> Value {
    let mut status = site::bound_status("$NODE", GPUS_PER_VM)
        .with(json!({"phase": "Attached", "idleSince": null, "attachedTo": {"vmi": "$VM_NAME", "uid": "$VMI_UID"}}));
    status["conditions"][0]["reason"] = json!("Attached");
    site::claim("$NAMESPACE", "$CLAIM").with(json!({
        "metadata": {"uid": "$OWN_UID", "finalizers": ["gpu.cozystack.io/claim-protection"]},
        "spec": {"count": GPUS_PER_VM},
        "status": status,
    }))
}

/// What the controller records of [`running_launcher`]. The benchmark fails if it finds this to correct.
pub fn last_use() -> Result<Value> {
    let spec = &new_launcher()?["spec"];
    let required =
        &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    // With the sidecar's share.
    let totals = json!({RESOURCE: null, "pods": "1", "cpu": "805m", "memory": "70167957184"});
    let requests = spec["containers"][0]["resources"]["requests"].clone().with(totals);
    Ok(json!({
        "vmi": "$VM_NAME", "templateDigest": "0123456789", "requests": requests, "tolerations": spec["tolerations"],
        "nodeSelector": spec["nodeSelector"], "nodeSelectorTerms": required["nodeSelectorTerms"],
    }))
}

pub fn usage_record() -> Value {
    let owner = controlled_by(&attached_claim()).with(json!({"blockOwnerDeletion": null}));
    let units = json!({format!("gpu.cozystack.io/{CLASS_NAME}"): GPUS_PER_VM});
    let labels = json!({"velero.io/exclude-from-backup": "true", "workloads.cozystack.io/monitor": "gpuclaim"});
    blank(&WORKLOAD.key("$NAMESPACE", "gpu-$CLAIM")).with(json!({
        "metadata": {"ownerReferences": [owner], "labels": labels},
        "status": {"kind": "gpu-claim", "type": CLASS_NAME, "resources": units, "operational": true},
    }))
}

/// KubeVirt and Node Feature Discovery label a node with each feature of its processor.
pub fn node() -> Value {
    let features = (0..100)
        .map(|index| (format!("cpu-feature.node.kubevirt.io/feature-{index}"), json!("true")));
    let image = |index| json!({"names": [format!("registry.example/image-{index}@sha256:{index:064}")], "sizeBytes": 1 << 28});
    let [autoscaler, karpenter] =
        ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
    let protection = json!({autoscaler: "true", karpenter: "true", "gpu.cozystack.io/protected": format!("{autoscaler},{karpenter}")});
    site::node("$NODE")
        .annotated(protection)
        .labelled(features.collect())
        .with(json!({"status": {"images": (0..30).map(image).collect::<Value>()}}))
}

pub fn inventory() -> Value {
    let device = |index| {
        json!({
            "pciAddress": format!("0000:{index:02x}:00.0"), "vendor": "NVIDIA", "model": "GH100 [H100 SXM5 80GB]",
            "function": "whole", "resourceName": RESOURCE, "healthy": true, "allocatable": 1, "driver": "vfio-pci",
            "numaNode": 0, "iommuGroup": index, "usedBy": {"namespace": "$NAMESPACE", "pod": "virt-launcher-$VM_NAME-x7k2p"},
        })
    };
    blank(&GPU_NODE.key("", "$NODE")).with(json!({"status": {
        "resourceNames": [RESOURCE],
        "devices": (0..GPUS_PER_NODE).map(device).collect::<Value>(),
        "conditions": no_alarms(&["LostCapacity", "ResourceNameConflict"]),
    }}))
}

pub fn full_class() -> Value {
    let alarms = ["LostCapacity", "ResourceNameConflict", "ResourceNameNotPermitted", "Unguarded"];
    site::class().with(json!({
        "metadata": {"finalizers": ["gpu.cozystack.io/class-protection"]},
        "status": {"free": 0, "maxFreePerNode": 0, "conditions": no_alarms(&alarms)},
    }))
}

pub fn namespace() -> Value {
    blank(&NAMESPACE.key("", "$NAMESPACE"))
        .labelled(json!({"kubernetes.io/metadata.name": "$NAMESPACE"}))
}

pub fn tenant() -> Value {
    blank(&HELM_RELEASE.key("tenant-root", "$NAMESPACE"))
        .spec(json!({"values": {"resourceQuotas": {"gpu.cozystack.io/total": BUDGET}}}))
}

pub fn budget_notice(used: usize) -> Value {
    let budgets = format!(
        r#"[{{"kind":"Tenant","name":"$NAMESPACE","limits":{{"total":{{"limit":{BUDGET},"used":{used}}}}}}}]"#
    );
    blank(&CONFIG_MAP.key("$NAMESPACE", "gpuclaim-budget"))
        .labelled(json!({"app.kubernetes.io/managed-by": "gpuclaim-controller"}))
        .with(json!({"data": {"budgets.json": budgets}}))
}

fn no_alarms(kinds: &[&str]) -> Value {
    let calm = |kind| json!({"type": kind, "status": "False", "reason": "AsExpected", "message": "", "observedGeneration": 1, "lastTransitionTime": now()});
    kinds.iter().map(calm).collect()
}

/// With what the API server adds.
pub fn stored(object: Value) -> Value {
    let owned = json!({"manager": "bench", "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": fields(&object)});
    let uid = object.at("/metadata/uid").as_str().unwrap_or("$OWN_UID").to_owned();
    object.with(json!({"metadata": {
        "uid": uid, "resourceVersion": "1", "generation": 1, "creationTimestamp": now(), "managedFields": [owned],
    }}))
}

fn fields(value: &Value) -> Value {
    let keyed = |item: &Value| {
        let key = ["name", "type", "uid"].into_iter().find(|key| item[key].is_string())?;
        Some((format!("k:{}", json!({key: item[key]})), fields(item)))
    };
    Value::Object(match value {
        Value::Object(all) => {
            all.iter().map(|(name, value)| (format!("f:{name}"), fields(value))).collect()
        }
        Value::Array(items) => items.iter().filter_map(keyed).collect(),
        _ => Map::new(),
    })
}
