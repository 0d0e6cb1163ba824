//! ResourceClaim and DeviceClass, and how a pod or a VMI refers to a ResourceClaim of ours.

use gpuclaim_api::names::RESOURCE_CLAIM_PREFIX;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::meta::Wire;
use super::name::fitted;
use super::{Claim, DeviceId, Key, Meta, Name, Term, digest};

/// The scheduler adds it before it allocates, in a write of its own.
pub const DELETE_PROTECTION: &str = "resource.kubernetes.io/delete-protection";
/// No GPUClaim's name begins with a dash, so names with this prefix are those of none.
const UNNAMED_PREFIX: &str = "gpuclaim--";
const SPARE_PREFIX: &str = "gpuclaim--spare-";
const REQUEST_PREFIX: &str = "gpu-";

/// A GPUClaim. A successor of the same name is another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimId {
    pub key: Key,
    pub uid: Name,
}

impl Claim {
    pub fn id(&self) -> ClaimId {
        ClaimId { key: self.meta.key.clone(), uid: self.meta.uid.clone() }
    }

    /// That of the ResourceClaim which has its devices now, or is to get them.
    pub fn resource_claim_key(&self) -> Key {
        let name = self.status.resource_claim.clone();
        self.meta.key.sibling(name.unwrap_or_else(|| own_resource_claim(self.name())))
    }

    /// That of the ResourceClaim for the devices that it keeps from others and gives to no pod.
    pub(crate) fn spare_key(&self, our_namespace: &str) -> Key {
        Key::new(our_namespace, format!("{SPARE_PREFIX}{}", self.meta.uid))
    }

    /// Of the spare in its own namespace that has no devices, and keeps quota for it to grow to so many.
    pub(crate) fn quota_key(&self, units: usize) -> Key {
        self.meta.key.sibling(format!("{SPARE_PREFIX}{}-{units}", self.meta.uid))
    }
}

/// The ResourceClaim of a pod that names this GPUClaim.
pub(crate) fn own_resource_claim(claim: &str) -> Name {
    fitted(RESOURCE_CLAIM_PREFIX, claim, "")
}

/// The ResourceClaim of a pod whose GPUClaim is not known when it is created.
pub(crate) fn fresh_resource_claim(seed: &str) -> Name {
    format!("{UNNAMED_PREFIX}{}", digest(seed)).into()
}

