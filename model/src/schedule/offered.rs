//! Judges the nodes that the scheduler offers for a pod. It has checked the pod's own rules already.

use std::collections::{BTreeMap, BTreeSet};

use super::choose::own_nodes;
use super::fit::{filter_node, fit, lacking};
use super::outside::afford_unclaimed;
use super::{
    Assignment, Blocked, Misfit, Request, check_purchase, cordoned_home, loan,
    nodes_outside_classes, purchase, suits,
};
use crate::ledger::{FirstCall, Ledger, NodeAvailability};
use crate::objects::{Claim, Name, Node, Pod, Resources};
use crate::policy::Unorderable;

/// The ways in which a pod may get its GPUs, on whichever node.
pub(crate) struct Offer<'a> {
    ledger: &'a Ledger,
    /// Those that policy and budgets allow, the preferred first.
    requests: Vec<Request<'a>>,
    /// Its GPUs, if it may have them with no claim on a node outside every class.
    unclaimed: Option<Resources>,
    load: Resources,
}

impl<'a> Offer<'a> {
    /// `load` is what is to be checked beside GPUs.
    pub fn new(
        ledger: &'a Ledger,
        pod: &Pod,
        choices: Vec<Request<'a>>,
        load: Resources,
    ) -> Result<Self, Blocked> {
        let is_raw = pod.is_raw()
            && choices
                .iter()
                .flat_map(Request::claims)
                .all(|it| it.is_template && !it.is_charged());
        let gpus = ledger.gpus(&pod.requests);
        let may_go_outside = is_raw && (gpus.is_empty() || afford_unclaimed(ledger, pod).is_ok());
        let (mut requests, mut obstacle) = (Vec::new(), None);
        for request in choices.into_iter().filter(|it| !it.parts.is_empty()) {
            let request =
                Request { is_offered: true, rejected: Vec::new(), load: load.clone(), ..request };
            match check(ledger, &request) {
                Ok(()) => requests.push(request),
                Err(blocked) => obstacle = obstacle.or(Some(blocked)),
            }
        }
        match obstacle {
            Some(blocked) if requests.is_empty() && !may_go_outside => Err(blocked),
            _ => Ok(Self { ledger, requests, unclaimed: may_go_outside.then_some(gpus), load }),
        }
    }

    /// The request that fits the node, or `None` if the pod fits it with no claim.
    pub fn fit(&self, name: &Name) -> Result<Option<&Request<'a>>, Misfit> {
        let (ledger, mut nearest) = (self.ledger, Misfit::Unselected);
        for request in &self.requests {
            let is_open = ledger.rules.enabled || request.starts_in_place(name);
            match if is_open { fit(ledger, request, name) } else { Err(Misfit::Closed) } {
                Ok(()) => return Ok(Some(request)),
                Err(misfit) => nearest = nearest.max(misfit),
            }
        }
        let (node, gpus) = self.outside(name).ok_or(nearest)?;
        let consumer = self.requests.first().and_then(|request| request.consumer.as_ref());
        let own = |it: &Name| consumer.map_or(0, |id| ledger.unclaimed_by(id, name, it));
        if gpus.iter().any(|(it, units)| units > ledger.free(node, it).saturating_add(own(it))) {
            return Err(Misfit::Units);
        }
        lacking(ledger, node, &self.load, consumer).map_or(Ok(None), |it| Err(Misfit::Resource(it)))
    }

    /// As [`Self::fit`] for thousands of nodes. Most differ only in their numbers, so one answers for all like it.
    /// A borrower gets nodes with lent units only if no other fits.
    pub fn fit_all(&self, nodes: &[Name]) -> Vec<Result<(), Misfit>> {
        let ledger = self.ledger;
        let parts = || self.requests.iter().flat_map(|request| &request.parts);
        let classes: Vec<_> =
            parts().filter_map(|part| ledger.class_nodes(part.class.name())).collect();
        let mut particular: BTreeSet<_> = ledger.nodes_with_kept_units().collect();
        particular.extend(parts().filter_map(|part| part.claim?.status.node.as_ref()));
        particular.extend(self.requests.iter().flat_map(|request| &request.avoided));
        let are_alike = self.load.is_empty()
            && self.requests.iter().all(|it| ledger.tenant_needs(&it.namespace).is_none())
            && self.requests.iter().all(|it| it.topologies.is_empty())
            && parts().filter_map(|it| it.claim).all(|it| it.needs.is_none());

        let (mut known, mut numbers) = (BTreeMap::<Vec<_>, Result<(), Misfit>>::new(), Vec::new());
        let fit = |name: &Name| {
            numbers.clear();
            numbers.extend(
                classes
                    .iter()
                    .map(|it| it.get(name).map(|it| (it.is_eligible, it.served, it.free))),
            );
            let is_plain =
                numbers.iter().flatten().map(|(is_eligible, ..)| *is_eligible).min() == Some(true);
            if !are_alike || !is_plain || particular.contains(name) {
                return self.fit(name).map(drop);
            }
            if let Some(verdict) = known.get(&numbers) {
                return verdict.clone();
            }
            known.entry(numbers.clone()).or_insert(self.fit(name).map(drop)).clone()
        };
        let mut verdicts: Vec<_> = nodes.iter().map(fit).collect();
        if verdicts.iter().all(Result::is_err) && self.requests.iter().any(|it| it.may_borrow) {
            let lends = |name: &Name| {
                classes.iter().any(|it| it.get(name).is_some_and(|it| it.to_borrow > 0))
                    || particular.contains(name)
            };
            for (verdict, _) in verdicts
                .iter_mut()
                .zip(nodes)
                .filter(|(_, it)| lends(it) && self.borrowing(it).is_some())
            {
                *verdict = Ok(());
            }
        }
        verdicts
    }

    fn borrowing(&self, name: &Name) -> Option<Assignment<'a>> {
        let on_loan = |request| {
            Some(Assignment {
                borrowed: loan(self.ledger, request, name)?,
                ..Assignment::new(request, name)
            })
        };
        self.requests.iter().find_map(on_loan)
    }

    pub fn assign(&self, name: &Name) -> Result<Assignment<'a>, Misfit> {
        match self.fit(name) {
            Ok(Some(request)) => Ok(Assignment::new(request, name)),
            Ok(None) => Ok(Assignment::of(Vec::new(), name)),
            Err(misfit) => self.borrowing(name).ok_or(misfit),
        }
    }

    /// The request that the node could serve if it had room.
    pub fn request_for(&self, name: &Name) -> Option<&Request<'a>> {
        self.requests.iter().find(|request| filter_node(self.ledger, request, name).is_ok())
    }

    /// The node, if no class selects it and the pod may use it all the same.
    pub fn outside(&self, name: &Name) -> Option<(&'a Node, &Resources)> {
        let (gpus, node) = (self.unclaimed.as_ref()?, self.ledger.store.named::<Node>(name)?);
        let is_classless = |(it, _)| self.ledger.classes_on(node, it).next().is_none();
        gpus.iter().all(is_classless).then_some((node, gpus))
    }

    pub fn first_claim(&self) -> Option<&'a Claim> {
        self.requests.first()?.claims().next()
    }

    /// Where its claims are or were, the best first. They move only if the pod cannot start on any of these.
    pub fn homes(&self) -> Vec<&'a Name> {
        self.requests.first().map_or_else(Vec::new, |request| own_nodes(self.ledger, request))
    }
}

