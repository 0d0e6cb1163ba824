//! Somebody else's admission webhook, on loopback.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::object::Object;

/// Serves until it is dropped.
pub struct Hook {
    client_config: Value,
    _server: JoinSet<()>,
}

impl Hook {
    /// It allows every request, once `decide` has returned the further fields of the response.
    pub async fn serve<F: Future<Output = Value> + Send>(
        decide: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> Result<Self> {
        let identity = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        let tls = ServerConfig::builder_with_provider(crate::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], identity.signing_key.into())?;
        let acceptor = TlsAcceptor::from(Arc::new(tls));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let client_config = json!({
            "url": format!("https://{}/", listener.local_addr()?),
            "caBundle": BASE64_STANDARD.encode(identity.cert.pem()),
        });
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                let (acceptor, decide) = (acceptor.clone(), decide.clone());
                connections.spawn(async move {
                    let Ok(connection) = acceptor.accept(connection).await else { return };
                    let service = service_fn(|request| answer(request, decide.clone()));
                    // The API server reports a call that fails.
                    let _ = http1::Builder::new()
                        .serve_connection(TokioIo::new(connection), service)
                        .await;
                });
            }
        });
        Ok(Self { client_config, _server: server })
    }

    /// The fields of a webhook configuration, for one rule in one namespace.
    pub fn registration(&self, namespace: &str, rule: Value) -> Value {
        json!({"webhooks": [{
            "name": "hook.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
            "clientConfig": self.client_config, "rules": [rule],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        }]})
    }
}

async fn answer<F: Future<Output = Value>>(
    request: Request<Incoming>,
    decide: impl Fn(Value) -> F,
) -> Result<Response<Full<Bytes>>> {
    let mut review: Value = serde_json::from_slice(&request.collect().await?.to_bytes())?;
    let response = json!({"uid": review.at("/request/uid"), "allowed": true});
    let response = response.with(decide(review["request"].take()).await);
    let review = review.with(json!({"request": null, "response": response}));
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string().into())?)
}
