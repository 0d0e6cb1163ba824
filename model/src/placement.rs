//! Whether a set fits a node, and which node it gets.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::ledger::{Account, Ledger};
use crate::objects::{
    Claim, Class, ConsumerId, Key, LastUse, Name, Needs, Node, Resources, Vm, Volume, VolumeClaim,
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

    /// What budgets are not charged for yet.
    pub fn unpaid(&self) -> u64 {
        self.units.saturating_sub(self.claim.map_or(0, |claim| claim.status.held))
    }
}

/// All that must be on one node.
#[derive(Clone, Default)]
pub(crate) struct Demand<'a> {
    pub namespace: Name,
    pub parts: Vec<Part<'a>>,
    pub needs: Option<&'a Needs>,
    /// What the last pods of idle claims needed.
    pub remembered: Vec<&'a LastUse>,
    /// The VM of idle claims, for what its launcher is expected to add to `needs`.
    pub expected: Option<&'a Vm>,
    /// Who is about to run on it. `None` for idle claims.
    pub consumer: Option<ConsumerId>,
    /// What the consumer, or the owner of idle claims, needs beside GPUs.
    pub load: Resources,
    pub rejected: Vec<Name>,
    /// Nodes that it must leave.
    pub avoided: Vec<Name>,
    /// Labels, with their values, of nodes on which another pod may keep its owner off.
    pub avoided_labels: Vec<(&'a Name, &'a Name)>,
    /// The node that it cannot leave.
    pub confined_to: Option<&'a Name>,
    /// Whether it only gets back what it had, which comes before every order and earmark.
    pub is_repair: bool,
    /// The node on which it is halfway booked. An earmark that came there meanwhile came too late.
    pub begun_on: Option<Name>,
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
    /// Its free units are saved up for an older order, or kept for a Lost claim.
    Earmarked,
    Rejected,
    /// It lacks this, which is no GPU.
    Resource(Name),
}

impl Fault {
    pub fn is_nearer_than(&self, other: &Self) -> bool {
        self > other && !matches!(other, Self::Resource(_))
    }
}

impl<'a> Demand<'a> {
    /// Units by resource name, over the parts that `include` accepts.
    pub fn units(&self, include: impl Fn(&Part<'a>) -> bool) -> Resources {
        let parts = self.parts.iter().filter(|part| include(part));
        parts.map(|part| (part.class.spec.resource.clone(), part.units)).collect()
    }

    /// What it holds now by resource name, over the claims that `include` accepts.
    pub fn held(&self, include: impl Fn(&Claim) -> bool) -> Resources {
        let held = self.parts.iter().filter_map(|part| {
            let claim = part.claim.filter(|claim| claim.home().is_some() && include(claim))?;
            Some((part.class.spec.resource.clone(), claim.status.held))
        });
        held.collect()
    }

    pub fn claims(&self) -> impl Iterator<Item = &'a Claim> {
        self.parts.iter().filter_map(|part| part.claim)
    }

    /// Whether anything is known of who will start on these idle claims.
    pub fn has_owner(&self) -> bool {
        self.expected.is_some() || !self.remembered.is_empty()
    }

    pub fn has(&self, claim: &Claim) -> bool {
        self.claims().any(|own| own.meta.key == claim.meta.key)
    }

    /// The node that holds all of it.
    pub fn common_home(&self) -> Option<&'a Name> {
        let home = self.parts.first()?.home()?;
        self.parts.iter().all(|part| part.home() == Some(home)).then_some(home)
    }

    /// A start on held units books nothing, so only what would stop the pod itself matters.
    pub fn starts_in_place(&self, node: &Name) -> bool {
        self.consumer.is_some() && self.common_home() == Some(node)
    }
}

