//! What Helm makes of the charts' values. The scenarios install them on an API server.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{fails, root, succeeds, tool};

const SERVICES: [&str; 3] = ["gpuclaim-webhook", "gpuclaim-controller", "gpuclaim-agent"];
const TARGET: [&str; 2] = ["--namespace=ours", "--kube-version=1.34.3"];

fn helm_template(chart: &str, args: &[&str]) -> Command {
    let mut helm = Command::new(tool("helm"));
    helm.current_dir(root()).args(["template", "release", &format!("charts/{chart}")]);
    helm.args(TARGET).args(args);
    helm
}

struct Rendered(Vec<Value>);

impl Rendered {
    fn umbrella(args: &[&str]) -> Self {
        let manifests = succeeds(&mut helm_template("gpuclaim", args));
        Self(serde_saphyr::from_multiple(&manifests).unwrap())
    }

    #[track_caller]
    fn object(&self, kind: &str, name: &str) -> &Value {
        let is_it = |it: &&Value| it["kind"] == kind && it["metadata"]["name"] == name;
        self.0.iter().find(is_it).unwrap_or_else(|| panic!("there is no {kind} {name}"))
    }

    fn pod(&self, service: &str) -> &Value {
        let kind = if service == "gpuclaim-agent" { "DaemonSet" } else { "Deployment" };
        &self.object(kind, service)["spec"]["template"]
    }

    fn hook(&self) -> &Value {
        &self.object("MutatingWebhookConfiguration", "cozystack-gpu")["webhooks"][0]
    }
}

#[test]
fn a_bad_value_stops_helm_and_is_named() {
    for (chart, value, named) in [
        ("gpuclaim", "global.whenNotReadyy=deny", "whenNotReadyy"),
        ("gpuclaim", "global.rawResourceNames=maybe", "forbidden"),
        ("gpuclaim", "global.lostCapacityGrace=300", "lostCapacityGrace"),
        ("gpuclaim", "global.resourceNamePrefixes={nvidia.com}", "resourceNamePrefixes"),
        ("gpuclaim", "global.exemptNamespaces=kube-system", "exemptNamespaces"),
        ("gpuclaim", "webhook.replica=3", "replica"),
        ("gpuclaim", "webhooks.enabled=false", "webhooks"),
        ("gpuclaim-webhook", "global.resourceNames=null", "resourceNames"),
        ("gpuclaim-webhook", "timeoutSeconds=31", "timeoutSeconds"),
        ("gpuclaim-webhook", "tls.mode=secret", "set tls."),
        ("gpuclaim-controller", "tls.mode=secret", "tls"),
        ("gpuclaim-agent", "kubeletRoot=var/lib", "kubeletRoot"),
    ] {
        fails(&mut helm_template(chart, &["--set", value]), &[named]);
    }
}

#[test]
fn pods_name_this_versions_images_and_are_replaced_when_settings_change() {
    let before = Rendered::umbrella(&["--set=global.imageRegistry=registry.example/team"]);
    let after = Rendered::umbrella(&["--set=global.whenNotReady=deny"]);
    for service in SERVICES {
        let image = format!("registry.example/team/{service}:{}", env!("CARGO_PKG_VERSION"));
        assert_eq!(before.pod(service)["spec"]["containers"][0]["image"], image);
        assert_ne!(before.pod(service)["metadata"], after.pod(service)["metadata"]);
    }
}

#[test]
fn the_scheduler_is_the_stock_image_at_the_clusters_version() {
    let rendered = Rendered::umbrella(&[
        "--kube-version=v1.33.4-eks-1",
        "--set=global.imageRegistry=registry.example",
    ]);
    let container = &rendered.pod("gpuclaim-scheduler")["spec"]["containers"][0];
    assert_eq!(container["image"], "registry.k8s.io/kube-scheduler:v1.33.4");
    assert_eq!(container["command"], json!(["kube-scheduler"]));
}

