//! Builds another revision of this repository, for `cargo xtask e2e upgrade --from REV`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo;
use crate::command::Run;

const PROGRAMS: [&str; 4] =
    ["gpuclaim-controller", "gpuclaim-webhook", "gpuclaim-agent", "kubectl-gpu"];

/// The full name of the commit.
pub fn resolve(revision: &str) -> Result<String> {
    let commit = format!("{revision}^{{commit}}");
    let found = git().args(["rev-parse", "--verify", "--end-of-options", &commit]).read();
    let found = found.with_context(|| {
        format!("git knows no commit {revision:?}; in a shallow clone, run `git fetch --unshallow`")
    })?;
    Ok(found.trim().into())
}

/// Returns the folder of its source, which has the debug build in `target`. Later runs reuse both.
pub fn build(commit: &str) -> Result<PathBuf> {
    let revisions = cargo::target_dir()?.join("revisions");
    let checkout = revisions.join(commit);
    if !checkout.exists() {
        fs::create_dir_all(&revisions)?;
        // Renamed when it is complete, so that an interrupted run leaves no half of a checkout.
        let draft = tempfile::tempdir_in(&revisions)?;
        export(commit, draft.path())?;
        fs::rename(draft.path().join("source"), &checkout)?;
    }
    eprintln!("building {commit} in {}", checkout.display());
    cargo::command()
        .current_dir(&checkout)
        // The examples give dependencies the features of our own build, so that a compiler cache has them.
        .args(["build", "--workspace", "--locked", "--target-dir=target", "--examples"])
        .args(PROGRAMS.map(|program| format!("--bin={program}")))
        .run()?;
    Ok(checkout)
}

/// Writes the commit's files to `folder/source`.
fn export(commit: &str, folder: &Path) -> Result<()> {
    let archive = folder.join("source.tar");
    git().args(["archive", "--output"]).arg(&archive).arg(commit).read()?;
    Ok(tar::Archive::new(File::open(archive)?).unpack(folder.join("source"))?)
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(crate::root());
    git
}