/// The name of the request for one unit.
pub(crate) fn request_name(unit: usize) -> String {
    format!("{REQUEST_PREFIX}{unit}")
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<WireSpec, WireStatus>")]
pub struct ResourceClaim {
    pub meta: Meta,
    pub finalizers: Vec<Name>,
    /// Set if we made it.
    pub held_for: Option<ClaimId>,
    pub mark: Option<Name>,
    pub requests: usize,
    pub is_allocated: bool,
    /// In the order of the results. Those for `adminAccess` take nothing from others, and are left out.
    pub devices: Vec<DeviceId>,
    /// The node that the allocation names.
    pub node: Option<Name>,
    /// UIDs.
    pub reserved_for: Vec<Name>,
}

impl ResourceClaim {
    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    pub fn is_for(&self, claim: &Claim) -> bool {
        self.held_for.as_ref().is_some_and(|it| it.uid == claim.meta.uid)
    }

    pub fn is_spare(&self) -> bool {
        self.held_for.is_some() && self.meta.name().starts_with(SPARE_PREFIX)
    }

    /// Whether a scheduler is between its two writes, so that the allocation may be on its way.
    pub(crate) fn is_being_allocated(&self) -> bool {
        !self.is_allocated && self.held_for.is_none() && self.has_finalizer(DELETE_PROTECTION)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireSpec {
    devices: WireDevices,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireDevices {
    /// The API server writes an empty list as null.
    requests: Option<Vec<IgnoredAny>>,
    results: Vec<WireResult>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireResult {
    driver: Name,
    pool: Name,
    device: Name,
    admin_access: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    allocation: Option<WireAllocation>,
    reserved_for: Vec<super::Owner>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireAllocation {
    devices: WireDevices,
    node_selector: super::needs::WireTerms,
}

pub(super) fn claim_id(text: &str) -> Option<ClaimId> {
    let mut parts = text.splitn(3, '/').map(Name::shared);
    Some(ClaimId { key: Key::new(parts.next()?, parts.next()?), uid: parts.next()? })
}

impl From<Wire<WireSpec, WireStatus>> for ResourceClaim {
    fn from(Wire { metadata, spec, status }: Wire<WireSpec, WireStatus>) -> Self {
        let is_allocated = status.allocation.is_some();
        let WireAllocation { devices, node_selector } = status.allocation.unwrap_or_default();
        let results = devices.results.into_iter().filter(|it| it.admin_access != Some(true));
        let mut terms = node_selector.node_selector_terms.iter().flatten();
        let held_for = metadata.annotations.held_for.as_deref().and_then(claim_id);
        Self {
            meta: metadata.versioned(),
            held_for: held_for.filter(|_| metadata.name.starts_with(RESOURCE_CLAIM_PREFIX)),
            mark: metadata.annotations.fence,
            finalizers: metadata.finalizers,
            requests: spec.devices.requests.map_or(0, |it| it.len()),
            is_allocated,
            devices: results
                .map(|it| DeviceId { driver: it.driver, pool: it.pool, device: it.device })
                .collect(),
            node: terms.find_map(|term: &Term| term.pins().next().cloned()),
            reserved_for: status.reserved_for.into_iter().map(|it| it.uid).collect(),
        }
    }
}

/// A pod's or a VMI's use of a ResourceClaim of ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceUse {
    /// Which entry of its annotation this is for. `None` if admission did not write it.
    pub entry: Option<usize>,
    pub resource_claim: Name,
    /// How many units it names one by one. A plain pod takes all, and names none.
    pub units: u64,
}

/// The name of the `resourceClaims` entry for one entry of the annotation.
pub(crate) fn reference_name(entry: usize) -> String {
    format!("{RESOURCE_CLAIM_PREFIX}{entry}")
}

/// The reverse of [`reference_name`].
pub(crate) fn entry_of_reference(name: &str) -> Option<usize> {
    name.strip_prefix(RESOURCE_CLAIM_PREFIX)?.parse().ok()
}

/// An entry of `resourceClaims` in a pod or a VMI.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireReference {
    name: Name,
    resource_claim_name: Option<Name>,
}

impl WireReference {
    /// `None` unless it is to one of ours. `requests` are pairs of a reference's name and a request's.
    pub fn device_use<'a>(
        &self,
        requests: impl Iterator<Item = (&'a Name, &'a Name)>,
    ) -> Option<DeviceUse> {
        let name =
            self.resource_claim_name.as_ref().filter(|it| it.starts_with(RESOURCE_CLAIM_PREFIX))?;
        let own = requests.filter(|(reference, _)| **reference == self.name);
        let units = own
            .filter_map(|(_, request)| request.strip_prefix(REQUEST_PREFIX)?.parse::<u32>().ok());
        Some(DeviceUse {
            entry: entry_of_reference(&self.name),
            resource_claim: name.clone(),
            units: units.max().map_or(0, |last| u64::from(last) + 1),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<ClassSpec>")]
pub struct DeviceClass {
    pub meta: Meta,
    /// As it is written, to be copied into allocations.
    pub config: Vec<Value>,
    /// The resource name for which the scheduler gives pods its devices.
    pub extended_resource: Option<Name>,
    /// Its selectors as text. They are never evaluated.
    pub selectors: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClassSpec {
    config: Vec<Value>,
    extended_resource_name: Option<Name>,
    selectors: Vec<Value>,
}

impl From<Wire<ClassSpec>> for DeviceClass {
    fn from(Wire { metadata, spec, .. }: Wire<ClassSpec>) -> Self {
        let selectors = spec.selectors.iter().filter_map(|it| it["cel"]["expression"].as_str());
        Self {
            meta: metadata.unversioned(),
            selectors: selectors.collect::<Vec<_>>().join(" && "),
            config: spec.config,
            extended_resource: spec.extended_resource_name,
        }
    }
}
