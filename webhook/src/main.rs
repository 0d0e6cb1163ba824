//! The `gpuclaim-webhook` binary.

use clap::Parser;
use gpuclaim_model::admit;
use gpuclaim_service::{Service, feed, scheduler};
use gpuclaim_webhook::gpu::{self, Admission};
use gpuclaim_webhook::server::{self, Hooks};
use gpuclaim_webhook::sticky;

/// gpuclaim's admission server
#[derive(Parser)]
#[command(version, mut_arg("tls_dir", |flag| flag.required_unless_present("print_settings")))]
struct Args {
    #[command(flatten)]
    server: server::Args,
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
    let service = Service::start("gpuclaim-webhook", &args.service).await?;
    let admission = Admission::new(service.client.clone(), service.settings.rules());
    let hooks = sticky::add_hooks(admission.add_hooks(Hooks::default()), &service);
    let check = service.readiness.check("ledger");
    let news = feed::news(&service.client, &admit::kinds(), check, gpu::is_essential);
    let is_scheduler_up = scheduler::follow(&service.client, &service.namespace).await;
    // The ledger stays on this thread: the allocator keeps a heap for each thread that builds a part of it.
    let served = tokio::select! {
        served = server::serve(&service, &args.server, hooks) => served,
        () = admission.follow(news) => Ok(()),
        () = admission.follow_scheduler(is_scheduler_up) => Ok(()),
    };
    service.stop().await;
    Ok(served?)
}
