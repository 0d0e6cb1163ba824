//! Stands in for what needs hardware: the kubelet of every Node object, a DRA driver and KubeVirt.
//! It also deletes Workloads as Cozystack does.
//!
//! Anything that can write to the API can steer it:
//!
//! | To | Do |
//! |---|---|
//! | take a node down, or bring it back | set its `Ready` condition |
//! | give a node cards and an agent | create it with the annotation [`hardware::CARDS`] |
//! | give a node cards that come through DRA | annotate it with [`driver::DRA_CARDS`] |
//! | end a pod | patch its `status.phase`, or annotate it with [`EXIT_CODE`] |
//! | have a pod take its whole grace to stop, and keep its devices until then | annotate it with [`SLOW_STOP`] |
//! | power a guest off from inside | end its launcher with `Succeeded`, or patch the VMI's `status.phase` |
//! | start or stop a `Manual` VM | patch its `status.stateChangeRequests`, such as `[{"action":"Start"}]` |
//! | lengthen the wait of a refused VM or VMI | annotate it with [`kubevirt::EARLIER_REFUSALS`] |
//! | migrate a VM | create a VirtualMachineInstanceMigration |

mod cozystack;
pub mod driver;
pub mod hardware;
pub mod install;
mod kubelet;
pub mod kubevirt;
mod queue;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use serde_json::{Value, json};

use self::hardware::Hardware;
use self::kubelet::Kubelet;
use self::kubevirt::{KubeVirt, launcher};
use self::queue::Queue;
use crate::client::{Answer, Client};
use crate::kinds::{
    HELM_RELEASE, Key, NODE, POD, SCHEDULING_CLASS, SERVICE_ACCOUNT, SLICE, WORKLOAD,
    WORKLOAD_MONITOR,
};
use crate::mirror::Mirror;
use crate::object::{Object, blank, now};

/// On a pod: its containers exit with this code as soon as they run.
pub const EXIT_CODE: &str = "simulator.gpu.cozystack.io/exit-code";

/// On a pod or a VMI, with any value: it ignores the signal to stop, and is killed when its grace is over.
pub const SLOW_STOP: &str = "simulator.gpu.cozystack.io/slow-stop";

/// Why a pod fails whose ResourceClaim is not reserved for it.
pub const NOT_RESERVED: &str = "FailedPrepareDynamicResources";

/// Installs the stand-ins, writes `simulator.ready` and serves until interrupted.
pub async fn serve(cluster_dir: &Path, with_kubevirt: bool) -> anyhow::Result<()> {
    let interrupted = crate::interruption()?;
    let work = async {
        let client = Client::from_kubeconfig(&cluster_dir.join("kubeconfig")).await?;
        let mut simulator = Simulator::install(&client, Nodes::All, with_kubevirt).await?;
        let cluster_dir = std::path::absolute(cluster_dir)?;
        simulator.hardware = Some(Hardware::new(&client, &simulator.mirror, &cluster_dir));
        let ready = cluster_dir.join("simulator.ready");
        std::fs::write(&ready, "").with_context(|| format!("cannot write {}", ready.display()))?;
        tracing::info!("ready");
        simulator.run().await;
        Ok(())
    };
    tokio::select! {
        result = work => result,
        () = interrupted => Ok(()),
    }
}

/// A Ready node with 16 CPUs and 64 GiB, on which KubeVirt can run VMs.
pub fn ready_node(name: &str) -> Value {
    let mut resources =
        json!({"cpu": "16", "memory": "64Gi", "pods": "110", "ephemeral-storage": "100G"});
    for device in launcher::OWN_DEVICES {
        resources[device] = json!("1k");
    }
    blank(&NODE.key("", name)).with(json!({
        "metadata": {"labels": {
            "kubernetes.io/hostname": name, "kubernetes.io/arch": "amd64",
            launcher::SCHEDULABLE: "true", "machine-type.node.kubevirt.io/q35": "true",
            "host-model-cpu.node.kubevirt.io/EPYC": "true", "cpu-model-migration.node.kubevirt.io/EPYC": "true",
        }},
        "status": {
            "capacity": resources, "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now()}],
        },
    }))
}

/// A token of the agent's account. Bound to a node, it names that node as the token of a pod there does.
pub async fn agent_token(client: &Client, node: Option<&Value>) -> Answer<String> {
    let account = SERVICE_ACCOUNT.key(crate::SYSTEM_NAMESPACE, "gpuclaim-agent");
    let node = node.map(|node| {
        json!({"apiVersion": "v1", "kind": NODE.name, "name": node.name(), "uid": node.uid()})
    });
    let request = json!({"spec": {"boundObjectRef": node, "expirationSeconds": 365 * 24 * 3600}});
    let reply = client.post(&format!("{}/token", account.path()), &request).await?;
    Ok(reply.text("/status/token").to_owned())
}

/// The nodes to play the kubelet of.
#[derive(Clone, Copy, PartialEq)]
pub enum Nodes {
    All,
    /// For a cluster that has real ones too.
    WithoutKubelet,
}

pub struct Simulator {
    client: Client,
    queue: Queue,
    kubelet: Kubelet,
    kubevirt: KubeVirt,
    mirror: Arc<Mirror>,
    /// Only in the local cluster.
    hardware: Option<Hardware>,
}

impl Simulator {
    /// Installs the stand-ins and lists the cluster's objects.
    pub async fn install(
        client: &Client,
        nodes: Nodes,
        with_kubevirt: bool,
    ) -> anyhow::Result<Self> {
        install::kinds(client, &[HELM_RELEASE, WORKLOAD, WORKLOAD_MONITOR, SCHEDULING_CLASS])
            .await?;
        if with_kubevirt {
            install::kubevirt(client).await?;
        }
        let queue = Queue::default();
        let kinds: &[_] = if with_kubevirt { kubevirt::WATCHED } else { &[NODE, POD] };
        let (kinds, woken) = (&[kinds, &[WORKLOAD]].concat(), queue.clone());
        let mirror = Mirror::start(client, kinds, move |objects, change| {
            kubelet::affected(objects, change)
                .into_iter()
                .chain(kubevirt::affected(objects, change))
                .chain(driver::affected(change))
                .chain((change.key.kind == WORKLOAD).then(|| change.key.clone()))
                .for_each(|key| {
                    woken.push(key);
                });
        });
        let mirror = Arc::new(mirror.await);
        Ok(Self {
            client: client.clone(),
            kubelet: Kubelet::new(client, &mirror, &queue, nodes),
            queue,
            kubevirt: KubeVirt::new(client, &mirror)?,
            mirror,
            hardware: None,
        })
    }

    pub async fn run(&self) {
        self.queue.work(|key| self.sync(key)).await;
    }

    async fn sync(&self, key: Key) -> Answer<()> {
        match key.kind {
            NODE => {
                if let Some(hardware) = &self.hardware {
                    hardware.sync(&key).await;
                }
                self.kubelet.sync_node(&key).await
            }
            SLICE => driver::sync(&self.client, &self.mirror, &key).await,
            POD => self.kubelet.sync_pod(&key).await,
            WORKLOAD => cozystack::sync(&self.client, &self.mirror, &key).await,
            _ => self.kubevirt.sync(&key).await,
        }
    }
}
