//! The page's picture of the cluster. An administrator's follows watches. A tenant's is read anew when the page asks.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::StreamExt;
use futures::stream::BoxStream;
use gpuclaim_model::Engine;
use gpuclaim_model::explain::{BudgetBook, BudgetView};
use gpuclaim_model::ledger::{self, Change, Ledger};
use gpuclaim_model::objects::Kind;
use gpuclaim_service::{Readiness, feed};
use serde::de::IgnoredAny;
use tokio::time::{Instant, timeout};

use crate::cluster::Cluster;
use crate::load;

/// The page's questions of one moment share one reading.
const FRESH_FOR: Duration = Duration::from_millis(500);
/// A watch on a connection that has gone silent takes much longer to fail.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);

pub(super) struct Source<'a> {
    pub cluster: &'a Cluster,
    picture: Picture,
    /// When the cluster was last asked, and why that failed.
    asked: (Instant, Option<String>),
}

enum Picture {
    Whole { engine: Box<Engine>, changes: BoxStream<'static, Vec<Change>> },
    Namespace { ledger: Box<Ledger>, budgets: Result<Vec<BudgetView>> },
}

impl<'a> Source<'a> {
    pub async fn open(cluster: &'a Cluster) -> Result<Self> {
        let picture = match load::cluster(cluster, Kind::ALL).await {
            Ok(engine) => {
                let is_listed =
                    |kind: &Kind| engine.ledger().source(*kind) == ledger::Source::Listed;
                let kinds = Vec::from_iter(Kind::ALL.iter().copied().filter(is_listed));
                let changes =
                    feed::changes(&cluster.client, &kinds, Readiness::default().check("ui"));
                Picture::Whole { engine: engine.into(), changes: changes.boxed() }
            }
            Err(failure) if failure.is_forbidden() => of_namespace(cluster).await?,
            Err(failure) => return Err(failure.into()),
        };
        Ok(Self { cluster, picture, asked: (Instant::now(), None) })
    }

    /// Takes in what the watches say, for as long as it is polled.
    pub async fn follow(&mut self) {
        if let Picture::Whole { engine, changes } = &mut self.picture {
            while let Some(batch) = changes.next().await {
                batch.into_iter().for_each(|change| engine.observe(change, self.cluster.now()));
            }
        }
        std::future::pending().await
    }

    /// Fails if the picture may be out of date.
    pub async fn refresh(&mut self) -> Result<()> {
        if self.asked.0.elapsed() > FRESH_FOR {
            let problem = self.ask().await.err().map(|error| format!("{error:#}"));
            self.asked = (Instant::now(), problem);
        }
        self.asked.1.clone().map_or(Ok(()), |problem| Err(anyhow!(problem)))
    }

    async fn ask(&mut self) -> Result<()> {
        let (cluster, path) = (self.cluster, format!("{}?limit=1", feed::path(Kind::Class, "")));
        let probe = timeout(PROBE_DEADLINE, cluster.get::<IgnoredAny>(&path)).await;
        probe.map_err(|_| {
            anyhow!("no answer from the API server at {} within {PROBE_DEADLINE:?}", cluster.server)
        })??;
        if !self.is_whole() {
            self.picture = of_namespace(cluster).await?;
        }
        match Kind::ALL.iter().find(|kind| self.ledger().source(**kind) == ledger::Source::Stale) {
            Some(kind) => Err(anyhow!(
                "the watch of {} fails. If that lasts, check that your role may watch them",
                kind.endpoint().plural
            )),
            None => Ok(()),
        }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self.picture, Picture::Whole { .. })
    }

    pub fn ledger(&self) -> &Ledger {
        match &self.picture {
            Picture::Whole { engine, .. } => engine.ledger(),
            Picture::Namespace { ledger, .. } => ledger,
        }
    }

    pub fn budgets(&self) -> Budgets<'_> {
        match &self.picture {
            Picture::Whole { engine, .. } => {
                Budgets::All(engine.ledger().budget_book().unwrap_or_default())
            }
            Picture::Namespace { budgets, .. } => Budgets::Published(budgets),
        }
    }
}

pub(super) enum Budgets<'a> {
    All(BudgetBook),
    Published(&'a Result<Vec<BudgetView>>),
}

impl Budgets<'_> {
    /// All that the user may see, if `namespace` is empty.
    pub fn containing(&self, namespace: &str) -> Result<Vec<BudgetView>, String> {
        match self {
            Self::All(book) if namespace.is_empty() => Ok(book.all()),
            Self::All(book) => Ok(book.containing(namespace)),
            Self::Published(budgets) => {
                budgets.as_ref().cloned().map_err(|error| format!("{error:#}"))
            }
        }
    }
}

async fn of_namespace(cluster: &Cluster) -> Result<Picture> {
    let helpful = [Kind::ClaimSet, Kind::Pod, Kind::Vmi, Kind::Vm];
    let ledger = load::namespace(cluster, &cluster.namespace, &[Kind::Claim], &helpful);
    let (ledger, budgets) = tokio::join!(ledger, load::published_budgets(cluster));
    let ledger = ledger.map_err(|failure| match failure.is_forbidden() {
        true => anyhow!("{failure}. Pass -n with a namespace that you may read"),
        false => failure.into(),
    })?;
    Ok(Picture::Namespace { ledger: ledger.into(), budgets })
}
