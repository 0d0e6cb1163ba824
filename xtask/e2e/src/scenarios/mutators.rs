//! GPUs that are not in a pod's manifest, but that something else in the cluster adds to it.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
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

use crate::harness::{Build, Scenario, World, is_routed};
use crate::kinds::{LIMIT_RANGE, MUTATING_WEBHOOKS};
use crate::object::{Object, blank};
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(gpus_from_a_limit_range_are_booked),
        scenario!(gpus_from_a_later_webhook_do_not_slip_through).local(),
    ]
}

async fn gpus_from_a_limit_range_are_booked(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let limits = json!({"limits": [{"type": "Container", "default": {w.resource(): "1"}}]});
    w.create(blank(&w.key(LIMIT_RANGE, "gpus")).spec(limits)).await?;
    let routed = async || {
        ensure!(is_routed(&w.client.dry_run(&w.pod("plain")).await?.object), "it is not");
        Ok(())
    };
    w.eventually("a plain pod routed", routed).await?;
    w.create(w.pod("plain")).await?;
    w.pod_runs("plain", "n1").await?;
    w.claim_is("plain-gpu-0", "Attached", "n1").await.map(drop)
}

async fn gpus_from_a_later_webhook_do_not_slip_through(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    let gpus = json!({w.resource(): "2"});
    let value = json!({"requests": gpus, "limits": gpus});
    let patch = json!([{"op": "add", "path": "/spec/containers/0/resources", "value": value}]);
    let (client_config, _server) = serve(patch).await?;
    // Configurations run in the order of their names, and ours is `cozystack-gpu`.
    let hooks = &w.key(MUTATING_WEBHOOKS, "injector");
    w.create(blank(hooks).with(json!({"webhooks": [{
        "name": "injector.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": client_config,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": w.namespace}},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
    }]})))
    .await?;

    w.refused(w.pod("plain"), &["pod.gpu.cozystack.io", "mutating webhook"]).await?;
    w.refused(w.pod("padded").using("a"), &["pod.gpu.cozystack.io", &w.resource()]).await?;
    w.delete(hooks).await
}

/// A webhook on loopback that answers every review with `patch`. Returns how to reach it.
async fn serve(patch: Value) -> Result<(Value, JoinSet<()>)> {
    let identity = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
    let provider = crate::provider();
    let tls = ServerConfig::builder_with_provider(provider)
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
        while let Ok((connection, _)) = listener.accept().await {
            let Ok(connection) = acceptor.accept(connection).await else { continue };
            let service = service_fn(|request| answer(request, &patch));
            let mut one_request = http1::Builder::new();
            one_request.keep_alive(false);
            // The API server reports a call that fails.
            let _ = one_request.serve_connection(TokioIo::new(connection), service).await;
        }
    });
    Ok((client_config, server))
}

async fn answer(request: Request<Incoming>, patch: &Value) -> Result<Response<Full<Bytes>>> {
    let review: Value = serde_json::from_slice(&request.collect().await?.to_bytes())?;
    let response = json!({
        "uid": review.at("/request/uid"), "allowed": true,
        "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string()),
    });
    let review = review.with(json!({"request": null, "response": response}));
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string().into())?)
}
