//! The book and its records, through month's ends, lost writes and changes of leader.

use std::collections::BTreeMap;

use fastrand::Rng;
use gpuclaim_api::names::USAGE_OPEN_LABEL;
use gpuclaim_api::{GPUUsage, GPUUsageSpec, UsageAmounts};
use jiff::Timestamp;

use super::Dimension::*;
use super::*;

/// A leader, and the records in the cluster.
#[derive(Default)]
struct Site {
    book: Book,
    records: BTreeMap<String, GPUUsage>,
    checkpoint: Option<Timestamp>,
}

fn time(text: &str) -> Timestamp {
    format!("2030-{text}Z").parse().unwrap()
}

fn month(text: &str) -> Month {
    format!("2030-{text}").parse().unwrap()
}

/// Each is a claim's name, its workload and its units.
fn holding(uid: &str, all: &[(&str, &str, u64)]) -> Holdings {
    let one = |(claim, workload, held): &(&str, &str, u64)| Holding {
        item: Item { class: "gpu".into(), claim: (*claim).into(), workload: (*workload).into() },
        units: UsageAmounts {
            held: *held,
            in_use: if workload.is_empty() { 0 } else { *held },
            ..Default::default()
        },
        since: Timestamp::UNIX_EPOCH,
    };
    let payer = Payer { namespace: "team".into(), uid: uid.into() };
    Holdings { payer, budgets: Vec::new(), holdings: all.iter().map(one).collect() }
}

/// For the two forms of selector in `record`.
fn is_selected(record: &GPUUsage, selector: &str) -> bool {
    let is_open = record.metadata.labels.as_ref().unwrap().contains_key(USAGE_OPEN_LABEL);
    let is_listed = selector.contains(&record.spec.month);
    if selector.contains(" notin ") { is_open && !is_listed } else { is_listed }
}

impl Site {
    fn hold(&mut self, at: &str, all: &[(&str, &str, u64)]) {
        self.set(time(at), Some(holding("first", all)));
    }

    fn set(&mut self, at: Timestamp, present: Option<Holdings>) {
        self.book.set(&"team".into(), present, at);
        self.write(at, usize::MAX);
    }

    /// Stores so many records at most, and returns how many were due.
    fn write(&mut self, at: Timestamp, most: usize) -> usize {
        self.book.pass(at);
        let mut count = 0;
        for payer in self.book.due() {
            let draft = self.book.draft(payer);
            let stored = draft
                .records
                .iter()
                .take(most)
                .map(|(_, it)| (it.metadata.name.clone().unwrap(), it.clone()));
            self.records.extend(stored);
            count += draft.records.len();
            if draft.records.len() <= most {
                self.book.mark_stored(&draft);
            }
        }
        self.checkpoint = Some(self.book.stored_until());
        count
    }

    fn read(&self, first: Month, last: Month, now: Timestamp) -> Vec<GPUUsageSpec> {
        let list = |selector: String| {
            Vec::from_iter(
                self.records
                    .values()
                    .filter(|it| is_selected(it, &selector))
                    .map(|it| it.spec.clone()),
            )
        };
        list(record::bearing_on(
            first,
            last,
            &list(record::left_open_before(first, Month::at(now))),
        ))
    }

    fn change_leader(&mut self, at: Timestamp, present: Vec<Holdings>) {
        let records = self.read(Month::at(self.checkpoint.unwrap_or(at)), Month::at(at), at);
        self.book = Book::resume(&records, self.checkpoint, present, at);
    }

    fn rows(&self, of: Month, by: &[Dimension], now: Timestamp) -> Vec<Row> {
        report(&self.read(of, of, now), of.into(), by, now).rows
    }

    fn shows(&self, of: &str, by: &[Dimension], now: &str) -> Vec<String> {
        let text = |row: &Row| format!("{} {}", row.keys.join(" "), row.seconds);
        self.rows(month(of), by, time(now)).iter().map(text).collect()
    }
}

