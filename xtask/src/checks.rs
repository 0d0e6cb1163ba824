//! `cargo xtask test`: everything that CI checks, the quickest first.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::command::{self, Run};
use crate::{CHARTS, alerts, cargo, generate, scenarios, tools};

const QUICK_SEEDS: &str = "0..120";

pub fn run(is_quick: bool) -> Result<()> {
    let cargo = |args: &str| cargo::command().args(args.split(' ')).run();
    step("format", || cargo("fmt --all --check"))?;
    step("charts", lint_charts)?;
    step("alerts", alerts::check)?;
    step("workflows", lint_workflows)?;
    step("page", lint_page)?;
    step("licences and sources", check_dependencies)?;
    step("clippy", || cargo("clippy --workspace --all-targets --locked -- -D warnings"))?;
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
    step("tests", || cargo("test --workspace --locked"))?;
    step("demo", scenarios::run_demo)?;
    step("scenarios", || scenarios::run_local(&[]))?;
    step("chaos", || scenarios::run_chaos(1, 1.0))?;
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
