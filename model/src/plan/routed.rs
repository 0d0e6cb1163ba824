//! A pod whose node the scheduler chooses. Nothing is booked for it before `bind`. Until then we lift its
//! gate, say why it waits, and wake it when its turn has come.

use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use jiff::Timestamp;

use super::booking::Goal;
use super::set::Set;
use super::verdicts::lost_node;
use super::{Planner, Wait};
use crate::ledger::{Attempt, Consumer, Stage};
use crate::objects::{Name, Pending, Pod, VolumeClaim};
use crate::schedule::{self, Assignment, Member, Misfit};

/// For how long a pod that was woken has first call. The scheduler's longest backoff is as long.
const FIRST_CALL_SPAN: Duration = Duration::from_secs(10);
/// For how long the scheduler waits for a volume to be made.
const PROVISIONING_SPAN: Duration = Duration::from_mins(10);

impl<'a> Planner<'a> {
    pub(super) fn start_routed(&mut self, consumer: &Consumer<'a>, pod: &'a Pod, set: &Set<'a>) {
        let (Some(pending), Some(preferred)) = (pod.pending.as_deref(), set.choices.first()) else {
            return;
        };
        if self.bind(consumer, pod) {
            return;
        }
        let is_down = self.ledger.lacks_its_scheduler(pod);
        if !is_down && !pod.is_gated() && self.is_with_scheduler(consumer, pod, pending) {
            return;
        }
        if !pod.is_gated() {
            // A bind has been broken off.
            self.unbook_mismatched_templates(consumer, &[]);
        }
        if self.has_writes() {
            return;
        }
        if is_down && !pod.is_gated() {
            let is_complete = self.is_complete(consumer, preferred);
            return self.keep_waiting(consumer, preferred, is_complete, &Wait::scheduler_down());
        }
        match self.choose(consumer, set) {
            Ok((assignment, None)) => self.wake(consumer, pod, pending, &assignment),
            Ok((assignment, Some(wait))) => {
                self.wait_for_room(consumer, pod, &assignment.members, wait)
            }
            Err((members, wait)) => self.wait_for_room(consumer, pod, &members, wait),
        }
    }

    pub(super) fn stage(&self) -> Option<&Stage> {
        self.plan.attempt.as_ref().map(|attempt| &attempt.stage)
    }

    fn set_stage(&mut self, pod: &Pod, stage: Stage) {
        self.plan.attempt.get_or_insert_with(|| Attempt::new(pod, stage.clone())).stage =
            stage.clone();
    }

    /// Also has the pod woken once the wait is over, if the scheduler has asked about it.
    pub(super) fn refuse_bind(&mut self, wait: &Wait) {
        if let Some(attempt) = &mut self.plan.attempt {
            (attempt.stage, self.plan.refused_bind) = (Stage::Refused, Some(wait.message.clone()));
        }
    }

    /// False if no bind is under way, or if it is refused.
    fn bind(&mut self, consumer: &Consumer<'a>, pod: &'a Pod) -> bool {
        let Some(Stage::Binding(node)) = self.stage().cloned() else { return false };
        let refusal = match self
            .offer(consumer, pod, [&node], true)
            .map(|offer| offer.assign(&node))
        {
            Ok(Ok(assignment)) if let Some(wait) = self.hand_over_wait(consumer, &assignment) => {
                self.refuse_bind(&wait);
                self.book(&assignment, Goal::HandOver { consumer, wait: Some(&wait) });
                return true;
            }
            Ok(Ok(assignment)) => {
                self.warn(consumer, None);
                self.book(&assignment, Goal::Start { consumer, note: None });
                self.delete_unused_templates(consumer, &assignment.members);
                return true;
            }
            Ok(Err(misfit)) => {
                self.plan
                    .attempt
                    .iter_mut()
                    .for_each(|it| it.checks_load |= misfit.lacking().is_some());
                lost_node(&node, &misfit)
            }
            Err(wait) => wait.message,
        };
        self.plan.refused_bind = Some(refusal);
        self.set_stage(pod, Stage::Refused);
        false
    }

    /// Whether the next move is the scheduler's. A node on which it prepares for the pod is kept meanwhile.
    fn is_with_scheduler(
        &mut self,
        consumer: &Consumer<'a>,
        pod: &'a Pod,
        pending: &'a Pending,
    ) -> bool {
        let volume_node = self.volume_node(consumer, pod, pending);
        let span = if volume_node.is_some() { PROVISIONING_SPAN } else { FIRST_CALL_SPAN };
        if let Some(&Stage::Passed(at)) = self.stage() {
            self.plan.attempt = self.plan.attempt.take().filter(|_| !self.has_passed(at, span));
        }
        let is_with_scheduler = match self.stage() {
            None | Some(Stage::Stalled) => !pending.is_unschedulable,
            Some(stage) => matches!(stage, Stage::Passed(_)),
        };
        if let Some(node) = volume_node.filter(|_| is_with_scheduler).or(pending.nominated.as_ref())
        {
            let offer = self.offer(consumer, pod, [node], false).ok();
            let request = offer.as_ref().and_then(|offer| offer.request_for(node));
            self.plan.first_call =
                request.and_then(|it| schedule::first_call(self.ledger, it, node));
        } else if is_with_scheduler && self.stage().is_some() {
            self.plan.first_call = self.ledger.first_call(&consumer.id()).cloned();
        }
        is_with_scheduler
    }

