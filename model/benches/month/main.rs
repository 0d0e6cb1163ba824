//! A month of orders on 100 nodes, through the real engine, with repacking and earmarks on and off.
//!
//! A seed fixes when each order comes, how long it is kept once bound, and when it is in use, so every
//! variant serves the same demand.

#[path = "../common/mod.rs"]
mod common;
mod lending;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use gpuclaim_api::names::{CLAIMS_ANNOTATION, SCHEDULING_GATE};
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Key, Kind};
use gpuclaim_model::{Purpose, Rules, Write};
use jiff::Timestamp;
use serde_json::{Value, json};

use self::common::cluster::{Cluster, GPU, UNITS_PER_NODE, object, order};
use self::common::{Row, quantile, runs};

const NODES: u64 = 100;
const UNITS: f64 = (NODES * UNITS_PER_NODE) as f64;
/// Of twenty orders.
const SIZES: [u64; 20] = [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 4, 4, 4, 8, 8];
/// What the orders would hold if none had to wait, as a share of all units.
const LOADS: [f64; 3] = [0.85, 0.9, 1.0];
/// A replay always ends the same way, so these stand in for repeated runs.
const SEEDS: Range<u64> = 0..7;
const MEAN_KEPT_HOURS: f64 = 48.0;
/// A bound claim is in use and idle by turns.
const MEAN_SPELL_HOURS: f64 = 12.0;
/// The cluster begins empty, and is not measured until it has filled.
const WARM_UP: Duration = Duration::from_hours(7 * 24);
const MONTH: Duration = Duration::from_hours(30 * 24);

struct Outcome {
    /// Of all units, on average, in percent.
    held: f64,
    /// The 95th percentile in hours, of orders for a whole node.
    whole_wait: f64,
    smaller_wait: f64,
}

fn main() {
    if std::env::args().any(|arg| arg == "--lending") {
        return lending::measure();
    }
    for load in LOADS {
        let neither = replay(load, false, false);
        let row =
            |variant: &str, what: &str, unit, outcomes: &[Outcome], of: fn(&Outcome) -> f64| Row {
                measure: format!("A month at {:.0}% demand, {variant}: {what}", load * 100.0),
                unit,
                beside: "with neither",
                runs: outcomes.iter().map(of).zip(neither.iter().map(of)).collect(),
            };
        let wait = |variant, outcomes: &[Outcome]| {
            row(variant, "8-unit wait, p95", "h", outcomes, |it| it.whole_wait)
        };
        let (both, name) = (replay(load, true, true), "repacking and earmarks");
        let (whole, held) = (wait(name, &both), row(name, "units held", "%", &both, |it| it.held));
        whole.print(None);
        held.print(Some(("2 points less at most", held.median(|on, off| off - on) <= 2.0)));
        row(name, "smaller orders' wait, p95", "h", &both, |it| it.smaller_wait).print(None);
        if load == LOADS[1] {
            wait("repacking alone", &replay(load, true, false)).print(None);
            wait("earmarks alone", &replay(load, false, true)).print(None);
        }
        let pooled = SEEDS.map(|seed| Month::new(Rules::default(), load, seed).pool());
        wait("one pool, strictly in turn", &Vec::from_iter(pooled)).print(None);
    }
}

/// One outcome for each seed.
fn replay(load: f64, repacks: bool, earmarks: bool) -> Vec<Outcome> {
    let starvation_after = if earmarks { Rules::default().starvation_after } else { Duration::MAX };
    let rules = &Rules { repacks, starvation_after, ..Rules::default() };
    for_each_seed(SEEDS, |seed| Month::new(rules.clone(), load, seed).play(|_, _| {}))
}

