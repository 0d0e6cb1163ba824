//! Stand-ins for other projects' kinds, and KubeVirt's namespace, account and rights.

use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};

use super::kubevirt::{ACCOUNT, HOME};
use crate::client::Client;
use crate::kinds::{
    CLUSTER_INSTANCETYPE, CLUSTER_ROLE, CLUSTER_ROLE_BINDING, CRD, INSTANCETYPE, KUBEVIRT, Key,
    Kind, MIGRATION, NAMESPACE, POOL, SERVICE_ACCOUNT, VM, VMI, WORKLOAD,
};
use crate::object::{Object, blank};

/// Serves each kind with a schema that accepts anything. Returns once they can be listed.
pub async fn kinds(client: &Client, kinds: &[Kind]) -> anyhow::Result<()> {
    for kind in kinds {
        client
            .apply(&definition(*kind))
            .await
            .with_context(|| format!("cannot define {}", kind.name))?;
    }
    for kind in kinds {
        let served = async {
            while client.list(*kind, "").await.is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let timed = tokio::time::timeout(Duration::from_secs(120), served).await;
        timed.with_context(|| format!("the API server does not serve {}", kind.name))?;
    }
    Ok(())
}

pub async fn kubevirt(client: &Client) -> anyhow::Result<()> {
    kinds(client, &[VM, VMI, KUBEVIRT, MIGRATION, POOL, INSTANCETYPE, CLUSTER_INSTANCETYPE])
        .await?;
    let rule = |group: &str, resources: Value| json!({"apiGroups": [group], "resources": resources, "verbs": ["*"]});
    let machines = json!(["virtualmachines", "virtualmachineinstances"]);
    for object in [
        blank(&NAMESPACE.key("", HOME)),
        blank(&SERVICE_ACCOUNT.key(HOME, ACCOUNT)),
        blank(&CLUSTER_ROLE.key("", ACCOUNT)).with(json!({"rules": [
            rule("kubevirt.io", json!(["*"])),
            rule("", json!(["pods", "pods/status", "pods/finalizers", "events", "persistentvolumeclaims"])),
            rule("pool.kubevirt.io", json!(["*"])),
            rule("instancetype.kubevirt.io", json!(["*"])),
            rule("apps", json!(["controllerrevisions"])),
            rule("policy", json!(["poddisruptionbudgets"])),
            rule("storage.k8s.io", json!(["storageclasses"])),
        ]})),
        blank(&CLUSTER_ROLE_BINDING.key("", ACCOUNT)).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": ACCOUNT},
            "subjects": [{"kind": "ServiceAccount", "namespace": HOME, "name": ACCOUNT}],
        })),
        blank(&CLUSTER_ROLE.key("", "kubevirt.io:edit")).with(json!({
            "metadata": {"labels": {"rbac.authorization.k8s.io/aggregate-to-edit": "true"}},
            "rules": [
                rule("kubevirt.io", machines),
                rule("pool.kubevirt.io", json!([POOL.plural])),
                rule("instancetype.kubevirt.io", json!([INSTANCETYPE.plural])),
            ],
        })),
        // With no `permittedHostDevices`, every device is permitted.
        blank(&KUBEVIRT.key(HOME, "kubevirt")).with(json!({"spec": {"configuration": {}}})),
    ] {
        client.apply(&object).await.with_context(|| format!("cannot create {} {}", object["kind"], object.name()))?;
    }
    Ok(())
}

pub fn definition_key(kind: Kind) -> Key {
    CRD.key("", &format!("{}.{}", kind.plural, kind.group_and_version().0))
}

fn definition(kind: Kind) -> Value {
    let (group, version) = kind.group_and_version();
    let column = |name: &str, path: &str| json!({"name": name, "type": "string", "jsonPath": path});
    let (short_names, columns) = match kind {
        VM => (json!(["vm", "vms"]), json!([column("Status", ".status.printableStatus")])),
        VMI => (
            json!(["vmi", "vmis"]),
            json!([column("Phase", ".status.phase"), column("Node", ".status.nodeName")]),
        ),
        _ => (json!([]), json!([])),
    };
    // As in the real definitions, these two have no status subresource.
    let subresources =
        if matches!(kind, VMI | WORKLOAD) { json!({}) } else { json!({"status": {}}) };
    blank(&definition_key(kind)).with(json!({"spec": {
        "group": group,
        "scope": if kind.namespaced { "Namespaced" } else { "Cluster" },
        "names": {"kind": kind.name, "plural": kind.plural, "shortNames": short_names},
        "versions": [{
            "name": version, "served": true, "storage": true,
            "subresources": subresources, "additionalPrinterColumns": columns,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        }],
    }}))
}
