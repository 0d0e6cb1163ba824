//! A cluster for scenarios: a local one that `xtask` starts for us, or one that is given by a kubeconfig.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::task::JoinSet;

use super::Setup;
use super::history::History;
use crate::client::Client;
use crate::object::Object;
use crate::simulator::hardware::Sysfs;
use crate::simulator::{Nodes, Simulator};

/// Where clusters come from, and where their files go.
#[derive(Clone, clap::Args)]
pub struct Place {
    /// The xtask binary, which starts local clusters
    #[arg(long)]
    pub xtask: PathBuf,
    /// For clusters, logs and reports
    #[arg(long)]
    pub work_dir: PathBuf,
    /// Seconds until a wait fails
    #[arg(long, env = "E2E_PATIENCE", default_value_t = 120)]
    pub patience: u64,
}

impl Place {
    /// The local cluster of that name, which need not be up.
    pub fn local(&self, name: &str) -> Local {
        Local { xtask: self.xtask.clone(), folder: self.work_dir.join(name) }
    }
}

/// A cluster of processes on this machine. It ends with this process at the latest.
#[derive(Clone)]
pub struct Local {
    xtask: PathBuf,
    folder: PathBuf,
}

impl Local {
    /// `more` are further arguments of `cargo xtask up`.
    pub async fn up(&self, setup: &Setup, more: &[&str]) -> Result<()> {
        let mut args = vec![
            "up",
            "--kubevirt",
            if setup.kubevirt { "sim" } else { "none" },
            "--dra",
            setup.dra,
        ];
        args.extend(setup.values.iter().flat_map(|value| ["--set", value]));
        self.xtask(&[&args, more].concat()).await
    }

