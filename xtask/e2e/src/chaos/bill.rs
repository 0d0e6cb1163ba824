//! The usage that a run leaves behind, and whether it is right.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::checker::usage::{self, Checkpoint, Delays, Sighting, Sum};
use super::rig::Rig;
use crate::SYSTEM_NAMESPACE;
use crate::kinds::{LEASE, USAGE};
use crate::object::Object;

const POLL: Duration = Duration::from_millis(500);

/// Never ends.
pub async fn follow_checkpoints(rig: &Rig, all: &mut Vec<Checkpoint>) {
    loop {
        let lease = rig
            .admin
            .read(&LEASE.key(SYSTEM_NAMESPACE, "gpuclaim-controller").path())
            .await
            .unwrap_or_default();
        let time = lease
            .annotation("gpu.cozystack.io/usage-stored-until")
            .and_then(|it| it.parse::<Timestamp>().ok());
        let value = time
            .map(|it| it.as_second() as f64)
            .filter(|value| all.last().is_none_or(|last| last.value < *value));
        all.extend(value.map(|value| Checkpoint {
            value,
            seen: usage::now(),
            term: lease.text("/spec/acquireTime").into(),
        }));
        tokio::time::sleep(POLL).await;
    }
}

/// For a cluster that has been emptied.
pub async fn rows(rig: &Rig) -> Result<Vec<Value>> {
    rig.until("every GPUUsage to be closed", async || {
        let records = rig.admin.list(USAGE, "").await?;
        let open = records.iter().find(|it| it.label("gpu.cozystack.io/open").is_some());
        ensure!(open.is_none(), "there is {open:?}");
        Ok(())
    })
    .await?;
    let command = "gpu usage -A --from 2020-01-01 --by namespace,class,workload -o json";
    Ok(serde_json::from_str(&rig.local.kubectl(&Vec::from_iter(command.split(' '))).await?)?)
}

pub fn judge(sightings: &[Sighting], delays: &Delays, rows: &[Value]) -> Result<()> {
    let sums = usage::compare(sightings, delays, rows);
    let total = |of: fn(&Sum) -> f64| sums.values().map(of).sum::<f64>();
    let beyond = sums.values().filter(|sum| sum.error() > sum.allowed_at_best).count();
    println!(
        "usage\n  unit-seconds in the history: {:.0}\n  off by: {:.0}\n  allowed: {:.0}\n  sums off by more than 2 s a change: {beyond} of {}",
        total(|it| it.owed),
        total(Sum::error),
        total(|it| it.allowed),
        sums.len()
    );
    let wrong = Vec::from_iter(sums.iter().filter(|(_, sum)| sum.error() > sum.allowed));
    ensure!(wrong.is_empty(), "the stored usage is wrong: {wrong:#.1?}");
    // Else a controller that stored nothing would pass.
    ensure!(
        sums.values().any(|sum| sum.allowed < sum.owed / 2.0),
        "no claim was held for long enough to judge its usage"
    );
    Ok(())
}
