//! The real server on loopback, and a client that trusts it.

#![allow(
    dead_code,
    clippy::unwrap_used,
    reason = "test support, of which each test file uses a part"
)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use gpuclaim_service::CancellationToken;
use gpuclaim_webhook::server::{Hooks, Server};
use gpuclaim_webhook::tls::Certificates;
use serde_json::{Value, json};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// A self-signed certificate for 127.0.0.1 and its key, as PEM.
pub fn new_pair() -> (String, String) {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, format!("{:x?}", &key.public_key_raw()[1..5]));
    (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
}

/// A review of the creation of `object`.
pub fn review_of(object: Value) -> String {
    let request =
        json!({"uid": "u1", "operation": "CREATE", "namespace": "team", "object": object});
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
}

pub struct TestServer {
    pub address: SocketAddr,
    pub certificates: Certificates,
    /// The first certificate served, as PEM.
    pub certificate: String,
    pub shutdown: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl TestServer {
    pub fn start(hooks: Hooks) -> Self {
        let (certificate, key) = new_pair();
        let certificates = Certificates::default();
        certificates.install(certificate.as_bytes(), key.as_bytes()).unwrap();
        let server = Server::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (address, shutdown) = (server.address(), CancellationToken::new());
        let (served, stop) = (certificates.clone(), shutdown.clone());
        let thread = std::thread::spawn(move || {
            tokio::runtime::Runtime::new()
                .unwrap()
                .block_on(server.run(&served, hooks, stop))
                .unwrap();
        });
        Self { address, certificates, certificate, shutdown, thread: Some(thread) }
    }

    /// The status and body of the answer.
    pub fn post(&self, route: &str, body: impl AsRef<[u8]>) -> (u16, String) {
        self.post_trusting(&[&self.certificate], route, body.as_ref()).unwrap()
    }

    /// Posts over a new connection that trusts only `roots`.
    pub fn post_trusting(
        &self,
        roots: &[&String],
        route: &str,
        body: &[u8],
    ) -> Result<(u16, String), ureq::Error> {
        let roots: Vec<_> =
            roots.iter().map(|pem| Certificate::from_pem(pem.as_bytes()).unwrap()).collect();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(gpuclaim_webhook::tls::provider()))
            .root_certs(RootCerts::new_with_certs(&roots));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let mut response = agent.post(format!("https://{}{route}", self.address)).send(body)?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.shutdown.cancel();
        let served = self.thread.take().map(JoinHandle::join);
        assert!(matches!(served, Some(Ok(()))) || std::thread::panicking());
    }
}
