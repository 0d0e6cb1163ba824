//! `list`.

use anyhow::Result;
use gpuclaim_api::conditions::{EXPIRING, RESOURCES_HELD, WAITING};
use gpuclaim_model::explain::reference;
use gpuclaim_model::objects::{Claim, ClaimSet, Kind};
use jiff::Timestamp;

use crate::cells;
use crate::cluster::Cluster;
use crate::flags::{Output, Scope};
use crate::output::{self, Table, Text};
use crate::text::{age, or_dash};

#[derive(clap::Args)]
pub struct Args {
    /// Only claim sets. Without this, JSON and YAML have only claims
    #[arg(long)]
    sets: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let namespace = args.scope.namespace(&cluster.namespace);
    if args.output.is_structured() {
        let kind = if args.sets { Kind::ClaimSet } else { Kind::Claim };
        let objects = cluster.list(kind, namespace, |json| serde_json::from_str(json)).await?;
        return args.output.print(&super::list_of(objects));
    }
    let sets = cluster.list(Kind::ClaimSet, namespace, |json| serde_json::from_str(json)).await;
    let sets: Vec<ClaimSet> = match sets {
        // A cluster or a role may be older than claim sets.
        Err(failure) if !args.sets && (failure.is_missing() || failure.is_forbidden()) => {
            Vec::new()
        }
        sets => sets?,
    };
    let claims: Vec<Claim> = match args.sets {
        true => Vec::new(),
        false => cluster.list(Kind::Claim, namespace, |json| serde_json::from_str(json)).await?,
    };
    if claims.is_empty() && sets.is_empty() {
        let place = if namespace.is_empty() { "any namespace" } else { namespace };
        output::aside(format!(
            "No {} in {place}.",
            if args.sets { "claim sets" } else { "claims" }
        ));
    }
    let (now, is_wide) = (cluster.now(), args.output.is_wide());
    let tables = [
        (!sets.is_empty()).then(|| of_sets(&sets, now, is_wide)),
        (!claims.is_empty()).then(|| of_claims(&claims, now, is_wide)),
    ];
    for (index, table) in tables.into_iter().flatten().enumerate() {
        output::lines((index > 0).then(Text::default));
        table.without(if namespace.is_empty() { &[] } else { &["NAMESPACE"] }).print();
    }
    Ok(())
}

fn of_sets(sets: &[ClaimSet], now: Timestamp, is_wide: bool) -> Table {
    let wide = ["AGE", "BOOKING", "TOPOLOGY", "EXPIRES", "MESSAGE"];
    let narrow = ["NAMESPACE", "SET", "CLASS", "UNITS", "HELD", "IN-USE", "WAITS-FOR"];
    let mut table = Table::new(narrow.into_iter().chain(wide));
    for set in sets {
        let (status, wait) = (&set.status, set.status.conditions.get(WAITING));
        table.row(cells![
            set.meta.namespace(),
            set.name(),
            &set.template.class,
            format!("{}x{}", set.replicas, set.template.count),
            format!("{}/{}", status.held, set.replicas),
            status.in_use,
            or_dash(wait.map(|wait| &wait.reason)),
            age(set.meta.created, now),
            if set.is_all_or_nothing { "AllOrNothing" } else { "Each" },
            or_dash(status.topology_value.as_ref()),
            or_dash(set.template.expires_at),
            or_dash(wait.map(|wait| &wait.message)),
        ]);
    }
    table.without(if is_wide { &[] } else { &wide })
}

fn of_claims(claims: &[Claim], now: Timestamp, is_wide: bool) -> Table {
    let wide = ["AGE", "FOR", "EXPIRES", "MESSAGE"];
    let narrow = [
        "NAMESPACE",
        "NAME",
        "CLASS",
        "UNITS",
        "PHASE",
        "NODE",
        "USED-BY",
        "IDLE",
        "LOAN",
        "WAITS-FOR",
    ];
    let mut table = Table::new(narrow.into_iter().chain(wide));
    for claim in claims {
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
            or_dash(loan(claim)),
            or_dash(wait.map(|wait| &wait.reason)),
            age(claim.meta.created, now),
            or_dash(claim.for_vm.as_ref().map(|vm| format!("vm/{vm}"))),
            or_dash(claim.expires_at),
            or_dash(
                wait.or(expiring)
                    .or(status.conditions.get(RESOURCES_HELD).filter(|it| !it.holds()))
                    .map(|it| &it.message)
            ),
        ]);
    }
    let has_loans = claims.iter().any(|claim| loan(claim).is_some());
    table.without(if is_wide { &[] } else { &wide }).without(if has_loans {
        &[]
    } else {
        &["LOAN"]
    })
}

fn loan(claim: &Claim) -> Option<String> {
    match (claim.status.lent, claim.status.borrowed) {
        (None, 0) => None,
        (None, borrowed) => Some(format!("{borrowed} borrowed")),
        (Some(0), _) => Some("on offer".into()),
        (Some(lent), _) => Some(format!("{lent} lent")),
    }
}
