//! What sysfs and NVIDIA's part of procfs say. A file that cannot be read costs that one fact.

mod vendors;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use self::vendors::VENDORS;
use crate::device_id::{PciAddress, Uuid};

/// A sysfs attribute is one page at most.
const LONGEST_FILE: u64 = 4096;
/// VGA, 3D, other display controllers, and processing accelerators.
const GPU_CLASSES: [u16; 4] = [0x0300, 0x0302, 0x0380, 0x1200];
const PCI_BRIDGE: u16 = 0x0604;

/// Names by vendor and device, sorted.
static MODELS: &[((u16, u16), &str)] = include!(concat!(env!("OUT_DIR"), "/models.rs"));

#[derive(Clone, Debug, Default)]
pub struct Hardware {
    /// Every function on the bus: those that are no GPUs may share an IOMMU group with one.
    pub functions: BTreeMap<PciAddress, Function>,
    pub mdevs: BTreeMap<Uuid, Mdev>,
    pub nvml: BTreeMap<Uuid, PciAddress>,
}

#[derive(Clone, Debug, Default)]
pub struct Function {
    /// Base class and subclass.
    pub class: Option<u16>,
    pub vendor: Option<u16>,
    pub device: Option<u16>,
    pub driver: Option<String>,
    pub iommu_group: Option<i32>,
    pub numa_node: Option<i32>,
    /// Set on a virtual function.
    pub parent: Option<PciAddress>,
    pub vfs: i32,
    /// The profile of a vGPU on vendor-specific VFIO; 0 is none.
    pub vgpu_type: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Mdev {
    pub parent: PciAddress,
    pub iommu_group: Option<i32>,
    pub profile: Option<String>,
}

/// Without the list of devices, every card would look gone.
#[derive(Debug, thiserror::Error)]
#[error("cannot list {}: {cause}; --sysfs must name the whole of the node's /sys", path.display())]
pub struct BusError {
    path: PathBuf,
    cause: io::Error,
}

impl Hardware {
    pub fn read(sysfs: &Path, procfs: &Path) -> Result<Self, BusError> {
        let path = sysfs.join("bus/pci/devices");
        let entries = match entries(&path, PciAddress::parse) {
            Ok(entries) => entries,
            // Some virtual machines have no PCI bus.
            Err(_) if sysfs.join("bus").is_dir() && !sysfs.join("bus/pci").exists() => Vec::new(),
            Err(cause) => return Err(BusError { path, cause }),
        };
        let mut functions: BTreeMap<_, _> = (entries.into_iter())
            .filter_map(|(address, path)| Some((address, Function::read(&path)?)))
            .collect();
        let parents: Vec<_> = functions.values().filter_map(|function| function.parent).collect();
        for parent in parents {
            functions.entry(parent).and_modify(|parent| parent.vfs += 1);
        }
        Ok(Self { functions, mdevs: read_mdevs(sysfs), nvml: read_nvml(procfs) })
    }
}

impl Function {
    /// `None` if the function has left the bus since it was listed.
    fn read(folder: &Path) -> Option<Self> {
        let hexadecimal = |file, digits| {
            let text = read_text(&folder.join(file))?;
            u16::from_str_radix(text.strip_prefix("0x")?.get(..digits)?, 16).ok()
        };
        let mut function = Self {
            class: hexadecimal("class", 4),
            vendor: hexadecimal("vendor", 4),
            driver: link_name(&folder.join("driver")),
            iommu_group: iommu_group(folder),
            ..Self::default()
        };
        if function.is_gpu() != Some(false) {
            function.device = hexadecimal("device", 4);
            function.numa_node = read_number(&folder.join("numa_node")).filter(|node| *node >= 0);
            function.parent =
                link_name(&folder.join("physfn")).as_deref().and_then(PciAddress::parse);
            function.vgpu_type = read_number(&folder.join("nvidia/current_vgpu_type"));
        }
        (function.class.is_some() || folder.exists()).then_some(function)
    }

    /// `None` when the files that would tell could not be read.
    pub fn is_gpu(&self) -> Option<bool> {
        let by_class = self.class.map(|class| GPU_CLASSES.contains(&class));
        let by_vendor = self.vendor.map(|_| self.vendor_name().is_some());
        match (by_class, by_vendor) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            _ => by_class.and(by_vendor),
        }
    }

    pub fn vendor_name(&self) -> Option<&'static str> {
        VENDORS.iter().find(|(id, _)| Some(*id) == self.vendor).map(|(_, name)| *name)
    }

    /// The name in the PCI ID database, or the two IDs of a card that is newer than it.
    pub fn model(&self) -> Option<String> {
        let (vendor, device) = (self.vendor?, self.device?);
        Some(match MODELS.binary_search_by_key(&(vendor, device), |(ids, _)| *ids) {
            Ok(index) => MODELS[index].1.into(),
            Err(_) => format!("{vendor:04x}:{device:04x}"),
        })
    }

    /// Whether it is bound to `vfio-pci` or to a vendor's variant of it.
    pub fn is_on_vfio(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| driver.contains("vfio"))
    }

    /// The driver that keeps VFIO from taking this function's IOMMU group.
    pub fn blocking_driver(&self) -> Option<&str> {
        let driver = self.driver.as_deref()?;
        let is_harmless = self.is_on_vfio()
            || self.class == Some(PCI_BRIDGE)
            || matches!(driver, "pci-stub" | "pcieport");
        (!is_harmless).then_some(driver)
    }
}

fn read_mdevs(sysfs: &Path) -> BTreeMap<Uuid, Mdev> {
    let read = |(uuid, folder): (Uuid, PathBuf)| {
        let target = fs::read_link(&folder).ok()?;
        let parent = PciAddress::parse(target.parent()?.file_name()?.to_str()?)?;
        let kind = folder.join("mdev_type");
        let profile = read_text(&kind.join("name")).or_else(|| link_name(&kind));
        Some((uuid, Mdev { parent, iommu_group: iommu_group(&folder), profile }))
    };
    let mdevs = entries(&sysfs.join("bus/mdev/devices"), Uuid::parse).unwrap_or_default();
    mdevs.into_iter().filter_map(read).collect()
}

fn read_nvml(procfs: &Path) -> BTreeMap<Uuid, PciAddress> {
    let read = |(address, folder): (PciAddress, PathBuf)| {
        let text = read_text(&folder.join("information"))?;
        let id = text.lines().find_map(|line| line.strip_prefix("GPU UUID:"))?;
        Some((Uuid::parse(id.trim().strip_prefix("GPU-")?)?, address))
    };
    let cards = entries(&procfs.join("driver/nvidia/gpus"), PciAddress::parse).unwrap_or_default();
    cards.into_iter().filter_map(read).collect()
}

/// The entries of a folder whose names `parse` understands.
fn entries<T>(folder: &Path, parse: fn(&str) -> Option<T>) -> io::Result<Vec<(T, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        found.extend(entry.file_name().to_str().and_then(parse).map(|name| (name, entry.path())));
    }
    Ok(found)
}

fn iommu_group(folder: &Path) -> Option<i32> {
    link_name(&folder.join("iommu_group"))?.parse().ok()
}

fn link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_string_lossy().into())
}

fn read_number<T: std::str::FromStr>(path: &Path) -> Option<T> {
    read_text(path)?.parse().ok()
}

fn read_text(path: &Path) -> Option<String> {
    let mut bytes = Vec::with_capacity(64);
    File::open(path).ok()?.take(LONGEST_FILE).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
}
