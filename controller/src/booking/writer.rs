//! Sends one write, and says what became of it.

mod webhook_probe;

use std::sync::Arc;
use std::time::Duration;

use gpuclaim_model::objects::Kind;
use gpuclaim_model::{Action, Guard, Outcome, Purpose, Write};
use gpuclaim_service::feed::{self, ReadError};
use gpuclaim_service::retry::{CallError, within};
use http::Method;
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Instrument;

use super::events::EventSender;
use super::metrics::Metrics;
use crate::leader::Term;

pub(super) const WRITE_DEADLINE: Duration = Duration::from_secs(5);
const READ_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Writer {
    pub client: kube::Client,
    pub term: Term,
    pub events: EventSender,
    pub metrics: Metrics,
    pub unfenced: Arc<Notify>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reply {
    metadata: Option<Box<Reply>>,
    resource_version: String,
}

impl Writer {
    pub async fn send(self, mut write: Write) -> (u64, Outcome) {
        let kind = write.kind.endpoint().kind;
        let span =
            tracing::info_span!("write", write = write.purpose.label(), kind, object = %write.key);
        let outcome = self.attempt(&write).instrument(span).await;
        if write.action != Action::Confirm {
            self.metrics.wrote(&write, &outcome);
        }
        if outcome == Outcome::Applied {
            write.event.take().into_iter().for_each(|event| self.events.send(event));
        }
        if write.purpose == Purpose::Unfence {
            self.unfenced.notify_one();
        }
        (write.id, outcome)
    }

    async fn attempt(&self, write: &Write) -> Outcome {
        let (kind, object, purpose) =
            (write.kind.endpoint().kind, write.key.to_string(), write.purpose.label());
        match self.guards_hold(&write.guards).await {
            Ok(true) => {}
            Ok(false) => return Outcome::Withheld,
            Err(error) => {
                tracing::warn!(write = purpose, kind, object, %error, "cannot confirm that a write is safe; trying again");
                return Outcome::Withheld;
            }
        }
        if write.action == Action::Confirm {
            return Outcome::Unchanged;
        }
        let Some(end_of_term) = self.term.deadline() else { return Outcome::Withheld };
        let left = WRITE_DEADLINE.min(end_of_term.saturating_duration_since(Instant::now()));
        let call = async {
            self.client
                .request::<Reply>(request(write, left).map_err(kube::Error::HttpError)?)
                .await
        };
        let outcome = match within(left, call).await {
            Ok(reply) => accepted(write, &reply),
            Err(error) => {
                let outcome = failed(write.base.is_none(), &error);
                if outcome != Outcome::Conflict {
                    tracing::warn!(write = purpose, kind, object, %error, "a write failed; trying again");
                }
                outcome
            }
        };
        if outcome == Outcome::Applied && !write.purpose.is_report() {
            tracing::info!(write = purpose, kind, object, "written");
        }
        outcome
    }

    async fn guards_hold(&self, guards: &[Guard]) -> Result<bool, ReadError> {
        for guard in guards {
            if let Guard::WebhookAnswers(namespace) = guard
                && !webhook_probe::answers(&self.client, namespace).await
            {
                return Ok(false);
            }
            let mut found = Vec::new();
            for read in guard.reads() {
                found.extend(feed::read(&self.client, &read, READ_DEADLINE).await?);
            }
            if !guard.holds(&found) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The API server is told the deadline too, so that it does not store a write after our term.
fn request(write: &Write, deadline: Duration) -> Result<http::Request<Vec<u8>>, http::Error> {
    const JSON: &str = "application/json";
    const MERGE: &str = "application/merge-patch+json";
    let name = &write.key.name;
    let (method, tail, content_type, body) = match &write.action {
        Action::Create(object) => (Method::POST, String::new(), JSON, object.clone()),
        Action::Patch(patch) => (Method::PATCH, format!("/{name}"), MERGE, patch.clone()),
        Action::PatchStatus(patch) => {
            let strategy = if write.kind == Kind::Pod {
                "application/strategic-merge-patch+json"
            } else {
                MERGE
            };
            (Method::PATCH, format!("/{name}/status"), strategy, patch.clone())
        }
        Action::Bind(binding) => (Method::POST, format!("/{name}/binding"), JSON, binding.clone()),
        Action::Confirm => (Method::GET, format!("/{name}"), JSON, json!({})),
        Action::Stop { uid, grace } => (
            Method::DELETE,
            format!("/{name}"),
            JSON,
            json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": grace}),
        ),
        Action::Delete { uid } => (
            Method::DELETE,
            format!("/{name}"),
            JSON,
            json!({"preconditions": {"uid": uid, "resourceVersion": write.base}}),
        ),
    };
    let path = feed::path(write.kind, &write.key.namespace);
    let uri = format!(
        "{path}{tail}?fieldManager=gpuclaim-controller&timeout={}ms",
        deadline.as_millis().max(1)
    );
    http::Request::builder()
        .method(method)
        .uri(uri)
        .header(CONTENT_TYPE, content_type)
        .body(body.to_string().into_bytes())
}

/// No watch event follows a patch that changes nothing, so the engine must not wait for one.
fn accepted(write: &Write, reply: &Reply) -> Outcome {
    let version = reply.metadata.as_ref().map(|metadata| metadata.resource_version.as_str());
    let is_patch = matches!(write.action, Action::Patch(_) | Action::PatchStatus(_));
    // The patch that takes the last finalizer off a deleted object is answered with its old version.
    let may_have_deleted = matches!(write.purpose, Purpose::RemoveFinalizer | Purpose::Drain);
    if is_patch && !may_have_deleted && version == write.base.as_deref() {
        Outcome::Unchanged
    } else {
        Outcome::Applied
    }
}

fn failed(is_creation: bool, error: &CallError) -> Outcome {
    match error.code() {
        Some(409) => Outcome::Conflict,
        // A 404 that names no object is about its kind or a proxy, and no watch event will follow it.
        Some(404) if !is_creation && names_an_object(error) => Outcome::Conflict,
        Some(code @ 400..500) if code != 408 && code != 429 => Outcome::Refused(error.to_string()),
        _ => Outcome::Unknown { retry_after: error.retry_after() },
    }
}

fn names_an_object(error: &CallError) -> bool {
    let CallError::Failed(error) = error else { return false };
    let kube::Error::Api(status) = &**error else { return false };
    status.details.as_ref().is_some_and(|details| !details.name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answered(code: u16, is_creation: bool) -> Outcome {
        let status = serde_json::from_value(json!({"code": code, "message": "why"})).unwrap();
        failed(is_creation, &kube::Error::Api(status).into())
    }

    #[test]
    fn only_an_answer_that_rules_out_storing_ends_a_write() {
        let gone = serde_json::from_value(json!({"code": 404, "details": {"name": "a"}})).unwrap();
        let gone = kube::Error::Api(gone).into();
        assert_eq!(
            [answered(409, false), answered(409, true), failed(false, &gone)],
            [const { Outcome::Conflict }; 3]
        );
        for (code, is_creation) in [(403, false), (422, false), (404, true), (404, false)] {
            assert_eq!(answered(code, is_creation), Outcome::Refused(format!("why (HTTP {code})")));
        }
        let timed_out = failed(false, &CallError::TimedOut(WRITE_DEADLINE));
        for outcome in [answered(408, false), answered(500, false), answered(504, true), timed_out]
        {
            assert_eq!(outcome, Outcome::Unknown { retry_after: None });
        }
        assert_eq!(
            answered(429, false),
            Outcome::Unknown { retry_after: Some(Duration::from_secs(1)) }
        );
    }
}
