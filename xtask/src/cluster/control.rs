//! `cargo xtask down`, `stop` and `start`.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::member::Member;
use super::process::{self, Process};
use super::{Folder, KEEPER, folder, wait};
use crate::command::Run;

/// There only if the chart has the agent and the simulator runs.
pub const AGENT_SETTINGS: &str = "agent.yaml";
/// The simulator runs no agents while this file is there.
pub const AGENT_STOPPED: &str = "agent.stopped";
/// The agents that ran when they were stopped.
const STOPPED_AGENTS: &str = "run/stopped-agents";
/// As long as Kubernetes gives a pod.
const GRACE: Duration = Duration::from_secs(30);

/// Has the simulator take the agent from this folder, whenever it starts one.
pub fn set_agent_program(folder: &Folder, binaries: &Path) -> Result<()> {
    let link = "run/gpuclaim-agent";
    folder.remove(link);
    Ok(symlink(binaries.join("gpuclaim-agent"), folder.path(link))?)
}

pub fn down(folder: &Folder) -> Result<()> {
    let was_up = folder.has(folder::LOCK) && !Process::all(folder).is_empty();
    if folder.has(folder::LOCK) {
        end_all(folder);
    }
    if was_up {
        println!("The cluster is down. Its logs stay in {}.", folder.root().display());
    } else {
        println!("No cluster is up in {}.", folder.root().display());
    }
    Ok(())
}

pub fn end_all(folder: &Folder) {
    let all = Process::all(folder);
    process::end(Process::named(folder, KEEPER).as_slice(), GRACE);
    // Any that a killed keeper could not end.
    process::end(&all, Duration::ZERO);
    folder.stems("", ".pid").iter().for_each(|name| folder.remove(&format!("{name}.pid")));
}

pub fn stop(folder: &Folder, name: &str) -> Result<()> {
    let names = resolve(folder, name)?;
    if name == "agent" {
        if !folder.has(AGENT_STOPPED) {
            folder.write(STOPPED_AGENTS, &agents(folder).join("\n"))?;
            folder.write(AGENT_STOPPED, "")?;
        }
        wait::until(folder, "the agents to stop", || Ok(agents(folder).is_empty()))?;
    } else {
        let running: Vec<_> =
            names.iter().filter_map(|name| Process::named(folder, name)).collect();
        process::end(&running, GRACE);
        wait::until(folder, &format!("{name} to stop"), || {
            Ok(!names.iter().any(|name| folder.has(&format!("{name}.pid"))))
        })?;
    }
    println!("{name} is stopped.");
    Ok(())
}

pub fn start(folder: &Folder, name: &str) -> Result<()> {
    let names = resolve(folder, name)?;
    if name == "agent" {
        start_agents(folder)?;
    } else {
        let members: Result<Vec<_>> = names.iter().map(|name| Member::load(folder, name)).collect();
        Member::start_all(folder, &members?)?;
    }
    println!("{name} is running.");
    Ok(())
}

fn start_agents(folder: &Folder) -> Result<()> {
    let stopped = folder.read(STOPPED_AGENTS).unwrap_or_default();
    folder.remove(AGENT_STOPPED);
    folder.remove(STOPPED_AGENTS);
    wait::until(folder, "the agents to start", || {
        // The agent of a node that was deleted meanwhile does not return.
        let nodes = folder.kubectl().args(["get", "nodes", "-o=name"]).read()?;
        let expected = nodes.lines().map(|node| node.replacen("node/", "agent-", 1));
        let mut expected = expected.filter(|agent| stopped.lines().any(|line| line == agent));
        Ok(expected.all(|agent| Process::named(folder, &agent).is_some()))
    })
}

fn agents(folder: &Folder) -> Vec<String> {
    let mut names = folder.stems("", ".pid");
    names.retain(|name| name.starts_with("agent-"));
    names
}

/// The processes that a service's or a process's name stands for. The agents are the simulator's.
fn resolve(folder: &Folder, name: &str) -> Result<Vec<String>> {
    ensure!(
        Process::named(folder, KEEPER).is_some(),
        "no cluster is up in {}: start one with `cargo xtask up`",
        folder.root().display()
    );
    let mut known = Member::names(folder);
    known.extend(folder.has(AGENT_SETTINGS).then(|| "agent".into()));
    let is_meant = |member: &&String| {
        let service =
            member.strip_suffix(|c: char| c.is_ascii_digit()).and_then(|s| s.strip_suffix('-'));
        *member == name || service == Some(name)
    };
    let names: Vec<_> = known.iter().filter(is_meant).cloned().collect();
    ensure!(!names.is_empty(), "this cluster has no {name:?}; it has {}", known.join(", "));
    Ok(names)
}
