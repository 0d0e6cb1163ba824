//! The scenarios. Those of a setup start in the order of this list, so the slow ones come first.

mod failover;
mod helm;
mod roles;
mod simulator;
mod sticky;
mod sticky_chart;
mod usage;

use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    [
        simulator::scenarios(),
        roles::scenarios(),
        helm::scenarios(),
        usage::scenarios(),
        sticky::scenarios(),
        sticky_chart::scenarios(),
        failover::scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
