//! Promises 1 to 4, judged on the API server's objects at every write and after every move.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::idle;
use crate::ledger::{BudgetId, Limit};
use crate::objects::{Budget, Claim, Class, Key, Kind, Name, Node, Pod, Tenant};
use crate::tests::world::api::Api;
use crate::tests::world::{World, naive};
use crate::{Action, Outcome, Write};

type Limits = BTreeMap<(BudgetId, Limit), u64>;

/// No controller can act on what it has not seen, so a write is held to the most that was served or
/// allowed since the controller last knew everything and had nothing under way.
#[derive(Default)]
pub struct Judge {
    most_served: BTreeMap<(Name, Name), u64>,
    most_allowed: Limits,
    /// Nodes that have been down or gone, or have served less than before.
    failed: BTreeSet<Name>,
    nodes: BTreeMap<Name, Node>,
    /// Admitted pods whose pins have been judged.
    seen: BTreeSet<Key>,
    /// Of the writes that were stored.
    pub purposes: BTreeSet<&'static str>,
}

pub fn limits(api: &Api) -> Limits {
    let of_tenants = api.all::<Tenant>().flat_map(|tenant| {
        let limit = |key: &Name| {
            key.strip_prefix("gpu.cozystack.io/").map_or(Limit::Raw(key.clone()), Limit::of_key)
        };
        let id = BudgetId::Tenant(tenant.namespace().unwrap());
        tenant
            .quotas
            .iter()
            .flatten()
            .map(move |(key, most)| ((id.clone(), limit(key)), most.clone().unwrap()))
    });
    let of_budgets = api.all::<Budget>().flat_map(|budget| {
        let id = BudgetId::Selector(budget.meta.name().clone());
        budget
            .quotas
            .iter()
            .map(move |(key, most)| ((id.clone(), Limit::of_key(key)), most.clone().unwrap()))
    });
    of_tenants.chain(of_budgets).collect()
}

/// Whether the claim's consumer runs on all units that it holds of the resource.
fn is_all_in_use(api: &Api, claim: &Claim, resource: &Name) -> bool {
    let Some(id) = claim.status.attached.as_ref().map(|consumer| consumer.id()) else {
        return false;
    };
    let held: u64 = naive::claims_with(api, resource)
        .filter(|it| it.is_attached_to(&id))
        .map(|it| it.status.held)
        .sum();
    let is_user =
        |pod: &&Pod| pod.consumer().as_ref() == Some(&id) && pod.node.as_ref() == claim.home();
    api.all::<Pod>().filter(is_user).any(|pod| pod.requests.get(resource) >= held)
}

pub fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

impl Judge {
    pub fn new(world: &World) -> Self {
        let mut judge = Self::default();
        judge.look(world, true).unwrap();
        judge
    }

    pub fn look(&mut self, world: &World, is_network_empty: bool) -> Result<(), String> {
        let api = &world.api;
        let is_current = |kinds: &[Kind]| {
            is_network_empty
                && world.engine.is_idle()
                && kinds.iter().all(|kind| world.engine_watcher.is_current(api, *kind))
        };
        if is_current(&[Kind::Node]) {
            self.most_served.clear();
        }
        let is_fresh = is_current(&[Kind::Tenant, Kind::Budget]);
        for (key, limit) in limits(api) {
            let most = self.most_allowed.entry(key).or_insert(u64::MAX);
            *most = if is_fresh { limit } else { limit.max(*most) };
        }
        for node in api.all::<Node>() {
            for resource in api.all::<Class>().map(|class| &class.spec.resource) {
                let most = self
                    .most_served
                    .entry((node.meta.name().clone(), resource.clone()))
                    .or_default();
                *most = naive::served(api, node, resource).max(*most);
            }
        }
        for (name, old) in &self.nodes {
            let is_sound = |new: &Node| {
                new.down_since.is_none()
                    && old.allocatable.iter().all(|(it, had)| new.allocatable.get(it) >= had)
            };
            self.failed
                .extend((!api.get(&old.meta.key).is_some_and(is_sound)).then(|| name.clone()));
        }
        self.nodes =
            api.all::<Node>().map(|node| (node.meta.name().clone(), node.clone())).collect();
        self.judge_admissions(world)?;
        self.judge_running(api)
    }

    /// Stores a write, and judges what it did.
    pub fn apply(&mut self, world: &mut World, write: &Write) -> Result<Outcome, String> {
        let (claim, pod) = (
            world.api.get::<Claim>(&write.key).cloned(),
            world.api.get::<Pod>(&write.key).cloned(),
        );
        let outcome = world.api.apply(write);
        self.purposes.extend((outcome == Outcome::Applied).then_some(write.purpose));
        let api = &world.api;
        match (write.kind, claim, pod) {
            _ if outcome != Outcome::Applied => {}
            (Kind::Claim, Some(old), _) => {
                let new = api.get::<Claim>(&write.key);
                self.judge_taking(api, &old, new, write)?;
                new.map_or(Ok(()), |new| idle::judge_repacking(api, &old, new))?;
                new.map_or(Ok(()), |new| self.judge_booking(api, &old, new))?;
            }
            (Kind::Pod, _, Some(old)) if matches!(write.action, Action::Delete { .. }) => {
                ensure(old.node.is_none(), || {
                    format!("promise 4: the running pod {} was deleted", write.key)
                })?;
            }
            (Kind::Pod, _, Some(old)) if old.is_gated() => {
                api.get(&write.key).map_or(Ok(()), |new| self.judge_pin(api, new))?
            }
            _ => {}
        }
        Ok(outcome)
    }

