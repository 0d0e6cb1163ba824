//! The end of a history: once the faults stop, all that fits runs, all that waits says why, and nothing is left behind.

use std::time::Duration;

use gpuclaim_api::annotation::Entry;
use gpuclaim_api::conditions::WAITING;

use super::history::Move;
use super::idle;
use super::judge::limits;
use super::play::Play;
use crate::objects::{Claim, Class, Kind, Name, Needs, Node, Pod, Vm, Vmi};
use crate::tests::world::api::Api;
use crate::tests::world::naive;

/// One claim of a set: its class, its units, and the claim unless it is a template.
pub type Want<'a> = (Name, u64, Option<&'a Claim>);

impl Play {
    pub fn come_to_rest(&mut self) -> Result<(), String> {
        self.make(&Move::Resume)?;
        while !self.on_the_way.is_empty() {
            self.make(&Move::Arrive(0))?;
        }
        self.world.refusing.clear();
        self.run_out()?;
        naive::compare(self.world.engine.ledger())?;
        self.world.check_wakes()?;
        check_waiters(&self.world.api)?;
        idle::check_at_rest(&self.world)?;

        // Promise 6: a new leader finds nothing to do.
        self.world.restart();
        Kind::ALL.iter().for_each(|kind| self.world.deliver(*kind, usize::MAX));
        self.world.check_wakes().map_err(|fault| format!("promise 6: after a restart, {fault}"))?;

        self.clear(&[Kind::Vm, Kind::Vmi, Kind::Pod])?;
        if let Some(claim) = self
            .world
            .api
            .all::<Claim>()
            .find(|it| it.is_template || it.is_protected() || it.status.attached.is_some())
        {
            return Err(format!("a claim outlives all consumers: {claim:?}"));
        }
        self.clear(&[Kind::Claim])?;
        self.world
            .api
            .all::<Class>()
            .find(|class| class.is_protected())
            .map_or(Ok(()), |class| Err(format!("a finalizer is left: {class:?}")))
    }

    fn clear(&mut self, kinds: &[Kind]) -> Result<(), String> {
        for kind in kinds {
            let keys: Vec<_> =
                self.world.api.of_kind(*kind).map(|object| object.meta().key.clone()).collect();
            keys.iter().for_each(|key| self.world.api.remove(*kind, key));
        }
        self.run_out()
    }

    /// Runs until nothing changes and no timer is left.
    fn run_out(&mut self) -> Result<(), String> {
        for _ in 0..400 {
            let before = self.world.api.revision;
            self.round()?;
            if self.world.api.revision == before && self.world.admitted.is_empty() {
                self.world.step();
                match self.world.engine.next_time() {
                    _ if !self.world.outbox.is_empty() => {}
                    Some(time) => {
                        self.world.api.now = time.max(self.world.api.now + Duration::from_millis(1))
                    }
                    None => return Ok(()),
                }
            }
        }
        Err(format!(
            "the cluster never comes to rest: {:?}",
            self.world.api.history.values().filter_map(|it| it.last()).collect::<Vec<_>>()
        ))
    }
}

fn check_waiters(api: &Api) -> Result<(), String> {
    for pod in api.all::<Pod>().filter(|pod| pod.is_gated() && !pod.has_ended) {
        let (key, needs) = (&pod.meta.key, &pod.pending.as_ref().unwrap().needs);
        if pod.claims_ready.as_ref().is_none_or(|it| it.holds() || it.message.is_empty()) {
            return Err(format!("promise 7: the pod {key} waits with no reason"));
        }
        if let Some(node) =
            wants(api, pod).and_then(|wants| fitting_node(api, &key.namespace, &wants, needs))
        {
            return Err(format!("the pod {key} waits, but fits {node}: {:?}", pod.claims_ready));
        }
    }
    if let Some(claim) =
        api.all::<Claim>().find(|claim| claim.is_protected() != claim.status.attached.is_some())
    {
        return Err(format!(
            "only attached claims carry the finalizer, and all of them: {claim:?}"
        ));
    }
    for claim in api
        .all::<Claim>()
        .filter(|claim| claim.home().is_none() && !claim.meta.is_deleting && !claim.is_released())
    {
        let key = &claim.meta.key;
        if claim.status.conditions.get(WAITING).is_none() {
            return Err(format!("promise 7: the claim {key} waits with no reason"));
        }

        let want = [(claim.class.clone(), claim.units(), Some(claim))];
        if let Some(node) = fitting_node(api, &key.namespace, &want, &Needs::default())
            .filter(|_| !is_kept(api, claim) && claim.consumer().is_none())
        {
            return Err(format!("the claim {key} waits, but fits {node}"));
        }
    }
    Ok(())
}

/// Whether a VM has a say in where it goes.
pub fn is_kept(api: &Api, claim: &Claim) -> bool {
    let key = &claim.meta.key;
    let names = |vm: &Vm| {
        vm.meta.namespace() == &key.namespace && vm.named_claims().any(|it| it == key.name)
    };
    claim.for_vm.is_some() || api.all::<Vm>().any(names)
}