    /// Runs `work` and ends the cluster, also after a failure or Ctrl-C.
    pub async fn ended_after<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let interrupted = crate::interruption()?;
        let outcome = tokio::select! {
            biased;
            () = interrupted => Err(anyhow!("interrupted")),
            outcome = work => outcome,
        };
        let down = self.xtask(&["down"]).await;
        outcome.and_then(|value| down.map(|()| value))
    }

    /// Stops a service, or one process such as `controller-0`.
    pub async fn stop(&self, name: &str) -> Result<()> {
        self.xtask(&["stop", name]).await
    }

    /// Starts whatever part of a service is not running, and waits until it is ready.
    pub async fn start(&self, name: &str) -> Result<()> {
        self.xtask(&["start", name]).await
    }

    /// Starts what is stopped of the services that the chart has.
    pub async fn start_services(&self) -> Result<()> {
        for service in ["webhook", "controller", "scheduler", "agent"] {
            if self.path(&format!("{service}.yaml")).exists() {
                self.start(service).await?;
            }
        }
        Ok(())
    }

    /// Restarts the controller with one of its settings changed, and returns the value that it had.
    pub async fn reconfigure_controller(&self, key: &str, value: Value) -> Result<Value> {
        let file = self.path("controller.yaml");
        let mut settings: Value = serde_saphyr::from_str(&fs::read_to_string(&file)?)?;
        let old = std::mem::replace(&mut settings[key], value);
        self.stop("controller").await?;
        fs::write(&file, settings.to_string())?;
        self.start("controller").await?;
        Ok(old)
    }

    /// Restarts the controller with a variable set, or without it.
    pub async fn restart_controller_with(&self, variable: &str, value: Option<&str>) -> Result<()> {
        self.stop("controller").await?;
        for replica in 0..2 {
            let file = self.path(&format!("run/controller-{replica}.json"));
            let member: Value = serde_json::from_str(&fs::read_to_string(&file)?)?;
            fs::write(&file, member.with(json!({"env": {variable: value}})).to_string())?;
        }
        self.start("controller").await
    }

    /// What kubectl prints, as the cluster's admin.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        let output = Command::new(self.path("bin/kubectl"))
            .args(args)
            .arg("--request-timeout=60s")
            // Where it finds the plugin.
            .env("PATH", self.path("bin"))
            .env("KUBECONFIG", self.path("kubeconfig"))
            .env("KUBECACHEDIR", self.path("run/kubectl-cache"))
            .kill_on_drop(true)
            .output()
            .await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`kubectl {}` failed:\n{complaint}", args.join(" "));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Where one of xtask's pinned tools is, once it has been fetched.
    pub async fn tool(&self, name: &str) -> Result<PathBuf> {
        let output =
            Command::new(&self.xtask).args(["tools", name]).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "no {name}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim_end().into())
    }

    pub fn sysfs(&self, node: &str) -> Sysfs {
        Sysfs::of(&self.folder, node)
    }

    /// A file of the cluster, such as `controller-0.log`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The head and the body of an answer from a process's probes, whose address is in its log.
    pub async fn probe(&self, process: &str, path: &str) -> Result<(String, String)> {
        let log = fs::read_to_string(self.path(&format!("{process}.log")))?;
        let start = log
            .lines()
            .rfind(|line| line.contains(r#""probes":"#))
            .context("it has not started")?;
        let start: Value = serde_json::from_str(start)?;
        let mut stream = TcpStream::connect(start.text("/probes")).await?;
        let request = format!("GET {path} HTTP/1.1\r\nhost: probes\r\nconnection: close\r\n\r\n");
        stream.write_all(request.as_bytes()).await?;
        let mut answer = String::new();
        tokio::time::timeout(Duration::from_secs(30), stream.read_to_string(&mut answer)).await??;
        let (head, body) = answer.split_once("\r\n\r\n").context("the answer is cut off")?;
        Ok((head.into(), body.into()))
    }

    /// The name and the text of each log of our services and the simulator.
    pub fn logs(&self) -> Vec<(String, String)> {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut logs: Vec<_> = files
            .filter_map(|file| {
                let name = file.file_name().to_str()?.strip_suffix(".log")?.to_owned();
                let ours = ["webhook", "controller", "scheduler", "agent", "simulator"];
                ours.iter().find(|service| name.starts_with(*service))?;
                Some((name, String::from_utf8_lossy(&fs::read(file.path()).ok()?).into_owned()))
            })
            .collect();
        logs.sort();
        logs
    }

    /// Any of its commands, on this cluster.
    pub async fn xtask(&self, args: &[&str]) -> Result<()> {
        let output = Command::new(&self.xtask)
            .args(args)
            .env("XTASK_CLUSTER_DIR", &self.folder)
            .env("XTASK_OWNER_PID", std::process::id().to_string())
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await
            .with_context(|| format!("cannot run {}", self.xtask.display()))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`xtask {}` failed:\n{complaint}", args.join(" "));
        Ok(())
    }
}

/// A cluster that is up, with a record of what happens in it.
pub struct Cluster {
    pub admin: Client,
    pub local: Option<Local>,
    pub(super) patience: Duration,
    pub(super) history: History,
    _simulator: JoinSet<()>,
}

impl Cluster {
    pub async fn of(place: &Place, local: &Local) -> Result<Self> {
        let admin = Client::from_kubeconfig(&local.path("kubeconfig")).await?;
        Ok(Self::new(place, admin, Some(local.clone()), JoinSet::new()).await)
    }

    /// A cluster that has gpuclaim installed and no simulator: ours runs in this process, and leaves real nodes alone.
    pub async fn given(place: &Place, kubeconfig: &Path, setup: &Setup) -> Result<Self> {
        let admin = Client::from_kubeconfig(kubeconfig).await?;
        let simulator = Simulator::install(&admin, Nodes::WithoutKubelet, setup.kubevirt).await?;
        let mut running = JoinSet::new();
        running.spawn(async move { simulator.run().await });
        Ok(Self::new(place, admin, None, running).await)
    }

    async fn new(place: &Place, admin: Client, local: Option<Local>, running: JoinSet<()>) -> Self {
        let history = History::start(&admin).await;
        let patience = Duration::from_secs(place.patience);
        Self { admin, local, patience, history, _simulator: running }
    }
}
