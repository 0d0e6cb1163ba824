//! Claim sets: no order is left half booked, members share their topology, and what fits is served.

use std::collections::{BTreeMap, BTreeSet};

use super::fits::{Want, fitting_node};
use super::judge::ensure;
use super::owners::Owners;
use crate::objects::Key;
use crate::tests::world::stored::{Claim, ClaimSet, Node, Pod, Stored, items};
use crate::tests::world::sums::tolerates;

/// Who was waiting beside each member when that was booked. It goes by the members alone, not by the
/// placement that the engine stores.
#[derive(Default)]
pub struct Orders {
    /// By the UIDs of both.
    waiting_beside: BTreeMap<String, BTreeSet<String>>,
}

impl Orders {
    pub fn written(&mut self, stored: &Stored, old: &Claim, new: &Claim) {
        let Some(set) = stored.set_of(new).filter(|set| set.is_all_or_nothing) else { return };
        if old.phase == "Pending" && new.phase == "Bound" {
            let others = stored.members(set).filter(|it| it.phase == "Pending" && !it.was_requeued);
            self.waiting_beside.insert(new.uid.clone(), others.map(|it| it.uid.clone()).collect());
        } else if new.held == 0 {
            self.waiting_beside.remove(&new.uid);
        }
    }

    pub fn check_at_rest(&self, stored: &Stored, owners: &Owners) -> Result<(), String> {
        for set in stored.sets.values() {
            ensure(!set.has_placement, || format!("half booked: {} keeps its placement", set.key))?;
            let live = || stored.members(set).filter(|member| !member.is_deleting);
            for booked in live().filter(|member| member.held > 0) {
                let beside = self.waiting_beside.get(&booked.uid);
                let is_left = |it: &&Claim| {
                    it.phase == "Pending"
                        && !it.was_requeued
                        && beside.is_some_and(|all| all.contains(&it.uid))
                };
                if let Some(left) = live().find(is_left) {
                    return Err(format!(
                        "half booked: {} holds units, and {} waits",
                        booked.key, left.key
                    ));
                }
            }
            check_members(stored, set)?;
            check_order(stored, set, owners)?;
        }
        stored
            .live_pods()
            .filter(|pod| pod.waits_for_us())
            .try_for_each(|pod| check_waiter(stored, pod))
    }
}

/// A member that a pod has left on a node may come back there, wherever the others have gone since.
pub fn judge_topology(stored: &Stored, old: &Claim, new: &Claim) -> Result<(), String> {
    let (Some(set), Some(node)) =
        (stored.set_of(new).filter(|set| set.same_key.is_some() && set.replicas > 1), &new.home)
    else {
        return Ok(());
    };
    let value =
        |node: &str| set.same_key.as_ref().and_then(|key| stored.node(node)?.labels[key].as_str());
    let others = stored.members(set).filter(|it| it.key != new.key && !it.is_deleting);
    let values: BTreeSet<_> = others.filter_map(|it| value(it.home.as_ref()?)).collect();
    let has_arrived = !old.is_on(node) && old.attached.is_none();
    ensure(
        !has_arrived || values.is_empty() || value(node).is_none_or(|it| values.contains(it)),
        || format!("topology: {} goes to {node}, and the other members lie in {values:?}", new.key),
    )
}

/// Whether the node has the value of `sameTopologyKey` under which the claim's set lies, if it is in one.
pub fn is_with_its_set(stored: &Stored, claim: &Claim, node: &Node) -> bool {
    let set = stored.set_of(claim).filter(|set| set.replicas > 1 && !claim.is_on(&node.name));
    let Some((set, key)) = set.and_then(|set| Some((set, set.same_key.as_ref()?))) else {
        return true;
    };
    let places = stored.members(set).filter_map(|it| it.home.as_ref().or(it.lost_on.as_ref()));
    places.filter_map(|name| stored.node(name)).all(|it| it.labels[key] == node.labels[key])
}

fn check_members(stored: &Stored, set: &ClaimSet) -> Result<(), String> {
    let (key, all) = (&set.key, stored.members(set).count() as u64);
    let live = || stored.members(set).filter(|member| !member.is_deleting);
    // Workloads that name members by index need those below the number of replicas.
    let is_beyond =
        |key: &Key| (0..set.replicas).all(|index| key.name != format!("{}-{index}", set.key.name));
    let idle = live().filter(|member| member.attached.is_none() && is_beyond(&member.key)).count();
    ensure(all >= set.replicas || set.reason.as_deref() == Some("NameTaken"), || {
        format!("{key} lacks members")
    })?;
    ensure(live().count() as u64 <= set.replicas || idle == 0, || {
        format!("{key} keeps an idle member too many")
    })?;
    ensure(live().all(|member| member.count == set.count), || {
        format!("a member of {key} has another count than its template")
    })?;
    let held = || stored.members(set).filter(|member| member.home.is_some());
    let counted =
        [all, held().count() as u64, held().filter(|it| it.attached.is_some()).count() as u64];
    ensure(counted == set.counts, || format!("{key} says {:?}, and has {counted:?}", set.counts))?;
    let waits = live().any(|member| member.home.is_none() && !member.is_released());
    ensure(!waits || set.reason.is_some(), || format!("promise 7: {key} waits with no reason"))?;
    let has_pod =
        stored.live_pods().any(|pod| stored.set_for(pod).is_some_and(|it| it.uid == set.uid));
    ensure(!set.is_for_gang || has_pod, || format!("{key} has outlived its gang"))
}

