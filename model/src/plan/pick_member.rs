//! Which member of a claim set a pod or VM takes, and what it gets if there is none.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use gpuclaim_api::conditions::{WAITING, WaitReason};

use super::gang::{Supply, rules_of};
use super::members::came_after_release;
use super::set::{Obstacle, Set, lasting};
use super::{Planner, Wait};
use crate::ledger::{Consumer, Link};
use crate::objects::{Claim, ClaimSet, Kind, Name, Needs, Node, Pod, Vm, named_claims};
use crate::schedule::{self, Member, Request, Topology};

/// For how long an idle member stays where it is before it covers a pod beyond the set. In a rolling update
/// the next pod comes in this time, and the member's own units must not go to the queue just before.
const TAKEOVER_DELAY: Duration = Duration::from_secs(5);

impl<'a> Planner<'a> {
    /// `None` unless the consumer gets its GPUs through a claim set.
    pub(super) fn set_from_claim_set(&mut self, consumer: &Consumer<'a>) -> Option<Set<'a>> {
        let (ledger, id) = (self.ledger, consumer.id());
        let only = |claim| Some(Set { choices: vec![vec![Member::of(claim)]], obstacle: None });
        if let Some(member) = ledger.attached_member(&id).filter(|it| consumer.takes_as_any(it)) {
            return only(member);
        }
        let template = || ledger.claims_of(&id).find(|it| it.is_template && it.is_charged());
        let set = match (consumer.claim_set, consumer.gang()) {
            (Some(_), _) if template().is_some() => return only(template()?),
            (Some(name), _) => self.named_claim_set(consumer, name),
            (None, Some((pod, gang)))
                if template().is_none() && named_claims(consumer.annotation).next().is_none() =>
            {
                match self.supply_of(pod, gang) {
                    Supply::Set(set) => Ok(set),
                    Supply::NoSetYet(obstacle) => Err(obstacle),
                    Supply::PodByPod => return None,
                }
            }
            _ => return None,
        };
        Some(match set.and_then(|set| self.choices_in(consumer, set)) {
            Ok(choices) => {
                Set { choices: choices.into_iter().map(|it| vec![it]).collect(), obstacle: None }
            }
            Err(obstacle) => Set { choices: vec![Vec::new()], obstacle: Some(obstacle) },
        })
    }

    fn named_claim_set(
        &mut self,
        consumer: &Consumer<'_>,
        name: &Name,
    ) -> Result<&'a ClaimSet, Obstacle> {
        let set = self.ledger.get::<ClaimSet>(&consumer.reference.key.sibling(name.clone()));
        let set = set.ok_or_else(|| Obstacle::Lasting(Wait::no_claim_set(name)))?;
        let is_expired = set.template.expiry().is_some_and(|time| self.has_come(time));
        Wait::unusable_set(set, is_expired).map_or(Ok(set), |wait| Err(Obstacle::Lasting(wait)))
    }

