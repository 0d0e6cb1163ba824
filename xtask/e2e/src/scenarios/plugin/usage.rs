//! `usage`, and the records that the controller keeps for it. The chaos run judges how exact they are.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::shell::Shell;
use crate::harness::{Build, Scenario, World};
use crate::kinds::{CLAIM, CONFIG_MAP, DEPLOYMENT, NAMESPACE, USAGE};
use crate::object::Object;
use crate::scenario;

/// So that a run across midnight at a month's end sees all of its usage.
const USAGE_EVER: &str = "kubectl gpu usage --from 2020-01-01";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(usage_says_who_held_what_and_outlives_claims_and_their_namespace).local(),
        scenario!(usage_runs_on_without_a_leader_and_across_a_months_end).alone(),
    ]
}

async fn rows(sh: &Shell<'_>, command: &str) -> Result<Vec<Value>> {
    let (code, output) = sh.execute(&format!("{command} -o json 2>/dev/null")).await?;
    ensure!(code == 0, "{output}");
    Ok(serde_json::from_str(&output)?)
}

/// Waits until a row with these keys has so many seconds held.
async fn billed(
    w: &World,
    sh: &Shell<'_>,
    claim: &str,
    workload: Option<&str>,
    least: u64,
) -> Result<u64> {
    w.eventually(&format!("{least} s billed to {claim} with {workload:?}"), async || {
        let rows = rows(sh, &format!("{USAGE_EVER} --by claim,workload")).await?;
        let row = rows.iter().find(|it| it["claim"] == claim && it["workload"] == json!(workload));
        let row = row.with_context(|| format!("there are {rows:?}"))?;
        let held = row["heldSeconds"].as_u64().unwrap_or(0);
        ensure!(
            held >= least && row["inUseSeconds"] == workload.map_or(0, |_| held),
            "it is {row}"
        );
        Ok(held)
    })
    .await
}

async fn is_settled(w: &World) -> Result<()> {
    w.eventually("no record open", async || {
        let mut records = w.list(USAGE).await?;
        records.retain(|it| {
            it.text("/spec/namespace") == w.namespace && it.label("gpu.cozystack.io/open").is_some()
        });
        ensure!(records.is_empty(), "there is {records:?}");
        Ok(())
    })
    .await
}

async fn usage_says_who_held_what_and_outlives_claims_and_their_namespace(w: &World) -> Result<()> {
    let other = &w.within(&w.name("other"), json!({})).await?;
    w.offer(&[("n1", 8)]).await?;
    w.create(w.budget(&w.namespace, json!({"total": 7}))).await?;
    let admin = &Shell::admin(w)?;
    let sh = &admin.tenant(w).await?;
    sh.awaits(USAGE_EVER, 0, &["No usage is stored for @"]).await?;
    sh.awaits("kubectl gpu usage -A", 1, &["right to list gpuusages"]).await?;
    for (flags, words) in [
        ("--month 2030-13", "a month such as"),
        ("--from 2030-02-30", "a day such as"),
        ("--from 2030-02-02 --to 2030-02-01", "is after the last day"),
        ("--by claim,claim", "twice"),
    ] {
        sh.awaits(&format!("kubectl gpu usage {flags}"), 1, &[words]).await?;
    }

    other.hold("secret", 1, "n1").await?;
    w.hold("007", 2, "n1").await?;
    billed(w, sh, "007", None, 2).await?;
    w.create(w.vm("trainer").using("007")).await?;
    w.create(w.workload(DEPLOYMENT, "web", 2, w.raw_pod("", 1))).await?;
    billed(w, sh, "007", Some("vm/trainer"), 2).await?;
    billed(w, sh, "deployment/web", Some("deployment/web"), 2).await?;
    let csv = sh
        .awaits(&format!("{USAGE_EVER} -o csv"), 0, &["class,claim,heldSeconds,", "@-gpu,'007,"])
        .await?;
    ensure!(!csv.contains("secret"), "another's claim shows: {csv}");
    admin
        .awaits(
            &format!("{USAGE_EVER} -A --by budget,namespace"),
            0,
            &["gpubudget/@-@ @ ", "- @-other "],
        )
        .await?;

    w.delete(&w.key(DEPLOYMENT, "web")).await?;
    w.stop_vm("trainer").await?;
    w.delete(&w.key(CLAIM, "007")).await?;
    is_settled(w).await?;
    let first = billed(w, admin, "007", None, 2).await?;
    w.hold("007", 1, "n1").await?;
    billed(w, admin, "007", None, first + 2).await?;

    let namespace = &NAMESPACE.key("", &w.namespace);
    w.delete(namespace).await?;
    w.gone(namespace).await?;
    is_settled(w).await?;
    let last = billed(w, admin, "007", None, first + 2).await?;

    // Whoever gets the name next sees nothing of this.
    let w = &w.within(&w.namespace, json!({})).await?;
    let sh = &admin.tenant(w).await?;
    w.hold("new", 1, "n1").await?;
    billed(w, sh, "new", None, 1).await?;
    let seen = rows(sh, USAGE_EVER).await?;
    ensure!(seen.len() == 1, "the new tenant sees {seen:?}");
    ensure!(billed(w, admin, "007", None, 0).await? == last, "a deleted claim is still billed");
    Ok(())
}

