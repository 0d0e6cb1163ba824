//! All nodes, grouped by what rules them out.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::ledger::Ledger;
use crate::objects::{Name, Node, Resources, Toleration};
use crate::placement::{Demand, Fault};
use crate::words::listed;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NodeGroup {
    pub fits: bool,
    pub verdict: String,
    pub nodes: Vec<Name>,
}

impl Ledger {
    /// The nearest miss first.
    pub(super) fn survey(&self, demand: &Demand<'_>) -> Vec<NodeGroup> {
        let mut groups = BTreeMap::<_, Vec<Name>>::new();
        for node in self.all::<Node>() {
            let fault = self.fit(demand, node.meta.name()).err();
            let (free, verdict) = match &fault {
                None => (0, "has room".to_owned()),
                Some(Fault::Units) => self.shortage(demand, node),
                Some(fault) => (0, self.obstacle(demand, node, fault)),
            };
            let key = (fault.map(Reverse), Reverse(free), verdict);
            groups.entry(key).or_default().push(node.meta.name().clone());
        }
        let group = |((fault, _, verdict), nodes): ((Option<_>, _, _), _)| NodeGroup {
            fits: fault.is_none(),
            verdict,
            nodes,
        };
        groups.into_iter().map(group).collect()
    }

    /// What is free there, of the resource name that it lacks most.
    fn shortage(&self, demand: &Demand<'_>, node: &Node) -> (u64, String) {
        let all = demand.units(|_| true);
        if let Some((resource, needed)) = all.iter().find(|(it, n)| self.served(node, it) < *n) {
            return (0, format!("serves only {}, needs {needed}", self.served(node, resource)));
        }
        let here = demand.held(|claim| claim.home() == Some(node.meta.name()));
        let missing: Resources = all
            .iter()
            .map(|(it, units)| (it.clone(), units.saturating_sub(here.get(it))))
            .collect();
        let scarcest = missing
            .iter()
            .map(|(resource, needed)| (resource, needed, self.free(node, resource)))
            .max_by_key(|(_, needed, free)| needed.saturating_sub(*free));
        match scarcest {
            None => (0, "serves fewer units than are held there".into()),
            Some((_, needed, free)) if missing.iter().count() == 1 => {
                (free, format!("{free} free, needs {needed}"))
            }
            Some((resource, needed, free)) => {
                (free, format!("{free} of {resource} free, needs {needed}"))
            }
        }
    }

    fn obstacle(&self, demand: &Demand<'_>, node: &Node, fault: &Fault) -> String {
        let name = node.meta.name();
        let classes = || demand.parts.iter().map(|part| part.class);
        match fault {
            Fault::Unselected => {
                let absent =
                    classes().find(|class| self.availability(class.name(), name).is_none());
                format!("not of class {}", absent.map_or("", |class| class.name()))
            }
            Fault::Affinity if demand.confined_to.is_some() => "not where it is in use".into(),
            Fault::Affinity if demand.avoided.contains(name) => "the node it must leave".into(),
            Fault::Affinity
                if demand.needs.is_none_or(|it| self.suits(it, &demand.namespace, node)) =>
            {
                "does not suit its owner".into()
            }
            Fault::Affinity if demand.needs.is_some_and(|needs| needs.selects(node)) => {
                "cannot reach its volumes".into()
            }
            Fault::Affinity => "outside its selector or affinity".into(),
            Fault::Closed => {
                let closure = |class: &crate::objects::Class| {
                    self.closure(class.name(), node, &class.spec.tolerations)
                };
                classes().find_map(closure).unwrap_or_else(|| "closed".into())
            }
            Fault::Units => self.shortage(demand, node).1,
            Fault::Earmarked if classes().all(|class| !self.is_earmarked(class.name(), name)) => {
                "kept for a Lost claim".into()
            }
            Fault::Earmarked => "earmarked for an older order".into(),
            Fault::Rejected => "refused by the scheduler".into(),
            Fault::Resource(resource) => format!("short of {resource}"),
        }
    }

    /// Why the node takes no new booking of the class, if it takes none.
    pub(super) fn closure(
        &self,
        class: &Name,
        node: &Node,
        tolerations: &[Toleration],
    ) -> Option<String> {
        let availability =
            self.availability(class, node.meta.name()).filter(|it| !it.is_eligible)?;
        Some(if node.down_since.is_some() {
            "not Ready".into()
        } else if node.is_cordoned {
            "cordoned".into()
        } else if availability.is_conflicted {
            "selected by two classes".into()
        } else {
            let taints = node.taints.iter();
            let others = taints.filter(|taint| !tolerations.iter().any(|it| it.tolerates(taint)));
            format!("tainted {}", listed(others.map(|taint| &taint.key)))
        })
    }
}
