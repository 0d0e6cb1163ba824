//! Where gpuclaim is installed, with which settings, and whether its controller runs.

use anyhow::{Context, Result};
use gpuclaim_api::names::SCHEDULER_LEASE;
use gpuclaim_model::Rules;
use gpuclaim_service::{Settings, scheduler};
use jiff::SignedDuration;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::Value;

use crate::cluster::{Cluster, Failure};
use crate::flags::object_name;
use crate::output;

const CONTROLLER: &str = "gpuclaim-controller";

pub const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
pub const HOOK_CONFIGURATIONS: [&str; 2] = [
    "mutatingwebhookconfigurations/cozystack-gpu",
    "validatingwebhookconfigurations/cozystack-gpu",
];

/// The controller's namespace. It comes from the binding of its role, which no tenant can forge.
pub async fn home(cluster: &Cluster) -> Result<Option<String>, Failure> {
    let path = format!("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{CONTROLLER}");
    let binding: Value = cluster.get(&path).await?.unwrap_or_default();
    Ok(binding["subjects"][0]["namespace"].as_str().and_then(|name| object_name(name).ok()))
}

pub async fn settings(cluster: &Cluster) -> Result<Rules> {
    let home = home(cluster).await?.context("the controller is not installed")?;
    let path = format!("/api/v1/namespaces/{home}/configmaps/{CONTROLLER}");
    let map: Value = cluster.get(&path).await?.unwrap_or_default();
    let origin = format!("the ConfigMap {home}/{CONTROLLER}");
    let text =
        map["data"]["settings.yaml"].as_str().with_context(|| format!("{origin} is gone"))?;
    let mut rules = Settings::from_yaml(text, &origin)?.rules();
    rules.exempt_namespaces.insert(home.clone());
    rules.own_namespace = home;
    Ok(rules)
}

/// The controller's settings, or else the defaults.
pub async fn rules(cluster: &Cluster) -> Rules {
    settings(cluster).await.unwrap_or_else(|error| {
        output::aside(format!("Warning: this assumes the default settings: {error:#}"));
        Rules::default()
    })
}

/// `None` if our scheduler has never run here.
pub async fn is_scheduler_up(cluster: &Cluster, home: &str) -> Result<Option<bool>, Failure> {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{home}/leases/{SCHEDULER_LEASE}");
    let lease = cluster.get::<Lease>(&path).await?;
    Ok(lease.map(|lease| !scheduler::time_left(&lease, cluster.now()).is_zero()))
}

/// The replica that holds the Lease, unless it has stopped renewing it.
pub async fn leader(cluster: &Cluster, home: &str) -> Result<Option<String>, Failure> {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{home}/leases/{CONTROLLER}");
    let lease = cluster.get::<Lease>(&path).await?.and_then(|it| it.spec).unwrap_or_default();
    let duration = SignedDuration::from_secs(lease.lease_duration_seconds.unwrap_or(0).into());
    let is_current =
        lease.renew_time.is_some_and(|at| cluster.now().duration_since(at.0) < duration);
    Ok(lease.holder_identity.filter(|holder| is_current && !holder.is_empty()))
}
