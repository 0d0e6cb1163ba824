//! Builds and runs `gpuclaim-e2e`, which holds the scenarios and starts clusters through us.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::command::Run;
use crate::{cargo, tools};

#[derive(Args)]
pub struct E2eOptions {
    /// Where to run them
    #[arg(long, value_enum, default_value_t = Cluster::Local)]
    cluster: Cluster,
    /// The scenarios to run [default: all]
    names: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cluster {
    /// Kubernetes' control plane and our services as processes on loopback
    Local,
}

#[derive(Args)]
pub struct ChaosOptions {
    /// Decides the workload and the faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long to run; may be a fraction
    #[arg(long, default_value_t = 2.0)]
    minutes: f64,
}

pub fn demo() -> Result<()> {
    cargo::build_programs()?;
    run_harness("demo", &[])
}

pub fn e2e(options: &E2eOptions) -> Result<()> {
    cargo::build_programs()?;
    match options.cluster {
        Cluster::Local => run_local(&options.names),
    }
}

pub fn chaos(options: &ChaosOptions) -> Result<()> {
    cargo::build_programs()?;
    run_chaos(options.seed.unwrap_or_else(|| fastrand::u32(..).into()), options.minutes)
}

/// Needs the workspace to be built, as does [`run_chaos`].
pub fn run_local(names: &[String]) -> Result<()> {
    run_harness("run", names)
}

pub fn run_chaos(seed: u64, minutes: f64) -> Result<()> {
    run_harness("chaos", &[format!("--seed={seed}"), format!("--minutes={minutes}")])
}

/// Each run has a folder of its own, which stays only if the run fails.
fn run_harness(subcommand: &str, args: &[String]) -> Result<()> {
    tools::fetch(&tools::LOCAL_CLUSTER)?;
    let runs = cargo::target_dir()?.join("e2e");
    fs::create_dir_all(&runs)?;
    let work_dir = tempfile::Builder::new().prefix("").rand_bytes(4).tempdir_in(runs)?.keep();
    Command::new(cargo::built("gpuclaim-e2e")?)
        .current_dir(crate::root())
        .arg(subcommand)
        .arg("--xtask")
        .arg(cargo::built("xtask")?)
        .arg("--work-dir")
        .arg(&work_dir)
        .args(args)
        .run()
        .with_context(|| format!("the run failed; its logs are in {}", work_dir.display()))?;
    fs::remove_dir_all(&work_dir).with_context(|| format!("cannot remove {}", work_dir.display()))
}
