//! The `gpuclaim-controller` binary.

use clap::Parser;
use gpuclaim_controller::leader::Elector;
use gpuclaim_controller::{booking, extender, placeholder, sticky, usage};
use gpuclaim_model::Rules;
use gpuclaim_service::{Check, Service, scheduler};

/// gpuclaim's controller
#[derive(Parser)]
#[command(version)]
struct Args {
    /// This replica's name, shown as the holder of the Lease
    #[arg(long, env = "POD_NAME", value_name = "NAME", default_value = "gpuclaim-controller")]
    identity: String,
    #[command(flatten)]
    extender: extender::Args,
    #[command(flatten)]
    placeholders: placeholder::Args,
    #[command(flatten)]
    service: gpuclaim_service::Args,
}

// The allocator keeps a heap for each thread, so one for each core of a large node would cost memory.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if args.service.print_settings {
        return Ok(args.service.print_settings()?);
    }
    if args.placeholders.placeholder {
        return Ok(placeholder::run().await?);
    }
    let service = Service::start("gpuclaim-controller", &args.service).await?;
    let (ledger, inbox) = (service.readiness.check("ledger"), extender::Inbox::default());
    let mut elector = Elector::new(service.client.clone(), &service.namespace, &args.identity);
    let leader = elector.exchange_addresses(args.extender.advertised());
    let (serve, shutdown) = (
        extender::serve(&service, &args.extender, inbox.clone(), leader)?,
        service.shutdown.clone(),
    );
    let extender = tokio::spawn(async move { serve.await.inspect_err(|_| shutdown.cancel()) });
    lead(&service, &args.placeholders.added_to(service.settings.rules()), elector, ledger, &inbox)
        .await;
    let served = extender.await;
    service.stop().await;
    served?
}

/// Stands by and leads in turn, until the service shuts down.
async fn lead(
    service: &Service,
    rules: &Rules,
    mut elector: Elector,
    ledger: Check,
    inbox: &extender::Inbox,
) {
    let metrics = booking::Metrics::register();
    let is_scheduler_up = scheduler::follow(&service.client, &service.namespace).await;
    loop {
        // A standby keeps no ledger. It is ready, or a rolling update would wait for it for ever.
        ledger.ready();
        let Some(term) = service.shutdown.run_until_cancelled(elector.acquire()).await else {
            break;
        };
        let (client, settings) = (&service.client, &service.settings);
        // These jobs' writes are conditional and book nothing, so one that lands late does no harm.
        let mut jobs = tokio::task::JoinSet::new();
        jobs.spawn(usage::run(client.clone(), term.clone()));
        let (sticky_client, sticky_term, sticky_settings) =
            (client.clone(), term.clone(), settings.persistent_pod_state.clone());
        jobs.spawn(async move { sticky::run(sticky_client, sticky_term, &sticky_settings).await });
        let is_all_answered = booking::run(
            service,
            rules.clone(),
            &term,
            &metrics,
            ledger.clone(),
            inbox.open(),
            is_scheduler_up.clone(),
        )
        .await;
        jobs.shutdown().await;
        if is_all_answered {
            term.release().await;
        }
    }
}
