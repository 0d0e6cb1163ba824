//! Renders a VirtualMachineInstance's launcher pod in the shape that virt-controller gives it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::object::{Object, controlled_by, thousandths};

pub const SCHEDULABLE: &str = "kubevirt.io/schedulable";
pub const OWN_DEVICES: [&str; 3] =
    ["devices.kubevirt.io/kvm", "devices.kubevirt.io/tun", "devices.kubevirt.io/vhost-net"];
const ARCHITECTURE: &str = "kubernetes.io/arch";
const MACHINE_TYPE: &str = "machine-type.node.kubevirt.io/";
const VOLUME_BINDING: &str = "kubevirt.io/ephemeral-provisioning";
const IMAGE: &str = "registry.example/virt-launcher:v1.9.0";
const MEBIBYTE: i128 = 1 << 20;

/// What the cluster's nodes have of all that virt-handler and kubelet give a real one. A real launcher always asks
/// for all of it. Ours asks for what is there, so that a Node written by hand needs only CPU, memory, pods and GPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outfit {
    /// Some node has the label [`SCHEDULABLE`]. Then the others do not count.
    schedulable: bool,
    architecture: bool,
    machine_types: bool,
    /// [`OWN_DEVICES`] and disk space.
    housekeeping: bool,
}

impl Outfit {
    pub fn of(nodes: &[Arc<Value>]) -> Self {
        let is_marked = |node: &Value| node.label(SCHEDULABLE).is_some();
        let schedulable = nodes.iter().any(|node| is_marked(node));
        let all = |has: &dyn Fn(&Value) -> bool| {
            let mut counted = nodes.iter().filter(|node| is_marked(node) || !schedulable);
            !nodes.is_empty() && counted.all(|node| has(node))
        };
        let offers = |node: &Value, name: &str| !node.at("/status/allocatable")[name].is_null();
        Self {
            schedulable,
            architecture: all(&|node| node.label(ARCHITECTURE).is_some()),
            machine_types: all(&|node| {
                node.entries("/metadata/labels").any(|(key, _)| key.starts_with(MACHINE_TYPE))
            }),
            housekeeping: all(&|node| {
                offers(node, "ephemeral-storage")
                    && OWN_DEVICES.iter().all(|name| offers(node, name))
            }),
        }
    }
}

pub fn render(vmi: &Value, outfit: Outfit) -> Value {
    let short_name = vmi.name().chars().take(63).collect::<String>();
    let short_name = short_name.trim_end_matches(['-', '.']);
    let labels = copy(vmi, "/metadata/labels").with(json!({
        "kubevirt.io": "virt-launcher",
        "kubevirt.io/created-by": vmi.uid(),
        "vm.kubevirt.io/name": short_name,
        "vmi.kubevirt.io/id": short_name,
    }));
    let inherited = vmi.entries("/metadata/annotations").filter(|(key, _)| {
        !key.starts_with("kubectl.kubernetes.io") && !key.ends_with("-observed-api-version")
    });
    let annotations = json!({"kubevirt.io/domain": vmi.name(), "kubectl.kubernetes.io/default-container": "compute"})
        .with(inherited.map(|(key, value)| (key.clone(), value.clone())).collect());
    let machine = vmi.at("/spec/domain/machine/type").as_str().unwrap_or("q35");
    let architecture = vmi.at("/spec/architecture").as_str().unwrap_or("amd64");
    let node_selector = json!({})
        .with(json!({
            SCHEDULABLE: outfit.schedulable.then_some("true"),
            ARCHITECTURE: outfit.architecture.then_some(architecture),
            format!("{MACHINE_TYPE}{machine}"): outfit.machine_types.then_some("true"),
        }))
        .with(copy(vmi, "/spec/nodeSelector"));
    let claimed = vmi.items("/spec/volumes").iter().filter_map(|volume| {
        Some(json!({"name": volume["name"], "persistentVolumeClaim": {"claimName": volume_claim(volume)?}}))
    });
    let volumes: Vec<_> =
        [json!({"name": "private", "emptyDir": {}})].into_iter().chain(claimed).collect();
    let mounts: Vec<_> = volumes
        .iter()
        .map(|volume| json!({"name": volume["name"], "mountPath": format!("/var/run/{}", volume.text("/name"))}))
        .collect();
    let guest_grace = vmi.at("/spec/terminationGracePeriodSeconds").as_u64().unwrap_or(30);
    let confined = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    json!({"apiVersion": "v1", "kind": "Pod"}).with(json!({
        "metadata": {
            "generateName": format!("virt-launcher-{short_name}-"),
            "namespace": vmi.namespace(),
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [controlled_by(vmi)],
        },
        "spec": {
            "initContainers": [{
                "name": "guest-console-log", "image": IMAGE, "restartPolicy": "Always", "securityContext": confined,
                "resources": {"limits": {"cpu": "15m", "memory": "60M"}, "requests": {"cpu": "5m", "memory": "35M"}},
            }],
            "containers": [{
                "name": "compute", "image": IMAGE, "command": ["/usr/bin/virt-launcher-monitor"],
                "resources": resources(vmi, outfit.housekeeping), "volumeMounts": mounts, "securityContext": confined,
            }],
            "volumes": volumes,
            "nodeSelector": node_selector,
            "affinity": affinity(vmi),
            "tolerations": vmi.at("/spec/tolerations"),
            "topologySpreadConstraints": vmi.at("/spec/topologySpreadConstraints"),
            "schedulerName": vmi.at("/spec/schedulerName"),
            "priorityClassName": vmi.at("/spec/priorityClassName"),
            "hostname": short_name.split('.').next(),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": guest_grace.saturating_add(30),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {"runAsUser": 107, "runAsGroup": 107, "runAsNonRoot": true, "fsGroup": 107},
            "readinessGates": [{"conditionType": "kubevirt.io/virtual-machine-unpaused"}],
        },
    }))
}

