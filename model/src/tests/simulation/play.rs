//! Makes the moves of a history.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::json;

use super::changes::{budget_source, zoned_node};
use super::history::{NAMESPACES, NODES};
use super::judge::Judge;
use super::moves::{Fate, Move};
use crate::objects::Kind;
use crate::tests::world::objects::*;
use crate::tests::world::{World, naive};
use crate::{Action, Outcome, Rules, WhenNotReady, Write};

/// The API server is told each write's deadline, so none is stored later than this after it was sent.
const LATEST_ARRIVAL: Duration = Duration::from_secs(14);

pub const MOVE_TIME: Duration = Duration::from_millis(200);

/// A safeguard to switch off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    None,
    NoBooking,
    NoVersions,
    NoLiveReads,
    NoOffers,
    /// A new leader does not find the placement that the old one stored.
    NoPlacement,
}

pub struct Play {
    pub world: World,
    pub judge: Judge,
    /// Writes that may yet reach the API server, and when they were sent.
    pub on_the_way: Vec<(Write, Timestamp)>,
    /// The namespace to which every write fails, and how.
    pub broken: Option<(&'static str, Fate)>,
    /// A line for each write that was planned, if that is asked for.
    pub transcript: Option<String>,
    /// Decides what goes wrong with our scheduler. Half of the histories have none.
    pub scheduler_faults: Option<Rng>,
    /// Whether the last step used up the limit on writes in flight.
    pub is_at_limit: bool,
    /// Whether all is planned again in the middle of the history too. That renews reasons, so half do without.
    replans: bool,
    forgets_placements: bool,
    stalled: BTreeSet<Kind>,
    stalled_for_webhook: BTreeSet<Kind>,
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
            protects_nodes: super::history::shares_idle_units(seed),
            ..Rules::default()
        };
        let mut world = World::under(rules, objects);
        if rng.u8(..4) == 0 {
            world.most_in_flight = rng.usize(1..4);
        }
        world.engine.skips_booking = sabotage == Sabotage::NoBooking;
        world.engine.skips_offers = sabotage == Sabotage::NoOffers;
        world.api.ignores_versions = sabotage == Sabotage::NoVersions;
        world.skips_guards = sabotage == Sabotage::NoLiveReads;
        let scheduler_faults = (seed % 4 >= 2).then(|| rng.fork());
        world.set_scheduler_up(scheduler_faults.is_some());
        let judge = Judge::new(&world);
        Self {
            world,
            judge,
            on_the_way: Vec::new(),
            broken: None,
            transcript: None,
            scheduler_faults,
            is_at_limit: false,
            replans: seed % 2 == 1,
            forgets_placements: sabotage == Sabotage::NoPlacement,
            stalled: BTreeSet::new(),
            stalled_for_webhook: BTreeSet::new(),
        }
    }

    pub fn make(&mut self, next: &Move) -> Result<(), String> {
        self.world.api.now += MOVE_TIME;
        self.drop_overdue();
        self.disturb_scheduler();
        match next {
            Move::Deliver(kind, most) => self.world.deliver(*kind, *most),
            Move::Relist(kind) => {
                let change = self.world.engine_watcher.relist(&self.world.api, *kind);
                self.world.engine.observe(change, self.world.api.now);
            }
            Move::Stall(kind) => _ = self.stalled.insert(*kind),
            Move::StallWebhook(kind) => _ = self.stalled_for_webhook.insert(*kind),
            Move::Resume => (self.stalled, self.stalled_for_webhook) = Default::default(),
            Move::Step => self.plan()?,
            Move::Send(index, fate) => {
                self.watch_and_plan()?;
                self.send(*index, *fate)?;
            }
            Move::Arrive(_) if self.on_the_way.is_empty() => {}
            Move::Arrive(index) => {
                let (write, _) = self.on_the_way.remove(index % self.on_the_way.len());
                self.judge.apply(&mut self.world, &write)?;
            }
            Move::Crash(arriving) => self.crash(*arriving)?,
            Move::KubeVirt => self.world.run_kubevirt(),
            Move::Persist => self.world.persist(),
            Move::Scheduler => self.world.run_scheduler(),
            Move::Rounds(count) => {
                if self.replans {
                    self.world.engine.replan();
                }
                (0..*count).try_for_each(|_| self.round())?;
                naive::compare(&self.world.webhook)?;
            }
            _ => self.change_cluster(next),
        }
        self.world.check_nothing_missed()?;
        self.judge.look(&self.world, self.on_the_way.is_empty())
    }

    fn disturb_scheduler(&mut self) {
        let (Some(rng), world) = (&mut self.scheduler_faults, &mut self.world) else { return };
        match rng.u8(..100) {
            0..2 => world.scheduler.restart(),
            2..5 => world.repeat_last_bind(),
            5..8 => world.scheduler.delays_binds = true,
            8..20 => world.scheduler.delays_binds = false,
            20 => world.set_scheduler_up(false),
            21..31 => world.set_scheduler_up(true),
            _ => {}
        }
    }

    pub fn round(&mut self) -> Result<(), String> {
        self.watch_and_plan()?;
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

    fn watch_and_plan(&mut self) -> Result<(), String> {
        Kind::ALL
            .iter()
            .filter(|kind| !self.stalled.contains(kind))
            .for_each(|kind| self.world.deliver(*kind, usize::MAX));
        self.plan()
    }

    pub fn plan(&mut self) -> Result<(), String> {
        let before = self.world.outbox.len();
        self.world.step();
        self.is_at_limit = self.world.outbox.len() >= self.world.most_in_flight;
        if let Some(transcript) = &mut self.transcript {
            for Write { key, purpose, action, guards, event, .. } in &self.world.outbox[before..] {
                let event = event.as_ref().map(|event| (event.reason, &event.message));
                let purpose = purpose.label();
                *transcript += &format!("{purpose} {key} {action:?} {} {event:?}\n", guards.len());
            }
        }
        self.judge.planned(&self.world, &self.world.outbox[before..])
    }

    fn drop_overdue(&mut self) {
        let now = self.world.api.now;
        self.on_the_way.retain(|(_, sent)| *sent + LATEST_ARRIVAL > now);
    }

    fn send(&mut self, index: usize, fate: Fate) -> Result<(), String> {
        if self.world.outbox.is_empty() {
            return Ok(());
        }
        let write = self.world.outbox.remove(index % self.world.outbox.len());
        let unknown = Outcome::Unknown { retry_after: None };
        let is_sent = self.world.guards_hold(&write);
        let fate = match self.broken {
            Some((namespace, fate)) if write.key.namespace == namespace => fate,
            _ => fate,
        };
        let outcome = match fate {
            _ if !is_sent => Outcome::Withheld,
            _ if write.action == Action::Confirm => Outcome::Unchanged,
            Fate::Answered | Fate::Duplicated => self.judge.apply(&mut self.world, &write)?,
            Fate::Unanswered => self.judge.apply(&mut self.world, &write).map(|_| unknown)?,
            Fate::Lost | Fate::Late => unknown,
            Fate::Refused => Outcome::Refused("no".into()),
        };
        self.judge.answered(&write, &outcome);
        self.world.engine.finish(write.id, outcome, self.world.api.now);
        if is_sent && matches!(fate, Fate::Late | Fate::Duplicated) {
            self.on_the_way.push((write, self.world.api.now));
        }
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
        for (index, write) in std::mem::take(&mut self.on_the_way)
            .into_iter()
            .map(|(write, _)| write)
            .chain(unsent)
            .enumerate()
        {
            if arriving >> (index % 64) & 1 == 1 {
                self.judge.apply(&mut self.world, &write)?;
            }
        }
        for key in Vec::from_iter(
            self.world.api.stored.sets.keys().filter(|_| self.forgets_placements).cloned(),
        ) {
            self.world.api.patch(Kind::ClaimSet, &key, &json!({"status": {"placement": null}}));
        }
        self.world.restart();
        self.judge.restart();
        Ok(())
    }
}
