//! The commands that read the whole cluster.

use anyhow::{Result, ensure};
use serde_json::json;

use super::shell::Shell;
use crate::harness::{Build, Scenario, Setup, World, is_gated, is_protected};
use crate::kinds::{CLAIM, CLASS, GPU_NODE, KUBEVIRT, NODE, POD, STATEFUL_SET};
use crate::object::Object;
use crate::scenario;

/// For commands that would report the other scenarios' objects. Each scenario removes what the next would see.
pub const QUIET: Setup = Setup { name: "plugin", values: &[], kubevirt: true, dra: "stock" };

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(plugin_maps_nodes_and_forecasts_a_drain).local(),
        scenario!(plugin_discovers_classes_and_checks_the_install).on(&QUIET).alone(),
        scenario!(plugin_ejects_with_every_service_down).on(&QUIET).alone(),
    ]
}

async fn plugin_maps_nodes_and_forecasts_a_drain(w: &World) -> Result<()> {
    w.offer(&[("n1", 6)]).await?;
    w.hold("idle", 2, "n1").await?;
    w.hold("used", 2, "n1").await?;
    w.create(w.vm("trainer").using("used")).await?;
    w.create(w.raw_pod("notebook", 1)).await?;
    w.vm_runs("trainer", "n1").await?;
    w.pod_runs("notebook", "n1").await?;
    w.add_node(w.node("n2", 3)).await?;
    w.free(4).await?;
    let sh = Shell::admin(w)?;
    sh.run("kubectl gpu top @-gpu", 0, &["@-n1 ###oo. 3 2 1 0", "@-n2 ..."]).await?;
    sh.run("kubectl gpu drain-check @-n2", 0, &["No claim"]).await?;
    let fates = ["idle @-gpu 2 idle moves to @-n2", "used @-gpu 2 in use Lost", "ends with"];
    sh.run("kubectl gpu drain-check @-n1", 1, &fates).await?;

    let frames = w.local()?.path(&w.name("top.txt"));
    let watch = format!("exec kubectl gpu top @-gpu --watch > {}", frames.display());
    let drawn = async |row: &str| {
        let has_row = async || {
            ensure!(std::fs::read_to_string(&frames)?.contains(row), "it has not");
            Ok(())
        };
        w.eventually(&format!("the watch drawing {row}"), has_row).await
    };
    let drain = async {
        drawn("###oo.").await?;
        w.set_cordoned("n1", true).await?;
        w.claim_is("idle", "Bound", "n2").await?;
        w.delete(&w.key(POD, "notebook")).await?;
        w.stop_vm("trainer").await?;
        w.gone(&w.key(CLAIM, "notebook-gpu-0")).await?;
        w.set_ready("n1", false).await?;
        w.claim_is("used", "Lost", "n1").await?;
        drawn("xx----").await
    };
    tokio::select! {
        ended = sh.execute(&watch) => anyhow::bail!("the watch ended: {ended:?}"),
        drained = drain => drained?,
    }
    sh.shows("kubectl gpu top @-gpu -o wide", 0, &["xx---- 0 0 0 2 not Ready @/used"]).await?;
    sh.matches("top")
}

async fn plugin_discovers_classes_and_checks_the_install(w: &World) -> Result<()> {
    let sh = Shell::admin(w)?;
    w.add_node(w.node_with_agent("n1", 2)).await?;
    let reported = |it: &serde_json::Value| it.at("/status/devices/1/resourceName").is_string();
    w.until(&w.key(GPU_NODE, "n1"), "reported", reported).await?;
    sh.run("kubectl gpu discover", 0, &["l40s passthrough nvidia.com/@ 2 @-n1"]).await?;
    sh.run("kubectl gpu discover -o yaml", 0, &["model: L40S"]).await?;
    // Older than the class, so that it has no gate.
    w.create(w.raw_pod("early", 3)).await?;
    sh.run("kubectl gpu discover -o yaml | kubectl apply -f -", 0, &["l40s created"]).await?;
    sh.run("kubectl gpu discover", 0, &["No node offers"]).await?;

    let kubevirt = &KUBEVIRT.key("kubevirt", "kubevirt");
    let table = |table| json!({"spec": {"configuration": {"permittedHostDevices": table}}});
    w.patch(kubevirt, table(json!({"pciHostDevices": []}))).await?;
    w.add_node(w.node("n2", 1)).await?;
    let faults =
        ["l40s is Unguarded", "@/early", "permittedHostDevices", "No agent reports on @-n2"];
    sh.shows("kubectl gpu doctor", 1, &faults).await?;

    w.patch(kubevirt, table(json!(null))).await?;
    w.delete(&w.key(POD, "early")).await?;
    w.delete(&w.key(NODE, "n2")).await?;
    sh.shows("kubectl gpu doctor", 0, &["ok agents"]).await?;
    w.delete(&w.key(NODE, "n1")).await?;
    w.delete(&CLASS.key("", "l40s")).await?;
    sh.matches("doctor")
}

