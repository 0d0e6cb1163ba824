//! Makes the moves of a history.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::history::{Fate, Move, NAMESPACES, NODES};
use super::judge::Judge;
use crate::objects::{Claim, Key, Kind};
use crate::tests::world::api::{key_of, kind_of};
use crate::tests::world::objects::*;
use crate::tests::world::{World, naive};
use crate::{Outcome, Rules, WhenNotReady, Write};

/// A safeguard to switch off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    None,
    NoBooking,
    NoVersions,
    NoLiveReads,
}

pub struct Play {
    pub world: World,
    pub judge: Judge,
    /// Writes that may yet reach the API server.
    pub on_the_way: Vec<Write>,
    stalled: BTreeSet<Kind>,
    stalled_for_webhook: BTreeSet<Kind>,
}

/// Nested tenants, a raw key, and a GPUBudget across two of them.
fn budget_source(index: usize, limit: u64) -> Value {
    match index % 4 {
        0 => tenant("a", total(limit)),
        1 => tenant("a-b", json!({"gpu.cozystack.io/gpu": limit})),
        2 => tenant("root", json!({GPU: limit + 2})),
        _ => budget("shared", json!({"shared": "yes"}), json!({"total": limit})),
    }
}

fn zoned_node(name: &str, units: u64) -> Value {
    node(name, units)
        .with(offering(OTHER_GPU, 2))
        .labelled(json!({"zone": if name == "n1" { "x" } else { "y" }}))
}

