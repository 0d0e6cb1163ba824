//! From hardware and kubelet's word to a GPUNode's devices. No I/O.
//!
//! The controller takes the sum over a resource name's devices for what the node serves, and the node's
//! allocatable when no device has the name. So a name is put on devices only if all of its units can be
//! traced to them: a partial count would look like lost capacity.

mod locate;

use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_api::{Device, DeviceFunction, DeviceUser, GPUNodeStatus};
use gpuclaim_model::Rules;

pub use self::locate::Memory;
use self::locate::{Locator, Place};
use crate::device_id::{DeviceId, PciAddress};
use crate::hardware::{Function, Hardware};
use crate::kubelet::{Offer, Offers};

/// Everything that an inventory is made from.
pub struct Facts<'a> {
    pub hardware: &'a Hardware,
    pub offers: &'a Offers,
    /// Pods that have finished, which kubelet goes on listing.
    pub finished: &'a [DeviceUser],
    /// The last inventory, which tells what is missing now.
    pub previous: &'a GPUNodeStatus,
    pub rules: &'a Rules,
}

/// One device ID, traced to a function.
struct Unit<'a> {
    resource: &'a str,
    id: DeviceId,
    is_allocatable: bool,
    user: Option<&'a DeviceUser>,
    /// False for the further GPUs of an IOMMU group that is offered as one device.
    counts: bool,
    is_mediated: bool,
}

/// The resource names and devices of the node. It has no conditions.
pub fn take(facts: &Facts<'_>, memory: &mut Memory) -> GPUNodeStatus {
    let previous: BTreeMap<_, _> = (facts.previous.devices.iter())
        .filter_map(|device| Some((PciAddress::parse(&device.pci_address)?, device)))
        .collect();
    let locator = Locator::new(facts.hardware, &previous, memory);
    let mut traces = Traces::default();
    for (resource, offer) in facts.offers {
        traces.add(facts, &locator, resource, offer);
    }
    traces.drop_shared_names();
    *memory = Memory::of(traces.units.iter().flat_map(|(address, units)| {
        units.iter().filter(|unit| unit.counts).map(|unit| (unit.id, *address))
    }));

    let gpus = facts.hardware.functions.iter().filter(|(address, function)| {
        function.is_gpu().unwrap_or_else(|| previous.contains_key(address))
    });
    let addresses: BTreeSet<_> =
        gpus.map(|(address, _)| address).chain(traces.units.keys()).collect();
    let devices: Vec<_> = (addresses.into_iter())
        .map(|address| traces.device(facts.hardware, *address, previous.get(address).copied()))
        .collect();
    let names = devices.iter().filter_map(|device| device.resource_name.as_deref());
    let names: BTreeSet<_> = names.chain(traces.names.iter().copied()).collect();
    let resource_names = names.into_iter().map(String::from).collect();
    GPUNodeStatus { resource_names, devices, ..GPUNodeStatus::default() }
}

#[derive(Default)]
struct Traces<'a> {
    /// The resource names that stand for GPUs.
    names: BTreeSet<&'a str>,
    /// The names that no device may carry.
    uncounted: BTreeSet<&'a str>,
    units: BTreeMap<PciAddress, Vec<Unit<'a>>>,
}

impl<'a> Traces<'a> {
    fn add(
        &mut self,
        facts: &Facts<'a>,
        locator: &Locator<'_>,
        resource: &'a str,
        offer: &'a Offer,
    ) {
        let live_user = |id: &String| {
            offer
                .users
                .get(id)?
                .iter()
                .filter(|user| !facts.finished.contains(user))
                .min_by_key(|user| (&user.namespace, &user.pod))
        };
        let withdrawn = (offer.users.keys())
            .filter(|id| !offer.allocatable.contains(*id) && live_user(id).is_some());
        let located: Vec<_> = (offer.allocatable.iter().chain(withdrawn))
            .filter_map(|text| DeviceId::parse(text).map(|id| (text, id, locator.locate(id))))
            .collect();
        if located.is_empty() {
            return;
        }
        if !stands_for_gpus(facts, resource, located.iter().map(|(_, id, place)| (*id, place))) {
            self.uncounted.insert(resource);
            return;
        }
        self.names.insert(resource);
        for (text, id, place) in located {
            let (is_allocatable, user) = (offer.allocatable.contains(text), live_user(text));
            let (addresses, is_mediated) = match place {
                Place::Functions(addresses) => (addresses, false),
                Place::Mediated(parent) => (vec![parent], true),
                Place::Untraceable | Place::OtherHardware if is_allocatable => {
                    self.uncounted.insert(resource);
                    continue;
                }
                _ => continue,
            };
            for (index, address) in addresses.into_iter().enumerate() {
                let unit =
                    Unit { resource, id, is_allocatable, user, counts: index == 0, is_mediated };
                self.units.entry(address).or_default().push(unit);
            }
        }
    }

    /// A device has one resource name, so a card that is offered under two cannot be counted for either.
    fn drop_shared_names(&mut self) {
        for units in self.units.values() {
            let offered = units.iter().filter(|unit| unit.is_allocatable);
            let names: BTreeSet<_> = offered.map(|unit| unit.resource).collect();
            if names.len() > 1 {
                self.uncounted.extend(names);
            }
        }
    }

