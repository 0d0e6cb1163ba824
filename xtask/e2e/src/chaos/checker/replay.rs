//! Plays a history back in etcd's order, and judges each change and each state that it leads to.

use std::collections::{BTreeMap, BTreeSet};

use super::abandoned::Abandoned;
use super::cards::Reports;
use super::changes;
use super::devices::{self, DeviceJudge};
use super::facts::{Claim, Site, State, owned};
use super::history::{Event, History, Version};
use super::loans;
use super::owners::LastUses;
use super::safety::{exceeded_limits, misstated_booking, names, overbooked_nodes, stopped_work};
use super::takeovers::Takeovers;

const DISPLACED: &str = "idle claims displaced by a lost card";
const CARD_LONG_GONE: &str = "writes judged with a card long gone";
const MOVES_JUDGED: &str = "chosen moves judged by a last use";
const ORDERED_TOGETHER: &str = "members of AllOrNothing orders booked";
const ON_SETS: &str = "pods started on claim sets";
const IN_GANGS: &str = "pods of gangs started";
const LOANS: &str = "loans";
const BORROWERS_STOPPED: &str = "borrowers stopped";
const EXPIRED_STOPPED: &str = "pods stopped on expiry";
const PLACEHOLDERS: &str = "placeholders bound";
/// What every run must have seen.
pub const EXPECTED_OF_IDLE_CLAIMS: [&str; 3] = [LOANS, BORROWERS_STOPPED, PLACEHOLDERS];
/// What a long run must have put to the test.
pub const EXPECTED_TRIALS: [&str; 6] =
    [DISPLACED, CARD_LONG_GONE, MOVES_JUDGED, ORDERED_TOGETHER, ON_SETS, IN_GANGS];

/// What the run knows beside the objects.
#[derive(Default)]
pub struct Testimony {
    /// The pods that our services deleted, as `namespace/name`. No name is used twice.
    pub deleted_pods: BTreeSet<String>,
    /// The nodes that the run took down.
    pub downed_nodes: BTreeSet<String>,
}

impl Testimony {
    pub(super) fn has_deleted(&self, pod: &super::facts::Pod) -> bool {
        self.deleted_pods.contains(&format!("{}/{}", pod.namespace, pod.name))
    }
}

#[derive(Debug, Default)]
pub struct Verdict {
    /// Each with the first revision at which it was seen.
    pub violations: BTreeMap<String, u64>,
    pub counts: BTreeMap<&'static str, u64>,
}

/// The history up to one revision.
struct Replay<'a> {
    site: &'a Site,
    testimony: &'a Testimony,
    consenting: BTreeSet<String>,
    state: State,
    reports: Reports,
    last_uses: LastUses,
    devices: DeviceJudge,
    takeovers: Takeovers,
    abandoned: Abandoned,
    verdict: Verdict,
}

pub fn judge(site: &Site, history: &mut History, testimony: &Testimony) -> Verdict {
    history.events.sort_by_key(|event| event.revision);
    let (state, reports, last_uses, devices, takeovers, abandoned, verdict) = Default::default();
    let mut replay = Replay {
        site,
        testimony,
        consenting: loans::consenting(&history.events),
        state,
        reports,
        last_uses,
        devices,
        takeovers,
        abandoned,
        verdict,
    };
    for events in history.events.chunk_by(|a, b| a.revision == b.revision) {
        let revision = events[0].revision;
        // A list after a gap skips versions.
        let is_next = history.gaps.iter().all(|gap| gap.end != revision);
        let mut found: Vec<_> =
            events.iter().filter_map(|event| replay.apply(event, is_next)).collect();
        let Replay { state, verdict, last_uses, devices, takeovers, abandoned, .. } = &mut replay;
        last_uses.follow(state);
        if history.gaps.iter().any(|gap| gap.contains(&revision)) {
            verdict.count("revisions in a watch's gap", true);
        } else {
            verdict.count("revisions judged", true);
            let mut excesses = state.excesses();
            // An abandoned pod still takes its units of the node.
            found.extend(overbooked_nodes(site, state, &excesses));
            excesses.retain(|it| !abandoned.contains(it.pod));
            verdict.count("revisions within a takeover", !excesses.is_empty());
            found.extend(takeovers.trespassers(state, &excesses));
            found.extend(loans::faults(site, state));
            found.extend(devices.violations());
            found.extend(exceeded_limits(site, state, &excesses));
        }
        for violation in found {
            verdict.violations.entry(violation).or_insert(revision);
        }
    }
    replay.verdict
}

