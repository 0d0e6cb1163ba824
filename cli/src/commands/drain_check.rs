//! `drain-check`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use console::Style;
use gpuclaim_model::explain::{DrainForecast, Fate, Occupant};
use gpuclaim_model::objects::{Key, Kind, Node};
use serde::Serialize;
use serde_json::Value;

use crate::cluster::{Cluster, object_path};
use crate::flags::{Output, node_name};
use crate::output::{self, Table, Text};
use crate::text::{counted, or_dash};
use crate::{cells, kubevirt, load};

#[derive(clap::Args)]
pub struct Args {
    /// The node's name
    #[arg(value_parser = node_name)]
    node: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    forecast: DrainForecast,
    /// The VMs whose eviction KubeVirt refuses for as long as they run.
    blocking: Vec<Occupant>,
    migrating: Vec<Occupant>,
}

/// What KubeVirt does when a VM's launcher is evicted.
#[derive(Debug, PartialEq)]
enum Eviction {
    Stops,
    Migrates,
    Refused,
}

pub async fn run(cluster: &Cluster, Args { node, output: form }: Args) -> Result<()> {
    let engine = load::cluster(cluster, Kind::ALL).await?;
    let name = load::find::<Node>(engine.ledger(), &Key::cluster(&node))?.meta.name().clone();
    let forecast = engine.forecast_drain(&name, cluster.now()).context("the node is gone")?;
    let report = with_evictions(cluster, forecast).await?;
    if form.is_structured() {
        form.print(&report)?;
    } else {
        print(&node, &report.forecast);
        print_evictions(&report);
    }
    let mut faults = Vec::new();
    if !report.blocking.is_empty() {
        faults.push(format!(
            "{} would block a drain of {node}",
            counted(report.blocking.len(), "VM")
        ));
    }
    let claims = report.forecast.claims.iter();
    let lost = claims.filter(|it| matches!(it.fate, Fate::Lost { .. })).count();
    if lost > 0 {
        faults.push(format!("{} would be Lost if {node} stayed down", counted(lost, "claim")));
    }
    ensure!(faults.is_empty(), "{}", faults.join(", and "));
    Ok(())
}

async fn with_evictions(cluster: &Cluster, forecast: DrainForecast) -> Result<Report> {
    let (mut blocking, mut migrating) = (Vec::new(), Vec::new());
    let configuration = kubevirt::configuration(cluster).await?;
    for occupant in &forecast.running {
        let Some(name) = occupant.workload.strip_prefix("vm/") else { continue };
        let vmi = cluster.get(&object_path(Kind::Vmi, &occupant.namespace, name)).await?;
        match eviction(&vmi.unwrap_or_default(), &configuration) {
            Eviction::Stops => {}
            Eviction::Migrates => migrating.push(occupant.clone()),
            Eviction::Refused => blocking.push(occupant.clone()),
        }
    }
    Ok(Report { forecast, blocking, migrating })
}

fn eviction(vmi: &Value, configuration: &Value) -> Eviction {
    let own = vmi["spec"]["evictionStrategy"].as_str();
    let mut conditions = vmi["status"]["conditions"].as_array().into_iter().flatten();
    let can_migrate = conditions.any(|it| it["type"] == "LiveMigratable" && it["status"] == "True");
    match own.or(configuration["evictionStrategy"].as_str()) {
        _ if vmi["status"]["phase"] != "Running" => Eviction::Stops,
        Some("LiveMigrate" | "LiveMigrateIfPossible") if can_migrate => Eviction::Migrates,
        Some("LiveMigrate") => Eviction::Refused,
        _ => Eviction::Stops,
    }
}

fn print_evictions(report: &Report) {
    for Occupant { namespace, workload, .. } in &report.migrating {
        output::line("");
        output::paragraph(format!(
            "{workload} in {namespace} migrates instead of stopping. The drain waits until another node has a free unit for it."
        ));
    }
    for Occupant { namespace, workload, .. } in &report.blocking {
        output::line("");
        output::paragraph(format!(
            "The drain will hang until {workload} in {namespace} is stopped: its evictionStrategy is LiveMigrate, and it cannot migrate."
        ));
    }
}

fn print(node: &str, forecast: &DrainForecast) {
    if forecast.running.is_empty() {
        output::line(format!("Nothing with GPUs runs on {node}."));
    } else {
        output::line(format!("A drain of {node} stops:"));
        let mut table = Table::new(["NAMESPACE", "WORKLOAD", "UNITS", "BORROWED", "CLAIMS"]);
        for it in &forecast.running {
            let claims = if it.claims.is_empty() { "-".into() } else { it.claims.join(",") };
            table.row(cells![&it.namespace, &it.workload, it.units, it.borrowed, claims]);
        }
        let has_loans = forecast.running.iter().any(|it| it.borrowed > 0);
        table.without(if has_loans { &[] } else { &["BORROWED"] }).print();
    }
    if forecast.claims.is_empty() {
        return output::line("No claim holds GPUs there.");
    }
    let mut table = Table::new(["NAMESPACE", "CLAIM", "SET", "CLASS", "UNITS", "NOW", "THEN"]);
    let mut reasons = BTreeSet::new();
    for claim in &forecast.claims {
        let fate = match &claim.fate {
            Fate::Moves { to } if claim.moves_only_if_down => {
                Text::from(format!("moves to {to} if the node stays down"))
            }
            Fate::Moves { to } => Text::from(format!("moves to {to}")),
            Fate::Stays => "stays".into(),
            Fate::Ends => "ends with its workload".into(),
            Fate::Lost { why } => {
                reasons.insert(why);
                Text::from("Lost if the node stays down").styled(Style::new().red())
            }
        };
        let now = match claim.lent {
            _ if claim.in_use => "in use".into(),
            0 => "idle".into(),
            lent => format!("idle, {lent} lent"),
        };
        table.row(cells![
            &claim.namespace,
            &claim.name,
            or_dash(claim.claim_set.as_ref()),
            &claim.class,
            claim.units,
            now,
            fate
        ]);
    }
    output::line("");
    let has_sets = forecast.claims.iter().any(|claim| claim.claim_set.is_some());
    table.without(if has_sets { &[] } else { &["SET"] }).print();
    for reason in reasons {
        output::line("");
        output::paragraph(format!("{reason}."));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_vms_own_strategy_goes_before_the_clusters() {
        for (own, default, can_migrate, expected) in [
            (None, None, "False", Eviction::Stops),
            (None, Some("LiveMigrate"), "False", Eviction::Refused),
            (None, Some("LiveMigrate"), "True", Eviction::Migrates),
            (Some("None"), Some("LiveMigrate"), "False", Eviction::Stops),
            (Some("LiveMigrate"), Some("None"), "False", Eviction::Refused),
            (Some("LiveMigrateIfPossible"), None, "False", Eviction::Stops),
            (Some("LiveMigrateIfPossible"), None, "True", Eviction::Migrates),
        ] {
            let vmi = json!({
                "spec": {"evictionStrategy": own},
                "status": {"phase": "Running", "conditions": [{"type": "LiveMigratable", "status": can_migrate}]},
            });
            let seen = eviction(&vmi, &json!({"evictionStrategy": default}));
            assert_eq!(seen, expected, "{own:?} under {default:?}");
        }
    }
}
