//! GPUs that come through Dynamic Resource Allocation.

mod claims;
mod devices;
mod kubernetes;
mod race;
mod side_doors;

use crate::harness::{Scenario, Setup};

/// With the DRA features that are on by default from Kubernetes 1.36.
const ALPHA: Setup = Setup {
    name: "dra-alpha",
    values: &["global.lostCapacityGrace=3s"],
    kubevirt: true,
    dra: "alpha",
};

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
