//! GPUs that are not in a pod's manifest, but that something else in the cluster adds to it.

use std::future::ready;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::harness::{Build, Hook, Scenario, World, is_routed};
use crate::kinds::{LIMIT_RANGE, MUTATING_WEBHOOKS};
use crate::object::{Object, blank};
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(gpus_from_a_limit_range_are_booked),
        scenario!(gpus_from_a_later_webhook_do_not_slip_through).local(),
    ]
}

async fn gpus_from_a_limit_range_are_booked(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let limits = json!({"limits": [{"type": "Container", "default": {w.resource(): "1"}}]});
    w.create(blank(&w.key(LIMIT_RANGE, "gpus")).spec(limits)).await?;
    let routed = async || {
        ensure!(is_routed(&w.client.dry_run(&w.pod("plain")).await?.object), "it is not");
        Ok(())
    };
    w.eventually("a plain pod routed", routed).await?;
    w.create(w.pod("plain")).await?;
    w.pod_runs("plain", "n1").await?;
    w.claim_is("plain-gpu-0", "Attached", "n1").await.map(drop)
}

async fn gpus_from_a_later_webhook_do_not_slip_through(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    let gpus = json!({w.resource(): "2"});
    let value = json!({"requests": gpus, "limits": gpus});
    let patch = json!([{"op": "add", "path": "/spec/containers/0/resources", "value": value}]);
    let change =
        json!({"patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())});
    let hook = Hook::serve(move |_| ready(change.clone())).await?;
    // Configurations run in the order of their names, and ours is `cozystack-gpu`.
    let hooks = &w.key(MUTATING_WEBHOOKS, "injector");
    let rule = json!({"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]});
    w.create(blank(hooks).with(hook.registration(&w.namespace, rule))).await?;

    w.refused(w.pod("plain"), &["pod.gpu.cozystack.io", "mutating webhook"]).await?;
    w.refused(w.pod("padded").using("a"), &["pod.gpu.cozystack.io", &w.resource()]).await?;
    w.delete(hooks).await
}
