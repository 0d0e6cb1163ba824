//! GPUClaimSet, and the mark by which a claim is its member.

use std::collections::BTreeMap;

use gpuclaim_api::Booking;
use gpuclaim_api::names::{CLAIM_SET_LABEL, EXCLUDE_FROM_BACKUP_LABEL, GANG_LABEL, MAX_MEMBERS};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::meta::Wire;
use super::{Claim, Conditions, Key, Kind, Meta, Name};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Wire<WireSpec, ClaimSetStatus>")]
pub struct ClaimSet {
    pub meta: Meta,
    pub replicas: usize,
    /// A member as it is before its booking. It has the set's own name.
    pub template: Claim,
    /// The same as it was written, which is the spec of each member.
    pub member_spec: Value,
    pub is_all_or_nothing: bool,
    pub same_key: Option<Name>,
    pub spread_key: Option<Name>,
    pub status: ClaimSetStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSetStatus {
    pub replicas: usize,
    pub held: usize,
    pub in_use: usize,
    pub topology_value: Option<Name>,
    #[serde(skip_serializing)]
    pub placement: Option<Placement>,
    pub conditions: Conditions,
}

/// An all-or-nothing order whose members are being written.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    pub decided_at: Timestamp,
    /// By the member's name.
    pub nodes: BTreeMap<Name, Name>,
}

/// Of a claim that a GPUClaimSet controls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub set: Key,
    pub uid: Name,
    pub is_of_gang: bool,
}

impl ClaimSet {
    pub fn name(&self) -> &Name {
        self.meta.name()
    }

    /// Whether we made it for a gang.
    pub fn is_for_gang(&self) -> bool {
        self.template.is_of_gang()
    }

    pub fn has(&self, claim: &Claim) -> bool {
        claim.membership.as_ref().is_some_and(|it| it.uid == self.meta.uid)
    }

    /// Whether the member is in an order that may yet be undone.
    pub fn is_placing(&self, member: &Claim) -> bool {
        self.status.placement.as_ref().is_some_and(|it| it.nodes.contains_key(member.name()))
    }

    pub fn member_key(&self, index: usize) -> Key {
        self.meta.key.sibling(format!("{}-{index}", self.name()))
    }

    /// A member, to be created. The set makes it anew, so a backup has no need of it.
    pub(crate) fn new_member(&self, key: &Key) -> Value {
        member(&self.meta, self.is_for_gang(), &key.name, &self.member_spec)
    }
}

fn member(set: &Meta, is_of_gang: bool, name: &Name, spec: &Value) -> Value {
    let (claim, owner) = (Kind::Claim.endpoint(), Kind::ClaimSet.endpoint());
    let mut labels = json!({CLAIM_SET_LABEL: set.name(), EXCLUDE_FROM_BACKUP_LABEL: "true"});
    if is_of_gang {
        labels[GANG_LABEL] = "true".into();
    }
    json!({
        "apiVersion": claim.api_version(),
        "kind": claim.kind,
        "metadata": {
            "namespace": set.namespace(),
            "name": name,
            "labels": labels,
            "ownerReferences": [{"apiVersion": owner.api_version(), "kind": owner.kind, "name": set.name(), "uid": set.uid, "controller": true}],
        },
        "spec": spec,
    })
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    replicas: Option<u32>,
    template: Value,
    booking: Booking,
    same_topology_key: Option<Name>,
    spread_topology_key: Option<Name>,
}

impl TryFrom<Wire<WireSpec, ClaimSetStatus>> for ClaimSet {
    type Error = serde_json::Error;

    fn try_from(
        Wire { metadata, spec, status }: Wire<WireSpec, ClaimSetStatus>,
    ) -> Result<Self, Self::Error> {
        let (meta, is_of_gang) = (metadata.versioned(), metadata.labels.get(GANG_LABEL).is_some());
        Ok(Self {
            template: Claim::deserialize(member(&meta, is_of_gang, meta.name(), &spec.template))?,
            meta,
            replicas: spec.replicas.unwrap_or(1).min(MAX_MEMBERS) as usize,
            member_spec: spec.template,
            is_all_or_nothing: spec.booking == Booking::AllOrNothing,
            same_key: spec.same_topology_key,
            spread_key: spec.spread_topology_key,
            status,
        })
    }
}
