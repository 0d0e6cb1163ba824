//! The `gpuclaim-webhook` binary.

use clap::Parser;
use gpuclaim_model::admit;
use gpuclaim_service::{Service, feed};
use gpuclaim_webhook::gpu::Admission;
use gpuclaim_webhook::server::{self, Hooks};
use gpuclaim_webhook::sticky;

/// gpuclaim's admission server
#[derive(Parser)]
#[command(version)]
struct Args {
    #[command(flatten)]
    server: server::Args,
    #[command(flatten)]
    service: gpuclaim_service::Args,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let service = Service::start("gpuclaim-webhook", &args.service).await?;
    let admission = Admission::new(service.client.clone(), service.settings.rules());
    let hooks = sticky::add_hooks(admission.add_hooks(Hooks::default()), &service);
    let changes =
        feed::changes(&service.client, &admit::kinds(), service.readiness.check("ledger"));
    let follower = tokio::spawn(async move { admission.follow(changes).await });
    let served = server::serve(&service, &args.server, hooks).await;
    follower.abort();
    service.stop().await;
    Ok(served?)
}