    fn judge_booking(&self, api: &Api, old: &Claim, new: &Claim) -> Result<(), String> {
        ensure(new.status.held <= old.status.held.max(new.count), || {
            format!("{} holds more than it asks for", new.meta.key)
        })?;
        let (key, resource) =
            (&new.meta.key, &naive::class_of(api, &new.class).unwrap().spec.resource);
        if let Some(node) =
            new.home().filter(|node| old.home() != Some(node) || new.status.held > old.status.held)
        {
            let (held, served) = (
                naive::held(api, node, resource),
                self.most_served.get(&(node.clone(), resource.clone())),
            );
            ensure(served.is_some_and(|served| held <= *served), || {
                format!("promise 1: {key} makes {held} held on {node}, which serves {served:?}")
            })?;
        }
        for ((budget, limit), most) in
            self.most_allowed.iter().filter(|_| new.status.held > old.status.held)
        {
            // A raw key has counted a running pod's units before a claim took them over.
            let is_counted = matches!(limit, Limit::Raw(_)) && is_all_in_use(api, new, resource);
            if naive::contains(api, budget, &key.namespace)
                && naive::counts(api, limit, &new.class)
                && !is_counted
            {
                let used = naive::claimed(api, budget, limit);
                ensure(used <= *most, || {
                    format!(
                        "promise 3: {key} makes {used} of {limit} in {budget}, which allows {most}"
                    )
                })?;
            }
        }
        Ok(())
    }

    /// A claim stays with a pod that has been let onto it, and an idle one stays held, unless its node fails.
    fn judge_taking(
        &self,
        api: &Api,
        old: &Claim,
        new: Option<&Claim>,
        write: &Write,
    ) -> Result<(), String> {
        let (Some(node), key) = (old.home(), &old.meta.key) else { return Ok(()) };
        if new.is_some_and(Claim::is_lost) {
            return ensure(self.failed.contains(node), || {
                format!("promise 4: {key} is Lost on the sound node {node}")
            });
        }
        let is_kept = old.is_template
            || old.meta.is_deleting
            || new.is_some_and(|new| {
                new.status.held >= old.status.held || idle::may_give_up(api, old, new)
            });
        ensure(is_kept, || format!("promise 2: {key} lost its units by {}", write.purpose))?;
        let is_user = |pod: &&Pod| {
            !pod.has_ended
                && !pod.is_gated()
                && pod.consumer().is_some_and(|id| old.is_attached_to(&id))
        };
        let Some(pod) = api.all::<Pod>().find(is_user) else { return Ok(()) };
        let stays = new.is_some_and(|new| {
            new.home() == Some(node) && new.status.attached == old.status.attached
        });
        // A claim `for` the VM is about to hold these very units.
        let gives_way = old.is_template
            && write.purpose == "release"
            && pod.node.is_some()
            && pod.vmi.is_some()
            && pod.annotation.is_none();
        ensure(stays || gives_way, || {
            format!("promise 4: {key} was taken from under {} by {}", pod.meta.key, write.purpose)
        })
    }

    fn judge_admissions(&mut self, world: &World) -> Result<(), String> {
        let pods = world.admitted.iter().filter(|(object, _)| object["kind"] == "Pod");
        for pod in pods.map(|(object, _)| Pod::deserialize(object).unwrap()) {
            if self.seen.insert(pod.meta.key.clone()) {
                self.judge_pin(&world.api, &pod)?;
            }
        }
        Ok(())
    }

    /// A pod is at the gate, or pinned to where its own claims hold all that it asks for.
    fn judge_pin(&self, api: &Api, pod: &Pod) -> Result<(), String> {
        for resource in
            api.all::<Class>().map(|class| &class.spec.resource).filter(|_| !pod.is_gated())
        {
            let is_its = |claim: &&Claim| {
                claim.is_attached_to(&pod.consumer().unwrap())
                    && claim.home().is_some()
                    && claim.home() == pod.our_pin()
            };
            let held: u64 = naive::claims_with(api, resource)
                .filter(is_its)
                .map(|claim| claim.status.held)
                .sum();
            let asked = pod.requests.get(resource);
            ensure(asked <= held, || {
                format!(
                    "promise 2: {} was let go with {asked} of {resource}, and holds {held}",
                    pod.meta.key
                )
            })?;
        }
        Ok(())
    }

    /// On a node that has never failed, the units of all claims and all other pods are there together.
    fn judge_running(&self, api: &Api) -> Result<(), String> {
        for resource in api.all::<Class>().map(|class| &class.spec.resource) {
            let uncovered = naive::uncovered(api, resource);
            for node in api.all::<Node>().filter(|node| !self.failed.contains(node.meta.name())) {
                let name = node.meta.name();
                let loose: u64 = uncovered
                    .iter()
                    .filter(|(pod, ..)| pod.node.as_ref() == Some(name))
                    .map(|it| it.1)
                    .sum();
                let (held, served) =
                    (naive::held(api, name, resource), naive::served(api, node, resource));
                ensure(loose == 0 || held + loose <= served, || {
                    format!(
                        "promise 2: pods run on {loose} units of {name} beside {held} held, of {served}"
                    )
                })?;
            }
        }
        Ok(())
    }
}
