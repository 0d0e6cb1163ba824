//! Both sources of budgets under one rule.

use std::collections::BTreeMap;
use std::fmt;

use gpuclaim_api::names::{KEY_PREFIX, TOTAL};

use super::{Account, Fact, Ledger, Source};
use crate::objects::{Budget, Key, Kind, Name, Namespace, Quotas, Tenant};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BudgetId {
    /// A Cozystack tenant, by its namespace.
    Tenant(Name),
    /// A GPUBudget.
    Selector(Name),
}

impl fmt::Display for BudgetId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant(namespace) => write!(out, "the budget of {namespace}"),
            Self::Selector(name) => write!(out, "GPUBudget {name}"),
        }
    }
}

/// What a budget can put a number on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Limit {
    Total,
    Class(Name),
    /// All classes with this resource name, and what pods use of it with no claim.
    Raw(Name),
}

impl Limit {
    /// From a key of a GPUBudget, or from what follows our prefix in a tenant's.
    pub(crate) fn of_key(key: &str) -> Self {
        if key == TOTAL { Self::Total } else { Self::Class(key.into()) }
    }

    pub fn key(&self) -> &str {
        match self {
            Self::Total => TOTAL,
            Self::Class(name) | Self::Raw(name) => name,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Total => write!(out, "all classes together"),
            Self::Class(name) => write!(out, "class {name}"),
            Self::Raw(name) => write!(out, "resource {name}"),
        }
    }
}

/// One budget, read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub limits: BTreeMap<Limit, u64>,
    /// Why it cannot be read, in words that follow its name.
    pub fault: Option<String>,
}

impl Terms {
    fn take(&mut self, quotas: &Quotas, limit_of: impl Fn(&str) -> Option<Limit>) {
        for (key, value) in quotas {
            match (limit_of(key), value) {
                (None, _) => {}
                (Some(limit), Ok(value)) => {
                    let least = self.limits.entry(limit).or_insert(*value);
                    *least = (*value).min(*least);
                }
                (Some(_), Err(value)) => {
                    self.fault.get_or_insert(format!(
                        "has {value} for {key:.120?}, which is no whole, non-negative number"
                    ));
                }
            }
        }
    }
}

/// Units to be charged to a namespace, and those that it gives back for them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Purchase {
    asked: BTreeMap<Limit, u64>,
    returned: BTreeMap<Limit, u64>,
}

impl Purchase {
    pub fn ask(&mut self, limits: impl IntoIterator<Item = Limit>, units: u64) {
        for limit in limits {
            let asked = self.asked.entry(limit).or_default();
            *asked = asked.saturating_add(units);
        }
    }

    pub fn give_back(&mut self, limits: impl IntoIterator<Item = Limit>, units: u64) {
        limits.into_iter().for_each(|limit| *self.returned.entry(limit).or_default() += units);
    }

    pub fn is_empty(&self) -> bool {
        self.asked.is_empty()
    }

    pub fn into_asked(self) -> BTreeMap<Limit, u64> {
        self.asked
    }

    pub fn returned(&self, limit: &Limit) -> u64 {
        self.returned.get(limit).copied().unwrap_or(0)
    }
}

/// Why units cannot be charged to a namespace now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shortfall {
    /// In a whole sentence.
    Unreadable(String),
    Exceeded {
        budget: BudgetId,
        limit: Limit,
        most: u64,
        used: u64,
        asked: u64,
        /// What is asked, less what is given back for it.
        net: u64,
    },
}

impl Ledger {
    pub fn budgets(&self) -> impl Iterator<Item = (&BudgetId, &Terms)> {
        self.budgets.iter()
    }

    pub fn used(&self, budget: &BudgetId, limit: &Limit) -> u64 {
        self.total(&Account::Budget(budget.clone(), limit.clone()))
    }

    pub(crate) fn terms(&self, budget: &BudgetId) -> Option<&Terms> {
        self.budgets.get(budget)
    }

    pub(crate) fn left(&self, budget: &BudgetId, limit: &Limit) -> u64 {
        let most = self.terms(budget).and_then(|terms| terms.limits.get(limit));
        most.map_or(u64::MAX, |most| most.saturating_sub(self.used(budget, limit)))
    }

