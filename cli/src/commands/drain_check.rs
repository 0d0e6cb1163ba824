//! `drain-check`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use console::Style;
use gpuclaim_model::explain::{DrainForecast, Fate};
use gpuclaim_model::objects::{Key, Kind, Node};

use crate::cluster::Cluster;
use crate::flags::{Output, node_name};
use crate::output::{self, Table, Text};
use crate::text::counted;
use crate::{cells, load};

#[derive(clap::Args)]
pub struct Args {
    /// The node's name
    #[arg(value_parser = node_name)]
    node: String,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, Args { node, output: form }: Args) -> Result<()> {
    let engine = load::cluster(cluster, Kind::ALL).await?;
    let name = load::find::<Node>(engine.ledger(), &Key::cluster(&node))?.meta.name().clone();
    let forecast = engine.forecast_drain(&name, cluster.now()).context("the node is gone")?;
    if form.is_structured() {
        form.print(&forecast)?;
    } else {
        print(&node, &forecast);
    }
    let lost = forecast.claims.iter().filter(|it| matches!(it.fate, Fate::Lost { .. })).count();
    ensure!(lost == 0, "{} would be Lost if {node} stayed down", counted(lost, "claim"));
    Ok(())
}

fn print(node: &str, forecast: &DrainForecast) {
    if forecast.running.is_empty() {
        output::line(format!("Nothing with GPUs runs on {node}."));
    } else {
        output::line(format!("A drain of {node} stops:"));
        let mut table = Table::new(["NAMESPACE", "WORKLOAD", "UNITS", "CLAIMS"]);
        for it in &forecast.running {
            let claims = if it.claims.is_empty() { "-".into() } else { it.claims.join(",") };
            table.row(cells![&it.namespace, &it.workload, it.units, claims]);
        }
        table.print();
    }
    if forecast.claims.is_empty() {
        return output::line("No claim holds GPUs there.");
    }
    let mut table = Table::new(["NAMESPACE", "CLAIM", "CLASS", "UNITS", "NOW", "THEN"]);
    let mut reasons = BTreeSet::new();
    for claim in &forecast.claims {
        let fate = match &claim.fate {
            Fate::Moves { to } => Text::from(format!("moves to {to}")),
            Fate::Stays => "stays".into(),
            Fate::Ends => "ends with its workload".into(),
            Fate::Lost { why } => {
                reasons.insert(why);
                Text::from("Lost if the node stays down").styled(Style::new().red())
            }
        };
        let now = if claim.in_use { "in use" } else { "idle" };
        table.row(cells![&claim.namespace, &claim.name, &claim.class, claim.units, now, fate]);
    }
    output::line("");
    table.print();
    for reason in reasons {
        output::line("");
        output::paragraph(format!("{reason}."));
    }
}
