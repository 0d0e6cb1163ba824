//! `claim`.

use std::time::Duration;

use anyhow::Result;
use gpuclaim_api::names::{MAX_MEMBERS, MAX_UNITS};
use gpuclaim_model::objects::{Class, Key, Kind};
use gpuclaim_service::feed;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::cluster::{Cluster, Write};
use crate::flags::{
    DryRun, DryRunFlag, Output, Span, claim_name, object_name, span, time_limit, vm_name,
};
use crate::{held, load, output};

#[derive(clap::Args)]
pub struct Args {
    /// The new claim's name
    #[arg(value_parser = claim_name)]
    name: String,
    /// One of `kubectl gpu classes`
    #[arg(long)]
    class: String,
    /// How many units, all on one node
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=u64::from(MAX_UNITS)))]
    count: u64,
    /// Serve this VM alone, which asks for GPUs by resource name
    #[arg(long = "for", value_name = "VM", value_parser = vm_name)]
    vm: Option<String>,
    /// Order a claim set with so many members, each of --count units
    #[arg(long, value_name = "N", conflicts_with = "vm", value_parser = clap::value_parser!(u32).range(0..=i64::from(MAX_MEMBERS)))]
    replicas: Option<u32>,
    /// Whether the members wait until all fit [default: AllOrNothing]
    #[arg(long, value_name = "HOW", requires = "replicas", ignore_case = true)]
    booking: Option<Booking>,
    /// Keep all members under one value of this node label, such as that of a rack
    #[arg(long, value_name = "LABEL", requires = "replicas")]
    same_topology_key: Option<String>,
    /// Spread the members over the values of this node label, such as kubernetes.io/hostname
    #[arg(long, value_name = "LABEL", requires = "replicas")]
    spread_topology_key: Option<String>,
    /// Give the GPUs back once this much time has passed and the claim is idle, such as 7d
    #[arg(long, value_name = "TIME", value_parser = span)]
    expires_in: Option<Span>,
    /// Give the GPUs back whenever the claim has been idle this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = span)]
    release_after_idle: Option<Span>,
    /// Let borrowers use the GPUs while the claim is idle. They are stopped when its owner starts
    #[arg(long)]
    lend: bool,
    /// Wait until the GPUs are booked
    #[arg(long)]
    wait: bool,
    /// How long to wait; 0 is for ever
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = time_limit, requires = "wait")]
    timeout: Duration,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum, serde::Serialize)]
#[value(rename_all = "verbatim")]
enum Booking {
    AllOrNothing,
    Each,
}

impl Args {
    /// Makes a claim's manifest that of a set of such claims.
    fn multiply(&self, manifest: &mut Value, replicas: u32) {
        let mut spec = json!({
            "replicas": replicas, "template": manifest["spec"], "booking": self.booking,
            "sameTopologyKey": self.same_topology_key, "spreadTopologyKey": self.spread_topology_key,
        });
        spec.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, it| !it.is_null()));
        (manifest["kind"], manifest["spec"]) = (Kind::ClaimSet.endpoint().kind.into(), spec);
    }
}

pub fn manifest(key: &Key, class: &str, count: u64, vm: Option<&str>) -> Value {
    let endpoint = Kind::Claim.endpoint();
    let mut claim = json!({
        "apiVersion": endpoint.api_version(),
        "kind": endpoint.kind,
        "metadata": {"namespace": key.namespace, "name": key.name},
        "spec": {"className": class, "count": count},
    });
    if let Some(vm) = vm {
        claim["spec"]["for"] = json!({"virtualMachine": vm});
    }
    claim
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let ledger = load::namespace(cluster, "", &[], &[]).await?;
    match load::find::<Class>(&ledger, &Key::cluster(&args.class)) {
        // A manifest for Git may be ahead of its class.
        Err(error)
            if args.dry_run_flag.dry_run == DryRun::Client && object_name(&args.class).is_ok() =>
        {
            output::aside(format!("Warning: {error}"));
        }
        found => _ = found?,
    }
    let key = Key::new(&cluster.namespace, &args.name);
    let mut manifest = manifest(&key, &args.class, args.count, args.vm.as_deref());
    if let Some(span) = &args.expires_in {
        manifest["spec"]["expiresAt"] = json!(span.after(cluster.now())?);
    }
    if let Some(span) = &args.release_after_idle {
        manifest["spec"]["releaseAfterIdle"] = json!(span.text);
    }
    if args.lend {
        manifest["spec"]["whenIdle"] = json!(gpuclaim_api::WhenIdle::Lend);
    }
    let kind = if args.replicas.is_some() { Kind::ClaimSet } else { Kind::Claim };
    args.replicas.into_iter().for_each(|replicas| args.multiply(&mut manifest, replicas));
    let path = feed::path(kind, &key.namespace);
    let mut claim =
        cluster.write(&path, Write::Create(&manifest), args.dry_run_flag.dry_run).await?;
    if args.dry_run_flag.is_dry() {
        return args.output.print(&manifest);
    }
    let say = |text: String| _ = (!args.output.is_structured()).then(|| output::line(text));
    say(format!("{}/{} created", kind.endpoint().kind.to_lowercase(), args.name));
    if args.wait {
        claim = held::until(cluster, kind, &key, Instant::now() + args.timeout).await?;
        say(held::sentence(&claim));
    }
    if args.output.is_structured() { args.output.print(&super::tidied(claim)) } else { Ok(()) }
}
