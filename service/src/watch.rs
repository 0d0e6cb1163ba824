//! A stream of one kind's objects that survives a faulty API server.
//!
//! kube-runtime's `watcher` lists in pages and then watches. This module adds deadlines and backoff, tells
//! an unserved kind from a failure, and reports when the view is stale. Every list is a consistent read,
//! so the view goes back in time only if etcd does. Raw objects live for one page or one event; only what `parse`
//! makes of them is kept.

mod health;
mod link;
mod pages;
mod raw;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use kube::runtime::watcher::Event;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Gauge};
use tokio::time::{Instant, sleep_until};

use self::health::{Due, Health, Timing};
use self::link::{Link, Signal};
use self::raw::Raw;
use crate::retry::{Backoff, CallError};
use crate::{lenient, metrics};

/// What to watch.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// Empty for the core group.
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
    pub label_selector: Option<&'static str>,
    pub field_selector: Option<String>,
    /// `None` for all namespaces, and for kinds that have none.
    pub namespace: Option<String>,
    /// Whether the cluster may lack this kind. If not, its absence is a failure.
    pub optional: bool,
}

/// Which object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{namespace}/{}", self.name),
            None => out.write_str(&self.name),
        }
    }
}

/// A change to the view of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update<T> {
    /// Everything there is; it replaces the view. `unreadable` objects exist, but `parse` refused them.
    Listed {
        objects: Vec<T>,
        unreadable: Vec<Identity>,
    },
    Applied(T),
    Deleted(Identity),
    /// The API server is up and does not serve this optional kind. `Listed` follows once it does.
    Unserved,
    /// The view is stale, for this reason, until `Recovered`, `Listed` or `Unserved`.
    Failing(String),
    /// The watch has resumed where it broke, and no change was missed.
    Recovered,
}

/// An [`Update`], or a part of a list that is still being read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece<T> {
    /// The items so far are void.
    ListBegun,
    Item(T),
    /// `Listed` has no objects here: they are the items since `ListBegun`.
    Update(Update<T>),
}

/// Lists and watches `source` for as long as the stream is polled; it never ends.
///
/// `parse` gets one object's JSON, which lacks `kind` and `apiVersion` in lists of built-in kinds. An
/// object that it refuses, also on the second try of [`lenient::parse`], is logged and skipped.
pub fn watch<T: Send + 'static>(
    client: kube::Client,
    source: Source,
    parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
) -> impl Stream<Item = Update<T>> + Send + Unpin {
    whole_lists(pieces(client, source, parse))
}

/// As [`watch`], for a caller that cannot afford a second copy of all that it knows.
pub fn pieces<T: Send + 'static>(
    client: kube::Client,
    source: Source,
    parse: impl Fn(&str) -> Result<T, String> + Send + Sync + 'static,
) -> BoxStream<'static, Piece<T>> {
    watch_with(Timing::default(), client, source, Box::new(parse))
}

fn whole_lists<T: Send + 'static>(
    pieces: BoxStream<'static, Piece<T>>,
) -> BoxStream<'static, Update<T>> {
    let mut items = Vec::new();
    let update = move |piece| {
        match piece {
            Piece::ListBegun => items = Vec::new(),
            Piece::Item(item) => items.push(item),
            Piece::Update(Update::Listed { unreadable, .. }) => {
                return Some(Update::Listed { objects: std::mem::take(&mut items), unreadable });
            }
            Piece::Update(update) => return Some(update),
        }
        None
    };
    pieces.map(update).filter_map(std::future::ready).boxed()
}

type Parse<T> = Box<dyn Fn(&str) -> Result<T, String> + Send + Sync>;

fn watch_with<T: Send + 'static>(
    timing: Timing,
    client: kube::Client,
    source: Source,
    parse: Parse<T>,
) -> BoxStream<'static, Piece<T>> {
    let watch = Watch {
        link: Link::new(client, source.clone(), timing),
        source,
        parse,
        timing,
        health: Health::new(timing),
        backoff: Backoff::new(timing.first_pause, timing.longest_pause),
        resume_at: Instant::now(),
        unreadable: Vec::new(),
        unserved: false,
        failing_gauge: metrics::WATCH_FAILING.gauge(),
        list_count: metrics::WATCH_LISTS.counter(),
        unreadable_count: metrics::WATCH_UNREADABLE.counter(),
    };
    // An alert on an increase needs the series to exist before its first event.
    watch.unreadable_count.add(0, &watch.labels());
    futures::stream::unfold(watch, |mut watch| async { Some((watch.next().await, watch)) }).boxed()
}

