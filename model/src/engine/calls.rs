//! The scheduler's calls, from their arrival to their answer.
//!
//! A call waits until the ledger has its pod, and until those who were woken before it have been planned. A
//! bind only marks its pod: the consumer's own plan then books and binds, like any other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{Engine, later};
use crate::extender::{Answer, Call, Question};
use crate::ledger::{Attempt, Stage, Subject};
use crate::objects::{ConsumerId, Key, Name, Pod};
use crate::{plan, schedule};

/// For the watches to show a pod that the scheduler has seen.
const WATCH_PATIENCE: Duration = Duration::from_secs(5);
/// The scheduler gives up after 30 s.
const BIND_PATIENCE: Duration = Duration::from_secs(20);
/// For a long queue of plans, or for the scheduler to say which node it chose for the pod before.
const TURN_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Debug)]
struct Open {
    id: u64,
    call: Call,
    asked: Timestamp,
    /// The consumer whose bind this call has begun or joined.
    begun_for: Option<ConsumerId>,
    refusal: Option<String>,
}

impl Open {
    fn bind_deadline(&self) -> Timestamp {
        later(self.asked, BIND_PATIENCE)
    }
}

#[derive(Debug, Default)]
pub(super) struct Calls {
    open: Vec<Open>,
    /// Binds that have begun. Thousands can, so each is looked at only after its consumer's next plan, or at its deadline.
    binds: BTreeMap<ConsumerId, Vec<Open>>,
    deadlines: BTreeSet<(Timestamp, ConsumerId)>,
    /// The last pod that `filter` passed, and when. Until its node is known, the next could be sent there too.
    undecided: Option<(Key, Timestamp)>,
    next_time: Option<Timestamp>,
}

impl Calls {
    pub fn next_time(&self) -> Option<Timestamp> {
        self.next_time.into_iter().chain(self.deadlines.first().map(|(time, _)| *time)).min()
    }

    pub fn wake_binds(&mut self, id: &ConsumerId) {
        for open in self.binds.remove(id).unwrap_or_default() {
            self.deadlines.remove(&(open.bind_deadline(), id.clone()));
            self.open.push(open);
        }
    }

    fn keep(&mut self, open: Open, now: Timestamp) {
        let Some(id) = open.begun_for.clone() else { return self.open.push(open) };
        if open.bind_deadline() > now {
            self.deadlines.insert((open.bind_deadline(), id.clone()));
        }
        self.binds.entry(id).or_default().push(open);
    }

    pub fn refuse_bind(&mut self, attempt: &Attempt, why: &str) {
        let own =
            self.open.iter_mut().filter(|it| it.begun_for.is_some() && it.call.uid == attempt.pod);
        own.for_each(|open| open.refusal = Some(why.into()));
    }

    /// Whether the time has come. If not, the next step is due then.
    fn has_come(&mut self, due: Timestamp, now: Timestamp) -> bool {
        if due > now {
            self.next_time = Some(self.next_time.map_or(due, |known| known.min(due)));
        }
        due <= now
    }
}

impl Engine {
    /// A later [`Self::step`] gives the answer, under this `id`.
    pub fn ask(&mut self, id: u64, call: Call, now: Timestamp) {
        self.calls.open.push(Open { id, call, asked: now, begun_for: None, refusal: None });
        self.calls.next_time = Some(now);
    }

    /// Returns whether a subject was woken. `is_settled` says that none is waiting to be planned.
    pub(super) fn answer_calls(
        &mut self,
        answers: &mut Vec<(u64, Answer)>,
        is_settled: bool,
        now: Timestamp,
    ) -> bool {
        self.calls.next_time = None;
        while let Some((_, id)) =
            self.calls.deadlines.first().filter(|(time, _)| *time <= now).cloned()
        {
            self.calls.wake_binds(&id);
        }
        let mut has_woken = false;
        for mut open in std::mem::take(&mut self.calls.open) {
            let had_begun = open.begun_for.is_some();
            match self.answer(&mut open, is_settled && !has_woken, now) {
                Some(answer) => {
                    has_woken |= !matches!(
                        open.call.question,
                        Question::Prioritize(_) | Question::Preempt(_)
                    );
                    answers.push((open.id, answer));
                }
                None => {
                    has_woken |= open.begun_for.is_some() != had_begun;
                    self.calls.keep(open, now);
                }
            }
        }
        has_woken
    }

