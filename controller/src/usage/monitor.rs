//! The WorkloadMonitor that a namespace's usage records name. Cozystack deletes a Workload that has none.

use gpuclaim_api::names::KEY_PREFIX;
use gpuclaim_model::explain::notice;
use gpuclaim_service::Lenient;
use kube::Api;
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::json;

use super::record::{GROUP, KIND, MONITOR, VERSION};
use crate::reconciler::{Calls, Failure};

pub async fn ensure(calls: &Calls, namespace: &str) -> Result<(), Failure> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, VERSION, "WorkloadMonitor"));
    let api =
        Api::<Lenient<DynamicObject>>::namespaced_with(calls.client.clone(), namespace, &resource);
    if calls.read("read the monitor of usage records", api.get_opt(MONITOR)).await?.is_some() {
        return Ok(());
    }
    // Cozystack makes a Workload for each pod and volume that a monitor selects, so this one selects none.
    let selector = json!({format!("{KEY_PREFIX}selects"): "nothing"});
    let mut monitor = DynamicObject::new(MONITOR, &resource)
        .data(json!({"spec": {"kind": KIND, "selector": selector}}));
    monitor.metadata.labels = Some([(notice::MARK.0.into(), notice::MARK.1.into())].into());
    let (params, monitor) = (Calls::post_params(), Lenient(monitor));
    match calls.write("create the monitor of usage records", api.create(&params, &monitor)).await {
        // Another claim's pass was quicker, or the cluster has Workloads and no monitors.
        Err(failure) if failure.is_routine() => Ok(()),
        result => result.map(drop),
    }
}
