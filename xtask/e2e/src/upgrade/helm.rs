//! The Helm commands of docs/upgrading.md, on a cluster in which no pod runs.
//!
//! The main run applies rendered charts, so it cannot show that Helm accepts the old release's values and objects.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use super::Revision;
use crate::SYSTEM_NAMESPACE;
use crate::harness::{Local, Place, Setup};
use crate::object::Object;

const EMPTY: Setup = Setup {
    name: "upgrade-helm",
    values: &[
        "crds.enabled=false,webhook.enabled=false,controller.enabled=false,agent.enabled=false",
        "scheduler.enabled=false",
    ],
    kubevirt: false,
    dra: "stock",
};
const KINDS: &str = "deployments,daemonsets,services,configmaps,roles,clusterroles,\
    validatingadmissionpolicies,validatingwebhookconfigurations";

pub async fn upgrade_and_roll_back(place: &Place, old: &Revision, new: &Revision) -> Result<()> {
    let local = &place.local(EMPTY.name);
    let work = async {
        local.up(&EMPTY, &[]).await?;
        let install = "install gpuclaim charts/gpuclaim --set=global.rawResourceNames=forbidden";
        helm(local, &old.root, install).await?;
        let installed = objects(local).await?;

        helm(local, &new.root, "upgrade gpuclaim charts/gpuclaim --reset-then-reuse-values")
            .await?;
        let read = ["get", "configmap/gpuclaim-webhook", "--output=yaml", "-n", SYSTEM_NAMESPACE];
        let settings = local.kubectl(&read).await?;
        ensure!(settings.contains("rawResourceNames: forbidden"), "a value is lost:\n{settings}");

        // The change of values that must come before a rollback to a release with no scheduler.
        let unroute = "upgrade gpuclaim charts/gpuclaim --reuse-values --set=global.routeTo=none";
        helm(local, &new.root, unroute).await?;
        helm(local, &new.root, "rollback gpuclaim 1").await?;
        let left = objects(local).await?;
        ensure!(left == installed, "the install made:\n{installed}The rollback left:\n{left}");
        Ok(())
    };
    local.ended_after(work).await
}

/// One to a line, without those that Helm is told to keep.
async fn objects(local: &Local) -> Result<String> {
    let ours = "--selector=app.kubernetes.io/part-of=gpuclaim";
    let list = local.kubectl(&["get", KINDS, "--all-namespaces", ours, "--output=json"]).await?;
    let list: Value = serde_json::from_str(&list)?;
    let objects = list.items("/items").iter();
    let removable = objects.filter(|it| it.annotation("helm.sh/resource-policy") != Some("keep"));
    Ok(removable.map(|it| format!("{} {}\n", it.text("/kind"), it.name())).collect())
}

async fn helm(local: &Local, checkout: &Path, args: &str) -> Result<()> {
    let output = Command::new(local.path("bin/helm"))
        .args(args.split(' '))
        .args(["--namespace", SYSTEM_NAMESPACE])
        .current_dir(checkout)
        .env("KUBECONFIG", local.path("kubeconfig"))
        .env("KUBECACHEDIR", local.path("run/kubectl-cache"))
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(Duration::from_mins(4), output).await??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`helm {args}` failed: {complaint}");
    Ok(())
}
