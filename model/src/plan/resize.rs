//! Takes a claim from what it holds to its new count. It never holds less than both in between.

use gpuclaim_api::annotation::Entry;
use gpuclaim_api::conditions::WaitReason;

use super::booking::Goal;
use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::{Consumer, Subject};
use crate::objects::{Claim, ClaimStatus, Key, Name};
use crate::schedule::{self, Member, Misfit, Request};
use crate::words::units;

impl<'a> Planner<'a> {
    pub(super) fn resize(&mut self, key: &Key) {
        let is_meant = |claim: &&Claim| claim.is_resizing() && !claim.meta.is_deleting;
        let Some(claim) = self.ledger.get::<Claim>(key).filter(is_meant) else { return };
        let held = claim.status.held;
        let (verb, outcome) = match claim.count < held {
            true => ("shrink", self.shrink(claim)),
            false => ("grow", self.grow(claim)),
        };
        if let Err(mut wait) = outcome {
            let what = units(held, &claim.class);
            wait.message =
                format!("It keeps {what} until it can {verb} to {}. {}", claim.count, wait.message);
            self.write(self.set_status(claim, claim.status.clone(), Waiting::Resize(&wait)));
        }
    }

    fn shrink(&mut self, claim: &'a Claim) -> Result<(), Wait> {
        let waiter = || self.ledger.users(claim).find(|user| self.counts_on_old_size(user, claim));
        if let Some(user) = claim.consumer().cloned().or_else(|| Some(waiter()?.reference)) {
            return Err(Wait::new(WaitReason::InUse, format!("This ends when {user} has stopped")));
        }
        // The booking keeps the claim from its next consumer until it has shrunk.
        claim.home().into_iter().for_each(|home| self.charge(&Member::of(claim), home, None));
        let devices = self.ledger.cards_after_shrink(claim);
        let status = ClaimStatus { held: claim.count, devices, ..claim.status.clone() };
        self.write(self.set_status(claim, status, Waiting::AsItIs));
        Ok(())
    }

    /// Whether the consumer was admitted with more than its claims are to have, and so could never start.
    fn counts_on_old_size(&self, consumer: &Consumer<'_>, claim: &Claim) -> bool {
        let ledger = self.ledger;
        let (Some(Ok(claims)), Some(resource)) =
            (consumer.annotation, ledger.resource_of(&claim.class))
        else {
            return false;
        };
        let share = |entry: &Entry| match entry {
            Entry::Claim(name) => ledger
                .get::<Claim>(&claim.meta.key.sibling(name))
                .map(|it| (it.class.clone(), it.units_to_give())),
            Entry::Template { class_name, count } => {
                Some((Name::from(class_name), (*count).into()))
            }
        };
        let shares = claims.entries().iter().filter_map(share);
        let left = shares.filter(|(class, _)| ledger.resource_of(class) == Some(resource));
        let entry = claims
            .entries()
            .iter()
            .position(|it| matches!(it, Entry::Claim(name) if name == claim.name()));
        let devices = entry.and_then(|entry| consumer.device_use(entry));
        devices.is_some_and(|it| it.units > claim.count)
            || consumer.requests().get(resource) > left.map(|(_, units)| units).sum()
    }

    fn grow(&mut self, claim: &'a Claim) -> Result<(), Wait> {
        let Some(home) = claim.home() else {
            return Err(Wait::new(WaitReason::Capacity, "This ends when it has a node again"));
        };
        let (request, in_place) = (self.grown_request(claim)?, self.grown_in_place(claim)?);
        let is_room_here = schedule::fit(self.ledger, &in_place, home).is_ok();
        let stays = is_room_here || request.confined_to.is_some();
        let mut wait = match schedule::assign(self.ledger, if stays { &in_place } else { &request })
        {
            Ok(assignment) => {
                self.book(
                    &assignment,
                    if stays { Goal::Grow(claim.consumer()) } else { Goal::Hold(None) },
                );
                return Ok(());
            }
            Err(blocked) => Wait::from(blocked),
        };
        if let (Some(user), Some(misfit)) = (claim.consumer(), &wait.misfit) {
            let cause = match misfit {
                Misfit::TooSmall(_) => "is too small for it",
                Misfit::Units | Misfit::Earmarked => "has no more units for it",
                _ => "takes no new booking",
            };
            wait.message = format!(
                "Node {home} {cause}. This ends when that changes, or when {user} has stopped and another node has room"
            );
        }
        self.repack(&request, &wait);
        // An earmark goes with the wait that is shown.
        if !claim.status.has_other_wait() {
            self.earmark(
                &Subject::Resize(claim.meta.key.clone()),
                claim.ordered_at(),
                &request,
                &mut wait,
            );
        }
        Err(wait)
    }

    /// The claim at its new count: where it is while in use or lent, and else anywhere, with its group.
    pub(super) fn grown_request(&mut self, claim: &'a Claim) -> Result<Request<'a>, Wait> {
        if claim.consumer().is_some() || self.ledger.may_be_lent(claim) {
            return self.grown_in_place(claim);
        }
        let mut request =
            Request { avoided: Vec::new(), is_repair: false, ..self.idle_request(claim)? };
        request.parts.iter_mut().take(1).for_each(|own| own.units = claim.count);
        Ok(request)
    }

    fn grown_in_place(&self, claim: &'a Claim) -> Result<Request<'a>, Wait> {
        Ok(Request {
            namespace: claim.meta.namespace().clone(),
            parts: schedule::parts(
                self.ledger,
                [Member { units: claim.count, ..Member::of(claim) }],
            )?,
            confined_to: claim.home(),
            priority: crate::policy::claim_priority(self.ledger, claim),
            ..Request::default()
        })
    }
}
