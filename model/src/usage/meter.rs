//! What a namespace holds at this moment, and under which names that is billed.

use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_api::UsageAmounts;
use jiff::Timestamp;

use super::Item;
use crate::ledger::{Change, Ledger, Link};
use crate::objects::{
    Claim, Class, ConsumerRef, DeviceId, Kind, Name, Namespace, Node, Object, Pod, ResourceClaim,
    Slice, Typed,
};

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
    /// By namespace.
    remembered: BTreeMap<Name, Remembered>,
}

/// What the last reading found, and the ledger may no longer know.
#[derive(Debug, Default)]
struct Remembered {
    /// By the UID of a consumer or a gang's set. A claim outlasts its pod.
    workloads: BTreeMap<Name, Name>,
    /// The units of claims, by consumer and resource name. The watch of pods may be behind when a claim is taken back.
    covered: BTreeMap<(Name, Name), u64>,
    /// A driver may withdraw a device that is in use.
    classes: BTreeMap<DeviceId, Name>,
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
        let uses_devices =
            |it: &Object| Pod::within(it).is_some_and(|pod| pod.consumer().is_some());
        match kind {
            Kind::Pod
                if !matches!(change, Change::Applied(new) if uses_devices(new))
                    && !ledger.store.object(kind, key).is_some_and(uses_devices) => {}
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
            changed.extend(self.remembered.keys().cloned());
        }
        changed.into_iter().map(|name| (name.clone(), self.holdings(ledger, &name))).collect()
    }

    fn holdings(&mut self, ledger: &Ledger, namespace: &Name) -> Option<Holdings> {
        let known = self.remembered.remove(namespace).unwrap_or_default();
        let uid = ledger.store.named::<Namespace>(namespace)?.meta.uid.clone();
        let found = self.remembered.entry(namespace.clone()).or_default();
        let mut holdings = Vec::new();
        for claim in ledger.store.in_namespace::<Claim>(namespace).filter(|it| it.home().is_some())
        {
            let gang = claim.membership.as_deref().filter(|it| it.is_of_gang);
            let workload =
                gang.map(|it| &it.uid).or(claim.consumer().map(|it| &it.uid)).map(|uid| {
                    let name = || {
                        known
                            .workloads
                            .get(uid)
                            .cloned()
                            .unwrap_or_else(|| workload_of(ledger, claim))
                    };
                    found.workloads.entry(uid.clone()).or_insert_with(name).clone()
                });
            holdings.push(of_claim(claim, workload.unwrap_or_default()));
        }
        holdings.extend(of_claimless_pods(ledger, namespace, &known, found));
        let foreign = ledger
            .store
            .in_namespace::<ResourceClaim>(namespace)
            .filter(|it| it.held_for.is_none());
        for (claim, id) in foreign.flat_map(|claim| claim.devices.iter().map(move |id| (claim, id)))
        {
            let Some(class) = class_of_device(ledger, claim, id, known.classes.get(id)) else {
                continue;
            };
            found.classes.insert(id.clone(), class.name().clone());
            holdings.push(claimless(
                class,
                reference("resourceclaim", claim.meta.name()),
                1,
                claim.meta.created,
            ));
        }
        let budgets =
            if holdings.is_empty() { Vec::new() } else { ledger.budget_titles(namespace) };
        Some(Holdings { payer: Payer { namespace: namespace.clone(), uid }, budgets, holdings })
    }
}

fn of_claim(claim: &Claim, workload: Name) -> Holding {
    let status = &claim.status;
    let claim_name = if claim.is_template || claim.is_of_gang() {
        Name::default()
    } else {
        claim.name().clone()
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
fn of_claimless_pods(
    ledger: &Ledger,
    namespace: &Name,
    known: &Remembered,
    found: &mut Remembered,
) -> Vec<Holding> {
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
                let key = (id.uid.clone(), resource.clone());
                let units = claims
                    .map(|it| it.status.held)
                    .sum::<u64>()
                    .max(known.covered.get(&key).copied().unwrap_or(0));
                *found.covered.entry(key).or_insert(units)
            });
            let beyond = units.saturating_sub(*left);
            *left = left.saturating_sub(units);
            let class =
                ledger.classes_with(resource).find(|it| beyond > 0 && selects(ledger, it, node));
            holdings.extend(
                class.map(|it| claimless(it, workload_of_pod(pod), beyond, pod.meta.created)),
            );
        }
    }
    holdings
}

/// By its labels alone, since a pod runs on while its node offers no units.
fn selects(ledger: &Ledger, class: &Class, node: &Name) -> bool {
    ledger.store.named::<Node>(node).is_some_and(|node| class.spec.selector.selects(&node.labels))
}

/// Of one that Kubernetes has allocated to a ResourceClaim.
fn class_of_device<'a>(
    ledger: &'a Ledger,
    claim: &ResourceClaim,
    id: &DeviceId,
    known: Option<&Name>,
) -> Option<&'a Class> {
    let publisher = || {
        ledger.store.linked::<Slice>(Link::InPool(id.pool_key())).find_map(|it| it.node.as_ref())
    };
    let node = claim.node.as_ref().or_else(publisher)?;
    let of_driver =
        ledger.all::<Class>().filter_map(|class| Some((class, class.spec.dra.as_ref()?)));
    let of_driver = Vec::from_iter(
        of_driver
            .filter(|(class, source)| source.driver == id.driver && selects(ledger, class, node)),
    );
    let found = match ledger.devices_on(node).get(id) {
        Some(device) => of_driver.iter().find(|(_, source)| source.selects(device)),
        None => {
            of_driver.iter().find(|(class, _)| Some(class.name()) == known || of_driver.len() == 1)
        }
    };
    found.map(|(class, _)| *class)
}

fn workload_of(ledger: &Ledger, claim: &Claim) -> Name {
    match (claim.membership.as_ref().filter(|it| it.is_of_gang), claim.consumer()) {
        (Some(gang), _) => {
            let pod = ledger.gang_pods(&gang.set).find(|pod| pod.controller.is_some());
            pod.map_or_else(|| reference("gang", &gang.set.name), workload_of_pod)
        }
        (_, Some(ConsumerRef { kind: Kind::Vmi, key, .. })) => reference("vm", &key.name),
        (_, Some(ConsumerRef { key, uid, .. })) => {
            let pod = ledger.get::<Pod>(key).filter(|pod| pod.meta.uid == *uid);
            pod.map_or_else(|| reference("pod", &key.name), workload_of_pod)
        }
        (None, None) => Name::default(),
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
