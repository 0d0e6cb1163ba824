//! A tenant of Cozystack, with its roles and its SchedulingClass.

use anyhow::Result;
use serde_json::{Value, json};

use super::shell::Shell;
use crate::harness::{Build, HOSTNAME, Scenario, World};
use crate::kinds::{CLUSTER_ROLE, SCHEDULING_CLASS};
use crate::object::{Object, blank};
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(plugin_keeps_and_explains_with_cozystacks_roles).local(),
        scenario!(claims_honour_a_tenants_scheduling_class).local(),
    ]
}

/// None of its roles may read VMIs, and only the admin's may read VMs.
async fn plugin_keeps_and_explains_with_cozystacks_roles(w: &World) -> Result<()> {
    let admin = Shell::admin(w)?;
    let rule = |group: &str, resource: &str| json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", "list"]});
    let shell = async |role: &'static str, rules: Value| {
        let own = json!({"e2e.gpu.cozystack.io/role": w.name(role)});
        let base = blank(&w.key(CLUSTER_ROLE, &format!("{role}-base")));
        w.create(base.labelled(own.clone()).with(json!({"rules": rules}))).await?;
        let ours = json!({format!("rbac.cozystack.io/aggregate-to-{role}"): "true"});
        let parts = json!({"clusterRoleSelectors": [{"matchLabels": own}, {"matchLabels": ours}]});
        w.create(blank(&w.key(CLUSTER_ROLE, role)).with(json!({"aggregationRule": parts}))).await?;
        let shell = admin.with_role(&w.name(role), role).await?;
        shell.awaits("kubectl get gpuclaims,pods", 0, &[]).await?;
        anyhow::Ok(shell)
    };
    let viewer = shell("tenant-view", json!([rule("", "pods")])).await?;
    let account = shell("tenant", json!([rule("", "pods")])).await?;
    let owner =
        shell("tenant-admin", json!([rule("", "pods"), rule("kubevirt.io", "virtualmachines")]))
            .await?;

    w.offer(&[("n1", 2)]).await?;
    for name in ["first", "second"] {
        w.create(w.vm(name).asking(&w.resource(), 1)).await?;
        w.vm_runs(name, "n1").await?;
    }
    owner.run("kubectl gpu keep vm/first", 0, &["for vm/first"]).await?;
    account.run("kubectl gpu keep vm/second", 0, &["for vm/second"]).await?;
    viewer.shows("kubectl gpu why vm/first", 0, &["is on @-n1"]).await?;

    w.stop_vm("first").await?;
    w.claim_is("first", "Bound", "n1").await?;
    owner.shows("kubectl gpu why vm/first", 0, &["is not running", "holds 1 unit"]).await?;
    viewer.shows("kubectl gpu why vm/first", 0, &["may not read VMs"]).await?;
    w.create(w.vm("third").asking(&w.resource(), 1)).await?;
    for shell in [&viewer, &owner] {
        shell.awaits("kubectl gpu why vm/third", 0, &["Capacity", "No node has 1 unit"]).await?;
    }
    w.create(w.vm("refused").using("typo")).await?;
    owner.awaits("kubectl gpu why vm/refused", 0, &["no GPUClaim typo"]).await?;
    admin.matches("cozystack")
}

async fn claims_honour_a_tenants_scheduling_class(w: &World) -> Result<()> {
    let selector = json!({"nodeSelector": {HOSTNAME: w.name("near")}});
    w.create(blank(&w.key(SCHEDULING_CLASS, "near")).spec(selector)).await?;
    let label = json!({"scheduler.cozystack.io/scheduling-class": w.name("near")});
    let w = &w.within(&w.name("tenant"), label).await?;
    w.offer(&[("far", 1), ("near", 2)]).await?;
    w.hold("a", 1, "near").await?;
    w.hold("b", 1, "near").await?;
    w.create(w.claim("c", 1)).await?;
    w.claim_waits("c", "Capacity", &[]).await?;
    let verdict = "outside the tenant's SchedulingClass @-far";
    Shell::admin(w)?.awaits("kubectl gpu why c", 0, &[verdict]).await.map(drop)
}
