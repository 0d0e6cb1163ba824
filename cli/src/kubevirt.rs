//! What the plugin reads of KubeVirt beyond the model's objects.

use gpuclaim_model::objects::Kind;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Failure};
use crate::flags::object_name;

/// A kind whose API version differs between KubeVirt's releases.
pub struct Collection {
    pub kind: &'static str,
    group: &'static str,
    plural: &'static str,
}

pub const POOLS: Collection = Collection {
    kind: "VirtualMachinePool",
    group: "pool.kubevirt.io",
    plural: "virtualmachinepools",
};
pub const INSTANCETYPES: Collection = Collection {
    kind: "VirtualMachineInstancetype",
    group: "instancetype.kubevirt.io",
    plural: "virtualmachineinstancetypes",
};
pub const CLUSTER_INSTANCETYPES: Collection = Collection {
    kind: "VirtualMachineClusterInstancetype",
    group: "instancetype.kubevirt.io",
    plural: "virtualmachineclusterinstancetypes",
};

impl Collection {
    /// In all namespaces. Empty if the kind is not served.
    pub async fn list(&self, cluster: &Cluster) -> Result<Vec<Value>, Failure> {
        let Some(path) = self.path(cluster, "").await? else { return Ok(Vec::new()) };
        let objects = cluster.list_at(&path, self.kind, None, |json| serde_json::from_str(json));
        Ok(objects.await?.unwrap_or_default())
    }

    async fn path(&self, cluster: &Cluster, namespace: &str) -> Result<Option<String>, Failure> {
        let group =
            cluster.get::<Value>(&format!("/apis/{}", self.group)).await?.unwrap_or_default();
        let scope =
            if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        let version = group["preferredVersion"]["groupVersion"].as_str();
        Ok(version.map(|version| format!("/apis/{version}{scope}/{}", self.plural)))
    }
}

/// The KubeVirt object's `spec.configuration`, or null.
pub async fn configuration(cluster: &Cluster) -> Result<Value, Failure> {
    let read =
        |json: &str| Ok(serde_json::from_str::<Value>(json)?["spec"]["configuration"].clone());
    match cluster.list(Kind::KubeVirt, "", read).await {
        Err(failure) if failure.is_missing() => Ok(Value::Null),
        found => Ok(found?.pop().unwrap_or_default()),
    }
}

/// The `spec` of the instancetype that a VM starts with, or null. That is KubeVirt's stored copy, once there is one.
pub async fn instancetype_of(
    cluster: &Cluster,
    namespace: &str,
    vm: &Value,
) -> Result<Value, Failure> {
    // A tenant wrote these, and they become part of a URL.
    let name_in = |field: &Value| object_name(field.as_str()?).ok();
    let matcher = &vm["spec"]["instancetype"];
    if !matcher.is_object() {
        return Ok(Value::Null);
    }
    let stored = &vm["status"]["instancetypeRef"]["controllerRevisionRef"]["name"];
    if let Some(revision) = name_in(&matcher["revisionName"]).or_else(|| name_in(stored)) {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/controllerrevisions/{revision}");
        if let Some(revision) = cluster.get::<Value>(&path).await? {
            return Ok(revision["data"]["spec"].clone());
        }
    }
    // KubeVirt takes the kind in any case, and in the plural too.
    let kind = matcher["kind"].as_str().unwrap_or_default().to_lowercase();
    let collection = if kind.starts_with("virtualmachineinstancetype") {
        INSTANCETYPES.path(cluster, namespace).await?
    } else {
        CLUSTER_INSTANCETYPES.path(cluster, "").await?
    };
    let Some((collection, name)) = collection.zip(name_in(&matcher["name"])) else {
        return Ok(Value::Null);
    };
    let found = cluster.get::<Value>(&format!("{collection}/{name}")).await?;
    Ok(found.unwrap_or_default()["spec"].clone())
}

/// The VMI that KubeVirt would make for `vm` from `template`, as far as gpuclaim reads it.
pub fn instance_of(vm: &Value, template: &Value) -> Value {
    let (own, api_version) = (&vm["metadata"], Kind::Vmi.endpoint().api_version());
    json!({
        "apiVersion": api_version,
        "kind": Kind::Vmi.endpoint().kind,
        "metadata": {
            "namespace": own["namespace"], "name": own["name"],
            "labels": template["metadata"]["labels"].as_object().cloned().unwrap_or_default(),
            "annotations": template["metadata"]["annotations"].as_object().cloned().unwrap_or_default(),
            "ownerReferences": [{
                "apiVersion": api_version, "kind": Kind::Vm.endpoint().kind,
                "name": own["name"], "uid": own["uid"], "controller": true,
            }],
        },
        "spec": template["spec"],
    })
}

/// Gives a VMI from [`instance_of`] an instancetype's annotations and devices.
pub fn add_instancetype(vmi: &mut Value, instancetype: &Value) {
    for (key, value) in instancetype["annotations"].as_object().into_iter().flatten() {
        vmi["metadata"]["annotations"][key] = value.clone();
    }
    if let Some(Value::Object(devices)) = vmi.pointer_mut("/spec/domain/devices") {
        for list in ["gpus", "hostDevices"].into_iter().filter(|it| instancetype[it].is_array()) {
            devices.insert(list.into(), instancetype[list].clone());
        }
    }
}
