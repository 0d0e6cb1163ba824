//! GPUNode: one node's inventory and health.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A GPUNode has no spec.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpu.cozystack.io",
    version = "v1alpha1",
    kind = "GPUNode",
    doc = "The GPUs of the Node with the same name, as the agent on that node sees them.",
    no_spec,
    status = "GPUNodeStatus",
    category = "gpu",
    derive = "PartialEq",
    annotation("helm.sh/resource-policy", "keep"),
    printcolumn(name = "Resources", type_ = "string", json_path = ".status.resourceNames"),
    printcolumn(
        name = "Lost Capacity",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"LostCapacity\")].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct GPUNodeSpec {}

/// What the node has. The agent writes the inventory, and the controller the rest.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUNodeStatus {
    /// The resource names under which kubelet offers this node's GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resource_names: Vec<String>,

    /// The GPUs and their virtual functions.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["pciAddress".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<Device>,

    /// The DRA devices that claims hold or are about to, and those that conflict with them. The webhook refuses to
    /// let anyone else allocate these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reserved: Vec<crate::ReservedDevice>,

    /// LostCapacity and ResourceNameConflict. True means trouble.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// One PCI function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    /// Its address, such as 0000:3b:00.0. The domain may have more than four digits.
    #[schemars(regex(pattern = r"^[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]$"))]
    pub pci_address: String,

    /// Who makes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vendor: Option<String>,

    /// Its name in the PCI ID database.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,

    /// A whole card, the parent of virtual functions (pf), or one of those (vf).
    pub function: DeviceFunction,

    /// How many virtual functions a pf has.
    #[schemars(range(min = 0))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vfs: Option<i32>,

    /// The vGPU profile that it carries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,

    /// The resource name under which kubelet offers it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_name: Option<String>,

    /// Whether it can be given to a workload. If not, see problem.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healthy: Option<bool>,

    /// How many units it serves. Unset: 1 if healthy, else 0.
    #[schemars(range(min = 0))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocatable: Option<i32>,

    /// The pod that has it now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_by: Option<DeviceUser>,

    /// The kernel driver bound to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,

    /// Its NUMA node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<i32>,

    /// Its IOMMU group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iommu_group: Option<i32>,

    /// What is wrong with it, in plain words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// The role of a PCI function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeviceFunction {
    /// The parent of SR-IOV virtual functions.
    Pf,
    /// An SR-IOV virtual function.
    Vf,
    /// A card with no virtual functions.
    #[default]
    Whole,
}

/// The pod that has a device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct DeviceUser {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
}
