//! `--wait`: until a claim or a claim set holds all that it asks for.

use std::time::Duration;

use anyhow::{Result, bail};
use gpuclaim_api::conditions::{EXPIRED, IDLE, READY, WAITING};
use gpuclaim_model::objects::{Claim, ClaimSet, Condition, Key, Kind};
use indicatif::ProgressBar;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::cluster::{Cluster, object_path};
use crate::output;
use crate::text::counted;

const POLL: Duration = Duration::from_millis(500);

enum Progress {
    Held,
    Released,
    Waiting(Option<Condition>),
}

/// What the object holds, in a sentence.
pub fn sentence(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    if let Ok(set) = ClaimSet::deserialize(object)
        && object["kind"] == Kind::ClaimSet.endpoint().kind
    {
        let (members, each) = (counted(set.status.held, "member"), &set.template);
        return format!(
            "gpuclaimset/{} holds {members}, each with {} of {}",
            set.name(),
            each.count,
            each.class
        );
    }
    let (name, class, node) =
        (text("/metadata/name"), text("/spec/className"), text("/status/nodeName"));
    format!("gpuclaim/{name} holds {} of {class} on {node}", object["status"]["heldCount"])
}

fn progress(kind: Kind, object: &Value) -> Result<Progress> {
    if kind == Kind::Claim {
        let claim = Claim::deserialize(object)?;
        return Ok(match claim.home() {
            Some(_) if !claim.is_resizing() => Progress::Held,
            _ if claim.is_released() => Progress::Released,
            _ => Progress::Waiting(claim.status.conditions.get(WAITING).cloned()),
        });
    }
    let ClaimSet { meta, status, replicas, .. } = ClaimSet::deserialize(object)?;
    let (ready, wait) = (status.conditions.get(READY), status.conditions.get(WAITING));
    Ok(match ready.filter(|it| it.observed_generation == Some(meta.generation)) {
        // Idle members beyond the replicas are about to go.
        Some(ready) if ready.holds() && status.held <= replicas.max(status.in_use) => {
            Progress::Held
        }
        Some(ready) if [EXPIRED, IDLE].contains(&&*ready.reason) && wait.is_none() => {
            Progress::Released
        }
        _ => Progress::Waiting(wait.cloned()),
    })
}

/// Tells each new reason for the wait. Returns the object.
pub async fn until(cluster: &Cluster, kind: Kind, key: &Key, deadline: Instant) -> Result<Value> {
    let (path, Key { namespace, name }) = (object_path(kind, &key.namespace, &key.name), key);
    let title = format!("{}/{name}", kind.endpoint().kind.to_lowercase());
    let (operand, what) = match kind {
        Kind::Claim => (name.to_string(), "its count"),
        _ => (format!("set/{name}"), "all its members"),
    };
    let spinner = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    let (started, mut told) = (Instant::now(), None);
    loop {
        let news = match cluster.get::<Value>(&path).await {
            Ok(Some(object)) => match progress(kind, &object)? {
                Progress::Held => return Ok(object),
                Progress::Released => {
                    bail!("{title} is released. See `kubectl gpu why {operand} -n {namespace}`")
                }
                Progress::Waiting(wait) => {
                    wait.map(|wait| format!("Waiting ({}): {}", wait.reason, wait.message))
                }
            },
            Ok(None) => bail!("{title} has been deleted"),
            Err(failure) if (400..500).contains(&failure.code) => return Err(failure.into()),
            Err(failure) => Some(format!("Still waiting: {failure}")),
        };
        if news != told {
            spinner.suspend(|| news.iter().for_each(output::aside));
            told = news;
        }
        if Instant::now() >= deadline {
            bail!(
                "{title} does not hold {what} yet, and stays in the queue. See `kubectl gpu why {operand} -n {namespace}`"
            );
        }
        spinner.set_message(format!("waiting for {}s", started.elapsed().as_secs()));
        spinner.tick();
        sleep(POLL).await;
    }
}
