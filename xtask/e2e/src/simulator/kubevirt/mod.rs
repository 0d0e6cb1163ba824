//! KubeVirt 1.9, as far as it shows in the API: VirtualMachine → VirtualMachineInstance → launcher pod.
//!
//! | Module | Plays |
//! |---|---|
//! | `machine`, `machine_status` | the VM controller: run strategies, conditions, and the wait after a failed start |
//! | `instancetype`, `live_update`, `pool` | where a VMI's spec comes from, and which later edits reach it |
//! | `instance`, `launcher`, `volumes` | the VMI controller and virt-handler |
//! | `backoff` | the wait after the API server has refused a VMI or a launcher |
//! | `migration`, `eviction` | live migration, and what a drain does to a VM |
//!
//! It differs from the real one in these ways. The wait after failed starts is 40 s at most, not 300 s. A
//! PodDisruptionBudget refuses evictions, not a webhook, so a VM that can migrate leaves at the cordon and not at the
//! eviction. A `dataVolume` is read as the PersistentVolumeClaim of that name. There are no preferences.

mod backoff;
mod eviction;
mod instance;
mod instancetype;
pub mod launcher;
mod live_update;
mod machine;
mod machine_status;
mod migration;
mod pool;
mod volumes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::Method;
use serde_json::{Value, json};

pub use self::backoff::EARLIER_REFUSALS;
use super::queue::Queue;
use crate::client::{Answer, Client, Failure, JSON, if_unchanged};
use crate::kinds::{KUBEVIRT, Key, Kind, MIGRATION, NODE, POD, POOL, VM, VMI};
use crate::mirror::{Change, Mirror, Objects};
use crate::object::Object;

/// KubeVirt's namespace.
pub const HOME: &str = "kubevirt";
pub const ACCOUNT: &str = "kubevirt-controller";
pub const USER: &str = "system:serviceaccount:kubevirt:kubevirt-controller";

/// On a VMI and its launcher: the `metadata.generation` of the VM that they were made from.
pub const VM_GENERATION: &str = "kubevirt.io/vm-generation";

pub(super) const WATCHED: &[Kind] = &[NODE, POD, VM, VMI, KUBEVIRT, MIGRATION, POOL];

const MACHINE_FINALIZER: &str = "kubevirt.io/virtualMachineControllerFinalize";
const INSTANCE_FINALIZER: &str = "kubevirt.io/foregroundDeleteVirtualMachine";

pub struct KubeVirt {
    client: Client,
    mirror: Arc<Mirror>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// Per VMI, its UID and the pod last created for it, which the mirror may not show yet.
    launched: HashMap<Key, (String, Key)>,
    /// Per VM, the UID of its last VMI and the template that this was made from.
    started_from: HashMap<Key, (String, Value)>,
    /// Per VM whose VMI is refused, and per VMI whose launcher is.
    refusals: HashMap<Key, backoff::Refusals>,
}

/// The objects of KubeVirt's to look at after a change.
pub(super) fn affected(objects: &Objects, change: &Change) -> Vec<Key> {
    let Key { kind, namespace, name } = &change.key;
    let owners = |object: &Value, kind: Kind| {
        let owner = object.controller();
        (owner["kind"] == kind.name).then(|| kind.key(object.namespace(), owner.text("/name")))
    };
    let mut keys = Vec::new();
    match *kind {
        VM | VMI => {
            keys.extend([VM.key(namespace, name), VMI.key(namespace, name)]);
            let vm = objects.get(&VM.key(namespace, name));
            keys.extend(change.versions().chain(vm.as_deref()).filter_map(|vm| owners(vm, POOL)));
        }
        POD => {
            keys.extend(change.versions().filter_map(|pod| owners(pod, VMI)));
            let migrations =
                change.versions().filter_map(|pod| pod.annotation(migration::JOB_NAME));
            keys.extend(migrations.map(|name| MIGRATION.key(namespace, name)));
        }
        NODE if change.new.as_deref().is_some_and(eviction::is_cordoned) => {
            keys.extend(objects.pods_on(name).iter().filter_map(|pod| owners(pod, VMI)));
        }
        MIGRATION | POOL => keys.push(change.key.clone()),
        _ => {}
    }
    keys
}

