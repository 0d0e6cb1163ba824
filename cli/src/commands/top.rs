//! `top`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use console::Style;
use futures::StreamExt;
use gpuclaim_model::explain::{ClassUsage, NodeUsage, SetUsage, Units};
use gpuclaim_model::ledger::{Ledger, Source};
use gpuclaim_model::objects::{Class, Key, Kind};
use gpuclaim_service::{Readiness, feed};

use crate::cluster::Cluster;
use crate::flags::Output;
use crate::output::{self, Table, Text};
use crate::text::{counted, some_of};
use crate::{cells, load};

const KINDS: &[Kind] = &[
    Kind::Class,
    Kind::Node,
    Kind::Inventory,
    Kind::Claim,
    Kind::ClaimSet,
    Kind::Pod,
    Kind::Slice,
    Kind::ResourceClaim,
];
/// With more nodes in a class, those that look alike share a row.
const MOST_ROWS: usize = 16;
const MOST_SETS: usize = 5;
const MOST_CELLS: u64 = 16;
const REDRAW: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Only these classes
    #[arg(value_name = "CLASS")]
    classes: Vec<String>,
    /// Draw again whenever something changes
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let mut engine = load::cluster(cluster, KINDS).await?;
    for name in &args.classes {
        load::find::<Class>(engine.ledger(), &Key::cluster(name))?;
    }
    let mut shown = None;
    args.show(engine.ledger(), &mut shown)?;
    if !args.watch {
        return Ok(());
    }
    let mut changes = feed::changes(&cluster.client, KINDS, Readiness::default().check("top"));
    let mut redraw = tokio::time::interval(REDRAW);
    redraw.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while !output::is_closed() {
        tokio::select! {
            Some(batch) = changes.next() => {
                batch.into_iter().for_each(|change| engine.observe(change, cluster.now()));
            }
            _ = redraw.tick() => args.show(engine.ledger(), &mut shown)?,
        }
    }
    Ok(())
}

impl Args {
    /// Prints nothing if it would be as last time.
    fn show(
        &self,
        ledger: &Ledger,
        shown: &mut Option<(Vec<ClassUsage>, Vec<Text>)>,
    ) -> Result<()> {
        let mut usage = ledger.usage();
        usage.retain(|it| self.classes.is_empty() || self.classes.iter().any(|c| *c == it.class));
        let mut lines = render(&usage, self.output.is_wide());
        let has_dra = ledger.all::<Class>().any(Class::is_dra);
        if KINDS.iter().any(|kind| {
            *kind != Kind::ClaimSet
                && (!kind.is_dra() || has_dra)
                && ledger.source(*kind) != Source::Listed
        }) {
            let stale = Text::from("The watch is broken, so this may be out of date.");
            lines.insert(0, stale.styled(Style::new().red().bold()));
        }
        let is_screen = self.watch && output::is_terminal();
        if is_screen {
            lines = fitted(lines, output::size());
        }
        let before = shown.take();
        if self.output.is_structured() {
            if before.as_ref().is_none_or(|(old, _)| *old != usage) {
                if before.is_some() && self.output.output == Some(crate::flags::Format::Yaml) {
                    output::line("---");
                }
                self.output.print(&usage)?;
            }
        } else if before.as_ref().is_none_or(|(_, old)| *old != lines) {
            if is_screen {
                output::screen(&lines);
            } else {
                output::lines(before.map(|_| Text::default()).into_iter().chain(lines.clone()));
            }
        }
        *shown = Some((usage, lines));
        Ok(())
    }
}

fn fitted(mut lines: Vec<Text>, (rows, columns): (usize, usize)) -> Vec<Text> {
    let room = rows.max(4) - 1;
    if lines.len() > room {
        let hidden = lines.drain(room - 1..).count();
        lines.push(format!("{hidden} more lines: name a class, or leave out --watch").into());
    }
    lines.into_iter().map(|line| line.cut(columns)).collect()
}

/// Each state's name, mark, colour and count.
fn states(units: Units) -> [(&'static str, &'static str, Style, u64); 6] {
    [
        ("in use", "#", Style::new().blue(), units.in_use),
        ("held idle", "o", Style::new().yellow(), units.idle),
        ("lent", "+", Style::new().cyan(), units.lent),
        ("free", ".", Style::new().green(), units.free),
        ("lost", "x", Style::new().red(), units.lost),
        ("closed", "-", Style::new().dim(), units.closed),
    ]
}

/// One mark for each unit. A larger node is scaled down, and keeps a mark for each state that it has.
fn map(units: Units) -> Text {
    let total = states(units).iter().map(|state| u128::from(state.3)).sum::<u128>();
    states(units).into_iter().fold(Text::default(), |map, (_, mark, style, count)| {
        let scaled = u128::from(count) * u128::from(MOST_CELLS) / total.max(MOST_CELLS.into());
        let marks = usize::try_from(scaled).unwrap_or(0).max((count > 0).into());
        map.then(Text::from(mark.repeat(marks)).styled(style))
    })
}

