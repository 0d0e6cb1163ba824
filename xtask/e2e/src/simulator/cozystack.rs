//! Cozystack's clean-up of Workloads. It looks at one only when that changes, and not when its monitor goes.

use crate::client::{Answer, Client};
use crate::kinds::{Key, WORKLOAD_MONITOR};
use crate::mirror::Mirror;
use crate::object::Object;

pub(super) async fn sync(client: &Client, mirror: &Mirror, key: &Key) -> Answer<()> {
    let Some(workload) = mirror.get(key) else { return Ok(()) };
    if let Some(monitor) = workload.label("workloads.cozystack.io/monitor")
        && client.get(&WORKLOAD_MONITOR.key(&key.namespace, monitor)).await?.is_some()
    {
        return Ok(());
    }
    client.delete(key).await
}
