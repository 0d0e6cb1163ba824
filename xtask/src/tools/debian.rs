//! Takes a program out of a Debian or Ubuntu package. It installs nothing and needs no root.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::Tool;
use crate::command::Run;

/// Returns the program, somewhere in `scratch`. The version is the distribution's.
pub fn extract(tool: &Tool, package: &str, scratch: &Path) -> Result<PathBuf> {
    eprintln!("fetching {} from the Debian package {package}", tool.name);
    let folder = scratch.join(package);
    for name in ["lists/partial", "cache", "download"] {
        fs::create_dir_all(folder.join(name))?;
    }
    let apt = |args: &[&str]| {
        Command::new("apt-get")
            .current_dir(folder.join("download"))
            .arg(format!("--option=Dir::State::Lists={}", folder.join("lists").display()))
            .arg(format!("--option=Dir::Cache={}", folder.join("cache").display()))
            .arg("--quiet")
            .args(args)
            .stdout(io::stderr())
            .run()
    };
    // One unreachable source fails the update, though the others may have the package.
    let updated = apt(&["update"]);
    // Later releases have the program in a package of its own name.
    apt(&["download", tool.name, "--quiet"])
        .or_else(|_| apt(&["download", package]))
        .or_else(|error| updated.and(Err(error)))?;
    let archive =
        fs::read_dir(folder.join("download"))?.next().context("apt fetched nothing")??;
    let files = folder.join("files");
    Command::new("dpkg-deb").arg("--extract").arg(archive.path()).arg(&files).read()?;
    Ok(files.join("usr/bin").join(tool.name))
}
