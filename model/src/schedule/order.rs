//! Nodes for the members of a claim set: for all of an all-or-nothing order, or for one that goes alone.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::fit::{Overlay, filter_node, fit, fits_beside, fits_when_empty};
use super::spread::{Batch, Candidate, Spread, Takes, room};
use super::{Blocked, Misfit, Request, Topology, afford, check_order, place, wants};
use crate::ledger::{ClassNodes, Ledger, Level, Purchase};
use crate::objects::{Claim, Name, Node};

/// Members that are booked together.
#[derive(Clone)]
pub(crate) struct Order<'a> {
    pub topology: Topology<'a>,
    /// Each request is for one member. There is at least one batch.
    pub batches: Vec<Batch<'a>>,
    /// Whether its pods cannot share a value of the set's `spreadTopologyKey`.
    pub keeps_apart: bool,
}

/// Why the nodes do not take a whole order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lack {
    /// They would if others left.
    Room,
    /// They would if all were in service.
    OpenNodes,
    /// They would take only so many members even then.
    Nodes(usize),
}

impl<'a> Order<'a> {
    pub fn len(&self) -> usize {
        self.batches.iter().map(|batch| batch.count).sum()
    }

    pub fn first(&self) -> &Request<'a> {
        &self.batches[0].request
    }

    pub fn purchase(&self, ledger: &Ledger) -> Purchase {
        let (template, mut purchase) = (&self.topology.set.template, Purchase::default());
        purchase.ask(ledger.limits_on(&template.class), template.count * self.len() as u64);
        purchase
    }

    fn spread<'b>(&'b self, ledger: &'a Ledger, takes: &'b Takes<'b>) -> Spread<'a, 'b> {
        let set = self.topology.set;
        let own = self.first().claims().next().unwrap_or(&set.template);
        let counts =
            set.spread_key.as_ref().map(|key| ledger.members_by_label(set, key, &own.meta.key));
        Spread {
            ledger,
            topology: &self.topology,
            batches: &self.batches,
            counts: counts.unwrap_or_default(),
            is_strict: self.keeps_apart,
            taken: BTreeMap::new(),
            takes,
        }
    }

    fn class_nodes(&self, ledger: &'a Ledger) -> impl Iterator<Item = &'a ClassNodes> + use<'a> {
        ledger.class_nodes(&self.topology.set.template.class).into_iter()
    }

    fn members_in(&self, units: u64) -> usize {
        usize::try_from(units / self.first().parts[0].units.max(1)).unwrap_or(usize::MAX)
    }

    fn own_earmarks(&self, ledger: &'a Ledger) -> BTreeSet<&'a Name> {
        ledger
            .spares(self.topology.set)
            .filter(|it| it.is_pending())
            .filter_map(Claim::earmark)
            .collect()
    }
}

/// A node for each member of the order, batch after batch.
pub(crate) fn assign_order<'a>(
    ledger: &'a Ledger,
    order: &Order<'a>,
) -> Result<Vec<&'a Name>, Blocked> {
    may_be_ordered(ledger, order)?;
    if let Some(nodes) = ledger.unrecorded(|| on_free_units(ledger, order, false)) {
        return Ok(nodes);
    }
    if let Some(blocked) = never_fits(ledger, order) {
        return Err(blocked);
    }
    for Batch { request, .. } in &order.batches {
        // No want knows that the order may pass its own earmarks.
        order.own_earmarks(ledger).into_iter().for_each(|node| _ = fit(ledger, request, node));
        ledger.want(|| {
            wants::on_any_node(ledger, wants::test_of(ledger, request, Level::Open), None)
        });
    }
    Err(no_room(ledger, order, Lack::Room))
}

/// How many nodes could take the request if they were empty.
pub(crate) fn count_suitable(ledger: &Ledger, request: &Request<'_>) -> usize {
    let first = request.parts.first().filter(|_| !request.has_too_many_rules());
    ledger.unrecorded(|| {
        let nodes = first.and_then(|part| ledger.class_nodes(part.class.name())).into_iter();
        nodes
            .flat_map(ClassNodes::nodes)
            .filter(|node| fits_when_empty(ledger, request, node))
            .count()
    })
}

/// Whether policy and budgets allow all of it.
pub(crate) fn may_be_ordered(ledger: &Ledger, order: &Order<'_>) -> Result<(), Blocked> {
    check_order(ledger, order.first())?;
    afford(ledger, &order.first().namespace, &order.purchase(ledger))
}

/// Why the order would not fit even if all other claims and pods left.
pub(crate) fn never_fits<'a>(ledger: &'a Ledger, order: &Order<'a>) -> Option<Blocked> {
    if ledger.unrecorded(|| on_empty_nodes(ledger, order, false).len()) == order.len() {
        return None;
    }
    // Pods and claims come and go all the time, and none of that can help it.
    ledger.depend_on_capacity();
    ledger.tenant_needs(&order.first().namespace);
    Some(ledger.unrecorded(|| {
        let is_unsuitable = |it: &Blocked| matches!(it, Blocked::NoNode { nearest, .. } if *nearest < Misfit::Closed);
        let unsuitable = order.batches.iter().filter_map(|it| place(ledger, &it.request).err()).find(is_unsuitable);
        unsuitable.unwrap_or_else(|| match on_empty_nodes(ledger, order, true).len() {
            most if most == order.len() => no_room(ledger, order, Lack::OpenNodes),
            most => no_room(ledger, order, Lack::Nodes(most)),
        })
    }))
}

