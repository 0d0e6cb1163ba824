//! Budgets from Cozystack's tenants and from GPUBudgets, and the vGPU entitlement.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World, mentions};
use crate::kinds::{BUDGET, CLAIM, EVENT, HELM_RELEASE, NAMESPACE};
use crate::object::{Object, blank};
use crate::scenario;

const TOTAL: &str = "gpu.cozystack.io/total";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_tenants_budget_covers_its_subtree),
        scenario!(a_raw_key_counts_pods_without_claims),
        scenario!(an_unreadable_budget_stops_only_its_own_tenant),
        scenario!(a_budget_holds_against_orders_made_at_once),
        scenario!(a_budget_takes_a_set_whole_or_not_at_all),
        scenario!(vgpus_need_an_entitlement),
    ]
}

/// Makes a Cozystack tenant under `parent`, or under the root, and returns its namespace.
pub async fn tenant(w: &World, parent: Option<&World>, name: &str, quotas: Value) -> Result<World> {
    let (home, namespace) = match parent {
        Some(parent) => (parent.namespace.as_str(), format!("{}-{name}", parent.namespace)),
        None => ("tenant-root", format!("tenant-{name}")),
    };
    w.within(home, json!({})).await?;
    let release = blank(&HELM_RELEASE.key(home, &format!("tenant-{name}")))
        .labelled(json!({"apps.cozystack.io/application.kind": "Tenant"}))
        .spec(json!({"values": {"resourceQuotas": quotas}}));
    w.note(format!("give {namespace} the quotas {quotas}"));
    w.client.apply(&release).await?;
    w.within(&namespace, json!({})).await
}

async fn a_tenants_budget_covers_its_subtree(w: &World) -> Result<()> {
    let class_key = format!("gpu.cozystack.io/{}", w.name("gpu"));
    let acme = &tenant(w, None, &w.id, json!({TOTAL: "3", "cpu": "8"})).await?;
    let dev = &tenant(w, Some(acme), "dev", json!({class_key: 10})).await?;
    let lab = &tenant(w, Some(dev), "lab", json!({TOTAL: 1})).await?;
    let namesake = &tenant(w, None, &format!("{}x", w.id), json!({})).await?;
    w.offer(&[("n1", 16)]).await?;

    namesake.hold("outside", 4, "n1").await?;
    lab.refused(lab.claim("two", 2), &[&lab.namespace, "allows 1"]).await?;
    lab.hold("one", 1, "n1").await?;
    acme.hold("one", 1, "n1").await?;
    let refusal =
        dev.refused(dev.claim("two", 2), &[&acme.namespace, "allows 3", "2 in use"]).await?;
    ensure!(!refusal.contains(&dev.namespace), "the wrong budget is named");
    dev.create(dev.raw_pod("two", 2)).await?;
    dev.pod_waits("two", "Budget", &[&acme.namespace]).await?;

    tenant(w, None, &w.id, json!({TOTAL: "4000m"})).await?;
    dev.pod_runs("two", "n1").await?;

    // A lower limit takes nothing away, and what is held still starts.
    tenant(w, None, &w.id, json!({TOTAL: 0})).await?;
    acme.refused(acme.claim("more", 1), &[&acme.namespace]).await?;
    acme.create(acme.vm("vm").using("one")).await?;
    acme.vm_runs("vm", "n1").await.map(drop)
}

async fn a_raw_key_counts_pods_without_claims(w: &World) -> Result<()> {
    let acme = &tenant(w, None, &w.id, json!({w.resource(): 3})).await?;
    w.add_node(w.node("n1", 8)).await?;
    acme.create(acme.raw_pod("older-than-its-class", 1)).await?;
    let pod = acme.pod_runs("older-than-its-class", "n1").await?;
    w.create(w.class("gpu")).await?;
    w.free(7).await?;
    acme.hold("one", 1, "n1").await?;
    acme.refused(acme.claim("two", 2), &[&acme.namespace, &w.resource()]).await?;
    acme.create(acme.pod("two").using(&w.templates(&[2]))).await?;
    acme.pod_waits("two", "Budget", &[&w.resource()]).await?;
    acme.complete(&pod).await?;
    acme.pod_runs("two", "n1").await.map(drop)
}

