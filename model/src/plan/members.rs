//! Keeps a claim set's members in step with its spec: their number, their specs, and their return from a release.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use gpuclaim_api::conditions::{READY, WAITING, WaitReason};
use serde_json::{Value, json};

use super::claim_status::Waiting;
use super::{Planner, Wait};
use crate::ledger::Consumer;
use crate::objects::{Claim, ClaimSet, ClaimStatus, Key, Kind};
use crate::{Purpose, Regarding, Write};

/// In one plan. A set can have a thousand members, and others' writes are not to queue behind all of theirs.
pub(super) const MOST_WRITES: usize = 32;

impl<'a> Planner<'a> {
    pub(super) fn claim_set(&mut self, key: &Key) {
        let ledger = self.ledger;
        self.plan.warnings = Some(Vec::new());
        let Some(set) = ledger.get::<ClaimSet>(key) else { return self.begin_gang(key) };
        if set.meta.is_deleting || (set.is_for_gang() && self.end_gang(set)) {
            return;
        }
        let mut members: Vec<_> = ledger.members(set).collect();
        // By index, since the names differ in nothing else.
        members.sort_by_key(|member| (member.name().len(), member.name()));
        if let Some(placement) = &set.status.placement {
            return self.finish_order(set, placement, &members);
        }
        self.remove_surplus(set, &members);
        if !self.has_writes() {
            members.iter().for_each(|member| self.follow_template(set, member));
        }
        if !self.has_writes() {
            self.requeue_members(set, &members);
        }
        if !self.has_writes() {
            self.fill(set, &members);
        }
        self.plan.writes.truncate(MOST_WRITES);
    }

    /// Those that hold nothing go first, and those in use only when they are idle.
    fn remove_surplus(&mut self, set: &ClaimSet, members: &[&'a Claim]) {
        let ledger = self.ledger;
        let live = || members.iter().filter(|member| !member.meta.is_deleting);
        let surplus = live().count().saturating_sub(set.replicas);
        if surplus == 0 {
            return;
        }
        // Workloads that name members by their index would miss one that leaves a gap.
        let is_named = |it: &&&Claim| {
            // One whose user has just gone is about to be idle, and may be the one to go.
            let is_left = it.status.attached.is_some() && ledger.users(it).next().is_none();
            is_left
                || ledger.owning_vm(it).is_some()
                || ledger.users(it).any(|user| !user.takes_as_any(it))
        };
        let kept = if live().any(|it| is_named(&it)) { set.replicas } else { 0 };
        let kept: BTreeSet<_> = (0..kept).map(|index| set.member_key(index)).collect();
        let mut idle = Vec::from_iter(
            live().rev().filter(|it| it.status.attached.is_none() && !kept.contains(&it.meta.key)),
        );
        idle.sort_by_key(|it| {
            (it.home().is_some(), it.is_charged(), ledger.owning_vm(it).is_some())
        });
        for member in idle.into_iter().take(surplus) {
            self.write(Write::delete(Kind::Claim, &member.meta, Purpose::DeleteMember));
        }
    }

    fn follow_template(&mut self, set: &ClaimSet, member: &Claim) {
        let spec = |it: &'_ Claim| {
            (
                it.count,
                it.expires_at,
                it.release_after_idle,
                it.priority_class.clone(),
                it.when_idle,
                it.stops_on_expiry,
                it.needs.clone(),
            )
        };
        if member.meta.is_deleting || spec(member) == spec(&set.template) {
            return;
        }
        // A merge patch keeps each field and key that it does not give as null.
        let mut patch = set.member_spec.clone();
        for field in [
            "expiresAt",
            "releaseAfterIdle",
            "priorityClassName",
            "tolerations",
            "whenIdle",
            "onExpiry",
        ] {
            patch[field] = set.member_spec[field].clone();
        }
        for (key, _) in member.needs.iter().flat_map(|needs| needs.selector.iter()) {
            patch["nodeSelector"][key.as_str()] =
                set.member_spec["nodeSelector"][key.as_str()].clone();
        }
        self.write(Write::patch(
            Kind::Claim,
            &member.meta,
            Purpose::EditMember,
            json!({"spec": patch}),
        ));
    }

