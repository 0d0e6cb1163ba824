//! Random histories on DRA devices, with rivals whose allocations arrive late.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::judge::ensure;
use crate::objects::{Key, Kind};
use crate::tests::world::World;
use crate::tests::world::api::key_of;
use crate::tests::world::devices::*;
use crate::tests::world::objects::*;
use crate::{Action, Outcome, Rules, Write};

const NODES: [&str; 2] = ["n1", "n2"];
const LAGGING: [Kind; 5] =
    [Kind::Claim, Kind::ResourceClaim, Kind::Inventory, Kind::Pod, Kind::Slice];
/// As for the writes of the other histories.
const LATEST_ARRIVAL: Duration = Duration::from_secs(14);

struct Play {
    world: World,
    rng: Rng,
    has_twins: bool,
    /// Whether claims lend, and pods with a template claim borrow.
    has_loans: bool,
    /// Our writes and rivals' allocations that may yet be stored, with when they were sent. True for ours.
    on_the_way: Vec<(Write, Timestamp, bool)>,
    stalled: Option<Kind>,
    /// The devices that each running pod started with.
    given: BTreeMap<(Key, Timestamp), Vec<String>>,
    log: Vec<String>,
}

/// `Err` has the fault and what led to it.
pub fn play(seed: u64, skips_drain: bool) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    let has_twins = rng.bool();
    let objects = [dra_class("vfio", json!({"type": "vfio"})), node("n1", 0), node("n2", 0)];
    let world = World::with_dra(Rules { skips_drain, ..Rules::default() }, objects);
    let mut play = Play {
        world,
        rng,
        has_twins,
        has_loans: seed % 16 == 8,
        on_the_way: Vec::new(),
        stalled: None,
        given: BTreeMap::new(),
        log: Vec::new(),
    };
    NODES.into_iter().for_each(|name| play.publish(name, None));
    let played = (0..120).try_for_each(|_| play.make_a_move()).and_then(|()| play.come_to_rest());
    played.map_err(|fault| format!("{fault}\n{}\n{}", play.world.sketch(), play.log.join("\n")))
}

impl Play {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    fn any(&mut self, kind: Kind, counts: impl Fn(&Value) -> bool) -> Option<Key> {
        let api = &self.world.api;
        let keys = api
            .of_kind(kind)
            .map(|it| it.meta().key.clone())
            .filter(|key| counts(api.json(kind, key).unwrap()));
        self.rng.choice(Vec::from_iter(keys))
    }

    fn publish(&mut self, name: &str, failed: Option<u64>) {
        let names = |slot| [card(slot)].into_iter().chain(self.has_twins.then(|| vfio(slot)));
        let devices = (0..3).flat_map(|slot| {
            names(slot).map(move |it| if failed == Some(slot) { tainted(it) } else { it })
        });
        let slice = slice(name, devices);
        if !self.world.api.create(slice.clone()) {
            self.world.api.patch(Kind::Slice, &key_of(&slice), &slice);
        }
    }

    fn make_a_move(&mut self) -> Result<(), String> {
        self.world.api.now += Duration::from_millis(300);
        let now = self.world.api.now;
        self.on_the_way.retain(|(_, sent, _)| *sent + LATEST_ARRIVAL > now);
        match self.rng.u8(..100) {
            0..28 => self.change_cluster(),
            28..38 => self.begin_allocation(),
            38..46 if !self.on_the_way.is_empty() => {
                let (write, ..) = self.on_the_way.remove(self.rng.usize(..self.on_the_way.len()));
                self.store(&write)?;
            }
            46..51 => self.stalled = self.rng.bool().then(|| self.pick(&LAGGING)),
            51..53 => {
                self.log.push("a new leader".into());
                self.on_the_way.retain(|(.., is_ours)| !is_ours);
                self.world.restart();
            }
            53..72 => self.round(true)?,
            _ => (0..self.rng.u8(1..6)).try_for_each(|_| self.round(false))?,
        }
        self.judge()
    }

