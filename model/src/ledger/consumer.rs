//! A consumer, put together from its VMI, pods and claims.

use gpuclaim_api::annotation::Entry;
use jiff::Timestamp;

use super::{Ledger, Link, Source};
use crate::WhenNotReady;
use crate::objects::{
    Annotation, Claim, ConsumerId, ConsumerRef, DeviceUse, Gang, Key, Kind, Name, Needs, Pod,
    Resources, Vmi, named_claims,
};

/// A VMI or plain pod that has not ended.
pub(crate) struct Consumer<'a> {
    pub reference: ConsumerRef,
    pub created: Timestamp,
    pub annotation: Option<&'a Annotation>,
    pub claim_set: Option<&'a Name>,
    pub vmi: Option<&'a Vmi>,
    /// A live pod at our gate, or one that is routed to our extender.
    pub waiting: Option<&'a Pod>,
    /// The other live pods: bound, pinned, or none of our business.
    pub placed: Vec<&'a Pod>,
}

impl<'a> Consumer<'a> {
    pub fn id(&self) -> ConsumerId {
        self.reference.id()
    }

    pub fn vm(&self) -> Option<Key> {
        Some(self.reference.key.sibling(self.vmi?.vm.clone()?))
    }

    /// Whether it names neither claims nor a claim set.
    pub fn is_raw(&self) -> bool {
        self.annotation.is_none() && self.claim_set.is_none()
    }

    /// Whether the claim is one member among others that would do as well, since it does not name it.
    pub fn takes_as_any(&self, claim: &Claim) -> bool {
        claim.membership.is_some() && named_claims(self.annotation).next().is_none()
    }

    /// Whether it has agreed to be stopped for a lender.
    pub fn borrows(&self) -> bool {
        self.vmi.map_or_else(|| self.pod().is_some_and(|pod| pod.borrows), |vmi| vmi.borrows)
    }

    /// Its waiting pod, if that is one of a gang.
    pub fn gang(&self) -> Option<(&'a Pod, &'a Gang)> {
        self.waiting.and_then(|pod| Some((pod, pod.gang.as_deref()?)))
    }

    /// The oldest is the least.
    fn age(&self) -> (Timestamp, &Key) {
        (self.created, &self.reference.key)
    }

    /// Its newest pod, which is the waiting one if it has two.
    pub fn pod(&self) -> Option<&'a Pod> {
        self.waiting.or(self.placed.first().copied())
    }

    /// The VMI that is to move into it, if it is the target of a live migration.
    pub fn migrating_vmi(&self) -> Option<ConsumerId> {
        let pod = self.pod()?;
        Some(ConsumerId { uid: pod.vmi.clone().filter(|_| pod.is_migration_target)?, ..self.id() })
    }

    /// Its pod, if that waits for nobody but us.
    pub fn pod_to_start(&self) -> Option<&'a Pod> {
        self.waiting.filter(|pod| !pod.has_foreign_gate() && !pod.meta.is_deleting)
    }

    /// From its pod if there is one, which knows best.
    pub fn requests(&self) -> Resources {
        let pod = self.pod();
        let devices = || self.vmi.map(|vmi| vmi.devices.clone()).unwrap_or_default();
        pod.map_or_else(devices, |pod| pod.requests.clone())
    }

    /// One of [`Self::requests`].
    pub fn asks_for(&self, resource: &Name) -> u64 {
        let requests = self.pod().map(|pod| &pod.requests).or(self.vmi.map(|vmi| &vmi.devices));
        requests.map_or(0, |it| it.get(resource))
    }

    /// The ResourceClaims of ours that it was admitted with.
    pub fn device_uses(&self) -> &'a [DeviceUse] {
        self.pod()
            .map(|pod| &*pod.device_uses)
            .or(self.vmi.map(|vmi| &*vmi.device_uses))
            .unwrap_or_default()
    }

    /// The one for an entry of its annotation.
    pub fn device_use(&self, entry: usize) -> Option<&'a DeviceUse> {
        self.device_uses().iter().find(|it| it.entry == Some(entry))
    }

    pub fn needs(&self) -> Option<&'a Needs> {
        let pending = self.waiting.and_then(|pod| pod.pending.as_ref());
        pending.map(|pending| &pending.needs).or(self.vmi.map(|vmi| &vmi.needs))
    }

    /// What its successors have in common with it.
    pub fn workload(&self) -> Key {
        let owner =
            self.pod().filter(|_| self.vmi.is_none()).and_then(|pod| pod.controller.as_ref());
        let Some(owner) = owner else {
            return self.vm().unwrap_or_else(|| self.reference.key.clone());
        };
        // A StatefulSet's replicas are no successors of each other, and each has its own claims and volumes.
        let replica =
            if owner.kind == "StatefulSet" { self.reference.key.name.as_str() } else { "" };
        self.reference.key.sibling(format!("{replica}/{}", owner.uid))
    }
}

