//! `queue`. An administrator's is worked out from the cluster. A tenant's is the one in the class's status.

use std::collections::BTreeMap;

use anyhow::Result;
use gpuclaim_api::QueueEntry;
use gpuclaim_api::conditions::WAITING;
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, Class, Key, Kind, Name};
use jiff::Timestamp;
use serde::Serialize;

use crate::cluster::Cluster;
use crate::flags::Output;
use crate::output::{self, Table};
use crate::text::{age, or_dash};
use crate::{cells, load};

#[derive(clap::Args)]
pub struct Args {
    /// Only this class
    #[arg(value_name = "CLASS")]
    class: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    pub class: Name,
    /// From 1.
    place: usize,
    queue_length: usize,
    /// These three are `None` for another tenant's order.
    pub namespace: Option<Name>,
    pub claim: Option<Name>,
    reason: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim_set: Option<Name>,
    units: u32,
    priority: i32,
    lost: bool,
    since: Option<Timestamp>,
}

impl Row {
    fn is_of_same_set(&self, other: &Self) -> bool {
        self.claim_set.is_some()
            && (&self.namespace, &self.claim_set, self.units, self.lost)
                == (&other.namespace, &other.claim_set, other.units, other.lost)
    }
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let own = load::namespace(cluster, &cluster.namespace, &[], &[Kind::Claim]).await?;
    if let Some(class) = &args.class {
        load::find::<Class>(&own, &Key::cluster(class))?;
    }
    let mut rows = match load::cluster(cluster, Kind::ALL).await {
        Ok(engine) => worked_out(engine.ledger()),
        Err(failure) if failure.is_forbidden() => published(&own),
        Err(failure) => return Err(failure.into()),
    };
    rows.retain(|row| args.class.as_ref().is_none_or(|class| row.class == *class.as_str()));
    if args.output.is_structured() {
        return args.output.print(&rows);
    }
    if rows.is_empty() {
        output::aside("Nobody waits.");
        return Ok(());
    }
    let mut table =
        Table::new(["CLASS", "PLACE", "CLAIM", "UNITS", "PRIORITY", "WAITED", "REASON"]);
    for alike in rows.chunk_by(Row::is_of_same_set) {
        let (row, members) = (&alike[0], alike.len());
        let (place, name, units) = match row.claim_set.as_ref().filter(|_| members > 1) {
            Some(set) => (
                format!("{}-{}", row.place, row.place + members - 1),
                Some(format!("set/{set}")),
                format!("{members}x{}", row.units),
            ),
            None => {
                (row.place.to_string(), row.claim.clone().map(String::from), row.units.to_string())
            }
        };
        let claim =
            row.namespace.clone().zip(name).map(|(namespace, name)| Key::new(namespace, name));
        table.row(cells![
            &row.class,
            format!("{place} of {}", row.queue_length),
            claim.map_or_else(|| "(another's)".into(), |key| key.to_string()),
            units,
            if row.lost { "Lost".into() } else { row.priority.to_string() },
            or_dash(row.since.map(|since| age(since, cluster.now()))),
            or_dash(row.reason.as_ref()),
        ]);
    }
    table.print();
    Ok(())
}

pub(super) fn worked_out(ledger: &Ledger) -> Vec<Row> {
    let mut rows = Vec::new();
    for (class, waiters) in ledger.queues() {
        let places = waiters.iter().zip(1..);
        rows.extend(
            places.map(|(it, place)| row(class, place, waiters.len(), &it.entry, Some(it.claim))),
        );
    }
    rows
}

pub(super) fn published(ledger: &Ledger) -> Vec<Row> {
    let own: BTreeMap<_, _> = ledger.all::<Claim>().map(|it| (it.meta.uid.as_str(), it)).collect();
    let mut rows = Vec::new();
    for (class, queue) in
        ledger.all::<Class>().filter_map(|it| Some((it.name(), it.queue.as_ref()?)))
    {
        let places = queue.head.iter().zip(1..);
        rows.extend(places.map(|(it, place)| {
            row(class, place, queue.length as usize, it, own.get(&*it.uid).copied())
        }));
    }
    rows
}

fn row(
    class: &Name,
    place: usize,
    queue_length: usize,
    entry: &QueueEntry,
    claim: Option<&Claim>,
) -> Row {
    Row {
        class: class.clone(),
        place,
        queue_length,
        namespace: claim.map(|claim| claim.meta.namespace().clone()),
        claim: claim.map(|claim| claim.name().clone()),
        reason: claim
            .and_then(|claim| claim.status.conditions.get(WAITING))
            .map(|it| it.reason.clone()),
        claim_set: claim.and_then(|claim| Some(claim.membership.as_ref()?.set.name.clone())),
        units: entry.units,
        priority: entry.priority,
        lost: entry.lost,
        since: entry.since.as_ref().map(|time| time.0),
    }
}