impl Ledger {
    /// The best node, or the nearest miss.
    pub(crate) fn place(&self, demand: &Demand<'_>) -> Result<Name, Fault> {
        if let Some(node) = demand.confined_to {
            return self.fit(demand, node).map(|()| node.clone());
        }
        let first = demand.parts.first().ok_or(Fault::Unselected)?.class;
        let class_nodes = self.class_nodes(first.name()).ok_or(Fault::Unselected)?;
        let mut homes = BTreeMap::<&Name, u64>::new();
        for part in &demand.parts {
            let home = part.home().or(part.claim.and_then(Claim::lost_on));
            home.into_iter().for_each(|home| *homes.entry(home).or_default() += part.units);
        }
        let mut homes = Vec::from_iter(homes);
        homes.sort_by_key(|(node, units)| {
            (Reverse(*units), class_nodes.get(node).map(|it| it.free))
        });

        let roomy = class_nodes.with_room(demand.units(|_| true).get(&first.spec.resource));
        let mut nearest = Fault::Unselected;
        for node in homes.into_iter().map(|(node, _)| node).chain(roomy) {
            match self.fit(demand, node) {
                Ok(()) => return Ok(node.clone()),
                Err(fault) => nearest = nearest.max(fault),
            }
        }
        // The rest lack units at best, so the first that lacks nothing else settles the reason.
        for (node, _) in class_nodes.iter() {
            if nearest >= Fault::Units {
                break;
            }
            nearest = nearest.max(self.fit(demand, node).err().unwrap_or(Fault::Unselected));
        }
        Err(nearest)
    }

    pub(crate) fn fit(&self, demand: &Demand<'_>, name: &Name) -> Result<(), Fault> {
        let node = self.filter_node(demand, name)?;
        if !self.missing_units(demand, node).is_empty() {
            return Err(Fault::Units);
        }
        self.fit_beside_units(demand, node)
    }

    /// The node, if it is open to the set and suits it, however full it is.
    pub(crate) fn filter_node(&self, demand: &Demand<'_>, name: &Name) -> Result<&Node, Fault> {
        let node = self.store.named::<Node>(name).ok_or(Fault::Unselected)?;
        let is_in_place = demand.starts_in_place(name);
        let class_nodes =
            || demand.parts.iter().map(|part| self.availability(part.class.name(), name));
        if !is_in_place && class_nodes().any(|availability| availability.is_none()) {
            return Err(Fault::Unselected);
        }
        if demand.avoided.contains(name)
            || demand.confined_to.is_some_and(|only| only != name)
            || !self.suits_owner(demand, node)
        {
            return Err(Fault::Affinity);
        }
        let is_open = if is_in_place {
            let own = demand.needs.into_iter().flat_map(|needs| &needs.tolerations);
            node.admits(
                own.chain(demand.parts.iter().flat_map(|part| &part.class.spec.tolerations)),
            )
        } else {
            class_nodes().flatten().all(|availability| availability.is_eligible)
        };
        if is_open { Ok(node) } else { Err(Fault::Closed) }
    }

    /// How many more units of each resource name would have to be free.
    pub(crate) fn missing_units(&self, demand: &Demand<'_>, node: &Node) -> Resources {
        let name = node.meta.name();
        let is_in_place = demand.starts_in_place(name);
        let own = demand.held(|claim| {
            claim.home() == Some(name) && (!is_in_place || claim.status.attached.is_some())
        });
        let missing = |(resource, units): (&Name, u64)| {
            // On a node that is short, the first owners to start get what still works.
            let account = if is_in_place { Account::Attached } else { Account::Held };
            let others = self
                .total(&account(name.clone(), resource.clone()))
                .saturating_sub(own.get(resource));
            let used = others.saturating_add(self.unclaimed(name, resource));
            let missing = used.saturating_add(units).saturating_sub(self.served(node, resource));
            (missing > 0).then(|| (resource.clone(), missing))
        };
        demand.units(|_| true).iter().filter_map(missing).collect()
    }

    /// What would still keep the set from a node that passes [`Self::filter_node`] and has the units.
    pub(crate) fn fit_beside_units(&self, demand: &Demand<'_>, node: &Node) -> Result<(), Fault> {
        let name = node.meta.name();
        if demand.rejected.contains(name) {
            return Err(Fault::Rejected);
        }
        if let Some(resource) = self.lacking_for(demand, node, &demand.load) {
            return Err(Fault::Resource(resource));
        }
        // Last, or a set that cannot use the node would queue for its earmark only while another has it.
        if self.is_saved_for_another(demand, node) { Err(Fault::Earmarked) } else { Ok(()) }
    }

    /// Idle claims also leave room for the owners of the idle claims that are there already.
    pub(crate) fn lacking_for(
        &self,
        demand: &Demand<'_>,
        node: &Node,
        load: &Resources,
    ) -> Option<Name> {
        if demand.consumer.is_some() || load.is_empty() {
            return self.lacking(node, load, demand.consumer.as_ref());
        }
        let mut all =
            self.idle_load(node, |claim| !demand.has(claim)).only(|name| load.get(name) > 0);
        all.merge(load, u64::saturating_add);
        self.lacking(node, &all, None)
    }

