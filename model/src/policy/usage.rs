//! Whether a VM or pod may use a claim that it names.

use gpuclaim_api::conditions::READY;
use jiff::Timestamp;

use crate::objects::{Claim, ConsumerId, ConsumerRef, Name};

/// Who wants the claim.
#[derive(Clone, Copy, Default)]
pub(crate) struct User<'a> {
    /// `None` at admission, before it has a UID.
    pub id: Option<&'a ConsumerId>,
    pub vm: Option<&'a Name>,
    /// `None` at admission, which reads no clock.
    pub now: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unusable<'a> {
    Template,
    Deleting,
    Expired,
    ForAnotherVm(&'a Name),
    InUse(&'a ConsumerRef),
}

/// The one to tell first comes first. A consumer that has the claim keeps it, whatever has happened since.
pub(crate) fn obstacles_to_use<'a>(
    claim: &'a Claim,
    user: User<'_>,
) -> impl Iterator<Item = Unusable<'a>> + use<'a> {
    let mut obstacles = Vec::new();
    if claim.is_template || claim.is_of_gang() {
        obstacles.push(Unusable::Template);
    }
    if user.id.is_some_and(|id| claim.is_attached_to(id)) {
        return obstacles.into_iter();
    }
    if claim.meta.is_deleting {
        obstacles.push(Unusable::Deleting);
    }
    if stays_expired(claim, user.now) {
        obstacles.push(Unusable::Expired);
    }
    if let Some(vm) = claim.for_vm.as_ref().filter(|_| !claim.is_open_to(user.vm)) {
        obstacles.push(Unusable::ForAnotherVm(vm));
    }
    obstacles.extend(claim.status.attached.as_deref().map(Unusable::InUse));
    obstacles.into_iter()
}

/// With no clock, a claim that has been edited since it expired is taken to be extended.
fn stays_expired(claim: &Claim, now: Option<Timestamp>) -> bool {
    let judged = claim.status.conditions.get(READY).and_then(|ready| ready.observed_generation);
    claim.is_expired()
        && now.map_or(judged == Some(claim.meta.generation), |now| claim.is_past_expiry(now))
}
