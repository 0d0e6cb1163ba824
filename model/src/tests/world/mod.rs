//! A cluster in memory, with the real engine and the real admission rules in it.

mod actors;
pub mod api;
pub mod devices;
mod looks;
pub mod naive;
pub mod objects;
mod scheduler;
pub mod stored;
pub mod sums;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use self::api::{Api, Watcher, key_of, kind_of};
use self::objects::{GPU, class, namespace};
use self::scheduler::Scheduler;
use self::stored::text;
use crate::admit::{self, Decision, Halt, Hook, Live, Submission, Verdict};
use crate::ledger::{Change, Ledger};
use crate::objects::{Key, Kind};
use crate::{Action, Engine, Event, Guard, Outcome, Purpose, Rules, Write};

/// Just over the default grace.
pub const GRACE: u64 = 301;

pub struct World {
    pub rules: Rules,
    pub api: Api,
    pub engine: Engine,
    pub engine_watcher: Watcher,
    pub webhook: Ledger,
    pub webhook_watcher: Watcher,
    /// Ours, which is down until [`Self::set_scheduler_up`].
    pub scheduler: Scheduler,
    /// Planned, and not yet sent.
    pub outbox: Vec<Write>,
    pub events: Vec<Event>,
    /// Of all steps so far.
    pub effort: usize,
    /// The writes that only a replan found.
    pub missed: Vec<(Purpose, Key)>,
    /// Admitted and not yet stored, each with the VMI whose launcher it is.
    pub admitted: Vec<(Value, Option<Key>)>,
    /// Of the last object that KubeVirt could not create.
    pub last_refusal: String,
    /// The VMs and VMIs for which KubeVirt was refused, each as it was then.
    refused: BTreeMap<(Kind, Key), Value>,
    /// Nodes on which the scheduler places nothing, for reasons that we cannot see.
    pub refusing: BTreeSet<String>,
    /// Whether kubelets leave deleted pods running.
    pub are_kubelets_slow: bool,
    pub webhook_reads_fail: bool,
    pub is_webhook_down: bool,
    /// Decides for each write whether it fails, and how.
    pub fault: Option<fn(&Write) -> Option<Outcome>>,
    pub most_in_flight: usize,
    /// Set by a story in which a device is allocated twice behind our back.
    pub allows_overlap: bool,
    /// Lets a test show that its checks fail without the live reads.
    pub skips_guards: bool,
}

impl World {
    /// With the namespace `team` and the class `gpu`, settled.
    pub fn new(objects: impl IntoIterator<Item = Value>) -> Self {
        Self::under(Rules::default(), objects)
    }

    pub fn under(rules: Rules, objects: impl IntoIterator<Item = Value>) -> Self {
        let mut world = Self {
            api: Api::default(),
            engine: Engine::new(rules.clone()),
            engine_watcher: Watcher::default(),
            webhook: Ledger::new(rules.clone()),
            webhook_watcher: Watcher::default(),
            scheduler: Scheduler::default(),
            outbox: Vec::new(),
            events: Vec::new(),
            effort: 0,
            missed: Vec::new(),
            admitted: Vec::new(),
            last_refusal: String::new(),
            refusing: BTreeSet::new(),
            are_kubelets_slow: false,
            webhook_reads_fail: false,
            is_webhook_down: false,
            fault: None,
            most_in_flight: usize::MAX,
            refused: BTreeMap::new(),
            skips_guards: false,
            allows_overlap: false,
            rules,
        };
        world.api.now = Timestamp::from_second(1_800_000_000).unwrap();
        world.store([namespace("team"), class("gpu", GPU)].into_iter().chain(objects));
        world
    }

