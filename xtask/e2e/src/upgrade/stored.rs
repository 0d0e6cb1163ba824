//! One tenant's objects as the last release stored them: recorded from its cluster, and put into another.

use std::fs;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{RELEASED, Tenant};
use crate::client::kind_of;
use crate::harness::{Local, World};
use crate::kinds::{BUDGET, CLAIM, CLASS, CONFIG_MAP, GPU_NODE, NODE, POD, VM, VMI, WORKLOAD};
use crate::object::Object;

/// The id of the recorded tenant's world.
pub const TENANT: &str = "stored";
/// One object to a line.
const FILE: &str = "objects.jsonl";

pub async fn record(w: &World) -> Result<()> {
    let mut lines = String::new();
    for kind in [NODE, GPU_NODE, CLASS, BUDGET, CLAIM, VM, VMI, POD, WORKLOAD, CONFIG_MAP] {
        for object in w.list(kind).await? {
            // Each cluster makes its own.
            if object.name() != "kube-root-ca.crt" {
                // The API server takes the resourceVersion from etcd, and does not store it.
                let stored = object.with(json!({"metadata": {"resourceVersion": null}}));
                lines += &format!("{stored}\n");
            }
        }
    }
    Ok(fs::write(format!("{RELEASED}/{FILE}"), lines)?)
}

/// Puts the objects straight into etcd. Through the API they would get new UIDs, and pass today's admission.
pub async fn restore(w: &World) -> Result<Tenant> {
    let text = fs::read_to_string(format!("{RELEASED}/{FILE}"))?;
    let mut objects: Vec<Value> =
        text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    make_recent(&mut objects)?;
    let (local, world) = (w.local()?, World::new(&w.cluster, TENANT).await?);
    // Their watches of different kinds are not in step, so they could see a VM without its pod.
    for process in ["controller", "simulator"] {
        local.stop(process).await?;
    }
    put(local, &objects)?;
    for object in &objects {
        world
            .until(&object.key(kind_of(object)?), "restored", |it| it.uid() == object.uid())
            .await?;
    }
    for process in ["simulator", "controller"] {
        local.start(process).await?;
    }
    Ok(Tenant::with(world, objects))
}

/// Moves all times by the same amount, so that the outcome does not depend on the recording's age.
fn make_recent(objects: &mut [Value]) -> Result<()> {
    let mut times = Vec::new();
    objects.iter_mut().for_each(|object| find_times(object, &mut times));
    let latest = times.iter().map(|(time, _)| *time).max().context("the objects have no times")?;
    let age = SignedDuration::from_secs(Timestamp::now().duration_since(latest).as_secs());
    for (time, place) in times {
        *place = (time + age).to_string();
    }
    Ok(())
}

fn find_times<'a>(value: &'a mut Value, times: &mut Vec<(Timestamp, &'a mut String)>) {
    match value {
        Value::String(text) => times.extend(text.parse().ok().map(|time| (time, text))),
        Value::Array(items) => items.iter_mut().for_each(|item| find_times(item, times)),
        Value::Object(fields) => fields.values_mut().for_each(|field| find_times(field, times)),
        _ => {}
    }
}

/// In one transaction, so that the garbage collector finds every owner.
fn put(local: &Local, objects: &[Value]) -> Result<()> {
    let request = |object: &Value| {
        let [key, value] =
            [etcd_key(object)?, object.to_string()].map(|it| BASE64_STANDARD.encode(it));
        Ok(json!({"requestPut": {"key": key, "value": value}}))
    };
    let puts: Vec<_> = objects.iter().map(request).collect::<Result<_>>()?;
    let call = ureq::post(format!("{}/v3/kv/txn", etcd_url(local)?))
        .config()
        .proxy(None)
        .timeout_global(Some(std::time::Duration::from_secs(30)))
        .build();
    let answer = call.send(json!({"success": puts}).to_string())?.into_body().read_to_string()?;
    ensure!(serde_json::from_str::<Value>(&answer)?["succeeded"] == true, "etcd said {answer}");
    Ok(())
}

fn etcd_key(object: &Value) -> Result<String> {
    let kind = kind_of(object)?;
    let plural = if kind == NODE { "minions" } else { kind.plural };
    let mut parts = vec![kind.group_and_version().0, plural, object.namespace(), object.name()];
    parts.retain(|part| !part.is_empty());
    Ok(format!("/registry/{}", parts.join("/")))
}

fn etcd_url(local: &Local) -> Result<String> {
    let server: Value = serde_json::from_slice(&fs::read(local.path("run/kube-apiserver.json"))?)?;
    let url =
        server.items("/args").iter().find_map(|arg| arg.as_str()?.strip_prefix("--etcd-servers="));
    url.map(String::from).context("the API server names no etcd")
}