/// `None` if its claims are not to be had, or do not have what it asks for.
fn wants<'a>(api: &'a Api, pod: &Pod) -> Option<Vec<Want<'a>>> {
    let (id, key) = (pod.consumer()?, &pod.meta.key);
    let vmi = api.all::<Vmi>().find(|vmi| vmi.id() == id);
    let (vm, consumer) =
        (vmi.and_then(|vmi| vmi.vm.as_ref()), vmi.map_or(key, |vmi| &vmi.meta.key));
    // A predecessor's pod on a dead node keeps its template claim, and so the name.
    let is_taken = |index: usize| {
        let claim = api.get::<Claim>(&key.sibling(format!("{}-gpu-{index}", consumer.name)));
        let owner =
            claim.and_then(Claim::consumer).map(|owner| owner.id()).filter(|owner| *owner != id);
        owner.is_some() && api.all::<Pod>().any(|pod| !pod.has_ended && pod.consumer() == owner)
    };
    let named = |claim: &'a Claim| {
        let is_free = !claim.meta.is_deleting
            && !claim.is_released()
            && claim.status.attached.is_none()
            && (claim.for_vm.is_none() || claim.for_vm.as_ref() == vm);
        (is_free || claim.is_attached_to(&id))
            .then(|| (claim.class.clone(), claim.units(), Some(claim)))
    };
    let wants: Vec<_> = match &pod.annotation {
        Some(claims) => {
            let want = |(index, entry): (usize, &Entry)| match entry {
                Entry::Template { .. } if is_taken(index) => None,
                Entry::Claim(name) => named(api.get(&key.sibling(name))?),
                Entry::Template { class_name, count } => {
                    Some((class_name.into(), (*count).into(), None))
                }
            };
            claims.as_ref().ok()?.entries().iter().enumerate().map(want).collect::<Option<_>>()?
        }
        None => {
            let is_tied = |it: &&Claim| {
                it.meta.namespace() == &key.namespace
                    && vm.is_some()
                    && it.for_vm.as_ref() == vm
                    && it.class == "gpu"
                    && !it.is_released()
            };
            let mut wants =
                api.all::<Claim>().filter(is_tied).map(named).collect::<Option<Vec<_>>>()?;
            let rest = pod
                .requests
                .get(crate::tests::world::objects::GPU)
                .saturating_sub(wants.iter().map(|it| it.1).sum());
            wants.extend((rest > 0).then(|| ("gpu".into(), rest, None)));
            wants
        }
    };
    let has =
        |class: &Class| wants.iter().filter(|it| it.0 == *class.name()).map(|it| it.1).sum::<u64>();
    api.all::<Class>()
        .all(|class| pod.requests.get(&class.spec.resource) <= has(class))
        .then_some(wants)
}

pub fn fitting_node<'a>(
    api: &'a Api,
    namespace: &Name,
    wants: &[Want<'_>],
    needs: &Needs,
) -> Option<&'a Name> {
    for ((budget, limit), most) in
        limits(api).iter().filter(|((budget, _), _)| naive::contains(api, budget, namespace))
    {
        let asked: u64 = wants
            .iter()
            .filter(|it| naive::counts(api, limit, &it.0))
            .map(|it| it.1 - it.2.map_or(0, |claim| claim.status.held))
            .sum();
        if asked > 0 && naive::used(api, budget, limit) + asked > *most {
            return None;
        }
    }
    let home = |want: &Want<'_>| want.2.and_then(Claim::home).cloned();
    let must_stay = |node: &Node| {
        node.is_cordoned
            && wants
                .iter()
                .any(|want| want.0 == "stay" && home(want).as_ref() == Some(node.meta.name()))
    };
    let fits = |node: &&Node| {
        let has_room = |class: &Class| {
            let (name, resource, ours) = (node.meta.name(), &class.spec.resource, || {
                wants.iter().filter(|want| want.0 == *class.name())
            });
            let here = |want: &Want<'_>| {
                want.2.filter(|it| it.home() == Some(name)).map_or(0, |it| it.status.held)
            };
            let coming: u64 = ours().map(|want| want.1 - here(want)).sum();
            let is_saved = api
                .all::<Claim>()
                .any(|it| it.class == *class.name() && it.earmark() == Some(name));
            let is_whole = naive::held(api, name, resource)
                + naive::uncovered(api, resource)
                    .iter()
                    .filter(|it| it.0.place() == Some(name))
                    .map(|it| it.1)
                    .sum::<u64>()
                <= naive::served(api, node, resource);
            ours().next().is_none()
                || (naive::is_eligible(api, class, node)
                    && is_whole
                    && (coming == 0 || !is_saved)
                    && coming <= naive::free(api, node, resource))
        };
        needs.selects(node) && api.all::<Class>().all(has_room)
    };
    api.all::<Node>()
        .find(fits)
        .filter(|_| !api.all::<Node>().any(must_stay))
        .map(|node| node.meta.name())
}
