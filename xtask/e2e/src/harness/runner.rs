//! `gpuclaim-e2e run`: chooses scenarios, gives them clusters and reports on them.

use std::fs;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, anyhow, bail, ensure};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{Cluster, Local, Place, STANDARD, Scenario, Setup, World, mentions, setups};

/// Scenarios mostly wait, so this is more than there are cores.
const AT_ONCE: usize = 10;
/// The standard cluster runs alone: it keeps two cores busy, and beside another its API server misses deadlines.
const SMALL_CLUSTERS_AT_ONCE: usize = 3;
/// Scenarios leave their nodes and classes behind, and with hundreds of those a debug build falls behind.
const TOGETHER_IN_A_ROW: usize = 60;
/// These mostly wait for a service to stop or start, so their clusters count as small.
const ALONE_IN_A_ROW: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// Use this cluster, which has gpuclaim installed with the values of --setup, and start none
    #[arg(long, requires = "setup")]
    kubeconfig: Option<PathBuf>,
    /// Run only the scenarios of this setup
    #[arg(long)]
    setup: Option<String>,
    /// Run only the scenarios whose name contains one of these
    names: Vec<String>,
}

/// A scenario and its id, which does not depend on which others run.
type Chosen<'a> = (String, &'a Scenario);

/// The scenarios of one cluster.
struct Batch<'a> {
    name: String,
    setup: &'static Setup,
    /// Whether other clusters can run beside it.
    is_small: bool,
    chosen: Vec<Chosen<'a>>,
}

pub async fn run(options: &Options, scenarios: &[Scenario]) -> Result<()> {
    let started = Instant::now();
    let lack = |scenario: &Scenario| match scenario {
        it if it.local && options.kubeconfig.is_some() => Some("the local cluster's processes"),
        it if it.needs_browser && crate::browser::driver().is_none() => {
            Some("Chromium, and chromedriver on PATH")
        }
        _ => None,
    };
    let (chosen, skipped): (Vec<_>, Vec<_>) =
        choose(options, scenarios)?.into_iter().partition(|(_, it)| lack(it).is_none());
    fs::create_dir_all(&options.place.work_dir)?;
    let run_cluster = async |batch: Batch<'_>| {
        println!("cluster {:?}: {} scenarios", batch.name, batch.chosen.len());
        run_batch(options, &batch).await
    };
    let (standard, small): (Vec<_>, Vec<_>) =
        batches(&chosen, options.kubeconfig.is_none()).into_iter().partition(|it| !it.is_small);
    let small = stream::iter(small).map(run_cluster).buffer_unordered(SMALL_CLUSTERS_AT_ONCE);
    let failed: Vec<_> = stream::iter(standard).then(run_cluster).chain(small).try_concat().await?;
    for (_, scenario) in &skipped {
        println!("skipped {}: it needs {}", scenario.name, lack(scenario).unwrap_or_default());
    }
    let (passed, took) = (chosen.len() - failed.len(), started.elapsed());
    println!("{passed} passed, {} failed, {} skipped, in {took:.0?}", failed.len(), skipped.len());
    ensure!(failed.is_empty(), "these scenarios failed: {}", failed.join(" "));
    Ok(())
}

/// The standard scenarios are spread over several clusters and heavy ones get their own, unless one is given.
fn batches<'a>(chosen: &[Chosen<'a>], may_split: bool) -> Vec<Batch<'a>> {
    let mut batches = Vec::new();
    for setup in setups(chosen.iter().map(|(_, scenario)| *scenario)) {
        let own = chosen.iter().filter(|(_, it)| it.setup == setup).cloned();
        let (heavy, own): (Vec<_>, Vec<_>) = own.partition(|(_, it)| it.is_heavy && may_split);
        batches.push(Batch {
            name: format!("{}-heavy", setup.name),
            setup,
            is_small: false,
            chosen: heavy,
        });
        if *setup != STANDARD || !may_split {
            batches.push(Batch { name: setup.name.into(), setup, is_small: true, chosen: own });
            continue;
        }
        let (alone, together): (Vec<_>, Vec<_>) = own.into_iter().partition(|(_, it)| it.alone);
        for (word, all, most) in
            [("", together, TOGETHER_IN_A_ROW), ("-alone", alone, ALONE_IN_A_ROW)]
        {
            batches.extend(all.chunks(most).enumerate().map(|(index, chosen)| Batch {
                name: format!("{}{word}-{index}", setup.name),
                setup,
                is_small: !word.is_empty(),
                chosen: chosen.to_vec(),
            }));
        }
    }
    batches.retain(|batch| !batch.chosen.is_empty());
    batches
}

