//! Waits on a condition, and gives up on Ctrl-C, on a deadline or when the cluster has ended.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, ensure};

use super::process::Process;
use super::{Folder, KEEPER};
use crate::signals::interrupted;

const DEADLINE: Duration = Duration::from_mins(3);

pub fn until(folder: &Folder, what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    loop {
        ensure!(!interrupted(), "interrupted");
        if Process::named(folder, KEEPER).is_none() {
            let error = anyhow!("the cluster ended during the wait for {what}");
            return Err(with_log(error, folder, KEEPER));
        }
        if done()? {
            return Ok(());
        }
        ensure!(started.elapsed() < DEADLINE, "waited {DEADLINE:?} in vain for {what}");
        sleep((started.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(250)));
    }
}

/// Adds the end of a process's log to an error.
pub fn with_log(error: Error, folder: &Folder, name: &str) -> Error {
    let file = format!("{name}.log");
    let log = folder.read(&file).unwrap_or_default();
    let lines: Vec<_> = log.lines().collect();
    if interrupted() || lines.is_empty() {
        return error;
    }
    let tail = lines[lines.len().saturating_sub(15)..].join("\n");
    anyhow!("{error:#}\n{} ends with:\n{tail}", folder.path(&file).display())
}
