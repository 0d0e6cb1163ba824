//! Nobody is served ahead of a better-ranked waiter that fitted.
//!
//! A booking can be made in the ledger before any write shows it. So a waiter has its turn only from a
//! step at which nothing but its own reason was being written and no pod had first call, and only while all
//! that is written since is for others that rank lower.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::fits::{Want, fitting_node};
use super::owners::Owners;
use crate::objects::{Key, Kind};
use crate::tests::world::api::Api;
use crate::tests::world::stored::{Claim, Node, Stored};
use crate::{Action, Outcome, Write};

#[derive(Default)]
pub struct Ranks {
    /// Those that the engine may not have seen end, by their id.
    under_way: BTreeMap<u64, Write>,
    /// Objects to which a write has failed. They may lose their turn.
    failed: BTreeSet<(Kind, Key)>,
    turns: BTreeSet<Key>,
}

impl Ranks {
    pub fn answered(&mut self, write: &Write, outcome: &Outcome) {
        if !matches!(outcome, Outcome::Applied | Outcome::Conflict) {
            self.failed.insert((write.kind, write.key.clone()));
        }
    }

    /// For a step that the engine made without knowing everything.
    pub fn skip(&mut self, planned: &[&Write]) {
        self.turns.clear();
        self.note(planned);
    }

    /// `after` is the cluster once the `planned` writes are stored.
    pub fn judge(
        &mut self,
        api: &Api,
        planned: &[&Write],
        after: &Stored,
        owners: &Owners,
    ) -> Result<(), String> {
        let before = &api.stored;
        let fits = |stored: &Stored, claim: &Claim| {
            let suits = |node: &_| owners.suits(stored, &claim.key, node);
            fitting_node(stored, &claim.key.namespace, &[Want::of(claim)], suits).is_some()
        };
        self.judge_first_right(api, after, owners)?;
        let mut turns = BTreeSet::new();
        for waiter in before.all_claims().filter(|claim| self.is_waiting(api, claim)) {
            let is_own_reason =
                |write: &Write| write.key == waiter.key && api.is_about_reason(write);
            let has_turn = (self.turns.contains(&waiter.key)
                || (self.under_way.values().all(is_own_reason) && !may_have_first_call(api)))
                && planned.iter().all(|write| {
                    !may_book(write)
                        || (api.is_about_reason(write)
                            && !may_hide_older_growth(before, write, waiter)
                            && !earmarks_for_older(before, after, write, waiter)
                            && !ends_offer(before, after, write))
                        || is_for_lower_rank(before, write, waiter)
                });
            if !has_turn || !fits(before, waiter) {
                continue;
            }
            // As it is afterwards, since an earmark that it has just got is no obstacle to it.
            if !fits(after, &after.claims[&waiter.key]) {
                let served: Vec<_> = planned.iter().map(|write| write.key.to_string()).collect();
                return Err(format!(
                    "rank: {} fitted, and one of {served:?} was served ahead of it",
                    waiter.key
                ));
            }
            turns.insert(waiter.key.clone());
        }
        self.turns = turns;
        self.under_way.retain(|_, write| {
            let version =
                api.json(write.kind, &write.key).map(|it| &it["metadata"]["resourceVersion"]);
            version.and_then(|it| it.as_str()) == write.base.as_deref()
        });
        self.note(planned);
        Ok(())
    }

    /// A Lost claim that its last node could take back does not lose that to one that was elsewhere.
    fn judge_first_right(&self, api: &Api, after: &Stored, owners: &Owners) -> Result<(), String> {
        let before = &api.stored;
        for claim in before.all_claims().filter(|claim| self.is_waiting(api, claim)) {
            let Some(last) = &claim.lost_on else { continue };
            let fits = |stored: &Stored| {
                let is_last =
                    |node: &Node| node.name == *last && owners.suits(stored, &claim.key, node);
                fitting_node(stored, &claim.key.namespace, &[Want::of(claim)], is_last).is_some()
            };
            let arrivals = || {
                let there = after.all_claims().filter(|new| new.is_on(last));
                there.map(|new| &*before.claims[&new.key]).filter(|old| !old.is_on(last))
            };
            let is_stranger =
                |old: &Claim| before.stands_alone(old) && old.lost_on.as_ref() != Some(last);
            let is_served = self.under_way.values().any(|it| it.key == claim.key)
                || after.claims[&claim.key].home.is_some();
            if !is_served
                && arrivals().next().is_some()
                && arrivals().all(is_stranger)
                && fits(before)
                && !fits(after)
            {
                return Err(format!(
                    "first right: {} loses its last node {last} to another",
                    claim.key
                ));
            }
        }
        Ok(())
    }

