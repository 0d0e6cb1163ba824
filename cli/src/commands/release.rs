//! `release`.

use anyhow::{Result, bail, ensure};
use gpuclaim_model::explain::reference;
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, ClaimSet, Kind, Vm};
use serde_json::json;

use crate::cluster::{Cluster, Write, again_on_conflict, object_path};
use crate::flags::{DryRun, DryRunFlag, Target, reservation};
use crate::reservation::Reservation;
use crate::text::some_of;
use crate::{load, output};

#[derive(clap::Args)]
pub struct Args {
    /// The claims to delete, or claim sets as set/NAME
    #[arg(value_name = "NAME", required = true, value_parser = reservation)]
    reservations: Vec<Target>,
    /// Do not ask, even if a VM or pod needs the claim
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let helpful = [Kind::Vm, Kind::ClaimSet];
    let ledger = load::namespace(cluster, &cluster.namespace, &[Kind::Claim], &helpful).await?;
    let mut all = Vec::new();
    for target in &args.reservations {
        let found = Reservation::find(&ledger, &cluster.namespace, target)?;
        let consequence = match &found {
            Reservation::Claim(claim) if let Some(owner) = claim.owner.as_deref() => {
                bail!("{found} lives as long as {}. Stop that instead", reference(owner))
            }
            _ if found.spec().is_of_gang() => {
                bail!("{found} lives as long as its gang. Stop that instead")
            }
            Reservation::Claim(claim) if let Some(it) = &claim.membership => bail!(
                "{found} is a member of a claim set, which would order it anew. Run `kubectl gpu resize set/{} --replicas N` instead",
                it.set.name
            ),
            Reservation::Claim(claim) => consequence(&ledger, claim),
            Reservation::Set(set) => consequence_for_set(&ledger, set),
        };
        all.push((found, consequence));
    }
    let consequences: Vec<_> = all.iter().filter_map(|(_, it)| it.as_ref()).collect();
    consequences.iter().for_each(output::aside);
    if !consequences.is_empty() && !args.yes && !args.dry_run_flag.is_dry() {
        output::confirm("Release?")?;
    }
    for (found, consequence) in all {
        let dry_run = args.dry_run_flag.dry_run;
        match &found {
            Reservation::Claim(claim) => {
                delete(cluster, claim, args.yes || consequence.is_some(), dry_run).await?
            }
            Reservation::Set(set) => {
                let preconditions = json!({"uid": set.meta.uid});
                cluster.write(&found.path(), Write::Delete(&preconditions), dry_run).await?;
            }
        }
        let dry = if args.dry_run_flag.is_dry() { " (dry run)" } else { "" };
        output::line(match found.spec().status.attached.as_deref().map(reference) {
            Some(user) => format!("{found} is released when {user} stops{dry}"),
            None => format!("{found} released{dry}"),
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

fn consequence_for_set(ledger: &Ledger, set: &ClaimSet) -> Option<String> {
    let name = set.name();
    let users: Vec<_> = ledger.members(set).filter_map(Claim::consumer).map(reference).collect();
    if !users.is_empty() {
        let users = some_of(&users, 120);
        return Some(format!(
            "gpuclaimset/{name} is in use by {users}. Each keeps its GPUs only until it stops."
        ));
    }
    let on_set = ledger.all::<Vm>().find(|vm| vm.claim_set.as_ref() == Some(name));
    let vm = on_set.or_else(|| ledger.members(set).find_map(|member| ledger.owning_vm(member)))?;
    Some(format!(
        "gpuclaimset/{name} is kept for vm/{}, which cannot start without it.",
        vm.meta.name()
    ))
}