async fn plugin_ejects_with_every_service_down(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    w.back_with("1Gi").await?;
    w.hold("train", 2, "n1").await?;
    w.hold("idle", 1, "n1").await?;
    w.create(w.vm("trainer").using("train")).await?;
    let vmi = w.vm_runs("trainer", "n1").await?;
    let theirs = "example.com/theirs";
    let finalizers =
        json!({"metadata": {"finalizers": [theirs, "gpu.cozystack.io/claim-protection"]}});
    w.patch(&w.key(CLAIM, "train"), finalizers).await?;
    w.create(w.raw_pod("gated", 1).spec(json!({"schedulerName": "mine"}))).await?;
    w.create(w.raw_pod("bare", 1)).await?;
    w.create(w.workload(STATEFUL_SET, "routed", 1, w.raw_pod("", 1))).await?;
    w.create(w.workload(STATEFUL_SET, "paused", 0, w.pod("").using("idle"))).await?;
    for pod in ["gated", "bare", "routed"] {
        w.pod_waits(pod, "Capacity", &[]).await?;
    }
    w.placeholder_runs("idle", "n1").await?;
    w.until(&w.key(NODE, "n1"), "protected", is_protected).await?;
    let sh = Shell::admin(w)?;
    sh.awaits("kubectl gpu eject --yes", 1, &["is running, and would undo this"]).await?;

    let hooks = "mutatingwebhookconfigurations,validatingwebhookconfigurations cozystack-gpu";
    sh.awaits(&format!("kubectl get {hooks} -o json > $KUBECONFIG.hooks"), 0, &[]).await?;
    for service in ["webhook", "controller", "agent"] {
        w.local()?.stop(service).await?;
    }
    sh.awaits("kubectl gpu doctor", 1, &["No replica leads", "It does not answer"]).await?;
    sh.run(
        "kubectl gpu eject --dry-run=server 2>&1 | sed -E 's/idle-[0-9a-f]{10}/idle-DIGEST/'",
        0,
        &[
            "lift the gate of Pod @/gated",
            "delete Pod @/routed-0",
            "that it gave them: @/bare",
            "StatefulSet @/paused",
            "delete the placeholder",
            "let autoscalers remove Node @-n1",
        ],
    )
    .await?;
    sh.run("echo n | kubectl gpu eject 2>&1 | tail -2", 1, &["cancelled"]).await?;
    w.pod_waits("gated", "Capacity", &[]).await?;
    sh.run("echo y | kubectl gpu eject 2>/dev/null | sh", 0, &["trainer patched"]).await?;
    sh.run("kubectl gpu eject", 0, &["placeholder or node annotation left"]).await?;

    w.until(&w.key(POD, "gated"), "ungated", |pod| !is_gated(pod)).await?;
    w.pod_runs("routed", "n1").await?;
    w.no_placeholder("idle").await?;
    let node = w.get(&w.key(NODE, "n1")).await?;
    ensure!(
        !is_protected(&node) && node.annotation("gpu.cozystack.io/protected").is_none(),
        "the node is {node}"
    );
    let left = w.get(&w.key(CLAIM, "train")).await?;
    ensure!(*left.at("/metadata/finalizers") == json!([theirs]), "the claim is {left}");
    ensure!(w.vm_runs("trainer", "n1").await?.uid() == vmi.uid(), "the VM was restarted");
    w.stop_vm("trainer").await?;
    w.set_run_strategy("trainer", "Always").await?;
    let launcher = w.pod_runs("trainer", "n1").await?;
    let gpus = &launcher.at("/spec/containers/0/resources/limits")[w.resource()];
    ensure!(gpus == "2", "the VM has {gpus} GPUs without gpuclaim");

    // The harness starts the services again, and the webhook is not ready without its configurations.
    sh.awaits("kubectl create -f $KUBECONFIG.hooks", 0, &[]).await?;
    sh.matches("eject")
}
