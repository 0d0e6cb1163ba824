//! `extend`.

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use serde_json::json;

use crate::cluster::{Cluster, Write, again_on_conflict};
use crate::flags::{DryRunFlag, Output, Span, Target, reservation, span};
use crate::output;
use crate::reservation::Reservation;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Args {
    /// A claim's name, or set/NAME
    #[arg(value_name = "NAME", value_parser = reservation)]
    reservation: Target,
    /// Let it expire this much later, counted from now if it has expired; such as 7d
    #[arg(long, value_name = "TIME", value_parser = span, group = "change")]
    by: Option<Span>,
    /// Let it expire at this time, such as 2030-01-31T18:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = time, group = "change", conflicts_with = "by")]
    until: Option<Timestamp>,
    /// Let it never expire
    #[arg(long, group = "change", conflicts_with_all = ["by", "until"])]
    forever: bool,
    /// Let it be idle this long before it is released, such as 3d
    #[arg(long, value_name = "TIME", value_parser = span, group = "change")]
    idle: Option<Span>,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
    #[command(flatten)]
    output: Output,
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    text.parse().map_err(|_| "write a time with its offset, such as 2030-01-31T18:00:00Z")
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    again_on_conflict(async || extend(cluster, &args).await).await
}

async fn extend(cluster: &Cluster, args: &Args) -> Result<()> {
    let own = Reservation::own(cluster, &args.reservation).await?;
    let (claim, mut fields, mut news) = (own.spec(), json!({}), Vec::new());
    if let Some(expiry) = new_expiry(&own, args, cluster.now())? {
        fields["expiresAt"] = json!(expiry);
        news.push(format!("expires at {expiry}"));
    } else if args.forever {
        fields["expiresAt"] = json!(null);
        news.push("does not expire".into());
    }
    let is_revived = claim.is_expired() && !news.is_empty();
    if let Some(idle) = &args.idle {
        fields["releaseAfterIdle"] = json!(idle.text);
        news.push(format!("may be idle for {}", idle.text));
    }
    let patch = own.patch(fields);
    // Two who extend at once must both count.
    let mut conditional = patch.clone();
    conditional["metadata"]["resourceVersion"] = json!(own.meta().version);
    let stored = cluster
        .write(&own.path(), Write::MergePatch(&conditional), args.dry_run_flag.dry_run)
        .await?;
    if args.dry_run_flag.is_dry() {
        return args.output.print(&patch);
    }
    if args.output.is_structured() {
        return args.output.print(&super::tidied(stored));
    }
    output::line(format!("{own} {}", news.join(", and ")));
    if is_revived {
        output::aside("It had expired, so it queues again, as a new order.");
    } else if claim.is_expired() {
        output::aside(
            "It has expired, and stays released until you pass --by, --until or --forever.",
        );
    } else if claim.is_released() {
        output::aside("It was released for idleness, and queues again when a VM or pod names it.");
    }
    Ok(())
}

fn new_expiry(own: &Reservation, args: &Args, now: Timestamp) -> Result<Option<Timestamp>> {
    let name = own.meta().name();
    match (&args.by, args.until, own.spec().expires_at) {
        (Some(by), _, Some(old)) => by.after(old.max(now)).map(Some),
        (Some(_), _, None) => bail!(
            "{own} has no expiresAt to put off. Set one with --until, or lengthen its idle time with --idle"
        ),
        (None, Some(until), _) => {
            ensure!(
                until > now,
                "{until} has passed. To give the GPUs back now, run `kubectl gpu release {name}`"
            );
            Ok(Some(until))
        }
        (None, None, _) => Ok(None),
    }
}
