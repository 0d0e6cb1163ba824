//! Connects the model to the API server: its changes come from watches, its live reads from lists.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{Stream, StreamExt};
use gpuclaim_model::Read;
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Key, Kind, Object};
use kube::api::ListParams;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::Check;
use crate::retry::{CallError, within};
use crate::watch::{Identity, Source, Update, watch};

const MOST_CHANGES_AT_ONCE: usize = 512;

/// Changes to these kinds, in batches of those that have arrived. It never ends.
///
/// `check` is ready while all kinds have been listed and none that a cluster must have is stale. An
/// optional kind that fails does not count: a broken Flux must not keep VMs from starting.
pub fn changes(
    client: &kube::Client,
    kinds: &[Kind],
    check: Check,
) -> impl Stream<Item = Vec<Change>> + Send + Unpin + use<> {
    let mut obstacles: BTreeMap<_, _> =
        kinds.iter().map(|kind| (*kind, "not listed yet".to_owned())).collect();
    report(&check, &obstacles);
    let watches = kinds.iter().map(|&kind| {
        let endpoint = kind.endpoint();
        let source = Source {
            group: endpoint.group,
            version: endpoint.version,
            plural: endpoint.plural,
            label_selector: kind.label_selector(),
            namespace: None,
            optional: kind.is_optional(),
        };
        let parse = move |json: &str| kind.parse(json).map_err(|error| error.to_string());
        watch(client.clone(), source, parse).map(move |update| (kind, update))
    });
    let change = move |(kind, update): (Kind, Update<Object>)| {
        match &update {
            Update::Applied(_) | Update::Deleted(_) => return change(kind, update),
            Update::Failing(why) if !kind.is_optional() => {
                obstacles.insert(kind, format!("stale: {why}"))
            }
            _ => obstacles.remove(&kind),
        };
        report(&check, &obstacles);
        change(kind, update)
    };
    futures::stream::select_all(watches).map(change).ready_chunks(MOST_CHANGES_AT_ONCE)
}

fn report(check: &Check, obstacles: &BTreeMap<Kind, String>) {
    let lines: Vec<_> =
        obstacles.iter().map(|(kind, why)| format!("{} {why}", kind.endpoint().plural)).collect();
    if lines.is_empty() { check.ready() } else { check.not_ready(lines.join("; ")) }
}

fn change(kind: Kind, update: Update<Object>) -> Change {
    let key = |identity: Identity| Key::new(identity.namespace.unwrap_or_default(), identity.name);
    match update {
        Update::Listed { objects, unreadable } => {
            Change::Listed { kind, objects, unreadable: unreadable.into_iter().map(key).collect() }
        }
        Update::Applied(object) => Change::Applied(object),
        Update::Deleted(identity) => Change::Deleted(kind, key(identity)),
        Update::Unserved => Change::Unserved(kind),
        Update::Failing(_) => Change::Failing(kind),
        Update::Recovered => Change::Recovered(kind),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("an object in the answer cannot be parsed: {0}")]
    Unreadable(#[from] serde_json::Error),
    #[error("{0:.300?} is not a name that an object can have")]
    NoName(String),
}

/// The path of a kind's objects in one namespace, or in all if that is empty.
pub fn path(kind: Kind, namespace: &str) -> String {
    let endpoint = kind.endpoint();
    let root = if endpoint.group.is_empty() { "api" } else { "apis" };
    let scope =
        if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/{root}/{}{scope}/{}", endpoint.api_version(), endpoint.plural)
}

/// A consistent list. A single object is read as a list too, since a kind that is not served then fails
/// instead of looking like an object that is gone.
pub async fn read(
    client: &kube::Client,
    read: &Read,
    deadline: Duration,
) -> Result<Vec<Object>, ReadError> {
    #[derive(Deserialize)]
    struct List {
        items: Option<Vec<Box<RawValue>>>,
    }

    let params = list_params(read)?;
    let request = kube::core::Request::new(path(read.kind, &read.namespace)).list(&params);
    let call = async { client.request::<List>(request.map_err(kube::Error::BuildRequest)?).await };
    let items = within(deadline, call).await?.items.unwrap_or_default();
    let objects = items.iter().map(|item| read.kind.parse(item.get()));
    if read.name.is_none() && read.label.is_none() {
        // One bad object must not stop all that concerns its neighbours.
        return Ok(objects.flatten().collect());
    }
    Ok(objects.collect::<Result<_, _>>()?)
}

/// Refuses text that would mean something in a path or a selector.
fn list_params(read: &Read) -> Result<ListParams, ReadError> {
    let texts = [&read.namespace]
        .into_iter()
        .chain(&read.name)
        .chain(read.label.iter().map(|(_, value)| value));
    let is_name = |text: &str| {
        !text.starts_with('.')
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    if let Some(text) = texts.into_iter().find(|text| !is_name(text)) {
        return Err(ReadError::NoName(text.to_string()));
    }
    Ok(ListParams {
        field_selector: read.name.as_ref().map(|name| format!("metadata.name={name}")),
        label_selector: read.label.as_ref().map(|(key, value)| format!("{key}={value}")),
        ..ListParams::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_never_becomes_part_of_a_path_or_selector() {
        let params = |namespace: &str, name: &str| {
            list_params(&Read::one(Kind::Claim, &Key::new(namespace, name)))
        };
        assert_eq!(
            params("team", "a.b").unwrap().field_selector.as_deref(),
            Some("metadata.name=a.b")
        );
        for (namespace, name) in
            [("..", "a"), ("a/b", "a"), ("team", "a,metadata.name!=b"), ("team?x", "a")]
        {
            assert!(
                matches!(params(namespace, name), Err(ReadError::NoName(_))),
                "{namespace} {name}"
            );
        }
    }
}
