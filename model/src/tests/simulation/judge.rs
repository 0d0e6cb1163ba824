//! Promises 1 to 4, judged on the API server's objects at every write and after every move.
//!
//! The judges read those objects in their own way, and take nothing on the engine's word.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;

use super::idle;
use super::loans::{self, Consent};
use super::owners::Owners;
use super::ranks::Ranks;
use super::sets::{self, Orders};
use crate::objects::{Key, Kind};
use crate::tests::world::World;
use crate::tests::world::api::{Api, key_of};
use crate::tests::world::objects::With;
use crate::tests::world::stored::{Claim, Node, Pod, Stored};
use crate::tests::world::sums::Allowance;
use crate::{Action, Outcome, Purpose, Write};

/// No controller can act on what it has not seen, so a write is held to the most that was served or
/// allowed since the controller last knew everything and had nothing under way.
#[derive(Default)]
pub struct Judge {
    /// By node and resource name.
    most_allocatable: BTreeMap<(String, String), u64>,
    /// The same, where an agent has reported all along.
    most_healthy: BTreeMap<(String, String), u64>,
    most_allowed: BTreeMap<Allowance, u64>,
    /// The nodes that are or may be seen to be in trouble, and from when their claims may be Lost.
    failed: BTreeMap<String, Timestamp>,
    /// The classes whose idle claims the controller may believe that it can move.
    movable: BTreeSet<String>,
    /// The classes, each with a node that the controller may believe it not to select.
    outside: BTreeSet<(String, String)>,
    /// Each state of a node that the controller may believe it to be in.
    believed_nodes: Vec<Rc<Node>>,
    /// The VMs that a claim has been `for`.
    kept_vms: BTreeSet<Key>,
    /// Admitted pods whose pins have been judged.
    seen: BTreeSet<Key>,
    /// The highest id of a write that this leader has planned.
    last_id: u64,
    pub owners: Owners,
    pub orders: Orders,
    consent: Consent,
    /// By a claim set's UID: the most members and the fewest replicas that the controller may believe it to have.
    set_sizes: BTreeMap<String, (usize, u64)>,
    ranks: Ranks,
    /// Of the writes that were stored. It shows what the histories reach, and excuses nothing.
    pub purposes: BTreeSet<Purpose>,
}

pub fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

fn has_seen(world: &World, kinds: &[Kind]) -> bool {
    kinds.iter().all(|kind| world.engine_watcher.is_current(&world.api, *kind))
}

impl Judge {
    pub fn new(world: &World) -> Self {
        let mut judge = Self::default();
        judge.look(world, true).unwrap();
        judge
    }

    pub fn restart(&mut self) {
        (self.last_id, self.ranks) = Default::default();
    }

    pub fn look(&mut self, world: &World, is_network_empty: bool) -> Result<(), String> {
        let stored = &world.api.stored;
        let is_quiet = is_network_empty && world.engine.is_idle();
        let knows = |kinds: &[Kind]| is_quiet && has_seen(world, kinds);
        self.look_at_nodes(world, knows(&[Kind::Node, Kind::Inventory, Kind::Class]));
        let is_fresh = knows(&[Kind::Tenant, Kind::Budget]);
        let limits = stored.limits();
        // A budget that selects other namespaces now is another allowance.
        self.most_allowed.retain(|key, _| limits.contains_key(key));
        for (key, limit) in limits {
            let most = self.most_allowed.entry(key).or_insert(u64::MAX);
            *most = if is_fresh { limit } else { limit.max(*most) };
        }
        if knows(&[Kind::Class]) {
            self.movable.clear();
        }
        self.movable
            .extend(stored.classes.values().filter(|it| !it.stays).map(|it| it.name.clone()));
        if knows(&[Kind::Class, Kind::Node]) {
            (self.outside, self.believed_nodes) = Default::default();
        }
        for node in stored.nodes.values() {
            if !self.believed_nodes.iter().any(|known| Rc::ptr_eq(known, node)) {
                self.believed_nodes.push(Rc::clone(node));
            }
        }
        for class in stored.classes.values() {
            let nodes = self.believed_nodes.iter().filter(|node| !class.selects(node));
            self.outside.extend(nodes.map(|node| (class.name.clone(), node.name.clone())));
        }
        let kept = stored.all_claims().filter_map(|it| Some(it.key.sibling(it.for_vm.as_ref()?)));
        self.kept_vms.extend(kept);
        if knows(&[Kind::ClaimSet, Kind::Claim]) {
            self.set_sizes.clear();
        }
        for set in stored.sets.values() {
            let (members, replicas) =
                self.set_sizes.entry(set.uid.clone()).or_insert((0, u64::MAX));
            (*members, *replicas) =
                (stored.members(set).count().max(*members), set.replicas.min(*replicas));
        }
        self.owners.look(stored);
        self.consent.look(&world.api)?;
        self.judge_admissions(world)?;
        self.judge_running(stored)
    }

