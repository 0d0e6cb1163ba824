//! Budgets with their use, as tenants may see them: totals, and no word of who uses them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ledger::{BudgetId, Ledger, Source, Terms};
use crate::objects::{Kind, Name, Namespace, Tenant};

/// The ConfigMap in which a namespace is told of the budgets that contain it.
pub mod notice {
    pub const NAME: &str = "gpuclaim-budget";
    /// Its value is a JSON list of [`super::BudgetView`].
    pub const KEY: &str = "budgets.json";
    /// The label and value that mark one as the controller's own.
    pub const MARK: (&str, &str) = ("app.kubernetes.io/managed-by", "gpuclaim-controller");

    pub fn is_ours(map: &k8s_openapi::api::core::v1::ConfigMap) -> bool {
        map.metadata.labels.iter().flatten().any(|(key, value)| (&**key, &**value) == MARK)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum BudgetKind {
    Tenant,
    GPUBudget,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct BudgetView {
    pub kind: BudgetKind,
    pub name: Name,
    /// The nearest tenant above this one that limits GPUs too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Name>,
    /// By class, resource name or `total`.
    pub limits: BTreeMap<Name, Allowance>,
    /// Why it cannot be read, in words that follow its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Allowance {
    pub limit: u64,
    pub used: u64,
}

impl Allowance {
    pub fn left(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }
}

impl BudgetView {
    pub fn title(&self) -> String {
        title(self.kind, &self.name)
    }
}

fn title(kind: BudgetKind, name: &str) -> String {
    format!("{}/{name}", if kind == BudgetKind::Tenant { "tenant" } else { "gpubudget" })
}

/// The budgets that limit GPUs, and which of them contain each namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BudgetBook {
    budgets: BTreeMap<BudgetId, BudgetView>,
    members: BTreeMap<Name, Vec<BudgetId>>,
}

impl BudgetBook {
    pub fn all(&self) -> Vec<BudgetView> {
        self.budgets.values().cloned().collect()
    }

    /// Those under a budget, unless they are being deleted.
    pub fn namespaces(&self) -> impl Iterator<Item = &Name> {
        self.members.keys()
    }

    /// The nearest tenant first, then the GPUBudgets by name.
    pub fn containing(&self, namespace: &str) -> Vec<BudgetView> {
        let ids = self.members.get(namespace).into_iter().flatten();
        ids.filter_map(|id| self.budgets.get(id)).cloned().collect()
    }
}

fn has_effect(terms: &Terms) -> bool {
    !terms.limits.is_empty() || terms.fault.is_some()
}

impl Ledger {
    /// `None` while a source of budgets is not known, which is not the same as having none.
    pub fn budget_book(&self) -> Option<BudgetBook> {
        let is_known = |kind| matches!(self.source(kind), Source::Listed | Source::Unserved);
        if ![Kind::Tenant, Kind::Budget, Kind::Namespace].into_iter().all(is_known) {
            return None;
        }
        let effective = self.budgets().filter(|(_, terms)| has_effect(terms));
        let budgets: BTreeMap<_, _> =
            effective.map(|(id, terms)| (id.clone(), self.view(id, terms))).collect();
        let members = |namespace: &Namespace| {
            let mut ids = self.budgets_containing(namespace.meta.name());
            ids.retain(|id| budgets.contains_key(id));
            (!ids.is_empty()).then(|| (namespace.meta.name().clone(), ids))
        };
        let namespaces = self.all::<Namespace>().filter(|it| !it.meta.is_deleting);
        Some(BudgetBook { members: namespaces.filter_map(members).collect(), budgets })
    }

    /// Of those that limit the namespace's GPUs, in order.
    pub(crate) fn budget_titles(&self, namespace: &Name) -> Vec<String> {
        let ids = self
            .budgets_containing(namespace)
            .into_iter()
            .filter(|id| self.terms(id).is_some_and(has_effect));
        let mut titles = Vec::from_iter(ids.map(|id| match id {
            BudgetId::Tenant(name) => title(BudgetKind::Tenant, &name),
            BudgetId::Selector(name) => title(BudgetKind::GPUBudget, &name),
        }));
        titles.sort();
        titles
    }

    fn view(&self, id: &BudgetId, terms: &Terms) -> BudgetView {
        let limits_gpus =
            |tenant: &&str| self.terms(&BudgetId::Tenant((*tenant).into())).is_some_and(has_effect);
        let (kind, name, parent) = match id {
            BudgetId::Tenant(name) => {
                (BudgetKind::Tenant, name, Tenant::ancestors(name).skip(1).find(limits_gpus))
            }
            BudgetId::Selector(name) => (BudgetKind::GPUBudget, name, None),
        };
        let limits = terms.limits.iter().map(|(limit, most)| {
            (limit.key().into(), Allowance { limit: *most, used: self.used(id, limit) })
        });
        BudgetView {
            kind,
            name: name.clone(),
            parent: parent.map(Name::from),
            limits: limits.collect(),
            fault: terms.fault.clone(),
        }
    }
}
