//! Early answers to an order. The controller checks all of it again.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::Value;

use super::set::unknown_class;
use super::view::View;
use super::{Halt, Submission, Verdict, parse};
use crate::ledger::{ClassNodes, Link, Purchase, Shortfall, Supply};
use crate::objects::{Claim, Class, Key, Kind, PriorityClass, Vmi};
use crate::schedule::takeover;
use crate::wait::{Wait, budget_advice};
use crate::words::{capital, duration, units};
use crate::{Read, policy};

pub(super) fn validate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let claim: Claim = parse(submission.object)?;
    let old = submission.old::<Claim>()?;
    if claim.is_template || claim.membership.is_some() {
        return Ok(Verdict::default());
    }
    let held = old.as_ref().map_or(0, |old| old.status.held);
    let expiries =
        [submission.object, submission.old_object].map(|it| it["spec"]["expiresAt"].clone());
    let mut faults = edit_faults(view, &claim, old.as_ref(), expiries)?;
    if old.is_none()
        && claim.for_vm.is_some()
        && view.class(&claim.class)?.is_some_and(Class::is_dra)
    {
        faults.extend(policy::obstacle_to_tie(
            &claim,
            view.class(&claim.class)?,
            None,
            None,
            std::iter::empty(),
        ));
    }
    let verdict = if old.as_ref().is_none_or(|old| claim.count > old.count.max(held)) {
        order(view, &claim, held, &mut faults)?
    } else {
        Verdict::default()
    };
    if !faults.is_empty() {
        view.fetch_surroundings()?;
        return Ok(Verdict::refuse_all(faults));
    }
    let verdict = with_edit_warnings(verdict, view, &claim, old.as_ref(), submission.now)?
        .warning(if old.is_none() { tie_warning(view, &claim)? } else { None });
    let user = old
        .as_ref()
        .filter(|old| old.count != claim.count && held != claim.count)
        .and_then(Claim::consumer);
    Ok(verdict.warning(user.map(|user| {
        format!("The claim is in use by {user}, which keeps the GPUs that it has until it is started anew")
    })))
}

/// What is wrong with the fields that have been set. The last two are its new and old `expiresAt`, as written.
pub(super) fn edit_faults(
    view: &View<'_>,
    claim: &Claim,
    old: Option<&Claim>,
    [expiry, old_expiry]: [Value; 2],
) -> Result<Vec<String>, Halt> {
    let mut faults = Vec::new();
    if old.is_none_or(|old| old.release_after_idle != claim.release_after_idle) {
        faults.extend(idle_too_long(view, claim)?);
    }
    if claim.expires_at.is_none() && !expiry.is_null() && expiry != old_expiry {
        faults.push("expiresAt cannot be read. Write a time before the year 9999, such as 2030-01-31T18:00:00Z".into());
    }
    Ok(faults)
}

pub(super) fn with_edit_warnings(
    verdict: Verdict,
    view: &View<'_>,
    claim: &Claim,
    old: Option<&Claim>,
    now: Timestamp,
) -> Result<Verdict, Halt> {
    let has_new_expiry = old.is_none_or(|old| old.expiry() != claim.expiry());
    Ok(verdict
        .warning(priority_warning(view, claim, old)?)
        .warning(expiry_warning(claim, now).filter(|_| has_new_expiry)))
}

fn expiry_warning(claim: &Claim, now: Timestamp) -> Option<String> {
    let time = claim.expiry().filter(|_| claim.is_past_expiry(now))?;
    let end = if claim.stops_on_expiry {
        "stops the VM or pod on it now"
    } else {
        "gives up any that it has as soon as it is idle"
    };
    Some(format!(
        "expiresAt is {time:.0}, which has passed: the claim gets no GPUs, and {end}. Set a later time"
    ))
}

fn tie_warning(view: &View<'_>, claim: &Claim) -> Result<Option<String>, Halt> {
    let Some(key) = claim.for_vm.as_ref().map(|vm| view.key(vm)) else { return Ok(None) };
    view.fetch([Read::one(Kind::Vm, &key)])?;
    let obstacle = policy::obstacle_to_tie(
        claim,
        view.class(&claim.class)?,
        view.get(&key),
        view.get(&key),
        view.ledger.store.linked(Link::For(key.clone())),
    );
    Ok(obstacle.filter(|_| !view.live.has_failure()))
}

