//! Works out which claims make up a consumer's set.

use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::conditions::WaitReason;

use super::{Planner, Wait};
use crate::ledger::{Consumer, Ledger, Stage};
use crate::objects::{Claim, ConsumerRef, Key, Kind, Name, Pod, Resources};
use crate::policy::{self, Unusable, User};
use crate::schedule::Member;
use crate::words::capital;

/// A raw pod's choices of class multiply with its resource names.
const MOST_CHOICES: usize = 64;

/// Why a set cannot be placed at all.
pub(super) enum Obstacle {
    /// A claim is about to be freed, queued or given to another. That takes a moment, and needs no message.
    Passing,
    Lasting(Wait),
}

#[derive(Default)]
pub(super) struct Set<'a> {
    /// The ways to make it up, the preferred first. Only a raw consumer has more than one.
    pub choices: Vec<Vec<Member<'a>>>,
    pub obstacle: Option<Obstacle>,
}

impl Set<'_> {
    fn hinder(&mut self, obstacle: Obstacle) {
        if !matches!(self.obstacle, Some(Obstacle::Lasting(_))) {
            self.obstacle = Some(obstacle);
        }
    }
}

pub(super) fn lasting(reason: WaitReason, message: String) -> Obstacle {
    Obstacle::Lasting(Wait::new(reason, message))
}

