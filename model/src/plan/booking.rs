//! Turns a chosen node into writes, in stages: finalizers and new claims first, then statuses.

use gpuclaim_api::names::{
    CLAIM_FINALIZER, CLASS_FINALIZER, EXCLUDE_FROM_BACKUP_LABEL, TEMPLATE_CLAIM_LABEL,
};
use serde_json::json;

use super::Planner;
use crate::ledger::Booking;
use crate::objects::{Claim, ConsumerRef, Key, Kind, Name};
use crate::{Purpose, Regarding, Write};

/// One claim of a set, which may not exist yet.
#[derive(Clone)]
pub(super) struct Member<'a> {
    pub key: Key,
    pub class: Name,
    pub units: u64,
    pub claim: Option<&'a Claim>,
}

impl<'a> Member<'a> {
    pub fn of(claim: &'a Claim) -> Self {
        Self {
            key: claim.meta.key.clone(),
            class: claim.class.clone(),
            units: claim.units(),
            claim: Some(claim),
        }
    }
}

impl Planner<'_> {
    /// Books the members in the ledger. True once nothing stands in the way of their statuses.
    pub(super) fn prepare(
        &mut self,
        members: &[Member<'_>],
        node: &Name,
        consumer: Option<&ConsumerRef>,
    ) -> bool {
        let before = self.plan.writes.len();
        for member in members {
            self.book(member, node, consumer.is_some());
            self.protect_class(&member.class);
            match (member.claim, consumer) {
                (None, Some(consumer)) => self.write(create_template(member, consumer, true)),
                (Some(claim), Some(_)) if !claim.is_protected() && !claim.meta.is_deleting => {
                    self.write(add_finalizer(claim))
                }
                _ => {}
            }
        }
        self.plan.writes.len() == before
    }

    /// Charges the member there for as long as this plan's writes are under way.
    pub(super) fn book(&mut self, member: &Member<'_>, node: &Name, is_attached: bool) {
        let (class, node) = (member.class.clone(), Some(node.clone()));
        let booking = Booking { class, node, units: member.units, is_attached };
        self.plan.intent.claims.push((member.key.clone(), booking));
    }

    pub(super) fn protect_class(&mut self, name: &Name) {
        let is_planned = self
            .plan
            .writes
            .iter()
            .any(|write| write.kind == Kind::Class && write.key.name == *name);
        let class = self.ledger.class(name).filter(|class| !self.ledger.is_protected(class));
        if let Some(class) = class.filter(|class| !is_planned && !class.meta.is_deleting) {
            self.write(Write::add_finalizer(
                Kind::Class,
                &class.meta,
                &class.finalizers,
                CLASS_FINALIZER,
            ));
        }
    }
}

fn add_finalizer(claim: &Claim) -> Write {
    Write::add_finalizer(Kind::Claim, &claim.meta, &claim.finalizers, CLAIM_FINALIZER)
}

pub(super) fn remove_finalizer(claim: &Claim) -> Write {
    Write::remove_finalizer(Kind::Claim, &claim.meta, &claim.finalizers, CLAIM_FINALIZER)
}

/// One that is about to be attached has its finalizer from the start, which saves a write.
pub(super) fn create_template(
    member: &Member<'_>,
    consumer: &ConsumerRef,
    is_booked: bool,
) -> Write {
    let (endpoint, owner) = (Kind::Claim.endpoint(), consumer.kind.endpoint());
    let claim = json!({
        "apiVersion": endpoint.api_version(),
        "kind": endpoint.kind,
        "metadata": {
            "namespace": member.key.namespace,
            "name": member.key.name,
            "labels": {TEMPLATE_CLAIM_LABEL: "true", EXCLUDE_FROM_BACKUP_LABEL: "true"},
            "finalizers": Vec::from_iter(is_booked.then_some(CLAIM_FINALIZER)),
            "ownerReferences": [{"apiVersion": owner.api_version(), "kind": owner.kind, "name": consumer.key.name, "uid": consumer.uid, "controller": true}],
        },
        "spec": {"className": member.class, "count": member.units},
    });
    Write::create(Kind::Claim, &member.key, Purpose::CreateTemplate, claim, regarding(consumer))
}

pub(super) fn delete_template(claim: &Claim) -> Option<Write> {
    (!claim.meta.is_deleting)
        .then(|| Write::delete(Kind::Claim, &claim.meta, Purpose::DeleteTemplate))
}

pub(super) fn regarding(consumer: &ConsumerRef) -> Regarding {
    Regarding { kind: consumer.kind, key: consumer.key.clone(), uid: consumer.uid.clone() }
}
