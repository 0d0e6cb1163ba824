//! A process, known by its pid and its start time, so that a reused pid is never taken for it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::Folder;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pid: Pid,
    started: u64,
}

impl Process {
    /// The process that has this pid now. One that has ended but is not yet reaped does not count.
    pub fn with_pid(pid: i32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // The fields after the program's name, which may itself hold spaces and brackets.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let (state, threads, started) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
        if matches!(state, "Z" | "X") && matches!(threads, "0" | "1") {
            return None;
        }
        Some(Self { pid: Pid::from_raw(pid)?, started: started.parse().ok()? })
    }

    /// The process in `<name>.pid`, but only if it writes to `<name>.log`. Whoever inherited the pid
    /// of a stale file does not.
    pub fn named(folder: &Folder, name: &str) -> Option<Self> {
        let pid = folder.read(&format!("{name}.pid")).ok()?.trim().parse().ok()?;
        let process = Self::with_pid(pid)?;
        let stderr = format!("/proc/{pid}/fd/2");
        let log = folder.root().canonicalize().ok()?.join(format!("{name}.log"));
        let id = |file: fs::Metadata| (file.dev(), file.ino());
        let writes_log = fs::metadata(&log).map(id).ok() == Some(id(fs::metadata(&stderr).ok()?));
        let wrote_log = fs::read_link(&stderr).ok()? == *format!("{} (deleted)", log.display());
        (writes_log || wrote_log).then_some(process)
    }

    /// All that run and have a pid file.
    pub fn all(folder: &Folder) -> Vec<Self> {
        folder.stems("", ".pid").iter().filter_map(|name| Self::named(folder, name)).collect()
    }

    pub fn is_running(self) -> bool {
        Self::with_pid(self.pid.as_raw_pid()) == Some(self)
    }

    fn signal(self, signal: Signal) {
        if self.is_running() {
            // It may end by itself at any moment.
            let _ = kill_process(self.pid, signal);
        }
    }
}

/// Asks the processes to end, kills those still there after `grace`, and waits until all are gone.
pub fn end(processes: &[Process], grace: Duration) {
    for (signal, patience) in [(Signal::TERM, grace), (Signal::KILL, Duration::from_secs(30))] {
        for process in processes {
            process.signal(signal);
            // A paused process would not act on the request.
            process.signal(Signal::CONT);
        }
        let deadline = Instant::now() + patience;
        while processes.iter().any(|process| process.is_running()) && Instant::now() < deadline {
            sleep(Duration::from_millis(10));
        }
    }
}
