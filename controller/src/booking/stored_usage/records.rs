//! Reads the records once, and then writes them as the book changes.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use gpuclaim_api::{GPUUsage, GPUUsageSpec};
use gpuclaim_model::usage::{Book, Draft, Month, Payer, record};
use gpuclaim_service::retry::Backoff;
use gpuclaim_service::{CancellationToken, Lenient};
use jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::{PERIOD, RecordVersions, Shared};
use crate::reconciler::{Calls, Detail, Failure};

/// Between two writes for one namespace. A crash can lose the changes of this time.
const PAUSE: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 4;
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// Of one namespace, between its writes.
struct Turn {
    not_before: Instant,
    backoff: Backoff,
}

/// Returns after `finish`, once all is written.
pub(super) async fn keep(
    calls: Calls,
    shared: Shared,
    checkpoint: Option<Timestamp>,
    loaded: oneshot::Sender<Vec<GPUUsageSpec>>,
    finish: CancellationToken,
) {
    let Some(records) = finish.run_until_cancelled(load_patiently(&calls, checkpoint)).await else {
        return;
    };
    let _ = loaded.send(records);
    // `None` while a write is under way.
    let mut turns = BTreeMap::<Payer, Option<Turn>>::new();
    let mut writes = FuturesUnordered::new();
    loop {
        let mut due = shared.lock().book.as_mut().map(Book::due).unwrap_or_default();
        if finish.is_cancelled() && due.is_empty() {
            return;
        }
        let is_over = |turn: &Turn| turn.not_before <= Instant::now();
        turns.retain(|payer, turn| {
            !turn.as_ref().is_some_and(is_over) || due.binary_search(payer).is_ok()
        });
        // The longest wait comes first, so that busy namespaces cannot keep the others from their turn.
        due.sort_by_key(|payer| turns.get(payer).map(|turn| turn.as_ref().map(|it| it.not_before)));
        for payer in due {
            let is_ready = |turn: &Turn| is_over(turn) || finish.is_cancelled();
            if writes.len() >= AT_ONCE
                || turns.get(&payer).is_some_and(|it| !it.as_ref().is_some_and(is_ready))
            {
                continue;
            }
            let backoff =
                turns.insert(payer.clone(), None).flatten().map_or(RETRIES, |it| it.backoff);
            let draft = shared.lock().book.as_mut().map(|book| book.draft(payer));
            writes.extend(draft.map(|draft| attempt(&calls, &shared, draft, backoff)));
        }
        tokio::select! {
            Some((payer, turn)) = writes.next() => drop(turns.insert(payer, Some(turn))),
            () = sleep(PERIOD) => {}
        }
    }
}

async fn attempt(
    calls: &Calls,
    shared: &Shared,
    draft: Draft,
    mut backoff: Backoff,
) -> (Payer, Turn) {
    let pause = match store(calls, &draft).await {
        Ok(written) => {
            let state = &mut *shared.lock();
            state.book.iter_mut().for_each(|book| book.mark_stored(&draft));
            state.outdated.entry(draft.payer.namespace.clone()).or_default().extend(written);
            backoff.reset();
            PAUSE
        }
        Err(failure) => {
            if !matches!(failure, Failure::Deposed) {
                tracing::warn!(namespace = %draft.payer.namespace, %failure, "usage is not stored; trying again");
            }
            backoff.pause(failure.retry_after())
        }
    };
    (draft.payer, Turn { not_before: Instant::now() + pause, backoff })
}

/// Each write is conditional on a version that was read in this term, so a deposed leader's cannot land on its
/// successor's.
async fn store(calls: &Calls, draft: &Draft) -> Result<RecordVersions, Failure> {
    let mut written = RecordVersions::new();
    let (api, post) = (Api::<Lenient<GPUUsage>>::all(calls.client.clone()), Calls::post_params());
    for (_, record) in &draft.records {
        let (name, mut record) = (record.name_any(), Lenient(record.clone()));
        let stored = match calls.look_up("read a GPUUsage", api.get(&name)).await? {
            Some(Lenient(seen)) => {
                record.0.metadata.resource_version = seen.metadata.resource_version;
                record.0.metadata.annotations = seen.metadata.annotations;
                calls.write("update a GPUUsage", api.replace(&name, &post, &record)).await?
            }
            None => calls.write("create a GPUUsage", api.create(&post, &record)).await?,
        };
        written.insert(name, stored.resource_version().unwrap_or_default());
    }
    Ok(written)
}

async fn load_patiently(calls: &Calls, checkpoint: Option<Timestamp>) -> Vec<GPUUsageSpec> {
    let mut backoff = RETRIES;
    loop {
        match load(calls, checkpoint).await {
            Ok(records) => return records,
            Err(failure) => {
                tracing::warn!(%failure, "usage is not stored; trying again. Is the CRD GPUUsage installed?");
                sleep(backoff.pause(failure.retry_after())).await;
            }
        }
    }
}

async fn load(calls: &Calls, checkpoint: Option<Timestamp>) -> Result<Vec<GPUUsageSpec>, Failure> {
    let current = Month::at(Timestamp::now());
    let first = checkpoint.map_or(current, Month::at).min(current);
    let left_open = list(calls, &record::left_open_before(first, current)).await?;
    list(calls, &record::bearing_on(first, current, &left_open)).await
}

async fn list(calls: &Calls, selector: &str) -> Result<Vec<GPUUsageSpec>, Failure> {
    let params = ListParams::default().labels(selector);
    let all =
        calls.list::<record::Stored>("list GPUUsages", record::PATH, params, Detail::Whole).await?;
    Ok(all.into_iter().map(|it| it.spec).collect())
}
