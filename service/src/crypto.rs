//! The cryptography in use, which is also that of the client for the API server.

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but a second provider would break kube's choice of one"
)]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
