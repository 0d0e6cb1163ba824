//! The nodes that a claim set's `sameTopologyKey` leaves to its members.

use std::collections::BTreeMap;

use crate::ledger::Ledger;
use crate::objects::{Claim, ClaimSet, Name, Needs, Node, Requirement, Term};

#[derive(Clone)]
pub(crate) struct Topology<'a> {
    pub set: &'a ClaimSet,
    /// The values of the set's `sameTopologyKey` that will do. `None` if any will.
    pub values: Option<Vec<&'a Name>>,
}

impl<'a> Topology<'a> {
    /// For a claim that gets a node on its own. `None` unless it is a member of a set with a topology key.
    pub fn of_member(ledger: &'a Ledger, member: &'a Claim) -> Option<Self> {
        let set =
            ledger.set_of(member).filter(|it| it.same_key.is_some() || it.spread_key.is_some())?;
        let values = set.same_key.as_ref().filter(|_| set.replicas > 1).and_then(|key| {
            taken_value(ledger, set, key, Some(member)).or_else(|| large_enough(ledger, set, key))
        });
        Some(Self { set, values })
    }

    /// For the members that an all-or-nothing order adds.
    pub fn of_order(ledger: &'a Ledger, set: &'a ClaimSet) -> Self {
        let values = set.same_key.as_ref().and_then(|key| taken_value(ledger, set, key, None));
        Self { set, values }
    }

    pub fn allows(&self, node: &Node) -> bool {
        let is_listed = |value| self.values.as_ref().is_none_or(|it| it.contains(&value));
        self.set.same_key.as_ref().is_none_or(|key| node.labels.get(key).is_some_and(is_listed))
    }

    /// The only value that will do.
    pub fn value(&self) -> Option<&'a Name> {
        self.values.as_ref().filter(|values| values.len() == 1).map(|values| values[0])
    }

    /// [`Self::allows`], for a want.
    pub(super) fn rule(&self) -> Option<Needs> {
        let rule = Requirement {
            key: self.set.same_key.clone()?,
            operator: if self.values.is_some() { "In" } else { "Exists" }.into(),
            values: self.values.iter().flatten().copied().cloned().collect(),
        };
        let term = Term { match_expressions: vec![rule], ..Term::default() };
        Some(Needs { terms: Some(vec![term]), ..Needs::default() })
    }
}

/// The value under which the set lies already. A member whose node is down, or has too few units left, does not hold itself there.
fn taken_value<'a>(
    ledger: &'a Ledger,
    set: &'a ClaimSet,
    key: &Name,
    moving: Option<&Claim>,
) -> Option<Vec<&'a Name>> {
    let value_at = |member: &'a Claim| {
        // Only a read of the object wakes us when it changes.
        ledger.get::<Claim>(&member.meta.key);
        let node = ledger.store.named::<Node>(ledger.place_of(member)?)?;
        let is_moving = moving.is_some_and(|it| it.meta.key == member.meta.key);
        let is_too_small = |resource| ledger.served(node, resource) < member.units();
        let has_failed = || {
            node.down_since.is_some() || ledger.resource_of(&member.class).is_some_and(is_too_small)
        };
        let value = node.labels.get(key).filter(|_| !(is_moving && has_failed()))?;
        // While it is on its way to another value, nobody can tell where the set will lie.
        let old = member.home().and_then(|home| ledger.node_label(home, key));
        Some(Vec::from_iter(old.is_none_or(|old| old == value).then_some(value)))
    };
    let members = || ledger.members(set).filter(|member| !member.meta.is_deleting);
    // One member settles it. To depend on all would wake every waiting member for each that is booked.
    match ledger.unrecorded(|| members().find(|member| value_at(member).is_some())) {
        Some(member) => value_at(member),
        None => members().find_map(value_at),
    }
}

/// The values whose nodes could hold all replicas, since the first member decides for the rest. `None` if none could.
fn large_enough<'a>(ledger: &'a Ledger, set: &ClaimSet, key: &Name) -> Option<Vec<&'a Name>> {
    ledger.depend_on_capacity();
    let mut room = BTreeMap::<_, u64>::new();
    ledger.unrecorded(|| {
        for (name, it) in
            ledger.class_nodes(&set.template.class).into_iter().flat_map(|it| it.iter())
        {
            let node = ledger.store.named::<Node>(name).filter(|node| set.template.selects(node));
            if let Some(value) = node.and_then(|node| node.labels.get(key)) {
                *room.entry(value).or_default() += it.served / set.template.count.max(1);
            }
        }
    });
    room.retain(|_, members| *members >= set.replicas as u64);
    (!room.is_empty()).then(|| room.into_keys().collect())
}
