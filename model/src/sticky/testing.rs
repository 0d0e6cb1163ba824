//! Small objects for the tests. Each takes its differences from the usual one as a JSON merge patch.

use std::collections::BTreeMap;

use gpuclaim_api::persistent_pod_state::PersistentPodState;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Labels, Member, Workload, WorkloadKinds};

pub const HOST: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";

pub fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn merged(mut base: Value, changes: Value) -> Value {
    json_patch::merge(&mut base, &changes);
    base
}

/// The state `db`, which keeps the pods of the StatefulSet `db` on their hosts.
pub fn state(changes: Value) -> PersistentPodState {
    let mut state = json!({
        "metadata": {"name": "db", "namespace": "shop"},
        "spec": merged(requiring(&[HOST]), json!({"targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db"}})),
    });
    if changes.get("status").is_some() {
        state["status"] = json!({"observedGeneration": 1});
    }
    parse(merged(state, changes))
}

pub fn requiring(keys: &[&str]) -> Value {
    json!({"requiredPersistentTopology": {"nodeTopologyKeys": keys}})
}

pub fn preferring(items: &[(i32, &[&str])]) -> Value {
    let items = items
        .iter()
        .map(|(weight, keys)| json!({"weight": weight, "preference": {"nodeTopologyKeys": keys}}));
    json!({"preferredPersistentTopology": items.collect::<Vec<_>>()})
}

pub fn stateful_set(spec: Value) -> Workload {
    workload("apps/v1", "StatefulSet", &spec)
}

pub fn virtual_machine(spec: Value) -> Workload {
    workload("kubevirt.io/v1", "VirtualMachine", &spec)
}

fn workload(api_version: &str, kind: &str, spec: &Value) -> Workload {
    Workload::of(
        api_version,
        kind,
        &parse(json!({"name": "db", "namespace": "shop", "uid": "db-uid"})),
        spec,
    )
    .unwrap()
}

/// An unscheduled pod of the StatefulSet `db`.
pub fn pod(name: &str, changes: Value) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "db-uid", "controller": true});
    let metadata = json!({"name": name, "generateName": "db-", "uid": "pod-uid", "resourceVersion": "7", "ownerReferences": [owner]});
    merged(json!({"metadata": metadata, "spec": {"containers": []}}), changes)
}

/// A launcher as admission sees it, with no name yet.
pub fn launcher(vm: &str, changes: Value) -> Value {
    let owner = json!({"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": vm, "uid": "u", "controller": true});
    let metadata = json!({"name": null, "generateName": format!("virt-launcher-{vm}-"), "ownerReferences": [owner]});
    merged(pod("", json!({"metadata": metadata})), changes)
}

pub fn ready_on(node: &str) -> Value {
    json!({"spec": {"nodeName": node}, "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
}

pub fn members(pods: &[Value]) -> Vec<Member> {
    pods.iter()
        .filter_map(|pod| Member::of(parse(pod.clone()), &WorkloadKinds::default()))
        .collect()
}

/// Nodes by name and zone.
pub fn nodes(nodes: &[(&str, &str)]) -> BTreeMap<String, Labels> {
    nodes
        .iter()
        .map(|(name, zone)| {
            (name.to_string(), parse(json!({HOST: name, ZONE: zone, "other": "x"})))
        })
        .collect()
}
