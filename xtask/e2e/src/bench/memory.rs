//! The services' peak memory through a start and a relist of every kind at once, and what they use at rest.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::generator::Generator;
use crate::population::Population;
use crate::row::Row;
use crate::service::Service;
use crate::site::GPUS_PER_NODE;
use crate::{Options, process};

pub const NODES: usize = 5_000;
const REST: Duration = Duration::from_secs(6);

struct Run {
    controller: f64,
    controller_at_a_tenth: f64,
    webhook: f64,
    relist_seconds: f64,
    resting_millicores: f64,
}

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let mut runs = Vec::new();
    for _ in 0..options.runs {
        runs.push(run(options).await?);
    }
    let all = |figure: fn(&Run) -> f64| runs.iter().map(figure);
    let growth = runs.iter().map(|run| (run.controller, run.controller_at_a_tenth));
    Ok(vec![
        Row::alone("Controller memory at 5,000 nodes, peak", "MB", all(|run| run.controller))
            .at_most(150.0),
        Row::compared("Controller memory, growth", "MB", "at a tenth of the size", growth)
            .at_most(10.0),
        Row::alone("Webhook memory at 5,000 nodes, peak", "MB", all(|run| run.webhook))
            .at_most(100.0),
        Row::alone("Controller processor time for a relist", "s", all(|run| run.relist_seconds)),
        Row::alone(
            "Controller processor use at rest",
            "millicores",
            all(|run| run.resting_millicores),
        ),
    ])
}

async fn run(options: &Options) -> Result<Run> {
    let controller_at_a_tenth = {
        let generator = Generator::start(Population::new(NODES / 10)?).await?;
        let service = Service::controller(options, &generator, NODES / 10 * GPUS_PER_NODE).await?;
        relist(options, "controller at a tenth", &generator, &service).await?.0
    };
    let webhook = {
        let generator = Generator::start(Population::new(NODES)?).await?;
        let service = Service::webhook(options, &generator).await?;
        relist(options, "webhook", &generator, &service).await?.0
    };
    let generator = Generator::start(Population::new(NODES)?).await?;
    let service = Service::controller(options, &generator, NODES * GPUS_PER_NODE).await?;
    let (controller, relist_seconds) = relist(options, "controller", &generator, &service).await?;
    let before = process::processor_seconds(service.pid)?;
    sleep(REST).await;
    let resting_millicores =
        1e3 * (process::processor_seconds(service.pid)? - before) / REST.as_secs_f64();
    Ok(Run { controller, controller_at_a_tenth, webhook, relist_seconds, resting_millicores })
}

/// The peak memory afterwards, and the processor time that it took.
async fn relist(
    options: &Options,
    name: &str,
    generator: &Generator,
    service: &Service,
) -> Result<(f64, f64)> {
    service.until_asleep().await?;
    let (at_start, before) =
        (process::peak_megabytes(service.pid)?, process::processor_seconds(service.pid)?);
    let patience = Duration::from_secs(options.place.patience);
    timeout(patience, generator.compact()).await.context("not every kind was listed again")??;
    service.until_asleep().await?;
    generator.ensure_only_watched()?;
    let (peak, seconds) =
        (process::peak_megabytes(service.pid)?, process::processor_seconds(service.pid)? - before);
    eprintln!(
        "memory, {name}: {at_start:.0} MB through the start, {peak:.0} MB through a relist of {seconds:.1} processor seconds"
    );
    Ok((peak, seconds))
}
