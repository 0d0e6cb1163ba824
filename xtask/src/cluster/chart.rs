//! The umbrella chart, rendered and applied with only the changes that processes on loopback need.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Folder, NAMESPACE, RELEASE};
use crate::command::Run;
use crate::tools::KUBERNETES_VERSION;

/// Kinds that are about pods, whose place our processes take.
const FOR_PODS: [&str; 4] = ["Deployment", "DaemonSet", "PodDisruptionBudget", "NetworkPolicy"];
/// Groups of operators that do not run here.
const UNSERVED: [&str; 2] = ["monitoring.coreos.com/", "cert-manager.io/"];

#[derive(Default)]
pub struct Chart(Vec<Value>);

impl Chart {
    pub fn render(helm: &Path, chart: &Path, values: &[String]) -> Result<Self> {
        Self::template(Command::new(helm).arg("template"), chart, values)
    }

    /// As `helm upgrade` renders it: a template's `lookup` sees what is in the cluster.
    pub fn render_upgrade(folder: &Folder, chart: &Path, values: &[String]) -> Result<Self> {
        let mut helm = Command::new(folder.path("bin/helm"));
        helm.args(["template", "--is-upgrade", "--dry-run=server"])
            .env("KUBECONFIG", folder.path("kubeconfig"))
            .env("KUBECACHEDIR", folder.path("run/kubectl-cache"));
        Self::template(&mut helm, chart, values)
    }

    fn template(helm: &mut Command, chart: &Path, values: &[String]) -> Result<Self> {
        let manifests = helm
            .arg(RELEASE)
            .arg(chart)
            .args(["--namespace", NAMESPACE, "--kube-version", KUBERNETES_VERSION])
            .args(values.iter().map(|value| format!("--set={value}")))
            .read()?;
        let objects: Vec<Value> =
            serde_saphyr::from_multiple(&manifests).context("cannot read what Helm rendered")?;
        Ok(Self(objects.into_iter().filter(Value::is_object).collect()))
    }

    /// What is installed in the cluster, as far as our processes depend on it.
    pub fn installed(folder: &Folder) -> Result<Self> {
        let kinds = "deployments,daemonsets,configmaps,services,\
            mutatingwebhookconfigurations,validatingwebhookconfigurations";
        let get = ["get", kinds, "--namespace", NAMESPACE, "--output=json"];
        let mut list: Value = serde_json::from_str(&folder.kubectl().args(get).read()?)?;
        Ok(Self(serde_json::from_value(list["items"].take())?))
    }

    /// Does [`Self::route_hooks`] to objects that are installed.
    pub fn route_installed_hooks(&mut self, folder: &Folder, balancer: SocketAddr) -> Result<()> {
        let before = self.0.clone();
        self.route_hooks(balancer, None);
        for object in self.0.iter().filter(|object| !before.contains(object)) {
            folder.kubectl().args(["replace", "--filename=-"]).feed(&object.to_string())?.read()?;
        }
        Ok(())
    }

    /// The container of a service, unless the values switch that service off.
    pub fn container(&self, service: &str) -> Option<&Value> {
        let workload = self.find("Deployment", service).or(self.find("DaemonSet", service))?;
        workload.pointer("/spec/template/spec/containers/0")
    }

    pub fn settings(&self, service: &str) -> Result<&str> {
        self.find("ConfigMap", service)
            .and_then(|map| map["data"]["settings.yaml"].as_str())
            .with_context(|| format!("the chart has no settings for the {service}"))
    }

    pub fn scheduler_config(&self) -> Result<Value> {
        let map = self.find("ConfigMap", "scheduler");
        let text = map.and_then(|map| map["data"]["scheduler.yaml"].as_str());
        Ok(serde_saphyr::from_str(
            text.context("the chart has no configuration for the scheduler")?,
        )?)
    }

    /// Older revisions have none.
    pub fn has_extender(&self) -> bool {
        self.find("Service", "extender").is_some()
    }

    /// The Secret in which the webhook keeps certificates of its own, if it does.
    pub fn managed_secret(&self) -> Option<&str> {
        let args = self.container("webhook")?["args"].as_array()?;
        args.iter().find_map(|arg| arg.as_str()?.strip_prefix("--tls-secret="))
    }

    /// Sends the API server's calls to `balancer`. The hooks still name their Service, so it calls
    /// them as in a real cluster: over HTTP/1.1, and checking the Service's name.
    pub fn route_hooks(&mut self, balancer: SocketAddr, authority: Option<&str>) {
        for object in &mut self.0 {
            if is(object, "Service", "webhook") {
                object["spec"] = json!({"type": "ExternalName", "externalName": balancer.ip()});
            }
            for hook in
                object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten()
            {
                hook["clientConfig"]["service"]["port"] = balancer.port().into();
                if let Some(authority) = authority {
                    hook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(authority).into();
                }
            }
        }
    }

    pub fn apply(&self, folder: &Folder) -> Result<()> {
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
        let items: Vec<_> = [&namespace].into_iter().chain(self.applied()).collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        folder.kubectl().args(["apply", "--server-side", "--filename=-"]).feed(&list)?.read()?;
        if self.0.iter().any(|object| object["kind"] == "CustomResourceDefinition") {
            super::wait::until(folder, "the CRDs to be served", || {
                let list: Value = serde_json::from_str(
                    &folder.kubectl().args(["get", "crds", "-o=json"]).read()?,
                )?;
                Ok(list["items"].as_array().into_iter().flatten().all(is_established))
            })?;
        }
        Ok(())
    }

    /// Deletes the objects that `next` no longer has, but for those that Helm would keep.
    pub fn prune(&self, folder: &Folder, next: &Self) -> Result<()> {
        let id = |object: &Value| json!([object["kind"], object["metadata"]["name"]]);
        for object in self.applied() {
            let stays = object["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep";
            if !stays && !next.applied().any(|kept| id(kept) == id(object)) {
                let delete = ["delete", "--wait=false", "--filename=-"];
                folder.kubectl().args(delete).feed(&object.to_string())?.read()?;
            }
        }
        Ok(())
    }

    fn applied(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(|object| {
            let version = object["apiVersion"].as_str().unwrap_or_default();
            !FOR_PODS.iter().any(|kind| object["kind"] == *kind)
                && !UNSERVED.iter().any(|group| version.starts_with(group))
        })
    }

    fn find(&self, kind: &str, service: &str) -> Option<&Value> {
        self.0.iter().find(|object| is(object, kind, service))
    }
}

fn is(object: &Value, kind: &str, service: &str) -> bool {
    object["kind"] == kind && object["metadata"]["name"] == format!("gpuclaim-{service}")
}

fn is_established(crd: &Value) -> bool {
    let mut conditions = crd["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True")
}
