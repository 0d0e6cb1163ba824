//! The HTTPS server around the four verbs: limits, errors and metrics.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use gpuclaim_model::extender::{Answer, Call, Question};
use gpuclaim_model::objects::{Kind, Name};
use gpuclaim_service::retry::within;
use gpuclaim_service::{CancellationToken, feed, metrics, printable};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Inbox;
use super::forward::{FORWARDED, Forwarder};
use super::wire::{Parsed, Verb};

/// A pod of 3 MiB, and the names of 15,000 nodes.
const MAX_BODY_BYTES: usize = 8 << 20;
/// The scheduler gives up after 30 s, and then shows no reason of ours.
const CALL_DEADLINE: Duration = Duration::from_secs(28);
/// For a hand-over between two replicas.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const LEADER_POLL: Duration = Duration::from_millis(100);
const BIND_DEADLINE: Duration = Duration::from_secs(10);
/// Longer than the scheduler keeps an idle connection: were we to close first, a call could be lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Extender {
    client: kube::Client,
    inbox: Inbox,
    forwarder: Forwarder,
    calls: Counter<u64>,
    duration: Histogram<f64>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the call is larger than {} MiB", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error("{0}")]
    Malformed(String),
    #[error("{0}")]
    Unanswered(String),
}

pub fn start(
    listener: TcpListener,
    tls: rustls::ServerConfig,
    extender: Extender,
    shutdown: CancellationToken,
) -> std::io::Result<actix_web::dev::Server> {
    let extender = Arc::new(extender);
    let app = move || {
        let unknown = async || {
            plain(StatusCode::NOT_FOUND, "the verbs are filter, prioritize, preempt and bind")
        };
        Verb::ALL.into_iter().fold(App::new().default_service(web::to(unknown)), |app, verb| {
            let extender = Arc::clone(&extender);
            let handle = move |request, body| Arc::clone(&extender).handle(verb, request, body);
            app.service(web::resource(format!("/{}", verb.name())).post(handle))
        })
    };
    let server = HttpServer::new(app)
        .workers(1)
        .tcp_nodelay(true)
        .keep_alive(IDLE_TIMEOUT)
        .client_request_timeout(IDLE_TIMEOUT)
        .shutdown_signal(shutdown.cancelled_owned())
        .shutdown_timeout(1);
    Ok(server.listen_rustls_0_23(listener, tls)?.run())
}

impl Extender {
    pub fn new(client: kube::Client, inbox: Inbox, forwarder: Forwarder) -> Self {
        let calls = metrics::EXTENDER_CALLS.counter();
        // An increase shows only in a series that was there before.
        for verb in Verb::ALL {
            ["answered", "failed"]
                .into_iter()
                .for_each(|outcome| calls.add(0, &labels(verb, outcome)));
        }
        Self { client, inbox, forwarder, calls, duration: metrics::EXTENDER_DURATION.histogram() }
    }

    async fn handle(
        self: Arc<Self>,
        verb: Verb,
        request: HttpRequest,
        body: web::Payload,
    ) -> HttpResponse {
        let started = Instant::now();
        let late = || {
            Err(Failure::Unanswered(format!(
                "gpuclaim's controller had no answer within {CALL_DEADLINE:?}"
            )))
        };
        let answered = timeout(CALL_DEADLINE, self.answer(verb, &request, body))
            .await
            .unwrap_or_else(|_| late());
        let (outcome, response) = answered.unwrap_or_else(|failure| {
            let why = printable(&failure.to_string()).to_string();
            tracing::info!(verb = verb.name(), why, "a call of the scheduler failed");
            match (failure, verb.error_reply(&why)) {
                (Failure::TooLarge, _) => ("too_large", plain(StatusCode::PAYLOAD_TOO_LARGE, &why)),
                (Failure::Malformed(_), _) => ("malformed", plain(StatusCode::BAD_REQUEST, &why)),
                (_, Some(reply)) => ("failed", respond(StatusCode::OK, reply.into())),
                (_, None) => ("failed", plain(StatusCode::SERVICE_UNAVAILABLE, &why)),
            }
        });
        let labels = labels(verb, outcome);
        self.duration.record(started.elapsed().as_secs_f64(), &labels[..1]);
        self.calls.add(1, &labels);
        response
    }

    async fn answer(
        &self,
        verb: Verb,
        request: &HttpRequest,
        body: web::Payload,
    ) -> Result<(&'static str, HttpResponse), Failure> {
        let body = body.to_bytes_limited(MAX_BODY_BYTES).await.map_err(|_| Failure::TooLarge)?;
        let body =
            body.map_err(|error| Failure::Malformed(format!("the body broke off: {error}")))?;
        let (started, may_forward) = (Instant::now(), !request.headers().contains_key(FORWARDED));
        while !self.inbox.is_open() {
            let forwarded = if may_forward {
                self.forwarder.send(verb, body.clone()).await
            } else {
                Err("this replica does not lead".into())
            };
            match forwarded {
                Ok((status, reply)) => {
                    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
                    return Ok(("forwarded", respond(status, reply)));
                }
                Err(why) if started.elapsed() > LEADER_PATIENCE => {
                    return Err(Failure::Unanswered(format!(
                        "gpuclaim's controller has no leader that answers: {why}"
                    )));
                }
                Err(_) => sleep(LEADER_POLL).await,
            }
        }
        let parsed = verb.parse(&body).map_err(Failure::Malformed)?;
        let reply = self.ask(&parsed).await.map_err(Failure::Unanswered)?;
        Ok(("answered", respond(StatusCode::OK, reply.into())))
    }

    async fn ask(&self, parsed: &Parsed) -> Result<String, String> {
        let answer = self
            .inbox
            .ask(parsed.call.clone())
            .await
            .ok_or("gpuclaim's controller stopped leading during the call")?;
        if let (Answer::NotOurs, Question::Bind(node)) = (&answer, &parsed.call.question) {
            self.bind_unbooked(&parsed.call, node).await?;
        }
        parsed.reply(answer)
    }

    /// The scheduler leaves every bind of its profile to us, also that of a pod with no GPUs.
    async fn bind_unbooked(&self, Call { pod, uid, .. }: &Call, node: &Name) -> Result<(), String> {
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name, "uid": uid},
            "target": {"kind": "Node", "name": node},
        });
        let request = http::Request::post(format!(
            "{}/{}/binding",
            feed::path(Kind::Pod, &pod.namespace),
            pod.name
        ))
        .header(http::header::CONTENT_TYPE, "application/json")
        .body(binding.to_string().into_bytes());
        let call = async {
            self.client.request::<IgnoredAny>(request.map_err(kube::Error::HttpError)?).await
        };
        within(BIND_DEADLINE, call)
            .await
            .map(drop)
            .map_err(|error| format!("cannot bind the pod: {error}"))
    }
}

fn labels(verb: Verb, outcome: &'static str) -> [KeyValue; 2] {
    [KeyValue::new("verb", verb.name()), KeyValue::new("outcome", outcome)]
}

fn respond(status: StatusCode, body: web::Bytes) -> HttpResponse {
    let content_type =
        if status.is_success() { "application/json" } else { "text/plain; charset=utf-8" };
    HttpResponse::build(status).content_type(content_type).body(body)
}

fn plain(status: StatusCode, message: &str) -> HttpResponse {
    respond(status, format!("{message}\n").into())
}
