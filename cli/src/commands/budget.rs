//! `budget`.

use anyhow::Result;
use console::Style;
use gpuclaim_model::explain::{BudgetKind, BudgetView};
use gpuclaim_model::objects::Kind;

use crate::cluster::Cluster;
use crate::flags::{Output, Scope};
use crate::output::{self, Table, Text};
use crate::{cells, load};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let budgets = if args.scope.all_namespaces {
        let engine = load::cluster(cluster, Kind::ALL).await?;
        engine.ledger().budget_book().unwrap_or_default().all()
    } else {
        load::published_budgets(cluster).await?
    };
    if args.output.is_structured() {
        return args.output.print(&budgets);
    }
    if budgets.is_empty() {
        output::aside(match args.scope.namespace(&cluster.namespace) {
            "" => "No budget limits GPUs.".into(),
            namespace => format!("gpuclaim has published no budget for namespace {namespace}."),
        });
        return Ok(());
    }
    tree(&budgets).print();
    for (budget, fault) in budgets.iter().filter_map(|it| Some((it.title(), it.fault.as_ref()?))) {
        output::line("");
        output::paragraph(format!(
            "{budget} {fault}. Orders under it wait until that is corrected."
        ));
    }
    Ok(())
}

fn tree(budgets: &[BudgetView]) -> Table {
    let mut table = Table::new(["BUDGET", "OF", "LIMIT", "USED", "LEFT"]);
    for root in budgets.iter().filter(|budget| budget.parent.is_none()) {
        branch(&mut table, budgets, root, "", "");
    }
    table
}

/// `lead` goes before the budget's title, and `trunk` before all that follows it.
fn branch(table: &mut Table, all: &[BudgetView], budget: &BudgetView, lead: &str, trunk: &str) {
    // A tenant can edit its notice, so a name may be there twice and be its own parent.
    let is_child = |it: &&BudgetView| {
        budget.kind == BudgetKind::Tenant
            && it.parent.as_ref() == Some(&budget.name)
            && (it.name.len() > budget.name.len()
                || budget.parent.is_none() && it.name != budget.name)
    };
    let children: Vec<_> = all.iter().filter(is_child).collect();
    let mut title = Some(format!("{lead}{}", budget.title()));
    let below = format!("{trunk}{}", if children.is_empty() { "" } else { "│" });
    for (key, allowance) in &budget.limits {
        let style = if allowance.left() == 0 { Style::new().red() } else { Style::new() };
        let left = Text::from(allowance.left()).styled(style);
        let first = title.take().unwrap_or_else(|| below.clone());
        table.row(cells![first, key, allowance.limit, allowance.used, left]);
    }
    title.into_iter().for_each(|title| table.row(cells![title]));
    for (index, child) in children.iter().enumerate() {
        let (fork, stem) =
            if index + 1 == children.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        branch(table, all, child, &format!("{trunk}{fork}"), &format!("{trunk}{stem}"));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn drawn(budgets: Value) -> Vec<String> {
        let budgets: Vec<BudgetView> = serde_json::from_value(budgets).unwrap();
        tree(&budgets).lines().iter().map(Text::plain).collect()
    }

    fn tenant(name: &str, parent: Option<&str>) -> Value {
        let limits = json!({"l40s": {"limit": 1, "used": 2}, "total": {"limit": 9, "used": 2}});
        json!({"kind": "Tenant", "name": name, "parent": parent, "limits": limits})
    }

    #[test]
    fn tenants_hang_from_their_parents() {
        let root = Some("root");
        let budgets = json!([
            tenant("a", root),
            tenant("a-x", Some("a")),
            tenant("b", root),
            tenant("root", None)
        ]);
        assert_eq!(
            drawn(budgets),
            [
                "BUDGET            OF     LIMIT  USED  LEFT",
                "tenant/root       l40s   1      2     0",
                "│                 total  9      2     7",
                "├─ tenant/a       l40s   1      2     0",
                "│  │              total  9      2     7",
                "│  └─ tenant/a-x  l40s   1      2     0",
                "│                 total  9      2     7",
                "└─ tenant/b       l40s   1      2     0",
                "                  total  9      2     7",
            ]
        );
    }

    #[test]
    fn a_loop_in_an_edited_notice_ends() {
        let budgets = json!([tenant("a", None), tenant("b", Some("a")), tenant("a", Some("b"))]);
        assert_eq!(drawn(budgets).len(), 5);
    }
}
