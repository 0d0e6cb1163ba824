//! What must hold at every revision: promises 1 to 4, and 6.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Claim, Pod, Site, State, total};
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
        let mut found: Vec<_> =
            events.iter().filter_map(|event| verdict.apply(&mut state, event, testimony)).collect();
        if history.gaps.iter().any(|gap| gap.contains(&revision)) {
            verdict.count("revisions in a watch's gap", true);
        } else {
            verdict.count("revisions judged", true);
            found.extend(
                overbooked_nodes(site, &state)
                    .chain(trespassers(&state))
                    .chain(exceeded_limits(site, &state)),
            );
        }
        for violation in found {
            verdict.violations.entry(violation).or_insert(revision);
        }
    }
    verdict
}

impl Verdict {
    /// Returns the violation that this one object's change is, if any.
    fn apply(&mut self, state: &mut State, event: &Event, testimony: &Testimony) -> Option<String> {
        match &event.version {
            Version::Claim(new) => {
                let old = state.claims.insert(event.uid.clone(), new.clone()).unwrap_or_default();
                self.count("bookings", !old.is_charged() && new.is_held());
                self.count("moves", old.is_charged() && new.is_held() && old.node != new.node);
                self.count("claims lost", old.is_held() && new.phase == "Lost");
                forgotten_booking(&old, new, testimony)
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

fn overbooked_nodes<'a>(site: &'a Site, state: &'a State) -> impl Iterator<Item = String> {
    let places: BTreeSet<_> = state
        .claims
        .values()
        .filter(|claim| claim.is_held())
        .map(|claim| (&claim.node, &claim.class))
        .collect();
    places.into_iter().filter_map(|(node, class)| {
        let (held, served) = (total(state.held_on(node, class)), site.capacity(node, class));
        (held > served).then(|| {
            format!(
                "promise 1: {node} serves {served} {class}, but {} hold {held}",
                names(state.held_on(node, class))
            )
        })
    })
}

/// With no node overbooked, a pod that stays within its own claims is on nobody else's units.
fn trespassers(state: &State) -> impl Iterator<Item = String> {
    let mut used = BTreeMap::<_, (u32, &Pod)>::new();
    for pod in state.pods.values().filter(|pod| pod.is_live() && !pod.node.is_empty()) {
        for (class, units) in &pod.units {
            used.entry((&pod.consumer, &pod.node, class)).or_insert((0, pod)).0 += units;
        }
    }
    used.into_iter().filter_map(|((consumer, node, class), (used, pod))| {
        let covers = |claim: &&Claim| claim.is_charged() && (&claim.consumer, &claim.node, &claim.class) == (consumer, node, class);
        let own = total(state.claims.values().filter(covers));
        (used > own).then(|| format!("promise 2: pod {}/{} is on {node} with {used} {class}, where its claims hold {own}", pod.namespace, pod.name))
    })
}

fn exceeded_limits<'a>(site: &'a Site, state: &'a State) -> impl Iterator<Item = String> {
    site.limits.iter().filter_map(|limit| {
        let used = total(state.charged_to(limit));
        (used > limit.units).then(|| {
            format!(
                "promise 3: {} allows {}, but {} cost {used}",
                limit.name,
                limit.units,
                names(state.charged_to(limit))
            )
        })
    })
}

/// A claim that is moved away from under a pod shows as a trespasser.
fn stopped_work(pod: &Pod, testimony: &Testimony) -> Option<String> {
    let name = format!("{}/{}", pod.namespace, pod.name);
    (!pod.node.is_empty() && testimony.deleted_pods.contains(&name))
        .then(|| format!("promise 4: we deleted pod {name}, which was on {}", pod.node))
}

fn forgotten_booking(old: &Claim, new: &Claim, testimony: &Testimony) -> Option<String> {
    // The template claims of a half-written set may be released.
    let is_forgotten =
        old.is_charged() && !new.is_charged() && !new.is_template && !new.is_deleting;
    let is_lost_for_nothing = new.phase == "Lost" && !testimony.downed_nodes.contains(&new.node);
    (is_forgotten || is_lost_for_nothing).then(|| {
        format!("promise 6: claim {} on {} became {:?}", names([new]), old.node, new.phase)
    })
}

fn names<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> String {
    let names: Vec<_> =
        claims.into_iter().map(|claim| format!("{}/{}", claim.namespace, claim.name)).collect();
    names.join(", ")
}
