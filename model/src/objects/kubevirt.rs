//! KubeVirt's kinds.

use std::collections::BTreeSet;

use gpuclaim_api::annotation::Entry;
use serde::Deserialize;
use serde_json::Value;

use super::meta::{Wire, WireMeta};
use super::needs::{WireAffinity, WireVolume};
use super::resources::{WireResources, quantity};
use super::{
    Annotation, CPU, ConsumerId, Kind, Labels, MEMORY, Meta, Name, Needs, PODS, Resources,
    Toleration,
};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<VmiSpec, VmiStatus>")]
pub struct Vmi {
    pub meta: Meta,
    /// The VirtualMachine that controls it.
    pub vm: Option<Name>,
    pub annotation: Option<Annotation>,
    pub needs: Needs,
    /// The devices that its launcher will ask for.
    pub devices: Resources,
    /// The least CPU and memory that its launcher will ask for.
    pub load: Resources,
    pub is_scheduled: bool,
    pub has_ended: bool,
}

impl Vmi {
    pub fn id(&self) -> ConsumerId {
        ConsumerId { namespace: self.meta.namespace().clone(), uid: self.meta.uid.clone() }
    }

    /// [`Self::load`] with more than a launcher adds: KubeVirt's overhead is about 300 MiB, 1 GiB with
    /// any passed-through device, and a share of the guest's memory for page tables.
    pub fn generous_load(&self) -> Resources {
        let mut load = self.load.clone();
        load.add(&MEMORY, (2 << 30) + self.load.get(&MEMORY) / 50);
        load.add(&CPU, 100);
        load
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<VmSpec>")]
pub struct Vm {
    pub meta: Meta,
    /// The annotation of its template.
    pub annotation: Option<Annotation>,
    /// Whether it has the annotation on itself, where it has no effect.
    pub has_own_annotation: bool,
    pub needs: Needs,
    /// Whether a failed VMI is replaced.
    pub restarts: bool,
}

impl Vm {
    /// The claims that its template names.
    pub fn named_claims(&self) -> impl Iterator<Item = &str> {
        named_claims(self.annotation.as_ref())
    }
}

/// The claims that an annotation names, if it can be read.
pub(crate) fn named_claims(annotation: Option<&Annotation>) -> impl Iterator<Item = &str> {
    let entries = annotation.into_iter().flatten().flat_map(|claims| claims.entries());
    entries.filter_map(|entry| if let Entry::Claim(name) = entry { Some(&**name) } else { None })
}

/// KubeVirt's own configuration.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<KubeVirtSpec>")]
pub struct KubeVirt {
    pub meta: Meta,
    /// `None` permits all devices.
    pub permitted: Option<Permitted>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Permitted {
    pub names: BTreeSet<Name>,
    /// Those of mediated devices, and of NVIDIA's PCI devices.
    pub gpu_names: BTreeSet<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VmiSpec {
    domain: Domain,
    node_selector: Labels,
    affinity: WireAffinity,
    tolerations: Vec<Toleration>,
    volumes: Vec<WireVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Domain {
    devices: Devices,
    resources: WireResources,
    cpu: Processors,
    memory: Memory,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Devices {
    gpus: Vec<Device>,
    host_devices: Vec<Device>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Device {
    device_name: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Processors {
    cores: u64,
    sockets: u64,
    threads: u64,
    dedicated_cpu_placement: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Memory {
    guest: Value,
    hugepages: Option<Hugepages>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hugepages {
    page_size: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VmiStatus {
    phase: Name,
    node_name: Name,
}

impl Domain {
    /// Each entry asks for one unit, but a key in `resources` replaces that count.
    fn devices(&self) -> Resources {
        let entries = self.devices.gpus.iter().chain(&self.devices.host_devices);
        let mut devices: Resources =
            entries.filter_map(|device| Some((device.device_name.clone()?, 1))).collect();
        devices.merge(&self.resources.effective().only(|name| name.contains('/')), |_, new| new);
        devices
    }

    fn load(&self) -> Resources {
        let asked = self.resources.effective();
        let guest = quantity(&self.memory.guest).map_or(0, |guest| guest.rounded_up(0));
        let memory = match &self.memory.hugepages {
            Some(pages) => format!("hugepages-{}", pages.page_size).into(),
            None => MEMORY,
        };
        let Processors { cores, sockets, threads, dedicated_cpu_placement } = self.cpu;
        // KubeVirt asks for a tenth of a CPU for each shared one, by default.
        let each = if dedicated_cpu_placement { 1000 } else { 100 };
        let cpu =
            [cores, sockets, threads].iter().fold(each, |n: u64, by| n.saturating_mul(*by.max(&1)));
        let cpu = asked.listed(&CPU).unwrap_or(cpu);
        [(CPU, cpu), (memory, asked.listed(&MEMORY).unwrap_or(guest)), (PODS, 1)]
            .into_iter()
            .collect()
    }
}

impl VmiSpec {
    fn into_needs(self) -> Needs {
        Needs::new(self.node_selector, self.affinity, self.tolerations, self.volumes)
    }
}

impl From<Wire<VmiSpec, VmiStatus>> for Vmi {
    fn from(Wire { metadata, spec, status }: Wire<VmiSpec, VmiStatus>) -> Self {
        let vm = metadata.controller().filter(|owner| owner.kind == Kind::Vm.endpoint().kind);
        Self {
            meta: metadata.unversioned(),
            vm: vm.map(|owner| owner.name.clone()),
            annotation: metadata.claims(None),
            devices: spec.domain.devices(),
            load: spec.domain.load(),
            needs: spec.into_needs(),
            is_scheduled: !status.node_name.is_empty(),
            has_ended: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VmSpec {
    running: Option<bool>,
    run_strategy: Name,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Option<WireMeta>,
    spec: VmiSpec,
}

impl From<Wire<VmSpec>> for Vm {
    fn from(Wire { metadata, spec, .. }: Wire<VmSpec>) -> Self {
        Self {
            meta: metadata.unversioned(),
            annotation: spec.template.metadata.and_then(|template| template.claims(None)),
            has_own_annotation: metadata.claims(None).is_some(),
            needs: spec.template.spec.into_needs(),
            restarts: spec.running == Some(true)
                || matches!(spec.run_strategy.as_str(), "Always" | "RerunOnFailure"),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KubeVirtSpec {
    configuration: Configuration,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Configuration {
    permitted_host_devices: Option<Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Table {
    pci_host_devices: Vec<Row>,
    mediated_devices: Vec<Row>,
    usb: Vec<Row>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Row {
    resource_name: Name,
    pci_vendor_selector: String,
}

impl From<Wire<KubeVirtSpec>> for KubeVirt {
    fn from(Wire { metadata, spec, .. }: Wire<KubeVirtSpec>) -> Self {
        let permitted = spec.configuration.permitted_host_devices.map(|table| {
            let (pci, mediated) = (table.pci_host_devices.iter(), table.mediated_devices.iter());
            let name = |row: &Row| row.resource_name.clone();
            let is_nvidia =
                |row: &&Row| row.pci_vendor_selector.to_lowercase().starts_with("10de:");
            Permitted {
                names: pci.clone().chain(mediated.clone()).chain(&table.usb).map(name).collect(),
                gpu_names: pci.filter(is_nvidia).chain(mediated).map(name).collect(),
            }
        });
        Self { meta: metadata.unversioned(), permitted }
    }
}
