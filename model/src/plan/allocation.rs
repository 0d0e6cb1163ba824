//! Takes a ResourceClaim of ours to where it has exactly the devices that are fenced for it, one write at a time.

use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use gpuclaim_api::names::{CLAIM_FINALIZER, MAX_DRA_UNITS};

use super::claim_status::Waiting;
use super::devices::Holder;
use super::{Planner, Wait, resource_claim as writes};
use crate::ledger::Link;
use crate::objects::{
    Claim, ClaimStatus, DeviceClass, DeviceId, Fenced, Key, Kind, Name, Pod, ResourceClaim, digest,
    own_resource_claim,
};
use crate::{Purpose, Write};

/// The mark of a ResourceClaim that has shared a device with another. The scheduler keeps a set of devices and no
/// counts, so it takes that device to be free once the other has gone, until ours is allocated anew.
const OVERLAPPED: &str = "overlapped";
/// The API server ends every request within a minute, so none that was admitted before a fence this old is open.
const LONGEST_DRAIN: Duration = Duration::from_mins(2);
const MOST_DRAINED_AT_ONCE: usize = 32;
/// Kubernetes' limit on `reservedFor`.
const MOST_RESERVATIONS: usize = 256;

/// What one ResourceClaim is to have.
pub(super) struct Wanted<'a, 'b> {
    pub key: Key,
    pub holder: &'b Holder<'a>,
    pub node: &'b Name,
    pub devices: Vec<DeviceId>,
    pub is_spare: bool,
    /// All entries of the claim.
    fence: &'b [Fenced],
}

impl Wanted<'_, '_> {
    /// All devices of the spare are under one request, so that its spec need never change.
    pub fn requests(&self) -> usize {
        if self.is_spare { 1 } else { self.devices.len() }
    }

    pub fn mark(&self) -> Name {
        digest(&format!(
            "{} {:?}",
            self.node,
            Vec::from_iter(self.fence.iter().map(|it| (&it.serial, it.since)))
        ))
    }
}

impl<'a> Planner<'a> {
    /// Asked before the first write. A booking that is given up later undoes its writes, and would begin again.
    pub(super) fn can_have_name(&mut self, holder: &Holder<'a>) -> bool {
        let ledger = self.ledger;
        let is_in_the_way = |old: &&ResourceClaim| {
            let is_kept =
                old.meta.is_deleting && !old.is_allocated && !old.has_finalizer(CLAIM_FINALIZER);
            is_kept || !(old.is_for(holder.claim) || ledger.is_surplus(old))
        };
        let other = ledger.get::<ResourceClaim>(&holder.resource_claim).filter(is_in_the_way);
        let Some(other) = other else { return true };
        match self.name_given_back(other) {
            Some(write) => self.write_once(write),
            None => _ = self.hinder(in_the_way(other)),
        }
        false
    }

    /// A member that a waiting pod once took has that pod's ResourceClaim, which the pod now needs for another member.
    /// The member goes back to its own name. Its fence keeps its devices until they are allocated under that.
    fn name_given_back(&self, taken: &ResourceClaim) -> Option<Write> {
        let member = self.ledger.claim_with(taken.held_for.as_ref()?)?;
        let is_idle = member.status.attached.is_none() && !self.ledger.is_in_use(taken);
        (is_idle && !member.is_template && member.resource_claim_key() == taken.meta.key)
            .then_some(())?;
        let resource_claim = Some(own_resource_claim(member.name()));
        let status = ClaimStatus { resource_claim, ..member.status.clone() };
        self.set_status(member, status, Waiting::AsItIs)
    }

    /// True once the holder's ResourceClaim has its devices, and its spare what the scheduler must not propose.
    pub(super) fn allocate_all(
        &mut self,
        node: &Name,
        holder: &Holder<'a>,
        fence: &[Fenced],
    ) -> bool {
        let ledger = self.ledger;
        let mut devices = Vec::from_iter(fence.iter().map(Fenced::id));
        let own = ledger
            .get::<ResourceClaim>(&holder.resource_claim)
            .filter(|it| it.is_for(holder.claim));
        // An allocation cannot change under a pod, so units that were added since go to the spare.
        let in_use = own.filter(|it| ledger.is_in_use(it) && devices.starts_with(&it.devices));
        let mut kept = devices.split_off(in_use.map_or(devices.len(), |it| it.devices.len()));
        let spare = holder.claim.spare_key(&ledger.rules.own_namespace);
        kept.extend(self.twins(node, fence, &spare));
        kept.truncate(MAX_DRA_UNITS as usize);

        let wanted =
            |key, devices, is_spare| Wanted { key, holder, node, devices, is_spare, fence };
        let all =
            wanted(holder.resource_claim.clone(), fence.iter().map(Fenced::id).collect(), false);
        self.keep_quota(all, own, &spare)
            && self.allocate(&wanted(holder.resource_claim.clone(), devices, false))
                & self.allocate(&wanted(spare, kept, true))
    }

