//! What Helm makes of the charts' values. The scenarios install them on an API server.

use std::fs;
use std::path::Path;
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
        Self::chart("gpuclaim", args)
    }

    fn chart(chart: &str, args: &[&str]) -> Self {
        let manifests = succeeds(&mut helm_template(chart, args));
        Self(serde_saphyr::from_multiple(&manifests).unwrap())
    }

    fn all(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|object| object["kind"] == kind).collect()
    }

    /// The groups of all PrometheusRules, by name.
    fn alert_groups(&self) -> Vec<Value> {
        let rules = self.all("PrometheusRule").into_iter();
        let mut groups: Vec<_> =
            rules.flat_map(|rule| rule["spec"]["groups"].as_array().unwrap().clone()).collect();
        groups.sort_by_key(|group| group["name"].to_string());
        groups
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
        ("gpuclaim-agent", "seLinuxOptions.typ=spc_t", "typ"),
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
    for (version, tag) in [("v1.33.4-eks-1", "v1.33.4"), ("1.35", "v1.35.0")] {
        let rendered = Rendered::umbrella(&[
            &format!("--kube-version={version}"),
            "--set=global.imageRegistry=registry.example",
        ]);
        let container = &rendered.pod("gpuclaim-scheduler")["spec"]["containers"][0];
        assert_eq!(container["image"], format!("registry.k8s.io/kube-scheduler:{tag}"));
        assert_eq!(container["command"], json!(["kube-scheduler"]));
    }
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

/// Flux and Argo CD then fetch a chart's own dependencies, but not theirs, and so does this command of Helm.
#[test]
fn a_checkout_without_its_symbolic_links_renders_the_same() {
    let folder = tempfile::tempdir().unwrap();
    copy_without_links(&root().join("charts"), &folder.path().join("charts"));
    // The umbrella goes first, while the others lack their library.
    for chart in [&["gpuclaim", "gpuclaim-crds", "gpuclaim-scheduler"], &SERVICES[..]].concat() {
        let mut build = Command::new(tool("helm"));
        build.args(["dependency", "build", "--skip-refresh"]);
        succeeds(build.arg(folder.path().join("charts").join(chart)));
        let copied = succeeds(helm_template(chart, &[]).current_dir(folder.path()));
        assert!(copied == succeeds(&mut helm_template(chart, &[])), "{chart} differs");
    }
}

fn copy_without_links(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (kind, target) = (entry.file_type().unwrap(), to.join(entry.file_name()));
        if kind.is_dir() {
            copy_without_links(&entry.path(), &target);
        } else if kind.is_file() {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

#[test]
fn each_chart_has_its_own_alerts_and_the_umbrella_has_each_of_them_once() {
    let mut all = Vec::new();
    for service in ["agent", "controller", "scheduler", "webhook"] {
        let chart = format!("gpuclaim-{service}");
        let own = Rendered::chart(&chart, &["--set=alerts.enabled=true,alerts.labels.team=gpu"]);
        let rule = own.object("PrometheusRule", &chart);
        let file = fs::read_to_string(root().join(format!("charts/{chart}/files/alerts.yaml")));
        assert_eq!(rule["spec"], serde_saphyr::from_str::<Value>(&file.unwrap()).unwrap());
        assert_eq!(rule["metadata"]["labels"]["team"], "gpu");
        all.extend(own.alert_groups());
    }
    all.sort_by_key(|group| group["name"].to_string());

    let with = |more| Rendered::umbrella(&["--set=monitoring.alerts.enabled=true", more]);
    assert_eq!(with("--set=webhook.alerts.enabled=false").alert_groups(), all);
    assert_eq!(with("--set=webhook.alerts.enabled=true").alert_groups(), all);
    all.retain(|group| group["name"] != "gpuclaim-agent");
    assert_eq!(with("--set=agent.enabled=false").alert_groups(), all);
}

#[test]
fn cozystacks_root_grafana_gets_the_dashboard_if_the_operator_is_there() {
    let values = "--values=charts/gpuclaim/values-cozystack.yaml";
    let operator = "--api-versions=grafana.integreatly.org/v1beta1/GrafanaDashboard";
    for either in [values, operator] {
        assert!(Rendered::umbrella(&[either]).all("GrafanaDashboard").is_empty(), "{either}");
    }
    let rendered = Rendered::umbrella(&[values, operator]);
    let dashboard = rendered.object("GrafanaDashboard", "gpuclaim");
    let json = fs::read_to_string(root().join("charts/gpuclaim/files/dashboard.json")).unwrap();
    let selector = json!({"matchLabels": {"dashboards": "grafana"}});
    assert_eq!(dashboard["metadata"]["namespace"], "tenant-root");
    assert_eq!(
        dashboard["spec"],
        json!({"folder": "gpuclaim", "instanceSelector": selector, "json": json})
    );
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
