//! A model of the API server: versions, finalizers, merge patches and one history of changes per kind.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::stored::Stored;
use crate::ledger::Change;
use crate::objects::{Key, Kind, Object, OtherPod, Pod, Typed};
use crate::{Action, Outcome, Read, Write};

#[derive(Default)]
pub struct Api {
    objects: BTreeMap<Kind, BTreeMap<Key, (Value, Object)>>,
    pub stored: Stored,
    pub history: BTreeMap<Kind, Vec<Change>>,
    pub unserved: BTreeSet<Kind>,
    pub revision: u64,
    pub now: Timestamp,
    /// Lets a test show that its checks fail without the condition.
    pub ignores_versions: bool,
}

pub fn kind_of(object: &Value) -> Kind {
    *Kind::WITH_UNWATCHED.iter().find(|kind| object["kind"] == kind.endpoint().kind).unwrap()
}

pub fn key_of(object: &Value) -> Key {
    let text = |field: &str| object["metadata"][field].as_str().unwrap_or_default();
    Key::new(text("namespace"), text("name"))
}

impl Api {
    pub fn json(&self, kind: Kind, key: &Key) -> Option<&Value> {
        Some(&self.objects.get(&kind)?.get(key)?.0)
    }

    pub fn get<T: Typed>(&self, key: &Key) -> Option<&T> {
        T::within(&self.objects.get(&T::KIND)?.get(key)?.1)
    }

    pub fn all<T: Typed>(&self) -> impl Iterator<Item = &T> {
        self.of_kind(T::KIND).filter_map(T::within)
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects.get(&kind).into_iter().flat_map(|all| all.values().map(|(_, object)| object))
    }

    pub fn list(&self, kind: Kind) -> Change {
        if self.unserved.contains(&kind) {
            return Change::Unserved(kind);
        }
        let other_pods = self.of_kind(kind).filter_map(OtherPod::of).collect();
        let objects = self.of_kind(kind).filter(|it| OtherPod::of(it).is_none()).cloned().collect();
        Change::Listed { kind, objects, kept: Vec::new(), other_pods }
    }

    pub fn read(&self, read: &Read) -> Option<Vec<Object>> {
        let is_meant = |(key, (json, _)): &(&Key, &(Value, Object))| {
            (read.namespace.is_empty() || key.namespace == read.namespace)
                && read.name.as_ref().is_none_or(|name| key.name == *name)
                && read.label.as_ref().is_none_or(|(label, value)| {
                    json["metadata"]["labels"][label] == value.as_str()
                })
        };
        let found = self.objects.get(&read.kind).into_iter().flatten().filter(is_meant);
        (!self.unserved.contains(&read.kind))
            .then(|| found.map(|(_, (_, object))| object.clone()).collect())
    }

    /// False if the name is taken.
    pub fn create(&mut self, mut object: Value) -> bool {
        let (kind, key) = (kind_of(&object), key_of(&object));
        if self.json(kind, &key).is_some() {
            return false;
        }
        object["metadata"]["uid"] = json!(format!("uid-{}", self.revision));
        object["metadata"]["generation"] = json!(1);
        object["metadata"]["creationTimestamp"] = json!(self.stamp());
        self.store(kind, key, Some(object));
        true
    }