impl Play {
    pub fn new(seed: u64, sabotage: Sabotage) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let when_not_ready = if rng.u8(..8) == 0 { WhenNotReady::Deny } else { WhenNotReady::Gate };
        let mut objects = vec![class("stay", OTHER_GPU).spec(json!({"onCordon": "Stay"}))];
        objects.extend(NAMESPACES.map(|name| {
            namespace(name)
                .labelled(json!({"shared": if name == "tenant-a-b" { "no" } else { "yes" }}))
        }));
        objects
            .extend(NODES[..rng.usize(1..=3)].iter().map(|name| zoned_node(name, rng.u64(1..5))));
        let limits = (0..4).map(|index| (index, rng.u64(2..14))).filter(|(_, limit)| *limit < 6);
        objects.extend(limits.map(|(index, limit)| budget_source(index, limit)));
        if rng.u8(..8) == 0 {
            objects.push(
                class("gpu", GPU)
                    .spec(json!({"defaultReleaseAfterIdle": "1m", "maxReleaseAfterIdle": "2m"})),
            );
        }
        let starvation_after = Duration::from_secs(if rng.bool() { 3 } else { 900 });
        let rules = Rules {
            when_not_ready,
            starvation_after,
            repacks: rng.u8(..8) > 0,
            ..Rules::default()
        };
        let mut world = World::under(rules, objects);
        world.engine.skips_booking = sabotage == Sabotage::NoBooking;
        world.api.ignores_versions = sabotage == Sabotage::NoVersions;
        world.skips_guards = sabotage == Sabotage::NoLiveReads;
        let judge = Judge::new(&world);
        Self {
            world,
            judge,
            on_the_way: Vec::new(),
            stalled: BTreeSet::new(),
            stalled_for_webhook: BTreeSet::new(),
        }
    }

    pub fn make(&mut self, next: &Move) -> Result<(), String> {
        self.world.api.now += Duration::from_millis(200);
        match next {
            Move::Deliver(kind, most) => self.world.deliver(*kind, *most),
            Move::Relist(kind) => {
                let change = self.world.engine_watcher.relist(&self.world.api, *kind);
                self.world.engine.observe(change, self.world.api.now);
            }
            Move::Stall(kind) => _ = self.stalled.insert(*kind),
            Move::StallWebhook(kind) => _ = self.stalled_for_webhook.insert(*kind),
            Move::Resume => (self.stalled, self.stalled_for_webhook) = Default::default(),
            Move::Step => self.world.step(),
            Move::Send(index, fate) => {
                self.watch_and_plan();
                self.send(*index, *fate)?;
            }
            Move::Arrive(_) if self.on_the_way.is_empty() => {}
            Move::Arrive(index) => {
                let write = self.on_the_way.remove(index % self.on_the_way.len());
                self.judge.apply(&mut self.world, &write)?;
            }
            Move::Crash(arriving) => self.crash(*arriving)?,
            Move::KubeVirt => self.world.run_kubevirt(),
            Move::Persist => self.world.persist(),
            Move::Scheduler => self.world.run_scheduler(),
            Move::Rounds(count) => {
                (0..*count).try_for_each(|_| self.round())?;
                naive::compare(&self.world.webhook)?;
            }
            _ => self.change_cluster(next),
        }
        self.judge.look(&self.world, self.on_the_way.is_empty())
    }

    pub fn round(&mut self) -> Result<(), String> {
        self.watch_and_plan();
        while !self.world.outbox.is_empty() {
            self.send(0, Fate::Answered)?;
        }
        let kinds: Vec<_> = Kind::ALL
            .iter()
            .copied()
            .filter(|kind| !self.stalled_for_webhook.contains(kind))
            .collect();
        self.world.deliver_to_webhook(&kinds);
        self.world.persist();
        self.world.run_kubevirt();
        self.world.run_scheduler();
        self.judge.look(&self.world, self.on_the_way.is_empty())?;
        self.world.run_kubelets();
        self.world.collect_garbage();
        Ok(())
    }

    fn watch_and_plan(&mut self) {
        Kind::ALL
            .iter()
            .filter(|kind| !self.stalled.contains(kind))
            .for_each(|kind| self.world.deliver(*kind, usize::MAX));
        self.world.step();
    }

    fn send(&mut self, index: usize, fate: Fate) -> Result<(), String> {
        if self.world.outbox.is_empty() {
            return Ok(());
        }
        let write = self.world.outbox.remove(index % self.world.outbox.len());
        let unknown = Outcome::Unknown { retry_after: None };
        let is_sent = self.world.guards_hold(&write);
        let outcome = match fate {
            _ if !is_sent => Outcome::Withheld,
            Fate::Answered | Fate::Duplicated => self.judge.apply(&mut self.world, &write)?,
            Fate::Unanswered => self.judge.apply(&mut self.world, &write).map(|_| unknown)?,
            Fate::Lost | Fate::Late => unknown,
            Fate::Refused => Outcome::Refused("no".into()),
        };
        self.world.engine.finish(write.id, outcome, self.world.api.now);
        self.on_the_way
            .extend((is_sent && matches!(fate, Fate::Late | Fate::Duplicated)).then_some(write));
        Ok(())
    }

    /// A leader's writes time out before its lease can pass on, so none arrives under the next.
    fn crash(&mut self, arriving: u64) -> Result<(), String> {
        let unsent: Vec<_> = self
            .world
            .outbox
            .iter()
            .filter(|write| self.world.guards_hold(write))
            .cloned()
            .collect();
        for (index, write) in
            std::mem::take(&mut self.on_the_way).into_iter().chain(unsent).enumerate()
        {
            if arriving >> (index % 64) & 1 == 1 {
                self.judge.apply(&mut self.world, &write)?;
            }
        }
        self.world.restart();
        Ok(())
    }

    fn nth(&self, kind: Kind, index: usize) -> Key {
        let count = self.world.api.of_kind(kind).count().max(1);
        self.world
            .api
            .of_kind(kind)
            .nth(index % count)
            .map(|it| it.meta().key.clone())
            .unwrap_or_default()
    }

    /// A policy keeps tenants from editing template claims.
    fn edit_claim(&mut self, index: usize, spec: Value) {
        let key = self.nth(Kind::Claim, index);
        if self.world.api.get::<Claim>(&key).is_some_and(|claim| !claim.is_template) {
            self.world.api.patch(Kind::Claim, &key, &json!({"spec": spec}));
        }
    }

    fn upsert(&mut self, object: Value) {
        let (kind, key) = (kind_of(&object), key_of(&object));
        let patch = if kind == Kind::Node {
            json!({"status": {"allocatable": object["status"]["allocatable"]}})
        } else {
            object.clone()
        };
        if !self.world.api.create(object) {
            self.world.api.patch(kind, &key, &patch);
        }
    }

    fn change_cluster(&mut self, next: &Move) {
        let patch = |play: &mut Self, kind, key: Key, patch: Value| {
            _ = play.world.api.patch(kind, &key, &patch)
        };
        match next {
            Move::Order { name, class, count, for_vm: vm } => {
                let order = claim(name, *count)
                    .spec(json!({"className": class}))
                    .spec(vm.map_or(json!({}), for_vm));
                self.world.admit(order).map(|order| self.world.api.create(order)).ok();
            }
            Move::Recount(index, count) => self.edit_claim(*index, json!({"count": count})),
            Move::Expire(index, seconds) => {
                let time = self.world.api.stamp() + Duration::from_secs(*seconds);
                self.edit_claim(*index, json!({"expiresAt": time}))
            }
            Move::ReleaseAfterIdle(index, span) => {
                self.edit_claim(*index, json!({"releaseAfterIdle": span}))
            }
            Move::StartVm { name, .. } if self.world.api.json(Kind::Vm, &key(name)).is_some() => {
                patch(self, Kind::Vm, key(name), json!({"spec": {"runStrategy": "Always"}}));
            }
            Move::StartVm { name, entries, zone } => {
                let machine =
                    entries.as_ref().map_or_else(|| raw_vm(name, 2), |entries| vm(name, entries));
                self.world.api.create(machine.guest(json!({"nodeSelector": {"zone": zone}})));
            }
            Move::StopVm(name) => patch(self, Kind::Vm, key(name), json!({"spec": halted()})),
            Move::CreatePod { name, entries, is_replicated } => {
                let object =
                    entries.as_ref().map_or_else(|| raw_pod(name, 1), |entries| pod(name, entries));
                self.world.submit(
                    object.with(owned_by(
                        if *is_replicated { "ReplicaSet" } else { "Job" },
                        "owner",
                        "owner",
                    )),
                    None,
                );
            }
            Move::Delete(kind, index) => _ = self.world.api.delete(*kind, &self.nth(*kind, *index)),
            // A stated limit of promise 2: no read shows a launcher that is admitted and not yet stored.
            Move::Remove(Kind::Vmi, index)
                if self.world.is_admitting(&self.nth(Kind::Vmi, *index)) => {}
            Move::Remove(kind, index) => self.world.api.remove(*kind, &self.nth(*kind, *index)),
            Move::EndPod(index) => patch(
                self,
                Kind::Pod,
                self.nth(Kind::Pod, *index),
                json!({"status": {"phase": "Failed"}}),
            ),
            Move::Relabel(kind, index) => {
                let labels = json!({"metadata": {"labels": {"touched": self.world.api.revision.to_string()}}});
                patch(self, *kind, self.nth(*kind, *index), labels);
            }
            Move::Node { name, units } => self.upsert(zoned_node(name, *units)),
            Move::Ready(name, is_ready) => {
                patch(self, Kind::Node, Key::cluster(*name), self.world.readiness(*is_ready))
            }
            Move::Cordon(name, is_on) => patch(
                self,
                Kind::Node,
                Key::cluster(*name),
                json!({"spec": {"unschedulable": is_on}}),
            ),
            Move::Refuse(name) => _ = self.world.refusing.insert((*name).into()),
            Move::Limit(index, limit) => self.upsert(budget_source(*index, *limit)),
            Move::Wait(seconds) => self.world.api.now += Duration::from_secs(*seconds),
            _ => unreachable!("{next:?} is no change to the cluster"),
        }
    }
}
