//! Runs the services that Helm or kubectl has installed on a cluster that came up without any.
//!
//! No kubelet runs their pods, so processes take their place, as they do for `up`.

use std::path::Path;

use anyhow::Result;

use super::chart::Chart;
use super::ports::Ports;
use super::services::Services;
use super::{Folder, control};
use crate::tools;

/// The argument of `up` for a cluster without gpuclaim.
pub const NOTHING: &str = "--set=crds.enabled=false,webhook.enabled=false,\
    controller.enabled=false,scheduler.enabled=false,agent.enabled=false";

/// `binaries` has the webhook, the controller and the agent.
pub fn start(folder: &Folder, binaries: &Path) -> Result<()> {
    let (tools, ports) = (tools::fetch(&[&tools::SCHEDULER])?, Ports::load(folder)?);
    let mut chart = Chart::installed(folder)?;
    chart.route_installed_hooks(folder, ports.balancer())?;
    let server = format!("https://{}", ports.api_server());
    let services = Services { folder, chart: &chart, ports, binaries, server };
    services.start()?;
    services.start_scheduler(tools.path(&tools::SCHEDULER))?;
    folder.write(control::AGENT_SETTINGS, chart.settings("agent")?)?;
    control::set_agent_program(folder, binaries)?;
    control::start(folder, "agent")
}
