//! A faulty API server: a proxy on loopback that our services reach the real one through.
//!
//! It passes on the caller's own token, so their roles still apply.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::{StreamExt, stream};
use http::{Method, Request, Response, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{OnceCell, oneshot, watch};
use tokio::task::JoinSet;

use super::api_faults::ApiFaults;
pub use super::api_faults::Fault;
use super::checker::usage::Delivery;
use super::deliveries::Follower;

/// A request, with its whole body.
pub type Call = Request<Bytes>;
type Rule = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;
type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// Serves until it is dropped.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    /// Read at the first call: the proxy has to listen before its cluster is up.
    kubeconfig: PathBuf,
    upstream: OnceCell<kube::Client>,
    api_faults: watch::Sender<ApiFaults>,
    /// A change ends the watches that are open.
    cuts: watch::Sender<()>,
    notes: Mutex<Notes>,
}

struct Notes {
    dice: fastrand::Rng,
    calls: BTreeMap<&'static str, u64>,
    deleted_pods: BTreeSet<String>,
    deliveries: Vec<Delivery>,
    trap: Option<Trap>,
    rule: Rule,
    /// The faults that rules have chosen, and how often.
    ruled: BTreeMap<&'static str, u64>,
}

struct Trap {
    path: String,
    text: &'static str,
    sprung: oneshot::Sender<()>,
}

impl Proxy {
    /// Starts with no faults. `kubeconfig` will say where the API server is.
    pub async fn start(kubeconfig: &Path, seed: u64) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let notes = Notes {
            dice: fastrand::Rng::with_seed(seed),
            calls: BTreeMap::new(),
            deleted_pods: BTreeSet::new(),
            deliveries: Vec::new(),
            trap: None,
            rule: Box::new(|_| None),
            ruled: BTreeMap::new(),
        };
        let shared = Arc::new(Shared {
            kubeconfig: kubeconfig.into(),
            upstream: OnceCell::new(),
            api_faults: watch::Sender::default(),
            cuts: watch::Sender::default(),
            notes: Mutex::new(notes),
        });
        let mut server = JoinSet::new();
        server.spawn(Arc::clone(&shared).serve(listener));
        Ok(Self { address, shared, _server: server })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set_api_faults(&self, api_faults: ApiFaults) {
        self.shared.api_faults.send_replace(api_faults);
    }

    /// From now on, `rule` chooses each call's fault. Where it chooses none, the random faults apply.
    pub fn set_rule(&self, rule: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        self.shared.notes().rule = Box::new(rule);
    }

    /// Ends the watches that are open, so that a new rule applies to them too.
    pub fn cut_watches(&self) {
        self.shared.cuts.send_replace(());
    }

    /// The next write under `path` whose body has `text` is stored, but never answered. The receiver fires then.
    pub fn swallow_reply(&self, path: String, text: &'static str) -> oneshot::Receiver<()> {
        let (sprung, receiver) = oneshot::channel();
        self.shared.notes().trap = Some(Trap { path, text, sprung });
        receiver
    }

    /// How many calls met each random fault.
    pub fn calls(&self) -> BTreeMap<&'static str, u64> {
        self.shared.notes().calls.clone()
    }

    /// How many calls met this fault by a rule.
    pub fn ruled(&self, fault: Fault) -> u64 {
        self.shared.notes().ruled.get(fault.name()).copied().unwrap_or(0)
    }

    pub(super) fn deliveries(&self) -> Vec<Delivery> {
        self.shared.notes().deliveries.clone()
    }

    /// The pods that our services have deleted, as `namespace/name`.
    pub fn deleted_pods(&self) -> BTreeSet<String> {
        self.shared.notes().deleted_pods.clone()
    }
}

