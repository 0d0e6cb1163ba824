//! The command of `gpuclaim-e2e`, and the folder of one of its runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo;

pub fn command(subcommand: &str, work_dir: &Path) -> Result<Command> {
    let mut harness = Command::new(cargo::built("gpuclaim-e2e")?);
    harness.current_dir(crate::root()).arg(subcommand);
    harness.arg("--xtask").arg(cargo::built("xtask")?).arg("--work-dir").arg(work_dir);
    Ok(harness)
}

/// Each run has a folder of its own.
pub fn new_work_dir() -> Result<PathBuf> {
    let runs = cargo::target_dir()?.join("e2e");
    fs::create_dir_all(&runs)?;
    Ok(tempfile::Builder::new().prefix("").rand_bytes(4).tempdir_in(runs)?.keep())
}

/// The folder stays only if the run has failed.
pub fn close_work_dir<T>(work_dir: &Path, outcome: Result<T>) -> Result<T> {
    let value = outcome
        .with_context(|| format!("the run failed, and its logs are in {}", work_dir.display()))?;
    fs::remove_dir_all(work_dir)
        .with_context(|| format!("cannot remove {}", work_dir.display()))?;
    Ok(value)
}
