//! Whether a request fits one node.

use std::mem::discriminant;

use super::loan::yields_free_units;
use super::reclaim::is_recalled;
use super::{Ask, Part, Request, choose_devices};
use crate::ledger::{Account, Ledger, NodeAvailability};
use crate::objects::{
    Claim, ConsumerId, Key, LastUse, Name, Needs, Node, Resources, Term, Toleration, Volume,
    VolumeClaim,
};

/// A search matches a workload's rules against every node, and nobody else is planned meanwhile.
pub(crate) const MOST_RULES: usize = 1000;

/// Why a request does not fit a node. A later one is a nearer miss.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Misfit {
    /// It has more than [`MOST_RULES`], so only the nodes of its own claims were tried.
    TooManyRules,
    /// The node does not offer every class.
    Unselected,
    Affinity,
    /// The node serves only so many units, which would be too few even if all were free.
    TooSmall(u64),
    /// The Fabric Manager's partitions there have only these sizes.
    NoPartition(Vec<u64>),
    /// It is down, cordoned, tainted or claimed by two classes.
    Closed,
    Units,
    /// Its free units are saved up for an older order, or kept for a Lost claim.
    Earmarked,
    Rejected,
    /// It lacks this, which is no GPU.
    Resource(Name),
}

impl Misfit {
    pub fn is_nearer_than(&self, other: &Self) -> bool {
        self > other && discriminant(self) != discriminant(other)
    }

    pub fn lacking(&self) -> Option<&Name> {
        if let Self::Resource(name) = self { Some(name) } else { None }
    }
}

/// What a plan in the making has put on a node, and the ledger does not show yet.
#[derive(Clone, Default)]
pub(super) struct Overlay {
    pub units: Resources,
    pub load: Resources,
    /// The class and the units of each DRA claim.
    pub devices: Vec<(Name, u64)>,
}

impl Overlay {
    pub fn add(&mut self, request: &Request<'_>) {
        self.units.merge(&request.units(|_| true), u64::saturating_add);
        self.load.merge(&request.whole_load(), u64::saturating_add);
        let of_dra = request.parts.iter().filter(|part| part.class.is_dra());
        self.devices.extend(of_dra.map(|part| (part.class.name().clone(), part.units)));
    }
}

pub(crate) fn fit(ledger: &Ledger, request: &Request<'_>, name: &Name) -> Result<(), Misfit> {
    let node = filter_node(ledger, request, name)?;
    let asks = Vec::from_iter(request.parts.iter().filter_map(Part::ask));
    if !missing_units(ledger, request, node).is_empty()
        || choose_devices(ledger, name, &asks).is_none()
        || request.claims().any(|it| it.home() == Some(name) && is_recalled(ledger, it))
    {
        return Err(Misfit::Units);
    }
    fit_beside_units(ledger, request, node)
}

/// Whether idle claims would fit beside the overlay, on units that are free now.
pub(super) fn fits_beside(
    ledger: &Ledger,
    request: &Request<'_>,
    name: &Name,
    mut overlay: Overlay,
) -> bool {
    let Some(node) = ledger.store.named::<Node>(name) else { return false };
    overlay.add(request);
    let ask = |(class, units): &(Name, u64)| {
        Some(Ask {
            claim: None,
            source: ledger.dra_source(class)?,
            units: *units,
            borrows_from: None,
        })
    };
    overlay.units.iter().all(|(resource, units)| units <= ledger.open_units(node, resource))
        && lacking_for(ledger, request, node, &overlay.load, Resources::default()).is_none()
        && fit(ledger, request, name).is_ok()
        && choose_devices(ledger, name, &Vec::from_iter(overlay.devices.iter().filter_map(ask)))
            .is_some()
}

/// Whether the request would fit once all other claims and pods had left the node.
pub(super) fn fits_when_empty(ledger: &Ledger, request: &Request<'_>, name: &Name) -> bool {
    filter_node(ledger, request, name)
        .is_ok_and(|node| request.whole_load().fits_in(&node.allocatable))
        && !request.rejected.contains(name)
}

/// Whether a pod may be pinned to the node on which its claims are attached. It gets their tolerations.
pub(crate) fn may_start_on<'a>(
    ledger: &Ledger,
    needs: &'a Needs,
    namespace: &Name,
    added: impl Iterator<Item = &'a Toleration> + Clone,
    node: &Node,
) -> bool {
    node.admits(needs.tolerations.iter().chain(added)) && suits(ledger, needs, namespace, node)
}

