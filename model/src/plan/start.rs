//! Settles a starting consumer's set: all of it on one node, or none.

use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use gpuclaim_api::names::MAX_UNITS;

use super::booking::{Goal, create_template, delete_template};
use super::claim_status::Waiting;
use super::set::{Obstacle, Set};
use super::{Planner, Wait};
use crate::ledger::{Consumer, Stage, Subject};
use crate::objects::{Claim, ConsumerId, Name, Node};
use crate::schedule::{self, Assignment, Member, Misfit, Part, Request, Topology};
use crate::{Guard, WhenNotReady, policy};

/// For a claim that was applied together with its workload. Each kind has its own watch, so either may be seen first.
const CLAIM_PATIENCE: Duration = Duration::from_secs(2);

/// An assignment, and what the consumer will have to wait for on its node.
pub(super) type Settled<'a> = (Assignment<'a>, Option<Wait>);

impl<'a> Planner<'a> {
    pub(super) fn consumer(&mut self, id: &ConsumerId) {
        let ledger = self.ledger;
        self.delete_stale_pins(id);
        let consumer = ledger.consumer(id);
        let routed =
            consumer.as_ref().and_then(|it| it.waiting).filter(|pod| ledger.is_routed(pod));
        self.plan.attempt = routed.and_then(|pod| ledger.attempt(pod)).cloned();
        match consumer {
            _ if self.has_writes() => {}
            Some(consumer) if ledger.is_starting(&consumer) => self.start(&consumer),
            Some(consumer) if !consumer.placed.is_empty() => self.running(&consumer),
            _ => {
                self.plan.warnings = Some(Vec::new());
                // A pod on a dead node outlives its VMI.
                if ledger.live_pods(id).any(|pod| pod.node.is_some()) {
                    self.explain_attached(id, None);
                    self.explain_leftovers(id);
                }
            }
        }
    }

    fn start(&mut self, consumer: &Consumer<'a>) {
        let set = self.set_of(consumer);
        let Some(preferred) = set.choices.first() else { return };
        match &set.obstacle {
            Some(Obstacle::Passing) => return,
            Some(Obstacle::Lasting(wait)) => {
                let mut wait = wait.clone();
                self.refuse_bind(&wait);
                if wait.reason == WaitReason::ClaimMissing && self.is_new(consumer) {
                    return;
                }
                self.restart_if_corrected(consumer, None, &mut wait);
                if !self.has_writes() {
                    self.keep_waiting(consumer, preferred, false, &wait);
                }
                return;
            }
            None => {}
        }
        self.unbook_mismatched_templates(consumer, preferred);
        if self.has_writes() || self.hand_over(consumer, &set) {
            return;
        }
        // The webhook pins the pod of a complete set, and may be doing so now.
        let is_done = consumer.waiting.is_none()
            && (preferred.is_empty() || self.is_complete(consumer, preferred));
        if is_done {
            return;
        }
        let is_binding = matches!(self.stage(), Some(Stage::Binding(_)));
        match consumer.waiting {
            Some(pod) if preferred.is_empty() && !is_binding => return self.let_go(consumer, pod),
            Some(pod) if self.ledger.is_routed(pod) => {
                return self.start_routed(consumer, pod, &set);
            }
            _ => {}
        }
        match self.choose(consumer, &set) {
            Ok((to, _)) if self.must_see_pod(consumer, &to.members, Some(&to.node)) => {
                // It has booked nothing, so it must hear when its budgets are spent.
                if let Ok(request) = self.request(consumer, &to.members) {
                    let purchase = schedule::purchase(self.ledger, &request);
                    _ = self.ledger.afford(&request.namespace, &purchase);
                }
            }
            Ok((assignment, note)) => {
                self.warn(consumer, note.as_ref());
                self.book(&assignment, Goal::Start { consumer, note: note.as_ref() });
                self.delete_unused_templates(consumer, &assignment.members);
            }
            Err((members, wait)) => self.wait(consumer, &members, wait, true),
        }
    }

    fn is_new(&mut self, consumer: &Consumer<'_>) -> bool {
        !self.ledger.is_forecast && !self.has_passed(consumer.created, CLAIM_PATIENCE)
    }

