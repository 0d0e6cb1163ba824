//! Held claims on nodes that are cordoned, failing or gone.

use std::cmp::Reverse;

use gpuclaim_api::conditions::WaitReason;
use jiff::Timestamp;

use super::booking::Goal;
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::{Link, Source};
use crate::objects::{Claim, ClaimStatus, Kind, Name, Node};
use crate::{Guard, schedule};

impl<'a> Planner<'a> {
    /// An attached claim is never moved from here: it can only be Lost with its node.
    pub(super) fn check_node(&mut self, claim: &Claim) {
        let Some(home) = claim.home() else { return };
        let (has_failed, guard) = self.has_failed(claim, home);
        if has_failed {
            let write = self.set_status(claim, self.lost(claim), Waiting::AsItIs);
            self.write(write.map(|write| write.guarded(guard)));
        }
    }

    /// For an idle claim that is held.
    pub(super) fn repair(&mut self, claim: &'a Claim) {
        let Some(home) = claim.home() else { return };
        let (has_failed, guard) = self.has_failed(claim, home);
        let node = self.ledger.store.named::<Node>(home);
        if has_failed || node.is_some_and(|node| self.is_displaced(claim, node)) {
            if claim.meta.is_deleting {
                // Nobody can use it again, so it takes no units from others.
                let write = self.set_status(claim, self.lost(claim), Waiting::Set(None));
                self.write(write.map(|write| write.guarded(guard)));
            } else if let Err(wait) = self.book_group(claim, guard.as_ref()) {
                let write = self.set_idle(claim, self.lost(claim), Some(&wait));
                self.write(write.map(|write| write.guarded(guard)));
            }
            return;
        }
        let is_cordoned = node.is_some_and(|node| node.is_cordoned) && !claim.meta.is_deleting;
        let wait = match schedule::class(self.ledger, &claim.class) {
            Ok(class) if is_cordoned && !class.spec.stays_on_cordon => {
                let Err(wait) = self.move_away(claim) else { return };
                Some(Wait { reason: WaitReason::Cordoned, ..wait })
            }
            Ok(_) if node.is_some_and(|node| !claim.selects(node)) && !claim.meta.is_deleting => {
                let Err(_) = self.move_away(claim) else { return };
                Some(Wait::unselected(home))
            }
            Ok(class) if !class.spec.stays_on_cordon && self.has_lost_its_resources(claim) => {
                let Err(_) = self.move_away(claim) else { return };
                None
            }
            class => class.err().map(Wait::from),
        };
        let status = ClaimStatus {
            lent: self.offer_units(claim),
            ..self.held(claim, home, claim.status.held, None)
        };
        let write = self.set_idle(claim, status, wait.as_ref());
        self.write(write);
    }

    fn move_away(&mut self, claim: &'a Claim) -> Result<(), Wait> {
        let request = self.move_request(claim)?;
        let assignment = schedule::assign(self.ledger, &request)?;
        self.book(&assignment, Goal::Hold(None));
        Ok(())
    }

    /// Whether its node is gone or has been down for the grace, and if so, what must confirm that.
    fn has_failed(&mut self, claim: &Claim, home: &Name) -> (bool, Option<Guard>) {
        let node = self.ledger.store.named::<Node>(home);
        let has_failed = node.is_none_or(|node| self.is_past_grace(claim, node, node.down_since));
        (has_failed, has_failed.then(|| Guard::NodeFailed(home.clone())))
    }

    fn is_displaced(&mut self, claim: &'a Claim, node: &Node) -> bool {
        let ledger = self.ledger;
        let (Some(history), Some(resource)) =
            (ledger.history(node.meta.name()), ledger.resource_of(&claim.class))
        else {
            return false;
        };
        self.is_past_grace(claim, node, history.unselected_since.get(&claim.class).copied())
            || match ledger.dra_source(&claim.class) {
                Some(_) => self.lacks_devices(claim, node),
                None => {
                    self.is_past_grace(claim, node, history.short_since.get(resource).copied())
                        && self
                            .excess(node, resource)
                            .iter()
                            .any(|it| it.meta.key == claim.meta.key)
                }
            }
    }

    pub(super) fn is_past_grace(
        &mut self,
        claim: &Claim,
        node: &Node,
        since: Option<Timestamp>,
    ) -> bool {
        // The node may have recovered unseen.
        let reports = if claim.status.devices.is_empty() { Kind::Inventory } else { Kind::Slice };
        let is_stale =
            [Kind::Node, reports].iter().any(|it| self.ledger.source(*it) == Source::Stale);
        let Some(mut since) = since.filter(|_| !is_stale) else { return false };
        if self.ledger.class(&claim.class).is_some_and(|class| class.spec.stays_on_cordon) {
            if node.is_cordoned {
                return false;
            }
            since = self
                .ledger
                .history(node.meta.name())
                .map_or(since, |it| since.max(it.uncordoned_at));
        }
        self.has_passed(since, self.ledger.rules.lost_capacity_grace)
    }

    /// The idle claims that must leave for the rest to be served: the newest, and no more than it takes.
    fn excess(&self, node: &Node, resource: &Name) -> Vec<&'a Claim> {
        let ledger = self.ledger;
        let held = ledger.store.linked::<Claim>(Link::HeldOn(node.meta.name().clone()));
        let mut held: Vec<_> =
            held.filter(|claim| ledger.resource_of(&claim.class) == Some(resource)).collect();
        held.sort_by_key(|claim| {
            Reverse((claim.status.bound_at, claim.meta.created, &claim.meta.key))
        });
        let served = ledger.served(node, resource);
        let mut staying: u64 = held.iter().map(|claim| claim.status.own_units()).sum();
        let mut leaving = Vec::new();
        for claim in held.into_iter().filter(|claim| claim.status.attached.is_none()) {
            if staying > served {
                staying -= claim.status.held;
                leaving.push(claim);
            }
        }
        // A large claim that leaves can make room for smaller, newer ones to stay after all.
        leaving.reverse();
        leaving.retain(|claim| {
            let can_stay = staying + claim.status.held <= served;
            staying += if can_stay { claim.status.held } else { 0 };
            !can_stay
        });
        leaving
    }
}