impl Shared {
    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let Ok((connection, _)) = listener.accept().await else { continue };
            let _ = connection.set_nodelay(true);
            let this = Arc::clone(&self);
            let service =
                hyper::service::service_fn(move |request| Arc::clone(&this).answer(request));
            connections.spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(connection), service),
            );
            while connections.try_join_next().is_some() {}
        }
    }

    /// An error closes the connection without a reply.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Reply> {
        let (head, body) = request.into_parts();
        let request =
            Request::from_parts(head, body.collect().await.map_err(io::Error::other)?.to_bytes());
        let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
        let watched = is_watch
            .then(|| request.uri().path().rsplit('/').next().unwrap_or_default().to_owned());
        let mut follower = Follower::of(&request);
        let (fault, is_caught) = {
            let mut notes = self.notes();
            let ruled = (notes.rule)(&request);
            let fault =
                ruled.unwrap_or_else(|| self.api_faults.borrow().roll(&mut notes.dice, is_watch));
            let counts = if ruled.is_some() { &mut notes.ruled } else { &mut notes.calls };
            *counts.entry(fault.name()).or_default() += 1;
            (fault, notes.trap.as_ref().is_some_and(|trap| trap.catches(&request)))
        };
        let delay = match fault {
            Fault::Refuse(code) => return Ok(status(code)),
            Fault::Hang => return std::future::pending().await,
            Fault::DelayRequest(delay) => delay,
            _ => Duration::ZERO,
        };
        // As on a real network, a request that is under way arrives even if its sender has died.
        let reply = tokio::spawn(Arc::clone(&self).forward(request, delay)).await??;
        // Taken only now, so that it stays set if this call is refused, fails or is given up.
        let trap = self.notes().trap.take_if(|_| is_caught && reply.status().is_success());
        if let Some(trap) = trap {
            let _ = trap.sprung.send(());
            return std::future::pending().await;
        }
        match fault {
            Fault::DropReply => return Err(io::ErrorKind::ConnectionReset.into()),
            Fault::FailAfterwards => return Ok(status(500)),
            Fault::DelayReply(delay) => tokio::time::sleep(delay).await,
            _ => {}
        }
        let reply = match watched {
            Some(resource) => reply.map(|events| self.stallable(events, resource, fault)),
            None => reply,
        };
        let note = move |frame: Frame<Bytes>| {
            let delivery =
                follower.as_mut().zip(frame.data_ref()).and_then(|(it, bytes)| it.pass(bytes));
            self.notes().deliveries.extend(delivery);
            frame
        };
        Ok(reply.map(|body| body.map_frame(note).boxed_unsync()))
    }

    async fn forward(
        self: Arc<Self>,
        mut request: Request<Bytes>,
        delay: Duration,
    ) -> io::Result<Reply> {
        tokio::time::sleep(delay).await;
        let upstream = self
            .upstream
            .get_or_try_init(|| connect(&self.kubeconfig))
            .await
            .map_err(io::Error::other)?;
        let deleted = deleted_pod(&request);
        request.headers_mut().remove(header::HOST);
        let reply = upstream.send(request.map(Into::into)).await.map_err(io::Error::other)?;
        if reply.status().is_success() {
            self.notes().deleted_pods.extend(deleted);
        }
        Ok(reply.map(|body| body.map_err(io::Error::other).boxed_unsync()))
    }

    /// Holds a watch's events back for as long as its resource is stalled.
    fn stallable(
        &self,
        events: UnsyncBoxBody<Bytes, io::Error>,
        resource: String,
        fault: Fault,
    ) -> UnsyncBoxBody<Bytes, io::Error> {
        if fault == Fault::Silence {
            return StreamBody::new(stream::pending()).boxed_unsync();
        }
        let api_faults = self.api_faults.subscribe();
        let held_back = BodyStream::new(events).then(move |frame| {
            let (mut api_faults, resource) = (api_faults.clone(), resource.clone());
            async move {
                let _ = api_faults
                    .wait_for(|api_faults| !api_faults.stalled.contains(&resource.as_str()))
                    .await;
                frame
            }
        });
        let mut cuts = self.cuts.subscribe();
        StreamBody::new(held_back.take_until(async move { cuts.changed().await })).boxed_unsync()
    }
}

impl Trap {
    fn catches(&self, request: &Request<Bytes>) -> bool {
        request.uri().path().starts_with(&self.path)
            && String::from_utf8_lossy(request.body()).contains(self.text)
    }
}

/// Whether the call would change something in `namespace`.
pub fn writes_in(call: &Call, namespace: &str) -> bool {
    call.method() != Method::GET && call.uri().path().contains(&format!("/namespaces/{namespace}/"))
}

/// A client with no credentials of its own.
async fn connect(kubeconfig: &Path) -> anyhow::Result<kube::Client> {
    let file = Kubeconfig::read_from(kubeconfig)?;
    let mut config =
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    config.auth_info = kube::config::AuthInfo::default();
    config.proxy_url = None;
    config.default_retry = false;
    config.disable_compression = true;
    Ok(config.try_into()?)
}

fn deleted_pod(request: &Request<Bytes>) -> Option<String> {
    let (namespace, name) =
        request.uri().path().strip_prefix("/api/v1/namespaces/")?.split_once("/pods/")?;
    (request.method() == Method::DELETE).then(|| format!("{namespace}/{name}"))
}

fn status(code: u16) -> Reply {
    let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": "injected fault"});
    let mut reply =
        Response::new(Full::from(status.to_string()).map_err(io::Error::other).boxed_unsync());
    *reply.status_mut() = code.try_into().unwrap_or(http::StatusCode::INTERNAL_SERVER_ERROR);
    if code == 429 {
        reply.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    reply
}
