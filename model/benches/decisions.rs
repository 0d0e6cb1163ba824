//! How the engine's time depends on the size of the cluster and of the queue. Parsing and the API server
//! are left out.

#![expect(clippy::disallowed_methods, reason = "a benchmark reads the clock")]
#![expect(clippy::disallowed_types, reason = "the baseline is to be as fast as it can")]

mod common;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use gpuclaim_api::names::{SCHEDULER_NAME, SCHEDULING_GATE};
use gpuclaim_model::Rules;
use gpuclaim_model::extender::{Answer, Call, Question};
use gpuclaim_model::ledger::{Change, Ledger};
use gpuclaim_model::objects::{Claim, Key, Kind, Name, Node, Pod};
use serde_json::{Value, json};

use self::common::cluster::{Cluster, GPU, UNITS_PER_NODE, node_name, object, order};
use self::common::{Row, median, runs};

const SAMPLES: u64 = 200;
const NODES_PER_TENANT: u64 = 10;
const TENANT_LIMIT: u64 = 100_000;

fn main() {
    let mut runs_of = [(); 5].map(|()| Vec::new());
    for run in 0..runs() {
        let ([small, _], [large, naive]) = (decision(500, run), decision(5000, run));
        let ([few, few_writes], [many, many_writes]) =
            (freed_unit(100, run), freed_unit(10_000, run));
        let scattered = (scattered_unit(10_000, run), scattered_unit(100, run));
        let pairs =
            [(large, naive), (large, small), (many, few), (many_writes, few_writes), scattered];
        runs_of.iter_mut().zip(pairs).for_each(|(runs, pair)| runs.push(pair));
    }
    let [naive, size, queue, writes, scattered] = runs_of;
    let print = |measure: &str, unit, beside, runs, target, holds: fn(f64) -> bool| {
        let row = Row { measure: measure.into(), unit, beside, runs };
        row.print(Some((target, holds(row.ratio()))));
    };
    let (decision, freed) = (
        "One decision at 5,000 nodes and 20,000 claims",
        "One unit freed with 10,000 claims waiting",
    );
    print(decision, "µs", "the naive recompute", naive, "0.01× or less", |ratio| ratio <= 0.01);
    print(decision, "µs", "at 500 nodes and 2,000 claims", size, "2× or less", |ratio| {
        ratio <= 2.0
    });
    print(freed, "µs", "with 100 waiting", queue, "2× or less", |ratio| ratio <= 2.0);
    print(freed, "writes", "with 100 waiting", writes, "the same", |ratio| ratio == 1.0);
    print(
        "The same, if repacking is tried in vain",
        "µs",
        "with 100 waiting",
        scattered,
        "2× or less",
        |ratio| ratio <= 2.0,
    );

    let runs = Vec::from_iter((0..runs()).map(|run| (blocked(10_000, run), blocked(100, run))));
    let pairs = |index: usize| runs.iter().map(|(many, few)| (many[index], few[index])).collect();
    for (index, change) in
        ["A freed unit", "A node's label", "An ordinary pod's end"].into_iter().enumerate()
    {
        let measure = format!("{change} at 5,000 nodes, with 10,000 blocked pods");
        print(&measure, "µs", "with 100", pairs(index), "2× or less", |ratio| ratio <= 2.0);
    }
    Row {
        measure: "A whole replan of that cluster".into(),
        unit: "s",
        beside: "with 100",
        runs: pairs(3),
    }
    .print(None);

    let runs = Vec::from_iter((0..self::runs()).map(|run| (filter(5000, run), filter(500, run))));
    let row = Row {
        measure: "A filter call over 5,000 nodes".into(),
        unit: "ms",
        beside: "over 500",
        runs,
    };
    row.print(Some(("under 5 ms", row.median(|value, _| value) < 5.0)));
}

/// All nodes are offered, and about half have room. From the parsed call to its answer, in milliseconds.
fn filter(nodes: u64, seed: u64) -> f64 {
    let dice = &mut Rng::with_seed(seed);
    let mut cluster = cluster(nodes, std::iter::empty(), || vec![1, 1, 2, dice.u64(1..=4)]);
    cluster.engine.observe(Change::SchedulerUp(true), cluster.now);
    let offered = Vec::from_iter((0..nodes).map(|node| Name::shared(&node_name(node))));
    median((0..SAMPLES).map(|index| {
        let key = Key::new(tenant(0), format!("routed-{index}"));
        let pod = cluster.create(pod(&key, json!({GPU: 2}), json!({"schedulerName": SCHEDULER_NAME})));
        let call = Call { pod: key.clone(), uid: pod.meta().uid.clone(), question: Question::Filter(offered.clone()) };
        cluster.settle(Some(Change::Applied(pod)), |turn| turn());
        let mut answers = Vec::new();
        let time = microseconds(|| {
            cluster.engine.ask(index, call, cluster.now);
            answers = cluster.engine.step(cluster.now, usize::MAX).answers;
        });
        assert!(matches!(&answers[..], [(_, Answer::Filtered { fitting, refused })] if !fitting.is_empty() && !refused.is_empty()));
        let change = cluster.remove(Kind::Pod, &key);
        cluster.settle(Some(change), |turn| turn());
        time / 1e3
    }))
}

