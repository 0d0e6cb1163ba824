//! A claim's stop and start, told with nothing but kubectl and the plugin.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cluster::{Folder, NAMESPACE};
use crate::command::Run;

/// Has 8 GPUs.
const NODE: &str = include_str!("../../../examples/simulated-node.yaml");
const CLASS: &str = include_str!("../../../examples/class.yaml");
/// The VM `trainer`, which names the claim `train`.
const VM: &str = include_str!("../../../examples/vm.yaml");
const GPU: &str = "nvidia.com/AD102GL_L40S";
const WAITS_FOR: &str = r#"{.status.conditions[?(@.type=="gpu.cozystack.io/ClaimsReady")].reason}"#;

/// `plugin` is the folder that has `kubectl-gpu`.
pub fn stop_and_start(cluster: &Folder, plugin: &Path) -> Result<()> {
    let user = User { cluster, plugin };
    user.create(NODE)?;
    // The services' pods select it.
    user.run("label node/gpu-1 kubernetes.io/os=linux")?;
    user.create(CLASS)?;
    // Their pods are made only if the namespace's Pod Security level admits them.
    user.run(&format!("rollout status deployment,daemonset -n {NAMESPACE} --timeout=2m"))?;
    user.wait("gpunode/gpu-1", "create")?;
    user.wait("gpuclass/l40s", "jsonpath={.status.free}=8")?;

    user.run("gpu claim train --class l40s --count 8 --wait --timeout 2m")?;
    user.create(VM)?;
    user.vm_runs_with_all_gpus()?;

    user.set_run_strategy("Halted")?;
    user.wait("pods --selector=vm.kubevirt.io/name=trainer", "delete")?;
    user.claim_is("Bound")?;
    // Without gpuclaim, this pod would take one of the GPUs now.
    user.create(&rival().to_string())?;
    user.wait("pod/rival", &format!("jsonpath={WAITS_FOR}=Capacity"))?;
    let why = user.run("gpu why pod/rival")?;
    ensure!(why.contains("Capacity"), "the plugin does not say why the rival waits:\n{why}");

    user.set_run_strategy("Always")?;
    user.vm_runs_with_all_gpus()?;
    let node = user.run("get pod/rival --output=jsonpath={.spec.nodeName}")?;
    ensure!(node.is_empty(), "the rival was placed on {node}");
    Ok(())
}

fn rival() -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rival"},
        "spec": {"containers": [{"name": "main", "image": "busybox", "resources": {"limits": {GPU: 1}}}]},
    })
}

struct User<'a> {
    cluster: &'a Folder,
    plugin: &'a Path,
}

impl User<'_> {
    fn vm_runs_with_all_gpus(&self) -> Result<()> {
        self.wait("vm/trainer", "jsonpath={.status.printableStatus}=Running")?;
        self.claim_is("Attached")?;
        let pods = self.run("get pods --selector=vm.kubevirt.io/name=trainer --output=json")?;
        let pods: Value = serde_json::from_str(&pods)?;
        let gpus = &pods["items"][0]["spec"]["containers"][0]["resources"]["limits"][GPU];
        ensure!(gpus == "8", "the VM has {gpus} GPUs");
        Ok(())
    }

    fn claim_is(&self, phase: &str) -> Result<()> {
        self.wait("gpuclaim/train", &format!("jsonpath={{.status.phase}}={phase}"))?;
        let listed = self.run("gpu list")?;
        let row = ["train", "l40s", "8", phase, "gpu-1"];
        ensure!(
            listed.lines().any(|line| line.split_whitespace().take(row.len()).eq(row)),
            "the plugin does not list the claim as {phase}:\n{listed}"
        );
        Ok(())
    }

    fn set_run_strategy(&self, strategy: &str) -> Result<()> {
        let patch = json!({"spec": {"runStrategy": strategy}});
        self.run(&format!("patch vm/trainer --type=merge --patch={patch}")).map(drop)
    }

    fn create(&self, manifest: &str) -> Result<()> {
        self.kubectl("create --filename=-").feed(manifest)?.read().map(drop)
    }

    fn wait(&self, objects: &str, condition: &str) -> Result<()> {
        self.run(&format!("wait {objects} --for={condition} --timeout=2m")).map(drop)
    }

    fn run(&self, args: &str) -> Result<String> {
        self.kubectl(args).read()
    }

    fn kubectl(&self, args: &str) -> Command {
        let mut kubectl = Command::new(self.cluster.path("bin/kubectl"));
        // The cluster's own folder has the checkout's plugin, so it stays off the PATH.
        kubectl.current_dir(self.plugin).env("PATH", self.plugin);
        kubectl.env("KUBECONFIG", self.cluster.path("kubeconfig"));
        kubectl.env("KUBECACHEDIR", self.cluster.path("run/kubectl-cache"));
        // kubectl finds a plugin only if no flag comes before its name.
        kubectl.args(args.split(' ')).arg("--request-timeout=2m");
        kubectl
    }
}
