//! Kubelet's pod-resources service on a Unix socket.
//!
//! Messages are put together from field numbers, so a wrong number in the agent's own types shows.

use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio::net::UnixListener;
use tokio::runtime::Runtime;
use tonic::codegen::http;
use tonic::{Response, Status};

/// What kubelet answers.
#[derive(Clone, Default)]
pub struct State {
    /// Resource name and device ID.
    pub allocatable: Vec<(String, String)>,
    /// The name of a pod in namespace `team`, resource name and device ID.
    pub used: Vec<(String, String, String)>,
    pub is_exhausted: bool,
}

impl State {
    pub fn offer(mut self, resource: &str, ids: impl IntoIterator<Item = impl ToString>) -> Self {
        self.allocatable.extend(ids.into_iter().map(|id| (resource.into(), id.to_string())));
        self
    }

    pub fn used_by(mut self, pod: &str, resource: &str, id: &str) -> Self {
        self.used.push((pod.into(), resource.into(), id.into()));
        self
    }

    fn answer(&self, method: &str) -> Result<Response<Repeated>, Status> {
        // One entry for each device, with the topology that the agent must skip.
        let devices = |resource: &str, id: &str| {
            [field(1, resource), field(2, id), field(3, field(1, [8, 1]))].concat()
        };
        let pod = |(pod, resource, id): &(String, String, String)| {
            let container = [field(1, "compute"), field(2, devices(resource, id))].concat();
            [field(1, pod), field(2, "team"), field(3, container)].concat()
        };
        let items = match method {
            _ if self.is_exhausted => {
                return Err(Status::resource_exhausted("rejected by rate limit"));
            }
            "/v1.PodResourcesLister/List" => self.used.iter().map(pod).collect(),
            "/v1.PodResourcesLister/GetAllocatableResources" => {
                self.allocatable.iter().map(|(resource, id)| devices(resource, id)).collect()
            }
            _ => return Err(Status::unimplemented(method)),
        };
        Ok(Response::new(Repeated { items }))
    }
}

/// Both answers are a list in field 1.
#[derive(prost::Message)]
struct Repeated {
    #[prost(bytes = "vec", repeated, tag = "1")]
    items: Vec<Vec<u8>>,
}

fn field(number: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &value.as_ref().to_vec(), &mut bytes);
    bytes
}

/// Serves until it is dropped, and then leaves a dead socket behind.
pub struct Kubelet {
    state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

impl Kubelet {
    pub fn start(socket: &Path, state: State) -> Self {
        let state = Arc::new(Mutex::new(state));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let _context = runtime.enter();
        let _ = std::fs::remove_file(socket);
        let connections =
            futures::stream::unfold(UnixListener::bind(socket).unwrap(), |listener| async {
                Some((listener.accept().await.map(|(stream, _)| stream), listener))
            });
        let shared = Arc::clone(&state);
        let service = tower::service_fn(move |request: http::Request<tonic::body::Body>| {
            let (state, method) = (shared.lock().unwrap().clone(), request.uri().path().to_owned());
            let answer = tower::service_fn(move |_: tonic::Request<()>| {
                std::future::ready(state.answer(&method))
            });
            async move {
                let mut server = tonic::server::Grpc::new(tonic_prost::ProstCodec::default());
                Ok::<_, Infallible>(server.unary(answer, request).await)
            }
        });
        runtime
            .spawn(tonic::transport::Server::builder().serve_with_incoming(service, connections));
        Self { state, _runtime: runtime }
    }

    pub fn set(&self, state: State) {
        *self.state.lock().unwrap() = state;
    }
}