impl<'a> Planner<'a> {
    pub(super) fn set_of(&mut self, consumer: &Consumer<'a>) -> Set<'a> {
        if let Some(set) = self.set_from_claim_set(consumer) {
            return set;
        }
        match consumer.annotation {
            None => self.raw_set(consumer),
            Some(Ok(claims)) => self.annotated_set(consumer, claims),
            Some(Err(error)) => Set {
                choices: vec![Vec::new()],
                obstacle: Some(lasting(WaitReason::ClaimMissing, capital(error))),
            },
        }
    }

    fn annotated_set(&mut self, consumer: &Consumer<'a>, claims: &Claims) -> Set<'a> {
        let (mut set, mut members) = (Set::default(), Vec::new());
        for (index, entry) in claims.entries().iter().enumerate() {
            let member = match entry {
                Entry::Claim(name) => {
                    self.named_member(consumer, &consumer.reference.key.sibling(name))
                }
                Entry::Template { class_name, count } => {
                    let key = consumer.reference.template_key(index);
                    self.template_member(
                        &consumer.reference,
                        key,
                        class_name.into(),
                        (*count).into(),
                    )
                }
            };
            match member {
                Ok(member) => members.push(member),
                Err(obstacle) => set.hinder(obstacle),
            }
        }
        Set { choices: vec![members], ..set }
    }

    fn raw_set(&mut self, consumer: &Consumer<'a>) -> Set<'a> {
        let ledger = self.ledger;
        let (mut set, mut tied, mut covered) = (Set::default(), Vec::new(), Resources::default());
        for claim in ledger.claims_for(consumer) {
            ledger
                .resource_of(&claim.class)
                .into_iter()
                .for_each(|resource| covered.add(resource, claim.units()));
            match self.named_member(consumer, &claim.meta.key) {
                Ok(member) => tied.push(member),
                Err(obstacle) => set.hinder(obstacle),
            }
        }
        set.choices.push(tied);
        for (resource, asked) in ledger.gpus(&consumer.requests()).iter() {
            let units = asked.saturating_sub(covered.get(resource));
            if units > 0 {
                let classes = self.classes_for(consumer, resource);
                let extended = set
                    .choices
                    .iter()
                    .flat_map(|members| classes.iter().map(move |class| (members, class)));
                let extend = |(members, class): (&Vec<Member<'a>>, &Name)| {
                    members
                        .iter()
                        .cloned()
                        .chain([self.raw_template(consumer, members, class, units)])
                        .collect()
                };
                set.choices = extended.take(MOST_CHOICES).map(extend).collect();
            }
        }
        set
    }

    /// All classes with the resource name, unless a template claim of one is booked already, or the claims of
    /// a migrating VM are to follow it.
    fn classes_for(&self, consumer: &Consumer<'_>, resource: &Name) -> Vec<Name> {
        let is_booked = |claim: &&Claim| {
            claim.is_template
                && claim.is_charged()
                && self.ledger.resource_of(&claim.class) == Some(resource)
        };
        let has_resource = |claim: &&Claim| self.ledger.resource_of(&claim.class) == Some(resource);
        let to_follow = || self.ledger.claims_of(&consumer.migrating_vmi()?).find(has_resource);
        match self.ledger.claims_of(&consumer.id()).find(is_booked).or_else(to_follow) {
            Some(claim) => vec![claim.class.clone()],
            None => self.ledger.classes_with(resource).map(|class| class.name().clone()).collect(),
        }
    }

    /// Nobody was promised its name, so it takes the first that is free.
    fn raw_template(
        &self,
        consumer: &Consumer<'_>,
        others: &[Member<'_>],
        class: &Name,
        units: u64,
    ) -> Member<'a> {
        let is_usable = |claim: &&Claim| {
            claim.is_template
                && claim.class == *class
                && (claim.is_charged() || (!claim.meta.is_deleting && claim.count == units))
        };
        let claim = self.ledger.claims_of(&consumer.id()).find(is_usable);
        let is_free = |key: &Key| {
            self.ledger.get::<Claim>(key).is_none() && others.iter().all(|other| other.key != *key)
        };
        let free = || {
            (0..)
                .map(|index| consumer.reference.template_key(index))
                .find(is_free)
                .unwrap_or_default()
        };
        Member {
            key: claim.map_or_else(free, |claim| claim.meta.key.clone()),
            class: class.clone(),
            units,
            claim,
        }
    }

    fn named_member(&mut self, consumer: &Consumer<'_>, key: &Key) -> Result<Member<'a>, Obstacle> {
        let name = &key.name;
        let Some(claim) = self.ledger.get::<Claim>(key) else {
            let message = format!("There is no GPUClaim {name} in this namespace. Create it");
            return Err(lasting(WaitReason::ClaimMissing, message));
        };
        let (id, vm) = (consumer.id(), consumer.vm().map(|vm| vm.name));
        let user = User { id: Some(&id), vm: vm.as_ref(), now: Some(self.now) };
        match policy::obstacles_to_use(claim, user).next() {
            Some(Unusable::InUse(other)) => {
                Err(self.held_up_by(claim, other, || in_use(self.ledger, consumer, claim, other)))
            }
            Some(obstacle) => Err(Obstacle::Lasting(Wait::unusable(claim, obstacle))),
            None if claim.is_attached_to(&id) => Ok(Member::of(claim)),
            None if self.ledger.is_booked_by_its_set(claim) => Err(self.with_its_set(claim)),
            None if self.ledger.is_being_attached(key) => Err(self.passing(claim)),
            None if self.is_behind_routed(consumer, claim) => {
                Err(Obstacle::Lasting(behind_others(name)))
            }
            // It is about to be queued again, or to be released.
            None if claim.is_released() || claim.is_past_expiry(self.now) => {
                Err(self.passing(claim))
            }
            None => Ok(Member::of(claim)),
        }
    }

    /// A routed pod gets its claim only at `bind`. Until then it keeps its turn, unless it cannot be scheduled.
    fn is_behind_routed(&self, consumer: &Consumer<'_>, claim: &Claim) -> bool {
        let is_routed = |pod: &Pod| self.ledger.is_routed(pod);
        let is_on_its_way = |other: &Consumer<'_>| {
            other.waiting.is_some_and(|pod| {
                is_routed(pod) && !self.ledger.lacks_its_scheduler(pod) && !is_refused(pod)
            }) && !self.ledger.waits_for_another_user(other)
        };
        let is_binding = matches!(self.stage(), Some(Stage::Binding(_)));
        claim.home().is_some()
            && !is_binding
            && !self.ledger.is_next_among(consumer, claim, is_on_its_way)
    }

    pub(super) fn template_member(
        &mut self,
        consumer: &ConsumerRef,
        key: Key,
        class: Name,
        units: u64,
    ) -> Result<Member<'a>, Obstacle> {
        let Some(claim) = self.ledger.get::<Claim>(&key) else {
            return Ok(Member { key, class, units, claim: None });
        };
        let name = &key.name;
        let taken = |by: String| {
            Wait::new(
                WaitReason::NameTaken,
                format!(
                    "The template claim must be called {name}, but {by}. This ends when that claim is gone; or rename the workload"
                ),
            )
        };
        let is_stuck = claim.meta.is_deleting && !claim.is_protected();
        match claim.owner.as_deref() {
            _ if !claim.is_template => {
                Err(Obstacle::Lasting(taken("a claim of your own has that name".into())))
            }
            Some(owner)
                if owner.uid == consumer.uid
                    && claim.class == class
                    && (claim.is_charged() || !claim.meta.is_deleting) =>
            {
                Ok(Member { key, class, units, claim: Some(claim) })
            }
            _ if is_stuck => {
                Err(Obstacle::Lasting(taken("a finalizer keeps an earlier one".into())))
            }
            Some(owner) if owner.uid != consumer.uid => {
                let by = || format!("that of {owner} is still in use{}", on_failed_node(claim));
                Err(self.held_up_by(claim, owner, || taken(by())))
            }
            _ => Err(self.passing(claim)),
        }
    }

    /// For a member that is not booked until all of its order is.
    pub(super) fn with_its_set(&self, member: &Claim) -> Obstacle {
        let Some(set) = self.ledger.set_of(member) else { return Obstacle::Passing };
        Wait::of_claim_set(set)
            .map_or_else(|| self.passing_for(Kind::ClaimSet, &set.meta.key), Obstacle::Lasting)
    }

    fn held_up_by(
        &self,
        claim: &Claim,
        other: &ConsumerRef,
        wait: impl FnOnce() -> Wait,
    ) -> Obstacle {
        if self.ledger.is_over(other) { self.passing(claim) } else { Obstacle::Lasting(wait()) }
    }

    /// For a claim that one write of ours will make ready.
    pub(super) fn passing(&self, claim: &Claim) -> Obstacle {
        self.passing_for(Kind::Claim, &claim.meta.key)
    }

    pub(super) fn passing_for(&self, kind: Kind, key: &Key) -> Obstacle {
        match self.ledger.write_failure_of(kind, key) {
            Some(why) => lasting(WaitReason::WriteRefused, why.to_string()),
            None => Obstacle::Passing,
        }
    }
}

fn on_failed_node(claim: &Claim) -> String {
    let node = claim.status.node.as_ref().filter(|_| claim.is_lost());
    node.map(|node| format!(" on the failed node {node}")).unwrap_or_default()
}

/// Whether it has been told that it waits for something other than its turn.
fn is_refused(pod: &Pod) -> bool {
    let told = pod.claims_ready.as_deref().filter(|told| !told.holds());
    told.is_some_and(|told| told.reason != WaitReason::InUse.as_str())
}

fn behind_others(claim: &Name) -> Wait {
    let message = format!(
        "GPUClaim {claim} is in use, and older workloads wait for it too. This ends when those have had their turn"
    );
    Wait::new(WaitReason::InUse, message)
}

fn in_use(ledger: &Ledger, consumer: &Consumer<'_>, claim: &Claim, other: &ConsumerRef) -> Wait {
    let name = claim.name();
    // Only the next in line is told who has the claim, or each hand-over would be written to all who wait.
    let mut wait = if !ledger.is_next_for(consumer, claim) {
        behind_others(name)
    } else if claim.is_lost() {
        let message = format!(
            "GPUClaim {name} is in use by {other}{}. This ends when that pod is gone: bring the node back, or make sure that it is off and force-delete the pod",
            on_failed_node(claim)
        );
        return Wait::new(WaitReason::InUse, message);
    } else {
        Wait::unusable(claim, Unusable::InUse(other))
    };
    let owner = consumer.waiting.and_then(|pod| pod.controller.as_ref());
    if owner.is_some_and(|owner| owner.kind == "ReplicaSet") {
        wait.message += ". A claim serves one pod at a time, so a Deployment needs a GPUClaimSet; or one replica, and the strategy Recreate or maxSurge: 0";
    }
    wait
}