    /// Members that were released for idleness queue again for the workloads that have come since.
    fn requeue_members(&mut self, set: &'a ClaimSet, members: &[&'a Claim]) {
        let ledger = self.ledger;
        let mut released = Vec::from_iter(members.iter().filter(|it| self.was_idle_too_long(it)));
        if released.is_empty() {
            return;
        }
        let wakes_one = |user: &Consumer<'_>| {
            ledger.is_starting(user)
                && released.iter().any(|member| came_after_release(user, member))
        };
        let users = Vec::from_iter(ledger.users_without_member(&set.meta.key).filter(wakes_one));
        let newest = users.iter().max_by_key(|user| user.created);
        released.sort_by_key(|member| {
            let is_untried = newest.is_some_and(|user| came_after_release(user, member));
            Reverse((is_untried, member.last_user().is_some()))
        });
        let lacking =
            users.len().saturating_sub(ledger.spares(set).filter(|it| !it.is_released()).count());
        let has_begun = members.iter().any(|it| it.is_pending() && it.status.requeued_at.is_some());
        let count = if set.is_all_or_nothing && (lacking > 0 || has_begun) {
            released.len()
        } else {
            lacking
        };
        for member in released.into_iter().take(count) {
            let status = ClaimStatus { requeued_at: Some(self.stamp()), ..self.pending(member) };
            self.write(self.set_status(member, status, Waiting::Set(None)));
        }
    }

    pub(super) fn was_idle_too_long(&self, member: &Claim) -> bool {
        member.is_released()
            && !member.is_expired()
            && !member.is_past_expiry(self.now)
            && !member.meta.is_deleting
    }

    /// Creates the members that are missing, orders those that wait together, and says why any wait.
    fn fill(&mut self, set: &'a ClaimSet, members: &[&'a Claim]) {
        let names: BTreeSet<_> = members.iter().map(|member| member.name()).collect();
        let free =
            (0..).map(|index| set.member_key(index)).filter(|key| !names.contains(&key.name));
        let missing: Vec<_> = free.take(set.replicas.saturating_sub(members.len())).collect();
        let pending: Vec<_> = members.iter().copied().filter(|it| it.is_pending()).collect();
        let (taken, creatable): (Vec<_>, Vec<_>) =
            missing.iter().partition(|key| self.ledger.get::<Claim>(key).is_some());
        let obstacle = taken.first().and_then(|key| self.ledger.get(key)).map(name_taken);
        let is_live = !set.template.is_past_expiry(self.now);
        let wait = if set.is_all_or_nothing && is_live && pending.len() + missing.len() > 0 {
            // Each that has been extended queues again by itself, and belongs to the order.
            if members.iter().any(|it| it.is_expired() && !it.meta.is_deleting) {
                return;
            }
            let Err(wait) = self.order_together(set, &pending, &missing, obstacle) else { return };
            Some(wait)
        } else {
            obstacle.or_else(|| self.wait_of_members(set, members, pending.len()))
        };
        let failure = creatable.iter().find_map(|key| self.ledger.write_failure(key));
        let wait = failure.map(|why| Wait::new(WaitReason::WriteRefused, why.as_str())).or(wait);
        let told = self.tell_set(set, wait.as_ref(), Value::Null);
        self.plan.writes.splice(..0, told);
        creatable.into_iter().for_each(|key| self.create_member(set, key));
    }

    pub(super) fn create_member(&mut self, set: &ClaimSet, key: &Key) {
        let regarding = Regarding::new(Kind::ClaimSet, &set.meta);
        self.write(Write::create(
            Kind::Claim,
            key,
            Purpose::CreateMember,
            set.new_member(key),
            regarding,
        ));
    }

    /// For members that queue on their own: that they can never all fit, or else the reason of the first.
    fn wait_of_members(
        &mut self,
        set: &'a ClaimSet,
        members: &[&'a Claim],
        pending: usize,
    ) -> Option<Wait> {
        let lacks_units =
            |it: &&&Claim| !it.meta.is_deleting && (it.home().is_none() || it.is_resizing());
        let (member, told) = members
            .iter()
            .filter(lacks_units)
            .find_map(|it| Some((it, it.status.conditions.get(WAITING)?)))?;
        let wait = Wait::passed_on(&format!("Member {}", member.name()), told)?;
        let hopeless = (pending > 0 && wait.reason == WaitReason::Capacity)
            .then(|| self.never_fits(set, pending));
        hopeless.flatten().or(Some(wait))
    }
}

/// One that was there before could not use the member, and would have it released and booked for ever.
pub(super) fn came_after_release(user: &Consumer<'_>, member: &Claim) -> bool {
    let released = member.status.conditions.get(READY).and_then(|it| it.last_transition_time);
    released.is_none_or(|time| time <= user.created)
}

fn name_taken(other: &Claim) -> Wait {
    let name = other.name();
    let message = match other
        .consumer()
        .filter(|_| other.membership.is_some() && other.meta.is_deleting)
    {
        Some(user) => format!(
            "A member must be called {name}, but {user} still uses the member of that name of a claim set that was deleted. This ends when that has stopped: restart the workload"
        ),
        None => format!(
            "A member must be called {name}, but another GPUClaim has that name. This ends when that claim is gone; or give the claim set another name"
        ),
    };
    Wait::new(WaitReason::NameTaken, message)
}
