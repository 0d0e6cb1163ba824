//! `budget`, and the ConfigMaps that the controller keeps for it.

use anyhow::{Result, ensure};
use serde_json::json;

use super::shell::Shell;
use crate::harness::{Scenario, World};
use crate::kinds::{BUDGET, CONFIG_MAP};
use crate::object::{Object, blank};
use crate::scenario;
use crate::scenarios::budgets::tenant;

const NOTICE: &str = "gpuclaim-budget";
const TOTAL: &str = "gpu.cozystack.io/total";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(plugin_shows_a_tenant_the_budgets_above_it).local(),
        scenario!(a_budget_notice_follows_its_budget_and_spares_a_namesake),
    ]
}

async fn plugin_shows_a_tenant_the_budgets_above_it(w: &World) -> Result<()> {
    let class_key = format!("gpu.cozystack.io/{}", w.name("gpu"));
    let acme = &tenant(w, None, &w.id, json!({TOTAL: 6})).await?;
    let dev = &tenant(w, Some(acme), "dev", json!({class_key: 2, TOTAL: 3})).await?;
    let sibling = &tenant(w, Some(acme), "secret", json!({TOTAL: 5})).await?;
    w.offer(&[("n1", 8)]).await?;
    sibling.hold("hidden", 3, "n1").await?;
    dev.hold("own", 2, "n1").await?;
    let admin = Shell::admin(w)?;
    let sh = admin.tenant(dev).await?;
    sh.shows("kubectl gpu budget", 0, &["tenant-@ total 6 5 1", "@-gpu 2 2 0"]).await?;
    let notice = w.get(&dev.key(CONFIG_MAP, NOTICE)).await?.to_string();
    ensure!(!notice.contains("secret") && !notice.contains("hidden"), "a sibling shows: {notice}");
    let whole = "kubectl gpu budget -A | grep tenant-@ | tr -s ' '";
    admin.shows(whole, 0, &["└─ tenant/tenant-@-secret total 5 3 2"]).await?;
    admin.run("kubectl gpu budget", 0, &["no budget"]).await?;
    sh.matches("budget")
}

async fn a_budget_notice_follows_its_budget_and_spares_a_namesake(w: &World) -> Result<()> {
    // Namespaces are served by name, so this one has had its turn whenever the other has.
    let early = w.within(&format!("a-{}", w.id), json!({"team": w.id})).await?;
    let theirs = blank(&early.key(CONFIG_MAP, NOTICE)).with(json!({"data": {"mine": "yes"}}));
    let theirs = w.create(theirs).await?;
    let w = &w.within(&w.namespace, json!({"team": w.id})).await?;
    let mut budget = w.budget("team", json!({"total": 4}));
    budget["spec"]["namespaceSelector"] = json!({"matchLabels": {"team": w.id}});
    w.create(budget).await?;
    let notice = &w.key(CONFIG_MAP, NOTICE);
    let says = async |text: &str| {
        w.until(notice, text, |it| it.text("/data/budgets.json").contains(text)).await
    };
    says(r#""limit":4,"used":0"#).await?;
    w.offer(&[("n1", 2)]).await?;
    w.hold("one", 1, "n1").await?;
    says(r#""used":1"#).await?;
    w.patch(notice, json!({"immutable": true, "data": {"budgets.json": "[]"}})).await?;
    says(r#""used":1"#).await?;

    w.delete(&w.key(BUDGET, "team")).await?;
    w.gone(notice).await?;
    let now = w.get(&theirs.key(CONFIG_MAP)).await?;
    ensure!(now == theirs, "a tenant's own ConfigMap became {now}");

    let controller = w.acting_as("system:serviceaccount:gpuclaim-system:gpuclaim-controller")?;
    let other = blank(&w.key(CONFIG_MAP, "other"));
    controller.refused(other, &["no ConfigMap but gpuclaim-budget"]).await.map(drop)
}