    /// While a claim lends any card, its spare has the others. Its own ResourceClaim stays, empty, and so keeps its quota.
    pub(super) fn allocate_unlent(
        &mut self,
        node: &Name,
        holder: &Holder<'a>,
        fence: &[Fenced],
    ) -> bool {
        let key = holder.claim.spare_key(&self.ledger.rules.own_namespace);
        let mut devices =
            Vec::from_iter(fence.iter().map(Fenced::id).chain(self.twins(node, fence, &key)));
        devices.truncate(MAX_DRA_UNITS as usize);
        self.allocate(&Wanted { key, holder, node, devices, is_spare: true, fence })
    }

    /// A ResourceClaim grows by being deleted and made anew, which a ResourceQuota could refuse. So the added requests
    /// first go into spares beside it, and those go with it. True once that is so.
    fn keep_quota(
        &mut self,
        mut all: Wanted<'a, '_>,
        own: Option<&ResourceClaim>,
        spare: &Key,
    ) -> bool {
        let (claim, units) = (all.holder.claim, all.devices.len());
        let is_for_quota =
            |it: &&ResourceClaim| it.is_for(claim) && it.is_spare() && it.meta.key != *spare;
        let kept =
            Vec::from_iter(self.ledger.resource_claims_of(&claim.meta.key).filter(is_for_quota));
        let Some(own) = own.filter(|it| it.requests < units) else {
            return kept.into_iter().filter(|it| self.release(it)).count() == 0;
        };
        let covered = own.requests + kept.iter().map(|it| it.requests).sum::<usize>();
        let key = claim.quota_key(units);
        if covered >= units || kept.iter().any(|it| it.meta.key == key) {
            return true;
        }
        all.devices.drain(..covered);
        self.write_once(writes::create(&Wanted { key, ..all }));
        false
    }

    /// The fenced conflicts that no counter shows to the scheduler, and that nobody else lists.
    fn twins(&self, node: &Name, fence: &[Fenced], spare: &Key) -> Vec<DeviceId> {
        let (ledger, mut twins) = (self.ledger, Vec::new());
        let devices = ledger.devices_on(node);
        for (entry, id) in fence
            .iter()
            .flat_map(|entry| entry.conflicts.iter().map(move |it| (entry, entry.id().sibling(it))))
        {
            let is_anothers = |it: &ResourceClaim| it.meta.key != *spare && !ledger.is_surplus(it);
            let is_twin = match (devices.get(&entry.id()), devices.get(&id)) {
                (Some(device), Some(other)) => device.is_twin_of(other),
                _ => ledger.listing(&id).any(|it| it.meta.key == *spare),
            };
            let is_shared = ledger
                .listing(&id)
                .any(|it| is_anothers(it) && it.held_for.as_ref() != Some(&entry.claim));
            if is_twin
                && !is_shared
                && !twins.contains(&id)
                && self.is_first_to_fence(node, entry, &id)
            {
                twins.push(id);
            }
        }
        twins
    }

    /// Partitions of one card have the same twin, and two claims must not allocate that at the same time.
    fn is_first_to_fence(&self, node: &Name, entry: &Fenced, twin: &DeviceId) -> bool {
        let is_listed =
            self.ledger.listing(twin).any(|it| it.held_for.as_ref() == Some(&entry.claim));
        let is_live =
            |it: &&Fenced| it.claim == entry.claim || self.ledger.is_fence_needed(node, it);
        let first = self.ledger.fence_of(node).iter().filter(|it| it.covers(twin)).find(is_live);
        is_listed || first.is_none_or(|it| it.claim == entry.claim)
    }

