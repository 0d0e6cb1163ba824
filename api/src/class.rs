//! GPUClass: what can be ordered.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::formats;

/// One kind of GPU, and the nodes on which it may be booked.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[kube(
    crates(kube = "::kube_derive", kube_core = "::kube_core"),
    attr = "x_kube(crates(kube_core = \"::kube_core\"))",
    group = "gpu.cozystack.io",
    version = "v1alpha1",
    kind = "GPUClass",
    doc = "A kind of GPU that tenants can order with a GPUClaim, as a StorageClass is for disks.",
    status = "GPUClassStatus",
    category = "gpu",
    derive = "PartialEq",
    annotation("helm.sh/resource-policy", "keep"),
    validation = Rule::new("size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')")
        .message("a class's name is part of budget keys: use at most 63 characters and no dots"),
    validation = Rule::new("self.metadata.name != 'total'")
        .message("'total' is the budget key for all classes together: choose another name"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"),
    printcolumn(name = "Model", type_ = "string", json_path = ".spec.model"),
    printcolumn(name = "Profile", type_ = "string", json_path = ".spec.profile"),
    printcolumn(name = "Free", type_ = "integer", json_path = ".status.free"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("has(self.profile) == (self.mode == 'vgpu')")
        .message("set profile when mode is vgpu, and leave it out otherwise"),
    validation = Rule::new("!has(self.virtualGPUOptions) || self.mode == 'vgpu'")
        .message("set virtualGPUOptions only when mode is vgpu"),
    validation = Rule::new("!has(self.source.dra) || !has(self.maxCount) || self.maxCount <= 32")
        .message("a ResourceClaim holds 32 devices at most: lower maxCount, or leave it out"),
    validation = Rule::new("self.mode == oldSelf.mode").message("mode cannot be changed: create another class")
)]
#[serde(rename_all = "camelCase")]
pub struct GPUClassSpec {
    /// A name for people to read.
    #[schemars(length(max = 256))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub display_name: Option<String>,

    /// Who makes the GPU, such as NVIDIA.
    #[schemars(length(min = 1, max = 63))]
    pub vendor: String,

    /// The GPU's model, such as H100.
    #[schemars(length(min = 1, max = 63))]
    pub model: String,

    /// What a unit is: a whole GPU (passthrough) or a slice of one (vgpu). It cannot be changed.
    pub mode: Mode,

    /// The vGPU profile, such as L40S-24Q. Set exactly when mode is vgpu.
    #[schemars(length(min = 1, max = 253))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,

    /// KubeVirt's options for each vGPU that a VM gets from this class. Unset: KubeVirt gives the first one a
    /// display, which compute profiles do not support.
    #[serde(rename = "virtualGPUOptions", skip_serializing_if = "Option::is_none")]
    pub virtual_gpu_options: Option<VirtualGPUOptions>,

    /// The memory of one unit, such as 80Gi. For information only.
    #[schemars(extend("maxLength" = 64, "minimum" = 0))]
    #[x_kube(validation = formats::memory())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Quantity>,

    /// The most units of this class for one VM or pod. Unset: 1 for vgpu, 32 for DRA, else 1024.
    #[schemars(range(min = 1, max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_count: Option<i32>,

    /// What an idle claim does when its node is cordoned: Move to a node with room, or Stay and wait.
    #[serde(default)]
    pub on_cordon: OnCordon,

    /// The labels that a node must have to serve this class. Empty selects all nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,

    /// The taints that do not keep this class off a node. They are added to the pods of its consumers.
    #[schemars(length(max = 32))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,

    /// How nodes offer the units.
    pub source: ClassSource,

    /// The releaseAfterIdle of claims that set none, such as 8h or 7d.
    #[schemars(length(max = 40))]
    #[x_kube(validation = formats::duration())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_release_after_idle: Option<String>,

    /// The longest releaseAfterIdle for claims of this class, such as 30d. It also applies to claims that set
    /// none, and to those made before it.
    #[schemars(length(max = 40))]
    #[x_kube(validation = formats::duration())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_release_after_idle: Option<String>,

    /// The whenIdle of claims that set none: Keep or Lend. Unset: Keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_when_idle: Option<crate::WhenIdle>,

    /// The most time that a borrower, or a workload on a claim with onExpiry Stop, gets to shut down, such as 2m.
    /// Unset: 30s.
    #[schemars(length(max = 40))]
    #[x_kube(validation = formats::duration())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reclaim_grace: Option<String>,

    /// Backs each idle claim with a pod that holds its GPUs, CPU and memory where schedulers and autoscalers see
    /// them, and each waiting claim with one that makes an autoscaler add a node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<crate::Placeholder>,
}

