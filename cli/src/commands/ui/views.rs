//! The page's questions, and their answers. `page/types.d.ts` has the same shapes.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Result, anyhow, ensure};
use gpuclaim_api::conditions::WAITING;
use gpuclaim_model::explain::{ClassUsage, NodeUsage};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, Key};
use gpuclaim_model::usage::{Month, Row};
use serde::Deserialize;
use serde_json::{Value, json};

use super::claims;
use super::source::Source;
use crate::commands::queue;
use crate::flags::object_name;
use crate::usage::{By, Records, Sums};

/// Of each class's queue, and of the tables of usage.
const MOST_ROWS: usize = 100;

#[derive(Deserialize)]
pub(super) struct Question {
    view: View,
    /// Empty for all that the user may see.
    #[serde(default)]
    pub namespace: String,
    /// Only the claims on this node.
    #[serde(default)]
    pub node: String,
    /// Only the claims and sets with this in their `namespace/name`.
    #[serde(default)]
    pub search: String,
    #[serde(default)]
    class: String,
    /// Empty for this one.
    #[serde(default)]
    month: String,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum View {
    Session,
    Fleet,
    Idle,
    Claims,
    Queue,
    Budgets,
    Usage,
    Csv,
}

pub(super) enum Answer {
    Json(String),
    Csv { name: String, text: String },
}

pub(super) async fn answer(source: &mut Source<'_>, question: &Question) -> Result<Answer> {
    source.refresh().await?;
    let json = match question.view {
        View::Session => session(source),
        View::Fleet => {
            ensure!(source.is_whole(), "the fleet takes the right to read the whole cluster");
            let ledger = source.ledger();
            ledger.usage().iter().map(|class| fleet(ledger, class)).collect()
        }
        View::Claims => claims::view(source, question),
        View::Queue => queues(source),
        View::Budgets => match source.budgets().containing("") {
            Ok(budgets) => json!({"budgets": budgets}),
            Err(problem) => json!({"budgets": [], "problem": problem}),
        },
        View::Idle | View::Usage | View::Csv => return usage(source, question).await,
    };
    Ok(Answer::Json(json.to_string()))
}

fn session(source: &Source<'_>) -> Value {
    let (cluster, claims) = (source.cluster, source.ledger().all::<Claim>());
    json!({
        "isAdmin": source.is_whole(),
        "server": cluster.server,
        "namespace": cluster.namespace,
        "flags": cluster.flags,
        "now": cluster.now(),
        "tenants": BTreeSet::from_iter(claims.map(|it| it.meta.namespace())),
    })
}

fn fleet(ledger: &Ledger, ClassUsage { class, units, waiting, nodes, .. }: &ClassUsage) -> Value {
    let node = |usage: &NodeUsage| {
        let stretches = ledger.stretches(class, usage).into_iter();
        let stretches =
            stretches.map(|it| json!([it.state, it.units, it.claim.map(Key::to_string)]));
        json!({"name": usage.node, "note": usage.note, "stretches": Value::from_iter(stretches)})
    };
    json!({"class": class, "free": units.free, "waiting": waiting, "nodes": Value::from_iter(nodes.iter().map(node))})
}

/// A tenant gets its own orders only, each with its place among all.
fn queues(source: &Source<'_>) -> Value {
    let ledger = source.ledger();
    let mut rows =
        if source.is_whole() { queue::worked_out(ledger) } else { queue::published(ledger) };
    rows.retain(|row| row.claim.is_some());
    let entry = |row: &queue::Row| {
        let claim = row
            .namespace
            .clone()
            .zip(row.claim.clone())
            .and_then(|(namespace, name)| ledger.get::<Claim>(&Key::new(namespace, name)));
        let mut entry = json!(row);
        entry["message"] =
            json!(claim.and_then(|it| it.status.conditions.get(WAITING)).map(|it| &it.message));
        // A Lost claim keeps the rank of its first order, but has waited only since it was lost.
        entry["since"] = json!(claim.and_then(Claim::ordered_at));
        entry
    };
    let classes = rows.chunk_by(|a, b| a.class == b.class);
    classes.map(|rows| Value::from_iter(rows.iter().take(MOST_ROWS).map(entry))).collect()
}

async fn usage(source: &Source<'_>, question: &Question) -> Result<Answer> {
    let cluster = source.cluster;
    let namespace = match &*question.namespace {
        _ if !source.is_whole() => cluster.namespace.clone(),
        "" => String::new(),
        name => {
            object_name(name).map_err(|problem| anyhow!("the namespace is no name: {problem}"))?
        }
    };
    let month = match &*question.month {
        "" => Month::at(cluster.now()),
        text => text.parse().map_err(anyhow::Error::msg)?,
    };
    let records = match (Records::read(cluster, &namespace, month.into()).await, question.view) {
        (Err(error), View::Usage | View::Idle) => {
            return Ok(Answer::Json(json!({"problem": format!("{error:#}")}).to_string()));
        }
        (records, _) => records?,
    };
    let most = |mut sums: Sums, of: fn(&Row) -> u64| {
        sums.rows.retain(|row| of(row) > 0);
        sums.rows.sort_by_key(|row| Reverse(of(row)));
        let count = sums.rows.len();
        sums.rows.truncate(MOST_ROWS);
        json!({"rows": sums, "count": count})
    };
    let json = match question.view {
        View::Csv => {
            let text = records
                .sums(cluster, &[By::Day, By::Namespace, By::Class, By::Claim, By::Workload])
                .csv()?;
            return Ok(Answer::Csv { name: format!("gpu-usage-{month}.csv"), text });
        }
        View::Idle => {
            let by: &[_] = if question.class.is_empty() {
                &[By::Namespace]
            } else {
                &[By::Namespace, By::Class]
            };
            let mut sums = records.sums(cluster, by);
            sums.rows.retain(|row| row.keys.get(1).is_none_or(|class| *class == *question.class));
            most(sums, |Row { seconds: it, .. }| {
                it.held.saturating_sub(it.in_use).saturating_sub(it.lent)
            })
        }
        _ => {
            let days = records.sums(cluster, &[By::Day]);
            let who = if namespace.is_empty() {
                [By::Namespace, By::Class]
            } else {
                [By::Claim, By::Class]
            };
            let tenants = Vec::from_iter(
                records.sums(cluster, &[By::Namespace]).rows.into_iter().flat_map(|row| row.keys),
            );
            json!({"month": month.to_string(), "tenants": tenants, "warnings": days.warnings, "days": days, "top": most(records.sums(cluster, &who), |row| row.seconds.held)})
        }
    };
    Ok(Answer::Json(json.to_string()))
}
