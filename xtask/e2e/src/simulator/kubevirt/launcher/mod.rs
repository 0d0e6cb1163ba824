//! Renders a VirtualMachineInstance's launcher pod in the shape that virt-controller gives it.

mod placement;
mod resources;

use serde_json::{Value, json};

pub use self::placement::has_host_model;
use crate::object::{Object, controlled_by};

pub const SCHEDULABLE: &str = "kubevirt.io/schedulable";
pub const OWN_DEVICES: [&str; 3] =
    ["devices.kubevirt.io/kvm", "devices.kubevirt.io/tun", "devices.kubevirt.io/vhost-net"];
const VOLUME_BINDING: &str = "kubevirt.io/ephemeral-provisioning";
const IMAGE: &str = "registry.example/virt-launcher:v1.9.0";

/// `configuration` is that of the KubeVirt object.
pub fn render(vmi: &Value, configuration: &Value) -> Value {
    let short_name = vmi.name().chars().take(63).collect::<String>();
    let short_name = short_name.trim_end_matches(['-', '.']);
    let hostname = vmi.at("/spec/hostname").as_str().unwrap_or(short_name);
    let labels = copy(vmi, "/metadata/labels").with(json!({
        "kubevirt.io": "virt-launcher",
        "kubevirt.io/created-by": vmi.uid(),
        "vm.kubevirt.io/name": hostname,
        "vmi.kubevirt.io/id": short_name,
    }));
    let inherited = vmi.entries("/metadata/annotations").filter(|(key, _)| {
        !key.starts_with("kubectl.kubernetes.io") && !key.ends_with("-observed-api-version")
    });
    let annotations = json!({"kubevirt.io/domain": vmi.name(), "kubectl.kubernetes.io/default-container": "compute"})
        .with(inherited.map(|(key, value)| (key.clone(), value.clone())).collect());
    let guest_grace = vmi.at("/spec/terminationGracePeriodSeconds").as_u64().unwrap_or(30);
    let confined = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod"}).with(json!({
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
                "resources": resources::of_compute(vmi), "securityContext": confined,
                "volumeMounts": [{"name": "private", "mountPath": "/var/run/kubevirt-private"}],
            }],
            "volumes": [{"name": "private", "emptyDir": {}}],
            "nodeSelector": placement::node_selector(vmi, configuration),
            "affinity": placement::affinity(vmi),
            "tolerations": vmi.at("/spec/tolerations"),
            "resourceClaims": vmi.at("/spec/resourceClaims"),
            "topologySpreadConstraints": vmi.at("/spec/topologySpreadConstraints"),
            "schedulerName": vmi.at("/spec/schedulerName"),
            "priorityClassName": vmi.at("/spec/priorityClassName"),
            "hostname": hostname.split('.').next(),
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": guest_grace.saturating_add(30),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {"runAsUser": 107, "runAsGroup": 107, "runAsNonRoot": true, "fsGroup": 107},
            "readinessGates": [{"conditionType": "kubevirt.io/virtual-machine-unpaused"}],
        },
    }));
    vmi.items("/spec/volumes").iter().fold(pod, |pod, volume| match volume_claim(volume) {
        Some(claim) => with_volume(pod, volume.text("/name"), claim),
        None => pod,
    })
}

