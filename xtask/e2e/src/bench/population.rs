//! A full cluster at rest, of any size: on each node four running pods with a claim each, and for each ten
//! nodes a tenant with a budget. Objects are written out when they are asked for.

use std::collections::BTreeMap;

use anyhow::Result;
use fastrand::Rng;
use gpuclaim_e2e::kinds::{self, Kind};
use gpuclaim_e2e::object::{Object, now};
use serde_json::{Value, json};

use crate::shapes::{self, GPUS_PER_VM};
use crate::site::{CLASS_NAME, GPUS_PER_NODE, node_name};

const VMS_PER_NODE: usize = GPUS_PER_NODE / GPUS_PER_VM;
const VMS_PER_TENANT: usize = 10 * VMS_PER_NODE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guests {
    /// Plain pods of a launcher's size, on a cluster without KubeVirt or Cozystack's billing.
    Pods,
    /// Each pod also has a VM, a VMI and a usage record.
    Vms,
}

pub struct Population {
    guests: Guests,
    vms: usize,
    by_plural: BTreeMap<&'static str, Shape>,
    has_usage: bool,
    /// Pods with no GPUs, which are listed after the others: so many of each shape.
    other_pods: Vec<(usize, String)>,
}

struct Shape {
    /// Each object takes one of these.
    variants: Vec<String>,
    /// There is one such object for so many VMs.
    step: usize,
}

impl Population {
    pub fn new(nodes: usize, guests: Guests) -> Result<Self> {
        let vms = nodes * VMS_PER_NODE;
        let shape = |(kind, object, step): (Kind, Value, usize)| {
            (kind.plural, Shape { variants: vec![shapes::stored(object).to_string()], step })
        };
        let (mut claim, mut pod) = (shapes::attached_claim(), shapes::running_launcher()?);
        claim["status"]["lastUse"] = shapes::last_use()?;
        if guests == Guests::Pods {
            let last_use = claim["status"]["lastUse"].take();
            claim["status"]["lastUse"] =
                last_use.with(json!({"vmi": null, "templateDigest": null, "pod": pod.name()}));
            claim["status"]["attachedTo"] = json!({"pod": pod.name(), "uid": pod.uid()});
            pod = shapes::without_vmi(pod);
        }
        let shapes = [
            (kinds::CLASS, shapes::full_class(), vms),
            (kinds::NAMESPACE, shapes::namespace(), VMS_PER_TENANT),
            (kinds::HELM_RELEASE, shapes::tenant(), VMS_PER_TENANT),
            (
                kinds::CONFIG_MAP,
                shapes::budget_notice(VMS_PER_TENANT * GPUS_PER_VM),
                VMS_PER_TENANT,
            ),
            (kinds::NODE, shapes::node(), VMS_PER_NODE),
            (kinds::GPU_NODE, shapes::inventory(), VMS_PER_NODE),
            (kinds::CLAIM, claim, 1),
            (kinds::WORKLOAD, shapes::usage_record(), 1),
            (kinds::VM, shapes::vm()?, 1),
            (kinds::VMI, shapes::vmi()?, 1),
            (kinds::POD, pod, 1),
        ];
        Ok(Self {
            guests,
            vms,
            by_plural: shapes.map(shape).into(),
            has_usage: false,
            other_pods: Vec::new(),
        })
    }

    /// Each node also publishes 8 devices in a ResourceSlice.
    pub fn with_slices(mut self) -> Self {
        let json = shapes::stored(crate::dra::slice_of("$NODE")).to_string();
        self.by_plural
            .insert(kinds::SLICE.plural, Shape { variants: vec![json], step: VMS_PER_NODE });
        self
    }

    /// Five for each VM, on the same nodes.
    pub fn with_other_pods(mut self) -> Self {
        let shape = |app| (self.vms, shapes::stored(shapes::other_pod(app, 40)).to_string());
        self.other_pods.extend((1..=5).map(shape));
        self
    }

