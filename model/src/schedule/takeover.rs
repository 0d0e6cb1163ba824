//! Claims that take over the units of a running consumer where they are.

use super::{Blocked, Request, afford, check_order};
use crate::ledger::{Account, Consumer, Ledger, Limit, Purchase};
use crate::objects::{Claim, ConsumerRef, Name, Node};

/// Where a consumer runs, and how one claim is to cover its units there.
#[derive(Clone)]
pub(crate) struct Running<'a> {
    pub consumer: ConsumerRef,
    pub node: &'a Name,
    pub cover: Cover<'a>,
}

#[derive(Clone)]
pub(crate) enum Cover<'a> {
    Takeover(Takeover<'a>),
    /// A template claim gets back so many units, which it gave up for a takeover that has not come.
    Restoration(u64),
}

#[derive(Clone)]
pub(crate) struct Takeover<'a> {
    pub node: &'a Name,
    /// How many of the claim's units the consumer uses already.
    pub in_use: u64,
    /// The template claim that holds some of those, and how many.
    pub template: Option<(&'a Claim, u64)>,
    /// What budgets must have room for, if the claim is not charged yet.
    pub purchase: Purchase,
}

/// `None` if the consumer uses no unit that the claim could hold.
pub(crate) fn takeover<'a>(
    ledger: &'a Ledger,
    consumer: &Consumer<'a>,
    claim: &Claim,
) -> Option<Takeover<'a>> {
    let (id, units) = (consumer.id(), claim.units());
    let node = consumer.placed.iter().find_map(|pod| pod.node.as_ref())?;
    // A running pod cannot change its ResourceClaim, so DRA has no takeover.
    let resource = &ledger.class(&claim.class).filter(|class| !class.is_dra())?.spec.resource;
    let uncovered =
        units.min(ledger.share(&id, &Account::Unclaimed(node.clone(), resource.clone())));
    let stands_in = |other: &&Claim| {
        other.is_template
            && other.home() == Some(node)
            && ledger.resource_of(&other.class) == Some(resource)
    };
    let template = (ledger.claims_of(&id).find(stands_in))
        .filter(|_| consumer.annotation.is_none() && !claim.is_template)
        .map(|template| (template, template.status.held.min(units - uncovered)))
        .filter(|(_, given)| *given > 0);
    // Borrowed units are another claim's, so they cannot be handed on.
    if template.is_some_and(|(it, _)| it.status.borrowed > 0) {
        return None;
    }
    let in_use = uncovered + template.map_or(0, |(_, given)| given);

    let mut purchase = Purchase::default();
    purchase.ask([Limit::Total, Limit::Class(claim.class.clone())], units);
    purchase.ask([Limit::Raw(resource.clone())], units - in_use);
    if let Some((template, given)) = template {
        purchase.give_back([Limit::Total, Limit::Class(template.class.clone())], given);
    }
    (in_use > 0).then_some(Takeover { node, in_use, template, purchase })
}

pub(super) fn check(
    ledger: &Ledger,
    request: &Request<'_>,
    running: &Running<'_>,
) -> Result<(), Blocked> {
    let no_room = || Blocked::NoRoomInPlace {
        node: running.node.clone(),
        consumer: running.consumer.clone(),
    };
    let (Some(node), [part]) = (ledger.store.named::<Node>(running.node), &request.parts[..])
    else {
        return Err(no_room());
    };
    let (name, resource) = (node.meta.name(), &part.class.spec.resource);
    let has_room = match &running.cover {
        Cover::Takeover(takeover) => {
            part.claim.is_some_and(|claim| fits(ledger, claim, resource, takeover, node))
        }
        Cover::Restoration(units) => {
            ledger.held(name, resource) + units <= ledger.served(node, resource)
        }
    };
    if node.down_since.is_some() || !has_room {
        return Err(no_room());
    }
    let mut purchase = Purchase::default();
    match &running.cover {
        Cover::Takeover(_) if part.is_charged() => return Ok(()),
        Cover::Takeover(takeover) => {
            check_order(ledger, request)?;
            purchase = takeover.purchase.clone();
        }
        Cover::Restoration(units) => {
            purchase.ask([Limit::Total, Limit::Class(part.class.name().clone())], *units)
        }
    }
    afford(ledger, &request.namespace, &purchase)
}

/// Only the units beyond those in use must be free, and only those make it a new booking.
fn fits(
    ledger: &Ledger,
    claim: &Claim,
    resource: &Name,
    takeover: &Takeover<'_>,
    node: &Node,
) -> bool {
    let name = takeover.node;
    if claim.home() == Some(name) {
        return true;
    }
    let given = takeover.template.map_or(0, |(_, given)| given);
    if ledger.held(name, resource).saturating_sub(given) + claim.units()
        > ledger.served(node, resource)
    {
        return false;
    }
    let extra = claim.units() - takeover.in_use;
    let open = if claim.lost_on() == Some(name) {
        ledger.free(node, resource)
    } else {
        ledger.open_units(node, resource)
    };
    let is_earmarked_for_another = !claim.is_charged()
        && claim.earmark() != Some(name)
        && ledger.is_earmarked(&claim.class, name);
    if extra > open || (extra > 0 && is_earmarked_for_another) {
        return false;
    }
    let is_returning = claim.status.attached.is_some() && claim.status.node.as_ref() == Some(name);
    let takes_bookings = ledger
        .availability(&claim.class, name)
        .is_some_and(|it| it.is_eligible || (extra == 0 && !it.is_conflicted));
    is_returning || (ledger.rules.enabled && takes_bookings)
}
