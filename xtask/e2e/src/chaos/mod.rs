//! `cargo xtask chaos`: tenants at work on the real binaries, while everything around those fails.
//!
//! A run has three parts. In the first, the [`proxy`] mistreats our services' calls, processes are killed,
//! nodes go down and a card is lost. In the second, all that fits must come to run. The controller's writes to
//! one namespace fail throughout both. Then everything is deleted, and nothing may be left. The [`checker`]
//! judges the whole history at the end.
//!
//! The seed decides what is tried, and in which order. It cannot decide how processes interleave.

mod api_faults;
mod bill;
mod card;
mod checker;
mod deliveries;
mod disruptions;
mod dra;
mod ending;
pub mod failover;
pub mod proxy;
mod residents;
pub mod rig;
mod site;
mod tenant;

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use futures::future::join_all;
use serde_json::json;

use self::api_faults::ApiFaults;
pub use self::checker::devices::DeviceJudge;
use self::checker::usage::Delays;
use self::checker::{Recorder, Testimony, Verdict, devices};
use self::proxy::{Fault, Proxy, writes_in};
use self::rig::Rig;
use self::tenant::Tenant;
use crate::harness::{Place, Setup};

const SETUP: Setup = Setup {
    name: "chaos",
    values: &["global.lostCapacityGrace=3s", "global.starvationAfter=10s", "global.replanEvery=2s"],
    kubevirt: true,
    dra: "stock",
};

/// A shorter run may miss the rarer changes by chance.
const LONG_RUN: Duration = Duration::from_mins(10);

const FAILED_WRITES: [(u16, &str); 2] = [
    (500, "writes in the unwritable namespace answered 500"),
    (403, "writes in the unwritable namespace answered 403"),
];

type Counts = BTreeMap<&'static str, u64>;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    #[arg(long)]
    seed: u64,
    /// How long the faults last at least: they go on until every kind of disruption has happened
    #[arg(long, value_parser = minutes)]
    minutes: Duration,
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    let minutes = text.parse::<f64>().ok().filter(|minutes| *minutes > 0.0 && *minutes <= 1440.0);
    minutes
        .map(|minutes| Duration::from_secs_f64(minutes * 60.0))
        .ok_or("give a number above 0 and up to 1440, such as 0.5")
}

pub async fn run(options: &Options) -> Result<()> {
    println!("chaos: seed {}, faults for at least {:.0?}", options.seed, options.minutes);
    let mut dice = Rng::with_seed(options.seed);
    let local = options.place.local(SETUP.name);
    let proxy = Proxy::start(&local.path("kubeconfig"), dice.u64(..)).await?;
    let work = async {
        local.up(&SETUP, &["--api-proxy", &proxy.url()]).await?;
        let rig = Rig::new(&local, Duration::from_secs(options.place.patience)).await?;
        site::build(&rig).await?;
        let recorder = Recorder::start(&rig.admin).await;
        let played = async {
            residents::settle(&rig).await?;
            fail_writes_in_one_namespace(&proxy, dice.fork());
            residents::cordon_the_owners_node(&rig).await?;
            run_with_faults(&rig, &proxy, dice, options.minutes).await?;
            ending::come_to_rest(&rig).await?;
            ending::see_a_whole_replan(&rig).await?;
            proxy.set_rule(|_| None);
            ending::empty(&rig).await?;
            bill::rows(&rig).await
        };
        let mut checkpoints = Vec::new();
        let played = tokio::select! {
            played = played => played,
            () = bill::follow_checkpoints(&rig, &mut checkpoints) => bail!("the Lease is no longer followed"),
        };
        if played.is_err() {
            fs::write(
                options.place.work_dir.join("objects.json"),
                format!("{:#}", ending::objects(&rig).await),
            )?;
        }

        let mut history = recorder.finish().await;
        let testimony = Testimony {
            deleted_pods: proxy.deleted_pods(),
            downed_nodes: site::FRAIL_NODES.map(String::from).into(),
        };
        let mut verdict = checker::judge(&site::site(), &mut history, &testimony);
        let lines: String =
            history.events.iter().map(|event| format!("{}\n", json!(event))).collect();
        fs::write(options.place.work_dir.join("history.jsonl"), lines)?;
        report("calls", &proxy.calls());
        verdict
            .counts
            .extend(FAILED_WRITES.map(|(code, what)| (what, proxy.ruled(Fault::Refuse(code)))));
        let delays = Delays { checkpoints, deliveries: proxy.deliveries() };
        let played = played.and_then(|rows| bill::judge(&history.sightings, &delays, &rows));
        conclude(&rig, verdict, played, options.minutes >= LONG_RUN)
    };
    local.ended_after(work).await.with_context(|| format!("chaos with seed {}", options.seed))
}

