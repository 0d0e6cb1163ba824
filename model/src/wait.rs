//! The reason and the message for each thing that a claim or workload can wait for.

use std::collections::BTreeMap;

use gpuclaim_api::conditions::{WAITING, WaitReason};
use gpuclaim_api::names::VGPU_ENTITLEMENT_LABEL;

use crate::ledger::{Consumer, Fault, Shortfall};
use crate::objects::{Card, Claim, ClaimSet, Condition, Name};
use crate::policy::{Immovable, Unorderable, Unusable};
use crate::schedule::{Blocked, Domain, Lack, MOST_RULES, Misfit};
use crate::words::{capital, listed, units};

pub(crate) const MIXED_GROUP: &str = "The pods of this group differ in its size or in their GPUs, so it is no gang. GPUs are booked pod by pod, and some pods may run while others wait";

/// Why something waits. The message names the cause and what would end it, and no number that changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    pub reason: WaitReason,
    pub message: String,
    /// The nearest miss, if all that is wrong is that no node fits.
    pub misfit: Option<Misfit>,
    pub earmark: Option<Name>,
}

impl Wait {
    pub fn new(reason: WaitReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), misfit: None, earmark: None }
    }

    pub fn unusable(claim: &Claim, obstacle: Unusable<'_>) -> Self {
        let (reason, text) = match obstacle {
            Unusable::Template => (
                WaitReason::ClaimMissing,
                "is a template claim, made for one workload. Name a claim of your own, or use a claimTemplate"
                    .into(),
            ),
            Unusable::Deleting => {
                (WaitReason::ClaimMissing, "is being deleted. Create it anew".into())
            }
            Unusable::Expired => (
                WaitReason::ClaimMissing,
                format!(
                    "has expired. Extend its expiresAt, as with `kubectl gpu extend {} --by 1d`", claim.operand() ),
            ),
            Unusable::ForAnotherVm(vm) => {
                (WaitReason::InUse, format!("is for VirtualMachine {vm} alone. Name another claim"))
            }
            Unusable::InUse(other) => (
                WaitReason::InUse,
                format!("is in use by {other}. This ends when that has stopped"),
            ),
        };
        Self::new(reason, format!("GPUClaim {} {text}", claim.name()))
    }

    /// For an idle claim on a cordoned node. The obstacle is that of `claim`, which may be another of its group.
    pub fn immovable(node: &str, claim: &Name, obstacle: Immovable<'_>) -> Self {
        let why = match obstacle {
            Immovable::StaleView => "gpuclaim's view of the cluster is out of date".into(),
            Immovable::Lent => format!("{claim} lends its units, and borrowers run there"),
            Immovable::NoLastUse => format!("{claim} has no record of what its last pod needed"),
            Immovable::UnknownVm(vm) => format!(
                "VirtualMachine {vm} was not the last to run on {claim}, or had other settings then"
            ),
            Immovable::Unrecorded(what) => {
                format!("not all that the last pod on {claim} needed is recorded ({what})")
            }
            Immovable::UnknownVolume(volume) => {
                format!("it is not known which nodes reach PersistentVolumeClaim {volume}")
            }
            Immovable::Companion(other) => {
                format!("{other}, which is used together with {claim}, cannot move now")
            }
        };
        let message = format!(
            "Node {node} is cordoned, and the claim stays there because {why}. This ends when the node is uncordoned; a start moves the claim if another node suits it"
        );
        Self::new(WaitReason::Cordoned, message)
    }

    /// What another object's condition says, as the reason of one that depends on it.
    pub fn passed_on(what: &str, told: &Condition) -> Option<Self> {
        let reason = WaitReason::ALL.iter().find(|it| told.reason == it.as_str())?;
        Some(Self::new(*reason, format!("{what} waits. {}", told.message)))
    }

    pub fn of_claim_set(set: &ClaimSet) -> Option<Self> {
        Self::passed_on(&format!("GPUClaimSet {}", set.name()), set.status.conditions.get(WAITING)?)
    }

    pub fn no_claim_set(name: &Name) -> Self {
        Self::new(
            WaitReason::ClaimMissing,
            format!("There is no GPUClaimSet {name:.253} in this namespace. Create it"),
        )
    }

    /// Why a workload that names the set gets nothing from it.
    pub fn unusable_set(set: &ClaimSet, is_expired: bool) -> Option<Self> {
        let name = set.name();
        let text = if set.is_for_gang() {
            "was made for one gang. Name a claim set of your own".into()
        } else if set.meta.is_deleting {
            "is being deleted. Create it anew".into()
        } else {
            is_expired.then(|| format!("has expired. Extend its template's expiresAt, as with `kubectl gpu extend set/{name} --by 1d`"))?
        };
        Some(Self::new(WaitReason::ClaimMissing, format!("GPUClaimSet {name} {text}")))
    }

    pub fn add_advice_beyond_set(&mut self, consumer: &Consumer<'_>) {
        let lacks_units = matches!(self.reason, WaitReason::Capacity | WaitReason::Budget);
        let Some(name) = consumer.claim_set.filter(|_| lacks_units) else { return };
        self.message = format!(
            "GPUClaimSet {name} has no idle member for it, so it queues like any other order. {}",
            self.message
        );
        let owner = consumer.waiting.and_then(|pod| pod.controller.as_ref());
        if owner.is_some_and(|owner| owner.kind == "ReplicaSet") {
            self.message += ". For a rolling update, give the Deployment maxSurge: 0 and maxUnavailable: 1, or give the set one member more than the Deployment has replicas";
        }
    }

    pub fn unselected(node: &Name) -> Self {
        let message = format!(
            "Node {node} does not match the claim's nodeSelector. The claim keeps its units there until a node that does has room for it and for its last pod"
        );
        Self::new(WaitReason::NodeAffinity, message)
    }

    /// For a start on a claim within the grace for one of its DRA devices.
    pub fn faulty_device(claim: &Claim, card: &Card, fault: Fault) -> Self {
        let message = format!(
            "{}. This ends when that has passed, or when lostCapacityGrace is over and the claim has got another device",
            device_fault(claim, card, fault)
        );
        Self::new(WaitReason::DevicesUnavailable, message)
    }

    pub fn reclaiming(node: &Name, is_held_up: bool) -> Self {
        let end = match is_held_up {
            true => {
                "But the API server refuses or fails writes to a borrower. An administrator can find the cause in the events WriteRefused"
            }
            false => "This ends when they have ended, within the class's reclaimGrace",
        };
        let message =
            format!("Borrowers on {node} are being stopped, to give the units back. {end}");
        Self::new(WaitReason::Reclaiming, message)
    }

    pub fn placeholder_ending(node: &Name) -> Self {
        let message = format!(
            "The placeholder that held the claim's resources is being stopped. This ends when the kubelet of {node} has confirmed that"
        );
        Self::new(WaitReason::PlaceholderEnding, message)
    }

    pub fn turned_down() -> Self {
        let message = "The scheduler finds no node for the pod, for a reason other than GPUs. The pod's condition PodScheduled says why";
        Self::new(WaitReason::NodeRejected, message)
    }

    pub fn scheduler_down() -> Self {
        let message = "The pod is assigned to the scheduler gpuclaim, which is not running. Wait until it runs again, or recreate the pod: a new pod is placed without that scheduler";
        Self::new(WaitReason::SchedulerDown, message)
    }

    pub fn short_of(node: &Name, resource: &Name) -> Self {
        let message = format!(
            "The GPUs are held on {node}, which is short of {resource}. This ends when other pods leave that node or the scheduler preempts them"
        );
        Self::new(WaitReason::NodeResources, message)
    }
}

