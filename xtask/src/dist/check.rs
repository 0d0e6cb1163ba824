//! `cargo xtask dist check`: installs a release by each route, outside the checkout, and uses it.
//!
//! Each route gets a local cluster without gpuclaim. The services then run from the release's
//! images, with the accounts and settings that the route has installed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use flate2::read::GzDecoder;

use super::{charts, checksums, plugin, story};
use crate::cluster::{Folder, NAMESPACE, installed};
use crate::command::Run;
use crate::images::{self, archive};
use crate::{CHARTS, VERSION, cargo, harness, packages, signals, tools};

#[derive(Args)]
pub struct Options {
    /// The release's files [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    from: Option<PathBuf>,
    /// The routes to try [default: all]
    routes: Vec<Route>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Route {
    /// The umbrella chart, and the plugin's archive
    Umbrella,
    /// Each other chart as a release of its own, and the plugin's archive
    Charts,
    /// install.yaml, and the plugin's archive
    Manifest,
    /// The umbrella chart, and the plugin from `cargo install --git` of the last commit
    Git,
}

pub fn run(options: &Options) -> Result<()> {
    let _deferral = signals::defer();
    let downloads = tempfile::tempdir()?;
    let downloads = downloads.path();
    checksums::copy_verified(
        &options.from.clone().map_or_else(super::default_folder, Ok)?,
        downloads,
    )?;
    let services = unpack_images(downloads)?;
    // For the simulator.
    cargo::build_programs()?;

    let routes = if options.routes.is_empty() { Route::value_variants() } else { &options.routes };
    for route in routes {
        let name = route.to_possible_value().context("a route has a name")?.get_name().to_owned();
        println!("== {name}");
        let plugin = match route {
            Route::Git => install_plugin_from_git(downloads)?,
            _ => unpack_plugin(downloads)?,
        };
        let work_dir = harness::new_work_dir()?;
        let cluster = Folder::at(work_dir.join(&name));
        let outcome = (cluster.xtask()?.args(["up", installed::NOTHING]).read())
            .and_then(|_| install(*route, &cluster, downloads))
            .and_then(|()| installed::start(&cluster, &services))
            .and_then(|()| story::stop_and_start(&cluster, &plugin));
        cluster.xtask()?.arg("down").read()?;
        harness::close_work_dir(&work_dir, outcome)?;
        println!("== {name}: the claim kept its GPUs through a stop and a start");
    }
    Ok(())
}

/// Returns the folder with the services' binaries.
fn unpack_images(downloads: &Path) -> Result<PathBuf> {
    let folder = downloads.join("services");
    for name in images::NAMES {
        archive::unpack(&downloads.join(super::image_file(name)), tools::architecture(), &folder)?;
        check_version(&folder, name)?;
    }
    Ok(folder)
}

/// Returns the folder with the plugin, as does [`install_plugin_from_git`].
fn unpack_plugin(downloads: &Path) -> Result<PathBuf> {
    let folder = downloads.join("plugin");
    let archive = File::open(downloads.join(plugin::file(tools::architecture())))?;
    tar::Archive::new(GzDecoder::new(archive)).unpack(&folder)?;
    check_version(&folder, "kubectl-gpu")?;
    Ok(folder)
}

fn install_plugin_from_git(downloads: &Path) -> Result<PathBuf> {
    let url = format!("file://{}", crate::root().display());
    let install = ["install", "--locked", "--debug", "--git", &url, "kubectl-gpu", "--root=cargo"];
    packages::outside(downloads)?.args(install).run()?;
    Ok(downloads.join("cargo/bin"))
}

fn check_version(folder: &Path, name: &str) -> Result<()> {
    let printed = Command::new(folder.join(name)).arg("--version").read()?;
    ensure!(printed.trim().ends_with(&format!(" {VERSION}")), "{name} --version said {printed:?}");
    Ok(())
}

/// As docs/releasing.md tells users to.
fn install(route: Route, cluster: &Folder, downloads: &Path) -> Result<()> {
    let kubectl = |args: &[&str]| cluster.kubectl().current_dir(downloads).args(args).read();
    // `up` has made the namespace. A user's cluster has none.
    kubectl(&["delete", "namespace", NAMESPACE, "--timeout=2m"])?;
    let charts = match route {
        Route::Manifest => {
            return kubectl(&["apply", "--server-side", "--filename", charts::MANIFEST]).map(drop);
        }
        Route::Charts => &CHARTS[1..],
        Route::Umbrella | Route::Git => &[charts::UMBRELLA],
    };
    kubectl(&["create", "namespace", NAMESPACE])?;
    kubectl(&["label", "namespace", NAMESPACE, &format!("{}=privileged", charts::POD_SECURITY)])?;
    for chart in charts {
        Command::new(cluster.path("bin/helm"))
            .current_dir(downloads)
            .env("KUBECONFIG", cluster.path("kubeconfig"))
            .env("KUBECACHEDIR", cluster.path("run/kubectl-cache"))
            .args([
                "install",
                chart,
                &charts::file(chart),
                "--namespace",
                NAMESPACE,
                "--timeout=2m",
            ])
            .read()?;
    }
    Ok(())
}
