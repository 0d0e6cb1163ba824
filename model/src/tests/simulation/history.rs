//! What can happen, and a seeded sequence of it. Every move is valid in any state, so any can be dropped.

use fastrand::Rng;

use super::moves::{ClassEdit, Fate, Move, Need, SetEdit};
use crate::objects::Kind;

pub const NAMESPACES: [&str; 3] = ["tenant-a", "tenant-a-b", "tenant-c"];
pub const NODES: [&str; 3] = ["n1", "n2", "n3"];
const CLAIMS: [&str; 3] = ["a", "b", "c"];
/// No workload names these, so they stay idle, for repacking to move.
const SPARE_CLAIMS: [&str; 4] = ["d", "e", "f", "g"];
const SETS: [&str; 2] = ["s", "t"];
const VMS: [&str; 2] = ["v", "w"];
const PODS: [&str; 2] = ["p", "q"];
const WATCHED: [Kind; 15] = {
    use Kind::*;
    [
        Claim,
        Claim,
        Claim,
        Pod,
        Pod,
        Pod,
        Vmi,
        Vmi,
        Node,
        Class,
        Vm,
        Tenant,
        Inventory,
        Volume,
        VolumeClaim,
    ]
};

pub fn history(seed: u64) -> Vec<Move> {
    let rng = &mut Rng::with_seed(seed);
    // Some histories keep to one namespace or to sound nodes, so that contention is not drowned out.
    let (namespaces, has_failures) = (rng.usize(1..=3), rng.u8(..3) > 0);
    // Others give each change time to take effect, or have one slow watch from the start, and so go deeper.
    let (is_paced, length) = (rng.bool(), rng.usize(30..90));
    let mut moves = Vec::from_iter((rng.u8(..3) == 0).then(|| Move::Stall(pick(rng, &WATCHED))));
    // Some are much about sizes, timers and scattered units.
    let churn = pick(rng, &[0, 1, 3]);
    // Some begin where chance alone would seldom lead.
    match rng.u8(..6) {
        0 | 1 => _ = moves.splice(..0, stopped_owner(rng)),
        2 => _ = moves.splice(..0, failed_nodes(rng)),
        3 => _ = moves.splice(..0, interrupted_order(rng)),
        _ => {}
    }
    let has_sets = rng.bool();
    while moves.len() < length {
        let next = match rng.u8(..10) {
            6..9 if has_sets => next_on_sets(rng, &NAMESPACES[..namespaces]),
            roll if roll < churn => next_on_claims(rng, &NAMESPACES[..namespaces]),
            9 if has_failures => next_on_surroundings(rng, &NAMESPACES[..namespaces]),
            _ => next(rng, &NAMESPACES[..namespaces], has_failures),
        };
        let is_start_or_stop = matches!(
            next,
            Move::Order { .. }
                | Move::StartVm { .. }
                | Move::StopVm(_)
                | Move::OrderSet { .. }
                | Move::UseSet { .. }
                | Move::GangPod { .. }
        );
        let is_early = matches!(next, Move::StartVm { .. }) && rng.u8(..3) == 0;
        moves.push(next);
        moves.extend(is_early.then(attach_before_launcher).into_iter().flatten());
        moves.extend((is_paced && is_start_or_stop).then_some(Move::Rounds(5)));
    }
    if shares_idle_units(seed) {
        with_loans_and_placeholders(rng, moves, &NAMESPACES[..namespaces])
    } else {
        moves
    }
}

/// Whether the history has loans, placeholders and the annotations against scale-down.
pub fn shares_idle_units(seed: u64) -> bool {
    matches!(seed % 5, 0 | 2)
}

