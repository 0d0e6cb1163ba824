//! The certificates of the extender and of its one client, in a Secret that the scheduler mounts.
//!
//! Their CA signs these two and its key is thrown away, so nobody else can ever be let in. They do not
//! expire, since kube-scheduler reads its CA only when it starts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gpuclaim_service::crypto::provider;
use gpuclaim_service::retry::{Backoff, within};
use gpuclaim_service::{Check, Lenient, Service};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::time::sleep;

use crate::reconciler::Calls;

/// The scheduler is told to expect this name, at whichever address it calls.
const SERVER_NAME: &str = "gpuclaim-extender";
const CALL_DEADLINE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_secs(30);

type Data = BTreeMap<String, ByteString>;

pub struct Certificates {
    pub server: ServerConfig,
    pub client: ClientConfig,
    data: Data,
}

pub struct Store {
    secrets: Api<Lenient<Secret>>,
    name: String,
}

pub fn server_name() -> ServerName<'static> {
    SERVER_NAME.try_into().expect("a DNS name")
}

impl Store {
    pub fn new(service: &Service, name: &str) -> Self {
        Self {
            secrets: Api::namespaced(service.client.clone(), &service.namespace),
            name: name.into(),
        }
    }

    /// Tries until the Secret holds good certificates, and makes it if it is missing.
    pub async fn load(&self, check: &Check) -> Certificates {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
        loop {
            let error = match self.read_or_create(issue).await.and_then(Certificates::read) {
                Ok(certificates) => return certificates,
                Err(error) => format!("cannot use the Secret {}: {error:#}", self.name),
            };
            tracing::warn!(cause = error, "the extender does not serve yet; trying again");
            check.not_ready(error);
            sleep(backoff.pause(None)).await;
        }
    }

    /// Puts a deleted Secret back, so that a later replica or scheduler gets the same. It returns when
    /// somebody has stored other certificates, which takes a restart.
    pub async fn keep(&self, served: &Certificates) -> anyhow::Error {
        loop {
            sleep(LOOK_EVERY).await;
            match self.read_or_create(|| Ok(served.data.clone())).await.and_then(Certificates::read)
            {
                Ok(stored) if stored.data != served.data => {
                    return anyhow!(
                        "the Secret {} has new certificates; ending, to start with those",
                        self.name
                    );
                }
                Ok(_) => {}
                Err(error) => tracing::warn!(
                    secret = self.name,
                    cause = format!("{error:#}"),
                    "cannot check the extender's certificates"
                ),
            }
        }
    }

    async fn read_or_create(&self, data: impl Fn() -> Result<Data>) -> Result<Data> {
        if let Some(secret) = within(CALL_DEADLINE, self.secrets.get_opt(&self.name)).await? {
            return Ok(secret.0.data.unwrap_or_default());
        }
        let mut secret = Secret { data: Some(data()?), ..Secret::default() };
        secret.metadata.name = Some(self.name.clone());
        secret
            .labels_mut()
            .insert("app.kubernetes.io/managed-by".into(), "gpuclaim-controller".into());
        let stored = match within(
            CALL_DEADLINE,
            self.secrets.create(&Calls::post_params(), &Lenient(secret)),
        )
        .await
        {
            // Another replica was faster.
            Err(error) if error.code() == Some(409) => {
                within(CALL_DEADLINE, self.secrets.get(&self.name)).await?
            }
            created => created?,
        };
        Ok(stored.0.data.unwrap_or_default())
    }
}

impl Certificates {
    fn read(data: Data) -> Result<Self> {
        let bad = |key: &str| format!("{key} is missing or no PEM; mend it, or delete the Secret");
        let pem = |key: &str| data.get(key).map_or(&[][..], |bytes| &bytes.0);
        let chain = |key: &str| {
            let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem(key)).collect();
            chain.ok().filter(|chain| !chain.is_empty()).with_context(|| bad(key))
        };
        let private = |key: &str| PrivateKeyDer::from_pem_slice(pem(key)).with_context(|| bad(key));
        let mut roots = RootCertStore::empty();
        chain("ca.crt")?.into_iter().try_for_each(|it| roots.add(it))?;
        let (roots, provider) = (Arc::new(roots), Arc::new(provider()));
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain("server.crt")?, private("server.key")?)?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain("client.crt")?, private("client.key")?)?;
        Ok(Self { server, client, data })
    }
}

fn issue() -> Result<Data> {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "gpuclaim-extender CA");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let mut texts = vec![("ca.crt".to_owned(), authority.pem())];
    for (role, name, purpose) in [
        ("server", SERVER_NAME, ExtendedKeyUsagePurpose::ServerAuth),
        ("client", "gpuclaim-scheduler", ExtendedKeyUsagePurpose::ClientAuth),
    ] {
        let (mut params, key) = (CertificateParams::new([name.to_owned()])?, KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, name);
        (params.extended_key_usages, params.use_authority_key_identifier_extension) =
            (vec![purpose], true);
        texts.push((format!("{role}.crt"), params.signed_by(&key, &authority)?.pem()));
        texts.push((format!("{role}.key"), key.serialize_pem()));
    }
    Ok(texts.into_iter().map(|(key, pem)| (key, ByteString(pem.into()))).collect())
}
