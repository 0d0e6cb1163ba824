//! GPUClaim: a tenant's order, and the booking that answers it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::formats;

/// What the tenant orders.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Deserialize, Serialize)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpu.cozystack.io",
    version = "v1alpha1",
    kind = "GPUClaim",
    doc = "A reservation of GPUs on one node. The units stay the tenant's while the VM or pod that uses them is stopped, until the claim is deleted.",
    namespaced,
    status = "GPUClaimStatus",
    category = "gpu",
    derive = "PartialEq",
    annotation("helm.sh/resource-policy", "keep"),
    selectable = ".status.nodeName",
    selectable = ".spec.className",
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.className"),
    printcolumn(name = "Count", type_ = "integer", json_path = ".spec.count"),
    printcolumn(name = "Held", type_ = "integer", json_path = ".status.heldCount", priority = "1"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"),
    printcolumn(name = "VMI", type_ = "string", json_path = ".status.attachedTo.vmi"),
    printcolumn(name = "Pod", type_ = "string", json_path = ".status.attachedTo.pod"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Waiting\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("self.className == oldSelf.className")
        .message("className cannot be changed: create another claim"),
    validation = Rule::new(
        "has(self.__for__) ? has(oldSelf.__for__) && self.__for__ == oldSelf.__for__ : !has(oldSelf.__for__)"
    )
    .message("for cannot be added, changed or removed: create another claim")
)]
#[serde(rename_all = "camelCase")]
pub struct GPUClaimSpec {
    /// The GPUClass to order from; `kubectl get gpuclasses` lists them. It cannot be changed.
    #[schemars(length(min = 1, max = 63))]
    #[x_kube(validation = formats::class_name())]
    pub class_name: String,

    /// How many units, all on one node. It may be changed: the claim keeps status.heldCount until the new count
    /// fits. It grows in place at any time, and moves or shrinks only while idle.
    #[schemars(range(min = 1, max = 1024))]
    #[serde(default = "one")]
    pub count: i32,

    /// Ties the claim to one VM, which then uses it with no annotation. It cannot be changed.
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub for_: Option<ClaimFor>,

    /// From this time on, the claim is Released as soon as it is idle. A later time queues it again. Write it as
    /// 2030-01-31T18:00:00Z.
    #[schemars(with = "Option<String>", length(max = 64))]
    #[x_kube(validation = formats::time())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,

    /// How long the claim may stay idle before it is Released, such as 8h or 7d. It queues again when a VM or
    /// pod names it. The class may set a default and a maximum.
    #[schemars(length(max = 40))]
    #[x_kube(validation = formats::duration())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_after_idle: Option<String>,

    /// A PriorityClass, whose value ranks the claim in the queue. It takes no other claim's units away. A budget's
    /// maxPriority may cap it. Unset: the cluster's default class, or else 0.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = formats::priority_class_name())]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,

    /// Labels that the claim's node must have, beside those of its class. An idle claim leaves a node that lacks
    /// them, once another has room.
    #[schemars(extend("maxProperties" = 32))]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,

    /// Taints that do not keep the claim off a node, beside those that its class tolerates. They are added to the
    /// pods that use it.
    #[schemars(length(max = 32))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<crate::Toleration>,

    /// Keep, or Lend: pods and VMs with the annotation gpu.cozystack.io/borrow may use the units while the claim is
    /// idle, and are stopped when its owner starts. Unset: the class's defaultWhenIdle, or else Keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when_idle: Option<crate::WhenIdle>,

    /// What becomes of a VM or pod that runs at expiresAt: Wait for it to end, or Stop it. Unset: Wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_expiry: Option<crate::OnExpiry>,
}

fn one() -> i32 {
    1
}

