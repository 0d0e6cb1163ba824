//! What a cordon and a drain would do, found by playing them through the engine.

use std::collections::BTreeSet;

use gpuclaim_api::conditions::WAITING;
use jiff::Timestamp;
use serde::Serialize;

use super::reference;
use crate::Engine;
use crate::ledger::{Change, Ledger, Link};
use crate::objects::{Claim, ConsumerRef, Kind, Name, Node, Object, Pod, Vmi};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DrainForecast {
    pub running: Vec<Occupant>,
    pub claims: Vec<Prospect>,
}

/// A pod with GPUs on the node, or the VM that it runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Occupant {
    pub namespace: Name,
    pub workload: String,
    pub units: u64,
    /// How many of those are lent to it.
    pub borrowed: u64,
    pub claims: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prospect {
    pub namespace: Name,
    pub name: Name,
    pub class: Name,
    pub units: u64,
    pub in_use: bool,
    /// How many of its units borrowers use.
    pub lent: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_set: Option<Name>,
    /// Whether it stays through the cordon, and moves only once the node has been down for the grace.
    pub moves_only_if_down: bool,
    #[serde(flatten)]
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "fate")]
pub enum Fate {
    Moves {
        to: Name,
    },
    /// Even while the node is down.
    Stays,
    /// It has nowhere to go, and is Lost once the node has been down for the grace.
    Lost {
        why: Name,
    },
    /// It goes with its workload.
    Ends,
}

impl Engine {
    /// For an engine that has seen every kind. `None` if there is no such node.
    pub fn forecast_drain(mut self, name: &Name, now: Timestamp) -> Option<DrainForecast> {
        let ledger = self.ledger();
        let mut node = ledger.store.named::<Node>(name)?.clone();
        let pods: Vec<_> = (ledger.all::<Pod>())
            .filter(|pod| !pod.has_ended && pod.node.as_ref().or(pod.our_pin()) == Some(name))
            .cloned()
            .collect();
        let running = pods.iter().filter_map(|pod| occupant(ledger, pod)).collect();
        let claims: Vec<_> =
            ledger.store.linked::<Claim>(Link::HeldOn(name.clone())).cloned().collect();
        let owners: BTreeSet<_> =
            pods.iter().filter(|pod| !pod.is_plain()).filter_map(Pod::consumer).collect();
        let vmis = ledger.all::<Vmi>().filter(|vmi| owners.contains(&vmi.id()));
        let vmis = vmis.map(|vmi| Change::Deleted(Kind::Vmi, vmi.meta.key.clone()));
        let evictions: Vec<_> = vmis
            .chain(pods.into_iter().map(|it| Change::Deleted(Kind::Pod, it.meta.key)))
            .collect();
        let later = now.checked_add(ledger.rules.lost_capacity_grace).unwrap_or(Timestamp::MAX);

        node.is_cordoned = true;
        self.simulate([Change::Applied(Object::Node(Box::new(node.clone())))], now);
        self.simulate(evictions, now);
        let staying: BTreeSet<_> = self
            .ledger()
            .store
            .linked::<Claim>(Link::HeldOn(name.clone()))
            .map(|it| it.meta.key.clone())
            .collect();
        node.down_since = node.down_since.or(Some(now));
        self.simulate([Change::Applied(Object::Node(Box::new(node)))], later);

        let prospect = |before: Claim| {
            let fate = fate(self.ledger().get(&before.meta.key), name);
            Prospect {
                moves_only_if_down: matches!(fate, Fate::Moves { .. })
                    && staying.contains(&before.meta.key),
                fate,
                units: before.units(),
                in_use: before.status.attached.is_some(),
                lent: before.status.lent.unwrap_or(0),
                claim_set: before.membership.map(|it| it.set.name),
                class: before.class,
                namespace: before.meta.key.namespace,
                name: before.meta.key.name,
            }
        };
        Some(DrainForecast { running, claims: claims.into_iter().map(prospect).collect() })
    }
}

fn occupant(ledger: &Ledger, pod: &Pod) -> Option<Occupant> {
    let (id, mut gpus) = (pod.consumer()?, pod.requests.only(|name| ledger.is_gpu(name)));
    for claim in ledger.attached_claims(&id).filter(|claim| !claim.status.devices.is_empty()) {
        gpus.add(&claim.class, claim.status.held);
    }
    let own = || ConsumerRef::new(Kind::Pod, &pod.meta);
    (!gpus.is_empty()).then(|| Occupant {
        namespace: id.namespace.clone(),
        workload: reference(&ledger.consumer(&id).map_or_else(own, |it| it.reference)),
        units: gpus.iter().fold(0, |sum: u64, (_, units)| sum.saturating_add(units)),
        borrowed: ledger.attached_claims(&id).map(|claim| claim.status.borrowed).sum(),
        claims: ledger.attached_claims(&id).map(|claim| claim.name().clone()).collect(),
    })
}

fn fate(claim: Option<&Claim>, node: &Name) -> Fate {
    let Some(claim) = claim.filter(|claim| claim.is_charged()) else { return Fate::Ends };
    match claim.home() {
        Some(home) if home == node => Fate::Stays,
        Some(home) => Fate::Moves { to: home.clone() },
        None => {
            let wait = claim.status.conditions.get(WAITING);
            Fate::Lost { why: wait.map(|wait| wait.message.clone()).unwrap_or_default() }
        }
    }
}
