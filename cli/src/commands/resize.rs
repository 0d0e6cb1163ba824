//! `resize`.

use std::time::Duration;

use anyhow::{Result, bail};
use gpuclaim_api::names::MAX_UNITS;
use gpuclaim_model::explain::reference;
use gpuclaim_model::objects::{Claim, Key, Kind};
use serde_json::json;
use tokio::time::Instant;

use super::claim::{held, until_held};
use crate::cluster::{Cluster, Write, object_path};
use crate::flags::{DryRunFlag, Output, claim_name, time_limit};
use crate::{load, output};

#[derive(clap::Args)]
pub struct Args {
    /// The claim's name
    #[arg(value_parser = claim_name)]
    claim: String,
    /// How many units it is to have
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=u64::from(MAX_UNITS)))]
    count: u64,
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

/// A claim that the tenant made, and so may edit.
pub async fn own_claim(cluster: &Cluster, name: &str) -> Result<Claim> {
    let ledger = load::namespace(cluster, &cluster.namespace, &[Kind::Claim], &[]).await?;
    let claim = load::find::<Claim>(&ledger, &Key::new(&cluster.namespace, name))?;
    if let Some(owner) = claim.owner.as_deref() {
        bail!(
            "gpuclaim/{name} is a template claim of {}, and cannot be resized. Change the workload's GPU count instead",
            reference(owner)
        );
    }
    Ok(claim.clone())
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let Claim { meta, count: before, .. } = own_claim(cluster, &args.claim).await?;
    let patch = json!({"spec": {"count": args.count}});
    let path = object_path(Kind::Claim, &cluster.namespace, &args.claim);
    let mut claim =
        cluster.write(&path, Write::MergePatch(&patch), args.dry_run_flag.dry_run).await?;
    if args.dry_run_flag.is_dry() {
        return args.output.print(&patch);
    }
    let say = |text: String| _ = (!args.output.is_structured()).then(|| output::line(text));
    say(format!("gpuclaim/{} count changed from {before} to {}", args.claim, args.count));
    if args.wait {
        claim = until_held(cluster, &meta.key, Instant::now() + args.timeout).await?;
        say(held(&claim));
    }
    if args.output.is_structured() { args.output.print(&super::tidied(claim)) } else { Ok(()) }
}
