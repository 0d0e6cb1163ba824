//! The parent of all of a cluster's processes.
//!
//! It ends them when it is told to, when `up` dies half-way, when the cluster's owner dies, or when
//! the folder is deleted. If the keeper itself is killed, the kernel kills them.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::member::Member;
use super::ports::Ports;
use super::process::{self, Process};
use super::{Folder, KEEPER, REPLICAS, balancer, folder, wait};
use crate::signals;

/// Written by `up` as its last act.
pub const COMPLETE: &str = "run/complete";
/// A member that fails sooner has failed to start, which `up` and `start` must see.
const SHORTEST_RUN: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    #[arg(long)]
    starter: i32,
    #[arg(long)]
    owner: Option<i32>,
}

/// Starts the keeper, which holds `lock` from then on, and waits for the ports it has reserved.
pub fn spawn(folder: &Folder, lock: File, owner: Option<i32>) -> Result<Ports> {
    let mut keeper = this_program(folder, KEEPER)?;
    keeper.arg("keeper").arg(format!("--starter={}", std::process::id())).stdin(lock);
    let keeper = keeper.args(owner.map(|owner| format!("--owner={owner}"))).spawn()?;
    folder.write(&format!("{KEEPER}.pid"), &format!("{}\n", keeper.id()))?;
    wait::until(folder, "free ports", || Ok(Ports::load(folder).is_ok()))?;
    Ports::load(folder)
}

pub fn run(folder: &Folder, options: &Options) -> Result<()> {
    // Away from the terminal, whose Ctrl-C is for `up` to act on.
    rustix::process::setsid()?;
    let _deferral = signals::defer();
    let find = |pid| Process::with_pid(pid).with_context(|| format!("process {pid} has ended"));
    let (starter, owner) = (find(options.starter)?, options.owner.map(find).transpose()?);
    let (ports, listener) = Ports::reserve()?;
    balancer::spawn(
        folder.clone(),
        REPLICAS.map(|it| (ports.webhook(it), ports.webhook_probes(it))),
        listener,
    );
    let controllers = REPLICAS.map(|it| (ports.extender(it), ports.controller_probes(it)));
    balancer::spawn(folder.clone(), controllers, TcpListener::bind(ports.extender_balancer())?);
    ports.save(folder)?;

    let mut children = Vec::new();
    let reason = loop {
        if signals::interrupted() {
            break "it was asked to";
        } else if !folder.has(folder::LOCK) {
            break "its folder is gone";
        } else if !starter.is_running() && !folder.has(COMPLETE) {
            break "`up` did not finish";
        } else if owner.is_some_and(|owner| !owner.is_running()) {
            break "its owner has ended";
        }
        children.retain_mut(|(name, child, started): &mut (String, Child, Instant)| {
            if !reap(folder, name, child) {
                return true;
            }
            if started.elapsed() > SHORTEST_RUN {
                restart_if_failed(folder, name, child);
            }
            false
        });
        for name in folder.stems("run", ".start") {
            if !children.iter().any(|(running, ..)| *running == name) {
                match spawn_member(folder, &name) {
                    Ok(child) => children.push((name.clone(), child, Instant::now())),
                    Err(error) => eprintln!("cannot start {name}: {error:#}"),
                }
            } else if Process::named(folder, &name).is_none() {
                // Still dying: the request stands until it is reaped.
                continue;
            }
            folder.remove(&format!("run/{name}.start"));
        }
        sleep(Duration::from_millis(50));
    };

    eprintln!("the cluster ends, since {reason}");
    // The simulator's agents are no children of ours, but have pid files.
    let agents = folder.stems("", ".pid").into_iter().filter(|name| name.starts_with("agent-"));
    let agents: Vec<_> = agents.filter_map(|name| Process::named(folder, &name)).collect();
    // Its data is thrown away, so nothing is gained by a clean shutdown.
    children.iter_mut().for_each(|(name, child, _)| bury(folder, name, child));
    process::end(&agents, Duration::ZERO);
    folder.stems("", ".pid").iter().for_each(|name| folder.remove(&format!("{name}.pid")));
    Ok(())
}

/// Runs in a new child of the keeper, and turns into the member's program.
pub fn become_member(folder: &Folder, name: &str, keeper: i32) -> Result<()> {
    // This lasts through exec.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(rustix::process::getppid() == Pid::from_raw(keeper), "the keeper has ended");
    let member = Member::load(folder, name)?;
    let error = Command::new(&member.program).args(&member.args).envs(&member.env).exec();
    Err(error).with_context(|| format!("cannot run {}", member.program.display()))
}

fn spawn_member(folder: &Folder, name: &str) -> Result<Child> {
    let mut command = this_program(folder, name)?;
    command.args(["member", name, &std::process::id().to_string()]);
    let child = command.stdin(Stdio::null()).process_group(0).spawn()?;
    if let Err(error) = folder.write(&format!("{name}.pid"), &format!("{}\n", child.id())) {
        eprintln!("{error:#}");
    }
    Ok(child)
}

/// Whether the child has ended; if so, it is cleared away.
fn reap(folder: &Folder, name: &str, child: &mut Child) -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = rustix::process::waitid(WaitId::Pid(Pid::from_child(child)), peek);
    let ended = matches!(status, Ok(Some(_)));
    if ended {
        bury(folder, name, child);
    }
    ended
}

/// A child that a signal has ended was meant to end.
fn restart_if_failed(folder: &Folder, name: &str, ended: &mut Child) {
    let has_failed = ended.wait().is_ok_and(|status| status.code().is_some_and(|code| code != 0));
    if has_failed
        && Member::load(folder, name).is_ok_and(|member| member.restarts)
        && let Err(error) = folder.write(&format!("run/{name}.start"), "")
    {
        eprintln!("cannot restart {name}: {error:#}");
    }
}

/// Kills a child with all that it started. Until it is reaped, nobody else can have its group's id.
fn bury(folder: &Folder, name: &str, child: &mut Child) {
    let _ = rustix::process::kill_process_group(Pid::from_child(child), Signal::KILL);
    folder.remove(&format!("{name}.pid"));
    match child.wait() {
        Ok(status) => eprintln!("{name} ended ({status})"),
        Err(error) => eprintln!("cannot wait for {name}: {error}"),
    }
}

/// xtask, writing to `<name>.log`. The path still works after cargo has replaced the file.
fn this_program(folder: &Folder, name: &str) -> io::Result<Command> {
    let log =
        File::options().create(true).append(true).open(folder.path(&format!("{name}.log")))?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("xtask").env(folder::VARIABLE, folder.root()).current_dir(crate::root());
    command.stdout(log.try_clone()?).stderr(log);
    Ok(command)
}
