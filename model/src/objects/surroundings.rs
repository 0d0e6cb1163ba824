//! Namespaces and storage.

use gpuclaim_api::names::VGPU_ENTITLEMENT_LABEL;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::meta::Wire;
use super::needs::WireTerms;
use super::{Labels, Meta, Name, Term};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<IgnoredAny>")]
pub struct Namespace {
    pub meta: Meta,
    pub labels: Labels,
}

impl Namespace {
    pub fn is_entitled_to_vgpu(&self) -> bool {
        self.labels.get(VGPU_ENTITLEMENT_LABEL).is_some_and(|value| value == "true")
    }

    pub fn scheduling_class(&self) -> Option<&Name> {
        self.labels.get("scheduler.cozystack.io/scheduling-class")
    }
}

impl From<Wire<IgnoredAny>> for Namespace {
    fn from(Wire { metadata, .. }: Wire<IgnoredAny>) -> Self {
        Self { meta: metadata.unversioned(), labels: metadata.labels }
    }
}

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<VolumeClaimSpec>")]
pub struct VolumeClaim {
    pub meta: Meta,
    pub volume: Option<Name>,
    /// The node on which the scheduler has had its volume made.
    pub selected_node: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeClaimSpec {
    volume_name: Option<Name>,
}

impl From<Wire<VolumeClaimSpec>> for VolumeClaim {
    fn from(Wire { metadata, spec, .. }: Wire<VolumeClaimSpec>) -> Self {
        let volume = spec.volume_name.filter(|name| !name.is_empty());
        Self {
            meta: metadata.unversioned(),
            volume,
            selected_node: metadata.annotations.selected_node,
        }
    }
}

/// A PersistentVolume.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<VolumeSpec>")]
pub struct Volume {
    pub meta: Meta,
    /// `None` if every node reaches it.
    pub terms: Option<Vec<Term>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    node_affinity: VolumeAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct VolumeAffinity {
    required: WireTerms,
}

impl From<Wire<VolumeSpec>> for Volume {
    fn from(Wire { metadata, spec, .. }: Wire<VolumeSpec>) -> Self {
        Self {
            meta: metadata.unversioned(),
            terms: spec.node_affinity.required.node_selector_terms,
        }
    }
}
