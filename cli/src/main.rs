//! `kubectl gpu`. It reads the cluster into the controller's own model, and holds no rule about GPUs.

mod admission;
mod cluster;
mod commands;
mod complete;
mod flags;
mod held;
mod install;
mod kubevirt;
mod load;
mod output;
mod reservation;
mod text;
mod usage;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::cluster::{Cluster, Connection};
use self::commands::Command;

/// Reserve GPUs, see what is free, and learn why something waits
#[derive(Parser)]
#[command(name = "kubectl-gpu", bin_name = "kubectl gpu", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

const EXAMPLES: &str = "Examples:
  kubectl gpu classes
  kubectl gpu claim train --class l40s --count 2 --wait
  kubectl gpu attach train vm/trainer
  kubectl gpu why vm/trainer";

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run().await.and(output::finish()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            match error.downcast_ref::<clap::Error>() {
                Some(usage) => usage.to_string().lines().for_each(output::aside),
                None => output::aside(format!("error: {error:#}")),
            }
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<()> {
    let words: Vec<_> = std::env::args_os().map(|it| it.to_string_lossy().into_owned()).collect();
    if words.get(1).is_some_and(|word| word == "__complete") {
        complete::run(&words[2..]).await;
        return Ok(());
    }
    match Cli::try_parse() {
        Ok(cli) => cli.command.run(&Cluster::connect(&cli.connection).await?).await,
        Err(help) if !help.use_stderr() => {
            help.to_string().lines().for_each(output::line);
            Ok(())
        }
        Err(usage) => Err(usage.into()),
    }
}
