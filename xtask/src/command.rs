//! Runs other programs, with errors that say which one failed and what it printed.

use std::env;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::signals;

pub trait Run {
    /// Runs to the end on our terminal. If we are interrupted, it ends before we do.
    fn run(&mut self) -> Result<()>;
    /// Runs to the end and returns what it printed.
    fn read(&mut self) -> Result<String>;
    /// Gives it `input` to read.
    fn feed(&mut self, input: &str) -> Result<&mut Self>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let _deferral = signals::defer();
        let mut child = self.spawn().with_context(|| format!("cannot run `{}`", display(self)))?;
        let status = loop {
            if let Some(status) = child.try_wait()? {
                break status;
            }
            if signals::interrupted() {
                // The signal may have come to us alone.
                kill_process(Pid::from_child(&child), Signal::TERM)?;
                break child.wait()?;
            }
            sleep(Duration::from_millis(20));
        };
        ensure!(!signals::interrupted(), "interrupted");
        ensure!(status.success(), "`{}` failed ({status})", display(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot run `{}`", display(self)))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        // Helm mentions each of the links between our charts on every run.
        let errors: Vec<_> =
            errors.lines().filter(|l| !l.contains("found symbolic link")).collect();
        let printed = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.success(),
            "`{}` failed ({}):\n{printed}{}",
            display(self),
            output.status,
            errors.join("\n")
        );
        Ok(printed.into_owned())
    }

    fn feed(&mut self, input: &str) -> Result<&mut Self> {
        // A file, since a pipe could fill up while the program's output is not being read.
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        Ok(self.stdin(Stdio::from(file)))
    }
}

/// The command as a user would type it.
pub fn display(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = std::iter::once(program).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// Looks a program up on `PATH`.
pub fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// An environment variable; an empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