    /// Stores objects past admission, a second apart, in place of any of the same name. Then settles.
    pub fn store(&mut self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            self.api.now += Duration::from_secs(1);
            self.api.remove(kind_of(&object), &key_of(&object));
            self.api.create(object);
        }
        self.settle();
    }

    /// Creates an object through admission, and settles.
    #[track_caller]
    pub fn create(&mut self, object: Value) {
        let object = self.admit(object).unwrap();
        self.store([object]);
    }

    pub fn patch(&mut self, kind: Kind, name: &str, patch: Value) {
        assert!(self.api.patch(kind, &looks::key_in(kind, name), &patch), "{name} did not change");
        self.settle();
    }

    pub fn delete(&mut self, kind: Kind, name: &str) {
        assert!(self.api.delete(kind, &looks::key_in(kind, name)), "there is no {name}");
        self.settle();
    }

    pub fn run_strategy(&mut self, vm: &str, strategy: &str) {
        self.patch(Kind::Vm, vm, json!({"spec": {"runStrategy": strategy}}));
    }

    pub fn recount(&mut self, claim: &str, count: u64) {
        self.patch(Kind::Claim, claim, json!({"spec": {"count": count}}));
    }

    pub fn scale(&mut self, set: &str, replicas: u64) {
        self.patch(Kind::ClaimSet, set, json!({"spec": {"replicas": replicas}}));
    }

    pub fn cordon(&mut self, node: &str, is_cordoned: bool) {
        self.patch(Kind::Node, node, json!({"spec": {"unschedulable": is_cordoned}}));
    }

    pub fn readiness(&self, is_ready: bool) -> Value {
        let status = if is_ready { "True" } else { "Unknown" };
        json!({"status": {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": self.api.stamp()}]}})
    }

    pub fn set_ready(&mut self, node: &str, is_ready: bool) {
        self.patch(Kind::Node, node, self.readiness(is_ready));
    }

    pub fn set_scheduler_up(&mut self, is_up: bool) {
        self.scheduler.is_up = is_up;
        self.engine.observe(Change::SchedulerUp(is_up), self.api.now);
        self.webhook.observe(Change::SchedulerUp(is_up), self.api.now);
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.engine.next_time().into_iter().chain(self.scheduler.next_time()).min()
    }

    /// Lets time pass, stopping wherever the engine asks to.
    pub fn wait(&mut self, seconds: u64) {
        let end = self.api.now + Duration::from_secs(seconds);
        while self.api.now < end {
            self.api.now = self.next_time().map_or(end, |time| time.clamp(self.api.now, end));
            self.settle();
        }
    }

    /// Runs everything until nothing changes, and checks that no wake-up was missed on the way.
    pub fn settle(&mut self) {
        self.run_until_quiet(|world, write| world.send(write));
        // A new workload is told only after a moment that its claim is missing.
        let is_due = |time| time <= self.api.now + Duration::from_secs(2);
        if self.next_time().is_some_and(is_due) && self.api.stored.check_reasons(|_| true).is_err()
        {
            self.api.now += Duration::from_secs(1);
            self.run_until_quiet(|world, write| world.send(write));
        }
        // While writes fail, the cluster is not at rest.
        if self.fault.is_none() {
            naive::compare(self.engine.ledger()).unwrap();
            self.api.stored.check_reasons(|_| true).unwrap();
            self.check_wakes().unwrap();
            self.check_no_device_twice().unwrap();
        }
    }

    /// Plans everything again. That may only renew a reason which another cause has overtaken.
    pub fn check_wakes(&mut self) -> Result<(), String> {
        self.check_replan(false)
    }

    /// The same for a new leader. It does not know what our scheduler has said of the pods that wait, so
    /// it may give an earmark to another of them, or to none, and may delete the empty template claim that had it.
    pub fn check_new_leader(&mut self) -> Result<(), String> {
        let has_asked = |pod: &stored::Pod| pod.is_routed() && pod.node.is_none();
        let may_move_earmarks = self.api.stored.live_pods().any(has_asked);
        self.check_replan(may_move_earmarks)
    }

    fn check_replan(&mut self, may_move_earmarks: bool) -> Result<(), String> {
        self.engine.replan();
        self.step();
        let stored = &self.api.stored;
        // One whose reason has been overtaken by a lack of units may have starved longest.
        let begins_to_starve = |write: &Write| {
            let (Action::PatchStatus(patch), Kind::Claim) = (&write.action, write.kind) else {
                return None;
            };
            let old = stored.claims.get(&write.key)?;
            (matches!(old.reason.as_deref(), Some("NodeResources" | "NodeRejected"))
                && stored::Claim::of(patch).reason.as_deref() == Some("Capacity"))
            .then_some(&old.class)
        };
        let contested: Vec<_> = self.outbox.iter().filter_map(begins_to_starve).collect();
        let is_renewal = |write: &&Write| {
            if write.purpose == Purpose::DeleteTemplate {
                return may_move_earmarks && stored.claims[&write.key].held == 0;
            }
            let Action::PatchStatus(patch) = &write.action else { return false };
            let had_reason = match write.kind {
                Kind::Claim => stored.claims.get(&write.key).is_some_and(|old| {
                    let keeps_earmark = old.earmark == text(&patch["status"]["earmarkedNode"]);
                    old.reason.is_some()
                        && (keeps_earmark || may_move_earmarks || contested.contains(&&old.class))
                }),
                Kind::ClaimSet => {
                    stored.sets.get(&write.key).is_some_and(|old| old.reason.is_some())
                }
                _ => stored.pods.get(&write.key).is_some_and(|old| old.reason.is_some()),
            };
            had_reason && self.api.is_about_reason(write)
        };
        let missed = self.outbox.iter().find(|write| !is_renewal(write)).map(|write| {
            format!("a wake-up was missed: {:?} {}: {:?}", write.purpose, write.key, write.action)
        });
        self.run_until_quiet(|world, write| world.send(write));
        missed.map_or(Ok(()), Err)?;
        self.check_nothing_missed()
    }

    /// By the engine's own count, over all replans so far.
    pub fn check_nothing_missed(&self) -> Result<(), String> {
        self.missed.first().map_or(Ok(()), |write| Err(format!("a replan found {write:?}")))
    }

    pub fn run_until_quiet(&mut self, mut send: impl FnMut(&mut Self, &Write) -> Outcome) {
        for _ in 0..300 {
            let before = self.api.revision;
            Kind::ALL.iter().for_each(|kind| self.deliver(*kind, usize::MAX));
            self.step();
            let writes = std::mem::take(&mut self.outbox);
            for write in &writes {
                let outcome = send(self, write);
                self.engine.finish(write.id, outcome, self.api.now);
            }
            self.run_others();
            if self.api.revision == before && writes.is_empty() {
                match self.next_time().filter(|time| *time <= self.api.now + Duration::from_secs(1))
                {
                    Some(time) => self.api.now = self.api.now.max(time),
                    None => return,
                }
            }
        }
        self.step();
        panic!("the cluster never comes to rest: {:#?}", self.outbox);
    }

    pub fn run_others(&mut self) {
        self.deliver_to_webhook(Kind::ALL);
        self.run_kubevirt();
        self.persist();
        self.run_scheduler();
        self.run_kubelets();
        self.collect_garbage();
    }

    pub fn deliver(&mut self, kind: Kind, most: usize) {
        for change in std::iter::from_fn(|| self.engine_watcher.next(&self.api, kind)).take(most) {
            self.engine.observe(change, self.api.now);
        }
    }

    pub fn deliver_to_webhook(&mut self, kinds: &[Kind]) {
        for kind in kinds.iter().filter(|kind| **kind != Kind::Vm) {
            while let Some(change) = self.webhook_watcher.next(&self.api, *kind) {
                self.webhook.observe(change, self.api.now);
            }
        }
    }

    pub fn step(&mut self) {
        let step =
            self.engine.step(self.api.now, self.most_in_flight.saturating_sub(self.outbox.len()));
        self.outbox.extend(step.writes);
        self.events.extend(step.events);
        self.missed.extend(step.missed);
        self.scheduler.answers.extend(step.answers);
        self.effort += step.effort;
    }

    pub fn guards_hold(&self, write: &Write) -> bool {
        let holds = |guard: &Guard| {
            if matches!(guard, Guard::WebhookAnswers(_)) && self.is_webhook_down {
                return false;
            }
            let found: Option<Vec<_>> =
                guard.reads().iter().map(|read| self.api.read(read)).collect();
            found.is_some_and(|found| guard.holds(&found.concat()))
        };
        (self.skips_guards && write.action != Action::Confirm) || write.guards.iter().all(holds)
    }

    pub fn send(&mut self, write: &Write) -> Outcome {
        if !self.guards_hold(write) {
            return Outcome::Withheld;
        }
        if write.action == Action::Confirm {
            return Outcome::Unchanged;
        }
        let fault = self.fault.and_then(|fault| fault(write));
        let outcome = fault.unwrap_or_else(|| self.api.apply(write));
        assert_ne!(outcome, Outcome::Unchanged, "{write:?}");
        self.events.extend(write.event.clone().filter(|_| outcome == Outcome::Applied));
        outcome
    }

    /// A new leader.
    pub fn restart(&mut self) {
        let Engine { skips_booking, skips_offers, .. } = self.engine;
        (self.engine, self.engine_watcher) = (Engine::new(self.rules.clone()), Watcher::default());
        (self.engine.skips_booking, self.engine.skips_offers) = (skips_booking, skips_offers);
        self.outbox.clear();
        self.scheduler.lose_calls();
        self.engine.observe(Change::SchedulerUp(self.scheduler.is_up), self.api.now);
    }

    pub fn review(
        &self,
        hook: Hook,
        username: &str,
        object: &Value,
        old_object: &Value,
    ) -> Result<Verdict, String> {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
        let (mut live, request) = (
            Live::default(),
            Submission { namespace, username, object, old_object, now: self.api.now },
        );
        loop {
            match admit::admit(hook, &self.webhook, &live, &request) {
                Ok(verdict) => return Ok(verdict),
                Err(Halt::Malformed(why)) => return Err(why),
                Err(Halt::Read(reads)) => {
                    for read in reads {
                        live.insert(
                            read.clone(),
                            self.api.read(&read).filter(|_| !self.webhook_reads_fail),
                        );
                    }
                }
            }
        }
    }

    pub fn kubevirt_controller(&self) -> String {
        self.rules.kubevirt_controller(self.api.all())
    }

    /// The object as all our hooks leave it, or their refusal. KubeVirt creates what has its label.
    pub fn admit(&self, object: Value) -> Result<Value, String> {
        let is_launcher = object["metadata"]["labels"]["kubevirt.io"].is_string();
        let username = if is_launcher { self.kubevirt_controller() } else { "tenant".into() };
        let hooks: &[Hook] = match kind_of(&object) {
            Kind::Pod => &[Hook::MutatePod, Hook::ValidatePod],
            Kind::Vmi => &[Hook::MutateVmi],
            Kind::Claim => &[Hook::ValidateClaim],
            Kind::ClaimSet => &[Hook::ValidateClaimSet],
            _ => &[],
        };
        if self.is_webhook_down && !hooks.is_empty() {
            return Err("failed calling webhook: connection refused".into());
        }
        hooks.iter().try_fold(object, |object, hook| {
            match self.review(*hook, &username, &object, &Value::Null)?.decision {
                Decision::Allow => Ok(object),
                Decision::Change(changed) => Ok(changed),
                Decision::Refuse(message) => Err(message),
            }
        })
    }
}
