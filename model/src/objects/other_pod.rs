//! Pods that have no devices. Most pods of a cluster are such, and all that matters of one is what it takes of its node.

use sha2::{Digest, Sha256};

use super::{Key, Name, Object, Pod, Resources, Typed};

/// Stands for a pod's key, in a fifth of the memory. It is long enough that nobody can find two keys for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodDigest([u8; 16]);

/// A node, and what a pod takes of it.
pub type PodLoad = (Name, Resources);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OtherPod {
    pub id: PodDigest,
    /// `None` once it has ended.
    pub load: Option<PodLoad>,
}

impl PodDigest {
    pub(crate) fn of(key: &Key) -> Self {
        let hash = Sha256::digest(key.to_string());
        Self(std::array::from_fn(|index| hash[index]))
    }
}

impl OtherPod {
    /// `None` for any object of which a ledger needs more.
    pub fn of(object: &Object) -> Option<Self> {
        let pod = Pod::within(object).filter(|pod| pod.is_only_load())?;
        let node = pod.node.clone().filter(|_| !pod.has_ended);
        let load = node.map(|node| (node, pod.requests.clone()));
        Some(Self { id: PodDigest::of(&pod.meta.key), load })
    }
}

impl Pod {
    /// One with no node yet may name our scheduler, whose calls are about its UID.
    fn is_only_load(&self) -> bool {
        (self.node.is_some() || self.has_ended)
            && self.consumer().is_none()
            && self.placeholder.is_none()
            && self.anti_affinity.is_none()
            && self.gang.is_none()
            && self.device_uses.is_empty()
    }
}
