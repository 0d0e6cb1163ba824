//! ResourceQuota.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::meta::Wire;
use super::{Meta, Resources};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<QuotaSpec, QuotaStatus>")]
pub struct Quota {
    pub meta: Meta,
    /// Whether it counts only some of its namespace's pods.
    pub is_scoped: bool,
    hard: Resources,
    used: Resources,
}

impl Quota {
    /// The limit on a device, and how much of that is used.
    pub fn on(&self, resource: &str) -> Option<(u64, u64)> {
        let key = format!("requests.{resource}");
        Some((self.hard.listed(&key)?, self.used.get(&key)))
    }

    pub fn limits_devices_of(&self, device_class: &str) -> bool {
        self.hard.listed(&format!("{device_class}.deviceclass.resource.k8s.io/devices")).is_some()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QuotaSpec {
    hard: Resources,
    scopes: Vec<IgnoredAny>,
    scope_selector: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct QuotaStatus {
    used: Resources,
}

impl From<Wire<QuotaSpec, QuotaStatus>> for Quota {
    fn from(Wire { metadata, spec, status }: Wire<QuotaSpec, QuotaStatus>) -> Self {
        Self {
            meta: metadata.unversioned(),
            is_scoped: !spec.scopes.is_empty() || spec.scope_selector.is_some(),
            hard: spec.hard,
            used: status.used,
        }
    }
}
