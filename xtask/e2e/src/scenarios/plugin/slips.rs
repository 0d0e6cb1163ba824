//! What `why`, `discover` and `doctor` say about slips.

use anyhow::Result;
use serde_json::json;

use super::admin::QUIET;
use super::shell::Shell;
use crate::harness::{Build, Scenario, World};
use crate::kinds::{BUDGET, CLAIM, CLASS, DEPLOYMENT, JOB, NODE, RESOURCE_QUOTA, STATEFUL_SET};
use crate::object::blank;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(case_45_why_knows_workloads_and_what_is_about_to_change).local(),
        scenario!(case_40_tainted_nodes_are_discovered_and_doctor_finds_slips).on(&QUIET).alone(),
    ]
}

async fn case_45_why_knows_workloads_and_what_is_about_to_change(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("data-0", 1, "n1").await?;
    w.hold("spare", 1, "n1").await?;
    w.create(w.workload(STATEFUL_SET, "shard", 2, w.pod("").using("data-{index}"))).await?;
    w.create(w.workload(JOB, "late", 1, w.raw_pod("", 1))).await?;
    let misplaced = json!({"gpu.cozystack.io/claims": "spare"});
    w.create(w.workload(DEPLOYMENT, "serve", 1, w.pod("")).annotated(misplaced)).await?;
    w.create(w.vm("desktop")).await?;
    w.vm_runs("desktop", "n1").await?;
    let sh = Shell::admin(w)?.tenant(w).await?;

    sh.shows("kubectl gpu why sts/shard", 0, &["pod/shard-0 is on @-n1", "no GPUClaim data-1"])
        .await?;
    sh.awaits("kubectl gpu why job/late", 0, &["1 pod, 0 with a node", "Capacity"]).await?;
    sh.awaits("kubectl gpu why deploy/serve", 0, &["asks for no GPU", "Put it in spec.template"])
        .await?;
    sh.run("kubectl gpu why deploy/typo", 1, &["no Deployment typo"]).await?;
    sh.awaits("kubectl get gpuclaims", 0, &["VMI POD", "shard-0"]).await?;

    sh.run("kubectl gpu attach spare vm/desktop", 0, &[]).await?;
    sh.run("kubectl gpu why vm/desktop", 0, &["needs a restart"]).await?;
    let used = w.key(CLAIM, "data-0");
    w.patch(&used, json!({"spec": {"expiresAt": "2020-01-31T00:00:00Z"}})).await?;
    sh.shows("kubectl gpu why data-0", 0, &["expired at 2020", "when pod/shard-0 stops"]).await?;
    w.delete(&used).await?;
    sh.shows("kubectl gpu why data-0", 0, &["is being deleted"]).await?;
    sh.matches("slips")
}

async fn case_40_tainted_nodes_are_discovered_and_doctor_finds_slips(w: &World) -> Result<()> {
    let sh = Shell::admin(w)?;
    let taints =
        json!({"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]});
    w.add_node(w.node("n1", 1).spec(taints)).await?;
    sh.awaits("kubectl gpu discover -o yaml | kubectl apply -f -", 0, &["/@ created"]).await?;
    w.create(w.claim("a", 1).spec(json!({"className": w.id}))).await?;
    w.claim_is("a", "Bound", "n1").await?;

    let class = CLASS.key("", &w.id);
    w.patch(&class, json!({"spec": {"tolerations": null}})).await?;
    let nobody = json!({"namespaceSelector": {"matchLabels": {"team": "typo"}}});
    w.create(w.budget("team", json!({"h1000": 1})).spec(nobody)).await?;
    let (quota, hard) =
        (w.key(RESOURCE_QUOTA, "gpus"), json!({format!("requests.{}", w.resource()): "1"}));
    w.create(blank(&quota).spec(json!({"hard": hard}))).await?;
    let findings = [
        "@ cannot be booked",
        "tainted nvidia.com/gpu",
        "\"h1000\"",
        "selects no namespace",
        "@/gpus",
    ];
    sh.awaits("kubectl gpu doctor || true", 0, &findings).await?;

    for key in [quota, w.key(BUDGET, "team"), w.key(CLAIM, "a"), w.key(NODE, "n1"), class] {
        w.delete(&key).await?;
        w.gone(&key).await?;
    }
    Ok(())
}
