//! Counts for metrics. This alone scans the ledger, so it is taken on a timer and never per event.

use std::collections::BTreeMap;

use gpuclaim_api::ClaimPhase;
use gpuclaim_api::conditions::EXPIRING;

use super::{BudgetId, Ledger, Limit};
use crate::objects::{Claim, Class, Name, Pod};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub classes: BTreeMap<Name, ClassCensus>,
    /// Units by namespace, class and phase.
    pub charged: BTreeMap<(Name, Name, &'static str), u64>,
    /// Units that will soon be released, by namespace and class.
    pub expiring: BTreeMap<(Name, Name), u64>,
    /// Units by the namespace and class of their lender.
    pub lent: BTreeMap<(Name, Name), u64>,
    /// The same units, by those of their borrower.
    pub borrowed: BTreeMap<(Name, Name), u64>,
    /// Use and limit.
    pub budgets: BTreeMap<(BudgetId, Limit), (u64, u64)>,
    /// `None` until a census has been taken.
    pub gated_pods: Option<u64>,
    /// Those past the gate that have no node yet.
    pub routed_pods: Option<u64>,
    pub is_scheduler_up: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassCensus {
    pub capacity: u64,
    pub bound: u64,
    pub lost: u64,
    pub waiting: u64,
}

impl Ledger {
    pub fn census(&self) -> Census {
        let mut census = Census::default();
        for class in self.store.all::<Class>() {
            let nodes = self
                .class_nodes(class.name())
                .into_iter()
                .flat_map(|class_nodes| class_nodes.iter());
            let capacity = nodes
                .fold(0, |sum: u64, (_, availability)| sum.saturating_add(availability.served));
            census
                .classes
                .insert(class.name().clone(), ClassCensus { capacity, ..ClassCensus::default() });
        }
        for claim in self.store.all::<Claim>() {
            // Tenants choose the names of classes that do not exist, and must not choose our labels.
            let Some(class) = census.classes.get_mut(&claim.class) else { continue };
            let (count, phase) = match claim.status.phase {
                ClaimPhase::Pending => (&mut class.waiting, None),
                ClaimPhase::Bound => (&mut class.bound, Some("Bound")),
                ClaimPhase::Attached => (&mut class.bound, Some("Attached")),
                ClaimPhase::Lost => (&mut class.lost, Some("Lost")),
                _ => continue,
            };
            *count += claim.units() - claim.status.borrowed;
            let borrowed = claim.home().map_or(0, |_| claim.status.borrowed);
            for (totals, units) in [
                (&mut census.lent, claim.status.lent.unwrap_or(0)),
                (&mut census.borrowed, borrowed),
            ] {
                if units > 0 {
                    *totals
                        .entry((claim.meta.namespace().clone(), claim.class.clone()))
                        .or_default() += units;
                }
            }
            if claim.status.conditions.get(EXPIRING).is_some() {
                let key = (claim.meta.namespace().clone(), claim.class.clone());
                *census.expiring.entry(key).or_default() += claim.units();
            }
            if let Some(phase) = phase {
                let key = (claim.meta.namespace().clone(), claim.class.clone(), phase);
                *census.charged.entry(key).or_default() += claim.units();
            }
        }
        for (id, terms) in self.budgets() {
            for (limit, most) in &terms.limits {
                census.budgets.insert((id.clone(), limit.clone()), (self.used(id, limit), *most));
            }
        }
        let waiting =
            self.store.all::<Pod>().filter(|pod| !pod.has_ended && self.waits_for_us(pod));
        let (gated, routed): (Vec<_>, Vec<_>) = waiting.partition(|pod| pod.is_gated());
        (census.gated_pods, census.routed_pods) =
            (Some(gated.len() as u64), Some(routed.len() as u64));
        census.is_scheduler_up = Some(self.is_scheduler_up);
        census
    }
}
