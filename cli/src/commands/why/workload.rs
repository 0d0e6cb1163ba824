//! `why` for a Deployment, StatefulSet or Job: the answer for a pod of it, or why it cannot have one.

use std::fmt;

use anyhow::{Context, Result};
use gpuclaim_api::names::GANG_SIZE_ANNOTATION;
use gpuclaim_model::explain::{Cause, Why};
use gpuclaim_model::objects::{Conditions, Key, Kind, Pod};
use gpuclaim_service::feed;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::flags::object_name;
use crate::text::counted;
use crate::{admission, load};

#[derive(Clone)]
pub struct Workload {
    group: &'static str,
    kind: &'static str,
    name: String,
}

impl fmt::Display for Workload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.kind.to_lowercase(), self.name)
    }
}

impl Workload {
    /// `kind` is as [`crate::flags::split_operand`] gives it.
    pub fn new(kind: &str, name: &str) -> Option<Self> {
        let (group, kind) = match kind {
            "deploy" | "deployment" => ("apps", "Deployment"),
            "st" | "statefulset" => ("apps", "StatefulSet"),
            "job" => ("batch", "Job"),
            _ => return None,
        };
        Some(Self { group, kind, name: object_name(name).ok()? })
    }

    pub async fn why(&self, cluster: &Cluster) -> Result<Why> {
        let (Self { group, kind, name }, namespace) = (self, &cluster.namespace);
        let path =
            format!("/apis/{group}/v1/namespaces/{namespace}/{}s/{name}", kind.to_lowercase());
        let object: Value = (cluster.get(&path).await?)
            .with_context(|| format!("in namespace {namespace}, there is no {kind} {name}"))?;
        let pods = live_pods(cluster, &object).await?;
        let unplaced: Vec<_> = pods.iter().filter(|pod| pod.node.is_none()).collect();
        let count = counted(pods.len(), "pod");
        let mut why = match unplaced.first().copied().or(pods.first()) {
            None => Why { state: "has no pod".into(), ..Why::default() },
            Some(pod) => {
                let ledger = super::surroundings(cluster, Kind::Pod).await?;
                let why = super::of_object(cluster, ledger, Kind::Pod, &pod.meta.key).await?;
                let placed = pods.len() - unplaced.len();
                let state = format!(
                    "has {count}, {placed} with a node. pod/{} {}",
                    pod.meta.name(),
                    why.state
                );
                Why { state, ..why }
            }
        };
        if lacks_pods(&object, pods.len()) {
            let refusal = self.refusal(cluster, &object, &pods).await?;
            why.waits |= refusal.is_some();
            why.causes.extend(refusal.map(|message| Cause {
                reason: "FailedCreate".into(),
                message: message.into(),
                since: None,
            }));
        }
        for key in admission::NAMING_ANNOTATIONS.into_iter().chain([GANG_SIZE_ANNOTATION]) {
            let has_it = |object: &Value| object["metadata"]["annotations"][key].is_string();
            if has_it(&object) && !has_it(&object["spec"]["template"]) {
                why.notes.push(format!("{key} has no effect on the {kind} itself. Put it in spec.template.metadata.annotations"));
            }
        }
        Ok(why)
    }

    /// Why its next pod is refused: by our rules as they hold now, or else as its controller has noted.
    async fn refusal(
        &self,
        cluster: &Cluster,
        object: &Value,
        pods: &[Pod],
    ) -> Result<Option<String>> {
        let mut names = (0..).map(|ordinal| format!("{}-{ordinal}", self.name));
        let name = names.find(|name| pods.iter().all(|pod| pod.meta.name() != name.as_str()));
        let template = &object["spec"]["template"];
        let mut pod = json!({
            "metadata": {
                "namespace": cluster.namespace, "name": name,
                "annotations": template["metadata"]["annotations"].as_object().cloned().unwrap_or_default(),
                "ownerReferences": [{"kind": self.kind, "name": self.name, "uid": object["metadata"]["uid"], "controller": true}],
            },
            "spec": template["spec"],
        });
        if object["spec"]["completionMode"] == "Indexed" {
            pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"] =
                json!(pods.len().to_string());
        }
        let ledger =
            load::namespace(cluster, &cluster.namespace, &[Kind::Claim], &[Kind::Pod]).await?;
        let conditions =
            Conditions::deserialize(&object["status"]["conditions"]).unwrap_or_default();
        let noted = conditions
            .get("ReplicaFailure")
            .filter(|it| it.holds())
            .map(|it| it.message.to_string());
        Ok(admission::of_pod(cluster, &ledger, pod).await?.or(noted))
    }
}

/// The oldest first.
async fn live_pods(cluster: &Cluster, workload: &Value) -> Result<Vec<Pod>> {
    let selector = Selector::try_from(LabelSelector::deserialize(&workload["spec"]["selector"])?)?;
    let (path, selector) = (feed::path(Kind::Pod, &cluster.namespace), selector.to_string());
    let pods =
        cluster.list_at(&path, "Pod", Some(&selector), |json| serde_json::from_str::<Pod>(json));
    let mut pods = pods.await?.unwrap_or_default();
    pods.retain(|pod| !pod.has_ended && !pod.meta.is_deleting);
    pods.sort_by_key(|pod| -> (_, Key) { (pod.meta.created, pod.meta.key.clone()) });
    Ok(pods)
}

/// Whether its controller would create another pod, or is in a rollout that needs one.
fn lacks_pods(workload: &Value, live: usize) -> bool {
    let (spec, status) = (&workload["spec"], &workload["status"]);
    match spec["replicas"].as_u64() {
        Some(wanted) => status["updatedReplicas"].as_u64().unwrap_or(0).min(live as u64) < wanted,
        None => {
            let conditions = Conditions::deserialize(&status["conditions"]).unwrap_or_default();
            let is_over = |name| conditions.get(name).is_some_and(|it| it.holds());
            let wanted = spec["parallelism"].as_u64().unwrap_or(1);
            (live as u64) < wanted && !["Complete", "Failed", "Suspended"].into_iter().any(is_over)
        }
    }
}
