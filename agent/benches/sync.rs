//! The time of a sync and the agent's memory, on a node of 8 cards with 32 virtual functions each.
//!
//! The real binary reads a sysfs tree on disk and a kubelet on a socket, and calls a stand-in for the API server.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should stop")]

#[path = "../tests/node/mod.rs"]
mod node;

use node::Node;
use node::agent::Agent;
use node::kubelet::{Kubelet, State};

const RESOURCE: &str = "nvidia.com/vgpu";
const SYNCS: f64 = 200.0;
const MOST_MILLISECONDS: f64 = 50.0;
const MOST_MEGABYTES: f64 = 15.0;

fn main() {
    let node = Node::new();
    let functions: Vec<_> = (1..=8).flat_map(|bus| node.sriov_card(bus, 32, 32)).collect();
    let mut state = State::default().offer(RESOURCE, &functions);
    for (index, id) in functions.iter().enumerate() {
        state = state.used_by(&format!("virt-launcher-vm-{index}"), RESOURCE, id);
    }
    // What KubeVirt offers on every node.
    for name in ["kvm", "tun", "vhost-net"] {
        let ids = (0..1000).map(|index| format!("{name}{index}"));
        state = state.offer(&format!("devices.kubevirt.io/{name}"), ids);
    }
    let _kubelet = Kubelet::start(&node.socket(), state);
    let cluster = node::cluster::start(&node);
    let agent = Agent::start(&node, &[]);
    for _ in 0..10 {
        agent.await_syncs("unchanged", SYNCS / 10.0);
    }
    let devices = cluster.lock().unwrap().gpu_node["status"]["devices"].as_array().unwrap().len();
    assert_eq!((devices, agent.syncs("failed")), (8 * 33, 0.0));

    let count = agent.metric("sync_duration_seconds_count");
    let milliseconds = 1000.0 * agent.metric("sync_duration_seconds_sum") / count;
    println!("agent: {devices} devices, {count} syncs, {milliseconds:.1} ms a sync on average");
    if cfg!(target_os = "linux") {
        let busy = processor_milliseconds(agent.process.id()) / count;
        println!("agent: {busy:.1} ms of processor time a sync");
        let megabytes = peak_resident_bytes(agent.process.id()) / 1e6;
        println!("agent: {megabytes:.1} MB resident at most");
        assert!(megabytes < MOST_MEGABYTES, "the agent may take {MOST_MEGABYTES} MB");
    }
    assert!(milliseconds < MOST_MILLISECONDS, "a sync may take {MOST_MILLISECONDS} ms");
}

fn peak_resident_bytes(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}

/// Unlike the time on the clock, it leaves out waiting for a core on a busy machine.
fn processor_milliseconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    // `utime` and `stime`, in hundredths of a second.
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    ticks.map(|ticks| 10.0 * ticks.parse::<f64>().unwrap()).sum()
}
