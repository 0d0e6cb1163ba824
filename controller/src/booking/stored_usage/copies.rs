//! Keeps each namespace's copy of its records, and deletes the records that are past their retention.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use gpuclaim_api::GPUUsage;
use gpuclaim_api::names::{USAGE_NAMESPACE_LABEL, USAGE_OPEN_LABEL};
use gpuclaim_model::objects::Name;
use gpuclaim_model::usage::copy::{self, Versions};
use gpuclaim_model::usage::{Month, Payer, record};
use gpuclaim_service::Lenient;
use gpuclaim_service::retry::Backoff;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::{RecordVersions, Shared};
use crate::booking::notices::{Step, blank};
use crate::reconciler::{Calls, Detail, Failure};

const PAUSE_BETWEEN_PASSES: Duration = Duration::from_secs(1);
/// Between two writes to one copy.
const PAUSE: Duration = Duration::from_secs(5);
/// Nothing watches the records and the copies, which are large. So this finds what others have deleted or restored.
const SURVEY_PERIOD: Duration = Duration::from_mins(10);
const AT_ONCE: usize = 4;
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));

/// As much of a record or a copy as tells whether the copy is behind.
#[derive(Deserialize)]
struct Listed {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: Name,
    resource_version: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

pub(super) async fn keep(calls: Calls, shared: Shared, retention: Duration) {
    let (mut survey_at, mut survey_backoff) = (Instant::now(), RETRIES);
    let mut pauses = BTreeMap::<Name, (Instant, Backoff)>::new();
    loop {
        sleep(PAUSE_BETWEEN_PASSES).await;
        if shared.lock().book.is_some() && survey_at <= Instant::now() {
            survey_at = Instant::now()
                + match survey(&calls, &shared, retention).await {
                    Ok(()) => SURVEY_PERIOD,
                    Err(failure) => {
                        tracing::warn!(%failure, "trying again");
                        survey_backoff.pause(failure.retry_after())
                    }
                };
        }
        let due = take_due(&shared, &mut pauses);
        let outcomes = stream::iter(due).map(|(payer, written)| {
            let calls = calls.clone();
            async move { (renew(&calls, &payer, &written).await, payer.namespace, written) }
        });
        let mut outcomes = outcomes.buffer_unordered(AT_ONCE);
        while let Some((outcome, namespace, mut written)) = outcomes.next().await {
            let mut backoff = pauses.remove(&namespace).map_or(RETRIES, |(_, backoff)| backoff);
            let pause = match &outcome {
                Ok(_) => {
                    backoff.reset();
                    PAUSE
                }
                Err(failure) => {
                    // A namespace that is being deleted or has a quota refuses it, and no bill relies on it.
                    tracing::debug!(%namespace, %failure, "the tenant's copy of its usage is behind; trying again");
                    backoff.pause(failure.retry_after())
                }
            };
            if !outcome.unwrap_or(false) {
                let outdated = &mut shared.lock().outdated;
                written.extend(outdated.remove(&namespace).unwrap_or_default());
                outdated.insert(namespace.clone(), written);
            }
            pauses.insert(namespace, (Instant::now() + pause, backoff));
        }
    }
}

fn take_due(
    shared: &Shared,
    pauses: &mut BTreeMap<Name, (Instant, Backoff)>,
) -> Vec<(Payer, RecordVersions)> {
    let (state, now) = (&mut *shared.lock(), Instant::now());
    pauses.retain(|namespace, (end, _)| now < *end || state.outdated.contains_key(namespace));
    let due =
        state.outdated.extract_if(.., |it, _| pauses.get(it).is_none_or(|(end, _)| *end <= now));
    due.filter_map(|(namespace, written)| {
        Some((Payer { uid: state.namespaces.get(&namespace)?.clone(), namespace }, written))
    })
    .collect()
}

async fn survey(calls: &Calls, shared: &Shared, retention: Duration) -> Result<(), Failure> {
    let mut records = list_records(calls, ListParams::default()).await?;
    let oldest = Timestamp::now().saturating_sub(retention).unwrap_or_default();
    let is_old = |it: &mut Metadata| {
        let month = it.name.rsplit('.').next().and_then(|text| text.parse::<Month>().ok());
        month.is_some_and(|month| month.end() < oldest) && !it.labels.contains_key(USAGE_OPEN_LABEL)
    };
    let api = Api::<Lenient<GPUUsage>>::all(calls.client.clone());
    for old in Vec::from_iter(records.extract_if(.., is_old)) {
        if let Err(failure) =
            calls.write("delete a GPUUsage", api.delete(&old.name, &DeleteParams::default())).await
        {
            tracing::warn!(object = old.name, %failure, "an old record stays for now");
        }
    }
    // The role allows a list only with this selector.
    let named = ListParams::default().fields(&format!("metadata.name={}", copy::NAME));
    let copies = calls
        .list::<Listed>("list the copies of usage", "/api/v1/configmaps", named, Detail::Metadata)
        .await?;
    let mut copied = BTreeMap::from_iter(
        copies
            .into_iter()
            .map(|Listed { metadata: it }| (it.namespace, copy::versions(Some(&it.annotations)))),
    );
    let records = versions_by_name(records);
    let namespaces = shared.lock().namespaces.clone();
    let payers = namespaces.into_iter().map(|(namespace, uid)| Payer { namespace, uid });
    let behind = payers
        .filter(|it| versions_of(it, &records) != copied.remove(&it.namespace).unwrap_or_default());
    for payer in behind {
        shared.lock().outdated.entry(payer.namespace).or_default();
    }
    Ok(())
}

/// From the API server's cache. To select from etcd, it would decode every record each time.
async fn list_records(calls: &Calls, params: ListParams) -> Result<Vec<Metadata>, Failure> {
    let all = calls
        .list::<Listed>("list GPUUsages", record::PATH, params.match_any(), Detail::Metadata)
        .await?;
    Ok(all.into_iter().map(|it| it.metadata).collect())
}

fn versions_by_name(records: Vec<Metadata>) -> RecordVersions {
    records.into_iter().map(|it| (it.name, it.resource_version)).collect()
}

fn versions_of(payer: &Payer, records: &RecordVersions) -> Versions {
    let prefix = payer.prefix();
    records
        .range(prefix.clone()..)
        .map_while(|(name, version)| Some((name.strip_prefix(&prefix)?.into(), version.clone())))
        .collect()
}

/// False if it takes another pass.
async fn renew(calls: &Calls, payer: &Payer, written: &RecordVersions) -> Result<bool, Failure> {
    let own = ListParams::default().labels(&format!("{USAGE_NAMESPACE_LABEL}={}", payer.namespace));
    let mut records = versions_by_name(list_records(calls, own).await?);
    // The cache may not have these yet.
    records.extend(written.clone());
    let versions = versions_of(payer, &records);
    let maps = Api::<Lenient<ConfigMap>>::namespaced(calls.client.clone(), &payer.namespace);
    let seen = calls.look_up("read a copy of usage", maps.get(copy::NAME)).await?.map(|it| it.0);
    let copied = copy::versions(seen.as_ref().and_then(|it| it.metadata.annotations.as_ref()));
    let mut months = seen.as_ref().and_then(|it| it.binary_data.clone()).unwrap_or_default();
    months.retain(|month, _| versions.contains_key(month));
    let api = Api::<Lenient<GPUUsage>>::all(calls.client.clone());
    for month in versions
        .iter()
        .filter(|(month, version)| copied.get(*month) != Some(version))
        .map(|(month, _)| month)
    {
        let record =
            calls.read("read a GPUUsage", api.get(&format!("{}{month}", payer.prefix()))).await?;
        months.extend(copy::pack(&record.0.spec).ok().map(|bytes| (month.clone(), bytes)));
    }
    copy::trim(&mut months);
    let mut wanted = ConfigMap { binary_data: Some(months), ..blank(copy::NAME) };
    wanted
        .annotations_mut()
        .insert(copy::VERSIONS_ANNOTATION.into(), serde_json::json!(versions).to_string());
    let Some(step) = Step::towards((!versions.is_empty()).then_some(wanted), seen.as_ref()) else {
        return Ok(true);
    };
    let is_last = versions.is_empty() || !matches!(step, Step::Delete(_));
    step.send(calls, &payer.namespace).await.map(|()| is_last)
}
