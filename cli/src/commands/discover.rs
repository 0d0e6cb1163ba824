//! `discover`.

use anyhow::Result;
use gpuclaim_model::objects::Kind;
use kube::ResourceExt;
use serde_json::json;

use crate::cluster::Cluster;
use crate::flags::Output;
use crate::output::{self, Table, wrapped};
use crate::text::{or_dash, some_of, source_name};
use crate::{cells, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let kinds =
        [Kind::Class, Kind::Node, Kind::Inventory, Kind::KubeVirt, Kind::Slice, Kind::DeviceClass];
    let engine = load::cluster(cluster, &kinds).await?;
    let reports = cluster.list(Kind::Inventory, "", |json| serde_json::from_str(json)).await?;
    let proposals = engine.ledger().discover(&reports);
    let notes =
        proposals.iter().flat_map(|it| it.notes.iter().map(|note| (it.class.name_any(), note)));
    if args.output.is_structured() {
        notes.for_each(|(class, note)| output::aside(format!("{class}: {note}")));
        return args.output.print(&super::list_of(proposals.iter().map(|it| json!(it.class))));
    }
    if proposals.is_empty() {
        output::aside("No node offers a GPU that has no class.");
        return Ok(());
    }
    let mut table = Table::new(["CLASS", "MODE", "RESOURCE", "UNITS", "NODES", "SELECTOR"]);
    for proposal in &proposals {
        let spec = &proposal.class.spec;
        table.row(cells![
            proposal.class.name_any(),
            or_dash(json!(spec.mode).as_str()),
            or_dash(source_name(&spec.source)),
            proposal.units,
            some_of(&proposal.nodes, if args.output.is_wide() { usize::MAX } else { 0 }),
            or_dash(spec.node_selector.iter().next().map(|(key, value)| format!("{key}={value}"))),
        ]);
    }
    table.without(if args.output.is_wide() { &[] } else { &["SELECTOR"] }).print();
    output::line("");
    for (class, note) in notes {
        output::lines(wrapped(format!("{class}: "), note, output::size().1));
    }
    output::line("To create them: kubectl gpu discover -o yaml | kubectl apply -f -");
    Ok(())
}
