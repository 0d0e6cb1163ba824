//! The one task that owns the engine: it feeds it changes, sends its writes and reports their outcomes.

mod budget_notices;
mod events;
mod metrics;
mod notices;
mod outbox;
mod queues;
mod stored_usage;
mod wake_up;
mod write_limit;
mod writer;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::Kind;
use gpuclaim_model::{Engine, Outcome};
use gpuclaim_service::{Check, Service, feed};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use self::budget_notices::BudgetNotices;
use self::events::Events;
pub use self::metrics::Metrics;
use self::outbox::Outbox;
use self::queues::Queues;
use self::stored_usage::StoredUsage;
use self::writer::{WRITE_DEADLINE, Writer};
use crate::extender::Asked;
use crate::leader::Term;

/// For the scenario that shows why DRA bookings need the drain. Release builds ignore it.
const SKIP_DRAIN_VARIABLE: &str = "TEST_SKIP_DRAIN";
const CENSUS_PERIOD: Duration = Duration::from_secs(2);
const SHORTEST_REPLAN_PERIOD: Duration = Duration::from_secs(1);
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);

/// Books with a fresh ledger until the term ends or the service shuts down.
///
/// Returns whether every write has been answered. If not, one may still be stored, and the lease must
/// run out instead of being handed over.
pub async fn run(
    service: &Service,
    mut rules: gpuclaim_model::Rules,
    term: &Term,
    metrics: &Metrics,
    check: Check,
    mut calls: mpsc::Receiver<Asked>,
    mut is_scheduler_up: watch::Receiver<bool>,
) -> bool {
    rules.skips_drain = cfg!(debug_assertions) && std::env::var_os(SKIP_DRAIN_VARIABLE).is_some();
    let replan_every = rules.replan_every.max(SHORTEST_REPLAN_PERIOD);
    let mut usage = StoredUsage::start(service.client.clone(), term.clone(), rules.usage_retention);
    let mut engine = Engine::new(rules);
    engine.observe(Change::SchedulerUp(*is_scheduler_up.borrow_and_update()), Timestamp::now());
    let (mut replies, mut last_call) = (BTreeMap::<u64, oneshot::Sender<_>>::new(), 0);
    // An optional kind that fails does not count: a broken Flux must not make the controller look down.
    let mut news = feed::news(&service.client, Kind::ALL, check, |kind| !kind.is_optional());
    let mut lists = feed::Lists::default();
    let events = Events::start(service.client.clone(), term.clone());
    let (unfenced, _waking) = wake_up::start(service.client.clone(), term.clone());
    let writer = Writer {
        client: service.client.clone(),
        term: term.clone(),
        events: events.sender(),
        metrics: metrics.clone(),
        unfenced,
    };
    let notices = BudgetNotices::start(service.client.clone(), term.clone());
    let queues = Queues::start(service.client.clone(), term.clone());
    let (mut outbox, event_sender) = (Outbox::new(writer), events.sender());
    let mut census = interval(CENSUS_PERIOD);
    census.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut metering = interval(stored_usage::PERIOD);
    metering.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut counted_at, mut doubted_at) = (Instant::now(), None);
    let mut replan = pin!(sleep(replan_every));
    loop {
        let step = engine.step(Timestamp::now(), outbox.room());
        step.events.into_iter().for_each(|event| event_sender.send(event));
        outbox.send(step.writes);
        for (id, answer) in step.answers {
            // The scheduler may have hung up.
            let _ = replies.remove(&id).map(|reply| reply.send(answer));
        }
        for (purpose, key) in step.missed {
            metrics.found_by_replan();
            tracing::warn!(write = purpose.label(), object = %key, "only the periodic replan found this write");
        }
        // What is due stays due while there is no room, and must not make the loop spin.
        let next_time = engine.next_time().filter(|_| outbox.room() > 0);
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
                    queues.update(engine.ledger());
                }
                counted_at = Instant::now();
            }
            _ = metering.tick(), if engine.is_ready() => usage.update(engine.ledger()),
            () = &mut replan => {
                if engine.replan() {
                    metrics.replanned();
                }
                replan.set(sleep(replan_every));
            }
            finished = outbox.next() => {
                let Some((id, outcome)) = finished else { continue };
                if matches!(outcome, Outcome::Unknown { .. }) {
                    doubted_at = Some(Instant::now());
                }
                engine.finish(id, outcome, Timestamp::now());
            }
            Ok(()) = is_scheduler_up.changed() => {
                engine.observe(Change::SchedulerUp(*is_scheduler_up.borrow_and_update()), Timestamp::now());
            }
            Some((call, reply)) = calls.recv() => {
                last_call += 1;
                replies.insert(last_call, reply);
                engine.ask(last_call, call, Timestamp::now());
            }
            Some(batch) = news.next() => {
                for news in batch {
                    if let Some(change) = lists.change(news, engine.ledger()) {
                        usage.notice(&change, engine.ledger());
                        engine.observe(change, Timestamp::now());
                    }
                }
            }
            () = sleep(next_time.map_or(CENSUS_PERIOD, until_next)) => {}
        }
    }
    metrics.forget();
    drop((calls, replies));
    let last = timeout(DRAIN_DEADLINE, outbox.drain()).await;
    if engine.is_ready() && term.deadline().is_some() {
        usage.finish(engine.ledger()).await;
    }
    let is_answered = |outcome: &Outcome| !matches!(outcome, Outcome::Unknown { .. });
    last.is_ok_and(|last| last.iter().all(is_answered))
        && doubted_at.is_none_or(|at| at.elapsed() > WRITE_DEADLINE)
}
