//! Claims and pods as the checker reads them, and what it knows of the site.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::object::{Object, requests};

/// Units by class.
pub type Units = BTreeMap<String, u32>;
/// A node's labels, or a selector of them.
pub type Labels = BTreeMap<String, String>;

/// Nodes and limits stay the same through a run. Each class has a resource name of its own.
pub struct Site {
    /// Units by node.
    pub nodes: BTreeMap<String, Units>,
    /// By node.
    pub labels: BTreeMap<String, Labels>,
    pub limits: Vec<Limit>,
}

pub struct Limit {
    pub name: &'static str,
    pub namespaces: &'static [&'static str],
    /// `None` for all classes together.
    pub class: Option<&'static str>,
    pub units: u32,
}

impl Site {
    pub const RESOURCE_PREFIX: &str = "nvidia.com/";
    pub const RACK: &str = "example.com/rack";
    /// The class with placeholders.
    pub const BACKED_CLASS: &str = "l40";
    /// The name of each tenant's `AllOrNothing` set.
    pub const WHOLE_SET: &str = "whole";

    pub fn capacity(&self, node: &str, class: &str) -> u32 {
        self.nodes.get(node).and_then(|units| units.get(class)).copied().unwrap_or(0)
    }

    pub fn suits(&self, node: &str, selector: &Labels) -> bool {
        let labels = self.labels.get(node);
        selector.iter().all(|(key, value)| labels.and_then(|it| it.get(key)) == Some(value))
    }
}

impl Limit {
    pub fn counts(&self, namespace: &str, class: &str) -> bool {
        self.namespaces.contains(&namespace) && self.class.is_none_or(|own| own == class)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub revision: String,
    pub class: String,
    pub count: u32,
    pub for_vm: String,
    pub is_template: bool,
    /// Of the claim set that it is a member of.
    pub set: String,
    pub set_uid: String,
    pub is_of_gang: bool,
    /// Whether its set is `AllOrNothing`.
    pub is_of_order: bool,
    pub was_used: bool,
    pub is_deleting: bool,
    pub has_finalizer: bool,
    pub phase: String,
    pub node: String,
    pub held: u32,
    /// Of those.
    pub borrowed: u32,
    pub lends: bool,
    /// Whether it has an expiry that stops its consumer.
    pub stops: bool,
    /// The UID of its consumer.
    pub consumer: String,
    pub waits_for: String,
    pub earmark: String,
    /// The node selector in its `lastUse`. Moves are not judged by it, but by the pods that were seen.
    pub recorded_selector: Labels,
    /// In Unix seconds, as are the next two.
    pub repacked_at: Option<i64>,
    /// From when on it is to be released, if it is idle. The run's classes set no limit.
    pub due_at: Option<i64>,
    /// No earlier than this version was stored.
    pub seen_at: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// The UID of its VMI, or its own.
    pub consumer: String,
    pub vmi: String,
    /// The claims that its annotation names.
    pub named: Vec<String>,
    /// What its annotation's templates add to those.
    pub templates: Units,
    /// The claim set that it names.
    pub set: String,
    /// The name of its owner, if it is of a gang.
    pub gang: String,
    pub borrows: bool,
    /// The UID of the claim whose placeholder it is.
    pub stands_for: String,
    /// None for a placeholder, since it is judged with its claim.
    pub units: Units,
    pub selector: Labels,
    pub node: String,
    pub is_gated: bool,
    /// Whether it names our scheduler.
    pub is_routed: bool,
    /// Whether its owner makes a new pod without waiting for this one to end.
    pub is_replaced: bool,
    pub is_deleting: bool,
    pub phase: String,
    pub waits_for: String,
}

/// The claims and pods at one revision, by UID.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub claims: BTreeMap<String, Claim>,
    pub pods: BTreeMap<String, Pod>,
}

/// Units that a consumer's pods use on a node beyond what its claims hold there.
pub struct Excess<'a> {
    pub pod: &'a Pod,
    pub class: &'a str,
    pub units: u32,
}

