//! Runs the real agent for one node, as its DaemonSet would: restarted when it exits, with a token bound to the node.
//!
//! `cargo xtask stop agent` and `start agent` work through the file `agent.stopped`, and the pid files kept here.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::Sysfs;
use super::pod_resources::SOCKET;
use crate::client::Client;
use crate::object::Object;
use crate::{SYSTEM_NAMESPACE, simulator};

const LOOK_EVERY: Duration = Duration::from_millis(100);
const RESTART_AFTER: Duration = Duration::from_secs(3);

pub struct Agent {
    client: Client,
    cluster_dir: PathBuf,
    node: Value,
}

impl Agent {
    pub fn new(client: &Client, cluster_dir: &Path, node: &Value) -> Self {
        Self { client: client.clone(), cluster_dir: cluster_dir.to_owned(), node: node.clone() }
    }

    /// Dropping the future kills the agent.
    pub async fn keep(self) {
        loop {
            while self.is_stopped() {
                sleep(LOOK_EVERY).await;
            }
            if let Err(error) = self.run().await {
                tracing::error!(node = self.node.name(), "the agent failed: {error:#}");
                sleep(RESTART_AFTER).await;
            }
        }
    }

    fn is_stopped(&self) -> bool {
        self.cluster_dir.join("agent.stopped").exists()
    }

    async fn run(&self) -> Result<()> {
        let mut child = self.spawn().await?;
        let pid = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
        let pid = pid.context("it has no pid")?;
        let pid_file = PidFile(self.file("pid"));
        fs::write(&pid_file.0, format!("{}\n", pid.as_raw_pid()))?;
        while !self.is_stopped() {
            if let Some(status) = child.try_wait()? {
                bail!("it ended ({status}); see {}", self.file("log").display());
            }
            sleep(LOOK_EVERY).await;
        }
        kill_process(pid, Signal::TERM)?;
        Ok(child.wait().await.map(drop)?)
    }

    async fn spawn(&self) -> Result<Child> {
        let folder = super::folder(&self.cluster_dir, self.node.name());
        let mut kubeconfig: Value =
            serde_json::from_slice(&fs::read(self.cluster_dir.join("kubeconfig"))?)?;
        let token = simulator::agent_token(&self.client, Some(&self.node)).await?;
        kubeconfig["users"][0]["user"] = json!({"token": token});
        if let Ok(proxy) = fs::read_to_string(self.cluster_dir.join("api-proxy.url")) {
            kubeconfig["clusters"][0]["cluster"]["server"] = proxy.into();
        }
        fs::write(folder.join("kubeconfig"), kubeconfig.to_string())?;

        let program = self.cluster_dir.join("run/gpuclaim-agent");
        let log = File::options().create(true).append(true).open(self.file("log"))?;
        Command::new(&program)
            .current_dir(&folder)
            .arg("--config")
            .arg(self.cluster_dir.join("agent.yaml"))
            .arg("--sysfs")
            .arg(Sysfs::of(&self.cluster_dir, self.node.name()).root())
            .args(["--kubeconfig=kubeconfig", "--procfs=proc", "--interval=1s"])
            .arg("--probe-address=127.0.0.1:0")
            .arg(format!("--pod-resources-socket=/proc/self/cwd/{SOCKET}"))
            .env("NODE_NAME", self.node.name())
            .env("POD_NAMESPACE", SYSTEM_NAMESPACE)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", program.display()))
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.cluster_dir.join(format!("agent-{}.{extension}", self.node.name()))
    }
}

struct PidFile(PathBuf);

impl Drop for PidFile {
    fn drop(&mut self) {
        // The cluster's folder may be gone already.
        let _ = fs::remove_file(&self.0);
    }
}
