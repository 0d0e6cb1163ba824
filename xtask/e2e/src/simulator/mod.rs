//! Stands in for what needs hardware: the kubelet of every Node object, and KubeVirt.
//!
//! Anything that can write to the API can steer it:
//!
//! | To | Do |
//! |---|---|
//! | take a node down, or bring it back | set its `Ready` condition |
//! | end a pod | patch its `status.phase`, or annotate it with [`EXIT_CODE`] |
//! | power a guest off from inside | end its launcher with `Succeeded`, or patch the VMI's `status.phase` |
//! | start or stop a `Manual` VM | patch its `status.stateChangeRequests`, such as `[{"action":"Start"}]` |

pub mod install;
mod kubelet;
pub mod kubevirt;
mod queue;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use self::kubelet::Kubelet;
use self::kubevirt::KubeVirt;
use self::queue::Queue;
use crate::client::Client;
use crate::kinds::{HELM_RELEASE, NODE, POD, VM, VMI, WORKLOAD};
use crate::mirror::Mirror;

/// On a pod: its containers exit with this code as soon as they run.
pub const EXIT_CODE: &str = "simulator.gpu.cozystack.io/exit-code";

/// Installs the stand-ins, writes `simulator.ready` and serves until interrupted.
pub async fn serve(cluster_dir: &Path, with_kubevirt: bool) -> anyhow::Result<()> {
    let interrupted = crate::interruption()?;
    let work = async {
        let client = Client::from_kubeconfig(&cluster_dir.join("kubeconfig")).await?;
        install::kinds(&client, &[HELM_RELEASE, WORKLOAD]).await?;
        if with_kubevirt {
            install::kubevirt(&client).await?;
        }
        let simulator = Simulator::start(&client, with_kubevirt).await?;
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

struct Simulator {
    queue: Queue,
    kubelet: Kubelet,
    kubevirt: KubeVirt,
}

impl Simulator {
    async fn start(client: &Client, with_kubevirt: bool) -> anyhow::Result<Self> {
        let queue = Queue::default();
        let kinds: &[_] = if with_kubevirt { &[NODE, POD, VM, VMI] } else { &[NODE, POD] };
        let woken = queue.clone();
        let mirror = Mirror::start(client, kinds, move |objects, change| {
            kubelet::affected(objects, change)
                .into_iter()
                .chain(kubevirt::affected(change))
                .for_each(|key| {
                    woken.push(key);
                });
        });
        let mirror = Arc::new(mirror.await);
        Ok(Self {
            queue,
            kubelet: Kubelet::new(client, &mirror),
            kubevirt: KubeVirt::new(client, &mirror)?,
        })
    }

    async fn run(&self) {
        let sync = async |key: crate::kinds::Key| match key.kind {
            NODE => self.kubelet.sync_node(&key).await,
            POD => self.kubelet.sync_pod(&key).await,
            _ => self.kubevirt.sync(&key).await,
        };
        self.queue.work(sync).await;
    }
}