fn tenant(index: u64) -> String {
    format!("tenant-t{index}")
}

/// Each node has idle claims of the sizes that `sizes` gives, and each tenant a budget.
fn cluster(
    nodes: u64,
    waiters: impl Iterator<Item = u64>,
    mut sizes: impl FnMut() -> Vec<u64>,
) -> Cluster {
    let tenants = nodes / NODES_PER_TENANT;
    let mut objects = Vec::<(Kind, Key, Value)>::new();
    for name in (0..tenants).map(tenant) {
        let quotas =
            json!({"values": {"resourceQuotas": {"gpu.cozystack.io/total": TENANT_LIMIT}}});
        objects.push(object(Kind::Tenant, &Key::new("tenant-root", &name), quotas));
        objects.push(object(Kind::Namespace, &Key::cluster(name), json!({})));
    }
    for node in 0..nodes {
        for (slot, count) in sizes().into_iter().enumerate() {
            let (kind, key, mut claim) = order(&held_key(node, slot), count);
            claim["status"] = json!({"phase": "Bound", "nodeName": node_name(node), "heldCount": count, "lastUse": {}});
            objects.push((kind, key, claim));
        }
    }
    let waiters = (0..).zip(waiters);
    objects
        .extend(waiters.map(|(index, count)| {
            order(&Key::new(tenant(0), format!("waiter-{index:05}")), count)
        }));
    let mut cluster = Cluster::new(Rules::default(), nodes, objects);
    // Long enough for all waiters to starve.
    for _ in 0..2 {
        cluster.settle(None, |turn| turn());
        cluster.now += Duration::from_hours(1);
    }
    cluster
}

fn held_key(node: u64, slot: usize) -> Key {
    Key::new(tenant(node / NODES_PER_TENANT), format!("held-{node}-{slot}"))
}

/// The engine's turns after a change, in microseconds each, and the number of its writes.
fn timed(cluster: &mut Cluster, change: Change) -> (Vec<f64>, usize) {
    let mut turns = Vec::new();
    let writes = cluster.settle(Some(change), |turn| turns.push(microseconds(turn)));
    (turns, writes.len())
}

fn microseconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64() * 1e6
}

/// From seeing an order to having booked it and made its write, and the same choice without a ledger.
fn decision(nodes: u64, seed: u64) -> [f64; 2] {
    let dice = &mut Rng::with_seed(seed);
    let mut cluster =
        cluster(nodes, std::iter::empty(), || vec![1, 1, dice.u64(1..=2), dice.u64(1..=3)]);
    cluster.settle(None, |turn| turn());
    let orders = Vec::from_iter((0..SAMPLES).map(|index| {
        (
            Key::new(tenant(dice.u64(..nodes / NODES_PER_TENANT)), format!("order-{index}")),
            dice.u64(1..=4),
        )
    }));
    // Apart, since each would empty the processor's caches for the other.
    let (mut engine_times, mut naive_times, mut chosen) = (Vec::new(), Vec::new(), Vec::new());
    for (key, count) in &orders {
        let change = Change::Applied(cluster.create(order(key, *count)));
        engine_times.push(timed(&mut cluster, change).0[0]);
        chosen.push(cluster.engine.ledger().get::<Claim>(key).and_then(Claim::home).cloned());
    }
    for ((key, count), expected) in orders.iter().zip(chosen).rev() {
        let change = cluster.remove(Kind::Claim, key);
        cluster.settle(Some(change), |turn| turn());
        let ledger = cluster.engine.ledger();
        naive_times
            .push(microseconds(|| assert_eq!(recompute(ledger, key, *count), expected.as_ref())));
        assert!(expected.is_some(), "{key} was not bound");
    }
    [median(engine_times), median(naive_times)]
}

/// One pass over all claims and one over all nodes, which are parsed already.
fn recompute<'a>(objects: &'a Ledger, order: &Key, count: u64) -> Option<&'a Name> {
    let (mut held, mut used) = (HashMap::<&Name, u64>::new(), HashMap::<&Name, u64>::new());
    for claim in objects.all::<Claim>().filter(|claim| claim.is_charged()) {
        *used.entry(claim.meta.namespace()).or_default() += claim.status.held;
        claim
            .home()
            .into_iter()
            .for_each(|node| *held.entry(node).or_default() += claim.status.held);
    }
    let open = objects.all::<Node>().filter(|node| node.down_since.is_none() && !node.is_cordoned);
    let free = open.map(|node| {
        let name = node.meta.name();
        (node.allocatable.get(GPU) - held.get(name).unwrap_or(&0), name)
    });
    let best = free.filter(|(free, _)| *free >= count).min().map(|(_, name)| name);
    best.filter(|_| used.get(&order.namespace).unwrap_or(&0) + count <= TENANT_LIMIT)
}

