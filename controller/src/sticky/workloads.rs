//! The workloads of one kind. Discovery finds the kind's version and resource name, whenever it is installed.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::{Stream, StreamExt, future, stream};
use gpuclaim_model::sticky::{Workload, WorkloadKind};
use gpuclaim_service::Lenient;
use gpuclaim_service::watch::{Source, Update};
use kube::Api;
use kube::core::{ApiResource, DynamicObject};
use kube::error::DiscoveryError;

use crate::reconciler::{Calls, Change, Failure, Mirror, entries};

const DISCOVERY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Workloads {
    kind: WorkloadKind,
    calls: Calls,
    pub mirror: Mirror<Workload>,
    /// As last discovered.
    resource: Arc<Mutex<Option<ApiResource>>>,
}

impl Workloads {
    pub fn new(kind: WorkloadKind, calls: Calls) -> Self {
        Self { kind, calls, mirror: Mirror::default(), resource: Arc::default() }
    }

    /// Keeps the mirror current as the stream is polled.
    pub fn follow(&self) -> impl Stream<Item = Change<Workload>> + Send + use<> {
        let client = self.calls.client.clone();
        let discoveries =
            stream::unfold((self.clone(), Duration::ZERO), |(this, pause)| async move {
                tokio::time::sleep(pause).await;
                Some((this.discover().await, (this, DISCOVERY_PAUSE)))
            });
        // A kind that went away may return in another version, so it is then discovered anew.
        let updates = discoveries.filter_map(future::ready).flat_map(move |resource| {
            entries(&client, source(&resource), move |object| slim(&resource, &object))
                .take_while(|update| future::ready(!matches!(update, Update::Unserved)))
                .chain(stream::iter([Update::Unserved]))
        });
        self.mirror.follow(updates.boxed())
    }

    /// The workload as the API server has it now.
    pub async fn read(&self, namespace: &str, name: &str) -> Result<Option<Workload>, Failure> {
        let Some(resource) = self.resource.lock().unwrap_or_else(PoisonError::into_inner).clone()
        else {
            return Ok(None);
        };
        if !gpuclaim_model::sticky::is_object_name(name) {
            return Ok(None);
        }
        let api = Api::<Lenient<DynamicObject>>::namespaced_with(
            self.calls.client.clone(),
            namespace,
            &resource,
        );
        let object = self.calls.look_up("read a workload", api.get(name)).await?;
        Ok(object.and_then(|object| slim(&resource, &object)))
    }

    pub(super) async fn discover(&self) -> Option<ApiResource> {
        let group = async {
            match kube::discovery::group(&self.calls.client, &self.kind.group).await {
                Err(kube::Error::Discovery(DiscoveryError::MissingApiGroup(_))) => Ok(None),
                other => other.map(Some),
            }
        };
        let group = self.calls.read("discover a kind of workload", group).await;
        let group = group
            .inspect_err(|failure| tracing::warn!(kind = %self.kind, %failure, "trying again"))
            .ok()??;
        let (resource, _) =
            group.resources_by_stability().into_iter().find(|(it, _)| it.kind == self.kind.kind)?;
        *self.resource.lock().unwrap_or_else(PoisonError::into_inner) = Some(resource.clone());
        Some(resource)
    }
}

fn source(resource: &ApiResource) -> Source {
    // A few bytes for each term, and each time that the kind is installed.
    let [group, version, plural] =
        [&resource.group, &resource.version, &resource.plural].map(|text| &*text.clone().leak());
    Source { group, version, plural, optional: true, ..Source::default() }
}

fn slim(resource: &ApiResource, object: &DynamicObject) -> Option<Workload> {
    Workload::of(&resource.api_version, &resource.kind, &object.metadata, &object.data["spec"])
}
