//! What must hold at every revision: promises 1 to 4, and 6.

use std::collections::{BTreeMap, BTreeSet};

use super::changes;
use super::facts::{Claim, Excess, Limit, Pod, Site, State, total};
use super::history::{Event, History, Version};

/// What the run knows beside the objects.
#[derive(Default)]
pub struct Testimony {
    /// The pods that our services deleted, as `namespace/name`. No name is used twice.
    pub deleted_pods: BTreeSet<String>,
    /// The nodes that the run took down.
    pub downed_nodes: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub struct Verdict {
    /// Each with the first revision at which it was seen.
    pub violations: BTreeMap<String, u64>,
    pub counts: BTreeMap<&'static str, u64>,
}

pub fn judge(site: &Site, history: &mut History, testimony: &Testimony) -> Verdict {
    history.events.sort_by_key(|event| event.revision);
    let (mut state, mut verdict) = (State::default(), Verdict::default());
    for events in history.events.chunk_by(|a, b| a.revision == b.revision) {
        let revision = events[0].revision;
        // A list after a gap skips versions.
        let is_next = history.gaps.iter().all(|gap| gap.end != revision);
        let mut found: Vec<_> = events
            .iter()
            .filter_map(|event| verdict.apply(&mut state, event, is_next, testimony))
            .collect();
        if history.gaps.iter().any(|gap| gap.contains(&revision)) {
            verdict.count("revisions in a watch's gap", true);
        } else {
            verdict.count("revisions judged", true);
            let excesses = state.excesses();
            verdict.count("revisions within a takeover", !excesses.is_empty());
            found.extend(overbooked_nodes(site, &state, &excesses));
            found.extend(trespassers(&state, &excesses));
            found.extend(exceeded_limits(site, &state, &excesses));
        }
        for violation in found {
            verdict.violations.entry(violation).or_insert(revision);
        }
    }
    verdict
}

impl Verdict {
    /// Returns the violation that this one object's change is, if any.
    fn apply(
        &mut self,
        state: &mut State,
        event: &Event,
        is_next: bool,
        testimony: &Testimony,
    ) -> Option<String> {
        match &event.version {
            Version::Claim(new) => {
                let old = state.claims.insert(event.uid.clone(), new.clone()).unwrap_or_default();
                self.count("bookings", !old.is_charged() && new.is_held());
                self.count("moves", old.is_charged() && new.is_held() && old.node != new.node);
                self.count("claims lost", old.is_held() && new.phase == "Lost");
                changes::kinds(&old, new).for_each(|(what, happened)| self.count(what, happened));
                let (promise, fault) = misstated_booking(new, testimony)
                    .or_else(|| changes::fault(&old, new).filter(|_| is_next))?;
                Some(format!("promise {promise}: claim {} {fault}", names([new])))
            }
            Version::Pod(new) => {
                let old = state.pods.insert(event.uid.clone(), new.clone()).unwrap_or_default();
                self.count("gates lifted", old.is_gated && !new.is_gated);
                self.count(
                    "GPU pods started",
                    old.node.is_empty() && !new.node.is_empty() && !new.units.is_empty(),
                );
                stopped_work(new, testimony)
            }
            Version::Gone => {
                state.claims.remove(&event.uid);
                state.pods.remove(&event.uid);
                None
            }
        }
    }

    fn count(&mut self, what: &'static str, happened: bool) {
        *self.counts.entry(what).or_default() += u64::from(happened);
    }
}

fn overbooked_nodes(site: &Site, state: &State, excesses: &[Excess]) -> Vec<String> {
    let held = state.claims.values().filter(|claim| claim.is_held());
    let places: BTreeSet<_> = held.map(|claim| (&claim.node, &claim.class)).collect();
    let violation = |(node, class): (&String, &String)| {
        let (held, served) = (total(state.held_on(node, class)), site.capacity(node, class));
        let here = excesses.iter().filter(|it| it.pod.node == *node && it.class == class);
        let unbooked: u32 = here.map(|excess| excess.units).sum();
        (held + unbooked > served).then(|| {
            let holders = names(state.held_on(node, class));
            format!("promise 1: {node} serves {served} {class}, but {holders} hold {held}, and {unbooked} more are in use")
        })
    };
    places.into_iter().filter_map(violation).collect()
}

/// With no node overbooked, a pod that stays within its own claims is on nobody else's units.
///
/// A takeover is two writes, and between them neither claim holds the units. They still count against the
/// node and the budgets, and the takeover must be over when the cluster is at rest.
fn trespassers(state: &State, excesses: &[Excess]) -> Vec<String> {
    let violation = |Excess { pod, class, units }: &Excess| {
        let takes_over = |claim: &Claim| {
            claim.is_for(pod)
                && claim.class == *class
                && claim.consumer.is_empty()
                && claim.count >= *units
        };
        let gives_way = |claim: &Claim| claim.is_template_of(pod) && claim.held < claim.count;
        let claims = || state.claims.values();
        (!(claims().any(takes_over) && claims().any(gives_way))).then(|| {
            format!("promise 2: pod {}/{} is on {} with {units} {class} more than its claims hold there", pod.namespace, pod.name, pod.node)
        })
    };
    excesses.iter().filter_map(violation).collect()
}

fn exceeded_limits(site: &Site, state: &State, excesses: &[Excess]) -> Vec<String> {
    let violation = |limit: &Limit| {
        let within = excesses.iter().filter(|it| limit.counts(&it.pod.namespace, it.class));
        let unbooked: u32 = within.map(|excess| excess.units).sum();
        let used = total(state.charged_to(limit));
        (used + unbooked > limit.units).then(|| {
            let holders = names(state.charged_to(limit));
            format!("promise 3: {} allows {}, but {holders} cost {used}, and {unbooked} more are in use", limit.name, limit.units)
        })
    };
    site.limits.iter().filter_map(violation).collect()
}

fn misstated_booking(claim: &Claim, testimony: &Testimony) -> Option<(u8, String)> {
    if claim.phase == "Lost" && !testimony.downed_nodes.contains(&claim.node) {
        return Some((6, format!("is Lost on {}, which has not failed", claim.node)));
    }
    let is_wrong = claim.held == 0 || (claim.is_template && claim.held > claim.count);
    (claim.is_charged() && is_wrong)
        .then(|| (6, format!("of {} says that it holds {}", claim.count, claim.held)))
}

/// A claim that is moved away from under a pod shows as a trespasser.
fn stopped_work(pod: &Pod, testimony: &Testimony) -> Option<String> {
    let name = format!("{}/{}", pod.namespace, pod.name);
    (!pod.node.is_empty() && testimony.deleted_pods.contains(&name))
        .then(|| format!("promise 4: we deleted pod {name}, which was on {}", pod.node))
}

fn names<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> String {
    let names: Vec<_> =
        claims.into_iter().map(|claim| format!("{}/{}", claim.namespace, claim.name)).collect();
    names.join(", ")
}
