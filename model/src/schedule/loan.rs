//! Finds a borrower units that idle claims offer, once no node has enough free ones.

use super::devices::{Ask, cards_on_offer, choose_devices};
use super::fit::{called_by_others, filter_node, fit_load, is_saved_for_another};
use super::{Assignment, Request, wants};
use crate::ledger::{Ledger, Level, NodeTest};
use crate::objects::{Name, Resources};
use crate::policy;

/// Whether a borrower leaves all free units to a starving claim of a higher priority. It would be an ordinary holder on
/// those, so a long queue of borrowers would otherwise take each unit as it comes free.
pub(super) fn yields_free_units(ledger: &Ledger, request: &Request<'_>) -> bool {
    let has_begun = request.begun_on.is_some() && request.free_in_loan.is_none();
    let part =
        request.parts.first().filter(|it| request.may_borrow && it.home().is_none() && !has_begun);
    part.is_some_and(|part| {
        ledger
            .earmark_holders(part.class.name())
            .any(|it| !it.is_template && policy::claim_priority(ledger, it) > request.priority)
    })
}

/// How many units the request would borrow on the node, beside the free ones there. `None` if it does not fit so.
pub(crate) fn loan(ledger: &Ledger, request: &Request<'_>, name: &Name) -> Option<u64> {
    let part = request
        .parts
        .first()
        .filter(|it| request.may_borrow && it.home() != Some(name) && ledger.rules.enabled)?;
    let (node, resource) = (filter_node(ledger, request, name).ok()?, &part.class.spec.resource);
    let to_borrow = ledger.to_borrow(node, resource, |id| request.consumer.as_ref() != Some(id));
    if to_borrow == 0 || fit_load(ledger, request, node, Resources::default()).is_err() {
        return None;
    }
    let taken = [
        ledger.held(name, resource),
        ledger.unclaimed(name, resource),
        called_by_others(ledger, request, name, resource),
    ];
    let mut free = taken.into_iter().fold(ledger.served(node, resource), u64::saturating_sub);
    if is_saved_for_another(ledger, request, node) {
        let begun = request.free_in_loan.filter(|_| request.begun_on.as_ref() == Some(name));
        free = free.min(begun.unwrap_or(0));
    }
    let borrowed = match part.ask() {
        None => part.units.saturating_sub(free),
        Some(ask) => {
            let class = part.class.name();
            let cards =
                choose_devices(ledger, name, &[Ask { borrows_from: Some(class), ..ask }])?.pop()?;
            cards_on_offer(ledger, name, class)
                .filter(|it| cards.iter().any(|card| card.is_same(it)))
                .count() as u64
        }
    };
    ((1..=to_borrow).contains(&borrowed) && part.units - borrowed <= free).then_some(borrowed)
}

/// The node on which its booking has begun, or else the fullest that will do.
pub(super) fn assign<'a>(ledger: &Ledger, request: &Request<'a>) -> Option<Assignment<'a>> {
    let part =
        request.parts.first().filter(|_| request.may_borrow && !request.has_too_many_rules())?;
    let on = |node: &Name| {
        Some(Assignment {
            borrowed: loan(ledger, request, node)?,
            ..Assignment::new(request, node)
        })
    };
    let search = || {
        ledger
            .class_nodes(part.class.name())?
            .lending(part.units)
            .find(|node| loan(ledger, request, node).is_some())
    };
    // Tried once more, so that the decision depends on this one node.
    let found = request.begun_on.as_ref().and_then(on).or_else(|| on(ledger.unrecorded(search)?));
    if found.is_none() {
        let test = || NodeTest { borrows: true, ..wants::test_of(ledger, request, Level::Free) };
        ledger.want(|| wants::on_any_node(ledger, test(), None));
    }
    found
}
