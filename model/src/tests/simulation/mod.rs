//! Random histories, played against the real engine and admission rules with every promise checked.
//!
//! `GPUCLAIM_SEEDS=0..100000` chooses the seeds.

mod changes;
mod devices;
mod fits;
mod history;
mod idle;
mod judge;
mod loans;
mod moves;
mod owners;
mod placeholders;
mod play;
mod ranks;
mod rest;
mod sets;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use self::history::history;
use self::moves::Move;
use self::play::{Play, Sabotage};
use crate::Purpose;

const DEFAULT_SEEDS: Range<u64> = 0..2000;
/// For each thread. A long run goes on after a failure, since failures are rare and differ.
const MOST_FAILURES: usize = 50;
const RARE_SEEDS: &[u64] = &[
    2867, 7221, 10066, 11786, 13275, 14924, 20657, 22694, 23945, 24217, 25196, 36482, 36569, 38538,
    41792, 82515, 89547, 91138, 97916, 100009, 116054, 118987, 119617, 124647, 137541, 138523,
    145660, 154355, 163953, 169355, 198213, 246016, 256015, 260407, 262112, 280710, 309891, 319812,
    328726, 377454, 401468, 419139, 425803, 429553, 440045, 484585, 505315, 538311, 570848, 669087,
    695015, 720360, 861523, 877542, 894382, 967587,
];
const RARE_DEVICE_SEEDS: &[u64] = &[
    9688, 62168, 157272, 244104, 374408, 422488, 477736, 515992, 573744, 617392, 646000, 666824,
    682576, 693032, 954992,
];

fn catching_panics(play: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    let played = catch_unwind(AssertUnwindSafe(play));
    played.unwrap_or_else(|panic| Err(format!("panic: {:?}", panic.downcast_ref::<String>())))
}

fn play(seed: u64, moves: &[Move], sabotage: Sabotage) -> Result<(), String> {
    catching_panics(|| {
        let mut play = Play::new(seed, sabotage);
        let played = moves.iter().try_for_each(|next| play.make(next));
        played
            .and_then(|()| play.come_to_rest())
            .map_err(|fault| format!("{fault}\n{}", play.world.sketch()))
    })
}

/// Drops ever smaller runs of moves for as long as the history still fails.
fn shrink(seed: u64, mut moves: Vec<Move>) -> Vec<Move> {
    for length in [32, 16, 8, 4, 2, 1, 1] {
        let mut start = 0;
        while start < moves.len() {
            let shorter = [&moves[..start], &moves[moves.len().min(start + length)..]].concat();
            match play(seed, &shorter, Sabotage::None) {
                Err(_) => moves = shorter,
                Ok(()) => start += length,
            }
        }
    }
    moves
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("GPUCLAIM_SEEDS") else { return DEFAULT_SEEDS };
    let bounds =
        text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    bounds
        .filter(|seeds| !seeds.is_empty())
        .expect("GPUCLAIM_SEEDS must be a range, such as 0..100000")
}

fn play_whole(seed: u64) -> Result<(), String> {
    play(seed, &history(seed), Sabotage::None)
}

fn play_on_devices(seed: u64) -> Result<(), String> {
    catching_panics(|| devices::play(seed, false))
}

/// Plays the seeds on all cores, and prints each that fails.
fn first_to_fail(
    seeds: impl Iterator<Item = u64> + Send,
    play: fn(u64) -> Result<(), String>,
) -> Option<u64> {
    let seeds = Mutex::new(seeds);
    let fails = |seed: &u64| {
        let Err(fault) = play(*seed) else { return false };
        println!("failed: {seed}: {}", fault.lines().next().unwrap_or_default());
        true
    };
    let work = || {
        let mine = std::iter::from_fn(|| seeds.lock().unwrap().next());
        mine.filter(fails).take(MOST_FAILURES).min()
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..std::thread::available_parallelism().map_or(1, usize::from))
            .map(|_| scope.spawn(work))
            .collect();
        workers.into_iter().filter_map(|worker| worker.join().unwrap()).min()
    })
}

/// With `GPUCLAIM_WRITES`, the writes of the first history that fails go to that file.
#[test]
fn the_promises_hold_in_every_history() {
    if let Some(seed) = first_to_fail(seeds(), play_whole) {
        let moves = shrink(seed, history(seed));
        let fault = play(seed, &moves, Sabotage::None).unwrap_err();
        if let Some(path) = std::env::var_os("GPUCLAIM_WRITES") {
            std::fs::write(path, transcript_of(seed, &moves).0).unwrap();
        }
        let lines: Vec<_> = moves.iter().map(|next| format!("  {next:?}")).collect();
        panic!(
            "seed {seed} (GPUCLAIM_SEEDS={seed}..{}): {fault}\nshrunk history:\n{}",
            seed + 1,
            lines.join("\n")
        );
    }
}

#[test]
fn the_promises_hold_in_the_rare_histories_that_once_broke_one() {
    assert_eq!(first_to_fail(RARE_SEEDS.iter().copied(), play_whole), None);
    assert_eq!(first_to_fail(RARE_DEVICE_SEEDS.iter().copied(), play_on_devices), None);
}