fn choose<'a>(options: &Options, scenarios: &'a [Scenario]) -> Result<Vec<Chosen<'a>>> {
    let matches =
        |scenario: &Scenario, name: &String| scenario.name.contains(&name.replace('-', "_"));
    for name in &options.names {
        if !scenarios.iter().any(|scenario| matches(scenario, name)) {
            let known: Vec<_> = scenarios.iter().map(|scenario| scenario.name).collect();
            bail!("no scenario's name contains {name:?}; there are:\n  {}", known.join("\n  "));
        }
    }
    let known: Vec<_> = setups(scenarios).iter().map(|setup| setup.name).collect();
    if let Some(setup) = options.setup.as_deref().filter(|setup| !known.contains(setup)) {
        bail!("there is no setup {setup:?}; there are {}", known.join(", "));
    }
    let wanted = |scenario: &Scenario| {
        (options.names.is_empty() || options.names.iter().any(|name| matches(scenario, name)))
            && options.setup.as_ref().is_none_or(|setup| scenario.setup.name == setup)
    };
    let numbered = scenarios.iter().enumerate().filter(|(_, scenario)| wanted(scenario));
    Ok(numbered.map(|(index, scenario)| (format!("s{index:03}"), scenario)).collect())
}

/// Returns the names of those that failed.
async fn run_batch(
    options: &Options,
    Batch { name, setup, chosen, .. }: &Batch<'_>,
) -> Result<Vec<&'static str>> {
    let place = &options.place;
    if let Some(kubeconfig) = &options.kubeconfig {
        return run_on(place, Cluster::given(place, kubeconfig, setup).await?, chosen).await;
    }
    let local = place.local(name);
    let work = async {
        local.up(setup, &[]).await?;
        let failed = run_on(place, Cluster::of(place, &local).await?, chosen).await?;
        // A second replica can hide a crash of the first, and a retry or a fallback a right that a chart lacks.
        forbid_in_logs(&local, "a crash", &["panicked at"])?;
        if chosen.iter().all(|(_, scenario)| !scenario.restarts_api_server) {
            forbid_in_logs(&local, "a missing right", &["is forbidden: User", "gpuclaim-system:"])?;
        }
        Ok(failed)
    };
    local.ended_after(work).await
}

async fn run_on(
    place: &Place,
    cluster: Cluster,
    chosen: &[Chosen<'_>],
) -> Result<Vec<&'static str>> {
    let cluster = &Rc::new(cluster);
    let (alone, together): (Vec<_>, Vec<_>) = chosen.iter().partition(|(_, it)| it.alone);
    let together = stream::iter(together).map(|chosen| run_one(place, cluster, chosen));
    let mut outcomes: Vec<_> = together.buffer_unordered(AT_ONCE).collect().await;
    for chosen in alone {
        outcomes.push(run_one(place, cluster, chosen).await);
        if let Some(local) = &cluster.local {
            local.start_services().await?;
        }
    }
    outcomes.into_iter().filter_map(Result::transpose).collect()
}

/// Returns the scenario's name if it failed.
async fn run_one(
    place: &Place,
    cluster: &Rc<Cluster>,
    (id, scenario): &Chosen<'_>,
) -> Result<Option<&'static str>> {
    let (name, started) = (scenario.name, Instant::now());
    let world = World::new(cluster, id).await?;
    let outcome = AssertUnwindSafe((scenario.body)(&world)).catch_unwind().await;
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the scenario panicked")));
    let (took, timeline) = (started.elapsed(), world.timeline(started));
    fs::write(place.work_dir.join(format!("{name}.txt")), &timeline)?;
    let Err(error) = outcome else {
        println!("ok      {name} ({took:.1?})");
        return Ok(None);
    };
    let (objects, file) = (world.objects().await, place.work_dir.join(format!("{name}.json")));
    fs::write(&file, serde_json::to_string_pretty(&objects)?)?;
    println!("FAILED  {name} ({id}, {took:.1?}): {error:#}");
    println!("{}The objects in full: {}\n", world.explain(started).await, file.display());
    Ok(Some(name))
}

fn forbid_in_logs(local: &Local, what: &str, words: &[&str]) -> Result<()> {
    for (name, log) in local.logs() {
        if let Some(line) = log.lines().find(|line| mentions(line, words)) {
            bail!("{name} logged {what}: {line}");
        }
    }
    Ok(())
}
