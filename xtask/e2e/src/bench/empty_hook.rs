//! The least that an admission server can do: take the body over TLS, and answer with fixed bytes.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use actix_web::{App, HttpServer, web};
use anyhow::Result;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

const ANSWER: &str =
    r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"allowed":true}}"#;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    address: SocketAddr,
    #[arg(long)]
    probe_address: SocketAddr,
    #[arg(long)]
    tls_dir: PathBuf,
}

/// Set up as the webhook's server is.
pub async fn serve(options: &Options) -> Result<()> {
    let chain = vec![CertificateDer::from_pem_file(options.tls_dir.join("tls.crt"))?];
    let key = PrivateKeyDer::from_pem_file(options.tls_dir.join("tls.key"))?;
    let tls = ServerConfig::builder_with_provider(gpuclaim_e2e::provider())
        .with_safe_default_protocol_versions()?;
    let server =
        HttpServer::new(|| App::new().default_service(web::to(async |_: web::Bytes| ANSWER)))
            .workers(std::thread::available_parallelism().map_or(1, usize::from).min(4))
            .tcp_nodelay(true)
            .keep_alive(Duration::from_secs(120))
            .bind_rustls_0_23(
                options.address,
                tls.with_no_client_auth().with_single_cert(chain, key)?,
            )?
            .bind(options.probe_address)?;
    Ok(server.run().await?)
}