    fn answer(&mut self, open: &mut Open, is_settled: bool, now: Timestamp) -> Option<Answer> {
        let Call { pod: key, uid, question } = &mut open.call;
        let pod = self.ledger.get::<Pod>(key).filter(|pod| pod.meta.uid == *uid && self.is_ready());
        if let (Some(node), Question::Bind(chosen)) =
            (pod.and_then(|pod| pod.node.as_ref()), &*question)
        {
            let elsewhere = || Answer::Failed(format!("the pod is on {node} already"));
            return Some(if node == chosen { Answer::Bound } else { elsewhere() });
        }
        let pod = pod.filter(|pod| !pod.is_gated());
        if pod.is_some_and(|pod| !self.ledger.is_routed(pod)) {
            return Some(Answer::NotOurs);
        }
        let found = pod.and_then(|pod| Some((pod, self.ledger.consumer(&pod.consumer()?)?)));
        let Some((pod, consumer)) = found else {
            let is_over = open.begun_for.is_some()
                || self.calls.has_come(later(open.asked, WATCH_PATIENCE), now);
            return is_over.then(|| {
                Answer::Failed(
                    "gpuclaim's controller does not see this pod, or its VM, as waiting".into(),
                )
            });
        };
        let id = consumer.id();
        let binding = self.ledger.attempt(pod).and_then(|attempt| match &attempt.stage {
            Stage::Binding(node) => Some(node.clone()),
            _ => None,
        });
        match question {
            Question::Bind(node) => {
                let (node, attempt) = (node.clone(), self.ledger.attempt(pod).cloned());
                let attempt = attempt.unwrap_or_else(|| Attempt::new(pod, Stage::Refused));
                self.follow_bind(open, id, attempt, node, now)
            }
            Question::Prioritize(nodes) => Some(Answer::Best(
                schedule::best_fits(&self.ledger, pod, nodes).into_iter().cloned().collect(),
            )),
            // What it has booked itself would count against it.
            _ if binding.is_some() => {
                Some(Answer::Failed("an earlier bind of this pod is still under way".into()))
            }
            _ if (!is_settled || self.is_undecided(key, now))
                && !self.calls.has_come(later(open.asked, TURN_PATIENCE), now) =>
            {
                None
            }
            Question::Preempt(proposed) => Some(Answer::Victims(plan::preempt(
                &self.ledger,
                &consumer,
                pod,
                std::mem::take(proposed),
                now,
            ))),
            Question::Filter(nodes) => {
                let (answer, attempt) =
                    plan::filter(&self.ledger, &consumer, pod, std::mem::take(nodes), now);
                self.calls.undecided =
                    (attempt.stage != Stage::Refused).then(|| (key.clone(), now));
                self.note_attempt(id, attempt);
                Some(answer)
            }
        }
    }

    fn is_undecided(&self, next: &Key, now: Timestamp) -> bool {
        let last = self
            .calls
            .undecided
            .as_ref()
            .filter(|(key, at)| key != next && later(*at, TURN_PATIENCE) > now);
        let Some(pod) = last.and_then(|(key, _)| self.ledger.get::<Pod>(key)) else { return false };
        self.ledger.attempt(pod).is_some_and(|attempt| matches!(attempt.stage, Stage::Passed(_)))
            && pod.consumer().is_some_and(|id| self.ledger.first_call(&id).is_none())
    }

    fn follow_bind(
        &mut self,
        open: &mut Open,
        id: ConsumerId,
        attempt: Attempt,
        node: Name,
        now: Timestamp,
    ) -> Option<Answer> {
        let stage = Stage::Binding(node);
        let is_writing = self.is_booking(&Subject::Consumer(id.clone()));
        if attempt.stage == stage {
            open.begun_for = Some(id.clone());
            // A write under way may yet bind the pod, and the consumer is planned when that has ended.
            if now < open.bind_deadline() || is_writing {
                return None;
            }
            self.note_attempt(id, Attempt { stage: Stage::Refused, ..attempt });
            return Some(Answer::Failed("gpuclaim could not store the booking or the binding in time; the pod's events say why".into()));
        }
        if open.begun_for.is_some() {
            return Some(Answer::Failed(
                open.refusal
                    .take()
                    .unwrap_or_else(|| "a later bind of this pod has taken over".into()),
            ));
        }
        if is_writing && matches!(attempt.stage, Stage::Binding(_)) {
            return Some(Answer::Failed(
                "a bind of this pod to another node is still under way".into(),
            ));
        }
        open.begun_for = Some(id.clone());
        self.note_attempt(id, Attempt { stage, ..attempt });
        None
    }

    fn note_attempt(&mut self, id: ConsumerId, attempt: Attempt) {
        self.ledger.set_attempt(&id, Some(attempt));
        self.queue.wake(Subject::Consumer(id));
    }
}
