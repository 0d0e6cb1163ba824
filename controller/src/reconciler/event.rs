//! Publishes one event. kube's `Recorder` is not used: it folds an event into an earlier one with the same
//! reason and loses the new note, and it does not cut a note that is too long.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Api, ObjectMeta, PostParams};
use kube::runtime::events::EventType;

use super::calls::{Calls, Failure, NAME};

/// The API server refuses a longer note.
const MOST_NOTE_BYTES: usize = 1024;

pub fn new_event(
    regarding: ObjectReference,
    kind: EventType,
    action: &str,
    reason: &str,
    note: &str,
) -> Event {
    Event {
        metadata: ObjectMeta {
            // Chosen here, so that a second try cannot publish it twice.
            name: Some(format!("gpuclaim.{:016x}", fastrand::u64(..))),
            namespace: regarding.namespace.clone().or(Some("default".into())),
            ..ObjectMeta::default()
        },
        regarding: Some(regarding),
        type_: Some(if kind == EventType::Warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason.into()),
        note: Some(note[..note.floor_char_boundary(MOST_NOTE_BYTES)].into()),
        action: Some(action.into()),
        event_time: Some(MicroTime(Timestamp::now())),
        reporting_controller: Some(NAME.into()),
        reporting_instance: Some(NAME.into()),
        ..Event::default()
    }
}

/// The last warning about an object, so that each is given once.
#[derive(Default)]
pub struct Warned(Option<String>);

impl Calls {
    pub async fn publish(&self, event: &Event) -> Result<(), Failure> {
        let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
        let api = Api::<Event>::namespaced(self.client.clone(), namespace);
        self.write("publish an event", api.create(&PostParams::default(), event)).await.map(drop)
    }

    /// Publishes a Warning event, unless it repeats the last one.
    pub async fn warn(
        &self,
        warned: &mut Warned,
        regarding: &ObjectReference,
        reason: &str,
        note: String,
    ) -> Result<(), Failure> {
        if warned.0.as_ref() != Some(&note) {
            self.publish(&new_event(
                regarding.clone(),
                EventType::Warning,
                "Reconcile",
                reason,
                &note,
            ))
            .await?;
            warned.0 = Some(note);
        }
        Ok(())
    }
}
