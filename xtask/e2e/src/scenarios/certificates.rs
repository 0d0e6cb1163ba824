//! The webhook's own certificates, with two replicas and the chart's rights.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::harness::{Scenario, Setup, World};
use crate::kinds::{Key, Kind, MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS};
use crate::object::Object;
use crate::scenario;

/// For scenarios that disturb the services themselves.
pub const OPERATIONS: Setup =
    Setup { name: "operations", values: &["webhook.tls.overlap=5s"], kubevirt: true, dra: "stock" };

const SECRET: Kind = Kind::namespaced("v1", "Secret", "secrets");
const SERVICE: &str = "gpuclaim-webhook.gpuclaim-system.svc";
const REPLICAS: [&str; 2] = ["webhook-0", "webhook-1"];
const BETWEEN_CALLS: Duration = Duration::from_millis(20);

pub fn scenarios() -> Vec<Scenario> {
    [
        scenario!(certificates_are_renewed_under_load_with_no_failed_call),
        scenario!(certificates_outlive_a_restart_and_ca_bundle_is_put_back),
        scenario!(certificates_never_go_into_a_secret_of_the_user),
    ]
    .map(|scenario| scenario.on(&OPERATIONS).alone())
    .into()
}

async fn certificates_are_renewed_under_load_with_no_failed_call(w: &World) -> Result<()> {
    let admin = &w.cluster.admin;
    let renewals = async {
        let first = settled(w).await?;
        admin.delete(&secret()).await?;
        let second = renewed(w, &first).await?;
        let certificate = decoded(w.get(&secret()).await?.text("/data/tls.crt"))?;
        let half = BASE64_STANDARD.encode(&certificate[..certificate.len() / 2]);
        admin.patch(&secret(), json!({"data": {"tls.crt": half}})).await?;
        renewed(w, &second).await.map(drop)
    };
    let mut rounds = 0;
    let load = async {
        loop {
            // The API server keeps its connections, so new ones are made beside its calls.
            admin.dry_run(&w.claim("load", 1)).await.context("a call failed")?;
            served(w).await.context("a handshake failed")?;
            rounds += 1;
            tokio::time::sleep(BETWEEN_CALLS).await;
        }
    };
    let outcome = tokio::select! {
        outcome = renewals => outcome,
        failure = load => failure,
    };
    w.note(format!("{rounds} calls, and as many handshakes with each replica"));
    outcome?;
    ensure!(rounds > 0, "no call was made");
    Ok(())
}

async fn certificates_outlive_a_restart_and_ca_bundle_is_put_back(w: &World) -> Result<()> {
    let before = settled(w).await?;
    w.local()?.stop("webhook").await?;
    w.local()?.start("webhook").await?;
    let remove = json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]);
    for key in configurations() {
        w.client.call(Method::PATCH, &key.path(), "application/json-patch+json", &remove).await?;
    }
    ensure!(settled(w).await? == before, "the certificate was replaced");

    // What Flux and Argo CD compare with their manifests is the fields that they own.
    for key in configurations() {
        let configuration = w.get(&key).await?;
        let managers = configuration.items("/metadata/managedFields").iter();
        let ours = managers.filter(|entry| entry["manager"] == "gpuclaim-webhook");
        let fields: HashSet<_> = ours
            .flat_map(|entry| entry.entries("/fieldsV1/f:webhooks"))
            .map(|(_, hook)| hook)
            .collect();
        // The last two are how it makes a hook fail closed. The chart sets neither on those hooks.
        let expected = [json!({}), json!({"f:rules": {}}), json!({"f:objectSelector": {}})]
            .map(|more| more.with(json!({"f:clientConfig": {"f:caBundle": {}}})));
        ensure!(fields == expected.iter().collect(), "in {key}, the webhook owns {fields:?}");
    }
    Ok(())
}

async fn certificates_never_go_into_a_secret_of_the_user(w: &World) -> Result<()> {
    let before = settled(w).await?;
    let label = "app.kubernetes.io/managed-by";
    let users = json!({"metadata": {"labels": {label: null}}, "data": {"tls.key": "bWluZQ=="}});
    let stored = w.patch(&secret(), users).await?;
    let local = w.local()?;
    w.eventually("both replicas say why they stop renewing", async || {
        for replica in REPLICAS {
            let log = std::fs::read_to_string(local.path(&format!("{replica}.log")))?;
            ensure!(log.contains("so it is left alone"), "{replica} has not");
        }
        Ok(())
    })
    .await?;
    ensure!(w.get(&secret()).await? == stored, "the Secret was changed");
    ensure!(served(w).await? == [before.clone()].into(), "another certificate is served");
    w.delete(&secret()).await?;
    renewed(w, &before).await.map(drop)
}

fn secret() -> Key {
    SECRET.key("gpuclaim-system", "gpuclaim-webhook-tls")
}

fn configurations() -> [Key; 2] {
    [MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS].map(|kind| kind.key("", "cozystack-gpu"))
}

fn decoded(text: &str) -> Result<Vec<u8>> {
    Ok(BASE64_STANDARD.decode(text)?)
}

fn ca_bundle(hook: &Value) -> Result<Vec<u8>> {
    decoded(hook.text("/clientConfig/caBundle"))
}

/// Waits until a certificate other than `old` is served, and the old one's CA is no longer trusted.
async fn renewed(w: &World, old: &[u8]) -> Result<Vec<u8>> {
    w.eventually("a new certificate", async || {
        ensure!(!served(w).await?.contains(old), "the old one is served");
        Ok(())
    })
    .await?;
    settled(w).await
}

/// Waits until both replicas serve the Secret's certificate and every hook trusts its CA alone. Returns it.
async fn settled(w: &World) -> Result<Vec<u8>> {
    w.eventually("one certificate everywhere", async || {
        let stored = w.get(&secret()).await?;
        let certificate = CertificateDer::from_pem_slice(&decoded(stored.text("/data/tls.crt"))?)?;
        for key in configurations() {
            for hook in w.get(&key).await?.items("/webhooks") {
                let is_alone = ca_bundle(hook)? == decoded(stored.text("/data/ca.crt"))?;
                ensure!(is_alone, "{} has another caBundle", hook["name"]);
            }
        }
        ensure!(served(w).await? == [certificate.to_vec()].into(), "a replica serves another");
        Ok(certificate.to_vec())
    })
    .await
}

/// What the replicas show to a new connection that trusts only the `caBundle` from a moment before.
async fn served(w: &World) -> Result<BTreeSet<Vec<u8>>> {
    let bundle = ca_bundle(w.get(&configurations()[1]).await?.at("/webhooks/0"))?;
    let mut roots = rustls::RootCertStore::empty();
    for authority in CertificateDer::pem_slice_iter(&bundle) {
        roots.add(authority?)?;
    }
    let provider = crate::provider();
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();

    let mut served = BTreeSet::new();
    for replica in REPLICAS {
        let url = std::fs::read_to_string(w.local()?.path(&format!("{replica}.url")))?;
        let address: SocketAddr = url.trim_start_matches("https://").parse()?;
        let connector = TlsConnector::from(Arc::new(config.clone()));
        let handshake =
            connector.connect(ServerName::try_from(SERVICE)?, TcpStream::connect(address).await?);
        let stream =
            tokio::time::timeout(Duration::from_secs(30), handshake).await?.context(replica)?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        served.insert(chain.first().context("no certificate was shown")?.to_vec());
    }
    Ok(served)
}
