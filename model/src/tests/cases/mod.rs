//! One story for each rule, with small data.

mod admission;
mod budgets;
mod earmarks;
mod engine;
mod expiry;
mod explain;
mod failures;
mod holding;
mod isolation;
mod lost;
mod owners;
mod pin;
mod placement;
mod quotas;
mod raw;
mod repacking;
mod resize;
mod vms;
mod waking;

use serde_json::{Value, json};

use super::world::objects::*;
use super::world::{GRACE, World};
use crate::admit::{Decision, Hook};
use crate::objects::Kind;
use crate::{Purpose, Rules};

#[track_caller]
fn assert_names(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

fn without_repacking() -> Rules {
    Rules { repacks: false, ..Rules::default() }
}

fn zone(name: &str) -> Value {
    json!({"zone": name})
}

fn of_class(name: &str) -> Value {
    json!({"className": name})
}

/// The warnings for an object that the hook allows.
#[track_caller]
fn warnings(world: &World, hook: Hook, object: &Value) -> String {
    let verdict = world.review(hook, "tenant", object, &Value::Null).unwrap();
    assert!(!matches!(verdict.decision, Decision::Refuse(_)), "{verdict:?}");
    verdict.warnings.join("\n")
}
