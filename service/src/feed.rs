//! Connects the model to the API server: its changes come from watches, its live reads from lists.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{Stream, StreamExt};
use gpuclaim_model::Read;
use gpuclaim_model::ledger::{Change, Ledger};
use gpuclaim_model::objects::{Key, Kind, Object, OtherPod};
use kube::api::ListParams;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::retry::{CallError, within};
use crate::watch::{Identity, Piece, Source, Update, pieces};
use crate::{Check, lenient};

const MOST_CHANGES_AT_ONCE: usize = 512;

/// What the watch of one kind says. [`Lists`] makes changes of it.
pub type News = (Kind, Piece<Object>);

/// As [`news`], for a caller that is small enough to take whole lists.
pub fn changes(
    client: &kube::Client,
    kinds: &[Kind],
    check: Check,
) -> impl Stream<Item = Vec<Change>> + Send + Unpin + use<> {
    let (mut lists, empty) = (Lists::default(), Ledger::default());
    news(client, kinds, check, |kind| !kind.is_optional())
        .map(move |batch| {
            Vec::from_iter(batch.into_iter().filter_map(|it| lists.change(it, &empty)))
        })
        .filter(|changes| std::future::ready(!changes.is_empty()))
}

/// News of these kinds, in batches of those that have arrived. It never ends.
///
/// `check` is ready while each kind has been listed or has failed, and none that `is_essential` is stale.
pub fn news(
    client: &kube::Client,
    kinds: &[Kind],
    check: Check,
    is_essential: fn(Kind) -> bool,
) -> impl Stream<Item = Vec<News>> + Send + Unpin + use<> {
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
            optional: kind.is_optional(),
            ..Source::default()
        };
        let parse = move |json: &str| kind.parse(json).map_err(|error| error.to_string());
        pieces(client.clone(), source, parse).map(move |piece| (kind, piece))
    });
    let note = move |(kind, piece): &News| {
        let Piece::Update(update) = piece else { return };
        match update {
            Update::Applied(_) | Update::Deleted(_) => return,
            Update::Failing(why) if is_essential(*kind) => {
                obstacles.insert(*kind, format!("stale: {why}"))
            }
            _ => obstacles.remove(kind),
        };
        report(&check, &obstacles);
    };
    futures::stream::select_all(watches).inspect(note).ready_chunks(MOST_CHANGES_AT_ONCE)
}

fn report(check: &Check, obstacles: &BTreeMap<Kind, String>) {
    let lines: Vec<_> =
        obstacles.iter().map(|(kind, why)| format!("{} {why}", kind.endpoint().plural)).collect();
    if lines.is_empty() { check.ready() } else { check.not_ready(lines.join("; ")) }
}

/// The lists that are being read. Of an object that the ledger has as it is, only the key is kept, so a
/// relist does not double the memory.
#[derive(Default)]
pub struct Lists(BTreeMap<Kind, Draft>);

#[derive(Default)]
struct Draft {
    new: Vec<Object>,
    known: Vec<Key>,
    other_pods: Vec<OtherPod>,
}

impl Lists {
    /// `ledger` must have observed all earlier changes.
    pub fn change(&mut self, (kind, piece): News, ledger: &Ledger) -> Option<Change> {
        let key = |it: Identity| Key::new(it.namespace.unwrap_or_default(), it.name);
        let update = match piece {
            Piece::ListBegun => return self.0.remove(&kind).and(None),
            Piece::Item(object) => {
                let draft = self.0.entry(kind).or_default();
                if let Some(pod) = OtherPod::of(&object) {
                    draft.other_pods.push(pod);
                } else if ledger.has(&object) {
                    draft.known.push(object.meta().key.clone());
                } else {
                    draft.new.push(object);
                }
                return None;
            }
            Piece::Update(update) => update,
        };
        Some(match update {
            Update::Listed { mut objects, unreadable } => {
                let Draft { new, mut known, other_pods } = self.0.remove(&kind).unwrap_or_default();
                objects.extend(new);
                known.extend(unreadable.into_iter().map(key));
                Change::Listed { kind, objects, kept: known, other_pods }
            }
            Update::Applied(object) => Change::Applied(object),
            Update::Deleted(identity) => Change::Deleted(kind, key(identity)),
            Update::Unserved => Change::Unserved(kind),
            Update::Failing(_) => Change::Failing(kind),
            Update::Recovered => Change::Recovered(kind),
        })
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
    let objects = items.iter().map(|item| lenient::parse(item.get(), |json| read.kind.parse(json)));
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
    fn a_relist_keeps_changes_and_drops_as_the_last_complete_list_says() {
        let namespace = |name: &str, team: &str| {
            let json = serde_json::json!({"metadata": {"name": name, "labels": {"team": team}}});
            Kind::Namespace.parse(&json.to_string()).unwrap()
        };
        let list = |objects: &[Object]| {
            let items = Vec::from_iter(objects.iter().cloned().map(Piece::Item));
            [Piece::ListBegun].into_iter().chain(items)
        };
        let done = || [Piece::Update(Update::Listed { objects: vec![], unreadable: vec![] })];
        let first = [namespace("same", "a"), namespace("changed", "a"), namespace("gone", "a")];
        let broken_off = [namespace("gone", "a"), namespace("passing", "a")];
        let last = [namespace("same", "a"), namespace("changed", "b"), namespace("new", "a")];

        let (mut lists, mut ledger) = (Lists::default(), Ledger::default());
        let mut carried = Vec::new();
        for piece in
            list(&first).chain(done()).chain(list(&broken_off)).chain(list(&last)).chain(done())
        {
            let Some(change) = lists.change((Kind::Namespace, piece), &ledger) else { continue };
            if let Change::Listed { objects, .. } = &change {
                carried.clone_from(objects);
            }
            ledger.observe(change, jiff::Timestamp::UNIX_EPOCH);
        }
        assert!(last.iter().all(|object| ledger.has(object)));
        assert_eq!(ledger.all::<gpuclaim_model::objects::Namespace>().count(), last.len());
        assert_eq!(carried, last[1..]);
    }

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
