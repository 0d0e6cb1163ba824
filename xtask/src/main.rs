//! Development tasks: generated files, local clusters, images and the test command.

mod alerts;
mod bench;
mod cargo;
mod checks;
mod cluster;
mod command;
mod dist;
mod generate;
mod harness;
mod images;
mod kind;
mod packages;
mod scenarios;
mod signals;
mod tools;
mod upgrade;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::cluster::{Folder, UpOptions};

/// Of the whole workspace, its images and its charts.
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The folders in charts/ that can be installed, the umbrella first.
const CHARTS: [&str; 6] = [
    "gpuclaim",
    "gpuclaim-crds",
    "gpuclaim-webhook",
    "gpuclaim-controller",
    "gpuclaim-scheduler",
    "gpuclaim-agent",
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks for gpuclaim")]
enum Task {
    /// Show a VM keep its GPUs through a stop and a start, on a cluster of its own
    Demo {
        /// Instead, keep a busy cluster and the page of `kubectl gpu ui` running until Ctrl-C
        #[arg(long)]
        ui: bool,
    },
    /// Run everything that CI checks
    Test {
        /// For a first answer: fewer simulated histories, and of the checks on a cluster only the demo
        #[arg(long)]
        quick: bool,
    },
    /// Run the end-to-end scenarios
    E2e(scenarios::E2eOptions),
    /// Run tenants against a faulty API server, and judge the promises
    Chaos(scenarios::ChaosOptions),
    /// Measure how long no order is bound after the leader is killed or stopped
    Failover {
        /// How often to do each
        #[arg(long, default_value_t = 5)]
        rounds: u32,
    },
    /// Unit-test the alerts, and parse the dashboard's queries
    Alerts,
    /// Run the benchmarks, on optimised builds
    Bench(bench::Options),
    /// Write the CRDs into their chart
    Crds(generate::Options),
    /// Write all generated files: CRDs, the charts' schemas and the references in docs/
    Generate(generate::Options),
    /// Build the services' images as OCI archives
    Images(images::Options),
    /// Build the files that a tag publishes, or try them on local clusters
    Dist(dist::Options),
    /// Build against the packaged api crate and install from git, as others would
    Packages,
    /// Start a local cluster and leave it running
    Up(UpOptions),
    /// End the local cluster
    Down,
    /// Stop a service of the local cluster
    Stop {
        /// webhook, controller or agent; or one process, such as controller-0 or kube-apiserver
        name: String,
    },
    /// Start whatever part of a service is not running
    Start {
        /// webhook, controller or agent; or one process, such as controller-0 or kube-apiserver
        name: String,
    },
    /// Fetch the pinned Kubernetes tools, and print where they are
    Tools {
        /// Which ones [default: those of the local cluster]
        names: Vec<String>,
    },
    #[command(hide = true)]
    Switch(cluster::switch::Options),
    #[command(hide = true)]
    Keeper(cluster::keeper::Options),
    #[command(hide = true)]
    Member { name: String, keeper: i32 },
}

fn main() -> ExitCode {
    // Fails only if a provider is installed already.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; kube uses it too")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    signals::install()?;
    match task {
        Task::Demo { ui } => scenarios::demo(ui),
        Task::Test { quick } => checks::run(quick),
        Task::E2e(options) => scenarios::e2e(&options),
        Task::Chaos(options) => scenarios::chaos(&options),
        Task::Failover { rounds } => scenarios::failover(rounds),
        Task::Alerts => alerts::check().inspect(|()| println!("the alerts and the dashboard pass")),
        Task::Bench(options) => bench::run(&options),
        Task::Crds(options) => {
            cargo::build(&["--example", "print_crds"])?;
            generate::crds(&options)
        }
        Task::Generate(options) => {
            cargo::build(&["--examples"])?;
            generate::all(&options)
        }
        Task::Images(options) => images::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::Packages => packages::check(),
        Task::Up(options) => cluster::up(&Folder::from_env()?, &options),
        Task::Down => cluster::down(&Folder::from_env()?),
        Task::Stop { name } => cluster::stop(&Folder::from_env()?, &name),
        Task::Start { name } => cluster::start(&Folder::from_env()?, &name),
        Task::Tools { names } => tools::print(&names),
        Task::Switch(options) => cluster::switch::run(&Folder::from_env()?, &options),
        Task::Keeper(options) => cluster::keeper::run(&Folder::from_env()?, &options),
        Task::Member { name, keeper } => {
            cluster::keeper::become_member(&Folder::from_env()?, &name, keeper)
        }
    }
}

/// The top of the checkout.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}
