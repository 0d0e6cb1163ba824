//! What follows when the API server refuses a VM's VMI, or a VMI's launcher.
//!
//! The wait doubles with each refusal, and nothing tells KubeVirt that the cause has ended. Any change to the VM or
//! VMI makes it try at once. The condition keeps the first error; only the event has the latest, and their count.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{KubeVirt, not_yet};
use crate::client::{Answer, Failure};
use crate::kinds::{EVENT, Key, Kind};
use crate::object::{Object, blank, now};

/// On a VM or VMI: it counts as refused at least so many times before, which spares a scenario those attempts.
pub const EARLIER_REFUSALS: &str = "simulator.gpu.cozystack.io/earlier-refusals";

const FIRST_WAIT: Duration = Duration::from_millis(5);
const LONGEST_WAIT: Duration = Duration::from_secs(1000);

pub(super) struct Refusals {
    count: u32,
    uid: String,
    /// Of the VM or VMI at the last refusal.
    version: String,
    retry_at: Instant,
}

impl KubeVirt {
    /// Runs `create` on behalf of `owner`, unless that is still waiting after a refusal.
    pub(super) async fn with_backoff(
        &self,
        kind: Kind,
        owner: &Value,
        create: impl Future<Output = Answer<()>>,
    ) -> Answer<()> {
        let (key, version) = (owner.key(kind), owner.text("/metadata/resourceVersion"));
        let earlier = match self.memory().refusals.get(&key).filter(|it| it.uid == owner.uid()) {
            Some(last) if last.version == version && Instant::now() < last.retry_at => {
                return Err(not_yet("waiting after a refusal"));
            }
            last => last.map_or(0, |last| last.count),
        };
        let declared = owner.annotation(EARLIER_REFUSALS).and_then(|it| it.parse::<u16>().ok());
        let earlier = earlier.max(declared.unwrap_or(0).into());
        let outcome = create.await;
        match &outcome {
            Ok(()) => self.reset_backoff(&key),
            Err(failure) if is_refusal(failure) => {
                let wait = FIRST_WAIT.saturating_mul(2u32.saturating_pow(earlier));
                let refusals = Refusals {
                    count: earlier + 1,
                    uid: owner.uid().to_owned(),
                    version: version.to_owned(),
                    retry_at: Instant::now() + wait.min(LONGEST_WAIT),
                };
                self.memory().refusals.insert(key, refusals);
                self.record_refusal(owner, failure, earlier + 1).await;
            }
            Err(_) => {}
        }
        outcome
    }

    pub(super) fn reset_backoff(&self, key: &Key) {
        self.memory().refusals.remove(key);
    }

    async fn record_refusal(&self, owner: &Value, failure: &Failure, count: u32) {
        let event = blank(&EVENT.key(owner.namespace(), &format!("{}.refused", owner.uid())));
        let event = event.with(json!({
            "involvedObject": {
                "apiVersion": owner["apiVersion"], "kind": owner["kind"],
                "namespace": owner.namespace(), "name": owner.name(), "uid": owner.uid(),
            },
            "type": "Warning", "reason": "FailedCreate", "message": failure.message,
            "source": {"component": "virtualmachine-controller"},
            "firstTimestamp": now(), "lastTimestamp": now(), "count": count,
        }));
        if let Err(failure) = self.client.apply(&event).await {
            tracing::debug!(%failure, "cannot record an event");
        }
    }
}

/// The condition of a VM after an attempt to create its VMI.
pub(super) fn instance_refused(vm: &Value, outcome: &Answer<()>) -> Option<Value> {
    first_error(vm, outcome, ("Failure", "True"), "Failure while starting VMI")
}

/// The condition of a VMI after an attempt to create its launcher.
pub(super) fn launcher_refused(vmi: &Value, outcome: &Answer<()>) -> Option<Value> {
    first_error(vmi, outcome, ("Synchronized", "False"), "failed to create virtual machine pod")
}

fn first_error(
    owner: &Value,
    outcome: &Answer<()>,
    (kind, status): (&str, &str),
    prefix: &str,
) -> Option<Value> {
    let failure = outcome.as_ref().err()?;
    if !owner.condition(kind).is_null() {
        return Some(owner.condition(kind).clone());
    }
    let message = format!("{prefix}: {}", failure.message);
    is_refusal(failure).then(
        || json!({"type": kind, "status": status, "reason": "FailedCreate", "message": message}),
    )
}

fn is_refusal(failure: &Failure) -> bool {
    failure.code != 0 && !failure.is_stale()
}
