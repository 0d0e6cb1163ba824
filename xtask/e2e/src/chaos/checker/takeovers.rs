//! Promise 2: with no node overbooked, a pod that stays within its own claims is on nobody else's units.
//!
//! A takeover is two writes, and between them neither claim holds the units. They still count against the
//! node and the budgets, and the takeover must be over when the cluster is at rest. If the tenant deletes the new
//! claim meanwhile, it ends with the template claim getting the units back.

use std::collections::BTreeSet;

use super::cards::LONGEST_LAG_SECONDS;
use super::facts::{Claim, Excess, State};

#[derive(Default)]
pub struct Takeovers {
    /// The consumers that are between the two writes.
    open: BTreeSet<String>,
    /// Claims that have just been deleted, each with when. The first write may be on its way for one of them.
    deleted: Vec<(Claim, i64)>,
    /// Of the latest version of any claim, since a deletion has no time of its own.
    now: i64,
}

impl Takeovers {
    pub fn see(&mut self, claim: &Claim) {
        self.now = self.now.max(claim.seen_at);
        self.deleted.retain(|(_, time)| time + LONGEST_LAG_SECONDS >= self.now);
    }

    pub fn see_deleted(&mut self, claim: Option<Claim>) {
        self.deleted.extend(claim.map(|it| (it, self.now)));
    }

    pub fn trespassers(&mut self, state: &State, excesses: &[Excess]) -> Vec<String> {
        let were_open = std::mem::take(&mut self.open);
        let violation = |Excess { pod, class, units }: &Excess| {
            let takes_over = |claim: &Claim| {
                (claim.is_for(pod) || claim.is_member_for(pod))
                    && claim.class == *class
                    && claim.consumer.is_empty()
                    && claim.count >= *units
            };
            let gives_way = |claim: &Claim| claim.is_template_of(pod) && claim.held < claim.count;
            let claims = || state.claims.values();
            // A deleted claim excuses one takeover.
            let was_meant = self.deleted.extract_if(.., |(claim, _)| takes_over(claim)).count() > 0;
            let has_begun =
                were_open.contains(&pod.consumer) || was_meant || claims().any(takes_over);
            let is_excused = has_begun && claims().any(gives_way);
            self.open.extend(is_excused.then(|| pod.consumer.clone()));
            (!is_excused).then(|| {
                format!("promise 2: pod {}/{} is on {} with {units} {class} more than its claims hold there", pod.namespace, pod.name, pod.node)
            })
        };
        excesses.iter().filter_map(violation).collect()
    }
}
