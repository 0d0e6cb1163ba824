//! The ledger, overlaid with what has been read live.

use std::collections::BTreeMap;

use super::Halt;
use crate::Read;
use crate::ledger::Ledger;
use crate::objects::{
    Claim, Class, Key, Kind, Name, Namespace, Object, Pod, Quota, Typed, of_type,
};
use crate::policy::{self, Order, Unorderable};

/// Above this many claims, one list of the namespace is cheaper than a read for each.
const MOST_SINGLE_READS: usize = 4;

/// The reads made for one request.
#[derive(Clone, Debug, Default)]
pub struct Live {
    reads: BTreeMap<Read, Option<Vec<Object>>>,
    /// Pods of the namespace that have just passed admission, and may not be stored yet.
    pub admitted: Vec<Pod>,
}

impl Live {
    /// `None` if the read failed.
    pub fn insert(&mut self, read: Read, found: Option<Vec<Object>>) {
        self.reads.insert(read, found);
    }

    /// Whether a ResourceQuota has been read, so that [`Self::admitted`] matters.
    pub fn has_quota(&self) -> bool {
        self.reads.values().flatten().flatten().any(|object| object.kind() == Kind::Quota)
    }

    pub(super) fn has_failure(&self) -> bool {
        self.reads.values().any(Option::is_none)
    }
}

#[derive(Clone)]
pub(super) struct View<'a> {
    pub ledger: &'a Ledger,
    pub live: &'a Live,
    pub namespace: Name,
    /// Whether the claims that a workload names are taken from the ledger, and not read live.
    pub trusts_claims: bool,
}

impl<'a> View<'a> {
    pub fn key(&self, name: &str) -> Key {
        Key::new(self.namespace.clone(), name)
    }

    /// Halts unless all of these have been tried.
    pub fn fetch(&self, reads: impl IntoIterator<Item = Read>) -> Result<(), Halt> {
        let missing: Vec<_> =
            reads.into_iter().filter(|read| !self.live.reads.contains_key(read)).collect();
        if missing.is_empty() { Ok(()) } else { Err(Halt::Read(missing)) }
    }

    pub fn fetch_claims(&self, keys: &[Key]) -> Result<(), Halt> {
        if self.trusts_claims {
            return Ok(());
        }
        if keys.len() > MOST_SINGLE_READS {
            return self.fetch([self.all_claims()]);
        }
        self.fetch(keys.iter().map(|key| Read::one(Kind::Claim, key)))
    }

    /// Before a refusal: what was created a moment ago must not be called missing.
    pub fn fetch_surroundings(&self) -> Result<(), Halt> {
        self.fetch([
            Read::all(Kind::Class, ""),
            Read::one(Kind::Namespace, &Key::cluster(self.namespace.clone())),
        ])
    }

    /// From a live read if one has succeeded, else from the ledger.
    pub fn get<T: Typed>(&self, key: &Key) -> Option<&'a T> {
        let found = self
            .found(&Read::one(T::KIND, key))
            .or_else(|| self.found(&Read::all(T::KIND, key.namespace.clone())));
        match found {
            Some(objects) => {
                objects.iter().find(|object| object.meta().key == *key).and_then(T::within)
            }
            None => self.ledger.get(key),
        }
    }

    pub fn class(&self, name: &Name) -> Result<Option<&'a Class>, Halt> {
        if self.ledger.class(name).is_none() {
            self.fetch([Read::all(Kind::Class, "")])?;
        }
        Ok(self.get(&Key::cluster(name.clone())))
    }

    /// By name.
    pub fn classes(&self) -> Vec<&'a Class> {
        self.all()
    }

    /// In the whole cluster.
    pub fn all<T: Typed>(&self) -> Vec<&'a T> {
        match self.found(&Read::all(T::KIND, "")) {
            Some(objects) => of_type(objects).collect(),
            None => self.ledger.all().collect(),
        }
    }

    /// The first class with this resource name.
    pub fn class_with(&self, resource: &Name) -> Result<Option<&'a Class>, Halt> {
        if !self.ledger.is_class_resource(resource) && self.ledger.rules.guards(resource) {
            self.fetch([Read::all(Kind::Class, "")])?;
        }
        Ok(self.classes().into_iter().find(|class| class.spec.resource == *resource))
    }

    pub fn is_gpu(&self, resource: &Name) -> Result<bool, Halt> {
        Ok(self.ledger.is_gpu(resource)
            || (resource.contains('/') && self.class_with(resource)?.is_some()))
    }

    /// With booking switched off an order is taken, and waits.
    pub fn obstacles_to_order(
        &self,
        class: &Class,
        units: u64,
    ) -> impl Iterator<Item = Unorderable> + use<> {
        let namespace = self.get::<Namespace>(&Key::cluster(self.namespace.clone()));
        let is_entitled = namespace.is_some_and(Namespace::is_entitled_to_vgpu);
        let order = Order { namespace: &self.namespace, class, units, is_entitled };
        policy::obstacles_to_order(&self.ledger.rules, &order)
            .filter(|it| *it != Unorderable::Disabled)
    }

    pub fn claims_in_namespace(&self) -> Result<Vec<&Claim>, Halt> {
        self.fetch([self.all_claims()])?;
        Ok(match self.found(&self.all_claims()) {
            Some(objects) => of_type(objects).collect(),
            None => self.ledger.store.in_namespace(&self.namespace).collect(),
        })
    }

    /// None if they cannot be read.
    pub fn quotas(&self) -> Result<impl Iterator<Item = &'a Quota> + use<'a>, Halt> {
        let read = Read::all(Kind::Quota, self.namespace.clone());
        self.fetch([read.clone()])?;
        Ok(of_type(self.found(&read).unwrap_or_default()))
    }

    fn all_claims(&self) -> Read {
        Read::all(Kind::Claim, self.namespace.clone())
    }

    fn found(&self, read: &Read) -> Option<&'a [Object]> {
        self.live.reads.get(read)?.as_deref()
    }
}