impl Replay<'_> {
    /// Returns the violation that this one object's change is, if any.
    fn apply(&mut self, event: &Event, is_next: bool) -> Option<String> {
        match &event.version {
            Version::Claim(new) => {
                self.takeovers.see(new);
                let old =
                    self.state.claims.insert(event.uid.clone(), new.clone()).unwrap_or_default();
                self.abandoned.see(&old, new, &self.state, &self.testimony.downed_nodes);
                let (promise, fault) = self.claim_changed(&event.uid, &old, new, is_next)?;
                Some(format!("promise {promise}: claim {} {fault}", names([new])))
            }
            Version::Pod(new) => {
                let old =
                    self.state.pods.insert(event.uid.clone(), new.clone()).unwrap_or_default();
                let has_started =
                    old.node.is_empty() && !new.node.is_empty() && !new.units.is_empty();
                let is_particular =
                    self.site.nodes.keys().any(|it| !self.site.suits(it, &new.selector));
                self.verdict.count("gates lifted", old.is_gated && !new.is_gated);
                self.verdict.count("GPU pods started", has_started);
                self.verdict.count("pods bound through the extender", has_started && new.is_routed);
                self.verdict
                    .count("pods started that only some nodes suit", has_started && is_particular);
                self.verdict.count(ON_SETS, has_started && !new.set.is_empty());
                self.verdict.count(IN_GANGS, has_started && !new.gang.is_empty());
                let is_stopped =
                    new.is_deleting && !old.is_deleting && self.testimony.has_deleted(new);
                self.verdict
                    .count(PLACEHOLDERS, !new.stands_for.is_empty() && old.node != new.node);
                self.verdict.count(BORROWERS_STOPPED, is_stopped && new.borrows);
                self.verdict.count(
                    EXPIRED_STOPPED,
                    is_stopped && !new.borrows && !new.units.is_empty() && !new.node.is_empty(),
                );
                stopped_work(new, self.testimony, &self.consenting)
            }
            Version::Inventory(new) => {
                let growth = self.reports.add(new);
                self.verdict.count("cards lost", growth < 0);
                self.verdict.count("cards returned", growth > 0);
                None
            }
            Version::Dra(new) => {
                let old = self.devices.see(&event.uid, Some(new.clone()));
                devices::event(old.as_ref(), new)
                    .into_iter()
                    .for_each(|what| self.verdict.count(what, true));
                devices::changed_cards(old.as_ref(), new).filter(|_| is_next)
            }
            Version::Gone => {
                self.devices.see(&event.uid, None);
                let old = self.state.claims.remove(&event.uid);
                if let Some(old) = &old {
                    let downed = &self.testimony.downed_nodes;
                    self.abandoned.see(old, &Claim::default(), &self.state, downed);
                }
                self.takeovers.see_deleted(old);
                self.state.pods.remove(&event.uid);
                None
            }
        }
    }

    /// The promise that the change breaks, and how.
    fn claim_changed(
        &mut self,
        uid: &str,
        old: &Claim,
        new: &Claim,
        is_next: bool,
    ) -> Option<(u8, String)> {
        let is_moved = old.is_charged() && new.is_held() && old.node != new.node;
        self.verdict.count("bookings", !old.is_charged() && new.is_held());
        self.verdict.count(ORDERED_TOGETHER, new.is_of_order && !old.is_charged() && new.is_held());
        self.verdict.count("moves", is_moved);
        self.verdict.count(LOANS, old.borrowed == 0 && new.borrowed > 0);
        self.verdict.count("claims lost", old.is_held() && new.phase == "Lost");
        changes::kinds(old, new).for_each(|(what, happened)| self.verdict.count(what, happened));
        if !is_next {
            if old.revision != new.revision {
                self.last_uses.forget(uid);
            }
            // It may have moved and become idle unseen.
            let unseen = Claim { phase: old.phase.clone(), consumer: String::new(), ..new.clone() };
            return misstated_booking(new).or_else(|| self.lost_without_cause(&unseen, new));
        }
        misstated_booking(new)
            .or_else(|| changes::fault(old, new))
            .or_else(|| self.lost_without_cause(old, new))
            .or_else(|| self.booked_on_a_lost_card(old, new))
            .or_else(|| self.moved_away_from_its_owner(uid, old, new))
    }

    fn may_lack_a_card(&self, claim: &Claim, time: i64) -> bool {
        let (least, _) = self.reports.bounds(self.site, &claim.node, &claim.class, time);
        least < self.site.capacity(&claim.node, &claim.class)
    }

    /// A lost card takes only idle claims.
    fn lost_without_cause(&mut self, old: &Claim, new: &Claim) -> Option<(u8, String)> {
        let is_excused = self.may_lack_a_card(old, new.seen_at) && old.consumer.is_empty();
        let has_left = new.consumer.is_empty()
            && new.is_charged()
            && new.held == old.held
            && (new.phase == "Lost" || new.node != old.node)
            && new.repacked_at == old.repacked_at;
        self.verdict.count(DISPLACED, old.is_held() && is_excused && has_left);
        let is_newly_lost = new.phase == "Lost" && (old.phase != "Lost" || old.node != new.node);
        (is_newly_lost && !is_excused && !self.testimony.downed_nodes.contains(&new.node))
            .then(|| (6, format!("is Lost on {}, which has not failed", new.node)))
    }

    fn booked_on_a_lost_card(&mut self, old: &Claim, new: &Claim) -> Option<(u8, String)> {
        let (_, most) = self.reports.bounds(self.site, &new.node, &new.class, new.seen_at);
        if most >= self.site.capacity(&new.node, &new.class) {
            return None;
        }
        self.verdict.count(CARD_LONG_GONE, true);
        let had = if old.is_held() && old.node == new.node { old.held } else { 0 };
        // A takeover books units that the VM runs on already.
        let takes_over = self
            .state
            .pods
            .values()
            .any(|pod| (new.is_for(pod) || new.is_member_for(pod)) && pod.node == new.node);
        let held = owned(self.state.held_on(&new.node, &new.class));
        (new.is_held() && new.held > had && held > most && !takes_over).then(|| {
            (
                1,
                format!(
                    "was booked on {}, which has long served {most} and now holds {held}",
                    new.node
                ),
            )
        })
    }

    /// A start, a resize and a claim that has lost its place may go anywhere.
    fn moved_away_from_its_owner(
        &mut self,
        uid: &str,
        old: &Claim,
        new: &Claim,
    ) -> Option<(u8, String)> {
        let is_idle_move = old.phase == "Bound" && new.phase == "Bound" && old.node != new.node;
        let may_be_forced = new.held != old.held
            || self.testimony.downed_nodes.contains(&old.node)
            || self.may_lack_a_card(old, new.seen_at);
        if !is_idle_move || (may_be_forced && new.repacked_at == old.repacked_at) {
            return None;
        }
        let suits = self.last_uses.suits(self.site, uid, &new.node)?;
        self.verdict.count(MOVES_JUDGED, true);
        (!suits).then(|| {
            (
                2,
                format!(
                    "was moved from {} to {}, where its last user cannot run",
                    old.node, new.node
                ),
            )
        })
    }
}

impl Verdict {
    fn count(&mut self, what: &'static str, happened: bool) {
        *self.counts.entry(what).or_default() += u64::from(happened);
    }
}
