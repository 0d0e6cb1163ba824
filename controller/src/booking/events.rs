//! Publishes events beside the writes, so that a flood of them never delays a booking.

use std::time::Duration;

use futures::StreamExt;
use gpuclaim_model::{Event, Regarding};
use gpuclaim_service::retry::Backoff;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::EventType;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::leader::Term;
use crate::reconciler::{Calls, new_event};

const MOST_QUEUED: usize = 10_000;
const MOST_AT_ONCE: usize = 4;
const ATTEMPTS: usize = 4;
const RETRIES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));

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
            publish(Calls { client: client.clone(), term: term.clone() }, event)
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

async fn publish(calls: Calls, event: Event) {
    let kind = if event.is_warning { EventType::Warning } else { EventType::Normal };
    let event = new_event(reference(&event.regarding), kind, "Book", event.reason, &event.message);
    let mut backoff = RETRIES;
    for _ in 0..ATTEMPTS {
        match calls.publish(&event).await {
            Ok(()) => return,
            Err(failure) if failure.is_passing() => {
                tokio::time::sleep(backoff.pause(failure.retry_after())).await
            }
            Err(failure) => return tracing::debug!(%failure, "an event was refused"),
        }
    }
}

fn reference(Regarding { kind, key, uid }: &Regarding) -> ObjectReference {
    ObjectReference {
        api_version: Some(kind.endpoint().api_version()),
        kind: Some(kind.endpoint().kind.into()),
        name: Some(key.name.to_string()),
        namespace: (!key.namespace.is_empty()).then(|| key.namespace.to_string()),
        uid: Some(uid.to_string()),
        ..ObjectReference::default()
    }
}
