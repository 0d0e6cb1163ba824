//! What explains a scenario's outcome: its steps and its objects' changes in order, the objects, and log lines.

use std::collections::HashMap;
use std::time::Instant;

use serde_json::{Value, json};

use super::World;
use crate::kinds::{
    BUDGET, CLAIM, CLAIM_SET, CLASS, EVENT, GPU_NODE, HELM_RELEASE, NODE, PERSISTENT_POD_STATE,
    POD, VM, VMI, WORKLOAD,
};
use crate::object::Object;

const LOG_LINES: usize = 25;

/// An object's state in one line.
pub fn summary(object: &Value) -> String {
    let mut parts = vec![object.phase().to_owned()];
    parts.extend(object.is_deleting().then(|| "deleting".into()));
    parts.extend((!object.node().is_empty()).then(|| format!("on {}", object.node())));
    parts
        .extend(object.annotation("gpu.cozystack.io/node").map(|node| format!("pinned to {node}")));
    for pointer in [
        "/spec/schedulingGates",
        "/spec/unschedulable",
        "/status/reason",
        "/status/attachedTo",
        "/status/rejectedNodes",
        "/status/free",
        "/status/used",
        "/status/devices",
        "/status/allocation/devices/results",
        "/status/reservedFor",
        "/status/podStates",
        "/status/resources",
    ] {
        let (value, name) = (object.at(pointer), pointer.rsplit('/').next().unwrap_or_default());
        parts.extend((!value.is_null()).then(|| format!("{name}={value}")));
    }
    for condition in object.items("/status/conditions") {
        let [kind, status, reason, message] =
            ["/type", "/status", "/reason", "/message"].map(|field| condition.text(field));
        if !message.is_empty() || object["kind"] == NODE.name {
            parts.push(format!("[{kind}={status} {reason}: {message}]"));
        }
    }
    parts.retain(|part| !part.is_empty());
    if parts.is_empty() { "without status".into() } else { parts.join(" ") }
}

impl World {
    /// All that there is to say about a failure.
    pub async fn explain(&self, started: Instant) -> String {
        let (timeline, objects) = (self.timeline(started), overview(&self.objects().await));
        format!(
            "What happened:\n{timeline}\nIts objects:\n{objects}\nLog lines:\n{}\n",
            self.log_lines()
        )
    }

    /// The scenario's steps, among the changes of its objects.
    pub(super) fn timeline(&self, started: Instant) -> String {
        let mut lines = self.journal.borrow().clone();
        let mut last = HashMap::new();
        for version in self.cluster.history.of(|key| self.owns(&key.namespace, &key.name)) {
            let state = version.object.as_deref().map_or_else(|| "gone".into(), summary);
            if last.insert(version.key.clone(), state.clone()).as_ref() != Some(&state) {
                lines.push((version.seen, format!("    {}: {state}", version.key)));
            }
        }
        lines.sort_by_key(|(time, _)| *time);
        let seconds = |time: &Instant| time.saturating_duration_since(started).as_secs_f64();
        lines.iter().map(|(time, line)| format!("{:7.2} {line}\n", seconds(time))).collect()
    }

    /// The scenario's objects as they are now.
    pub(super) async fn objects(&self) -> Vec<Value> {
        let mut objects = Vec::new();
        for kind in [
            NODE,
            GPU_NODE,
            CLASS,
            BUDGET,
            HELM_RELEASE,
            CLAIM_SET,
            CLAIM,
            crate::kinds::RESOURCE_CLAIM,
            VM,
            VMI,
            POD,
            WORKLOAD,
            PERSISTENT_POD_STATE,
            EVENT,
        ] {
            // A kind that is not served has none.
            let mut items = self.cluster.admin.list(kind, "").await.unwrap_or_default();
            items.retain(|item| self.owns(item.namespace(), item.name()));
            let tidy = json!({"metadata": {"managedFields": null}});
            objects.extend(items.into_iter().map(|item| item.with(tidy.clone())));
        }
        objects
    }

    /// The last lines of each log that are about this scenario, or that are errors.
    fn log_lines(&self) -> String {
        let mut text = String::new();
        for (name, log) in self.cluster.local.iter().flat_map(|local| local.logs()) {
            let telling = |line: &&str| line.contains(&self.id) || line.contains("ERROR");
            let lines: Vec<_> = log.lines().filter(telling).collect();
            let last = &lines[lines.len().saturating_sub(LOG_LINES)..];
            text.extend(last.iter().map(|line| format!("  {name}: {line}\n")));
        }
        text
    }

    fn owns(&self, namespace: &str, name: &str) -> bool {
        namespace.contains(&self.id) || name.contains(&self.id)
    }
}

/// One line per object, and per Warning event.
fn overview(objects: &[Value]) -> String {
    let line = |object: &Value| match object.text("/kind") {
        "Event" if object["type"] != "Warning" => String::new(),
        "Event" => {
            let [about, reason, message] =
                ["/involvedObject/name", "/reason", "/message"].map(|field| object.text(field));
            format!("  Warning about {about}: {reason}: {message}\n")
        }
        kind => format!("  {kind} {}/{}: {}\n", object.namespace(), object.name(), summary(object)),
    };
    objects.iter().map(line).collect()
}
