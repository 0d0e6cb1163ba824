//! Decides who gets which units. It makes no write and no message.
//!
//! ```text
//! Request → assign → policy → budgets → choose_node → fit → Assignment, or Blocked
//! ```
//!
//! Every booking begins with [`assign`], and `plan::booking` turns each [`Assignment`] into writes. For the
//! members of an all-or-nothing order, [`assign_order`] makes the same checks.

mod choose;
mod devices;
mod fit;
mod loan;
mod offered;
mod order;
mod outside;
mod preempt;
mod prefer;
mod reclaim;
mod repack;
mod request;
mod spread;
mod takeover;
mod topology;
mod wants;

use std::collections::BTreeMap;

pub(crate) use self::choose::{any_node_suits, choose_node, node_to_earmark, nodes_to_clear};
pub(crate) use self::devices::{Ask, choose_devices};
pub(crate) use self::fit::{MOST_RULES, Misfit, fit, lacking, may_start_on, missing_units, suits};
pub(crate) use self::loan::loan;
pub(crate) use self::offered::{Offer, first_call, passed_over};
pub(crate) use self::order::{
    Lack, Order, assign_order, count_suitable, is_wholly_free, may_be_ordered, never_fits,
    nodes_to_earmark, still_fits,
};
pub(crate) use self::outside::{assign_outside_classes, nodes_outside_classes};
pub(crate) use self::preempt::victims;
pub(crate) use self::prefer::best_fits;
pub(crate) use self::reclaim::{Fate, fate, must_wait_for_borrowers};
pub(crate) use self::repack::Search;
pub(crate) use self::request::{Member, Part, Request};
pub(crate) use self::spread::Batch;
pub(crate) use self::takeover::{Cover, Running, takeover};
pub(crate) use self::topology::Topology;
use crate::ledger::{Ledger, Purchase, Shortfall, Supply, Want};
use crate::objects::{Class, ConsumerRef, Name, Namespace, Node, Resources};
use crate::policy::{self, Unorderable};

/// Claims, and the node that they get.
#[derive(Clone)]
pub(crate) struct Assignment<'a> {
    pub node: Name,
    pub members: Vec<Member<'a>>,
    /// How many units of its one member are lent to it.
    pub borrowed: u64,
    /// The idle claims that must move first, to make room there.
    pub displaced: Vec<Assignment<'a>>,
}

impl<'a> Assignment<'a> {
    pub fn new(request: &Request<'a>, node: &Name) -> Self {
        let member = |part: &Part<'a>| Member {
            key: part.key.clone(),
            class: part.class.name().clone(),
            units: part.units,
            claim: part.claim,
        };
        let members = request.parts.iter().map(member).collect();
        let borrowed = request
            .claims()
            .filter(|it| it.home() == Some(node))
            .map(|it| it.status.borrowed)
            .sum();
        Self { borrowed, ..Self::of(members, node) }
    }

    pub fn of(members: Vec<Member<'a>>, node: &Name) -> Self {
        Self { node: node.clone(), members, borrowed: 0, displaced: Vec::new() }
    }
}

/// A claim set's `sameTopologyKey`, with its value if that is settled.
pub(crate) type Domain = (Name, Option<Name>);

/// Why a request gets no node now.
pub(crate) enum Blocked {
    ClassNotFound(Name),
    Order(Unorderable),
    Budget(Shortfall),
    /// No device of a DRA class can be allocated, for this reason.
    Unallocatable(String),
    StaysOnCordon {
        class: Name,
        node: Name,
    },
    NoNode {
        nearest: Misfit,
        /// Units by class.
        asked: BTreeMap<Name, u64>,
        /// The cordoned node on which some of it is held.
        cordoned: Option<Name>,
        /// Whether what its last pod needed has narrowed the choice.
        follows_last_use: bool,
        within: Option<Domain>,
    },
    /// The nodes do not take all members of an all-or-nothing order.
    NoRoomForOrder {
        lack: Lack,
        members: usize,
        /// How many other members of the set hold their units.
        held: usize,
        /// The units of one member, by class.
        each: BTreeMap<Name, u64>,
        /// Whether CPU and memory count too.
        has_load: bool,
        /// A label under each value of which only one member can lie.
        apart_by: Option<Name>,
        within: Option<Domain>,
    },
    /// The node on which the consumer runs cannot hold its claim.
    NoRoomInPlace {
        node: Name,
        consumer: ConsumerRef,
    },
    /// With the GPUs that the pod asks for.
    NoRoomOutsideClasses(Resources),
    /// A borrower finds no lent units, and may take no free ones.
    NothingLent,
}

pub(crate) fn assign<'a>(
    ledger: &Ledger,
    request: &Request<'a>,
) -> Result<Assignment<'a>, Blocked> {
    if let Some(running) = &request.running {
        takeover::check(ledger, request, running)?;
        return Ok(Assignment::new(request, running.node));
    }
    check_purchase(ledger, request)?;
    if loan::yields_free_units(ledger, request) {
        return loan::assign(ledger, request).ok_or(Blocked::NothingLent);
    }
    match place(ledger, request) {
        Err(blocked @ Blocked::NoNode { .. }) => loan::assign(ledger, request).ok_or(blocked),
        placed => Ok(Assignment::new(request, &placed?)),
    }
}

