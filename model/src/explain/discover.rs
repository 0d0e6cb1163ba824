//! Classes for the GPUs that no class offers yet.

use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_api::names::{KEY_PREFIX, TOTAL};
use gpuclaim_api::{
    ClassSource, Device, GPUClass, GPUClassSpec, GPUNode, Mode, TaintEffect, Toleration,
};

use crate::ledger::Ledger;
use crate::objects::{Class, Name, Node, Taint};
use crate::words::listed;

/// Set by NVIDIA's GPU feature discovery.
const PRODUCT_LABEL: &str = "nvidia.com/gpu.product";
/// Leaves room for a number within the 63 characters of a class's name.
const LONGEST_NAME: usize = 56;

#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    pub class: GPUClass,
    pub nodes: Vec<Name>,
    pub units: u64,
    /// What to check or do before it is applied.
    pub notes: Vec<String>,
}

/// What nodes must have in common to share a class.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Card {
    resource: Name,
    vendor: String,
    model: String,
    profile: Option<String>,
}

impl Card {
    fn new(node: &Node, resource: &Name, device: Option<&Device>) -> Self {
        let (domain, short) = resource.split_once('/').unwrap_or(("", resource));
        let vendor = match domain {
            "nvidia.com" => "NVIDIA",
            "amd.com" => "AMD",
            "gpu.intel.com" => "Intel",
            _ => device.and_then(|it| it.vendor.as_deref()).unwrap_or(domain),
        };
        // The PCI ID database has the chip, then the product in brackets: "AD102GL [L40S]".
        let reported = device.and_then(|it| it.model.as_deref()).map(|model| {
            model.split_once('[').map_or(model, |(_, product)| product.trim_end_matches(']'))
        });
        let labelled = node.labels.get(PRODUCT_LABEL).filter(|_| domain == "nvidia.com");
        let labelled = labelled.map(|product| product.trim_start_matches("NVIDIA-"));
        let model = reported.into_iter().chain(labelled).find(|it| !it.is_empty()).unwrap_or(short);
        let cut = |text: &str| text.chars().take(63).collect();
        let profile = device.and_then(|it| it.profile.clone());
        Self { resource: resource.clone(), vendor: cut(vendor), model: cut(model), profile }
    }

    fn class_name(&self, taken: &BTreeSet<String>) -> String {
        let slice = self.resource.split_once("/mig-").filter(|_| !self.model.starts_with("mig-"));
        let title = match (&self.profile, slice) {
            (Some(profile), _) => profile.trim_start_matches("NVIDIA").to_owned(),
            (None, Some((_, slice))) => format!("{}-{slice}", self.model),
            (None, None) => self.model.clone(),
        };
        class_name(&title, taken)
    }
}

/// A name that a class may have, and that is not taken.
pub(super) fn class_name(title: &str, taken: &BTreeSet<String>) -> String {
    let words = title.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let slug = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    let slug = slug[..slug.len().min(LONGEST_NAME)].trim_end_matches('-');
    let slug = if slug.is_empty() { "gpu" } else { slug };
    let mut names = std::iter::once(slug.to_owned()).chain((2..).map(|n| format!("{slug}-{n}")));
    names.find(|name| name != TOTAL && !taken.contains(name)).unwrap_or_default()
}

impl Ledger {
    /// `reports` are the agents' GPUNodes, which know the models.
    pub fn discover(&self, reports: &[GPUNode]) -> Vec<Proposal> {
        let devices: BTreeMap<_, _> = reports
            .iter()
            .filter_map(|it| Some((it.metadata.name.as_deref()?, &it.status.as_ref()?.devices)))
            .collect();
        let mut groups = BTreeMap::<Card, (Vec<&Node>, bool)>::new();
        for node in self.all::<Node>() {
            let reported = devices.get(node.meta.name().as_str()).filter(|it| !it.is_empty());
            for (resource, _) in node.allocatable.iter() {
                let is_its = |it: &&Device| it.resource_name.as_deref() == Some(resource.as_str());
                let device = reported.and_then(|devices| devices.iter().find(is_its));
                // A vendor's prefix is only a hint, which an agent that sees the node overrules.
                let is_gpu =
                    self.is_gpu(resource) || (self.looks_like_gpu(resource) && reported.is_none());
                if is_gpu && self.classes_on(node, resource).next().is_none() {
                    let group = groups.entry(Card::new(node, resource, device)).or_default();
                    group.0.push(node);
                    group.1 |= device.is_some();
                }
            }
        }
        let mut taken: BTreeSet<_> = self.all::<Class>().map(|it| it.name().to_string()).collect();
        let propose = |(card, (nodes, is_reported)): (Card, (Vec<&Node>, bool))| {
            let name = card.class_name(&taken);
            taken.insert(name.clone());
            self.propose(&name, card, &nodes, is_reported)
        };
        let mut proposals: Vec<_> = groups.into_iter().map(propose).collect();
        proposals.extend(self.discover_dra(&mut taken));
        proposals
    }