    /// Applies a merge patch. False if the object is missing or stays as it is.
    pub fn patch(&mut self, kind: Kind, key: &Key, patch: &Value) -> bool {
        let Some(old) = self.json(kind, key) else { return false };
        let mut new = old.clone();
        json_patch::merge(&mut new, patch);
        new["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
        if new["spec"] != old["spec"] {
            new["metadata"]["generation"] =
                json!(old["metadata"]["generation"].as_i64().unwrap() + 1);
        }
        let allocations = [old, &new].map(|it| &it["status"]["allocation"]);
        assert!(
            allocations[0] == allocations[1] || allocations.contains(&&Value::Null),
            "an allocation is immutable: {key}"
        );
        let is_changed = new != *old;
        if is_changed {
            let metadata = &new["metadata"];
            let is_kept = metadata["deletionTimestamp"].is_null()
                || metadata["finalizers"][0].is_string()
                || metadata["deletionGracePeriodSeconds"].as_u64() > Some(0);
            self.store(kind, key.clone(), is_kept.then_some(new));
        }
        is_changed
    }

    /// A pod that runs stays until its kubelet has stopped it.
    pub fn delete(&mut self, kind: Kind, key: &Key) -> bool {
        let is_running = kind == Kind::Pod
            && self.get::<Pod>(key).is_some_and(|pod| pod.node.is_some() && !pod.has_ended);
        let grace = self
            .json(kind, key)
            .and_then(|it| it["spec"]["terminationGracePeriodSeconds"].as_u64())
            .unwrap_or(30);
        let metadata = json!({"deletionTimestamp": self.stamp(), "deletionGracePeriodSeconds": if is_running { grace } else { 0 }});
        self.json(kind, key).is_some_and(|old| old["metadata"]["deletionTimestamp"].is_null())
            && self.patch(kind, key, &json!({"metadata": metadata}))
    }

    /// A deletion with a grace of its own, which may also shorten that of an earlier one.
    fn stop(&mut self, kind: Kind, key: &Key, grace: Option<u64>) -> bool {
        let Some(old) =
            self.json(kind, key).map(|it| it["metadata"]["deletionGracePeriodSeconds"].as_u64())
        else {
            return false;
        };
        let is_running = kind == Kind::Pod
            && self.get::<Pod>(key).is_some_and(|pod| pod.node.is_some() && !pod.has_ended);
        match grace.filter(|grace| is_running && old.is_none_or(|old| *grace < old)) {
            Some(grace) => self.patch(kind, key, &json!({"metadata": {"deletionTimestamp": self.stamp(), "deletionGracePeriodSeconds": grace}})),
            None => self.delete(kind, key),
        }
    }

    /// Whatever its finalizers.
    pub fn remove(&mut self, kind: Kind, key: &Key) {
        if self.json(kind, key).is_some() {
            self.store(kind, key.clone(), None);
        }
    }

    pub fn apply(&mut self, write: &Write) -> Outcome {
        let (kind, key) = (write.kind, &write.key);
        let version = self.json(kind, key).map(|stored| &stored["metadata"]["resourceVersion"]);
        let is_current =
            |base: &Value| version.is_some_and(|version| self.ignores_versions || version == base);
        let is_same = |uid: &Value| {
            self.json(kind, key).is_some_and(|stored| stored["metadata"]["uid"] == *uid)
        };
        let is_changed = match &write.action {
            Action::Stop { uid, grace } if is_same(&json!(uid)) => self.stop(kind, key, *grace),
            Action::Confirm => false,
            Action::Create(object) if version.is_none() => self.create(object.clone()),
            Action::Delete { .. } if is_current(&json!(write.base)) => self.delete(kind, key),
            Action::Bind(binding) if is_current(&binding["metadata"]["resourceVersion"]) => {
                if self.get::<Pod>(key).is_some_and(|pod| pod.node.is_some()) {
                    return Outcome::Conflict;
                }
                let metadata = json!({"annotations": binding["metadata"]["annotations"]});
                self.patch(
                    kind,
                    key,
                    &json!({"metadata": metadata, "spec": {"nodeName": binding["target"]["name"]}}),
                )
            }
            Action::Patch(patch) | Action::PatchStatus(patch)
                if is_current(&patch["metadata"]["resourceVersion"])
                    || is_same(&patch["metadata"]["uid"]) =>
            {
                match patch["status"]["conditions"].get(0).filter(|_| kind == Kind::Pod) {
                    Some(condition) => self.set_pod_condition(key, condition.clone()),
                    None => self.patch(kind, key, patch),
                }
            }
            _ => return Outcome::Conflict,
        };
        if is_changed { Outcome::Applied } else { Outcome::Unchanged }
    }

    /// Whether the write could only change which reason an object gives for its wait.
    pub fn is_about_reason(&self, write: &Write) -> bool {
        let (Action::PatchStatus(patch), Some(old)) =
            (&write.action, self.json(write.kind, &write.key))
        else {
            return false;
        };
        let is_same = |field: &str| patch["status"][field] == old["status"][field];
        let is_new_order =
            old["status"]["phase"].is_null() && patch["status"]["phase"] == "Pending";
        let is_same_booking = (is_same("phase") || is_new_order)
            && ["heldCount", "nodeName"].into_iter().all(is_same)
            && patch["status"]["attachedTo"]["uid"] == old["status"]["attachedTo"]["uid"];
        (write.kind == Kind::Pod && patch["status"]["phase"].is_null())
            || (write.kind == Kind::ClaimSet
                && patch["status"].as_object().is_some_and(|it| it.len() == 1))
            || (write.kind == Kind::Claim && is_same_booking)
    }

    pub fn set_pod_condition(&mut self, key: &Key, condition: Value) -> bool {
        let old = self.json(Kind::Pod, key).and_then(|pod| pod["status"]["conditions"].as_array());
        let mut conditions = old.cloned().unwrap_or_default();
        match conditions.iter_mut().find(|old| old["type"] == condition["type"]) {
            Some(old) => *old = condition,
            None => conditions.push(condition),
        }
        self.patch(Kind::Pod, key, &json!({"status": {"conditions": conditions}}))
    }

    pub fn stamp(&self) -> Timestamp {
        Timestamp::from_second(self.now.as_second()).unwrap()
    }

    fn store(&mut self, kind: Kind, key: Key, object: Option<Value>) {
        self.revision += 1;
        self.stored.set(kind, &key, object.as_ref());
        let stored = self.objects.entry(kind).or_default();
        let change = match object {
            Some(mut object) => {
                object["metadata"]["resourceVersion"] = json!(self.revision.to_string());
                let parsed = kind.read(&object).unwrap_or_else(|error| panic!("{error}: {object}"));
                stored.insert(key, (object, parsed.clone()));
                Change::Applied(parsed)
            }
            None => {
                stored.remove(&key);
                Change::Deleted(kind, key)
            }
        };
        self.history.entry(kind).or_default().push(change);
    }
}

/// One watcher's place in each history.
#[derive(Default)]
pub struct Watcher(BTreeMap<Kind, usize>);

impl Watcher {
    pub fn relist(&mut self, api: &Api, kind: Kind) -> Change {
        self.0.insert(kind, api.history.get(&kind).map_or(0, Vec::len));
        api.list(kind)
    }

    /// A list comes first.
    pub fn next(&mut self, api: &Api, kind: Kind) -> Option<Change> {
        let Some(place) = self.0.get_mut(&kind) else { return Some(self.relist(api, kind)) };
        let change = api.history.get(&kind)?.get(*place)?;
        *place += 1;
        Some(change.clone())
    }

    pub fn is_current(&self, api: &Api, kind: Kind) -> bool {
        self.0.get(&kind) == Some(&api.history.get(&kind).map_or(0, Vec::len))
    }
}
