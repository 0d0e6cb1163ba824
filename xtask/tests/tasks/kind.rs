//! The commands of `e2e --cluster kind`. Every program is a script that notes how it was called.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{XTASK, fails, root, script, succeeds, wait_for};

const SETUPS: &str = r#"[
    {"name": "plain", "values": ["global.lostCapacityGrace=3s"], "kubevirt": true},
    {"name": "bare", "values": [], "kubevirt": false}]"#;

struct Machine(TempDir);

impl Machine {
    /// `scenarios` is the script that stands in for a run of the scenarios.
    fn new(scenarios: &str) -> Self {
        // Beside xtask, so that it can be linked: it looks for the harness next to itself.
        let machine = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for program in ["docker", "kind", "kubectl", "helm"] {
            machine.program(&format!("bin/{program}"), "");
        }
        script(&machine.path("bin/cargo"), "");
        let harness = format!("if [ $1 = setups ]; then echo '{SETUPS}'; else {scenarios}; fi");
        machine.program("debug/gpuclaim-e2e", &harness);
        fs::hard_link(XTASK, machine.path("debug/xtask")).unwrap();
        for service in ["webhook", "controller", "agent"] {
            fs::write(machine.path(&format!("gpuclaim-{service}.tar")), "").unwrap();
        }
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn program(&self, name: &str, body: &str) {
        let note = r#"echo "${KUBECONFIG:+[$KUBECONFIG] }${0##*/} $*" >> "$HOME/calls""#;
        script(&self.path(name), &format!("{note}\n{body}"));
    }

    fn e2e(&self, args: &[&str]) -> Command {
        let mut xtask = Command::new(self.path("debug/xtask"));
        xtask.args(["e2e", "--cluster=kind", "--images"]).arg(self.0.path()).args(args).env_clear();
        xtask.envs([("PATH", self.path("bin")), ("XTASK_TOOLS_DIR", self.path("bin"))]);
        xtask.envs([("HOME", self.0.path()), ("CARGO", &self.path("bin/cargo"))]);
        xtask
    }

    /// With placeholders for what differs from run to run.
    fn calls(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.path("calls")).unwrap_or_default();
        let calls = calls.replace(self.0.path().to_str().unwrap(), "HOME");
        let mut calls = calls.replace(root().to_str().unwrap(), "ROOT");
        for (prefix, placeholder) in [("HOME/e2e/", "RUN"), ("--name=gpuclaim-", "--name=NAME")] {
            if let Some(at) = calls.find(prefix) {
                calls = calls.replace(&calls[at..at + prefix.len() + 4], placeholder);
            }
        }
        calls.lines().map(|call| call.replace("[RUN/kubeconfig] ", "+ ")).collect()
    }

    fn last_calls(&self, count: usize) -> Vec<String> {
        let mut calls = self.calls();
        calls.split_off(calls.len().saturating_sub(count))
    }
}

const EXPORT: &str = "+ kind export logs --name=NAME RUN/logs";
const DELETE: &str = "+ kind delete cluster --name=NAME";

/// `+` marks a call with the run's own kubeconfig.
#[test]
fn a_run_creates_installs_tests_and_deletes() {
    let machine = Machine::new("true");
    succeeds(&mut machine.e2e(&["case_08"]));
    assert_eq!(
        machine.calls(),
        [
            "docker info",
            "+ kind create cluster --name=NAME --image=kindest/node:v1.34.3 \
             --config=ROOT/xtask/kind/cluster.yaml",
            "+ kubectl wait nodes --all --for=condition=Ready --timeout=5m",
            "+ kubectl taint nodes --all node.kubernetes.io/not-ready-",
            "+ kubectl taint nodes --all CriticalAddonsOnly=true:NoSchedule",
            "+ kind load image-archive --name=NAME HOME/gpuclaim-webhook.tar",
            "+ kind load image-archive --name=NAME HOME/gpuclaim-controller.tar",
            "+ kind load image-archive --name=NAME HOME/gpuclaim-agent.tar",
            "gpuclaim-e2e setups",
            "+ helm upgrade gpuclaim ROOT/charts/gpuclaim --install --reset-values --wait \
             --timeout=5m --namespace gpuclaim-system --create-namespace \
             --values=ROOT/xtask/kind/values.yaml --set=global.lostCapacityGrace=3s",
            "gpuclaim-e2e run --xtask HOME/debug/xtask --work-dir RUN \
             --kubeconfig=RUN/kubeconfig --setup=plain case_08",
            DELETE,
        ]
    );
}

#[test]
fn a_failure_collects_logs_and_deletes_the_cluster_unless_it_is_kept() {
    let machine = Machine::new("exit 1");
    fails(&mut machine.e2e(&[]), &["its logs are in"]);
    assert_eq!(machine.last_calls(2), [EXPORT, DELETE]);

    let machine = Machine::new("exit 1");
    fails(&mut machine.e2e(&["--keep"]), &["gpuclaim-e2e run"]);
    assert_eq!(machine.last_calls(1), [EXPORT]);
}

#[test]
fn an_interruption_ends_the_scenarios_and_deletes_the_cluster() {
    let machine = Machine::new("exec /bin/sleep 600");
    let mut run = machine.e2e(&[]).stderr(Stdio::null()).spawn().unwrap();
    wait_for("the scenarios", || machine.last_calls(1).concat().starts_with("gpuclaim-e2e run"));
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    wait_for("the end of the run", || run.try_wait().unwrap().is_some());
    assert!(!run.wait().unwrap().success());
    assert_eq!(machine.last_calls(1), [DELETE]);
}

#[test]
fn without_an_engine_it_says_so_and_does_nothing() {
    let machine = Machine::new("true");
    machine.program("bin/docker", "exit 1");
    let words = ["`docker info` fails", "podman is not on PATH", "--cluster local"];
    fails(&mut machine.e2e(&[]), &words);
    assert_eq!(machine.calls(), ["docker info"]);
}