fn check_purchase(ledger: &Ledger, request: &Request<'_>) -> Result<(), Blocked> {
    if request.parts.iter().all(|part| part.unpaid() == 0) {
        return Ok(());
    }
    check_order(ledger, request)?;
    afford(ledger, &request.namespace, &purchase(ledger, request))
}

/// The cordoned node on which some of it is held. An error, if that must stay there.
fn cordoned_home<'a>(
    ledger: &'a Ledger,
    request: &Request<'_>,
) -> Result<Option<&'a Name>, Blocked> {
    let homes = request.parts.iter().filter_map(|part| {
        let node = ledger.store.named::<Node>(part.home()?)?;
        node.is_cordoned.then_some((part.class, node.meta.name()))
    });
    let cordoned: Vec<_> = homes.collect();
    if let Some((class, node)) = cordoned.iter().find(|(class, _)| class.spec.stays_on_cordon) {
        return Err(Blocked::StaysOnCordon { class: class.name().clone(), node: (*node).clone() });
    }
    Ok(cordoned.first().map(|(_, node)| *node))
}

/// The node for a request, whatever it costs.
pub(crate) fn place(ledger: &Ledger, request: &Request<'_>) -> Result<Name, Blocked> {
    let cordoned = cordoned_home(ledger, request)?;
    let chosen = if ledger.rules.enabled {
        choose_node(ledger, request)
    } else {
        let home = request.common_home().filter(|_| request.consumer.is_some());
        let home = home.ok_or(Blocked::Order(Unorderable::Disabled))?;
        fit(ledger, request, home).map(|()| home.clone())
    };
    chosen.map_err(|nearest| Blocked::NoNode {
        nearest,
        asked: request.units_by_class(),
        cordoned: cordoned.cloned(),
        follows_last_use: !request.remembered.is_empty(),
        within: request.domain(),
    })
}

pub(crate) fn class<'a>(ledger: &'a Ledger, name: &Name) -> Result<&'a Class, Blocked> {
    ledger.class(name).ok_or_else(|| Blocked::ClassNotFound(name.clone()))
}

pub(crate) fn parts<'a>(
    ledger: &'a Ledger,
    members: impl IntoIterator<Item = Member<'a>>,
) -> Result<Vec<Part<'a>>, Blocked> {
    let part = |Member { key, class: name, units, claim }| {
        Ok(Part { key, class: class(ledger, &name)?, units, claim })
    };
    members.into_iter().map(part).collect()
}

/// The answer depends on the budgets' totals only by a threshold, or each order would wake all waiters under them.
fn afford(ledger: &Ledger, namespace: &Name, purchase: &Purchase) -> Result<(), Blocked> {
    // Its labels decide which budgets apply.
    ledger.store.named::<Namespace>(namespace);
    let afforded = ledger.unrecorded(|| ledger.afford(namespace, purchase));
    if let Err(Shortfall::Exceeded { budget, limit, net, .. }) = &afforded {
        ledger.want(|| Want::at_least(Supply::Budget(budget.clone(), limit.clone()), *net));
    }
    afforded.map_err(Blocked::Budget)
}

/// What the request would add to budgets.
pub(crate) fn purchase(ledger: &Ledger, request: &Request<'_>) -> Purchase {
    let mut purchase = Purchase::default();
    for part in &request.parts {
        purchase.ask(ledger.limits_on(part.class.name()), part.unpaid());
    }
    let called = request.consumer.as_ref().and_then(|id| ledger.first_call(id));
    for (limit, units) in called.iter().flat_map(|call| &call.cost) {
        purchase.give_back([limit.clone()], *units);
    }
    purchase
}

/// Whether the namespace may order the parts that it is not charged for yet.
fn check_order(ledger: &Ledger, request: &Request<'_>) -> Result<(), Blocked> {
    let namespace = ledger.store.named::<Namespace>(&request.namespace);
    // A namespace that is not known yet waits for its budgets instead.
    let is_entitled = namespace.is_none_or(Namespace::is_entitled_to_vgpu);
    let by_class = request.units_by_class();
    for part in request.parts.iter().filter(|part| part.unpaid() > 0) {
        let order = policy::Order {
            namespace: &request.namespace,
            class: part.class,
            units: if request.consumer.is_some() {
                by_class[part.class.name()]
            } else {
                part.units
            },
            is_entitled,
        };
        if let Some(obstacle) = policy::obstacles_to_order(&ledger.rules, &order).next() {
            return Err(Blocked::Order(obstacle));
        }
        if let Some(why) = ledger.obstacle_to_allocate(part.class.name()) {
            return Err(Blocked::Unallocatable(why));
        }
    }
    Ok(())
}
