//! `cargo xtask up`: brings a whole cluster up, or leaves nothing of it.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::chart::Chart;
use super::checkout::Checkout;
use super::control_plane::{Dra, FEATURE_GATES};
use super::member::{Member, Ready};
use super::ports::Ports;
use super::process::{self, Process};
use super::services::Services;
use super::{Folder, NAMESPACE, control, control_plane, credentials, keeper};
use crate::command::variable;
use crate::tools::{self, Tools};
use crate::{cargo, signals};

/// Names a folder with the webhook's and the controller's binaries, to run in the place of cargo's.
pub const BINARIES_VARIABLE: &str = "XTASK_BINARIES_DIR";

#[derive(Args)]
pub struct UpOptions {
    /// A value of the umbrella chart, such as global.whenNotReady=deny or webhook.enabled=false
    #[arg(long = "set", value_name = "KEY=VALUE")]
    values: Vec<String>,
    /// Simulate KubeVirt, or have none
    #[arg(long, value_parser = ["sim", "none"], default_value = "sim")]
    kubevirt: String,
    /// How much of Dynamic Resource Allocation Kubernetes has
    #[arg(long, value_enum, default_value = "stock")]
    dra: Dra,
    /// Run optimised builds
    #[arg(long)]
    release: bool,
    /// Run the binaries as they are
    #[arg(long)]
    no_build: bool,
    /// No simulator: nothing runs pods or agents, and no other project's kinds are served
    #[arg(long, conflicts_with = "kubevirt")]
    no_simulator: bool,
    /// Have our services reach the API server through this proxy
    #[arg(long, value_name = "URL")]
    api_proxy: Option<String>,
    /// Take the charts and the services from this other checkout, which must be built
    #[arg(long, value_name = "FOLDER", conflicts_with = "release")]
    checkout: Option<PathBuf>,
}

pub fn up(folder: &Folder, options: &UpOptions) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "the local cluster needs Linux; elsewhere, use `cargo xtask e2e --cluster kind`"
    );
    let owner = owner()?;
    let lock = folder.lock()?;
    let tools = tools::fetch(&tools::LOCAL_CLUSTER)?;
    // Before the build, so that a mistyped value is reported at once.
    let umbrella = Checkout::at(options.checkout.as_deref())?.chart("gpuclaim");
    let chart = Chart::render(tools.path(&tools::HELM), &umbrella, &options.values)?;
    if owner.is_none() && !options.no_build {
        if options.release {
            cargo::build(&["--bins", "--release"])?
        } else {
            cargo::build_programs()?
        }
    }
    let binaries = cargo::target_dir()?.join(if options.release { "release" } else { "debug" });

    let started = Instant::now();
    process::end(&Process::all(folder), Duration::ZERO);
    folder.reset()?;
    let _deferral = signals::defer();
    keeper::spawn(folder, lock, owner)
        .and_then(|ports| populate(folder, options, &tools, chart, ports, &binaries))
        .inspect_err(|_| control::end_all(folder))?;

    let root = folder.root().display();
    println!("The cluster is up, after {:.1?}. To use it:", started.elapsed());
    println!("  export KUBECONFIG=\"{root}/kubeconfig\" PATH=\"{root}/bin:$PATH\"");
    Ok(())
}

/// The process that the cluster must not outlive.
fn owner() -> Result<Option<i32>> {
    let Some(text) = variable("XTASK_OWNER_PID") else { return Ok(None) };
    let pid = text.parse().ok().filter(|pid| Process::with_pid(*pid).is_some());
    pid.map(Some)
        .with_context(|| format!("XTASK_OWNER_PID is {text:?}, which is no running process"))
}

fn populate(
    folder: &Folder,
    options: &UpOptions,
    tools: &Tools,
    mut chart: Chart,
    ports: Ports,
    binaries: &Path,
) -> Result<()> {
    for tool in [&tools::KUBECTL, &tools::HELM] {
        symlink(tools.path(tool), folder.path("bin").join(tool.name))?;
    }
    for plugin in ["kubectl-gpu", "kubectl_complete-gpu"] {
        symlink(binaries.join(plugin), folder.path("bin").join(plugin))?;
    }
    let other = options.checkout.as_deref().map(|root| Checkout::at(Some(root))).transpose()?;
    let services = other.as_ref().map_or(binaries, Checkout::binaries);
    control::set_agent_program(folder, services)?;
    eprintln!("starting etcd and the API server");
    folder.write(FEATURE_GATES, options.dra.feature_gates())?;
    control_plane::start_api_server(folder, tools, ports, options.dra)?;

    eprintln!("applying the charts");
    if chart.managed_secret().is_some() {
        chart.route_hooks(ports.balancer(), None);
    } else {
        let service = format!("gpuclaim-webhook.{NAMESPACE}.svc");
        credentials::write_certificate(folder, "ca.crt", "tls/tls", &service)?;
        chart.route_hooks(ports.balancer(), Some(&folder.read("ca.crt")?));
    }
    chart.apply(folder)?;

    if !options.no_simulator {
        eprintln!("starting the simulator");
        match chart.container("agent") {
            Some(_) => folder.write(control::AGENT_SETTINGS, chart.settings("agent")?)?,
            None => folder.write(control::AGENT_STOPPED, "")?,
        }
        if let Some(url) = &options.api_proxy {
            // For the agents, which the simulator starts.
            folder.write("api-proxy.url", url)?;
        }
        let args = vec![
            "simulate".into(),
            format!("--cluster-dir={}", folder.root().display()),
            format!("--kubevirt={}", options.kubevirt),
        ];
        let ready = Ready::Wrote("simulator.ready".into());
        let simulator = Member::new("simulator", &binaries.join("gpuclaim-e2e"), args, ready);
        Member::start_all(folder, &[simulator])?;
    }

    eprintln!("starting Kubernetes' controllers, the scheduler and our services");
    control_plane::start_controllers(folder, tools)?;
    let server =
        options.api_proxy.clone().unwrap_or_else(|| format!("https://{}", ports.api_server()));
    let given = variable(BINARIES_VARIABLE).map(std::path::absolute).transpose()?;
    let binaries = given.as_deref().unwrap_or(services);
    let services = Services { folder, chart: &chart, ports, binaries, server };
    services.start()?;
    services.start_scheduler(tools.path(&tools::SCHEDULER))?;
    control_plane::wait_for_controllers(folder)?;
    folder.write(keeper::COMPLETE, "")
}
