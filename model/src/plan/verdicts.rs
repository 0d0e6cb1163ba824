//! The answers to `filter` and `preempt`. They book nothing.

use std::collections::BTreeSet;

use gpuclaim_api::conditions::WaitReason;
use jiff::Timestamp;

use super::set::Obstacle;
use super::{Planner, Wait};
use crate::extender::{Answer, Refusal, Victims};
use crate::ledger::{Attempt, Consumer, Ledger, Stage};
use crate::objects::{CPU, MEMORY, Name, PODS, Pod, REFUSAL_MARK};
use crate::schedule::{self, Misfit, Offer, Request};

impl<'a> Planner<'a> {
    /// The pod's requests, one for each choice of classes.
    fn choices(&mut self, consumer: &Consumer<'a>, pod: &Pod) -> Result<Vec<Request<'a>>, Wait> {
        let busy = || Wait::new(WaitReason::InUse, "Its claims are not free for it yet");
        if !self.ledger.is_starting(consumer)
            || consumer.waiting.is_none_or(|it| it.meta.uid != pod.meta.uid)
        {
            return Err(busy());
        }
        let set = self.set_of(consumer);
        match set.obstacle {
            Some(Obstacle::Lasting(wait)) => Err(wait),
            Some(Obstacle::Passing) => Err(busy()),
            // Else the scheduler would move its claims, or preempt others, for units that are about to be free.
            None if let Some(wait) =
                set.choices.first().and_then(|it| self.hand_over_at_home(consumer, it)) =>
            {
                Err(wait)
            }
            None => {
                set.choices.iter().map(|members| self.start_request(consumer, members)).collect()
            }
        }
    }

    pub(super) fn offer<'n>(
        &mut self,
        consumer: &Consumer<'a>,
        pod: &Pod,
        nodes: impl IntoIterator<Item = &'n Name>,
        checks_load: bool,
    ) -> Result<Offer<'a>, Wait> {
        // The scheduler has checked these too, but not against what the other scheduler is binding.
        let load = pod.requests.only(|name| checks_load && [CPU, MEMORY, PODS].contains(name));
        let choices = self.among(consumer, nodes, |planner| planner.choices(consumer, pod))?;
        Ok(Offer::new(self.ledger, pod, choices, load)?)
    }

    /// Decides as if the consumer could go to these nodes alone. Only the choice of a member depends on that.
    fn among<'n, T>(
        &mut self,
        consumer: &Consumer<'a>,
        nodes: impl IntoIterator<Item = &'n Name>,
        decide: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let picks_member = consumer.claim_set.is_some() || consumer.gang().is_some();
        self.offered = picks_member.then(|| nodes.into_iter().cloned().collect());
        let decision = decide(self);
        self.offered = None;
        decision
    }
}

pub(crate) fn filter<'a>(
    ledger: &'a Ledger,
    consumer: &Consumer<'a>,
    pod: &Pod,
    nodes: Vec<Name>,
    now: Timestamp,
) -> (Answer, Attempt) {
    let mut planner = Planner::new(ledger, now);
    let checks_load = ledger.attempt(pod).is_some_and(|attempt| attempt.checks_load);
    let (mut fitting, mut refused) = (Vec::new(), Vec::new());
    match planner.offer(consumer, pod, &nodes, checks_load) {
        Ok(offer) => {
            let home =
                offer.homes().into_iter().find(|it| nodes.contains(it) && offer.fit(it).is_ok());
            let refusals = Refusals::new();
            if let Some(home) = home {
                let mut homes = BTreeSet::from([home]);
                if let Some(member) =
                    offer.first_claim().filter(|it| it.membership.is_some() && !checks_load)
                {
                    homes.extend(
                        planner.among(consumer, &nodes, |it| {
                            it.nodes_of_idle_members(consumer, member)
                        }),
                    );
                }
                fitting.extend(homes.iter().copied().cloned());
                let others = nodes.iter().filter(|node| !homes.contains(node));
                refused.extend(others.map(|node| (node.clone(), refusals.elsewhere.clone())));
            } else {
                for (node, verdict) in nodes.iter().zip(offer.fit_all(&nodes)) {
                    match verdict {
                        Ok(()) => fitting.push(node.clone()),
                        Err(misfit) => refused.push((node.clone(), refusals.of(&misfit))),
                    }
                }
            }
        }
        Err(wait) => {
            let refusal =
                refusal(&format!("were not tried, since the pod waits ({})", wait.reason), false);
            refused.extend(nodes.iter().map(|node| (node.clone(), refusal.clone())));
        }
    }
    let mut attempt = Attempt { checks_load, ..Attempt::new(pod, Stage::Passed(now)) };
    if fitting.is_empty() {
        let choices = planner.choices(consumer, pod).unwrap_or_default();
        attempt.passed_over = schedule::passed_over(ledger, pod, &choices, &nodes);
        attempt.stage = Stage::Refused;
    }
    (Answer::Filtered { fitting, refused }, attempt)
}

pub(crate) fn preempt<'a>(
    ledger: &'a Ledger,
    consumer: &Consumer<'a>,
    pod: &Pod,
    proposed: Victims,
    now: Timestamp,
) -> Victims {
    let Ok(offer) = Planner::new(ledger, now).offer(consumer, pod, proposed.keys(), false) else {
        return Victims::new();
    };
    let corrected = |(node, proposed): (Name, Vec<Name>)| {
        let victims = match offer.request_for(&node) {
            Some(request) => schedule::victims(ledger, request, pod, &node, &proposed)?,
            None => offer.outside(&node).map(|_| proposed).filter(|it| !it.is_empty())?,
        };
        Some((node, victims))
    };
    let mut victims: Victims = proposed.into_iter().filter_map(corrected).collect();
    if let Some(home) = offer.homes().into_iter().find(|home| victims.contains_key(*home)) {
        victims.retain(|node, _| node == home);
    }
    victims
}

/// Made once for a call, which may have thousands of nodes.
struct Refusals {
    elsewhere: Refusal,
    reserved: Refusal,
    earmarked: Refusal,
    filled: Refusal,
    unsuitable: Refusal,
}

impl Refusals {
    fn new() -> Self {
        Self {
            elsewhere: refusal("did not hold the pod's GPUClaim", false),
            reserved: refusal("had their free GPUs reserved", true),
            earmarked: refusal("had their free GPUs earmarked for an earlier order", false),
            filled: refusal("had just been filled with other pods", true),
            unsuitable: refusal("could not hold the pod's class or claims", false),
        }
    }

    fn of(&self, misfit: &Misfit) -> Refusal {
        match misfit {
            Misfit::Units => self.reserved.clone(),
            Misfit::Earmarked => self.earmarked.clone(),
            Misfit::Resource(_) => self.filled.clone(),
            _ => self.unsuitable.clone(),
        }
    }
}

fn refusal(what: &str, is_resolvable: bool) -> Refusal {
    Refusal { reason: format!("node(s) refused {REFUSAL_MARK}: they {what}").into(), is_resolvable }
}

/// Why a bind is refused.
pub(super) fn lost_node(node: &Name, misfit: &Misfit) -> String {
    format!(
        "{node} is no longer possible, so another is sought ({})",
        Refusals::new().of(misfit).reason
    )
}
