//! The `gpuclaim-webhook` binary.

use clap::Parser;
use gpuclaim_service::Service;
use gpuclaim_webhook::server::{self, Hooks};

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
    let served = server::serve(&service, &args.server, Hooks::default()).await;
    service.stop().await;
    Ok(served?)
}
