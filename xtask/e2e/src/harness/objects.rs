//! Small manifests in a scenario's own names. [`Build`] and [`Object::with`] adjust them.

use serde_json::{Value, json};

use super::World;
use crate::kinds::{
    BUDGET, CLAIM, CLASS, JOB, Kind, NODE, POD, PRIORITY_CLASS, STATEFUL_SET, STORAGE_CLASS, VM,
    VMI, VOLUME, VOLUME_CLAIM,
};
use crate::object::{Object, blank};
use crate::simulator::hardware::CARDS;
use crate::simulator::{SLOW_STOP, ready_node};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
const SCENARIO_LABEL: &str = "e2e.gpu.cozystack.io/scenario";

impl World {
    /// The resource name of the scenario's GPUs.
    pub fn resource(&self) -> String {
        if self.id.is_empty() {
            return "nvidia.com/gpu".into();
        }
        format!("nvidia.com/{}", self.id)
    }

    /// Selects the scenario's nodes. All pods, VMs and classes from here have it.
    pub fn selector(&self) -> Value {
        json!({SCENARIO_LABEL: self.id})
    }

    /// A Ready node with 16 CPUs and 64 GiB.
    pub fn node(&self, name: &str, gpus: u32) -> Value {
        let gpus = json!({self.resource(): gpus.to_string()});
        ready_node(&self.key(NODE, name).name)
            .labelled(self.selector())
            .with(json!({"status": {"capacity": gpus, "allocatable": gpus}}))
    }

    /// The same, with the cards in sysfs and an agent that reports them.
    pub fn node_with_agent(&self, name: &str, gpus: u32) -> Value {
        self.node(name, gpus).annotated(json!({CARDS: format!("{}={gpus}", self.resource())}))
    }

    /// A GPUBudget for this world's namespace alone.
    pub fn budget(&self, name: &str, limits: Value) -> Value {
        let own = json!({"matchLabels": {"kubernetes.io/metadata.name": self.namespace}});
        blank(&self.key(BUDGET, name)).spec(json!({"namespaceSelector": own, "limits": limits}))
    }

    /// A passthrough class of [`World::resource`]. Claims from here are of the one called `gpu`.
    pub fn class(&self, name: &str) -> Value {
        blank(&self.key(CLASS, name)).with(json!({"spec": {
            "vendor": "NVIDIA", "model": "L40S", "mode": "passthrough", "nodeSelector": self.selector(),
            "source": {"devicePlugin": {"resourceName": self.resource()}},
        }}))
    }

    pub fn claim(&self, name: &str, count: u32) -> Value {
        blank(&self.key(CLAIM, name)).spec(json!({"className": self.name("gpu"), "count": count}))
    }

    /// A claim that only this node can hold.
    pub fn claim_on(&self, name: &str, count: u32, node: &str) -> Value {
        self.claim(name, count).spec(json!({"nodeSelector": {HOSTNAME: self.name(node)}}))
    }

    pub fn priority_class(&self, name: &str, value: i32) -> Value {
        blank(&self.key(PRIORITY_CLASS, name)).with(json!({"value": value}))
    }

    /// A class of volumes that are bound only when a pod needs one.
    pub fn storage_class(&self) -> Value {
        let fields = json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
        blank(&self.key(STORAGE_CLASS, "local")).with(fields)
    }

    /// A volume of [`World::storage_class`] that only this node reaches.
    pub fn local_volume(&self, name: &str, node: &str) -> Value {
        let rule = json!({"key": HOSTNAME, "operator": "In", "values": [self.name(node)]});
        blank(&self.key(VOLUME, name)).labelled(json!({"volume": name})).spec(json!({
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/data"},
            "storageClassName": self.name("local"),
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
        }))
    }

    pub fn volume_claim(&self, name: &str) -> Value {
        blank(&self.key(VOLUME_CLAIM, name)).spec(json!({
            "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}},
            "storageClassName": self.name("local"),
        }))
    }

    /// A claim with `spec.for`.
    pub fn claim_for(&self, name: &str, count: u32, vm: &str) -> Value {
        self.claim(name, count).spec(json!({"for": {"virtualMachine": vm}}))
    }

    /// An annotation with one `claimTemplate` of the class `gpu` per count.
    pub fn templates(&self, counts: &[u32]) -> String {
        let class = self.name("gpu");
        counts.iter().map(|count| template(&class, *count)).collect::<Value>().to_string()
    }

    /// With no GPUs.
    pub fn pod(&self, name: &str) -> Value {
        blank(&self.key(POD, name)).spec(json!({
            "nodeSelector": self.selector(),
            // A namespace that is being deleted pauses for half of it.
            "terminationGracePeriodSeconds": 2,
            "containers": [{"name": "main", "image": "registry.example/work"}],
        }))
    }

