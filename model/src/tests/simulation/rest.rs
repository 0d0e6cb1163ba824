//! The end of a history: once the faults stop, all that fits runs, all that waits says why, and nothing is left behind.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;

use super::fits::{Want, fitting_node, wants};
use super::idle;
use super::judge::ensure;
use super::moves::Move;
use super::play::{MOVE_TIME, Play};
use super::{loans, placeholders, sets};
use crate::WhenNotReady;
use crate::objects::{Key, Kind};
use crate::tests::world::naive;
use crate::tests::world::objects::{launcher_of, vmi_of};
use crate::tests::world::stored::{Node, Pod};

/// How long one namespace's failing writes may keep another's waiter from units that are free.
const LONGEST_DELAY: Duration = Duration::from_mins(2);

impl Play {
    pub fn come_to_rest(&mut self) -> Result<(), String> {
        self.make(&Move::Resume)?;
        while !self.on_the_way.is_empty() {
            self.make(&Move::Arrive(0))?;
        }
        let refused = std::mem::take(&mut self.world.refusing);
        (self.world.scheduler.delays_binds, self.world.are_kubelets_slow) = (false, false);
        self.world.set_scheduler_up(self.scheduler_faults.is_some());
        if let Some((namespace, _)) = self.broken {
            self.check_others_go_on(namespace, &refused)?;
        }
        self.broken = None;
        self.run_out()?;
        naive::compare(self.world.engine.ledger())?;
        self.check_waiters()?;
        idle::check_at_rest(&self.world.api, &self.judge.owners)?;
        self.judge.orders.check_at_rest(&self.world.api.stored, &self.judge.owners)?;
        loans::check_at_rest(&self.world.api)?;
        placeholders::check_at_rest(&self.world)?;
        self.check_refused()?;
        // Only now, since it writes what it finds missing.
        self.world.check_wakes()?;

        // Promise 6: a new leader finds nothing to do.
        self.world.restart();
        self.judge.restart();
        Kind::ALL.iter().for_each(|kind| self.world.deliver(*kind, usize::MAX));
        self.world
            .check_new_leader()
            .map_err(|fault| format!("promise 6: after a restart, {fault}"))?;

        self.clear(&[Kind::Vm, Kind::Vmi, Kind::Pod])?;
        let mut claims = self.world.api.stored.all_claims();
        if let Some(claim) =
            claims.find(|it| it.is_template || it.has_our_finalizer || it.attached.is_some())
        {
            return Err(format!("a claim outlives all consumers: {claim:?}"));
        }
        drop(claims);
        ensure(self.world.api.stored.sets.values().all(|set| !set.is_for_gang), || {
            "a claim set outlives its gang".into()
        })?;
        self.clear(&[Kind::ClaimSet, Kind::Claim])?;
        placeholders::check_at_rest(&self.world)?;
        let classes = &self.world.api.stored.classes;
        ensure(classes.values().all(|it| !it.has_finalizer), || {
            "a class keeps its finalizer".into()
        })
    }

    fn clear(&mut self, kinds: &[Kind]) -> Result<(), String> {
        for kind in kinds {
            let keys: Vec<_> =
                self.world.api.of_kind(*kind).map(|object| object.meta().key.clone()).collect();
            keys.iter().for_each(|key| self.world.api.remove(*kind, key));
        }
        self.run_out()
    }

    /// Runs until nothing changes and no timer is left.
    fn run_out(&mut self) -> Result<(), String> {
        for round in 0..600 {
            if round == 590 {
                self.transcript = Some(String::new());
            }
            if round >= 300 {
                self.halt_vms_that_are_too_large();
            }
            let before = self.world.api.revision;
            self.round()?;
            if self.world.api.revision == before && self.world.admitted.is_empty() {
                self.plan()?;
                match self.world.next_time() {
                    _ if !self.world.outbox.is_empty() => {}
                    Some(time) => {
                        self.world.api.now = time.max(self.world.api.now + Duration::from_millis(1))
                    }
                    None => return Ok(()),
                }
            }
        }
        Err(format!(
            "the cluster never comes to rest. Its last writes:\n{}",
            self.transcript.take().unwrap_or_default()
        ))
    }

    /// Under `deny` a node is chosen before the launcher shows its size. A VM whose launcher then finds too little
    /// memory is tried again every quarter of an hour, until its owner gives up.
    fn halt_vms_that_are_too_large(&mut self) {
        let stored = &self.world.api.stored;
        let is_too_large = |pod: &&Pod| {
            let pin =
                pod.pin.as_ref().filter(|_| pod.node.is_none()).and_then(|it| stored.node(it));
            pin.is_some_and(|node| !stored.has_room_beside_gpus(pod, node))
        };
        let pods = stored.live_pods().filter(is_too_large);
        let vmis = pods.filter_map(|pod| stored.vmis.values().find(|it| it.uid == pod.consumer));
        let is_denied = self.world.rules.when_not_ready == WhenNotReady::Deny;
        for key in Vec::from_iter(vmis.filter(|_| is_denied).map(|vmi| vmi.key.clone())) {
            self.world.api.patch(Kind::Vm, &key, &json!({"spec": {"runStrategy": "Halted"}}));
        }
    }

