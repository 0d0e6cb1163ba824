//! Has the scheduler try its waiting DRA pods again once devices are no longer fenced.
//!
//! It does not do so when a ResourceClaim is deleted, only minutes later. It does when any DeviceClass changes.

use std::sync::Arc;
use std::time::Duration;

use gpuclaim_api::names::RETRY_ANNOTATION;
use gpuclaim_model::objects::Kind;
use jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::leader::Term;
use crate::reconciler::Calls;

/// The only DeviceClass that the chart lets us write.
const NAME: &str = "gpuclaim-wake-up";
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Each notification leads to a write soon after, for as long as the task is kept.
pub(super) fn start(client: kube::Client, term: Term) -> (Arc<Notify>, JoinSet<()>) {
    let (unfenced, mut task) = (Arc::new(Notify::new()), JoinSet::new());
    task.spawn(run(Calls { client, term }, unfenced.clone()));
    (unfenced, task)
}

async fn run(calls: Calls, unfenced: Arc<Notify>) {
    let endpoint = Kind::DeviceClass.endpoint();
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
        endpoint.group,
        endpoint.version,
        endpoint.kind,
    ));
    let classes = Api::<DynamicObject>::all_with(calls.client.clone(), &resource);
    let params =
        PatchParams { field_manager: Calls::post_params().field_manager, ..PatchParams::default() }
            .force();
    loop {
        unfenced.notified().await;
        let class = Patch::Apply(json!({
            "apiVersion": endpoint.api_version(),
            "kind": endpoint.kind,
            "metadata": {"name": NAME, "annotations": {RETRY_ANNOTATION: Timestamp::now()}},
            "spec": {"selectors": [{"cel": {"expression": "false"}}]},
        }));
        match calls.write("wake the scheduler", classes.patch(NAME, &params, &class)).await {
            Ok(_) => sleep(PAUSE).await,
            Err(failure) => {
                tracing::warn!(%failure, "trying again");
                sleep(PAUSE_AFTER_FAILURE).await;
                unfenced.notify_one();
            }
        }
    }
}