    fn is_saved_for_another(&self, demand: &Demand<'_>, node: &Node) -> bool {
        let name = node.meta.name();
        let takes_more = |part: &&Part<'_>| part.home() != Some(name) || part.unpaid() > 0;
        let mut taking = demand.parts.iter().filter(takes_more);
        let may_pass_earmark = demand.is_repair
            || demand.begun_on.as_ref() == Some(name)
            || demand.claims().any(|it| it.earmark() == Some(name));
        let is_returning = demand.is_repair && demand.claims().any(|it| it.lost_on() == Some(name));
        let takes_kept_units = |resource: &Name| {
            let kept = self.kept_for_lost(name, resource);
            let own = || demand.claims().filter(|it| it.home().or(it.lost_on()) == Some(name));
            let own = || own().filter(|it| self.resource_of(&it.class) == Some(resource));
            let more = || {
                demand
                    .units(|_| true)
                    .get(resource)
                    .saturating_sub(own().map(|it| it.status.held).sum())
            };
            kept > 0 && more() + kept > self.free(node, resource)
        };
        taking.any(|part| {
            (!may_pass_earmark && self.is_earmarked(part.class.name(), name))
                || (!is_returning && takes_kept_units(&part.class.spec.resource))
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
            let account = Account::Unclaimed(node.meta.name().clone(), (*resource).clone());
            let (used, allocatable) = (self.total(&account), node.allocatable.get(resource));
            let own = || consumer.map_or(0, |id| self.share(id, &account));
            used.saturating_add(*amount) > allocatable
                && used.saturating_sub(own()).saturating_add(*amount) > allocatable
        };
        load.iter().find(is_lacking).map(|(resource, _)| resource.clone())
    }

    /// Whether the node suits the workload, and all that its claims remember.
    pub(crate) fn suits_owner(&self, demand: &Demand<'_>, node: &Node) -> bool {
        let meets = |last_use: &&LastUse| {
            last_use.needs.rules.selects(node)
                && self.reaches(&last_use.needs.volumes, &demand.namespace, node)
                && last_use.requests.fits_in(&node.allocatable)
                && !self.has_clashing_claim(demand, last_use, node)
        };
        demand.needs.is_none_or(|needs| self.suits(needs, &demand.namespace, node))
            && demand.remembered.iter().all(meets)
            && demand.expected.is_none_or(|vm| {
                vm.derived_selector.selects(&node.labels) && vm.load.fits_in(&node.allocatable)
            })
            && demand.avoided_labels.iter().all(|(key, value)| node.labels.get(key) != Some(value))
    }

    /// Replicas that keep apart have rules that we do not record. So a claim of one stays away from the
    /// claims in its namespace whose pods had the same kind of rule, unless it was beside them before.
    fn has_clashing_claim(&self, demand: &Demand<'_>, last_use: &LastUse, node: &Node) -> bool {
        let name = node.meta.name();
        let clashes = |other: &Claim| {
            let rule = other.status.last_use.as_ref().map(|it| &it.needs.unrecorded);
            *other.meta.namespace() == demand.namespace && rule == Some(&last_use.needs.unrecorded)
        };
        last_use.needs.keeps_apart()
            && demand.claims().all(|own| own.status.node.as_ref() != Some(name))
            && self.claims_on(name).any(clashes)
    }

    /// Whether the selectors, required affinity and bound volumes allow the node.
    pub(crate) fn suits(&self, needs: &Needs, namespace: &Name, node: &Node) -> bool {
        needs.selects(node) && self.reaches(&needs.volumes, namespace, node)
    }

    fn reaches(&self, volume_claims: &[Name], namespace: &Name, node: &Node) -> bool {
        let terms = |claim: &Name| {
            let claim =
                self.store.get::<VolumeClaim>(&Key::new(namespace.clone(), claim.clone()))?;
            self.store.named::<Volume>(claim.volume.as_ref()?)?.terms.as_ref()
        };
        let mut volumes = volume_claims.iter().filter_map(terms);
        volumes.all(|terms| terms.iter().any(|term| term.matches(node)))
    }
}
