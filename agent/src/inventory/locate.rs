//! From a device ID to the PCI functions behind it, even when they have left the bus.

use std::collections::BTreeMap;

use gpuclaim_api::Device;

use crate::device_id::{DeviceId, PciAddress};
use crate::hardware::Hardware;

/// Where each ID was at the last look. A GPUNode has no UUIDs, so only this can place one whose card is gone.
#[derive(Clone, Debug, Default)]
pub struct Memory(BTreeMap<DeviceId, PciAddress>);

impl Memory {
    pub(super) fn of(places: impl Iterator<Item = (DeviceId, PciAddress)>) -> Self {
        Self(places.collect())
    }
}

#[derive(Debug)]
pub(super) enum Place {
    /// One GPU, or all GPUs of one IOMMU group. They may have left the bus.
    Functions(Vec<PciAddress>),
    /// A mediated device of this parent.
    Mediated(PciAddress),
    /// Something that is no GPU.
    OtherHardware,
    /// The ID would name a device in sysfs, and there is none.
    Nowhere,
    /// Sysfs cannot tell.
    Untraceable,
}

pub(super) struct Locator<'a> {
    hardware: &'a Hardware,
    previous: &'a BTreeMap<PciAddress, &'a Device>,
    memory: &'a Memory,
    groups: BTreeMap<i32, Vec<PciAddress>>,
    /// The parent of the mediated device in each group that has one.
    mediated_groups: BTreeMap<i32, PciAddress>,
}

impl<'a> Locator<'a> {
    pub(super) fn new(
        hardware: &'a Hardware,
        previous: &'a BTreeMap<PciAddress, &'a Device>,
        memory: &'a Memory,
    ) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (address, function) in &hardware.functions {
            if let Some(group) = function.iommu_group {
                groups.entry(group).or_default().push(*address);
            }
        }
        let mdevs = hardware.mdevs.values();
        let mediated_groups =
            mdevs.filter_map(|mdev| Some((mdev.iommu_group?, mdev.parent))).collect();
        Self { hardware, previous, memory, groups, mediated_groups }
    }

    pub(super) fn locate(&self, id: DeviceId) -> Place {
        let remembered = self.memory.0.get(&id).copied();
        let departed = remembered.filter(|address| !self.hardware.functions.contains_key(address));
        match id {
            DeviceId::Pci(address) => self.function(address),
            DeviceId::IommuGroup(group) => self.group(group, remembered),
            DeviceId::Mdev(uuid) => {
                let parent = self.hardware.mdevs.get(&uuid).map(|mdev| mdev.parent);
                parent.or(departed).map_or(Place::Nowhere, |parent| self.mediated(parent))
            }
            DeviceId::Nvml(uuid) => {
                let address = self.hardware.nvml.get(&uuid).copied().or(remembered);
                address.map_or(Place::Untraceable, |address| self.function(address))
            }
            DeviceId::Mig | DeviceId::Private => Place::Untraceable,
        }
    }

    fn group(&self, group: i32, remembered: Option<PciAddress>) -> Place {
        if let Some(parent) = self.mediated_groups.get(&group) {
            return self.mediated(*parent);
        }
        let members = self.groups.get(&group).map_or(&[][..], Vec::as_slice);
        let gpus: Vec<_> = members.iter().copied().filter(|address| self.is_gpu(address)).collect();
        if !gpus.is_empty() {
            return Place::Functions(gpus);
        }
        // The card that had this group is gone, or its link cannot be read. Its audio function may remain.
        let listed = self.previous.iter().find(|(_, device)| device.iommu_group == Some(group));
        let last = remembered.or(listed.map(|(address, _)| *address)).filter(|address| {
            self.hardware.functions.get(address).is_none_or(|now| now.iommu_group.is_none())
        });
        match last {
            Some(address) => Place::Functions(vec![address]),
            None if members.is_empty() => Place::Nowhere,
            None => Place::OtherHardware,
        }
    }

    fn function(&self, address: PciAddress) -> Place {
        if self.is_gpu(&address) {
            Place::Functions(vec![address])
        } else if self.hardware.functions.contains_key(&address) {
            Place::OtherHardware
        } else {
            Place::Nowhere
        }
    }

    fn mediated(&self, parent: PciAddress) -> Place {
        match self.function(parent) {
            Place::Functions(_) => Place::Mediated(parent),
            other => other,
        }
    }

    /// Where sysfs does not tell, the last inventory does; failing that, the files that could be read.
    fn is_gpu(&self, address: &PciAddress) -> bool {
        let was_listed = self.previous.contains_key(address);
        self.hardware.functions.get(address).map_or(was_listed, |function| {
            function.is_gpu().unwrap_or(was_listed || function.class.or(function.vendor).is_some())
        })
    }
}
