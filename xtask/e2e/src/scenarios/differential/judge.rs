//! Kubernetes' placement rules, applied to where a layout's pods are. Held units do not exist here.

use serde_json::Value;

use super::layout::{CPUS, Domain, Group, Layout, Rule};
use crate::harness::{World, is_unschedulable};
use crate::object::Object;

pub struct Placement<'a> {
    layout: &'a Layout,
    /// Without those that were preempted.
    pods: Vec<Pod<'a>>,
}

struct Pod<'a> {
    name: String,
    group: &'a Group,
    node: Option<usize>,
    is_at_rest: bool,
}

/// Of the pods with a soft rule.
#[derive(Debug, Default)]
pub struct Preferences {
    pub placed: usize,
    pub followed: usize,
    /// Not followed, though a node that would follow it has room.
    pub missed: usize,
}

impl Preferences {
    pub fn sum(all: Vec<Self>) -> Self {
        let sum = |of: fn(&Self) -> usize| all.iter().map(of).sum();
        Self {
            placed: sum(|it| it.placed),
            followed: sum(|it| it.followed),
            missed: sum(|it| it.missed),
        }
    }
}

impl<'a> Placement<'a> {
    pub fn read(w: &World, layout: &'a Layout, pods: &[Value]) -> Self {
        let read = |pod: &Value| {
            let group = layout.groups.iter().find(|group| pod.label("app") == Some(&group.name))?;
            let node = layout.nodes.iter().position(|node| w.name(&node.name) == pod.node());
            let is_at_rest =
                if node.is_some() { pod.phase() == "Running" } else { is_unschedulable(pod) };
            Some(Pod {
                name: pod.name().into(),
                group,
                node,
                is_at_rest: is_at_rest && !pod.is_deleting(),
            })
        };
        Self { layout, pods: pods.iter().filter_map(read).collect() }
    }

    pub fn unsettled(&self) -> Vec<String> {
        let fault = |pod: &Pod<'_>| match self.room_for(&pod.name).first() {
            Some(node) => Some(format!("{} waits, and fits {node}", pod.name)),
            None => (!pod.is_at_rest).then(|| format!("{} neither runs nor is refused", pod.name)),
        };
        self.pods.iter().filter_map(fault).collect()
    }

    /// The nodes that a waiting pod fits.
    pub fn room_for(&self, name: &str) -> Vec<&'a str> {
        let pod = self.pods.iter().find(|pod| pod.name == name && pod.node.is_none());
        let nodes = self.layout.nodes.iter().enumerate();
        nodes
            .filter(|(node, _)| pod.is_some_and(|pod| self.fits(pod, *node)))
            .map(|(_, it)| &*it.name)
            .collect()
    }

    pub fn broken_rules(&self) -> Vec<String> {
        let broken = self.placed().filter(|(pod, node)| !self.fits(pod, *node));
        broken.map(|(pod, node)| format!("{} must not be on n{node}", pod.name)).collect()
    }

    pub fn preferences(&self) -> Preferences {
        let mut counts = Preferences::default();
        for (pod, node, rule) in
            self.placed().filter_map(|(pod, node)| Some((pod, node, pod.group.soft?)))
        {
            let is_better = |other| self.fits(pod, other) && self.meets(pod, rule, other);
            let is_followed = self.meets(pod, rule, node);
            counts.placed += 1;
            counts.followed += usize::from(is_followed);
            counts.missed +=
                usize::from(!is_followed && (0..self.layout.nodes.len()).any(is_better));
        }
        counts
    }

    fn placed(&self) -> impl Iterator<Item = (&Pod<'a>, usize)> {
        self.pods.iter().filter_map(|pod| Some((pod, pod.node?)))
    }

    /// Beside all other pods.
    fn fits(&self, pod: &Pod<'_>, index: usize) -> bool {
        let (node, own) = (&self.layout.nodes[index], pod.group);
        let there = || {
            self.placed()
                .filter(|(it, at)| *at == index && it.name != pod.name)
                .map(|(it, _)| it.group)
        };
        own.gpus + there().map(|it| it.gpus).sum::<u32>() <= node.gpus
            && own.cpus + there().map(|it| it.cpus).sum::<u32>() <= CPUS
            && (own.tolerates || !node.is_tainted)
            && own.hard.iter().all(|rule| self.meets(pod, *rule, index))
    }

    fn meets(&self, pod: &Pod<'_>, rule: Rule, node: usize) -> bool {
        let nodes = &self.layout.nodes;
        let is_near = |domain, a: usize, b: usize| {
            a == b || (domain == Domain::Zone && nodes[a].zone == nodes[b].zone)
        };
        let others = || self.placed().filter(|(other, _)| other.name != pod.name);
        let siblings_near = |domain, node| {
            others()
                .filter(|(it, at)| it.group.name == pod.group.name && is_near(domain, *at, node))
                .count()
        };
        match rule {
            Rule::Selector { zone } => nodes[node].zone == zone,
            Rule::NotIn { zone } => nodes[node].zone != zone,
            Rule::Apart(domain) => siblings_near(domain, node) == 0,
            Rule::NearAnchor(domain) => is_near(domain, node, self.layout.anchor),
            Rule::Spread(domain) => {
                // Only the pod's selector and node affinity narrow the domains that count.
                let narrowing = || {
                    pod.group
                        .hard
                        .iter()
                        .filter(|it| matches!(it, Rule::Selector { .. } | Rule::NotIn { .. }))
                };
                let counted = (0..nodes.len())
                    .filter(|node| narrowing().all(|it| self.meets(pod, *it, *node)));
                counted.map(|other| siblings_near(domain, other)).min()
                    >= Some(siblings_near(domain, node))
            }
            Rule::HostPort => {
                !others().any(|(it, at)| at == node && it.group.hard.contains(&Rule::HostPort))
            }
            Rule::Volume { node: own, .. } => node == own,
            Rule::MissingVolume => false,
        }
    }
}
