//! The benchmarks that run the real services. `cargo xtask bench` is the only intended caller.
//!
//! Each prints its rows on stdout, one JSON object a line, and what each run saw on stderr.

mod admission;
mod claimless;
mod claims;
mod dra;
mod empty_hook;
mod generator;
mod idle;
mod latency;
mod load;
mod memory;
mod packing;
mod page;
mod placements;
mod pods;
mod population;
mod process;
mod row;
mod service;
mod shapes;
mod site;
mod starts;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Parser, ValueEnum};
use gpuclaim_e2e::harness::Place;

#[derive(Parser)]
enum Command {
    /// Run one benchmark.
    Run(Options),
    /// Serve the baseline of the admission benchmark.
    EmptyHook(empty_hook::Options),
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    place: Place,
    /// The folder with the optimised services
    #[arg(long)]
    binaries: PathBuf,
    #[arg(long)]
    runs: usize,
    #[arg(long)]
    traces: Option<PathBuf>,
    name: Name,
}

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    Claims,
    Pods,
    Templates,
    Claimless,
    Packing,
    Dra,
    Latency,
    Starts,
    Admission,
    Memory,
    Idle,
    Usage,
    Page,
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(options) => run(&options).await,
        Command::EmptyHook(options) => empty_hook::serve(&options).await,
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

async fn run(options: &Options) -> Result<()> {
    let measure = async {
        match options.name {
            Name::Claims => claims::measure(options).await,
            Name::Pods => pods::measure(options, pods::Claim::Named).await,
            Name::Templates => pods::measure(options, pods::Claim::Template).await,
            Name::Claimless => claimless::measure(options).await,
            Name::Packing => packing::measure(options).await,
            Name::Dra => dra::measure(options).await,
            Name::Latency => latency::measure(options).await,
            Name::Starts => starts::measure(options).await,
            Name::Admission => admission::measure(options).await,
            Name::Memory => memory::measure(options).await,
            Name::Usage => usage::measure(options).await,
            Name::Page => page::measure(options).await,
            Name::Idle => idle::measure(options).await,
        }
    };
    let rows = tokio::select! {
        rows = measure => rows?,
        () = gpuclaim_e2e::interruption()? => return Err(anyhow!("interrupted")),
    };
    for row in rows {
        println!("{}", serde_json::to_string(&row)?);
    }
    Ok(())
}

/// Measures ours and its baseline. They take turns to go first, so that neither always gets the warmer
/// or the fuller cluster.
async fn side_by_side<T>(
    run: usize,
    ours: impl AsyncFnOnce() -> Result<T>,
    baseline: impl AsyncFnOnce() -> Result<T>,
) -> Result<(T, T)> {
    if run.is_multiple_of(2) {
        Ok((ours().await?, baseline().await?))
    } else {
        let baseline = baseline().await?;
        Ok((ours().await?, baseline))
    }
}
