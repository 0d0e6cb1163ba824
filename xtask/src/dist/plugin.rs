//! The plugin's archives, and the krew manifest that points to them.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::binaries::Binaries;
use super::checksums;
use crate::VERSION;
use crate::images::archive;

pub const PROGRAMS: [&str; 2] = ["kubectl-gpu", "kubectl_complete-gpu"];
/// krew wants the file to have the plugin's name.
const KREW_MANIFEST: &str = "gpu.yaml";

pub fn file(architecture: &str) -> String {
    format!("kubectl-gpu-{VERSION}-linux-{architecture}.tar.gz")
}

pub fn write(builds: &[Binaries], download_url: &str, out: &Path) -> Result<()> {
    let mut platforms = Vec::new();
    for build in builds {
        let name = file(build.architecture);
        fs::write(out.join(&name), pack(build)?)?;
        platforms.push(json!({
            "selector": {"matchLabels": {"os": "linux", "arch": build.architecture}},
            "uri": format!("{}/{name}", download_url.trim_end_matches('/')),
            "sha256": checksums::of(&out.join(&name))?,
            "bin": PROGRAMS[0],
        }));
    }
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "gpu"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Reserve GPUs with gpuclaim",
            "description": "Shows which GPUs are free, reserves them, and says why a claim, VM or pod waits.",
            "caveats": "The cluster must run gpuclaim.",
            "platforms": platforms,
        },
    });
    Ok(fs::write(out.join(KREW_MANIFEST), serde_saphyr::to_string(&manifest)?)?)
}

fn pack(build: &Binaries) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    archive::append(&mut tar, "LICENSE", &fs::read(crate::root().join("LICENSE"))?, 0o644)?;
    for name in PROGRAMS {
        archive::append(&mut tar, name, &build.read(name)?, 0o755)?;
    }
    archive::gzip(&tar.into_inner()?)
}
