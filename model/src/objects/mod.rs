//! API objects as slim values: each is parsed once, and keeps only what a decision reads.
//!
//! Parsing is lenient about what is absent or unknown, so that a newer API server, or a tenant's odd
//! value, does not hide an object from the ledger.

mod budget;
mod claim;
mod claim_set;
mod class;
mod condition;
mod fence;
mod gang;
mod kubevirt;
mod labels;
mod last_use;
mod meta;
mod name;
mod needs;
mod node;
mod other_pod;
mod permitted;
mod placeholder;
mod pod;
mod pool;
mod priority;
mod protection;
mod quota;
mod resource_claim;
mod resources;
mod retry;
mod scheduling_class;
mod slice;
mod surroundings;

use gpuclaim_api::names::{GROUP, VERSION};
use serde::{Deserialize, Deserializer};

pub use self::budget::{Budget, Quotas, Selector, Tenant};
pub use self::claim::{Claim, ClaimStatus, ConsumerId, ConsumerRef, RejectedNode};
pub use self::claim_set::{ClaimSet, ClaimSetStatus, Membership, Placement};
pub(crate) use self::class::is_dra_resource;
pub use self::class::{Class, ClassSpec, DraSource};
pub use self::condition::{Condition, Conditions};
pub use self::fence::Fenced;
pub(crate) use self::fence::fence_patch;
pub use self::gang::Gang;
pub(crate) use self::gang::gang_size;
pub(crate) use self::kubevirt::named_claims;
pub use self::kubevirt::{Vm, Vmi};
pub use self::labels::Labels;
pub use self::last_use::{LastUse, PodNeeds};
pub use self::meta::{Annotation, Key, Meta, Owner};
pub use self::name::Name;
pub(crate) use self::name::{digest, fitted};
pub use self::needs::{Needs, Requirement, Term, Toleration};
pub use self::node::{Inventory, Node, Taint};
pub use self::other_pod::{OtherPod, PodDigest, PodLoad};
pub use self::permitted::{KubeVirt, Permitted};
pub use self::placeholder::Placeholder;
pub use self::pod::{CREATED_BY_LABEL, DEFAULT_SCHEDULER, Pending, Pod};
pub(crate) use self::pod::{DISRUPTION_TARGET, REFUSAL_MARK, STOP_REASON};
pub use self::priority::PriorityClass;
pub use self::protection::Protection;
pub use self::quota::Quota;
pub use self::resource_claim::{ClaimId, DELETE_PROTECTION, DeviceClass, DeviceUse, ResourceClaim};
pub(crate) use self::resource_claim::{
    entry_of_reference, fresh_resource_claim, own_resource_claim, reference_name, request_name,
};
pub use self::resources::{CPU, MEMORY, PODS, Resources};
pub use self::retry::Retry;
pub use self::scheduling_class::SchedulingClass;
pub use self::slice::{Card, Counter, Device, DeviceId, Slice};
pub(crate) use self::slice::{NUMA_NODE, PCIE_ROOT};
pub use self::surroundings::{Namespace, Volume, VolumeClaim};

const DRA_GROUP: &str = "resource.k8s.io";

/// Where the API server keeps a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Empty for the core group.
    pub group: &'static str,
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Endpoint {
    pub fn api_version(&self) -> String {
        match self.group {
            "" => self.version.into(),
            group => format!("{group}/{}", self.version),
        }
    }
}

/// The type of one [`Kind`].
pub trait Typed: 'static {
    const KIND: Kind;

    fn within(object: &Object) -> Option<&Self>;
}

macro_rules! kinds {
    ($($name:ident: $group:expr, $version:expr, $kind:literal, $plural:literal;)*) => {
        /// A kind that decisions read.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Kind { $($name),* }

        /// One object of any [`Kind`].
        #[derive(Clone, Debug, PartialEq)]
        pub enum Object { $($name(Box<$name>)),* }

        impl Kind {
            /// [`Self::ALL`], and last the one kind that is only ever read live.
            pub(crate) const WITH_UNWATCHED: &[Self] = &[$(Self::$name),*];

            pub const fn endpoint(self) -> Endpoint {
                match self {
                    $(Self::$name => Endpoint { group: $group, version: $version, kind: $kind, plural: $plural }),*
                }
            }

            pub(crate) fn read<'de, D: Deserializer<'de>>(self, source: D) -> Result<Object, D::Error> {
                Ok(match self { $(Self::$name => Object::$name($name::deserialize(source)?.into())),* })
            }
        }

        impl Object {
            pub fn kind(&self) -> Kind {
                match self { $(Self::$name(_) => Kind::$name),* }
            }

            pub fn meta(&self) -> &Meta {
                match self { $(Self::$name(object) => &object.meta),* }
            }
        }

        $(impl Typed for $name {
            const KIND: Kind = Kind::$name;

            fn within(object: &Object) -> Option<&Self> {
                if let Object::$name(inner) = object { Some(inner) } else { None }
            }
        })*
    };
}