fn for_each_seed<T: Send>(seeds: Range<u64>, play: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let play = &play;
    std::thread::scope(|scope| {
        let threads = seeds.map(|seed| scope.spawn(move || play(seed)));
        Vec::from_iter(threads).into_iter().map(|thread| thread.join().expect("it ends")).collect()
    })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Act {
    Order,
    Start,
    Stop,
    Delete,

    /// A borrower's pod comes.
    Borrow,
}

enum Seen<'a> {
    Act(&'a Key, Act),
    Write(&'a Write),
}

struct Order {
    count: u64,
    came: Timestamp,
    bound: Option<Timestamp>,
    kept: Duration,
    spells: Rng,
}

struct Month {
    cluster: Cluster,
    /// What is measured.
    span: (Timestamp, Timestamp),
    orders: BTreeMap<Key, Order>,
    agenda: BTreeSet<(Timestamp, Key, Act)>,
}

/// Exponentially distributed, in whole seconds and at least one.
fn hours(dice: &mut Rng, mean: f64) -> Duration {
    Duration::from_secs((-(1.0 - dice.f64()).ln() * mean * 3600.0) as u64 + 1)
}

fn pod(key: &Key, count: u64, annotations: Value) -> (Kind, Key, Value) {
    let container = json!({"name": "main", "resources": {"limits": {GPU: count}}});
    let spec = json!({"containers": [container], "schedulingGates": [{"name": SCHEDULING_GATE}]});
    let mut pod = object(Kind::Pod, key, spec);
    pod.2["metadata"]["annotations"] = annotations;
    pod
}

impl Month {
    fn new(rules: Rules, load: f64, seed: u64) -> Self {
        let cluster =
            Cluster::new(rules, NODES, [object(Kind::Namespace, &Key::cluster("team"), json!({}))]);
        let (mut came, dice) = (cluster.now, &mut Rng::with_seed(seed));
        let span = (came + WARM_UP, came + WARM_UP + MONTH);
        let mean_size = SIZES.iter().sum::<u64>() as f64 / SIZES.len() as f64;
        let mut month = Self { cluster, span, orders: BTreeMap::new(), agenda: BTreeSet::new() };
        while came < span.1 {
            let key = Key::new("team", format!("order-{:05}", month.orders.len()));
            let (count, kept) = (SIZES[dice.usize(..SIZES.len())], hours(dice, MEAN_KEPT_HOURS));
            month.agenda.insert((came, key.clone(), Act::Order));
            month.orders.insert(key, Order { count, came, bound: None, kept, spells: dice.fork() });
            came += hours(dice, mean_size * MEAN_KEPT_HOURS / (load * UNITS));
        }
        month
    }

    /// `watch` sees each act on a pod and each write, and may add to the agenda.
    fn play(mut self, mut watch: impl FnMut(&mut Self, Seen<'_>)) -> Outcome {
        while let Some((time, key, act)) =
            self.agenda.first().cloned().filter(|next| next.0 < self.span.1)
        {
            let timer = self.cluster.engine.next_time().filter(|timer| *timer < time);
            self.cluster.now = timer.unwrap_or(time).max(self.cluster.now);
            let change = timer.is_none().then(|| {
                self.agenda.pop_first();
                watch(&mut self, Seen::Act(&key, act));
                self.act(&key, act)
            });
            for write in self.cluster.settle(change, |turn| turn()) {
                if write.purpose == Purpose::Bind && self.orders.contains_key(&write.key) {
                    self.note_bound(&write);
                }
                watch(&mut self, Seen::Write(&write));
            }
        }
        self.outcome()
    }

    /// With no engine and no nodes: the wait that remains if nothing is scattered and nobody is overtaken.
    fn pool(mut self) -> Outcome {
        let (mut free, mut now) = (NODES * UNITS_PER_NODE, self.cluster.now);
        let mut endings = BTreeSet::new();
        for (key, order) in &mut self.orders {
            now = now.max(order.came);
            while free < order.count {
                let (end, _, count) = endings.pop_first().expect("a holder of the rest");
                (now, free) = (now.max(end), free + count);
            }
            (order.bound, free) = (Some(now), free - order.count);
            endings.insert((now + order.kept, key, order.count));
        }
        self.outcome()
    }

    fn act(&mut self, key: &Key, act: Act) -> Change {
        match act {
            Act::Order => Change::Applied(self.cluster.create(order(key, self.orders[key].count))),
            Act::Start => Change::Applied(self.cluster.create(pod(
                key,
                self.orders[key].count,
                json!({CLAIMS_ANNOTATION: key.name}),
            ))),
            Act::Borrow => Change::Applied(self.cluster.create(lending::borrower(key))),

            Act::Stop => self.cluster.remove(Kind::Pod, key),
            Act::Delete => self.cluster.remove(Kind::Claim, key),
        }
    }

    fn note_bound(&mut self, write: &Write) {
        let (order, mut time) =
            (self.orders.get_mut(&write.key).expect("a known order"), self.cluster.now);
        let end = time + order.kept;
        order.bound = Some(time);
        while time < end {
            self.agenda.insert((time, write.key.clone(), Act::Start));
            time = end.min(time + hours(&mut order.spells, MEAN_SPELL_HOURS));
            self.agenda.insert((time, write.key.clone(), Act::Stop));
            time += hours(&mut order.spells, MEAN_SPELL_HOURS);
        }
        self.agenda.insert((end, write.key.clone(), Act::Delete));
    }

    /// An order that still waits at the end counts with its wait so far.
    fn outcome(&self) -> Outcome {
        let (from, to) = self.span;
        let between = |start: Timestamp, end: Timestamp| {
            end.duration_since(start).as_secs_f64().max(0.0) / 3600.0
        };
        let held = self.orders.values().filter_map(|order| {
            Some(
                order.count as f64
                    * between(order.bound?.max(from), to.min(order.bound? + order.kept)),
            )
        });
        let wait = |is_whole: bool| {
            let orders = self
                .orders
                .values()
                .filter(|it| it.came >= from && (it.count == UNITS_PER_NODE) == is_whole);
            quantile(
                orders.map(|order| between(order.came, to.min(order.bound.unwrap_or(to)))),
                0.95,
            )
        };
        Outcome {
            held: 100.0 * held.sum::<f64>() / (UNITS * between(from, to)),
            whole_wait: wait(true),
            smaller_wait: wait(false),
        }
    }
}
