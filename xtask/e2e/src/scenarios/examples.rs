//! The manifests of `examples/` do what their comments say.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{EXAMPLES, HOSTNAME, Scenario, World, is_of};
use crate::kinds::{BUDGET, CLAIM, CLASS, GPU_NODE, NAMESPACE, POD, VM};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(the_examples_work).local(), scenario!(the_dra_example_works).alone()]
}

/// As the README there has it: all files at once, in the order of their names.
async fn the_examples_work(w: &World) -> Result<()> {
    let team = json!({"metadata": {"labels": {"team": "research"}}});
    w.patch(&NAMESPACE.key("", &w.namespace), team).await?;
    let apply = ["apply", "--namespace", &w.namespace, "--filename", EXAMPLES];
    w.note(w.local()?.kubectl(&apply).await?);

    for name in ["trainer", "desktop", "serve", "shard-0", "shard-1"] {
        let runs = |pod: &Value| is_of(pod, name) && pod.phase() == "Running";
        w.until_any(POD, &format!("of {name} running"), runs).await?;
    }
    for claim in ["train", "desktop", "serve", "shard-0", "shard-1"] {
        w.until(&w.key(CLAIM, claim), "Attached", |claim| claim.phase() == "Attached").await?;
    }
    let is_job = |pod: &Value| pod.label("job-name").is_some() && pod.phase() == "Running";
    let job = w.until_any(POD, "of the Job running", is_job).await?;
    let used = async |units: u32| {
        let has =
            |budget: &Value| *budget.at("/status/used") == json!({"l40s": units, "total": units});
        w.until(&BUDGET.key("", "research"), &format!("with {units} used"), has).await
    };
    used(7).await?;
    let order = |class: &str| w.claim("more", 1).with(json!({"spec": {"className": class}}));
    w.refused(order("l40s"), &["research"]).await?;
    w.refused(order("l40s-24q"), &["namespace.cozystack.io/vgpu"]).await?;
    w.complete(&job).await?;
    used(6).await?;
    w.until(&CLASS.key("", "l40s"), "with 2 free", |class| class.at("/status/free") == 2).await?;
    let reported = |node: &Value| node.items("/status/devices").len() == 8;
    w.until(&GPU_NODE.key("", "gpu-1"), "with 8 cards", reported).await?;

    let readme = fs::read_to_string(format!("{EXAMPLES}/README.md"))?;
    for file in fs::read_dir(EXAMPLES)? {
        let name = file?.file_name().to_string_lossy().into_owned();
        ensure!(!name.ends_with(".yaml") || readme.contains(&name), "the README lacks {name}");
    }
    Ok(())
}

/// It runs alone, since another scenario's changes would wake the rival.
async fn the_dra_example_works(w: &World) -> Result<()> {
    let mut w = w.clone();
    // The examples have names of their own.
    w.id.clear();
    for file in ["node", "classes"] {
        w.apply_example(&format!("dra/{file}.yaml")).await?;
    }
    w.patch(&w.key(CLASS, "h100-vm"), json!({"spec": {"nodeSelector": {HOSTNAME: "dra-1"}}}))
        .await?;
    w.eventually("the VM applied", async || w.apply_example("dra/vm.yaml").await).await?;
    let first = w.devices_given("render", "dra-1").await?;
    w.apply_example("dra/rival.yaml").await?;
    w.unschedulable("rival").await?;
    for _ in 0..3 {
        w.stop_vm("render").await?;
        w.claim_has("render", &first).await?;
        w.set_run_strategy("render", "Always").await?;
        let devices = w.devices_given("render", "dra-1").await?;
        ensure!(
            devices == first && first == "gpu-vfio-0 gpu-vfio-1",
            "it had {first}, and has {devices}"
        );
    }
    w.never_scheduled("rival").await?;
    for kind in [VM, CLAIM] {
        w.delete(&w.key(kind, "render")).await?;
    }
    w.pod_runs("rival", "dra-1").await.map(drop)
}
