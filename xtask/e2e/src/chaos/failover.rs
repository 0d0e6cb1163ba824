//! `cargo xtask failover`: measures how long no order is bound after the leader is killed or stopped.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::json;

use super::rig::Rig;
use super::site;
use crate::harness::{Build, Place, Setup};
use crate::kinds::CLAIM;
use crate::object::{Object, blank};

const SETUP: Setup =
    Setup { name: "failover", values: &["agent.enabled=false"], kubevirt: true, dra: "stock" };
/// How often a leader renews its lease.
const RENEWAL_MS: u64 = 2_000;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// How often each is measured
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

pub async fn run(options: &Options) -> Result<()> {
    let local = options.place.local(SETUP.name);
    let work = async {
        local.up(&SETUP, &[]).await?;
        let rig = Rig::new(&local, Duration::from_secs(options.place.patience)).await?;
        site::build(&rig).await?;
        for (fate, signal) in
            [("stopped (SIGTERM)", Signal::TERM), ("killed (SIGKILL)", Signal::KILL)]
        {
            let mut times = Vec::new();
            for _ in 0..options.rounds {
                times.push(measure(&rig, signal).await?);
            }
            times.sort();
            let [least, median, most] =
                [0, times.len() / 2, times.len() - 1].map(|index| times[index].as_secs_f64());
            println!(
                "leader {fate}: bound again after {median:.2} s (median of {}; {least:.2} to {most:.2} s)",
                times.len()
            );
        }
        Ok(())
    };
    local.ended_after(work).await
}

/// From the signal until an order is Bound that the old leader cannot have seen in its term.
async fn measure(rig: &Rig, signal: Signal) -> Result<Duration> {
    let leader = rig.leader().await?;
    // Anywhere between two renewals.
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..RENEWAL_MS))).await;
    let started = Instant::now();
    rig.signal(&leader, signal)?;
    rig.until("the leader to end or hand over", async || {
        let is_replaced = rig.pid(&leader).is_err() || rig.lease().await?.0 != leader;
        ensure!(is_replaced, "{leader} runs and holds the lease");
        Ok(())
    })
    .await?;
    let key = CLAIM.key(site::NAMESPACES[0], "probe");
    rig.admin.create(&blank(&key).spec(json!({"className": site::CLASSES[0]}))).await?;
    rig.until("the order to be bound", async || {
        ensure!(rig.admin.read(&key.path()).await?.phase() == "Bound", "it is not");
        Ok(())
    })
    .await?;
    let took = started.elapsed();
    rig.admin.delete(&key).await?;
    rig.local.stop(&leader).await?;
    rig.local.start(&leader).await?;
    Ok(took)
}
