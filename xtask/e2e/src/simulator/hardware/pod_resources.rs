//! Kubelet's pod-resources API: the devices that it offers, and the pods that have them.
//!
//! It offers as many cards as the Node's allocatable says, whether or not they are still in sysfs.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use prost::Message;
use tokio::net::UnixListener;
use tonic::body::Body;
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::Card;
use crate::kinds::Key;
use crate::mirror::Mirror;
use crate::object::{Amounts, Object, requests};

pub const SOCKET: &str = "kubelet.sock";

/// Listens at once. The future answers for as long as it is polled.
pub fn serve(folder: &Path, devices: DeviceManager) -> Result<impl Future<Output = ()> + use<>> {
    // A socket's path may have 107 bytes, and a checkout's alone can be longer.
    let handle = File::open(folder)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", handle.as_raw_fd());
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen in {}", folder.display()))?;
    let connections = futures::stream::poll_fn(move |context| {
        listener.poll_accept(context).map(|accepted| Some(accepted.map(|(stream, _)| stream)))
    });
    let devices = Arc::new(devices);
    let router = service_fn(move |request| route(devices.clone(), request));
    Ok(async move {
        let server = tonic::transport::Server::builder();
        if let Err(error) = server.serve_with_incoming(router, connections).await {
            tracing::error!(%error, "a pod-resources socket failed");
        }
    })
}

async fn route(
    devices: Arc<DeviceManager>,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    Ok(match request.uri().path() {
        "/v1.PodResourcesLister/List" => reply(request, devices.list()).await,
        "/v1.PodResourcesLister/GetAllocatableResources" => {
            reply(request, devices.allocatable()).await
        }
        path => tonic::Status::unimplemented(path).into_http(),
    })
}

async fn reply<M>(request: http::Request<Body>, message: M) -> http::Response<Body>
where
    M: Message + Clone + 'static,
{
    let answer = service_fn(|_: tonic::Request<()>| std::future::ready(Ok(message.clone().into())));
    tonic::server::Grpc::new(ProstCodec::<M, ()>::default()).unary(answer, request).await
}

pub struct DeviceManager {
    mirror: Arc<Mirror>,
    node: Key,
    /// Per slot, the card's resource name.
    resources: Vec<String>,
    /// Per slot, the UID of the pod that has the card.
    users: Mutex<Vec<Option<String>>>,
}

impl DeviceManager {
    pub fn new(mirror: &Arc<Mirror>, node: &Key, resources: Vec<String>) -> Self {
        let users = Mutex::new(vec![None; resources.len()]);
        Self { mirror: mirror.clone(), node: node.clone(), resources, users }
    }

    fn allocatable(&self) -> AllocatableResources {
        let node = self.mirror.get(&self.node).unwrap_or_default();
        let offered = self.lowest(0..self.resources.len(), node.amounts("/status/allocatable"));
        AllocatableResources { devices: self.devices(offered) }
    }

    /// A pod that is seen running for the first time gets the lowest free slots.
    fn list(&self) -> PodList {
        let mut pods = self.mirror.read().pods_on(&self.node.name);
        pods.retain(|pod| pod.phase() == "Running");
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        for user in users.iter_mut() {
            user.take_if(|uid| pods.iter().all(|pod| pod.uid() != uid));
        }
        let entries = pods.iter().map(|pod| {
            let uid = Some(pod.uid().to_owned());
            if !users.contains(&uid) {
                let free = (0..users.len()).filter(|slot| users[*slot].is_none());
                for slot in self.lowest(free, requests(pod)) {
                    users[slot].clone_from(&uid);
                }
            }
            let own = (0..users.len()).filter(|slot| users[*slot] == uid);
            let container = ContainerResources {
                name: pod.text("/spec/containers/0/name").to_owned(),
                devices: self.devices(own.collect()),
            };
            PodResources {
                name: pod.name().to_owned(),
                namespace: pod.namespace().to_owned(),
                containers: vec![container],
            }
        });
        PodList { pod_resources: entries.collect() }
    }

    /// The first of `slots` that make up the wanted amount of each resource.
    fn lowest(&self, slots: impl Iterator<Item = usize>, mut wanted: Amounts) -> Vec<usize> {
        let mut taken = Vec::new();
        for slot in slots {
            if let Some(left) = wanted.get_mut(&self.resources[slot]).filter(|left| **left >= 1000)
            {
                *left -= 1000;
                taken.push(slot);
            }
        }
        taken
    }

    /// One entry per device, as kubelet has for devices with a NUMA node.
    fn devices(&self, slots: Vec<usize>) -> Vec<ContainerDevices> {
        let entry = |slot: usize| ContainerDevices {
            resource_name: self.resources[slot].clone(),
            device_ids: vec![Card(slot as u8).iommu_group().to_string()],
        };
        slots.into_iter().map(entry).collect()
    }
}

#[derive(Clone, Message)]
struct PodList {
    #[prost(message, repeated, tag = "1")]
    pod_resources: Vec<PodResources>,
}

#[derive(Clone, Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(Clone, Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
}

#[derive(Clone, Message)]
struct AllocatableResources {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<ContainerDevices>,
}

#[derive(Clone, Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource_name: String,
    #[prost(string, repeated, tag = "2")]
    device_ids: Vec<String>,
}
