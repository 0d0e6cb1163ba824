//! The claims annotation, looked up.

use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::names::CLAIM_SET_ANNOTATION;
use serde_json::Value;

use super::view::View;
use super::{Halt, edit, route};
use crate::objects::{Claim, ClaimSet, Class, ConsumerRef, Key, Name, Pod, Resources, Toleration};
use crate::policy::{self, Unorderable, Unusable, User};
use crate::wait::Wait;
use crate::words::listed;

/// One entry of the annotation.
pub(super) struct Item<'a> {
    pub entry: &'a Entry,
    /// For a template, only if it has been made for this very consumer.
    pub claim: Option<&'a Claim>,
    pub class_name: Option<Name>,
    pub class: Option<&'a Class>,
    /// What a new consumer is given.
    pub units: u64,
    /// What a pod may ask for. That is more while the claim is being resized.
    pub most: u64,
}

pub(super) struct Set<'a>(pub Vec<Item<'a>>);

impl<'a> Set<'a> {
    /// Reads the claims live. A consumer that is not stored yet has no template claims to read.
    pub fn look_up(
        view: &View<'a>,
        claims: &'a Claims,
        consumer: Option<&ConsumerRef>,
    ) -> Result<Self, Halt> {
        let key = |(index, entry): (usize, &Entry)| match entry {
            Entry::Claim(name) => Some(view.key(name)),
            Entry::Template { .. } => consumer.map(|consumer| consumer.template_key(index)),
        };
        let keys: Vec<Option<Key>> = claims.entries().iter().enumerate().map(key).collect();
        view.fetch_claims(&keys.iter().flatten().cloned().collect::<Vec<_>>())?;

        let item = |(entry, key): (&'a Entry, Option<Key>)| {
            let claim = key.and_then(|key| view.get::<Claim>(&key));
            let (claim, class_name, units) = match entry {
                Entry::Claim(_) => {
                    (claim, claim.map(|it| it.class.clone()), claim.map_or(0, Claim::units_to_give))
                }
                Entry::Template { class_name, count } => {
                    let is_own = |claim: &&Claim| {
                        claim.owner.as_deref().zip(consumer).is_some_and(|(a, b)| a.uid == b.uid)
                    };
                    (claim.filter(is_own), Some(class_name.into()), (*count).into())
                }
            };
            let class = class_name.as_ref().map(|name| view.class(name)).transpose()?.flatten();
            let most = match (entry, claim, consumer) {
                (Entry::Claim(_), Some(claim), Some(_)) => claim.units(),
                // A plain pod can wait at the gate until the claim has grown.
                (Entry::Claim(_), Some(claim), None) => claim.units().max(claim.count),
                _ => units,
            };
            Ok(Item { entry, claim, class_name, class, units, most })
        };
        claims.entries().iter().zip(keys).map(item).collect::<Result<_, _>>().map(Self)
    }

