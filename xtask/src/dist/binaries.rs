//! The programs of one architecture: the three services and the plugin's two.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::plugin;
use crate::command::Run;
use crate::{cargo, images, tools};

pub struct Binaries {
    pub architecture: &'static str,
    folder: PathBuf,
}

impl Binaries {
    /// Optimised builds for this machine. They stay in `target/dist-binaries`, for `--binaries`.
    pub fn compile() -> Result<Self> {
        ensure_linux()?;
        let services = images::compile()?;
        // Not static: a static glibc would load the name resolvers of the user's glibc, and may crash.
        cargo::command().args(["build", "--release", "--locked", "--package=kubectl-gpu"]).run()?;
        let target = cargo::target_dir()?;
        let folder = target.join("dist-binaries");
        fs::create_dir_all(&folder)?;
        for name in images::NAMES {
            fs::copy(services.join(name), folder.join(name))?;
        }
        for name in plugin::PROGRAMS {
            fs::copy(target.join("release").join(name), folder.join(name))?;
        }
        Self::checked(&folder)
    }

    pub fn debug() -> Result<Self> {
        ensure_linux()?;
        cargo::build_programs()?;
        Ok(Self { architecture: tools::architecture(), folder: cargo::target_dir()?.join("debug") })
    }

    /// Sorted, so that the order of the arguments does not change an image's digest.
    pub fn given(folders: &[PathBuf]) -> Result<Vec<Self>> {
        let mut builds: Vec<_> =
            folders.iter().map(|folder| Self::checked(folder)).collect::<Result<_>>()?;
        builds.sort_by_key(|build| build.architecture);
        if let Some(pair) = builds.windows(2).find(|it| it[0].architecture == it[1].architecture) {
            let [one, other] = [&pair[0], &pair[1]].map(|build| build.folder.display());
            bail!("{one} and {other} are both for {}", pair[0].architecture);
        }
        Ok(builds)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        read(&self.folder.join(name))
    }

    fn checked(folder: &Path) -> Result<Self> {
        let first = folder.join(images::NAMES[0]);
        let build = Self { architecture: architecture_of(&first)?, folder: folder.to_owned() };
        for name in images::NAMES.into_iter().chain(plugin::PROGRAMS) {
            let path = folder.join(name);
            let (found, expected) = (architecture_of(&path)?, build.architecture);
            ensure!(
                found == expected,
                "{} is for {found}, but {} is for {expected}",
                path.display(),
                first.display()
            );
        }
        for name in images::NAMES {
            images::check_binary(name, &build.read(name)?)
                .with_context(|| format!("in {}", folder.display()))?;
        }
        Ok(build)
    }
}

fn ensure_linux() -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "a release holds Linux programs: name them with --binaries");
    Ok(())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// From the ELF header's `e_machine`, so that no file is published under the wrong name.
fn architecture_of(path: &Path) -> Result<&'static str> {
    let elf = read(path)?;
    match elf.strip_prefix(b"\x7fELF").and_then(|header| header.get(14..16)) {
        Some([62, 0]) => Ok("amd64"),
        Some([183, 0]) => Ok("arm64"),
        _ => bail!("{} is not a Linux program for amd64 or arm64", path.display()),
    }
}
