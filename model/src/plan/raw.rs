//! Raw pods that no class will serve.

use super::{Planner, Wait};
use crate::Guard;
use crate::ledger::Consumer;
use crate::objects::{Name, Pod};
use crate::schedule::{self, Assignment, Member};

impl<'a> Planner<'a> {
    /// For a pod none of whose resource names has a class.
    pub(super) fn let_go(&mut self, consumer: &Consumer<'a>, pod: &Pod) {
        let names = pod.requests.iter().map(|(name, _)| name.clone()).collect();
        let write = self.ungate_pod(pod, None, &[]).filter(|_| pod.is_gated());
        self.write(write.map(|write| write.guarded(Guard::Unclassed(names))));
        let mark = Name::from("unclassed");
        let was_refused = pod
            .pending
            .as_ref()
            .is_some_and(|it| it.lacks_gpus && it.woken.as_ref() != Some(&mark));
        if was_refused && !self.has_writes() {
            self.write(self.hand_to_scheduler(pod, &[], Some(&mark)));
        }
        if !self.has_writes() {
            self.write(self.tell_pod(pod, None));
            self.delete_unused_templates(consumer, &[]);
        }
        self.warn(consumer, None);
    }

    /// `None` unless the pod is raw, and selects only nodes outside every class.
    pub(super) fn assign_unclaimed(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Option<Result<Assignment<'a>, Wait>> {
        let mut claims = members.iter().filter_map(|member| member.claim);
        let is_raw = consumer.is_raw() && claims.all(|it| it.is_template && !it.is_charged());
        let (pod, needs) = (consumer.waiting.filter(|_| is_raw)?, consumer.needs()?);
        let mut nodes = schedule::nodes_outside_classes(self.ledger, pod, needs);
        if nodes.is_empty() {
            return None;
        }
        nodes.retain(|node| !self.passed_over().contains(node.meta.name()));
        Some(schedule::assign_outside_classes(self.ledger, pod, needs, nodes).map_err(Wait::from))
    }
}
