//! The scenarios. Those of a setup start in the order of this list, so the slow ones come first.

mod admission;
mod budgets;
mod certificates;
mod claim_sets;
mod deletion;
mod differential;
mod dra;
mod examples;
mod extender;
mod failover;
mod gangs;
mod helm;
mod holding;
mod idle_claims;
mod isolation;
mod lending;
mod monitoring;
mod mutators;
mod nodes;
mod operation;
mod outages;
mod owners;
mod placeholders;
mod placement;
mod plugin;
mod policies;
mod raw;
mod recipes;
mod recovery;
mod reviews;
mod roles;
mod scheduling;
mod settings;
mod simulator;
mod sticky;
mod sticky_chart;
mod typos;
mod upgrade;
mod usage;
mod workloads;
mod write_faults;

pub use self::budgets::tenant;
use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    [
        dra::scenarios(),
        deletion::scenarios(),
        differential::scenarios(),
        placement::scenarios(),
        claim_sets::scenarios(),
        gangs::scenarios(),
        lending::scenarios(),
        placeholders::scenarios(),
        nodes::scenarios(),
        recovery::scenarios(),
        scheduling::scenarios(),
        owners::scenarios(),
        isolation::scenarios(),
        idle_claims::scenarios(),
        holding::scenarios(),
        examples::scenarios(),
        recipes::scenarios(),
        budgets::scenarios(),
        workloads::scenarios(),
        raw::scenarios(),
        admission::scenarios(),
        typos::scenarios(),
        mutators::scenarios(),
        policies::scenarios(),
        operation::scenarios(),
        simulator::scenarios(),
        roles::scenarios(),
        helm::scenarios(),
        usage::scenarios(),
        sticky::scenarios(),
        sticky_chart::scenarios(),
        extender::scenarios(),
        failover::scenarios(),
        write_faults::scenarios(),
        outages::scenarios(),
        upgrade::scenarios(),
        settings::scenarios(),
        reviews::scenarios(),
        monitoring::scenarios(),
        certificates::scenarios(),
        plugin::scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
