//! The scheduler's extender. Every replica serves it: the leader's engine answers, and a standby forwards.

mod certificates;
mod forward;
mod inbox;
mod server;
mod wire;

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use gpuclaim_service::Service;
use gpuclaim_service::flags::object_name;
use tokio::sync::watch;

pub use self::inbox::{Asked, Inbox};

/// The flags of the extender.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "extender")]
pub struct Args {
    /// Where the scheduler's calls are served, over mutual TLS [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    pub extender_address: Option<SocketAddr>,

    /// The Secret of our namespace with the extender's certificates; it is made if it is missing
    #[arg(long, value_name = "NAME", default_value = "gpuclaim-extender", value_parser = object_name)]
    pub extender_secret: String,

    /// Where the other replicas reach this one [default: the IP of --extender-address]
    #[arg(long, env = "POD_IP", value_name = "IP")]
    pub pod_ip: Option<IpAddr>,
}

impl Args {
    pub fn advertised(&self) -> Option<SocketAddr> {
        self.extender_address
            .map(|own| SocketAddr::new(self.pod_ip.unwrap_or(own.ip()), own.port()))
    }
}

/// Serves until the service shuts down. `leader` is where another replica answers, if one leads.
///
/// Booking does not wait for the certificates: until they are stored, the scheduler cannot start.
pub fn serve(
    service: &Service,
    args: &Args,
    inbox: Inbox,
    leader: watch::Receiver<Option<SocketAddr>>,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let listen = |address| {
        std::net::TcpListener::bind(address).with_context(|| {
            format!("cannot serve the extender on {address}; choose another --extender-address")
        })
    };
    let listener = args.extender_address.map(listen).transpose()?;
    let check = listener.as_ref().map(|_| service.readiness.check("extender"));
    let store = certificates::Store::new(service, &args.extender_secret);
    let (client, shutdown) = (service.client.clone(), service.shutdown.clone());
    Ok(async move {
        let (Some(listener), Some(check)) = (listener, check) else { return Ok(()) };
        let Some(certificates) = shutdown.run_until_cancelled(store.load(&check)).await else {
            return Ok(());
        };
        let forwarder = forward::Forwarder::new(certificates.client.clone(), leader);
        let extender = server::Extender::new(client, inbox, forwarder);
        let server = server::start(listener, certificates.server.clone(), extender, shutdown)?;
        check.ready();
        tokio::select! {
            served = server => served.context("the extender failed"),
            error = store.keep(&certificates) => Err(error),
        }
    })
}
