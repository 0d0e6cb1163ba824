//! Status conditions.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Name;
use crate::words::printable;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: Name,
    pub status: Name,
    pub reason: Name,
    pub message: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_transition_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: &str) -> Self {
        Self {
            kind: kind.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: printable(message).into(),
            ..Self::default()
        }
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }

    /// Dates this as the successor of `old`, whose time stays unless the status changes.
    pub(crate) fn after(mut self, old: Option<&Self>, now: Timestamp) -> Self {
        let unchanged = old.filter(|old| old.status == self.status);
        self.last_transition_time =
            unchanged.and_then(|old| old.last_transition_time).or(Some(now));
        self
    }
}

/// A list of conditions. Those of other writers stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub(crate) fn set(&mut self, condition: Condition, generation: i64, now: Timestamp) {
        let old = self.0.iter_mut().find(|old| old.kind == condition.kind);
        let mut condition = condition.after(old.as_deref(), now);
        condition.observed_generation = Some(generation);
        match old {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    pub(crate) fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }
}