async fn usage_runs_on_without_a_leader_and_across_a_months_end(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    let admin = &Shell::admin(w)?;
    let sh = &admin.tenant(w).await?;
    w.hold("a", 2, "n1").await?;
    billed(w, sh, "a", None, 1).await?;
    w.local()?.stop("controller").await?;

    // As if the last write had been an hour before this month began.
    let start =
        Timestamp::now().to_zoned(TimeZone::UTC).first_of_month()?.start_of_day()?.timestamp();
    for record in w.list(USAGE).await?.iter().filter(|it| it.text("/spec/namespace") == w.namespace)
    {
        w.delete(&record.key(USAGE)).await?;
    }
    let (before, class) = (start - Duration::from_hours(1), w.name("gpu"));
    let open = w.store_usage(before, &[format!("{class} a - now=2")]).await?.key(USAGE);
    let old = w
        .store_usage(start - Duration::from_hours(24 * 440), &[format!("{class} old - 1=1")])
        .await?;
    w.delete(&w.key(CONFIG_MAP, "gpuclaim-usage")).await?;

    let held = async |sh: &Shell<'_>, time: Timestamp| {
        let rows =
            rows(sh, &format!("kubectl gpu usage --month {}", time.strftime("%Y-%m"))).await?;
        rows.first().and_then(|row| row["heldSeconds"].as_i64()).context("there is no row")
    };
    let is_exact = async |sh: &Shell<'_>| {
        // The plugin goes by the server's Date header, which has whole seconds.
        let least = 2 * (Timestamp::now().as_second() - start.as_second() - 2);
        let (last, this) = (held(sh, before).await?, held(sh, start).await?);
        let most = 2 * (Timestamp::now().as_second() - start.as_second());
        ensure!(
            last == 7200 && (least..=most).contains(&this),
            "{last} and {this} are billed, not 7200 and {least}..{most}"
        );
        Ok(())
    };
    w.eventually("the exact sums with no leader", async || is_exact(admin).await).await?;
    admin.awaits("kubectl gpu usage", 0, &["no controller leads"]).await?;
    sh.awaits("kubectl gpu usage", 1, &["has no copy of its usage"]).await?;
    w.local()?.start("controller").await?;
    w.until(&open, "closed", |it| it.label("gpu.cozystack.io/open").is_none()).await?;
    w.gone(&old.key(USAGE)).await?;
    w.eventually("the same sums", async || is_exact(admin).await.and(is_exact(sh).await)).await
}
