//! What a VirtualMachine's status says of it.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::backoff;
use crate::client::Answer;
use crate::object::Object;

const LONGEST_WAIT_SECONDS: i64 = 40;

/// Its own conditions, and a copy of its VMI's.
pub fn conditions(
    vm: &Value,
    vmi: Option<&Value>,
    started: &Answer<()>,
    needs_restart: bool,
) -> Vec<Value> {
    let ready = if is_running(vmi) { "True" } else { "False" };
    let mut conditions = vec![json!({"type": "Ready", "status": ready})];
    conditions.extend(backoff::instance_refused(vm, started));
    if needs_restart {
        let message = "a non-live-updatable field was changed in the template spec";
        conditions.push(json!({"type": "RestartRequired", "status": "True", "message": message}));
    }
    let copied = vmi.into_iter().flat_map(|vmi| vmi.items("/status/conditions"));
    conditions.extend(copied.filter(|condition| condition["type"] != "Ready").cloned());
    conditions
}

/// Counts the VMIs that ended in a row before they ran. After the nth, the next waits 10·n² seconds.
pub fn start_failure(vm: &Value, vmi: Option<&Value>, strategy: &str) -> Value {
    let known = vm.at("/status/startFailure");
    let mut steps = vmi.into_iter().flat_map(|vmi| vmi.items("/status/phaseTransitionTimestamps"));
    if steps.any(|step| step["phase"] == "Running") || matches!(strategy, "Halted" | "Manual") {
        return Value::Null;
    }
    let Some(vmi) = vmi.filter(|vmi| vmi.has_ended() && known["lastFailedVMIUID"] != vmi.uid())
    else {
        return known.clone();
    };
    let count = known["consecutiveFailCount"].as_i64().unwrap_or(0).clamp(0, 1000) + 1;
    let wait = SignedDuration::from_secs((10 * count * count).min(LONGEST_WAIT_SECONDS));
    json!({
        "consecutiveFailCount": count, "lastFailedVMIUID": vmi.uid(),
        "retryAfterTimestamp": format!("{:.0}", Timestamp::now() + wait),
    })
}

pub fn is_waiting_after_failure(start_failure: &Value) -> bool {
    let until = start_failure.text("/retryAfterTimestamp").parse::<Timestamp>();
    until.is_ok_and(|until| Timestamp::now() < until)
}

pub fn is_running(vmi: Option<&Value>) -> bool {
    vmi.is_some_and(|vmi| vmi.phase() == "Running" && !vmi.is_deleting())
}

/// A VM whose VMI is refused shows `Stopped`.
pub fn printable(vmi: Option<&Value>, start_failure: &Value) -> &'static str {
    match vmi.filter(|vmi| !vmi.has_ended()) {
        None if is_waiting_after_failure(start_failure) => "CrashLoopBackOff",
        None => "Stopped",
        Some(vmi) if vmi.is_deleting() => "Stopping",
        Some(vmi) if vmi.phase() == "Running" => "Running",
        Some(vmi) if vmi.condition("PodScheduled")["reason"] == "Unschedulable" => {
            "ErrorUnschedulable"
        }
        Some(_) => "Starting",
    }
}
