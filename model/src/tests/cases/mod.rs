//! One story for each rule, with small data.

mod admission;
mod budgets;
mod claim_sets;
mod cozystack;
mod device_choice;
mod device_faults;
mod device_race;
mod devices;
mod earmarks;
mod engine;
mod expiry;
mod explain;
mod failures;
mod gangs;
mod holding;
mod isolation;
mod lending;
mod lost;
mod owners;
mod pin;
mod placeholders;
mod placement;
mod preemption;
mod priority;
mod quotas;
mod raw;
mod repacking;
mod resize;
mod routing;
mod set_users;
mod slips;
mod usage;
mod vms;
mod waking;

use serde_json::{Value, json};

use super::world::devices::*;
use super::world::objects::*;
use super::world::{GRACE, World};
use crate::admit::{Decision, Hook};
use crate::extender::{Answer, Call, Question};
use crate::objects::Kind;
use crate::{Purpose, Rules};

#[track_caller]
fn assert_names(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

fn without_repacking() -> Rules {
    Rules { repacks: false, ..Rules::default() }
}

/// With nodes that publish so many whole cards through DRA.
fn dra(nodes: &[(&str, u64)]) -> World {
    World::with_dra(Rules::default(), nodes.iter().flat_map(|(name, cards)| dra_node(name, *cards)))
}

/// With one node `n1` that publishes these.
fn publishing(devices: impl IntoIterator<Item = Value>) -> World {
    World::with_dra(Rules::default(), [node("n1", 0), slice("n1", devices)])
}

/// With our scheduler running.
fn routed(objects: impl IntoIterator<Item = Value>) -> World {
    let mut world = World::new(objects);
    world.set_scheduler_up(true);
    world
}

fn urgent() -> Value {
    json!({"priority": 1000})
}

/// Asks about a pod as the scheduler would, and stores what we write for it.
#[track_caller]
fn ask(world: &mut World, pod: &str, question: Question) -> Answer {
    const ID: u64 = u64::MAX;
    let meta = &world.pod(pod).unwrap().meta;
    let call = Call { pod: meta.key.clone(), uid: meta.uid.clone(), question };
    world.engine.ask(ID, call, world.api.now);
    // The world's own scheduler stays out of it.
    let was_up = std::mem::take(&mut world.scheduler.is_up);
    world.run_until_quiet(|world, write| world.send(write));
    world.scheduler.is_up = was_up;
    world.scheduler.answers.extract_if(.., |(id, _)| *id == ID).next().unwrap().1
}

fn kubevirt(table: Value) -> Value {
    namespaced(
        "KubeVirt",
        "kubevirt/kubevirt",
        json!({"configuration": {"permittedHostDevices": table}}),
    )
}

fn zone(name: &str) -> Value {
    json!({"zone": name})
}

fn of_class(name: &str) -> Value {
    json!({"className": name})
}

/// The warnings for an object that the hook allows.
#[track_caller]
fn warnings(world: &World, hook: Hook, object: &Value) -> String {
    let verdict = world.review(hook, "tenant", object, &Value::Null).unwrap();
    assert!(!matches!(verdict.decision, Decision::Refuse(_)), "{verdict:?}");
    verdict.warnings.join("\n")
}
