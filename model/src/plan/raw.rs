//! Gated raw pods that no class will serve.

use super::Planner;
use super::booking::Goal;
use crate::Guard;
use crate::ledger::Consumer;
use crate::schedule::{self, Member};

impl<'a> Planner<'a> {
    /// False if the consumer is to start on claims.
    pub(super) fn start_unclaimed(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> bool {
        let has_claims = members
            .iter()
            .filter_map(|member| member.claim)
            .any(|it| !it.is_template || it.is_charged());
        let (Some(pod), Some(needs)) = (consumer.gated, consumer.needs()) else {
            return members.is_empty();
        };
        if consumer.annotation.is_some() || has_claims {
            return false;
        }
        if members.is_empty() {
            let names = pod.requests.iter().map(|(name, _)| name.clone()).collect();
            self.write(
                self.ungate_pod(pod, None, Vec::new())
                    .map(|write| write.guarded(Guard::Unclassed(names))),
            );
            self.warn(consumer, None);
            return true;
        }
        let nodes = schedule::nodes_outside_classes(self.ledger, pod, needs);
        if nodes.is_empty() {
            return false;
        }
        match schedule::assign_outside_classes(self.ledger, pod, needs, nodes) {
            Ok(assignment) => {
                self.warn(consumer, None);
                self.book(&assignment, Goal::Start { consumer, note: None });
            }
            Err(blocked) => self.keep_waiting(consumer, &[], false, &blocked.into()),
        }
        true
    }
}
