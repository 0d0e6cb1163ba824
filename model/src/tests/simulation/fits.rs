//! Whether a waiter could be served now.

use crate::tests::world::objects::GPU;
use crate::tests::world::stored::{Claim, Class, Entry, Node, Pod, Stored};

/// One claim of a set.
pub struct Want<'a> {
    pub class: &'a str,
    pub units: u64,
    /// `None` for a template.
    pub claim: Option<&'a Claim>,
}

impl<'a> Want<'a> {
    pub fn of(claim: &'a Claim) -> Self {
        Self { class: &claim.class, units: claim.units(), claim: Some(claim) }
    }

    fn held_on(&self, node: &Node) -> u64 {
        self.claim.filter(|claim| claim.is_on(&node.name)).map_or(0, |claim| claim.held)
    }
}

/// What a gated pod waits for. `None` if it is judged with its claim set, or if its claims are not to be had, or do not have what it asks for.
pub fn wants<'a>(stored: &'a Stored, pod: &'a Pod) -> Option<Vec<Want<'a>>> {
    if pod.claim_set.is_some() || stored.set_for(pod).is_some() {
        return None;
    }
    let vmi = stored.vmis.values().find(|vmi| vmi.uid == pod.consumer);
    let (vm, consumer) = (vmi.map(|it| it.key.name.as_str()), vmi.map_or(&pod.key, |it| &it.key));
    // A predecessor's pod on a dead node keeps its template claim, and so the name.
    let is_taken = |index: usize| {
        let claim = stored.claims.get(&pod.key.sibling(format!("{}-gpu-{index}", consumer.name)));
        let owner = claim.and_then(|it| it.owner.as_ref()).filter(|it| **it != pod.consumer);
        stored.live_pods().any(|other| Some(&other.consumer) == owner)
    };
    let named = |claim: &'a Claim| {
        let is_free = !claim.is_deleting
            && !claim.is_released()
            && (!claim.is_member
                || (claim.home.is_some()
                    && stored.set_of(claim).is_some_and(|it| it.same_key.is_none())))
            && claim.attached.is_none()
            && (claim.for_vm.is_none() || claim.for_vm.as_deref() == vm);
        (is_free || claim.attached.as_ref() == Some(&pod.consumer)).then(|| Want::of(claim))
    };
    let wants: Vec<_> = if let Some(entries) = &pod.entries {
        let want = |(index, entry): (usize, &'a Entry)| match entry {
            Entry::Named(name) => named(stored.claims.get(&pod.key.sibling(name))?),
            Entry::Template { .. } if is_taken(index) => None,
            Entry::Template { class, count } => Some(Want { class, units: *count, claim: None }),
        };
        entries.iter().enumerate().map(want).collect::<Option<_>>()?
    } else {
        let is_tied = |it: &&Claim| {
            it.key.namespace == pod.key.namespace
                && vm.is_some()
                && it.for_vm.as_deref() == vm
                && it.class == "gpu"
                && (!it.is_released() || it.stops_on_expiry)
        };
        let mut wants =
            stored.all_claims().filter(is_tied).map(named).collect::<Option<Vec<_>>>()?;
        let units = pod.asks(GPU).saturating_sub(wants.iter().map(|it| it.units).sum());
        wants.extend((units > 0).then_some(Want { class: "gpu", units, claim: None }));
        wants
    };
    let has_enough = |class: &Class| {
        let own = wants.iter().filter(|want| want.class == class.name);
        pod.asks(&class.resource) <= own.map(|want| want.units).sum()
    };
    stored.classes.values().all(|class| has_enough(class)).then_some(wants)
}

/// A node that has the units, and that `suits` accepts, if the budgets have room too.
pub fn fitting_node<'a>(
    stored: &'a Stored,
    namespace: &str,
    wants: &[Want<'_>],
    suits: impl Fn(&Node) -> bool,
) -> Option<&'a str> {
    let must_stay = |want: &Want<'_>| {
        let home = want.claim.and_then(|claim| stored.node(claim.home.as_ref()?));
        stored.class(want.class).stays && home.is_some_and(|node| node.is_cordoned)
    };
    let fits = |node: &&Node| {
        suits(node)
            && super::placeholders::surely_fit(stored, wants, node)
            && stored.classes.values().all(|class| has_units(stored, wants, class, node))
    };
    let node = stored.nodes.values().map(|node| &**node).find(fits)?;
    (!wants.iter().any(must_stay) && is_affordable(stored, namespace, wants)).then_some(&node.name)
}

pub fn is_affordable(stored: &Stored, namespace: &str, wants: &[Want<'_>]) -> bool {
    stored.limits().iter().all(|(allowance, most)| {
        let counted = wants.iter().filter(|want| stored.counts(allowance, namespace, want.class));
        let asked: u64 = counted.map(|want| want.units - want.claim.map_or(0, |it| it.held)).sum();
        asked == 0 || stored.used(allowance) + asked <= *most
    })
}

fn has_units(stored: &Stored, wants: &[Want<'_>], class: &Class, node: &Node) -> bool {
    let own: Vec<_> = wants.iter().filter(|want| want.class == class.name).collect();
    if own.is_empty() {
        return true;
    }
    let (name, served) = (Some(&node.name), stored.served(node, &class.resource));
    let coming: u64 = own.iter().map(|want| want.units - want.held_on(node)).sum();
    let own_claims = || own.iter().filter_map(|want| want.claim);
    let of_class = || stored.all_claims().filter(|claim| claim.class == class.name);

    let is_lost = wants.iter().all(|want| want.claim.is_some_and(|it| it.lost_on.is_some()));
    let is_earmarked = !is_lost
        && own_claims().all(|claim| claim.earmark.as_ref() != name)
        && of_class().any(|claim| claim.earmark.as_ref() == name);
    // A Lost claim has the first right to the node that it was on.
    let is_returning = is_lost && own_claims().any(|claim| claim.lost_on.as_ref() == name);
    let lost_here = of_class().filter(|it| it.lost_on.as_ref() == name && !it.is_deleting);
    let kept: u64 = lost_here.map(|it| it.held).filter(|held| *held <= served).sum();
    let kept = if is_returning || coming == 0 { 0 } else { kept };

    stored.is_eligible(class, node)
        && (coming == 0 || !is_earmarked)
        && stored.taken(&node.name, &class.resource) + kept + coming <= served
}