    fn allocate(&mut self, wanted: &Wanted<'a, '_>) -> bool {
        let (ledger, claim) = (self.ledger, wanted.holder.claim);
        let old = ledger.get::<ResourceClaim>(&wanted.key);
        if wanted.devices.is_empty() {
            old.filter(|it| it.held_for.is_some()).into_iter().for_each(|it| _ = self.release(it));
            return true;
        }
        self.plan.relies_on.push((Kind::ResourceClaim, wanted.key.clone()));
        if let Some(old) = old {
            let (is_own, is_in_use) = (old.is_for(claim), ledger.is_in_use(old));
            let is_outdated = old.meta.is_deleting || old.requests != wanted.requests();
            let is_shared = old.devices.iter().any(|id| ledger.is_foreign(id));
            let is_forgotten = old.mark.as_deref() == Some(OVERLAPPED) && !is_shared;
            if is_own
                && old.devices == wanted.devices
                && (is_in_use || !(is_outdated || is_forgotten))
            {
                if is_shared && old.mark.as_deref() != Some(OVERLAPPED) {
                    self.write_once(writes::mark(old, &OVERLAPPED.into()));
                } else if !wanted.is_spare {
                    self.follow_consumer(old, wanted.holder);
                }
                return true;
            }
            if is_in_use || !(is_own || ledger.is_surplus(old)) {
                return self.hinder(in_the_way(old));
            }
            if !is_own || is_outdated {
                return !self.release(old) && self.hinder(in_the_way(old));
            }
            if old.is_allocated {
                self.write_once(writes::clear(old));
                return false;
            }
        }

        let device_class = ledger.store.named::<DeviceClass>(&wanted.holder.source.device_class);
        let obstacle = ledger.obstacle_to_allocate(&claim.class);
        let Some(device_class) = device_class.filter(|_| obstacle.is_none()) else {
            return self
                .hinder(Wait::new(WaitReason::DevicesUnavailable, obstacle.unwrap_or_default()));
        };
        // A lender may be allocating these very devices, in a write that no watch has shown yet.
        let lenders = ledger
            .store
            .linked::<Claim>(Link::HeldOn(wanted.node.clone()))
            .filter(|it| wanted.holder.borrows && it.status.lent.is_some());
        let theirs = lenders
            .flat_map(|it| [it.resource_claim_key(), it.spare_key(&ledger.rules.own_namespace)]);
        self.plan.relies_on.extend(theirs.map(|key| (Kind::ResourceClaim, key)));
        let are_unlisted = self.clear_others(wanted);
        match old {
            None => self.write_once(writes::create(wanted)),
            Some(old) if old.mark != Some(wanted.mark()) => {
                self.write_once(writes::mark(old, &wanted.mark()))
            }
            Some(old) if self.is_drained(old, wanted) && are_unlisted => {
                let users = if wanted.is_spare {
                    Vec::new()
                } else {
                    self.pods_to_reserve_for(old, wanted.holder)
                };
                self.write_once(writes::allocate(old, wanted, device_class, &users, self.stamp()));
            }
            Some(_) => {}
        }
        false
    }

    /// True if no other ResourceClaim lists any of the devices. One that does must let go first, even one of ours.
    fn clear_others(&mut self, wanted: &Wanted<'a, '_>) -> bool {
        let (ledger, mut are_unlisted) = (self.ledger, true);
        for other in wanted.devices.iter().flat_map(|id| ledger.listing(id)) {
            let is_own = other.is_for(wanted.holder.claim);
            let is_replaced =
                is_own && !other.is_spare() && other.meta.key != wanted.holder.resource_claim;
            if other.held_for.is_none() || ledger.is_in_use(other) {
                self.hinder(in_the_way(other));
            } else if is_replaced || (!is_own && ledger.is_surplus(other)) {
                self.release(other);
            } else {
                self.write_once(writes::clear(other));
            }
            are_unlisted = false;
        }
        // What another claim still lists, and no longer holds, may be the same card under another name.
        let conflicts = wanted
            .fence
            .iter()
            .flat_map(|entry| entry.conflicts.iter().map(|it| entry.id().sibling(it)));
        for id in conflicts {
            for other in ledger.listing(&id) {
                if ledger.is_surplus(other) {
                    self.release(other);
                } else if other.is_for(wanted.holder.claim)
                    || !ledger.lists_in_excess(other, wanted.node, &id)
                {
                    continue;
                } else {
                    self.write_once(writes::clear(other));
                }
                are_unlisted = false;
            }
        }
        are_unlisted
    }

