//! Why a claim, VM or pod waits. The reason is the controller's, and the numbers are of this moment.
//!
//! A ledger of one namespace and the classes is enough. With all kinds, the answer has the nodes too.

use std::collections::BTreeMap;

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::WAITING;
use gpuclaim_api::names::SCHEDULING_GATE;
use jiff::Timestamp;
use serde::Serialize;

use super::{BudgetView, NodeGroup, reference};
use crate::ledger::{Consumer, Ledger, Link, Source};
use crate::objects::{Claim, Condition, Key, Kind, Name, Pod, Vm, Vmi};
use crate::schedule::Request;
use crate::words::{listed, units};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Why {
    /// Words that follow the object's name.
    pub state: String,
    pub waits: bool,
    /// What the controller says.
    pub causes: Vec<Cause>,
    /// Sentences about what may surprise its owner, whether or not it waits.
    pub notes: Vec<String>,
    pub asked: Vec<Asked>,
    pub budgets: Vec<BudgetNeed>,
    /// Empty unless the ledger knows the whole cluster.
    pub nodes: Vec<NodeGroup>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cause {
    pub reason: Name,
    pub message: Name,
    pub since: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Asked {
    pub class: Name,
    pub units: u64,
    /// How many of them are held already.
    pub held: u64,
    pub free: Option<u64>,
    pub max_free_per_node: Option<u64>,
    /// Its place in the class's queue, from 1. `None` if it is not in it, or too far back for a tenant to see.
    pub place: Option<usize>,
    /// How many orders wait for the class.
    pub queue_length: usize,
}

/// One limit that the order counts against.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BudgetNeed {
    pub budget: String,
    pub key: Name,
    pub limit: u64,
    pub used: u64,
    pub asked: u64,
    /// By how many units the order is too large.
    pub over: u64,
}

impl Why {
    pub(super) fn settled(state: impl Into<String>) -> Self {
        Self { state: state.into(), ..Self::default() }
    }

    pub(super) fn waiting<'a>(
        state: &str,
        conditions: impl IntoIterator<Item = &'a Condition>,
    ) -> Self {
        let mut causes = Vec::<Cause>::new();
        for Condition { reason, message, last_transition_time, .. } in conditions {
            if causes.iter().all(|known| known.message != *message) {
                let (reason, message) = (reason.clone(), message.clone());
                causes.push(Cause { reason, message, since: *last_transition_time });
            }
        }
        Self { waits: true, causes, ..Self::settled(state) }
    }
}

fn wait_of(claim: &Claim) -> Option<&Condition> {
    claim.status.conditions.get(WAITING).filter(|condition| condition.holds())
}

fn waiting_place(pod: &Pod) -> &'static str {
    if pod.is_gated() { "waits at gpuclaim's gate" } else { "waits for the scheduler" }
}

fn state_of(claim: &Claim) -> String {
    let what = units(claim.units(), &claim.class);
    let node = claim.status.node.as_deref().unwrap_or("its node");
    match (claim.status.phase, &claim.status.attached) {
        (ClaimPhase::Lost, _) => format!("lost {what} on {node}"),
        (ClaimPhase::Released, _) if claim.is_expired() => {
            "has expired, and queues again when its expiresAt is extended".into()
        }
        (ClaimPhase::Released, _) => {
            "was released for idleness, and queues again when a VM or pod names it".into()
        }
        (phase, _) if !phase.is_held() => format!("waits for {what}"),
        (_, Some(consumer)) => format!("holds {what} on {node} for {}", reference(consumer)),
        (_, None) => format!("holds {what} on {node}"),
    }
}

impl Ledger {
    /// About a claim, a claim set, a VM or a pod. `budgets` are those that contain its namespace. `None` if there is no
    /// such object.
    pub fn why(
        &self,
        kind: Kind,
        key: &Key,
        budgets: &[BudgetView],
        now: Timestamp,
    ) -> Option<Why> {
        let (mut why, request) = match kind {
            Kind::Claim => self.why_claim(self.get(key)?, now),
            Kind::ClaimSet => self.why_set(self.get(key)?, now),
            Kind::Pod => self.why_pod(self.get(key)?, now),
            _ => match self.get::<Vmi>(key).and_then(|vmi| self.consumer(&vmi.id())) {
                Some(consumer) => self.why_consumer(&consumer, now),
                None => self.why_stopped(key, now)?,
            },
        };
        if let Some(request) = request.filter(|_| why.waits) {
            let whole = request.ordered_by.map(|set| self.whole_request(set, &request));
            let whole = whole.as_ref().unwrap_or(&request);
            (why.asked, why.budgets) = (self.asked(whole), self.needs_of(whole, budgets));
            if self.knows(Kind::ALL) {
                why.nodes = self.survey(&request);
            }
        }
        why.notes = self.notes(kind, key, now);
        Some(why)
    }

