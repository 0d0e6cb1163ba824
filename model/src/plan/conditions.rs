//! The statuses of classes, GPUNodes and budgets.

use std::collections::BTreeMap;

use gpuclaim_api::conditions::{
    LOST_CAPACITY, READY, RESOURCE_NAME_CONFLICT, RESOURCE_NAME_NOT_PERMITTED, UNGUARDED,
};
use gpuclaim_api::names::CLASS_FINALIZER;
use jiff::Timestamp;
use serde_json::json;

use super::{Planner, Warning};
use crate::ledger::{Account, BudgetId, ClassNodes, Limit};
use crate::objects::{
    Budget, Class, Condition, Conditions, Inventory, Key, Kind, Meta, Name, Node, Object, Quotas,
};
use crate::words::{capital, listed};
use crate::{Purpose, RawResourceNames, Regarding, Write};

/// True with the reason and message of `fault`, or else False.
fn alarm(kind: &str, fault: Option<(&str, String)>) -> Condition {
    match fault {
        Some((reason, message)) => Condition::new(kind, true, reason, &message),
        None => Condition::new(kind, false, "AsExpected", ""),
    }
}

impl Planner<'_> {
    pub(super) fn class(&mut self, name: &Name) {
        let Some(class) = self.ledger.class(name) else { return };
        let is_in_use = self.ledger.total(&Account::Charged(name.clone())) > 0;
        if is_in_use {
            self.protect_class(name);
        } else if class.is_protected() {
            self.plan.intent.unprotects = Some(name.clone());
            self.write(Write::remove_finalizer(
                Kind::Class,
                &class.meta,
                &class.finalizers,
                CLASS_FINALIZER,
            ));
        }
        let deleting = (is_in_use && class.meta.is_deleting).then(|| {
            let message = format!("The class is deleted once no claim holds it. List them with `kubectl get gpuclaims -A --field-selector spec.className={name}`");
            Warning { topic: "InUse".into(), event: Regarding::new(Kind::Class, &class.meta).warning("InUse", message), is_known: false }
        });
        self.plan.warnings = Some(deleting.into_iter().collect());
        if self.has_writes() {
            return;
        }
        let class_nodes = self.ledger.class_nodes(name);
        // The schema's integers have 32 bits.
        let count = |of: fn(&ClassNodes) -> u64| {
            class_nodes.map_or(0, of).min(i32::MAX.unsigned_abs().into())
        };
        let (free, most) = (count(ClassNodes::free), count(ClassNodes::most_free));
        let alarms = self.class_alarms(class, class_nodes);
        let conditions = self.updated(&class.conditions, &class.meta, alarms);
        self.plan.is_bookkeeping = conditions == class.conditions;
        if !self.plan.is_bookkeeping
            || (class.free, class.max_free_per_node) != (Some(free), Some(most))
        {
            let status = json!({"free": free, "maxFreePerNode": most, "conditions": conditions});
            self.write(Write::status(Kind::Class, &class.meta, Purpose::ClassStatus, status));
        }
    }

    /// Every user can read classes, so these name no node.
    pub(super) fn class_alarms(
        &mut self,
        class: &Class,
        class_nodes: Option<&ClassNodes>,
    ) -> [Condition; 4] {
        let (ledger, resource) = (self.ledger, &class.spec.resource);
        let lost = self.is_lost(&class.conditions, class_nodes.and_then(ClassNodes::troubled_since)).then(|| {
            let message = match class.is_dra() {
                true => "A node of this class is down, or a device that is held there is tainted or gone. `kubectl gpu top` says which node, and its ResourceSlices which device",
                false => "A node of this class is down, or serves fewer units than are held there. Its GPUNode and the Lost claims say which",
            };
            ("NodeFailed", message.into())
        });
        let conflict = class_nodes.is_some_and(ClassNodes::has_conflict).then(|| {
            ("SharedNode", format!("Another class with {resource} selects some of the same nodes, which take no new booking. Make the nodeSelectors distinct"))
        });
        let forbidden = (!ledger.permits(class)).then(|| {
            ("NotInTable", format!("VMs cannot use this class. Add {resource} to permittedHostDevices in the KubeVirt resource"))
        });
        let unguarded = if let Some(driver) = class.spec.dra.as_ref().map(|it| &it.driver) {
            if !ledger.rules.dra_drivers.contains(driver.as_str()) {
                Some((
                    "DriverNotGuarded",
                    format!(
                        "Allocations of {driver} do not pass the webhook, so a device can be given twice. Add it to the setting draDrivers"
                    ),
                ))
            } else {
                class_nodes.is_some_and(ClassNodes::has_overlap).then(|| ("AllocatedTwice", "Somebody else's ResourceClaim has a device that a claim holds. `kubectl gpu why` on the claims says which. Stop the other's pod, and check that the webhook is installed".into()))
            }
        } else if !ledger.rules.guards(resource) {
            Some((
                "NameNotGuarded",
                format!(
                    "Pods that ask for {resource} do not pass the webhook. Add it to the setting resourceNames or resourceNamePrefixes, and keep it out of ignoredResourceNames"
                ),
            ))
        } else if ledger.total(&Account::Ungated(resource.clone())) > 0 {
            let advice = match ledger.rules.raw_resource_names {
                RawResourceNames::Allowed => "Set rawResourceNames to booked",
                _ => {
                    "They are exempt or older than the class: recreate them outside the exempt namespaces"
                }
            };
            Some((
                "UngatedPods",
                format!(
                    "Pending pods ask for {resource} with no claim and no gate, and can take units that claims hold. {advice}"
                ),
            ))
        } else {
            None
        };
        [
            alarm(LOST_CAPACITY, lost),
            alarm(RESOURCE_NAME_CONFLICT, conflict),
            alarm(RESOURCE_NAME_NOT_PERMITTED, forbidden),
            alarm(UNGUARDED, unguarded),
        ]
    }

    pub(super) fn inventory(&mut self, name: &Name) {
        let ledger = self.ledger;
        self.unfence(name);
        if self.has_writes() {
            return;
        }
        let (Some(inventory), Some(node)) =
            (ledger.store.named::<Inventory>(name), ledger.store.named::<Node>(name))
        else {
            return;
        };
        let short = ledger.history(name).into_iter().flat_map(|history| &history.short_since);
        let short: Vec<_> = short
            .filter(|(_, since)| self.is_lost(&inventory.conditions, Some(**since)))
            .map(|(name, _)| name)
            .collect();
        let lost = if self.is_lost(&inventory.conditions, node.down_since) {
            Some((
                "NodeNotReady",
                "The node is not Ready. Its claims move or are Lost until it returns".into(),
            ))
        } else {
            (!short.is_empty()).then(|| ("FewerUnitsThanHeld", format!("The node serves fewer units of {} than claims hold here. The devices in this status say which have a problem", listed(short))))
        };
        let is_conflicted = |class: &&Class| {
            ledger.availability(class.name(), name).is_some_and(|it| it.is_conflicted)
        };
        let classes: Vec<_> =
            ledger.all::<Class>().filter(is_conflicted).map(Class::name).collect();
        let conflict = (!classes.is_empty()).then(|| {
            ("SharedNode", format!("The classes {} select this node under one resource name, so it takes no new booking. Make their nodeSelectors distinct", listed(classes)))
        });
        let alarms = [alarm(LOST_CAPACITY, lost), alarm(RESOURCE_NAME_CONFLICT, conflict)];
        let conditions = self.updated(&inventory.conditions, &inventory.meta, alarms);
        if conditions != inventory.conditions {
            self.write(Write::status(
                Kind::Inventory,
                &inventory.meta,
                Purpose::NodeStatus,
                json!({"conditions": conditions}),
            ));
        }
    }

    pub(super) fn budget(&mut self, kind: Kind, key: &Key) {
        let ledger = self.ledger;
        self.plan.warnings = Some(Vec::new());
        match ledger.store.object(kind, key) {
            Some(Object::Budget(budget)) => {
                let id = BudgetId::Selector(key.name.clone());
                self.warn_of_typos(
                    Regarding::new(kind, &budget.meta),
                    &id,
                    Some(&budget.quotas),
                    |key| Some(Limit::of_key(key)),
                );
                self.budget_status(budget, &id);
            }
            Some(Object::Tenant(tenant)) => {
                let Some(id) = tenant.namespace().map(BudgetId::Tenant) else { return };
                self.warn_of_typos(
                    Regarding::new(kind, &tenant.meta),
                    &id,
                    tenant.quotas.as_ref().ok(),
                    |key| ledger.tenant_limit(key),
                );
            }
            _ => {}
        }
    }

    fn warn_of_typos(
        &mut self,
        source: Regarding,
        id: &BudgetId,
        quotas: Option<&Quotas>,
        limit_of: impl Fn(&str) -> Option<Limit>,
    ) {
        let ledger = self.ledger;
        let is_unknown = |key: &&Name| matches!(limit_of(key), Some(Limit::Class(class)) if ledger.class(&class).is_none());
        let keys: Vec<_> = quotas
            .into_iter()
            .flat_map(Quotas::keys)
            .filter(is_unknown)
            .map(|key| format!("{key:.80?}"))
            .collect();
        let unknown = (!keys.is_empty()).then(|| {
            ("UnknownClass", format!("No GPUClass matches {}, so nothing is limited by that. Check the spelling against `kubectl get gpuclasses`", listed(keys)))
        });
        let unreadable = self.unreadable(id).map(|message| ("BudgetUnreadable", message));
        let warning = |(reason, message): (&'static str, String)| Warning {
            topic: message.as_str().into(),
            event: source.clone().warning(reason, message),
            is_known: false,
        };
        self.plan.warnings = Some(unknown.into_iter().chain(unreadable).map(warning).collect());
    }

    fn unreadable(&self, id: &BudgetId) -> Option<String> {
        let fault = self.ledger.terms(id)?.fault.as_ref()?;
        Some(format!("{} {fault}. Orders under it wait until that is corrected", capital(id)))
    }

    fn budget_status(&mut self, budget: &Budget, id: &BudgetId) {
        let used = |key: &Name| {
            (
                key.clone(),
                i64::try_from(self.ledger.used(id, &Limit::of_key(key))).unwrap_or(i64::MAX),
            )
        };
        let used: BTreeMap<_, _> = budget.quotas.keys().map(used).collect();
        let ready = match self.unreadable(id) {
            Some(message) => Condition::new(READY, false, "Unreadable", &message),
            None => Condition::new(
                READY,
                true,
                "Enforced",
                "Claims in its namespaces are held to its limits",
            ),
        };
        let conditions = self.updated(&budget.conditions, &budget.meta, [ready]);
        self.plan.is_bookkeeping = true;
        if used != budget.used || conditions != budget.conditions {
            // A merge patch removes a key by giving it null.
            let used: BTreeMap<_, _> =
                budget.used.keys().chain(used.keys()).map(|key| (key, used.get(key))).collect();
            self.write(Write::status(
                Kind::Budget,
                &budget.meta,
                Purpose::BudgetStatus,
                json!({"used": used, "conditions": conditions}),
            ));
        }
    }

    /// A restart begins the grace anew, but must not withdraw an alarm whose cause is still there.
    fn is_lost(&mut self, old: &Conditions, since: Option<Timestamp>) -> bool {
        let is_raised = old.get(LOST_CAPACITY).is_some_and(Condition::holds);
        since.is_some_and(|since| {
            is_raised || self.has_passed(since, self.ledger.rules.lost_capacity_grace)
        })
    }

    fn updated(
        &self,
        old: &Conditions,
        meta: &Meta,
        new: impl IntoIterator<Item = Condition>,
    ) -> Conditions {
        let mut conditions = old.clone();
        new.into_iter()
            .for_each(|condition| conditions.set(condition, meta.generation, self.stamp()));
        conditions
    }
}
