//! Waits on conditions. Each reads the API server itself, so it never passes on a state from before the last write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::LocalBoxFuture;
use http::Method;
use serde_json::{Value, json};

use super::World;
use super::report::summary;
use crate::client::{Answer, MERGE_PATCH, kind_of};
use crate::kinds::{CLAIM, CLASS, Key, Kind, NODE, POD, VMI};
use crate::object::Object;

pub const CLAIMS_READY: &str = "gpu.cozystack.io/ClaimsReady";

impl World {
    /// Repeats `attempt` until it succeeds. When patience runs out, its last error says what was seen instead.
    pub async fn eventually<T>(
        &self,
        what: &str,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        self.repeat(what, &|| Box::pin(attempt())).await
    }

    /// Apart from [`World::eventually`], so that it is not compiled once per caller.
    async fn repeat<'a, T>(
        &self,
        what: &str,
        attempt: &dyn Fn() -> LocalBoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            match attempt().await {
                Ok(value) => {
                    self.note(format!("saw {what}"));
                    return Ok(value);
                }
                Err(seen) if started.elapsed() > self.cluster.patience => {
                    bail!("waited {:?} in vain for {what}: {seen:#}", self.cluster.patience)
                }
                Err(_) => {}
            }
            let pause = started.elapsed() / 3;
            tokio::time::sleep(pause.clamp(Duration::from_millis(40), Duration::from_millis(400)))
                .await;
        }
    }

    /// Waits until the object exists and `holds`. `what` completes "the object is …".
    pub async fn until(
        &self,
        key: &Key,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.until_dyn(key, what, &holds).await
    }

    async fn until_dyn(
        &self,
        key: &Key,
        what: &str,
        holds: &dyn Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.eventually(&format!("{key} {what}"), async || {
            let object = self.get(key).await?;
            ensure!(!object.is_null(), "it does not exist");
            ensure!(holds(&object), "it is {}", summary(&object));
            Ok(object)
        })
        .await
    }

    /// Waits until one object of a kind in this world's namespace `holds`.
    pub async fn until_any(
        &self,
        kind: Kind,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.until_any_dyn(kind, what, &holds).await
    }

    async fn until_any_dyn(
        &self,
        kind: Kind,
        what: &str,
        holds: &dyn Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.eventually(&format!("a {} {what}", kind.name), async || {
            self.list(kind).await?.into_iter().find(holds).context("there is none")
        })
        .await
    }

    pub async fn gone(&self, key: &Key) -> Result<()> {
        self.eventually(&format!("{key} gone"), async || {
            let object = self.get(key).await?;
            ensure!(object.is_null(), "it is {}", summary(&object));
            Ok(())
        })
        .await
    }

    /// Fails if any version of a claim, pod, VMI or node has been `wrong`, up to the present one.
    pub async fn never(&self, key: &Key, what: &str, wrong: impl Fn(&Value) -> bool) -> Result<()> {
        match self.versions(key).await?.iter().find(|version| wrong(version)) {
            Some(version) => bail!("{key} was {what}: {}", summary(version)),
            None => Ok(()),
        }
    }

    /// All versions of a claim, pod, VMI or node that exists or has existed, oldest first.
    pub async fn versions(&self, key: &Key) -> Result<Vec<Arc<Value>>> {
        let revision = |object: &Value| object.text("/metadata/resourceVersion").to_owned();
        self.eventually(&format!("the history of {key}"), async || {
            let present = revision(&self.get(key).await?);
            let versions = self.cluster.history.of(|other| other == key);
            let last = versions.last().context("it has none")?.object.as_deref();
            ensure!(last.map(revision).unwrap_or_default() == present, "the watch lags");
            Ok(versions.into_iter().filter_map(|version| version.object).collect())
        })
        .await
    }

    /// Fails if the pod of that name, or one of that VM or workload, has ever been given a node.
    pub async fn never_scheduled(&self, name: &str) -> Result<()> {
        let mut pods = self.pod_versions().await?;
        pods.retain(|pod| is_of(pod, name));
        ensure!(!pods.is_empty(), "{name} has never had a pod");
        match pods.iter().find(|pod| !pod.node().is_empty()) {
            Some(pod) => bail!("{} was scheduled: {}", pod.key(POD), summary(pod)),
            None => Ok(()),
        }
    }

    /// All versions of all pods that this world's namespace has had.
    pub async fn pod_versions(&self) -> Result<Vec<Arc<Value>>> {
        let present = self.list(POD).await?.into_iter().map(Arc::new);
        let past =
            self.cluster.history.of(|key| key.kind == POD && key.namespace == self.namespace);
        Ok(past.into_iter().filter_map(|version| version.object).chain(present).collect())
    }

    pub(super) async fn condition_says(
        &self,
        key: &Key,
        condition: &str,
        reason: &str,
        words: &[&str],
    ) -> Result<Value> {
        let says = |it: &Value| {
            let found = it.condition(condition);
            found["reason"] == reason && mentions(found.text("/message"), words)
        };
        self.until(key, &format!("with {condition} {reason} {words:?}"), says).await
    }

    /// Waits until an object's condition has this status.
    pub async fn condition_is(&self, key: &Key, condition: &str, status: bool) -> Result<Value> {
        let wanted = if status { "True" } else { "False" };
        let has = |object: &Value| object.condition(condition)["status"] == wanted;
        self.until(key, &format!("with {condition} {wanted}"), has).await
    }

    /// Creates the class `gpu` and nodes with so many units each, and waits until all are on offer.
    pub async fn offer(&self, nodes: &[(&str, u32)]) -> Result<()> {
        self.create(self.class("gpu")).await?;
        for (name, units) in nodes {
            self.add_node(self.node(name, *units)).await?;
        }
        self.free(nodes.iter().map(|(_, units)| units).sum()).await
    }

    /// Creates a node, and waits until pods can go there.
    pub async fn add_node(&self, node: Value) -> Result<()> {
        let key = self.create(node).await?.key(NODE);
        let unready = |taint: &Value| taint["key"] == "node.kubernetes.io/not-ready";
        let ready = |node: &Value| !node.items("/spec/taints").iter().any(unready);
        self.until(&key, "schedulable", ready).await.map(drop)
    }

    /// Waits until the class `gpu` has so many free units.
    pub async fn free(&self, units: u32) -> Result<()> {
        let has = |class: &Value| class.at("/status/free") == units;
        self.until(&self.key(CLASS, "gpu"), &format!("with {units} free"), has).await.map(drop)
    }

    /// Creates a claim, and waits until it is Bound on `node`.
    pub async fn hold(&self, claim: &str, count: u32, node: &str) -> Result<Value> {
        self.create(self.claim(claim, count)).await?;
        self.claim_is(claim, "Bound", node).await
    }

    pub async fn claim_is(&self, claim: &str, phase: &str, node: &str) -> Result<Value> {
        let node = self.name(node);
        let is = |claim: &Value| claim.phase() == phase && claim.node() == node;
        self.until(&self.key(CLAIM, claim), &format!("{phase} on {node}"), is).await
    }

    /// Waits until a claim waits for `reason`, with a message that has all of `words`.
    pub async fn claim_waits(&self, claim: &str, reason: &str, words: &[&str]) -> Result<Value> {
        let waits = |claim: &Value| {
            let waiting = claim.condition("Waiting");
            claim.is("Waiting")
                && waiting["reason"] == reason
                && mentions(waiting.text("/message"), words)
        };
        let what = format!("waiting for {reason} {words:?}");
        self.until(&self.key(CLAIM, claim), &what, waits).await
    }

    /// Waits until the pod of that name, or the launcher of that VM, waits for `reason`, at our gate or for our scheduler.
    pub async fn pod_waits(&self, name: &str, reason: &str, words: &[&str]) -> Result<Value> {
        let waits = |pod: &Value| {
            let ready = pod.condition(CLAIMS_READY);
            is_of(pod, name)
                && (is_gated(pod) || is_routed(pod))
                && (ready["status"] == "False" && ready["reason"] == reason)
                && mentions(ready.text("/message"), words)
        };
        self.until_any(POD, &format!("of {name} waiting for {reason} {words:?}"), waits).await
    }

    /// Waits until the pod of that name, or one of that VM or workload, runs on `node`.
    pub async fn pod_runs(&self, name: &str, node: &str) -> Result<Value> {
        let node = self.name(node);
        let runs = |pod: &Value| is_of(pod, name) && pod.phase() == "Running" && pod.node() == node;
        self.until_any(POD, &format!("of {name} running on {node}"), runs).await
    }

    /// Returns the VMI.
    pub async fn vm_runs(&self, vm: &str, node: &str) -> Result<Value> {
        let node = self.name(node);
        let runs =
            |vmi: &Value| vmi.phase() == "Running" && vmi.node() == node && !vmi.is_deleting();
        self.until(&self.key(VMI, vm), &format!("running on {node}"), runs).await
    }

    /// Waits until a VM has a running VMI other than `old`.
    pub async fn vm_runs_anew(&self, old: &Value, node: &str) -> Result<Value> {
        self.until(&old.key(VMI), "replaced", |vmi| vmi.uid() != old.uid()).await?;
        self.vm_runs(old.name(), node).await
    }

    /// Halts a VM, and waits until its VMI is gone.
    pub async fn stop_vm(&self, vm: &str) -> Result<()> {
        self.set_run_strategy(vm, "Halted").await?;
        self.gone(&self.key(VMI, vm)).await
    }

    /// Waits until creating `object` is refused, with all of `words`. Admission reads caches, so it takes dry runs.
    pub async fn refused(&self, object: Value, words: &[&str]) -> Result<String> {
        let what = format!("creating {}", object.key(kind_of(&object)?));
        self.refusal(&what, words, async || self.client.dry_run(&object).await.map(drop)).await
    }

    /// Waits until a merge patch is refused, with all of `words`. `subresource` is empty, or such as `/status`.
    pub async fn patch_refused(
        &self,
        key: &Key,
        subresource: &str,
        patch: Value,
        words: &[&str],
    ) -> Result<String> {
        let path = format!("{}{subresource}?dryRun=All", key.path());
        let attempt =
            async || self.client.call(Method::PATCH, &path, MERGE_PATCH, &patch).await.map(drop);
        self.refusal(&format!("patching {key}{subresource} with {patch}"), words, attempt).await
    }

    pub async fn refusal(
        &self,
        what: &str,
        words: &[&str],
        attempt: impl AsyncFn() -> Answer<()>,
    ) -> Result<String> {
        let refused = async || match attempt().await {
            Ok(()) => bail!("it is allowed"),
            Err(failure) if failure.code != 0 && mentions(&failure.message, words) => {
                Ok(failure.message)
            }
            Err(failure) => bail!("the answer is: {failure}"),
        };
        let message = self.eventually(&format!("a refusal of {what} {words:?}"), refused).await?;
        self.note(format!("  refusal: {message}"));
        Ok(message)
    }

    /// Waits until a dry run of creating `object` passes, and returns what would be stored. There must be a warning
    /// with all of `warning`, or none if that is empty.
    pub async fn admitted(&self, object: Value, warning: &[&str]) -> Result<Value> {
        let what = format!("{} admitted, with warnings {warning:?}", object.key(kind_of(&object)?));
        let admitted = async || {
            let reply = self.client.dry_run(&object).await?;
            let warned = reply.warnings.iter().any(|text| mentions(text, warning));
            ensure!(warned != warning.is_empty(), "the warnings are {}", json!(reply.warnings));
            Ok(reply)
        };
        let reply = self.eventually(&what, admitted).await?;
        reply.warnings.iter().for_each(|text| self.note(format!("  warning: {text}")));
        Ok(reply.object)
    }
}

pub fn mentions(text: &str, words: &[&str]) -> bool {
    words.iter().all(|word| text.contains(word))
}

pub fn is_gated(pod: &Value) -> bool {
    pod.items("/spec/schedulingGates").iter().any(|gate| gate["name"] == "gpu.cozystack.io/claims")
}

/// Whether it is for our scheduler, and has no node yet.
pub fn is_routed(pod: &Value) -> bool {
    pod.text("/spec/schedulerName") == "gpuclaim" && pod.node().is_empty()
}

pub fn is_unschedulable(pod: &Value) -> bool {
    pod.condition("PodScheduled")["reason"] == "Unschedulable"
}

/// Whether it is the pod of that name, or one of that VM or workload, and is not being deleted.
pub fn is_of(pod: &Value, name: &str) -> bool {
    let names = [Some(pod.name()), pod.label("vm.kubevirt.io/name"), pod.label("app")];
    !pod.is_deleting() && names.contains(&Some(name))
}
