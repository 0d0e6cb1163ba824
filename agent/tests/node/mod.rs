//! A node in a folder: sysfs as the kernel lays it out, procfs, and kubelet's socket.

#![allow(dead_code, clippy::unwrap_used, reason = "test support, of which each user takes a part")]

pub mod agent;
pub mod cluster;
pub mod kubelet;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

pub const NVIDIA: u16 = 0x10de;
pub const T4: u16 = 0x1eb8;

pub struct Node(tempfile::TempDir);

/// The folder of a PCI function or a mediated device.
pub struct Folder(pub PathBuf);

impl Node {
    pub fn new() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(node.sysfs().join("bus/pci/devices")).unwrap();
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn sysfs(&self) -> PathBuf {
        self.path("sys")
    }

    pub fn socket(&self) -> PathBuf {
        self.path("kubelet.sock")
    }

    /// The flags that point the agent at this node.
    pub fn flags(&self) -> [String; 3] {
        [("sysfs", "sys"), ("procfs", "proc"), ("pod-resources-socket", "kubelet.sock")]
            .map(|(flag, name)| format!("--{flag}={}", self.path(name).display()))
    }

    /// `slot` is an address without its domain, such as `3b:00.0`.
    pub fn function(&self, slot: &str, class: u16, vendor: u16, device: u16) -> Folder {
        let link = self.sysfs().join(format!("bus/pci/devices/0000:{slot}"));
        make_link(&link, &format!("../../../devices/pci0000:00/0000:{slot}"));
        (self.folder(slot).file("class", &format!("0x{class:04x}00")))
            .file("vendor", &format!("0x{vendor:04x}"))
            .file("device", &format!("0x{device:04x}"))
            .file("numa_node", "-1")
    }

    /// A T4 that is ready for passthrough.
    pub fn card(&self, slot: &str, group: u32) -> Folder {
        self.function(slot, 0x0302, NVIDIA, T4).driver("vfio-pci").group(group)
    }

    /// A card on bus `bus` with `count` virtual functions on vendor-specific VFIO, the first `with_profile` of
    /// which are vGPUs. Returns the addresses of the virtual functions.
    pub fn sriov_card(&self, bus: u32, count: u32, with_profile: u32) -> Vec<String> {
        let parent = format!("{bus:02x}:00.0");
        self.card(&parent, bus * 100).driver("nvidia").file("sriov_totalvfs", "32");
        let add = |index: u32| {
            let slot = format!("{bus:02x}:{:02x}.{}", (index + 4) / 8, (index + 4) % 8);
            self.folder(&parent).link(&format!("virtfn{index}"), &format!("../0000:{slot}"));
            (self.card(&slot, bus * 100 + 1 + index).driver("nvidia"))
                .link("physfn", &format!("../0000:{parent}"))
                .file("nvidia/current_vgpu_type", if index < with_profile { "1145" } else { "0" });
            format!("0000:{slot}")
        };
        (0..count).map(add).collect()
    }

    /// Adds a mediated device in IOMMU group `group`, and returns its UUID.
    pub fn mdev(&self, slot: &str, group: u32, kind: &str, name: Option<&str>) -> String {
        let uuid = uuid(group);
        let link = self.sysfs().join("bus/mdev/devices").join(&uuid);
        make_link(&link, &format!("../../../devices/pci0000:00/0000:{slot}/{uuid}"));
        let parent = self.folder(slot);
        let mdev = Folder(parent.0.join(&uuid));
        mdev.group(group).link("mdev_type", &format!("../mdev_supported_types/{kind}"));
        if let Some(name) = name {
            parent.file(&format!("mdev_supported_types/{kind}/name"), name);
        }
        uuid
    }

    /// Makes a card known to NVIDIA's driver, and returns its NVML UUID.
    pub fn nvml(&self, slot: &str, number: u32) -> String {
        let id = format!("GPU-{}", uuid(number));
        let text =
            format!("Model: \t\t Tesla T4\nIRQ:   \t\t 84\nGPU UUID: \t {id}\nBus Type: \t PCIe");
        Folder(self.path(&format!("proc/driver/nvidia/gpus/0000:{slot}")))
            .file("information", &text);
        id
    }

    pub fn folder(&self, slot: &str) -> Folder {
        Folder(self.sysfs().join(format!("devices/pci0000:00/0000:{slot}")))
    }

    pub fn unplug(&self, slot: &str) {
        fs::remove_file(self.sysfs().join(format!("bus/pci/devices/0000:{slot}"))).unwrap();
        fs::remove_dir_all(self.folder(slot).0).unwrap();
    }
}

impl Folder {
    pub fn file(self, name: &str, text: &str) -> Self {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    pub fn link(self, name: &str, target: &str) -> Self {
        make_link(&self.0.join(name), target);
        self
    }

    pub fn driver(self, name: &str) -> Self {
        self.link("driver", &format!("../../../bus/pci/drivers/{name}"))
    }

    pub fn group(self, group: u32) -> Self {
        self.link("iommu_group", &format!("../../../kernel/iommu_groups/{group}"))
    }

    pub fn without(self, name: &str) -> Self {
        fs::remove_file(self.0.join(name)).unwrap();
        self
    }
}

fn uuid(number: u32) -> String {
    format!("4b20d080-1b54-4048-85b3-{number:012x}")
}

fn make_link(link: &Path, target: &str) {
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    let _ = fs::remove_file(link);
    symlink(target, link).unwrap();
}
