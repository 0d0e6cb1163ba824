//! The workloads whose pods name claims. Some have no pod now, such as a CronJob between its runs.

use serde_json::Value;

use super::script::{key_of, naming};
use crate::cluster::Cluster;
use crate::output;

/// Each kind, its collection, and the path to its pod template.
const KINDS: [(&str, &str, &str); 5] = [
    ("Deployment", "/apis/apps/v1/deployments", "/spec/template"),
    ("StatefulSet", "/apis/apps/v1/statefulsets", "/spec/template"),
    ("DaemonSet", "/apis/apps/v1/daemonsets", "/spec/template"),
    ("CronJob", "/apis/batch/v1/cronjobs", "/spec/jobTemplate/spec/template"),
    ("Job", "/apis/batch/v1/jobs", "/spec/template"),
];

/// Such as `CronJob team/nightly`. A kind that cannot be listed must not keep an administrator from ejecting.
pub async fn naming_claims(cluster: &Cluster) -> Vec<String> {
    let mut names = Vec::new();
    for (kind, collection, template) in KINDS {
        let read = |json: &str| {
            let workload: Value = serde_json::from_str(json)?;
            let annotations = workload.pointer(template).map(|pod| &pod["metadata"]["annotations"]);
            let names_claims = annotations.and_then(naming).is_some();
            let is_finished = workload["status"]["completionTime"].is_string();
            Ok((names_claims && !is_finished).then(|| format!("{kind} {}", key_of(&workload))))
        };
        match cluster.list_at(collection, kind, None, read).await {
            Ok(found) => names.extend(found.into_iter().flatten().flatten()),
            Err(failure) => {
                output::aside(format!("Warning: check each {kind} yourself: {failure}"))
            }
        }
    }
    names
}
