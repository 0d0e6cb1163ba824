//! OpenKruise's `PersistentPodState`, which gpuclaim can serve on clusters that do not run Kruise.
//!
//! Its definition is not among [`crate::crds`], as it is installed only on request.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube_core::CustomResourceExt;
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// On a workload: `"true"` asks for a state to be generated from the three annotations below.
pub const GENERATE_ANNOTATION: &str = "kruise.io/auto-generate-persistent-pod-state";
/// On a workload: node label keys, separated by commas, whose values a pod must find again.
pub const REQUIRED_ANNOTATION: &str = "kruise.io/required-persistent-topology";
/// On a workload: node label keys, separated by commas, whose values a pod should find again.
pub const PREFERRED_ANNOTATION: &str = "kruise.io/preferred-persistent-topology";
/// On a workload: keys of pod annotations to record, separated by commas.
pub const POD_ANNOTATIONS_ANNOTATION: &str = "kruise.io/persistent-pod-annotations";
/// On a pod: the name of the state that sent it back.
pub const INJECTED_ANNOTATION: &str = "kruise.io/injected-persistent-pod-state";

/// The most entries in any list of a state's spec.
pub const MAX_LIST_LENGTH: usize = 64;

/// The kind's definition. Its label tells it from the one that OpenKruise installs.
pub fn crd() -> CustomResourceDefinition {
    let mut crd = PersistentPodState::crd();
    let entry = |key: &str, value: &str| Some([(key.into(), value.into())].into());
    crd.metadata.labels = entry("app.kubernetes.io/part-of", "gpuclaim");
    crd.metadata.annotations = entry("helm.sh/resource-policy", "keep");
    crd
}

/// Sends the recreated pods of one workload back to the node or zone where they ran.
#[derive(
    CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize,
)]
#[kube(
    group = "apps.kruise.io",
    version = "v1alpha1",
    kind = "PersistentPodState",
    namespaced,
    status = "PersistentPodStateStatus",
    derive = "PartialEq",
    doc = "PersistentPodState sends the recreated pods of one workload back to the node or zone where they ran.",
    printcolumn(name = "Kind", type_ = "string", json_path = ".spec.targetRef.kind"),
    printcolumn(name = "Target", type_ = "string", json_path = ".spec.targetRef.name"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    crates(kube_core = "::kube_core")
)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new(
        "has(self.requiredPersistentTopology) || \
         (has(self.preferredPersistentTopology) && size(self.preferredPersistentTopology) > 0)"
    )
    .message("set requiredPersistentTopology, preferredPersistentTopology or both")
)]
#[serde(rename_all = "camelCase")]
pub struct PersistentPodStateSpec {
    /// The workload, in this namespace. A workload has one state at most. Immutable, but for the version.
    pub target_ref: TargetRef,
    /// Node labels whose recorded values go into a recreated pod's nodeSelector.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required_persistent_topology: Option<Topology>,
    /// Each item becomes one term of a recreated pod's preferred node affinity.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LIST_LENGTH))]
    pub preferred_persistent_topology: Vec<PreferredTopology>,
    /// Pod annotations to copy into the records, for other programs to read. They are not put back on pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LIST_LENGTH))]
    pub persistent_pod_annotations: Vec<PodAnnotation>,
    /// When a record is dropped: once its pod is scaled away (WhenScaled, the default), or only with the
    /// workload (WhenDeleted).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persistent_pod_state_retention_policy: Option<RetentionPolicy>,
}

/// A workload.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new(
        "self.kind == oldSelf.kind && self.name == oldSelf.name && \
         self.apiVersion.split('/')[0] == oldSelf.apiVersion.split('/')[0]"
    )
    .message("targetRef is immutable: create another PersistentPodState for another workload")
)]
#[serde(rename_all = "camelCase")]
pub struct TargetRef {
    /// Its group and version, such as apps/v1. The version is ignored.
    #[schemars(length(min = 1, max = 317))]
    pub api_version: String,
    /// StatefulSet, VirtualMachine, or a kind in the setting persistentPodState.workloads.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// Its name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// A set of node labels.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Topology {
    /// Their keys, such as kubernetes.io/hostname or topology.kubernetes.io/zone.
    #[schemars(length(max = MAX_LIST_LENGTH))]
    pub node_topology_keys: Vec<String>,
}

/// One preference of a recreated pod.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PreferredTopology {
    /// Its weight for the scheduler, from 1 to 100.
    #[schemars(range(min = 1, max = 100))]
    pub weight: i32,
    /// The labels that a preferred node shares, all of them, with the recorded one.
    pub preference: Topology,
}

/// A pod annotation to record.
#[derive(JsonSchema, Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PodAnnotation {
    /// Its key.
    pub key: String,
}

/// When a record is dropped.
#[derive(JsonSchema, Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum RetentionPolicy {
    /// Once its pod is scaled away.
    #[default]
    WhenScaled,
    /// Only with the workload.
    WhenDeleted,
}

/// Where the workload's pods last ran.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PersistentPodStateStatus {
    /// The generation of the spec that the records follow.
    pub observed_generation: i64,
    /// One record for each pod that has been Ready, by the pod's name; for a VirtualMachine, by its own name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pod_states: BTreeMap<String, PodState>,
}

/// Where one pod last ran.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodState {
    /// The node.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node_name: String,
    /// That node's values for the required and preferred keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_topology_labels: BTreeMap<String, String>,
    /// The pod's values for the keys in persistentPodAnnotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl PersistentPodStateSpec {
    /// The keys of the node labels that a recreated pod must find again.
    pub fn required_keys(&self) -> &[String] {
        self.required_persistent_topology
            .as_ref()
            .map_or(&[], |topology| &topology.node_topology_keys)
    }
}

impl PersistentPodState {
    /// The record under a pod's name.
    pub fn record(&self, name: &str) -> Option<&PodState> {
        self.status.as_ref()?.pod_states.get(name)
    }
}