    /// While one namespace's writes fail, no waiter of another fits for long without being served.
    fn check_others_go_on(
        &mut self,
        broken: &str,
        refused: &BTreeSet<String>,
    ) -> Result<(), String> {
        let (mut fitting_since, end) =
            (BTreeMap::new(), self.world.api.now + LONGEST_DELAY * 3 / 2);
        while self.world.api.now < end {
            self.round()?;
            let (now, pods) = (self.world.api.now, &self.world.api.stored.pods);
            // A node on which the scheduler refused a pod is skipped for longer than this.
            let is_rejected = |key: &Key| {
                pods.get(key).is_some_and(|pod| pod.reason.as_deref() == Some("NodeRejected"))
            };
            let fitting = self
                .fitting_waiters(refused)
                .into_iter()
                .filter(|(key, _)| key.namespace != broken && !is_rejected(key));
            let since =
                |(key, _): (Key, _)| (key.clone(), *fitting_since.get(&key).unwrap_or(&now));
            fitting_since = fitting.map(since).collect();
            if let Some((key, _)) = fitting_since.iter().find(|(_, it)| **it + LONGEST_DELAY < now)
            {
                return Err(format!("isolation: {key} fits, and waits behind writes to {broken}"));
            }
            // A controller that is at its limit goes on as soon as a write has ended.
            self.world.api.now += if self.is_at_limit { MOVE_TIME } else { Duration::from_secs(3) };
        }
        Ok(())
    }

    fn check_waiters(&self) -> Result<(), String> {
        let stored = &self.world.api.stored;
        stored.check_reasons(|_| true)?;
        if let Some((key, node)) = self.fitting_waiters(&BTreeSet::new()).first() {
            return Err(format!("idle units: {key} waits, but fits {node}"));
        }
        match stored.all_claims().find(|claim| claim.has_our_finalizer != claim.attached.is_some())
        {
            Some(claim) => {
                Err(format!("only attached claims carry the finalizer, and all of them: {claim:?}"))
            }
            None => Ok(()),
        }
    }

    /// The pods and the claims that wait, each with a node that could serve it. For pods, that is none of `skipped`.
    fn fitting_waiters(&self, skipped: &BTreeSet<String>) -> Vec<(Key, String)> {
        let stored = &self.world.api.stored;
        let suits = |pod: &Pod, node: &Node| {
            !skipped.contains(&node.name)
                && stored.suits(pod, node)
                && placeholders::leave_room_for(stored, pod, node)
        };
        let pods = stored.live_pods().filter(|pod| pod.waits_for_us()).filter_map(|pod| {
            let wants = wants(stored, pod)?;
            let claims = || wants.iter().filter_map(|want| want.claim);
            let suits = |node: &Node| {
                suits(pod, node) && claims().all(|claim| sets::is_with_its_set(stored, claim, node))
            };
            Some((&pod.key, fitting_node(stored, &pod.key.namespace, &wants, suits)?))
        });
        let claims = stored.all_claims().filter(|it| it.home.is_none() && !it.is_released());
        let claims = claims.filter(|claim| stored.stands_alone(claim)).filter_map(|claim| {
            let suits = |node: &Node| self.judge.owners.suits(stored, &claim.key, node);
            Some((
                &claim.key,
                fitting_node(stored, &claim.key.namespace, &[Want::of(claim)], suits)?,
            ))
        });
        pods.chain(claims).map(|(key, node)| (key.clone(), node.into())).collect()
    }

    /// KubeVirt does not try again by itself, so whatever it could create now has not been woken.
    fn check_refused(&self) -> Result<(), String> {
        let (world, stored) = (&self.world, &self.world.api.stored);
        let is_refused = |json: &&serde_json::Value| json["status"]["conditions"][0].is_object();
        let vms = stored.vms.keys().filter(|key| !stored.vmis.contains_key(key));
        let vms = vms.filter_map(|key| world.api.json(Kind::Vm, key));
        let vmis = stored.vmis.keys().filter_map(|key| world.api.json(Kind::Vmi, key));
        let vmis_to_create = vms.filter(|vm| vm["spec"]["runStrategy"] != "Halted").map(vmi_of);
        match vmis_to_create
            .chain(vmis.filter(is_refused).map(launcher_of))
            .find_map(|it| world.admit(it).ok())
        {
            Some(object) => {
                Err(format!("retry: KubeVirt was not woken to create {}", object["metadata"]))
            }
            None => Ok(()),
        }
    }
}