/// The temporary pod that makes a WaitForFirstConsumer volume bind. It asks for all that the launcher does.
pub fn for_volume_binding(launcher: Value) -> Value {
    launcher.with(json!({"metadata": {"annotations": {VOLUME_BINDING: "true"}}}))
}

pub fn binds_volumes(pod: &Value) -> bool {
    pod.annotation(VOLUME_BINDING).is_some()
}

/// The PersistentVolumeClaim behind one of a VMI's volumes.
pub fn volume_claim(volume: &Value) -> Option<&str> {
    volume
        .at("/persistentVolumeClaim/claimName")
        .as_str()
        .or(volume.at("/dataVolume/name").as_str())
}

fn copy(vmi: &Value, pointer: &str) -> Value {
    Value::Object(vmi.at(pointer).as_object().cloned().unwrap_or_default())
}

fn resources(vmi: &Value, housekeeping: bool) -> Value {
    let domain = vmi.at("/spec/domain");
    let mut devices = BTreeMap::<&str, u32>::new();
    let entries = domain.items("/devices/gpus").iter().chain(domain.items("/devices/hostDevices"));
    for name in entries.filter_map(|entry| entry["deviceName"].as_str()) {
        *devices.entry(name).or_default() += 1;
    }
    let topology = ["cores", "sockets", "threads"]
        .map(|level| domain["cpu"][level].as_u64().unwrap_or(1).clamp(1, 4096));
    let cpus = i128::from(topology.iter().product::<u64>());
    let sizes = ["/resources/requests/memory", "/memory/guest", "/resources/limits/memory"];
    let guest = sizes.iter().find_map(|size| thousandths(domain.at(size))).unwrap_or_default()
        / 1000
        / MEBIBYTE;
    // The launcher's own processes, page tables and vCPUs, and the gibibyte that VFIO locks.
    let overhead = 132 + guest / 512 + 8 * cpus + if devices.is_empty() { 0 } else { 1024 };

    if housekeeping {
        devices.extend(OWN_DEVICES.map(|name| (name, 1)));
    }
    let mut limits: Map<_, _> =
        devices.iter().map(|(name, count)| ((*name).into(), json!(count.to_string()))).collect();
    let mut requests = limits.clone();
    requests.insert("cpu".into(), json!(format!("{}m", cpus * 100)));
    if housekeeping {
        requests.insert("ephemeral-storage".into(), json!("50M"));
    }
    // Whatever `domain.resources` names wins over the count of device entries.
    for (target, pointer) in
        [(&mut requests, "/resources/requests"), (&mut limits, "/resources/limits")]
    {
        target.extend(domain.entries(pointer).map(|(name, amount)| (name.clone(), amount.clone())));
    }
    requests.insert("memory".into(), json!(format!("{}Mi", guest + overhead)));
    if let Some(limit) = thousandths(domain.at("/resources/limits/memory")) {
        limits.insert("memory".into(), json!(format!("{}Mi", limit / 1000 / MEBIBYTE + overhead)));
    }
    json!({"requests": requests, "limits": limits})
}

