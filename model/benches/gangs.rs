//! Microsoft's trace of training jobs through the real engine, with earmarks on and off. `--traces FOLDER` has it.
//!
//! A job uses its units for as long as it holds them, so no claim is ever idle and repacking can move none. The
//! replay has no pods, and switches repacking off to the same effect.

#![expect(dead_code, reason = "it changes no object")]

mod common;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use gpuclaim_model::Rules;
use gpuclaim_model::ledger::Change;
use gpuclaim_model::objects::{Claim, Key, Kind};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use self::common::cluster::{Cluster, UNITS_PER_NODE, object, order};
use self::common::{Row, quantile};

const FILE: &str = "itp/cluster04.csv";
const LOAD: f64 = 0.9;

/// Times are seconds.
#[derive(Deserialize)]
struct Job {
    submission_time: u64,
    duration: u64,
    num_gpu: u64,
}

impl Job {
    /// One that is larger than a node takes whole nodes, all or none.
    fn members(&self) -> Option<u64> {
        (self.num_gpu > UNITS_PER_NODE).then(|| self.num_gpu.div_ceil(UNITS_PER_NODE))
    }

    fn units(&self) -> u64 {
        self.members().map_or(self.num_gpu, |members| members * UNITS_PER_NODE)
    }

    fn claims(&self, index: usize) -> Vec<Key> {
        let member = |number| Key::new("team", format!("{}-{number}", key(index).name));
        self.members().map_or_else(|| vec![key(index)], |count| (0..count).map(member).collect())
    }
}

fn key(index: usize) -> Key {
    Key::new("team", format!("job{index:05}"))
}

fn main() {
    let folder = std::env::args()
        .skip_while(|arg| arg != "--traces")
        .nth(1)
        .expect("--traces names a folder");
    let mut file = csv::Reader::from_path(Path::new(&folder).join(FILE))
        .unwrap_or_else(|error| panic!("cannot read {FILE} in {folder}: {error}"));
    let jobs: Vec<Job> = file.deserialize().collect::<Result<_, _>>().expect("each line is a job");
    let span = jobs.iter().map(|job| job.submission_time).max().expect("there are jobs");
    let asked: u64 = jobs.iter().map(|job| job.units() * job.duration).sum();
    let nodes = (asked as f64 / (LOAD * (span * UNITS_PER_NODE) as f64)).round() as u64;
    let [on, off] = std::thread::scope(|scope| {
        let jobs = &jobs;
        let threads = [Rules::default().starvation_after, Duration::MAX].map(|starvation_after| {
            scope.spawn(move || {
                replay(Rules { repacks: false, starvation_after, ..Rules::default() }, nodes, jobs)
            })
        });
        threads.map(|thread| thread.join().expect("it ends"))
    });
    let row = |what: &str, unit, of: &dyn Fn(&[u64]) -> f64| Row {
        measure: format!("Microsoft's trace on {nodes} nodes: {what}"),
        unit,
        beside: "with no earmarks",
        runs: vec![(of(&on), of(&off))],
    };
    let wait = |what: &str, is_of: fn(u64) -> bool| {
        row(&format!("{what} wait, p95"), "h", &|starts| {
            let those = jobs.iter().zip(starts).filter(|(job, _)| is_of(job.num_gpu));
            quantile(those.map(|(job, start)| (start - job.submission_time) as f64 / 3600.0), 0.95)
        })
    };
    let held = row("units held until the last job comes", "%", &|starts| {
        let seconds = jobs
            .iter()
            .zip(starts)
            .map(|(job, start)| job.units() * job.duration.min(span.saturating_sub(*start)));
        100.0 * seconds.sum::<u64>() as f64 / (span * nodes * UNITS_PER_NODE) as f64
    });
    let gangs = wait("gangs'", |gpus| gpus > UNITS_PER_NODE);
    gangs.print(Some(("0.8× or less", gangs.ratio() <= 0.8)));
    held.print(Some(("1 point less at most", held.median(|on, off| off - on) <= 1.0)));
    wait("8-unit jobs'", |gpus| gpus == UNITS_PER_NODE).print(None);
    wait("smaller jobs'", |gpus| gpus < UNITS_PER_NODE).print(None);
}

/// The second at which each job starts.
fn replay(rules: Rules, nodes: u64, jobs: &[Job]) -> Vec<u64> {
    let mut cluster =
        Cluster::new(rules, nodes, [object(Kind::Namespace, &Key::cluster("team"), json!({}))]);
    let (origin, mut starts) = (cluster.now, vec![None; jobs.len()]);
    let at = |second: u64| -> Timestamp { origin + Duration::from_secs(second) };
    // A job is on it for its arrival, and then for its end.
    let mut agenda = BTreeSet::from_iter(
        jobs.iter().enumerate().map(|(index, job)| (at(job.submission_time), index)),
    );
    while let Some((time, index)) = agenda.first().copied() {
        let timer = cluster.engine.next_time().filter(|timer| *timer < time);
        cluster.now = timer.unwrap_or(time).max(cluster.now);
        if timer.is_none() {
            agenda.pop_first();
            for change in act(&mut cluster, index, &jobs[index], starts[index].is_some()) {
                cluster.engine.observe(change, cluster.now);
            }
        }
        for write in
            cluster.settle(None, |turn| turn()).iter().filter(|write| write.kind == Kind::Claim)
        {
            let index: usize = write.key.name["job".len()..][..5].parse().expect("it is a job's");
            let is_held = |key: &Key| {
                cluster.engine.ledger().get::<Claim>(key).is_some_and(|it| it.home().is_some())
            };
            if starts[index].is_none() && jobs[index].claims(index).iter().all(is_held) {
                let start = cluster.now.duration_since(origin).as_secs().unsigned_abs();
                starts[index] = Some(start);
                agenda.insert((at(start + jobs[index].duration), index));
            }
        }
    }
    starts.into_iter().map(|start| start.expect("every job starts in the end")).collect()
}

fn act(cluster: &mut Cluster, index: usize, job: &Job, has_run: bool) -> Vec<Change> {
    if has_run {
        let set = job.members().map(|_| (Kind::ClaimSet, key(index)));
        let claims = job.claims(index).into_iter().map(|key| (Kind::Claim, key));
        return set
            .into_iter()
            .chain(claims)
            .map(|(kind, key)| cluster.remove(kind, &key))
            .collect();
    }
    let set = |members| {
        let template = json!({"className": "gpu", "count": UNITS_PER_NODE});
        object(
            Kind::ClaimSet,
            &key(index),
            json!({"replicas": members, "booking": "AllOrNothing", "template": template}),
        )
    };
    vec![Change::Applied(
        cluster.create(job.members().map_or_else(|| order(&key(index), job.num_gpu), set)),
    )]
}
