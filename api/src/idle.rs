//! What becomes of a claim's units while it is idle, and of its consumer when it expires.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::formats;

/// What a claim does with its units while it is idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum WhenIdle {
    /// Nobody else uses them.
    #[default]
    Keep,
    /// Borrowers may use them, and are stopped when the owner starts.
    Lend,
}

/// What becomes of the VM or pod that uses a claim when that expires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum OnExpiry {
    /// It runs on, and the claim is released when it has ended.
    #[default]
    Wait,
    /// It is stopped.
    Stop,
}

/// The pod that stands in for the owner of an idle or waiting claim.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placeholder {
    /// What it asks for with each unit, such as cpu: 12 and memory: 120Gi. The keys are cpu, memory,
    /// ephemeral-storage and hugepages-SIZE.
    #[schemars(schema_with = "formats::resources_per_unit")]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resources_per_unit: BTreeMap<String, Quantity>,
}
