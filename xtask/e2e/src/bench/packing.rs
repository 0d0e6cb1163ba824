//! The share of GPUs that is allocated on Alibaba's trace, through our scheduler and through the cluster's own.
//!
//! Its whole-GPU pods are shuffled, and copies are added until they ask for 130% of the GPUs. They come in
//! that order, and none leaves.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gpuclaim_e2e::kinds::POD;
use gpuclaim_e2e::object::Object;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::pods::pod;
use crate::row::Row;
use crate::site::{self, OURS, RESOURCE, STOCK_RESOURCE, Site};
use crate::{Options, side_by_side};

const DEMAND: f64 = 1.3;
/// So many are created before the scheduler must have come to the last of them.
const BATCH: usize = 200;

#[derive(Deserialize)]
struct Node {
    sn: String,
    cpu_milli: i64,
    memory_mib: i64,
    gpu: i64,
}

#[derive(Clone, Deserialize)]
struct Pod {
    cpu_milli: i64,
    memory_mib: i64,
    num_gpu: i64,
    gpu_milli: i64,
}

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let folder = options.traces.as_ref().context("it needs --traces")?.join("openb");
    let nodes: Vec<Node> = read(&folder.join("openb_node_list_gpu_node.csv"))?;
    let mut trace: Vec<Pod> = read(&folder.join("openb_pod_list_default.csv"))?;
    trace.retain(|pod| pod.gpu_milli == 1000);
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let pods = workload(&trace, gpus_of(&nodes), run as u64)?;
        let side = async |resource| allocated(options, &nodes, &pods, resource).await;
        let (ours, stock) =
            side_by_side(run, async || side(RESOURCE).await, async || side(STOCK_RESOURCE).await)
                .await?;
        eprintln!("{} pods: {ours:.2}% of the GPUs allocated, {stock:.2}% on stock", pods.len());
        runs.push((ours, stock));
    }
    let measure = "GPUs allocated on Alibaba's trace";
    Ok(vec![
        Row::alone(measure, "%", runs.iter().map(|run| run.0)).at_least(99.0),
        Row::compared(measure, "%", "on stock", runs).at_least(1.0),
    ])
}

fn read<T: DeserializeOwned>(file: &Path) -> Result<Vec<T>> {
    let lines = csv::Reader::from_path(file).and_then(|mut it| it.deserialize().collect());
    lines.with_context(|| format!("cannot read {}", file.display()))
}

fn gpus_of(nodes: &[Node]) -> i64 {
    nodes.iter().map(|node| node.gpu).sum()
}

fn workload(trace: &[Pod], gpus: i64, seed: u64) -> Result<Vec<Pod>> {
    let (dice, mut pods) = (&mut Rng::with_seed(seed), trace.to_vec());
    dice.shuffle(&mut pods);
    let mut asked: i64 = pods.iter().map(|pod| pod.num_gpu).sum();
    while (asked as f64) < DEMAND * gpus as f64 {
        let copy = dice.choice(trace).context("the trace has no whole-GPU pod")?;
        asked += copy.num_gpu;
        pods.push(copy.clone());
    }
    Ok(pods)
}

/// In percent, on a new cluster, once no pod that waits would fit.
async fn allocated(options: &Options, nodes: &[Node], pods: &[Pod], resource: &str) -> Result<f64> {
    let manifest = |it: &Node| {
        let (cpu, memory) = (format!("{}m", it.cpu_milli), format!("{}Mi", it.memory_mib));
        Ok(site::sized_node(&it.sn, it.gpu.try_into()?, &cpu, &memory))
    };
    let manifests = nodes.iter().map(manifest).collect::<Result<Vec<_>>>()?;
    let replay = async |site: &Site| {
        if resource == RESOURCE {
            site.start_services().await?
        } else {
            site.stop_services().await?
        }
        for (index, it) in pods.iter().enumerate() {
            let size = json!({"cpu": format!("{}m", it.cpu_milli), "memory": format!("{}Mi", it.memory_mib), resource: it.num_gpu});
            let mut pod = pod(OURS, &index.to_string());
            pod["spec"]["containers"][0]["resources"] = json!({"limits": size});
            let path = site.rig.admin.create(&pod).await?.key(POD).path();
            let is_tried = async || {
                ensure!(
                    site.rig.admin.read(&path).await?.condition("PodScheduled").is_object(),
                    "it is not"
                );
                Ok(())
            };
            if index % BATCH == 0 || index + 1 == pods.len() {
                site.rig.until(&format!("pod {index} to be tried"), is_tried).await?;
            }
        }
        let at_rest = async || free_at_rest(nodes, pods, &site.rig.admin.list(POD, OURS).await?);
        let free = site.rig.until("all that fits to be placed", at_rest).await?;
        Ok(100.0 - 100.0 * free as f64 / gpus_of(nodes) as f64)
    };
    Site::with_nodes(options, &manifests, replay).await
}

/// The free GPUs. It fails if a node has given too much, or has room for a pod that waits.
fn free_at_rest(nodes: &[Node], pods: &[Pod], stored: &[Value]) -> Result<i64> {
    let mut left = BTreeMap::from_iter(
        nodes.iter().map(|it| (&*it.sn, [it.gpu, it.cpu_milli, it.memory_mib])),
    );
    let mut waiting = Vec::new();
    for pod in stored {
        let it = &pods[pod.name().parse::<usize>()?];
        let size = [it.num_gpu, it.cpu_milli, it.memory_mib];
        match left.get_mut(pod.node()) {
            Some(left) => *left = [0, 1, 2].map(|index| left[index] - size[index]),
            None => waiting.push(size),
        }
    }
    for (node, left) in &left {
        let fits = |size: &[i64; 3]| size.iter().zip(left).all(|(asked, left)| asked <= left);
        ensure!(fits(&[0; 3]), "{node} has given more than it has");
        ensure!(!waiting.iter().any(fits), "a pod that waits fits {node}");
    }
    Ok(left.values().map(|left| left[0]).sum())
}
