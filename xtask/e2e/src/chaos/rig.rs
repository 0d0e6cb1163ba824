//! A local cluster whose processes can be killed and paused.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::client::Client;
use crate::harness::Local;
use crate::kinds::LEASE;
use crate::object::Object;

const POLL: Duration = Duration::from_millis(50);

/// Unlike a scenario's cluster, it keeps no copy of every object, which a long run could not afford.
pub struct Rig {
    pub admin: Client,
    pub local: Local,
    patience: Duration,
}

impl Rig {
    pub async fn new(local: &Local, patience: Duration) -> Result<Self> {
        let admin = Client::from_kubeconfig(&local.path("kubeconfig")).await?;
        Ok(Self { admin, local: local.clone(), patience })
    }

    /// Repeats `attempt` until it succeeds. When patience runs out, its last error says what was seen instead.
    pub async fn until<T>(&self, what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let asked = Instant::now();
            match attempt().await {
                Err(_) if started.elapsed() < self.patience => {
                    tokio::time::sleep(POLL.max(asked.elapsed() * 4)).await
                }
                outcome => {
                    return outcome
                        .with_context(|| format!("waited {:?} in vain for {what}", self.patience));
                }
            }
        }
    }

    /// The name of the process that renews the Lease.
    pub async fn leader(&self) -> Result<String> {
        let (_, before) = self.until("a holder of the lease", async || self.lease().await).await?;
        self.until("a renewal of the lease", async || {
            let (holder, renewed) = self.lease().await?;
            ensure!(renewed != before, "{holder} last renewed it at {renewed}");
            Ok(holder)
        })
        .await
    }

    /// Its holder, and the time of its last renewal.
    pub async fn lease(&self) -> Result<(String, String)> {
        let lease =
            self.admin.read(&LEASE.key("gpuclaim-system", "gpuclaim-controller").path()).await?;
        ensure!(!lease.text("/spec/holderIdentity").is_empty(), "it is free");
        Ok((lease.text("/spec/holderIdentity").into(), lease.text("/spec/renewTime").into()))
    }

    /// Kills a process without warning, and returns once it is gone.
    pub async fn kill(&self, process: &str) -> Result<()> {
        self.signal(process, Signal::KILL)?;
        self.local.stop(process).await
    }

    pub fn signal(&self, process: &str, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid(process)?, signal)?)
    }

    /// The cluster's keeper removes the file before the number can be used again.
    pub fn pid(&self, process: &str) -> Result<Pid> {
        let text =
            fs::read_to_string(self.local.path(&format!("{process}.pid"))).unwrap_or_default();
        let pid = text.trim().parse().ok().filter(|pid| *pid > 1).and_then(Pid::from_raw);
        pid.with_context(|| format!("{process} is not running: see its log"))
    }
}
