//! The part of a node's `/sys` that describes its cards: each an NVIDIA L40S, bound to `vfio-pci`.

use std::fs;
use std::io::Result;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// A card, by its slot. Slots count from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card(pub u8);

impl Card {
    pub fn address(self) -> String {
        format!("0001:{:02x}:00.0", self.0)
    }

    /// Also its device ID, as under KubeVirt's device plugin.
    pub fn iommu_group(self) -> u32 {
        100 + u32::from(self.0)
    }

    fn device(self) -> String {
        format!("devices/pci0001:{:02x}/{}", self.0, self.address())
    }

    fn group(self) -> String {
        format!("kernel/iommu_groups/{}", self.iommu_group())
    }

    fn bus_entry(self) -> String {
        format!("bus/pci/devices/{}", self.address())
    }
}

pub struct Sysfs(PathBuf);

impl Sysfs {
    pub fn of(cluster_dir: &Path, node: &str) -> Self {
        Self(super::folder(cluster_dir, node).join("sys"))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn has(&self, card: Card) -> bool {
        self.0.join(card.bus_entry()).exists()
    }

    pub fn plug(&self, card: Card) -> Result<()> {
        let (device, driver) = (card.device(), "bus/pci/drivers/vfio-pci");
        fs::create_dir_all(self.0.join(&device))?;
        fs::create_dir_all(self.0.join(driver))?;
        let facts =
            [("class", "0x030200"), ("vendor", "0x10de"), ("device", "0x26b9"), ("numa_node", "0")];
        for (file, text) in facts {
            fs::write(self.0.join(&device).join(file), format!("{text}\n"))?;
        }
        self.link(&format!("{device}/driver"), driver)?;
        self.link(&format!("{device}/iommu_group"), &card.group())?;
        self.link(&format!("{}/devices/{}", card.group(), card.address()), &device)?;
        // Last, so that a reader never finds half a card.
        self.link(&card.bus_entry(), &device)
    }

    pub fn unplug(&self, card: Card) -> Result<()> {
        fs::remove_file(self.0.join(card.bus_entry()))?;
        fs::remove_dir_all(self.0.join(card.group()))?;
        fs::remove_dir_all(self.0.join(card.device()))
    }

    /// Relative, like the kernel's links.
    fn link(&self, from: &str, to: &str) -> Result<()> {
        let path = self.0.join(from);
        fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
        symlink(format!("{}{to}", "../".repeat(from.matches('/').count())), path)
    }
}
