//! VirtualMachines and their instances.

use std::collections::BTreeMap;

use gpuclaim_api::annotation::Entry;
use gpuclaim_api::names::{CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION};
use serde::Deserialize;
use serde_json::{Value, json};

use super::meta::{Wire, WireMeta};
use super::needs::{WireAffinity, WireVolume};
use super::resource_claim::WireReference;
use super::resources::{WireResources, quantity};
use super::retry::KubeVirtCondition;
use super::{
    Annotation, CPU, ConsumerId, DeviceUse, Kind, Labels, MEMORY, Meta, Name, Needs, PODS, Pod,
    Resources, Retry, Toleration, digest,
};

/// Every launcher selects this label.
const SCHEDULABLE: &str = "kubevirt.io/schedulable";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<VmiSpec, Status>")]
pub struct Vmi {
    pub meta: Meta,
    /// The VirtualMachine that controls it.
    pub vm: Option<Name>,
    pub annotation: Option<Annotation>,
    pub claim_set: Option<Name>,
    /// Its index in a pool.
    pub ordinal: Option<u32>,
    pub needs: Needs,
    /// The devices that its launcher will ask for.
    pub devices: Resources,
    pub device_uses: Box<[DeviceUse]>,
    /// The least CPU and memory that its launcher will ask for.
    pub load: Resources,
    /// The UID and the generation of the VM that it was made from.
    pub vm_uid: Option<Name>,
    pub vm_generation: Option<i64>,
    pub node: Option<Name>,
    pub priority_class: Option<Name>,
    pub borrows: bool,
    pub has_ended: bool,
    /// Whether KubeVirt says that it cannot go on with it.
    pub is_stalled: bool,
    pub retry: Option<Box<Retry>>,
}

impl Vmi {
    /// False for a VM that only has the name of the one that it was made for.
    pub(crate) fn may_be_of(&self, vm: &Vm) -> bool {
        self.vm_uid.as_ref().is_none_or(|it| *it == vm.meta.uid)
    }

    pub fn id(&self) -> ConsumerId {
        ConsumerId { namespace: self.meta.namespace().clone(), uid: self.meta.uid.clone() }
    }

    /// What a launcher tells of its VMI, for a user who may not read VMIs.
    pub fn seen_through(launcher: &Pod) -> Option<Self> {
        let owner =
            launcher.controller.as_ref().filter(|_| !launcher.is_plain() && !launcher.has_ended)?;
        let key = launcher.meta.key.sibling(owner.name.clone());
        Some(Self {
            meta: Meta {
                key,
                uid: owner.uid.clone(),
                created: launcher.meta.created,
                ..Meta::default()
            },
            vm: Some(owner.name.clone()),
            annotation: launcher.annotation.clone(),
            claim_set: launcher.claim_set.clone(),
            ordinal: None,
            needs: Needs::default(),
            devices: Resources::default(),
            device_uses: launcher.device_uses.clone(),
            load: Resources::default(),
            vm_uid: None,
            vm_generation: None,
            node: launcher.node.clone(),
            priority_class: None,
            borrows: launcher.borrows,
            has_ended: false,
            is_stalled: false,
            retry: None,
        })
    }

    pub fn awaits_its_launcher(&self) -> bool {
        !self.has_ended && !self.is_stalled && self.node.is_none()
    }

    pub fn generous_load(&self) -> Resources {
        with_overhead(&self.load)
    }
}