    fn propose(&self, name: &str, card: Card, nodes: &[&Node], is_reported: bool) -> Proposal {
        let (resource, mut notes) = (&card.resource, Vec::new());
        if !is_reported {
            notes.push(format!(
                "No agent reports {resource}. Check that it is a GPU, and check the model and mode."
            ));
        }
        let own: BTreeSet<_> = nodes.iter().map(|node| node.meta.name()).collect();
        let others: Vec<_> = (self.all::<Node>())
            .filter(|node| node.allocatable.get(resource) > 0 && !own.contains(node.meta.name()))
            .collect();
        let mut node_selector = BTreeMap::new();
        if !others.is_empty() {
            let (key, value) = telling_label(nodes, &others).unwrap_or_else(|| {
                let key = format!("{KEY_PREFIX}{name}");
                notes.push(format!("Other nodes offer {resource} too, and no label of the GPU tells them apart. Label those of this class {key}=true."));
                (key, "true".into())
            });
            node_selector.insert(key, value);
        }
        let tolerations = gpu_tolerations(nodes, &mut notes);
        let units = nodes.iter().map(|node| self.served(node, resource));
        let units = units.fold(0, u64::saturating_add);
        let spec = GPUClassSpec {
            mode: if card.profile.is_some() { Mode::Vgpu } else { Mode::Passthrough },
            source: ClassSource::device_plugin(resource.as_str()),
            vendor: card.vendor,
            model: card.model,
            profile: card.profile,
            node_selector,
            tolerations,
            ..GPUClassSpec::default()
        };
        let nodes = own.into_iter().cloned().collect();
        let mut class = GPUClass::new(name, spec);
        // `new` copies those of the definition.
        class.metadata.annotations = None;
        Proposal { class, nodes, units, notes }
    }
}

/// For the taints that are about GPUs. Any others get a note.
pub(super) fn gpu_tolerations(nodes: &[&Node], notes: &mut Vec<String>) -> Vec<Toleration> {
    let all_taints = || nodes.iter().flat_map(|node| &node.taints);
    let tolerated: BTreeSet<_> =
        all_taints().filter(|it| is_for_gpus(it)).map(|it| (&it.key, &it.value)).collect();
    let taints = all_taints().filter(|it| !is_for_gpus(it)).map(|taint| &taint.key);
    let taints: BTreeSet<_> =
        taints.filter(|key| !key.starts_with("node.kubernetes.io/")).collect();
    if !taints.is_empty() {
        notes.push(format!(
            "Some of its nodes have the taint {}. They take no booking unless you add tolerations.",
            listed(taints)
        ));
    }
    tolerated.into_iter().map(toleration).collect()
}

/// Whether the taint only keeps pods without GPUs away, as `nvidia.com/gpu` and `sku=gpu` do. Others, such as
/// `gpu-unhealthy`, are the administrator's to judge.
fn is_for_gpus(taint: &Taint) -> bool {
    let is_gpu =
        |text: &str| text.rsplit('/').next().is_some_and(|it| it.eq_ignore_ascii_case("gpu"));
    taint.effect == "NoSchedule" && (is_gpu(&taint.key) || is_gpu(&taint.value))
}

fn toleration((key, value): (&Name, &Name)) -> Toleration {
    Toleration {
        key: Some(key.to_string()),
        value: Some(value.to_string()).filter(|it| !it.is_empty()),
        effect: Some(TaintEffect::NoSchedule),
        ..Toleration::default()
    }
}

/// A label about GPUs that all of `nodes` have and none of `others`. One such as a zone may fit by chance,
/// and would let in the next node with another card.
fn telling_label(nodes: &[&Node], others: &[&Node]) -> Option<(String, String)> {
    let tells = |(key, value): &&(Name, Name)| {
        let has = |node: &&Node| node.labels.get(key) == Some(value);
        ["product", "accelerator", "gpu.model", "instance-type"].iter().any(|it| key.contains(it))
            && nodes.iter().all(has)
            && !others.iter().any(has)
    };
    let labels = nodes.first()?.labels.iter().filter(tells);
    let (key, value) = labels.min_by_key(|(key, _)| key != PRODUCT_LABEL)?;
    Some((key.to_string(), value.to_string()))
}