impl From<Unorderable> for Wait {
    fn from(obstacle: Unorderable) -> Self {
        let (reason, message) = match obstacle {
            Unorderable::ClassDeleted(class) => (
                WaitReason::ClassDeleted,
                format!("GPUClass {class} is being deleted. Order another class"),
            ),
            Unorderable::Disabled => (
                WaitReason::BookingDisabled,
                "Booking is switched off. This ends when an administrator sets gpuclaim's `enabled` to true".into(),
            ),
            Unorderable::NotEntitled { namespace, class } => (
                WaitReason::NotEntitled,
                format!("Class {class} is a vGPU class, and namespace {namespace} is not entitled to those. Ask an administrator to label the namespace {VGPU_ENTITLEMENT_LABEL}=true"),
            ),
            Unorderable::AboveMaxCount { class, most, asked } => (
                WaitReason::Capacity,
                format!("One VM or pod may have at most {} (the class's maxCount), not {asked}. Ask for fewer", units(most, &class)),
            ),
        };
        Self::new(reason, message)
    }
}

impl From<Blocked> for Wait {
    fn from(blocked: Blocked) -> Self {
        let (reason, message) = match blocked {
            Blocked::NothingLent => (
WaitReason::Capacity,
"No lent units suit it, and free ones are left to a claim of a higher priority that has waited long. This ends when that is served, or an idle claim lends".into(),
),
Blocked::ClassNotFound(class) => (
                WaitReason::ClassNotFound,
                format!(
                    "There is no GPUClass {class}. Choose one from `kubectl get gpuclasses`, or ask an administrator to create it"
                ),
            ),
            Blocked::Order(obstacle) => return obstacle.into(),
            Blocked::Unallocatable(why) => (WaitReason::DevicesUnavailable, why),
            Blocked::Budget(Shortfall::Unreadable(why)) => {
                (WaitReason::BudgetsUnavailable, capital(why))
            }
            Blocked::Budget(Shortfall::Exceeded { budget, limit, most, asked, .. }) => (
                WaitReason::Budget,
                format!(
                    "{} allows {most} of {limit}, and has no room for {asked} more. {}",
                    capital(budget),
                    budget_advice(asked, most)
                ),
            ),
            Blocked::StaysOnCordon { class, node } => (
                WaitReason::Cordoned,
                format!(
                    "Node {node} is cordoned, and claims of class {class} stay where they are. This ends when the node is uncordoned"
                ),
            ),
            Blocked::NoNode { nearest, asked, cordoned, follows_last_use, within } => {
                let asked = units_of_classes(&asked);
                let mut wait = match cordoned {
                    Some(node) => Self::new(
                        WaitReason::Cordoned,
                        format!(
                            "Node {node} is cordoned, and no other node can take {asked}. This ends when it is uncordoned or another has room"
                        ),
                    ),
                    None => no_node(&asked, &nearest),
                };
                if follows_last_use {
                    wait.message += ". It can move only to a node where its last pod could run: see status.lastUse";
                }
                wait.message += &topology_note(within);
                return Self { misfit: Some(nearest), ..wait };
            }
            Blocked::NoRoomForOrder { lack, members, held, each, has_load, apart_by, within } => {
                // What can never fit is told of the whole set, and what may of the members that wait.
                let (members, more) = match lack {
                    Lack::Nodes(_) => (members + held, ""),
                    _ => (members, if held > 0 { "more " } else { "" }),
                };
                let count = if members == 1 {
                    format!("1 {more}member")
                } else {
                    format!("{members} {more}members")
                };
                let load = if has_load { ", each with the CPU and memory of its pod" } else { "" };
                let apart = apart_by
                    .map(|key| format!(", and no two under one value of {key}"))
                    .unwrap_or_default();
                let asked = format!(
                    "It needs room for {count} of {}{load}{apart}",
                    units_of_classes(&each)
                );
                let message = match lack {
                    Lack::Room => format!(
                        "{asked}, and the nodes have less. This ends when other claims or pods give units back, or nodes join"
                    ),
                    Lack::OpenNodes => format!(
                        "{asked}, and too many of the nodes that it can use are down, cordoned or tainted. This ends when they are back in service, or when its tolerations allow their taints"
                    ),
                    Lack::Nodes(most) => format!(
                        "{asked}, and the nodes that it can use could never hold more than {}. Waiting for others does not help: ask for fewer, or add nodes",
                        most + held
                    ),
                } + &topology_note(within);
                return Self {
                    misfit: (lack == Lack::Room).then_some(Misfit::Units),
                    ..Self::new(WaitReason::Capacity, message)
                };
            }
            Blocked::NoRoomInPlace { node, consumer } => (
                WaitReason::Capacity,
                format!(
                    "Node {node}, where {consumer} runs, reports too few healthy units to book its GPUs. This ends when the node reports enough"
                ),
            ),
            Blocked::NoRoomOutsideClasses(gpus) => {
                let message = format!(
                    "The pod can run only on nodes outside every GPUClass. None of them is schedulable and has room for the pod and {}. This ends when other pods leave one of them",
                    listed(gpus.iter().map(|(name, units)| format!("{units} of {name}")))
                );
                // As far as can be told. Repacking and earmarks are for classes, and need a nearer miss.
                return Self {
                    misfit: Some(Misfit::Closed),
                    ..Self::new(WaitReason::Capacity, message)
                };
            }
        };
        Self::new(reason, message)
    }
}