    fn note(&mut self, planned: &[&Write]) {
        let relevant = planned.iter().filter(|write| may_book(write));
        self.under_way.extend(relevant.map(|write| (write.id, (*write).clone())));
    }

    fn is_waiting(&self, api: &Api, claim: &Claim) -> bool {
        let has_failed = |kind, key: Key| self.failed.contains(&(kind, key));
        claim.home.is_none()
            && !claim.is_released()
            && !super::idle::is_overdue(api, claim)
            && api.stored.stands_alone(claim)
            && !has_failed(Kind::Claim, claim.key.clone())
            && !has_failed(Kind::Class, Key::cluster(claim.class.as_str()))
    }
}

/// A woken pod's annotation says until when it has first call. Once the scheduler has asked, that lasts 10 s more.
fn may_have_first_call(api: &Api) -> bool {
    api.stored.live_pods().filter(|pod| pod.is_routed()).any(|pod| {
        let annotations = &api.json(Kind::Pod, &pod.key).unwrap()["metadata"]["annotations"];
        // A launcher may have its VMI's mark, which is no time.
        let mark = annotations["gpu.cozystack.io/retry"].as_str();
        let until = mark.and_then(|it| it.parse::<Timestamp>().ok());
        until.is_some_and(|until| until + Duration::from_secs(10) > api.now)
    })
}

/// Whether units can be booked for as long as the write is under way.
fn may_book(write: &Write) -> bool {
    match write.kind {
        Kind::Claim | Kind::ClaimSet | Kind::Pod => true,
        Kind::Class => matches!(write.action, Action::Patch(_)),
        _ => false,
    }
}

/// A claim that is to grow has booked its units while it waits for another write to it to end.
fn may_hide_older_growth(stored: &Stored, write: &Write, waiter: &Claim) -> bool {
    let claim = stored.claims.get(&write.key).filter(|_| write.kind == Kind::Claim);
    waiter.lost_on.is_none()
        && claim.is_some_and(|it| {
            it.home.is_some() && it.count > it.held && it.ordered_at <= waiter.ordered_at
        })
}

/// An earmark for an order that is no younger may close the node to the waiter.
fn earmarks_for_older(before: &Stored, after: &Stored, write: &Write, waiter: &Claim) -> bool {
    let claims = before.claims.get(&write.key).zip(after.claims.get(&write.key));
    claims.filter(|_| write.kind == Kind::Claim).is_some_and(|(old, new)| {
        waiter.lost_on.is_none()
            && old.ordered_at <= waiter.ordered_at
            && new.earmark.is_some()
            && new.earmark != old.earmark
    })
}

/// Borrowers count against their node's free units once the lender's offer has ended.
fn ends_offer(before: &Stored, after: &Stored, write: &Write) -> bool {
    let offers =
        |stored: &Stored| stored.claims.get(&write.key).is_some_and(|it| it.lent.is_some());
    write.kind == Kind::Claim && offers(before) && !offers(after)
}

/// Lost claims come first, and then orders by age. A claim may be written for its VM or pod, so whatever
/// in its namespace could rank higher counts as if it did.
fn is_for_lower_rank(stored: &Stored, write: &Write, waiter: &Claim) -> bool {
    let is_lower = |claim: &Claim| match (waiter.lost_on.is_some(), claim.held > 0) {
        (true, false) => true,
        (false, true) => false,
        (is_lost, _) => is_lost == claim.lost_on.is_some() && claim.ordered_at > waiter.ordered_at,
    };
    let claim = stored.claims.get(&write.key).filter(|_| write.kind == Kind::Claim);
    if let Some(claim) = claim.filter(|claim| stored.stands_alone(claim)) {
        let is_returning = claim.lost_on.as_ref().is_some_and(|node| stored.node(node).is_some());
        return is_lower(claim) && !is_returning;
    }
    let is_near = |key: &Key| key.namespace == write.key.namespace;
    let is_younger = |created| waiter.lost_on.is_some() || created > waiter.ordered_at;
    let mut claims = stored.all_claims().filter(|it| is_near(&it.key) && !stored.stands_alone(it));
    let mut pods = stored.live_pods().filter(|pod| is_near(&pod.key));
    let mut sets = stored.sets.values().filter(|set| is_near(&set.key));
    write.kind != Kind::Class
        && sets.all(|set| waiter.lost_on.is_some() && !set.has_placement)
        && claims.all(|claim| claim.held == 0 && is_lower(claim))
        && pods.all(|pod| pod.waits_for_us() && is_younger(pod.created))
        && stored.vmis.values().filter(|vmi| is_near(&vmi.key)).all(|vmi| is_younger(vmi.created))
}
