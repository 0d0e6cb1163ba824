//! Kubernetes' placement rules and the design's sums over [`Stored`], done the slow way.

use std::collections::BTreeMap;

use serde_json::Value;

use super::api::key_of;
use super::stored::{Claim, ClaimSet, Class, Node, Pod, Stored, fields, items, names, text};
use crate::objects::{Key, Kind};

/// One number of one budget.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Allowance {
    pub budget: String,
    pub namespaces: Vec<String>,
    /// `total`, a class or a resource name.
    pub key: String,
}

fn has_labels(labels: &Value, wanted: &Value) -> bool {
    fields(wanted).all(|(key, value)| labels[key] == *value)
}

fn meets_a_term(node: &Node, required: &Value) -> bool {
    let meets = |rule: &Value| {
        let name = Value::from(node.name.as_str());
        let key = rule["key"].as_str().unwrap_or_default();
        let value = if key == "metadata.name" { &name } else { &node.labels[key] };
        let number = |value: &Value| value.as_str()?.parse::<i64>().ok();
        let numbers = number(value).zip(number(&rule["values"][0]));
        match rule["operator"].as_str().unwrap_or_default() {
            "In" => items(&rule["values"]).any(|it| it == value),
            "NotIn" => items(&rule["values"]).all(|it| it != value),
            "Exists" => !value.is_null(),
            "DoesNotExist" => value.is_null(),
            "Gt" => numbers.is_some_and(|(has, bound)| has > bound),
            "Lt" => numbers.is_some_and(|(has, bound)| has < bound),
            _ => false,
        }
    };
    let is_met = |term: &Value| {
        let mut rules = items(&term["matchExpressions"]).chain(items(&term["matchFields"]));
        rules.clone().next().is_some() && rules.all(meets)
    };
    required.is_null() || items(&required["nodeSelectorTerms"]).any(is_met)
}

pub fn tolerates<'a>(tolerations: impl Iterator<Item = &'a Value> + Clone, node: &Node) -> bool {
    items(&node.taints).filter(|taint| taint["effect"] != "PreferNoSchedule").all(|taint| {
        tolerations.clone().any(|it| {
            ["key", "effect"].iter().all(|field| it[field].is_null() || it[field] == taint[field])
                && (it["operator"] == "Exists" || it["value"] == taint["value"])
        })
    })
}

pub fn volume_claims(pod: &Pod) -> impl Iterator<Item = Key> {
    let name = |volume: &Value| text(&volume["persistentVolumeClaim"]["claimName"]);
    items(&pod.spec["volumes"]).filter_map(name).map(|name| pod.key.sibling(name))
}

impl Class {
    pub fn selects(&self, node: &Node) -> bool {
        has_labels(&node.labels, &self.spec["nodeSelector"])
    }
}

impl Stored {
    pub fn class(&self, name: &str) -> &Class {
        self.classes.values().find(|class| class.name == name).unwrap()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.values().map(|node| &**node).find(|node| node.name == name)
    }