pub(crate) fn budget_advice(asked: u64, limit: u64) -> &'static str {
    if asked > limit {
        "Order fewer, or ask for a higher limit"
    } else {
        "Delete a claim under it, or ask for a higher limit"
    }
}

pub(crate) fn device_fault(claim: &Claim, card: &Card, fault: Fault) -> String {
    let what = match fault {
        Fault::Missing => "is no longer published by its driver",
        Fault::Tainted => "is tainted",
        Fault::Overlap => "is allocated to somebody else's ResourceClaim too",
        Fault::Renamed => "has been renamed by its driver",
    };
    format!("Device {} of GPUClaim {} {what}", card.device, claim.name())
}

pub(crate) fn topology_note(within: Option<Domain>) -> String {
    match within {
        Some((key, Some(value))) => format!(
            ". Only nodes with {key}={value} count, where the claim set's other members are"
        ),
        Some((key, None)) => format!(
            ". Only nodes with the label {key} count, and all members must share one value of it"
        ),
        None => String::new(),
    }
}

pub(crate) fn units_of_classes(by_class: &BTreeMap<Name, u64>) -> String {
    listed(by_class.iter().map(|(class, count)| units(*count, class)))
}

fn no_node(asked: &str, misfit: &Misfit) -> Wait {
    let (reason, message) = match misfit {
        Misfit::TooManyRules => (
            WaitReason::NodeAffinity,
            format!(
                "The workload has more than {MOST_RULES} node selectors, affinity values and volumes together, so no node is searched for {asked}. Use fewer, such as one label for all the nodes that it may use"
            ),
        ),
        Misfit::TooSmall(0) => (
            WaitReason::Capacity,
            format!(
                "It needs {asked}, but the nodes that it can use have no healthy units. This ends when their device plugin or DRA driver reports healthy units, or a node joins"
            ),
        ),
        Misfit::TooSmall(served) => (
            WaitReason::Capacity,
            format!(
                "It needs {asked} on one node, and the largest node that it can use serves {served}. Waiting for others does not help: ask for fewer, or add a node that serves enough"
            ),
        ),
        Misfit::NoPartition(sizes) => (
            WaitReason::Capacity,
            format!(
                "It needs {asked}, but the Fabric Manager's partitions have {} cards, and a claim's cards must be exactly one partition. Waiting does not help: ask for such a count",
                listed(sizes)
            ),
        ),
        Misfit::Unselected => (
            WaitReason::Capacity,
            format!(
                "No node offers {asked}, and what one VM or pod uses cannot be split over nodes. This ends when such a node joins"
            ),
        ),
        Misfit::Affinity => (
            WaitReason::NodeAffinity,
            format!(
                "Every node that offers {asked} is ruled out by a node selector, required affinity, a volume or the tenant's SchedulingClass. Change those on the workload or its claim, or add a node that matches"
            ),
        ),
        Misfit::Closed => (
            WaitReason::Capacity,
            format!(
                "Every node that could hold {asked} is down, cordoned, tainted or selected by two classes. This ends when one is back in service, or when the claim's spec.tolerations allow its taint"
            ),
        ),
        Misfit::Units => (
            WaitReason::Capacity,
            format!(
                "No node has {asked} free. This ends when other claims or pods give units back, or a node joins"
            ),
        ),
        Misfit::Earmarked => (
            WaitReason::Capacity,
            format!(
                "The only node with {asked} free is earmarked for an order that has waited longer, or for a Lost claim. This ends when that is served, or units come free elsewhere"
            ),
        ),
        Misfit::Rejected => (
            WaitReason::NodeRejected,
            format!(
                "The scheduler refused this workload on every node that has {asked} free. Each is tried again after ten minutes, or when it changes"
            ),
        ),
        Misfit::Resource(name) => (
            WaitReason::NodeResources,
            format!(
                "The nodes that have {asked} free are short of {name}. Ask for less, or wait until other pods leave one"
            ),
        ),
    };
    Wait::new(reason, message)
}
