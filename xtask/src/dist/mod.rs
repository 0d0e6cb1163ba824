//! `cargo xtask dist`: writes the files that a tag publishes into one folder.
//!
//! Each machine compiles for its own architecture. One run with `--binaries` for each then packs
//! them all. `dist check` uses the result on local clusters.

mod binaries;
mod charts;
mod check;
mod checksums;
mod plugin;
mod story;

use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use self::binaries::Binaries;
use crate::command::Run;
use crate::images::{self, archive};
use crate::{VERSION, cargo, tools};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// An empty or new folder for the files [default: target/dist, which is cleared]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Where the images will be pushed; the charts and install.yaml name it [default: none]
    #[arg(long, value_name = "HOST/PATH")]
    registry: Option<String>,
    /// Where the files will be served; the krew manifest names it [default: the folder]
    #[arg(long, value_name = "URL")]
    download_url: Option<String>,
    /// Compile nothing, and take one architecture's programs from this folder; may be repeated
    #[arg(long, value_name = "FOLDER")]
    binaries: Vec<PathBuf>,
    /// Pack the debug build. It is quick, but such images cannot run in a container
    #[arg(long, conflicts_with = "binaries")]
    debug: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Install the files on local clusters, and carry a claim through a stop and a start
    Check(check::Options),
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(Action::Check(options)) = &options.action {
        return check::run(options);
    }
    let tools = tools::fetch(&[&tools::HELM, &tools::SYFT])?;
    let out = empty_folder(options.out.as_deref())?;
    // Before the build, so that a mistyped registry is reported at once.
    charts::package(tools.path(&tools::HELM), options.registry.as_deref(), &out)?;
    charts::write_manifest(tools.path(&tools::HELM), &out)?;

    let builds = if options.debug {
        vec![Binaries::debug()?]
    } else if options.binaries.is_empty() {
        vec![Binaries::compile()?]
    } else {
        Binaries::given(&options.binaries)?
    };
    write_images(&builds, &out)?;
    let url = options.download_url.clone().unwrap_or(format!("file://{}", out.display()));
    plugin::write(&builds, &url, &out)?;
    write_sbom(tools.path(&tools::SYFT), &out)?;
    // Last, so that a folder with checksums is complete.
    checksums::write(&out)?;
    println!("the release {VERSION} is in {}", out.display());
    Ok(())
}

fn default_folder() -> Result<PathBuf> {
    Ok(cargo::target_dir()?.join("dist"))
}

/// A file of an earlier run would be published too. Only our own folder is cleared.
fn empty_folder(given: Option<&Path>) -> Result<PathBuf> {
    let out = given.map_or_else(default_folder, |given| Ok(path::absolute(given)?))?;
    if given.is_none() && out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    ensure!(fs::read_dir(&out)?.next().is_none(), "{} is not empty", out.display());
    Ok(out)
}

fn image_file(name: &str) -> String {
    format!("{name}-{VERSION}.oci.tar")
}

fn write_images(builds: &[Binaries], out: &Path) -> Result<()> {
    for name in images::NAMES {
        let binaries: Vec<_> = (builds.iter())
            .map(|build| Ok((build.architecture, build.read(name)?)))
            .collect::<Result<_>>()?;
        let image = archive::pack_multiarch(name, VERSION, &binaries)?;
        fs::write(out.join(image_file(name)), image.bytes)?;
        println!("{name}: {}", image.digest);
    }
    Ok(())
}

/// From Cargo.lock, since a Rust binary does not say which crates it holds.
fn write_sbom(syft: &Path, out: &Path) -> Result<()> {
    let sbom = Command::new(syft)
        .current_dir(crate::root())
        .env("SYFT_CHECK_FOR_APP_UPDATE", "false")
        .args(["scan", "file:Cargo.lock", "--output=spdx-json"])
        .args(["--source-name=gpuclaim", "--source-version", VERSION])
        .read()?;
    Ok(fs::write(out.join(format!("gpuclaim-{VERSION}.spdx.json")), sbom)?)
}
