//! The binary: `inspect`, and the sync loop against a stand-in for the API server that stores one GPUNode.
//!
//! The scenarios run the same binary against a real API server.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod node;

use std::process::{Command, Output};
use std::sync::Mutex;
use std::time::Duration;

use actix_web::web::Data;
use node::Node;
use node::agent::{Agent, PROGRAM, wait_until};
use node::cluster::Cluster;
use node::kubelet::{Kubelet, State};
use serde_json::{Value, json};

const GPU: &str = "nvidia.com/gpu";

fn start(node: &Node) -> (Agent, Data<Mutex<Cluster>>) {
    let cluster = node::cluster::start(node);
    (Agent::start(node, &[]), cluster)
}

fn two_cards() -> (Node, State) {
    let node = Node::new();
    node.card("01:00.0", 1).file("numa_node", "0");
    node.card("02:00.0", 2);
    (node, State::default().offer(GPU, 1..=2).used_by("vm", GPU, "1").used_by("job", GPU, "2"))
}

fn inspect(node: &Node, more: &[&str]) -> (String, String) {
    let Output { status, stdout, stderr } = Command::new(PROGRAM)
        .env_clear()
        .arg("inspect")
        .args(node.flags())
        .args(more)
        .output()
        .unwrap();
    assert!(status.success());
    (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn writes_only_on_change_and_leaves_the_conditions_alone() {
    let (node, state) = two_cards();
    let _kubelet = Kubelet::start(&node.socket(), state);
    let (mut agent, cluster) = start(&node);
    let stored = |pointer: &str| cluster.lock().unwrap().gpu_node.pointer(pointer).cloned();
    agent.await_syncs("unchanged", 3.0);
    assert_eq!((cluster.lock().unwrap().writes, agent.get("/readyz")), (2, "ok\n".into()));
    let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": "u1"}]);
    assert_eq!(stored("/metadata/ownerReferences"), Some(owner));
    assert_eq!(stored("/status/devices/0/usedBy/pod"), Some("vm".into()));
    assert_eq!(stored("/status/devices/1/usedBy"), None);

    let conditions = json!([{"type": "LostCapacity", "status": "False", "reason": "Served",
        "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}]);
    cluster.lock().unwrap().gpu_node["status"]["conditions"] = conditions.clone();
    agent.await_syncs("unchanged", 2.0);
    assert_eq!(cluster.lock().unwrap().writes, 2);
    node.unplug("02:00.0");
    wait_until(|| stored("/status/devices/1/allocatable") == Some(0.into()));
    assert_eq!(stored("/status/conditions"), Some(conditions));
    assert_eq!(agent.metric(r#"devices{health="unhealthy"}"#), 1.0);

    cluster.lock().unwrap().gpu_node = Value::Null;
    wait_until(|| stored("/status/devices/0").is_some());
    agent.terminate();
}

#[test]
fn case_49_the_last_good_status_outlives_kubelets_troubles() {
    let (node, state) = two_cards();
    let kubelet = Kubelet::start(&node.socket(), state);
    let (agent, cluster) = start(&node);
    agent.await_syncs("unchanged", 1.0);
    let good = cluster.lock().unwrap().gpu_node.clone();
    let stays_good = |cause: &str| {
        wait_until(|| agent.get("/readyz").contains(cause));
        agent.await_syncs("failed", 2.0);
        assert_eq!(cluster.lock().unwrap().gpu_node, good);
    };
    kubelet.set(State { is_exhausted: true, ..State::default() });
    stays_good("ResourceExhausted: rejected by rate limit");
    drop(kubelet);
    stays_good("Connection refused");

    let _restarted = Kubelet::start(&node.socket(), State::default().offer(GPU, [1]));
    wait_until(|| cluster.lock().unwrap().gpu_node["status"]["devices"][1]["healthy"] == false);
    wait_until(|| agent.get("/readyz") == "ok\n");
}

#[test]
fn a_throttled_agent_waits_as_asked_and_says_why() {
    let (node, state) = two_cards();
    let _kubelet = Kubelet::start(&node.socket(), state);
    let (agent, cluster) = start(&node);
    agent.await_syncs("unchanged", 1.0);
    cluster.lock().unwrap().throttled = Some(Vec::new());
    wait_until(|| agent.get("/readyz").contains("slow down (HTTP 429)"));
    wait_until(|| cluster.lock().unwrap().throttled.iter().flatten().count() >= 3);
    let calls = cluster.lock().unwrap().throttled.take().unwrap();
    assert!(calls.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(2)), "{calls:?}");
    wait_until(|| agent.get("/readyz") == "ok\n");
}

#[test]
fn a_node_without_gpus_gets_no_gpunode() {
    let node = Node::new();
    let _kubelet =
        Kubelet::start(&node.socket(), State::default().offer("devices.kubevirt.io/kvm", ["kvm0"]));
    let (agent, cluster) = start(&node);
    agent.await_syncs("unchanged", 2.0);
    assert_eq!(cluster.lock().unwrap().writes, 0);
}

#[test]
fn inspect_prints_a_table_or_json() {
    let (node, state) = two_cards();
    node.folder("02:00.0").driver("odd\x1b[2J");
    let _kubelet = Kubelet::start(&node.socket(), state.offer("nvidia.com/mig-1g.5gb", ["MIG-a"]));
    let expected = r"
ADDRESS       MODEL                      FUNCTION  PROFILE  DRIVER        NUMA  GROUP  RESOURCE        UNITS  USED BY   HEALTHY
0000:01:00.0  NVIDIA TU104GL [Tesla T4]  whole     -        vfio-pci      0     1      nvidia.com/gpu  1      team/vm   yes
0000:02:00.0  NVIDIA TU104GL [Tesla T4]  whole     -        odd\u001b[2J  -     2      nvidia.com/gpu  0      team/job  no

0000:02:00.0: IOMMU group 2 cannot be passed through: it is bound to odd\u001b[2J; bind the whole group to vfio-pci
nvidia.com/mig-1g.5gb: cannot be counted by card, so the node's allocatable stands in
";
    assert_eq!(inspect(&node, &[]), (expected.trim_start().into(), String::new()));
    let json: Value = serde_json::from_str(&inspect(&node, &["-o", "json"]).0).unwrap();
    assert_eq!(json["devices"][0]["usedBy"], json!({"namespace": "team", "pod": "vm"}));
}

#[test]
fn inspect_without_kubelet_shows_the_hardware_and_warns() {
    let (table, warning) = inspect(&two_cards().0, &[]);
    assert_eq!(table.lines().count(), 3);
    assert!(warning.contains("check --pod-resources-socket"), "{warning}");
}

#[test]
fn bad_flags_are_refused_with_the_mend() {
    for (flags, mend) in [
        (["--interval=1s", "--log-format=text"], "--node-name <NAME>"),
        (["--interval=1s", "--node-name=a,status.phase=b"], "as `kubectl get` shows it"),
        (["--interval=0s", "--node-name=n1"], "between 100ms and 1h"),
    ] {
        let mut command = Command::new(PROGRAM);
        let output = command.env_clear().args(Node::new().flags()).args(flags).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(mend), "{message}");
    }
}