/// As in a `gpus` entry of a KubeVirt VM.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct VirtualGPUOptions {
    /// The vGPU's display.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub display: Option<VirtualGPUDisplay>,
}

/// The display of a vGPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct VirtualGPUDisplay {
    /// Whether the vGPU has a display. Unset: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,

    /// The framebuffer that shows the boot until the guest's driver has loaded.
    #[serde(rename = "ramFB", skip_serializing_if = "Option::is_none")]
    pub ram_fb: Option<FeatureState>,
}

/// A feature of KubeVirt that can be switched off.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct FeatureState {
    /// Whether it is on. Unset: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
}

/// What one unit of a class is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// A whole GPU.
    #[default]
    Passthrough,
    /// A slice of a GPU.
    Vgpu,
}

/// What an idle claim does when its node is cordoned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum OnCordon {
    /// It moves to a node with room, if there is one.
    #[default]
    Move,
    /// It waits for its node, however long that is down.
    Stay,
}

/// How nodes offer the units of a class. Exactly one field is set.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("has(self.devicePlugin) != has(self.dra)")
        .message("set source.devicePlugin.resourceName or source.dra, and not both")
)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ClassSource {
    /// The units are an extended resource that a device plugin offers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_plugin: Option<DevicePluginSource>,

    /// The units are devices that a DRA driver publishes. A claim keeps the very same ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dra: Option<crate::DraSource>,
}

impl ClassSource {
    /// Units that a device plugin offers under this resource name.
    pub fn device_plugin(resource_name: impl Into<String>) -> Self {
        Self {
            device_plugin: Some(DevicePluginSource { resource_name: resource_name.into() }),
            dra: None,
        }
    }

    /// Units that a DRA driver publishes.
    pub fn dra(source: crate::DraSource) -> Self {
        Self { device_plugin: None, dra: Some(source) }
    }
}

/// An extended resource that a device plugin offers.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("!self.resourceName.startsWith('gpu.cozystack.io/')")
        .message("names under gpu.cozystack.io/ are budget keys: use the name that the node's allocatable shows")
)]
#[serde(rename_all = "camelCase")]
pub struct DevicePluginSource {
    /// The name in a node's allocatable, as domain/name: nvidia.com/GH100_H100_SXM5_80GB, for example.
    #[schemars(length(max = 317))]
    #[x_kube(validation = formats::resource_name())]
    pub resource_name: String,
}

/// A toleration, as on a pod, and checked as strictly: a bad one would make every consumer's pod invalid.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("(has(self.key) && self.key != '') || (has(self.operator) && self.operator == 'Exists')")
        .message("set key, or set operator to Exists to tolerate every taint"),
    validation = Rule::new("!has(self.operator) || self.operator != 'Exists' || !has(self.value) || self.value == ''")
        .message("leave value out when operator is Exists"),
    validation = Rule::new("!has(self.tolerationSeconds) || (has(self.effect) && self.effect == 'NoExecute')")
        .message("set tolerationSeconds only with the effect NoExecute")
)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    /// The taint's key. Empty, with the operator Exists, matches all taints.
    #[schemars(length(max = 317))]
    #[x_kube(validation = formats::taint_key())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,

    /// Equal (the default) compares the value; Exists accepts any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<TolerationOperator>,

    /// The taint's value.
    #[schemars(length(max = 63))]
    #[x_kube(validation = formats::taint_value())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,

    /// The taint's effect: NoSchedule, PreferNoSchedule or NoExecute. Unset matches all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effect: Option<TaintEffect>,

    /// How long a pod stays on a node after a NoExecute taint appears. Unset: for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

/// How a toleration compares a taint's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum TolerationOperator {
    /// The values are equal.
    Equal,
    /// Any value will do.
    Exists,
}

/// What a taint does to pods that do not tolerate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum TaintEffect {
    /// They are not scheduled there.
    NoSchedule,
    /// They go elsewhere if they can.
    PreferNoSchedule,
    /// They are not scheduled there, and are evicted.
    NoExecute,
}

/// How much of a class can be ordered. Every user can read this, so it names no node.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUClassStatus {
    /// The free units on all eligible nodes together. Absent until computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free: Option<i64>,

    /// The most free units on one node: the largest claim that would bind now. Absent until computed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_free_per_node: Option<i64>,

    /// Who waits for units of the class, some seconds ago. Absent while nobody does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<crate::Queue>,

    /// LostCapacity, ResourceNameConflict, ResourceNameNotPermitted and Unguarded. True means trouble.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