    /// The node on which a volume is being made for the pod, or has just been. It can then run nowhere else.
    fn volume_node(
        &self,
        consumer: &Consumer<'_>,
        pod: &Pod,
        pending: &Pending,
    ) -> Option<&'a Name> {
        let kept = self.ledger.first_call(&consumer.id()).map(|call| &call.node);
        let names = pending.needs.volumes.iter().chain(&pending.generated_volumes);
        let claims = names
            .filter_map(|name| self.ledger.get::<VolumeClaim>(&pod.meta.key.sibling(name.clone())));
        claims
            .filter(|it| it.volume.is_none() || it.selected_node.as_ref() == kept)
            .find_map(|it| it.selected_node.as_ref())
    }

    /// Whether the scheduler would take the pod if only there were GPUs, as far as is known.
    fn lacks_only_gpus(&self, pod: &Pod) -> bool {
        let Some(pending) = &pod.pending else { return false };
        match self.stage() {
            Some(Stage::Stalled) => false,
            Some(Stage::Refused) => true,
            // Until the pod shows its mark, the scheduler's reason on it may be older than our refusal.
            Some(Stage::Woken(until)) if !has_mark(pending, *until) => true,
            _ => pending.lacks_gpus || !pending.is_unschedulable,
        }
    }

    /// Gives the pod first call on the room that it would get, and has the scheduler try it again.
    fn wake(
        &mut self,
        consumer: &Consumer<'a>,
        pod: &'a Pod,
        pending: &Pending,
        to: &Assignment<'a>,
    ) {
        let until = match self.stage() {
            Some(&Stage::Woken(until)) => until,
            _ => {
                // The time is also the mark that wakes the pod, so it must differ from the last.
                let last = pending.woken.as_ref().and_then(|mark| mark.parse::<Timestamp>().ok());
                let until = self.now + FIRST_CALL_SPAN;
                until + Duration::from_nanos(u64::from(last == Some(until)))
            }
        };
        let (mark, is_woken) = (Name::from(until.to_string()), has_mark(pending, until));
        // A class may have got a toleration since the pod was admitted.
        let is_ready = !pod.is_gated() && self.missing_tolerations(pod, &to.members).is_empty();
        if is_ready && (!self.lacks_only_gpus(pod) || (is_woken && until <= self.now)) {
            self.plan.attempt.iter_mut().for_each(|attempt| attempt.stage = Stage::Stalled);
            if !pending.is_unschedulable {
                // It is still in the scheduler's queue, and writes about that would only make the queue slower.
                return;
            }
            let is_attached = self.is_complete(consumer, &to.members);
            return self.keep_waiting(consumer, &to.members, is_attached, &Wait::turned_down());
        }
        let is_open = !self.has_come(until);
        self.set_stage(pod, Stage::Woken(until));
        if self.plan.first_call.is_none()
            && is_open
            && self.ledger.can_wake_pods(pod.meta.namespace())
        {
            let request = self.request(consumer, &to.members).ok();
            self.plan.first_call =
                request.and_then(|it| schedule::first_call(self.ledger, &it, &to.node));
        }
        if !is_ready || !is_woken {
            self.write(self.hand_to_scheduler(pod, &to.members, Some(&mark)));
        }
    }

    fn wait_for_room(
        &mut self,
        consumer: &Consumer<'a>,
        pod: &'a Pod,
        members: &[Member<'a>],
        mut wait: Wait,
    ) {
        let is_about_nodes = wait.misfit.is_some() || wait.reason == WaitReason::NodeResources;
        let mut named = members.iter().filter_map(|it| it.claim).filter(|it| !it.is_template);
        if pod.is_gated() && is_about_nodes && named.all(|claim| claim.home().is_some()) {
            // A new node, or preemption, could end this wait, and neither happens for a gated pod.
            return self.write(self.hand_to_scheduler(pod, members, None));
        }
        if let Some(Stage::Woken(_)) = self.stage() {
            self.set_stage(pod, Stage::Refused);
        }
        let lacks_only_gpus = self.lacks_only_gpus(pod);
        let makes_room = lacks_only_gpus
            && self.plan.first_call.is_none()
            && self.ledger.can_wake_pods(pod.meta.namespace());
        let is_refused = pod.pending.as_ref().is_some_and(|it| it.is_unschedulable);
        if is_refused
            && !lacks_only_gpus
            && matches!(wait.misfit, Some(Misfit::Units | Misfit::Earmarked))
        {
            // An edit to its VM is judged against the misfit.
            wait = Wait { misfit: wait.misfit, ..Wait::turned_down() };
        }
        self.wait(consumer, members, wait, makes_room);
    }
}

fn has_mark(pending: &Pending, until: Timestamp) -> bool {
    pending.woken.as_ref().is_some_and(|mark| *mark == until.to_string())
}
