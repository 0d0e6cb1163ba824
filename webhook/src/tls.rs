//! The serving certificate, which can be swapped while connections are made.
//!
//! A pair is served only after it has been checked, so a half-written one leaves the old in place.

mod folder;
mod keyring;
mod managed;

use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use gpuclaim_service::flags::{duration_between, object_name};
use gpuclaim_service::{Service, metrics};
use jiff::Timestamp;
use rustls::ServerConfig;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use x509_cert::der::Decode;

pub use gpuclaim_service::crypto::provider;

pub use self::folder::Folder;
use self::keyring::Terms;
use self::managed::Managed;

/// A renewal takes two overlaps, and starts with a third of the lifetime left.
const OVERLAPS_PER_LIFETIME: u32 = 9;

/// Where the certificate comes from.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "tls")]
pub struct Args {
    /// Folder with tls.crt and tls.key, which are read again when they change
    #[arg(long, value_name = "DIR", required_unless_present = "tls_secret")]
    pub tls_dir: Option<PathBuf>,

    /// Issue and renew certificates, and keep them in this Secret of our namespace
    #[arg(
        long,
        value_name = "NAME",
        value_parser = object_name,
        conflicts_with = "tls_dir",
        requires_all = ["tls_dns_name", "webhook_configuration"]
    )]
    pub tls_secret: Option<String>,

    /// With --tls-secret: a name or address under which we are called; may be repeated
    #[arg(long, value_name = "NAME", value_parser = server_name, conflicts_with = "tls_dir")]
    pub tls_dns_name: Vec<ServerName<'static>>,

    /// Our mutating and validating configuration. We make their hooks fail closed after a first install, and
    /// with --tls-secret keep their caBundle current
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub webhook_configuration: Option<String>,

    /// With --tls-secret: how long a certificate lasts; it is renewed after two thirds of that
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = period)]
    pub tls_lifetime: Duration,

    /// With --tls-secret: how long a CA is trusted before and after its certificate is served
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = period)]
    pub tls_overlap: Duration,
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
    #[error(
        "--tls-lifetime must be at least {OVERLAPS_PER_LIFETIME} times --tls-overlap, to leave time for a renewal"
    )]
    ShortLifetime,
    #[error("pass --tls-dir, or --tls-secret with --tls-dns-name and --webhook-configuration")]
    NoSource,
}

/// Loads the certificate and keeps it current in the background.
pub fn start(service: &Service, args: &Args) -> Result<Certificates, TlsError> {
    let check = service.readiness.check("tls");
    let certificates = Certificates::default();
    if let Some(folder) = &args.tls_dir {
        tokio::spawn(Folder::load(folder, certificates.clone())?.follow());
        check.ready();
        return Ok(certificates);
    }
    if args.tls_lifetime < args.tls_overlap * OVERLAPS_PER_LIFETIME {
        return Err(TlsError::ShortLifetime);
    }
    let managed = Managed {
        client: service.client.clone(),
        namespace: service.namespace.clone(),
        secret: args.tls_secret.clone().ok_or(TlsError::NoSource)?,
        configuration: args.webhook_configuration.clone().ok_or(TlsError::NoSource)?,
        terms: Terms { names: args.tls_dns_name.clone(), lifetime: args.tls_lifetime },
        overlap: args.tls_overlap,
        certificates: certificates.clone(),
    };
    tokio::spawn(managed.run(check));
    Ok(certificates)
}

fn server_name(text: &str) -> Result<ServerName<'static>, &'static str> {
    text.to_owned().try_into().map_err(|_| "write a DNS name or an IP address, with no port")
}

fn period(text: &str) -> Result<Duration, String> {
    duration_between(text, "1s", "3650d")
}

/// The pair being served. Until one is installed, handshakes fail.
#[derive(Clone, Debug, Default)]
pub struct Certificates(Arc<RwLock<Option<Arc<CertifiedKey>>>>);

impl Certificates {
    /// Serves this PEM pair to new connections, if it is whole and its halves fit.
    pub fn install(&self, certificate: &[u8], key: &[u8]) -> Result<(), TlsError> {
        let (pair, expires) = load_pair(certificate, key)?;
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

/// A PEM pair that is whole and whose halves fit, and when it expires.
fn load_pair(certificate: &[u8], key: &[u8]) -> Result<(CertifiedKey, Timestamp), TlsError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate).collect();
    let chain = chain.map_err(|error| TlsError::Certificate(error.to_string()))?;
    let expires =
        expiry(chain.first().ok_or_else(|| TlsError::Certificate("none was found".into()))?)?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(TlsError::Key)?;
    let pair = CertifiedKey::from_der(chain, key, &provider()).map_err(TlsError::Mismatch)?;
    Ok((pair, expires))
}

fn expiry(certificate: &CertificateDer<'_>) -> Result<Timestamp, TlsError> {
    let parsed = x509_cert::Certificate::from_der(certificate)
        .map_err(|error| TlsError::Certificate(error.to_string()))?;
    let since_epoch = parsed.tbs_certificate.validity.not_after.to_unix_duration();
    Ok(Timestamp::UNIX_EPOCH.checked_add(since_epoch).unwrap_or(Timestamp::MAX))
}
