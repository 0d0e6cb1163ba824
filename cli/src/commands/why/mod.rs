//! `why`.

mod refusal;
mod workload;

use anyhow::Result;
use console::Style;
use gpuclaim_api::Queue;
use gpuclaim_model::explain::{Asked, Why};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Key, Kind};
use jiff::Timestamp;

use self::workload::Workload;
use crate::cluster::Cluster;
use crate::flags::{Output, Target, split_operand, target};
use crate::output::{self, Table, Text, wrapped};
use crate::text::{age, or_dash, some_of};
use crate::{cells, load};

#[derive(clap::Args)]
pub struct Args {
    /// A claim's name, set/NAME, vm/NAME, pod/NAME, deploy/NAME, sts/NAME or job/NAME
    #[arg(value_name = "NAME", value_parser = subject)]
    target: Subject,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone)]
enum Subject {
    Object(Target),
    Workload(Workload),
}

fn subject(text: &str) -> Result<Subject, &'static str> {
    let (kind, name) = split_operand(text);
    let workload = Workload::new(&kind, name).map(Subject::Workload);
    (workload.or_else(|| target(text).ok().map(Subject::Object)))
        .ok_or("write a claim's name, set/NAME, vm/NAME, pod/NAME, deploy/NAME, sts/NAME or job/NAME, with the name in lower case")
}

pub async fn run(cluster: &Cluster, Args { target, output: form }: Args) -> Result<()> {
    let (title, why) = match target {
        Subject::Object(mut it) => {
            let key = Key::new(&cluster.namespace, &it.name);
            let ledger = surroundings(cluster, it.kind).await?;
            it.kind = it.kind_in(&ledger, &key);
            (it.to_string(), of_object(cluster, ledger, it.kind, &key).await?)
        }
        Subject::Workload(it) => (it.to_string(), it.why(cluster).await?),
    };
    if form.is_structured() {
        return form.print(&why);
    }
    output::lines(render(&title, &why, form.is_wide(), cluster.now(), output::size().1));
    Ok(())
}

/// What the user may read of the namespace that bears on an object of this kind.
async fn surroundings(cluster: &Cluster, kind: Kind) -> Result<Ledger> {
    let needed = if kind == Kind::Vm { vec![Kind::Claim, Kind::Vmi] } else { vec![kind] };
    let mut helpful = vec![Kind::Claim, Kind::ClaimSet, Kind::Pod, Kind::Vmi, Kind::Vm];
    helpful.retain(|kind| !needed.contains(kind));
    Ok(load::namespace(cluster, &cluster.namespace, &needed, &helpful).await?)
}

async fn of_object(cluster: &Cluster, mut ledger: Ledger, kind: Kind, key: &Key) -> Result<Why> {
    let ask = |budgets: &[_]| ledger.why(kind, key, budgets, cluster.now());
    let mut why = ask(&[]).ok_or_else(|| load::missing(&ledger, kind, key))?;
    if !why.asked.is_empty() {
        let fuller = match load::cluster(cluster, Kind::ALL).await {
            Ok(engine) => {
                let budgets = engine.ledger().budget_book().unwrap_or_default();
                engine.ledger().why(kind, key, &budgets.containing(&key.namespace), cluster.now())
            }
            Err(failure) if failure.is_forbidden() => {
                ask(&load::published_budgets(cluster).await.unwrap_or_else(|error| {
                    output::aside(format!("Warning: budgets are left out: {error:#}"));
                    Vec::new()
                }))
            }
            Err(failure) => return Err(failure.into()),
        };
        why = fuller.unwrap_or(why);
    }
    if kind == Kind::Vm {
        refusal::add_to(&mut why, cluster, &mut ledger, key).await?;
    }
    Ok(why)
}

fn render(title: &str, why: &Why, is_wide: bool, now: Timestamp, width: usize) -> Vec<Text> {
    let mut lines = wrapped("", format!("{title} {}.", why.state), width);
    let mut section = |more: Vec<Text>| lines.extend([Text::default()].into_iter().chain(more));
    for cause in &why.causes {
        let since = cause.since.map(|since| format!(", for {}", age(since, now)));
        let title = Text::from(&cause.reason).styled(Style::new().yellow().bold());
        let title = title.then(since.unwrap_or_default()).then(":");
        section(
            [
                vec![title],
                wrapped("  ", format!("{}.", cause.message.trim_end_matches('.')), width),
            ]
            .concat(),
        );
    }
    for note in &why.notes {
        section(wrapped("", format!("{note}."), width));
    }
    if why.waits && why.causes.is_empty() {
        section(wrapped(
            "",
            "The controller has given no reason yet. If that lasts, look for the event WriteRefused with `kubectl describe`. If there is none, the controller is down, and `kubectl gpu doctor` tells an administrator why.",
            width,
        ));
    }
    if !why.asked.is_empty() {
        let mut table =
            Table::new(["CLASS", "ASKED", "HELD", "FREE", "MOST-ON-ONE-NODE", "IN-QUEUE"]);
        for it in &why.asked {
            table.row(cells![
                &it.class,
                it.units,
                it.held,
                or_dash(it.free),
                or_dash(it.max_free_per_node),
                place(it)
            ]);
        }
        section(table.lines());
    }
    if !why.budgets.is_empty() {
        let mut table = Table::new(["BUDGET", "OF", "LIMIT", "USED", "ASKED", ""]);
        for need in &why.budgets {
            let verdict = match need.over {
                0 => Text::from("fits"),
                over => Text::from(format!("{over} over")).styled(Style::new().red()),
            };
            table.row(cells![&need.budget, &need.key, need.limit, need.used, need.asked, verdict]);
        }
        section(table.lines());
    }
    if !why.nodes.is_empty() {
        let longest = why.nodes.iter().map(|group| group.verdict.len()).max().unwrap_or(0);
        let room = if is_wide { usize::MAX } else { width.saturating_sub(longest.max(7) + 9) };
        let mut table = Table::new(["NODES", "VERDICT", "NAMES"]);
        for group in &why.nodes {
            let style = if group.fits { Style::new().green() } else { Style::new() };
            let verdict = Text::from(&group.verdict).styled(style);
            table.row(cells![group.nodes.len(), verdict, some_of(&group.nodes, room)]);
        }
        section(table.lines());
    }
    lines
}

fn place(asked: &Asked) -> String {
    let (length, shown) = (asked.queue_length, Queue::MOST_ENTRIES);
    match asked.place {
        Some(place) => format!("{place} of {length}"),
        None if length > shown && asked.held < asked.units => format!(">{shown} of {length}"),
        None => "-".into(),
    }
}
