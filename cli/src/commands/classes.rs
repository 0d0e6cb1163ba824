//! `classes`.

use anyhow::{Result, bail};
use gpuclaim_api::GPUClass;
use gpuclaim_model::objects::Kind;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cells;
use crate::cluster::Cluster;
use crate::flags::Output;
use crate::output::{self, Table};
use crate::text::{not_found, or_dash, source_name};

#[derive(clap::Args)]
pub struct Args {
    /// Only these classes
    #[arg(value_name = "CLASS")]
    classes: Vec<String>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let read = |json: &str| {
        let object: Value = serde_json::from_str(json)?;
        Ok((GPUClass::deserialize(&object)?, object))
    };
    let mut classes = cluster.list(Kind::Class, "", read).await?;
    let names: Vec<_> = classes.iter().map(|(class, _)| class.name_any()).collect();
    if let Some(unknown) = args.classes.iter().find(|name| !names.contains(name)) {
        bail!(not_found("GPUClass", unknown, names.iter().map(String::as_str)));
    }
    classes
        .retain(|(class, _)| args.classes.is_empty() || args.classes.contains(&class.name_any()));
    if args.output.is_structured() {
        return args.output.print(&super::list_of(classes.into_iter().map(|(_, object)| object)));
    }
    if classes.is_empty() {
        output::aside(
            "No GPUs are on offer. `kubectl gpu discover` proposes classes to an administrator.",
        );
        return Ok(());
    }
    let wide = ["RESOURCE", "MAX-COUNT", "DESCRIPTION"];
    let narrow = ["NAME", "MODEL", "MODE", "MEMORY", "FREE", "ON-ONE-NODE", "NOTES"];
    let mut table = Table::new(narrow.into_iter().chain(wide));
    for (class, _) in classes {
        let (name, spec, status) = (class.name_any(), class.spec, class.status.unwrap_or_default());
        let alarms = status.conditions.iter().filter(|it| it.status == "True").map(|it| &*it.type_);
        let deleting = class.metadata.deletion_timestamp.map(|_| "Deleting");
        table.row(cells![
            name,
            format!("{} {}", spec.vendor, spec.profile.unwrap_or(spec.model)),
            or_dash(json!(spec.mode).as_str()),
            or_dash(spec.memory.map(|memory| memory.0)),
            or_dash(status.free),
            or_dash(status.max_free_per_node),
            deleting.into_iter().chain(alarms).collect::<Vec<_>>().join(","),
            or_dash(source_name(&spec.source)),
            or_dash(spec.max_count),
            or_dash(spec.display_name),
        ]);
    }
    table.without(if args.output.is_wide() { &[] } else { &wide }).print();
    Ok(())
}
