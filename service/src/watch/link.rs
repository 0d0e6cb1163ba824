//! kube-runtime's watcher, with its requests made visible.
//!
//! The watcher reconnects without a word and drops response headers, so it gets a client that reports each
//! request and keeps `Retry-After`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use http::{Request, Response};
use kube::client::Body;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::Source;
use super::health::Timing;
use super::pages::{self, Pages};
use super::raw::Raw;
use crate::retry::{CallError, LONGEST_RETRY_AFTER, within};

pub(super) enum Signal {
    /// A page of a list was asked for.
    Listing,
    /// A watch was asked for.
    Opening,
    Opened,
    Event(Box<Event<Raw>>),
    Failed {
        error: CallError,
        retry_after: Option<Duration>,
    },
}

pub(super) struct Link {
    client: Client,
    source: Source,
    timing: Timing,
    session: Option<Session>,
}

/// One watcher, from its first list on.
struct Session {
    events: BoxStream<'static, watcher::Result<Event<Raw>>>,
    requests: mpsc::UnboundedReceiver<Signal>,
    tap: Arc<Tap>,
}

struct Tap {
    client: Client,
    requests: mpsc::UnboundedSender<Signal>,
    timing: Timing,
    pages: Pages,
    next_watch_at: Mutex<Instant>,
    retry_after: Mutex<Option<Duration>>,
}

impl Link {
    pub(super) fn new(client: Client, source: Source, timing: Timing) -> Self {
        Self { client, source, timing, session: None }
    }

    /// Gives up the request in flight and the position in the watch.
    pub(super) fn list_again(&mut self) {
        self.session = None;
    }

    /// What happens next, sending nothing before `resume_at`. Cancelling it loses nothing.
    pub(super) async fn next(&mut self, resume_at: Instant) -> Signal {
        if resume_at > Instant::now() {
            sleep_until(resume_at).await;
        }
        let session = self
            .session
            .get_or_insert_with(|| Session::new(&self.client, &self.source, self.timing));
        let error = tokio::select! {
            biased;
            Some(request) = session.requests.recv() => return request,
            Some(event) = session.events.next() => match event {
                Ok(event) => return Signal::Event(Box::new(event)),
                Err(error) => error,
            },
        };
        // What the failed request reported is old news now.
        while session.requests.try_recv().is_ok() {}
        let header = session.tap.retry_after.lock().unwrap_or_else(PoisonError::into_inner).take();
        let (error, can_resume) = classify(error);
        if !can_resume {
            self.list_again();
        }
        Signal::Failed { retry_after: header.or(error.retry_after()), error }
    }

    /// Whether a 404 is the truth: a server that is still starting has not loaded its custom kinds.
    pub(super) async fn confirms_unserved(&mut self) -> bool {
        let Source { group, version, plural, .. } = self.source;
        let Ok(readyz) = Request::get("/readyz").body(Vec::new()) else { return false };
        if within(self.timing.call_deadline, self.client.request_text(readyz)).await.is_err() {
            return false;
        }
        let group_version = format!("{group}/{version}");
        match within(
            self.timing.call_deadline,
            self.client.list_api_group_resources(&group_version),
        )
        .await
        {
            Ok(served) => served.resources.iter().all(|resource| resource.name != plural),
            Err(error) => error.code() == Some(404),
        }
    }
}

/// The cause, and whether the watch can go on from where it was.
fn classify(error: watcher::Error) -> (CallError, bool) {
    let error = match error {
        watcher::Error::InitialListFailed(error) => return (error.into(), false),
        watcher::Error::WatchStartFailed(error) if is_outage(&error) => {
            return (error.into(), false);
        }
        watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error) => error,
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        other @ watcher::Error::NoResourceVersion => {
            return (kube::Error::Service(other.into()).into(), false);
        }
    };
    let can_resume = match &error {
        // The kind may have been removed and made anew (404), or our version is too old (410) or too new (504).
        // The client reads a garbled event as a status without a code.
        kube::Error::Api(status) => !matches!(status.code, 0 | 400 | 404 | 410 | 504),
        // An event was dropped.
        kube::Error::SerdeError(_) => false,
        _ => true,
    };
    (error.into(), can_resume)
}

/// Whether no API server was there to answer. All of them are stopped for a restore of etcd, and afterwards
/// they accept a watch from a version in their future without an error, and skip what happens until then.
fn is_outage(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => matches!(status.code, 502 | 503),
        _ => true,
    }
}

impl Session {
    fn new(client: &Client, source: &Source, timing: Timing) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let tap = Arc::new(Tap {
            client: client.clone(),
            requests: sender,
            timing,
            pages: Pages::new(),
            next_watch_at: Mutex::new(Instant::now()),
            retry_after: Mutex::default(),
        });
        let tapped = Arc::clone(&tap);
        let client =
            Client::new(tower::service_fn(move |request| Arc::clone(&tapped).send(request)), "");
        let api = match &source.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, source),
            None => Api::all_with(client, source),
        };
        let config = watcher::Config {
            label_selector: source.label_selector.map(String::from),
            field_selector: source.field_selector.clone(),
            timeout: Some(timing.watch_seconds),
            page_size: Some(pages::MOST_OBJECTS),
            list_semantic: watcher::ListSemantic::MostRecent,
            ..watcher::Config::default()
        };
        Self { events: watcher::watcher(api, config).boxed(), requests, tap }
    }
}

impl Tap {
    async fn send(self: Arc<Self>, request: Request<Body>) -> kube::Result<Response<Body>> {
        let is_watch = request
            .uri()
            .query()
            .is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        self.report(if is_watch { Signal::Opening } else { Signal::Listing });
        if is_watch {
            // The watcher reopens a watch that ended at once; one that keeps ending must not become a hot loop.
            let turn = {
                let mut next = self.next_watch_at.lock().unwrap_or_else(PoisonError::into_inner);
                let turn = (*next).max(Instant::now());
                *next = turn + self.timing.steady_after;
                turn
            };
            sleep_until(turn).await;
        }
        let response = match is_watch {
            true => self.client.send(request).await?,
            false => self.pages.fetch(&self.client, request).await?,
        };
        if !response.status().is_success() {
            *self.retry_after.lock().unwrap_or_else(PoisonError::into_inner) =
                retry_after(&response);
        } else if is_watch {
            self.report(Signal::Opened);
        }
        Ok(response)
    }

    fn report(&self, signal: Signal) {
        // Nobody listens once the session is given up.
        let _ = self.requests.send(signal);
    }
}

fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let seconds =
        response.headers().get(http::header::RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}