kinds! {
    Class: GROUP, VERSION, "GPUClass", "gpuclasses";
    Claim: GROUP, VERSION, "GPUClaim", "gpuclaims";
    ClaimSet: GROUP, VERSION, "GPUClaimSet", "gpuclaimsets";
    Inventory: GROUP, VERSION, "GPUNode", "gpunodes";
    Budget: GROUP, VERSION, "GPUBudget", "gpubudgets";
    Node: "", "v1", "Node", "nodes";
    Pod: "", "v1", "Pod", "pods";
    Namespace: "", "v1", "Namespace", "namespaces";
    VolumeClaim: "", "v1", "PersistentVolumeClaim", "persistentvolumeclaims";
    Volume: "", "v1", "PersistentVolume", "persistentvolumes";
    Vmi: "kubevirt.io", "v1", "VirtualMachineInstance", "virtualmachineinstances";
    Vm: "kubevirt.io", "v1", "VirtualMachine", "virtualmachines";
    KubeVirt: "kubevirt.io", "v1", "KubeVirt", "kubevirts";
    Tenant: "helm.toolkit.fluxcd.io", "v2", "HelmRelease", "helmreleases";
    PriorityClass: "scheduling.k8s.io", "v1", "PriorityClass", "priorityclasses";
    SchedulingClass: "cozystack.io", "v1alpha1", "SchedulingClass", "schedulingclasses";
    Slice: DRA_GROUP, "v1", "ResourceSlice", "resourceslices";
    ResourceClaim: DRA_GROUP, "v1", "ResourceClaim", "resourceclaims";
    DeviceClass: DRA_GROUP, "v1", "DeviceClass", "deviceclasses";
    Quota: "", "v1", "ResourceQuota", "resourcequotas";
}

impl Kind {
    /// The kinds that the ledger is built from.
    pub const ALL: &[Self] = Self::WITH_UNWATCHED.split_at(Self::WITH_UNWATCHED.len() - 1).0;

    /// Whether decisions go on without it.
    pub fn is_optional(self) -> bool {
        matches!(
            self,
            Self::ClaimSet
                | Self::Inventory
                | Self::Vmi
                | Self::Vm
                | Self::KubeVirt
                | Self::Tenant
                | Self::PriorityClass
                | Self::SchedulingClass
        ) || self.is_dra()
    }

    pub fn is_dra(self) -> bool {
        self.endpoint().group == DRA_GROUP
    }

    /// Which objects of the kind concern us, if not all.
    pub fn label_selector(self) -> Option<&'static str> {
        (self == Self::Tenant).then_some("apps.cozystack.io/application.kind=Tenant")
    }

    pub fn parse(self, json: &str) -> Result<Object, serde_json::Error> {
        let object = self.read(&mut serde_json::Deserializer::from_str(json))?;
        // It is kept for long, and a clone's lists have no spare capacity.
        let mut object = object.clone();
        object.share_amounts();
        Ok(object)
    }
}

impl Object {
    /// Replicas, VMs of one size and nodes of one make have equal amounts.
    fn share_amounts(&mut self) {
        match self {
            Self::Pod(pod) => pod.requests.share(),
            Self::Node(node) => node.allocatable.share(),
            Self::Inventory(inventory) => inventory.units.share(),
            Self::Vm(vm) => [&mut vm.devices, &mut vm.load].into_iter().for_each(Resources::share),
            Self::Vmi(vmi) => {
                [&mut vmi.devices, &mut vmi.load].into_iter().for_each(Resources::share)
            }
            _ => {}
        }
    }

    pub(crate) fn retry(&self) -> Option<&Retry> {
        match self {
            Self::Vm(vm) => vm.retry.as_deref(),
            Self::Vmi(vmi) => vmi.retry.as_deref(),
            _ => None,
        }
    }
}

/// The objects of one type among `objects`.
pub fn of_type<T: Typed>(objects: &[Object]) -> impl Iterator<Item = &T> {
    objects.iter().filter_map(T::within)
}