/// A node for each member of a starving order: those that are wholly free, then those that it has, then the emptiest.
pub(crate) fn nodes_to_earmark<'a>(ledger: &'a Ledger, order: &Order<'a>) -> Option<Vec<&'a Name>> {
    let nodes = ledger.unrecorded(|| on_empty_nodes(ledger, order, false));
    if order.topology.set.spread_key.is_some() {
        // Any node that opens may let it spread more evenly.
        ledger.depend_on_capacity();
    }
    // Tried once more, so that the decision depends on these nodes.
    nodes.iter().for_each(|node| _ = filter_node(ledger, order.first(), node));
    (nodes.len() == order.len()).then_some(nodes)
}

/// Whether nobody has a unit of the node, and the order may have them.
pub(crate) fn is_wholly_free(ledger: &Ledger, order: &Order<'_>, node: &Name) -> bool {
    let units = ledger.availability(&order.topology.set.template.class, node);
    units.is_some_and(|it| it.free == it.served) && fit(ledger, order.first(), node).is_ok()
}

/// Whether the nodes that were chosen earlier still have the units. Each takes one member.
pub(crate) fn still_fits(ledger: &Ledger, order: &Order<'_>, nodes: &[&Name]) -> bool {
    let mut taken = BTreeMap::<_, Overlay>::new();
    nodes.iter().all(|node| {
        // Without loads, since the placement does not say which batch a node was chosen for.
        let mut requests = order.batches.iter().map(|it| Request {
            begun_on: Some((*node).clone()),
            load: Default::default(),
            ..it.request.clone()
        });
        let overlay = taken.entry(node).or_default();
        let fitting = requests.find(|it| fits_beside(ledger, it, node, overlay.clone()));
        fitting.inspect(|request| overlay.add(request)).is_some()
    })
}

/// The node for a member that is booked on its own. The first of its set leaves room for the others.
pub(super) fn node_for_member<'a>(
    ledger: &'a Ledger,
    request: &Request<'a>,
    topology: &Topology<'a>,
) -> Option<&'a Name> {
    let is_first = topology.set.same_key.is_some() && topology.value().is_none();
    let count = if is_first { topology.set.replicas.max(1) } else { 1 };
    let batches = vec![Batch { request: request.clone(), count }];
    let order = Order { topology: topology.clone(), batches, keeps_apart: false };
    on_free_units(ledger, &order, true)?.first().copied()
}

/// The fullest nodes and the smallest domain that will do, which keeps large ones whole.
fn on_free_units<'a>(
    ledger: &'a Ledger,
    order: &Order<'a>,
    may_be_fewer: bool,
) -> Option<Vec<&'a Name>> {
    if order.batches.iter().any(|batch| batch.request.has_too_many_rules()) {
        return None;
    }
    let takes =
        |request: &Request<'_>, node: &Name, overlay: &Overlay| match overlay.units.is_empty() {
            true => fit(ledger, request, node).is_ok(),
            false => fits_beside(ledger, request, node, overlay.clone()),
        };
    let nodes =
        order.class_nodes(ledger).flat_map(|it| it.free_units_from(order.first().parts[0].units));
    let candidates = Vec::from_iter(nodes.map(|(node, free)| (node, order.members_in(free))));
    if !may_be_fewer && room(&candidates) < order.len() {
        return None;
    }
    let spread = order.spread(ledger, &takes);
    let mut domains = spread.domains(candidates);
    domains.sort_by_cached_key(|domain| room(domain));
    spread.all(&domains).or_else(|| may_be_fewer.then(|| spread.most(&domains)))
}

/// As many as would fit beside the set's own members alone. `counts_closed` includes nodes that are out of service.
fn on_empty_nodes<'a>(ledger: &'a Ledger, order: &Order<'a>, counts_closed: bool) -> Vec<&'a Name> {
    if order.batches.iter().any(|batch| batch.request.has_too_many_rules()) {
        return Vec::new();
    }
    let (set, part) = (order.topology.set, &order.first().parts[0]);
    let takes = |request: &Request<'_>, name: &Name, overlay: &Overlay| {
        let (mut all, verdict) = (overlay.clone(), filter_node(ledger, request, name));
        all.add(request);
        let has_room = |node: &Node| {
            let served = ledger.served(node, &part.class.spec.resource).max(part.units);
            all.load.fits_in(&node.allocatable)
                && all.units.get(&part.class.spec.resource) <= served
        };
        (verdict.is_ok() || (counts_closed && verdict == Err(Misfit::Closed)))
            && ledger.store.named(name).is_some_and(has_room)
    };
    let own = order.own_earmarks(ledger);
    let mut nodes = Vec::from_iter(order.class_nodes(ledger).flat_map(ClassNodes::iter));
    nodes.sort_by_cached_key(|(name, it)| {
        let is_busy = !is_wholly_free(ledger, order, name);
        (is_busy, (!own.contains(name)).then_some(Reverse(it.free)))
    });
    // A node that is down may have stopped reporting its size.
    let candidates: Vec<Candidate<'_>> =
        nodes.into_iter().map(|(name, it)| (name, order.members_in(it.served).max(1))).collect();
    let mut spread = order.spread(ledger, &takes);
    for (home, member) in ledger.members(set).filter_map(|it| Some((it.home()?, it))) {
        spread
            .taken
            .entry(home)
            .or_default()
            .units
            .add(&part.class.spec.resource, member.status.held);
    }
    let domains = spread.domains(candidates);
    spread.all(&domains).unwrap_or_else(|| spread.most(&domains))
}

fn no_room(ledger: &Ledger, order: &Order<'_>, lack: Lack) -> Blocked {
    Blocked::NoRoomForOrder {
        lack,
        members: order.len(),
        held: ledger.members(order.topology.set).filter(|it| it.home().is_some()).count(),
        each: order.first().units_by_class(),
        has_load: order.batches.iter().any(|batch| !batch.request.load.is_empty()),
        apart_by: order.topology.set.spread_key.clone().filter(|_| order.keeps_apart),
        within: order.first().domain(),
    }
}
