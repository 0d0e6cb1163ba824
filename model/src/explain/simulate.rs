//! Lets an engine act on a cluster that exists only in its own ledger.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::ledger::{Change, Ledger};
use crate::objects::{Claim, Kind, Object};
use crate::{Action, Engine, Outcome, Write};

/// Each round takes every subject one stage further, so a few are enough.
const MOST_ROUNDS: usize = 100;

impl Engine {
    /// Stands in for the API server. Only writes to claims decide who gets which units, and
    /// those are returned.
    pub(super) fn simulate(
        &mut self,
        changes: impl IntoIterator<Item = Change>,
        now: Timestamp,
    ) -> Vec<Write> {
        let mut stored = Vec::new();
        self.begin_forecast();
        changes.into_iter().for_each(|change| self.observe(change, now));
        for _ in 0..MOST_ROUNDS {
            let writes = self.step_to_rest(now);
            if writes.is_empty() {
                break;
            }
            for write in writes {
                match effect(self.ledger(), &write) {
                    Some(change) => {
                        self.observe(change, now);
                        stored.push(write);
                    }
                    None => self.finish(write.id, Outcome::Withheld, now),
                }
            }
        }
        stored
    }
}

/// What a watch would report after a write to a claim.
fn effect(ledger: &Ledger, write: &Write) -> Option<Change> {
    if write.kind != Kind::Claim {
        return None;
    }
    let old = || ledger.get::<Claim>(&write.key).cloned();
    let mut claim = match &write.action {
        Action::Create(claim) => Claim::deserialize(claim).ok()?,
        Action::Patch(patch) => {
            Claim { finalizers: Vec::deserialize(&patch["metadata"]["finalizers"]).ok()?, ..old()? }
        }
        Action::PatchStatus(patch) => {
            let status = without_nulls(&patch["status"]);
            let metadata = json!({"namespace": write.key.namespace});
            let written = Claim::deserialize(json!({"metadata": metadata, "status": status}));
            let (mut status, old) = (written.ok()?.status, old()?);
            status.last_use = status.last_use.or(old.status.last_use.clone());
            Claim { status, ..old }
        }
        Action::Bind(_) | Action::Stop { .. } | Action::Confirm => return None,
        Action::Delete { .. } => {
            let mut claim = old()?;
            claim.meta.is_deleting = true;
            claim
        }
    };
    claim.meta.version = format!("forecast-{}", write.id).into();
    Some(if claim.meta.is_deleting && claim.finalizers.is_empty() {
        Change::Deleted(Kind::Claim, write.key.clone())
    } else {
        Change::Applied(Object::Claim(Box::new(claim)))
    })
}

fn without_nulls(patch: &Value) -> Value {
    let Some(fields) = patch.as_object() else { return patch.clone() };
    let kept = fields.iter().filter(|(_, value)| !value.is_null());
    kept.map(|(key, value)| (key, without_nulls(value))).collect()
}