#[test]
fn no_history_gives_a_dra_device_twice() {
    // These histories are longer, so there is one for every eight seeds.
    if let Some(seed) = first_to_fail(seeds().step_by(8), play_on_devices) {
        let fault = play_on_devices(seed).unwrap_err();
        panic!("seed {seed} (GPUCLAIM_SEEDS={seed}..{}): {fault}", seed + 1);
    }
}

#[test]
fn without_the_drain_a_dra_device_is_given_twice() {
    let is_caught = |seed| {
        devices::play(seed, true)
            .is_err_and(|it| it.starts_with("allocated twice") || it.starts_with("a rival has"))
    };
    assert!(DEFAULT_SEEDS.into_iter().any(is_caught));
}

fn transcript(seed: u64) -> String {
    let (writes, played) = transcript_of(seed, &history(seed));
    played.unwrap();
    writes
}

/// Every write of a history, in order, up to its first fault.
fn transcript_of(seed: u64, moves: &[Move]) -> (String, Result<(), String>) {
    let mut play = Play::new(seed, Sabotage::None);
    play.transcript = Some(String::new());
    let played =
        moves.iter().try_for_each(|next| play.make(next)).and_then(|()| play.come_to_rest());
    (play.transcript.unwrap_or_default(), played)
}

/// With `GPUCLAIM_WRITES`, the writes of all seeds also go to that file, to be compared with another revision's.
#[test]
fn a_seed_decides_every_write() {
    assert_eq!(transcript(1), transcript(1));
    assert_ne!(transcript(1), transcript(2));
    if let Some(path) = std::env::var_os("GPUCLAIM_WRITES") {
        let all = seeds().map(|seed| format!("seed {seed}\n{}", transcript(seed)));
        std::fs::write(path, all.collect::<String>()).unwrap();
    }
}

#[test]
fn the_histories_reach_every_kind_of_booking_write() {
    let mut missing = vec![
        Purpose::Bind,
        Purpose::Move,
        Purpose::Attach,
        Purpose::Detach,
        Purpose::Lose,
        Purpose::Shrink,
        Purpose::Grow,
        Purpose::Release,
        Purpose::Requeue,
        Purpose::Repack,
        Purpose::Earmark,
        Purpose::Ungate,
        Purpose::DeletePod,
        Purpose::DeleteTemplate,
        Purpose::RecordUse,
        Purpose::WakeVm,
        Purpose::BindPod,
        Purpose::WakePod,
        Purpose::CreateMember,
        Purpose::EditMember,
        Purpose::DeleteMember,
        Purpose::Place,
        Purpose::CreateGang,
        Purpose::DeleteGang,
        Purpose::Lend,
        Purpose::EndLoan,
        Purpose::Disrupt,
        Purpose::Stop,
        Purpose::CreatePlaceholder,
        Purpose::EditPlaceholder,
        Purpose::DeletePlaceholder,
        Purpose::ProtectNode,
    ];
    for seed in DEFAULT_SEEDS {
        let mut play = Play::new(seed, Sabotage::None);
        history(seed).iter().try_for_each(|next| play.make(next)).unwrap();
        missing.retain(|purpose| !play.judge.purposes.contains(purpose));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no history has a write to {missing:?}");
}

/// The search begins at `first`, a seed that has shown it. A change to the histories only makes the search longer.
#[track_caller]
fn assert_caught(sabotage: Sabotage, promise: &str, first: u64) {
    let is_caught = |seed: &u64| {
        play(*seed, &history(*seed), sabotage).is_err_and(|fault| fault.starts_with(promise))
    };
    let seed = (first..20_000)
        .find(is_caught)
        .unwrap_or_else(|| panic!("no seed shows {promise} broken by {sabotage:?}"));
    assert_eq!(play(seed, &history(seed), Sabotage::None), Ok(()));
    println!("{sabotage:?}: seed {seed}: {}", play(seed, &history(seed), sabotage).unwrap_err());
}

#[test]
fn without_booking_before_writing_a_node_is_overbooked() {
    assert_caught(Sabotage::NoBooking, "promise 1", 1);
}

#[test]
fn without_booking_before_writing_a_budget_is_exceeded() {
    assert_caught(Sabotage::NoBooking, "promise 3", 9);
}

#[test]
fn without_the_version_condition_a_late_write_takes_units_from_their_owner() {
    assert_caught(Sabotage::NoVersions, "promise 2", 153);
}

#[test]
fn without_the_live_read_a_running_pod_loses_its_claim() {
    assert_caught(Sabotage::NoLiveReads, "promise 4", 926);
}

#[test]
fn without_offers_of_freed_units_the_replan_counts_writes() {
    assert_caught(Sabotage::NoOffers, "a replan found", 1);
}

#[test]
fn without_the_stored_placement_a_crash_leaves_an_order_half_booked() {
    assert_caught(Sabotage::NoPlacement, "half booked", 453);
}
