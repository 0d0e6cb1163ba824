//! What changes to the ledger have altered, for the engine to wake those who depend on it.

use std::collections::BTreeSet;

use super::store::links;
use super::subject::subjects_of;
use super::{Fact, Signal, Subject, Supply};
use crate::objects::{Name, Object};

#[derive(Debug, Default)]
pub(crate) struct Touched {
    /// Those whose own object has changed.
    pub subjects: BTreeSet<Subject>,
    pub signals: Vec<Signal>,
    /// Budgets that have more room.
    pub supplies: BTreeSet<Supply>,
    /// Nodes that may meet a want now.
    pub nodes: BTreeSet<Name>,
    /// Whether a search for claims to move may end otherwise now.
    pub may_repack: bool,
    pub everything: bool,
}

impl Touched {
    pub(super) fn announce(&mut self, fact: Fact<'_>) {
        self.signals.push(fact.signal());
    }

    /// For the old and for the new value of an object that has changed.
    pub(super) fn add(&mut self, object: &Object) {
        let (kind, key) = (object.kind(), &object.meta().key);
        self.subjects.extend(subjects_of(object));
        self.announce(Fact::Object(kind, key));
        self.announce(Fact::InNamespace(kind, &key.namespace));
        self.announce(Fact::All(kind));
        links(object).iter().for_each(|link| self.announce(Fact::Linked(kind, link)));
        if let Object::Claim(claim) = object {
            self.nodes.extend(claim.status.node.iter().chain(claim.earmark()).cloned());
        }
        self.may_repack |= bears_on_moves(object);
    }
}

/// Whether the object can decide which idle claims may move, and where to. Room on nodes is counted apart.
fn bears_on_moves(object: &Object) -> bool {
    match object {
        Object::Claim(claim) => claim.is_charged() || claim.earmark().is_some(),
        Object::Pod(pod) => pod.consumer().is_some() || pod.anti_affinity.is_some(),
        Object::ClaimSet(_)
        | Object::Node(_)
        | Object::ResourceClaim(_)
        | Object::Slice(_)
        | Object::Vm(_)
        | Object::Vmi(_)
        | Object::Volume(_)
        | Object::VolumeClaim(_) => true,
        _ => false,
    }
}
