//! A local cluster with 500 nodes of 8 GPUs, and what the benchmarks on it have in common.
//!
//! Nothing plays the kubelets, so that the cores go to the control plane and our services.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use gpuclaim_e2e::chaos::rig::Rig;
use gpuclaim_e2e::client::{Answer, Client, if_unchanged};
use gpuclaim_e2e::harness::Build;
use gpuclaim_e2e::kinds::{CLAIM, CLASS, Kind, NAMESPACE, NODE, POD, SERVICE_ACCOUNT};
use gpuclaim_e2e::object::{Object, blank, now};
use gpuclaim_e2e::simulator::ready_node;
use serde_json::{Value, json};

use crate::placements::Placements;
use crate::{Options, process};

pub const NODES: usize = 500;
pub const GPUS_PER_NODE: usize = 8;
pub const BACKLOG: usize = 2_000;
pub const CLASS_NAME: &str = "h100";
pub const RESOURCE: &str = "nvidia.com/GH100_H100_SXM5_80GB";
/// As many units again, which have no class and never reach our webhook.
pub const STOCK_RESOURCE: &str = "example.com/gpu";
/// The namespaces of the two sides.
pub const OURS: &str = "ours";
pub const BASELINE: &str = "baseline";
/// As many as the controller has writes in flight.
const CALLS_AT_ONCE: usize = 64;

pub struct Site {
    pub rig: Rig,
    /// With the controller's account, so that a baseline's writes pass the same checks as ours.
    pub as_controller: Client,
    patience: Duration,
    units: usize,
}

impl Site {
    /// Runs `work` on a new cluster, in which the controller is stopped.
    pub async fn with<T>(
        options: &Options,
        work: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let nodes = Vec::from_iter((0..NODES).map(|index| node(&node_name(index))));
        Self::with_nodes(options, &nodes, work).await
    }

    /// The same with other nodes.
    pub async fn with_nodes<T>(
        options: &Options,
        nodes: &[Value],
        work: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let units = nodes.iter().map(|it| {
            it["status"]["allocatable"][RESOURCE].as_str().unwrap_or_default().parse::<usize>()
        });
        let units = units.sum::<Result<_, _>>()?;
        let local = options.place.local("bench");
        let patience = Duration::from_secs(options.place.patience);
        let whole = async {
            local
                .xtask(&["up", "--release", "--no-simulator", "--set=agent.enabled=false"])
                .await?;
            let kubeconfig = local.path("controller.kubeconfig");
            let as_controller = Client::from_kubeconfig(&kubeconfig).await?;
            let site =
                Self { rig: Rig::new(&local, patience).await?, as_controller, patience, units };
            site.build(nodes).await?;
            local.stop("controller").await?;
            work(&site).await
        };
        local.ended_after(whole).await
    }

    async fn build(&self, nodes: &[Value]) -> Result<()> {
        let admin = &self.rig.admin;
        for namespace in [OURS, BASELINE] {
            admin.apply(&blank(&NAMESPACE.key("", namespace))).await?;
            admin.apply(&blank(&SERVICE_ACCOUNT.key(namespace, "default"))).await?;
        }
        each(nodes.len(), async |index| {
            let node = admin.create(&nodes[index]).await?;
            // The API server taints a new node as not ready.
            admin.patch(&node.key(NODE), json!({"spec": {"taints": null}})).await
        })
        .await?;
        admin.create(&class()).await?;
        self.until_free(self.units).await
    }

    pub async fn start_services(&self) -> Result<()> {
        tokio::try_join!(self.rig.local.start("webhook"), self.rig.local.start("scheduler"))?;
        self.start_controller().await?;
        // A stopped scheduler is taken to be down after a minute, and a new one must fill its caches.
        let probe = crate::pods::pod(OURS, "probe").asking(RESOURCE, 1);
        let is_routed = async || {
            let stored = self.rig.admin.dry_run(&probe).await?.object;
            ensure!(stored.text("/spec/schedulerName") == "gpuclaim", "it is not");
            Ok(())
        };
        self.rig.until("a pod to be routed", is_routed).await?;
        let mut scheduled = self.watch(POD, OURS).await?;
        self.rig.admin.create(&probe).await?;
        scheduled.next().await?;
        self.rig.admin.delete_with(&probe.key(POD), json!({"gracePeriodSeconds": 0})).await?;
        self.until_free(self.units).await?;
        let is_gone = async || {
            ensure!(self.rig.admin.list(CLAIM, OURS).await?.is_empty(), "it is there");
            Ok(())
        };
        self.rig.until("the probe's claim to go", is_gone).await
    }

    pub async fn stop_services(&self) -> Result<()> {
        for service in ["scheduler", "webhook", "controller"] {
            self.rig.local.stop(service).await?;
        }
        Ok(())
    }