    pub fn classes(&self) -> impl Iterator<Item = &'a Class> + Clone {
        self.0.iter().filter_map(|item| item.class)
    }

    pub fn has_dra(&self) -> bool {
        self.classes().any(Class::is_dra)
    }

    /// Those of its classes and claims.
    pub fn tolerations(&self) -> impl Iterator<Item = &'a Toleration> + Clone {
        let own = self.0.iter().filter_map(|item| item.claim).flat_map(Claim::tolerations);
        self.classes().flat_map(|class| &class.spec.tolerations).chain(own)
    }

    /// Whether nothing but the choice of a node stands between it and a start.
    pub fn is_ready(&self, view: &View<'_>, vmi: Option<&ConsumerRef>) -> bool {
        let is_unbooked = |item: &&Item<'_>| item.claim.is_none_or(|claim| !claim.is_charged());
        let orders =
            self.0.iter().filter(is_unbooked).filter_map(|item| Some((item.class?, item.units)));
        self.0.iter().all(|item| item.class.is_some())
            && self.named().all(|claim| route::is_free_for(view, claim, vmi))
            && route::can_order(view, orders)
    }

    /// What a pod with the annotation gets, however it comes to its node.
    pub fn mark_and_tolerate(&self, pod: &Pod, object: &mut Value) {
        edit::mark(object);
        if let Some(pending) = &pod.pending {
            edit::tolerate(object, &pending.needs, self.tolerations());
        }
    }

    /// By resource name, as far as the classes are known.
    pub fn units(&self, of: fn(&Item<'_>) -> u64) -> Resources {
        self.0
            .iter()
            .filter_map(|item| Some((item.class?.spec.resource.clone(), of(item))))
            .collect()
    }

    /// A sentence for each claim or class that does not exist.
    pub fn gaps(&self, view: &View<'_>) -> Vec<String> {
        let gap = |item: &Item<'_>| match (&item.class_name, item.entry) {
            (Some(class), _) => unknown_class(view, class),
            (None, Entry::Claim(name)) if view.get::<ClaimSet>(&view.key(name)).is_some() => {
                format!(
                    "There is no GPUClaim {name}, but a GPUClaimSet of that name. Name it in the annotation {CLAIM_SET_ANNOTATION} instead"
                )
            }
            (None, Entry::Claim(name)) => format!(
                "There is no GPUClaim {name} in namespace {}. Create it first",
                view.namespace
            ),
            (None, Entry::Template { .. }) => String::new(),
        };
        self.0.iter().filter(|item| item.class.is_none()).map(gap).collect()
    }

    /// The claims that it names, as opposed to those made for it.
    pub fn named(&self) -> impl Iterator<Item = &'a Claim> {
        self.0
            .iter()
            .filter(|item| matches!(item.entry, Entry::Claim(_)))
            .filter_map(|item| item.claim)
    }

    /// A sentence for each named claim that this consumer can never have.
    pub fn misuses(&self, vm: Option<&Name>) -> Vec<String> {
        let is_lasting = |it: &Unusable<'_>| !matches!(it, Unusable::Deleting | Unusable::InUse(_));
        let misuse = |claim: &Claim| {
            let obstacle =
                policy::obstacles_to_use(claim, User { vm, ..User::default() }).find(is_lasting)?;
            Some(Wait::unusable(claim, obstacle).message)
        };
        self.named().filter_map(misuse).collect()
    }

    /// For each of its classes. What is booked already needs no entitlement.
    pub fn obstacles_to_order(&self, view: &View<'_>) -> Vec<Unorderable> {
        let mut obstacles = Vec::new();
        for class in self.classes() {
            let items =
                || self.0.iter().filter(|item| item.class_name.as_ref() == Some(class.name()));
            let is_booked = items().all(|item| item.claim.is_some_and(Claim::is_charged));
            let all = view.obstacles_to_order(class, items().map(|item| item.units).sum());
            obstacles.extend(
                all.filter(|it| !(is_booked && matches!(it, Unorderable::NotEntitled { .. }))),
            );
        }
        obstacles
    }

    /// A sentence for each GPU of which a pod asks for more than the set has.
    pub fn excess(&self, view: &View<'_>, requests: &Resources) -> Result<Vec<String>, Halt> {
        let (units, mut faults) = (self.units(|item| item.most), Vec::new());
        for (name, asked) in requests.iter().filter(|(name, asked)| *asked > units.get(name)) {
            if self.has_dra()
                && units.get(name) == 0
                && (view.ledger.looks_like_gpu(name) || view.is_gpu(name)?)
            {
                faults.push(format!("The pod asks for {name}, but its claims give it GPUs through DRA. Remove that from its resources"));
            } else if view.is_gpu(name)? {
                let held = units.get(name);
                faults.push(format!("The pod asks for {asked} of {name}, but its claims have {held}. Ask for no more than that, or name more claims"));
            }
        }
        Ok(faults)
    }
}

pub(super) fn unknown_class(view: &View<'_>, name: &Name) -> String {
    match listed(view.classes().into_iter().map(Class::name)) {
        known if known.is_empty() => {
            format!(
                "There is no GPUClass {name}, and the cluster has no other classes. Ask an administrator to create it"
            )
        }
        known => format!("There is no GPUClass {name}. Choose from {known}"),
    }
}
