//! `xtask switch`: changes one component of a running cluster to another revision or to other values.
//!
//! As under `helm upgrade`, the chart's objects change first, and the replicas follow one at a time.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use super::chart::Chart;
use super::checkout::Checkout;
use super::ports::Ports;
use super::services::Services;
use super::{Folder, REPLICAS, control};
use crate::tools;

#[derive(Args)]
pub struct Options {
    #[arg(value_parser = ["crds", "controller", "webhook", "scheduler", "agent"])]
    component: String,
    /// The checkout that it runs from now [default: ours]
    #[arg(long, value_name = "FOLDER")]
    from: Option<PathBuf>,
    /// The checkout that it is to run from [default: ours]
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
    /// A value of the component's chart
    #[arg(long = "set", value_name = "KEY=VALUE")]
    values: Vec<String>,
}

pub fn run(folder: &Folder, options: &Options) -> Result<()> {
    let (tools, ports) = (tools::fetch(&tools::LOCAL_CLUSTER)?, Ports::load(folder)?);
    let (from, to) = (Checkout::at(options.from.as_deref())?, Checkout::at(options.to.as_deref())?);
    let (before, mut chart) = (render(folder, &from, options)?, render(folder, &to, options)?);
    chart.route_hooks(ports.balancer(), None);
    chart.apply(folder)?;
    before.prune(folder, &chart)?;

    let component = options.component.as_str();
    if component == "agent" {
        return restart_agents(folder, &chart, to.binaries());
    }
    let server = format!("https://{}", ports.api_server());
    let services = Services { folder, chart: &chart, ports, binaries: to.binaries(), server };
    for replica in REPLICAS {
        if before.container(component).is_some() {
            control::stop(folder, &format!("{component}-{replica}"))?;
        }
        // The chart has this component alone, and replicas that run are left as they are.
        services.start()?;
        services.start_scheduler(tools.path(&tools::SCHEDULER))?;
    }
    Ok(())
}

/// Empty if that revision has no such component.
fn render(folder: &Folder, checkout: &Checkout, options: &Options) -> Result<Chart> {
    let chart = checkout.chart(&format!("gpuclaim-{}", options.component));
    if !chart.exists() {
        return Ok(Chart::default());
    }
    Chart::render_upgrade(folder, &chart, &options.values)
}

fn restart_agents(folder: &Folder, chart: &Chart, binaries: &Path) -> Result<()> {
    control::stop(folder, "agent")?;
    folder.write(control::AGENT_SETTINGS, chart.settings("agent")?)?;
    control::set_agent_program(folder, binaries)?;
    control::start(folder, "agent")
}
