//! `cargo xtask bench`: builds and launches the benchmarks, and gathers their rows in a table and a file.
//!
//! Those of the services are in `gpuclaim-bench`, the others are Cargo's bench targets. Each prints a row
//! as a line of JSON.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use comfy_table::{Table, presets};
use serde::{Deserialize, Serialize};

use crate::command::Run;
use crate::{cargo, harness, tools};

#[derive(Args)]
pub struct Options {
    /// Which ones [default: all]
    names: Vec<Name>,
    /// How many runs to take the median of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The folder with the public traces, which docs/performance.md tells how to get
    #[arg(long, value_name = "FOLDER")]
    traces: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    /// Claims bound per second, beside bare status writes
    Claims,
    /// Pods with a named claim scheduled per second, beside DRA
    Pods,
    /// The same with a claimTemplate
    Templates,
    /// The same with no claim, beside DRA and stock pods, and the race of the two schedulers
    Claimless,
    /// The share of GPUs allocated on Alibaba's trace, beside the stock scheduler
    Packing,
    /// DRA claims bound per second, beside the same bare writes; and the memory for ResourceSlices
    Dra,
    /// The time from an order to Bound
    Latency,
    /// What a claim, a placeholder or a borrower adds to a VM's start
    Starts,
    /// The webhook's time to answer
    Admission,
    /// The controller's and the webhook's memory at 5,000 nodes
    Memory,
    /// Writes in an idle minute
    Idle,
    /// The time for one decision of the model, at two sizes
    Decisions,
    /// The time to take in an edit to a class or a budget, at two sizes
    Edits,
    /// The time to place the members of a claim set, at two sizes
    Sets,
    /// A month of orders, replayed on the model
    Month,
    /// The same month with a queue of borrowers
    Lending,
    /// The wait of gangs on Microsoft's trace, replayed on the model
    Gangs,
    /// The size of a year's stored usage, and the time to add up a month of it
    Usage,
    /// The time to draw the page's map of 5,000 nodes
    Page,
    /// The agent's time for a sync, and its memory
    Agent,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    measure: String,
    value: f64,
    unit: String,
    beside: Option<String>,
    beside_value: Option<f64>,
    ratio: Option<f64>,
    target: Option<String>,
    holds: Option<bool>,
}

pub fn run(options: &Options) -> Result<()> {
    let names = if options.names.is_empty() { Name::value_variants() } else { &options.names };
    let mut rows = Vec::new();
    // What has been measured is worth showing, even if a later benchmark fails.
    let outcome = names.iter().try_for_each(|name| {
        for line in launch(*name, options)?.lines() {
            if line.starts_with('{') {
                rows.push(serde_json::from_str(line).with_context(|| format!("no row: {line}"))?);
            } else {
                println!("{line}");
            }
        }
        Ok(())
    });
    if !rows.is_empty() {
        let file = cargo::target_dir()?.join("bench.json");
        fs::write(&file, serde_json::to_string_pretty(&rows)? + "\n")?;
        println!("{}\nThe rows are in {} too.", table(&rows), file.display());
    }
    outcome
}

/// Returns what the benchmark printed on stdout.
fn launch(name: Name, Options { runs, traces, .. }: &Options) -> Result<String> {
    let word = name.to_possible_value().context("a benchmark has no name")?;
    let runs = ["--runs".to_owned(), runs.to_string()];
    match name {
        Name::Agent => bench_target("sync", &[]),
        Name::Lending => bench_target("month", &[&runs[..], &["--lending".into()]].concat()),
        Name::Decisions | Name::Edits | Name::Sets | Name::Month => {
            bench_target(word.get_name(), &runs)
        }
        Name::Gangs | Name::Packing => {
            let Some(folder) = traces else {
                return Ok(format!("skipped {}: it needs --traces", word.get_name()));
            };
            let traces = ["--traces".into(), path::absolute(folder)?.display().to_string()];
            match name {
                Name::Gangs => bench_target("gangs", &traces),
                _ => of_services("packing", &[runs, traces].concat()),
            }
        }
        Name::Usage | Name::Page => of_plugin(word.get_name(), &runs),
        _ => of_services(word.get_name(), &runs),
    }
}

fn bench_target(name: &str, args: &[String]) -> Result<String> {
    printed(cargo::command().args(["bench", "--workspace", "--bench", name, "--"]).args(args))
}

fn of_services(name: &str, args: &[String]) -> Result<String> {
    anyhow::ensure!(cfg!(target_os = "linux"), "the benchmark {name} needs Linux");
    tools::fetch(&tools::LOCAL_CLUSTER)?;
    let programs = ["webhook", "controller", "agent", "e2e", "bench"];
    let programs = programs.map(|program| format!("--bin=gpuclaim-{program}"));
    cargo::command().args(["build", "--workspace", "--release"]).args(programs).run()?;

    let (program, work_dir) =
        (cargo::target_dir()?.join("release/gpuclaim-bench"), harness::new_work_dir()?);
    harness::close_work_dir(&work_dir, run_bench(&program, name, args, &work_dir))
}

/// Only the plugin is timed, so nothing else is optimised.
fn of_plugin(name: &str, args: &[String]) -> Result<String> {
    tools::fetch(&tools::LOCAL_CLUSTER)?;
    cargo::build_programs()?;
    cargo::command().args(["build", "--workspace", "--release", "--bin=kubectl-gpu"]).run()?;
    let work_dir = harness::new_work_dir()?;
    let measure = || {
        let records = ["--records".into(), work_dir.join("year.jsonl").display().to_string()];
        let sizes = if name == "usage" { bench_target("year", &records)? } else { String::new() };
        Ok(sizes + &run_bench(&cargo::built("gpuclaim-bench")?, name, args, &work_dir)?)
    };
    harness::close_work_dir(&work_dir, measure())
}

fn run_bench(program: &Path, name: &str, args: &[String], work_dir: &Path) -> Result<String> {
    let mut bench = Command::new(program);
    bench
        .args(["run", name])
        .args(args)
        .arg("--binaries")
        .arg(cargo::target_dir()?.join("release"));
    printed(bench.arg("--xtask").arg(cargo::built("xtask")?).arg("--work-dir").arg(work_dir))
}

/// Its stderr stays on our terminal.
fn printed(command: &mut Command) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    command.stdout(file.reopen()?).run()?;
    Ok(fs::read_to_string(file.path())?)
}

fn table(rows: &[Row]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN);
    table.set_header(["Measure", "Ours", "Beside", "Ratio", "Target", "Holds"]);
    for row in rows {
        let amount = |value| match row.unit.as_str() {
            unit if unit.starts_with('/') => format!("{}{unit}", figure(value)),
            unit => format!("{} {unit}", figure(value)),
        };
        let beside = row.beside.as_ref().zip(row.beside_value);
        table.add_row([
            row.measure.clone(),
            amount(row.value),
            beside.map(|(what, value)| format!("{} {what}", amount(value))).unwrap_or_default(),
            row.ratio.map(|ratio| format!("{}×", figure(ratio))).unwrap_or_default(),
            row.target.clone().unwrap_or_default(),
            row.holds.map_or("", |holds| if holds { "yes" } else { "NO" }).into(),
        ]);
    }
    table
}

/// Three digits are as many as a run can vouch for.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|least| value.abs() < **least).count();
    format!("{value:.*}", if value.fract() == 0.0 { 0 } else { decimals })
}
