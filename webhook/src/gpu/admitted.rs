//! The pods that this replica has just let into namespaces with a ResourceQuota. For a moment, neither the
//! quota nor a watch shows them.

use std::collections::VecDeque;
use std::time::Duration;

use gpuclaim_model::objects::Pod;
use tokio::time::Instant;

/// A pod that is not stored by then was refused by somebody else.
const MEMORY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Admitted(VecDeque<(Instant, Pod)>);

impl Admitted {
    pub fn add(&mut self, pod: Pod) {
        self.0.push_back((Instant::now(), pod));
    }

    pub fn within(&mut self, namespace: &str) -> Vec<Pod> {
        while self.0.pop_front_if(|(time, _)| time.elapsed() > MEMORY).is_some() {}
        let pods = self.0.iter().map(|(_, pod)| pod);
        pods.filter(|pod| pod.meta.namespace() == namespace).cloned().collect()
    }
}
