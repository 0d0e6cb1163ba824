//! What an idle claim remembers of the pod that used it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, Toleration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the last pod on a claim needed of its node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastUse {
    /// The VirtualMachineInstance that the pod ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vmi: Option<String>,

    /// The pod, when it ran no VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,

    /// A digest of the VirtualMachine's settings from which KubeVirt derives a pod's needs, such as the CPU
    /// model and the instancetype. While the VM has other settings, its needs are unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_digest: Option<String>,

    /// The pod's node selector.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,

    /// The pod's required node affinity, without gpuclaim's pin.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_selector_terms: Vec<NodeSelectorTerm>,

    /// The pod's tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,

    /// The names of the pod's PersistentVolumeClaims.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volume_claims: Vec<String>,

    /// What the pod asked for beside GPUs, as quantities.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, String>,

    /// Why this is not all that the pod needed: PodNotSeen, TooLarge, or the field of the pod that is not
    /// recorded, such as podAffinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unrecorded: Option<String>,
}
