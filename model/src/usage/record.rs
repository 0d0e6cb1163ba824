//! The names and labels of GPUUsage records, and which of them a reader needs.

use std::collections::BTreeMap;

use gpuclaim_api::names::{USAGE_MONTH_LABEL, USAGE_NAMESPACE_LABEL, USAGE_OPEN_LABEL};
use gpuclaim_api::{GPUUsage, GPUUsageSpec};
use serde::Deserialize;

use super::{Month, Payer};

pub const PATH: &str = "/apis/gpu.cozystack.io/v1alpha1/gpuusages";

/// All that a reader needs of one.
#[derive(Deserialize)]
pub struct Stored {
    pub spec: GPUUsageSpec,
}

impl Payer {
    /// What the names of its records start with. The month follows.
    pub fn prefix(&self) -> String {
        format!("{}.{:.8}.", self.namespace, self.uid.as_str())
    }
}

pub(super) fn object(payer: &Payer, spec: GPUUsageSpec, is_open: bool) -> GPUUsage {
    let labels = [(USAGE_MONTH_LABEL, &*spec.month), (USAGE_NAMESPACE_LABEL, &spec.namespace)];
    let labels = labels.into_iter().chain(is_open.then_some((USAGE_OPEN_LABEL, "true")));
    let labels = BTreeMap::from_iter(labels.map(|(key, value)| (key.into(), value.into())));
    let mut record = GPUUsage::new(&format!("{}{}", payer.prefix(), spec.month), spec);
    record.metadata.labels = Some(labels);
    record
}

/// Selects the records that have stayed open since before a month. That happens while there is no leader, and
/// a reader of that month then needs all records from the oldest of these on. There are none after `current`.
pub fn left_open_before(month: Month, current: Month) -> String {
    format!("{USAGE_OPEN_LABEL},{USAGE_MONTH_LABEL} notin ({})", listed(month, current))
}

/// Selects what a reader of these months needs, given what [`left_open_before`] has selected.
pub fn bearing_on(first: Month, last: Month, left_open: &[GPUUsageSpec]) -> String {
    let oldest = left_open.iter().filter_map(|it| it.month.parse().ok()).fold(first, Month::min);
    format!("{USAGE_MONTH_LABEL} in ({})", listed(oldest, last))
}

fn listed(first: Month, last: Month) -> String {
    Vec::from_iter(first.through(last.max(first)).map(|month| month.to_string())).join(",")
}
