//! What a change to the ledger may matter to.

use std::collections::BTreeSet;

use super::{BudgetId, Limit};
use crate::objects::{ConsumerId, Key, Kind, Name};

/// Something that is planned on its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Consumer(ConsumerId),
    Claim(Key),
    /// A claim's new count, which has a place of its own in the queue.
    Resize(Key),
    Class(Name),
    Node(Name),
    /// A GPUBudget, or a tenant's release.
    Budget(Kind, Key),
    /// A VM or VMI for which KubeVirt is refused.
    Retry(Kind, Key),
}

/// A change that wakes all who wait for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Signal {
    Object(Kind, Key),
    /// The consumer or one of its pods changed.
    Consumer(ConsumerId),
    /// The node, or the use of its GPUs, changed.
    Node(Name),
    /// The node changed or is in trouble, which is all that the claims held there must hear of.
    Health(Name),
    /// One of the class's nodes changed, joined or left.
    Nodes(Name),
    /// CPU, memory or the like came free on one of the class's nodes.
    Room(Name),
    /// Any node changed, or got room for more.
    AnyNode,
    /// A pod with a required anti-affinity changed or is gone.
    AntiAffinity,
    /// A claim in this namespace changed.
    Claims(Name),
    /// More of this budget is used.
    Spent(BudgetId),
    /// A claim of this class has become able, or unable, to have an earmark.
    Earmarks(Name),
    /// No plan has the object booked any more. For a namespace: a write or a booking there has ended.
    Writable(Kind, Key),
}

/// Something countable. When more of it comes free, only waiters whose need it meets are woken.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Supply {
    /// Free units on one node of a class.
    Units(Name),
    /// The same, on a node that is not earmarked.
    OpenUnits(Name),
    /// What repacking could at best bring together on one node of a class.
    Scattered(Name),
    Budget(BudgetId, Limit),
}

#[derive(Debug, Default)]
pub(crate) struct Touched {
    pub subjects: BTreeSet<Subject>,
    pub signals: BTreeSet<Signal>,
    pub supplies: BTreeSet<Supply>,
    pub everything: bool,
}

impl Touched {
    /// The class may have room for a waiter that it had none for.
    pub(super) fn offer_units(&mut self, class: &Name) {
        let supplies = [Supply::Units, Supply::OpenUnits, Supply::Scattered];
        self.supplies.extend(supplies.map(|supply| supply(class.clone())));
    }
}