    fn change_cluster(&mut self) {
        let (name, count) = (self.pick(&["a", "b", "c"]), self.rng.u64(1..3));
        let (entries, node) = (self.pick(&["a", "b", "a b", "c", "1", "2"]), self.pick(&NODES));
        let (workload, roll) = (self.pick(&["p", "q", "r"]), self.rng.u8(..26));
        self.log.push(format!("change {roll}: {name} {count}, {workload} on {entries:?}, {node}"));
        let class = if self.has_twins && self.rng.bool() { "vfio" } else { "gpu" };
        let is_tenants = |it: &Value| it["metadata"]["ownerReferences"].is_null();
        let is_rivals = |it: &Value| it["metadata"]["annotations"].is_null();
        match roll {
            0..6 if self.has_loans => {
                _ = self.world.api.create(claim(name, count + 1).spec(of(class)).spec(lend()))
            }
            0..6 => _ = self.world.api.create(claim(name, count).spec(of(class))),
            6..8 => {
                _ = self
                    .any(Kind::Claim, is_tenants)
                    .map(|key| self.world.api.delete(Kind::Claim, &key))
            }
            8..10 => {
                _ = self.any(Kind::Claim, is_tenants).map(|key| {
                    self.world.api.patch(Kind::Claim, &key, &json!({"spec": {"count": count}}))
                })
            }
            10..13 | 20 | 21 if self.has_loans && self.rng.bool() => {
                self.world.submit(borrowing(pod(workload, &count.to_string())))
            }
            10..13 => self.world.submit(pod(workload, entries)),
            13 => _ = self.world.api.create(vm("v", entries)),
            14 => _ = self.world.api.delete(Kind::Vm, &key("v")),
            15..18 => {
                _ = self.any(Kind::Pod, |_| true).map(|key| self.world.api.delete(Kind::Pod, &key))
            }
            18..20 => {
                _ = self
                    .any(Kind::ResourceClaim, is_rivals)
                    .map(|key| self.world.api.remove(Kind::ResourceClaim, &key))
            }
            20 => _ = self.world.api.create(claim_set("s", 2, 1)),
            21 => self.world.submit(on_set(bare_pod(workload), "s")),
            22 => {
                _ = self.world.api.patch(
                    Kind::Node,
                    &Key::cluster(node),
                    &json!({"spec": {"unschedulable": count == 1}}),
                )
            }
            23 => {
                let failed = self.rng.bool().then(|| self.rng.u64(..3));
                self.publish(node, failed);
            }
            24 => {
                _ = self
                    .any(Kind::ResourceClaim, |it| !is_rivals(it))
                    .map(|key| self.world.api.delete(Kind::ResourceClaim, &key))
            }
            _ => self.world.api.now += Duration::from_secs(301),
        }
    }

    fn begin_allocation(&mut self) {
        let name = self.pick(&["x", "y", "z"]);
        let is_waiting = self.world.json(Kind::ResourceClaim, name)["status"].is_null();
        // The scheduler knows of its own allocations that are on their way.
        let is_assumed = |write: &Write, (node, device): &(String, String)| {
            let Action::PatchStatus(patch) = &write.action else { return false };
            let result = &patch["status"]["allocation"]["devices"]["results"][0];
            write.key.name == name || (result["pool"] == *node && result["device"] == *device)
        };
        let mut free = self.world.unallocated();
        free.retain(|it| {
            is_waiting
                && !self
                    .on_the_way
                    .iter()
                    .any(|(write, _, is_ours)| !is_ours && is_assumed(write, it))
        });
        let Some((node, device)) = self.rng.choice(free) else { return };
        let admitted = self.world.admit_rival(name, &node, &device);
        self.log.push(format!("rival {name} asks for {node}/{device}: {}", admitted.is_ok()));
        self.on_the_way.extend(admitted.map(|write| (write, self.world.api.now, false)));
    }

