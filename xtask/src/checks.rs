//! `cargo xtask test`: everything that CI checks, the quickest first.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::command::Run;
use crate::{cargo, crds, scenarios, tools};

const CHARTS: [&str; 5] =
    ["gpuclaim", "gpuclaim-crds", "gpuclaim-webhook", "gpuclaim-controller", "gpuclaim-agent"];

pub fn run_all() -> Result<()> {
    let cargo = |args: &str| cargo::command().args(args.split(' ')).run();
    step("format", || cargo("fmt --all --check"))?;
    step("charts", lint_charts)?;
    step("clippy", || cargo("clippy --workspace --all-targets --locked -- -D warnings"))?;
    // This one build serves all later steps.
    step("build", || cargo::build(&["--bins", "--tests", "--examples", "--locked"]))?;
    step("CRDs", crds::check)?;
    step("tests", || cargo("test --workspace --locked"))?;
    step("scenarios", || scenarios::run_local(&[]))?;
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

fn lint_charts() -> Result<()> {
    let tools = tools::fetch(&[&tools::HELM])?;
    Command::new(tools.path(&tools::HELM))
        .current_dir(crate::root().join("charts"))
        .args(["lint", "--strict", "--kube-version", tools::KUBERNETES_VERSION])
        .args(CHARTS)
        .read()
        .map(drop)
}
