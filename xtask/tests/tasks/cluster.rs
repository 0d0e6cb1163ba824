//! The life of a local cluster: however it ends, no process stays.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{XTASK, fails, script, succeeds, tool, wait_for};

/// It ends with the tests at the latest, since they own it.
struct Cluster(TempDir);

impl Cluster {
    fn new() -> Self {
        Self(tempfile::Builder::new().prefix("a cluster ").tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn xtask(&self, args: &[&str]) -> Command {
        let mut xtask = Command::new(XTASK);
        xtask.args(args).env("XTASK_CLUSTER_DIR", self.0.path());
        xtask.env("XTASK_OWNER_PID", std::process::id().to_string());
        xtask
    }

    /// Kubernetes and our CRDs, which need no other binary of ours.
    fn up(&self) -> Command {
        let off = "--set=webhook.enabled=false,controller.enabled=false,agent.enabled=false";
        self.xtask(&["up", "--no-simulator", off])
    }

    /// Returns once `up` waits for its API server.
    fn half_up(&self, up: &mut Command) -> Child {
        let up = up.stderr(Stdio::null()).spawn().unwrap();
        wait_for("the API server's start", || self.path("kube-apiserver.pid").exists());
        assert!(self.processes().len() >= 3, "up, the keeper and etcd must be found");
        up
    }

    fn kubectl(&self, args: &str) -> Command {
        let mut kubectl = Command::new(self.path("bin/kubectl"));
        kubectl.env("KUBECONFIG", self.path("kubeconfig")).env("KUBECACHEDIR", self.path("cache"));
        kubectl.arg("--request-timeout=60s").args(args.split(' '));
        kubectl
    }

    /// All that descend from a command of this cluster, whatever the pid files say.
    fn processes(&self) -> Vec<PathBuf> {
        let mark = format!("XTASK_CLUSTER_DIR={}\0", self.0.path().display());
        let has_mark = |process: &PathBuf| {
            let variables = fs::read(process.join("environ")).unwrap_or_default();
            String::from_utf8_lossy(&variables).contains(&mark)
        };
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|entry| entry.path())
            .filter(has_mark)
            .collect()
    }

    #[track_caller]
    fn assert_gone(&self) {
        assert_eq!(self.processes(), Vec::<PathBuf>::new());
    }
}

/// Real tools, but for an API server that runs this script.
fn tools_with_api_server(body: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["etcd", "kube-controller-manager", "kube-scheduler", "kubectl", "helm"] {
        symlink(tool(name), folder.path().join(name)).unwrap();
    }
    script(&folder.path().join("kube-apiserver"), body);
    folder
}

#[test]
fn two_clusters_start_at_once_and_keep_apart() {
    let (first, second) = (Cluster::new(), Cluster::new());
    std::thread::scope(|scope| {
        scope.spawn(|| succeeds(&mut first.up()));
        succeeds(&mut second.up());
    });
    fails(&mut first.up(), &["already up", "cargo xtask down"]);
    succeeds(&mut first.kubectl("create namespace first"));
    fails(&mut second.kubectl("get namespace first"), &["not found"]);

    succeeds(&mut first.xtask(&["down"]));
    first.assert_gone();
    succeeds(&mut second.kubectl("get gpuclaims"));

    let all = second.processes().len();
    succeeds(&mut second.xtask(&["stop", "kube-scheduler"]));
    assert_eq!(second.processes().len(), all - 1);
    succeeds(&mut second.xtask(&["start", "kube-scheduler"]));
    assert_eq!(second.processes().len(), all);
    fails(&mut second.xtask(&["stop", "webhook"]), &["no \"webhook\"", "kube-scheduler"]);
    succeeds(&mut second.xtask(&["down"]));
    second.assert_gone();
}

#[test]
fn a_failed_start_shows_the_log_and_leaves_nothing() {
    let (cluster, tools) = (Cluster::new(), tools_with_api_server("echo no such flag; exit 1"));
    let words = ["kube-apiserver ended before it was ready", "no such flag"];
    fails(cluster.up().env("XTASK_TOOLS_DIR", tools.path()), &words);
    cluster.assert_gone();
}

#[test]
fn the_death_of_up_its_owner_or_the_keeper_leaves_nothing() {
    let (cluster, tools) = (Cluster::new(), tools_with_api_server("exec sleep 600"));
    let up = || {
        let mut up = cluster.up();
        up.env("XTASK_TOOLS_DIR", tools.path());
        up
    };
    let ends = |mut up: Child| {
        assert!(!up.wait().unwrap().success());
        wait_for("all processes to end", || cluster.processes().is_empty());
        assert!(!cluster.path("kube-apiserver.pid").exists());
    };
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let up = cluster.half_up(&mut up());
        kill_process(Pid::from_child(&up), signal).unwrap();
        ends(up);
    }

    let mut owner = Command::new("sleep").arg("600").spawn().unwrap();
    let owned = cluster.half_up(up().env("XTASK_OWNER_PID", owner.id().to_string()));
    owner.kill().and_then(|()| owner.wait()).unwrap();
    ends(owned);

    let kept = cluster.half_up(&mut up());
    let keeper = fs::read_to_string(cluster.path("keeper.pid")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(keeper).unwrap(), Signal::KILL).unwrap();
    ends(kept);
}

#[test]
fn what_is_not_the_clusters_is_left_alone() {
    let cluster = Cluster::new();
    fs::write(cluster.path("notes.txt"), "mine").unwrap();
    fails(&mut cluster.up(), &["has files that are not a cluster's"]);
    assert_eq!(fs::read_to_string(cluster.path("notes.txt")).unwrap(), "mine");

    // As after a reboot, when another process has the pid.
    let mut stranger = Command::new("sleep").arg("600").spawn().unwrap();
    fs::write(cluster.path("cluster.lock"), "").unwrap();
    fs::write(cluster.path("etcd.pid"), stranger.id().to_string()).unwrap();
    assert!(succeeds(&mut cluster.xtask(&["down"])).starts_with("No cluster is up"));
    assert_eq!(stranger.try_wait().unwrap(), None);
    stranger.kill().and_then(|()| stranger.wait()).unwrap();
}
