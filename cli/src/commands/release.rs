//! `release`.

use anyhow::{Result, bail, ensure};
use gpuclaim_model::explain::reference;
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, Key, Kind, Vm};
use serde_json::json;

use crate::cluster::{Cluster, Write, again_on_conflict, object_path};
use crate::flags::{DryRun, DryRunFlag, claim_name};
use crate::{load, output};

#[derive(clap::Args)]
pub struct Args {
    /// The claims to delete
    #[arg(value_name = "NAME", required = true, value_parser = claim_name)]
    claims: Vec<String>,
    /// Do not ask, even if a VM or pod needs the claim
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let ledger = load::namespace(cluster, &cluster.namespace, &[Kind::Claim], &[Kind::Vm]).await?;
    let mut claims = Vec::new();
    for name in &args.claims {
        let claim = load::find::<Claim>(&ledger, &Key::new(&cluster.namespace, name))?;
        if let Some(owner) = claim.owner.as_deref() {
            bail!("gpuclaim/{name} lives as long as {}. Stop that instead", reference(owner));
        }
        claims.push((claim, consequence(&ledger, claim)));
    }
    let consequences: Vec<_> = claims.iter().filter_map(|(_, it)| it.as_ref()).collect();
    consequences.iter().for_each(output::aside);
    if !consequences.is_empty() && !args.yes && !args.dry_run_flag.is_dry() {
        output::confirm("Release?")?;
    }
    for (claim, consequence) in claims {
        let name = claim.name();
        delete(cluster, claim, args.yes || consequence.is_some(), args.dry_run_flag.dry_run)
            .await?;
        let dry = if args.dry_run_flag.is_dry() { " (dry run)" } else { "" };
        output::line(match claim.status.attached.as_deref().map(reference) {
            Some(user) => format!("gpuclaim/{name} is released when {user} stops{dry}"),
            None => format!("gpuclaim/{name} released{dry}"),
        });
    }
    Ok(())
}

/// Unless that is agreed, a claim that has come into use since it was read stays.
async fn delete(cluster: &Cluster, seen: &Claim, may_be_used: bool, dry_run: DryRun) -> Result<()> {
    let path = object_path(Kind::Claim, &cluster.namespace, seen.name());
    again_on_conflict(async || {
        let Some(claim) = cluster.get::<Claim>(&path).await? else { return Ok(()) };
        ensure!(
            claim.meta.uid == seen.meta.uid && (may_be_used || claim.status.attached.is_none()),
            "gpuclaim/{} has just been put to use or replaced, and is left alone",
            seen.name()
        );
        let preconditions = json!({"resourceVersion": claim.meta.version});
        Ok(cluster.write(&path, Write::Delete(&preconditions), dry_run).await.map(drop)?)
    })
    .await
}

fn consequence(ledger: &Ledger, claim: &Claim) -> Option<String> {
    let name = claim.name();
    if let Some(user) = claim.status.attached.as_deref().map(reference) {
        return Some(format!(
            "gpuclaim/{name} is in use by {user}, which keeps its GPUs only until it stops."
        ));
    }
    let vm: &Vm = ledger.owning_vm(claim)?;
    let outcome = if claim.for_vm.is_some() { "may find no GPU free" } else { "cannot start" };
    Some(format!("gpuclaim/{name} is kept for vm/{}, which {outcome} without it.", vm.meta.name()))
}
