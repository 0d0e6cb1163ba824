//! Adds up from the history what each namespace held, and compares the stored usage with that.
//!
//! Each change of a claim may be misdated by 2 s. One that no leader could store at once may be misdated by as long
//! as the checkpoint on the Lease stood still around it.

use std::collections::BTreeMap;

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
    uid: String,
    /// Its namespace and class, and its units for each of [`KEYS`]. `None` once it is gone.
    state: Option<([String; 2], [f64; 4])>,
}

/// A value of the checkpoint, and when it was first seen.
#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    pub value: f64,
    pub seen: f64,
}

pub fn now() -> f64 {
    Timestamp::now().as_duration().as_secs_f64()
}

impl Sighting {
    pub fn new(at: f64, uid: &str, claim: Option<&Value>) -> Self {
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
        Self { at, uid: uid.into(), state }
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
pub fn compare(
    sightings: &[Sighting],
    checkpoints: &[Checkpoint],
    rows: &[Value],
) -> BTreeMap<String, Sum> {
    let (mut sums, mut last) = (BTreeMap::<_, Sum>::new(), BTreeMap::new());
    for Sighting { at, uid, state } in sightings {
        let (since, old) = last.insert(uid, (*at, state)).unwrap_or((*at, &None));
        let Some((place, _)) = state.as_ref().or(old.as_ref()) else { continue };
        for (index, key) in KEYS.iter().enumerate() {
            let [before, after] =
                [old, state].map(|it| it.as_ref().map_or(0.0, |(_, units)| units[index]));
            let sum = sums.entry(format!("{} {key}", place.join(" "))).or_default();
            sum.owed += before * (at - since);
            sum.allowed += (after - before).abs() * tolerance(*at, checkpoints);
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

fn tolerance(at: f64, checkpoints: &[Checkpoint]) -> f64 {
    let around = checkpoints.windows(2).find(|pair| (pair[0].value..pair[1].value).contains(&at));
    let stood_still = around.filter(|pair| pair[1].seen - pair[0].seen > LONGEST_STEP);
    stood_still.map_or(TOLERANCE, |pair| pair[1].seen - pair[0].value)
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
    fn a_sum_may_be_off_by_two_seconds_a_change_or_by_the_time_without_a_leader() {
        let claim = json!({"metadata": {"namespace": "a"}, "spec": {"className": "c"}, "status": {"phase": "Bound", "heldCount": 2}});
        let history = [
            Sighting::new(0.0, "u", Some(&claim)),
            Sighting::new(50.0, "u", Some(&claim)),
            Sighting::new(100.0, "u", None),
        ];
        let holds = |billed: u32, checkpoints: &[(f64, f64)]| {
            let checkpoints = Vec::from_iter(
                checkpoints.iter().map(|(value, seen)| Checkpoint { value: *value, seen: *seen }),
            );
            let rows = [json!({"namespace": "a", "class": "c", "heldSeconds": billed})];
            compare(&history, &checkpoints, &rows).values().all(|sum| sum.error() <= sum.allowed)
        };
        assert_eq!(
            [191, 192, 208, 209].map(|billed| holds(billed, &[(99.0, 100.0), (101.0, 102.0)])),
            [false, true, true, false]
        );
        assert_eq!(
            [155, 156].map(|billed| holds(billed, &[(90.0, 91.0), (109.0, 110.0)])),
            [false, true]
        );
    }
}