fn render(usage: &[ClassUsage], is_wide: bool) -> Vec<Text> {
    if usage.is_empty() {
        return vec!["There is no GPUClass. `kubectl gpu discover` proposes some.".into()];
    }
    let key = |legend: Text, (name, mark, style, _): (&str, &str, Style, u64)| {
        let gap = if legend.width() == 0 { "" } else { "   " };
        legend.then(gap).then(Text::from(mark).styled(style)).then(format!(" {name}"))
    };
    let has_loans = usage.iter().any(|class| class.units.lent > 0);
    let shown =
        states(Units::default()).into_iter().filter(|(name, ..)| has_loans || *name != "lent");
    let mut lines = vec![shown.fold(Text::default(), key)];
    for class in usage {
        let counts = states(class.units).map(|(name, _, _, count)| (name, count));
        let counts = counts.into_iter().chain([("wanted", class.waiting)]);
        let counts: Vec<_> = (counts.filter(|(name, count)| *count > 0 || *name == "free"))
            .map(|(name, count)| format!("{count} {}", name.trim_start_matches("held ")))
            .collect();
        let title = Text::from(&class.class).styled(Style::new().bold());
        let summary = format!(", {}: {}", counted(class.nodes.len(), "node"), counts.join(", "));
        lines.extend([Text::default(), title.then(summary)]);
        if !class.nodes.is_empty() {
            lines.extend(table(&class.nodes, is_wide).lines());
        }
        lines.extend(set_lines(&class.claim_sets, is_wide));
    }
    lines
}

/// Those that lack members first.
fn set_lines(sets: &[SetUsage], is_wide: bool) -> Vec<Text> {
    let mut sets: Vec<_> = sets.iter().collect();
    sets.sort_by_key(|set| (set.lost == 0, set.held >= set.replicas));
    let hidden = if is_wide { 0 } else { sets.len().saturating_sub(MOST_SETS) };
    let mut table = Table::new(["SET", "UNITS", "HELD", "IN-USE", "LOST"]);
    for set in &sets[..sets.len() - hidden] {
        let (name, units) =
            (format!("{}/{}", set.namespace, set.name), format!("{}x{}", set.replicas, set.units));
        table.row(cells![
            name,
            units,
            format!("{}/{}", set.held, set.replicas),
            set.in_use,
            set.lost
        ]);
    }
    let more = (hidden > 0).then(|| Text::from(format!("{hidden} more: pass -o wide")));
    if sets.is_empty() {
        Vec::new()
    } else {
        [Text::default()].into_iter().chain(table.lines()).chain(more).collect()
    }
}

fn table(nodes: &[NodeUsage], is_wide: bool) -> Table {
    let mut rows: Vec<Vec<&NodeUsage>> = nodes.iter().map(|node| vec![node]).collect();
    if !is_wide && nodes.len() > MOST_ROWS {
        // Trouble first, then the most room.
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for node in nodes {
            let rank = (node.units.lost == 0, node.note.is_none(), Reverse(node.units.free));
            alike.entry((rank, node.units, &node.note)).or_default().push(node);
        }
        rows = alike.into_values().collect();
    }
    let mut table =
        Table::new(["NODE", "UNITS", "USED", "IDLE", "LENT", "FREE", "LOST", "NOTE", "CLAIMS"]);
    for row in rows {
        let names: Vec<_> = row.iter().map(|node| &node.node).collect();
        let (node, units) = (row[0], row[0].units);
        table.row(cells![
            some_of(&names, 0),
            map(units),
            units.in_use,
            units.idle,
            units.lent,
            units.free,
            units.lost,
            node.note.as_deref().unwrap_or_default(),
            node.claims.join(","),
        ]);
    }
    let has_loans = nodes.iter().any(|node| node.units.lent > 0);
    table.without(if is_wide { &[] } else { &["CLAIMS"] }).without(if has_loans {
        &[]
    } else {
        &["LENT"]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_node_is_scaled_and_hides_no_state() {
        let drawn =
            |in_use, idle, free| map(Units { in_use, idle, free, ..Units::default() }).plain();
        assert_eq!(drawn(2, 1, 1), "##o.");
        assert_eq!(drawn(1, 499, 500), "#ooooooo........");
        assert_eq!(drawn(u64::MAX, 0, u64::MAX), "########........");
    }

    #[test]
    fn five_hundred_nodes_fit_a_screen_with_trouble_first() {
        let node = |index: u64| NodeUsage {
            node: format!("gpu-{index:03}").into(),
            units: Units { in_use: index % 9, free: 8 - index % 9, ..Units::default() },
            note: (index == 499).then(|| "serves only 3".into()),
            claims: Vec::new(),
        };
        let nodes = (0..500).map(node).collect();
        let usage = [ClassUsage {
            class: "l40s".into(),
            units: Units::default(),
            waiting: 0,
            nodes,
            claim_sets: Vec::new(),
        }];
        let lines: Vec<_> = render(&usage, false).iter().map(Text::plain).collect();
        assert_eq!(lines.len(), 14);
        assert_eq!(lines[4], "gpu-499      ####....  4     0     4     0     serves only 3");
        assert_eq!(lines[5], "gpu-000 +55  ........  0     0     8     0");

        let screen = fitted(render(&usage, true), (24, 40));
        assert_eq!(screen.len(), 23);
        assert!(screen.iter().all(|line| line.width() <= 40));
        assert!(screen[22].plain().starts_with("482 more lines"));
    }
}