/// Of our services, only the controller writes in a tenant's namespace.
fn fail_writes_in_one_namespace(proxy: &Proxy, mut dice: Rng) {
    proxy.set_rule(move |call| {
        let (code, _) = dice.choice(FAILED_WRITES).filter(|_| writes_in(call, site::FAILING))?;
        Some(Fault::Refuse(code))
    });
}

async fn run_with_faults(rig: &Rig, proxy: &Proxy, mut dice: Rng, length: Duration) -> Result<()> {
    let mut tenants =
        site::NAMESPACES.map(|namespace| Tenant::new(&rig.admin, namespace, dice.fork()));
    let (mut fault_dice, node_dice, card_dice) = (dice.fork(), dice.fork(), dice.fork());
    let (dra_dice, lender_dice) = (dice.fork(), dice.fork());
    let api_faults = async {
        loop {
            // No call fails at first, so that the first disruption finds work to disturb.
            tokio::time::sleep(Duration::from_millis(fault_dice.u64(2_000..6_000))).await;
            proxy.set_api_faults(ApiFaults::random(&mut fault_dice));
        }
    };
    // Only the disruptions come to an end.
    let disruptions = tokio::select! {
        disruptions = disruptions::disrupt_until(rig, proxy, dice, Instant::now() + length) => disruptions,
        _ = join_all(tenants.iter_mut().map(Tenant::work)) => bail!("the tenants have stopped"),
        () = site::trouble_nodes(&rig.admin, node_dice) => bail!("the nodes' troubles have stopped"),
        ended = card::lose_again_and_again(rig, card_dice) => bail!("the card's troubles have stopped: {ended:?}"),
        () = dra::work(&rig.admin, dra_dice) => bail!("the DRA tenant has stopped"),
        () = residents::lend_and_take_back(&rig.admin, lender_dice) => bail!("the lender has stopped"),
        () = api_faults => bail!("the random faults have stopped"),
    };
    proxy.set_api_faults(ApiFaults::default());
    report("disruptions", &disruptions?);
    let (done, tried) = tenants
        .iter()
        .fold((0, 0), |(done, tried), tenant| (done + tenant.done, tried + tenant.tried));
    report("tenants' requests", &[("accepted", done), ("refused or failed", tried - done)].into());
    Ok(())
}

fn conclude(rig: &Rig, verdict: Verdict, played: Result<()>, is_long: bool) -> Result<()> {
    report("history", &verdict.counts);
    let mut violations: Vec<_> =
        verdict.violations.iter().map(|(text, revision)| (revision, text)).collect();
    violations.sort();
    for (revision, text) in &violations {
        println!("VIOLATION at revision {revision}: {text}");
    }
    played?;
    ensure!(
        violations.is_empty(),
        "{} violations; history.jsonl has every revision",
        violations.len()
    );
    for (name, log) in rig.local.logs() {
        ensure!(!log.contains("panicked at"), "{name} logged a crash");
        // The metric of a leader that was killed is gone, but its log has a line for each write.
        if let Some(line) = log.lines().find(|line| line.contains("only the periodic replan found"))
        {
            bail!("{name} missed a wake-up: {line}");
        }
    }
    let rarer = checker::EXPECTED.into_iter().chain(checker::EXPECTED_TRIALS).filter(|_| is_long);
    let always = [
        "GPU pods started",
        "pods bound through the extender",
        devices::OURS_ALLOCATED,
        devices::RIVALS_ALLOCATED,
        devices::STARTED,
        "cards lost",
        "cards returned",
        "pods started that only some nodes suit",
    ];
    for what in rarer
        .chain(always)
        .chain(checker::EXPECTED_OF_IDLE_CLAIMS)
        .chain(FAILED_WRITES.map(|(_, what)| what))
    {
        let count = verdict.counts.get(what).copied().unwrap_or(0);
        ensure!(count > 0, "there were no {what}, so the run shows too little: make it longer");
    }
    println!("no violation, no missed wake-up, no stranded gate, no leaked claim or finalizer");
    Ok(())
}

fn report(title: &str, counts: &Counts) {
    let counts: Vec<_> = counts.iter().map(|(what, count)| format!("{what}: {count}")).collect();
    println!("{title}\n  {}", counts.join("\n  "));
}