    /// A member on whose node it can start. Or else one that would have to move, and then an order of its own.
    fn choices_in(
        &mut self,
        consumer: &Consumer<'a>,
        set: &'a ClaimSet,
    ) -> Result<Vec<Member<'a>>, Obstacle> {
        let (ledger, request) = (self.ledger, self.request_in_place(consumer));
        // Only a pod that must give way depends on the others, or each start would wake all that wait.
        if ledger.unrecorded(|| self.is_behind_another_job(consumer, set))
            && self.is_behind_another_job(consumer, set)
        {
            return self.beyond(consumer, set).map(|own| vec![own]);
        }
        let found = ledger.unrecorded(|| {
            let idle = self.idle_members(consumer, set).into_iter();
            idle.map(|(_, member)| member).find(|member| self.fits_in_place(&request, member))
        });
        // Tried once more, so that it depends on this member alone. Else each start would wake all that wait.
        let is_still = |it: &&Claim| {
            ledger.get::<Claim>(&it.meta.key).is_some() && self.is_idle_for(consumer, set, it)
        };
        if let Some(member) = found.filter(is_still).filter(|it| self.fits_in_place(&request, it)) {
            return Ok(vec![Member::of(member)]);
        }
        let mut idle =
            Vec::from_iter(self.idle_members(consumer, set).into_iter().map(|(_, it)| it));
        idle.iter().for_each(|member| _ = self.fits_in_place(&request, member));
        // The scheduler may preempt other pods on a member's node, or the pod may wait for them to leave.
        idle.sort_by_key(|member| !self.could_start_at(&request, member));
        match (idle.first().copied().map(Member::of), self.beyond(consumer, set)) {
            (None, Err(obstacle)) => Err(obstacle),
            (_, Err(Obstacle::Passing)) if self.coming_member(consumer, set).is_some() => {
                Err(Obstacle::Passing)
            }
            (member, beyond) => Ok(member.into_iter().chain(beyond.ok()).collect()),
        }
    }

    /// Jobs take turns on an all-or-nothing set: one that has members first, and then the oldest. Two that had half
    /// of the members each could wait for each other for ever.
    fn is_behind_another_job(&self, consumer: &Consumer<'a>, set: &'a ClaimSet) -> bool {
        let ledger = self.ledger;
        let job_of = |user: &Consumer<'a>| {
            user.pod()?.controller.as_deref().filter(|owner| owner.kind == "Job")
        };
        let Some(own) = job_of(consumer).filter(|_| set.is_all_or_nothing && !set.is_for_gang())
        else {
            return false;
        };
        let could_start = |user: &Consumer<'a>| {
            let suits = |member: &Claim| {
                let node = member.home().and_then(|home| ledger.store.named::<Node>(home));
                node.zip(user.needs()).is_some_and(|(node, needs)| {
                    schedule::suits(ledger, needs, set.meta.namespace(), node)
                })
            };
            self.lacks_only_a_member(user)
                && self.units_asked(user, set) <= set.template.count
                && ledger.spares(set).any(suits)
        };
        let waiting = Vec::from_iter(
            ledger.users_without_member(&set.meta.key).filter(|it| it.placed.is_empty()),
        );
        if waiting.iter().filter_map(job_of).all(|job| job == own) {
            return false;
        }
        let users =
            ledger.members(set).filter_map(|member| ledger.consumer(&member.consumer()?.id()));
        let begun: BTreeSet<_> = users.filter_map(|user| Some(&job_of(&user)?.uid)).collect();
        let able = waiting.iter().filter(|user| job_of(user) == Some(own) || could_start(user));
        let turns = able.filter_map(|user| {
            job_of(user).map(|job| (!begun.contains(&job.uid), user.created, &job.name))
        });
        turns.min().is_some_and(|(.., first)| *first != own.name)
    }

    /// The offered nodes on which an idle member serves the pod. The scheduler chooses among those of equal merit.
    pub(super) fn nodes_of_idle_members(
        &mut self,
        consumer: &Consumer<'a>,
        chosen: &Claim,
    ) -> Vec<&'a Name> {
        let set = self
            .ledger
            .set_of(chosen)
            .filter(|_| consumer.takes_as_any(chosen) && chosen.status.attached.is_none());
        let (Some(set), request) = (set, self.request_in_place(consumer)) else {
            return Vec::new();
        };
        let mut idle = self.idle_members(consumer, set);
        idle.retain(|(_, member)| self.fits_in_place(&request, member));
        let best = idle.first().map(|(merit, _)| *merit);
        idle.into_iter()
            .filter(|(merit, _)| Some(*merit) == best)
            .filter_map(|(_, it)| it.home())
            .collect()
    }

    /// With their merits, the best first. Consumers begin at different members, so that few want the same.
    fn idle_members(&self, consumer: &Consumer<'a>, set: &'a ClaimSet) -> Vec<(Merit, &'a Claim)> {
        let idle = self.ledger.spares(set).filter(|member| self.is_idle_for(consumer, set, member));
        let others = self.other_rules_in_gang(consumer, set);
        let mut idle =
            Vec::from_iter(idle.map(|member| (self.merit(consumer, member, &others), member)));
        let mut hasher = DefaultHasher::new();
        consumer.reference.key.hash(&mut hasher);
        let first = hasher.finish() as usize % idle.len().max(1);
        idle.rotate_left(first);
        idle.sort_by_key(|(merit, _)| *merit);
        idle
    }

    fn is_idle_for(&self, consumer: &Consumer<'_>, set: &ClaimSet, member: &Claim) -> bool {
        member.home().is_some() && self.can_serve(consumer, set, member)
    }

    fn can_serve(&self, consumer: &Consumer<'_>, set: &ClaimSet, member: &Claim) -> bool {
        member.units_to_give() >= self.units_asked(consumer, set)
            && !member.is_past_expiry(self.now)
            && !set.is_placing(member)
            && !self.ledger.is_being_attached(&member.meta.key)
    }

    fn units_asked(&self, consumer: &Consumer<'_>, set: &ClaimSet) -> u64 {
        let resource = self.ledger.resource_of(&set.template.class);
        let asked = resource.map(|resource| consumer.asks_for(resource));
        asked.filter(|units| *units > 0).unwrap_or(set.template.count)
    }

    /// `others` are the rules of pods that wait for members too, and may have fewer to choose from.
    fn merit(&self, consumer: &Consumer<'_>, member: &Claim, others: &[&Needs]) -> Merit {
        let (ledger, reference) = (self.ledger, &consumer.reference);
        let has_volumes =
            member.status.last_use.as_ref().is_some_and(|it| !it.needs.volumes.is_empty());
        let suits_others = || {
            let node = member.home().and_then(|home| ledger.store.named::<Node>(home));
            node.is_some_and(|node| others.iter().any(|rules| rules.selects(node)))
        };
        match member.last_user() {
            Some((kind, name)) if *kind == reference.kind && *name == reference.key.name => {
                Merit::Own
            }
            Some((Kind::Vmi, name))
                if ledger.get::<Vm>(&reference.key.sibling(name.clone())).is_some() =>
            {
                Merit::Anothers
            }
            _ if has_volumes || ledger.owning_vm(member).is_some() => Merit::Anothers,
            _ if !others.is_empty() && suits_others() => Merit::Anothers,
            _ if member.status.lent > Some(0) => Merit::Lent,
            _ => Merit::Nobodys,
        }
    }

    /// What the consumer asks of a node, with no claim in it yet.
    fn request_in_place(&mut self, consumer: &Consumer<'a>) -> Request<'a> {
        let request = self.request(consumer, &[]).unwrap_or_default();
        match self.offered {
            Some(_) => {
                Request { is_offered: true, rejected: Vec::new(), avoided: Vec::new(), ..request }
            }
            None => Request { load: self.ledger.least_load(consumer), ..request },
        }
    }

    fn fits_in_place(&self, request: &Request<'a>, member: &'a Claim) -> bool {
        let home =
            member.home().filter(|home| self.offered.as_ref().is_none_or(|it| it.contains(*home)));
        let (Some(home), Ok(parts)) = (home, schedule::parts(self.ledger, [Member::of(member)]))
        else {
            return false;
        };
        schedule::fit(self.ledger, &Request { parts, ..request.clone() }, home).is_ok()
    }

    fn could_start_at(&self, request: &Request<'a>, member: &'a Claim) -> bool {
        self.fits_in_place(&Request { load: Default::default(), ..request.clone() }, member)
    }

    /// The template claim of a consumer for which the set has no member.
    fn beyond(
        &mut self,
        consumer: &Consumer<'a>,
        set: &'a ClaimSet,
    ) -> Result<Member<'a>, Obstacle> {
        if let Some(member) = self.coming_member(consumer, set) {
            return Err(self.passing(member));
        }
        let ledger = self.ledger;
        let told = Wait::of_claim_set(set).map(Obstacle::Lasting);
        let lacks_members = ledger.members(set).count() < set.replicas;
        let is_unbooked = lacks_members
            || set.status.placement.is_some()
            || ledger.spares(set).any(Claim::is_pending);
        if (is_unbooked && set.is_all_or_nothing) || (lacks_members && told.is_none()) {
            return Err(self.with_its_set(&set.template));
        }
        if set.is_for_gang() {
            return Err(told.unwrap_or_else(|| {
                gang_has_none(set, ledger.spares(set).any(Claim::is_released))
            }));
        }
        let (reference, units) = (&consumer.reference, self.units_asked(consumer, set));
        self.template_member(
            reference,
            reference.template_key(0),
            set.template.class.clone(),
            units,
        )
    }

    /// A member that one write of ours will free, order or queue again.
    fn coming_member(&self, consumer: &Consumer<'_>, set: &'a ClaimSet) -> Option<&'a Claim> {
        let ledger = self.ledger;
        let is_left = |it: &&Claim| {
            it.home().is_some()
                && !it.meta.is_deleting
                && it.consumer().is_some_and(|user| ledger.is_over(user))
                && ledger.write_failure(&it.meta.key).is_none()
        };
        let is_new = |it: &&Claim| {
            !set.is_all_or_nothing && it.is_pending() && it.status.conditions.get(WAITING).is_none()
        };
        let wakes = |it: &&Claim| self.was_idle_too_long(it) && came_after_release(consumer, it);
        // Read once more, so that it depends on this member alone.
        let left = ledger.unrecorded(|| ledger.members(set).find(is_left));
        let left = left.and_then(|it| ledger.get::<Claim>(&it.meta.key)).filter(is_left);
        let released = || {
            ledger.spares(set).find(wakes).filter(|_| ledger.spares(set).all(Claim::is_released))
        };
        left.or_else(|| ledger.spares(set).find(is_new)).or_else(released)
    }

    /// The members that could cover a consumer which runs beyond its set, the best first.
    pub(super) fn members_to_take_over(&mut self, consumer: &Consumer<'a>) -> Vec<&'a Claim> {
        let ledger = self.ledger;
        let name = consumer.claim_set.filter(|_| ledger.attached_member(&consumer.id()).is_none());
        let set =
            name.and_then(|name| ledger.claim_set(&consumer.reference.key.sibling(name.clone())));
        let Some(set) = set.filter(|set| !set.is_for_gang() && set.status.placement.is_none())
        else {
            return Vec::new();
        };
        let Some(node) = self.node_of(consumer) else { return Vec::new() };
        let mut members: Vec<_> =
            ledger.spares(set).filter(|it| self.could_cover(consumer, set, it, node)).collect();
        if members.iter().any(|it| it.is_pending())
            && set.is_all_or_nothing
            && !self.covers_whole_order(set, node)
        {
            members.retain(|member| !member.is_pending());
        }
        if members.iter().any(|it| it.home().is_some()) {
            let is_wanted = ledger
                .users_without_member(&set.meta.key)
                .any(|user| self.lacks_only_a_member(&user));
            members.retain(|it| {
                it.home().is_none()
                    || (!is_wanted
                        && it
                            .status
                            .idle_since
                            .is_none_or(|since| self.has_passed(since, TAKEOVER_DELAY)))
            });
        }
        members.sort_by_key(|it| (it.home().is_some(), it.home() != Some(node.meta.name())));
        members
    }

    fn node_of(&self, consumer: &Consumer<'a>) -> Option<&'a Node> {
        let pod = consumer.placed.iter().find(|pod| pod.node.is_some() && !pod.meta.is_deleting)?;
        self.ledger.store.named(pod.node.as_ref()?)
    }

    fn could_cover(
        &self,
        consumer: &Consumer<'_>,
        set: &'a ClaimSet,
        member: &'a Claim,
        node: &Node,
    ) -> bool {
        let ledger = self.ledger;
        !member.is_released()
            && self.can_serve(consumer, set, member)
            && member.selects(node)
            && ledger.owning_vm(member).is_none()
            && ledger.users(member).next().is_none()
            && Topology::of_member(ledger, member).is_none_or(|topology| topology.allows(node))
    }

    /// Whether there is a workload that runs beyond the set for every member of its order.
    fn covers_whole_order(&self, set: &'a ClaimSet, node: &Node) -> bool {
        let ledger = self.ledger;
        let value =
            |node: &Node| set.same_key.as_ref().and_then(|key| node.labels.get(key).cloned());
        let is_beside = |other: &Node| {
            value(other) == value(node) && set.template.selects(other) && other.is_in_service()
        };
        let covers = |it: &Consumer<'a>| {
            self.node_of(it).is_some_and(is_beside)
                && self.units_asked(it, set) == set.template.count
        };
        ledger.members(set).count() >= set.replicas
            && ledger.users_without_member(&set.meta.key).filter(covers).count()
                >= ledger.spares(set).filter(|it| it.is_pending()).count()
    }

    fn lacks_only_a_member(&self, user: &Consumer<'_>) -> bool {
        let told =
            user.waiting.and_then(|pod| pod.claims_ready.as_deref()).filter(|it| !it.holds());
        let reasons = [WaitReason::Capacity, WaitReason::Budget].map(WaitReason::as_str);
        self.ledger.is_starting(user)
            && told.is_none_or(|told| reasons.contains(&told.reason.as_str()))
    }

    /// Adds what the next workload on the set is expected to need. False if nothing is known of it.
    pub(super) fn expect_user_of(&self, set: &'a ClaimSet, request: &mut Request<'a>) -> bool {
        let ledger = self.ledger;
        let pod = || ledger.users_without_member(&set.meta.key).find_map(|user| user.waiting);
        let on_first = || ledger.store.linked::<Vm>(Link::Names(set.member_key(0))).next();
        if let Some(pod) = pod() {
            (request.needs, request.load) = (rules_of(pod), ledger.load(&pod.requests));
        } else if let Some(vm) = ledger.vms_on_set_of(&set.template).next().or_else(on_first) {
            (request.needs, request.expected, request.load) =
                (Some(&vm.needs), Some(vm), vm.generous_load());
        }
        request.needs.is_some()
    }

    /// The pod whose rules an idle member of a gang goes by: one that waits for it, or else any.
    pub(super) fn gang_pod_for(&self, member: &Claim) -> Option<&'a Pod> {
        let set = &member.membership.as_ref().filter(|it| it.is_of_gang)?.set;
        self.waiting_pods(set).first().copied().or_else(|| self.ledger.gang_pods(set).next())
    }
}

/// Why a consumer should take one member before another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Merit {
    /// It ran there last, and its volumes may tie it to that node.
    Own,
    Nobodys,
    /// A borrower would have to be stopped.
    Lent,
    /// Another may be tied to that node.
    Anothers,
}

fn gang_has_none(set: &ClaimSet, has_released: bool) -> Obstacle {
    let (name, size) = (set.name(), set.replicas);
    if has_released {
        let message = format!(
            "Members of GPUClaimSet {name} were idle for too long, and are released. Create the gang's pods anew"
        );
        return lasting(WaitReason::ClaimMissing, message);
    }
    let message = format!(
        "The gang has {size} members, in GPUClaimSet {name}, and its other pods have them all. This ends when one of those has stopped; for more pods at once, raise the gang's size"
    );
    lasting(WaitReason::InUse, message)
}
