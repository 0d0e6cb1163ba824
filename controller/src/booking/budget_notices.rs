//! Keeps the ConfigMap `gpuclaim-budget` in each budgeted namespace, since tenants cannot read the budgets
//! themselves. It is for information only: no decision reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use gpuclaim_model::explain::{BudgetBook, BudgetView, notice};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_service::retry::Backoff;
use gpuclaim_service::watch::{Identity, Source};
use k8s_openapi::api::core::v1::ConfigMap;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::notices::{Step, blank};
use crate::leader::Term;
use crate::reconciler::{Calls, Mirror, entries};

const PAUSE_BETWEEN_PASSES: Duration = Duration::from_secs(1);
/// One booking under a budget changes the notice of every namespace in it.
const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(50);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));

/// `None` while the budgets are not known, and then every notice stays as it is.
type Book = Option<Arc<BudgetBook>>;

/// Publishes until it is dropped.
pub(super) struct BudgetNotices {
    book: watch::Sender<Book>,
    _tasks: JoinSet<()>,
}

impl BudgetNotices {
    pub fn start(client: kube::Client, term: Term) -> Self {
        let source = Source {
            version: "v1",
            plural: "configmaps",
            // The role allows a list or a watch only with this selector.
            field_selector: Some(format!("metadata.name={}", notice::NAME)),
            ..Source::default()
        };
        let notices = Mirror::default();
        let changes = notices.follow(entries(&client, source, Some));
        let (book, latest) = watch::channel(None);
        let mut tasks = JoinSet::new();
        tasks.spawn(changes.for_each(async |_| {}));
        tasks.spawn(publish(Calls { client, term }, notices, latest));
        Self { book, _tasks: tasks }
    }

    pub fn update(&self, ledger: &Ledger) {
        self.book.send_replace(ledger.budget_book().map(Arc::new));
    }
}

async fn publish(calls: Calls, notices: Mirror<ConfigMap>, latest: watch::Receiver<Book>) {
    let book = || latest.borrow().clone().filter(|_| notices.view().is_listed);
    let mut failing = BTreeMap::<String, (Instant, Backoff)>::new();
    loop {
        let mut namespaces: BTreeSet<_> =
            notices.view().identities().filter_map(|notice| notice.namespace).collect();
        namespaces.extend(book().iter().flat_map(|it| it.namespaces()).map(|it| it.to_string()));
        failing.retain(|namespace, _| namespaces.contains(namespace));
        for namespace in namespaces {
            let is_due = failing.get(&namespace).is_none_or(|(due, _)| *due <= Instant::now());
            let Some(book) = book().filter(|_| is_due) else { continue };
            let identity =
                Identity { namespace: Some(namespace.clone()), name: notice::NAME.into() };
            let seen = notices.view().get(&identity).cloned();
            let Some(step) = step(&book.containing(&namespace), seen.as_ref()) else { continue };
            match step.send(&calls, &namespace).await {
                Err(failure) if !failure.is_routine() => {
                    tracing::warn!(namespace, %failure, "trying again");
                    let (due, backoff) =
                        failing.entry(namespace).or_insert((Instant::now(), RETRIES));
                    *due = Instant::now() + backoff.pause(failure.retry_after());
                }
                _ => _ = failing.remove(&namespace),
            }
            sleep(PAUSE_BETWEEN_WRITES).await;
        }
        sleep(PAUSE_BETWEEN_PASSES).await;
    }
}

fn step(budgets: &[BudgetView], seen: Option<&ConfigMap>) -> Option<Step> {
    let data = Some(BTreeMap::from([(notice::KEY.into(), serde_json::to_string(budgets).ok()?)]));
    let wanted = (!budgets.is_empty()).then(|| ConfigMap { data, ..blank(notice::NAME) });
    Step::towards(wanted, seen)
}

#[cfg(test)]
mod tests {
    use kube::core::ObjectMeta;
    use serde_json::json;

    use super::*;

    fn budgets(used: u64) -> Vec<BudgetView> {
        let limits = json!({"total": {"limit": 4, "used": used}});
        serde_json::from_value(json!([{"kind": "GPUBudget", "name": "a", "limits": limits}]))
            .unwrap()
    }

    #[test]
    fn a_notice_is_written_only_on_change_and_only_if_it_is_ours() {
        let Some(Step::Create(ours)) = step(&budgets(1), None) else { panic!() };
        assert_eq!(step(&[], None), None);
        assert_eq!(step(&budgets(1), Some(&ours)), None);
        assert!(matches!(step(&budgets(2), Some(&ours)), Some(Step::Replace(_))));
        assert!(matches!(step(&[], Some(&ours)), Some(Step::Delete(_))));

        let frozen = ConfigMap { immutable: Some(true), ..ours.clone() };
        assert!(matches!(step(&budgets(2), Some(&frozen)), Some(Step::Delete(_))));

        let theirs = ConfigMap { metadata: ObjectMeta::default(), ..ours };
        assert_eq!((step(&budgets(2), Some(&theirs)), step(&[], Some(&theirs))), (None, None));
    }
}
