//! What a namespace holds at this moment, and under which names that is billed.

use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_api::UsageAmounts;
use jiff::Timestamp;

use super::Item;
use crate::ledger::{Change, Ledger};
use crate::objects::{Claim, Class, ConsumerRef, Key, Kind, Name, Namespace, Pod, ResourceClaim};

/// As long as a kind and a name can be. An owner reference may hold any text.
const LONGEST_WORKLOAD: usize = 63 + 1 + 253;
/// Those of the hash in the name of a Deployment's ReplicaSet.
const HASH_LETTERS: &str = "bcdfghjklmnpqrstvwxz2456789";
/// For how long after its scheduled minute a CronJob's Job may still make pods.
const LONGEST_CRON_RUN_MINUTES: i64 = 30 * 24 * 60;

/// A namespace. A later one of the same name is another.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Payer {
    pub namespace: Name,
    pub uid: Name,
}

#[derive(Clone, Debug, Default)]
pub struct Holdings {
    pub payer: Payer,
    /// In order.
    pub budgets: Vec<String>,
    pub holdings: Vec<Holding>,
}

#[derive(Clone, Debug)]
pub struct Holding {
    pub item: Item,
    pub units: UsageAmounts,
    /// It was not held earlier than this.
    pub since: Timestamp,
}

#[derive(Debug, Default)]
pub struct Meter {
    changed: BTreeSet<Name>,
    has_all_changed: bool,
    /// By namespace, and by the UID of a consumer. A claim outlasts its pod, and must keep the pod's workload.
    workloads: BTreeMap<Name, BTreeMap<Name, Name>>,
}

impl Meter {
    /// Call it before the ledger observes the change. What changes in other ways takes [`Self::notice_all`].
    pub fn notice(&mut self, change: &Change, ledger: &Ledger) {
        let (kind, key) = match change {
            Change::Applied(object) => (object.kind(), &object.meta().key),
            Change::Deleted(kind, key) => (*kind, key),
            Change::Listed { .. } => return self.notice_all(),
            _ => return,
        };
        match kind {
            Kind::Claim | Kind::Pod | Kind::ResourceClaim => {
                _ = self.changed.insert(key.namespace.clone())
            }
            Kind::Namespace => _ = self.changed.insert(key.name.clone()),
            Kind::Class | Kind::Budget if ledger.store.object(kind, key).is_none() => {
                self.notice_all()
            }
            _ => {}
        }
    }

    pub fn notice_all(&mut self) {
        self.has_all_changed = true;
    }

    /// The namespaces that may have changed since the last call, with `None` for one that is gone.
    pub fn read(&mut self, ledger: &Ledger) -> Vec<(Name, Option<Holdings>)> {
        let mut changed = std::mem::take(&mut self.changed);
        if std::mem::take(&mut self.has_all_changed) {
            changed.extend(ledger.all::<Namespace>().map(|it| it.meta.name().clone()));
            changed.extend(self.workloads.keys().cloned());
        }
        changed.into_iter().map(|name| (name.clone(), self.holdings(ledger, &name))).collect()
    }

    fn holdings(&mut self, ledger: &Ledger, namespace: &Name) -> Option<Holdings> {
        let known = self.workloads.remove(namespace).unwrap_or_default();
        let uid = ledger.store.named::<Namespace>(namespace)?.meta.uid.clone();
        let workloads = self.workloads.entry(namespace.clone()).or_default();
        let mut holdings = Vec::new();
        for claim in ledger.store.in_namespace::<Claim>(namespace).filter(|it| it.home().is_some())
        {
            let workload = claim.consumer().map(|it| {
                let name = known.get(&it.uid).cloned().unwrap_or_else(|| workload_of(ledger, it));
                workloads.entry(it.uid.clone()).or_insert(name).clone()
            });
            holdings.push(of_claim(claim, workload.unwrap_or_default()));
        }
        holdings.extend(of_claimless_pods(ledger, namespace));
        let foreign = ledger
            .store
            .in_namespace::<ResourceClaim>(namespace)
            .filter(|it| it.held_for.is_none());
        holdings.extend(foreign.flat_map(|it| of_foreign_claim(ledger, it)));
        let budgets =
            if holdings.is_empty() { Vec::new() } else { ledger.budget_titles(namespace) };
        Some(Holdings { payer: Payer { namespace: namespace.clone(), uid }, budgets, holdings })
    }
}

