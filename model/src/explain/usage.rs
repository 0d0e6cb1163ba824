//! What becomes of each unit on each node.

use std::collections::BTreeMap;

use gpuclaim_api::ClaimPhase;
use serde::Serialize;

use super::SetUsage;
use crate::ledger::{Account, Ledger, NodeAvailability};
use crate::objects::{Claim, ClaimSet, Class, Key, Name, Node, Pod};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Units {
    /// By attached claims, and by pods that have none.
    pub in_use: u64,
    pub idle: u64,
    /// Of idle claims, and in use by borrowers. These count neither as idle nor as in use.
    pub lent: u64,
    pub free: u64,
    /// Of claims that were last here, and hold nothing now.
    pub lost: u64,
    /// Unused, on a node that takes no booking.
    pub closed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NodeUsage {
    pub node: Name,
    #[serde(flatten)]
    pub units: Units,
    /// What is amiss there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// As `namespace/name`.
    pub claims: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ClassUsage {
    pub class: Name,
    #[serde(flatten)]
    pub units: Units,
    /// The units of Pending claims.
    pub waiting: u64,
    pub nodes: Vec<NodeUsage>,
    #[serde(rename = "claimSets", skip_serializing_if = "Vec::is_empty")]
    pub claim_sets: Vec<SetUsage>,
}

impl Ledger {
    /// Classes that share a resource name and a node both show all that is on it.
    pub fn usage(&self) -> Vec<ClassUsage> {
        self.all::<Class>().map(|class| self.class_usage(class)).collect()
    }

    /// The pods that wait at the scheduler for a class's GPUs, neither gated nor pinned.
    pub fn ungated_pods(&self) -> Vec<&Key> {
        let is_ungated = |pod: &&Pod| {
            let counts = |id| {
                let mut names = pod.requests.iter();
                names.any(|(name, _)| self.share(&id, &Account::Ungated(name.clone())) > 0)
            };
            !pod.has_ended && pod.node.is_none() && pod.consumer().is_some_and(counts)
        };
        self.all::<Pod>().filter(is_ungated).map(|pod| &pod.meta.key).collect()
    }

    fn class_usage(&self, class: &Class) -> ClassUsage {
        let class_nodes = self.class_nodes(class.name()).into_iter().flat_map(|it| it.iter());
        let mut nodes: BTreeMap<_, _> = class_nodes.map(|(node, _)| (node, Vec::new())).collect();
        let mut waiting = 0;
        for claim in self.all::<Claim>().filter(|claim| claim.class == *class.name()) {
            match claim.status.node.as_ref().filter(|_| claim.is_charged()) {
                Some(node) => nodes.entry(node).or_default().push(claim),
                None if claim.status.phase == ClaimPhase::Pending => waiting += claim.count,
                None => {}
            }
        }
        let nodes: Vec<_> =
            nodes.into_iter().map(|(node, claims)| self.node_usage(class, node, &claims)).collect();
        let sum = |of: fn(&Units) -> u64| {
            nodes.iter().fold(0, |sum: u64, node| sum.saturating_add(of(&node.units)))
        };
        let units = Units {
            in_use: sum(|it| it.in_use),
            idle: sum(|it| it.idle),
            lent: sum(|it| it.lent),
            free: sum(|it| it.free),
            lost: sum(|it| it.lost),
            closed: sum(|it| it.closed),
        };
        let sets = self.all::<ClaimSet>().filter(|set| set.template.class == *class.name());
        let claim_sets = sets.map(|set| self.set_usage(set)).collect();
        ClassUsage { class: class.name().clone(), units, waiting, nodes, claim_sets }
    }

    fn node_usage(&self, class: &Class, name: &Name, claims: &[&Claim]) -> NodeUsage {
        let (resource, node) = (&class.spec.resource, self.store.named::<Node>(name));
        let overdrawn = self.overdrawn(name, resource);
        let attached = self
            .total(&Account::Attached(name.clone(), resource.clone()))
            .saturating_add(overdrawn);
        let lent = self.borrowed(name, resource) - overdrawn;
        let lost = claims.iter().filter(|claim| claim.is_lost()).map(|claim| claim.units()).sum();
        // The pod of a Lost claim is still there, and must not be counted twice.
        let stranded = claims.iter().filter(|it| it.is_lost() && it.status.attached.is_some());
        let unclaimed =
            self.unclaimed(name, resource).saturating_sub(stranded.map(|it| it.units()).sum());
        let mut units = Units {
            in_use: attached.saturating_add(unclaimed),
            idle: self.held(name, resource).saturating_sub(attached).saturating_sub(lent),
            lent,
            lost,
            ..Units::default()
        };
        let availability = self.availability(class.name(), name);
        let taken = units.in_use.saturating_add(units.idle).saturating_add(lent);
        match availability {
            Some(availability) if availability.is_eligible => units.free = availability.free,
            Some(availability) => {
                units.closed = availability.served.saturating_sub(taken).saturating_sub(lost)
            }
            None => {}
        }
        let note = match (node, availability) {
            (None, _) => Some("deleted".into()),
            (Some(_), None) => Some("no longer of this class".into()),
            (Some(node), Some(NodeAvailability { served, .. })) => self
                .closure(class.name(), node, &class.spec.tolerations)
                .or_else(|| (*served < taken).then(|| format!("serves only {served}"))),
        };
        let claims = claims.iter().map(|claim| claim.meta.key.to_string()).collect();
        NodeUsage { node: name.clone(), units, note, claims }
    }
}