    fn look_at_nodes(&mut self, world: &World, is_known: bool) {
        let (stored, now) = (&world.api.stored, world.api.stamp());
        let is_sound = |node: &Node| {
            node.is_ready
                && stored.classes.values().all(|class| {
                    let (name, resource) = (&node.name, &class.resource);
                    let needed = (stored.held(name, resource) + stored.unclaimed(name, resource))
                        .max(self.most_served(name, resource));
                    stored.served(node, resource) >= needed
                        && (class.selects(node) || (is_known && stored.held(name, resource) == 0))
                })
        };
        let names = self.most_allocatable.keys().map(|(name, _)| name);
        let sound: BTreeMap<_, _> =
            names.map(|name| (name.clone(), stored.node(name).map(is_sound))).collect();
        for (name, is_sound) in &sound {
            match is_sound {
                None => _ = self.failed.insert(name.clone(), Timestamp::MIN),
                Some(false) => {
                    self.failed
                        .entry(name.clone())
                        .or_insert(now + world.rules.lost_capacity_grace);
                }
                // The controller must also know what is held and used there.
                Some(_) if is_known && has_seen(world, &[Kind::Claim, Kind::Pod]) => {
                    self.failed.remove(name);
                }
                Some(_) => {}
            }
        }
        if is_known {
            (self.most_allocatable, self.most_healthy) = Default::default();
        }
        for resource in stored.classes.values().map(|class| &class.resource) {
            for node in stored.nodes.values() {
                let most =
                    self.most_allocatable.entry((node.name.clone(), resource.clone())).or_default();
                *most = node.allocatable.get(resource).map_or(*most, |units| *units.max(most));
            }
            for name in stored.others(Kind::Inventory).map(|it| key_of(it).name.to_string()) {
                let healthy = stored.healthy(&name, resource).unwrap_or(u64::MAX);
                let before = if is_known { 0 } else { u64::MAX };
                let most = self.most_healthy.entry((name, resource.clone())).or_insert(before);
                *most = healthy.max(*most);
            }
        }
    }

    fn most_served(&self, node: &str, resource: &str) -> u64 {
        let key = (node.to_owned(), resource.to_owned());
        let most = self.most_allocatable.get(&key).copied().unwrap_or(0);
        self.most_healthy.get(&key).map_or(most, |healthy| most.min(*healthy))
    }

    /// Judges the choices of one step, if the engine knew everything and could send all that it planned.
    pub fn planned(&mut self, world: &World, writes: &[Write]) -> Result<(), String> {
        ensure(writes.is_empty() || world.outbox.len() <= world.most_in_flight, || {
            format!("limit: {} writes are in flight", world.outbox.len())
        })?;
        let new: Vec<_> = writes.iter().filter(|write| write.id > self.last_id).collect();
        self.last_id = new.iter().map(|write| write.id).fold(self.last_id, u64::max);
        if !has_seen(world, Kind::ALL) || world.most_in_flight < usize::MAX {
            self.ranks.skip(&new);
            return Ok(());
        }
        let (api, mut after) = (&world.api, world.api.stored.clone());
        for write in new.iter().filter(|write| write.kind == Kind::Claim) {
            if let (Action::PatchStatus(patch), Some(old)) =
                (&write.action, api.json(write.kind, &write.key))
            {
                after.set(write.kind, &write.key, Some(&old.clone().with(patch.clone())));
            }
        }
        new.iter().try_for_each(|write| loans::judge_start(&api.stored, write))?;
        self.owners.judge(api, &after)?;
        self.ranks.judge(api, &new, &after, &self.owners)
    }

    pub fn answered(&mut self, write: &Write, outcome: &Outcome) {
        self.ranks.answered(write, outcome);
    }

