//! Books the members of an all-or-nothing order. All are charged through every stage:
//!
//! 1. the members that do not exist yet;
//! 2. the set's `status.placement`, from which a new leader can finish or undo the order;
//! 3. the devices of all members, if those come through DRA, and then the members' statuses;
//! 4. the end of `status.placement`, after which workloads may take the members.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use serde_json::json;

use super::claim_status::Waiting;
use super::members::MOST_WRITES;
use super::{Planner, Wait};
use crate::ledger::{Starving, Subject, Turn};
use crate::objects::{Claim, ClaimSet, Key, Name, Placement};
use crate::schedule::{self, Batch, Member, Misfit, Order, Request, Topology};
use crate::{Purpose, Write, policy};

/// For how long the others keep their units while writes to some members fail.
const PATIENCE: Duration = Duration::from_secs(30);

impl<'a> Planner<'a> {
    /// If the order must wait, its members are told so.
    pub(super) fn order_together(
        &mut self,
        set: &'a ClaimSet,
        pending: &[&'a Claim],
        missing: &[Key],
        obstacle: Option<Wait>,
    ) -> Result<(), Wait> {
        let order = obstacle.map_or_else(|| self.order_of(set, pending.len() + missing.len()), Err);
        let (mut wait, mut earmarks) = match order.as_ref().map(|order| self.nodes_for(order)) {
            Ok(Ok(_)) if let Some(wait) = self.wait_of_all_users(set, pending) => {
                (Wait { misfit: None, ..wait }, Vec::new())
            }
            Ok(Ok(nodes)) => {
                self.begin_order(set, pending, missing, &nodes);
                return Ok(());
            }
            Ok(Err(wait)) => (wait, Vec::new()),
            Err(wait) => (wait.clone(), Vec::new()),
        };
        if let (Ok(order), Some(Misfit::Units), []) = (&order, &wait.misfit, missing) {
            earmarks = self.earmark_order(order, pending).unwrap_or_default();
        }
        if !earmarks.is_empty() {
            wait.message += ". It has waited longest, so nodes are earmarked for it: units that come free there go to no newer order";
        }
        let message = format!(
            "It is booked only together with the other members of GPUClaimSet {}, which says why they wait",
            set.name()
        );
        for (index, member) in pending.iter().enumerate() {
            let earmark = earmarks.get(index).copied().cloned();
            let own = Wait { earmark, ..Wait::new(wait.reason, &message) };
            self.write(self.set_status(member, self.pending(member), Waiting::Set(Some(&own))));
        }
        if let (Ok(order), false) = (&order, self.has_writes()) {
            self.clear_earmarked(order, pending, &wait);
        }
        Err(wait)
    }

    /// For members that were released: why none of the workloads that name them could start. Those would else get the
    /// units back each time that they are released.
    fn wait_of_all_users(&mut self, set: &ClaimSet, pending: &[&'a Claim]) -> Option<Wait> {
        let (ledger, mut first) = (self.ledger, None);
        for member in pending.iter().filter(|it| it.status.requeued_at.is_some()) {
            let Some(user) = ledger.reporting_consumer(member).and_then(|id| ledger.consumer(&id))
            else {
                continue;
            };
            let request = self.least_request(&user, &[Member::of(member)]).ok()?;
            first.get_or_insert(Wait::from(schedule::assign(ledger, &request).err()?));
        }
        first.filter(|_| ledger.users_without_member(&set.meta.key).next().is_none())
    }

    /// What so many more members ask of their nodes.
    pub(super) fn order_of(&mut self, set: &'a ClaimSet, count: usize) -> Result<Order<'a>, Wait> {
        let (ledger, topology) = (self.ledger, Topology::of_order(self.ledger, set));
        let request = Request {
            namespace: set.meta.namespace().clone(),
            parts: schedule::parts(ledger, [Member::of(&set.template)])?,
            priority: policy::claim_priority(ledger, &set.template),
            topologies: vec![topology.clone()],
            ordered_by: Some(set),
            ..Request::default()
        };
        let mut order =
            Order { topology, batches: vec![Batch { request, count }], keeps_apart: false };
        if set.is_for_gang() {
            self.shape_like_gang(&mut order);
        }
        Ok(order)
    }

    pub(super) fn never_fits(&mut self, set: &'a ClaimSet, count: usize) -> Option<Wait> {
        let order = self.order_of(set, count).ok()?;
        schedule::never_fits(self.ledger, &order).map(Wait::from)
    }

    /// Nodes that suit the workloads which are known to want the members are better, but any will do.
    fn nodes_for(&self, order: &Order<'a>) -> Result<Vec<&'a Name>, Wait> {
        let (ledger, set) = (self.ledger, order.topology.set);
        let nodes = schedule::assign_order(ledger, order)?;
        let better = ledger.unrecorded(|| {
            let mut order = Some(order.clone()).filter(|_| !set.is_for_gang())?;
            self.expect_user_of(set, &mut order.batches[0].request).then_some(())?;
            schedule::assign_order(ledger, &order).ok()
        });
        Ok(better.unwrap_or(nodes))
    }

    fn begin_order(
        &mut self,
        set: &ClaimSet,
        pending: &[&Claim],
        missing: &[Key],
        nodes: &[&Name],
    ) {
        let keys = || pending.iter().map(|member| &member.meta.key).chain(missing);
        for (key, node) in keys().zip(nodes) {
            self.charge(&Member { key: key.clone(), ..Member::of(&set.template) }, node, None);
        }
        self.protect_class(&set.template.class);
        missing.iter().take(MOST_WRITES).for_each(|key| self.create_member(set, key));
        if !self.has_writes() {
            let nodes = keys().zip(nodes).map(|(key, node)| (key.name.clone(), (*node).clone()));
            let placement = Placement { decided_at: self.stamp(), nodes: nodes.collect() };
            let write = self.tell_set(set, None, json!({"placement": placement}));
            self.write(write.map(|write| Write { purpose: Purpose::Place, ..write }));
        }
    }

    pub(super) fn finish_order(
        &mut self,
        set: &'a ClaimSet,
        placement: &'a Placement,
        members: &[&'a Claim],
    ) {
        let ledger = self.ledger;
        let placed =
            || members.iter().filter_map(|it| Some((*it, placement.nodes.get(it.name())?)));
        let rest: Vec<_> = placed().filter(|(member, _)| member.is_pending()).collect();
        let nodes: Vec<_> = rest.iter().map(|(_, node)| *node).collect();
        let holders = rest
            .iter()
            .filter_map(|(member, node)| Some((*node, self.holder(&Member::of(member), false)?)));
        let holders = Vec::from_iter(holders);
        let can_finish = !rest.is_empty()
            && self.have_devices(holders.clone())
            && rest.iter().all(|(member, _)| member.count == set.template.count)
            && self.order_of(set, rest.len()).is_ok_and(|order| {
                schedule::may_be_ordered(ledger, &order).is_ok()
                    && schedule::still_fits(ledger, &order, &nodes)
            });
        let is_failing = |member: &Claim| ledger.write_failure(&member.meta.key).is_some();
        let is_stuck = rest.iter().any(|(member, _)| is_failing(member))
            && self.has_passed(placement.decided_at, PATIENCE);
        if !rest.is_empty() && (!can_finish || is_stuck) {
            let booked = placed().filter(|(it, _)| it.is_charged() && it.status.attached.is_none());
            for (member, _) in booked.take(MOST_WRITES) {
                self.write(self.set_status(member, self.pending(member), Waiting::AsItIs));
            }
        }
        if self.has_writes() {
            return;
        }
        if !can_finish {
            let write = self.tell_set(set, None, json!({"placement": null}));
            return self.write(write.map(|write| Write { purpose: Purpose::Place, ..write }));
        }
        self.protect_class(&set.template.class);
        let is_ready = !self.has_writes() && self.secure(holders);
        self.plan.writes.truncate(MOST_WRITES);
        // Once it is stuck, the others are written only after those that fail have passed.
        let mut writes_left = if is_ready { MOST_WRITES } else { 0 };
        for (member, node) in rest {
            self.charge(&Member::of(member), node, None);
            if writes_left > 0 && (!is_stuck || is_failing(member)) {
                let status = self.held(member, node, member.count, None);
                self.write(self.set_status(member, status, Waiting::Set(None)));
                writes_left -= 1;
            }
        }
    }

    /// A node for each member, if the order has starved longest.
    fn earmark_order(&mut self, order: &Order<'a>, pending: &[&'a Claim]) -> Option<Vec<&'a Name>> {
        let (ledger, set) = (self.ledger, order.topology.set);
        let since = pending.iter().filter_map(|member| member.ordered_at()).max()?;
        if !self.has_passed(since, ledger.rules.starvation_after)
            || pending.iter().any(|it| ledger.write_failure(&it.meta.key).is_some())
        {
            return None;
        }
        let subject = Subject::ClaimSet(set.meta.key.clone());
        let turn = Turn::Order(Reverse(order.first().priority), since);
        let starving = Starving { turn, classes: [set.template.class.clone()].into() };
        let is_first = ledger.is_first_to_starve(&subject, &starving);
        let has_one = pending.iter().any(|member| member.earmark().is_some());
        // Of all waiters, this one alone reads its budgets' totals: an earmark ends when they are spent.
        let is_due = is_first
            && ledger.afford(set.meta.namespace(), &order.purchase(ledger)).is_ok()
            && self.may_have_earmark(&subject, &starving, has_one, |it| {
                set.has(it) && it.is_pending()
            });
        self.plan.starving = Some(starving);
        let nodes = is_due.then(|| schedule::nodes_to_earmark(ledger, order)).flatten()?;
        let nodes = in_members_order(nodes, pending);
        for (member, node) in pending.iter().zip(&nodes) {
            // An earmark counts only once it is stored, and until then a newer order could take the node.
            if member.earmark() != Some(node) && schedule::is_wholly_free(ledger, order, node) {
                self.charge(&Member::of(member), node, None);
            }
        }
        Some(nodes)
    }

    /// Moves idle claims off one earmarked node. The earmark keeps the room while the others are cleared.
    fn clear_earmarked(&mut self, order: &Order<'a>, pending: &[&'a Claim], wait: &Wait) {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (node, member) in pending.iter().filter_map(|it| Some((it.earmark()?, *it))) {
            by_node.entry(node).or_default().push(Member::of(member));
        }
        for (node, members) in by_node.into_iter().filter(|_| wait.reason == WaitReason::Capacity) {
            let Ok(parts) = schedule::parts(self.ledger, members) else { return };
            let request = Request { parts, confined_to: Some(node), ..order.first().clone() };
            if !self.has_writes()
                && schedule::fit(self.ledger, &request, node) == Err(Misfit::Units)
            {
                self.repack(&request, wait);
            }
        }
    }
}

/// One node for each member. Each keeps its earmark if that is among them, so that few are written to.
fn in_members_order<'a>(nodes: Vec<&'a Name>, members: &[&Claim]) -> Vec<&'a Name> {
    let mut left = VecDeque::from(nodes);
    let own =
        |member: &&Claim| left.remove(left.iter().position(|it| Some(*it) == member.earmark())?);
    let kept = Vec::from_iter(members.iter().map(own));
    kept.into_iter().filter_map(|own| own.or_else(|| left.pop_front())).collect()
}
