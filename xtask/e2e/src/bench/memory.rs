//! The services' peak memory through a start and a relist of every kind at once, and what they use at rest.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::generator::Generator;
use crate::population::{Guests, Population};
use crate::row::Row;
use crate::service::Service;
use crate::site::GPUS_PER_NODE;
use crate::{Options, process};

pub const NODES: usize = 5_000;
/// Two turns of the controller's slowest timer.
const REST: Duration = Duration::from_secs(4);

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let (mut full, mut tenth, mut webhook) = (Vec::new(), Vec::new(), Vec::new());
    let (mut busy, mut busy_webhook, mut large, mut large_webhook) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let crowd = || Population::new(NODES, Guests::Vms).map(Population::with_other_pods);
    for _ in 0..options.runs {
        let of_controller =
            controller_of(options, crowd()?, NODES, "controller, with VMs and other pods").await?;
        let of_webhook = webhook_of(options, crowd()?, "webhook, with VMs and other pods").await?;
        let with = controller_of(
            options,
            crowd()?.with_large_pods(),
            NODES,
            "controller, with large pods",
        )
        .await?;
        large.push(with.megabytes - of_controller.megabytes);
        let with =
            webhook_of(options, crowd()?.with_large_pods(), "webhook, with large pods").await?;
        large_webhook.push(with - of_webhook);
        busy.push(of_controller);
        busy_webhook.push(of_webhook);
        tenth.push(controller(options, NODES / 10, Guests::Pods).await?.megabytes);
        full.push(controller(options, NODES, Guests::Pods).await?.megabytes);
        webhook.push(webhook_megabytes(options, Guests::Pods).await?);
    }
    let busy = |figure: fn(&Use) -> f64| busy.iter().map(figure);
    let growth = full.iter().copied().zip(tenth);
    Ok(vec![
        Row::alone(
            "Controller memory, with VMs and 100,000 other pods",
            "MB",
            busy(|it| it.megabytes),
        )
        .at_most(150.0),
        Row::alone("Webhook memory, with VMs and 100,000 other pods", "MB", busy_webhook)
            .at_most(80.0),
        Row::alone("Controller memory for 100 pods of 600 kB", "MB", large).at_most(20.0),
        Row::alone("Webhook memory for 100 pods of 600 kB", "MB", large_webhook).at_most(20.0),
        Row::alone("Controller memory, with GPU pods alone", "MB", full.clone()).at_most(150.0),
        Row::compared("Controller memory, growth", "MB", "at a tenth of the size", growth)
            .at_most(10.0),
        Row::alone("Webhook memory, with GPU pods alone", "MB", webhook).at_most(100.0),
        Row::alone(
            "Controller's relist, with VMs and other pods",
            "processor seconds",
            busy(|it| it.relist_seconds),
        ),
        Row::alone(
            "Controller at rest, with VMs and other pods",
            "millicores",
            busy(|it| it.resting_millicores),
        ),
    ])
}

/// By how much the peaks of [`measure`] grow when each node has a ResourceSlice too.
pub async fn of_slices(options: &Options) -> Result<[Row; 2]> {
    let (mut of_controller, mut of_webhook) = (Vec::new(), Vec::new());
    let plain = || Population::new(NODES, Guests::Pods);
    for _ in 0..options.runs {
        let with = controller_of(options, plain()?.with_slices(), NODES, "controller, with slices")
            .await?;
        of_controller
            .push(with.megabytes - controller(options, NODES, Guests::Pods).await?.megabytes);
        let with = webhook_of(options, plain()?.with_slices(), "webhook, with slices").await?;
        of_webhook.push(with - webhook_megabytes(options, Guests::Pods).await?);
    }
    Ok([
        Row::alone("Controller memory for 5,000 slices", "MB", of_controller).at_most(40.0),
        Row::alone("Webhook memory for 5,000 slices", "MB", of_webhook).at_most(40.0),
    ])
}

struct Use {
    megabytes: f64,
    relist_seconds: f64,
    resting_millicores: f64,
}

async fn controller(options: &Options, nodes: usize, guests: Guests) -> Result<Use> {
    let name = format!("controller, {nodes} nodes with {guests:?}");
    controller_of(options, Population::new(nodes, guests)?, nodes, &name).await
}

async fn controller_of(
    options: &Options,
    population: Population,
    nodes: usize,
    name: &str,
) -> Result<Use> {
    let generator = Generator::start(population).await?;
    let service = Service::controller(options, &generator, nodes * GPUS_PER_NODE).await?;
    let (megabytes, relist_seconds) = relist(options, name, &generator, &service).await?;
    let before = process::processor_seconds(service.pid)?;
    sleep(REST).await;
    let resting_millicores =
        1e3 * (process::processor_seconds(service.pid)? - before) / REST.as_secs_f64();
    Ok(Use { megabytes, relist_seconds, resting_millicores })
}

async fn webhook_megabytes(options: &Options, guests: Guests) -> Result<f64> {
    webhook_of(options, Population::new(NODES, guests)?, &format!("webhook, with {guests:?}")).await
}

async fn webhook_of(options: &Options, population: Population, name: &str) -> Result<f64> {
    let generator = Generator::start(population).await?;
    let service = Service::webhook(options, &generator).await?;
    Ok(relist(options, name, &generator, &service).await?.0)
}

/// The peak memory afterwards, and the processor time that it took.
async fn relist(
    options: &Options,
    name: &str,
    generator: &Generator,
    service: &Service,
) -> Result<(f64, f64)> {
    // A write that is tried again and again keeps it awake, and is the better thing to report.
    let asleep = service.until_asleep().await;
    generator.ensure_only_watched().and(asleep)?;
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
