//! What is asked of one node: by an order, a start, a resize, a repair or a takeover.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::{Domain, MOST_RULES, Running, Topology};
use crate::objects::{
    Claim, ClaimSet, Class, ConsumerId, Key, LastUse, Name, Needs, Resources, Toleration, Vm,
};

/// One claim of a set, before its class has been looked up. The claim may not exist yet.
#[derive(Clone)]
pub(crate) struct Member<'a> {
    pub key: Key,
    pub class: Name,
    pub units: u64,
    pub claim: Option<&'a Claim>,
}

impl<'a> Member<'a> {
    pub fn of(claim: &'a Claim) -> Self {
        Self {
            key: claim.meta.key.clone(),
            class: claim.class.clone(),
            units: claim.units(),
            claim: Some(claim),
        }
    }
}

/// A member whose class exists.
#[derive(Clone)]
pub(crate) struct Part<'a> {
    pub key: Key,
    pub class: &'a Class,
    pub units: u64,
    /// `None` for a template claim that is yet to be made.
    pub claim: Option<&'a Claim>,
}

impl<'a> Part<'a> {
    pub fn home(&self) -> Option<&'a Name> {
        self.claim?.home()
    }

    pub fn is_charged(&self) -> bool {
        self.claim.is_some_and(Claim::is_charged)
    }

    /// Whether it ends with its workload: a template claim, one that is yet to be made, or a gang's member.
    pub fn is_temporary(&self) -> bool {
        self.claim.is_none_or(|claim| claim.is_template || claim.is_of_gang())
    }

    /// Those of its class and its claim, which its pod gets too.
    pub fn tolerations(&self) -> impl Iterator<Item = &'a Toleration> + Clone + use<'a> {
        self.class
            .spec
            .tolerations
            .iter()
            .chain(self.claim.into_iter().flat_map(Claim::tolerations))
    }

    /// What budgets are not charged for yet.
    pub fn unpaid(&self) -> u64 {
        self.units.saturating_sub(self.claim.map_or(0, |claim| claim.status.held))
    }
}

/// All that must be on one node.
#[derive(Clone, Default)]
pub(crate) struct Request<'a> {
    pub namespace: Name,
    pub parts: Vec<Part<'a>>,
    pub needs: Option<&'a Needs>,
    /// What the last pods of idle claims needed.
    pub remembered: Vec<&'a LastUse>,
    /// The VM of idle claims, for what its launcher is expected to add to `needs`.
    pub expected: Option<&'a Vm>,
    /// Who is about to run on it. `None` for idle claims.
    pub consumer: Option<ConsumerId>,
    /// What the consumer, or the owner of idle claims, needs beside GPUs.
    pub load: Resources,
    pub rejected: Vec<Name>,
    /// Nodes that it must leave.
    pub avoided: Vec<Name>,
    /// Labels, with their values, of nodes on which another pod may keep its owner off.
    pub avoided_labels: Vec<(&'a Name, &'a Name)>,
    /// The node that it cannot leave.
    pub confined_to: Option<&'a Name>,
    /// Whether it only gets back what it had, which comes before every order and earmark.
    pub is_repair: bool,
    /// The node on which it is halfway booked, or has first call. An earmark that came there since is too late.
    pub begun_on: Option<Name>,
    /// Set if that was partly on lent units: to how many free ones it has a right beside them.
    pub free_in_loan: Option<u64>,
    /// Set if the consumer runs on these units already.
    pub running: Option<Running<'a>>,
    pub priority: i32,
    /// Whether it may have lent units. It then has one part, a template claim.
    pub may_borrow: bool,
    /// Whether the scheduler has found that each node which is tried suits the pod.
    pub is_offered: bool,
    /// Of the claim sets that its claims are members of.
    pub topologies: Vec<Topology<'a>>,
    /// The claim set whose order it is part of. The earmarks of that order are its own.
    pub ordered_by: Option<&'a ClaimSet>,
}

impl<'a> Request<'a> {
    /// Units by resource name, over the parts that `include` accepts.
    pub fn units(&self, include: impl Fn(&Part<'a>) -> bool) -> Resources {
        let parts = self.parts.iter().filter(|part| include(part));
        parts.map(|part| (part.class.spec.resource.clone(), part.units)).collect()
    }

    /// What it holds now and has not borrowed, by resource name, over the claims that `include` accepts.
    pub fn held(&self, include: impl Fn(&Claim) -> bool) -> Resources {
        let held = self.parts.iter().filter_map(|part| {
            let claim = part.claim.filter(|claim| claim.home().is_some() && include(claim))?;
            Some((part.class.spec.resource.clone(), claim.status.own_units()))
        });
        held.collect()
    }

    pub fn units_by_class(&self) -> BTreeMap<Name, u64> {
        let mut by_class = BTreeMap::<Name, u64>::new();
        for part in &self.parts {
            let sum = by_class.entry(part.class.name().clone()).or_default();
            *sum = sum.saturating_add(part.units);
        }
        by_class
    }

    pub fn claims(&self) -> impl Iterator<Item = &'a Claim> {
        self.parts.iter().filter_map(|part| part.claim)
    }

    /// [`Self::load`], and for idle claims at least what their placeholders ask for.
    pub fn whole_load(&self) -> Cow<'_, Resources> {
        let idle = self.parts.iter().filter(|_| self.consumer.is_none());
        let of_placeholders = idle.filter_map(|part| {
            part.claim
                .filter(|it| it.status.attached.is_none())?
                .placeholder_load(part.class, part.units)
        });
        let sum = of_placeholders.reduce(|mut sum, load| {
            sum.merge(&load, u64::saturating_add);
            sum
        });
        sum.map_or(Cow::Borrowed(&self.load), |mut sum| {
            sum.merge(&self.load, u64::max);
            Cow::Owned(sum)
        })
    }

    pub fn has_too_many_rules(&self) -> bool {
        !self.is_offered && self.needs.is_some_and(|needs| needs.rule_count() > MOST_RULES)
    }

    /// Whether anything is known of who will start on these idle claims.
    pub fn has_owner(&self) -> bool {
        self.expected.is_some() || !self.remembered.is_empty()
    }

    pub fn has(&self, claim: &Claim) -> bool {
        self.claims().any(|own| own.meta.key == claim.meta.key)
    }

    pub fn domain(&self) -> Option<Domain> {
        self.topologies.iter().find_map(|it| Some((it.set.same_key.clone()?, it.value().cloned())))
    }

    /// The node that holds all of it.
    pub fn common_home(&self) -> Option<&'a Name> {
        let home = self.parts.first()?.home()?;
        self.parts.iter().all(|part| part.home() == Some(home)).then_some(home)
    }

    /// A start on held units books nothing, so only what would stop the pod itself matters.
    pub fn starts_in_place(&self, node: &Name) -> bool {
        self.consumer.is_some() && self.common_home() == Some(node)
    }
}
