//! GPUs that come through Dynamic Resource Allocation.

mod claims;
mod devices;
mod kubernetes;
mod race;
mod side_doors;

use serde_json::Value;

use crate::harness::{Scenario, Setup};
use crate::object::Object;

/// With the DRA features that are on by default from Kubernetes 1.36.
const ALPHA: Setup = Setup {
    name: "dra-alpha",
    values: &["global.lostCapacityGrace=3s"],
    kubevirt: true,
    dra: "alpha",
};

fn is_refused_by_the_guard(pod: &Value) -> bool {
    pod.condition("PodScheduled").text("/message").contains("allocation.gpu.cozystack.io")
}

pub fn scenarios() -> Vec<Scenario> {
    [
        race::scenarios(),
        claims::scenarios(),
        devices::scenarios(),
        kubernetes::scenarios(),
        side_doors::scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