    /// Stores a write, and judges what it did.
    pub fn apply(&mut self, world: &mut World, write: &Write) -> Result<Outcome, String> {
        let claim = world.api.stored.claims.get(&write.key).cloned();
        let pod = world.api.stored.pods.get(&write.key).cloned();
        self.consent.look(&world.api)?;
        self.consent.judge(&world.api.stored, write)?;
        let outcome = world.api.apply(write);
        if outcome != Outcome::Applied {
            return Ok(outcome);
        }
        self.purposes.insert(write.purpose);
        let (api, stored) = (&world.api, &world.api.stored);
        match (write.kind, claim, pod) {
            (Kind::Claim, Some(old), _) => {
                let new = stored.claims.get(&write.key).map(|new| &**new);
                self.judge_taking(api, &old, new)?;
                if let Some(new) = new {
                    self.judge_repacking(&old, new)?;
                    self.judge_booking(stored, &old, new)?;
                    self.orders.written(stored, &old, new);
                    if has_seen(world, &[Kind::Node, Kind::ClaimSet]) {
                        sets::judge_topology(stored, &old, new)?;
                    }
                }
            }
            (Kind::Pod, _, Some(old)) if matches!(write.action, Action::Delete { .. }) => {
                ensure(old.node.is_none() || old.is_placeholder(), || {
                    format!("promise 4: the running pod {} was deleted", write.key)
                })?;
            }
            (Kind::Pod, _, Some(old))
                if old.waits_for_us() && !matches!(write.action, Action::Stop { .. }) =>
            {
                judge_pin(stored, &self.outside, &stored.pods[&write.key])?
            }
            _ => {}
        }
        self.owners.look(stored);
        Ok(outcome)
    }

    fn judge_booking(&self, stored: &Stored, old: &Claim, new: &Claim) -> Result<(), String> {
        let (key, resource) = (&new.key, &stored.class(&new.class).resource);
        ensure(new.held <= old.held.max(new.count), || {
            format!("{key} holds more than it asks for")
        })?;
        if let Some(node) = new
            .home
            .as_ref()
            .filter(|node| !old.is_on(node) || new.held - new.borrowed > old.held - old.borrowed)
        {
            let held = stored.held(node, resource);
            let served = self.most_served(node, resource);
            ensure(held <= served, || {
                format!("promise 1: {key} makes {held} held on {node}, which serves {served}")
            })?;
        }
        for (allowance, most) in self.most_allowed.iter().filter(|_| new.held > old.held) {
            // A resource name has counted a running pod's units before a claim took them over.
            let is_counted = allowance.key == *resource && is_all_in_use(stored, new, resource);
            if stored.counts(allowance, &key.namespace, &new.class) && !is_counted {
                let used = stored.claimed(allowance);
                ensure(used <= *most, || {
                    format!(
                        "promise 3: {key} makes {used} under {allowance:?}, which allows {most}"
                    )
                })?;
            }
        }
        Ok(())
    }

    fn judge_repacking(&self, old: &Claim, new: &Claim) -> Result<(), String> {
        let Some(time) = new.repacked_at.filter(|time| old.repacked_at != Some(*time)) else {
            return Ok(());
        };
        let has_rested = old.repacked_at.is_none_or(|last| last + Duration::from_hours(1) <= time);
        let is_move = old.home.is_some() && new.home.is_some() && old.held == new.held;
        ensure(
            has_rested && is_move && old.attached.is_none() && self.movable.contains(&old.class),
            || format!("a claim was repacked, but had to stay: {old:?}"),
        )
    }

