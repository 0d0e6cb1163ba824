//! `cargo xtask images`: one OCI archive per service, made without a container engine.

pub mod archive;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::command::{Run, find, variable};
use crate::{VERSION, cargo, tools};

pub const NAMES: [&str; 3] = ["gpuclaim-webhook", "gpuclaim-controller", "gpuclaim-agent"];
/// For the unpacked image; its archive is smaller.
const MAX_BYTES: usize = 25_000_000;

#[derive(Args)]
pub struct Options {
    /// Where to write them [default: target/images]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Also unpack each with umoci, and run its binary from there
    #[arg(long)]
    verify: bool,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        !options.verify || find("umoci").is_some(),
        "--verify needs umoci on PATH: on Debian and Ubuntu, `apt-get install umoci`"
    );
    let folder = options.out.clone().unwrap_or(cargo::target_dir()?.join("images"));
    build(&folder)?;
    if options.verify {
        NAMES.iter().try_for_each(|name| verify(name, &path(&folder, name)))?;
    }
    Ok(())
}

pub fn path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.tar"))
}

pub fn build(folder: &Path) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "the images hold Linux binaries; on this system, build each with the Dockerfile, as in \
         `docker build --target webhook --tag gpuclaim-webhook:{VERSION} .`"
    );
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let binaries = compile()?;
    for name in NAMES {
        let binary = fs::read(binaries.join(name))?;
        check_binary(name, &binary)?;
        let image = archive::pack(name, VERSION, tools::architecture(), &binary)?;
        let path = path(folder, name);
        let draft = path.with_extension("new");
        fs::write(&draft, &image.bytes)
            .and_then(|()| fs::rename(&draft, &path))
            .with_context(|| format!("cannot write {}", path.display()))?;
        let (packed, size) = (megabytes(image.bytes.len()), megabytes(binary.len()));
        println!("{}: {packed}, {size} unpacked, {}", path.display(), image.digest);
    }
    Ok(())
}

/// Fails unless the binary can be the only file of an image.
pub fn check_binary(name: &str, binary: &[u8]) -> Result<()> {
    ensure!(is_static(binary), "{name} needs a dynamic loader, which its image lacks");
    let (size, limit) = (megabytes(binary.len()), megabytes(MAX_BYTES));
    ensure!(binary.len() < MAX_BYTES, "{name} has {size}, and the limit is {limit}");
    Ok(())
}

fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

/// Returns the folder with the binaries. The Dockerfile has the same flags.
pub fn compile() -> Result<PathBuf> {
    let metadata = cargo::command().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let target_dir = metadata["target_directory"].as_str().context("cargo has no target folder")?;
    let cargo_home = variable("CARGO_HOME")
        .or_else(|| variable("HOME").map(|home| format!("{home}/.cargo")))
        .context("neither CARGO_HOME nor HOME is set")?;
    // Paths in panic messages would make the bytes depend on the machine.
    let flags = [
        "-Ctarget-feature=+crt-static".to_owned(),
        format!("--remap-path-prefix={cargo_home}=/cargo"),
        format!("--remap-path-prefix={target_dir}=/target"),
    ];
    // With a target named, the flags stay off build scripts and macros, which cannot be static.
    let host = Command::new("rustc").current_dir(crate::root()).arg("--print=host-tuple").read()?;
    cargo::command()
        .args(["build", "--release", "--locked", "--target", host.trim()])
        .args(NAMES.map(|name| format!("--package={name}")))
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        .run()
        .context("a static build needs the C library's libc.a: glibc-static on Fedora")?;
    Ok(Path::new(target_dir).join(host.trim()).join("release"))
}

/// Whether this is a 64-bit little-endian ELF file that names no interpreter.
fn is_static(elf: &[u8]) -> bool {
    const INTERPRETER: usize = 3;
    let number = |at: usize, size: usize| {
        Some(elf.get(at..at + size)?.iter().rev().fold(0, |sum, byte| sum << 8 | *byte as usize))
    };
    let segment_types = || {
        let (table, size, count) = (number(0x20, 8)?, number(0x36, 2)?, number(0x38, 2)?);
        (0..count).map(|index| number(table + index * size, 4)).collect::<Option<Vec<_>>>()
    };
    elf.starts_with(b"\x7fELF\x02\x01")
        && segment_types().is_some_and(|types| !types.contains(&INTERPRETER))
}

fn verify(name: &str, archive: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    tar::Archive::new(fs::File::open(archive)?).unpack(scratch.path().join("image"))?;
    Command::new("umoci")
        .current_dir(scratch.path())
        .args(["unpack", "--rootless", "--image", &format!("image:{VERSION}"), "bundle"])
        .read()?;
    let root = scratch.path().join("bundle/rootfs");
    ensure!(fs::read_dir(&root)?.count() == 1, "the image of {name} holds more than its binary");
    let printed = Command::new(root.join(name)).arg("--version").env_clear().read()?;
    ensure!(printed.trim() == format!("{name} {VERSION}"), "{name} --version said {printed:?}");
    println!("{name}: unpacked by umoci, and runs");
    Ok(())
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn a_binary_is_static_only_without_an_interpreter() {
        let mut elf = fs::read("/proc/self/exe").unwrap();
        assert!(!is_static(&elf));

        let table = usize::from_le_bytes(elf[0x20..0x28].try_into().unwrap());
        let mut segments = elf[table..].chunks_mut(56);
        segments.find(|segment| segment[..4] == [3, 0, 0, 0]).unwrap()[0] = 0;
        assert!(is_static(&elf));

        assert!(!is_static(&elf[..0x50]));
        assert!(!is_static(b"#!/bin/sh\n"));
    }
}
