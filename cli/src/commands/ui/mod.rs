//! `ui`. A server takes the page's questions, and this task answers them: it alone has the connection and the ledger.

mod claims;
mod server;
mod source;
mod views;

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result};

use self::source::Source;
use crate::cluster::Cluster;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
}

pub async fn run(cluster: &Cluster, Args { port }: Args) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).with_context(|| {
        format!("cannot listen on port {port}. Leave out --port, or choose another")
    })?;
    let mut source = Source::open(cluster).await?;
    let (url, mut questions) = server::start(listener)?;
    output::aside(
        "Open this address. Whoever has it on this machine sees what you see. Ctrl-C ends it.",
    );
    output::line(url);
    loop {
        tokio::select! {
            () = source.follow() => {}
            question = questions.recv() => {
                let (question, reply) = question.context("the page's server has ended")?;
                // A page that gave up while the cluster was slow has asked again.
                if !reply.is_closed() {
                    let _ = reply.send(views::answer(&mut source, &question).await);
                }
            }
        }
    }
}
