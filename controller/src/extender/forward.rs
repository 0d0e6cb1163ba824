//! Passes a call on to the leader, with the same client certificate as the scheduler's.

use std::net::SocketAddr;
use std::time::Duration;

use actix_web::web::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::sync::watch;

use super::certificates::server_name;
use super::wire::Verb;

/// Marks a call that must not be forwarded again.
pub const FORWARDED: &str = "gpuclaim-forwarded";
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);

pub struct Forwarder {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    leader: watch::Receiver<Option<SocketAddr>>,
}

impl Forwarder {
    pub fn new(tls: rustls::ClientConfig, leader: watch::Receiver<Option<SocketAddr>>) -> Self {
        let mut plain = HttpConnector::new();
        plain.enforce_http(false);
        plain.set_nodelay(true);
        plain.set_connect_timeout(Some(CONNECT_DEADLINE));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_only()
            .with_server_name_resolver(FixedServerNameResolver::new(server_name()))
            .enable_http1()
            .wrap_connector(plain);
        Self { client: Client::builder(TokioExecutor::new()).build(connector), leader }
    }

    /// The leader's status and body. Every verb may be sent again after an error.
    pub async fn send(&self, verb: Verb, body: Bytes) -> Result<(u16, Bytes), String> {
        let mut leader = self.leader.clone();
        let address = leader.borrow_and_update().ok_or("no replica holds the Lease")?;
        let call = async {
            let request = http::Request::post(format!("https://{address}/{}", verb.name()))
                .header(FORWARDED, "true");
            let response = self.client.request(request.body(Full::new(body))?).await?;
            anyhow::Ok((
                response.status().as_u16(),
                response.into_body().collect().await?.to_bytes(),
            ))
        };
        tokio::select! {
            reply = call => reply.map_err(|error| format!("{address}: {error:#}")),
            // A leader that hangs, or whose node has gone, closes no connection.
            _ = leader.changed() => Err("the leader has changed".into()),
        }
    }
}
