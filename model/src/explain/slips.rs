//! Classes and budgets that are valid, but probably not what their author meant.

use std::collections::BTreeSet;

use crate::ledger::{Ledger, Limit};
use crate::objects::{Budget, Class, Namespace, Node};
use crate::words::{capital, listed};

impl Ledger {
    /// Why no node takes a booking of the class, if none does.
    pub fn why_unbookable(&self, class: &Class) -> Option<String> {
        let (name, resource) = (class.name(), &class.spec.resource);
        let mut obstacles = BTreeSet::new();
        for node in self.all::<Node>().filter(|node| node.allocatable.listed(resource).is_some()) {
            obstacles.insert(match self.availability(name, node.meta.name()) {
                None => "outside its nodeSelector".into(),
                Some(it) if it.served == 0 => "without a healthy unit".into(),
                Some(_) => self.closure(name, node, &class.spec.tolerations)?,
            });
        }
        Some(if obstacles.is_empty() {
            format!(
                "No node offers {resource}, so {name} cannot be booked. Check the name against `kubectl gpu discover`"
            )
        } else {
            format!(
                "{name} cannot be booked. The nodes with {resource} are {}. Correct its nodeSelector or tolerations, or those nodes",
                listed(obstacles)
            )
        })
    }

    /// A sentence for each key or selector of a budget that matches nothing.
    pub fn ineffective_budgets(&self) -> Vec<String> {
        let mut slips = Vec::new();
        for (id, terms) in self.budgets() {
            let is_unknown = |limit: &&Limit| matches!(limit, Limit::Class(class) if self.class(class).is_none());
            for limit in terms.limits.keys().filter(is_unknown) {
                slips.push(format!(
                    "{} limits {:.80?}, but there is no such class. Check the spelling against `kubectl get gpuclasses`",
                    capital(id),
                    limit.key()
                ));
            }
        }
        for budget in self.all::<Budget>() {
            if !self.all::<Namespace>().any(|namespace| budget.selector.selects(&namespace.labels))
            {
                slips.push(format!(
                    "GPUBudget {} selects no namespace, so it limits nobody. Correct its namespaceSelector, or label the namespaces",
                    budget.meta.name()
                ));
            }
        }
        slips
    }
}
