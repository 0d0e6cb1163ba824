//! `SHA256SUMS`, as `sha256sum` writes it. Its signature covers every file of a release.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

pub const FILE: &str = "SHA256SUMS";

pub fn write(folder: &Path) -> Result<()> {
    let mut names: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.sort();
    let mut lines = String::new();
    for name in names {
        lines += &format!("{}  {}\n", of(&folder.join(&name))?, name.display());
    }
    Ok(fs::write(folder.join(FILE), lines)?)
}

/// Copies the files that are listed, and fails if one has another checksum.
pub fn copy_verified(from: &Path, to: &Path) -> Result<()> {
    let list = fs::read_to_string(from.join(FILE))
        .with_context(|| format!("{} has no {FILE}: run `cargo xtask dist`", from.display()))?;
    for line in list.lines() {
        let (checksum, name) = (line.split_once("  ").filter(|(_, name)| !name.contains('/')))
            .with_context(|| format!("{FILE} has the bad line {line:?}"))?;
        ensure!(of(&from.join(name))? == checksum, "{name} does not have its checksum in {FILE}");
        fs::copy(from.join(name), to.join(name))?;
    }
    Ok(())
}

pub fn of(path: &Path) -> Result<String> {
    let mut file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut hash = Sha256::new();
    io::copy(&mut file, &mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}
