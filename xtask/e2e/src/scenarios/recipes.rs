//! The recipes that open `docs/tenants.md` do what the guide says of them.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::harness::{EXAMPLES, Scenario, World};
use crate::kinds::{CLAIM, CRON_JOB, DEPLOYMENT, JOB, POD, VOLUME_CLAIM};
use crate::object::Object;
use crate::scenario;

const GUIDE: &str = include_str!("../../../../docs/tenants.md");

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(recipe_workstation_keeps_its_gpu_while_it_is_stopped),
        scenario!(recipe_notebook_keeps_its_gpu_through_a_break_and_no_longer),
        scenario!(recipe_nightly_job_has_gpus_only_while_it_runs).local(),
        scenario!(recipe_inference_keeps_its_gpus_through_a_rollout),
        scenario!(recipe_training_gets_all_its_gpus_or_none),
        scenario!(recipe_classroom_keeps_its_gpus_between_lessons),
        scenario!(recipe_borrowing_job_gives_way_to_the_lender_and_goes_on),
    ]
}

/// Checks that the guide shows the file as it is, and creates its objects in order. As the guide tells its reader,
/// the class is replaced with one that is on offer.
async fn apply_recipe(w: &World, file: &str) -> Result<()> {
    let text = fs::read_to_string(format!("{EXAMPLES}/recipes/{file}"))
        .with_context(|| format!("cannot read examples/recipes/{file}"))?;
    ensure!(
        GUIDE.contains(&format!("```yaml\n{text}```\n")),
        "docs/tenants.md does not show the text of examples/recipes/{file}"
    );
    let text = text.replace("l40s", &w.name("gpu"));
    for object in serde_saphyr::from_multiple::<Value>(&text)? {
        w.create(object.with(json!({"metadata": {"namespace": w.namespace}}))).await?;
    }
    Ok(())
}

/// A pod that takes a GPU as soon as one is free.
async fn add_waiting_rival(w: &World) -> Result<()> {
    w.create(w.raw_pod("rival", 1)).await?;
    w.pod_waits("rival", "Capacity", &[]).await.map(drop)
}

fn ensure_gpus(w: &World, pod: &Value, count: &str) -> Result<()> {
    let limits = pod.at("/spec/containers/0/resources/limits");
    ensure!(limits[w.resource()] == count, "the limits of {} are {limits}", pod.name());
    Ok(())
}

async fn recipe_workstation_keeps_its_gpu_while_it_is_stopped(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    apply_recipe(w, "workstation.yaml").await?;
    w.claim_is("workstation", "Bound", "n1").await?;
    add_waiting_rival(w).await?;

    for _ in 0..2 {
        w.set_run_strategy("workstation", "Always").await?;
        let vmi = w.vm_runs("workstation", "n1").await?;
        ensure!(vmi.items("/spec/domain/devices/gpus").len() == 1, "the VMI is {vmi}");
        w.stop_vm("workstation").await?;
        w.claim_is("workstation", "Bound", "n1").await?;
    }
    w.never_scheduled("rival").await?;

    w.delete(&w.key(CLAIM, "workstation")).await?;
    w.pod_runs("rival", "n1").await.map(drop)
}

async fn recipe_notebook_keeps_its_gpu_through_a_break_and_no_longer(w: &World) -> Result<()> {
    let claim = w.key(CLAIM, "notebook");
    let scale = async |replicas: u32| {
        w.patch(&w.key(DEPLOYMENT, "notebook"), json!({"spec": {"replicas": replicas}})).await
    };
    w.offer(&[("n1", 1)]).await?;
    apply_recipe(w, "notebook.yaml").await?;
    let disk = w.get(&w.key(VOLUME_CLAIM, "notebook")).await?;
    w.bind_local_volume(&disk, "n1").await?;
    let first = w.pod_runs("notebook", "n1").await?;
    ensure_gpus(w, &first, "1")?;
    add_waiting_rival(w).await?;

    scale(0).await?;
    w.gone(&first.key(POD)).await?;
    w.claim_is("notebook", "Bound", "n1").await?;
    scale(1).await?;
    w.pod_runs("notebook", "n1").await?;
    w.never_scheduled("rival").await?;

    // One second stands in for the eight hours.
    let idle_time = w.get(&claim).await?.at("/spec/releaseAfterIdle").clone();
    ensure!(idle_time == "8h", "the claim's releaseAfterIdle is {idle_time}");
    w.patch(&claim, json!({"spec": {"releaseAfterIdle": "1s"}})).await?;
    scale(0).await?;
    w.until(&claim, "Released", |claim| claim.phase() == "Released").await?;
    let rival = w.pod_runs("rival", "n1").await?;
    w.patch(&claim, json!({"spec": {"releaseAfterIdle": idle_time}})).await?;

    scale(1).await?;
    w.claim_waits("notebook", "Capacity", &[]).await?;
    w.complete(&rival).await?;
    ensure_gpus(w, &w.pod_runs("notebook", "n1").await?, "1")
}

