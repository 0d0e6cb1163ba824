//! The one task that owns the engine: it feeds it changes, sends its writes and reports their outcomes.

mod budget_notices;
mod events;
mod metrics;
mod writer;

use std::time::Duration;

use futures::StreamExt;
use gpuclaim_model::objects::Kind;
use gpuclaim_model::{Engine, Outcome};
use gpuclaim_service::{Check, Service, feed};
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use self::budget_notices::BudgetNotices;
use self::events::Events;
pub use self::metrics::Metrics;
use self::writer::{WRITE_DEADLINE, Writer};
use crate::leader::Term;

const MOST_WRITES_IN_FLIGHT: usize = 64;
const CENSUS_PERIOD: Duration = Duration::from_secs(2);
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);

/// Books with a fresh ledger until the term ends or the service shuts down.
///
/// Returns whether every write has been answered. If not, one may still be stored, and the lease must
/// run out instead of being handed over.
pub async fn run(service: &Service, term: &Term, metrics: &Metrics, check: Check) -> bool {
    let mut engine = Engine::new(service.settings.rules());
    // An optional kind that fails does not count: a broken Flux must not make the controller look down.
    let mut news = feed::news(&service.client, Kind::ALL, check, |kind| !kind.is_optional());
    let mut lists = feed::Lists::default();
    let events = Events::start(service.client.clone(), term.clone());
    let writer = Writer {
        client: service.client.clone(),
        term: term.clone(),
        events: events.sender(),
        metrics: metrics.clone(),
    };
    let notices = BudgetNotices::start(service.client.clone(), term.clone());
    let mut writes = JoinSet::new();
    let mut census = interval(CENSUS_PERIOD);
    census.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut counted_at, mut doubted_at) = (Instant::now(), None);
    loop {
        let step =
            engine.step(Timestamp::now(), MOST_WRITES_IN_FLIGHT.saturating_sub(writes.len()));
        step.events.into_iter().for_each(|event| writer.events.send(event));
        step.writes.into_iter().for_each(|write| _ = writes.spawn(writer.clone().send(write)));
        let until_next =
            |time: Timestamp| Timestamp::now().duration_until(time).try_into().unwrap_or_default();
        tokio::select! {
            biased;
            () = term.lost() => break,
            () = service.shutdown.cancelled() => break,
            _ = census.tick() => {
                if engine.is_ready() {
                    metrics.count(engine.ledger().census(), counted_at.elapsed());
                    notices.update(engine.ledger());
                }
                counted_at = Instant::now();
            }
            Some(Ok((id, outcome))) = writes.join_next() => {
                if matches!(outcome, Outcome::Unknown { .. }) {
                    doubted_at = Some(Instant::now());
                }
                engine.finish(id, outcome, Timestamp::now());
            }
            Some(batch) = news.next() => {
                for news in batch {
                    if let Some(change) = lists.change(news, engine.ledger()) {
                        engine.observe(change, Timestamp::now());
                    }
                }
            }
            () = sleep(engine.next_time().map_or(CENSUS_PERIOD, until_next)) => {}
        }
    }
    metrics.forget();
    let last = timeout(DRAIN_DEADLINE, writes.join_all()).await;
    let is_answered = |(_, outcome): &(u64, Outcome)| !matches!(outcome, Outcome::Unknown { .. });
    last.is_ok_and(|last| last.iter().all(is_answered))
        && doubted_at.is_none_or(|at| at.elapsed() > WRITE_DEADLINE)
}
