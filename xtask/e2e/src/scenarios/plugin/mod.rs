//! `kubectl gpu`, typed into a shell. Each scenario's transcript is kept in `xtask/e2e/snapshots`.

mod admin;
mod claim_sets;
mod cozystack;
mod dra;
mod idle_claims;
mod machines;
mod notices;
mod page;
mod shell;
mod slips;
mod tenant;
mod usage;

use crate::harness::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [
        tenant::scenarios(),
        claim_sets::scenarios(),
        dra::scenarios(),
        notices::scenarios(),
        admin::scenarios(),
        idle_claims::scenarios(),
        machines::scenarios(),
        cozystack::scenarios(),
        slips::scenarios(),
        usage::scenarios(),
        page::scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
