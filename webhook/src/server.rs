//! The HTTPS server around the hooks: limits, errors, metrics, spans, and the drain on shutdown.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::{StatusCode, header};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use gpuclaim_service::{CancellationToken, Service, metrics, printable};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram};
use serde_json::Value;
use tracing::{Instrument, Span, field};

use crate::fail_closed;
use crate::review::{Answer, BadRequest, Review};
use crate::tls::{self, Certificates, TlsError};

/// A review holds an old and a new object of up to 3 MiB each.
pub const MAX_BODY_BYTES: usize = 8 << 20;
/// The longest that the API server waits for any webhook.
const BODY_DEADLINE: Duration = Duration::from_secs(30);
/// Longer than the API server keeps an idle connection (90 s): were we to close first, a call could be lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const DRAIN_SECONDS: u64 = 10;
const MAX_WORKERS: usize = 4;

/// The flags of the admission server.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "server")]
pub struct Args {
    /// Where admission reviews are served, over HTTPS
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:9443")]
    pub address: SocketAddr,

    #[command(flatten)]
    pub tls: tls::Args,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot serve reviews on {address}; choose another --address")]
    Listen { address: SocketAddr, source: std::io::Error },
    #[error("the admission server failed")]
    Run(#[source] std::io::Error),
}

type Hook =
    Arc<dyn Fn(Review) -> LocalBoxFuture<'static, Result<Answer, BadRequest>> + Send + Sync>;

/// The hooks, by route.
#[derive(Clone, Default)]
pub struct Hooks(Vec<(&'static str, Hook)>);

impl Hooks {
    /// Serves `hook` on `POST route`.
    pub fn route<F>(
        mut self,
        route: &'static str,
        hook: impl Fn(Review) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Answer, BadRequest>> + 'static,
    {
        self.0.push((route, Arc::new(move |review| hook(review).boxed_local())));
        self
    }
}

/// Serves `hooks` until the service shuts down and the reviews in flight are answered.
///
/// It adds the readiness checks `tls` and `hooks`, so add the service's other checks first.
pub async fn serve(service: &Service, args: &Args, hooks: Hooks) -> Result<(), ServeError> {
    let server = Server::bind(args.address)?;
    let certificates = tls::start(service, &args.tls)?;
    if let Some(configuration) = &args.tls.webhook_configuration {
        fail_closed::start(service, configuration.clone());
    }
    tracing::info!(address = %server.address(), "serving admission reviews");
    server.run(&certificates, hooks, service.shutdown.clone()).await
}

/// A bound port.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
}

impl Server {
    pub fn bind(address: SocketAddr) -> Result<Self, ServeError> {
        let bound = TcpListener::bind(address)
            .and_then(|listener| Ok(Self { address: listener.local_addr()?, listener }));
        bound.map_err(|source| ServeError::Listen { address, source })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown` is cancelled and the reviews in flight are answered.
    pub async fn run(
        self,
        certificates: &Certificates,
        hooks: Hooks,
        shutdown: CancellationToken,
    ) -> Result<(), ServeError> {
        let endpoints: Vec<_> =
            hooks.0.into_iter().map(|(route, hook)| Arc::new(Endpoint::new(route, hook))).collect();
        let app = move || {
            let unknown = async || plain(StatusCode::NOT_FOUND, "no hook has this route");
            endpoints.iter().cloned().fold(
                App::new().default_service(web::to(unknown)),
                |app, endpoint| {
                    let resource = web::resource(endpoint.route);
                    app.service(
                        resource
                            .post(move |request, body| Arc::clone(&endpoint).handle(request, body)),
                    )
                },
            )
        };
        let server = HttpServer::new(app)
            .workers(std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS))
            .tcp_nodelay(true)
            .keep_alive(IDLE_TIMEOUT)
            .client_request_timeout(IDLE_TIMEOUT)
            .tls_handshake_timeout(HANDSHAKE_DEADLINE)
            .shutdown_signal(shutdown.cancelled_owned())
            .shutdown_timeout(DRAIN_SECONDS)
            .listen_rustls_0_23(self.listener, certificates.server_config()?)
            .map_err(ServeError::Run)?
            .run();
        server.await.map_err(ServeError::Run)
    }
}

struct Endpoint {
    route: &'static str,
    hook: Hook,
    duration: Histogram<f64>,
    verdicts: Counter<u64>,
}

/// Why a request got no verdict.
#[derive(Debug, thiserror::Error)]
enum Rejection {
    #[error("the review is larger than {} MiB", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error(transparent)]
    Malformed(#[from] BadRequest),
}

impl Endpoint {
    fn new(route: &'static str, hook: Hook) -> Self {
        let verdicts = metrics::ADMISSION_VERDICTS.counter();
        // An alert on an increase needs the series to exist before its first event.
        for verdict in ["malformed", "too_large"] {
            verdicts.add(0, &[KeyValue::new("hook", route), KeyValue::new("verdict", verdict)]);
        }
        Self { route, hook, duration: metrics::ADMISSION_DURATION.histogram(), verdicts }
    }

    async fn handle(self: Arc<Self>, request: HttpRequest, body: web::Payload) -> HttpResponse {
        let started = Instant::now();
        let span = tracing::info_span!(
            "admit",
            otel.name = self.route,
            otel.kind = "server",
            hook = self.route,
            uid = field::Empty,
            namespace = field::Empty,
            name = field::Empty,
            verdict = field::Empty,
        );
        let (verdict, response) = match self.review(&request, body).instrument(span.clone()).await {
            Ok(review) => (verdict_of(&review), HttpResponse::Ok().json(review)),
            Err(rejection) => {
                span.in_scope(|| tracing::warn!(cause = %rejection, "rejected a request"));
                match rejection {
                    Rejection::TooLarge => {
                        ("too_large", plain(StatusCode::PAYLOAD_TOO_LARGE, &rejection.to_string()))
                    }
                    Rejection::Malformed(BadRequest(cause)) => {
                        ("malformed", plain(StatusCode::BAD_REQUEST, &cause))
                    }
                }
            }
        };
        span.record("verdict", verdict);
        let labels = [KeyValue::new("hook", self.route), KeyValue::new("verdict", verdict)];
        self.duration.record(started.elapsed().as_secs_f64(), &labels[..1]);
        self.verdicts.add(1, &labels);
        response
    }

    async fn review(&self, request: &HttpRequest, body: web::Payload) -> Result<Value, Rejection> {
        let review = Review::parse(&read_body(request, body).await?)?;
        for (name, text) in
            [("uid", &review.uid), ("namespace", &review.namespace), ("name", &review.name)]
        {
            Span::current().record(name, format!("{text:.253}"));
        }
        let (uid, original) = (review.uid.clone(), Arc::clone(&review.object));
        let given = (self.hook)(review).await?;
        let answer = given.to_review(&uid, &original);
        // Freeing two copies of a pod is slow, and can wait until it is answered.
        actix_web::rt::spawn(async move { drop((given, original)) });
        match answer["response"]["status"]["message"].as_str() {
            Some(refusal) => tracing::info!(refusal, "refused"),
            None => tracing::debug!("{}", verdict_of(&answer)),
        }
        Ok(answer)
    }
}

async fn read_body(request: &HttpRequest, body: web::Payload) -> Result<web::Bytes, Rejection> {
    let announced = request
        .headers()
        .get(header::CONTENT_LENGTH)
        .and_then(|length| length.to_str().ok()?.parse().ok());
    if announced.is_some_and(|length: u64| length > MAX_BODY_BYTES as u64) {
        return Err(Rejection::TooLarge);
    }
    match tokio::time::timeout(BODY_DEADLINE, body.to_bytes_limited(MAX_BODY_BYTES)).await {
        Ok(Ok(Ok(bytes))) => Ok(bytes),
        Ok(Ok(Err(error))) => Err(BadRequest(format!("the body broke off: {error}")).into()),
        Ok(Err(_)) => Err(Rejection::TooLarge),
        Err(_) => {
            Err(BadRequest(format!("the body did not arrive within {BODY_DEADLINE:?}")).into())
        }
    }
}

fn verdict_of(review: &Value) -> &'static str {
    match &review["response"] {
        response if response["allowed"] == false => "refused",
        response if response["patch"].is_string() => "patched",
        _ => "allowed",
    }
}

fn plain(status: StatusCode, message: &str) -> HttpResponse {
    HttpResponse::build(status)
        .content_type("text/plain; charset=utf-8")
        .body(format!("{}\n", printable(message)))
}