    /// A claim stays with a pod that has been let onto it, and an idle one stays held, unless its node fails.
    fn judge_taking(&self, api: &Api, old: &Claim, new: Option<&Claim>) -> Result<(), String> {
        let (Some(node), key, stored) = (&old.home, &old.key, &api.stored) else { return Ok(()) };
        if new.is_some_and(|new| new.lost_on.is_some()) {
            return ensure(self.failed.get(node).is_some_and(|from| *from <= api.now), || {
                format!(
                    "promise 4: {key} is Lost on {node}, which has not failed for the whole grace"
                )
            });
        }
        // An order that is undone was never the tenant's, and a set that is gone takes its members with it.
        let is_undone = new.is_some() && stored.set_of(old).is_none_or(|set| set.has_placement);
        let is_surplus = new.is_none()
            && old.owner.as_ref().is_some_and(|set| {
                self.set_sizes
                    .get(set)
                    .is_some_and(|(members, replicas)| *members as u64 > *replicas)
            });
        let is_kept = old.is_template
            || (old.is_member && old.attached.is_none() && (is_undone || is_surplus))
            || (old.is_deleting && new.is_none())
            || new.is_some_and(|new| new.held >= old.held || idle::may_give_up(api, old, new));
        ensure(is_kept, || format!("promise 2: {key} lost its units"))?;
        let is_user = |pod: &&Pod| pod.is_let_in() && old.attached.as_ref() == Some(&pod.consumer);
        let Some(pod) = stored.live_pods().find(is_user) else { return Ok(()) };
        // A claim that was rebooked before its pod was seen goes back to that pod.
        let stays = new.is_some_and(|new| {
            (new.is_on(node) || pod.node.as_ref().is_some_and(|it| new.is_on(it)))
                && new.attached == old.attached
                && new.held >= old.held
        });
        // A template claim gives its units to a claim that is `for` the running VM.
        let is_kept_vm =
            |uid| stored.vmis.values().any(|it| it.uid == uid && self.kept_vms.contains(&it.key));
        let gives_way = old.is_template
            && pod.node.is_some()
            && pod.entries.is_none()
            && new.is_some_and(|new| new.held < old.held)
            && (is_kept_vm(pod.consumer.as_str())
                || stored.vmis.values().all(|it| it.uid != pod.consumer))
            && pod.is_launcher;
        let gives_way_to_member = old.is_template && pod.node.is_some() && pod.claim_set.is_some();
        ensure(stays || gives_way || gives_way_to_member, || {
            format!("promise 4: {key} was taken from under {}", pod.key)
        })
    }

    fn judge_admissions(&mut self, world: &World) -> Result<(), String> {
        let pods = world.admitted.iter().filter(|(object, _)| object["kind"] == "Pod");
        for pod in pods.map(|(object, _)| Pod::of(object)) {
            if self.seen.insert(pod.key.clone()) {
                judge_pin(&world.api.stored, &self.outside, &pod)?;
            }
        }
        Ok(())
    }

    /// On a sound node, the units of all claims and all other pods are there together.
    fn judge_running(&self, stored: &Stored) -> Result<(), String> {
        for node in stored.nodes.values().filter(|node| !self.failed.contains_key(&node.name)) {
            for resource in stored.classes.values().map(|class| &class.resource) {
                let name = &node.name;
                let there = stored
                    .live_pods()
                    .filter(|pod| pod.is_let_in() && pod.node.as_ref() == Some(name));
                let others: u64 =
                    there.map(|pod| stored.uncovered(pod, resource, |it| it.is_on(name))).sum();
                let (held, served) = (stored.held(name, resource), stored.served(node, resource));
                ensure(others == 0 || held + others <= served, || {
                    format!(
                        "promise 2: pods run on {others} units of {name} beside {held} held, of {served}"
                    )
                })?;
            }
        }
        Ok(())
    }
}

/// A pod waits for us, or is pinned or bound to where its own claims hold all that it asks for. A pod without the
/// annotation may also be pinned to a node that no class selects.
fn judge_pin(
    stored: &Stored,
    outside: &BTreeSet<(String, String)>,
    pod: &Pod,
) -> Result<(), String> {
    for class in stored.classes.values().filter(|_| !pod.waits_for_us()) {
        let pin = pod.pin.as_deref().unwrap_or_default();
        let missing = stored.uncovered(pod, &class.resource, |claim| claim.is_on(pin));
        let is_outside = pod.entries.is_none()
            && pod.claim_set.is_none()
            && outside.contains(&(class.name.clone(), pin.into()));
        ensure(missing == 0 || is_outside, || {
            format!("promise 2: {} was let go, and lacks {missing} of {}", pod.key, class.resource)
        })?;
    }
    Ok(())
}

/// Whether the claim's consumer runs on all units that it holds of the resource.
fn is_all_in_use(stored: &Stored, claim: &Claim, resource: &str) -> bool {
    let own = stored.claims_with(resource).filter(|it| it.attached == claim.attached);
    let held: u64 = own.map(|it| it.held).sum();
    stored.pods.values().any(|pod| {
        claim.attached.as_ref() == Some(&pod.consumer)
            && pod.node == claim.home
            && pod.asks(resource) >= held
    })
}
