//! What `dist` makes of given programs. `cargo xtask dist check` tries a real release on clusters.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::read::GzDecoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{XTASK, fails, succeeds};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SERVICES: [&str; 3] = ["gpuclaim-agent", "gpuclaim-controller", "gpuclaim-webhook"];
const PLUGIN: [&str; 2] = ["kubectl-gpu", "kubectl_complete-gpu"];
/// ELF's numbers for them.
const AMD64: u8 = 62;
const ARM64: u8 = 183;

/// The header of a static program, and its name.
fn program(machine: u8, name: &str) -> Vec<u8> {
    let mut header = [0; 64];
    header[..6].copy_from_slice(b"\x7fELF\x02\x01");
    header[18] = machine;
    [&header, name.as_bytes()].concat()
}

fn programs(folder: PathBuf, machine: u8) -> PathBuf {
    fs::create_dir(&folder).unwrap();
    for name in SERVICES.into_iter().chain(PLUGIN) {
        fs::write(folder.join(name), program(machine, name)).unwrap();
    }
    folder
}

fn dist(out: &Path, binaries: &[&Path]) -> Command {
    let mut xtask = Command::new(XTASK);
    xtask.arg("dist").arg("--out").arg(out);
    xtask.args(binaries.iter().map(|folder| format!("--binaries={}", folder.display())));
    xtask
}

#[test]
fn a_release_has_both_architectures_and_names_where_it_is_published() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name: &str| scratch.path().join(name);
    let (amd64, arm64) = (programs(at("one"), AMD64), programs(at("two"), ARM64));
    let places = ["--registry=registry.example/team", "--download-url=https://files.example/v1/"];
    succeeds(dist(&at("out"), &[&arm64, &amd64]).args(places));
    let read = |name: &str| fs::read_to_string(at("out").join(name)).unwrap();
    let sha256 =
        |name: &str| format!("{:x}", Sha256::digest(fs::read(at("out").join(name)).unwrap()));

    let archive = |architecture| format!("kubectl-gpu-{VERSION}-linux-{architecture}.tar.gz");
    let mut files =
        vec!["gpu.yaml".into(), "install.yaml".into(), archive("amd64"), archive("arm64")];
    files.push(format!("gpuclaim-{VERSION}.spdx.json"));
    files.extend(SERVICES.map(|name| format!("{name}-{VERSION}.oci.tar")));
    let charts = ["gpuclaim", "gpuclaim-crds", "gpuclaim-scheduler"].into_iter().chain(SERVICES);
    files.extend(charts.map(|name| format!("{name}-{VERSION}.tgz")));
    files.sort();
    let lines: Vec<_> = files.iter().map(|name| format!("{}  {name}\n", sha256(name))).collect();
    assert_eq!(read("SHA256SUMS"), lines.concat());

    let krew: Value = serde_saphyr::from_str(&read("gpu.yaml")).unwrap();
    for (index, (architecture, machine)) in
        [("amd64", AMD64), ("arm64", ARM64)].into_iter().enumerate()
    {
        let name = archive(architecture);
        let platform = json!({
            "selector": {"matchLabels": {"os": "linux", "arch": architecture}},
            "uri": format!("https://files.example/v1/{name}"),
            "sha256": sha256(&name),
            "bin": "kubectl-gpu",
        });
        assert_eq!(krew["spec"]["platforms"][index], platform);
        let file = File::open(at("out").join(name)).unwrap();
        tar::Archive::new(GzDecoder::new(file)).unpack(at(architecture)).unwrap();
        for name in PLUGIN {
            assert_eq!(fs::read(at(architecture).join(name)).unwrap(), program(machine, name));
        }
    }
    for name in SERVICES {
        assert!(read("install.yaml").contains(&format!("registry.example/team/{name}:{VERSION}")));
    }
    let sbom: Value =
        serde_json::from_str(&read(&format!("gpuclaim-{VERSION}.spdx.json"))).unwrap();
    assert!(sbom["packages"].as_array().unwrap().iter().any(|package| package["name"] == "rustls"));

    fails(&mut dist(&at("out"), &[&amd64]), &["is not empty"]);
    fs::write(at("out").join("install.yaml"), "altered").unwrap();
    let mut check = Command::new(XTASK);
    fails(check.args(["dist", "check", "--from"]).arg(at("out")), &["install.yaml", "checksum"]);
}

#[test]
fn programs_that_would_be_published_under_the_wrong_name_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let at = |name: &str| scratch.path().join(name);
    let folder = programs(at("programs"), AMD64);
    fails(&mut dist(&at("twice"), &[&folder, &folder]), &["are both for amd64"]);

    fs::write(folder.join("kubectl-gpu"), program(ARM64, "kubectl-gpu")).unwrap();
    fails(&mut dist(&at("mixed"), &[&folder]), &["kubectl-gpu is for arm64"]);
    assert!(!at("mixed/SHA256SUMS").exists());
}
