//! A copy of the cluster's objects, kept current by watches, that reports every change.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use futures::StreamExt;
use kube::api::{Api, DynamicObject};
use kube::runtime::watcher::{self, Event};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::client::Client;
use crate::kinds::{Key, Kind, POD};
use crate::object::Object;

pub struct Change {
    pub key: Key,
    pub old: Option<Arc<Value>>,
    pub new: Option<Arc<Value>>,
}

impl Change {
    pub fn versions(&self) -> impl Iterator<Item = &Value> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }
}

#[derive(Default)]
pub struct Objects {
    all: BTreeMap<Key, Arc<Value>>,
    pods_by_node: HashMap<String, BTreeSet<Key>>,
    pods_by_controller: HashMap<String, BTreeSet<Key>>,
}

impl Objects {
    pub fn get(&self, key: &Key) -> Option<Arc<Value>> {
        self.all.get(key).cloned()
    }

    /// In order of name; of all namespaces if `namespace` is empty.
    pub fn list(&self, kind: Kind, namespace: &str) -> Vec<Arc<Value>> {
        let first = kind.key(namespace, "");
        let wanted = |key: &Key| {
            key.kind == kind && (first.namespace.is_empty() || key.namespace == first.namespace)
        };
        self.all
            .range(&first..)
            .take_while(|(key, _)| wanted(key))
            .map(|(_, object)| object.clone())
            .collect()
    }

    pub fn pods_on(&self, node: &str) -> Vec<Arc<Value>> {
        self.pods_by_node.get(node).into_iter().flatten().filter_map(|key| self.get(key)).collect()
    }

    pub fn pods_of(&self, controller_uid: &str) -> Vec<Arc<Value>> {
        self.pods_by_controller
            .get(controller_uid)
            .into_iter()
            .flatten()
            .filter_map(|key| self.get(key))
            .collect()
    }

    fn set(&mut self, key: Key, new: Option<Arc<Value>>) -> Change {
        let old = match &new {
            Some(object) => self.all.insert(key.clone(), object.clone()),
            None => self.all.remove(&key),
        };
        if key.kind == POD {
            reindex(
                &mut self.pods_by_node,
                &key,
                [&old, &new].map(|pod| pod.as_ref().map(|pod| pod.node())),
            );
            let controllers =
                [&old, &new].map(|pod| pod.as_ref().map(|pod| pod.controller().text("/uid")));
            reindex(&mut self.pods_by_controller, &key, controllers);
        }
        Change { key, old, new }
    }
}

fn reindex(index: &mut HashMap<String, BTreeSet<Key>>, key: &Key, [old, new]: [Option<&str>; 2]) {
    if let Some(old) = old
        && index.get_mut(old).is_some_and(|keys| keys.remove(key) && keys.is_empty())
    {
        index.remove(old);
    }
    if let Some(new) = new.filter(|new| !new.is_empty()) {
        index.entry(new.to_owned()).or_default().insert(key.clone());
    }
}

/// Called after each change, one at a time, with the objects as they are then.
type Observer = Arc<dyn Fn(&Objects, &Change) + Send + Sync>;

/// The watches end when this is dropped.
pub struct Mirror {
    objects: Arc<RwLock<Objects>>,
    _watches: JoinSet<()>,
}

impl Mirror {
    /// Returns once each kind has been listed, or found not to be served; such a kind is picked up when it appears.
    pub async fn start(
        client: &Client,
        kinds: &[Kind],
        observer: impl Fn(&Objects, &Change) + Send + Sync + 'static,
    ) -> Self {
        let objects = Arc::new(RwLock::new(Objects::default()));
        let observer: Observer = Arc::new(observer);
        let mut watches = JoinSet::new();
        // Nothing is sent: the channel closes when the last watch lets go of it.
        let (unlisted, mut all_listed) = tokio::sync::mpsc::channel::<()>(1);
        for kind in kinds {
            watches.spawn(follow(
                client.clone(),
                *kind,
                objects.clone(),
                observer.clone(),
                Some(unlisted.clone()),
            ));
        }
        drop(unlisted);
        all_listed.recv().await;
        Self { objects, _watches: watches }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Objects> {
        self.objects.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Value>> {
        self.read().get(key)
    }
}

async fn follow(
    client: Client,
    kind: Kind,
    objects: Arc<RwLock<Objects>>,
    observer: Observer,
    mut unlisted: Option<tokio::sync::mpsc::Sender<()>>,
) {
    let api = Api::<DynamicObject>::all_with(client.kube(), &kind.api_resource());
    let mut events = watcher::watcher(api, watcher::Config::default()).boxed();
    let mut listed = BTreeMap::new();
    while let Some(event) = events.next().await {
        let updates: Vec<(Key, Option<Arc<Value>>)> = match event {
            Ok(Event::Init) => {
                listed.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                listed.extend([as_json(kind, object)]);
                continue;
            }
            Ok(Event::InitDone) => {
                let known = objects.read().unwrap_or_else(PoisonError::into_inner).list(kind, "");
                let gone = known
                    .iter()
                    .map(|object| object.key(kind))
                    .filter(|key| !listed.contains_key(key));
                let gone: Vec<_> = gone.map(|key| (key, None)).collect();
                gone.into_iter().chain(std::mem::take(&mut listed)).collect()
            }
            Ok(Event::Apply(object)) => vec![as_json(kind, object)],
            Ok(Event::Delete(object)) => vec![(as_json(kind, object).0, None)],
            Err(error) => {
                tracing::debug!(kind = kind.name, %error, "the watch failed");
                if matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404)
                {
                    unlisted.take();
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
                continue;
            }
        };
        let mut objects = objects.write().unwrap_or_else(PoisonError::into_inner);
        for (key, new) in updates {
            let change = objects.set(key, new);
            observer(&objects, &change);
        }
        unlisted.take();
    }
}

fn as_json(kind: Kind, mut object: DynamicObject) -> (Key, Option<Arc<Value>>) {
    object.metadata.managed_fields = None;
    let head =
        json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": object.metadata});
    let fields = [head, object.data].into_iter().filter_map(|part| match part {
        Value::Object(fields) => Some(fields),
        _ => None,
    });
    let object = Value::Object(fields.flatten().collect());
    (object.key(kind), Some(Arc::new(object)))
}
