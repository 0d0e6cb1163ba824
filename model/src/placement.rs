//! Whether a set fits a node, and which node it gets.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::ledger::{Account, Ledger};
use crate::objects::{
    Claim, Class, ConsumerId, Key, Name, Needs, Node, Resources, Volume, VolumeClaim,
};

/// One claim of a set.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub class: &'a Class,
    pub units: u64,
    /// `None` for a template claim that is yet to be made.
    pub claim: Option<&'a Claim>,
}

impl<'a> Part<'a> {
    pub fn home(&self) -> Option<&'a Name> {
        self.claim?.home()
    }

    pub fn is_charged(&self) -> bool {
        self.claim.is_some_and(Claim::is_charged)
    }
}

/// All that must be on one node.
#[derive(Clone, Default)]
pub(crate) struct Demand<'a> {
    pub namespace: Name,
    pub parts: Vec<Part<'a>>,
    pub needs: Option<&'a Needs>,
    /// Who is about to run on it. `None` for idle claims.
    pub consumer: Option<ConsumerId>,
    /// What the consumer needs beside GPUs.
    pub load: Resources,
    pub rejected: Vec<Name>,
    /// Nodes that it must leave.
    pub avoided: Vec<Name>,
}

/// Why a set does not fit a node. A later one is a nearer miss.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    /// The node does not offer every class.
    Unselected,
    Affinity,
    /// It is down, cordoned, tainted or claimed by two classes.
    Closed,
    Units,
    Rejected,
    /// It lacks this, which is no GPU.
    Resource(Name),
}

impl<'a> Demand<'a> {
    /// Units by resource name, over the parts that `include` accepts.
    pub fn units(&self, include: impl Fn(&Part<'a>) -> bool) -> Resources {
        let parts = self.parts.iter().filter(|part| include(part));
        parts.map(|part| (part.class.spec.resource.clone(), part.units)).collect()
    }

    /// The node that holds all of it.
    pub fn common_home(&self) -> Option<&'a Name> {
        let home = self.parts.first()?.home()?;
        self.parts.iter().all(|part| part.home() == Some(home)).then_some(home)
    }
}

impl Ledger {
    /// The best node, or the nearest miss.
    pub(crate) fn place(&self, demand: &Demand<'_>) -> Result<Name, Fault> {
        let first = demand.parts.first().ok_or(Fault::Unselected)?.class;
        let standings = self.standings(first.name()).ok_or(Fault::Unselected)?;
        let mut homes = BTreeMap::<&Name, u64>::new();
        for part in &demand.parts {
            part.home().into_iter().for_each(|home| *homes.entry(home).or_default() += part.units);
        }
        let mut homes = Vec::from_iter(homes);
        homes.sort_by_key(|(node, units)| (Reverse(*units), standings.get(node).map(|it| it.free)));

        let roomy = standings.with_room(demand.units(|_| true).get(&first.spec.resource));
        let mut nearest = Fault::Unselected;
        for node in homes.into_iter().map(|(node, _)| node).chain(roomy) {
            match self.fit(demand, node) {
                Ok(()) => return Ok(node.clone()),
                Err(fault) => nearest = nearest.max(fault),
            }
        }
        // The rest lack units at best, so the first that lacks nothing else settles the reason.
        for (node, _) in standings.iter() {
            if nearest >= Fault::Units {
                break;
            }
            nearest = nearest.max(self.fit(demand, node).err().unwrap_or(Fault::Unselected));
        }
        Err(nearest)
    }

    pub(crate) fn fit(&self, demand: &Demand<'_>, name: &Name) -> Result<(), Fault> {
        let node = self.facts.named::<Node>(name).ok_or(Fault::Unselected)?;
        // A start on held units books nothing, so only what would stop the pod itself matters.
        let is_in_place = demand.consumer.is_some() && demand.common_home() == Some(name);
        let standings = || demand.parts.iter().map(|part| self.standing(part.class.name(), name));
        if !is_in_place && standings().any(|standing| standing.is_none()) {
            return Err(Fault::Unselected);
        }
        if demand.avoided.contains(name)
            || demand.needs.is_some_and(|needs| !self.suits(needs, &demand.namespace, node))
        {
            return Err(Fault::Affinity);
        }
        let is_open = if is_in_place {
            let own = demand.needs.into_iter().flat_map(|needs| &needs.tolerations);
            node.admits(
                own.chain(demand.parts.iter().flat_map(|part| &part.class.spec.tolerations)),
            )
        } else {
            standings().flatten().all(|standing| standing.is_eligible)
        };
        if !is_open {
            return Err(Fault::Closed);
        }
        if !self.has_units(demand, node, is_in_place) {
            return Err(Fault::Units);
        }
        if demand.rejected.contains(name) {
            return Err(Fault::Rejected);
        }
        self.lacking(node, &demand.load, demand.consumer.as_ref())
            .map_or(Ok(()), |it| Err(Fault::Resource(it)))
    }

    fn has_units(&self, demand: &Demand<'_>, node: &Node, is_in_place: bool) -> bool {
        let name = node.meta.name();
        let own = demand.units(|part| {
            part.home() == Some(name)
                && (!is_in_place || part.claim.is_some_and(|it| it.status.attached.is_some()))
        });
        demand.units(|_| true).iter().all(|(resource, units)| {
            // On a node that is short, the first owners to start get what still works.
            let account = if is_in_place { Account::Attached } else { Account::Held };
            let others = self
                .total(&account(name.clone(), resource.clone()))
                .saturating_sub(own.get(resource));
            let used = others.saturating_add(self.loose(name, resource));
            used.saturating_add(units) <= self.served(node, resource)
        })
    }

    /// The first resource of which the node has too little left, not counting what the consumer has there.
    pub(crate) fn lacking(
        &self,
        node: &Node,
        load: &Resources,
        consumer: Option<&ConsumerId>,
    ) -> Option<Name> {
        let is_lacking = |(resource, amount): &(&Name, u64)| {
            let account = Account::Loose(node.meta.name().clone(), (*resource).clone());
            let (used, allocatable) = (self.total(&account), node.allocatable.get(resource));
            let own = || consumer.map_or(0, |id| self.share(id, &account));
            used.saturating_add(*amount) > allocatable
                && used.saturating_sub(own()).saturating_add(*amount) > allocatable
        };
        load.iter().find(is_lacking).map(|(resource, _)| resource.clone())
    }

    /// Whether the selectors, required affinity and bound volumes allow the node.
    pub(crate) fn suits(&self, needs: &Needs, namespace: &Name, node: &Node) -> bool {
        let terms = |claim: &Name| {
            let claim =
                self.facts.get::<VolumeClaim>(&Key::new(namespace.clone(), claim.clone()))?;
            self.facts.named::<Volume>(claim.volume.as_ref()?)?.terms.as_ref()
        };
        needs.selects(node)
            && needs
                .volumes
                .iter()
                .filter_map(terms)
                .all(|terms| terms.iter().any(|term| term.matches(node)))
    }
}