/// A pod's own tolerations open a node to the claims that end with it, and to no others.
fn is_open_to(request: &Request<'_>, part: &Part<'_>, node: &Node, it: &NodeAvailability) -> bool {
    if part.is_temporary() && request.is_offered {
        return !it.is_conflicted && node.down_since.is_none();
    }
    let own =
        request.needs.filter(|_| part.is_temporary()).into_iter().flat_map(|it| &it.tolerations);
    it.is_eligible || (it.is_tainted && node.admits(own.chain(part.tolerations())))
}

/// The node, if it is open to the set and suits it, however full it is.
pub(super) fn filter_node<'a>(
    ledger: &'a Ledger,
    request: &Request<'_>,
    name: &Name,
) -> Result<&'a Node, Misfit> {
    let node = ledger.store.named::<Node>(name).ok_or(Misfit::Unselected)?;
    let is_in_place = request.starts_in_place(name);
    let class_nodes =
        || request.parts.iter().map(|part| ledger.availability(part.class.name(), name));
    if !is_in_place && class_nodes().any(|availability| availability.is_none()) {
        return Err(Misfit::Unselected);
    }
    if request.avoided.contains(name)
        || request.confined_to.is_some_and(|only| only != name)
        || !(is_in_place || request.claims().all(|claim| claim.selects(node)))
        || !(is_in_place || request.topologies.iter().all(|topology| topology.allows(node)))
        || !(if request.is_offered {
            suits_tenant(ledger, &request.namespace, node)
        } else {
            suits_owner(ledger, request, node)
        })
    {
        return Err(Misfit::Affinity);
    }
    // A node that is down may have stopped reporting its size.
    let is_silent = |it: &NodeAvailability| it.served == 0 && node.down_since.is_some();
    if !is_in_place && !class_nodes().flatten().any(is_silent) {
        let units = request.units(|_| true);
        let mut parts = request.parts.iter().zip(class_nodes().flatten());
        if let Some((_, small)) =
            parts.find(|(part, it)| it.served < units.get(&part.class.spec.resource))
        {
            return Err(Misfit::TooSmall(small.served));
        }
    }
    for part in request.parts.iter().filter(|part| part.units > 1 && part.class.is_dra()) {
        let sizes =
            ledger.device_count(name, &part.class.spec.resource).map(|it| &it.partition_sizes);
        if let Some(sizes) = sizes.filter(|it| !it.is_empty() && !it.contains(&part.units)) {
            return Err(Misfit::NoPartition(sizes.iter().copied().collect()));
        }
    }
    let is_open = if is_in_place {
        let own = request.needs.into_iter().flat_map(|needs| &needs.tolerations);
        node.admits(own.chain(request.parts.iter().flat_map(Part::tolerations)))
            || (request.is_offered && node.down_since.is_none())
    } else {
        let mut parts = request.parts.iter().zip(class_nodes().flatten());
        parts.all(|(part, availability)| is_open_to(request, part, node, availability))
    };
    if is_open { Ok(node) } else { Err(Misfit::Closed) }
}

/// How many more units of each resource name would have to be free.
pub(crate) fn missing_units(ledger: &Ledger, request: &Request<'_>, node: &Node) -> Resources {
    let name = node.meta.name();
    let is_in_place = request.starts_in_place(name);
    let own = request.held(|claim| {
        claim.home() == Some(name) && (!is_in_place || claim.status.attached.is_some())
    });
    let missing = |(resource, units): (&Name, u64)| {
        // On a node that is short, the first owners to start get what still works.
        let all = match is_in_place {
            true => ledger.total(&Account::Attached(name.clone(), resource.clone())),
            false => ledger.held(name, resource),
        };
        let others = all.saturating_sub(own.get(resource));
        let called =
            if is_in_place { 0 } else { called_by_others(ledger, request, name, resource) };
        let used = others.saturating_add(ledger.unclaimed(name, resource)).saturating_add(called);
        let missing = used.saturating_add(units).saturating_sub(ledger.served(node, resource));
        (missing > 0).then(|| (resource.clone(), missing))
    };
    request.units(|_| true).iter().filter_map(missing).collect()
}

