//! What kube-runtime's `Controller` schedules: a subject's name, with the notes that outlast a pass.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use gpuclaim_service::retry::Backoff;
use gpuclaim_service::watch::Identity;
use kube::core::{DynamicResourceScope, ObjectMeta};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;
use serde::Deserialize;
use tokio::sync::Mutex;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

/// Never read from JSON, but a `Controller` takes only objects that could be.
#[derive(Deserialize)]
#[serde(bound = "M: Default")]
pub struct Ticket<M> {
    metadata: ObjectMeta,
    #[serde(skip)]
    pub notes: Arc<Mutex<Notes<M>>>,
}

pub struct Notes<M> {
    pub memory: M,
    pub backoff: Backoff,
}

impl<M: Default> Default for Notes<M> {
    fn default() -> Self {
        Self { memory: M::default(), backoff: RETRIES }
    }
}

impl<M> Ticket<M> {
    pub fn identity(&self) -> Identity {
        super::mirror::identity(&self.metadata)
    }
}

/// One ticket for each subject.
pub struct Tickets<M: 'static> {
    job: &'static str,
    writer: Writer<Ticket<M>>,
}

impl<M: Default> Tickets<M> {
    pub fn new(job: &'static str) -> Self {
        let mut writer = Writer::new(job);
        // A `Controller` waits for its store's first list.
        writer.apply_watcher_event(&Event::InitDone);
        Self { job, writer }
    }

    pub fn store(&self) -> Store<Ticket<M>> {
        self.writer.as_reader()
    }

    /// The subject's ticket, which is made if it has none.
    pub fn issue(&mut self, identity: Identity) -> Ticket<M> {
        self.find(&identity).unwrap_or_else(|| {
            let ticket = Ticket {
                metadata: ObjectMeta {
                    name: Some(identity.name),
                    namespace: identity.namespace,
                    ..ObjectMeta::default()
                },
                notes: Arc::default(),
            };
            self.writer.apply_watcher_event(&Event::Apply(ticket.clone()));
            ticket
        })
    }

    pub fn withdraw(&mut self, identity: &Identity) {
        if let Some(ticket) = self.find(identity) {
            self.writer.apply_watcher_event(&Event::Delete(ticket));
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&Identity) -> bool) {
        for ticket in self.store().state_filter(|ticket| !keep(&ticket.identity())) {
            self.withdraw(&ticket.identity());
        }
    }

    fn find(&self, identity: &Identity) -> Option<Ticket<M>> {
        let mut reference = ObjectRef::new_with(&identity.name, self.job);
        reference.namespace.clone_from(&identity.namespace);
        self.store().get(&reference).map(Arc::unwrap_or_clone)
    }
}

impl<M> Clone for Ticket<M> {
    fn clone(&self) -> Self {
        Self { metadata: self.metadata.clone(), notes: Arc::clone(&self.notes) }
    }
}

impl<M> std::fmt::Debug for Ticket<M> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}", self.identity())
    }
}

/// No URL is ever built from a ticket: the job's name stands in for its kind in the `Controller`'s spans.
impl<M> kube::Resource for Ticket<M> {
    type DynamicType = &'static str;
    type Scope = DynamicResourceScope;

    fn kind<'a>(job: &'a &'static str) -> Cow<'a, str> {
        (*job).into()
    }

    fn group<'a>(_: &'a &'static str) -> Cow<'a, str> {
        "".into()
    }

    fn version<'a>(_: &'a &'static str) -> Cow<'a, str> {
        "".into()
    }

    fn plural<'a>(job: &'a &'static str) -> Cow<'a, str> {
        (*job).into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
