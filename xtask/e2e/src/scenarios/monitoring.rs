//! What the running services show on `/metrics` and `/readyz`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::process::Command;

use super::certificates::OPERATIONS;
use crate::harness::{Build, Local, Scenario, World, lending};
use crate::kinds::{BUDGET, CLAIM, CLASS, POD};
use crate::scenario;

const REFERENCE: &str = include_str!("../../../../docs/metrics.md");
const PREFIX: &str = "cozystack_gpu_";
const WEBHOOKS: [&str; 2] = ["webhook-0", "webhook-1"];
const CONTROLLERS: [&str; 2] = ["controller-0", "controller-1"];

/// The names of each metric's labels.
type Catalogue = BTreeMap<String, BTreeSet<String>>;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(metrics_match_their_reference_and_pass_promtool).on(&OPERATIONS).local(),
        scenario!(a_webhook_whose_view_is_stale_is_not_ready).on(&OPERATIONS).alone(),
    ]
}

async fn metrics_match_their_reference_and_pass_promtool(w: &World) -> Result<()> {
    let (local, class) = (w.local()?, w.name("gpu"));
    w.create(w.budget("team", json!({"total": 9}))).await?;
    w.create(w.class("gpu")).await?;
    // The node comes last, so that the pod waits at the gate.
    w.create(w.claim("held", 2)).await?;
    w.create(w.pod("user").using("held")).await?;
    w.add_node(w.node_with_agent("n1", 3)).await?;
    w.pod_runs("user", "n1").await?;
    w.create(w.claim("large", 4)).await?;
    w.patch(&w.key(CLAIM, "held"), json!({"spec": {"expiresAt": "2001-01-01T00:00:00Z"}})).await?;

    // The metrics of loans appear with the first one. It has a class of its own, so that the sums below stay.
    let other = World::new(&w.cluster, "loans").await?;
    other.offer(&[("n1", 2)]).await?;
    for name in ["a", "b"] {
        other.create(lending(other.claim(name, 1))).await?;
        other.lends(name, 0).await?;
    }
    for name in ["a", "b"] {
        other.create(other.raw_pod(name, 1).borrowing()).await?;
        other.pod_runs(name, "n1").await?;
    }
    other.create(other.pod("owner").using("a")).await?;
    other.pod_runs("owner", "n1").await?;

    let of_class = format!(r#"{{class="{class}"}}"#);
    let of_budget = format!(r#"{{budget="{}",key="total"}}"#, w.name("team"));
    let expected = [
        ("leader".into(), 1.0),
        (format!("class_capacity_units{of_class}"), 3.0),
        (format!("class_bound_units{of_class}"), 2.0),
        (format!("class_waiting_units{of_class}"), 4.0),
        (format!(r#"expiring_units{{class="{class}",namespace="{}"}}"#, w.namespace), 2.0),
        (format!("budget_used_units{of_budget}"), 2.0),
        (format!("budget_limit_units{of_budget}"), 9.0),
        (format!("bind_duration_seconds_count{of_class}"), 1.0),
        (r#"agent_devices{health="healthy"}"#.into(), 3.0),
    ];
    let billed = format!(
        r#"unit_seconds_total{{class="{class}",namespace="{}",phase="Attached"}}"#,
        w.namespace
    );
    let agent = format!("agent-{}", w.name("n1"));
    let processes = [&WEBHOOKS[..], &CONTROLLERS, &[&agent]].concat();
    let pages = w.eventually("the metrics of the reference, with the right values", async || {
        let pages = scrape(local, &processes).await?;
        let all = pages.concat();
        for (series, value) in &expected {
            ensure!(sum(&all, series) == *value, "{series} adds up to {}", sum(&all, series));
        }
        ensure!(sum(&all, &billed) > 0.0, "{billed} does not count");
        let (exported, documented) = (exported(&all), documented());
        let differs = |name: &&String| exported.get(*name) != documented.get(*name);
        let differing: BTreeSet<_> =
            exported.keys().chain(documented.keys()).filter(differs).collect();
        ensure!(differing.is_empty(), "these differ from the reference: {differing:?}");
        Ok(pages)
    });
    let (pages, promtool) = (pages.await?, local.tool("promtool").await?);
    for (process, page) in processes.iter().zip(pages) {
        let file = local.path(&format!("{process}.metrics"));
        fs::write(&file, page)?;
        let mut check = Command::new(&promtool);
        let output = check.args(["check", "metrics"]).stdin(File::open(file)?).output().await?;
        ensure!(output.status.success(), "{process}: {}", String::from_utf8_lossy(&output.stderr));
    }

    // A gauge that outlived its subject would keep an alert firing.
    let objects =
        [(POD, "user"), (CLAIM, "large"), (CLAIM, "held"), (CLASS, "gpu"), (BUDGET, "team")];
    for (kind, name) in objects {
        w.delete(&w.key(kind, name)).await?;
    }
    w.eventually("no gauge of the deleted class and budget", async || {
        let all = scrape(local, &CONTROLLERS).await?.concat();
        let left = all.lines().find(|line| line.contains("_units{") && line.contains(&w.id));
        ensure!(left.is_none(), "there is {left:?}");
        Ok(())
    })
    .await
}

async fn a_webhook_whose_view_is_stale_is_not_ready(w: &World) -> Result<()> {
    let local = w.local()?;
    let all_say = async |status: &str, words: &str, failing: f64| {
        w.eventually(&format!("{status} {words:?} on /readyz"), async || {
            for webhook in WEBHOOKS {
                let (head, body) = local.probe(webhook, "/readyz").await?;
                ensure!(head.contains(status) && body.contains(words), "{webhook} says {body:?}");
                ensure!(
                    local.probe(webhook, "/healthz").await?.1 == "ok\n",
                    "{webhook} is not alive"
                );
                let (_, page) = local.probe(webhook, "/metrics").await?;
                let gauge = sum(&page, r#"watch_failing{resource="gpuclaims"}"#);
                ensure!(gauge == failing, "{webhook}'s watch_failing is {gauge}");
            }
            Ok(())
        })
        .await
    };
    all_say("200 OK", "ok", 0.0).await?;
    // Paused, the API server leaves its watches open and silent.
    let pid = fs::read_to_string(local.path("kube-apiserver.pid"))?.trim().parse()?;
    let pid = rustix::process::Pid::from_raw(pid).context("the API server is not running")?;
    rustix::process::kill_process(pid, rustix::process::Signal::STOP)?;
    let noticed = all_say("503 Service Unavailable", "gpuclasses", 1.0).await;
    rustix::process::kill_process(pid, rustix::process::Signal::CONT)?;
    noticed?;
    all_say("200 OK", "ok", 0.0).await?;
    w.offer(&[("n1", 1)]).await?;
    w.admitted(w.claim("after", 1), &[]).await.map(drop)
}

async fn scrape(local: &Local, processes: &[&str]) -> Result<Vec<String>> {
    let pages = processes.iter().map(async |process| Ok(local.probe(process, "/metrics").await?.1));
    futures::future::try_join_all(pages).await
}

/// Of one series over all pages, so that a second replica that exports it too shows.
fn sum(pages: &str, series: &str) -> f64 {
    let start = format!("{PREFIX}{series} ");
    pages.lines().filter_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok()).sum()
}

fn exported(pages: &str) -> Catalogue {
    let mut metrics = Catalogue::new();
    let mut metric = "";
    for line in pages.lines() {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            metric = declared.split(' ').next().unwrap_or_default();
        } else if line.starts_with(PREFIX) {
            let pairs = line.split_once('{').into_iter().flat_map(|(_, pairs)| pairs.split("\","));
            let labels =
                pairs.filter_map(|pair| pair.split('=').next()).filter(|label| *label != "le");
            metrics.entry(metric.into()).or_default().extend(labels.map(String::from));
        }
    }
    metrics
}

fn documented() -> Catalogue {
    let code =
        |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<BTreeSet<_>>();
    let rows = REFERENCE.lines().filter(|line| line.starts_with("| `"));
    let rows = rows.map(|row| Vec::from_iter(row.split('|')));
    rows.filter_map(|cells| Some((code(cells.get(1)?).pop_first()?, code(cells.get(3)?)))).collect()
}