#[test]
fn time_is_split_at_midnight_and_at_a_months_end_with_a_leader_or_without() {
    let mut site = Site::default();
    site.hold("01-30T23:59:00", &[("a", "", 2)]);
    site.hold("01-31T23:00:00", &[("a", "vm/x", 2)]);
    let check = |site: &Site| {
        let now = "02-01T00:00:10";
        assert_eq!(site.shows("01", &[Day], now), ["2030-01-30 120", "2030-01-31 172800,7200"]);
        assert_eq!(site.shows("02", &[Claim, Workload], now), ["a vm/x 20,20"]);
    };
    check(&site);
    assert_eq!(site.write(time("01-31T23:59:59"), usize::MAX), 0);
    assert_eq!(site.write(time("02-01T00:00:00"), usize::MAX), 2);
    check(&site);
    assert_eq!(
        site.records["team.first.2030-01"].spec.lines,
        ["gpu a - 30=120 31=165600", "gpu a vm/x 31=7200,7200"]
    );
    assert_eq!(site.write(time("02-28T23:59:59"), usize::MAX), 0);
}

#[test]
fn a_new_leader_bills_the_gap_and_writes_nothing_if_nothing_changed() {
    let mut site = Site::default();
    site.hold("01-01T00:00:00", &[("a", "", 1), ("b", "", 1)]);
    site.write(time("01-01T00:01:00"), usize::MAX);
    site.change_leader(
        time("01-01T00:02:00"),
        vec![holding("first", &[("a", "", 1), ("b", "", 1)])],
    );
    assert_eq!(site.write(time("01-01T00:03:00"), usize::MAX), 0);

    // Nobody knows when `b` was deleted, so it is billed for as long as it is known to have been there.
    let mut present = holding("first", &[("a", "", 1), ("", "pod/p", 1)]);
    present.holdings[1].since = time("03-01T00:00:50");
    site.change_leader(time("03-01T00:01:00"), vec![present]);
    assert_eq!(site.write(time("03-01T00:01:00"), usize::MAX), 3);
    let now = "03-01T00:01:00";
    assert_eq!(site.shows("01", &[Claim], now), [format!("a {}", 31 * 86_400), "b 180".into()]);
    assert_eq!(site.shows("02", &[Claim], now), [format!("a {}", 28 * 86_400)]);
    assert_eq!(site.shows("03", &[Claim], now), ["a 60", "pod/p 10,10"]);
}

#[test]
fn a_deleted_namespace_keeps_its_usage_and_its_namesake_has_records_of_its_own() {
    let mut site = Site::default();
    site.hold("01-01T00:00:00", &[("a", "", 1)]);
    site.set(time("01-01T00:00:10"), Some(holding("second", &[("a", "", 3)])));
    site.set(time("01-01T00:00:20"), None);
    let lines = Vec::from_iter(
        site.records.iter().map(|(name, it)| format!("{name}: {}", it.spec.lines.join(";"))),
    );
    assert_eq!(lines, ["team.first.2030-01: gpu a - 1=10", "team.second.2030-01: gpu a - 1=30"]);
    assert_eq!(site.shows("01", &[Namespace, Claim], "06-01T00:00:00"), ["team a 40"]);
    assert_eq!(site.write(time("06-01T00:00:00"), usize::MAX), 0);
}

#[test]
fn a_day_counts_in_each_budget_that_contained_the_namespace_on_it() {
    let mut site = Site::default();
    let under = |budgets: &[&str]| {
        Some(Holdings {
            budgets: budgets.iter().map(|it| it.to_string()).collect(),
            ..holding("first", &[("a", "", 1)])
        })
    };
    site.set(time("01-28T23:59:59"), under(&[]));
    site.set(time("01-29T00:00:00"), under(&["x", "y"]));
    site.set(time("01-31T00:00:00"), under(&["y"]));
    let now = "02-01T00:00:07";
    assert_eq!(site.shows("01", &[Budget], now), [" 1", "x 172800", "y 259200"]);
    assert_eq!(site.shows("02", &[Budget], now), ["y 7"]);
}

#[test]
fn a_full_record_adds_up_its_smallest_lines_and_loses_no_second() {
    let mut site = Site::default();
    let names =
        Vec::from_iter((0..9_000).map(|it| (format!("claim-{it:040}"), format!("pod/{it:040}"))));
    let pods = names.iter().map(|(_, pod)| ("", pod.as_str(), 1));
    site.hold("01-01T00:00:00", &Vec::from_iter(pods.chain([("large", "vm/x", 8)])));
    let claims = names.iter().map(|(claim, _)| (claim.as_str(), "", 1));
    site.hold("01-01T00:00:10", &Vec::from_iter(claims.chain([("large", "vm/x", 8)])));
    for at in ["01-01T00:00:10", "01-01T00:00:20"] {
        assert!(site.records.values().all(|it| serde_json::to_vec(it).unwrap().len() < 350 << 10));
        assert_eq!(site.shows("01", &[Class], "01-01T00:00:20"), ["gpu 180160,90160"]);
        let rows = site.shows("01", &[Claim, Workload], "01-01T00:00:20");
        assert!(rows.contains(&"large vm/x 160,160".into()) && rows[0].starts_with("* * "), "{at}");
        site.hold("01-01T00:00:20", &[]);
    }
}