impl Default for GPUClaimSpec {
    fn default() -> Self {
        Self {
            class_name: String::new(),
            count: one(),
            for_: None,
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

/// The only workload that may use a claim.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct ClaimFor {
    /// A VirtualMachine in the claim's namespace. The GPUs that it asks for by resource name come from the
    /// claim. If it is running, the claim takes over its units with no restart.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = formats::vm_name())]
    pub virtual_machine: String,
}

/// What is booked for a claim. Only the controller writes it.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUClaimStatus {
    /// Pending (or absent): holds and costs nothing. Bound: held, idle. Attached: held, in use. Lost: its node
    /// failed; it counts against budgets and is first in line for free units. Released: holds and costs
    /// nothing, and is not queued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<ClaimPhase>,

    /// The units that the claim holds and is charged for.
    #[schemars(range(min = 0, max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_count: Option<i32>,

    /// Set while the idle claim offers its units: how many of them borrowers use.
    #[schemars(range(min = 0, max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lent_count: Option<i32>,

    /// Of a borrower's template claim: how many of its units idle claims have lent it.
    #[schemars(range(min = 0, max = 1024))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub borrowed_count: Option<i32>,

    /// The node that holds the units; for a Lost claim, the last one that did.
    #[schemars(length(max = 253))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,

    /// For a DRA class: the device of each unit, in order. A Lost claim shows those that it had.
    #[schemars(length(max = 32))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<crate::HeldDevice>,

    /// For a DRA class: the ResourceClaim to which those devices are allocated.
    #[schemars(length(max = 253))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_claim_name: Option<String>,

    /// Since when the units are on that node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_at: Option<Time>,

    /// Since when the booked claim has had no consumer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_since: Option<Time>,

    /// When a Released claim queued again. Its place in the queue goes by this, and not by its age.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeued_at: Option<Time>,

    /// When the idle claim was last moved to make room for another. That happens once an hour at most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repacked_at: Option<Time>,

    /// The node on which units are saved up for the claim, because it has waited longest and too long.
    #[schemars(length(max = 253))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earmarked_node: Option<String>,

    /// The VMI or pod that uses the claim now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attached_to: Option<AttachedTo>,

    /// What the last pod on the claim needed of its node. gpuclaim moves an idle claim of its own accord only to
    /// a node that meets this. It is empty until the first use. If it is absent, the claim stays where it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_use: Option<crate::LastUse>,

    /// Nodes that are avoided for a while, because the scheduler refused the consumer's pod there.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["nodeName".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected_nodes: Vec<RejectedNode>,

    /// Ready is True while the units are held. Waiting is there while the claim or its consumer waits, and
    /// says why and what would end the wait. Resizing is there while a new count waits, and Expiring shortly
    /// before the claim is Released. ResourcesHeld says whether an idle claim's placeholder holds its CPU and memory.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// Where a claim is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
pub enum ClaimPhase {
    /// Holds and costs nothing.
    #[default]
    Pending,
    /// Held, and idle.
    Bound,
    /// Held, and in use.
    Attached,
    /// Costs budget and holds nothing.
    Lost,
    /// Holds and costs nothing, and is not queued.
    Released,
}

impl ClaimPhase {
    /// Whether a claim in this phase holds units on a node.
    pub fn is_held(self) -> bool {
        matches!(self, Self::Bound | Self::Attached)
    }

    /// Whether a claim in this phase counts against budgets.
    pub fn is_charged(self) -> bool {
        self.is_held() || self == Self::Lost
    }
}

impl GPUClaim {
    /// The claim's phase. A claim with no status is Pending.
    pub fn phase(&self) -> ClaimPhase {
        self.status.as_ref().and_then(|status| status.phase).unwrap_or_default()
    }
}

/// The consumer of a claim, in the claim's namespace.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(
    crates(kube_core = "::kube_core"),
    validation = Rule::new("has(self.vmi) != has(self.pod)").message("set exactly one of vmi and pod")
)]
pub struct AttachedTo {
    /// The name of the VirtualMachineInstance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vmi: Option<String>,

    /// The name of the pod, when the consumer is no VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,

    /// The consumer's UID, which tells it from earlier ones of the same name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
}

/// A node that a claim avoids for a while.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RejectedNode {
    /// The node.
    pub node_name: String,

    /// What the scheduler said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,

    /// When the node is tried again, unless it changes before.
    pub until: Time,
}
