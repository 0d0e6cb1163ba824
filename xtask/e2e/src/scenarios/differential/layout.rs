//! One seed's nodes and pods, and their manifests.

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{Build, HOSTNAME, World, mounting};
use crate::kinds::{VOLUME, VOLUME_CLAIM};
use crate::object::Object;

pub const CPUS: u32 = 16;
const ZONE: &str = "topology.kubernetes.io/zone";
const ANCHOR: &str = "anchor";

#[derive(Debug)]
pub struct Layout {
    pub nodes: Vec<Node>,
    pub groups: Vec<Group>,
    /// The node of a pod without GPUs, which others may want to be near.
    pub anchor: usize,
}

#[derive(Debug)]
pub struct Node {
    pub name: String,
    pub zone: u8,
    pub gpus: u32,
    /// More GPUs, which only the side with a class has, and which an idle claim holds.
    held: u32,
    pub is_tainted: bool,
}

/// Pods that are alike.
#[derive(Debug)]
pub struct Group {
    pub name: String,
    pub size: usize,
    pub gpus: u32,
    pub cpus: u32,
    pub tolerates: bool,
    is_urgent: bool,
    pub hard: Vec<Rule>,
    pub soft: Option<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Domain {
    Host,
    Zone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Selector { zone: u8 },
    NotIn { zone: u8 },
    Apart(Domain),
    NearAnchor(Domain),
    Spread(Domain),
    HostPort,
    Volume { node: usize, is_bound: bool },
    MissingVolume,
}

impl Layout {
    pub fn new(seed: u64) -> Self {
        let dice = &mut Rng::with_seed(seed);
        let node = |index: usize| Node {
            name: format!("n{index}"),
            zone: (index % 2) as u8,
            gpus: dice.u32(1..=6),
            held: dice.u32(0..=2),
            is_tainted: index > 0 && dice.u8(..5) == 0,
        };
        let nodes: Vec<_> = (0..3 + seed as usize % 3).map(node).collect();
        let groups =
            (0..4).map(|index| Group::new(format!("g{index}"), nodes.len(), dice)).collect();
        Self { anchor: dice.usize(..nodes.len()), nodes, groups }
    }

    pub async fn create(&self, w: &World, has_class: bool) -> Result<()> {
        w.create(w.priority_class("urgent", 1000)).await?;
        w.create(w.storage_class()).await?;
        if has_class {
            w.create(w.class("gpu")).await?;
        }
        for node in &self.nodes {
            let held = if has_class { node.held } else { 0 };
            let spec = json!({"taints": node.is_tainted.then(taints)});
            w.add_node(
                w.node(&node.name, node.gpus + held)
                    .labelled(json!({ZONE: zone(node.zone)}))
                    .spec(spec),
            )
            .await?;
            if held > 0 {
                w.create(
                    w.claim_on(&node.name, held, &node.name).spec(json!({"tolerations": taints()})),
                )
                .await?;
                w.claim_is(&node.name, "Bound", &node.name).await?;
            }
        }
        let urgent = json!({"priorityClassName": w.name("urgent")});
        let anchor = w.pod(ANCHOR).labelled(json!({"app": ANCHOR})).spec(urgent.clone());
        let anchor = anchor.spec(json!({"nodeName": w.name(&self.nodes[self.anchor].name)}));
        // The API server looks the priority class up in a cache.
        w.eventually("the anchor created", async || w.create(anchor.clone()).await).await?;
        for group in &self.groups {
            for name in group.pods() {
                let pod = self.manifest(w, group, &name).await?;
                w.create(if group.is_urgent { pod.spec(urgent.clone()) } else { pod }).await?;
            }
        }
        Ok(())
    }