/// A pod that the scheduler is placing comes before the first calls of a lower priority.
pub(super) fn called_by_others(
    ledger: &Ledger,
    request: &Request<'_>,
    node: &Name,
    resource: &Name,
) -> u64 {
    ledger.called(node, resource, |id, call| {
        request.consumer.as_ref() != Some(id)
            && !(request.is_offered && call.priority < request.priority)
    })
}

/// What would still keep the set from a node that passes [`filter_node`] and has the units.
pub(super) fn fit_beside_units(
    ledger: &Ledger,
    request: &Request<'_>,
    node: &Node,
) -> Result<(), Misfit> {
    fit_load(ledger, request, node, Resources::default())?;
    // Last, or a set that cannot use the node would queue for its earmark only while another has it.
    if is_saved_for_another(ledger, request, node) { Err(Misfit::Earmarked) } else { Ok(()) }
}

/// Whether the scheduler would take it there, once `freed` has come free.
pub(super) fn fit_load(
    ledger: &Ledger,
    request: &Request<'_>,
    node: &Node,
    freed: Resources,
) -> Result<(), Misfit> {
    if request.rejected.contains(node.meta.name()) {
        return Err(Misfit::Rejected);
    }
    lacking_for(ledger, request, node, &request.whole_load(), freed)
        .map_or(Ok(()), |it| Err(Misfit::Resource(it)))
}

/// Idle claims also leave room for the owners of the claims that are there already.
fn lacking_for(
    ledger: &Ledger,
    request: &Request<'_>,
    node: &Node,
    load: &Resources,
    mut freed: Resources,
) -> Option<Name> {
    if load.is_empty() {
        return None;
    }
    let (name, mut all) = (node.meta.name(), load.clone());
    if request.consumer.is_none() {
        let coming = ledger.coming_load(node, |claim| !request.has(claim));
        all.merge(&coming.only(|name| load.get(name) > 0), u64::saturating_add);
    }
    for own in request.claims().filter_map(|claim| ledger.placeholder_charge(claim, name)) {
        freed.merge(&own, u64::saturating_add);
    }
    let lends = |part: &Part<'_>| {
        part.home() == Some(name) && part.claim.is_some_and(|it| it.lends(part.class))
    };
    if request.consumer.is_some() && !request.is_offered && request.parts.iter().any(lends) {
        freed.merge(&ledger.load_of_borrowers(name), u64::saturating_add);
    }
    lacking_beside(ledger, node, &all, request.consumer.as_ref(), &freed)
}

pub(super) fn is_saved_for_another(ledger: &Ledger, request: &Request<'_>, node: &Node) -> bool {
    let name = node.meta.name();
    let takes_more = |part: &&Part<'_>| part.home() != Some(name) || part.unpaid() > 0;
    let mut taking = request.parts.iter().filter(takes_more);

    let may_pass_earmark = request.is_repair
        || (request.begun_on.as_ref() == Some(name) && request.free_in_loan.is_none())
        || request.claims().any(|it| it.earmark() == Some(name));
    let is_own = |class: &Name| {
        request.ordered_by.is_some_and(|set| {
            ledger.earmarks_on(class, name).any(|it| set.has(it) && it.is_pending())
        })
    };
    let is_returning = request.is_repair && request.claims().any(|it| it.lost_on() == Some(name));
    let takes_kept_units = |resource: &Name| {
        let kept = ledger.kept_for_lost(name, resource);
        let own = || request.claims().filter(|it| it.home().or(it.lost_on()) == Some(name));
        let own = || own().filter(|it| ledger.resource_of(&it.class) == Some(resource));
        let more = || {
            request
                .units(|_| true)
                .get(resource)
                .saturating_sub(own().map(|it| it.status.held).sum())
        };
        let used = || {
            ledger.held(name, resource)
                + ledger.unclaimed(name, resource)
                + called_by_others(ledger, request, name, resource)
        };
        kept > 0 && more() + kept > ledger.served(node, resource).saturating_sub(used())
    };
    yields_free_units(ledger, request)
        || taking.any(|part| {
            (!may_pass_earmark
                && ledger.is_earmarked_against(part.class.name(), name, request.priority)
                && !is_own(part.class.name()))
                || (!is_returning && takes_kept_units(&part.class.spec.resource))
        })
}

