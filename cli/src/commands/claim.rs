//! `claim`.

use std::time::Duration;

use anyhow::{Result, bail};
use gpuclaim_api::conditions::WAITING;
use gpuclaim_api::names::MAX_UNITS;
use gpuclaim_model::objects::{Claim, Class, Key, Kind};
use gpuclaim_service::feed;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, Write, object_path};
use crate::flags::{
    DryRun, DryRunFlag, Output, Span, claim_name, object_name, span, time_limit, vm_name,
};
use crate::{load, output};

const POLL: Duration = Duration::from_millis(500);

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
    /// Give the GPUs back once this much time has passed and the claim is idle, such as 7d
    #[arg(long, value_name = "TIME", value_parser = span)]
    expires_in: Option<Span>,
    /// Give the GPUs back whenever the claim has been idle this long, such as 8h
    #[arg(long, value_name = "TIME", value_parser = span)]
    release_after_idle: Option<Span>,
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
    let path = feed::path(Kind::Claim, &key.namespace);
    let mut claim =
        cluster.write(&path, Write::Create(&manifest), args.dry_run_flag.dry_run).await?;
    if args.dry_run_flag.is_dry() {
        return args.output.print(&manifest);
    }
    let say = |text: String| _ = (!args.output.is_structured()).then(|| output::line(text));
    say(format!("gpuclaim/{} created", args.name));
    if args.wait {
        claim = until_held(cluster, &key, Instant::now() + args.timeout).await?;
        say(held(&claim));
    }
    if args.output.is_structured() { args.output.print(&super::tidied(claim)) } else { Ok(()) }
}

pub fn held(claim: &Value) -> String {
    let text = |pointer| claim.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let (name, class, node) =
        (text("/metadata/name"), text("/spec/className"), text("/status/nodeName"));
    format!("gpuclaim/{name} holds {} of {class} on {node}", claim["status"]["heldCount"])
}

/// Waits until the claim holds its count, and tells each new reason. Returns the claim.
pub async fn until_held(cluster: &Cluster, key: &Key, deadline: Instant) -> Result<Value> {
    let (path, name) = (object_path(Kind::Claim, &key.namespace, &key.name), &key.name);
    let spinner = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    let (started, mut told) = (Instant::now(), None);
    loop {
        let news = match cluster.get::<Value>(&path).await {
            Ok(Some(object)) => {
                let claim: Claim = serde::Deserialize::deserialize(&object)?;
                if claim.home().is_some() && !claim.is_resizing() {
                    return Ok(object);
                }
                if claim.is_released() {
                    bail!(
                        "gpuclaim/{name} is released. See `kubectl gpu why {name} -n {}`",
                        key.namespace
                    );
                }
                let wait = claim.status.conditions.get(WAITING);
                wait.map(|wait| format!("Waiting ({}): {}", wait.reason, wait.message))
            }
            Ok(None) => bail!("gpuclaim/{name} has been deleted"),
            Err(failure) if (400..500).contains(&failure.code) => return Err(failure.into()),
            Err(failure) => Some(format!("Still waiting: {failure}")),
        };
        if news != told {
            spinner.suspend(|| news.iter().for_each(output::aside));
            told = news;
        }
        if Instant::now() >= deadline {
            bail!(
                "gpuclaim/{name} does not hold its count yet, and stays in the queue. See `kubectl gpu why {name} -n {}`",
                key.namespace
            );
        }
        spinner.set_message(format!("waiting for {}s", started.elapsed().as_secs()));
        spinner.tick();
        sleep(POLL).await;
    }
}
