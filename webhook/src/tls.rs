//! The serving certificate, which can be swapped while connections are made.
//!
//! A pair is served only after it has been checked, so a half-written one leaves the old in place.

mod folder;

use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};

use gpuclaim_service::{Service, metrics};
use jiff::Timestamp;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use x509_cert::der::Decode;

pub use folder::Folder;

/// Where the certificate comes from.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "tls")]
pub struct Args {
    /// Folder with tls.crt and tls.key, which are read again when they change
    #[arg(long, value_name = "DIR")]
    pub tls_dir: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("tls.crt does not hold a complete PEM certificate: {0}")]
    Certificate(String),
    #[error("tls.key does not hold a complete PEM private key: {0}")]
    Key(pem::Error),
    #[error("tls.key does not fit tls.crt: {0}")]
    Mismatch(rustls::Error),
    #[error("cannot set up TLS: {0}")]
    Setup(rustls::Error),
}

/// Loads the certificate and keeps it current in the background.
pub fn start(service: &Service, args: &Args) -> Result<Certificates, TlsError> {
    let check = service.readiness.check("tls");
    let certificates = Certificates::default();
    tokio::spawn(Folder::load(&args.tls_dir, certificates.clone())?.follow());
    check.ready();
    Ok(certificates)
}

/// The pair being served. Until one is installed, handshakes fail.
#[derive(Clone, Debug, Default)]
pub struct Certificates(Arc<RwLock<Option<Arc<CertifiedKey>>>>);

impl Certificates {
    /// Serves this PEM pair to new connections, if it is whole and its halves fit.
    pub fn install(&self, certificate: &[u8], key: &[u8]) -> Result<(), TlsError> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate).collect();
        let chain = chain.map_err(|error| TlsError::Certificate(error.to_string()))?;
        let expires =
            expiry(chain.first().ok_or_else(|| TlsError::Certificate("none was found".into()))?)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(TlsError::Key)?;
        let pair = CertifiedKey::from_der(chain, key, &provider()).map_err(TlsError::Mismatch)?;
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(pair));
        metrics::CERTIFICATE_EXPIRY.gauge().record(expires.as_second(), &[]);
        tracing::info!(%expires, "serving a new certificate");
        Ok(())
    }

    pub(crate) fn server_config(&self) -> Result<ServerConfig, TlsError> {
        let builder = ServerConfig::builder_with_provider(Arc::new(provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(TlsError::Setup)?;
        Ok(builder.with_no_client_auth().with_cert_resolver(Arc::new(self.clone())))
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// The cryptography in use, which is also that of the client for the API server.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but a second provider would break kube's choice of one"
)]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn expiry(certificate: &CertificateDer<'_>) -> Result<Timestamp, TlsError> {
    let parsed = x509_cert::Certificate::from_der(certificate)
        .map_err(|error| TlsError::Certificate(error.to_string()))?;
    let since_epoch = parsed.tbs_certificate.validity.not_after.to_unix_duration();
    Ok(Timestamp::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(Timestamp::MAX))
}