/// A guest's load, with more than a launcher adds: KubeVirt's overhead is about 300 MiB, 1 GiB with any
/// passed-through device, and a share of the guest's memory for page tables.
fn with_overhead(guest: &Resources) -> Resources {
    let mut load = guest.clone();
    load.add(&MEMORY, (2 << 30) + guest.get(&MEMORY) / 50);
    load.add(&CPU, 100);
    load
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Wire<VmSpec, Status>")]
pub struct Vm {
    pub meta: Meta,
    /// The annotation of its template.
    pub annotation: Option<Annotation>,
    pub claim_set: Option<Name>,
    /// An annotation of ours that it has on itself, where that has no effect.
    pub own_annotation: Option<Name>,
    /// If so, its VMI can have devices and annotations that its template does not show.
    pub has_instancetype: bool,
    pub needs: Needs,
    /// Labels that KubeVirt is expected to add to its launcher's selector.
    pub derived_selector: Labels,
    pub devices: Resources,
    pub load: Resources,
    /// Stands for the settings from which KubeVirt derives needs that only the launcher shows.
    pub digest: Name,
    pub generation: i64,
    /// Whether a failed VMI is replaced.
    pub restarts: bool,
    pub retry: Option<Box<Retry>>,
}

impl Vm {
    pub fn generous_load(&self) -> Resources {
        with_overhead(&self.load)
    }

    /// Whether its template names other claims than the VMI was started with.
    pub fn has_other_claims_than(&self, vmi: &Vmi) -> bool {
        (&self.annotation, &self.claim_set) != (&vmi.annotation, &vmi.claim_set)
            && !(self.is_raw() && self.has_instancetype)
    }

    /// Whether its template names neither claims nor a claim set.
    pub fn is_raw(&self) -> bool {
        self.annotation.is_none() && self.claim_set.is_none()
    }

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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VmiSpec {
    domain: Domain,
    node_selector: Option<BTreeMap<Name, Name>>,
    affinity: WireAffinity,
    tolerations: Vec<Toleration>,
    volumes: Vec<WireVolume>,
    resource_claims: Vec<WireReference>,
    priority_class_name: Option<Name>,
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
    claim_name: Name,
    request_name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Processors {
    cores: u64,
    sockets: u64,
    threads: u64,
    dedicated_cpu_placement: bool,
    model: Name,
}

impl Processors {
    fn selector(&self) -> Labels {
        let is_named = !["", "host-model", "host-passthrough"].contains(&self.model.as_str());
        let model = is_named.then(|| format!("cpu-model.node.kubevirt.io/{}", self.model));
        let manager = self.dedicated_cpu_placement.then(|| "kubevirt.io/cpumanager".to_owned());
        let labels =
            model.into_iter().chain(manager).map(|key| (Name::shared(&key), Name::shared("true")));
        Some(labels.collect()).into()
    }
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
struct Status {
    phase: Name,
    node_name: Name,
    conditions: Vec<KubeVirtCondition>,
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
        let Processors { cores, sockets, threads, dedicated_cpu_placement, .. } = self.cpu;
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
    fn device_uses(&self) -> Box<[DeviceUse]> {
        let requests =
            || self.domain.devices.gpus.iter().map(|it| (&it.claim_name, &it.request_name));
        self.resource_claims.iter().filter_map(|it| it.device_use(requests())).collect()
    }

    fn into_needs(self) -> Needs {
        let mut selector = self.node_selector.unwrap_or_default();
        selector.insert(Name::shared(SCHEDULABLE), Name::shared("true"));
        Needs::new(Some(selector).into(), self.affinity, self.tolerations, self.volumes)
    }
}

impl From<Wire<VmiSpec, Status>> for Vmi {
    fn from(Wire { metadata, spec, status }: Wire<VmiSpec, Status>) -> Self {
        let vm = metadata.controller().filter(|owner| owner.kind == Kind::Vm.endpoint().kind);
        let (annotation, claim_set) = (metadata.claims(metadata.ordinal()), metadata.claim_set());
        let names_claims = annotation.is_some() || claim_set.is_some();
        let retry = Retry::read(&metadata, &status.conditions, "Synchronized", names_claims);
        Self {
            meta: Retry::meta(retry.as_deref(), &metadata),
            vm: vm.map(|owner| owner.name.clone()),
            annotation,
            claim_set,
            ordinal: metadata.ordinal(),
            retry,
            vm_uid: vm.map(|owner| owner.uid.clone()),
            vm_generation: metadata.vm_generation(),
            is_stalled: status.conditions.iter().any(KubeVirtCondition::is_failure),
            devices: spec.domain.devices(),
            device_uses: spec.device_uses(),
            load: spec.domain.load(),
            priority_class: spec.priority_class_name.clone(),
            borrows: metadata.borrows(),
            needs: spec.into_needs(),
            node: Some(status.node_name).filter(|name| !name.is_empty()),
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
    instancetype: Value,
    preference: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Option<WireMeta>,
    spec: Value,
}

/// The parts of a template that can add selectors, devices, volumes or other rules to its launcher.
const DERIVES_NEEDS: [&str; 19] = [
    "/affinity/podAffinity",
    "/affinity/podAntiAffinity",
    "/architecture",
    "/domain/cpu/dedicatedCpuPlacement",
    "/domain/cpu/features",
    "/domain/cpu/isolateEmulatorThread",
    "/domain/cpu/model",
    "/domain/cpu/realtime",
    "/domain/devices/hostDevices",
    "/domain/devices/tpm",
    "/domain/features",
    "/domain/firmware/bootloader",
    "/domain/launchSecurity",
    "/domain/machine",
    "/domain/memory/hugepages",
    "/networks",
    "/resourceClaims",
    "/schedulerName",
    "/topologySpreadConstraints",
];

impl VmSpec {
    fn digest(&self) -> Name {
        let parts = DERIVES_NEEDS.map(|path| self.template.spec.pointer(path));
        let references =
            [&self.instancetype, &self.preference].map(|it| [&it["kind"], &it["name"]]);
        digest(&json!([parts, references]).to_string())
    }
}

impl TryFrom<Wire<VmSpec, Status>> for Vm {
    type Error = serde_json::Error;

    fn try_from(
        Wire { metadata, spec, status }: Wire<VmSpec, Status>,
    ) -> Result<Self, Self::Error> {
        let guest = Option::<VmiSpec>::deserialize(&spec.template.spec)?.unwrap_or_default();
        let template = spec.template.metadata.as_ref();
        let annotation = template.and_then(|template| template.claims(metadata.ordinal()));
        let claim_set = template.and_then(WireMeta::claim_set);
        let names_claims = annotation.is_some() || claim_set.is_some();
        let retry = Retry::read(&metadata, &status.conditions, "Failure", names_claims);
        Ok(Self {
            meta: Retry::meta(retry.as_deref(), &metadata),
            annotation,
            claim_set,
            own_annotation: (metadata.claims(None).map(|_| CLAIMS_ANNOTATION))
                .or(metadata.claim_set().map(|_| CLAIM_SET_ANNOTATION))
                .map(Name::from),
            has_instancetype: spec.instancetype.is_object(),
            derived_selector: guest.domain.cpu.selector(),
            devices: guest.domain.devices(),
            load: guest.domain.load(),
            needs: guest.into_needs(),
            digest: spec.digest(),
            generation: metadata.generation,
            restarts: spec.running == Some(true)
                || matches!(spec.run_strategy.as_str(), "Always" | "RerunOnFailure"),
            retry,
        })
    }
}
