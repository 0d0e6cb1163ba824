//! What the engine asks the controller to do.

use std::time::Duration;

use gpuclaim_api::names::NODE_ANNOTATION;
use serde_json::{Value, json};

use crate::objects::{Key, Kind, Meta, Name};
use crate::words::printable;
use crate::{Guard, Purpose};

/// One conditional change to one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// By which its outcome is reported. The engine sets it.
    pub id: u64,
    pub kind: Kind,
    pub key: Key,
    /// The `resourceVersion` that it is conditional on. `None` for a creation.
    pub base: Option<Name>,
    pub action: Action,
    pub purpose: Purpose,
    pub guards: Vec<Guard>,
    /// To be sent once the write is applied.
    pub event: Option<Event>,
    pub waited: Option<Waited>,
    /// Who is told if the write is refused.
    pub(crate) regarding: Regarding,
}

/// A patch is a JSON merge patch and carries the `resourceVersion`, or else the UID. That of a pod's status is a strategic
/// one, since we keep only our own condition of a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Create(Value),
    Patch(Value),
    PatchStatus(Value),
    /// A pod's Binding.
    Bind(Value),
    Delete {
        uid: Name,
    },
    /// A deletion that is conditional on the UID alone, so that no edit puts it off. A pod gets so many seconds.
    Stop {
        uid: Name,
        grace: Option<u64>,
    },
    /// Nothing is sent. If the guards hold, the outcome is [`Outcome::Unchanged`].
    Confirm,
}

/// A wait that a write ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Waited {
    ToBind {
        class: Name,
        time: Duration,
    },
    AtGate(Duration),
    /// Until the borrowers of a claim's units had ended.
    ToReclaim {
        class: Name,
        time: Duration,
    },
}

/// What became of a [`Write`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Applied,
    /// It was accepted, but left the object as it was.
    Unchanged,
    /// The object has changed, is gone or exists already.
    Conflict,
    /// The API server certainly did not store it, for this reason.
    Refused(String),
    /// It was not sent: a guard did not hold, or could not be read.
    Withheld,
    /// It may have been stored, or be stored yet. The server may have asked for a pause.
    Unknown {
        retry_after: Option<Duration>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Regarding {
    pub kind: Kind,
    pub key: Key,
    pub uid: Name,
}

impl Regarding {
    pub(crate) fn new(kind: Kind, meta: &Meta) -> Self {
        Self { kind, key: meta.key.clone(), uid: meta.uid.clone() }
    }

    pub(crate) fn warning(self, reason: &'static str, message: impl Into<String>) -> Event {
        Event { regarding: self, is_warning: true, reason, message: printable(&message.into()) }
    }

    pub(crate) fn notice(self, reason: &'static str, message: impl Into<String>) -> Event {
        Event { is_warning: false, ..self.warning(reason, message) }
    }
}

/// A Kubernetes event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub regarding: Regarding,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Write {
    pub(crate) fn patch(kind: Kind, meta: &Meta, purpose: Purpose, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(meta.version);
        Self::new(kind, meta, purpose, Action::Patch(patch))
    }

    pub(crate) fn status(kind: Kind, meta: &Meta, purpose: Purpose, status: Value) -> Self {
        let patch = json!({"metadata": {"resourceVersion": meta.version}, "status": status});
        Self::new(kind, meta, purpose, Action::PatchStatus(patch))
    }

    /// The API server copies the annotation to the pod.
    pub(crate) fn bind(pod: &Meta, node: &Name) -> Self {
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name(), "uid": pod.uid, "resourceVersion": pod.version, "annotations": {NODE_ANNOTATION: node}},
            "target": {"kind": "Node", "name": node},
        });
        Self::new(Kind::Pod, pod, Purpose::BindPod, Action::Bind(binding))
    }

    pub(crate) fn delete(kind: Kind, meta: &Meta, purpose: Purpose) -> Self {
        Self::new(kind, meta, purpose, Action::Delete { uid: meta.uid.clone() })
    }

    pub(crate) fn stop(kind: Kind, meta: &Meta, grace: Option<u64>) -> Self {
        Self::new(kind, meta, Purpose::Stop, Action::Stop { uid: meta.uid.clone(), grace })
    }

    /// Makes a patch conditional on the UID instead. That is for one that books nothing, and is as right a moment later.
    pub(crate) fn on_any_version(mut self) -> Self {
        if let Action::Patch(patch) | Action::PatchStatus(patch) = &mut self.action
            && let Some(metadata) = patch["metadata"].as_object_mut()
        {
            metadata.remove("resourceVersion");
            metadata.insert("uid".into(), json!(self.regarding.uid));
        }
        self
    }

    pub(crate) fn create(
        kind: Kind,
        key: &Key,
        purpose: Purpose,
        object: Value,
        regarding: Regarding,
    ) -> Self {
        let meta = Meta { key: key.clone(), ..Meta::default() };
        Self { base: None, regarding, ..Self::new(kind, &meta, purpose, Action::Create(object)) }
    }

    pub(crate) fn add_finalizer(kind: Kind, meta: &Meta, present: &[Name], ours: &str) -> Self {
        let finalizers: Vec<_> = others(present, ours).chain([ours]).collect();
        Self::patch(
            kind,
            meta,
            Purpose::AddFinalizer,
            json!({"metadata": {"finalizers": finalizers}}),
        )
    }

    pub(crate) fn remove_finalizer(kind: Kind, meta: &Meta, present: &[Name], ours: &str) -> Self {
        let finalizers: Vec<_> = others(present, ours).collect();
        Self::patch(
            kind,
            meta,
            Purpose::RemoveFinalizer,
            json!({"metadata": {"finalizers": finalizers}}),
        )
    }

    pub(crate) fn target(&self) -> (Kind, Key) {
        (self.kind, self.key.clone())
    }

    /// Asks whether this write's object is still as it was.
    pub(crate) fn confirmation(&self) -> Self {
        let version = self.base.clone().unwrap_or_default();
        let guard = Guard::Unchanged { kind: self.kind, key: self.key.clone(), version };
        Self {
            action: Action::Confirm,
            guards: vec![guard],
            event: None,
            waited: None,
            ..self.clone()
        }
    }

    pub(crate) fn guarded(mut self, guard: impl Into<Option<Guard>>) -> Self {
        self.guards.extend(guard.into());
        self
    }

    fn new(kind: Kind, meta: &Meta, purpose: Purpose, action: Action) -> Self {
        Self {
            id: 0,
            kind,
            key: meta.key.clone(),
            base: Some(meta.version.clone()),
            action,
            purpose,
            guards: Vec::new(),
            event: None,
            waited: None,
            regarding: Regarding::new(kind, meta),
        }
    }
}

fn others<'a>(finalizers: &'a [Name], ours: &'a str) -> impl Iterator<Item = &'a str> {
    finalizers.iter().map(Name::as_str).filter(move |finalizer| *finalizer != ours)
}
