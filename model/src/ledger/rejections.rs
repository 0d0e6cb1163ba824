//! Nodes on which the scheduler would not place a workload's pod.

use jiff::{SignedDuration, Timestamp};

use super::{Fact, Ledger, Touched};
use crate::objects::{Key, Name, Pod, RejectedNode};

pub(crate) const REJECTION_SPAN: SignedDuration = SignedDuration::from_mins(10);

/// Remembered here as well as on claims, because template claims die with their consumer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rejection {
    pub workload: Key,
    /// The UID of the pod that was refused.
    pub pod: Name,
    /// Whether that pod still waits. The ten minutes begin anew when it has gone.
    pub is_pending: bool,
    pub claims: Vec<Key>,
    pub node: RejectedNode,
}

impl Ledger {
    pub(crate) fn reject(&mut self, rejection: Rejection, now: Timestamp) -> Touched {
        // While the pod cannot be deleted it is rejected again and again, and replicas would wake each other for ever.
        let is_same = |known: &Rejection| {
            (&known.pod, &known.claims) == (&rejection.pod, &rejection.claims)
                && self.is_in_force(&known.node, now)
        };
        if !self.rejections.iter().any(is_same) {
            self.touched.announce(Fact::Rejections(&rejection.workload));
        }
        self.rejections.retain(|known| {
            (known.is_pending || known.node.until > now) && known.pod != rejection.pod
        });
        self.rejections.push(rejection);
        std::mem::take(&mut self.touched)
    }

    pub(crate) fn has_rejected(&self, pod: &Pod) -> bool {
        self.rejections.iter().any(|known| known.pod == pod.meta.uid)
    }

    /// For a pod that has ended or gone.
    pub(super) fn renew_rejection(&mut self, pod: &Name, now: Timestamp) {
        for known in self.rejections.iter_mut().filter(|it| it.pod == *pod && it.is_pending) {
            let until = now
                .checked_add(REJECTION_SPAN)
                .and_then(|it| Timestamp::from_second(it.as_second()));
            (known.is_pending, known.node.until) = (false, until.unwrap_or(now));
            self.touched.announce(Fact::Rejections(&known.workload));
        }
    }

    /// Those of the last ten minutes, whether or not their nodes have changed since.
    pub(crate) fn rejections(&self, now: Timestamp) -> impl Iterator<Item = &Rejection> {
        self.rejections.iter().filter(move |known| known.node.until > now)
    }

    pub(crate) fn rejections_of<'a>(
        &'a self,
        workload: &'a Key,
        now: Timestamp,
    ) -> impl Iterator<Item = &'a Rejection> {
        self.note(Fact::Rejections(workload));
        self.rejections(now).filter(move |known| known.workload == *workload)
    }

    pub(crate) fn is_in_force(&self, rejected: &RejectedNode, now: Timestamp) -> bool {
        let changed_at = self.history(&rejected.node_name).and_then(|history| history.changed_at);
        let has_changed =
            changed_at.is_some_and(|at| rejected.until.duration_since(at) < REJECTION_SPAN);
        rejected.until > now && !has_changed
    }
}
