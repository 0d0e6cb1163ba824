//! The `gpuclaim-controller` binary.

use clap::Parser;
use gpuclaim_controller::leader::Elector;
use gpuclaim_controller::{booking, sticky, usage};
use gpuclaim_service::Service;

/// gpuclaim's controller
#[derive(Parser)]
#[command(version)]
struct Args {
    /// This replica's name, shown as the holder of the Lease
    #[arg(long, env = "POD_NAME", value_name = "NAME", default_value = "gpuclaim-controller")]
    identity: String,
    #[command(flatten)]
    service: gpuclaim_service::Args,
}

// The allocator keeps a heap for each thread, so one for each core of a large node would cost memory.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let service = Service::start("gpuclaim-controller", &args.service).await?;
    let (ledger, metrics) = (service.readiness.check("ledger"), booking::Metrics::register());
    let mut elector = Elector::new(service.client.clone(), &service.namespace, &args.identity);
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
        let is_all_answered = booking::run(&service, &term, &metrics, ledger.clone()).await;
        jobs.shutdown().await;
        if is_all_answered {
            term.release().await;
        }
    }
    service.stop().await;
    Ok(())
}