async fn recipe_nightly_job_has_gpus_only_while_it_runs(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    apply_recipe(w, "nightly-job.yaml").await?;
    // Or a scenario that runs at 02:00 would have two Jobs.
    w.patch(&w.key(CRON_JOB, "nightly"), json!({"spec": {"suspend": true}})).await?;
    w.hold("daytime", 2, "n1").await?;

    let run = ["create", "job", "trial", "--from=cronjob/nightly", "--namespace", &w.namespace];
    w.note(w.local()?.kubectl(&run).await?);
    w.pod_waits("nightly", "Capacity", &[]).await?;
    w.delete(&w.key(CLAIM, "daytime")).await?;
    let pod = w.pod_runs("nightly", "n1").await?;
    ensure_gpus(w, &pod, "2")?;
    let claim = w.claim_is(&format!("{}-gpu-0", pod.name()), "Attached", "n1").await?;
    w.free(0).await?;

    w.complete(&pod).await?;
    w.condition_is(&w.key(JOB, "trial"), "Complete", true).await?;
    w.gone(&claim.key(CLAIM)).await?;
    w.free(2).await
}

async fn recipe_inference_keeps_its_gpus_through_a_rollout(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 1)]).await?;
    apply_recipe(w, "inference.yaml").await?;
    w.rolled_out("inference").await?;
    add_waiting_rival(w).await?;
    w.begin_rollout("inference", "2").await?;
    w.rolled_out("inference").await?;
    for pod in w.pods_run("inference", 3).await? {
        ensure_gpus(w, &pod, "1")?;
    }
    w.never_scheduled("rival").await
}

async fn recipe_training_gets_all_its_gpus_or_none(w: &World) -> Result<()> {
    w.offer(&[("n1", 8), ("n2", 8), ("n3", 8), ("n4", 8)]).await?;
    w.hold("other", 1, "n1").await?;
    apply_recipe(w, "training.yaml").await?;
    w.pod_waits("training", "Capacity", &["4 members"]).await?;
    w.free(31).await?;
    w.never_scheduled("training").await?;

    w.delete(&w.key(CLAIM, "other")).await?;
    for pod in w.pods_run("training", 4).await? {
        ensure_gpus(w, &pod, "8")?;
        w.complete(&pod).await?;
    }
    w.free(32).await
}

async fn recipe_classroom_keeps_its_gpus_between_lessons(w: &World) -> Result<()> {
    let students = ["classroom-0", "classroom-1", "classroom-2"];
    w.offer(&[("n1", 3)]).await?;
    apply_recipe(w, "classroom.yaml").await?;
    w.set_has("classroom", 3, 0).await?;
    add_waiting_rival(w).await?;
    for _ in 0..2 {
        for vm in students {
            w.eventually("the VM", async || w.set_run_strategy(vm, "Always").await).await?;
        }
        w.set_has("classroom", 3, 3).await?;
        for vm in students {
            ensure_gpus(w, &w.pod_runs(vm, "n1").await?, "1")?;
            w.stop_vm(vm).await?;
        }
        w.set_has("classroom", 3, 0).await?;
    }
    w.never_scheduled("rival").await
}

async fn recipe_borrowing_job_gives_way_to_the_lender_and_goes_on(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    apply_recipe(w, "lending.yaml").await?;
    w.lends("desk", 0).await?;
    apply_recipe(w, "borrowing.yaml").await?;
    let first = w.pod_runs("sweep", "n1").await?;
    ensure_gpus(w, &first, "1")?;

    w.set_run_strategy("desk", "Always").await?;
    w.vm_runs("desk", "n1").await?;
    w.gone(&first.key(POD)).await?;
    w.stop_vm("desk").await?;
    w.complete(&w.pod_runs("sweep", "n1").await?).await?;
    w.condition_is(&w.key(JOB, "sweep"), "Complete", true).await.map(drop)
}
