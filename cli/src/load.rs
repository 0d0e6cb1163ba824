//! Fills the model from live lists.

use anyhow::{Result, anyhow};
use futures::future::{join_all, try_join_all};
use gpuclaim_model::explain::{BudgetView, notice};
use gpuclaim_model::ledger::{Change, Ledger, Source};
use gpuclaim_model::objects::{Key, Kind, Object, Pod, Typed, Vmi};
use gpuclaim_model::{Engine, Rules};
use k8s_openapi::api::core::v1::ConfigMap;

use crate::cluster::{Cluster, Failure};
use crate::text::not_found;
use crate::{install, output};

async fn listed(cluster: &Cluster, kind: Kind, namespace: &str) -> Result<Change, Failure> {
    match cluster.list(kind, namespace, |json| kind.parse(json)).await {
        Ok(objects) => Ok(Change::listed(kind, objects)),
        Err(failure) if failure.is_missing() && kind.is_optional() => Ok(Change::Unserved(kind)),
        // A role that was written for the other kinds must go on working.
        Err(failure) if failure.is_forbidden() && (kind == Kind::ClaimSet || kind.is_dra()) => {
            Ok(Change::Unserved(kind))
        }
        Err(failure)
            if failure.is_forbidden()
                && matches!(kind, Kind::PriorityClass | Kind::SchedulingClass) =>
        {
            output::aside(format!("Warning: {} are left out: {failure}", kind.endpoint().plural));
            Ok(Change::Unserved(kind))
        }
        Err(failure) => Err(failure),
    }
}

/// The classes, and these kinds in one namespace, or in all if that is empty. Of those that are only
/// `helpful`, the user may lack the right. No tenant of Cozystack may read VMIs, so launchers stand in for those.
pub async fn namespace(
    cluster: &Cluster,
    namespace: &str,
    needed: &[Kind],
    helpful: &[Kind],
) -> Result<Ledger, Failure> {
    let mut kinds = [&[Kind::Class], needed, helpful].concat();
    kinds.sort_by_key(|kind| *kind == Kind::Vmi);
    let kinds = || kinds.iter().copied();
    let list = |kind| listed(cluster, kind, if kind == Kind::Class { "" } else { namespace });
    let mut ledger = Ledger::default();
    for (kind, change) in kinds().zip(join_all(kinds().map(list)).await) {
        match change {
            Err(it)
                if it.is_forbidden()
                    && kind == Kind::Vmi
                    && ledger.source(Kind::Pod) == Source::Listed =>
            {
                let instances = ledger.all::<Pod>().filter_map(Vmi::seen_through);
                let objects = instances.map(|vmi| Object::Vmi(vmi.into())).collect();
                ledger.observe(Change::listed(kind, objects), cluster.now());
            }
            Err(it) if it.is_forbidden() && kind != Kind::Class && !needed.contains(&kind) => {}
            change => ledger.observe(change?, cluster.now()),
        }
    }
    Ok(ledger)
}

/// These kinds from the whole cluster, under the controller's settings.
pub async fn cluster(cluster: &Cluster, kinds: &[Kind]) -> Result<Engine, Failure> {
    let changes = everywhere(cluster, kinds).await?;
    Ok(engine(cluster, install::rules(cluster).await, changes))
}

pub async fn everywhere(cluster: &Cluster, kinds: &[Kind]) -> Result<Vec<Change>, Failure> {
    let lists = try_join_all(kinds.iter().map(|kind| listed(cluster, *kind, ""))).await;
    lists.map_err(|mut failure| {
        if failure.is_forbidden() {
            failure.message.insert_str(0, "this takes the right to read the whole cluster: ");
        }
        failure
    })
}

pub fn engine(cluster: &Cluster, rules: Rules, changes: Vec<Change>) -> Engine {
    let mut engine = Engine::new(rules);
    changes.into_iter().for_each(|change| engine.observe(change, cluster.now()));
    engine
}

/// The object, or else an error that suggests another.
pub fn find<'a, T: Typed>(ledger: &'a Ledger, key: &Key) -> Result<&'a T> {
    ledger.get(key).ok_or_else(|| missing(ledger, T::KIND, key))
}

pub fn missing(ledger: &Ledger, kind: Kind, key: &Key) -> anyhow::Error {
    let siblings = ledger.keys(kind).filter(|other| other.namespace == key.namespace);
    let message = not_found(kind.endpoint().kind, &key.name, siblings.map(|it| it.name.as_str()));
    match key.namespace.as_str() {
        "" => anyhow!(message),
        namespace => anyhow!("in namespace {namespace}, {message}"),
    }
}

/// The budgets that contain the user's namespace, as the controller has published them.
pub async fn published_budgets(cluster: &Cluster) -> Result<Vec<BudgetView>> {
    let path = format!("/api/v1/namespaces/{}/configmaps/{}", cluster.namespace, notice::NAME);
    let Some(map) = cluster.get::<ConfigMap>(&path).await? else { return Ok(Vec::new()) };
    let text =
        map.data.as_ref().and_then(|data| data.get(notice::KEY)).filter(|_| notice::is_ours(&map));
    text.and_then(|text| serde_json::from_str(text).ok()).ok_or_else(|| {
        anyhow!("the ConfigMap {} is not as gpuclaim writes it. Delete it, and gpuclaim publishes the budgets there", notice::NAME)
    })
}
