//! Checks the alerts and the dashboard's queries with promtool.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::command::Run;
use crate::{CHARTS, tools};

pub fn check() -> Result<()> {
    let tools = tools::fetch(&[&tools::PROMTOOL])?;
    let charts = crate::root().join("charts");
    let promtool = |args: &[&str]| {
        let mut command = Command::new(tools.path(&tools::PROMTOOL));
        command.current_dir(&charts).args(args);
        command
    };
    promtool(&["test", "rules", "alerts-test.yaml"]).read()?;

    let dashboard = fs::read_to_string(charts.join("gpuclaim/files/dashboard.json"))?;
    let queries = tempfile::NamedTempFile::new()?;
    fs::write(&queries, as_rules(&dashboard)?.to_string())?;
    let alerts = CHARTS.map(|chart| charts.join(chart).join("files/alerts.yaml"));
    promtool(&["check", "rules", "--lint-fatal"])
        .args(alerts.iter().filter(|file| file.exists()))
        .arg(queries.path())
        .read()
        .map(drop)
}

/// A dashboard's queries as recording rules, the only form in which promtool parses a query.
fn as_rules(dashboard: &str) -> Result<Value> {
    let filled = dashboard.replace("$__rate_interval", "5m").replace("$__range", "1d");
    let dashboard: Value = serde_json::from_str(&filled)?;
    let panels = dashboard["panels"].as_array().into_iter().flatten();
    let targets = panels.filter_map(|panel| panel["targets"].as_array()).flatten().enumerate();
    let rules: Vec<_> = targets
        .map(|(index, target)| json!({"record": format!("query{index}"), "expr": target["expr"]}))
        .collect();
    ensure!(!rules.is_empty(), "the dashboard has no query");
    Ok(json!({"groups": [{"name": "dashboard", "rules": rules}]}))
}
