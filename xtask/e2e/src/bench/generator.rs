//! Stands in for an API server at a size that the local one cannot hold. It serves a [`Population`] in
//! pages, watches on which nothing happens, and one Lease.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::stream;
use http::{Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::population::Population;

type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Serves until it is dropped.
pub struct Generator {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    population: Population,
    /// The `resourceVersion` of lists. A watch from an earlier one is told that it is too old.
    version: watch::Sender<u64>,
    notes: watch::Sender<Notes>,
}

#[derive(Default)]
struct Notes {
    lease: Option<Value>,
    /// Since the last compaction.
    lists: usize,
    /// The first call that was no list, watch or use of the Lease.
    surprise: Option<String>,
}

impl Generator {
    pub async fn start(population: Population) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared {
            population,
            version: watch::Sender::new(1),
            notes: watch::Sender::default(),
        });
        let mut server = JoinSet::new();
        server.spawn(Arc::clone(&shared).serve(listener));
        Ok(Self { address, shared, _server: server })
    }

    /// Makes every watcher list again at once, and returns when they all have.
    pub async fn compact(&self) -> Result<()> {
        let watches = self.shared.version.receiver_count();
        self.shared.notes.send_modify(|notes| notes.lists = 0);
        self.shared.version.send_modify(|version| *version += 1);
        self.shared.notes.subscribe().wait_for(|notes| notes.lists >= watches).await?;
        Ok(())
    }

    /// A write would show that the population is not at rest, and a single read that a review needed one.
    pub fn ensure_only_watched(&self) -> Result<()> {
        match &self.shared.notes.borrow().surprise {
            Some(call) => bail!("the generator was not meant to get {call}"),
            None => Ok(()),
        }
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((connection, _)) = listener.accept().await {
            let _ = connection.set_nodelay(true);
            let this = Arc::clone(&self);
            let service =
                hyper::service::service_fn(move |request| Arc::clone(&this).answer(request));
            let server = hyper::server::conn::http1::Builder::new();
            connections.spawn(server.serve_connection(TokioIo::new(connection), service));
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
        let number = |name: &str| {
            query
                .split('&')
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse::<u64>().ok())
        };
        if path.contains("/leases") {
            return self.lease(&head.method, &body);
        }
        if query.contains("watch=true") {
            return Ok(self.watch(number("resourceVersion"), number("timeoutSeconds")));
        }
        // What a service asks before it believes that a kind is not served.
        if path == "/readyz" {
            return Ok(whole("ok".into()));
        }
        if self.population.lacks_group(path.split('/').nth(2).unwrap_or_default()) {
            return Ok(failure(StatusCode::NOT_FOUND));
        }
        // A new leader stores what it finds held. That is taken and forgotten.
        if path.ends_with("/gpuusages") && head.method == Method::POST {
            return Ok(whole(String::from_utf8(body.into())?));
        }
        if path.contains("/gpuusages/") || path.ends_with("/gpuclaim-usage") {
            return Ok(failure(StatusCode::NOT_FOUND));
        }
        if path.ends_with("/gpuusages") || query.contains("gpuclaim-usage") {
            return Ok(whole(
                json!({"metadata": {}, "items": self.population.usage(query)}).to_string(),
            ));
        }
        let (Some(limit), &Method::GET) = (number("limit"), &head.method) else {
            let call = format!("{} {} {}", head.method, head.uri, String::from_utf8_lossy(&body));
            self.notes.send_modify(|notes| _ = notes.surprise.get_or_insert(call));
            return Ok(failure(StatusCode::FORBIDDEN));
        };
        let plural = path.rsplit('/').next().unwrap_or_default();
        Ok(self.page(plural, number("continue").unwrap_or(0).try_into()?, limit.try_into()?))
    }

    fn page(&self, plural: &str, first: usize, limit: usize) -> Reply {
        let count = self.population.count(plural);
        let end = count.min(first + limit);
        let items: Vec<_> =
            (first..end).map(|index| self.population.object(plural, index)).collect();
        let metadata = json!({"resourceVersion": self.version.borrow().to_string(), "continue": (end < count).then(|| end.to_string())});
        self.notes.send_modify(|notes| notes.lists += usize::from(end == count));
        whole(format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(",")))
    }

    fn watch(&self, from: Option<u64>, seconds: Option<u64>) -> Reply {
        let mut version = self.version.subscribe();
        let last_words = async move {
            let compacted = version.wait_for(|version| Some(*version) > from);
            let is_gone =
                tokio::time::timeout(Duration::from_secs(seconds.unwrap_or(300)), compacted)
                    .await
                    .is_ok();
            let gone = json!({"type": "ERROR", "object": status(StatusCode::GONE)});
            Ok(Frame::data(if is_gone { format!("{gone}\n").into() } else { Bytes::new() }))
        };
        Response::new(StreamBody::new(stream::once(last_words)).boxed_unsync())
    }

    fn lease(&self, method: &Method, body: &[u8]) -> Result<Reply> {
        if method != Method::GET {
            let mut lease: Value = serde_json::from_slice(body)?;
            lease["metadata"]["resourceVersion"] = json!(fastrand::u64(..).to_string());
            self.notes.send_modify(|notes| notes.lease = Some(lease));
        }
        let lease = self.notes.borrow().lease.as_ref().map(Value::to_string);
        Ok(lease.map_or_else(|| failure(StatusCode::NOT_FOUND), whole))
    }
}

fn whole(text: String) -> Reply {
    Response::new(Full::from(text).boxed_unsync())
}

fn failure(code: StatusCode) -> Reply {
    let mut reply = whole(status(code).to_string());
    *reply.status_mut() = code;
    reply
}

fn status(code: StatusCode) -> Value {
    let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": reason, "details": {"name": "it"}})
}
