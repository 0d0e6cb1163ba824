//! The charts' ValidatingAdmissionPolicies: what each lets pass, and what it stops.

use anyhow::Result;
use serde_json::{Value, json};

use super::isolation::full_rights;
use crate::harness::{Build, PINNED, Scenario, World};
use crate::kinds::{CLAIM, CLASS, CLUSTER_ROLE, CLUSTER_ROLE_BINDING, GPU_NODE, NODE, POD, VMI};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::agent_token;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(policy_freezes_the_annotation),
        scenario!(policy_guards_gates_and_pins).on(&PINNED),
        scenario!(policy_guards_finalizers_and_template_claims),
        scenario!(policy_guards_a_class_in_use),
        scenario!(policy_keeps_an_agent_to_its_own_node),
    ]
}

fn harmless() -> Value {
    json!({}).annotated(json!({"example.com/note": "fine"}))
}

fn without_finalizers() -> Value {
    json!({"metadata": {"finalizers": null}})
}

/// A user who may edit pods, claims and classes anywhere, with these further verbs on claims.
async fn operator(w: &World, name: &str, verbs: &[&str]) -> Result<World> {
    let (role, groups) = (w.key(CLUSTER_ROLE, name), ["", "gpu.cozystack.io"]);
    let verbs = [&["get", "patch"], verbs].concat();
    let rule = json!({"apiGroups": groups, "resources": ["pods", "gpuclaims", "gpuclasses"], "verbs": verbs});
    w.create(blank(&role).with(json!({"rules": [rule]}))).await?;
    w.create(blank(&w.key(CLUSTER_ROLE_BINDING, name)).with(json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role.name},
        "subjects": [{"kind": "User", "name": role.name}],
    })))
    .await?;
    let user = w.acting_as(&role.name)?;
    w.eventually("the user's rights", async || Ok(user.client.get(&w.key(POD, "any")).await?))
        .await?;
    Ok(user)
}

async fn policy_freezes_the_annotation(w: &World) -> Result<()> {
    w.offer(&[]).await?;
    let (claims, tenant) = (w.templates(&[1]), full_rights(w).await?);
    w.admitted(w.vmi("vm").using(&claims), &[]).await?;
    let removed = json!({"metadata": {"annotations": {"gpu.cozystack.io/claims": null}}});
    for key in [
        w.create(w.pod("pod").using(&claims)).await?.key(POD),
        w.create(w.vmi("vm").using(&claims)).await?.key(VMI),
    ] {
        tenant.patch(&key, harmless()).await?;
        tenant.patch_refused(&key, "", json!({}).using("other"), &["gpuclaim-frozen"]).await?;
        w.patch_refused(&key, "", removed.clone(), &["gpuclaim-frozen"]).await?;
    }
    Ok(())
}

async fn policy_guards_gates_and_pins(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let tenant = full_rights(w).await?;
    w.create(w.raw_pod("pinned", 1)).await?;
    let pinned = &w.pod_runs("pinned", "n1").await?.key(POD);
    tenant.patch(pinned, harmless()).await?;
    let unpinned = json!({"metadata": {"annotations": {"gpu.cozystack.io/node": null}}});
    tenant.patch_refused(pinned, "", unpinned, &["gpuclaim-pods"]).await?;

    w.create(w.raw_pod("gated", 1)).await?;
    let gated = &w.pod_waits("gated", "Capacity", &[]).await?.key(POD);
    let ungate = json!({"spec": {"schedulingGates": null}});
    tenant.patch(gated, harmless()).await?;
    tenant.patch_refused(gated, "", ungate.clone(), &["gpuclaim-pods"]).await?;
    let plain = operator(w, "plain", &[]).await?;
    plain.patch_refused(gated, "", ungate.clone(), &["gpuclaim-pods"]).await?;
    operator(w, "trusted", &["override"]).await?.patch(gated, ungate).await.map(drop)
}

async fn policy_guards_finalizers_and_template_claims(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    let tenant = full_rights(w).await?;
    let own = &w.hold("own", 1, "n1").await?.key(CLAIM);
    w.create(w.pod("user").using("own")).await?;
    w.create(w.raw_pod("raw", 1)).await?;
    w.claim_is("own", "Attached", "n1").await?;
    let template = &w.claim_is("raw-gpu-0", "Attached", "n1").await?.key(CLAIM);

    let mark =
        |value: Value| json!({"metadata": {"labels": {"gpu.cozystack.io/template-claim": value}}});
    tenant.patch(own, harmless()).await?;
    tenant.patch(template, harmless()).await?;
    for (key, patch) in [
        (own, without_finalizers()),
        (own, mark(json!("true"))),
        (template, mark(Value::Null)),
        (template, json!({"spec": {"count": 2}})),
    ] {
        tenant.patch_refused(key, "", patch, &["gpuclaim-claims"]).await?;
    }
    operator(w, "trusted", &["override"]).await?.patch(own, without_finalizers()).await.map(drop)
}

async fn policy_guards_a_class_in_use(w: &World) -> Result<()> {
    const PROTECTION: &str = "gpu.cozystack.io/class-protection";
    let class = &w.key(CLASS, "gpu");
    let renamed = json!({"spec": {"source": {"devicePlugin": {"resourceName": "nvidia.com/new"}}}});
    w.offer(&[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    w.until(class, "protected", |class| class.has_finalizer(PROTECTION)).await?;

    let plain = operator(w, "plain", &[]).await?;
    plain.patch(class, json!({"spec": {"displayName": "Fast", "onCordon": "Stay"}})).await?;
    plain.patch_refused(class, "", without_finalizers(), &["gpuclaim-classes"]).await?;
    w.patch_refused(class, "", renamed.clone(), &["gpuclaim-classes", "spec.source"]).await?;
    w.patch_refused(class, "", json!({"spec": {"maxCount": 1}}), &["spec.maxCount"]).await?;

    w.delete(&w.key(CLAIM, "a")).await?;
    w.until(class, "unprotected", |class| !class.has_finalizer(PROTECTION)).await?;
    plain.patch(class, renamed).await.map(drop)
}

async fn policy_keeps_an_agent_to_its_own_node(w: &World) -> Result<()> {
    let admin = &w.cluster.admin;
    let with_token = async |node: Option<&Value>| -> Result<World> {
        let mut agent = w.clone();
        agent.client = admin.with_token(&agent_token(admin, node).await?)?;
        Ok(agent)
    };
    w.add_node(w.node("n1", 0)).await?;
    let agent = with_token(Some(&w.get(&w.key(NODE, "n1")).await?)).await?;
    let (own, other) = (&w.key(GPU_NODE, "n1"), &w.key(GPU_NODE, "n2"));
    let report = json!({"resourceNames": [w.resource()]});
    agent.create(blank(own)).await?;
    agent.patch_status(own, report.clone()).await?;

    agent.refused(blank(other), &["gpuclaim-own-node", &other.name]).await?;
    w.create(blank(other)).await?;
    let report = json!({"status": report});
    agent.patch_refused(other, "/status", report.clone(), &["gpuclaim-own-node"]).await?;
    with_token(None)
        .await?
        .patch_refused(own, "/status", report, &["bound to no node"])
        .await
        .map(drop)
}
