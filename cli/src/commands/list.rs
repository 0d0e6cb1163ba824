//! `list`.

use anyhow::Result;
use gpuclaim_api::conditions::{EXPIRING, WAITING};
use gpuclaim_model::explain::reference;
use gpuclaim_model::objects::{Claim, Kind};

use crate::cells;
use crate::cluster::Cluster;
use crate::flags::{Output, Scope};
use crate::output::{self, Table};
use crate::text::{age, or_dash};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let namespace = args.scope.namespace(&cluster.namespace);
    if args.output.is_structured() {
        let claims =
            cluster.list(Kind::Claim, namespace, |json| serde_json::from_str(json)).await?;
        return args.output.print(&super::list_of(claims));
    }
    let claims: Vec<Claim> =
        cluster.list(Kind::Claim, namespace, |json| serde_json::from_str(json)).await?;
    if claims.is_empty() {
        let place = if namespace.is_empty() { "any namespace" } else { namespace };
        output::aside(format!("No claims in {place}."));
        return Ok(());
    }
    let wide = ["AGE", "FOR", "EXPIRES", "MESSAGE"];
    let narrow =
        ["NAMESPACE", "NAME", "CLASS", "UNITS", "PHASE", "NODE", "USED-BY", "IDLE", "WAITS-FOR"];
    let (mut table, now) = (Table::new(narrow.into_iter().chain(wide)), cluster.now());
    for claim in &claims {
        let (status, wait) = (&claim.status, claim.status.conditions.get(WAITING));
        let expiring = status.conditions.get(EXPIRING);
        let ending = match (claim.meta.is_deleting, expiring) {
            (true, _) => ",Releasing",
            (_, Some(_)) => ",Expiring",
            _ => "",
        };
        table.row(cells![
            claim.meta.namespace(),
            claim.name(),
            &claim.class,
            if claim.is_resizing() {
                format!("{}->{}", status.held, claim.count)
            } else {
                claim.units().to_string()
            },
            format!("{:?}{ending}", status.phase),
            or_dash(status.node.as_ref()),
            or_dash(claim.consumer().map(reference)),
            or_dash(status.idle_since.map(|since| age(since, now))),
            or_dash(wait.map(|wait| &wait.reason)),
            age(claim.meta.created, now),
            or_dash(claim.for_vm.as_ref().map(|vm| format!("vm/{vm}"))),
            or_dash(claim.expires_at),
            or_dash(wait.or(expiring).map(|it| &it.message)),
        ]);
    }
    let table = table.without(if args.output.is_wide() { &[] } else { &wide });
    table.without(if namespace.is_empty() { &[] } else { &["NAMESPACE"] }).print();
    Ok(())
}
