//! The `gpuclaim-controller` binary.

use clap::Parser;
use gpuclaim_controller::leader::Elector;
use gpuclaim_controller::{sticky, usage};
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

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let service = Service::start("gpuclaim-controller", &args.service).await?;
    // A standby is ready too, or a rolling update would wait for it for ever.
    service.readiness.check("election").ready();
    let mut elector = Elector::new(service.client.clone(), &service.namespace, &args.identity);
    while let Some(term) = service.shutdown.run_until_cancelled(elector.acquire()).await {
        let (client, settings) = (&service.client, &service.settings);
        tokio::select! {
            () = usage::run(client.clone(), term.clone()) => {}
            () = sticky::run(client.clone(), term.clone(), &settings.persistent_pod_state) => {}
            () = term.lost() => {}
            () = service.shutdown.cancelled() => {}
        }
        // These jobs' writes are conditional and book nothing, so one that lands late does no harm.
        term.release().await;
    }
    service.stop().await;
    Ok(())
}
