//! The two sources of budgets, as they are written.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::meta::Wire;
use super::resources::quantity;
use super::{Conditions, Labels, Meta, Name, Requirement};

const TENANT_PREFIX: &str = "tenant-";

/// Each limit by its key; for a value that is no whole, non-negative number, that value as JSON.
pub type Quotas = BTreeMap<Name, Result<u64, String>>;

fn quotas<'a>(written: impl IntoIterator<Item = (&'a String, &'a Value)>) -> Quotas {
    let limit = |value: &Value| {
        let whole = quantity(value).ok().and_then(|quantity| quantity.whole());
        whole.ok_or_else(|| format!("{:.60}", value.to_string()))
    };
    written.into_iter().map(|(key, value)| (key.into(), limit(value))).collect()
}

/// A GPUBudget.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<BudgetSpec, BudgetStatus>")]
pub struct Budget {
    pub meta: Meta,
    pub selector: Selector,
    pub quotas: Quotas,
    pub max_priority: Option<i32>,
    pub used: BTreeMap<Name, i64>,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

impl Selector {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.match_labels.selects(labels)
            && self.match_expressions.iter().all(|rule| rule.accepts(labels.get(&rule.key)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BudgetSpec {
    namespace_selector: Selector,
    limits: BTreeMap<String, Value>,
    max_priority: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BudgetStatus {
    used: BTreeMap<Name, i64>,
    conditions: Conditions,
}

impl From<Wire<BudgetSpec, BudgetStatus>> for Budget {
    fn from(Wire { metadata, spec, status }: Wire<BudgetSpec, BudgetStatus>) -> Self {
        Self {
            meta: metadata.versioned(),
            selector: spec.namespace_selector,
            quotas: quotas(&spec.limits),
            max_priority: spec.max_priority,
            used: status.used,
            conditions: status.conditions,
        }
    }
}

/// The HelmRelease of a Cozystack tenant.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<ReleaseSpec>")]
pub struct Tenant {
    pub meta: Meta,
    /// If `resourceQuotas` is no map, the error is its value as JSON.
    pub quotas: Result<Quotas, String>,
}

impl Tenant {
    pub const ROOT: &str = "tenant-root";

    /// The tenant's own namespace. A release lives in its parent's.
    pub fn namespace(&self) -> Option<Name> {
        let (parent, name) = (self.meta.namespace(), self.meta.name());
        let short =
            name.strip_prefix(TENANT_PREFIX).filter(|_| parent.starts_with(TENANT_PREFIX))?;
        Some(if parent == Self::ROOT { name.clone() } else { format!("{parent}-{short}").into() })
    }

    /// The namespaces of the tenants whose subtree has `namespace`, the nearest first.
    pub fn ancestors(namespace: &str) -> impl Iterator<Item = &str> {
        let first = Some(namespace).filter(|name| name.starts_with(TENANT_PREFIX));
        std::iter::successors(first, |name| match name.rsplit_once('-') {
            _ if *name == Self::ROOT => None,
            Some((parent, _)) if parent.starts_with(TENANT_PREFIX) => Some(parent),
            _ => Some(Self::ROOT),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReleaseSpec {
    values: Value,
}

impl From<Wire<ReleaseSpec>> for Tenant {
    fn from(Wire { metadata, spec, .. }: Wire<ReleaseSpec>) -> Self {
        let quotas = match &spec.values["resourceQuotas"] {
            Value::Null => Ok(Quotas::new()),
            Value::Object(written) => Ok(quotas(written)),
            other => Err(format!("{:.60}", other.to_string())),
        };
        Self { meta: metadata.unversioned(), quotas }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_under_its_prefixes_and_the_root() {
        let ancestors = |name| Tenant::ancestors(name).collect::<Vec<_>>();
        assert_eq!(ancestors("tenant-foo-bar"), ["tenant-foo-bar", "tenant-foo", "tenant-root"]);
        assert_eq!(ancestors("tenant-foox"), ["tenant-foox", "tenant-root"]);
        assert_eq!(ancestors("tenant-root"), ["tenant-root"]);
        assert_eq!(ancestors("default"), [""; 0]);
    }
}
