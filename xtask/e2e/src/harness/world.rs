//! One scenario's part of a cluster, and what it can do there.

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, Local};
use crate::client::{Client, kind_of};
use crate::kinds::{Key, Kind, NAMESPACE, NODE, POD, ROLE_BINDING, SERVICE_ACCOUNT, VM};
use crate::object::{Object, blank, now};

pub const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

#[derive(Clone)]
pub struct World {
    /// Part of the name of all that is this scenario's, such as `s007`.
    pub id: String,
    pub namespace: String,
    /// Makes the scenario's writes. The admin, unless this world came from [`World::acting_as`].
    pub client: Client,
    pub cluster: Rc<Cluster>,
    pub(super) journal: Rc<RefCell<Vec<(Instant, String)>>>,
}

impl World {
    /// Creates the namespace `id`.
    pub async fn new(cluster: &Rc<Cluster>, id: &str) -> Result<Self> {
        let world = Self {
            id: id.to_owned(),
            namespace: id.to_owned(),
            client: cluster.admin.clone(),
            cluster: cluster.clone(),
            journal: Rc::default(),
        };
        world.within(id, json!({})).await
    }

    /// The only world of its cluster, in which names are as they are given.
    pub async fn whole(cluster: &Rc<Cluster>, namespace: &str) -> Result<Self> {
        Ok(Self { id: String::new(), ..Self::new(cluster, namespace).await? })
    }

    /// Creates a namespace, and returns the same world with that as its own.
    pub async fn within(&self, namespace: &str, labels: Value) -> Result<Self> {
        let admin = &self.cluster.admin;
        let labels = json!({"metadata": {"labels": labels}});
        admin.apply(&blank(&NAMESPACE.key("", namespace)).with(labels)).await?;
        // Pods need it, and the controller manager may take its time.
        admin.apply(&blank(&SERVICE_ACCOUNT.key(namespace, "default"))).await?;
        Ok(Self { namespace: namespace.to_owned(), ..self.clone() })
    }

    /// The same world, whose writes are made as `user`.
    pub fn acting_as(&self, user: &str) -> Result<Self> {
        Ok(Self { client: self.cluster.admin.acting_as(user)?, ..self.clone() })
    }

    /// The same world as seen by a new user, who has a ClusterRole's rights in this namespace.
    pub async fn user_with(&self, role: &str) -> Result<Self> {
        let user = format!("{}-{role}", self.namespace);
        self.create(blank(&self.key(ROLE_BINDING, role)).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": user}],
        })))
        .await?;
        self.acting_as(&user)
    }

    /// For scenarios that are marked `local` or `alone`.
    pub fn local(&self) -> Result<&Local> {
        self.cluster.local.as_ref().context("this scenario needs the local cluster")
    }

    /// The full name of a node, a class or anything else that has no namespace: `n1` is `s007-n1`.
    pub fn name(&self, short: &str) -> String {
        if self.id.is_empty() { short.to_owned() } else { format!("{}-{short}", self.id) }
    }

    /// In this world's namespace, or else under [`World::name`].
    pub fn key(&self, kind: Kind, name: &str) -> Key {
        if kind.namespaced {
            kind.key(&self.namespace, name)
        } else {
            kind.key("", &self.name(name))
        }
    }

    /// Adds a line to the scenario's report.
    pub fn note(&self, line: String) {
        self.journal.borrow_mut().push((Instant::now(), line));
    }

    /// The object as it is now, or null.
    pub async fn get(&self, key: &Key) -> Result<Value> {
        let object = self.cluster.admin.get(key).await;
        Ok(object.with_context(|| format!("cannot read {key}"))?.unwrap_or_default())
    }

    /// Those in this world's namespace.
    pub async fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        Ok(self.cluster.admin.list(kind, &self.namespace).await?)
    }

    /// On a starved machine admission can run out of time and fail closed. That alone is tried again, twice.
    pub async fn create(&self, object: Value) -> Result<Value> {
        let key = object.key(kind_of(&object)?);
        self.note(format!("create {key}"));
        let timeouts = ["gpuclaim could not read", "context deadline exceeded"];
        let mut retries = 0..2;
        loop {
            match self.client.create(&object).await {
                Err(failure)
                    if timeouts.iter().any(|words| failure.message.contains(words))
                        && retries.next().is_some() =>
                {
                    self.note(format!("  again, after: {failure}"));
                }
                answer => return answer.with_context(|| format!("cannot create {key}")),
            }
        }
    }

    /// A JSON merge patch.
    pub async fn patch(&self, key: &Key, patch: Value) -> Result<Value> {
        self.note(format!("patch {key}: {patch}"));
        self.client.patch(key, patch).await.with_context(|| format!("cannot patch {key}"))
    }

    pub async fn patch_status(&self, key: &Key, status: Value) -> Result<Value> {
        self.note(format!("patch the status of {key}: {status}"));
        let patched = self.client.patch_status(key, json!({"status": status})).await;
        patched.with_context(|| format!("cannot patch the status of {key}"))
    }

    pub async fn delete(&self, key: &Key) -> Result<()> {
        self.note(format!("delete {key}"));
        self.client.delete(key).await.with_context(|| format!("cannot delete {key}"))
    }

    pub async fn set_ready(&self, node: &str, ready: bool) -> Result<()> {
        let status = if ready { "True" } else { "False" };
        let ready = json!({"type": "Ready", "status": status, "lastTransitionTime": now()});
        self.patch_status(&self.key(NODE, node), json!({"conditions": [ready]})).await.map(drop)
    }

    /// Changes how many GPUs a node's kubelet offers.
    pub async fn set_allocatable(&self, node: &str, gpus: u32) -> Result<()> {
        let status = json!({"allocatable": {self.resource(): gpus.to_string()}});
        self.patch_status(&self.key(NODE, node), status).await.map(drop)
    }

    /// Makes a running pod's containers exit with 0.
    pub async fn complete(&self, pod: &Value) -> Result<()> {
        self.patch_status(&pod.key(POD), json!({"phase": "Succeeded"})).await.map(drop)
    }

    /// Applies a file of `examples/`, in this world's namespace unless it names another.
    pub async fn apply_example(&self, file: &str) -> Result<()> {
        let text = fs::read_to_string(Path::new(EXAMPLES).join(file));
        let text = text.with_context(|| format!("cannot read examples/{file}"))?;
        for mut object in serde_saphyr::from_multiple::<Value>(&text)? {
            if kind_of(&object)?.namespaced && object.namespace().is_empty() {
                object["metadata"]["namespace"] = json!(self.namespace);
            }
            self.note(format!("apply {} of examples/{file}", object.key(kind_of(&object)?)));
            let applied = self.client.apply(&object).await;
            applied.with_context(|| format!("cannot apply examples/{file}"))?;
        }
        Ok(())
    }

    pub async fn set_cordoned(&self, node: &str, cordoned: bool) -> Result<()> {
        let patch = json!({"spec": {"unschedulable": cordoned}});
        self.patch(&self.key(NODE, node), patch).await.map(drop)
    }

    pub async fn set_run_strategy(&self, vm: &str, strategy: &str) -> Result<()> {
        self.patch(&self.key(VM, vm), json!({"spec": {"runStrategy": strategy}})).await.map(drop)
    }
}
