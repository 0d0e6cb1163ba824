//! Room that is kept for a pod until the scheduler comes to bind it. It is in no object.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::charges::{Charge, Holder};
use super::{Account, Fact, Ledger, Limit, Touched};
use crate::objects::{Claim, Class, ConsumerId, Name, Resources};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FirstCall {
    pub node: Name,
    /// Beyond what its claims hold there.
    pub gpus: Resources,
    /// Beside those, of the units that idle claims offer there.
    pub loan: Resources,
    /// What it will add to its namespace's budgets.
    pub cost: BTreeMap<Limit, u64>,
    pub priority: i32,
}

#[derive(Debug, Default)]
pub(super) struct FirstCalls {
    by_consumer: BTreeMap<ConsumerId, FirstCall>,
    by_node: BTreeSet<(Name, ConsumerId)>,
}

impl FirstCalls {
    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        self.by_consumer.keys().cloned().map(Holder::FirstCall)
    }

    pub fn charge(&self, id: &ConsumerId) -> Charge {
        let Some(call) = self.by_consumer.get(id) else { return Charge::new() };
        let on_node = (call.gpus.iter())
            .map(|(resource, units)| (Account::Called(call.node.clone(), resource.clone()), units));
        let in_budgets = (call.cost.iter()).map(|(limit, units)| {
            (Account::Namespace(id.namespace.clone(), limit.clone()), *units)
        });
        on_node.chain(in_budgets).map(|(account, units)| (account, units.into())).collect()
    }
}

impl Ledger {
    pub(crate) fn first_call(&self, id: &ConsumerId) -> Option<&FirstCall> {
        self.first_calls.by_consumer.get(id)
    }

    /// The units there on which the pods that `counts` accepts have first call.
    pub(crate) fn called(
        &self,
        node: &Name,
        resource: &Name,
        counts: impl Fn(&ConsumerId, &FirstCall) -> bool,
    ) -> u64 {
        self.calls_on(node)
            .filter(|(id, call)| counts(id, call))
            .map(|(_, call)| call.gpus.get(resource))
            .sum()
    }

    pub(super) fn calls_on<'a>(
        &'a self,
        node: &'a Name,
    ) -> impl Iterator<Item = (&'a ConsumerId, &'a FirstCall)> {
        self.note(Fact::Availability(node));
        let FirstCalls { by_consumer, by_node } = &self.first_calls;
        let there =
            (!by_node.is_empty()).then(|| by_node.range((node.clone(), ConsumerId::default())..));
        there
            .into_iter()
            .flatten()
            .take_while(move |(other, _)| other == node)
            .map(|(_, id)| (id, &by_consumer[id]))
    }

    /// The nodes on which a free unit is not the same to everybody: for a first call, an earmark or a Lost claim.
    pub(crate) fn nodes_with_kept_units(&self) -> impl Iterator<Item = &Name> {
        let holders = self.all::<Class>().flat_map(|class| self.earmark_holders(class.name()));
        let called = self.first_calls.by_node.iter().map(|(node, _)| node);
        called.chain(holders.filter_map(Claim::earmark)).chain(self.store.lost_nodes())
    }

    pub(crate) fn set_first_call(
        &mut self,
        id: &ConsumerId,
        new: Option<FirstCall>,
        now: Timestamp,
    ) -> Touched {
        if self.first_call(id) == new.as_ref() {
            return Touched::default();
        }
        self.recharge(&[Holder::FirstCall(id.clone())].into(), |ledger| {
            let FirstCalls { by_consumer, by_node } = &mut ledger.first_calls;
            if let Some(old) = by_consumer.remove(id) {
                ledger.touched.announce(Fact::Availability(&old.node));
                ledger.stale_nodes.insert(old.node.clone());
                by_node.remove(&(old.node, id.clone()));
            }
            if let Some(new) = new {
                ledger.touched.announce(Fact::Availability(&new.node));
                ledger.stale_nodes.insert(new.node.clone());
                by_node.insert((new.node.clone(), id.clone()));
                by_consumer.insert(id.clone(), new);
            }
        });
        self.catch_up(now)
    }
}
