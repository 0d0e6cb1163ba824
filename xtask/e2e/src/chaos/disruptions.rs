//! What is done to processes, one disruption after another.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::proxy::Proxy;
use super::rig::Rig;
use super::{Counts, site, tenant};
use crate::kinds::POD;
use crate::object::Object;

const SERVICES: [&str; 6] =
    ["controller-0", "controller-1", "scheduler-0", "scheduler-1", "webhook-0", "webhook-1"];

#[derive(Clone, Copy)]
enum Disruption {
    PauseLeader,
    RestartApiServer,
    KillAll,
    KillWebhook,
    KillScheduler,
    StopLeader,
    KillLeader,
    KillLeaderInBind,
    KillLeaderInAllocation,
}

/// The first round is always finished, so that a short run on a slow machine has every kind of disruption too.
/// Later rounds leave longer pauses, since races between bookings need a leader at work.
pub async fn disrupt_until(
    rig: &Rig,
    proxy: &Proxy,
    mut dice: Rng,
    end: Instant,
) -> Result<Counts> {
    use Disruption::*;
    let mut round = [
        KillLeaderInBind,
        KillLeaderInAllocation,
        PauseLeader,
        RestartApiServer,
        KillAll,
        KillWebhook,
        KillScheduler,
        StopLeader,
        KillLeader,
    ];
    let (started, mut counts) = (Instant::now(), Counts::new());
    let mut longest_pause_ms = 14_000;
    loop {
        for disruption in round {
            sleep(Duration::from_millis(dice.u64(4_000..longest_pause_ms))).await;
            // None of them may end by itself.
            SERVICES.iter().try_for_each(|process| rig.pid(process).map(drop))?;
            if Instant::now() >= end && counts.len() == round.len() {
                return Ok(counts);
            }
            println!("{:5}s {}", started.elapsed().as_secs(), disruption.name());
            disruption.cause(rig, proxy, &mut dice).await.context(disruption.name())?;
            *counts.entry(disruption.name()).or_default() += 1;
        }
        dice.shuffle(&mut round);
        longest_pause_ms = 40_000;
    }
}

impl Disruption {
    fn name(self) -> &'static str {
        match self {
            Self::PauseLeader => "leader paused past its lease",
            Self::RestartApiServer => "API server killed",
            Self::KillAll => "all services killed",
            Self::KillWebhook => "webhook killed",
            Self::KillScheduler => "schedulers killed",
            Self::KillLeaderInBind => "leader killed within a bind",
            Self::KillLeaderInAllocation => "leader killed within a DRA allocation",
            Self::StopLeader => "leader stopped",
            Self::KillLeader => "leader killed",
        }
    }

    /// Returns when every process runs again.
    async fn cause(self, rig: &Rig, proxy: &Proxy, dice: &mut Rng) -> Result<()> {
        let pause = Duration::from_millis(dice.u64(..3_000));
        match self {
            Self::PauseLeader => {
                let leader = leader_after(rig, pause).await?;
                rig.signal(&leader, Signal::STOP)?;
                rig.until("another leader", async || {
                    ensure!(rig.lease().await?.0 != leader, "{leader} still holds the lease");
                    Ok(())
                })
                .await?;
                // It wakes with an old view, beside a leader that is at work.
                sleep(pause).await;
                rig.signal(&leader, Signal::CONT)
            }
            Self::RestartApiServer => restart(rig, "kube-apiserver").await,
            Self::KillAll => {
                for process in SERVICES {
                    rig.kill(process).await?;
                }
                start_pod_without_gpus(rig, dice.u32(..)).await.context("promise 5")?;
                tokio::try_join!(
                    rig.local.start("controller"),
                    rig.local.start("scheduler"),
                    rig.local.start("webhook")
                )
                .map(drop)
            }
            Self::KillWebhook => restart(rig, &format!("webhook-{}", dice.u8(..2))).await,
            Self::KillScheduler => {
                tokio::try_join!(restart(rig, "scheduler-0"), restart(rig, "scheduler-1")).map(drop)
            }
            Self::KillLeaderInBind => {
                kill_leader_at(rig, proxy, "/api/v1/namespaces/", "Binding").await
            }
            Self::KillLeaderInAllocation => {
                kill_leader_at(rig, proxy, "/apis/resource.k8s.io/", "allocationTimestamp").await
            }
            Self::StopLeader => {
                let leader = leader_after(rig, pause).await?;
                rig.local.stop(&leader).await?;
                rig.local.start(&leader).await
            }
            Self::KillLeader => restart(rig, &leader_after(rig, pause).await?).await,
        }
    }
}

/// Between the storing of the next such write and its answer.
async fn kill_leader_at(rig: &Rig, proxy: &Proxy, path: &str, text: &'static str) -> Result<()> {
    let leader = rig.leader().await?;
    let sent = proxy.swallow_reply(path.into(), text);
    timeout(Duration::from_mins(3), sent)
        .await
        .with_context(|| format!("no write had {text}"))??;
    restart(rig, &leader).await
}

/// Lets a leader that has only just been elected get to work.
async fn leader_after(rig: &Rig, pause: Duration) -> Result<String> {
    let leader = rig.leader().await?;
    sleep(pause).await;
    Ok(leader)
}

async fn restart(rig: &Rig, process: &str) -> Result<()> {
    rig.kill(process).await?;
    rig.local.start(process).await
}

async fn start_pod_without_gpus(rig: &Rig, serial: u32) -> Result<()> {
    let key = POD.key(site::NAMESPACES[0], &format!("no-gpu-{serial}"));
    let mut pod = tenant::pod(&key);
    pod["spec"]["nodeSelector"]["kubernetes.io/hostname"] = site::STEADY_NODE.into();
    rig.admin.create(&pod).await?;
    rig.until("a pod without GPUs to run", async || {
        let pod = rig.admin.read(&key.path()).await?;
        ensure!(pod.phase() == "Running", "it is {}", pod.phase());
        Ok(())
    })
    .await?;
    Ok(rig.admin.delete(&key).await?)
}
