//! What the chart installs for sticky placement, and when it refuses to.

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::process::Command;

use super::sticky::STICKY;
use crate::harness::{Build, Scenario, World, mentions};
use crate::kinds::{CLUSTER_ROLE, CRD, Kind, MUTATING_WEBHOOKS, PERSISTENT_POD_STATE};
use crate::object::Object;
use crate::scenario;
use crate::simulator::install::definition_key;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(sticky_placement_leaves_no_trace_while_it_is_off),
        scenario!(sticky_chart_stops_if_kruise_owns_the_kind).on(&STICKY).local(),
        scenario!(sticky_chart_takes_the_whitelist_of_kruise).on(&STICKY).local(),
    ]
}

async fn sticky_placement_leaves_no_trace_while_it_is_off(world: &World) -> Result<()> {
    let admin = &world.cluster.admin;
    let validating = Kind {
        name: "ValidatingWebhookConfiguration",
        plural: "validatingwebhookconfigurations",
        ..MUTATING_WEBHOOKS
    };
    for kind in [CRD, CLUSTER_ROLE, MUTATING_WEBHOOKS, validating] {
        for object in admin.list(kind, "").await? {
            let text = object.to_string();
            ensure!(
                !text.contains("kruise") && !text.contains("sticky"),
                "{} is about it",
                object.key(kind)
            );
        }
    }
    Ok(())
}

async fn sticky_chart_stops_if_kruise_owns_the_kind(world: &World) -> Result<()> {
    let stops =
        |output: &str| mentions(output, &["OpenKruise owns", "persistentPodState.enabled=false"]);
    let set_owner = async |owner| {
        let labels = json!({"app.kubernetes.io/part-of": owner});
        world.patch(&definition_key(PERSISTENT_POD_STATE), json!({}).labelled(labels)).await
    };
    // The local cluster's objects were applied without Helm, which would otherwise refuse them.
    let live = ["--dry-run=server", "--take-ownership"];
    let upgrade = render(world, &live).await?;
    ensure!(upgrade.contains("name: persistentpodstates.apps.kruise.io"), "{upgrade}");

    set_owner("kruise").await?;
    let beside_kruise = render(world, &live).await;
    set_owner("gpuclaim").await?;
    ensure!(stops(&beside_kruise?), "it installs over another's CRD");

    let served = "--api-versions=apps.kruise.io/v1alpha1/PersistentPodState,apps.kruise.io/v1alpha1/CloneSet";
    ensure!(stops(&render(world, &[served]).await?), "it renders for a cluster that runs Kruise");
    Ok(())
}

async fn sticky_chart_takes_the_whitelist_of_kruise(world: &World) -> Result<()> {
    let with = async |how: &str, kinds: &str| {
        render(world, &[&format!("--set-{how}=global.persistentPodState.workloads={kinds}")]).await
    };
    for how in ["literal", "json"] {
        let output = with(
            how,
            r#"{"Workloads": [{"Group": "example.com", "version": "v1", "KIND": "Mesh"}]}"#,
        )
        .await?;
        ensure!(mentions(&output, &["\"example.com/Mesh\"", "\"meshes\""]), "{output}");
    }
    let output = with("json", r#"[{"group": "*", "kind": "Secret"}]"#).await?;
    ensure!(output.contains("write entries such as"), "{output}");
    Ok(())
}

/// The manifests of the umbrella chart with the feature on, or Helm's complaint.
async fn render(world: &World, more: &[&str]) -> Result<String> {
    let local = world.local()?;
    let output = Command::new(local.path("bin/helm"))
        .args([
            "template",
            "gpuclaim",
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts/gpuclaim"),
        ])
        .args(["--set=global.persistentPodState.enabled=true", "--kube-version=1.34.0"])
        .args(more)
        .env("KUBECONFIG", local.path("kubeconfig"))
        .env("KUBECACHEDIR", local.path("run/kubectl-cache"))
        .kill_on_drop(true)
        .output()
        .await?;
    Ok(String::from_utf8_lossy(if output.status.success() {
        &output.stdout
    } else {
        &output.stderr
    })
    .into_owned())
}
