//! The devices that KubeVirt permits.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::meta::Wire;
use super::{Meta, Name};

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
    pub mediated_names: BTreeSet<Name>,
    /// Those of NVIDIA's PCI devices, which are not all GPUs.
    pub nvidia_names: BTreeSet<Name>,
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
                mediated_names: mediated.map(name).collect(),
                nvidia_names: pci.filter(is_nvidia).map(name).collect(),
            }
        });
        Self { meta: metadata.unversioned(), permitted }
    }
}
