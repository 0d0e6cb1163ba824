//! Publishes events beside the writes, so that a flood of them never delays a booking.

use std::time::Duration;

use futures::StreamExt;
use gpuclaim_model::Event;
use gpuclaim_service::retry::{Backoff, CallError, within};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::leader::Term;

const REPORTER: &str = "gpuclaim-controller";
const MOST_QUEUED: usize = 10_000;
const MOST_AT_ONCE: usize = 4;
const ATTEMPTS: usize = 4;
const DEADLINE: Duration = Duration::from_secs(5);
/// The API server refuses a longer note.
const MOST_NOTE_BYTES: usize = 1024;

/// Publishes until it is dropped.
pub(super) struct Events {
    sender: EventSender,
    task: JoinHandle<()>,
}

#[derive(Clone)]
pub(super) struct EventSender(mpsc::Sender<Event>);

impl Events {
    pub fn start(client: kube::Client, term: Term) -> Self {
        let (sender, mut receiver) = mpsc::channel(MOST_QUEUED);
        let queued = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let task = tokio::spawn(queued.for_each_concurrent(MOST_AT_ONCE, move |event| {
            publish(client.clone(), term.clone(), event)
        }));
        Self { sender: EventSender(sender), task }
    }

    pub fn sender(&self) -> EventSender {
        self.sender.clone()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl EventSender {
    /// A condition says the same, so an event that finds no room is dropped.
    pub fn send(&self, event: Event) {
        if let Err(error) = self.0.try_send(event) {
            tracing::debug!(%error, "an event was dropped");
        }
    }
}

async fn publish(client: kube::Client, term: Term, event: Event) {
    let object = object(&event);
    let api = Api::namespaced(client, object.metadata.namespace.as_deref().unwrap_or_default());
    let mut backoff = Backoff::new(Duration::from_millis(200), DEADLINE);
    for _ in 0..ATTEMPTS {
        if term.turn_to_write().await.is_none() {
            return;
        }
        let Err(error) = within(DEADLINE, api.create(&PostParams::default(), &object)).await else {
            return;
        };
        if !is_worth_another_try(&error) {
            return tracing::debug!(%error, "an event was refused");
        }
        tokio::time::sleep(backoff.pause(error.retry_after())).await;
    }
}

fn is_worth_another_try(error: &CallError) -> bool {
    error.code().is_none_or(|code| code == 429 || code >= 500)
}

fn object(event: &Event) -> api::Event {
    let (endpoint, key) = (event.regarding.kind.endpoint(), &event.regarding.key);
    let namespace = (!key.namespace.is_empty()).then(|| key.namespace.to_string());
    api::Event {
        metadata: ObjectMeta {
            // Chosen here, so that a second try cannot publish it twice.
            name: Some(format!("gpuclaim.{:016x}", fastrand::u64(..))),
            namespace: namespace.clone().or(Some("default".into())),
            ..ObjectMeta::default()
        },
        regarding: Some(ObjectReference {
            api_version: Some(endpoint.api_version()),
            kind: Some(endpoint.kind.into()),
            name: Some(key.name.to_string()),
            namespace,
            uid: Some(event.regarding.uid.to_string()),
            ..ObjectReference::default()
        }),
        type_: Some(if event.is_warning { "Warning" } else { "Normal" }.into()),
        reason: Some(event.reason.into()),
        note: Some(event.message[..event.message.floor_char_boundary(MOST_NOTE_BYTES)].into()),
        action: Some("Book".into()),
        event_time: Some(MicroTime(Timestamp::now())),
        reporting_controller: Some(REPORTER.into()),
        reporting_instance: Some(REPORTER.into()),
        ..api::Event::default()
    }
}