    fn device(
        &self,
        hardware: &Hardware,
        address: PciAddress,
        previous: Option<&Device>,
    ) -> Device {
        let units = self.units.get(&address).map_or(&[][..], Vec::as_slice);
        let function = hardware.functions.get(&address);
        let mut device = match function {
            Some(function) => describe(hardware, address, function),
            None => Device { driver: None, vfs: None, ..previous.cloned().unwrap_or_default() },
        };
        device.pci_address = address.to_string();
        device.used_by = units.iter().find_map(|unit| unit.user).cloned();

        let offered = units.iter().filter(|unit| unit.is_allocatable);
        // A card that was set up anew has left its old name on purpose.
        let unchanged = previous.filter(|old| {
            (old.function, &old.driver, &old.profile)
                == (device.function, &device.driver, &device.profile)
        });
        let resource = (offered.clone().chain(units).next().map(|unit| unit.resource))
            .or_else(|| unchanged?.resource_name.as_deref())
            .filter(|resource| !self.uncounted.contains(resource));

        let fault = match function {
            Some(function) => fault(hardware, address, function, units),
            None => Some("it is gone from the PCI bus".into()),
        };
        // The parent of virtual functions is served through them.
        let is_served = |unit: &&Unit| unit.is_mediated || device.function != DeviceFunction::Pf;
        let count = offered.filter(|unit| unit.counts && fault.is_none()).filter(is_served).count();
        let withdrawn = units.iter().find(|unit| !unit.is_allocatable).map(|unit| unit.resource);
        let withdrawn = withdrawn.or(resource.filter(|_| units.is_empty()));
        device.problem = fault.or_else(|| {
            let what = if count > 0 { "one of its units is" } else { "it is" };
            withdrawn.map(|resource| {
                format!("{what} no longer allocatable as {resource}: the device plugin has stopped or finds it unhealthy")
            })
        });
        device.healthy = Some(device.problem.is_none());
        device.allocatable = resource.map(|_| i32::try_from(count).unwrap_or(i32::MAX));
        device.resource_name = resource.map(String::from);
        device
    }
}

/// Other plugins number their devices too, and such a number may happen to be a GPU's IOMMU group.
fn stands_for_gpus<'p>(
    facts: &Facts<'_>,
    resource: &str,
    located: impl Iterator<Item = (DeviceId, &'p Place)>,
) -> bool {
    let (mut gpus, mut others, mut nowhere) = (0, 0, 0);
    for located in located {
        match located {
            (DeviceId::Nvml(_) | DeviceId::Mig, _)
            | (_, Place::Functions(_) | Place::Mediated(_)) => gpus += 1,
            (_, Place::OtherHardware) => others += 1,
            (_, Place::Nowhere | Place::Untraceable) => nowhere += 1,
        }
    }
    let Facts { rules, previous, .. } = facts;
    let is_expected =
        rules.guards(resource) || previous.resource_names.iter().any(|name| name == resource);
    let fits = if is_expected { gpus >= others } else { gpus > others + nowhere };
    (fits || rules.resource_names.contains(resource))
        && !rules.ignored_resource_names.contains(resource)
}

/// The facts of a function that is on the bus.
fn describe(hardware: &Hardware, address: PciAddress, function: &Function) -> Device {
    let mdevs = hardware.mdevs.values().filter(|mdev| mdev.parent == address);
    let mut profiles: BTreeSet<_> = mdevs.filter_map(|mdev| mdev.profile.clone()).collect();
    profiles.extend(function.vgpu_type.filter(|kind| *kind != 0).map(|kind| kind.to_string()));
    Device {
        vendor: function.vendor_name().map(String::from),
        model: function.model(),
        function: match function {
            Function { parent: Some(_), .. } => DeviceFunction::Vf,
            Function { vfs: 1.., .. } => DeviceFunction::Pf,
            _ => DeviceFunction::Whole,
        },
        vfs: Some(function.vfs).filter(|vfs| *vfs > 0),
        profile: (!profiles.is_empty()).then(|| Vec::from_iter(profiles).join(", ")),
        driver: function.driver.clone(),
        numa_node: function.numa_node,
        iommu_group: function.iommu_group,
        ..Device::default()
    }
}

/// Why a function that is on the bus would fail a workload, whatever its device plugin says.
fn fault(
    hardware: &Hardware,
    address: PciAddress,
    function: &Function,
    units: &[Unit<'_>],
) -> Option<String> {
    let mut direct = units.iter().filter(|unit| !unit.is_mediated);
    if function.vfs > 0 {
        return None;
    }
    if let Some(kind) = function.vgpu_type.filter(|_| !function.is_on_vfio()) {
        return (kind == 0 && direct.next().is_some()).then(|| {
            "it is offered, but has no vGPU profile: set nvidia/current_vgpu_type".into()
        });
    }
    if !function.is_on_vfio() && !direct.any(|unit| matches!(unit.id, DeviceId::IommuGroup(_))) {
        return None;
    }
    let group = function.iommu_group?;
    let members = hardware.functions.iter().filter(|(_, other)| other.iommu_group == Some(group));
    let blockers: Vec<_> = members
        .filter_map(|(at, other)| {
            let which = if *at == address { "it".into() } else { at.to_string() };
            Some(format!("{which} is bound to {}", other.blocking_driver()?))
        })
        .collect();
    (!blockers.is_empty()).then(|| {
        format!(
            "IOMMU group {group} cannot be passed through: {}; bind the whole group to vfio-pci",
            blockers.join(", ")
        )
    })
}
