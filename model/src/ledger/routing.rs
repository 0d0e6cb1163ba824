//! Which pods a scheduler brings to our extender, and how far each has come.

use gpuclaim_api::names::SCHEDULER_NAME;
use jiff::Timestamp;

use super::Ledger;
use crate::RouteTo;
use crate::objects::{ConsumerId, DEFAULT_SCHEDULER, Name, Pod};

/// What has passed between the scheduler and us about one pod. A new leader starts without it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Attempt {
    /// The pod's UID.
    pub pod: Name,
    pub stage: Stage,
    /// Nodes that had the GPUs and were not offered, so that some rule of the pod must exclude them.
    pub passed_over: Vec<Name>,
    /// Whether a bind has found that the cluster's other scheduler had filled the node.
    pub checks_load: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// At this time `filter` left the scheduler some nodes.
    Passed(Timestamp),
    Refused,
    /// It has been woken, and has first call until then.
    Woken(Timestamp),
    /// It was woken in vain, and is not woken again before the scheduler has asked about it.
    Stalled,
    Binding(Name),
}

impl Attempt {
    pub fn new(pod: &Pod, stage: Stage) -> Self {
        Self { pod: pod.meta.uid.clone(), stage, passed_over: Vec::new(), checks_load: false }
    }
}

impl Ledger {
    /// The scheduler that new GPU pods are given to. With none, they are booked at the gate and pinned.
    pub fn route(&self) -> Option<&'static str> {
        match self.rules.route_to {
            RouteTo::Gpuclaim => self.is_scheduler_up.then_some(SCHEDULER_NAME),
            RouteTo::DefaultScheduler => Some(DEFAULT_SCHEDULER),
            RouteTo::None => None,
        }
    }

    /// Whether the pod gets its node only through our `bind`.
    pub fn is_routed(&self, pod: &Pod) -> bool {
        let asks_us = |scheduler: &Name| {
            scheduler == SCHEDULER_NAME
                || (scheduler == DEFAULT_SCHEDULER
                    && self.rules.route_to == RouteTo::DefaultScheduler)
        };
        pod.pending.as_ref().is_some_and(|pending| asks_us(&pending.scheduler))
            && pod.our_pin().is_none()
            && pod.device_uses.is_empty()
            && !self.rules.exempts(pod.meta.namespace())
    }

    /// Whether it cannot get a node before we have booked for it.
    pub(crate) fn waits_for_us(&self, pod: &Pod) -> bool {
        pod.is_gated() || self.is_routed(pod)
    }

    /// Whether the pod names our scheduler while that is not running.
    pub(crate) fn lacks_its_scheduler(&self, pod: &Pod) -> bool {
        !self.is_scheduler_up && pod.awaits_our_scheduler()
    }

    /// Only the consumer's own plan depends on it, so whoever sets it wakes that.
    pub(crate) fn attempt(&self, pod: &Pod) -> Option<&Attempt> {
        self.attempts.get(&pod.consumer()?).filter(|attempt| attempt.pod == pod.meta.uid)
    }

    pub(crate) fn set_attempt(&mut self, id: &ConsumerId, attempt: Option<Attempt>) {
        match attempt {
            Some(attempt) => self.attempts.insert(id.clone(), attempt),
            None => self.attempts.remove(id),
        };
    }
}