    /// A hundred pods of 600 kB, one after the other in the list.
    pub fn with_large_pods(mut self) -> Self {
        self.other_pods.push((100, shapes::stored(shapes::other_pod(6, 60_000)).to_string()));
        self
    }

    /// For the page: claims in every phase and with no pods, and this month's usage.
    pub fn mixed(mut self) -> Self {
        let claim = |status: Value| {
            shapes::stored(shapes::attached_claim().with(json!({"status": status}))).to_string()
        };
        let waiting = json!([{"type": "Waiting", "status": "True", "reason": "Capacity", "message": "No node has 2 units free", "lastTransitionTime": now()}]);
        let mut variants = vec![claim(json!({})); 14];
        variants.extend(vec![
            claim(
                json!({"phase": "Bound", "attachedTo": null, "idleSince": now()})
            );
            4
        ]);
        variants.push(claim(json!({"phase": "Lost", "attachedTo": null, "conditions": waiting})));
        variants.push(claim(json!({"phase": "Pending", "attachedTo": null, "nodeName": null, "conditions": waiting})));
        self.by_plural.insert(kinds::CLAIM.plural, Shape { variants, step: 1 });
        for kind in [kinds::POD, kinds::VM, kinds::VMI] {
            self.by_plural.remove(kind.plural);
        }
        Self { has_usage: true, ..self }
    }

    /// The GPUUsage records that a list with this query gets. None is open.
    pub fn usage(&self, query: &str) -> Vec<Value> {
        let tenants = if self.has_usage && !query.contains("notin") {
            self.vms.div_ceil(VMS_PER_TENANT)
        } else {
            0
        };
        let record = |tenant: usize| {
            let dice = &mut Rng::with_seed(tenant as u64);
            let days = String::from_iter((1..=28).map(|day| {
                format!(" {day}={},{}", dice.u32(5_000_000..6_000_000), dice.u32(..5_000_000))
            }));
            json!({"spec": {
                "namespace": fill("$NAMESPACE", tenant * VMS_PER_TENANT), "namespaceUid": "u", "month": now()[..7], "asOf": now(),
                "lines": [format!("{CLASS_NAME} train -{days}")],
            }})
        };
        (0..tenants).map(record).collect()
    }

    pub fn lacks_group(&self, group: &str) -> bool {
        self.guests == Guests::Pods && matches!(group, "kubevirt.io" | "cozystack.io")
    }

    pub fn count(&self, plural: &str) -> usize {
        let others = self.other_pods.iter().filter(|_| plural == kinds::POD.plural);
        self.by_plural.get(plural).map_or(0, |shape| self.vms / shape.step)
            + others.map(|it| it.0).sum::<usize>()
    }

    pub fn object(&self, plural: &str, index: usize) -> String {
        let mut first = self.vms;
        for (count, json) in self.other_pods.iter().filter(|_| plural == kinds::POD.plural) {
            if (first..first + count).contains(&index) {
                return fill(json, index - first);
            }
            first += count;
        }
        let shape = self.by_plural.get(plural);
        let chosen = shape
            .and_then(|it| Some((Rng::with_seed(index as u64).choice(&it.variants)?, it.step)));
        chosen.map_or_else(String::new, |(json, step)| fill(json, index * step))
    }
}

/// Puts in the names that go with that VM.
pub fn fill(shape: &str, vm: usize) -> String {
    let uid = |kind: u8| format!("{vm:08x}-000{kind}-4000-8000-000000000000");
    let words = [
        ("NAMESPACE", format!("tenant-team{:04}", vm / VMS_PER_TENANT)),
        ("NODE", node_name(vm / VMS_PER_NODE)),
        ("CLAIM", format!("train-{vm:05}")),
        ("VM_NAME", format!("trainer-{vm:05}")),
        ("VM_UID", uid(1)),
        ("VMI_UID", uid(2)),
        ("POD_UID", uid(3)),
        ("OWN_UID", uid(4)),
    ];
    let mut parts = shape.split('$');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = words.iter().find_map(|(word, value)| Some([value, part.strip_prefix(word)?]));
        text.extend(known.unwrap_or(["$", part]));
    }
    text
}
