//! The scheduler that asks our extender. It is less obliging than the real one: it takes any node that we
//! leave it, forgets the pods that it is binding, and tries a pod that we refused again only when that pod's
//! annotations or nodes change.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::World;
use super::stored::{Pod, items};
use super::sums::volume_claims;
use crate::extender::{Answer, Call, Question};
use crate::objects::{Key, Kind, Name};

const BACKOFF: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Scheduler {
    pub is_up: bool,
    /// Whether binds stay on the network, until it is false again.
    pub delays_binds: bool,
    pub last_bind: Option<Call>,
    pub answers: Vec<(u64, Answer)>,
    delayed: VecDeque<(u64, Call)>,
    /// With the pod's annotations at the time.
    open: BTreeMap<u64, (Call, Value)>,
    /// By UID: the question that was refused, and the annotations.
    refused: BTreeMap<Name, (Question, Value)>,
    backoff: BTreeMap<Name, Timestamp>,
    last_id: u64,
}

impl Scheduler {
    /// As a new process. Its predecessor's calls may still be on their way.
    pub fn restart(&mut self) {
        (self.open, self.refused, self.backoff) = Default::default();
    }

    /// The controller has gone, and with it the connections.
    pub fn lose_calls(&mut self) {
        let lost = self.open.keys().map(|id| (*id, Answer::Failed("connection reset".into())));
        self.answers.extend(lost);
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.backoff.values().min().copied().filter(|_| self.is_up)
    }
}

impl World {
    /// The answer is dropped, as for a caller that has given up.
    pub fn repeat_last_bind(&mut self) {
        self.scheduler
            .last_bind
            .clone()
            .into_iter()
            .for_each(|call| self.engine.ask(0, call, self.api.now));
    }

    pub(super) fn run_our_scheduler(&mut self) {
        while let Some((id, call)) =
            self.scheduler.delayed.pop_front_if(|_| !self.scheduler.delays_binds)
        {
            self.api.revision += 1;
            self.engine.ask(id, call, self.api.now);
        }
        if !self.scheduler.is_up {
            return;
        }
        for (id, answer) in std::mem::take(&mut self.scheduler.answers) {
            if let Some((call, annotations)) = self.scheduler.open.remove(&id) {
                self.api.revision += 1;
                self.take_answer(call, annotations, answer);
            }
        }
        let now = self.api.now;
        self.scheduler.backoff.retain(|_, until| *until > now);
        let is_ready = |pod: &&Pod| pod.is_routed() && pod.gates.is_empty() && !pod.is_deleting;
        let mut pods: Vec<_> = self.api.stored.live_pods().filter(is_ready).cloned().collect();
        pods.sort_by_key(|pod| std::cmp::Reverse(pod.spec["priority"].as_i64().unwrap_or(0)));
        pods.iter().for_each(|pod| self.try_pod(pod));
    }

    fn try_pod(&mut self, pod: &Pod) {
        let metadata = &self.api.json(Kind::Pod, &pod.key).unwrap()["metadata"];
        let (uid, annotations) =
            (Name::from(metadata["uid"].as_str().unwrap()), metadata["annotations"].clone());
        let is_busy =
            |(call, _): &(Call, _)| call.uid == uid || matches!(call.question, Question::Filter(_));
        if self.scheduler.backoff.contains_key(&uid) || self.scheduler.open.values().any(is_busy) {
            return;
        }
        let stored = &self.api.stored;
        let open: Vec<_> =
            stored.nodes.values().filter(|node| self.is_open_to(pod, node)).collect();
        let roomy = open.iter().filter(|node| stored.has_room(pod, node, |_| true));
        let nodes: Vec<_> = roomy.map(|node| Name::from(&node.name)).collect();
        if nodes.is_empty() {
            let lacks = |name: &&String| {
                open.iter().any(|node| !stored.has_room(pod, node, |it| it == *name))
            };
            let message =
                pod.requests.keys().filter(lacks).map(|name| format!("Insufficient {name}. "));
            self.scheduler.refused.remove(&uid);
            return self.tell(&pod.key, "Unschedulable", message.collect());
        }
        let attempt = (Question::Filter(nodes), annotations);
        if self.scheduler.refused.get(&uid) != Some(&attempt) {
            self.scheduler.refused.remove(&uid);
            self.call(Call { pod: pod.key.clone(), uid, question: attempt.0 }, attempt.1);
        }
    }

    fn call(&mut self, call: Call, annotations: Value) {
        self.api.revision += 1;
        self.scheduler.last_id += 1;
        let (id, is_bind) = (self.scheduler.last_id, matches!(call.question, Question::Bind(_)));
        self.scheduler.open.insert(id, (call.clone(), annotations));
        if is_bind {
            self.scheduler.last_bind = Some(call.clone());
        }
        if is_bind && self.scheduler.delays_binds {
            self.scheduler.delayed.push_back((id, call));
        } else {
            self.engine.ask(id, call, self.api.now);
        }
    }

    fn take_answer(&mut self, call: Call, annotations: Value, answer: Answer) {
        let json =
            self.api.json(Kind::Pod, &call.pod).filter(|it| it["metadata"]["uid"] == *call.uid);
        let Some(pod) = json.map(Pod::of).filter(|pod| pod.node.is_none()) else { return };
        match answer {
            Answer::Filtered { fitting, refused } if fitting.is_empty() => {
                self.tell(
                    &call.pod,
                    "Unschedulable",
                    refused.iter().map(|it| &*it.1.reason).collect(),
                );
                self.scheduler.refused.insert(call.uid, (call.question, annotations));
            }
            Answer::Filtered { mut fitting, .. } => {
                let node = fitting.pop().unwrap();
                volume_claims(&pod).for_each(|claim| self.provide_local_volume(&claim, &node));
                self.call(Call { question: Question::Bind(node), ..call }, annotations);
            }
            Answer::Failed(why) => {
                self.tell(&call.pod, "SchedulerError", why);
                self.scheduler.backoff.insert(call.uid, self.api.now + BACKOFF);
            }
            other => panic!("{call:?} is answered with {other:?}, and the pod has no node"),
        }
    }

    fn tell(&mut self, pod: &Key, reason: &str, message: String) {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message});
        if !items(&self.api.json(Kind::Pod, pod).unwrap()["status"]["conditions"])
            .any(|it| *it == condition)
        {
            self.api.set_pod_condition(pod, condition);
        }
    }
}
