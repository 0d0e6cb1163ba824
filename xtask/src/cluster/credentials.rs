//! Certificates, tokens and kubeconfigs of a local cluster.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use super::Folder;

/// The CA of the API server's certificate.
pub const AUTHORITY: &str = "pki/ca.crt";

/// Writes `<pair>.crt` and `<pair>.key` for loopback and `name`, and their new CA to `authority`.
pub fn write_certificate(folder: &Folder, authority: &str, pair: &str, name: &str) -> Result<()> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "gpuclaim local cluster CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let names = ["127.0.0.1", "localhost", name].map(String::from);
    let certificate = CertificateParams::new(names)?.signed_by(&key, &issuer)?;
    folder.write(authority, &issuer.pem())?;
    folder.write(&format!("{pair}.crt"), &certificate.pem())?;
    folder.write(&format!("{pair}.key"), &key.serialize_pem())
}

pub fn write_service_account_keys(folder: &Folder) -> Result<()> {
    let key = KeyPair::generate()?;
    folder.write("pki/accounts.key", &key.serialize_pem())?;
    folder.write("pki/accounts.pub", &key.public_key_pem())
}

pub fn new_token() -> Result<String> {
    let mut bytes = [0; 24];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

pub fn write_kubeconfig(folder: &Folder, file: &str, server: &str, token: &str) -> Result<()> {
    let authority = BASE64_STANDARD.encode(folder.read(AUTHORITY)?);
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{
            "name": "local",
            "cluster": {"server": server, "certificate-authority-data": authority},
        }],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
        "current-context": "local",
    });
    folder.write(file, &serde_json::to_string_pretty(&config)?)?;
    Ok(fs::set_permissions(folder.path(file), fs::Permissions::from_mode(0o600))?)
}