/// The VMI's affinity, with what the default CPU model adds to every required term.
fn affinity(vmi: &Value) -> Value {
    let affinity = copy(vmi, "/spec/affinity");
    if !matches!(vmi.text("/spec/domain/cpu/model"), "" | "host-model") {
        return affinity;
    }
    let current =
        json!({"key": "node-labeller.kubevirt.io/obsolete-host-model", "operator": "DoesNotExist"});
    let mut terms = affinity
        .items("/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms")
        .to_vec();
    if terms.is_empty() {
        terms.push(json!({}));
    }
    let terms = terms.into_iter().map(|term| {
        let expressions =
            [term.items("/matchExpressions"), std::slice::from_ref(&current)].concat();
        term.with(json!({"matchExpressions": expressions}))
    });
    let required = json!({"nodeSelectorTerms": terms.collect::<Value>()});
    affinity
        .with(json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete() -> Outfit {
        Outfit::of(&[Arc::new(crate::simulator::ready_node("n1"))])
    }

    #[test]
    fn a_launcher_selects_only_the_labels_that_nodes_have() {
        let selector = |outfit| render(&trainer(), outfit).at("/spec/nodeSelector").clone();
        let labelled = |labels| Arc::new(json!({"metadata": {"labels": labels}}));
        let marked = json!({SCHEDULABLE: "true"});
        assert_eq!(selector(Outfit::of(&[labelled(json!({}))])), json!({}));
        assert_eq!(selector(Outfit::of(&[labelled(json!({})), labelled(marked.clone())])), marked);
        let rest = json!({ARCHITECTURE: "amd64", "machine-type.node.kubevirt.io/q35": "true"});
        assert_eq!(selector(complete()), marked.with(rest));
    }

    fn trainer() -> Value {
        let gpu = json!({"deviceName": "nvidia.com/h100"});
        json!({"metadata": {"name": "trainer"}, "spec": {"domain": {
            "cpu": {"cores": 8}, "memory": {"guest": "64Gi"}, "devices": {"gpus": [gpu], "hostDevices": [gpu]},
        }}})
    }

    #[test]
    fn requests_are_those_of_a_real_launcher() {
        let expected = json!({
            "cpu": "800m", "memory": "66884Mi", "ephemeral-storage": "50M", "nvidia.com/h100": "2",
            "devices.kubevirt.io/kvm": "1", "devices.kubevirt.io/tun": "1", "devices.kubevirt.io/vhost-net": "1",
        });
        assert_eq!(
            render(&trainer(), complete()).at("/spec/containers/0/resources/requests"),
            &expected
        );
    }

    #[test]
    fn domain_resources_override_the_count_of_entries() {
        let five = json!({"nvidia.com/h100": "5"});
        let vmi = trainer()
            .with(json!({"spec": {"domain": {"resources": {"requests": five, "limits": five}}}}));
        assert_eq!(render(&vmi, Outfit::of(&[])).at("/spec/containers/0/resources/limits"), &five);
    }

    #[test]
    fn a_malformed_instance_still_renders() {
        for spec in
            [json!(7), json!({"domain": [], "affinity": "x", "volumes": [1], "nodeSelector": 2})]
        {
            assert_eq!(
                render(&trainer().with(json!({"spec": spec})), complete())
                    .text("/spec/containers/0/name"),
                "compute"
            );
        }
    }
}