impl Ledger {
    pub(crate) fn consumer(&self, id: &ConsumerId) -> Option<Consumer<'_>> {
        let (waiting, placed): (Vec<_>, Vec<_>) =
            self.live_pods(id).partition(|pod| self.waits_for_us(pod));
        let waiting = waiting.into_iter().min_by_key(|pod| pod.meta.is_deleting);
        let vmi = self.store.linked::<Vmi>(Link::Consumer(id.clone())).find(|vmi| !vmi.has_ended);
        let (kind, meta, annotation, set) = match vmi {
            Some(vmi) => (Kind::Vmi, &vmi.meta, &vmi.annotation, &vmi.claim_set),
            None => {
                let pod = waiting.iter().chain(&placed).find(|pod| pod.is_plain())?;
                (Kind::Pod, &pod.meta, &pod.annotation, &pod.claim_set)
            }
        };
        let (reference, annotation) = (ConsumerRef::new(kind, meta), annotation.as_ref());
        Some(Consumer {
            reference,
            created: meta.created,
            annotation,
            claim_set: set.as_ref(),
            vmi,
            waiting,
            placed,
        })
    }

    pub(crate) fn live_pods(&self, id: &ConsumerId) -> impl Iterator<Item = &Pod> + use<'_> {
        self.store.linked::<Pod>(Link::Consumer(id.clone())).filter(|pod| !pod.has_ended)
    }

    /// The claims attached to the consumer, or made for it.
    pub(crate) fn claims_of(&self, id: &ConsumerId) -> impl Iterator<Item = &Claim> + use<'_> {
        self.store.linked::<Claim>(Link::Consumer(id.clone()))
    }

    pub(crate) fn attached_claims<'a>(
        &'a self,
        id: &ConsumerId,
    ) -> impl Iterator<Item = &'a Claim> {
        self.claims_of(id).filter(|claim| claim.is_attached_to(id))
    }

    /// Whether it has ended and has no live pod, as far as the caches tell.
    pub(crate) fn is_over(&self, consumer: &ConsumerRef) -> bool {
        let id = consumer.id();
        self.source(consumer.kind) == Source::Listed
            && self.consumer(&id).is_none()
            && self.live_pods(&id).next().is_none()
    }

    /// Whether it has ended or is being deleted, though a pod of it may still be live.
    pub(crate) fn is_leaving(&self, consumer: &ConsumerRef) -> bool {
        let object = self.store.object(consumer.kind, &consumer.key);
        self.consumer(&consumer.id()).is_none() || object.is_none_or(|it| it.meta().is_deleting)
    }

    /// Whether the consumer's set is to be settled now.
    pub(crate) fn is_starting(&self, consumer: &Consumer<'_>) -> bool {
        let is_ahead_of_its_pod = |vmi: &Vmi| {
            vmi.node.is_none()
                && !vmi.meta.is_deleting
                && !self.rules.exempts(vmi.meta.namespace())
                && match consumer.claim_set {
                    // Only its launcher shows which member's node will do.
                    Some(_) => self.rules.when_not_ready == WhenNotReady::Deny,
                    None => vmi.annotation.is_some() || self.claims_for(consumer).next().is_some(),
                }
                && !self.books_at_bind(consumer)
        };
        consumer.placed.is_empty()
            && match consumer.waiting {
                Some(_) => consumer.pod_to_start().is_some(),
                None => consumer.vmi.is_some_and(is_ahead_of_its_pod),
            }
    }

    /// Whether it will have a template claim, which holds nothing until the scheduler has chosen a node.
    fn books_at_bind(&self, consumer: &Consumer<'_>) -> bool {
        let mut entries = consumer.annotation.into_iter().flatten().flat_map(|it| it.entries());
        self.route().is_some()
            && self.rules.when_not_ready == WhenNotReady::Gate
            && entries.any(|entry| matches!(entry, Entry::Template { .. }))
            && self.claims_of(&consumer.id()).next().is_none()
    }

    /// What a starting consumer needs beside GPUs, with no margin for a launcher that is yet to come.
    pub(crate) fn least_load(&self, consumer: &Consumer<'_>) -> Resources {
        match consumer.waiting {
            Some(pod) => self.load(&pod.requests),
            None => consumer.vmi.map(|vmi| vmi.load.clone()).unwrap_or_default(),
        }
    }

    /// The claims that are `for` its VM and of a resource name that it asks for.
    pub(crate) fn claims_for<'a>(
        &'a self,
        consumer: &Consumer<'_>,
    ) -> impl Iterator<Item = &'a Claim> + use<'a> {
        let (id, requests) = (consumer.id(), consumer.requests());
        let vm = consumer.vm().filter(|_| consumer.is_raw());
        vm.into_iter().flat_map(|vm| self.store.linked::<Claim>(Link::For(vm))).filter(
            move |claim| {
                (!claim.meta.is_deleting || claim.is_attached_to(&id))
                    && (!claim.is_expired() || claim.stops_on_expiry)
                    && self
                        .resource_of(&claim.class)
                        .is_some_and(|resource| requests.get(resource) > 0)
            },
        )
    }

    /// The claims that it names, and those that are `for` its VM.
    pub(crate) fn chosen_claims<'a>(
        &'a self,
        consumer: &Consumer<'a>,
    ) -> impl Iterator<Item = &'a Claim> + use<'a> {
        let key = consumer.reference.key.clone();
        let named =
            named_claims(consumer.annotation).filter_map(move |name| self.get(&key.sibling(name)));
        named.chain(self.claims_for(consumer))
    }

    /// The consumers whose set may have this claim in it.
    fn possible_users(&self, claim: &Claim) -> impl Iterator<Item = ConsumerId> + use<'_> {
        let link = || Link::Names(claim.meta.key.clone());
        let of_vm =
            claim.for_vm.clone().and_then(|vm| self.store.get::<Vmi>(&claim.meta.key.sibling(vm)));
        let vmis = self.store.linked::<Vmi>(link()).chain(of_vm).map(Vmi::id);
        let of_member = claim.membership.as_ref().and(claim.consumer()).map(ConsumerRef::id);
        vmis.chain(self.store.linked::<Pod>(link()).filter_map(Pod::consumer)).chain(of_member)
    }

    /// The consumers that have the claim in their set, whether or not they have got it.
    pub(crate) fn users<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = Consumer<'a>> {
        let possible_users = self.possible_users(claim).filter_map(|id| self.consumer(&id));
        possible_users.filter(|consumer| self.has_in_set(consumer, claim))
    }

    /// The one consumer whose reason for waiting is shown on the claim.
    pub(crate) fn reporting_consumer(&self, claim: &Claim) -> Option<ConsumerId> {
        if let Some(consumer) = claim.consumer() {
            return Some(consumer.id());
        }
        (self.users(claim).filter(|consumer| self.is_starting(consumer)))
            .min_by(|a, b| a.age().cmp(&b.age()))
            .map(|consumer| consumer.id())
    }

    /// Whether a starting consumer is the [`Self::reporting_consumer`] of a claim in its set.
    pub(crate) fn reports_on(&self, consumer: &Consumer<'_>, claim: &Claim) -> bool {
        match claim.consumer() {
            Some(other) => other.uid == consumer.reference.uid,
            None => self.is_next_for(consumer, claim),
        }
    }

    /// Whether no older consumer waits for the claim.
    pub(crate) fn is_next_for(&self, consumer: &Consumer<'_>, claim: &Claim) -> bool {
        self.is_next_among(consumer, claim, |_| true)
    }

    /// The same, among the consumers that `counts` accepts.
    pub(crate) fn is_next_among(
        &self,
        consumer: &Consumer<'_>,
        claim: &Claim,
        counts: impl Fn(&Consumer<'_>) -> bool,
    ) -> bool {
        let is_ahead = |id: &ConsumerId| {
            let Some(other) = self.consumer(id) else { return false };
            other.age() < consumer.age()
                && counts(&other)
                && !claim.is_attached_to(id)
                && self.is_starting(&other)
                && self.has_in_set(&other, claim)
        };
        // One that is ahead settles it. To depend on all would wake a whole queue for each that joins it.
        match self.unrecorded(|| self.possible_users(claim).find(is_ahead)) {
            Some(id) => !is_ahead(&id),
            None => !self.possible_users(claim).any(|id| is_ahead(&id)),
        }
    }

    /// Whether a claim in its set is `for` another VM, or in use by another consumer which has not ended.
    pub(crate) fn waits_for_another_user(&self, consumer: &Consumer<'_>) -> bool {
        let vm = consumer.vm().map(|vm| vm.name);
        let is_another =
            |user: &ConsumerRef| user.uid != consumer.reference.uid && !self.is_over(user);
        self.chosen_claims(consumer)
            .any(|it| !it.is_open_to(vm.as_ref()) || it.consumer().is_some_and(is_another))
    }

    fn has_in_set(&self, consumer: &Consumer<'_>, claim: &Claim) -> bool {
        let vm = consumer.vm().map(|vm| vm.name);
        let is_named = named_claims(consumer.annotation).any(|name| name == claim.name());
        (is_named && claim.is_open_to(vm.as_ref()))
            || (consumer.takes_as_any(claim) && claim.is_attached_to(&consumer.id()))
            || self.claims_for(consumer).any(|known| known.name() == claim.name())
    }
}
