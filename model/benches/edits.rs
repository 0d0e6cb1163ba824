//! How the engine's time for an edit to one class or budget depends on how many others there are.
//!
//! Each tenant has a GPUBudget, and 40 claims on ten nodes. The first tenant's are of a class of their own.

#![expect(clippy::disallowed_methods, reason = "a benchmark reads the clock")]
#![expect(dead_code, reason = "it places no order")]

mod common;

use std::time::{Duration, Instant};

use gpuclaim_model::Rules;
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Key, Kind};
use serde_json::{Value, json};

use self::common::cluster::{Cluster, GPU, node_name, object};
use self::common::{Row, median, runs};

const NODES_PER_TENANT: u64 = 10;
const CLAIMS_PER_NODE: u64 = 4;
const SAMPLES: u64 = 21;

/// What is measured, the object, and its n-th new spec.
type Edit = (&'static str, Kind, &'static str, fn(u64) -> Value);

const EDITS: [Edit; 5] = [
    ("a budget's limit", Kind::Budget, "team-1", |n| json!({"limits": {"total": 100 + n}})),
    (
        "a budget's selector",
        Kind::Budget,
        "team-1",
        |n| json!({"namespaceSelector": {"matchLabels": {"team": format!("team-{}", 2 - n % 2)}}}),
    ),
    ("the maxCount of a class of 40 claims", Kind::Class, "rare", |n| json!({"maxCount": 4 + n})),
    (
        "the nodeSelector of that class",
        Kind::Class,
        "rare",
        |n| json!({"nodeSelector": {"rack": n.is_multiple_of(2).then_some("first")}}),
    ),
    (
        "the maxCount of the class of all other claims",
        Kind::Class,
        "gpu",
        |n| json!({"maxCount": 4 + n}),
    ),
];

fn main() {
    let runs = Vec::from_iter((0..runs()).map(|_| (times(500), times(50))));
    for (index, (what, ..)) in EDITS.iter().enumerate() {
        let row = Row {
            measure: format!("An edit to {what}, with 500 budgets and 20,000 claims"),
            unit: "ms",
            beside: "with a tenth of both",
            runs: runs.iter().map(|(full, tenth)| (full[index], tenth[index])).collect(),
        };
        row.print(Some(("2× or less", row.ratio() <= 2.0)));
    }
}

/// For each edit, the milliseconds from seeing it to rest.
fn times(tenants: u64) -> [f64; EDITS.len()] {
    let mut cluster = cluster(tenants);
    EDITS.map(|(_, kind, name, spec)| {
        median((0..SAMPLES).map(|n| {
            // A status is written once a second at most, and that write belongs to its edit.
            cluster.now += Duration::from_secs(2);
            cluster.settle(None, |turn| turn());
            cluster.now += Duration::from_secs(2);
            let edited = cluster.change(kind, &Key::cluster(name), &json!({"spec": spec(n)}));
            let mut spent = Duration::ZERO;
            cluster.settle(Some(Change::Applied(edited)), |turn| {
                let started = Instant::now();
                turn();
                spent += started.elapsed();
            });
            spent.as_secs_f64() * 1e3
        }))
    })
}

fn cluster(tenants: u64) -> Cluster {
    const RARE: &str = "nvidia.com/rare";
    let source = json!({"devicePlugin": {"resourceName": RARE}});
    let mut objects = vec![object(
        Kind::Class,
        &Key::cluster("rare"),
        json!({"mode": "passthrough", "source": source}),
    )];
    for tenant in 0..tenants {
        let name = Key::cluster(format!("team-{tenant}"));
        let labels = json!({"team": name.name});
        let (kind, key, mut namespace) = object(Kind::Namespace, &name, json!({}));
        namespace["metadata"]["labels"] = labels.clone();
        let terms = json!({"namespaceSelector": {"matchLabels": labels}, "limits": {"total": 99}});
        objects.extend([(kind, key, namespace), object(Kind::Budget, &name, terms)]);
        for index in 0..NODES_PER_TENANT * CLAIMS_PER_NODE {
            let node = node_name(tenant * NODES_PER_TENANT + index / CLAIMS_PER_NODE);
            let spec = json!({"className": if tenant == 0 { "rare" } else { "gpu" }});
            let (kind, key, mut claim) =
                object(Kind::Claim, &Key::new(name.name.clone(), format!("held-{index}")), spec);
            claim["status"] =
                json!({"phase": "Bound", "nodeName": node, "heldCount": 1, "lastUse": {}});
            objects.push((kind, key, claim));
        }
    }
    let mut cluster = Cluster::new(Rules::default(), tenants * NODES_PER_TENANT, objects);
    for node in 0..NODES_PER_TENANT {
        let patch = json!({"metadata": {"labels": {"rack": "first"}}, "status": {"allocatable": {GPU: null, RARE: 8}}});
        let changed = cluster.change(Kind::Node, &Key::cluster(node_name(node)), &patch);
        cluster.engine.observe(Change::Applied(changed), cluster.now);
    }
    cluster.settle(None, |turn| turn());
    cluster
}
