//! The month with a queue of borrowers that never runs dry, where all claims lend and where none does.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use gpuclaim_api::names::{BORROW_ANNOTATION, NODE_ANNOTATION};
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Key, Kind};
use gpuclaim_model::{Action, Purpose, Rules};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Act, MONTH, Month, Outcome, Row, Seen, UNITS, for_each_seed, hours, pod, runs};

const LOAD: f64 = 0.9;
const WAITING: usize = 20;
const MEAN_JOB_HOURS: f64 = 4.0;
/// The default, which each borrower takes in full. A start itself takes no time here.
const GRACE_SECONDS: f64 = 30.0;

struct Run {
    since: Timestamp,
    count: u64,
    was_stopped: bool,
}

/// The amounts of work are in unit-seconds within the month.
#[derive(Default)]
struct Tally {
    of_owners: f64,
    of_borrowers: f64,
    /// Of borrowers that were stopped. They save nothing.
    lost: f64,
    longest_wait: f64,
    borrowers: u64,
    waiting_owners: BTreeMap<Key, Timestamp>,
    running: BTreeMap<Key, Run>,
}

/// A replay takes minutes, so there is one seed for each run.
pub fn measure() {
    let all = for_each_seed(0..2 * runs(), |it| {
        play(if it < runs() { "Lend" } else { "Keep" }, it % runs())
    });
    let (lent, kept) = all.split_at(all.len() / 2);
    let row = |what: &str, unit, of: fn(&(Tally, Outcome)) -> f64| Row {
        measure: format!("A month with borrowers: {what}"),
        unit,
        beside: "if no claim lends",
        runs: lent.iter().map(of).zip(kept.iter().map(of)).collect(),
    };
    let used = row("units in use", "%", |(it, _)| share(it.of_owners + it.of_borrowers));
    used.print(Some(("30 points more", used.median(|lent, kept| lent - kept) >= 30.0)));
    row("units in use, less lost work", "%", |(it, _)| {
        share(it.of_owners + it.of_borrowers - it.lost)
    })
    .print(None);
    row("borrowers' work that is lost", "%", |(it, _)| 100.0 * it.lost / it.of_borrowers)
        .print(None);
    let wait = row("an owner's longest wait", "s", |(it, _)| it.longest_wait);
    wait.print(Some((
        "the grace, in every seed",
        wait.runs.iter().all(|run| run.0 <= GRACE_SECONDS),
    )));
    row("8-unit orders' wait, p95", "h", |(_, it)| it.whole_wait).print(None);
    row("smaller orders' wait, p95", "h", |(_, it)| it.smaller_wait).print(None);
}

fn share(unit_seconds: f64) -> f64 {
    100.0 * unit_seconds / (UNITS * MONTH.as_secs_f64())
}

/// Every third asks for two units. All queue behind the orders.
pub fn borrower(key: &Key) -> (Kind, Key, Value) {
    let mut pod = pod(key, size(key), json!({BORROW_ANNOTATION: "true"}));
    pod.2["spec"]["priority"] = json!(-1);
    pod
}

fn size(borrower: &Key) -> u64 {
    1 + u64::from(number(borrower).is_some_and(|it| it % 3 == 0))
}

fn number(borrower: &Key) -> Option<u64> {
    borrower.name.strip_prefix("job-")?.parse().ok()
}

fn play(when_idle: &str, seed: u64) -> (Tally, Outcome) {
    let (mut month, mut tally) = (Month::new(Rules::default(), LOAD, seed), Tally::default());
    let class = month.cluster.change(
        Kind::Class,
        &Key::cluster("gpu"),
        &json!({"spec": {"defaultWhenIdle": when_idle}}),
    );
    month.cluster.settle(Some(Change::Applied(class)), |turn| turn());
    (0..WAITING).for_each(|_| tally.queue_borrower(&mut month));
    let (span, dice) = (month.span, &mut Rng::with_seed(!seed));
    let outcome = month.play(|month, seen| tally.see(month, &seen, dice));
    let unfinished =
        Vec::from_iter(tally.running.keys().chain(tally.waiting_owners.keys()).cloned());
    unfinished.iter().for_each(|key| tally.end(key, span.1, span.0));
    (tally, outcome)
}

impl Tally {
    fn queue_borrower(&mut self, month: &mut Month) {
        self.borrowers += 1;
        month.agenda.insert((
            month.cluster.now,
            Key::new("team", format!("job-{:07}", self.borrowers)),
            Act::Borrow,
        ));
    }

    fn see(&mut self, month: &mut Month, seen: &Seen<'_>, dice: &mut Rng) {
        let now = month.cluster.now;
        match *seen {
            Seen::Act(key, Act::Start) => _ = self.waiting_owners.insert(key.clone(), now),
            Seen::Act(key, Act::Stop) => self.end(key, now, month.span.0),
            Seen::Act(..) => {}
            Seen::Write(write)
                if let (Purpose::Ungate, Action::Patch(pin)) = (write.purpose, &write.action) =>
            {
                let key = &write.key;
                self.end_wait(key, now);
                let node = &pin["metadata"]["annotations"][NODE_ANNOTATION];
                let bound = month.cluster.change(
                    Kind::Pod,
                    key,
                    &json!({"spec": {"nodeName": node}, "status": {"phase": "Running"}}),
                );
                month.cluster.engine.observe(Change::Applied(bound), now);
                let count = month.orders.get(key).map_or_else(|| size(key), |order| order.count);
                self.running.insert(key.clone(), Run { since: now, count, was_stopped: false });
                if number(key).is_some() {
                    month.agenda.insert((
                        now + hours(dice, MEAN_JOB_HOURS),
                        key.clone(),
                        Act::Stop,
                    ));
                    self.queue_borrower(month);
                }
            }
            Seen::Write(write) => {
                if let Action::Stop { grace: Some(grace), .. } = write.action {
                    month.agenda.insert((
                        now + Duration::from_secs(grace),
                        write.key.clone(),
                        Act::Stop,
                    ));
                    self.running.get_mut(&write.key).expect("a pod that runs").was_stopped = true;
                }
            }
        }
    }

    fn end_wait(&mut self, key: &Key, now: Timestamp) {
        let wait =
            self.waiting_owners.remove(key).map(|since| now.duration_since(since).as_secs_f64());
        self.longest_wait = self.longest_wait.max(wait.unwrap_or(0.0));
    }

    fn end(&mut self, key: &Key, now: Timestamp, month_began: Timestamp) {
        self.end_wait(key, now);
        let Some(run) = self.running.remove(key) else { return };
        let work = run.count as f64
            * now.duration_since(run.since.max(month_began)).as_secs_f64().max(0.0);
        *(if number(key).is_some() { &mut self.of_borrowers } else { &mut self.of_owners }) += work;
        self.lost += if run.was_stopped { work } else { 0.0 };
    }
}