#[test]
fn a_line_that_cannot_be_read_is_reported_and_kept() {
    let mut site = Site::default();
    site.hold("01-01T00:00:00", &[("a", "", 1)]);
    site.records.values_mut().for_each(|it| it.spec.lines.push("edited".into()));
    site.change_leader(time("01-01T00:00:00"), vec![holding("first", &[("a", "", 1)])]);
    site.hold("01-01T00:00:05", &[]);
    let (of, now) = (month("01"), time("01-02T00:00:00"));
    let report = report(&site.read(of, of, now), of.into(), &[], now);
    assert_eq!(
        (report.rows[0].seconds.held, report.damaged),
        (5, vec!["team.first.2030-01".into()])
    );
}

#[test]
fn a_clock_that_is_set_back_counts_nothing_twice() {
    let mut site = Site::default();
    site.hold("01-01T00:00:00", &[("a", "", 1)]);
    site.hold("01-01T00:01:00", &[("b", "", 1)]);
    site.change_leader(time("01-01T00:00:30"), vec![holding("first", &[("b", "", 1)])]);
    site.hold("01-01T00:00:40", &[("c", "", 1)]);
    site.hold("01-01T00:01:10", &[]);
    assert_eq!(site.shows("01", &[Class], "01-02T00:00:00"), ["gpu 70"]);
}

/// Writes fail half-way or lose their answers, and leaders die, though never with a change unwritten.
#[test]
fn every_second_is_billed_once_whatever_becomes_of_writes_and_leaders() {
    for seed in 0..300 {
        let (rng, mut site) = (&mut Rng::with_seed(seed), Site::default());
        let (mut now, mut units, mut owed) =
            (time("01-31T23:59:00"), 0, BTreeMap::<Month, u64>::new());
        let present =
            |units| holding("first", &Vec::from_iter((units > 0).then_some(("a", "", units))));
        for _ in 0..12 {
            for _ in 0..rng.choice([1, 1, 3]).unwrap() {
                let next = (now
                    + std::time::Duration::from_secs(rng.choice([0, 1, 60, 3_000_000]).unwrap()))
                .min(Month::at(now).end());
                *owed.entry(Month::at(now)).or_default() +=
                    units * next.as_second().abs_diff(now.as_second());
                now = next;
            }
            match rng.u8(..3) {
                0 => {
                    units = rng.u64(..3);
                    site.book.set(&"team".into(), Some(present(units)), now);
                    site.write(now, rng.usize(..2));
                    site.write(now, usize::MAX);
                }
                1 => site.change_leader(now, vec![present(units)]),
                _ => _ = site.write(now, rng.usize(..3)),
            }
            for (month, seconds) in &owed {
                let billed = site.rows(*month, &[], now).first().map_or(0, |row| row.seconds.held);
                assert_eq!(billed, *seconds, "seed {seed}, {month}, at {now}");
            }
        }
    }
}

#[test]
fn a_copy_keeps_the_newest_months_and_refuses_what_is_no_record() {
    let record = GPUUsageSpec {
        month: "2030-01".into(),
        lines: vec!["a b c 1=1".into()],
        ..Default::default()
    };
    assert_eq!(copy::unpack(&copy::pack(&record).unwrap()).unwrap(), record);
    assert!(copy::unpack(&k8s_openapi::ByteString(b"text".into())).is_err());
    let huge = GPUUsageSpec { lines: vec!["a".repeat(3 << 20)], ..record };
    assert!(copy::unpack(&copy::pack(&huge).unwrap()).is_err());
    let large = |month: &str| (month.to_owned(), k8s_openapi::ByteString(vec![0; 200 << 10]));
    let mut months = BTreeMap::from(["2029-12", "2030-01", "2030-02"].map(large));
    copy::trim(&mut months);
    assert_eq!(Vec::from_iter(months.keys()), ["2030-01", "2030-02"]);
}