/// The first resource of which the node has too little left, not counting what the consumer has there.
pub(crate) fn lacking(
    ledger: &Ledger,
    node: &Node,
    load: &Resources,
    consumer: Option<&ConsumerId>,
) -> Option<Name> {
    lacking_beside(ledger, node, load, consumer, &Resources::default())
}

pub(super) fn lacking_beside(
    ledger: &Ledger,
    node: &Node,
    load: &Resources,
    consumer: Option<&ConsumerId>,
    freed: &Resources,
) -> Option<Name> {
    let is_lacking = |(resource, amount): &(&Name, u64)| {
        let account = Account::Unclaimed(node.meta.name().clone(), (*resource).clone());
        let (used, allocatable) = (
            ledger.total(&account).saturating_sub(freed.get(resource)),
            node.allocatable.get(resource),
        );
        let own = || consumer.map_or(0, |id| ledger.share(id, &account));
        used.saturating_add(*amount) > allocatable
            && used.saturating_sub(own()).saturating_add(*amount) > allocatable
    };
    load.iter().find(is_lacking).map(|(resource, _)| resource.clone())
}

/// Whether the node suits the workload, and all that its claims remember.
pub(super) fn suits_owner(ledger: &Ledger, request: &Request<'_>, node: &Node) -> bool {
    let meets = |last_use: &&LastUse| {
        last_use.needs.rules.selects(node)
            && reaches(ledger, &last_use.needs.volumes, &request.namespace, node)
            && last_use.requests.fits_in(&node.allocatable)
            && !has_clashing_claim(ledger, request, last_use, node)
    };
    let no_needs = Needs::default();
    suits(ledger, request.needs.unwrap_or(&no_needs), &request.namespace, node)
        && request.remembered.iter().all(meets)
        && request.expected.is_none_or(|vm| {
            vm.derived_selector.selects(&node.labels) && vm.load.fits_in(&node.allocatable)
        })
        && request.avoided_labels.iter().all(|(key, value)| node.labels.get(key) != Some(value))
}

/// Replicas that keep apart have rules that we do not record. So a claim of one stays away from the
/// claims in its namespace whose pods had the same kind of rule, unless it was beside them before.
fn has_clashing_claim(
    ledger: &Ledger,
    request: &Request<'_>,
    last_use: &LastUse,
    node: &Node,
) -> bool {
    let name = node.meta.name();
    let clashes = |other: &Claim| {
        let rule = other.status.last_use.as_ref().map(|it| &it.needs.unrecorded);
        *other.meta.namespace() == request.namespace && rule == Some(&last_use.needs.unrecorded)
    };
    last_use.needs.keeps_apart()
        && request.claims().all(|own| own.status.node.as_ref() != Some(name))
        && ledger.claims_on(name).any(clashes)
}

/// Whether the selectors, required affinity, bound volumes and the tenant's SchedulingClass allow the node.
pub(crate) fn suits(ledger: &Ledger, needs: &Needs, namespace: &Name, node: &Node) -> bool {
    ledger.count_effort(needs.rule_count());
    needs.selects(node)
        && reaches(ledger, &needs.volumes, namespace, node)
        && suits_tenant(ledger, namespace, node)
}

/// A SchedulingClass is not among a pod's own rules, so our scheduler does not check it.
fn suits_tenant(ledger: &Ledger, namespace: &Name, node: &Node) -> bool {
    ledger.tenant_needs(namespace).is_none_or(|needs| needs.selects(node))
}

fn reaches(ledger: &Ledger, volume_claims: &[Name], namespace: &Name, node: &Node) -> bool {
    volume_terms(ledger, volume_claims, namespace)
        .all(|terms| terms.iter().any(|term| term.matches(node)))
}

/// The node affinity of each bound volume that has one.
pub(super) fn volume_terms<'a>(
    ledger: &'a Ledger,
    volume_claims: &'a [Name],
    namespace: &'a Name,
) -> impl Iterator<Item = &'a [Term]> {
    volume_claims.iter().filter_map(|name| {
        let claim = ledger.store.get::<VolumeClaim>(&Key::new(namespace.clone(), name.clone()))?;
        ledger.store.named::<Volume>(claim.volume.as_ref()?)?.terms.as_deref()
    })
}
