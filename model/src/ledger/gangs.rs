//! Which pods make a gang, and whether they agree on what each asks for.

use gpuclaim_api::annotation::Entry;

use super::{Ledger, Link};
use crate::objects::{ClaimSet, Gang, Key, Name, Pod};
use crate::words::units;

/// What one pod of a gang asks for, which is the size of a member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Template { class: Name, units: u64 },
    Raw { resource: Name, units: u64 },
}

impl Shape {
    pub fn units(&self) -> u64 {
        let (Self::Template { units, .. } | Self::Raw { units, .. }) = self;
        *units
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Template { class: of, .. } | Self::Raw { resource: of, .. }) = self;
        out.write_str(&units(self.units(), of))
    }
}

impl Pod {
    /// The key of the claim set that is made for its gang.
    pub fn gang_set(&self) -> Option<Key> {
        Some(self.meta.key.sibling(self.gang.as_ref()?.set.clone()))
    }

    /// Whether it counts when the pods of its gang are compared. Kueue's count includes those that have ended.
    pub(crate) fn counts_in_gang(&self) -> bool {
        let is_ours = self.gang.as_ref().is_some_and(|gang| gang.owner.is_some());
        !(self.meta.is_deleting || (self.has_ended && is_ours))
    }
}

impl Ledger {
    /// `None` unless the pod asks for one kind of GPU, and names no claim.
    pub(crate) fn shape_of(&self, pod: &Pod) -> Option<Shape> {
        let gpus = self.gpus(&pod.requests);
        let mut asked = gpus.iter();
        match pod.annotation.as_ref().map(|it| it.as_ref().map(|claims| claims.entries())) {
            _ if pod.claim_set.is_some() => None,
            Some(Ok([Entry::Template { class_name, count }])) => {
                Some(Shape::Template { class: class_name.into(), units: (*count).into() })
            }
            Some(_) => None,
            None => {
                let (resource, units) = asked.next().filter(|_| asked.next().is_none())?;
                Some(Shape::Raw { resource: resource.clone(), units })
            }
        }
    }

    /// With those that have ended, and those that ask for no GPU.
    pub(crate) fn gang_pods(&self, set: &Key) -> impl Iterator<Item = &Pod> + use<'_> {
        self.store.linked(Link::InGang(set.clone()))
    }

    /// A pod of the same gang that has another size or shape.
    pub(crate) fn unlike_pod(&self, pod: &Pod) -> Option<&Pod> {
        let form = |pod: &Pod| (pod.gang.as_ref().map(|gang| gang.size), self.shape_of(pod));
        let own = form(pod);
        self.gang_pods(&pod.gang_set()?).find(|other| other.counts_in_gang() && form(other) != own)
    }

    /// Whether the set was made for a gang of such pods.
    pub(crate) fn is_made_for(&self, set: &ClaimSet, pod: &Pod, gang: &Gang) -> bool {
        let is_its_class = |shape: &Shape| match shape {
            Shape::Template { class, .. } => *class == set.template.class,
            Shape::Raw { resource, .. } => self.resource_of(&set.template.class) == Some(resource),
        };
        set.is_for_gang()
            && set.replicas == gang.size
            && self
                .shape_of(pod)
                .is_some_and(|it| it.units() == set.template.count && is_its_class(&it))
    }
}
