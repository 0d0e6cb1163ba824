//! Keeps the alerts and the dashboard true to the catalogue of metrics, and the runbook true to the alerts.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::collections::BTreeSet;
use std::path::Path;

use gpuclaim_service::metrics::{BY_SOURCE, Kind, Metric};
use serde_json::Value;

const SERVICES: [&str; 4] = ["agent", "controller", "scheduler", "webhook"];
const DASHBOARD: &str = "charts/gpuclaim/files/dashboard.json";
const PREFIX: &str = "cozystack_gpu_";
/// Labels that a scrape adds.
const TARGET_LABELS: [&str; 2] = ["job", "node"];

fn read(file: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)).unwrap()
}

fn alerts() -> Vec<Value> {
    let files = SERVICES.map(|name| read(&format!("charts/gpuclaim-{name}/files/alerts.yaml")));
    let files = files.map(|text| serde_saphyr::from_str::<Value>(&text).unwrap());
    let groups = files.iter().flat_map(|file| file["groups"].as_array().unwrap());
    groups.flat_map(|group| group["rules"].as_array().unwrap().clone()).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The metrics and labels that a query names and no service has.
fn unknown_in(query: &str) -> Vec<&str> {
    let mut known = Vec::from(TARGET_LABELS);
    let mut unknown = Vec::new();
    for name in words(query).filter(|word| word.starts_with(PREFIX)) {
        let exports = |metric: &&Metric| match (metric.kind, name.strip_prefix(metric.name)) {
            (Kind::Histogram(_), suffix) => matches!(suffix, Some("_bucket" | "_sum" | "_count")),
            (_, suffix) => suffix == Some(""),
        };
        match BY_SOURCE.iter().flat_map(|(_, metrics)| *metrics).find(exports) {
            Some(metric) => known.extend(metric.labels),
            None => unknown.push(name),
        }
        known.extend(name.ends_with("_bucket").then_some("le"));
    }
    let inside =
        |open, close| query.split(open).skip(1).filter_map(move |rest| rest.split(close).next());
    let grouped = inside("by (", ')').flat_map(words);
    let matched =
        inside("{", '}').flat_map(|all| all.split(',')).filter_map(|one| words(one).next());
    unknown.extend(grouped.chain(matched).filter(|label| !known.contains(label)));
    unknown
}

#[test]
fn alerts_and_the_dashboard_name_only_metrics_and_labels_that_exist() {
    let misspelt = r#"sum by (klass) (cozystack_gpu_leader{pool="a"} + cozystack_gpu_leaders)"#;
    assert_eq!(unknown_in(misspelt), ["cozystack_gpu_leaders", "klass", "pool"]);

    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)).unwrap();
    let list = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let variables = list(&dashboard["templating"]["list"]).into_iter();
    let queries = (alerts().into_iter().chain(targets).map(|user| user["expr"].clone()))
        .chain(variables.filter(|it| it["type"] == "query").map(|it| it["query"].clone()));
    for query in queries {
        let query = query.as_str().unwrap();
        assert!(query.contains(PREFIX), "{query} names none of our metrics");
        assert_eq!(unknown_in(query), [""; 0], "in {query}");
    }
}

#[test]
fn every_alert_has_a_runbook_entry_and_is_seen_to_fire_and_to_keep_quiet() {
    let page = read("docs/monitoring.md");
    let (_, runbook) = page.split_once("\n## Runbook\n").unwrap();
    let entries: BTreeSet<_> =
        runbook.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    let tests: Value = serde_saphyr::from_str(&read("charts/alerts-test.yaml")).unwrap();
    let checks: BTreeSet<_> = (tests["tests"].as_array().unwrap().iter())
        .flat_map(|test| test["alert_rule_test"].as_array().unwrap())
        .map(|check| (check["alertname"].as_str().unwrap(), check["exp_alerts"].is_array()))
        .collect();
    let alerts = alerts();
    let mut names = BTreeSet::new();
    for alert in &alerts {
        let name = alert["alert"].as_str().unwrap();
        let link = format!("docs/monitoring.md#{}", name.to_lowercase());
        assert_eq!(alert["annotations"]["runbook"], link);
        assert!(
            checks.contains(&(name, true)) && checks.contains(&(name, false)),
            "{name} lacks a test"
        );
        names.insert(name);
    }
    assert_eq!(entries, names);
}
