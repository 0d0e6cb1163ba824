//! What is planned on its own.

use std::collections::BTreeSet;

use super::{Ledger, Link};
use crate::objects::{Claim, ConsumerId, Key, Kind, Name, Object, Pod, Vmi};
use gpuclaim_api::conditions::RESOURCES_HELD;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Consumer(ConsumerId),
    Claim(Key),
    /// A claim's new count, which has a place of its own in the queue.
    Resize(Key),
    /// The ResourceClaims and the fence of a DRA claim, which may be gone.
    Devices(Key),
    /// The placeholders of a claim, which may be gone.
    Placeholder(Key),
    /// A node's annotations against scale-down.
    Protection(Name),
    /// A claim set, or a gang that may need one.
    ClaimSet(Key),
    /// The numbers in a claim set's status, which may lag while its booking may not.
    MemberCount(Key),
    Class(Name),
    Node(Name),
    /// A GPUBudget, or a tenant's release.
    Budget(Kind, Key),
    /// A VM or VMI for which KubeVirt is refused.
    Retry(Kind, Key),
}

/// The subjects that exist because this object does.
pub(super) fn subjects_of(object: &Object) -> impl Iterator<Item = Subject> + use<> {
    let key = || object.meta().key.clone();
    let own = match object {
        Object::Claim(_) => Some(Subject::Claim(key())),
        Object::ClaimSet(_) => Some(Subject::ClaimSet(key())),
        Object::Pod(pod) => pod.consumer().map(Subject::Consumer),
        Object::Vmi(vmi) => Some(Subject::Consumer(vmi.id())),
        Object::Class(_) => Some(Subject::Class(key().name)),
        Object::Inventory(_) => Some(Subject::Node(key().name)),
        Object::Budget(_) | Object::Tenant(_) => Some(Subject::Budget(object.kind(), key())),
        _ => None,
    };
    let further = match object {
        Object::Claim(claim) if claim.is_resizing() => Some(Subject::Resize(key())),
        Object::ClaimSet(_) => Some(Subject::MemberCount(key())),
        Object::Pod(pod) => pod.consumer().and(pod.gang_set()).map(Subject::ClaimSet),
        _ => object.retry().map(|_| Subject::Retry(object.kind(), key())),
    };
    let devices = match object {
        Object::Claim(claim) => (!claim.status.devices.is_empty()).then(key),
        Object::ResourceClaim(it) => it.held_for.as_ref().map(|claim| claim.key.clone()),
        _ => None,
    };
    let protected = match object {
        Object::Claim(claim) => claim.home().cloned(),
        Object::Node(node) => node.protection.is_marked.then(|| key().name),
        _ => None,
    };
    own.into_iter()
        .chain(further)
        .chain(devices.map(Subject::Devices))
        .chain(protected.map(Subject::Protection))
}

impl Ledger {
    pub(crate) fn subjects(&self) -> BTreeSet<Subject> {
        let objects = Kind::ALL.iter().flat_map(|kind| self.store.of_kind(*kind));
        objects
            .flat_map(|object| subjects_of(object).chain(self.placeholder_subject(object)))
            .collect()
    }

    /// Apart from [`subjects_of`], since it depends on a claim's class.
    pub(super) fn placeholder_subject(&self, object: &Object) -> Option<Subject> {
        let key = match object {
            Object::Pod(pod) => &pod.placeholder.as_ref()?.claim.key,
            Object::Claim(claim) if claim.status.conditions.get(RESOURCES_HELD).is_some() => {
                &claim.meta.key
            }
            Object::Claim(claim) if !claim.is_template => {
                self.class(&claim.class)?.spec.placeholder.as_ref().map(|_| &claim.meta.key)?
            }
            _ => return None,
        };
        Some(Subject::Placeholder(key.clone()))
    }

    pub(crate) fn exists(&self, subject: &Subject) -> bool {
        let object = match subject {
            Subject::Consumer(id) => {
                let link = || Link::Consumer(id.clone());
                return self.store.linked::<Pod>(link()).next().is_some()
                    || self.store.linked::<Vmi>(link()).next().is_some();
            }
            Subject::Placeholder(key) => {
                let claim = self.store.object(Kind::Claim, key);
                return self.placeholders_of(key).next().is_some()
                    || claim.is_some_and(|it| self.placeholder_subject(it).is_some());
            }
            Subject::Protection(name)
                if self.store.linked::<Claim>(Link::HeldOn(name.clone())).next().is_some() =>
            {
                return true;
            }
            Subject::Protection(name) => self.store.object(Kind::Node, &Key::cluster(name.clone())),
            Subject::Devices(key) if self.resource_claims_of(key).next().is_some() => return true,
            Subject::Claim(key) | Subject::Resize(key) | Subject::Devices(key) => {
                self.store.object(Kind::Claim, key)
            }
            Subject::ClaimSet(key) if self.gang_pods(key).any(|pod| pod.consumer().is_some()) => {
                return true;
            }
            Subject::ClaimSet(key) | Subject::MemberCount(key) => {
                self.store.object(Kind::ClaimSet, key)
            }
            Subject::Class(name) => self.store.object(Kind::Class, &Key::cluster(name.clone())),
            Subject::Node(name) => self.store.object(Kind::Inventory, &Key::cluster(name.clone())),
            Subject::Budget(kind, key) | Subject::Retry(kind, key) => self.store.object(*kind, key),
        };
        object.is_some_and(|object| subjects_of(object).any(|it| it == *subject))
    }
}
