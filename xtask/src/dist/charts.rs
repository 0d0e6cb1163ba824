//! The packaged charts, and `install.yaml`, which is rendered from the packaged umbrella.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cluster::{NAMESPACE, RELEASE};
use crate::command::Run;
use crate::tools::KUBERNETES_VERSION;
use crate::{CHARTS, VERSION, images};

pub const MANIFEST: &str = "install.yaml";
pub const UMBRELLA: &str = CHARTS[0];
/// The namespace must be at the level `privileged`, for the agent's host paths.
pub const POD_SECURITY: &str = "pod-security.kubernetes.io/enforce";

pub fn file(chart: &str) -> String {
    format!("{chart}-{VERSION}.tgz")
}

/// Works on a copy, which gets the registry as its default and its dependencies as archives.
pub fn package(helm: &Path, registry: Option<&str>, out: &Path) -> Result<()> {
    let copy = tempfile::tempdir()?;
    copy_sources(&crate::root().join("charts"), copy.path())?;
    // The umbrella last: Helm takes each dependency as it finds it, and fetches nothing for it.
    for name in CHARTS.into_iter().rev() {
        let chart = copy.path().join(name);
        if let Some(registry) = registry {
            // As text, so that `helm show values` keeps the comments.
            let values = fs::read_to_string(chart.join("values.yaml"))?;
            let ours = format!("imageRegistry: {}", json!(registry));
            fs::write(chart.join("values.yaml"), values.replace(r#"imageRegistry: """#, &ours))?;
        }
        Command::new(helm).args(["dependency", "update", "--skip-refresh"]).arg(&chart).read()?;
        Command::new(helm).arg("package").arg(&chart).arg("--destination").arg(out).read()?;
        ensure!(out.join(file(name)).is_file(), "the chart {name} is not at version {VERSION}");
    }
    for name in images::NAMES {
        let wanted =
            format!("{}{name}:{VERSION}", registry.map_or(String::new(), |it| format!("{it}/")));
        for chart in [UMBRELLA, name] {
            let found = image_of(name, &render(helm, &out.join(file(chart)))?)?;
            ensure!(found == wanted, "the chart {chart} names the image {found}, not {wanted}");
        }
    }
    Ok(())
}

pub fn write_manifest(helm: &Path, out: &Path) -> Result<()> {
    // Helm will not manage these objects.
    let objects = render(helm, &out.join(file(UMBRELLA)))?
        .replace("app.kubernetes.io/managed-by: Helm", "app.kubernetes.io/managed-by: kubectl");
    let manifest = format!(
        "\
# gpuclaim {VERSION} with its default settings: kubectl apply --server-side --filename {MANIFEST}
# It runs kube-scheduler v{KUBERNETES_VERSION}. Change that image's tag to your cluster's version.
# `kubectl delete` of this file would delete the CRDs, and with them every claim.
apiVersion: v1
kind: Namespace
metadata:
  name: {NAMESPACE}
  labels:
    {POD_SECURITY}: privileged
{objects}"
    );
    Ok(fs::write(out.join(MANIFEST), manifest)?)
}

fn render(helm: &Path, chart: &Path) -> Result<String> {
    Command::new(helm)
        .args(["template", RELEASE])
        .arg(chart)
        // kubectl would run a hook at once, whatever it is meant for.
        .args(["--no-hooks", "--namespace", NAMESPACE, "--kube-version", KUBERNETES_VERSION])
        .read()
}

fn image_of(service: &str, manifests: &str) -> Result<String> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifests)?;
    (objects.iter().filter(|object| object["metadata"]["name"] == service))
        .find_map(|object| object.pointer("/spec/template/spec/containers/0/image")?.as_str())
        .map(String::from)
        .with_context(|| format!("the charts have no pod for {service}"))
}

/// Leaves out each chart's own `charts` folder, which Helm fills from the `file://` dependencies.
fn copy_sources(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (source, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if !source.is_dir() {
            fs::copy(&source, to.join(name))
                .with_context(|| format!("cannot copy {}", source.display()))?;
        } else if name != "charts" {
            copy_sources(&source, &to.join(name))?;
        }
    }
    Ok(())
}