    fn why_claim<'a>(&'a self, claim: &'a Claim, now: Timestamp) -> (Why, Option<Request<'a>>) {
        let state = state_of(claim);
        let is_settled = claim.home().is_some() || claim.is_released();
        if is_settled && wait_of(claim).is_none() {
            return (Why::settled(state), None);
        }
        if let Some(set) = self.set_of(claim).filter(|_| self.is_booked_by_its_set(claim)) {
            let (why, request) = self.why_set(set, now);
            return (
                Why {
                    state: format!("{state}, with the other members of GPUClaimSet {}", set.name()),
                    ..why
                },
                request,
            );
        }
        let is_about_size = claim.is_resizing() && !claim.status.has_other_wait();
        let request = match self.reporting_consumer(claim).filter(|_| !is_about_size) {
            _ if is_about_size && claim.count < claim.status.held => None,
            Some(id) => (self.consumer(&id).filter(|consumer| self.is_starting(consumer)))
                .and_then(|consumer| self.request_of_consumer(&consumer, now)),
            None => self.request_of_claim(claim, now),
        };
        (Why::waiting(&state, wait_of(claim)), request)
    }

    fn why_pod<'a>(&'a self, pod: &'a Pod, now: Timestamp) -> (Why, Option<Request<'a>>) {
        if pod.has_ended {
            return (Why::settled("has ended"), None);
        }
        match pod.consumer().and_then(|id| self.consumer(&id)) {
            // A second launcher waits behind the one that runs.
            Some(consumer) if self.waits_for_us(pod) && !consumer.placed.is_empty() => {
                (Why::waiting(waiting_place(pod), pod.claims_ready.as_deref()), None)
            }
            Some(consumer) => self.why_consumer(&consumer, now),
            None if pod.consumer().is_some() => (Why::settled("has outlived its VM"), None),
            None if pod.has_own_resource_claims => {
                let state = "gets devices through ResourceClaims of its own, outside gpuclaim's queue. If it waits, `kubectl describe pod` says why";
                (Why::settled(state), None)
            }
            None => (Why::settled("asks for no GPU"), None),
        }
    }

    fn why_consumer<'a>(
        &'a self,
        consumer: &Consumer<'a>,
        now: Timestamp,
    ) -> (Why, Option<Request<'a>>) {
        let on_claims = || self.claims_of(&consumer.id()).filter_map(wait_of);
        let is_target = |pod: &&Pod| {
            pod.is_migration_target
                && self.waits_for_us(pod)
                && pod.vmi.as_ref() == Some(&consumer.reference.uid)
        };
        if let Some(target) = self.all::<Pod>().find(is_target) {
            let (why, request) = self.why_pod(target, now);
            return (
                Why { state: format!("is to migrate, and its target pod {}", why.state), ..why },
                request,
            );
        }
        let why = if let Some(pod) = consumer.placed.first() {
            match (&pod.node, pod.our_pin()) {
                (Some(node), _) if on_claims().next().is_none() => {
                    Why::settled(format!("is on {node}, and waits for no GPU"))
                }
                (Some(node), _) => Why::waiting(&format!("is on {node}"), on_claims()),
                (None, Some(node)) if on_claims().next().is_none() => {
                    Why::settled(format!("has its GPUs on {node}, and waits for the scheduler"))
                }
                (None, Some(node)) => Why::waiting(&format!("is pinned to {node}"), on_claims()),
                (None, None) => Why::settled(
                    "waits for the scheduler, and is not in gpuclaim's queue. Its events say why",
                ),
            }
        } else if let Some(pod) = consumer.waiting {
            let gates = pod.pending.iter().flat_map(|pending| &pending.gates);
            match listed(gates.filter(|gate| *gate != SCHEDULING_GATE)) {
                others if others.is_empty() => {
                    let told = pod.claims_ready.as_deref().filter(|told| !told.holds());
                    let scheduled = pod
                        .pending
                        .as_ref()
                        .and_then(|it| it.refusal.as_deref())
                        .filter(|_| !pod.is_gated());
                    Why::waiting(waiting_place(pod), told.into_iter().chain(scheduled))
                }
                others => Why::settled(format!("gets GPUs only after {others} has let it through")),
            }
        } else {
            let set = consumer
                .claim_set
                .and_then(|name| self.claim_set(&consumer.reference.key.sibling(name.clone())));
            let of_set = set.and_then(|set| set.status.conditions.get(WAITING));
            let waits = self.chosen_claims(consumer).filter_map(wait_of).chain(of_set);
            match Why::waiting("has no pod with GPUs yet", on_claims().chain(waits)) {
                why if why.causes.is_empty() && consumer.vmi.is_some_and(|vmi| vmi.is_stalled) => {
                    Why::settled("has no pod, since KubeVirt cannot create it")
                }
                why if why.causes.is_empty() => Why::settled("has no pod that asks for a GPU"),
                why => why,
            }
        };
        let of_set = || {
            let name = consumer.claim_set.or(consumer.gang().map(|(_, gang)| &gang.set))?;
            self.why_set(self.claim_set(&consumer.reference.key.sibling(name.clone()))?, now).1
        };
        let request = self
            .is_starting(consumer)
            .then(|| self.request_of_consumer(consumer, now).or_else(of_set));
        (why, request.flatten())
    }

    /// What a start would find.
    fn why_stopped(&self, key: &Key, now: Timestamp) -> Option<(Why, Option<Request<'_>>)> {
        let Some(vm) = self.get::<Vm>(key) else {
            if self.source(Kind::Vm) == Source::Unknown {
                let state = "has no pod with GPUs, and you may not read VMs to see more. `kubectl gpu list` shows its claims";
                return Some((Why::settled(state), None));
            }
            return self.get::<Vmi>(key).map(|_| (Why::settled("has ended"), None));
        };
        if let Some(Err(error)) = &vm.annotation {
            return Some((Why::settled(format!("cannot start: {error}")), None));
        }
        if let Some(name) = &vm.claim_set {
            let Some(set) = self.claim_set(&key.sibling(name.clone())) else {
                return Some((
                    Why::settled(format!(
                        "cannot start: there is no GPUClaimSet {name}. Create it"
                    )),
                    None,
                ));
            };
            let (why, request) = self.why_set(set, now);
            return Some((
                Why { state: format!("is not running. Claim set {name} {}", why.state), ..why },
                request,
            ));
        }
        let named = |name| self.get::<Claim>(&key.sibling(name));
        if let Some(missing) = vm.named_claims().find(|name| named(*name).is_none()) {
            let state = format!("cannot start: there is no GPUClaim {missing}. Create it");
            return Some((Why::settled(state), None));
        }
        let tied = self.store.linked::<Claim>(Link::For(key.clone()));
        let claims: Vec<_> = vm.named_claims().filter_map(named).chain(tied).collect();
        let states = claims.iter().map(|claim| format!("{} {}", claim.name(), state_of(claim)));
        let state = match listed(states) {
            states if states.is_empty() => "is not running, and no claim keeps GPUs for it".into(),
            states => format!("is not running. Claim {states}"),
        };
        let waiting = claims.iter().map(|claim| self.why_claim(claim, now)).find(|it| it.0.waits);
        let (why, request) = waiting.unwrap_or_default();
        Some((Why { state, ..why }, request))
    }

    fn asked(&self, request: &Request<'_>) -> Vec<Asked> {
        let mut by_class = BTreeMap::<&Name, Asked>::new();
        let queues = self.knows(Kind::ALL).then(|| self.queues());
        for part in &request.parts {
            let (class, name) = (part.class, part.class.name());
            let live = self.class_nodes(name).filter(|_| self.knows(Kind::ALL));
            let asked = by_class.entry(name).or_insert_with(|| Asked {
                class: name.clone(),
                free: live.map(|it| it.free()).or(class.free),
                max_free_per_node: live.map(|it| it.most_free()).or(class.max_free_per_node),
                ..Asked::default()
            });
            let uids: Vec<&str> = match &queues {
                Some(queues) => {
                    queues.get(name).into_iter().flatten().map(|it| &*it.entry.uid).collect()
                }
                None => class.queue.iter().flat_map(|it| &it.head).map(|it| &*it.uid).collect(),
            };
            let told = class.queue.as_ref().filter(|_| queues.is_none());
            asked.queue_length = told.map_or(uids.len(), |queue| queue.length as usize);
            let index =
                uids.iter().position(|uid| part.claim.is_some_and(|it| it.meta.uid == *uid));
            asked.place = asked.place.into_iter().chain(index.map(|index| index + 1)).min();
            asked.units = asked.units.saturating_add(part.units);
            asked.held += part.home().map_or(0, |_| part.units - part.unpaid());
        }
        by_class.into_values().collect()
    }

    fn needs_of(&self, request: &Request<'_>, budgets: &[BudgetView]) -> Vec<BudgetNeed> {
        let mut needs = Vec::new();
        for budget in budgets {
            for (key, allowance) in &budget.limits {
                let counting = request
                    .parts
                    .iter()
                    .filter(|part| self.limits_on(part.class.name()).any(|it| it.key() == key));
                let asked = counting.fold(0, |sum: u64, part| sum.saturating_add(part.unpaid()));
                needs.extend((asked > 0).then(|| BudgetNeed {
                    budget: budget.title(),
                    key: key.clone(),
                    limit: allowance.limit,
                    used: allowance.used,
                    asked,
                    over: allowance.used.saturating_add(asked).saturating_sub(allowance.limit),
                }));
            }
        }
        needs
    }
}
