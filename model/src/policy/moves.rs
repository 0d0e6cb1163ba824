//! Whether we may choose to move an idle claim. A start, or the loss of its node, may always move it.

use crate::ledger::{Ledger, Source};
use crate::objects::{Claim, Kind, LastUse, Name, Vm, Volume, VolumeClaim};

/// The kinds that say where an owner can run.
const CONSULTED: [Kind; 5] = [Kind::Node, Kind::Pod, Kind::Vm, Kind::VolumeClaim, Kind::Volume];

/// Why it is not known that the owner could start on another node.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Immovable<'a> {
    StaleView,
    /// Borrowers run on its node, perhaps on its units.
    Lent,
    NoLastUse,
    /// This VM was not the last to run on it, or has been edited since.
    UnknownVm(&'a Name),
    Unrecorded(&'a Name),
    UnknownVolume(&'a Name),
    /// This claim is used together with it, and would stay behind.
    Companion(&'a Name),
}

/// `is_in_group` tells the claims that would move with it.
pub(crate) fn obstacle_to_move<'a>(
    ledger: &'a Ledger,
    claim: &'a Claim,
    is_in_group: impl Fn(&Claim) -> bool,
) -> Option<Immovable<'a>> {
    let is_known = |kind: &Kind| matches!(ledger.source(*kind), Source::Listed | Source::Unserved);
    if !CONSULTED.iter().all(is_known) {
        return Some(Immovable::StaleView);
    }
    if ledger.may_be_lent(claim) {
        return Some(Immovable::Lent);
    }
    let Some(last_use) = ledger.last_use_for(claim) else {
        return Some(Immovable::NoLastUse);
    };
    for vm in ledger.owning_vms(claim) {
        let has_run = last_use.user == Some((Kind::Vmi, vm.meta.name().clone()));
        if !has_run || last_use.template.as_ref() != Some(&vm.digest) {
            return Some(Immovable::UnknownVm(vm.meta.name()));
        }
    }
    // Any of them may take the member next, and one that is like the last has shown what it needs.
    let is_unknown = |vm: &&Vm| last_use.template.as_ref() != Some(&vm.digest);
    if let Some(vm) = ledger.vms_on_set_of(claim).find(is_unknown) {
        return Some(Immovable::UnknownVm(vm.meta.name()));
    }
    if let Some(what) = &last_use.needs.unrecorded {
        return Some(Immovable::Unrecorded(what));
    }
    if let Some(volume) = unknown_volume(ledger, claim, last_use) {
        return Some(Immovable::UnknownVolume(volume));
    }
    let is_left_behind = |other: &&Claim| {
        other.home() == claim.home() && !other.meta.is_deleting && !is_in_group(other)
    };
    ledger.companions(claim).find(is_left_behind).map(|other| Immovable::Companion(other.name()))
}

/// What a move for another's sake asks for beyond that.
pub(crate) fn may_be_repacked(ledger: &Ledger, claim: &Claim) -> bool {
    claim.home().is_some()
        && !claim.is_template
        && !claim.meta.is_deleting
        && claim.earmark().is_none()
        && ledger.class(&claim.class).is_some_and(|class| !class.spec.stays_on_cordon)
        && !ledger.has_unwritable_claim(claim.meta.namespace())
        && ledger.users(claim).next().is_none()
        && !claim.is_of_gang()
        && !ledger.is_wanted_member(claim)
        && !ledger.is_booked_by_its_set(claim)
}

/// One that is gone ties its pod to no node.
fn unknown_volume<'a>(ledger: &Ledger, claim: &Claim, last_use: &'a LastUse) -> Option<&'a Name> {
    let is_unknown = |it: &VolumeClaim| {
        it.volume.as_ref().is_none_or(|name| ledger.store.named::<Volume>(name).is_none())
    };
    let volume_claim = |name: &Name| ledger.get(&claim.meta.key.sibling(name.clone()));
    last_use.needs.volumes.iter().find(|name| volume_claim(name).is_some_and(is_unknown))
}
