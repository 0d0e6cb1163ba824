//! The `gpuclaim-agent` binary.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use gpuclaim_agent::{Sources, inspect, sync};
use gpuclaim_service::Service;
use gpuclaim_service::flags::{duration_between, object_name};

/// gpuclaim's node agent: keeps this node's GPUs and their health in its GPUNode
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,

    /// The Node that the agent runs on
    #[arg(long, env = "NODE_NAME", value_name = "NAME", required_unless_present = "print_settings", value_parser = object_name)]
    node_name: Option<String>,

    /// Time between two looks at the hardware
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = interval)]
    interval: Duration,

    #[command(flatten)]
    sources: Sources,

    #[command(flatten)]
    service: gpuclaim_service::Args,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print this node's inventory; needs no cluster
    Inspect(inspect::Args),
}

// One thread is plenty, and keeps the agent small on a node with hundreds of cores.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if let Some(Command::Inspect(inspect)) = &args.command {
        return match std::io::stdout().write_all(inspect::report(inspect).await?.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot print the inventory"),
        };
    }
    if args.service.print_settings {
        return Ok(args.service.print_settings()?);
    }
    let node = args.node_name.context("pass --node-name")?;
    let service = Service::start("gpuclaim-agent", &args.service).await?;
    sync::run(&service, node, args.sources, args.interval).await;
    service.stop().await;
    Ok(())
}

/// Not too short, since all of kubelet's clients share its rate limit.
fn interval(text: &str) -> Result<Duration, String> {
    duration_between(text, "100ms", "1h")
}
