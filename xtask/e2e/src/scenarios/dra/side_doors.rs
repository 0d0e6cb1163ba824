//! What a namespace's admin, or one of our own services, must not be able to do to DRA devices.

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::client::JSON;
use crate::harness::{Build, DRIVER, Scenario, World, allocation};
use crate::kinds::{GPU_NODE, NAMESPACE, NODE, POD, RESOURCE_CLAIM};
use crate::object::Object;
use crate::scenario;
use crate::simulator::agent_token;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(dra_a_tenant_cannot_get_round_its_claim),
        scenario!(dra_admin_access_takes_a_label_and_then_reaches_held_cards),
        scenario!(dra_our_services_keep_to_their_own_part),
    ]
}

async fn dra_a_tenant_cannot_get_round_its_claim(w: &World) -> Result<()> {
    const POLICY: &str = "gpuclaim-resource-claims";
    w.offer_dra("gpu", &[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    w.hold("b", 1, "n1").await?;
    let (tenant, own) = (w.user_with("admin").await?, &w.key(RESOURCE_CLAIM, "gpuclaim-a"));
    tenant.admitted(w.resource_claim("mine", 1), &[]).await?;
    tenant.create(w.pod("first").using("a")).await?;
    w.pod_runs("first", "n1").await?;

    tenant.patch(own, json!({}).labelled(json!({"note": "fine"}))).await?;
    for metadata in [
        json!({"finalizers": null}),
        json!({"ownerReferences": null}),
        json!({"annotations": null}),
    ] {
        tenant.patch_refused(own, "", json!({"metadata": metadata}), &[POLICY]).await?;
    }
    let dry = format!("{}?dryRun=All", own.path());
    let delete =
        async || tenant.client.call(Method::DELETE, &dry, JSON, &Value::Null).await.map(drop);
    tenant.refusal("deleting it", &[POLICY, "delete that GPUClaim"], delete).await?;
    tenant
        .patch_refused(own, "/status", json!({"status": {"reservedFor": null}}), &["cannot patch"])
        .await?;
    tenant.refused(w.resource_claim("gpuclaim-c", 1), &[POLICY, "choose another name"]).await?;
    tenant.refused(w.pod_on("second", "gpuclaim-a"), &["gpu.cozystack.io/claims"]).await?;
    tenant.refused(w.pod_on("second", "gpuclaim-a").using("b"), &["gpuclaim-a"]).await?;
    tenant.create(w.pod("second").using("a")).await?;
    w.pod_waits("second", "InUse", &["first"]).await?;

    // Whoever may write allocations meets the guard.
    let mine = &tenant.create(w.resource_claim("mine", 1)).await?.key(RESOURCE_CLAIM);
    let taking = json!({"status": {"allocation": allocation(DRIVER, &w.name("n1"), "gpu-0")}});
    w.patch_refused(mine, "/status", taking.clone(), &["finalizer"]).await?;
    w.patch(
        mine,
        json!({"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}}),
    )
    .await?;
    w.patch_refused(mine, "/status", taking, &["reserved by a GPUClaim"]).await?;
    w.patch(mine, json!({"metadata": {"finalizers": null}})).await?;

    w.delete(&w.key(POD, "second")).await?;
    w.delete(&NAMESPACE.key("", &w.namespace)).await?;
    w.gone(own).await?;
    w.free(2).await
}

async fn dra_admin_access_takes_a_label_and_then_reaches_held_cards(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 1)]).await?;
    w.hold("a", 1, "n1").await?;
    let mut monitor = w.resource_claim("monitor", 1);
    monitor["spec"]["devices"]["requests"][0]["exactly"] =
        json!({"deviceClassName": w.name("gpu"), "allocationMode": "All", "adminAccess": true});
    w.refused(monitor.clone(), &["resource.kubernetes.io/admin-access"]).await?;
    w.within(&w.namespace, json!({"resource.kubernetes.io/admin-access": "true"})).await?;
    w.create(monitor).await?;
    w.create(w.pod_on("monitor", "monitor")).await?;
    ensure!(w.devices_given("monitor", "n1").await? == "gpu-0", "the monitor has no card");
    w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await.map(drop)
}

async fn dra_our_services_keep_to_their_own_part(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    let (admin, inventory) = (&w.cluster.admin, &w.key(GPU_NODE, "n1"));
    let mut agent = w.clone();
    agent.client =
        admin.with_token(&agent_token(admin, Some(&w.get(&w.key(NODE, "n1")).await?)).await?)?;
    agent.patch_status(inventory, json!({"resourceNames": [w.resource()]})).await?;
    agent
        .patch_refused(
            inventory,
            "/status",
            json!({"status": {"reserved": null}}),
            &["gpuclaim-own-node"],
        )
        .await?;

    w.start_rival("rival", 1).await?;
    w.pod_runs("rival", "n1").await?;
    let controller = w.acting_as("system:serviceaccount:gpuclaim-system:gpuclaim-controller")?;
    let (theirs, policy) = (&w.key(RESOURCE_CLAIM, "rival"), &["gpuclaim-others-resource-claims"]);
    controller.patch_refused(theirs, "", json!({"metadata": {"finalizers": null}}), policy).await?;
    controller
        .patch_refused(theirs, "/status", json!({"status": {"reservedFor": null}}), policy)
        .await
        .map(drop)
}