/// Runs KubeVirt by itself until dropped, for a cluster that was started without it.
pub async fn run_alone(client: &Client) -> anyhow::Result<()> {
    let queue = Queue::default();
    let woken = queue.clone();
    let mirror = Mirror::start(client, WATCHED, move |objects, change| {
        affected(objects, change).into_iter().for_each(|key| woken.push(key));
    });
    let kubevirt = &KubeVirt::new(client, &Arc::new(mirror.await))?;
    queue.work(|key| async move { kubevirt.sync(&key).await }).await;
    Ok(())
}

impl KubeVirt {
    pub(super) fn new(admin: &Client, mirror: &Arc<Mirror>) -> anyhow::Result<Self> {
        Ok(Self {
            client: admin.acting_as(USER)?,
            mirror: mirror.clone(),
            memory: Mutex::default(),
        })
    }

    pub(super) async fn sync(&self, key: &Key) -> Answer<()> {
        let Some(object) = self.mirror.get(key) else {
            let mut memory = self.memory();
            memory.launched.remove(key);
            memory.started_from.remove(key);
            memory.refusals.remove(key);
            return Ok(());
        };
        match key.kind {
            VM => self.sync_machine(&object).await,
            POOL => self.sync_pool(&object).await,
            MIGRATION => self.sync_migration(&object).await,
            _ => self.sync_instance(&object).await,
        }
    }

    /// The KubeVirt object's `spec.configuration`.
    fn configuration(&self) -> Value {
        let kubevirt = self.mirror.get(&KUBEVIRT.key(HOME, "kubevirt"));
        kubevirt.map(|it| it.at("/spec/configuration").clone()).unwrap_or_default()
    }

    /// Fails if the object has changed since it was read.
    async fn replace(&self, kind: Kind, object: &Value) -> Answer<()> {
        self.client.call(Method::PUT, &object.key(kind).path(), JSON, object).await.map(drop)
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn delete(&self, kind: Kind, object: &Value) -> Answer<()> {
        if object.is_deleting() {
            return Ok(());
        }
        self.client
            .delete_with(&object.key(kind), json!({"preconditions": {"uid": object.uid()}}))
            .await
    }

    /// Adds or removes one finalizer. Returns whether that took a write, after which the caller's copy is stale.
    async fn set_finalizer(
        &self,
        kind: Kind,
        object: &Value,
        finalizer: &str,
        wanted: bool,
    ) -> Answer<bool> {
        if object.has_finalizer(finalizer) == wanted {
            return Ok(false);
        }
        let others =
            object.items("/metadata/finalizers").iter().filter(|name| *name != finalizer).cloned();
        let finalizers: Vec<_> = others.chain(wanted.then(|| json!(finalizer))).collect();
        let patch = if_unchanged(object, json!({"metadata": {"finalizers": finalizers}}));
        self.client.patch(&object.key(kind), patch).await.map(|_| true)
    }
}

/// Asks the queue to come back, for something that no watch reports.
fn not_yet(what: &str) -> Failure {
    Failure { code: 409, message: what.to_owned() }
}

/// The merge patch that gives `current` these fields, null ones removed; `None` if it has them already.
fn difference(current: &Value, wanted: Value) -> Option<Value> {
    let Value::Object(wanted) = wanted else { return None };
    let changed = wanted.into_iter().filter(|(name, value)| current[name] != *value).map(
        |(name, mut value)| {
            if let Value::Object(fields) = &mut value {
                for (stale, _) in current[&name].entries("") {
                    fields.entry(stale).or_insert(Value::Null);
                }
            }
            (name, value)
        },
    );
    Some(changed.collect::<serde_json::Map<_, _>>())
        .filter(|patch| !patch.is_empty())
        .map(Value::Object)
}
