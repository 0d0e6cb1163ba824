//! How the time to place an all-or-nothing order depends on its size. Parsing and the API server are left out.

#![expect(clippy::disallowed_methods, reason = "a benchmark reads the clock")]

mod common;

use std::time::Instant;

use fastrand::Rng;
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Key, Kind};
use gpuclaim_model::{Action, Purpose, Rules};
use serde_json::{Value, json};

use self::common::cluster::{Cluster, UNITS_PER_NODE, node_name, object};
use self::common::{Row, median, runs};

const NODES: u64 = 5000;
const NODES_PER_ZONE: u64 = 1667;
const SAMPLES: usize = 21;
const MEMBERS: usize = 64;

fn main() {
    let keys = [
        ("with no topology key", json!({})),
        ("in one zone", json!({"sameTopologyKey": "zone"})),
        ("spread over nodes", json!({"spreadTopologyKey": "kubernetes.io/hostname"})),
        (
            "in one zone, spread over nodes",
            json!({"sameTopologyKey": "zone", "spreadTopologyKey": "kubernetes.io/hostname"}),
        ),
    ];
    let mut clusters = Vec::from_iter((0..runs()).map(half_full));
    for (title, keys) in keys {
        let times = |cluster: &mut Cluster| {
            (placing(cluster, 10 * MEMBERS, &keys), placing(cluster, MEMBERS, &keys))
        };
        let runs: Vec<_> = clusters.iter_mut().map(times).collect();
        let small = runs.iter().map(|(_, small)| (*small, 5.0)).collect();
        let row = Row {
            measure: format!("64 members placed among 5,000 nodes, {title}"),
            unit: "ms",
            beside: "allowed",
            runs: small,
        };
        row.print(Some(("under 5 ms", row.ratio() < 1.0)));
        let row = Row { measure: "640 members".into(), unit: "ms", beside: "for 64", runs };
        row.print(Some(("15× or less", row.ratio() <= 15.0)));
    }
}

/// Each node has one claim of a random size, and room for one or two members on every other node.
fn half_full(seed: u64) -> Cluster {
    let (mut rng, namespace) =
        (Rng::with_seed(seed), object(Kind::Namespace, &Key::cluster("team"), json!({})));
    let held = (0..NODES).map(|index| {
        let count = rng.u64(1..=UNITS_PER_NODE);
        let (kind, key, mut claim) =
            common::cluster::order(&Key::new("team", format!("held-{index}")), count);
        claim["status"] =
            json!({"phase": "Bound", "nodeName": node_name(index), "heldCount": count});
        (kind, key, claim)
    });
    let mut cluster = Cluster::new(Rules::default(), NODES, held.chain([namespace]));
    for index in 0..NODES {
        let labels = json!({"zone": (index / NODES_PER_ZONE).to_string(), "kubernetes.io/hostname": node_name(index)});
        let node = cluster.change(
            Kind::Node,
            &Key::cluster(node_name(index)),
            &json!({"metadata": {"labels": labels}}),
        );
        cluster.engine.observe(Change::Applied(node), cluster.now);
    }
    cluster.settle(None, |turn| turn());
    cluster
}

/// The median in ms, from seeing a new set to having chosen and charged a node for each member and made the first writes.
fn placing(cluster: &mut Cluster, members: usize, keys: &Value) -> f64 {
    let sample = |_| {
        let (key, mut spec) = (Key::new("team", "set"), keys.clone());
        (spec["replicas"], spec["template"]) =
            (json!(members), json!({"className": "gpu", "count": 4}));
        let set = cluster.create(object(Kind::ClaimSet, &key, spec));
        let (free, now) = (free_units(cluster), cluster.now);

        let started = Instant::now();
        cluster.engine.observe(Change::Applied(set), now);
        let writes = cluster.engine.step(now, 1).writes;
        let time = started.elapsed();

        assert!(
            matches!(writes[0].action, Action::Create(_))
                && writes[0].purpose == Purpose::CreateMember
        );
        assert_eq!(free - free_units(cluster), 4 * members as u64, "not all members were placed");
        let gone = cluster.remove(Kind::ClaimSet, &key);
        cluster.engine.observe(gone, now);
        let rest = cluster.engine.step_to_rest(now);
        writes
            .iter()
            .chain(&rest)
            .for_each(|it| cluster.engine.finish(it.id, gpuclaim_model::Outcome::Withheld, now));
        // Past the pause that follows a write which was not stored.
        cluster.now += std::time::Duration::from_mins(2);
        cluster.settle(None, |turn| turn());
        time.as_secs_f64() * 1e3
    };
    median((0..SAMPLES).map(sample))
}

fn free_units(cluster: &Cluster) -> u64 {
    cluster.engine.ledger().class_nodes(&"gpu".into()).map_or(0, |nodes| nodes.free())
}
