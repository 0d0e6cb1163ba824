//! Command line of the simulator and the scenarios. `cargo xtask` is its only intended caller.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use gpuclaim_e2e::{chaos, demo, harness, scenarios, simulator, upgrade};

#[derive(Parser)]
#[command(about, version)]
enum Command {
    /// Play the nodes and KubeVirt of a local cluster until SIGTERM.
    Simulate {
        /// The folder that `cargo xtask up` keeps the cluster in.
        #[arg(long)]
        cluster_dir: PathBuf,
        #[arg(long, default_value = "sim")]
        kubevirt: KubeVirt,
    },
    /// Tell the stop-and-start story.
    Demo(harness::Place),
    /// Keep a busy cluster and its page running.
    DemoUi(harness::Place),
    /// Run the scenarios.
    Run(harness::Options),
    /// Run tenants against a faulty API server, and judge the promises.
    Chaos(chaos::Options),
    /// Measure how long a change of leader takes.
    Failover(chaos::failover::Options),
    /// Upgrade a cluster from another revision, and roll it back.
    Upgrade(upgrade::Options),
    /// Print what the scenarios' clusters are installed with, as JSON.
    Setups,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum KubeVirt {
    Sim,
    None,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = run(Command::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Simulate { cluster_dir, kubevirt } => {
            let filter = tracing_subscriber::EnvFilter::try_from_default_env()
                .unwrap_or_else(|_| "info,kube_client=off".into());
            tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).init();
            simulator::serve(&cluster_dir, kubevirt == KubeVirt::Sim).await
        }
        Command::Demo(place) => demo::run(&place).await,
        Command::DemoUi(place) => demo::lively::run(&place).await,
        Command::Run(options) => harness::run(&options, &scenarios::all()).await,
        Command::Chaos(options) => chaos::run(&options).await,
        Command::Failover(options) => chaos::failover::run(&options).await,
        Command::Upgrade(options) => upgrade::run(&options).await,
        Command::Setups => {
            println!("{}", serde_json::to_string(&harness::setups(&scenarios::all()))?);
            Ok(())
        }
    }
}
