//! Every version that the cluster's claims, pods, VMIs, nodes and ResourceClaims have had.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use serde_json::Value;

use crate::client::Client;
use crate::kinds::{CLAIM, Key, NODE, POD, RESOURCE_CLAIM, VMI};
use crate::mirror::Mirror;

#[derive(Clone)]
pub struct Version {
    pub seen: Instant,
    pub key: Key,
    /// `None` once it is deleted.
    pub object: Option<Arc<Value>>,
}

pub struct History {
    versions: Arc<Mutex<Vec<Version>>>,
    _mirror: Mirror,
}

impl History {
    pub async fn start(client: &Client) -> Self {
        let versions = Arc::<Mutex<Vec<Version>>>::default();
        let record = versions.clone();
        let mirror =
            Mirror::start(client, &[CLAIM, POD, VMI, NODE, RESOURCE_CLAIM], move |_, change| {
                let (key, object) = (change.key.clone(), change.new.clone());
                let version = Version { seen: Instant::now(), key, object };
                record.lock().unwrap_or_else(PoisonError::into_inner).push(version);
            });
        Self { _mirror: mirror.await, versions }
    }

    /// Oldest first.
    pub fn of(&self, wanted: impl Fn(&Key) -> bool) -> Vec<Version> {
        let versions = self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        versions.iter().filter(|version| wanted(&version.key)).cloned().collect()
    }
}
