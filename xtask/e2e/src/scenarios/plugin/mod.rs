//! `kubectl gpu`, typed into a shell. Each scenario's transcript is kept in `xtask/e2e/snapshots`.

mod admin;
mod idle_claims;
mod machines;
mod notices;
mod shell;
mod tenant;

use crate::harness::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    [
        tenant::scenarios(),
        notices::scenarios(),
        admin::scenarios(),
        idle_claims::scenarios(),
        machines::scenarios(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
