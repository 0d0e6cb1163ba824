//! Whether GPU pods have a scheduler that asks the controller.

use anyhow::Result;
use gpuclaim_model::RouteTo;
use gpuclaim_model::objects::{Kind, Pod};
use serde_json::Value;

use super::Level::{self, Fault, Warning};
use super::Report;
use crate::cluster::Cluster;
use crate::text::some_of;
use crate::{install, load};

pub(super) async fn check(cluster: &Cluster, report: &mut Report) {
    let Ok(Some(home)) = install::home(cluster).await else { return };
    let route_to = install::settings(cluster).await.unwrap_or_default().route_to;
    let if_well = match route_to {
        RouteTo::Gpuclaim => "It runs, and places GPU pods",
        RouteTo::DefaultScheduler => {
            "The cluster's own scheduler places GPU pods. This check cannot tell whether it calls gpuclaim's extender"
        }
        RouteTo::None => "routeTo is none, so the controller chooses nodes itself",
    };
    report.add("scheduler", if_well, troubles(cluster, &home, route_to).await);
}

async fn troubles(
    cluster: &Cluster,
    home: &str,
    route_to: RouteTo,
) -> Result<Vec<(Level, String)>> {
    let mut troubles = Vec::new();
    let is_up = install::is_scheduler_up(cluster, home).await?;
    let path = format!("/apis/apps/v1/namespaces/{home}/deployments/gpuclaim-scheduler");
    let deployment = cluster.get::<Value>(&path).await?;
    if route_to == RouteTo::Gpuclaim && is_up != Some(true) {
        const EFFECT: &str =
            "so new GPU pods are pinned, with no regard for pod affinity, spread or preemption";
        troubles.push(if is_up.is_some() || deployment.is_some() {
            (Fault, format!("It is not running, {EFFECT}. See `kubectl logs -n {home} deployment/gpuclaim-scheduler`, or set routeTo to none"))
        } else {
            (Warning, format!("It is not installed, {EFFECT}. Install the chart gpuclaim-scheduler in namespace {home}"))
        });
    }
    if let Some(deployment) = deployment {
        let server: Value = cluster.get("/version").await?.unwrap_or_default();
        let image =
            deployment.pointer("/spec/template/spec/containers/0/image").and_then(Value::as_str);
        troubles.extend(
            image
                .zip(server["gitVersion"].as_str())
                .and_then(|(image, server)| skew(image, server)),
        );
    }

    let engine =
        load::engine(cluster, Default::default(), load::everywhere(cluster, &[Kind::Pod]).await?);
    let waiting = || engine.ledger().all::<Pod>().filter(|pod| pod.awaits_our_scheduler());
    let names = |pods: &mut dyn Iterator<Item = &Pod>| {
        let names: Vec<_> = pods.map(|pod| pod.meta.key.to_string()).collect();
        (!names.is_empty()).then(|| some_of(&names, 200))
    };
    let has_error = |pod: &&Pod| {
        let refusal = pod.pending.as_ref().and_then(|pending| pending.refusal.as_ref());
        refusal.is_some_and(|it| it.reason == "SchedulerError")
    };
    if let Some(pods) = names(&mut waiting().filter(has_error)) {
        troubles.push((Warning, format!("Its last try for {pods} ended in an error. If that lasts, it may not reach the controller: their condition PodScheduled says how")));
    }
    troubles.extend(names(&mut waiting()).map(|pods| match is_up {
        Some(true) => (Level::Ok, format!("Pending pods name it, and must be gone before a rollback to a release without it: {pods}")),
        _ => (Fault, format!("Pending pods name it, and wait until it runs or they are created anew: {pods}")),
    }));
    Ok(troubles)
}

/// Kubernetes supports a scheduler of the API server's minor version, or of the one before.
fn skew(image: &str, server: &str) -> Option<(Level, String)> {
    let minor = |version: &str| version.strip_prefix("v1.")?.split('.').next()?.parse::<i32>().ok();
    let tag = image.rsplit_once(':')?.1;
    (!(0..=1).contains(&(minor(server)? - minor(tag)?))).then(|| {
        (Warning, format!("It is kube-scheduler {tag}, and the cluster is {server}. Upgrade the release, which takes the cluster's version"))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_scheduler_may_be_one_minor_version_behind() {
        let is_skewed = |tag| {
            super::skew(&format!("registry:5000/kube-scheduler{tag}"), "v1.34.3-eks-1").is_some()
        };
        assert_eq!([":v1.34.0", ":v1.33.9", "@sha256:00", ""].map(is_skewed), [false; 4]);
        assert_eq!([":v1.32.0", ":v1.35.0"].map(is_skewed), [true; 2]);
    }
}