fn check(ledger: &Ledger, request: &Request<'_>) -> Result<(), Blocked> {
    check_purchase(ledger, request)?;
    cordoned_home(ledger, request)?;
    let is_allowed = ledger.rules.enabled || request.common_home().is_some();
    if is_allowed { Ok(()) } else { Err(Blocked::Order(Unorderable::Disabled)) }
}

/// The nodes that were not offered, though no pod uses the GPUs there and the rules that we know allow them.
pub(crate) fn passed_over(
    ledger: &Ledger,
    pod: &Pod,
    choices: &[Request<'_>],
    offered: &[Name],
) -> Vec<Name> {
    let Some(needs) = pod.pending.as_ref().map(|pending| &pending.needs) else { return Vec::new() };
    let mut nodes = Vec::from_iter(
        nodes_outside_classes(ledger, pod, needs).into_iter().map(|it| it.meta.name()),
    );
    for request in choices.iter().filter(|request| !request.has_too_many_rules()) {
        let Some(part) = request.parts.first() else { continue };
        let units = request.units(|_| true).get(&part.class.spec.resource);
        let of_class = ledger.class_nodes(part.class.name()).into_iter().flat_map(|it| it.iter());
        // The scheduler sees the placeholders of idle claims.
        let in_view = |it: &NodeAvailability| {
            if part.class.spec.placeholder.is_some() { it.free } else { it.unused }
        };
        nodes.extend(of_class.filter(|(_, it)| in_view(it) >= units).map(|(name, _)| name));
    }
    for request in choices {
        let own = own_nodes(ledger, request).into_iter();
        nodes.extend(own.filter(|name| !is_used_by_others(ledger, request, name)));
    }
    let offered: BTreeSet<_> = offered.iter().collect();
    let is_suitable = |name: &Name| {
        ledger.store.named::<Node>(name).is_some_and(|node| {
            node.admits(needs.tolerations.iter())
                && suits(ledger, needs, pod.meta.namespace(), node)
        })
    };
    nodes.into_iter().filter(|name| !offered.contains(name) && is_suitable(name)).cloned().collect()
}

/// Whether other pods, such as borrowers or placeholders, leave too few GPUs there for the scheduler to offer the node.
fn is_used_by_others(ledger: &Ledger, request: &Request<'_>, name: &Name) -> bool {
    let own = request.held(|claim| claim.home() == Some(name) && claim.status.attached.is_some());
    let has_placeholders = request.parts.iter().any(|part| part.class.spec.placeholder.is_some());
    ledger.store.named::<Node>(name).is_some_and(|node| {
        let in_view = |resource| match has_placeholders {
            true => ledger.free(node, resource),
            false => ledger.unused(node, resource),
        };
        let left = |resource| in_view(resource).saturating_add(own.get(resource));
        request.units(|_| true).iter().any(|(resource, units)| left(resource) < units)
    })
}

/// What must be kept for the request to fit the node later.
pub(crate) fn first_call(ledger: &Ledger, request: &Request<'_>, node: &Name) -> Option<FirstCall> {
    let mut gpus = request.units(|part| part.home() != Some(node));
    let borrowed = loan(ledger, request, node).unwrap_or(0);
    let loan: Resources = gpus
        .iter()
        .map(|(resource, _)| (resource.clone(), borrowed))
        .filter(|it| it.1 > 0)
        .collect();
    gpus.merge(&loan, u64::saturating_sub);
    let mut cost = purchase(ledger, request).into_asked();
    cost.retain(|_, units| *units > 0);
    (!gpus.is_empty() || !loan.is_empty()).then(|| FirstCall {
        loan,
        node: node.clone(),
        gpus,
        cost,
        priority: request.priority,
    })
}