    /// Starts the controller, and waits until it has bound an order.
    pub async fn start_controller(&self) -> Result<()> {
        let (admin, probe) = (&self.rig.admin, claim(OURS, "probe"));
        self.rig.local.start("controller").await?;
        let mut bound = self.watch(CLAIM, OURS).await?;
        admin.create(&probe).await?;
        bound.next().await?;
        Ok(admin.delete(&probe.key(CLAIM)).await?)
    }

    pub async fn until_free(&self, units: usize) -> Result<()> {
        let seen = async || {
            let class = self.rig.admin.read(&CLASS.key("", CLASS_NAME).path()).await?;
            ensure!(class.at("/status/free") == units, "its status is {}", class["status"]);
            Ok(())
        };
        self.rig.until(&format!("the class to have {units} units free"), seen).await
    }

    /// Writes the status that the controller would, in the same way.
    pub async fn bind_by_hand(&self, claim: &Value, index: usize) -> Answer {
        // The controller fills the nodes from the first on.
        let node = node_name(NODES - 1 - index / GPUS_PER_NODE);
        let patch = if_unchanged(claim, json!({"status": bound_status(&node, 1)}));
        self.as_controller.patch_status(&claim.key(CLAIM), patch).await
    }

    /// Claims as they are bound, or pods as they are scheduled, from now on.
    pub async fn watch(&self, kind: Kind, namespace: &str) -> Result<Placements> {
        Placements::start(&self.rig.admin, kind, namespace, self.patience).await
    }

    /// Runs `work`, and says on stderr which processes the cores went to meanwhile.
    pub async fn profiled<T>(
        &self,
        what: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (before, started) = (self.processor_seconds(), Instant::now());
        let outcome = work.await?;
        let shares = self.processor_seconds().into_iter().map(|(name, seconds)| {
            format!("{name} {:.2}", seconds - before.get(name).unwrap_or(&0.0))
        });
        let shares = shares.collect::<Vec<_>>().join(", ");
        eprintln!("  {what}: {:.2?}; processor seconds: {shares}", started.elapsed());
        Ok(outcome)
    }

    fn processor_seconds(&self) -> BTreeMap<&'static str, f64> {
        let of = |name: &str| {
            process::processor_seconds(self.rig.pid(name).ok()?.as_raw_pid().try_into().ok()?).ok()
        };
        let replicas = |name| {
            [format!("{name}-0"), format!("{name}-1")].into_iter().filter_map(|name| of(&name))
        };
        let plane = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
        (plane.map(|name| (name, of(name).unwrap_or(0.0))).into_iter())
            .chain(
                ["controller", "scheduler", "webhook"]
                    .map(|name| (name, replicas(name).fold(0.0, |sum, it| sum + it))),
            )
            .chain([("benchmark", process::processor_seconds(std::process::id()).unwrap_or(0.0))])
            .collect()
    }
}

/// Makes a call for each index, many at once.
pub async fn each<T>(count: usize, call: impl AsyncFn(usize) -> Answer<T>) -> Result<Vec<T>> {
    let calls = stream::iter(0..count).map(|index| call(index));
    Ok(calls.buffer_unordered(CALLS_AT_ONCE).try_collect().await?)
}

pub fn node_name(index: usize) -> String {
    format!("gpu-node-{index:04}")
}

pub fn node(name: &str) -> Value {
    sized_node(name, GPUS_PER_NODE, "224", "2Ti")
}

pub fn sized_node(name: &str, gpus: usize, cpu: &str, memory: &str) -> Value {
    let size = json!({RESOURCE: gpus.to_string(), STOCK_RESOURCE: gpus.to_string(), "cpu": cpu, "memory": memory});
    ready_node(name).with(json!({"status": {"capacity": size, "allocatable": size}}))
}

pub fn class() -> Value {
    let source = json!({"devicePlugin": {"resourceName": RESOURCE}});
    blank(&CLASS.key("", CLASS_NAME))
        .spec(json!({"vendor": "NVIDIA", "model": "H100", "mode": "passthrough", "source": source}))
}

pub fn claim(namespace: &str, name: &str) -> Value {
    blank(&CLAIM.key(namespace, name)).spec(json!({"className": CLASS_NAME}))
}

pub fn bound_status(node: &str, count: usize) -> Value {
    let units = if count == 1 { "unit" } else { "units" };
    json!({
        "phase": "Bound", "heldCount": count, "nodeName": node, "boundAt": now(), "idleSince": now(),
        "conditions": [{
            "type": "Ready", "status": "True", "reason": "Bound", "observedGeneration": 1, "lastTransitionTime": now(),
            "message": format!("Holds {count} {units} of {CLASS_NAME} on {node}"),
        }],
    })
}