    /// The node that we would choose, by the rules that we know. If there is none, the members to wait with.
    pub(super) fn choose(
        &mut self,
        consumer: &Consumer<'a>,
        set: &Set<'a>,
    ) -> Result<Settled<'a>, (Vec<Member<'a>>, Wait)> {
        let preferred = set.choices.first().map_or(&[][..], Vec::as_slice);
        if let Some(unclaimed) = self.assign_unclaimed(consumer, preferred) {
            return unclaimed.map(|it| (it, None)).map_err(|wait| (Vec::new(), wait));
        }
        let mut best = self.settle(consumer, preferred).map_err(|wait| (preferred.to_vec(), wait));
        for members in set.choices.iter().skip(1) {
            let Err((tried, known)) = &best else { break };
            // An idle member that cannot move does not wait with the consumer.
            let is_for_member =
                tried.iter().any(|it| it.claim.is_some_and(|it| consumer.takes_as_any(it)));
            match self.settle(consumer, members) {
                Err(wait)
                    if !is_for_member
                        && (known.reason != WaitReason::NodeAffinity
                            || wait.reason == known.reason) => {}
                other => best = other.map_err(|wait| (members.clone(), wait)),
            }
        }
        best
    }

    /// For a set that finds no node.
    pub(super) fn wait(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
        mut wait: Wait,
        makes_room: bool,
    ) {
        let request = self.least_request(consumer, members).ok().filter(|_| !members.is_empty());
        self.restart_if_corrected(consumer, request.as_ref(), &mut wait);
        if self.has_writes() {
            return;
        }
        if let Some(request) =
            request.filter(|it| makes_room && !it.claims().any(|it| consumer.takes_as_any(it)))
        {
            self.make_room(consumer, &request, members, &mut wait);
        }
        wait.add_advice_beyond_set(consumer);
        self.keep_waiting(consumer, members, self.is_complete(consumer, members), &wait);
    }

    pub(super) fn passed_over(&self) -> &[Name] {
        self.plan.attempt.as_ref().map_or(&[], |attempt| &attempt.passed_over)
    }

    /// Whether a held claim would leave its node for `to` before the launcher has shown all that the VM
    /// needs. Under `deny` no launcher comes until the claims are attached.
    pub(super) fn must_see_pod(
        &self,
        consumer: &Consumer<'_>,
        members: &[Member<'_>],
        to: Option<&Name>,
    ) -> bool {
        let mut named =
            members.iter().filter_map(|member| member.claim).filter(|it| !it.is_template);
        consumer.waiting.is_none()
            && self.ledger.rules.when_not_ready == WhenNotReady::Gate
            && named.any(|claim| claim.home().is_some() && claim.home() != to)
    }

    fn make_room(
        &mut self,
        consumer: &Consumer<'a>,
        request: &Request<'a>,
        members: &[Member<'a>],
        wait: &mut Wait,
    ) {
        let (id, ledger) = (consumer.id(), self.ledger);
        if !self.must_see_pod(consumer, members, None) {
            self.repack(request, wait);
        }
        // An earmark is kept on the claims, so only the one that gives the reason on all of them can have one.
        if request.claims().all(|claim| ledger.reports_on(consumer, claim)) {
            let unheld = request.claims().filter(|claim| claim.home().is_none());
            let since = unheld.filter_map(Claim::ordered_at).chain([consumer.created]).min();
            self.earmark(&Subject::Consumer(id), since, request, wait);
        }
    }

    pub(super) fn is_complete(&self, consumer: &Consumer<'_>, members: &[Member<'_>]) -> bool {
        let id = consumer.id();
        let home = |member: &Member<'_>| {
            member.claim.filter(|claim| claim.is_attached_to(&id))?.home().cloned()
        };
        members
            .first()
            .and_then(home)
            .is_some_and(|node| members.iter().all(|member| home(member).as_ref() == Some(&node)))
    }

    /// The request, unless the workload asks for more than its claims hold.
    pub(super) fn start_request(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Result<Request<'a>, Wait> {
        let request = self.request(consumer, members)?;
        self.check_devices(consumer, members)?;
        let requests = consumer.waiting.map(|pod| &pod.requests);
        let held = request.units(|_| true);
        let is_excess =
            |(name, asked): &(&Name, u64)| self.ledger.is_gpu(name) && *asked > held.get(name);
        if let Some((name, asked)) = requests
            .or(consumer.vmi.map(|vmi| &vmi.devices))
            .filter(|_| !consumer.is_raw())
            .and_then(|it| it.iter().find(is_excess))
        {
            let held = held.get(name);
            let message = match requests {
                Some(_) => format!(
                    "The pod asks for {asked} of {name}, but its claims hold {held}. Ask for no more than that, or enlarge the claims"
                ),
                None => format!(
                    "The VM was started with {asked} of {name}, but its claims have {held} now. Stop it, and start it again"
                ),
            };
            return Err(Wait::new(WaitReason::ClaimTooSmall, message));
        }
        Ok(request)
    }

    pub(super) fn settle(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Result<Settled<'a>, Wait> {
        let mut request = self.start_request(consumer, members)?;
        let requests = consumer.waiting.map(|pod| &pod.requests);
        request.load = match (requests, consumer.vmi) {
            (Some(requests), _) => self.ledger.load(requests),
            (None, vmi) => vmi.map(|vmi| vmi.generous_load()).unwrap_or_default(),
        };
        let mut assigned = schedule::assign(self.ledger, &request);
        if let Some(vmi) = consumer.vmi.filter(|_| requests.is_none() && assigned.is_err()) {
            // The margin is a guess, and must not keep a VM from a node that would do.
            request.load = vmi.load.clone();
            assigned = schedule::assign(self.ledger, &request);
        }
        // On a node that is only busy, the scheduler may preempt other pods for it.
        let is_large_enough = |home: &&Name| {
            self.ledger
                .store
                .named::<Node>(home)
                .is_some_and(|node| request.load.fits_in(&node.allocatable))
        };
        let home = request
            .common_home()
            .filter(is_large_enough)
            .map(|home| (home, schedule::fit(self.ledger, &request, home)));
        match (assigned, home) {
            (Ok(assignment), _) => Ok((assignment, None)),
            (Err(_), Some((home, Err(Misfit::Resource(name))))) => {
                Ok((Assignment::new(&request, home), Some(Wait::short_of(home, &name))))
            }
            (Err(blocked), _) => Err(blocked.into()),
        }
    }

    /// With the CPU and memory that the consumer needs at the least.
    pub(super) fn least_request(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Result<Request<'a>, Wait> {
        Ok(Request { load: self.ledger.least_load(consumer), ..self.request(consumer, members)? })
    }

    pub(super) fn request(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> Result<Request<'a>, Wait> {
        let (ledger, id) = (self.ledger, consumer.id());
        let parts = schedule::parts(ledger, members.iter().cloned())?;

        let workload = consumer.workload();
        let now = self.now;
        let remembered = ledger.rejections_of(&workload, now);
        let written = members
            .iter()
            .filter_map(|member| member.claim)
            .flat_map(|claim| &claim.status.rejected);
        let rejected = self.still_rejected(remembered.map(|it| &it.node).chain(written));

        let sources = consumer.migrating_vmi().into_iter().flat_map(|id| ledger.live_pods(&id));
        let mut request = Request {
            namespace: id.namespace.clone(),
            may_borrow: consumer.borrows()
                && matches!(&parts[..], [only] if only.claim.is_none_or(|it| it.is_template))
                && ledger.can_wake_pods(&id.namespace),
            is_repair: parts.iter().all(Part::is_charged)
                && parts.iter().any(|part| part.claim.is_some_and(Claim::is_lost)),
            topologies: parts
                .iter()
                .filter_map(|part| Topology::of_member(ledger, part.claim?))
                .collect(),
            parts,
            needs: consumer.needs(),
            rejected,
            avoided: sources.filter_map(|pod| pod.node.clone()).collect(),
            priority: policy::consumer_priority(ledger, consumer),
            begun_on: self.begun_on.clone().or_else(|| Some(ledger.first_call(&id)?.node.clone())),
            free_in_loan: match self.begun_on {
                Some(_) => self.free_in_loan,
                None => (ledger.first_call(&id).filter(|call| !call.loan.is_empty()))
                    .map(|call| call.gpus.iter().map(|(_, units)| units).sum()),
            },
            consumer: Some(id),
            ..Request::default()
        };
        request.avoided.extend_from_slice(self.passed_over());
        let has_no_pod = consumer.waiting.is_none() && consumer.placed.is_empty();
        if has_no_pod && ledger.rules.when_not_ready == WhenNotReady::Deny {
            // The node must be chosen before the launcher comes, so the last one stands in for it.
            let uses = request.claims().filter_map(|claim| claim.status.last_use.as_deref());
            request.remembered = uses.filter(|it| self.is_same_start(consumer, it)).collect();
            self.forget_what_cannot_be_met(&mut request);
        }
        Ok(request)
    }

    /// Gives back what a set that cannot start has no use for, and says why it waits.
    pub(super) fn keep_waiting(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
        is_complete: bool,
        wait: &Wait,
    ) {
        let (id, reference) = (consumer.id(), &consumer.reference);
        // Two consumers that each kept a part of their sets could wait for each other for ever.
        let is_whole = is_complete
            || (wait.reason != WaitReason::InUse
                && members
                    .iter()
                    .filter_map(|member| member.claim)
                    .all(|it| it.is_template || it.is_attached_to(&id)));
        // A claim that no node can serve its pod on is idle, and the limits on idle time apply.
        let suits_no_node =
            matches!(wait.reason, WaitReason::NodeAffinity | WaitReason::NodeResources);
        // Borrowers or a placeholder would come back, and be stopped again at the scheduler's next try.
        let was_handed_over =
            members.iter().filter_map(|it| it.claim).any(|it| self.ledger.is_shared_when_idle(it));
        let is_whole =
            is_whole && !(suits_no_node && consumer.waiting.is_some() && !was_handed_over);
        for member in members {
            let Some(claim) = member.claim else {
                self.write(
                    (member.units <= MAX_UNITS.into())
                        .then(|| create_template(member, reference, &[])),
                );
                continue;
            };
            if consumer.takes_as_any(claim) {
                // Another member may do later, and another pod may have a use for this one now.
                let status = (claim.is_attached_to(&id)
                    && (consumer.waiting.is_some() || claim.is_lost())
                    && !(was_handed_over && is_whole && self.may_start_at_home(consumer, members)))
                .then(|| self.detached(claim));
                let write =
                    status.and_then(|status| self.set_status(claim, status, Waiting::Set(None)));
                self.write(write.map(|write| write.guarded(Guard::NotStarted(reference.clone()))));
                continue;
            }
            let gives_back = claim.is_attached_to(&id) && (claim.is_template || !is_whole);
            let status = if gives_back { self.unattached(claim) } else { claim.status.clone() };
            if self.ledger.reports_on(consumer, claim) {
                let guard = gives_back.then(|| Guard::NotStarted(reference.clone()));
                let write = self.set_status(claim, status, Waiting::Set(Some(wait)));
                self.write(write.map(|write| write.guarded(guard)));
            }
        }
        self.delete_unused_templates(consumer, members);
        self.warn(consumer, Some(wait));
        self.write(consumer.waiting.and_then(|pod| self.tell_pod(pod, Some(wait))));
    }

    /// Booked template claims that no longer match the set, since a `for` claim came or the pod surprised us.
    pub(super) fn unbook_mismatched_templates(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) {
        for claim in self
            .ledger
            .claims_of(&consumer.id())
            .filter(|claim| claim.is_template && claim.is_charged())
        {
            if !members
                .iter()
                .any(|member| member.key == claim.meta.key && member.units == claim.status.held)
            {
                let write = self.set_status(claim, self.pending(claim), Waiting::AsItIs);
                self.write(
                    write.map(|write| write.guarded(Guard::NotStarted(consumer.reference.clone()))),
                );
            }
        }
    }

    /// Its template claims that hold nothing and are no part of its set.
    pub(super) fn delete_unused_templates(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) {
        for claim in self
            .ledger
            .claims_of(&consumer.id())
            .filter(|claim| claim.is_template && !claim.is_charged())
        {
            if members.iter().all(|member| member.key != claim.meta.key) {
                self.write(delete_template(claim));
            }
        }
    }
}
