//! All nodes, grouped by what rules them out.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::ledger::Ledger;
use crate::objects::{Name, Node, Resources, Toleration, is_dra_resource};
use crate::schedule::{self, Misfit, Request};
use crate::words::listed;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NodeGroup {
    pub fits: bool,
    pub verdict: String,
    pub nodes: Vec<Name>,
}

impl Ledger {
    /// The nearest miss first.
    pub(super) fn survey(&self, request: &Request<'_>) -> Vec<NodeGroup> {
        let mut groups = BTreeMap::<_, Vec<Name>>::new();
        for node in self.all::<Node>() {
            let misfit = schedule::fit(self, request, node.meta.name()).err();
            let can_borrow =
                misfit.is_some() && schedule::loan(self, request, node.meta.name()).is_some();
            let misfit = misfit.filter(|_| !can_borrow);
            let (free, verdict) = match &misfit {
                None if can_borrow => (0, "has units to borrow".to_owned()),
                None => (0, "has room".to_owned()),
                Some(Misfit::Units | Misfit::TooSmall(_)) => self.shortage(request, node),
                Some(misfit) => (0, self.obstacle(request, node, misfit)),
            };
            // Among those that lack units, whatever their size.
            let misfit =
                misfit.map(|it| if let Misfit::TooSmall(_) = it { Misfit::Units } else { it });
            let key = (misfit.map(Reverse), Reverse(free), verdict);
            groups.entry(key).or_default().push(node.meta.name().clone());
        }
        let group = |((misfit, _, verdict), nodes): ((Option<_>, _, _), _)| NodeGroup {
            fits: misfit.is_none(),
            verdict,
            nodes,
        };
        groups.into_iter().map(group).collect()
    }

    /// What is free there, of the resource name that it lacks most.
    fn shortage(&self, request: &Request<'_>, node: &Node) -> (u64, String) {
        let all = request.units(|_| true);
        if let Some((resource, needed)) = all.iter().find(|(it, n)| self.served(node, it) < *n) {
            return (0, format!("serves only {}, needs {needed}", self.served(node, resource)));
        }
        let here = request.held(|claim| claim.home() == Some(node.meta.name()));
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
            Some((resource, needed, free)) if is_dra_resource(resource) && free >= needed => {
                (free, format!("{free} free, but no {needed} that go together"))
            }
            Some((_, needed, free)) if missing.iter().count() == 1 => {
                (free, format!("{free} free, needs {needed}"))
            }
            Some((resource, needed, free)) => {
                (free, format!("{free} of {resource} free, needs {needed}"))
            }
        }
    }

    fn obstacle(&self, request: &Request<'_>, node: &Node, misfit: &Misfit) -> String {
        let name = node.meta.name();
        let classes = || request.parts.iter().map(|part| part.class);
        match misfit {
            Misfit::Unselected => {
                let absent =
                    classes().find(|class| self.availability(class.name(), name).is_none());
                format!("not of class {}", absent.map_or("", |class| class.name()))
            }
            Misfit::Affinity if request.confined_to.is_some() => "not where it is in use".into(),
            Misfit::Affinity if !request.topologies.iter().all(|it| it.allows(node)) => {
                "outside the claim set's sameTopologyKey".into()
            }
            Misfit::Affinity if request.avoided.contains(name) => "the node it must leave".into(),
            Misfit::Affinity
                if self.tenant_needs(&request.namespace).is_some_and(|it| !it.selects(node)) =>
            {
                "outside the tenant's SchedulingClass".into()
            }
            Misfit::Affinity
                if request
                    .needs
                    .is_none_or(|it| schedule::suits(self, it, &request.namespace, node)) =>
            {
                "does not suit its owner".into()
            }
            Misfit::Affinity if request.needs.is_some_and(|needs| needs.selects(node)) => {
                "cannot reach its volumes".into()
            }
            Misfit::Affinity => "outside its selector or affinity".into(),
            Misfit::Closed => {
                let closure = |class: &crate::objects::Class| {
                    self.closure(class.name(), node, &class.spec.tolerations)
                };
                classes().find_map(closure).unwrap_or_else(|| "closed".into())
            }
            Misfit::TooManyRules => "not tried".into(),
            Misfit::NoPartition(sizes) => format!("has partitions of {} only", listed(sizes)),
            Misfit::Units | Misfit::TooSmall(_) => self.shortage(request, node).1,
            Misfit::Earmarked if classes().all(|class| !self.is_earmarked(class.name(), name)) => {
                "kept for a Lost claim".into()
            }
            Misfit::Earmarked => "earmarked for an older order".into(),
            Misfit::Rejected => "refused by the scheduler".into(),
            Misfit::Resource(resource) => format!("short of {resource}"),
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
