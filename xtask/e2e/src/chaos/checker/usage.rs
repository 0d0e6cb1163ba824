//! Adds up from the history what each namespace held, and compares the stored usage with that.
//!
//! Each change of a claim may be misdated by 2 s, and by as long as the proxy kept it from the leader. One that no
//! leader could store at once may be misdated by as long as the checkpoint on the Lease stood still around it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde_json::Value;

use crate::object::Object;

const KEYS: [&str; 4] = ["heldSeconds", "inUseSeconds", "lentSeconds", "borrowedSeconds"];
const TOLERANCE: f64 = 2.0;
/// The checkpoint of a leader at work moves more often than this.
const LONGEST_STEP: f64 = 6.0;

/// A version of a claim. Times are Unix seconds.
#[derive(Clone, Debug)]
pub struct Sighting {
    at: f64,
    revision: u64,
    uid: String,
    /// Its namespace and class, and its units for each of [`KEYS`]. `None` once it is gone.
    state: Option<([String; 2], [f64; 4])>,
}

/// A value of the checkpoint, and when it was first seen.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    pub value: f64,
    pub seen: f64,
    /// Tells one leader from the next.
    pub term: String,
}

/// One of the controller's watches of claims got these versions.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub revisions: RangeInclusive<u64>,
    pub at: f64,
}

/// What kept changes from being stored at once. Both are in the order of time.
#[derive(Default)]
pub struct Delays {
    pub checkpoints: Vec<Checkpoint>,
    pub deliveries: Vec<Delivery>,
}

pub fn now() -> f64 {
    Timestamp::now().as_duration().as_secs_f64()
}

impl Sighting {
    pub fn new(at: f64, revision: u64, uid: &str, claim: Option<&Value>) -> Self {
        let state = claim.map(|claim| {
            let count = |field: &str, phases: &[&str]| {
                claim["status"][field]
                    .as_f64()
                    .filter(|_| phases.contains(&claim.phase()))
                    .unwrap_or(0.0)
            };
            let (held, used) = (&["Bound", "Attached"], &["Attached"]);
            let units = [
                count("heldCount", held),
                count("heldCount", used),
                count("lentCount", &["Bound"]),
                count("borrowedCount", held),
            ];
            ([claim.namespace(), claim.text("/spec/className")].map(String::from), units)
        });
        Self { at, revision, uid: uid.into(), state }
    }
}

/// Of one of [`KEYS`], in one namespace and class.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    pub owed: f64,
    pub billed: f64,
    /// By how much the two may differ.
    pub allowed: f64,
    /// The same if there had always been a leader.
    pub allowed_at_best: f64,
}

/// Every claim must be gone at the end of `sightings`. `rows` are by namespace, class and workload.
pub fn compare(sightings: &[Sighting], delays: &Delays, rows: &[Value]) -> BTreeMap<String, Sum> {
    let (mut sums, mut last) = (BTreeMap::<_, Sum>::new(), BTreeMap::new());
    for Sighting { at, revision, uid, state } in sightings {
        let (since, old) = last.insert(uid, (*at, state)).unwrap_or((*at, &None));
        let Some((place, _)) = state.as_ref().or(old.as_ref()) else { continue };
        let tolerance = delays.tolerance(*at, *revision);
        for (index, key) in KEYS.iter().enumerate() {
            let [before, after] =
                [old, state].map(|it| it.as_ref().map_or(0.0, |(_, units)| units[index]));
            let sum = sums.entry(format!("{} {key}", place.join(" "))).or_default();
            sum.owed += before * (at - since);
            sum.allowed += (after - before).abs() * tolerance;
            sum.allowed_at_best += (after - before).abs() * TOLERANCE;
        }
    }
    // The run's claimless DRA pods have no claim whose history could be added up.
    for row in rows.iter().filter(|row| !row.text("/workload").starts_with("resourceclaim/")) {
        for key in KEYS {
            let place = format!("{} {} {key}", row.text("/namespace"), row.text("/class"));
            sums.entry(place).or_default().billed += row[key].as_f64().unwrap_or(0.0);
        }
    }
    sums
}

impl Delays {
    fn tolerance(&self, at: f64, revision: u64) -> f64 {
        // A leader has two watches of claims, and the proxy cannot tell which is the engine's.
        let shown =
            self.deliveries.iter().filter(|it| it.revisions.contains(&revision)).take(2).last();
        let late = shown.map_or(0.0, |it| (it.at - at).max(0.0));
        let next = self.checkpoints.partition_point(|it| it.value <= at);
        // A leader's last checkpoint may be seen only under its successor.
        let stood_still = match self.checkpoints.get(next.saturating_sub(2)..=next) {
            Some(all @ [.., last, next])
                if next.seen - last.seen > LONGEST_STEP || all[0].term != next.term =>
            {
                next.seen - last.value
            }
            _ => 0.0,
        };
        stood_still.max(TOLERANCE + late)
    }
}

impl Sum {
    pub fn error(&self) -> f64 {
        (self.billed - self.owed).abs()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sum_may_be_off_by_two_seconds_a_change_or_by_the_time_for_which_no_leader_could_store_it()
    {
        let claim = json!({"metadata": {"namespace": "a"}, "spec": {"className": "c"}, "status": {"phase": "Bound", "heldCount": 2}});
        let history = [(0.0, 1, Some(&claim)), (50.0, 2, Some(&claim)), (100.0, 3, None)];
        let history = history.map(|(at, revision, claim)| Sighting::new(at, revision, "u", claim));
        let holds = |billed: u32, checkpoints: [(f64, f64); 2], shown: f64| {
            let checkpoints = checkpoints
                .map(|(value, seen)| Checkpoint { value, seen, ..Checkpoint::default() })
                .into();
            let delays =
                Delays { checkpoints, deliveries: vec![Delivery { revisions: 3..=3, at: shown }] };
            let rows = [json!({"namespace": "a", "class": "c", "heldSeconds": billed})];
            compare(&history, &delays, &rows).values().all(|sum| sum.error() <= sum.allowed)
        };
        let (steady, stuck) = ([(99.0, 100.0), (101.0, 102.0)], [(90.0, 91.0), (109.0, 110.0)]);
        assert_eq!(
            [191, 192, 208, 209].map(|billed| holds(billed, steady, 100.0)),
            [false, true, true, false]
        );
        assert_eq!([218, 219].map(|billed| holds(billed, steady, 105.0)), [true, false]);
        assert_eq!([155, 156].map(|billed| holds(billed, stuck, 100.0)), [false, true]);
    }
}