/// The sets of gangs go by their pods' needs too, so only those whose pods have none are judged.
fn check_order(stored: &Stored, set: &ClaimSet, owners: &Owners) -> Result<(), String> {
    let mut pending: Vec<_> =
        stored.members(set).filter(|it| it.phase == "Pending" && !it.is_deleting).collect();
    let pods =
        || stored.live_pods().filter(|pod| stored.set_for(pod).is_some_and(|it| it.uid == set.uid));
    let has_needs = set.is_for_gang
        && pods().any(|pod| pod.requests.len() > 2 || pod.spec["nodeSelector"].is_object());
    // So do members that were released and that a workload names, and a VM's members that are booked on their own.
    pending.retain(|it| set.is_all_or_nothing || stored.vms_of(it).next().is_none());
    let named = pending.extract_if(.., |it| it.was_requeued && stored.is_named(it)).count();
    let has_needs = has_needs || (set.is_all_or_nothing && named > 0);
    if pending.is_empty() || has_needs || set.reason.as_deref() == Some("NameTaken") {
        return Ok(());
    }
    let value = |node: &Node| set.same_key.as_ref().map(|key| node.labels[key].to_string());
    let placed = stored.members(set).filter_map(|it| it.home.as_ref().or(it.lost_on.as_ref()));
    let taken: BTreeSet<_> = placed.filter_map(|node| stored.node(node)).map(value).collect();
    // The first of its set may keep to a value that could hold them all.
    if !set.is_all_or_nothing
        && set.same_key.is_some()
        && stored.members(set).all(|it| it.home.is_none())
    {
        return Ok(());
    }
    let needed = if set.is_all_or_nothing { pending.len() } else { 1 };
    let mut room = BTreeMap::<_, usize>::new();
    for node in stored.nodes.values().filter(|node| taken.iter().all(|it| *it == value(node))) {
        let mut members = pending.clone();
        members.sort_by_key(|member| member.earmark.as_ref() != Some(&node.name));
        let fit = |count: &usize| {
            let wants = Vec::from_iter(members[..*count].iter().copied().map(Want::of));
            // A member that is booked on its own keeps to what the users of its set needed.
            let suits =
                |member: &Claim| set.is_all_or_nothing || owners.suits(stored, &member.key, node);
            stored.members(set).all(suits)
                && fitting_node(stored, &set.key.namespace, &wants, |it| it.name == node.name)
                    .is_some()
        };
        *room.entry(value(node)).or_default() += (1..=needed).rfind(fit).unwrap_or(0);
    }
    let all = Vec::from_iter(pending[..needed].iter().copied().map(Want::of));
    let fits = room.values().any(|members| *members >= needed)
        && super::fits::is_affordable(stored, &set.key.namespace, &all);
    ensure(!fits, || format!("idle units: {} waits, but fits {room:?}", set.key))
}

/// A pod does not wait beside an idle member that it could use, nor beside free units if it may go beyond its set.
fn check_waiter(stored: &Stored, pod: &Pod) -> Result<(), String> {
    let Some(set) = stored.set_for(pod).filter(|set| !set.has_expiry && !pod.is_deleting) else {
        return Ok(());
    };
    let (class, key): (_, &Key) = (stored.class("gpu"), &pod.key);
    let suits = |node: &Node| {
        stored.suits(pod, node) && super::placeholders::leave_room_for(stored, pod, node)
    };
    let is_open = |node: &Node| {
        node.is_ready
            && !node.is_cordoned
            && tolerates(items(&class.spec["tolerations"]), node)
            && stored.taken(&node.name, &class.resource) <= stored.served(node, &class.resource)
    };
    let asked = pod.asks(&class.resource);
    let could_use = |it: &&Claim| {
        let node = it.home.as_ref().and_then(|home| stored.node(home));
        it.attached.is_none()
            && !it.is_deleting
            && it.held.min(it.count) >= asked
            && node.is_some_and(|it| is_open(it) && suits(it))
    };
    let is_like_gang =
        !set.is_for_gang || (asked == set.count && pod.gang_size == Some(set.replicas));
    if let Some(member) = stored.members(set).find(could_use).filter(|_| is_like_gang) {
        return Err(format!("promise 2: {key} waits beside the idle member {}", member.key));
    }
    let is_booked = stored.members(set).count() as u64 >= set.replicas
        && stored.members(set).all(|it| it.phase != "Pending" || it.is_deleting);
    let may_go_beyond = !set.is_for_gang
        && (is_booked || !set.is_all_or_nothing)
        && pod.reason.as_deref() != Some("NameTaken");
    let own = stored.all_claims().find(|claim| claim.owner.as_ref() == Some(&pod.consumer));
    let want = [Want { class: "gpu", units: asked, claim: own }];
    match fitting_node(stored, &key.namespace, &want, suits).filter(|_| may_go_beyond) {
        Some(node) => Err(format!("idle units: {key} waits, but fits {node} beyond its set")),
        None => Ok(()),
    }
}