fn with_loans_and_placeholders(rng: &mut Rng, plain: Vec<Move>, namespaces: &[&str]) -> Vec<Move> {
    let (lends, has_placeholders) =
        pick(rng, &[(true, false), (true, false), (true, true), (false, true)]);
    let mut moves = Vec::from(
        [ClassEdit::Lends(lends), ClassEdit::HasPlaceholders(has_placeholders)]
            .map(Move::EditClass),
    );
    let borrow = |rng: &mut Rng| Move::Borrow {
        name: format!("{}/{}", pick(rng, namespaces), pick(rng, &["b1", "b2", "b3"])),
        units: pick(rng, &[1, 1, 2]),
        is_vm: rng.u8(..4) == 0,
        need: if rng.u8(..3) == 0 { need(rng) } else { Need::Nothing },
    };
    // Chance alone would seldom leave no free unit beside an idle claim.
    if lends && rng.bool() {
        moves.extend(CLAIMS.map(|name| spare_order(name, rng.u64(1..3))));
        moves.extend([Move::Rounds(4), borrow(rng), borrow(rng), borrow(rng), Move::Rounds(10)]);
    }
    for next in plain {
        let index = rng.usize(..12);
        match rng.u8(..64) {
            0..6 => moves.extend([borrow(rng), Move::Rounds(pick(rng, &[1, 8]))]),
            6..9 => moves.push(Move::Lend(index, rng.bool())),
            9 => moves.push(Move::ExpireAndStop(index, pick(rng, &[0, 20]))),
            10..13 => moves.push(Move::SlowKubelets(rng.bool())),
            13 => moves.push(Move::EditClass(if rng.bool() {
                ClassEdit::Lends(rng.bool())
            } else {
                ClassEdit::HasPlaceholders(rng.bool())
            })),
            _ => {}
        }
        moves.push(next);
    }
    moves
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn need(rng: &mut Rng) -> Need {
    use Need::*;
    let (zone, memory) = (pick(rng, &["x", "y"]), pick(rng, &["40Gi", "40Gi", "64Ti"]));
    let rare =
        pick(rng, &[Zone(zone), Zone(zone), Memory(memory), LocalVolume, CpuModel, PersistentTpm]);
    if rng.bool() { rare } else { Nothing }
}

/// An owner has run and stopped, and then there may be a reason to move its claims.
fn stopped_owner(rng: &mut Rng) -> Vec<Move> {
    let (claims, need) = (pick(rng, &["a", "a", "a b"]), need(rng));
    let order = |name| spare_order(name, 1);
    let (vm, entries) = (String::from("tenant-a/v"), Some(claims.into()));
    let (start, stop) = if rng.bool() {
        (Move::StartVm { name: vm.clone(), entries, need }, Move::StopVm(vm))
    } else {
        let name = "tenant-a/p".into();
        (Move::CreatePod { name, entries, is_replicated: false, need }, Move::Delete(Kind::Pod, 0))
    };
    let mut run = vec![Move::Rounds(3), start];
    if rng.bool() {
        // The controller may then never see the launcher.
        run.extend((rng.u8(..4) == 0).then_some(Move::Stall(Kind::Pod)));
        run.extend(attach_before_launcher());
    }
    let stop = if rng.u8(..8) == 0 { Move::Remove(Kind::Vmi, 0) } else { stop };
    run.extend([Move::Rounds(8), stop, Move::Rounds(6)]);
    let other_node = Move::Node { name: pick(rng, &NODES[1..]), units: rng.u64(1..3) };
    let cause = match rng.bool() {
        true => Move::Cordon(pick(rng, &["n1", "n1", "n3"]), true),
        false => spare_order("g", rng.u64(2..5)),
    };
    claims.split(' ').map(order).chain(run).chain([other_node, cause, Move::Rounds(3)]).collect()
}

/// Nodes fail under claims while others wait, and then return one by one.
fn failed_nodes(rng: &mut Rng) -> Vec<Move> {
    let mut moves = Vec::from(SPARE_CLAIMS.map(|name| spare_order(name, rng.u64(1..4))));
    moves.push(Move::Rounds(4));
    moves.extend(NODES.map(|node| Move::Ready(node, false)));
    moves.extend([Move::Wait(301), Move::Rounds(rng.u8(1..4))]);
    let mut nodes = NODES;
    rng.shuffle(&mut nodes);
    for node in nodes {
        moves.extend([
            Move::Taint(node, true),
            Move::Ready(node, true),
            Move::Send(0, Fate::Answered),
        ]);
        moves.extend([Move::Taint(node, false), Move::Rounds(rng.u8(..3))]);
    }
    moves
}

/// The leader dies within the booking of a set, and the cluster may change before the next one leads.
fn interrupted_order(rng: &mut Rng) -> Vec<Move> {
    let order = set_order(rng, "tenant-a/s".into(), false);
    let writes = std::iter::repeat_n(Move::Send(0, Fate::Answered), rng.usize(3..12));
    let change = match rng.u8(..3) {
        0 => Move::Cordon(pick(rng, &NODES), true),
        1 => Move::Limit(0, rng.u64(..3)),
        _ => Move::Node { name: pick(rng, &NODES), units: rng.u64(..3) },
    };
    [order].into_iter().chain(writes).chain([Move::Crash(0), change, Move::Rounds(4)]).collect()
}

fn set_order(rng: &mut Rng, name: String, is_each: bool) -> Move {
    let topology = pick(rng, &[None, None, Some("sameTopologyKey"), Some("spreadTopologyKey")]);
    Move::OrderSet {
        name,
        replicas: rng.u64(2..4),
        count: pick(rng, &[1, 1, 2]),
        is_each,
        topology,
    }
}

fn next_on_sets(rng: &mut Rng, namespaces: &[&str]) -> Move {
    let name =
        |rng: &mut Rng, names: &[&str]| format!("{}/{}", pick(rng, namespaces), pick(rng, names));
    let (index, set) = (rng.usize(..12), pick(rng, &["s", "s", "t"]));
    let need = if rng.bool() { need(rng) } else { Need::Nothing };
    match rng.u8(..32) {
        0..6 => {
            let (name, is_each) = (name(rng, &SETS), rng.bool());
            set_order(rng, name, is_each)
        }
        6..9 => Move::EditSet(index, SetEdit::Replicas(rng.u64(..5))),
        9 => Move::EditSet(index, SetEdit::Count(rng.u64(1..3))),
        10 => Move::EditSet(index, SetEdit::Expire(pick(rng, &[0, 20, 100_000]))),
        11 => Move::EditSet(index, SetEdit::ReleaseAfterIdle(pick(rng, &["0s", "20s"]))),
        12 => Move::Delete(Kind::ClaimSet, index),
        13..19 => {
            Move::UseSet { name: name(rng, &["r1", "r2", "r3", "r4"]), set, is_vm: false, need }
        }
        19..21 => Move::UseSet { name: name(rng, &VMS), set, is_vm: true, need },
        21..26 => Move::GangPod {
            name: name(rng, &["g1", "g2", "g3"]),
            size: pick(rng, &[2, 2, 2, 3]),
            need,
        },
        26..28 => Move::Delete(Kind::Pod, index),
        28 => Move::Stall(Kind::ClaimSet),
        _ => Move::Rounds(pick(rng, &[1, 3, 8])),
    }
}

/// In a round, KubeVirt is quicker than the controller, and the launcher is gated. This way it is pinned.
fn attach_before_launcher() -> Vec<Move> {
    let writes = std::iter::repeat_n(Move::Send(0, Fate::Answered), 5);
    [Move::KubeVirt, Move::Persist].into_iter().chain(writes).collect()
}

fn spare_order(name: &str, count: u64) -> Move {
    Move::Order { name: format!("tenant-a/{name}"), class: "gpu", count, for_vm: None }
}

fn next_on_surroundings(rng: &mut Rng, namespaces: &[&'static str]) -> Move {
    let (index, node) = (rng.usize(..12), pick(rng, &NODES));
    match rng.u8(..20) {
        0..3 => Move::Taint(node, rng.bool()),
        3..6 => Move::Inventory(node, rng.u64(..5)),
        6..9 => Move::Fill(node),
        9 => Move::EditClass(ClassEdit::Selects(pick(rng, &[None, Some("x"), Some("y")]))),
        10 => Move::EditClass(ClassEdit::Tolerates(rng.bool())),
        11 => Move::EditClass(ClassEdit::Stays(rng.bool())),
        12..14 => Move::EditVm(index, need(rng)),
        14 => Move::Finalize(index),
        15 => Move::Break(pick(rng, namespaces), pick(rng, &[Fate::Lost, Fate::Refused])),
        16..18 => Move::Cordon(node, rng.u8(..3) > 0),
        _ => Move::Node { name: node, units: rng.u64(1..5) },
    }
}

fn next_on_claims(rng: &mut Rng, namespaces: &[&str]) -> Move {
    let index = rng.usize(..12);
    match rng.u8(..16) {
        0..6 => Move::Order {
            name: format!("{}/{}", pick(rng, namespaces), pick(rng, &SPARE_CLAIMS)),
            class: "gpu",
            count: pick(rng, &[1, 1, 1, 2, 3]),
            for_vm: None,
        },
        6..8 => Move::Delete(Kind::Claim, index),
        8..12 => Move::Recount(index, rng.u64(1..4)),
        12..14 => Move::Expire(index, pick(rng, &[0, 20, 100_000])),
        14 => Move::ReleaseAfterIdle(index, pick(rng, &["0s", "20s", "5m"])),
        _ => Move::Wait(31),
    }
}

fn next(rng: &mut Rng, namespaces: &[&str], has_failures: bool) -> Move {
    let name =
        |rng: &mut Rng, names: &[&str]| format!("{}/{}", pick(rng, namespaces), pick(rng, names));
    let entries = |rng: &mut Rng| {
        pick(
            rng,
            &[
                Some("a"),
                Some("b"),
                Some("a b"),
                Some("b a"),
                Some("c 1"),
                Some("1"),
                Some("2"),
                Some("1 1"),
                Some("s-0"),
                None,
                None,
            ],
        )
        .map(String::from)
    };
    let (index, node) = (rng.usize(..12), pick(rng, &NODES));
    match rng.u8(..if has_failures { 112 } else { 100 }) {
        0..11 => Move::Order {
            name: name(rng, &CLAIMS),
            class: pick(rng, &["gpu", "gpu", "gpu", "stay"]),
            count: pick(rng, &[1, 1, 2]),
            for_vm: pick(rng, &[None, None, None, Some("v")]),
        },
        11 => Move::Recount(index, rng.u64(1..4)),
        12..21 => Move::StartVm { name: name(rng, &VMS), entries: entries(rng), need: need(rng) },
        21..26 => Move::StopVm(name(rng, &VMS)),
        26..32 => Move::CreatePod {
            name: name(rng, &PODS),
            entries: entries(rng),
            is_replicated: rng.bool(),
            need: need(rng),
        },
        32..37 => Move::Delete(
            pick(rng, &[Kind::Claim, Kind::Claim, Kind::Pod, Kind::Pod, Kind::Vmi, Kind::Vm]),
            index,
        ),
        37 => Move::Remove(pick(rng, &[Kind::Pod, Kind::Vmi]), index),
        38..40 => Move::EndPod(index),
        40..42 => {
            Move::Relabel(pick(rng, &[Kind::Claim, Kind::Claim, Kind::Pod, Kind::Class]), index)
        }
        42 => Move::Limit(index, rng.u64(..6)),
        43..46 => Move::Wait(pick(rng, &[1, 1, 31, 301])),
        46..51 => Move::Deliver(pick(rng, &WATCHED), rng.usize(1..4)),
        51 => Move::Relist(pick(rng, &WATCHED)),
        52..55 => Move::Stall(pick(rng, &WATCHED)),
        55 => Move::StallWebhook(pick(rng, &WATCHED)),
        56..58 => Move::Resume,
        58..61 => Move::Step,
        61..72 => Move::Send(
            index,
            pick(
                rng,
                &[
                    Fate::Answered,
                    Fate::Answered,
                    Fate::Unanswered,
                    Fate::Lost,
                    Fate::Late,
                    Fate::Duplicated,
                    Fate::Refused,
                ],
            ),
        ),
        72..75 => Move::Arrive(index),
        75 => Move::Crash(rng.u64(..)),
        76..78 => Move::KubeVirt,
        78 => Move::Persist,
        79 => Move::Scheduler,
        80..100 => Move::Rounds(pick(rng, &[1, 1, 2, 3, 6])),
        100..103 => Move::Node { name: node, units: rng.u64(..5) },
        103..106 => Move::Ready(node, rng.bool()),
        106..108 => Move::Cordon(node, rng.bool()),
        108 => Move::Remove(Kind::Node, index),
        109 => Move::Refuse(node),
        _ => Move::Wait(301),
    }
}
