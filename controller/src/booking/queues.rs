//! Shows each class's queue in its status, where tenants can read it. No decision reads it.

use std::time::Duration;

use gpuclaim_api::{GPUClass, Queue};
use gpuclaim_model::explain::published;
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Class, Name};
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::leader::Term;
use crate::reconciler::Calls;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Publishes until it is dropped.
pub(super) struct Queues {
    outdated: watch::Sender<Vec<(Name, Option<Queue>)>>,
    _task: JoinSet<()>,
}

impl Queues {
    pub fn start(client: kube::Client, term: Term) -> Self {
        let (outdated, latest) = watch::channel(Vec::new());
        let mut task = JoinSet::new();
        task.spawn(publish(Calls { client, term }, latest));
        Self { outdated, _task: task }
    }

    pub fn update(&self, ledger: &Ledger) {
        let queues = ledger.queues();
        let outdated = ledger.all::<Class>().filter_map(|class| {
            let queue = queues.get(class.name()).and_then(|waiters| published(waiters));
            (queue.as_ref() != class.queue.as_deref()).then(|| (class.name().clone(), queue))
        });
        self.outdated.send_replace(outdated.collect());
    }
}

async fn publish(calls: Calls, mut latest: watch::Receiver<Vec<(Name, Option<Queue>)>>) {
    let classes = Api::<GPUClass>::all(calls.client.clone());
    let params =
        PatchParams { field_manager: Calls::post_params().field_manager, ..PatchParams::default() };
    while latest.changed().await.is_ok() {
        let (outdated, mut has_failed) = (latest.borrow_and_update().clone(), false);
        for (class, queue) in outdated {
            let patch = Patch::Merge(json!({"status": {"queue": queue}}));
            let written =
                calls.write("publish a queue", classes.patch_status(&class, &params, &patch)).await;
            if let Some(failure) = written.err().filter(|failure| !failure.is_routine()) {
                tracing::warn!(%class, %failure, "trying again");
                has_failed = true;
            }
        }
        if has_failed {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}