    fn round(&mut self, has_faults: bool) -> Result<(), String> {
        for kind in Kind::ALL.iter().filter(|kind| Some(**kind) != self.stalled) {
            self.world.deliver(*kind, usize::MAX);
        }
        self.world.step();
        for write in std::mem::take(&mut self.world.outbox) {
            let unknown = Outcome::Unknown { retry_after: None };
            let outcome = match self.rng.u8(..8) {
                _ if !self.world.guards_hold(&write) => Outcome::Withheld,
                _ if write.action == Action::Confirm => Outcome::Unchanged,
                0 if has_faults => self.store(&write).map(|_| unknown)?,
                1 if has_faults => Outcome::Refused("no".into()),
                2 if has_faults => {
                    self.on_the_way.push((write.clone(), self.world.api.now, true));
                    unknown
                }
                _ => self.store(&write)?,
            };
            self.world.engine.finish(write.id, outcome, self.world.api.now);
        }
        self.world.run_others();
        self.judge()
    }

    fn store(&mut self, write: &Write) -> Result<Outcome, String> {
        let outcome = self.world.api.apply(write);
        self.log.push(format!(
            "  {} {:?} {}: {outcome:?} [{}]",
            write.purpose.label(),
            write.kind,
            write.key,
            self.world.allocated()
        ));
        self.judge().map(|()| outcome)
    }

    fn judge(&mut self) -> Result<(), String> {
        let world = &self.world;
        world.check_no_device_twice()?;
        let running = Vec::from_iter(world.api.stored.live_pods().filter(|pod| pod.node.is_some()));
        self.given.retain(|(key, _), _| running.iter().any(|pod| pod.key == *key));
        for pod in running {
            let now = world.devices_given_to(pod);
            let first = self.given.entry((pod.key.clone(), pod.created)).or_insert(now.clone());
            ensure(*first == now && !now.is_empty(), || {
                format!("{} ran on {first:?}, and has {now:?}", pod.key)
            })?;
        }
        // No rival has a device that a claim holds.
        let rivals = world
            .api
            .stored
            .others(Kind::ResourceClaim)
            .filter(|it| it["metadata"]["annotations"].is_null());
        for result in rivals
            .map(|it| &it["status"]["allocation"]["devices"]["results"][0])
            .filter(|it| it.is_object())
        {
            let card = |name: &str| name.replace("vfio-", "gpu-");
            let mut there = world
                .api
                .stored
                .all_claims()
                .filter(|claim| claim.is_on(result["pool"].as_str().unwrap()));
            let owner = there.find(|it| {
                card(&world.devices(&it.key.to_string()))
                    .contains(&card(result["device"].as_str().unwrap()))
            });
            ensure(owner.is_none(), || format!("a rival has {result}, which {owner:?} holds"))?;
        }
        world.check_nothing_missed()
    }

    fn come_to_rest(&mut self) -> Result<(), String> {
        self.log.push("coming to rest".into());
        self.stalled = None;
        for seconds in [1, 1, 16, 31, 61, 301, 31] {
            (0..12).try_for_each(|_| self.round(false))?;
            self.world.api.now += Duration::from_secs(seconds);
        }
        self.world.run_until_quiet(|world, write| world.send(write));
        self.judge()?;
        self.world.check_wakes()?;
        self.world.api.stored.check_reasons(|_| true)?;
        self.world.check_devices_at_rest()?;
        // The owner always gets back in.
        let stored = &self.world.api.stored;
        let is_stuck = |reason: &Option<String>| {
            reason.as_deref().is_some_and(|it| {
                ["DevicesUnavailable", "WriteRefused", "Reclaiming"].contains(&it)
            })
        };
        let stuck = stored
            .live_pods()
            .find(|pod| pod.node.is_none() && (!pod.is_gated() || is_stuck(&pod.reason)));
        let is_cordoned = |pin: &String| stored.node(pin).is_some_and(|node| node.is_cordoned);
        ensure(stuck.is_none_or(|pod| pod.pin.as_ref().is_some_and(is_cordoned)), || {
            format!("{} never starts", stuck.unwrap().key)
        })
    }
}

fn of(class: &str) -> Value {
    json!({"className": class})
}
