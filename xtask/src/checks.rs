//! `cargo xtask test`: everything that CI checks.

use std::io::{self, Seek};
use std::panic::resume_unwind;
use std::process::Command;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::command::{self, Run};
use crate::{CHARTS, alerts, cargo, generate, scenarios, signals, tools};

const CLIPPY: &str = "clippy --workspace --all-targets --locked -- -D warnings";
const QUICK_SEEDS: &str = "0..120";

pub fn run(is_quick: bool) -> Result<()> {
    let cargo = |args: &str| cargo::command().args(args.split(' ')).run();
    step("format", || cargo("fmt --all --check"))?;
    step("charts", lint_charts)?;
    step("alerts", alerts::check)?;
    step("workflows", lint_workflows)?;
    step("page", lint_page)?;
    step("licences and sources", check_dependencies)?;
    if is_quick {
        step("clippy", || cargo(CLIPPY))?;
    }
    // This one build serves all later steps.
    step("build", || cargo::build(&["--bins", "--tests", "--examples", "--locked"]))?;
    step("generated files", || generate::all(&generate::Options { check: true }))?;
    if is_quick {
        let mut tests = cargo::command();
        tests
            .args(["test", "--workspace", "--locked", "--lib", "--bins"])
            .env("GPUCLAIM_SEEDS", QUICK_SEEDS);
        step("unit tests", || tests.run())?;
        step("demo", scenarios::run_demo)?;
        println!("the quick checks passed; `cargo xtask test` runs all");
        return Ok(());
    }
    step("demo", scenarios::run_demo)?;
    beside("tests", "test --workspace --locked", || {
        step("chaos", || scenarios::run_chaos(1, 1.0))
    })?;
    beside("clippy", CLIPPY, || step("scenarios", || scenarios::run_local(&[])))?;
    println!("all checks passed");
    Ok(())
}

fn step(name: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
    println!("== {name}");
    let started = Instant::now();
    check().with_context(|| format!("the check \"{name}\" failed"))?;
    println!("== {name}: passed in {:.0?}", started.elapsed());
    Ok(())
}

/// Steps with a cluster often wait, so cargo gets the CPU time that they leave. Its output comes after theirs.
fn beside(name: &str, args: &str, with_cluster: impl FnOnce() -> Result<()>) -> Result<()> {
    let (mut log, mut cargo) = (tempfile::tempfile()?, cargo::at_lowest_priority());
    cargo.args(args.split(' ')).stdout(log.try_clone()?).stderr(log.try_clone()?);
    // Each command puts signals off while it runs, and two that overlap would undo each other's.
    let _deferral = signals::defer();
    thread::scope(|scope| {
        let running = scope.spawn(|| cargo.run());
        let outcome = with_cluster();
        step(name, || {
            let outcome = running.join().unwrap_or_else(|panic| resume_unwind(panic));
            log.rewind()?;
            io::copy(&mut log, &mut io::stdout())?;
            outcome
        })
        .and(outcome)
    })
}

/// Advisories are left out: they need GitHub, and would fail a commit that passed the day before.
fn check_dependencies() -> Result<()> {
    let tools = tools::fetch(&[&tools::CARGO_DENY])?;
    Command::new(tools.path(&tools::CARGO_DENY))
        .current_dir(crate::root())
        .args(["--locked", "check", "licenses", "sources"])
        .run()
}

fn lint_page() -> Result<()> {
    let Some(npm) = command::find("npm") else {
        println!("skipped the page's linter and type checker: they need npm on PATH");
        return Ok(());
    };
    let npm = |args: &[&str]| {
        Command::new(&npm).current_dir(crate::root().join("cli/page")).args(args).run()
    };
    npm(&["ci", "--ignore-scripts", "--no-audit", "--no-fund"])?;
    npm(&["run", "--silent", "check"])
}

fn lint_workflows() -> Result<()> {
    let tools = tools::fetch(&[&tools::ACTIONLINT])?;
    let mut actionlint = Command::new(tools.path(&tools::ACTIONLINT));
    // By itself it finds them only in a git checkout.
    for workflow in fs::read_dir(crate::root().join(".github/workflows"))? {
        actionlint.arg(workflow?.path());
    }
    actionlint.run()
}

fn lint_charts() -> Result<()> {
    let tools = tools::fetch(&[&tools::HELM])?;
    Command::new(tools.path(&tools::HELM))
        .current_dir(crate::root().join("charts"))
        .args(["lint", "--strict", "--kube-version", tools::KUBERNETES_VERSION])
        .args(CHARTS)
        .read()
        .map(drop)
}
