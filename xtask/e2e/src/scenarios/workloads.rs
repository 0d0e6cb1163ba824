//! Kubernetes' own controllers as makers of consumers.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World, is_of};
use crate::kinds::{CLAIM, DEPLOYMENT, JOB, POD, STATEFUL_SET};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_finished_job_gives_its_gpu_to_the_next),
        scenario!(a_deployment_keeps_its_gpu_through_a_rollout),
        scenario!(each_member_of_a_statefulset_has_its_own_claim),
        scenario!(a_template_claim_never_replaces_a_tenants_own),
    ]
}

async fn a_finished_job_gives_its_gpu_to_the_next(w: &World) -> Result<()> {
    let job = |name| w.workload(JOB, name, 1, w.pod("").using(&w.templates(&[1])));
    w.offer(&[("n1", 1)]).await?;
    w.create(job("first")).await?;
    let pod = w.pod_runs("first", "n1").await?;
    let name = format!("{}-gpu-0", pod.name());
    let claim = w.claim_is(&name, "Attached", "n1").await?;
    for label in ["gpu.cozystack.io/template-claim", "velero.io/exclude-from-backup"] {
        ensure!(claim.label(label).is_some(), "the template claim lacks the label {label}");
    }
    w.create(job("second")).await?;
    w.pod_waits("second", "Capacity", &[]).await?;

    w.complete(&pod).await?;
    w.pod_runs("second", "n1").await?;
    w.gone(&claim.key(CLAIM)).await?;
    w.condition_is(&w.key(JOB, "first"), "Complete", true).await?;
    ensure!(w.get(&pod.key(POD)).await?.phase() == "Succeeded", "the finished pod did not stay");
    Ok(())
}

async fn a_deployment_keeps_its_gpu_through_a_rollout(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.create(w.raw_pod("rival", 1)).await?;
    w.create(w.workload(DEPLOYMENT, "server", 1, w.pod("").using("a"))).await?;
    let old = w.pod_runs("server", "n1").await?;

    let key = w.key(DEPLOYMENT, "server");
    let new_version = json!({}).labelled(json!({"version": "2"}));
    w.patch(&key, json!({"spec": {"template": new_version}})).await?;
    w.pod_waits("server", "InUse", &[old.name(), "Recreate", "maxSurge"]).await?;

    let advised = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    w.patch(&key, json!({"spec": {"strategy": advised}})).await?;
    let is_new = |pod: &Value| pod.label("version").is_some() && pod.phase() == "Running";
    w.until_any(POD, "of the new version, running", is_new).await?;
    w.gone(&old.key(POD)).await?;
    w.never_scheduled("rival").await
}

async fn each_member_of_a_statefulset_has_its_own_claim(w: &World) -> Result<()> {
    w.offer(&[("n1", 1), ("n2", 1)]).await?;
    w.hold("db-1", 1, "n1").await?;
    w.hold("db-0", 1, "n2").await?;
    w.create(w.workload(STATEFUL_SET, "db", 3, w.raw_pod("", 1).using("db-{index}"))).await?;
    let first = w.pod_runs("db-0", "n2").await?;
    w.pod_runs("db-1", "n1").await?;
    w.pod_waits("db-2", "ClaimMissing", &["db-2"]).await?;

    w.delete(&first.key(POD)).await?;
    let is_back =
        |pod: &Value| is_of(pod, "db-0") && pod.uid() != first.uid() && pod.phase() == "Running";
    let second = w.until_any(POD, "db-0, running again", is_back).await?;
    ensure!(second.node() == first.node(), "db-0 came back on {}", second.node());
    let consumer = w.get(&w.key(CLAIM, "db-0")).await?.at("/status/attachedTo").clone();
    ensure!(consumer == json!({"pod": "db-0", "uid": second.uid()}), "attached to {consumer}");
    Ok(())
}

async fn a_template_claim_never_replaces_a_tenants_own(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    let own = w.hold("vm1-gpu-1", 1, "n1").await?;
    w.create(w.vm("vm1").using(&w.templates(&[1, 1]))).await?;
    w.pod_waits("vm1", "NameTaken", &["vm1-gpu-1"]).await?;
    let now = w.get(&own.key(CLAIM)).await?;
    ensure!(now == own, "the tenant's claim was changed: {now}");

    w.delete(&own.key(CLAIM)).await?;
    let vmi = w.vm_runs("vm1", "n1").await?;
    let earlier = w.claim_is("vm1-gpu-0", "Attached", "n1").await?;
    w.refused(w.vmi("vm2").using("vm1-gpu-0"), &["vm1-gpu-0", "template"]).await?;
    w.complete(&w.pod_runs("vm1", "n1").await?).await?;
    w.vm_runs_anew(&vmi, "n1").await?;
    let later = w.claim_is("vm1-gpu-0", "Attached", "n1").await?;
    ensure!(later.uid() != earlier.uid(), "the earlier VMI's template claim was adopted");
    Ok(())
}