impl Claim {
    pub fn read(claim: &Value) -> Self {
        let number = |pointer| claim.at(pointer).as_u64().map_or(0, |number| number as u32);
        let time = |pointer| claim.text(pointer).parse::<Timestamp>().ok().map(|it| it.as_second());
        let idle = claim.text("/spec/releaseAfterIdle").trim_end_matches('s').parse::<i64>().ok();
        let idle_until = time("/status/idleSince").zip(idle).map(|(since, idle)| since + idle);
        let set = claim.label("gpu.cozystack.io/claim-set").unwrap_or_default();
        let is_of_gang = claim.label("gpu.cozystack.io/gang").is_some();
        Self {
            set: set.into(),
            set_uid: if set.is_empty() { "" } else { claim.controller().text("/uid") }.into(),
            is_of_gang,
            is_of_order: is_of_gang || set == Site::WHOLE_SET,
            was_used: claim.entries("/status/lastUse").next().is_some(),
            earmark: claim.text("/status/earmarkedNode").into(),
            recorded_selector: labels(claim.at("/status/lastUse/nodeSelector")),
            repacked_at: time("/status/repackedAt"),
            due_at: idle_until.into_iter().chain(time("/spec/expiresAt")).min(),
            seen_at: Timestamp::now().as_second(),
            namespace: claim.namespace().into(),
            name: claim.name().into(),
            revision: claim.text("/metadata/resourceVersion").into(),
            class: claim.text("/spec/className").into(),
            count: number("/spec/count"),
            for_vm: claim.text("/spec/for/virtualMachine").into(),
            is_template: claim.label("gpu.cozystack.io/template-claim").is_some(),
            is_deleting: claim.is_deleting(),
            has_finalizer: claim.has_finalizer("gpu.cozystack.io/claim-protection"),
            phase: claim.phase().into(),
            node: claim.node().into(),
            held: number("/status/heldCount"),
            borrowed: number("/status/borrowedCount"),
            lends: claim.at("/spec/whenIdle") == "Lend",
            stops: claim.at("/spec/onExpiry") == "Stop" && time("/spec/expiresAt").is_some(),
            consumer: claim.text("/status/attachedTo/uid").into(),
            waits_for: reason(claim.condition("Waiting"), "True"),
        }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.phase.as_str(), "Bound" | "Attached")
    }

    /// What it holds, or would be booked with.
    pub fn units(&self) -> u32 {
        if self.is_charged() { self.held } else { self.count }
    }

    pub fn is_for(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace && !pod.vmi.is_empty() && self.for_vm == pod.vmi
    }

    pub fn is_member_for(&self, pod: &Pod) -> bool {
        let is_its = if self.is_of_gang {
            !pod.gang.is_empty() && self.set.starts_with(&pod.gang)
        } else {
            self.set == pod.set
        };
        self.namespace == pod.namespace && !self.set.is_empty() && is_its
    }

    pub fn is_template_of(&self, pod: &Pod) -> bool {
        let consumer = if pod.vmi.is_empty() { &pod.name } else { &pod.vmi };
        let stem = self.name.rsplit_once("-gpu-").map(|(stem, _)| stem);
        self.is_template && self.namespace == pod.namespace && stem == Some(consumer)
    }

    pub fn is_charged(&self) -> bool {
        self.is_held() || self.phase == "Lost"
    }
}