    pub fn all_claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values().map(|claim| &**claim)
    }

    pub fn set_of(&self, member: &Claim) -> Option<&ClaimSet> {
        self.sets.values().map(|set| &**set).find(|set| member.owner.as_ref() == Some(&set.uid))
    }

    pub fn members<'a>(&'a self, set: &'a ClaimSet) -> impl Iterator<Item = &'a Claim> {
        self.all_claims().filter(|claim| claim.owner.as_ref() == Some(&set.uid))
    }

    /// The one that the pod names, or that was made for its gang.
    pub fn set_for(&self, pod: &Pod) -> Option<&ClaimSet> {
        let mut near = self
            .sets
            .values()
            .map(|set| &**set)
            .filter(|set| set.key.namespace == pod.key.namespace);
        near.find(|set| match &pod.claim_set {
            Some(name) => set.key.name == name,
            None => pod.gang_size.is_some() && set.owner == pod.owner,
        })
    }

    pub fn live_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(|pod| &**pod).filter(|pod| !pod.has_ended)
    }

    /// Whether the pod's selector, required affinity and bound volumes allow the node.
    pub fn suits(&self, pod: &Pod, node: &Node) -> bool {
        let affinity = &pod.spec["affinity"]["nodeAffinity"];
        let is_reached = |claim: Key| {
            let name = text(&self.other(Kind::VolumeClaim, &claim)["spec"]["volumeName"]);
            let volume = self.other(Kind::Volume, &Key::cluster(name.unwrap_or_default()));
            meets_a_term(node, &volume["spec"]["nodeAffinity"]["required"])
        };
        has_labels(&node.labels, &pod.spec["nodeSelector"])
            && meets_a_term(node, &affinity["requiredDuringSchedulingIgnoredDuringExecution"])
            && volume_claims(pod).all(is_reached)
    }

    /// Whether the pods that are bound to the node leave enough of each resource that `counts`.
    pub fn has_room(&self, pod: &Pod, node: &Node, counts: impl Fn(&str) -> bool) -> bool {
        pod.requests.iter().filter(|(name, _)| counts(name)).all(|(name, asked)| {
            let there = self.live_pods().filter(|it| it.node.as_ref() == Some(&node.name));
            let used = there.fold(*asked, |sum, other| sum.saturating_add(other.asks(name)));
            used <= node.allocatable.get(name).copied().unwrap_or(0)
        })
    }

    pub fn has_room_beside_gpus(&self, pod: &Pod, node: &Node) -> bool {
        self.has_room(pod, node, |name| self.classes.values().all(|it| it.resource != name))
    }

    pub fn is_eligible(&self, class: &Class, node: &Node) -> bool {
        let rivals = self.classes.values().filter(|it| it.resource == class.resource);
        node.is_ready
            && !node.is_cordoned
            && tolerates(items(&class.spec["tolerations"]), node)
            && rivals.filter(|it| it.selects(node)).map(|it| &it.name).eq([&class.name])
    }

    /// `None` if no agent reports the resource name there.
    pub fn healthy(&self, node: &str, resource: &str) -> Option<u64> {
        let inventory = self.other(Kind::Inventory, &Key::cluster(node));
        let devices =
            items(&inventory["status"]["devices"]).filter(|it| it["resourceName"] == resource);
        devices.map(|device| u64::from(device["healthy"] == true)).reduce(|sum, one| sum + one)
    }

    pub fn served(&self, node: &Node, resource: &str) -> u64 {
        let allocatable = node.allocatable.get(resource).copied().unwrap_or(0);
        allocatable.min(self.healthy(&node.name, resource).unwrap_or(u64::MAX))
    }

    pub fn claims_with(&self, resource: &str) -> impl Iterator<Item = &Claim> {
        self.all_claims().filter(move |claim| self.class(&claim.class).resource == resource)
    }

    /// Lent units count once.
    pub fn held(&self, node: &str, resource: &str) -> u64 {
        self.claims_with(resource)
            .filter(|claim| claim.is_on(node))
            .map(|claim| claim.held - claim.borrowed)
            .sum()
    }

    /// What idle claims offer there less what is borrowed, which is negative while units are being taken back.
    pub fn to_borrow(&self, node: &str, resource: &str) -> i64 {
        let there = self.claims_with(resource).filter(|claim| claim.is_on(node));
        there.map(|it| it.lent.map_or(0, |_| it.held) as i64 - it.borrowed as i64).sum()
    }

    pub fn lends(&self, claim: &Claim) -> bool {
        let default = text(&self.class(&claim.class).spec["defaultWhenIdle"]);
        !claim.is_template
            && self.set_of(claim).is_none_or(|set| !set.is_for_gang)
            && claim.when_idle.as_ref().or(default.as_ref()).is_some_and(|it| it == "Lend")
    }

    /// Whether it is to have a placeholder while it is idle.
    pub fn is_backed(&self, claim: &Claim) -> bool {
        let is_of_gang = self.set_of(claim).is_some_and(|set| set.is_for_gang);
        self.class(&claim.class).spec["placeholder"].is_object()
            && !claim.is_template
            && !is_of_gang
            && !self.lends(claim)
    }

    /// What the pod asks for beyond those of its claims that `counts` accepts.
    pub fn uncovered(&self, pod: &Pod, resource: &str, counts: impl Fn(&Claim) -> bool) -> u64 {
        let own =
            self.claims_with(resource).filter(|it| it.attached.as_ref() == Some(&pod.consumer));
        pod.asks(resource).saturating_sub(own.filter(|it| counts(it)).map(|it| it.held).sum())
    }

    /// What pods that are bound or pinned there use beyond their claims.
    pub fn unclaimed(&self, node: &str, resource: &str) -> u64 {
        let there = self.live_pods().filter(|pod| pod.is_let_in() && pod.place() == Some(node));
        there.map(|pod| self.uncovered(pod, resource, |claim| claim.is_on(node))).sum()
    }

    pub fn taken(&self, node: &str, resource: &str) -> u64 {
        self.held(node, resource)
            + self.unclaimed(node, resource)
            + self.to_borrow(node, resource).min(0).unsigned_abs()
    }

    /// The VirtualMachines that name the claim, or that it is `for`.
    pub fn vms_of<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Key> {
        let near = self.vms.values().filter(|vm| vm.key.namespace == claim.key.namespace);
        near.filter(|vm| match &claim.for_vm {
            Some(name) => vm.key.name == name,
            None => names(&vm.entries).any(|name| claim.key.name == name),
        })
        .map(|vm| &vm.key)
    }

    /// Whether a VMI or pod that has not ended could have the claim in its set.
    pub fn is_named(&self, claim: &Claim) -> bool {
        let vmis = self.vmis.values().filter(|it| !it.has_ended).map(|it| (&it.key, &it.entries));
        let mut all = vmis.chain(self.live_pods().map(|it| (&it.key, &it.entries)));
        let is_on_its_set =
            |pod: &Pod| self.set_for(pod).is_some_and(|set| claim.owner.as_ref() == Some(&set.uid));
        // A VMI that has no launcher yet is not told from the others.
        let may_be_wanted = || {
            self.live_pods().any(is_on_its_set)
                || self.vmis.keys().any(|it| it.namespace == claim.key.namespace)
        };
        claim.for_vm.is_some()
            || (claim.is_member && may_be_wanted())
            || all.any(|(key, entries)| {
                key.namespace == claim.key.namespace
                    && names(entries).any(|it| claim.key.name == it)
            })
    }

    /// Whether only its own count and class decide where it goes.
    pub fn stands_alone(&self, claim: &Claim) -> bool {
        !claim.is_template
            && !claim.is_member
            && !claim.is_deleting
            && claim.attached.is_none()
            && !self.is_named(claim)
            && self.vms_of(claim).next().is_none()
    }

    pub fn limits(&self) -> BTreeMap<Allowance, u64> {
        let within = |contains: &dyn Fn(&str, &Value) -> bool| {
            let all = self.others(Kind::Namespace).map(|it| (key_of(it).name.to_string(), it));
            let all = all.filter(|(name, it)| contains(name, &it["metadata"]["labels"]));
            Vec::from_iter(all.map(|(name, _)| name))
        };
        let of_tenants = self.others(Kind::Tenant).map(|release| {
            let Key { namespace, name } = key_of(release);
            let top = match (namespace.as_str(), &name["tenant".len()..]) {
                (_, "-root") => "tenant-".into(),
                ("tenant-root", _) => format!("{name}-"),
                (parent, tail) => format!("{parent}{tail}-"),
            };
            let namespaces = within(&|name, _| format!("{name}-").starts_with(&top));
            (top, namespaces, &release["spec"]["values"]["resourceQuotas"])
        });
        let of_budgets = self.others(Kind::Budget).map(|budget| {
            let wanted = &budget["spec"]["namespaceSelector"]["matchLabels"];
            let namespaces = within(&|_, labels| has_labels(labels, wanted));
            (key_of(budget).name.to_string(), namespaces, &budget["spec"]["limits"])
        });
        let mut limits = BTreeMap::new();
        for (budget, namespaces, numbers) in of_tenants.chain(of_budgets) {
            for (key, most) in fields(numbers) {
                let key = key.trim_start_matches("gpu.cozystack.io/").into();
                let (budget, namespaces) = (budget.clone(), namespaces.clone());
                limits.insert(Allowance { budget, namespaces, key }, most.as_u64().unwrap());
            }
        }
        limits
    }

    pub fn counts(&self, allowance: &Allowance, namespace: &str, class: &str) -> bool {
        allowance.namespaces.iter().any(|it| it == namespace)
            && ["total", class, &self.class(class).resource].contains(&allowance.key.as_str())
    }

    pub fn claimed(&self, allowance: &Allowance) -> u64 {
        let counts = |it: &&Claim| self.counts(allowance, &it.key.namespace, &it.class);
        self.all_claims().filter(counts).map(|claim| claim.held).sum()
    }

    /// A resource name also counts what pods use of it with no claim.
    pub fn used(&self, allowance: &Allowance) -> u64 {
        let is_within = |pod: &&Pod| allowance.namespaces.iter().any(|it| pod.key.namespace == it);
        let unpaid = self.live_pods().filter(|pod| pod.is_let_in()).filter(is_within).map(|pod| {
            let covers = |it: &Claim| it.lost_on.is_some() || it.home.as_deref() == pod.place();
            self.uncovered(pod, &allowance.key, covers)
        });
        self.claimed(allowance) + unpaid.sum::<u64>()
    }

    /// Promise 7: every pod that waits for us, and every claim that is to get a node, says why it waits.
    pub fn check_reasons(&self, is_writable: impl Fn(&Key) -> bool) -> Result<(), String> {
        let pods = self.live_pods().filter(|pod| {
            pod.waits_for_us()
                && pod.gates.len() == usize::from(pod.is_gated())
                && !pod.is_deleting
                && pod.reason.is_none()
        });
        let claims = self.all_claims().filter(|it| {
            it.home.is_none() && !it.is_deleting && !it.is_released() && it.reason.is_none()
        });
        let keys = pods.map(|pod| &pod.key).chain(claims.map(|claim| &claim.key));
        match keys.into_iter().find(|key| is_writable(key)) {
            Some(key) => Err(format!("promise 7: {key} waits with no reason")),
            None => Ok(()),
        }
    }
}
