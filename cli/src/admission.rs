//! Puts an object through the webhook's rules here, with the user's own rights and the default settings.

use anyhow::{Result, bail};
use gpuclaim_api::names::{CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION};
use gpuclaim_model::Rules;
use gpuclaim_model::admit::{Decision, Halt, Hook, Live, Submission, admit};
use gpuclaim_model::ledger::{Change, Ledger};
use gpuclaim_model::objects::{Kind, Vmi};
use gpuclaim_service::feed;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::cluster::{Cluster, object_path};

/// Those by which a workload names what it is to use.
pub const NAMING_ANNOTATIONS: [&str; 2] = [CLAIMS_ANNOTATION, CLAIM_SET_ANNOTATION];

/// Why a VMI would be refused.
pub async fn of_instance(
    cluster: &Cluster,
    ledger: &mut Ledger,
    vmi: &Value,
) -> Result<Option<String>> {
    // It tells the entitlement to vGPUs, and a tenant may lack the right to read it.
    let path = object_path(Kind::Namespace, "", &cluster.namespace);
    if let Ok(Some(own)) = cluster.get::<Value>(&path).await {
        ledger.observe(Change::Applied(Kind::Namespace.parse(&own.to_string())?), cluster.now());
    }
    Ok(refusal(decide(cluster, ledger, Hook::MutateVmi, vmi).await?))
}

/// Why the launcher of a stored VMI would be refused.
pub async fn of_launcher(
    cluster: &Cluster,
    ledger: &Ledger,
    vmi: &Value,
) -> Result<Option<String>> {
    let (own, devices) = (&vmi["metadata"], Vmi::deserialize(vmi)?.devices);
    let devices: Map<_, _> =
        devices.iter().map(|(name, units)| (name.to_string(), json!(units.to_string()))).collect();
    let mut pod = json!({
        "metadata": {
            "namespace": own["namespace"], "generateName": "virt-launcher-",
            "labels": {"kubevirt.io": "virt-launcher", "kubevirt.io/created-by": own["uid"]},
            "ownerReferences": [{
                "apiVersion": vmi["apiVersion"], "kind": vmi["kind"],
                "name": own["name"], "uid": own["uid"], "controller": true,
            }],
        },
        "spec": {"containers": [{"name": "compute", "resources": {"requests": devices, "limits": devices}}]},
    });
    for key in NAMING_ANNOTATIONS.into_iter().filter(|key| own["annotations"][key].is_string()) {
        pod["metadata"]["annotations"][key] = own["annotations"][key].clone();
    }
    of_pod(cluster, ledger, pod).await
}

/// Why a pod would be refused.
pub async fn of_pod(cluster: &Cluster, ledger: &Ledger, mut pod: Value) -> Result<Option<String>> {
    match decide(cluster, ledger, Hook::MutatePod, &pod).await? {
        Decision::Refuse(message) => return Ok(Some(message)),
        Decision::Change(changed) => pod = changed,
        Decision::Allow => {}
    }
    Ok(refusal(decide(cluster, ledger, Hook::ValidatePod, &pod).await?))
}

fn refusal(decision: Decision) -> Option<String> {
    if let Decision::Refuse(message) = decision { Some(message) } else { None }
}

async fn decide(
    cluster: &Cluster,
    ledger: &Ledger,
    hook: Hook,
    object: &Value,
) -> Result<Decision> {
    let (namespace, username) =
        (&cluster.namespace, &Rules::default().kubevirt_controller(std::iter::empty()));
    let request =
        Submission { namespace, username, object, old_object: &Value::Null, now: cluster.now() };
    let mut live = Live::default();
    loop {
        match admit(hook, ledger, &live, &request) {
            Ok(verdict) => return Ok(verdict.decision),
            Err(Halt::Read(reads)) => {
                for read in reads {
                    let found = feed::read(&cluster.client, &read, cluster.deadline).await;
                    live.insert(read, found.ok());
                }
            }
            Err(Halt::Malformed(why)) => bail!("its template cannot be used: {why}"),
        }
    }
}
