//! What a change to a class or a budget alters. An edit costs as much as that class or budget has nodes and claims.

use std::collections::BTreeSet;

use super::subject::subjects_of;
use super::{BudgetId, Fact, Ledger};
use crate::objects::{Class, Kind, Name, Namespace, Node, Object, Tenant};

/// Whether all totals must be added up anew, and everything be planned again.
pub(super) fn needs_rebuild(old: Option<&Object>, new: Option<&Object>) -> bool {
    match (old, new) {
        (Some(Object::Class(old)), Some(Object::Class(new))) => {
            let has_placeholders = old.spec.placeholder.is_some() || new.spec.placeholder.is_some();
            (&old.meta.uid, old.meta.is_deleting) != (&new.meta.uid, new.meta.is_deleting)
                || (&old.spec.resource, &old.spec.dra) != (&new.spec.resource, &new.spec.dra)
                // What a claim is charged for its placeholder depends on most of the spec.
                || (has_placeholders && old.spec != new.spec)
        }
        // A cap on priority changes who passes whose earmark, in any namespace.
        (Some(Object::Budget(old)), Some(Object::Budget(new))) => {
            old.max_priority != new.max_priority
                || (new.max_priority.is_some() && old.selector != new.selector)
        }
        (Some(Object::Tenant(_)), Some(Object::Tenant(_))) => false,
        _ => matches!(old.or(new), Some(Object::Class(_) | Object::Budget(_) | Object::Tenant(_))),
    }
}

impl Ledger {
    /// For an object that the store has just replaced. `reselected` has come under its budget, or left it.
    pub(super) fn note_edit(&mut self, old: &Object, reselected: &[Name]) {
        match (old, self.store.object(old.kind(), &old.meta().key)) {
            (Object::Class(old), Some(Object::Class(new))) if old.spec != new.spec => {
                let nodes = self.nodes_of_either(old, new);
                self.stale_nodes.extend(nodes);
                self.touched.announce(Fact::ClassSpec(old.name()));
                self.touched.may_repack = true;
            }
            (Object::Budget(old), Some(Object::Budget(new)))
                if (&old.selector, &old.quotas) != (&new.selector, &new.quotas) =>
            {
                let name = old.meta.name();
                let members =
                    self.selections.namespaces_of(name).chain(reselected).cloned().collect();
                self.note_new_terms(BudgetId::Selector(name.clone()), members);
            }
            (Object::Tenant(old), Some(Object::Tenant(_))) => {
                let Some(top) = old.namespace() else { return };
                let names = self.store.all::<Namespace>().map(|it| it.meta.name());
                let members = names.filter(|it| Tenant::ancestors(it).any(|it| it == top));
                let members = members.cloned().collect();
                self.note_new_terms(BudgetId::Tenant(top), members);
            }
            _ => {}
        }
    }

    fn nodes_of_either(&self, old: &Class, new: &Class) -> Vec<Name> {
        let (was, is) = (&old.spec.selector, &new.spec.selector);
        let all = (was != is).then(|| self.store.all::<Node>()).into_iter().flatten();
        let reselected = all.filter(|it| was.selects(&it.labels) != is.selects(&it.labels));
        let own = self.class_nodes(old.name()).into_iter().flat_map(|it| it.nodes());
        own.chain(reselected.map(|it| it.meta.name())).cloned().collect()
    }

    fn note_new_terms(&mut self, id: BudgetId, namespaces: BTreeSet<Name>) {
        let terms = self.read_budgets(Some(&id));
        self.budgets.extend(terms);
        let mut subjects = Vec::new();
        for (namespace, kind) in
            namespaces.iter().flat_map(|it| Kind::ALL.iter().map(move |kind| (it, *kind)))
        {
            for object in self.store.of_kind_in(kind, namespace) {
                subjects.extend(subjects_of(object).chain(self.placeholder_subject(object)));
            }
        }
        self.touched.subjects.extend(subjects);
    }
}
