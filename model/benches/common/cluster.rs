//! The real engine behind an API server that answers at once and never fails.

use std::collections::BTreeMap;

use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Key, Kind, Object};
use gpuclaim_model::{Action, Engine, Outcome, Rules, Write};
use jiff::Timestamp;
use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
pub const UNITS_PER_NODE: u64 = 8;

pub struct Cluster {
    pub engine: Engine,
    pub now: Timestamp,
    objects: BTreeMap<(Kind, Key), Value>,
    revision: u64,
}

pub fn object(kind: Kind, key: &Key, spec: Value) -> (Kind, Key, Value) {
    let metadata = json!({"namespace": key.namespace, "name": key.name});
    (kind, key.clone(), json!({"metadata": metadata, "spec": spec}))
}

pub fn order(key: &Key, count: u64) -> (Kind, Key, Value) {
    object(Kind::Claim, key, json!({"className": "gpu", "count": count}))
}

pub fn node_name(index: u64) -> String {
    format!("node-{index:04}")
}

impl Cluster {
    /// With the class `gpu`, so many nodes and these objects. Nothing has been planned yet.
    pub fn new(
        rules: Rules,
        nodes: u64,
        objects: impl IntoIterator<Item = (Kind, Key, Value)>,
    ) -> Self {
        let now = Timestamp::from_second(1_800_000_000).expect("a valid time");
        let mut cluster =
            Self { engine: Engine::new(rules), now, objects: BTreeMap::new(), revision: 0 };
        let source = json!({"devicePlugin": {"resourceName": GPU}});
        let class = object(
            Kind::Class,
            &Key::cluster("gpu"),
            json!({"mode": "passthrough", "source": source}),
        );
        let nodes = (0..nodes).map(|index| {
            let (kind, key, mut node) =
                object(Kind::Node, &Key::cluster(node_name(index)), json!({}));
            node["status"] = json!({
                "allocatable": {"cpu": "128", "memory": "1Ti", "pods": "110", GPU: UNITS_PER_NODE},
                "conditions": [{"type": "Ready", "status": "True"}],
            });
            (kind, key, node)
        });
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for object in nodes.chain([class]).chain(objects) {
            lists.entry(object.0).or_default().push(cluster.create(object));
        }
        for kind in Kind::ALL {
            let objects = lists.remove(kind).unwrap_or_default();
            cluster.engine.observe(Change::listed(*kind, objects), now);
        }
        cluster
    }

    /// The engine has not seen it yet.
    pub fn create(&mut self, (kind, key, mut object): (Kind, Key, Value)) -> Object {
        object["metadata"]["uid"] = json!(format!("{:036}", self.revision));
        object["metadata"]["creationTimestamp"] = json!(format!("{:.0}", self.now));
        self.store(kind, key, object)
    }

    /// The engine has not seen that yet.
    pub fn change(&mut self, kind: Kind, key: &Key, patch: &Value) -> Object {
        let mut object = self.objects.remove(&(kind, key.clone())).expect("a known object");
        json_patch::merge(&mut object, patch);
        self.store(kind, key.clone(), object)
    }

    /// Whatever its finalizers. The engine has not seen that yet.
    pub fn remove(&mut self, kind: Kind, key: &Key) -> Change {
        self.objects.remove(&(kind, key.clone()));
        Change::Deleted(kind, key.clone())
    }

    /// Gives the engine a change, and stores its writes until it has none. `around` runs each of the
    /// engine's turns. Returns the writes.
    pub fn settle(
        &mut self,
        change: Option<Change>,
        mut around: impl FnMut(&mut dyn FnMut()),
    ) -> Vec<Write> {
        let (mut changes, mut stored, mut answered) =
            (Vec::from_iter(change), Vec::<Write>::new(), 0);
        loop {
            let mut writes = Vec::new();
            around(&mut || {
                for write in &stored[answered..] {
                    let outcome = if write.action == Action::Confirm {
                        Outcome::Unchanged
                    } else {
                        Outcome::Applied
                    };
                    self.engine.finish(write.id, outcome, self.now);
                }
                changes.drain(..).for_each(|change| self.engine.observe(change, self.now));
                writes = self.engine.step_to_rest(self.now);
            });
            if writes.is_empty() {
                return stored;
            }
            changes.extend(writes.iter().filter_map(|write| self.apply(write)));
            answered = stored.len();
            stored.extend(writes);
        }
    }

    /// A pod that is stopped stays until it is removed.
    fn apply(&mut self, write: &Write) -> Option<Change> {
        let deletion = |grace| json!({"metadata": {"deletionTimestamp": format!("{:.0}", self.now), "deletionGracePeriodSeconds": grace}});
        let patch = match &write.action {
            Action::Patch(patch) | Action::PatchStatus(patch) => patch.clone(),
            Action::Create(object) => {
                return Some(Change::Applied(self.create((
                    write.kind,
                    write.key.clone(),
                    object.clone(),
                ))));
            }
            Action::Delete { .. } => deletion(None),
            Action::Stop { grace, .. } => deletion(*grace),
            Action::Confirm => return None,
            Action::Bind(_) => panic!("no benchmark has a scheduler: {write:?}"),
        };
        let id = (write.kind, write.key.clone());
        let version = &self.objects[&id]["metadata"]["resourceVersion"];
        let condition = &patch["metadata"]["resourceVersion"];
        assert!(condition.is_null() || condition == version, "{write:?}");
        let changed = self.change(write.kind, &write.key, &patch);
        let metadata = &self.objects[&id]["metadata"];
        let is_gone = write.kind != Kind::Pod
            && metadata["deletionTimestamp"].is_string()
            && metadata["finalizers"][0].is_null();
        Some(if is_gone { self.remove(write.kind, &write.key) } else { Change::Applied(changed) })
    }

    fn store(&mut self, kind: Kind, key: Key, mut object: Value) -> Object {
        self.revision += 1;
        object["metadata"]["resourceVersion"] = json!(self.revision.to_string());
        let parsed = kind.parse(&object.to_string()).expect("a valid object");
        self.objects.insert((kind, key), object);
        parsed
    }
}