    /// Asks for so many of the scenario's GPUs, with no claim.
    pub fn raw_pod(&self, name: &str, gpus: u32) -> Value {
        self.pod(name).asking(&self.resource(), gpus)
    }

    /// A Deployment, ReplicaSet, StatefulSet or Job of pods like `pod`, labelled `app: <name>`.
    pub fn workload(&self, kind: Kind, name: &str, replicas: u32, pod: Value) -> Value {
        let app = json!({"app": name});
        let pod = pod.labelled(app.clone()).with(json!({
            "apiVersion": null, "kind": null, "metadata": {"name": null, "namespace": null},
        }));
        blank(&self.key(kind, name)).spec(match kind {
            JOB => json!({
                "parallelism": replicas, "template": pod.spec(json!({"restartPolicy": "Never"})),
            }),
            _ => json!({
                "replicas": replicas, "selector": {"matchLabels": app}, "template": pod,
                "serviceName": (kind == STATEFUL_SET).then_some(name),
            }),
        })
    }

    /// With no GPUs and 1 GiB.
    pub fn vmi(&self, name: &str) -> Value {
        blank(&self.key(VMI, name)).spec(json!({
            "nodeSelector": self.selector(), "domain": {"memory": {"guest": "1Gi"}, "devices": {}},
            "terminationGracePeriodSeconds": 0,
        }))
    }

    /// Runs [`World::vmi`], with the strategy `Always`.
    pub fn vm(&self, name: &str) -> Value {
        let template = json!({"spec": self.vmi(name)["spec"]});
        blank(&self.key(VM, name)).spec(json!({"runStrategy": "Always", "template": template}))
    }
}

/// One entry of the claims annotation.
pub fn template(class: &str, count: u32) -> Value {
    json!({"claimTemplate": {"className": class, "count": count}})
}

/// For the spec of a pod.
pub fn mounting(claim: &str) -> Value {
    json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]})
}

/// For the spec of a pod or a VMI: no two with this `app` label on one node.
pub fn apart(app: &str) -> Value {
    let term = json!({"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}});
    json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

pub trait Build: Sized {
    /// Merges into `spec`.
    fn spec(self, patch: Value) -> Value;
    fn labelled(self, labels: Value) -> Value;
    fn annotated(self, annotations: Value) -> Value;
    /// Merges into a pod or a VMI, or into a VM's template.
    fn running(self, patch: Value) -> Value;
    /// Gives a pod, a VMI or a VM the claims annotation.
    fn using(self, claims: &str) -> Value;
    /// Makes a pod, a VMI or a VM take any member of a claim set.
    fn on_set(self, name: &str) -> Value;
    /// Lets a pod, a VMI or a VM run on lent units.
    fn borrowing(self) -> Value;
    /// Makes a pod, a VMI or a VM take all of this grace to stop.
    fn slow_to_stop(self, seconds: u32) -> Value;
    /// Makes a pod, a VMI or a VM ask for GPUs by resource name.
    fn asking(self, resource: &str, count: u32) -> Value;
}

impl Build for Value {
    fn spec(self, patch: Value) -> Value {
        self.with(json!({"spec": patch}))
    }

    fn labelled(self, labels: Value) -> Value {
        self.with(json!({"metadata": {"labels": labels}}))
    }

    fn annotated(self, annotations: Value) -> Value {
        self.with(json!({"metadata": {"annotations": annotations}}))
    }

    fn running(self, patch: Value) -> Value {
        if self["kind"] == VM.name {
            self.spec(json!({"template": patch}))
        } else {
            self.with(patch)
        }
    }

    fn using(self, claims: &str) -> Value {
        self.running(json!({}).annotated(json!({"gpu.cozystack.io/claims": claims})))
    }

    fn on_set(self, name: &str) -> Value {
        self.running(json!({}).annotated(json!({"gpu.cozystack.io/claim-set": name})))
    }

    fn borrowing(self) -> Value {
        self.running(json!({}).annotated(json!({"gpu.cozystack.io/borrow": "true"})))
    }

    fn slow_to_stop(self, seconds: u32) -> Value {
        let grace = json!({"spec": {"terminationGracePeriodSeconds": seconds}});
        self.running(grace.annotated(json!({SLOW_STOP: "true"})))
    }

    fn asking(mut self, resource: &str, count: u32) -> Value {
        if self["kind"] == POD.name {
            self["spec"]["containers"][0]["resources"]["limits"][resource] =
                json!(count.to_string());
            return self;
        }
        let gpu = |index| json!({"name": format!("gpu{index}"), "deviceName": resource});
        let gpus: Value = (0..count).map(gpu).collect();
        self.running(json!({"spec": {"domain": {"devices": {"gpus": gpus}}}}))
    }
}