/// From seeing a claim's deletion on a full cluster to rest, and the writes on the way.
fn freed_unit(waiting: usize, seed: u64) -> [f64; 2] {
    let dice = &mut Rng::with_seed(seed);
    let sizes = std::iter::repeat_with(|| 1 << dice.u8(..4)).take(waiting);
    let mut cluster = cluster(500, sizes, || vec![1; UNITS_PER_NODE as usize]);
    let (mut times, mut writes) = (Vec::new(), Vec::new());
    for node in 0..SAMPLES {
        // The queue keeps its length.
        let next = cluster.create(order(&Key::new(tenant(0), format!("waiter-next-{node:03}")), 1));
        cluster.settle(Some(Change::Applied(next)), |turn| turn());
        let change = cluster.remove(Kind::Claim, &held_key(node, 0));
        let (turns, written) = timed(&mut cluster, change);
        assert!(written > 0, "nobody got the unit");
        times.push(turns.iter().sum());
        writes.push(written as f64);
    }
    [median(times), median(writes)]
}

/// Every waiter needs a whole node, and every node has an idle claim that fits nowhere else.
fn scattered_unit(waiting: usize, seed: u64) -> f64 {
    let mut cluster = cluster(500, std::iter::repeat_n(UNITS_PER_NODE, waiting), || vec![1, 5]);
    let mut nodes = Vec::from_iter(0..500);
    Rng::with_seed(seed).shuffle(&mut nodes);
    median(nodes.into_iter().take(SAMPLES as usize).map(|node| {
        let change = cluster.remove(Kind::Claim, &held_key(node, 0));
        timed(&mut cluster, change).0.iter().sum()
    }))
}

fn pod(key: &Key, requests: Value, mut spec: Value) -> (Kind, Key, Value) {
    spec["containers"] = json!([{"resources": {"limits": requests}}]);
    object(Kind::Pod, key, spec)
}

/// Every node has free units. Half of the gated pods select no node, and half need more memory than any has
/// left. No two ask for the same. Returns the mean time of three changes, and the seconds of a replan.
fn blocked(waiting: u64, seed: u64) -> [f64; 4] {
    const NODES: u64 = 5000;
    let mut cluster = cluster(NODES, std::iter::empty(), || vec![1, 1, 2, 2]);
    let ordinary =
        |node: u64, size: &str| Key::new(tenant(0), format!("{size}-{node}").to_lowercase());
    let running = (0..NODES).flat_map(|node| {
        ["700Gi", "1Gi"].map(|size| {
            pod(
                &ordinary(node, size),
                json!({"memory": size}),
                json!({"nodeName": node_name(node)}),
            )
        })
    });
    let gated = (0..waiting).map(|index| {
        let (mut requests, mut spec) =
            (json!({GPU: 1}), json!({"schedulingGates": [{"name": SCHEDULING_GATE}]}));
        match index % 2 {
            0 => spec["nodeSelector"] = json!({"pool": format!("typo-{index}")}),
            _ => requests["memory"] = json!(format!("{}Mi", 400_000 + index)),
        }
        pod(&Key::new(tenant(1), format!("waiter-{index:05}")), requests, spec)
    });
    for pod in running.chain(gated) {
        let change = Change::Applied(cluster.create(pod));
        cluster.engine.observe(change, cluster.now);
    }
    for _ in 0..2 {
        cluster.settle(None, |turn| turn());
        cluster.now += Duration::from_hours(1);
    }
    let waits = |reason: &str| {
        let pods = cluster.engine.ledger().all::<Pod>();
        pods.filter(|pod| pod.claims_ready.as_ref().is_some_and(|it| it.reason == reason)).count()
            as u64
    };
    assert_eq!([waits("NodeAffinity"), waits("NodeResources")], [waiting / 2; 2]);

    // The first node is always among them, since searches begin there.
    let mut nodes = Vec::from_iter(0..NODES);
    Rng::with_seed(seed).shuffle(&mut nodes[1..]);
    let mut mean = |change: &dyn Fn(&mut Cluster, u64) -> Change| {
        let times = nodes[..SAMPLES as usize].iter().map(|node| {
            let change = change(&mut cluster, *node);
            timed(&mut cluster, change).0.iter().sum::<f64>()
        });
        times.sum::<f64>() / SAMPLES as f64
    };
    let freed = mean(&|cluster, node| cluster.remove(Kind::Claim, &held_key(node, 0)));
    let labelled = mean(&|cluster, node| {
        let label = json!({"metadata": {"labels": {"pool": "new"}}});
        Change::Applied(cluster.change(Kind::Node, &Key::cluster(node_name(node)), &label))
    });
    let ended = mean(&|cluster, node| cluster.remove(Kind::Pod, &ordinary(node, "1Gi")));
    let replan = microseconds(|| {
        cluster.engine.replan();
        assert!(cluster.engine.step_to_rest(cluster.now).is_empty(), "a wake-up was missed");
    });
    [freed, labelled, ended, replan / 1e6]
}
