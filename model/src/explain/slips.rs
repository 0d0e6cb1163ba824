//! Classes and budgets that are valid, but probably not what their author meant.

use std::collections::BTreeSet;

use crate::ledger::{Ledger, Limit};
use crate::objects::{Budget, Class, DeviceClass, Name, Namespace, Node, Slice};
use crate::words::{capital, listed};

impl Ledger {
    /// Why no node takes a booking of the class, if none does.
    pub fn why_unbookable(&self, class: &Class) -> Option<String> {
        let (name, resource) = (class.name(), &class.spec.resource);
        if let Some(why) = self.obstacle_to_allocate(name) {
            return Some(why);
        }
        let what = class.spec.dra.as_ref().map_or_else(
            || resource.to_string(),
            |it| format!("devices of {} that match its attributes", it.driver),
        );
        let mut obstacles = BTreeSet::new();
        for node in self.all::<Node>().filter(|node| self.offers(node, resource)) {
            obstacles.insert(match self.availability(name, node.meta.name()) {
                None => "outside its nodeSelector".into(),
                Some(it) if it.served == 0 => "without a healthy unit".into(),
                Some(_) => self.closure(name, node, &class.spec.tolerations)?,
            });
        }
        Some(if obstacles.is_empty() {
            format!(
                "No node offers {what}, so {name} cannot be booked. Check the name against `kubectl gpu discover`"
            )
        } else {
            format!(
                "{name} cannot be booked. The nodes with {what} are {}. Correct its nodeSelector or tolerations, or those nodes",
                listed(obstacles)
            )
        })
    }

    /// A sentence for each DeviceClass through which a pod that asks for the class's resource name gets DRA devices.
    pub fn mapped_to_dra(&self, class: &Class) -> Vec<String> {
        let resource = &class.spec.resource;
        let mapping =
            self.all::<DeviceClass>().filter(|it| it.extended_resource.as_ref() == Some(resource));
        let slip = |it: &DeviceClass| {
            format!(
                "DeviceClass {} maps {resource}, the resource name of {}, to DRA. gpuclaim sends pods that ask for it only to nodes whose device plugin offers it, so on DRA nodes they wait for ever. Remove that extendedResourceName, or give the class source.dra",
                it.meta.name(),
                class.name()
            )
        };
        mapping.map(slip).collect()
    }

    /// A sentence for each attribute of a DRA class that no device has, or else for one in which its devices differ.
    pub fn doubtful_attributes(&self, class: &Class) -> Vec<String> {
        let Some(source) = &class.spec.dra else { return Vec::new() };
        let (name, driver) = (class.name(), &source.driver);
        let devices =
            || self.all::<Slice>().flat_map(|it| &it.devices).filter(|it| it.driver == *driver);
        if devices().next().is_none() {
            return vec![format!(
                "No node publishes a device of {driver}, the driver of {name}. Check its spelling against `kubectl get resourceslices`"
            )];
        }
        let is_unknown =
            |(key, value): &&(Name, Name)| devices().all(|it| it.attribute(key) != Some(value));
        let unknown = source.attributes.iter().filter(is_unknown).map(|(key, value)| {
            format!("No device of {driver} has the attribute {key:.80?} with the value {value:.80?}, which {name} asks for. See `kubectl gpu discover -o yaml`")
        });
        let differs = |key: &&str| {
            let values = devices().filter(|it| source.selects(it)).map(|it| it.attribute(key));
            BTreeSet::from_iter(values).len() > 1
        };
        let mixed = ["type", "profile"].into_iter().find(differs).map(|key| {
            format!("The devices of {name} differ in {key}, so its units are not alike. Add that to its attributes")
        });
        unknown.chain(mixed).collect()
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
