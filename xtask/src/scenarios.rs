//! Builds and runs `gpuclaim-e2e`, which holds the scenarios and starts clusters through us.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::command::Run;
use crate::{cargo, harness, kind, signals, tools, upgrade};

const DEFAULT_CLUSTER: Cluster =
    if cfg!(target_os = "linux") { Cluster::Local } else { Cluster::Kind };

#[derive(Args)]
pub struct E2eOptions {
    /// Where to run them
    #[arg(long, value_enum, default_value_t = DEFAULT_CLUSTER)]
    cluster: Cluster,
    /// kind: keep the cluster afterwards
    #[arg(long)]
    keep: bool,
    /// kind: take the images from this folder, and build none
    #[arg(long, value_name = "FOLDER")]
    images: Option<PathBuf>,
    /// upgrade: build this git revision, upgrade a cluster from it, and roll back
    #[arg(long, value_name = "REV", conflicts_with_all = ["cluster", "keep", "images"])]
    from: Option<String>,
    /// upgrade: also keep that revision's objects and interface, as the release that CI compares with
    #[arg(long, requires = "from")]
    record: bool,
    /// The scenarios to run [default: all]
    names: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cluster {
    /// Kubernetes' control plane and our services as processes on loopback
    Local,
    /// Our images and charts on kind, which needs Docker or Podman
    Kind,
}

#[derive(Args)]
pub struct ChaosOptions {
    /// Decides the workload and the faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long to run at least; may be a fraction
    #[arg(long, default_value_t = 2.0)]
    minutes: f64,
}

pub fn demo(has_page: bool) -> Result<()> {
    cargo::build_programs()?;
    if !has_page {
        return run_demo();
    }
    tools::fetch(&tools::LOCAL_CLUSTER)?;
    let work_dir = harness::new_work_dir()?;
    let outcome = harness::command("demo-ui", &work_dir)?.run();
    // Ctrl-C is its ordinary end.
    harness::close_work_dir(&work_dir, if signals::interrupted() { Ok(()) } else { outcome })
}

pub fn e2e(options: &E2eOptions) -> Result<()> {
    if let Some(revision) = &options.from {
        ensure!(options.names == ["upgrade"], "--from goes with `cargo xtask e2e upgrade` only");
        return upgrade_from(revision, options.record);
    }
    if let Cluster::Kind = options.cluster {
        return kind::run(&options.names, options.images.as_deref(), options.keep);
    }
    ensure!(
        !options.keep && options.images.is_none(),
        "--keep and --images go with --cluster kind; `cargo xtask up` leaves a local cluster running"
    );
    cargo::build_programs()?;
    run_local(&options.names)
}

fn upgrade_from(revision: &str, record: bool) -> Result<()> {
    let commit = upgrade::resolve(revision)?;
    let checkout = upgrade::build(&commit)?;
    cargo::build_programs()?;
    let mut args = vec![format!("--commit={commit}"), format!("--checkout={}", checkout.display())];
    args.extend(record.then(|| "--record".into()));
    run_harness("upgrade", &args)
}

pub fn chaos(options: &ChaosOptions) -> Result<()> {
    cargo::build_programs()?;
    run_chaos(options.seed.unwrap_or_else(|| fastrand::u32(..).into()), options.minutes)
}

pub fn failover(rounds: u32) -> Result<()> {
    cargo::build_programs()?;
    run_harness("failover", &[format!("--rounds={rounds}")])
}

/// Needs the workspace to be built, as do [`run_local`] and [`run_chaos`].
pub fn run_demo() -> Result<()> {
    run_harness("demo", &[])
}

pub fn run_local(names: &[String]) -> Result<()> {
    run_harness("run", names)
}

pub fn run_chaos(seed: u64, minutes: f64) -> Result<()> {
    run_harness("chaos", &[format!("--seed={seed}"), format!("--minutes={minutes}")])
}

fn run_harness(subcommand: &str, args: &[String]) -> Result<()> {
    tools::fetch(&tools::LOCAL_CLUSTER)?;
    let work_dir = harness::new_work_dir()?;
    harness::close_work_dir(&work_dir, harness::command(subcommand, &work_dir)?.args(args).run())
}