    async fn manifest(&self, w: &World, group: &Group, name: &str) -> Result<Value> {
        let mut pod = w
            .raw_pod(name, group.gpus)
            .asking("cpu", group.cpus)
            .labelled(json!({"app": group.name}));
        pod = pod.spec(json!({"tolerations": group.tolerates.then(taints)}));
        for (rule, is_hard) in
            group.hard.iter().map(|it| (it, true)).chain(group.soft.iter().map(|it| (it, false)))
        {
            let on_pods = |app: &str, domain: &Domain| json!({"topologyKey": domain.key(), "labelSelector": {"matchLabels": {"app": app}}});
            let affinity = |kind: &str, required: Value, field: &str, term: Value| match is_hard {
                true => {
                    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": required}}})
                }
                false => {
                    json!({"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 50, field: term}]}}})
                }
            };
            let among_pods =
                |kind, term: Value| affinity(kind, json!([term]), "podAffinityTerm", term);
            let spec = match rule {
                Rule::Selector { zone: index } => json!({"nodeSelector": {ZONE: zone(*index)}}),
                Rule::NotIn { zone: index } => {
                    let term = json!({"matchExpressions": [{"key": ZONE, "operator": "NotIn", "values": [zone(*index)]}]});
                    affinity(
                        "nodeAffinity",
                        json!({"nodeSelectorTerms": [term]}),
                        "preference",
                        term,
                    )
                }
                Rule::Apart(domain) => among_pods("podAntiAffinity", on_pods(&group.name, domain)),
                Rule::NearAnchor(domain) => among_pods("podAffinity", on_pods(ANCHOR, domain)),
                Rule::Spread(domain) => {
                    let when = if is_hard { "DoNotSchedule" } else { "ScheduleAnyway" };
                    let rule = on_pods(&group.name, domain)
                        .with(json!({"maxSkew": 1, "whenUnsatisfiable": when}));
                    json!({"topologySpreadConstraints": [rule]})
                }
                Rule::HostPort => {
                    pod["spec"]["containers"][0]["ports"] =
                        json!([{"containerPort": 80, "hostPort": 8080}]);
                    json!({})
                }
                Rule::Volume { node, is_bound } => {
                    let volume = w.create(w.local_volume(name, &self.nodes[*node].name)).await?;
                    // If Kubernetes sees the claim first, it binds the two only at its next sync, in 15 s.
                    w.until(&volume.key(VOLUME), "available", |it| it.phase() == "Available")
                        .await?;
                    let own = json!({"selector": {"matchLabels": {"volume": name}}, "volumeName": is_bound.then(|| volume.name())});
                    w.create(w.volume_claim(name).spec(own)).await?;
                    w.until(&w.key(VOLUME_CLAIM, name), "ready", |it| {
                        !is_bound || it.phase() == "Bound"
                    })
                    .await?;
                    mounting(name)
                }
                Rule::MissingVolume => mounting("misspelt"),
            };
            pod = pod.spec(spec);
        }
        Ok(pod)
    }
}

impl Group {
    fn new(name: String, nodes: usize, dice: &mut Rng) -> Self {
        let domain = if dice.u8(..3) == 0 { Domain::Zone } else { Domain::Host };
        let (zone, node) = (dice.u8(..2), dice.usize(..nodes));
        let of_pods = [
            Rule::Apart(domain),
            Rule::Apart(domain),
            Rule::Spread(domain),
            Rule::NearAnchor(domain),
            Rule::HostPort,
        ];
        let of_nodes = [
            Rule::Selector { zone },
            Rule::NotIn { zone },
            Rule::Volume { node, is_bound: true },
            Rule::Volume { node, is_bound: false },
            Rule::MissingVolume,
        ];
        let mut hard = Vec::from_iter(of_pods.get(dice.usize(..8)).copied());
        let soft = [
            Rule::NotIn { zone },
            Rule::Apart(domain),
            Rule::Spread(domain),
            Rule::NearAnchor(domain),
        ];
        let soft = dice.choice(soft).filter(|_| hard.is_empty());
        hard.extend(of_nodes.get(dice.usize(..14)).copied());
        Self {
            name,
            size: dice.usize(2..=4),
            gpus: [1, 1, 1, 2][dice.usize(..4)],
            cpus: [1, 1, 1, 7][dice.usize(..4)],
            tolerates: dice.bool(),
            // A spread holds only for as long as none of its pods is preempted.
            is_urgent: dice.u8(..5) == 0 || hard.contains(&Rule::Spread(domain)),
            hard,
            soft,
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = String> {
        (0..self.size).map(|index| format!("{}-{index}", self.name))
    }
}

impl Domain {
    fn key(self) -> &'static str {
        if self == Self::Host { HOSTNAME } else { ZONE }
    }
}

fn zone(index: u8) -> String {
    format!("z{index}")
}

fn taints() -> Value {
    json!([{"key": "team", "value": "vision", "effect": "NoSchedule"}])
}
