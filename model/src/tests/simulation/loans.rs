//! Promises 2 and 4 with loans: only borrowers get lent units, an owner starts only when they have ended, and only work that
//! has agreed to it is stopped.

use std::collections::BTreeSet;

use super::judge::ensure;
use crate::objects::Kind;
use crate::tests::world::api::Api;
use crate::tests::world::objects::GPU;
use crate::tests::world::stored::{Claim, Pod, Stored, text};
use crate::write::{Action, Write};

/// The UIDs of the consumers that have been on borrowed units, or on a claim past an expiry that stops them.
#[derive(Default)]
pub struct Consent(BTreeSet<String>);

impl Consent {
    pub fn look(&mut self, api: &Api) -> Result<(), String> {
        let stored = &api.stored;
        for (claim, consumer) in
            stored.all_claims().filter_map(|it| Some((it, it.attached.as_ref()?)))
        {
            let has_not_agreed =
                stored.live_pods().any(|pod| pod.consumer == *consumer && !pod.borrows);
            ensure(claim.borrowed == 0 || (claim.is_template && !has_not_agreed), || {
                format!("promise 2: {} has lent units, and is no borrower's", claim.key)
            })?;
            if claim.borrowed > 0
                || (claim.stops_on_expiry && claim.expires_at.is_some_and(|time| time <= api.now))
            {
                self.0.insert(consumer.clone());
            }
        }
        Ok(())
    }

    pub fn judge(&self, stored: &Stored, write: &Write) -> Result<(), String> {
        let Action::Stop { uid, grace } = &write.action else { return Ok(()) };
        let pod = stored
            .pods
            .get(&write.key)
            .filter(|it| write.kind == Kind::Pod && (it.is_launcher || it.consumer == **uid));
        let consumer = if write.kind == Kind::Vmi {
            Some(uid.to_string())
        } else {
            pod.map(|it| it.consumer.clone())
        };
        ensure(consumer.is_none_or(|it| self.0.contains(&it)), || {
            format!("promise 4: {} was stopped, and had not agreed", write.key)
        })?;
        ensure(write.kind == Kind::Vmi || matches!(grace, Some(1..=30)), || {
            format!("{} gets the grace {grace:?}", write.key)
        })
    }
}

/// For a write that was planned with everything known.
pub fn judge_start(stored: &Stored, write: &Write) -> Result<(), String> {
    let (Action::Bind(body) | Action::Patch(body)) = &write.action else { return Ok(()) };
    let pod = stored.pods.get(&write.key).filter(|_| write.kind == Kind::Pod);
    let (Some(pod), Some(node)) =
        (pod, text(&body["metadata"]["annotations"]["gpu.cozystack.io/node"]))
    else {
        return Ok(());
    };
    let named = || {
        stored
            .all_claims()
            .filter(|it| !it.is_template && it.attached.as_ref() == Some(&pod.consumer))
    };
    let there = || stored.live_pods().filter(|it| it.place() == Some(&node));
    let is_its_placeholder = |other: &Pod| {
        other.gates.is_empty() && named().any(|claim| other.stands_for.as_ref() == Some(&claim.uid))
    };
    ensure(!there().any(is_its_placeholder), || {
        format!("promise 2: {} is let go before its placeholder has ended", pod.key)
    })?;
    let has_borrowers = stored.all_claims().any(|it| it.is_on(&node) && it.borrowed > 0);
    let used: u64 = there().filter(|it| it.is_let_in()).map(|it| it.asks(GPU)).sum();
    let served = stored.node(&node).map_or(0, |it| stored.served(it, GPU));
    let is_short = stored.held(&node, GPU) + stored.unclaimed(&node, GPU) > served;
    let is_owner = named().any(|it| stored.class(&it.class).resource == GPU);
    ensure(!has_borrowers || !is_owner || is_short || used + pod.asks(GPU) <= served, || {
        format!("promise 2: {} is let go while borrowers have its units", pod.key)
    })
}

pub fn check_at_rest(api: &Api) -> Result<(), String> {
    let stored = &api.stored;
    for node in stored.nodes.values().filter(|node| node.is_ready && stored.served(node, GPU) > 0) {
        let (name, there) = (&node.name, || stored.all_claims().filter(|it| it.is_on(&node.name)));
        let [lent, borrowed] = [|it: &Claim| it.lent.unwrap_or(0), |it: &Claim| it.borrowed]
            .map(|of| there().map(of).sum::<u64>());
        ensure(lent == borrowed, || {
            format!("on {name}, {lent} units are lent and {borrowed} are borrowed")
        })?;
        for claim in there() {
            let reason = claim.reason.as_deref().unwrap_or_default();
            ensure(!["Reclaiming", "PlaceholderEnding"].contains(&reason), || {
                format!("promise 2: {} is left with {reason}", claim.key)
            })?;
            let should_offer = stored.lends(claim) && claim.attached.is_none();
            ensure(claim.lent.is_some() == should_offer || claim.is_deleting, || {
                format!("{} offers {:?}", claim.key, claim.lent)
            })?;
            let is_overdue =
                claim.stops_on_expiry && claim.expires_at.is_some_and(|time| time <= api.now);
            ensure(!is_overdue, || {
                format!("{} has expired with onExpiry Stop, and is held", claim.key)
            })?;
        }
    }
    stored
        .live_pods()
        .filter(|pod| pod.borrows && pod.waits_for_us())
        .try_for_each(|pod| check_waiter(stored, pod))
}

fn check_waiter(stored: &Stored, pod: &Pod) -> Result<(), String> {
    let class = stored.class("gpu");
    let could_borrow = |node: &&std::rc::Rc<crate::tests::world::stored::Node>| {
        stored.is_eligible(class, node)
            && stored.suits(pod, node)
            && super::placeholders::leave_room_for(stored, pod, node)
            && stored.taken(&node.name, GPU) <= stored.served(node, GPU)
            && stored.to_borrow(&node.name, GPU) >= pod.asks(GPU) as i64
    };
    let node = stored
        .nodes
        .values()
        .find(could_borrow)
        .filter(|_| pod.reason.as_deref() == Some("Capacity"));
    node.map_or(Ok(()), |node| {
        Err(format!("idle units: {} waits, but could borrow on {}", pod.key, node.name))
    })
}
