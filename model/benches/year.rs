//! How much room a year's usage takes. With `--records FILE` it also writes the records, one to a line.
//!
//! 500 tenants have five named claims each, used on working days. They also run 100,000 short pods a month, each
//! with a name of its own. The n-th tenant runs 1/n as many of those as the first.

#![expect(dead_code, reason = "it needs no engine")]

mod common;

use std::collections::BTreeMap;

use fastrand::Rng;
use gpuclaim_api::UsageAmounts;
use gpuclaim_model::usage::{Book, Holding, Holdings, Item, Month, Payer, copy};
use jiff::Timestamp;

use self::common::Row;

const TENANTS: usize = 500;
const PODS_A_MONTH: f64 = 100_000.0;
const CLAIMS: i64 = 5;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

fn main() {
    let months = Vec::from_iter(month("2025-01").through(month("2025-12")));
    let shares: f64 = (1..=TENANTS).map(|rank| 1.0 / rank as f64).sum();
    let (mut records, mut copies) = (Vec::new(), Vec::new());
    for rank in 1..=TENANTS {
        let pods = (PODS_A_MONTH / shares / rank as f64).ceil() as usize;
        let own = year_of(rank, pods, &months);
        let mut copy = BTreeMap::from_iter(
            own.iter()
                .map(|it| (it.spec.month.clone(), copy::pack(&it.spec).expect("it is in memory"))),
        );
        copy::trim(&mut copy);
        copies.push(copy.values().map(|bytes| bytes.0.len()).sum::<usize>());
        records.extend(own.iter().map(|it| serde_json::to_string(it).expect("it is plain data")));
    }
    let sizes = || records.iter().map(String::len).chain(copies.iter().copied());
    for (measure, unit, value, most) in [
        ("Records and tenants' copies after a year", "objects", sizes().count() as f64, 10_000.0),
        ("Their size", "MB", sizes().sum::<usize>() as f64 / 1e6, 200.0),
        (
            "The largest, beside half of etcd's limit",
            "MB",
            sizes().max().unwrap_or(0) as f64 / 1e6,
            0.75,
        ),
    ] {
        let row =
            Row { measure: measure.into(), unit, beside: "allowed", runs: vec![(value, most)] };
        row.print(Some(("under 1×", value < most)));
    }
    if let Some(file) = std::env::args().skip_while(|arg| arg != "--records").nth(1) {
        std::fs::write(file, records.join("\n"))
            .expect("--records names a file that can be written");
    }
}

fn month(text: &str) -> Month {
    text.parse().expect("it is a month")
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).expect("it is in the year")
}

/// One tenant's records. They are drafted once a day, which is often enough to add up small lines as in a cluster.
fn year_of(rank: usize, pods: usize, months: &[Month]) -> Vec<gpuclaim_api::GPUUsage> {
    let rng = &mut Rng::with_seed(rank as u64);
    let payer = Payer {
        namespace: format!("tenant-team{rank:04}").into(),
        uid: format!("{:08x}-0000-4000-8000-000000000000", rng.u32(..)).into(),
    };
    let (mut book, mut records, mut present) = (Book::default(), BTreeMap::new(), BTreeMap::new());
    let mut drafted_on = 0;
    for (second, slot, holding) in changes(rng, pods, months) {
        match holding {
            Some(holding) => present.insert(slot, holding),
            None => present.remove(&slot),
        };
        let (budgets, holdings) =
            (vec![format!("tenant/{}", payer.namespace)], present.values().cloned().collect());
        book.set(
            &payer.namespace,
            Some(Holdings { payer: payer.clone(), budgets, holdings }),
            at(second),
        );
        if std::mem::replace(&mut drafted_on, second / DAY) < second / DAY || present.is_empty() {
            book.due();
            let draft = book.draft(payer.clone());
            book.mark_stored(&draft);
            records.extend(draft.records);
        }
    }
    records.into_values().collect()
}

/// In order: at which second, which claim or pod comes to hold what.
fn changes(rng: &mut Rng, pods: usize, months: &[Month]) -> Vec<(i64, i64, Option<Holding>)> {
    let holding = |claim: String, workload: String, held| Holding {
        units: UsageAmounts {
            held,
            in_use: if workload.is_empty() { 0 } else { held },
            ..Default::default()
        },
        item: Item { class: "h100-80gb".into(), claim: claim.into(), workload: workload.into() },
        since: Timestamp::UNIX_EPOCH,
    };
    let (start, end) = (months[0].start().as_second(), months[months.len() - 1].end().as_second());
    let mut all = Vec::new();
    for slot in 0..CLAIMS {
        let (name, units) = (format!("workstation-{slot}"), 1 << rng.u32(..4));
        let (idle, used) = (
            holding(name.clone(), String::new(), units),
            holding(name.clone(), format!("vm/{name}"), units),
        );
        all.extend([(start, slot, Some(idle.clone())), (end - 1, slot, None)]);
        for day in (start / DAY..end / DAY).filter(|day| day % 7 < 5) {
            all.push((day * DAY + rng.i64(7 * HOUR..10 * HOUR), slot, Some(used.clone())));
            all.push((day * DAY + rng.i64(16 * HOUR..20 * HOUR), slot, Some(idle.clone())));
        }
    }
    for (month, slot) in
        months.iter().flat_map(|month| std::iter::repeat_n(month, pods)).zip(CLAIMS..)
    {
        let began = rng.i64(month.start().as_second()..month.end().as_second() - HOUR);
        let name = format!("pod/experiment-{}", String::from_iter((0..10).map(|_| rng.digit(36))));
        all.extend([
            (began, slot, Some(holding(String::new(), name, 1))),
            (began + rng.i64(10..1800), slot, None),
        ]);
    }
    all.sort_by_key(|(second, ..)| *second);
    all
}
