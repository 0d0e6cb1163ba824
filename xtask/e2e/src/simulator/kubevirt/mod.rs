//! KubeVirt 1.9, as far as it shows in the API: VirtualMachine → VirtualMachineInstance → launcher pod.
//!
//! It differs from the real one in its backoffs, which are seconds rather than minutes, and in that a denial's
//! condition shows the latest error rather than the first. There are no migrations, instancetypes or DataVolumes.

mod instance;
pub mod launcher;
mod machine;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

use super::queue::Queue;
use crate::client::{Answer, Client, Failure, if_unchanged};
use crate::kinds::{EVENT, Key, Kind, NODE, POD, VM, VMI};
use crate::mirror::{Change, Mirror};
use crate::object::{Object, blank, now};

/// KubeVirt's namespace.
pub const HOME: &str = "kubevirt";
pub const ACCOUNT: &str = "kubevirt-controller";
pub const USER: &str = "system:serviceaccount:kubevirt:kubevirt-controller";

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
    /// Per VM, its instances that ended in a row before they ran.
    crashes: HashMap<Key, machine::Crashes>,
}

/// The VMs and VMIs to look at after a change.
pub(super) fn affected(change: &Change) -> Vec<Key> {
    let Key { kind, namespace, name } = &change.key;
    match *kind {
        VM | VMI => vec![VM.key(namespace, name), VMI.key(namespace, name)],
        POD => {
            let owners =
                change.versions().map(Object::controller).filter(|owner| owner["kind"] == VMI.name);
            owners.map(|owner| VMI.key(namespace, owner.text("/name"))).collect()
        }
        _ => Vec::new(),
    }
}

/// Runs KubeVirt by itself until dropped, for a cluster that was started without it.
pub async fn run_alone(client: &Client) -> anyhow::Result<()> {
    let queue = Queue::default();
    let woken = queue.clone();
    let mirror = Mirror::start(client, &[NODE, POD, VM, VMI], move |_, change| {
        affected(change).into_iter().for_each(|key| woken.push(key));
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
        match self.mirror.get(key) {
            Some(vm) if key.kind == VM => self.sync_machine(&vm).await,
            Some(vmi) => self.sync_instance(&vmi).await,
            None => {
                let mut memory = self.memory();
                memory.launched.remove(key);
                memory.crashes.remove(key);
                Ok(())
            }
        }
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

    /// The condition that reports a refused creation, with a Warning event if the message is new.
    async fn failed_create(
        &self,
        object: &Value,
        kind: &str,
        status: &str,
        message: String,
    ) -> Value {
        if object.condition(kind)["message"] != message {
            let event = blank(&EVENT.key(object.namespace(), "")).with(json!({
                "metadata": {"name": null, "generateName": format!("{}-", object.name())},
                "involvedObject": {
                    "apiVersion": object["apiVersion"], "kind": object["kind"],
                    "namespace": object.namespace(), "name": object.name(), "uid": object.uid(),
                },
                "type": "Warning", "reason": "FailedCreate", "message": message,
                "source": {"component": "virtualmachine-controller"},
                "firstTimestamp": now(), "lastTimestamp": now(), "count": 1,
            }));
            if let Err(failure) = self.client.create(&event).await {
                tracing::debug!(%failure, "cannot record an event");
            }
        }
        json!({"type": kind, "status": status, "reason": "FailedCreate", "message": message})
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
