//! GPUClaim, and the names by which it refers to its consumer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpuclaim_api::conditions::{EXPIRED, READY, RESIZING, WAITING, WaitReason};
use gpuclaim_api::names::{CLAIM_FINALIZER, GANG_LABEL, TEMPLATE_CLAIM_LABEL};
use gpuclaim_api::{ClaimPhase, OnExpiry, WhenIdle};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::meta::Wire;
use super::name::fitted;
use super::{
    Card, Conditions, Key, Kind, Labels, LastUse, Membership, Meta, Name, Needs, Node, Toleration,
};

/// A VMI or a plain pod. A successor of the same name is another consumer.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConsumerId {
    pub namespace: Name,
    pub uid: Name,
}

/// A consumer as a claim names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerRef {
    /// [`Kind::Vmi`] or [`Kind::Pod`].
    pub kind: Kind,
    pub key: Key,
    pub uid: Name,
}

impl ConsumerRef {
    pub fn new(kind: Kind, meta: &Meta) -> Self {
        Self { kind, key: meta.key.clone(), uid: meta.uid.clone() }
    }

    pub fn id(&self) -> ConsumerId {
        ConsumerId { namespace: self.key.namespace.clone(), uid: self.uid.clone() }
    }

    /// The template claim for one entry of its annotation.
    pub fn template_key(&self, index: usize) -> Key {
        self.key.sibling(fitted("", &self.key.name, &format!("-gpu-{index}")))
    }
}

