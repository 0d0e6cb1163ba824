//! `repack`.

use anyhow::{Result, ensure};
use gpuclaim_model::Rules;
use gpuclaim_model::explain::Rebooking;
use gpuclaim_model::objects::Kind;

use crate::cluster::Cluster;
use crate::flags::{DryRunFlag, Output};
use crate::output::{self, Table};
use crate::text::or_dash;
use crate::{cells, install, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    ensure!(
        args.dry_run_flag.is_dry(),
        "only the controller moves claims, by itself, while the setting repack.enabled is true. Pass --dry-run to see what it would do"
    );
    let changes = load::everywhere(cluster, Kind::ALL).await?;
    let rules = install::rules(cluster).await;
    let switch = [(rules.enabled, "enabled"), (rules.repacks, "repack.enabled")]
        .into_iter()
        .find(|(is_on, _)| !is_on);
    let engine = load::engine(cluster, Rules { enabled: true, repacks: true, ..rules }, changes);
    let forecast = engine.forecast_repacking(cluster.now());
    if args.output.is_structured() {
        return args.output.print(&forecast);
    }
    if forecast.moves.is_empty() {
        output::line("Nothing waits that moving idle claims would serve.");
        return Ok(());
    }
    print("These idle claims would move:", &forecast.moves);
    output::line("");
    print("These would then get their units:", &forecast.served);
    if let Some((_, setting)) = switch {
        output::line("");
        output::line(format!("None of it happens while the setting {setting} is false."));
    }
    Ok(())
}

fn print(title: &str, claims: &[Rebooking]) {
    output::line(title);
    let mut table = Table::new(["NAMESPACE", "CLAIM", "CLASS", "UNITS", "FROM", "TO"]);
    for it in claims {
        table.row(cells![
            &it.namespace,
            &it.name,
            &it.class,
            it.units,
            or_dash(it.from.as_ref()),
            &it.to
        ]);
    }
    table.print();
}
