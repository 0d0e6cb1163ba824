//! A VMI or launcher that admission refused does not exist, and only KubeVirt's conditions tell of it. They keep
//! the first error, so a refusal by gpuclaim is not shown as stored: the question is asked again.

use anyhow::Result;
use gpuclaim_model::explain::{Cause, Why};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Condition, Conditions, Key, Kind};
use gpuclaim_service::feed;
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::{Cluster, Write, object_path};
use crate::flags::DryRun;
use crate::{admission, kubevirt};

/// How the API server's quotation of one of our webhooks' names ends.
const OUR_WEBHOOK: &str = ".gpu.cozystack.io\"";
const DENIED: &str = "denied the request: ";

pub async fn add_to(
    why: &mut Why,
    cluster: &Cluster,
    ledger: &mut Ledger,
    key: &Key,
) -> Result<()> {
    for (kind, name, is_bad) in [(Kind::Vm, "Failure", true), (Kind::Vmi, "Synchronized", false)] {
        let read = async |kind| match cluster
            .get::<Value>(&object_path(kind, &key.namespace, &key.name))
            .await
        {
            Err(failure) if failure.is_forbidden() => Ok(None),
            found => found.map(|object| Some(object.unwrap_or_default())),
        };
        let (object, is_copy) = match read(kind).await? {
            Some(object) => (object, false),
            // KubeVirt copies a VMI's conditions to its VM.
            None => (read(Kind::Vm).await?.unwrap_or_default(), true),
        };
        let conditions =
            Conditions::deserialize(&object["status"]["conditions"]).unwrap_or_default();
        let Some(stored) = conditions.get(name).filter(|it| it.holds() == is_bad) else { continue };
        let current = match kind {
            _ if is_copy || !stored.message.contains(OUR_WEBHOOK) => {
                Some(stored.message.to_string())
            }
            Kind::Vm => instance_refusal(cluster, ledger, &object).await?,
            _ => launcher_refusal(cluster, ledger, &object, stored).await?,
        };
        match current {
            Some(message) => why.causes.push(Cause {
                reason: stored.reason.clone(),
                message: message.into(),
                since: stored.last_transition_time,
            }),
            None if why.causes.is_empty() => why.causes.push(retrying(kind, key)),
            None => {}
        }
        break;
    }
    Ok(())
}

fn retrying(kind: Kind, key: &Key) -> Cause {
    let kind = if kind == Kind::Vm { "vm" } else { "vmi" };
    let message = format!(
        "An earlier start was refused, and no cause of that is found now. KubeVirt is about to try again. If this lasts, `kubectl describe {kind} {}` shows its latest attempt",
        key.name
    );
    Cause { reason: "Retrying".into(), message: message.into(), since: None }
}

async fn instance_refusal(
    cluster: &Cluster,
    ledger: &mut Ledger,
    vm: &Value,
) -> Result<Option<String>> {
    let mut vmi = kubevirt::instance_of(vm, &vm["spec"]["template"]);
    // A tenant may lack the right to read it.
    if let Ok(instancetype) = kubevirt::instancetype_of(cluster, &cluster.namespace, vm).await {
        kubevirt::add_instancetype(&mut vmi, &instancetype);
    }
    match dry_run(cluster, &vmi).await {
        Webhook::Admits => Ok(None),
        Webhook::Refuses(message) | Webhook::IsDown(message) => Ok(Some(message)),
        Webhook::NotAsked => admission::of_instance(cluster, ledger, &vmi).await,
    }
}

/// Only KubeVirt may create a launcher, even in a dry run. One of its VMI still shows whether the webhook answers.
async fn launcher_refusal(
    cluster: &Cluster,
    ledger: &Ledger,
    vmi: &Value,
    stored: &Condition,
) -> Result<Option<String>> {
    if !stored.message.contains(DENIED)
        && let Webhook::IsDown(message) = dry_run(cluster, &kubevirt::instance_of(vmi, vmi)).await
    {
        return Ok(Some(message));
    }
    admission::of_launcher(cluster, ledger, vmi).await
}

enum Webhook {
    Admits,
    Refuses(String),
    IsDown(String),
    /// The user may not create VMIs, or the request failed for another reason.
    NotAsked,
}

async fn dry_run(cluster: &Cluster, vmi: &Value) -> Webhook {
    let path = feed::path(Kind::Vmi, &cluster.namespace);
    match cluster.write_quietly(&path, Write::Create(vmi), DryRun::Server).await {
        Ok(_) => Webhook::Admits,
        Err(failure) if failure.message.contains(OUR_WEBHOOK) => {
            match failure.message.split_once(DENIED) {
                Some((_, reason)) => Webhook::Refuses(reason.into()),
                None => Webhook::IsDown(failure.message),
            }
        }
        Err(_) => Webhook::NotAsked,
    }
}
