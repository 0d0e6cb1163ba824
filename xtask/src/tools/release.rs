//! Downloads a tool from its project's release, and checks it against the checksum published there.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::GzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

use super::{Tool, architecture};
use crate::command::variable;

/// Returns the program, somewhere in `scratch`.
pub fn download(tool: &Tool, scratch: &Path) -> Result<PathBuf> {
    let mirror = variable("XTASK_TOOLS_MIRROR");
    let origin = mirror.as_deref().map_or("https:/", |mirror| mirror.trim_end_matches('/'));
    let url = format!("{origin}/{}", expand(tool, tool.download));
    let (folder, file) = url.rsplit_once('/').context("a download has a path")?;
    let checksums_url =
        format!("{folder}/{}", expand(tool, tool.checksums).replace("{file}", file));
    eprintln!("fetching {url}");

    let checksums = get(&checksums_url)?.read_to_string()?;
    let wanted = checksum_of(file, &checksums)
        .with_context(|| format!("{checksums_url} has no SHA-256 checksum for {file}"))?;
    let saved = scratch.join(file);
    save(get(&url)?, &saved).with_context(|| format!("the download of {url} broke off"))?;
    let mut hash = Sha256::new();
    io::copy(&mut File::open(&saved)?, &mut hash)?;
    let found = format!("{:x}", hash.finalize());
    ensure!(
        found.eq_ignore_ascii_case(wanted),
        "{url} has the checksum {found}, but {checksums_url} says {wanted}; nothing was kept"
    );

    let Some(member) = tool.member else { return Ok(saved) };
    let program = scratch.join(tool.name);
    extract(&saved, &expand(tool, member), &program).with_context(|| format!("in {url}"))?;
    Ok(program)
}

fn expand(tool: &Tool, pattern: &str) -> String {
    let os = if cfg!(target_os = "macos") { "darwin" } else { std::env::consts::OS };
    let system = if cfg!(target_os = "macos") { "apple-darwin" } else { "unknown-linux-musl" };
    pattern
        .replace("{target}", &format!("{}-{system}", std::env::consts::ARCH))
        .replace("{name}", tool.name)
        .replace("{version}", tool.version)
        .replace("{os}", os)
        .replace("{arch}", architecture())
}

fn get(url: &str) -> Result<ureq::Body> {
    let request = ureq::get(url)
        .config()
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_body(Some(Duration::from_mins(30)))
        .timeout_global(Some(Duration::from_mins(31)))
        .build();
    Ok(request.call().with_context(|| format!("cannot get {url}"))?.into_body())
}

fn save(body: ureq::Body, path: &Path) -> Result<()> {
    let style = ProgressStyle::with_template("  {bar:40} {bytes}/{total_bytes}, {eta} left")?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(style);
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut File::create(path)?)?;
    bar.finish_and_clear();
    Ok(())
}

/// Reads a bare checksum, or the file's line of `sha256sum` output.
fn checksum_of<'a>(file: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next()?;
        let named = words.next().is_none_or(|name| name.rsplit(['/', '*']).next() == Some(file));
        let valid = checksum.len() == 64 && checksum.bytes().all(|byte| byte.is_ascii_hexdigit());
        (named && valid).then_some(checksum)
    })
}

/// Takes one file out, so no path in the archive decides where anything is written.
fn extract(archive: &Path, member: &str, target: &Path) -> Result<()> {
    for entry in tar::Archive::new(GzDecoder::new(File::open(archive)?)).entries()? {
        let mut entry = entry?;
        if entry.path()?.ends_with(member) && entry.header().entry_type().is_file() {
            io::copy(&mut entry, &mut File::create(target)?)?;
            return Ok(());
        }
    }
    bail!("there is no {member}")
}
