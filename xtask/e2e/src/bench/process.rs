//! What Linux says that a process has used.

use std::fs;

use anyhow::{Context, Result};

/// Of `utime` and `stime`, on every architecture.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn processor_seconds(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("a process's stat has no name")?;
    let ticks = fields.split(' ').skip(11).take(2).map(str::parse::<f64>);
    Ok(ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

/// The most that was ever resident.
pub fn peak_megabytes(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = peak.context("the process has ended")?.trim_end_matches("kB").trim();
    Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
}
