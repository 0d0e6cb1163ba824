//! The settings that decisions depend on.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::objects::KubeVirt;

/// What the platform team chose. The defaults are those of the product.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    /// When false, no unit is booked on any node; what is held stays usable.
    pub enabled: bool,
    pub raw_resource_names: RawResourceNames,
    /// The pod webhook is called only for names with one of these prefixes, or in `resource_names`.
    pub resource_name_prefixes: Vec<String>,
    pub resource_names: BTreeSet<String>,
    pub ignored_resource_names: BTreeSet<String>,
    /// The webhook is asked about allocations of these drivers' devices.
    pub dra_drivers: BTreeSet<String>,
    pub exempt_namespaces: BTreeSet<String>,
    pub when_not_ready: WhenNotReady,
    pub route_to: RouteTo,
    pub lost_capacity_grace: Duration,
    pub starvation_after: Duration,
    pub repacks: bool,
    /// Whether nodes that hold claims are annotated against scale-down.
    pub protects_nodes: bool,
    /// The controller's own image, which placeholders run, and the Secrets that pull it.
    pub placeholder_image: String,
    pub image_pull_secrets: Vec<String>,
    /// How often the controller calls [`crate::Engine::replan`].
    pub replan_every: Duration,
    /// For how long after its month has ended a GPUUsage is kept.
    pub usage_retention: Duration,
    /// Empty: that of KubeVirt's own object.
    pub kubevirt_namespace: String,
    /// Where gpuclaim runs.
    pub own_namespace: String,
    /// Lets a test show that a device can be allocated twice without the drain. No setting reaches it.
    pub skips_drain: bool,
}

/// What happens to a pod or VM that asks for a GPU by resource name, with no claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RawResourceNames {
    #[default]
    Booked,
    Forbidden,
    Allowed,
}

/// What happens to a launcher whose claims are not yet attached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenNotReady {
    #[default]
    Gate,
    Deny,
}

/// Which scheduler chooses the node of a new GPU pod, with the controller as its extender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RouteTo {
    #[default]
    Gpuclaim,
    DefaultScheduler,
    /// The controller chooses, and pins the pod.
    None,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            enabled: true,
            raw_resource_names: RawResourceNames::default(),
            resource_name_prefixes: ["nvidia.com/", "amd.com/", "gpu.intel.com/"]
                .map(String::from)
                .into(),
            resource_names: BTreeSet::new(),
            ignored_resource_names: BTreeSet::new(),
            dra_drivers: ["gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"]
                .map(String::from)
                .into(),
            exempt_namespaces: ["kube-system", "gpu-operator", "nvidia-gpu-operator"]
                .map(String::from)
                .into(),
            when_not_ready: WhenNotReady::default(),
            route_to: RouteTo::default(),
            lost_capacity_grace: Duration::from_mins(5),
            starvation_after: Duration::from_mins(15),
            repacks: true,
            protects_nodes: true,
            placeholder_image: concat!("gpuclaim-controller:", env!("CARGO_PKG_VERSION")).into(),
            image_pull_secrets: Vec::new(),
            replan_every: Duration::from_mins(10),
            usage_retention: Duration::from_hours(400 * 24),
            kubevirt_namespace: String::new(),
            own_namespace: "gpuclaim-system".into(),
            skips_drain: false,
        }
    }
}

impl Rules {
    /// Whether a request for this resource name reaches the pod webhook.
    pub fn guards(&self, resource: &str) -> bool {
        let prefixed =
            self.resource_name_prefixes.iter().any(|prefix| resource.starts_with(prefix));
        (prefixed || self.resource_names.contains(resource))
            && !self.ignored_resource_names.contains(resource)
    }

    pub fn exempts(&self, namespace: &str) -> bool {
        self.exempt_namespaces.contains(namespace)
    }

    /// The object of the KubeVirt that runs. It is the oldest, so that nobody takes its place by making another.
    pub fn kubevirt<'a>(&self, all: impl Iterator<Item = &'a KubeVirt>) -> Option<&'a KubeVirt> {
        let home = &self.kubevirt_namespace;
        all.filter(|it| home.is_empty() || it.meta.namespace() == home.as_str())
            .min_by_key(|it| it.meta.created)
    }

    /// The only user whose launchers are believed, given all KubeVirt objects.
    pub fn kubevirt_controller<'a>(&self, all: impl Iterator<Item = &'a KubeVirt>) -> String {
        let home = match self.kubevirt_namespace.as_str() {
            "" => self.kubevirt(all).map_or("kubevirt", |it| it.meta.namespace()),
            home => home,
        };
        format!("system:serviceaccount:{home}:kubevirt-controller")
    }
}