/// Else Flux and Argo CD would see drift, and put back what the webhook has written.
#[test]
fn by_default_the_chart_has_no_certificate_and_never_varies() {
    let rendered = Rendered::umbrella(&[]);
    assert!(rendered.0 == Rendered::umbrella(&[]).0);
    assert_eq!(rendered.hook()["clientConfig"].get("caBundle"), None);
    assert!(rendered.0.iter().all(|object| object["kind"] != "Secret"));
}

#[test]
fn a_certificate_from_elsewhere_is_mounted_and_takes_no_right_to_secrets() {
    let issued = Rendered::umbrella(&["--set=webhook.tls.mode=certManager"]);
    let own = "--set=webhook.tls.mode=secret,webhook.tls.secretName=mine,webhook.tls.caBundle=PEM";
    let own = Rendered::umbrella(&[own]);
    let certificate = &issued.object("Certificate", "gpuclaim-webhook")["spec"];
    assert_eq!(certificate["dnsNames"], json!(["gpuclaim-webhook.ours.svc"]));
    assert_eq!(own.hook()["clientConfig"]["caBundle"], "UEVN");

    for (rendered, secret) in [(&issued, &certificate["secretName"]), (&own, &json!("mine"))] {
        let volume = &rendered.pod("gpuclaim-webhook")["spec"]["volumes"][1];
        assert_eq!(volume["secret"]["secretName"], *secret);
        let own =
            rendered.0.iter().filter(|object| object["metadata"]["name"] == "gpuclaim-webhook");
        assert!(
            own.map(|object| object["rules"].to_string()).all(|rules| !rules.contains("secrets"))
        );
    }
}

#[test]
fn a_packaged_chart_needs_nothing_of_the_checkout() {
    let folder = tempfile::tempdir().unwrap();
    let helm = || {
        let mut helm = Command::new(tool("helm"));
        helm.current_dir(folder.path());
        helm
    };
    for chart in [&SERVICES[..], &["gpuclaim-crds", "gpuclaim-scheduler", "gpuclaim"]].concat() {
        succeeds(helm().arg("package").arg(root().join("charts").join(chart)));
        let archive = format!("{chart}-{}.tgz", env!("CARGO_PKG_VERSION"));
        let packaged = succeeds(helm().args(["template", "release", &archive]).args(TARGET));
        assert!(packaged == succeeds(&mut helm_template(chart, &[])), "{archive} differs");
    }
}

#[test]
fn the_values_for_cozystack_reach_the_hooks_and_the_settings() {
    let values = "--values=charts/gpuclaim/values-cozystack.yaml";
    let rendered = Rendered::umbrella(&[values, "--set=_cluster.root-host=example.org"]);
    let exempt = &rendered.hook()["namespaceSelector"]["matchExpressions"][0]["values"];
    assert_eq!(*exempt, json!(["kube-system", "cozy-gpu-operator", "ours"]));
    let settings = &rendered.object("ConfigMap", "gpuclaim-webhook")["data"]["settings.yaml"];
    let settings: Value = serde_saphyr::from_str(settings.as_str().unwrap()).unwrap();
    assert_eq!(settings["kubevirt"]["namespace"], "cozy-kubevirt");
}

#[test]
fn on_kind_the_services_fit_the_real_workers_alone() {
    let cluster = fs::read_to_string(root().join("xtask/kind/cluster.yaml")).unwrap();
    let cluster: Value = serde_saphyr::from_str(&cluster).unwrap();
    let nodes = cluster["nodes"].as_array().unwrap();
    let workers: Vec<_> = nodes.iter().filter(|node| node["role"] == "worker").collect();
    assert_eq!(workers.len(), 2);

    let rendered = Rendered::umbrella(&["--values=xtask/kind/values.yaml"]);
    for service in SERVICES {
        let pod = &rendered.pod(service)["spec"];
        let mut selector = pod["nodeSelector"].clone();
        selector.as_object_mut().unwrap().remove("kubernetes.io/os");
        assert!(workers.iter().all(|worker| worker["labels"] == selector), "{selector}");
        assert_eq!(pod["tolerations"][0]["key"], "CriticalAddonsOnly");
        assert_eq!(pod["containers"][0]["imagePullPolicy"], "Never");
    }
}
