//! A class's queue, as every user may see it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The orders that wait. It names no claim and no namespace: a tenant knows its own by their UIDs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Queue {
    /// How many orders wait.
    pub length: u32,

    /// The first 100 of them, in the order in which free units are offered. One that does not fit is passed over.
    #[schemars(length(max = 100))]
    pub head: Vec<QueueEntry>,
}

impl Queue {
    /// The most entries in [`Self::head`].
    pub const MOST_ENTRIES: usize = 100;
}

/// One order that waits.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct QueueEntry {
    /// The UID of its GPUClaim.
    pub uid: String,

    /// The units that it lacks.
    pub units: u32,

    /// Its priority, after any cap.
    pub priority: i32,

    /// Whether it is a Lost claim, which comes before all others.
    pub lost: bool,

    /// The time by which it is ranked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
}