/// Mounts a PersistentVolumeClaim.
pub fn with_volume(mut launcher: Value, name: &str, claim: &str) -> Value {
    let volume = json!({"name": name, "persistentVolumeClaim": {"claimName": claim}});
    let mount = json!({"name": name, "mountPath": format!("/var/run/{name}")});
    for (pointer, entry) in [("/spec/volumes", volume), ("/spec/containers/0/volumeMounts", mount)]
    {
        if let Some(Value::Array(entries)) = launcher.pointer_mut(pointer) {
            entries.push(entry);
        }
    }
    launcher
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

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(vmi: &Value) -> Value {
        render(vmi, &Value::Null)
    }

    #[test]
    fn the_domain_adds_selectors() {
        let vmi = trainer().with(json!({"spec": {"nodeSelector": {"zone": "a"}, "domain": {
            "cpu": {
                "model": "EPYC-Milan", "dedicatedCpuPlacement": true,
                "features": [{"name": "avx2"}, {"name": "pcid", "policy": "optional"}, {"name": "mpx", "policy": "forbid"}],
            },
            "features": {"hyperv": {"synic": {}, "ipi": {"enabled": false}, "relaxed": {}}},
            "launchSecurity": {"sev": {}},
        }}}));
        let expected = json!({
            "kubevirt.io/schedulable": "true", "kubernetes.io/arch": "amd64", "zone": "a",
            "machine-type.node.kubevirt.io/q35": "true", "cpu-model.node.kubevirt.io/EPYC-Milan": "true",
            "cpu-feature.node.kubevirt.io/avx2": "true", "kubevirt.io/cpumanager": "true",
            "hyperv.node.kubevirt.io/synic": "true", "kubevirt.io/sev": "true",
        });
        let pod = rendered(&vmi);
        assert_eq!(pod.at("/spec/nodeSelector"), &expected);
        let forbidden =
            json!({"key": "cpu-feature.node.kubevirt.io/mpx", "operator": "DoesNotExist"});
        let required =
            pod.at("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution");
        assert_eq!(required, &json!({"nodeSelectorTerms": [{"matchExpressions": [forbidden]}]}));
    }

    #[test]
    fn hugepages_take_the_place_of_the_guests_memory() {
        let pages = json!({"spec": {"domain": {"memory": {"hugepages": {"pageSize": "1Gi"}}}}});
        let pod = rendered(&trainer().with(pages));
        let resources = pod.at("/spec/containers/0/resources");
        let asked = ["/requests/memory", "/requests/hugepages-1Gi", "/limits/hugepages-1Gi"];
        assert_eq!(asked.map(|it| resources.text(it)), ["1348Mi", "65536Mi", "65536Mi"]);
    }

    #[test]
    fn a_dra_gpu_is_a_claim_of_the_compute_container() {
        let claims = json!([{"name": "card", "resourceClaimName": "mine"}]);
        let gpus =
            json!({"gpus": [{"claimName": "card", "requestName": "gpu"}], "hostDevices": null});
        let pod = rendered(
            &trainer()
                .with(json!({"spec": {"resourceClaims": claims, "domain": {"devices": gpus}}})),
        );
        let resources = pod.at("/spec/containers/0/resources");
        assert_eq!(
            (pod.at("/spec/resourceClaims"), &resources["claims"]),
            (&claims, &json!([{"name": "card", "request": "gpu"}]))
        );
        assert_eq!(resources.text("/requests/memory"), "66884Mi");
    }

    #[test]
    fn a_hostname_replaces_the_name_in_the_label() {
        let pod = rendered(&trainer().with(json!({"spec": {"hostname": "guest"}})));
        assert_eq!(pod.label("vm.kubevirt.io/name"), Some("guest"));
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
        assert_eq!(rendered(&trainer()).at("/spec/containers/0/resources/requests"), &expected);
    }

    #[test]
    fn domain_resources_override_the_count_of_entries() {
        let five = json!({"nvidia.com/h100": "5"});
        let vmi = trainer()
            .with(json!({"spec": {"domain": {"resources": {"requests": five, "limits": five}}}}));
        assert_eq!(
            rendered(&vmi).at("/spec/containers/0/resources/limits")["nvidia.com/h100"],
            "5"
        );
    }

    #[test]
    fn a_malformed_instance_still_renders() {
        for spec in
            [json!(7), json!({"domain": [], "affinity": "x", "volumes": [1], "nodeSelector": 2})]
        {
            assert_eq!(
                rendered(&trainer().with(json!({"spec": spec}))).text("/spec/containers/0/name"),
                "compute"
            );
        }
    }
}