async fn an_unreadable_budget_stops_only_its_own_tenant(w: &World) -> Result<()> {
    let bad = &tenant(w, None, &w.id, json!({TOTAL: "many"})).await?;
    let team = &tenant(w, Some(bad), "team", json!({})).await?;
    let typo = format!("gpu.cozystack.io/{}", w.name("gup"));
    let good = &tenant(w, None, &format!("{}x", w.id), json!({TOTAL: 1, &typo: 1})).await?;
    w.offer(&[("n1", 4)]).await?;

    let cause = [bad.namespace.as_str(), TOTAL, "many"];
    team.admitted(team.claim("a", 1), &cause).await?;
    team.create(team.claim("a", 1)).await?;
    team.claim_waits("a", "BudgetsUnavailable", &cause).await?;
    good.hold("a", 1, "n1").await?;
    let names_typo =
        |event: &Value| event["type"] == "Warning" && mentions(event.text("/message"), &[&typo]);
    let root = w.within("tenant-root", json!({})).await?;
    root.until_any(EVENT, "about the key that names no class", names_typo).await?;

    tenant(w, None, &w.id, json!({TOTAL: 1})).await?;
    team.claim_is("a", "Bound", "n1").await.map(drop)
}

/// Pending claims are free, so admission lets all of them in and the controller alone keeps the limit.
async fn a_budget_holds_against_orders_made_at_once(w: &World) -> Result<()> {
    let team = json!({"team": w.id});
    let selector = json!({"matchLabels": team});
    let spec = json!({"namespaceSelector": selector, "limits": {"total": 3, w.name("gpu"): 5}});
    let budget = &w.create(blank(&w.key(BUDGET, "team")).spec(spec)).await?.key(BUDGET);
    let left = &w.within(&w.name("left"), team.clone()).await?;
    let right = &w.within(&w.name("right"), team).await?;
    w.offer(&[]).await?;
    let orders = [left, right].map(|w| ["a", "b", "c", "d"].map(|name| w.create(w.claim(name, 1))));
    try_join_all(orders.into_iter().flatten()).await?;
    w.condition_is(budget, "Ready", true).await?;
    w.add_node(w.node("n1", 8)).await?;

    let settled = async |held: usize, total: usize| {
        let seen = async || {
            let claims = [left.list(CLAIM).await?, right.list(CLAIM).await?].concat();
            let (bound, others): (Vec<_>, Vec<_>) =
                claims.into_iter().partition(|claim| claim.phase() == "Bound");
            let waiting = others.iter().filter(|it| it.condition("Waiting")["reason"] == "Budget");
            let used = w.get(budget).await?.at("/status/used").clone();
            let state = json!([bound.len(), waiting.count(), used]);
            let expected = json!([held, total - held, {"total": held, w.name("gpu"): held}]);
            ensure!(state == expected, "bound, waiting and used are {state}");
            Ok(bound)
        };
        w.eventually(&format!("{held} of {total} orders bound"), seen).await
    };
    let bound = settled(3, 8).await?;
    left.refused(left.claim("more", 1), &[&w.name("team"), "3 in use"]).await?;
    w.hold("outside", 1, "n1").await?;
    w.delete(&bound[0].key(CLAIM)).await?;
    settled(3, 7).await?;
    w.patch(budget, json!({"spec": {"limits": {"total": null}}})).await?;
    w.free(2).await
}

async fn a_budget_takes_a_set_whole_or_not_at_all(w: &World) -> Result<()> {
    let budget = &w.create(w.budget("own", json!({"total": 1}))).await?.key(BUDGET);
    w.condition_is(budget, "Ready", true).await?;
    w.offer(&[("n1", 8)]).await?;
    for vm in ["first", "second"] {
        w.create(w.vm(vm).using(&w.templates(&[1, 1]))).await?;
        w.pod_waits(vm, "Budget", &[&w.name("own")]).await?;
    }
    let claims = w.list(CLAIM).await?;
    ensure!(claims.iter().all(|claim| claim.node().is_empty()), "half of a set is booked");

    w.patch(budget, json!({"spec": {"limits": {"total": 3}}})).await?;
    w.vm_runs("first", "n1").await?;
    w.free(6).await?;
    w.never_scheduled("second").await?;
    w.stop_vm("first").await?;
    w.vm_runs("second", "n1").await.map(drop)
}

async fn vgpus_need_an_entitlement(w: &World) -> Result<()> {
    const LABEL: &str = "namespace.cozystack.io/vgpu";
    w.create(w.class("gpu").spec(json!({"mode": "vgpu", "profile": "L40S-24Q"}))).await?;
    w.add_node(w.node("n1", 4)).await?;
    w.free(4).await?;
    w.refused(w.claim("a", 1), &[LABEL]).await?;
    w.refused(w.vmi("vm").using(&w.templates(&[1])), &[LABEL]).await?;
    w.create(w.raw_pod("raw", 1)).await?;
    w.pod_waits("raw", "NotEntitled", &[LABEL]).await?;

    w.patch(&NAMESPACE.key("", &w.namespace), json!({}).labelled(json!({LABEL: "true"}))).await?;
    w.pod_runs("raw", "n1").await?;
    w.admitted(w.claim("a", 1), &[]).await?;
    w.refused(w.claim("a", 2), &["maxCount"]).await?;
    w.hold("a", 1, "n1").await.map(drop)
}
