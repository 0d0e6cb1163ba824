//! Which GPUBudgets select which namespaces, so that a charge tries no selector.

use std::collections::BTreeSet;

use super::Store;
use crate::objects::{Budget, Name, Namespace, Object, Typed};

/// A namespace, and a GPUBudget.
pub(super) type Pair = (Name, Name);

#[derive(Debug, Default)]
pub(super) struct Selections(BTreeSet<Pair>);

impl Selections {
    /// By name.
    pub fn budgets_of<'a>(&'a self, namespace: &'a Name) -> impl Iterator<Item = &'a Name> {
        let from = self.0.range((namespace.clone(), Name::default())..);
        from.take_while(move |(it, _)| it == namespace).map(|(_, budget)| budget)
    }

    pub fn namespaces_of<'a>(&'a self, budget: &'a Name) -> impl Iterator<Item = &'a Name> {
        self.0.iter().filter(move |(_, it)| it == budget).map(|(namespace, _)| namespace)
    }

    /// Adds the pairs that it lacks, and removes those that it has.
    pub fn toggle(&mut self, pairs: &[Pair]) {
        for pair in pairs {
            if !self.0.remove(pair) {
                self.0.insert(pair.clone());
            }
        }
    }
}

/// The pairs that come or go when one value of an object takes the place of the other.
pub(super) fn changed_pairs(store: &Store, values: [Option<&Object>; 2]) -> Vec<Pair> {
    let selects = |budget: Option<&Budget>, namespace: Option<&Namespace>| {
        budget.zip(namespace).is_some_and(|(it, namespace)| it.selector.selects(&namespace.labels))
    };
    let pair = |namespace: &Namespace, budget: &Budget| {
        (namespace.meta.name().clone(), budget.meta.name().clone())
    };
    let [old, new] = values.map(|it| it.and_then(Budget::within));
    if let Some(budget) =
        old.or(new).filter(|_| old.map(|it| &it.selector) != new.map(|it| &it.selector))
    {
        let differs = |it: &&Namespace| selects(old, Some(it)) != selects(new, Some(it));
        return store.all().filter(differs).map(|it| pair(it, budget)).collect();
    }
    let [old, new] = values.map(|it| it.and_then(Namespace::within));
    let Some(namespace) = old.or(new) else { return Vec::new() };
    let differs = |it: &&Budget| selects(Some(it), old) != selects(Some(it), new);
    store.all().filter(differs).map(|it| pair(namespace, it)).collect()
}