impl Pod {
    pub fn read(pod: &Value) -> Self {
        let vmi = Some(pod.controller()).filter(|owner| owner["kind"] == "VirtualMachineInstance");
        let entries: Vec<Value> = pod
            .annotation("gpu.cozystack.io/claims")
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default();
        let gpus = requests(pod).into_iter().filter_map(|(resource, thousandths)| {
            Some((
                resource.strip_prefix(Site::RESOURCE_PREFIX)?.to_owned(),
                (thousandths / 1000) as u32,
            ))
        });
        let mut templates = Units::new();
        for template in
            entries.iter().map(|entry| &entry["claimTemplate"]).filter(|it| it.is_object())
        {
            *templates.entry(template.text("/className").into()).or_default() +=
                template["count"].as_u64().unwrap_or(1) as u32;
        }
        let held_for = pod.annotation("gpu.cozystack.io/held-for").unwrap_or_default();
        Self {
            borrows: pod.annotation("gpu.cozystack.io/borrow") == Some("true"),
            stands_for: held_for.rsplit('/').next().unwrap_or_default().into(),
            templates,
            set: pod.annotation("gpu.cozystack.io/claim-set").unwrap_or_default().into(),
            gang: pod
                .annotation("gpu.cozystack.io/gang-size")
                .map_or("", |_| pod.controller().text("/name"))
                .into(),
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            consumer: vmi.map_or(pod.uid(), |owner| owner.text("/uid")).into(),
            vmi: vmi.map_or("", |owner| owner.text("/name")).into(),
            named: entries
                .iter()
                .filter_map(|entry| entry["claim"].as_str().map(String::from))
                .collect(),
            units: gpus.filter(|_| held_for.is_empty()).collect(),
            selector: labels(pod.at("/spec/nodeSelector")),
            node: pod.node().into(),
            is_gated: pod
                .items("/spec/schedulingGates")
                .iter()
                .any(|gate| gate["name"] == "gpu.cozystack.io/claims"),
            is_routed: pod.text("/spec/schedulerName") == "gpuclaim",
            is_deleting: pod.is_deleting(),
            is_replaced: ["Job", "ReplicaSet"].contains(&pod.controller().text("/kind")),
            phase: pod.phase().into(),
            waits_for: reason(pod.condition("gpu.cozystack.io/ClaimsReady"), "False"),
        }
    }

    pub fn waits_for_us(&self) -> bool {
        self.is_gated || (self.is_routed && self.node.is_empty())
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.phase.as_str(), "Succeeded" | "Failed")
    }
}

impl State {
    pub fn read(claims: &[Value], pods: &[Value]) -> Self {
        Self {
            claims: claims.iter().map(|claim| (claim.uid().into(), Claim::read(claim))).collect(),
            pods: pods.iter().map(|pod| (pod.uid().into(), Pod::read(pod))).collect(),
        }
    }

    pub fn held_on(&self, node: &str, class: &str) -> impl Iterator<Item = &Claim> {
        self.claims
            .values()
            .filter(move |claim| claim.is_held() && claim.node == node && claim.class == class)
    }

    pub fn excesses(&self) -> Vec<Excess<'_>> {
        let mut used = BTreeMap::<_, (u32, &Pod)>::new();
        for pod in self.pods.values().filter(|pod| pod.is_live() && !pod.node.is_empty()) {
            for (class, units) in &pod.units {
                used.entry((&pod.consumer, &pod.node, class)).or_insert((0, pod)).0 += units;
            }
        }
        let excesses = used.into_iter().map(|(place @ (.., class), (used, pod))| {
            let covers = |claim: &&Claim| {
                claim.is_charged() && (&claim.consumer, &claim.node, &claim.class) == place
            };
            let own = total(self.claims.values().filter(covers));
            Excess { pod, class, units: used.saturating_sub(own) }
        });
        excesses.filter(|excess| excess.units > 0).collect()
    }

    pub fn charged_to(&self, limit: &Limit) -> impl Iterator<Item = &Claim> {
        self.claims
            .values()
            .filter(|claim| claim.is_charged() && limit.counts(&claim.namespace, &claim.class))
    }
}

pub fn total<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> u32 {
    claims.into_iter().map(|claim| claim.held).sum()
}

/// What they take of a node, where a lent unit counts once.
pub fn owned<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> u32 {
    claims.into_iter().map(|claim| claim.held.saturating_sub(claim.borrowed)).sum()
}

pub fn labels(map: &Value) -> Labels {
    serde_json::from_value(map.clone()).unwrap_or_default()
}

/// Empty unless the condition has that status, a reason and a message.
fn reason(condition: &Value, status: &str) -> String {
    let explains = condition["status"] == status && !condition.text("/message").is_empty();
    if explains { condition.text("/reason").into() } else { String::new() }
}
