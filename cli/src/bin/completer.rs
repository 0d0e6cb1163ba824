//! kubectl runs `kubectl_complete-gpu` to complete `kubectl gpu …`, in every shell that it supports.

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let plugin = std::env::current_exe().unwrap_or_default().with_file_name("kubectl-gpu");
    match Command::new(plugin).arg("__complete").args(std::env::args_os().skip(1)).status() {
        Ok(status) if status.success() => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