    /// The limits that a claim of this class counts against.
    pub(crate) fn limits_on(&self, class: &Name) -> impl Iterator<Item = Limit> + use<> {
        let raw = self.resource_of(class).cloned().map(Limit::Raw);
        [Limit::Class(class.clone()), Limit::Total].into_iter().chain(raw)
    }

    /// The nearest tenant first, then the GPUBudgets by name.
    pub fn budgets_containing(&self, namespace: &Name) -> Vec<BudgetId> {
        let tenants = Tenant::ancestors(namespace).map(|name| BudgetId::Tenant(name.into()));
        let selecting = self.budgets_selecting(namespace).cloned().map(BudgetId::Selector);
        tenants.filter(|id| self.budgets.contains_key(id)).chain(selecting).collect()
    }

    /// The names of the GPUBudgets over the namespace.
    pub(crate) fn budgets_selecting<'a>(
        &'a self,
        namespace: &'a Name,
    ) -> impl Iterator<Item = &'a Name> {
        self.note(Fact::Object(Kind::Namespace, &Key::cluster(namespace.clone())));
        self.selections.budgets_of(namespace)
    }

    /// Whether every budget over the namespace has room for a purchase.
    pub(crate) fn afford(&self, namespace: &Name, purchase: &Purchase) -> Result<(), Shortfall> {
        let budgets = self.budgets_containing(namespace);
        let budgets = budgets.iter().filter_map(|id| Some((id, self.terms(id)?)));
        for (id, terms) in budgets.clone() {
            for (limit, &asked) in purchase.asked.iter().filter(|(_, asked)| **asked > 0) {
                let Some(&most) = terms.limits.get(limit) else { continue };
                let used = self.used(id, limit).saturating_sub(purchase.returned(limit));
                if used.saturating_add(asked) > most {
                    return Err(Shortfall::Exceeded {
                        budget: id.clone(),
                        limit: limit.clone(),
                        most,
                        used,
                        asked,
                        net: asked.saturating_sub(purchase.returned(limit)),
                    });
                }
            }
        }
        let unlisted = [Kind::Tenant, Kind::Budget]
            .into_iter()
            .find(|kind| !matches!(self.source(*kind), Source::Listed | Source::Unserved));
        let fault = if let Some(kind) = unlisted {
            format!(
                "gpuclaim cannot list {}s, so it does not know the budgets. Its log says why",
                kind.endpoint().kind
            )
        } else if self.store.named::<Namespace>(namespace).is_none() {
            format!(
                "gpuclaim has not seen namespace {namespace} yet, so it does not know its budgets. This passes by itself"
            )
        } else if let Some((id, fault)) =
            budgets.into_iter().find_map(|(id, terms)| Some((id, terms.fault.as_ref()?)))
        {
            format!("{id} {fault}. Its owner must correct that")
        } else {
            return Ok(());
        };
        Err(Shortfall::Unreadable(fault))
    }

    /// All of them, or only that one.
    pub(super) fn read_budgets(&self, only: Option<&BudgetId>) -> BTreeMap<BudgetId, Terms> {
        let wanted = |id| Some(id).filter(|id| only.is_none_or(|only| only == id));
        let mut budgets = BTreeMap::<_, Terms>::new();
        for budget in self.store.all::<Budget>() {
            let Some(id) = wanted(BudgetId::Selector(budget.meta.name().clone())) else { continue };
            let terms = budgets.entry(id).or_default();
            terms.take(&budget.quotas, |key| Some(Limit::of_key(key)));
        }
        for tenant in self.store.all::<Tenant>() {
            let Some(id) = tenant.namespace().map(BudgetId::Tenant).and_then(wanted) else {
                continue;
            };
            let terms = budgets.entry(id).or_default();
            match &tenant.quotas {
                Ok(quotas) => terms.take(quotas, |key| self.tenant_limit(key)),
                Err(value) => {
                    terms.fault = Some(format!("has {value} for resourceQuotas, which is no map"))
                }
            }
        }
        budgets
    }

    /// `None` for a quota that is not about GPUs.
    pub(crate) fn tenant_limit(&self, key: &str) -> Option<Limit> {
        let key = key.strip_prefix("requests.").or(key.strip_prefix("limits.")).unwrap_or(key);
        match key.strip_prefix(KEY_PREFIX) {
            Some(ours) => Some(Limit::of_key(ours)),
            None => self.is_class_resource(key).then(|| Limit::Raw(key.into())),
        }
    }
}
