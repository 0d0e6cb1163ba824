//! `/healthz`, `/readyz` and `/metrics`.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use actix_web::dev::ServerHandle;
use actix_web::{App, HttpResponse, HttpServer, web};
use prometheus::{Registry, TextEncoder};
use tokio_util::sync::CancellationToken;

use crate::printable;

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// The named checks behind `/readyz`. A service is ready when it has checks and all of them pass.
#[derive(Clone, Debug, Default)]
pub struct Readiness {
    /// For each check, why it is not ready.
    checks: Arc<Mutex<BTreeMap<String, Option<String>>>>,
    shutdown: CancellationToken,
}

/// One thing that must hold for a service to be ready.
#[derive(Clone, Debug)]
pub struct Check {
    name: String,
    readiness: Readiness,
}

impl Readiness {
    pub(crate) fn new(shutdown: CancellationToken) -> Self {
        Self { checks: Arc::default(), shutdown }
    }

    /// Adds a check that is not ready yet. Add all checks before any of them can pass.
    pub fn check(&self, name: impl Into<String>) -> Check {
        let check = Check { name: name.into(), readiness: self.clone() };
        check.not_ready("starting");
        check
    }

    /// One line for each reason not to be ready.
    pub fn obstacles(&self) -> Vec<String> {
        if self.shutdown.is_cancelled() {
            return vec!["shutting down".into()];
        }
        let checks = self.lock();
        if checks.is_empty() {
            return vec!["starting".into()];
        }
        checks
            .iter()
            .filter_map(|(name, why)| Some(format!("{name}: {}", printable(why.as_ref()?))))
            .collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Option<String>>> {
        self.checks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Check {
    pub fn ready(&self) {
        self.readiness.lock().insert(self.name.clone(), None);
    }

    pub fn not_ready(&self, why: impl Into<String>) {
        self.readiness.lock().insert(self.name.clone(), Some(why.into()));
    }
}

/// Runs on a thread of its own, so that a busy service still answers.
pub(crate) struct ProbeServer {
    pub(crate) address: SocketAddr,
    handle: ServerHandle,
}

impl ProbeServer {
    pub(crate) fn start(
        address: SocketAddr,
        readiness: Readiness,
        registry: Registry,
    ) -> std::io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        let address = listener.local_addr()?;
        let (readiness, registry) = (web::Data::new(readiness), web::Data::new(registry));
        let app = move || {
            App::new()
                .app_data(readiness.clone())
                .app_data(registry.clone())
                .route("/healthz", web::get().to(async || "ok\n"))
                .route("/readyz", web::get().to(readyz))
                .route("/metrics", web::get().to(metrics))
        };
        let server = HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run();
        let handle = server.handle();
        tokio::spawn(server);
        Ok(Self { address, handle })
    }

    pub(crate) async fn stop(self) {
        self.handle.stop(false).await;
    }
}

async fn readyz(readiness: web::Data<Readiness>) -> HttpResponse {
    let obstacles = readiness.obstacles();
    if obstacles.is_empty() {
        return HttpResponse::Ok().content_type(PLAIN_TEXT).body("ok\n");
    }
    HttpResponse::ServiceUnavailable().content_type(PLAIN_TEXT).body(obstacles.join("\n") + "\n")
}

async fn metrics(registry: web::Data<Registry>) -> HttpResponse {
    match TextEncoder::new().encode_to_string(&registry.gather()) {
        Ok(text) => HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(text),
        Err(error) => {
            HttpResponse::InternalServerError().content_type(PLAIN_TEXT).body(error.to_string())
        }
    }
}
