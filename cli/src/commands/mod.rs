//! One module for each command.

mod attach;
mod budget;
mod claim;
mod classes;
mod discover;
mod doctor;
mod drain_check;
mod eject;
mod extend;
mod keep;
mod list;
mod queue;
mod release;
mod repack;
mod resize;
mod top;
mod ui;
mod usage;
mod why;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::Cluster;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what can be ordered, and how much of it is free
    #[command(after_help = "Examples:\n  kubectl gpu classes\n  kubectl gpu classes l40s -o wide")]
    Classes(classes::Args),
    /// Show claim sets and claims, with who uses them or how long they have been idle
    #[command(
        alias = "ls",
        after_help = "Examples:\n  kubectl gpu list\n  kubectl gpu list -A -o wide\n  kubectl gpu list --sets -o json"
    )]
    List(list::Args),
    /// Order GPUs
    #[command(
        after_help = "Examples:\n  kubectl gpu claim train --class l40s --count 2 --wait\n  kubectl gpu claim serve --class l40s --replicas 3 --booking Each\n  kubectl gpu claim train --class l40s --dry-run > claim.yaml"
    )]
    Claim(claim::Args),
    /// Change how many units a claim has, or how many members a claim set has
    #[command(
        after_help = "Examples:\n  kubectl gpu resize train --count 4\n  kubectl gpu resize train --count 4 --wait\n  kubectl gpu resize set/serve --replicas 5"
    )]
    Resize(resize::Args),
    /// Put off a claim's expiry, or let it be idle for longer
    #[command(
        after_help = "Examples:\n  kubectl gpu extend train --by 7d\n  kubectl gpu extend train --until 2030-01-31T18:00:00Z\n  kubectl gpu extend train --idle 3d"
    )]
    Extend(extend::Args),
    /// Give GPUs back
    #[command(
        after_help = "Examples:\n  kubectl gpu release train\n  kubectl gpu release train eval --yes"
    )]
    Release(release::Args),
    /// Reserve the GPUs that a running VM has, with no restart
    #[command(
        after_help = "Examples:\n  kubectl gpu keep vm/desktop\n  kubectl gpu keep --all --dry-run > claims.yaml"
    )]
    Keep(keep::Args),
    /// Make a VM use a claim
    #[command(
        after_help = "Examples:\n  kubectl gpu attach train vm/trainer\n  kubectl gpu attach train vm/trainer --dry-run > patch.yaml"
    )]
    Attach(attach::AttachArgs),
    /// Take a claim off a VM, and keep its GPUs
    #[command(after_help = "Examples:\n  kubectl gpu detach train vm/trainer")]
    Detach(attach::Args),
    /// Say why a claim, claim set, VM or pod waits, and what would end that
    #[command(
        after_help = "Examples:\n  kubectl gpu why train\n  kubectl gpu why set/serve\n  kubectl gpu why vm/trainer\n  kubectl gpu why pod/notebook -o json"
    )]
    Why(why::Args),
    /// Show who waits for each class, in the order in which they are served
    #[command(after_help = "Examples:\n  kubectl gpu queue\n  kubectl gpu queue l40s -o json")]
    Queue(queue::Args),
    /// Show limits, use and remainder
    #[command(
        alias = "budgets",
        after_help = "Examples:\n  kubectl gpu budget\n  kubectl gpu budget -A"
    )]
    Budget(budget::Args),
    /// Show the GPU time that was held and used, for a bill
    #[command(
        after_help = "Examples:\n  kubectl gpu usage\n  kubectl gpu usage --by claim,workload,day\n  kubectl gpu usage -A --month 2030-01 --by namespace,class -o csv"
    )]
    Usage(usage::Args),
    /// Serve a page with claims, the queue, budgets and usage, on this machine only
    #[command(after_help = "Examples:\n  kubectl gpu ui\n  kubectl gpu ui -n team --port 8123")]
    Ui(ui::Args),
    /// Map each node's units (admin)
    #[command(after_help = "Examples:\n  kubectl gpu top --watch\n  kubectl gpu top l40s -o wide")]
    Top(top::Args),
    /// Say what draining a node would do to its claims (admin)
    #[command(after_help = "Examples:\n  kubectl gpu drain-check gpu-1 && kubectl drain gpu-1")]
    DrainCheck(drain_check::Args),
    /// Show which idle claims would move to make room for orders that wait (admin)
    #[command(
        after_help = "Examples:\n  kubectl gpu repack --dry-run\n  kubectl gpu repack --dry-run -o json"
    )]
    Repack(repack::Args),
    /// Propose classes for the GPUs that have none (admin)
    #[command(
        after_help = "Examples:\n  kubectl gpu discover\n  kubectl gpu discover -o yaml | kubectl apply -f -"
    )]
    Discover(discover::Args),
    /// Check the install (admin)
    #[command(after_help = "Examples:\n  kubectl gpu doctor\n  kubectl gpu doctor -o json")]
    Doctor(doctor::Args),
    /// Let the cluster go on without gpuclaim (admin)
    #[command(
        after_help = "Examples:\n  kubectl gpu eject --dry-run\n  kubectl gpu eject > patch-vms.sh"
    )]
    Eject(eject::Args),
}

impl Command {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        match self {
            Self::Classes(args) => classes::run(cluster, args).await,
            Self::List(args) => list::run(cluster, args).await,
            Self::Claim(args) => claim::run(cluster, args).await,
            Self::Resize(args) => resize::run(cluster, args).await,
            Self::Extend(args) => extend::run(cluster, args).await,
            Self::Release(args) => release::run(cluster, args).await,
            Self::Keep(args) => keep::run(cluster, args).await,
            Self::Attach(args) => attach::attach(cluster, args).await,
            Self::Detach(args) => attach::detach(cluster, args).await,
            Self::Why(args) => why::run(cluster, args).await,
            Self::Queue(args) => queue::run(cluster, args).await,
            Self::Budget(args) => budget::run(cluster, args).await,
            Self::Usage(args) => usage::run(cluster, args).await,
            Self::Ui(args) => ui::run(cluster, args).await,
            Self::Top(args) => top::run(cluster, args).await,
            Self::DrainCheck(args) => drain_check::run(cluster, args).await,
            Self::Repack(args) => repack::run(cluster, args).await,
            Self::Discover(args) => discover::run(cluster, args).await,
            Self::Doctor(args) => doctor::run(cluster, args).await,
            Self::Eject(args) => eject::run(cluster, args).await,
        }
    }
}

/// Without the field managers, as `kubectl get` prints it.
fn tidied(mut object: Value) -> Value {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    object
}

fn list_of(objects: impl IntoIterator<Item = Value>) -> Value {
    let items: Vec<_> = objects.into_iter().map(tidied).collect();
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}
