//! Makes a claim set for a gang at its first pod, and deletes it when the gang's work has ended.

use std::time::Duration;

use gpuclaim_api::conditions::WaitReason;
use gpuclaim_api::names::{EXCLUDE_FROM_BACKUP_LABEL, GANG_LABEL, MAX_UNITS};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::set::Obstacle;
use super::{Planner, Wait, Warning};
use crate::ledger::{Consumer, Shape, Source};
use crate::objects::{ClaimSet, Gang, Key, Kind, Name, Needs, Pod};
use crate::schedule::{self, Batch, Blocked, Lack, Order, Request};
use crate::wait::MIXED_GROUP;
use crate::{Purpose, Regarding, Write};

/// For how long a set outlives pods that have all succeeded. A Job creates further ones at once.
const GRACE_AFTER_SUCCESS: Duration = Duration::from_secs(5);
/// For how long it outlives any others. A Job retries after 10 s, and then after 20 s.
const GRACE: Duration = Duration::from_secs(30);
/// A leader and its workers are two. Each batch searches all nodes.
const MOST_BATCHES: usize = 4;

/// How a pod of a gang gets its GPUs.
pub(super) enum Supply<'a> {
    Set(&'a ClaimSet),
    NoSetYet(Obstacle),
    PodByPod,
}

impl<'a> Planner<'a> {
    pub(super) fn supply_of(&mut self, pod: &'a Pod, gang: &Gang) -> Supply<'a> {
        let (ledger, key) = (self.ledger, pod.meta.key.sibling(gang.set.clone()));
        let lasting = |reason, message: String| {
            Supply::NoSetYet(Obstacle::Lasting(Wait::new(reason, message)))
        };
        match ledger.get::<ClaimSet>(&key) {
            Some(set) if !set.meta.is_deleting && ledger.is_made_for(set, pod, gang) => Supply::Set(set),
            Some(_) if gang.owner.is_none() => Supply::PodByPod,
            Some(_) => lasting(WaitReason::GangMismatch, format!(
                "GPUClaimSet {} was made for other pods of {} than this one: they differ in gang size or in GPUs, or it is being deleted. This ends when that set is gone; or give all pods of one owner the same",
                gang.set, gang.owner.as_ref().map_or("", |owner| &owner.name)
            )),
            None if !self.needs_a_set(pod, gang) => Supply::PodByPod,
            // No set comes if that one can do without, as when it can run outside all classes.
            None if self.first_pod(&key).is_some_and(|(pod, gang)| !self.needs_a_set(pod, gang)) => Supply::PodByPod,
            None if !matches!(ledger.source(Kind::ClaimSet), Source::Listed | Source::Stale) => lasting(
                WaitReason::ClaimMissing,
                "A gang needs a GPUClaimSet, and gpuclaim cannot list that kind. Ask an administrator to upgrade gpuclaim's CRDs and roles".into(),
            ),
            None => Supply::NoSetYet(self.passing_for(Kind::ClaimSet, &key)),
        }
    }

    /// For a waiting pod whose gang has no set.
    fn needs_a_set(&self, pod: &Pod, gang: &Gang) -> bool {
        let ledger = self.ledger;
        let (Some(shape), Some(pending)) = (ledger.shape_of(pod), &pod.pending) else {
            return false;
        };
        // Those that run would not take members, so the gang would wait for nearly twice its size.
        let has_begun = |other: &Pod| {
            !other.has_ended && !other.meta.is_deleting && !ledger.waits_for_us(other)
        };
        let is_for_classes = match &shape {
            Shape::Template { class, .. } => ledger.class(class).is_some(),
            Shape::Raw { .. } => {
                schedule::nodes_outside_classes(ledger, pod, &pending.needs).is_empty()
            }
        };
        let is_a_gang =
            || ledger.source(Kind::ClaimSet) == Source::Listed && ledger.unlike_pod(pod).is_none();
        is_for_classes
            && shape.units() <= MAX_UNITS.into()
            && (gang.owner.is_some() || is_a_gang())
            && !ledger.gang_pods(&pod.meta.key.sibling(gang.set.clone())).any(has_begun)
    }

    /// The pods of the gang that wait for nobody but us, the oldest first.
    pub(super) fn waiting_pods(&self, set: &Key) -> Vec<&'a Pod> {
        let mut pods: Vec<_> = self.unordered_waiting_pods(set).collect();
        pods.sort_by_key(|pod| pod.meta.created);
        pods
    }