fn priority_warning(
    view: &View<'_>,
    claim: &Claim,
    old: Option<&Claim>,
) -> Result<Option<String>, Halt> {
    let is_new = old.is_none_or(|old| old.priority_class != claim.priority_class);
    let Some(name) = claim.priority_class.as_ref().filter(|_| is_new) else { return Ok(None) };
    let key = Key::cluster(name.clone());
    if view.get::<PriorityClass>(&key).is_none() {
        view.fetch([Read::all(Kind::PriorityClass, "")])?;
    }
    let Some(class) = view.get::<PriorityClass>(&key) else {
        return Ok(Some(format!(
            "There is no PriorityClass {name}, so the claim queues with the default priority until there is"
        )));
    };
    let most = policy::capped(view.ledger, &view.namespace, class.value);
    Ok((most < class.value).then(|| {
        format!("PriorityClass {name} has the value {}, but a budget's maxPriority caps it: the claim queues with {most}", class.value)
    }))
}

fn idle_too_long(view: &View<'_>, claim: &Claim) -> Result<Option<String>, Halt> {
    let Some(asked) = claim.release_after_idle else { return Ok(None) };
    let most = view.class(&claim.class)?.and_then(|class| class.spec.max_idle);
    Ok(most.filter(|most| asked > *most).map(|most| {
        let (class, most, asked) = (&claim.class, duration(most), duration(asked));
        format!("A claim of class {class} may be idle for {most} at most (its maxReleaseAfterIdle), not {asked}. Shorten releaseAfterIdle")
    }))
}

fn order(
    view: &View<'_>,
    claim: &Claim,
    held: u64,
    faults: &mut Vec<String>,
) -> Result<Verdict, Halt> {
    let Some(class) = view.class(&claim.class)? else {
        return Ok(Verdict::default()
            .warning(format!("The claim will wait. {}", unknown_class(view, &claim.class))));
    };
    faults.extend(view.obstacles_to_order(class, claim.count).map(|it| Wait::from(it).message));

    let (mut purchase, in_use) = purchase(view, claim, held);
    let mut afforded = view.ledger.afford(&view.namespace, &purchase);
    if matches!(afforded, Err(Shortfall::Exceeded { .. })) {
        credit_deleted(view, &mut purchase)?;
        afforded = view.ledger.afford(&view.namespace, &purchase);
    }
    let mut verdict = Verdict::default();
    match afforded {
        Err(Shortfall::Exceeded { budget, limit, most, used, asked, .. }) => faults.push(format!(
            "{} allows {most} of {limit} and has {used} in use, which leaves no room for {asked} more. {}", capital(budget), budget_advice(asked, most)
        )),
        Err(Shortfall::Unreadable(why)) => verdict = verdict.warning(format!("The claim will wait: {why}")),
        Ok(()) => {}
    }
    let obstacle = view
        .ledger
        .obstacle_to_allocate(class.name())
        .map(|why| format!("The claim will wait. {why}"));
    Ok(verdict.warning(
        obstacle.or_else(|| no_room(view, class, claim.count).filter(|_| held == 0 && in_use == 0)),
    ))
}

/// What the claim adds to budgets, and how many of its units its VM is running on already.
fn purchase(view: &View<'_>, claim: &Claim, held: u64) -> (Purchase, u64) {
    let ledger = view.ledger;
    let vmi =
        claim.for_vm.as_ref().filter(|_| held == 0).and_then(|vm| ledger.get::<Vmi>(&view.key(vm)));
    let consumer = vmi.and_then(|vmi| ledger.consumer(&vmi.id()));
    if let Some(takeover) = consumer.and_then(|consumer| takeover(ledger, &consumer, claim)) {
        return (takeover.purchase, takeover.in_use);
    }
    let mut purchase = Purchase::default();
    purchase.ask(ledger.limits_on(&claim.class), claim.count - held);
    (purchase, 0)
}

/// Whoever deletes a claim and orders the next at once must not be refused for the first.
fn credit_deleted(view: &View<'_>, purchase: &mut Purchase) -> Result<(), Halt> {
    let present: BTreeSet<_> =
        view.claims_in_namespace()?.into_iter().map(|claim| &claim.meta.uid).collect();
    for gone in view
        .ledger
        .store
        .in_namespace::<Claim>(&view.namespace)
        .filter(|it| !present.contains(&it.meta.uid))
    {
        purchase.give_back(view.ledger.limits_on(&gone.class), gone.status.held);
    }
    Ok(())
}

fn no_room(view: &View<'_>, class: &Class, count: u64) -> Option<String> {
    // A class that the ledger has not seen yet may well have room.
    let most = view
        .ledger
        .class(class.name())
        .map(|_| view.ledger.class_nodes(class.name()).map_or(0, ClassNodes::most_free))?;
    let may_repack = view.ledger.rules.repacks
        && !class.spec.stays_on_cordon
        && count <= view.ledger.room(&Supply::Scattered(class.name().clone()));
    let unless = if may_repack { " unless idle claims can be moved aside" } else { "" };
    (most < count).then(|| {
        format!(
            "The claim will wait{unless}: no node has {} free now. The most on one node is {most}",
            units(count, class.name())
        )
    })
}