fn of_claim(claim: &Claim, workload: Name) -> Holding {
    let status = &claim.status;
    let (claim_name, workload) = match &claim.membership {
        _ if claim.is_template => (Name::default(), workload),
        Some(it) if it.is_of_gang && workload.is_empty() => {
            (Name::default(), reference("gang", &it.set.name))
        }
        Some(it) if it.is_of_gang => (Name::default(), workload),
        _ => (claim.name().clone(), workload),
    };
    Holding {
        item: Item { class: claim.class.clone(), claim: claim_name, workload },
        units: UsageAmounts {
            held: status.held,
            in_use: if status.attached.is_some() { status.held } else { 0 },
            lent: status.lent.unwrap_or(0),
            borrowed: status.borrowed,
        },
        since: status.bound_at.unwrap_or(claim.meta.created),
    }
}

fn claimless(class: &Class, workload: Name, units: u64, created: Timestamp) -> Holding {
    Holding {
        item: Item { class: class.name().clone(), claim: Name::default(), workload },
        units: UsageAmounts { held: units, in_use: units, ..UsageAmounts::default() },
        since: created.max(class.meta.created),
    }
}

/// What pods on a node have beyond their consumer's claims.
fn of_claimless_pods(ledger: &Ledger, namespace: &Name) -> Vec<Holding> {
    let (mut holdings, mut covered) = (Vec::new(), BTreeMap::new());
    for pod in ledger.store.in_namespace::<Pod>(namespace).filter(|pod| !pod.has_ended) {
        let (Some(id), Some(node)) = (pod.consumer(), &pod.node) else { continue };
        for (resource, units) in
            pod.requests.iter().filter(|(name, _)| ledger.is_class_resource(name))
        {
            let left = covered.entry((id.uid.clone(), resource)).or_insert_with(|| {
                let claims = ledger
                    .attached_claims(&id)
                    .filter(|it| ledger.resource_of(&it.class) == Some(resource));
                claims.map(|it| it.status.held).sum::<u64>()
            });
            let beyond = units.saturating_sub(*left);
            *left = left.saturating_sub(units);
            let mut classes = ledger.classes_with(resource).filter(|_| beyond > 0);
            let class = classes.find(|it| ledger.availability(it.name(), node).is_some());
            holdings.extend(
                class.map(|it| claimless(it, workload_of_pod(pod), beyond, pod.meta.created)),
            );
        }
    }
    holdings
}

/// The DRA devices of a class that Kubernetes has allocated to a ResourceClaim.
fn of_foreign_claim(ledger: &Ledger, claim: &ResourceClaim) -> Vec<Holding> {
    let Some(node) = &claim.node else { return Vec::new() };
    let devices = ledger.devices_on(node);
    let holding = |id| {
        let device = devices.get(id)?;
        let has_it = |it: &&Class| {
            it.spec.dra.as_ref().is_some_and(|source| source.selects(device))
                && ledger.availability(it.name(), node).is_some()
        };
        let class = ledger.all::<Class>().find(has_it)?;
        Some(claimless(class, reference("resourceclaim", claim.meta.name()), 1, claim.meta.created))
    };
    claim.devices.iter().filter_map(holding).collect()
}

fn workload_of(ledger: &Ledger, ConsumerRef { kind, key, uid }: &ConsumerRef) -> Name {
    let pod = |key: &Key| ledger.get::<Pod>(key).filter(|pod| pod.meta.uid == *uid);
    match kind {
        Kind::Vmi => reference("vm", &key.name),
        _ => pod(key).map_or_else(|| reference("pod", &key.name), workload_of_pod),
    }
}

/// Deployments and CronJobs are told by the names that they give, so that their ReplicaSets and Jobs need no watch.
fn workload_of_pod(pod: &Pod) -> Name {
    let Some(owner) = &pod.controller else { return reference("pod", pod.meta.name()) };
    let (stem, suffix) = owner.name.rsplit_once('-').unwrap_or_default();
    let is_hash =
        (5..=10).contains(&suffix.len()) && suffix.chars().all(|it| HASH_LETTERS.contains(it));
    let minute = pod.meta.created.as_second() / 60;
    let is_minute = suffix
        .parse()
        .is_ok_and(|it| (minute - LONGEST_CRON_RUN_MINUTES..=minute + 1).contains(&it));
    match owner.kind.as_str() {
        "ReplicaSet" if is_hash => reference("deployment", stem),
        "Job" if is_minute => reference("cronjob", stem),
        "VirtualMachineInstance" => reference("vm", &owner.name),
        kind => reference(&kind.to_ascii_lowercase(), &owner.name),
    }
}

fn reference(kind: &str, name: &str) -> Name {
    let plain = |it: char| if it.is_ascii_alphanumeric() || "-.:".contains(it) { it } else { '_' };
    let all = kind.chars().map(plain).chain(['/']).chain(name.chars().map(plain));
    String::from_iter(all.take(LONGEST_WORKLOAD)).into()
}