impl fmt::Display for ConsumerRef {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", if self.kind == Kind::Vmi { "VMI" } else { "pod" }, self.key.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<WireSpec, WireStatus>")]
pub struct Claim {
    pub meta: Meta,
    pub class: Name,
    pub count: u64,
    pub for_vm: Option<Name>,
    pub expires_at: Option<Timestamp>,
    pub release_after_idle: Option<Duration>,
    pub priority_class: Option<Name>,
    pub when_idle: Option<WhenIdle>,
    pub stops_on_expiry: bool,
    /// Its own selector and tolerations, if it has any.
    pub needs: Option<Box<Needs>>,
    pub is_template: bool,
    /// The consumer that a template claim was made for.
    pub owner: Option<Box<ConsumerRef>>,
    pub membership: Option<Box<Membership>>,
    pub finalizers: Vec<Name>,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimStatus {
    pub phase: ClaimPhase,
    /// Zero unless the phase is charged.
    pub held: u64,
    /// Set while it offers its units: how many of them borrowers use.
    pub lent: Option<u64>,
    /// How many of its units are lent to it.
    pub borrowed: u64,
    pub node: Option<Name>,
    /// Of a DRA class: one for each unit that it is charged for.
    pub devices: Vec<Card>,
    pub resource_claim: Option<Name>,
    pub bound_at: Option<Timestamp>,
    pub idle_since: Option<Timestamp>,
    pub requeued_at: Option<Timestamp>,
    pub repacked_at: Option<Timestamp>,
    pub earmarked: Option<Name>,
    pub attached: Option<Box<ConsumerRef>>,
    /// `None` if it is not known whether the claim has been used.
    pub last_use: Option<Arc<LastUse>>,
    pub rejected: Vec<RejectedNode>,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RejectedNode {
    pub node_name: Name,
    #[serde(default)]
    pub reason: Name,
    pub until: Timestamp,
}

impl ClaimStatus {
    /// The units that are not another claim's too.
    pub fn own_units(&self) -> u64 {
        self.held.saturating_sub(self.borrowed)
    }

    pub fn waits_for(&self, reason: WaitReason) -> bool {
        self.conditions.get(WAITING).is_some_and(|it| it.reason == reason.as_str())
    }

    /// Whether its consumer has it, and must not start until borrowers or a placeholder have ended.
    pub fn is_changing_hands(&self) -> bool {
        self.attached.is_some()
            && [WaitReason::Reclaiming, WaitReason::PlaceholderEnding]
                .into_iter()
                .any(|it| self.waits_for(it))
    }

    /// Whether `Waiting` tells of something else than a new count.
    pub fn has_other_wait(&self) -> bool {
        let message = |kind| self.conditions.get(kind).map(|condition| &condition.message);
        message(WAITING).is_some_and(|shown| Some(shown) != message(RESIZING))
    }
}

impl Claim {
    pub fn name(&self) -> &Name {
        self.meta.name()
    }

    /// What the plugin's commands take to edit it: its name, or else its claim set.
    pub fn operand(&self) -> String {
        self.membership
            .as_ref()
            .map_or_else(|| self.name().to_string(), |it| format!("set/{}", it.set.name))
    }

    /// What it is charged for, or would be.
    pub fn units(&self) -> u64 {
        if self.is_charged() { self.status.held } else { self.count }
    }

    /// What a consumer that starts now gets. A claim that is to shrink gives the new count already.
    pub fn units_to_give(&self) -> u64 {
        self.units().min(self.count)
    }

    /// Whether it holds, or is charged for, another number than its count.
    pub fn is_resizing(&self) -> bool {
        self.is_charged() && self.count != self.status.held && !self.is_template
    }

    /// Whether it is a member of a set that was made for a gang.
    pub fn is_of_gang(&self) -> bool {
        self.membership.as_ref().is_some_and(|it| it.is_of_gang)
    }

    /// Whether it waits for its first node, or has queued again.
    pub fn is_pending(&self) -> bool {
        self.status.phase == ClaimPhase::Pending && !self.meta.is_deleting
    }

    pub fn is_released(&self) -> bool {
        self.status.phase == ClaimPhase::Released
    }

    /// Whether it has been released by its `expiresAt`.
    pub fn is_expired(&self) -> bool {
        self.is_released()
            && self.status.conditions.get(READY).is_some_and(|ready| ready.reason == EXPIRED)
    }

    /// Since when it has asked for the units that it lacks. `None` for a new count that is yet to be noted.
    pub fn ordered_at(&self) -> Option<Timestamp> {
        let since = |kind| self.status.conditions.get(kind)?.last_transition_time;
        match self.status.phase {
            ClaimPhase::Bound | ClaimPhase::Attached => since(RESIZING),
            ClaimPhase::Lost => since(READY),
            _ => self.status.requeued_at.or(Some(self.meta.created)),
        }
    }

    /// The node on which units are saved up for it.
    pub fn earmark(&self) -> Option<&Name> {
        self.status.earmarked.as_ref().filter(|_| !self.meta.is_deleting)
    }

    /// By its own selector. Its class has one too.
    pub fn selects(&self, node: &Node) -> bool {
        self.needs.as_ref().is_none_or(|needs| needs.selects(node))
    }

    pub fn tolerations(&self) -> &[Toleration] {
        self.needs.as_ref().map_or(&[], |needs| &needs.tolerations)
    }

    pub fn is_charged(&self) -> bool {
        self.status.phase.is_charged()
    }

    pub fn is_lost(&self) -> bool {
        self.status.phase == ClaimPhase::Lost
    }

    /// The node on which it holds units.
    pub fn home(&self) -> Option<&Name> {
        self.status.node.as_ref().filter(|_| self.status.phase.is_held())
    }

    /// The node that a Lost claim was on, if it is to get one again.
    pub fn lost_on(&self) -> Option<&Name> {
        self.status.node.as_ref().filter(|_| self.is_lost() && !self.meta.is_deleting)
    }

    /// The VMI or pod that had it last.
    pub fn last_user(&self) -> Option<&(Kind, Name)> {
        self.status.last_use.as_ref()?.user.as_ref()
    }

    /// Whether it is `for` no VM, or for this one.
    pub fn is_open_to(&self, vm: Option<&Name>) -> bool {
        self.for_vm.is_none() || self.for_vm.as_ref() == vm
    }

    pub fn is_attached_to(&self, consumer: &ConsumerId) -> bool {
        self.status.attached.as_ref().is_some_and(|attached| attached.uid == consumer.uid)
    }

    /// The consumer that it is attached to or was made for.
    pub fn consumer(&self) -> Option<&ConsumerRef> {
        self.status.attached.as_deref().or(self.owner.as_deref())
    }

    pub fn is_protected(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == CLAIM_FINALIZER)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    class_name: Name,
    count: Option<u32>,
    #[serde(rename = "for")]
    for_: Option<gpuclaim_api::ClaimFor>,
    expires_at: Option<Name>,
    release_after_idle: Option<Name>,
    priority_class_name: Option<Name>,
    when_idle: Option<WhenIdle>,
    on_expiry: OnExpiry,
    node_selector: Labels,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    phase: Option<ClaimPhase>,
    held_count: Option<u32>,
    lent_count: Option<u32>,
    borrowed_count: u32,
    devices: Vec<Card>,
    resource_claim_name: Option<Name>,
    node_name: Option<Name>,
    bound_at: Option<Timestamp>,
    idle_since: Option<Timestamp>,
    requeued_at: Option<Timestamp>,
    repacked_at: Option<Timestamp>,
    earmarked_node: Option<Name>,
    attached_to: Option<gpuclaim_api::AttachedTo>,
    last_use: Option<Arc<LastUse>>,
    rejected_nodes: Vec<RejectedNode>,
    conditions: Conditions,
}

pub(super) fn duration(text: Option<Name>) -> Option<Duration> {
    gpuclaim_api::parse_duration(&text?).ok()
}

impl From<Wire<WireSpec, WireStatus>> for Claim {
    fn from(Wire { metadata, spec, status }: Wire<WireSpec, WireStatus>) -> Self {
        let meta = metadata.versioned();
        let consumer = |kind, name: &str, uid: &str| {
            Box::new(ConsumerRef { kind, key: meta.key.sibling(name), uid: uid.into() })
        };
        let is_template = metadata.labels.get(TEMPLATE_CLAIM_LABEL).is_some();
        let owner = metadata.owner_references.iter().filter(|_| is_template).find_map(|owner| {
            let kinds = [Kind::Vmi, Kind::Pod];
            let kind = kinds.into_iter().find(|kind| kind.endpoint().kind == owner.kind)?;
            Some(consumer(kind, &owner.name, &owner.uid))
        });
        let set = metadata.controller().filter(|it| it.kind == Kind::ClaimSet.endpoint().kind);
        let membership = set.map(|set| {
            let is_of_gang = metadata.labels.get(GANG_LABEL).is_some();
            Box::new(Membership {
                set: meta.key.sibling(set.name.clone()),
                uid: set.uid.clone(),
                is_of_gang,
            })
        });
        let attached = status.attached_to.and_then(|to| {
            let kind = if to.vmi.is_some() { Kind::Vmi } else { Kind::Pod };
            Some(consumer(kind, &to.vmi.or(to.pod)?, &to.uid.unwrap_or_default()))
        });
        let needs = Needs {
            selector: spec.node_selector,
            tolerations: spec.tolerations,
            ..Needs::default()
        };
        let count = spec.count.unwrap_or(1);
        let phase = match status.phase.unwrap_or_default() {
            // Only an edit by hand does this. It keeps its budget and gets a node again.
            phase if phase.is_held() && status.node_name.is_none() => ClaimPhase::Lost,
            phase => phase,
        };
        let held = status.held_count.filter(|held| *held > 0).unwrap_or(count);
        Self {
            class: spec.class_name,
            count: count.into(),
            for_vm: spec.for_.map(|target| target.virtual_machine.into()),
            // The schema lets through times that we cannot read, and those must not hide the claim.
            expires_at: spec.expires_at.and_then(|text| text.parse().ok()).filter(|_| !is_template),
            release_after_idle: duration(spec.release_after_idle),
            priority_class: spec.priority_class_name,
            when_idle: spec.when_idle,
            stops_on_expiry: spec.on_expiry == OnExpiry::Stop,
            needs: (needs != Needs::default()).then(|| needs.into()),
            is_template,
            owner,
            membership,
            finalizers: metadata.finalizers,
            status: ClaimStatus {
                phase,
                held: if phase.is_charged() { held.into() } else { 0 },
                lent: status.lent_count.filter(|_| phase == ClaimPhase::Bound).map(u64::from),
                borrowed: if phase.is_charged() && is_template {
                    status.borrowed_count.min(held).into()
                } else {
                    0
                },
                node: status.node_name,
                devices: status.devices,
                resource_claim: status.resource_claim_name,
                bound_at: status.bound_at,
                idle_since: status.idle_since,
                requeued_at: status.requeued_at,
                repacked_at: status.repacked_at,
                earmarked: status.earmarked_node,
                attached,
                last_use: status.last_use,
                rejected: status.rejected_nodes,
                conditions: status.conditions,
            },
            meta,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template_name(consumer: &str) -> Name {
        let key = Key::new("team", consumer);
        ConsumerRef { kind: Kind::Vmi, key, uid: "u".into() }.template_key(12).name
    }

    #[test]
    fn a_long_name_is_cut_and_stays_distinct_and_valid() {
        assert_eq!(template_name(&"a".repeat(246)), format!("{}-gpu-12", "a".repeat(246)));
        let long = |last| template_name(&format!("{}{last}", "a.".repeat(125)));
        assert_ne!(long('x'), long('y'));
        assert!(long('x').len() <= 253 && long('x').ends_with("-gpu-12"));
        assert!(!long('x').contains(".-") && !template_name(&".a".repeat(126)).contains(".-"));
    }
}