    /// An allocation that was admitted before the fence is conditional on a version that is older than our mark.
    /// So once every ResourceClaim that was waiting for one has a newer version, it is stored or never will be.
    fn is_drained(&mut self, marked: &ResourceClaim, wanted: &Wanted<'_, '_>) -> bool {
        let number = |it: &ResourceClaim| it.meta.version.parse::<u128>().ok();
        let is_newer = |it: &ResourceClaim| {
            number(it).zip(number(marked)).is_some_and(|(its, ours)| its > ours)
        };
        let waiting = self
            .ledger
            .store
            .linked::<ResourceClaim>(Link::BeingAllocated)
            .filter(|it| !is_newer(it));
        let waiting = Vec::from_iter(waiting.take(MOST_DRAINED_AT_ONCE));
        let fenced_at = self.ledger.fenced_at(wanted.node).unwrap_or(self.now);
        if waiting.is_empty()
            || self.ledger.rules.skips_drain
            || self.has_passed(fenced_at, LONGEST_DRAIN)
        {
            return true;
        }
        waiting.into_iter().for_each(|it| self.write_once(writes::drain(it)));
        false
    }

    /// Kubelet starts only a pod that is in `reservedFor`. The scheduler cannot always add it, and the controller
    /// manager does not always remove it. That also puts back a pod that has ended, so one stays while there is room.
    fn pods_to_reserve_for(&self, own: &ResourceClaim, holder: &Holder<'a>) -> Vec<&'a Pod> {
        let (ledger, key) = (self.ledger, &holder.resource_claim);
        let ended = ledger.store.linked::<Pod>(Link::RanWith(key.clone()));
        let ended = ended.filter(|pod| own.reserved_for.contains(&pod.meta.uid));
        ledger
            .pods_on(key)
            .chain(holder.starting)
            .chain(ended)
            .take(MOST_RESERVATIONS - 1)
            .collect()
    }

    /// Keeps our finalizer and `reservedFor` in step with who uses the claim.
    pub(super) fn follow_consumer(&mut self, own: &ResourceClaim, holder: &Holder<'a>) {
        let (pods, finalizers) = (self.pods_to_reserve_for(own, holder), &own.finalizers);
        let needs_finalizer = holder.is_attached || self.ledger.is_in_use(own);
        let uids = [&holder.claim.meta.uid].into_iter().chain(pods.iter().map(|pod| &pod.meta.uid));
        let is_reserved = uids.clone().count() == own.reserved_for.len()
            && uids.clone().all(|it| own.reserved_for.contains(it));
        let write = match (needs_finalizer, own.has_finalizer(CLAIM_FINALIZER)) {
            (false, true) => {
                Write::remove_finalizer(Kind::ResourceClaim, &own.meta, finalizers, CLAIM_FINALIZER)
            }
            // Neither a finalizer nor a pod can be added to it now.
            _ if own.meta.is_deleting => return,
            (true, false) => {
                Write::add_finalizer(Kind::ResourceClaim, &own.meta, finalizers, CLAIM_FINALIZER)
            }
            _ if own.is_allocated && !is_reserved => writes::reserve(own, holder.claim, &pods),
            _ => return,
        };
        self.write_once(write);
    }

    /// The next write that takes a ResourceClaim of ours away. False if only another's finalizer keeps it.
    pub(super) fn release(&mut self, own: &ResourceClaim) -> bool {
        let write = if own.has_finalizer(CLAIM_FINALIZER) {
            Write::remove_finalizer(
                Kind::ResourceClaim,
                &own.meta,
                &own.finalizers,
                CLAIM_FINALIZER,
            )
        } else if own.is_allocated && !own.finalizers.is_empty() {
            writes::clear(own)
        } else if own.meta.is_deleting {
            return false;
        } else {
            Write::delete(Kind::ResourceClaim, &own.meta, Purpose::Deallocate)
        };
        self.write_once(write);
        true
    }

    /// Several claims of one plan can need the same object written.
    fn write_once(&mut self, write: Write) {
        if self.plan.writes.iter().all(|planned| planned.target() != write.target()) {
            self.write(write);
        }
    }
}

fn in_the_way(other: &ResourceClaim) -> Wait {
    let message = format!(
        "ResourceClaim {} has the name or the devices that it needs, and cannot be taken away: a pod uses it, a finalizer keeps it, or gpuclaim did not make it for this claim. This ends when that is gone",
        other.meta.name()
    );
    Wait::new(WaitReason::DevicesUnavailable, message)
}
