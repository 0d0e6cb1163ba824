//! Installs tools from conda-forge into a throwaway environment.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{Package, Tool};
use crate::command::Run;

/// Returns the folder that has the programs.
pub fn install(conda: &Path, tools: &[&Tool], scratch: &Path) -> Result<PathBuf> {
    eprintln!("fetching {} from conda-forge", super::list(tools));
    let packages: BTreeSet<_> = tools
        .iter()
        .filter_map(|tool| match tool.package {
            Package::Conda(package) => Some(format!("{package}=={}", tool.version)),
            Package::Debian(_) => None,
        })
        .collect();
    let prefix = scratch.join("env");
    Command::new(conda)
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix)
        .args(packages)
        // Its progress is shown, but our own output stays fit for scripts.
        .stdout(io::stderr())
        .run()?;
    Ok(prefix.join("bin"))
}
