//! The loop that keeps the GPUNode true. It writes only on change, and never the conditions.

use std::time::{Duration, Instant};

use gpuclaim_api::{DeviceUser, GPUNode, GPUNodeSpec, GPUNodeStatus};
use gpuclaim_model::Rules;
use gpuclaim_service::retry::{Backoff, CallError, within};
use gpuclaim_service::{Lenient, Service, metrics};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, ListParams, Patch, PatchParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::{Client, Resource, ResourceExt};
use opentelemetry::KeyValue;
use serde_json::json;
use tracing::Instrument;

use crate::Sources;
use crate::hardware::{BusError, Hardware};
use crate::inventory::{self, Facts, Memory};
use crate::kubelet::{self, KubeletError, Offers};

const CALL_DEADLINE: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const FIELD_MANAGER: &str = "gpuclaim-agent";

/// Why a sync left the last status in place.
#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error(transparent)]
    Bus(#[from] BusError),
    #[error(transparent)]
    Kubelet(#[from] KubeletError),
    #[error("reading sysfs failed: {0}")]
    Reader(#[from] tokio::task::JoinError),
    #[error("cannot {action}: {cause}")]
    Call { action: &'static str, cause: CallError },
}

/// Syncs every `interval` until the service shuts down.
pub async fn run(service: &Service, node: String, sources: Sources, interval: Duration) {
    let mut agent = Agent {
        client: service.client.clone(),
        rules: service.settings.rules(),
        node,
        sources,
        memory: Memory::default(),
        finished: Vec::new(),
    };
    let check = service.readiness.check("sync");
    let (syncs, duration) =
        (metrics::AGENT_SYNCS.counter(), metrics::AGENT_SYNC_DURATION.histogram());
    let count =
        |outcome: &'static str, count| syncs.add(count, &[KeyValue::new("outcome", outcome)]);
    count("failed", 0);
    let mut backoff = Backoff::new(FIRST_RETRY.min(interval), interval);
    let mut last_problem = None;
    let forever = async {
        loop {
            let started = Instant::now();
            let synced = agent.sync().instrument(tracing::info_span!("sync")).await;
            duration.record(started.elapsed().as_secs_f64(), &[]);
            let pause = match synced {
                Ok(is_written) => {
                    count(if is_written { "written" } else { "unchanged" }, 1);
                    if last_problem.take().is_some() {
                        tracing::info!("syncing again");
                    }
                    check.ready();
                    backoff.reset();
                    // Spreads the nodes of a cluster whose agents all started at once.
                    interval.mul_f64(1.0 - fastrand::f64() / 10.0)
                }
                Err(error) => {
                    count("failed", 1);
                    let cause = error.to_string();
                    if last_problem.as_ref() != Some(&cause) {
                        tracing::warn!(cause, "cannot sync; the last status stays");
                    }
                    check.not_ready(&cause);
                    last_problem = Some(cause);
                    let asked = if let SyncError::Call { cause, .. } = error {
                        cause.retry_after()
                    } else {
                        None
                    };
                    backoff.pause(asked)
                }
            };
            tokio::time::sleep(pause).await;
        }
    };
    service.shutdown.run_until_cancelled(forever).await;
}

struct Agent {
    client: Client,
    rules: Rules,
    node: String,
    sources: Sources,
    memory: Memory,
    finished: Vec<DeviceUser>,
}

impl Agent {
    /// Says whether it wrote.
    async fn sync(&mut self) -> Result<bool, SyncError> {
        let offers = kubelet::ask(&self.sources.pod_resources_socket).await?;
        let Sources { sysfs, procfs, .. } = self.sources.clone();
        // A driver may take its time over a read.
        let hardware =
            tokio::task::spawn_blocking(move || Hardware::read(&sysfs, &procfs)).await??;
        let stored = call("read the GPUNode", self.gpu_nodes().get_opt(&self.node)).await?;
        let exists = stored.is_some();
        let previous = stored.and_then(|stored| stored.0.status).unwrap_or_default();
        self.find_finished_pods(&offers).await?;

        let facts = Facts {
            hardware: &hardware,
            offers: &offers,
            finished: &self.finished,
            previous: &previous,
            rules: &self.rules,
        };
        let status = inventory::take(&facts, &mut self.memory);
        count_devices(&status);
        // So a node without GPUs gets no GPUNode.
        if (&status.resource_names, &status.devices)
            == (&previous.resource_names, &previous.devices)
        {
            return Ok(false);
        }
        if !exists {
            self.create().await?;
        }
        // A merge patch replaces these two lists and leaves the controller's conditions alone.
        let patch =
            json!({"status": {"resourceNames": status.resource_names, "devices": status.devices}});
        let params =
            PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
        let (api, patch) = (self.gpu_nodes(), Patch::Merge(patch));
        call("write the GPUNode", api.patch_status(&self.node, &params, &patch)).await?;
        log_changes(&previous, &status);
        Ok(true)
    }

    /// Costs at worst a stale `usedBy`, so a failure ends the sync only if the server asks for a pause.
    async fn find_finished_pods(&mut self, offers: &Offers) -> Result<(), SyncError> {
        if offers.values().all(|offer| offer.users.is_empty()) {
            return Ok(());
        }
        let fields = format!(
            "spec.nodeName={},status.phase!=Pending,status.phase!=Running,status.phase!=Unknown",
            self.node
        );
        // From the API server's cache, which has pods by node.
        let params = ListParams::default().fields(&fields).match_any();
        let pods = Api::<Lenient<PartialObjectMeta<Pod>>>::all(self.client.clone());
        match within(CALL_DEADLINE, pods.list(&params)).await {
            Ok(pods) => {
                self.finished = (pods.iter())
                    .map(|pod| DeviceUser {
                        namespace: pod.namespace().unwrap_or_default(),
                        pod: pod.name_any(),
                    })
                    .collect();
            }
            Err(cause) if cause.retry_after().is_some() => {
                return Err(SyncError::Call { action: "list finished pods", cause });
            }
            Err(error) => tracing::warn!(cause = %error, "cannot tell which pods have finished"),
        }
        Ok(())
    }

    async fn create(&self) -> Result<(), SyncError> {
        let nodes = Api::<Lenient<PartialObjectMeta<Node>>>::all(self.client.clone());
        let node = call("read the Node that --node-name names", nodes.get(&self.node)).await?;
        let mut object = GPUNode::new(&self.node, GPUNodeSpec {});
        object.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
        call("create the GPUNode", self.gpu_nodes().create(&params, &Lenient(object)))
            .await
            .map(drop)
    }

    fn gpu_nodes(&self) -> Api<Lenient<GPUNode>> {
        Api::all(self.client.clone())
    }
}

async fn call<T>(
    action: &'static str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, SyncError> {
    within(CALL_DEADLINE, call).await.map_err(|cause| SyncError::Call { action, cause })
}

fn count_devices(status: &GPUNodeStatus) {
    let gauge = metrics::AGENT_DEVICES.gauge();
    for (health, is_healthy) in [("healthy", true), ("unhealthy", false)] {
        let count =
            status.devices.iter().filter(|device| device.healthy == Some(is_healthy)).count();
        gauge.record(count.try_into().unwrap_or(i64::MAX), &[KeyValue::new("health", health)]);
    }
}

fn log_changes(old: &GPUNodeStatus, new: &GPUNodeStatus) {
    tracing::info!(
        devices = new.devices.len(),
        resources = new.resource_names.join(","),
        "wrote the GPUNode"
    );
    for device in &new.devices {
        let before = old.devices.iter().find(|old| old.pci_address == device.pci_address);
        match &device.problem {
            problem if problem.as_ref() == before.and_then(|old| old.problem.as_ref()) => {}
            Some(problem) => {
                tracing::warn!(device = device.pci_address, problem, "a device is unhealthy")
            }
            None => tracing::info!(device = device.pci_address, "a device is healthy again"),
        }
    }
}