struct Watch<T> {
    link: Link,
    source: Source,
    parse: Parse<T>,
    timing: Timing,
    health: Health,
    backoff: Backoff,
    /// No request goes out before this.
    resume_at: Instant,
    /// Of the list being read.
    unreadable: Vec<Identity>,
    unserved: bool,
    failing_gauge: Gauge<i64>,
    list_count: Counter<u64>,
    unreadable_count: Counter<u64>,
}

impl<T> Watch<T> {
    async fn next(&mut self) -> Piece<T> {
        self.health.polled(Instant::now());
        loop {
            let alarm = self.health.alarm();
            let piece = tokio::select! {
                biased;
                signal = self.link.next(self.resume_at) => self.on_signal(signal).await,
                () = sleep_until(alarm) => self.on_alarm().map(Piece::Update),
            };
            let Some(piece) = piece else { continue };
            if let Piece::Update(update) = &piece
                && !matches!(update, Update::Applied(_) | Update::Deleted(_))
            {
                self.failing_gauge
                    .record(matches!(update, Update::Failing(_)).into(), &self.labels());
            }
            return piece;
        }
    }

    async fn on_signal(&mut self, signal: Signal) -> Option<Piece<T>> {
        let now = Instant::now();
        match signal {
            Signal::Listing => self.health.listing(now),
            Signal::Opening => self.health.opening(now),
            Signal::Opened => self.health.opened(now),
            Signal::Event(event) => return self.on_event(*event),
            Signal::Failed { error, retry_after } => {
                return self.on_failure(error, retry_after).await.map(Piece::Update);
            }
        }
        None
    }

    fn on_event(&mut self, event: Event<Raw>) -> Option<Piece<T>> {
        let update = match event {
            Event::Init => {
                self.unreadable.clear();
                return Some(Piece::ListBegun);
            }
            Event::InitApply(raw) => {
                let item = self.read(&raw);
                self.unreadable.extend(item.is_none().then(|| raw.identity()));
                return item.map(Piece::Item);
            }
            Event::InitDone => {
                self.health.settled();
                self.unserved = false;
                self.list_count.add(1, &self.labels());
                tracing::debug!(resource = self.source.plural, "listed");
                Update::Listed {
                    objects: Vec::new(),
                    unreadable: std::mem::take(&mut self.unreadable),
                }
            }
            Event::Apply(raw) => Update::Applied(self.read(&raw)?),
            Event::Delete(raw) => Update::Deleted(raw.identity()),
        };
        Some(Piece::Update(update))
    }

    async fn on_failure(
        &mut self,
        error: CallError,
        retry_after: Option<Duration>,
    ) -> Option<Update<T>> {
        let is_absent = self.source.optional && error.code() == Some(404);
        let is_known = self.unserved && !self.health.is_troubled();
        if !is_absent || !(is_known || self.link.confirms_unserved().await) {
            self.pause_after(error.to_string(), retry_after);
            return None;
        }
        self.link.list_again();
        self.resume_at = Instant::now() + self.timing.unserved_pause;
        let was_failing = self.health.settled();
        if std::mem::replace(&mut self.unserved, true) && !was_failing {
            return None;
        }
        tracing::info!(
            resource = self.source.plural,
            "this kind is not served; it is picked up when it appears"
        );
        Some(Update::Unserved)
    }

    fn on_alarm(&mut self) -> Option<Update<T>> {
        let resource = self.source.plural;
        match self.health.due(Instant::now())? {
            Due::Failing(cause) => {
                tracing::warn!(resource, cause, "the view is stale");
                Some(Update::Failing(cause))
            }
            Due::Steady { was_failing } => {
                self.backoff.reset();
                was_failing.then(|| {
                    tracing::info!(resource, "the watch has recovered");
                    Update::Recovered
                })
            }
            Due::Overdue(cause) => {
                self.link.list_again();
                self.pause_after(cause.into(), None);
                None
            }
        }
    }

    fn pause_after(&mut self, cause: String, retry_after: Option<Duration>) {
        tracing::debug!(
            resource = self.source.plural,
            cause,
            "the list or watch failed; trying again"
        );
        self.health.failed(Instant::now(), cause);
        self.resume_at = Instant::now() + self.backoff.pause(retry_after);
    }

    fn read(&self, raw: &Raw) -> Option<T> {
        let skip = |cause: String| {
            let (resource, object) = (self.source.plural, raw.identity());
            tracing::warn!(resource, %object, cause, "skipping an object that cannot be read");
            self.unreadable_count.add(1, &self.labels());
        };
        lenient::parse(raw.json(), &self.parse).map_err(skip).ok()
    }

    fn labels(&self) -> [KeyValue; 1] {
        [KeyValue::new("resource", self.source.plural)]
    }
}
