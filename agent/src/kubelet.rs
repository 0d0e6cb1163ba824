//! A client for kubelet's pod-resources API: which devices are allocatable, and who has them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuclaim_api::DeviceUser;
use gpuclaim_service::retry::root_cause;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};

const DEADLINE: Duration = Duration::from_secs(5);
/// As much as kubelet's own client takes. KubeVirt alone offers thousands of devices.
const LARGEST_ANSWER: usize = 16 << 20;

/// What kubelet says of each resource name.
pub type Offers = BTreeMap<String, Offer>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The IDs of the healthy devices, in use or not.
    pub allocatable: BTreeSet<String>,
    /// For each ID, the pods that have it. A finished pod may still be among them.
    pub users: BTreeMap<String, Vec<DeviceUser>>,
}

#[derive(Debug, thiserror::Error)]
#[error("no answer from kubelet at {}: {cause}", socket.display())]
pub struct KubeletError {
    socket: PathBuf,
    cause: String,
}

/// Asks over a new connection, since kubelet replaces its socket when it restarts.
pub async fn ask(socket: &Path) -> Result<Offers, KubeletError> {
    let answer = tokio::time::timeout(DEADLINE, ask_both(socket)).await;
    let answer = answer.unwrap_or_else(|_| Err(format!("gave up after {DEADLINE:?}")));
    answer.map_err(|cause| KubeletError { socket: socket.into(), cause })
}

async fn ask_both(socket: &Path) -> Result<Offers, String> {
    let connect =
        async { Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await };
    let channel = connect.await.map_err(|error| {
        format!("{}; check --pod-resources-socket, which only root may open", root_cause(&error))
    })?;
    let mut client = Grpc::new(channel).max_decoding_message_size(LARGEST_ANSWER);
    let allocatable: wire::Allocatable = call(&mut client, wire::GET_ALLOCATABLE).await?;
    let list: wire::List = call(&mut client, wire::LIST).await?;

    let mut offers = Offers::new();
    for devices in allocatable.devices {
        offers.entry(devices.resource_name).or_default().allocatable.extend(devices.device_ids);
    }
    for pod in list.pods {
        let user = DeviceUser { namespace: pod.namespace, pod: pod.name };
        for devices in pod.containers.into_iter().flat_map(|container| container.devices) {
            let users = &mut offers.entry(devices.resource_name).or_default().users;
            for id in devices.device_ids {
                users.entry(id).or_default().push(user.clone());
            }
        }
    }
    Ok(offers)
}

async fn call<T: prost::Message + Default + 'static>(
    client: &mut Grpc<Channel>,
    method: &'static str,
) -> Result<T, String> {
    client.ready().await.map_err(|error| root_cause(&error).to_string())?;
    let (path, codec) = (PathAndQuery::from_static(method), tonic_prost::ProstCodec::default());
    match client.unary(tonic::Request::new(()), path, codec).await {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(format!("{:?}: {:.300}", status.code(), status.message())),
    }
}

/// The fields of `v1.PodResourcesLister` that the agent reads. Both requests are empty.
pub mod wire {
    use prost::Message;

    pub const LIST: &str = "/v1.PodResourcesLister/List";
    pub const GET_ALLOCATABLE: &str = "/v1.PodResourcesLister/GetAllocatableResources";

    #[derive(Clone, Message)]
    pub struct Allocatable {
        #[prost(message, repeated, tag = "1")]
        pub devices: Vec<Devices>,
    }

    #[derive(Clone, Message)]
    pub struct List {
        #[prost(message, repeated, tag = "1")]
        pub pods: Vec<Pod>,
    }

    #[derive(Clone, Message)]
    pub struct Pod {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "2")]
        pub namespace: String,
        #[prost(message, repeated, tag = "3")]
        pub containers: Vec<Container>,
    }

    #[derive(Clone, Message)]
    pub struct Container {
        #[prost(message, repeated, tag = "2")]
        pub devices: Vec<Devices>,
    }

    #[derive(Clone, Message)]
    pub struct Devices {
        #[prost(string, tag = "1")]
        pub resource_name: String,
        #[prost(string, repeated, tag = "2")]
        pub device_ids: Vec<String>,
    }
}