    fn unordered_waiting_pods(&self, set: &Key) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let ledger = self.ledger;
        let waits = |it: &&Pod| {
            !it.has_ended
                && !it.meta.is_deleting
                && ledger.waits_for_us(it)
                && !it.has_foreign_gate()
        };
        ledger.gang_pods(set).filter(waits)
    }

    /// The first few rules of the gang's waiting pods that differ from the consumer's.
    pub(super) fn other_rules_in_gang(
        &self,
        consumer: &Consumer<'a>,
        set: &ClaimSet,
    ) -> Vec<&'a Needs> {
        let Some((own, _)) = consumer.gang().filter(|_| set.is_for_gang()) else {
            return Vec::new();
        };
        let mut others = Vec::new();
        // They only order the members, so the pod need not be planned again when they change.
        self.ledger.unrecorded(|| {
            for rules in self.unordered_waiting_pods(&set.meta.key).filter_map(rules_of) {
                if others.len() < MOST_BATCHES
                    && Some(rules) != rules_of(own)
                    && !others.contains(&rules)
                {
                    others.push(rules);
                }
            }
        });
        others
    }

    /// The pod for which the gang's set is made.
    fn first_pod(&self, set: &Key) -> Option<(&'a Pod, &'a Gang)> {
        let shaped =
            self.unordered_waiting_pods(set).filter(|pod| self.ledger.shape_of(pod).is_some());
        let pod = shaped.min_by_key(|pod| pod.meta.created)?;
        Some((pod, pod.gang.as_deref()?))
    }

    pub(super) fn begin_gang(&mut self, key: &Key) {
        let ledger = self.ledger;
        let Some((pod, gang)) = self.first_pod(key) else { return };
        let regarding = Regarding::new(Kind::Pod, &pod.meta);
        if gang.owner.is_none() && ledger.unlike_pod(pod).is_some() {
            let event = regarding.warning(WaitReason::GangMismatch.as_str(), MIXED_GROUP);
            self.plan.warnings =
                Some(vec![Warning { topic: "mixed".into(), event, is_known: false }]);
        } else if self.needs_a_set(pod, gang)
            && matches!(ledger.source(Kind::ClaimSet), Source::Listed | Source::Stale)
        {
            let set = self.best_class(pod, gang).map(|(_, set)| set);
            self.write(set.map(|set| {
                Write::create(Kind::ClaimSet, key, Purpose::CreateGang, set, regarding)
            }));
        }
    }

    /// The set to create, with how far it is from fitting. A raw pod's resource name may belong to several classes.
    fn best_class(&self, pod: &Pod, gang: &Gang) -> Option<(u8, Value)> {
        let shape = self.ledger.shape_of(pod)?;
        let classes = self.classes_of(&shape);
        let sets = classes.iter().map(|class| new_set(pod, gang, class, shape.units()));
        let distance = |set: &Value| match ClaimSet::deserialize(set) {
            Ok(set) if classes.len() > 1 => self.distance(&set),
            _ => 0,
        };
        sets.map(|set| (distance(&set), set)).min_by_key(|(distance, _)| *distance)
    }

    fn classes_of(&self, shape: &Shape) -> Vec<Name> {
        match shape {
            Shape::Template { class, .. } => vec![class.clone()],
            Shape::Raw { resource, .. } => {
                self.ledger.classes_with(resource).map(|it| it.name().clone()).collect()
            }
        }
    }

    /// 0 if all of the set fits now, 1 if it may later, and else 2.
    fn distance(&self, set: &ClaimSet) -> u8 {
        let Ok(order) = Planner::new(self.ledger, self.now).order_of(set, set.replicas) else {
            return 2;
        };
        match schedule::assign_order(self.ledger, &order) {
            Ok(_) => 0,
            Err(Blocked::NoRoomForOrder { lack: Lack::Room, .. } | Blocked::Budget(_)) => 1,
            Err(_) => 2,
        }
    }

    /// True if the set is deleted.
    pub(super) fn end_gang(&mut self, set: &'a ClaimSet) -> bool {
        let ledger = self.ledger;
        let is_live = |pod: &&Pod| !pod.has_ended && !pod.meta.is_deleting;
        let mut live = ledger
            .gang_pods(&set.meta.key)
            .filter(is_live)
            .filter_map(|pod| Some((pod, pod.gang.as_deref()?)))
            .peekable();
        let is_over = if live.peek().is_none() {
            self.has_outlived_its_pods(set)
        } else if let Some((pod, gang)) =
            live.find(|(pod, gang)| ledger.is_made_for(set, pod, gang))
        {
            (gang.owner.is_none() && ledger.unlike_pod(pod).is_some())
                || self.has_better_class(set, pod, gang)
        } else {
            true
        };
        self.write(is_over.then(|| Write::delete(Kind::ClaimSet, &set.meta, Purpose::DeleteGang)));
        is_over
    }

    fn has_better_class(&self, set: &'a ClaimSet, pod: &Pod, gang: &Gang) -> bool {
        let ledger = self.ledger;
        ledger.shape_of(pod).is_some_and(|shape| self.classes_of(&shape).len() > 1)
            && set.status.placement.is_none()
            && !ledger.members(set).any(|member| member.is_charged())
            && self.best_class(pod, gang).is_some_and(|(distance, _)| distance < self.distance(set))
    }

    fn has_outlived_its_pods(&mut self, set: &'a ClaimSet) -> bool {
        let ledger = self.ledger;
        if ledger
            .members(set)
            .any(|member| member.home().is_some() && member.status.attached.is_some())
        {
            return false;
        }
        let mut pods = ledger.gang_pods(&set.meta.key).filter_map(|pod| pod.gang.as_ref());
        let has_succeeded = pods.by_ref().filter(|gang| gang.has_succeeded).count() >= set.replicas;
        let since = ledger.members(set).filter_map(|member| member.status.idle_since).max();
        let grace = if has_succeeded { GRACE_AFTER_SUCCESS } else { GRACE };
        self.has_passed(since.unwrap_or(Timestamp::MIN), grace)
    }

    /// Gives the order the needs of the pods that wait. Those yet to come are taken to be like the newest.
    pub(super) fn shape_like_gang(&self, order: &mut Order<'a>) {
        let (ledger, set, base) = (self.ledger, order.topology.set, order.batches[0].clone());
        let is_own =
            |pod: &&Pod| pod.gang.as_ref().is_some_and(|gang| ledger.is_made_for(set, pod, gang));
        let mut pods: Vec<_> =
            self.waiting_pods(&set.meta.key).into_iter().filter(is_own).collect();
        pods.extend(ledger.gang_pods(&set.meta.key).filter(is_own).find(|_| pods.is_empty()));
        let Some(newest) = pods.last().copied() else { return };
        order.keeps_apart = newest
            .gang
            .as_ref()
            .is_some_and(|it| it.apart_by.is_some() && it.apart_by == set.spread_key);
        order.batches.clear();
        for pod in pods.into_iter().chain(std::iter::repeat(newest)).take(base.count) {
            let (needs, load) = (rules_of(pod), ledger.load(&pod.requests));
            let alike = order
                .batches
                .iter()
                .position(|it| it.request.needs == needs && it.request.load == load);
            match alike.or((order.batches.len() == MOST_BATCHES).then_some(MOST_BATCHES - 1)) {
                Some(index) => order.batches[index].count += 1,
                None => order.batches.push(Batch {
                    request: Request { needs, load, ..base.request.clone() },
                    count: 1,
                }),
            }
        }
        if order.batches.len() > 1 {
            // Else others could take the only nodes that suit some pod. A leader is usually the larger pod.
            order
                .batches
                .sort_by_cached_key(|it| (schedule::count_suitable(ledger, &it.request), it.count));
        }
    }
}

/// Without its volumes, which are not those of the gang's other pods.
pub(super) fn rules_of(pod: &Pod) -> Option<&Needs> {
    pod.needs.as_ref().map(|needs| &*needs.rules)
}

fn new_set(pod: &Pod, gang: &Gang, class: &Name, units: u64) -> Value {
    let endpoint = Kind::ClaimSet.endpoint();
    let owners = gang.owner.iter().map(
        |it| json!({"apiVersion": it.api_version, "kind": it.kind, "name": it.name, "uid": it.uid}),
    );
    json!({
        "apiVersion": endpoint.api_version(),
        "kind": endpoint.kind,
        "metadata": {
            "namespace": pod.meta.namespace(),
            "name": gang.set,
            "labels": {GANG_LABEL: "true", EXCLUDE_FROM_BACKUP_LABEL: "true"},
            "ownerReferences": Value::from_iter(owners),
        },
        "spec": {"replicas": gang.size, "template": {"className": class, "count": units}, "spreadTopologyKey": gang.apart_by},
    })
}
