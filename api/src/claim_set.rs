//! GPUClaimSet: several claims of one shape, for the replicas of a service or the workers of a training run.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::formats;

/// How many claims are ordered, and how they are to lie.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Deserialize, Serialize)]
#[kube(
    crates(kube = "::kube_derive", kube_core = "::kube_core"),
    attr = "x_kube(crates(kube_core = \"::kube_core\"))",
    group = "gpu.cozystack.io",
    version = "v1alpha1",
    kind = "GPUClaimSet",
    doc = "Several GPUClaims of one shape, its members. A pod or VM with the annotation gpu.cozystack.io/claim-set takes any idle one.",
    namespaced,
    status = "GPUClaimSetStatus",
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas"),
    category = "gpu",
    derive = "PartialEq",
    annotation("helm.sh/resource-policy", "keep"),
    validation = Rule::new("size(self.metadata.name) <= 63")
        .message("a claim set's name is a label on its members: use at most 63 characters"),
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.template.className"),
    printcolumn(name = "Count", type_ = "integer", json_path = ".spec.template.count"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Held", type_ = "integer", json_path = ".status.held"),
    printcolumn(name = "In-Use", type_ = "integer", json_path = ".status.inUse"),
    printcolumn(name = "Booking", type_ = "string", json_path = ".spec.booking", priority = "1"),
    printcolumn(name = "Topology", type_ = "string", json_path = ".status.topologyValue", priority = "1"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Waiting\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("has(self.sameTopologyKey) ? has(oldSelf.sameTopologyKey) && self.sameTopologyKey == oldSelf.sameTopologyKey : !has(oldSelf.sameTopologyKey)")
        .message("sameTopologyKey cannot be added, changed or removed: create another claim set"),
    validation = Rule::new("!has(self.sameTopologyKey) || !has(self.spreadTopologyKey) || self.sameTopologyKey != self.spreadTopologyKey")
        .message("members cannot share one value of a label and spread over its values too: remove one key, or spread over a finer label, such as kubernetes.io/hostname")
)]
#[serde(rename_all = "camelCase")]
pub struct GPUClaimSetSpec {
    /// How many members. With fewer than before, idle members go first, and one in use goes when it is idle.
    #[schemars(range(min = 0, max = 1024))]
    #[serde(default = "one")]
    pub replicas: i32,

    /// The spec of each member. An edit is passed on to all of them.
    pub template: GPUClaimTemplate,

    /// AllOrNothing: no member is booked until all fit, and more replicas are one further such order. Each: every
    /// member queues on its own.
    #[serde(default)]
    pub booking: Booking,

    /// A node label, such as that of a rack. All members lie on nodes with one value of it. It cannot be changed.
    #[schemars(length(min = 1, max = 317))]
    #[x_kube(validation = formats::label_key())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub same_topology_key: Option<String>,

    /// A node label, such as kubernetes.io/hostname. Members are spread over its values as evenly as they fit.
    #[schemars(length(min = 1, max = 317))]
    #[x_kube(validation = formats::label_key())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread_topology_key: Option<String>,
}

fn one() -> i32 {
    1
}

impl Default for GPUClaimSetSpec {
    fn default() -> Self {
        Self {
            replicas: one(),
            template: GPUClaimTemplate::default(),
            booking: Booking::default(),
            same_topology_key: None,
            spread_topology_key: None,
        }
    }
}

/// A [`crate::GPUClaimSpec`] that is for no one VM.
#[derive(KubeSchema, Clone, Debug, PartialEq, Deserialize, Serialize)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("self.className == oldSelf.className")
        .message("className cannot be changed: create another claim set")
)]
#[serde(rename_all = "camelCase")]
pub struct GPUClaimTemplate {
    /// The GPUClass to order from; `kubectl get gpuclasses` lists them. It cannot be changed.
    #[schemars(length(min = 1, max = 63))]
    #[x_kube(validation = formats::class_name())]
    pub class_name: String,

    /// How many units each member has, all on one node. After a change, each member is resized on its own.
    #[schemars(range(min = 1, max = 1024))]
    #[serde(default = "one")]
    pub count: i32,

    /// From this time on, each member is Released as soon as it is idle. Write it as 2030-01-31T18:00:00Z.
    #[schemars(with = "Option<String>", length(max = 64))]
    #[x_kube(validation = formats::time())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,

    /// How long a member may stay idle before it is Released, such as 8h or 7d. It queues again when a new VM or
    /// pod finds no other.
    #[schemars(length(max = 40))]
    #[x_kube(validation = formats::duration())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_after_idle: Option<String>,

    /// A PriorityClass, whose value ranks the members in the queue.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = formats::priority_class_name())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,

    /// Labels that each member's node must have, beside those of its class.
    #[schemars(extend("maxProperties" = 32))]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,

    /// Taints that do not keep a member off a node, beside those that its class tolerates. They are added to the
    /// pods that use the set.
    #[schemars(length(max = 32))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<crate::Toleration>,

    /// Keep, or Lend: borrowers may use the units of idle members. Unset: the class's defaultWhenIdle, or else Keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when_idle: Option<crate::WhenIdle>,

    /// What becomes of the VMs and pods that run on members at expiresAt: Wait for them to end, or Stop them.
    /// Unset: Wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_expiry: Option<crate::OnExpiry>,
}

impl Default for GPUClaimTemplate {
    fn default() -> Self {
        Self {
            class_name: String::new(),
            count: one(),
            expires_at: None,
            release_after_idle: None,
            priority_class_name: None,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            when_idle: None,
            on_expiry: None,
        }
    }
}

/// Whether the members of a set wait for each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Booking {
    /// No member is booked until all fit.
    #[default]
    AllOrNothing,
    /// Every member queues on its own.
    Each,
}

/// What the members hold. Only the controller writes it.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUClaimSetStatus {
    /// How many members exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,

    /// How many members hold their units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<i32>,

    /// How many of those a pod or VM uses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_use: Option<i32>,

    /// The value of sameTopologyKey under which the members lie.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology_value: Option<String>,

    /// An AllOrNothing order whose members are being written. It is there for a moment only, so that a new leader
    /// can finish or undo it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,

    /// Ready is True while all replicas hold their units. Waiting is there while some wait, and says why and what
    /// would end the wait.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// The nodes that have been chosen for one order.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// When they were chosen.
    pub decided_at: Time,

    /// The node of each member, by the member's name.
    pub nodes: BTreeMap<String, String>,
}
