//! Simulated nodes and KubeVirt, and the scenarios that run on them.
//!
//! Objects are plain JSON here, as a `kubectl` user sees them. Nothing is shared with the code under test, so a
//! misspelt field in the product cannot agree with itself, and a malformed object cannot stop a watch.

pub mod browser;
pub mod chaos;
pub mod client;
pub mod demo;
pub mod harness;
pub mod kinds;
pub mod mirror;
pub mod object;
pub mod scenarios;
pub mod simulator;
pub mod upgrade;

use tokio::signal::unix::{SignalKind, signal};

/// Where gpuclaim is installed.
pub const SYSTEM_NAMESPACE: &str = "gpuclaim-system";

/// Takes over SIGINT, SIGTERM and SIGHUP at once; the future resolves when one of them arrives.
pub fn interruption() -> anyhow::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange; kube and our services use it too"
)]
pub fn provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
