//! Which nodes a launcher may run on. Most of its selectors are in neither the VM nor the VMI.

use serde_json::{Value, json};

use super::{SCHEDULABLE, copy};
use crate::object::Object;

const CPU_FEATURE: &str = "cpu-feature.node.kubevirt.io";
/// The Hyper-V enlightenments that need the host's support.
const HYPERV: [&str; 9] = [
    "vpindex",
    "runtime",
    "reset",
    "synic",
    "synictimer",
    "frequencies",
    "reenlightenment",
    "tlbflush",
    "ipi",
];

pub fn node_selector(vmi: &Value, configuration: &Value) -> Value {
    let domain = vmi.at("/spec/domain");
    let machine = domain.at("/machine/type").as_str().unwrap_or("q35");
    let mut labels =
        vec![SCHEDULABLE.to_owned(), format!("machine-type.node.kubevirt.io/{machine}")];
    let model = domain.text("/cpu/model");
    if !has_host_model(vmi) && model != "host-passthrough" {
        labels.push(format!("cpu-model.node.kubevirt.io/{model}"));
    }
    labels.extend(cpu_features(vmi, &["", "require"]));
    if domain.at("/cpu/dedicatedCpuPlacement") == true {
        labels.push("kubevirt.io/cpumanager".into());
    }
    for name in HYPERV {
        let feature = &domain.at("/features/hyperv")[name];
        if feature.is_object() && feature["enabled"] != false {
            labels.push(format!("hyperv.node.kubevirt.io/{name}"));
        }
    }
    if domain.at("/launchSecurity/sev").is_object() {
        labels.push("kubevirt.io/sev".into());
    }
    let architecture = vmi.at("/spec/architecture").as_str().unwrap_or("amd64");
    json!({"kubernetes.io/arch": architecture})
        .with(labels.into_iter().map(|label| (label, "true")).collect())
        .with(copy(configuration, "/developerConfiguration/nodeSelectors"))
        .with(copy(vmi, "/spec/nodeSelector"))
}

/// The VMI's affinity, with the labels that its CPU rules out added to every required term.
pub fn affinity(vmi: &Value) -> Value {
    let affinity = copy(vmi, "/spec/affinity");
    let mut absent = cpu_features(vmi, &["forbid"]);
    if has_host_model(vmi) {
        absent.push("node-labeller.kubevirt.io/obsolete-host-model".into());
    }
    if absent.is_empty() {
        return affinity;
    }
    let added: Vec<_> =
        absent.iter().map(|key| json!({"key": key, "operator": "DoesNotExist"})).collect();
    let mut terms = affinity
        .items("/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms")
        .to_vec();
    if terms.is_empty() {
        terms.push(json!({}));
    }
    let terms = terms.into_iter().map(|term| {
        let expressions = [term.items("/matchExpressions"), &added].concat();
        term.with(json!({"matchExpressions": expressions}))
    });
    let required = json!({"nodeSelectorTerms": terms.collect::<Value>()});
    affinity
        .with(json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}))
}

pub fn has_host_model(vmi: &Value) -> bool {
    matches!(vmi.text("/spec/domain/cpu/model"), "" | "host-model")
}

/// The node labels of the CPU features that have one of these policies.
fn cpu_features(vmi: &Value, policies: &[&str]) -> Vec<String> {
    let features = vmi.items("/spec/domain/cpu/features").iter();
    features
        .filter(|feature| policies.contains(&feature.text("/policy")))
        .map(|feature| format!("{CPU_FEATURE}/{}", feature.text("/name")))
        .collect()
}
