//! xtask as its users run it.
#![cfg(test)]

mod charts;
#[cfg(target_os = "linux")]
mod cluster;
mod dist;
mod kind;
mod tools;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The real tool, fetched if need be.
fn tool(name: &str) -> PathBuf {
    succeeds(Command::new(XTASK).args(["tools", name])).trim().into()
}

/// Returns what it printed.
#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Its complaint must have all of `words`.
#[track_caller]
fn fails(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{command:?} succeeded: {complaint}");
    for word in words {
        assert!(complaint.contains(word), "{word:?} is not in: {complaint}");
    }
}

/// Writes a shell script that stands in for a program.
fn script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // A file that we had open could not be run while another test's fork still holds it.
    let write = "printf '#!/bin/sh\\n%s\\n' \"$1\" > \"$0\"";
    succeeds(Command::new("/bin/sh").args(["-c", write]).arg(path).arg(body));
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[track_caller]
fn wait_for(what: &str, mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < Duration::from_mins(3), "waited in vain for {what}");
        sleep(Duration::from_millis(20));
    }
}
