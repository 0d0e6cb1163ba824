//! `cargo xtask packages`: takes our code by each route that others would, and uses it on a cluster.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use serde_json::json;

use crate::cluster::{BINARIES_VARIABLE, Folder};
use crate::command::Run;
use crate::{VERSION, cargo, images, signals};

const API: &str = "gpuclaim-api";
/// The line of the api crate's README that says where it comes from.
const SOURCE: &str = r#"{ git = "<URL of the repository>" }"#;

pub fn check() -> Result<()> {
    cargo::build_programs()?;
    let _deferral = signals::defer();
    // Outside the checkout, or cargo would take the clients for members of our workspace.
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let url = format!("file://{}", crate::root().display());

    let clients = [
        build_client(&scratch.join("packaged"), &format!("{{ path = {:?} }}", package(scratch)?))?,
        build_client(&scratch.join("cloned"), &format!("{{ git = {url:?} }}"))?,
    ];
    let document = ["doc", "--no-deps", "--package", API];
    outside(&scratch.join("packaged"))?.args(document).env("RUSTDOCFLAGS", "-Dwarnings").run()?;
    for name in images::NAMES {
        outside(scratch)?
            .args(["install", "--locked", "--debug", "--git", &url, name, "--root"])
            .arg(scratch)
            .run()?;
        let printed = Command::new(scratch.join("bin").join(name)).arg("--version").read()?;
        ensure!(printed.trim() == format!("{name} {VERSION}"), "{name} --version said {printed:?}");
    }

    let cluster = Folder::at(scratch.join("cluster"));
    let outcome = cluster
        .xtask()?
        .args(["up", "--kubevirt=none"])
        .env(BINARIES_VARIABLE, scratch.join("bin"))
        .run()
        .and_then(|()| list_claims(&cluster, &clients));
    cluster.xtask()?.arg("down").read()?;
    outcome?;
    println!("both clients list a claim that the installed webhook and controller have handled");
    Ok(())
}

/// Returns the folder of the unpacked crate.
fn package(scratch: &Path) -> Result<PathBuf> {
    // The client's build is the stricter check.
    let args = ["package", "--allow-dirty", "--no-verify", "--package", API, "--target-dir"];
    cargo::command().args(args).arg(scratch).run()?;
    let archive = File::open(scratch.join(format!("package/{API}-{VERSION}.crate")))?;
    tar::Archive::new(GzDecoder::new(archive)).unpack(scratch)?;
    Ok(scratch.join(format!("{API}-{VERSION}")))
}

/// Builds the README's dependencies and the example as a crate of their own, and returns its program.
fn build_client(folder: &Path, source: &str) -> Result<PathBuf> {
    let api = crate::root().join("api");
    let readme = fs::read_to_string(api.join("README.md"))?;
    let dependencies = (readme.split("```").find_map(|block| block.strip_prefix("toml\n")))
        .filter(|block| block.contains(SOURCE))
        .with_context(|| format!("api/README.md has no toml block with {SOURCE}"))?;
    let head = "[package]\nname = \"client\"\nedition = \"2024\"\n\n[workspace]\n\n";
    fs::create_dir_all(folder.join("src"))?;
    fs::write(folder.join("Cargo.toml"), head.to_owned() + &dependencies.replace(SOURCE, source))?;
    fs::copy(api.join("examples/list_claims.rs"), folder.join("src/main.rs"))?;
    // A new release of a dependency must not fail this check.
    fs::copy(crate::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;
    outside(folder)?.arg("build").run()?;
    fs::copy(target_dir()?.join("debug/client"), folder.join("client"))?;
    Ok(folder.join("client"))
}

fn list_claims(cluster: &Folder, clients: &[PathBuf]) -> Result<()> {
    let claim = json!({
        "apiVersion": "gpu.cozystack.io/v1alpha1", "kind": "GPUClaim",
        "metadata": {"name": "train"}, "spec": {"className": "h100", "count": 2},
    });
    cluster.kubectl().args(["create", "--filename=-"]).feed(&claim.to_string())?.read()?;
    let wait = ["wait", "gpuclaim/train", "--for=condition=Waiting", "--timeout=2m"];
    cluster.kubectl().args(wait).read()?;
    for client in clients {
        let listed = Command::new(client)
            .env_clear()
            .env("KUBECONFIG", cluster.path("kubeconfig"))
            .read()?;
        let expected = "default/train: 2 of h100, Pending\n";
        ensure!(listed == expected, "{} printed {listed:?}, not {expected:?}", client.display());
    }
    Ok(())
}

/// Cargo as somebody without our checkout runs it, but for a target folder that outlasts the run.
pub fn outside(folder: &Path) -> Result<Command> {
    let mut cargo = cargo::command();
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", target_dir()?);
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env_remove("K8S_OPENAPI_ENABLED_VERSION");
    Ok(cargo)
}

fn target_dir() -> Result<PathBuf> {
    Ok(cargo::target_dir()?.join("packages"))
}
