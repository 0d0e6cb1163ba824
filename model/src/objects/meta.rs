//! What all objects have: a name, an identity, labels and owners.

use std::fmt;

use gpuclaim_api::annotation::{self, Claims};
use jiff::Timestamp;
use serde::Deserialize;

use super::{Labels, Name};

/// A pool puts it on its VMs' templates, and nothing else tells that a VMI is of a pool.
const POOL_REVISION_LABEL: &str = "kubevirt.io/vm-pool-revision-name";

/// The claims annotation, or why it cannot be read.
pub type Annotation = Result<Claims, annotation::Error>;

/// An object among those of its kind. The namespace is empty for a kind that has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Name,
    pub name: Name,
}

impl Key {
    pub fn new(namespace: impl Into<Name>, name: impl Into<Name>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn cluster(name: impl Into<Name>) -> Self {
        Self::new("", name)
    }

    /// Another name in the same namespace.
    pub fn sibling(&self, name: impl Into<Name>) -> Self {
        Self::new(self.namespace.clone(), name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(out, "{}", self.name),
            namespace => write!(out, "{namespace}/{}", self.name),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub key: Key,
    pub uid: Name,
    /// Empty for kinds that we never write, so that a change to nothing we read compares as equal. For the same
    /// reason, that of a node or a VMI stands only for what our writes change.
    pub version: Name,
    pub generation: i64,
    pub created: Timestamp,
    pub is_deleting: bool,
}

impl Meta {
    pub fn name(&self) -> &Name {
        &self.key.name
    }

    pub fn namespace(&self) -> &Name {
        &self.key.namespace
    }
}

/// An entry of `ownerReferences`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    pub api_version: Name,
    pub kind: Name,
    pub name: Name,
    pub uid: Name,
    controller: Option<bool>,
}

/// `metadata` as it is written.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireMeta {
    pub name: Name,
    pub namespace: Name,
    pub uid: Name,
    resource_version: Name,
    pub generation: i64,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<Timestamp>,
    pub deletion_grace_period_seconds: Option<i64>,
    pub labels: Labels,
    pub annotations: WireAnnotations,
    pub finalizers: Vec<Name>,
    pub owner_references: Vec<Owner>,
}

/// Only those that we read: the others can be large.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WireAnnotations {
    #[serde(rename = "gpu.cozystack.io/claims")]
    claims: Option<String>,
    #[serde(rename = "gpu.cozystack.io/claim-set")]
    claim_set: Option<String>,
    #[serde(rename = "gpu.cozystack.io/gang-size")]
    pub gang_size: Option<Name>,
    #[serde(rename = "kueue.x-k8s.io/pod-group-name")]
    pub kueue_group: Option<Name>,
    #[serde(rename = "kueue.x-k8s.io/pod-group-total-count")]
    pub kueue_size: Option<Name>,
    #[serde(rename = "leaderworkerset.sigs.k8s.io/size")]
    pub leader_worker_size: Option<Name>,
    #[serde(rename = "batch.kubernetes.io/job-completion-index")]
    job_index: Option<String>,
    #[serde(rename = "gpu.cozystack.io/borrow")]
    borrow: Option<Name>,
    #[serde(rename = "gpu.cozystack.io/protected")]
    pub protected: Option<Name>,
    #[serde(rename = "cluster-autoscaler.kubernetes.io/scale-down-disabled")]
    pub scale_down_disabled: Option<Name>,
    #[serde(rename = "karpenter.sh/do-not-disrupt")]
    pub do_not_disrupt: Option<Name>,
    #[serde(rename = "gpu.cozystack.io/node")]
    pub node: Option<Name>,
    #[serde(rename = "gpu.cozystack.io/migrated")]
    pub migrated: Option<Name>,
    #[serde(rename = "gpu.cozystack.io/held-for")]
    pub held_for: Option<String>,
    #[serde(rename = "gpu.cozystack.io/fence")]
    pub fence: Option<Name>,
    #[serde(rename = "gpu.cozystack.io/retry")]
    pub retry: Option<Name>,
    #[serde(rename = "volume.kubernetes.io/selected-node")]
    pub selected_node: Option<Name>,
    #[serde(rename = "kubevirt.io/vm-generation")]
    vm_generation: Option<String>,
}

impl WireMeta {
    /// For a kind that we write, which takes the version as a condition.
    pub fn versioned(&self) -> Meta {
        Meta {
            version: self.resource_version.clone(),
            generation: self.generation,
            ..self.unversioned()
        }
    }

    pub fn unversioned(&self) -> Meta {
        Meta {
            key: Key::new(self.namespace.clone(), self.name.clone()),
            uid: self.uid.clone(),
            created: self.creation_timestamp.unwrap_or_default(),
            is_deleting: self.deletion_timestamp.is_some(),
            ..Meta::default()
        }
    }

    pub fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller == Some(true))
    }

    /// Of a VMI or its launcher: the generation of the VM that it was made from.
    pub fn vm_generation(&self) -> Option<i64> {
        self.annotations.vm_generation.as_ref()?.parse().ok()
    }

    /// Of a pod in a StatefulSet or an Indexed Job, or of a VM in a pool and its VMI.
    pub fn ordinal(&self) -> Option<u32> {
        let at_end = || self.name.rsplit_once('-')?.1.parse().ok();
        match self.controller()?.kind.as_str() {
            "Job" => self.annotations.job_index.as_ref()?.parse().ok(),
            "StatefulSet" | "VirtualMachinePool" => at_end(),
            "VirtualMachine" => self.labels.get(POOL_REVISION_LABEL).and_then(|_| at_end()),
            _ => None,
        }
    }

    pub fn borrows(&self) -> bool {
        self.annotations.borrow.as_ref().is_some_and(|value| value == "true")
    }

    pub fn claim_set(&self) -> Option<Name> {
        self.annotations.claim_set.as_ref().map(|name| Name::shared(name.trim()))
    }

    pub fn claims(&self, ordinal: Option<u32>) -> Option<Annotation> {
        let text = self.annotations.claims.as_ref()?;
        Some(text.parse::<Claims>().and_then(|claims| claims.with_ordinal(ordinal)))
    }
}

/// The frame of every object.
#[derive(Deserialize)]
#[serde(bound = "Spec: Default + Deserialize<'de>, Status: Default + Deserialize<'de>")]
#[serde(expecting = "an object with metadata")]
pub(super) struct Wire<Spec, Status = serde::de::IgnoredAny> {
    pub metadata: WireMeta,
    #[serde(default, deserialize_with = "or_default")]
    pub spec: Spec,
    #[serde(default, deserialize_with = "or_default")]
    pub status: Status,
}

fn or_default<'de, D: serde::Deserializer<'de>, T: Default + Deserialize<'de>>(
    source: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(source)?.unwrap_or_default())
}
