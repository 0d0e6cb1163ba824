//! Calls cargo so that dependencies compile once.
//!
//! Every build selects the whole workspace: `-p X` would resolve other features, and compile the
//! dependencies again with those.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::Run;

pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(crate::root());
    // `cargo run` set these for us. Some build scripts watch them, and would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

pub fn build(args: &[&str]) -> Result<()> {
    command().args(["build", "--workspace"]).args(args).run()
}

/// Builds every binary, and the examples that generate files. Those bring in the features of
/// dev-dependencies, so a later `cargo test` finds everything compiled.
pub fn build_programs() -> Result<()> {
    build(&["--bins", "--examples"])
}

/// Cargo's target folder, wherever the user has put it.
pub fn target_dir() -> Result<PathBuf> {
    let xtask = env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("xtask is not in a target folder")?.to_owned())
}

/// A file of the debug build. Ours is named this way too: `current_exe` goes stale on a rebuild.
pub fn built(name: &str) -> Result<PathBuf> {
    Ok(target_dir()?.join("debug").join(name))
}
