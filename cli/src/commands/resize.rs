//! `resize`.

use std::time::Duration;

use anyhow::{Result, bail};
use gpuclaim_api::names::{MAX_MEMBERS, MAX_UNITS};
use serde_json::json;
use tokio::time::Instant;

use crate::cluster::{Cluster, Write};
use crate::flags::{DryRunFlag, Output, Target, reservation, time_limit};
use crate::reservation::Reservation;
use crate::{held, output};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    /// A claim's name, or set/NAME
    #[arg(value_name = "NAME", value_parser = reservation)]
    reservation: Target,
    /// How many units it, or each member of a claim set, is to have
    #[arg(long, value_name = "N", group = "change", value_parser = clap::value_parser!(u64).range(1..=u64::from(MAX_UNITS)))]
    count: Option<u64>,
    /// How many members a claim set is to have
    #[arg(long, value_name = "N", group = "change", value_parser = clap::value_parser!(u32).range(0..=i64::from(MAX_MEMBERS)))]
    replicas: Option<u32>,
    /// Wait until it holds that many
    #[arg(long)]
    wait: bool,
    /// How long to wait; 0 is for ever
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time_limit, requires = "wait")]
    timeout: Duration,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let own = Reservation::own(cluster, &args.reservation).await?;
    let (mut patch, mut news) = (json!({}), Vec::new());
    if let Some(count) = args.count {
        patch = own.patch(json!({"count": count}));
        news.push(format!("count changed from {} to {count}", own.spec().count));
    }
    if let Some(replicas) = args.replicas {
        let Reservation::Set(set) = &own else {
            bail!(
                "{own} is one claim, and has no replicas. Order a claim set, with `kubectl gpu claim NAME --class CLASS --replicas N`"
            );
        };
        patch["spec"]["replicas"] = json!(replicas);
        news.push(format!("replicas changed from {} to {replicas}", set.replicas));
    }
    let mut stored =
        cluster.write(&own.path(), Write::MergePatch(&patch), args.dry_run_flag.dry_run).await?;
    if args.dry_run_flag.is_dry() {
        return args.output.print(&patch);
    }
    let say = |text: String| _ = (!args.output.is_structured()).then(|| output::line(text));
    say(format!("{own} {}", news.join(", and ")));
    if args.wait {
        stored = held::until(cluster, own.kind(), &own.meta().key, Instant::now() + args.timeout)
            .await?;
        say(held::sentence(&stored));
    }
    if args.output.is_structured() { args.output.print(&super::tidied(stored)) } else { Ok(()) }
}
