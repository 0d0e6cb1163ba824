//! Classes for the DRA devices that no class offers yet.

use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_api::{ClassSource, DraSource, GPUClass, GPUClassSpec};

use super::discover::{Proposal, class_name, gpu_tolerations};
use crate::ledger::Ledger;
use crate::objects::{Class, Device, DeviceClass, Name, Node};

/// The attributes by which the drivers of NVIDIA, AMD and Intel tell one kind of device from another.
const TELLING: [&str; 5] = ["type", "productName", "model", "profile", "partitionProfile"];

/// What devices must have in common to share a class.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Sort<'a> {
    driver: &'a Name,
    attributes: BTreeMap<&'static str, &'a Name>,
}

impl<'a> Sort<'a> {
    fn of(device: &'a Device) -> Self {
        let attributes = TELLING.into_iter().filter_map(|key| Some((key, device.attribute(key)?)));
        Self { driver: &device.driver, attributes: attributes.collect() }
    }

    fn any(&self, keys: &[&str]) -> Option<&'a str> {
        keys.iter().find_map(|key| Some(self.attributes.get(key)?.as_str()))
    }

    fn vendor(&self) -> &'a str {
        match self.driver.as_str() {
            "gpu.nvidia.com" => "NVIDIA",
            "gpu.amd.com" => "AMD",
            "gpu.intel.com" => "Intel",
            other => other,
        }
    }

    fn model(&self) -> String {
        let name = self.any(&["productName", "model"]).filter(|it| !it.is_empty()).unwrap_or("GPU");
        // A name from the PCI ID database has the chip, then the product in brackets.
        let name = name.split_once('[').map_or(name, |(_, product)| product.trim_end_matches(']'));
        name.trim_start_matches("NVIDIA ").chars().take(63).collect()
    }

    fn is_vfio(&self) -> bool {
        self.any(&["type"]) == Some("vfio")
    }
}

impl Ledger {
    /// `taken` are the names that classes have or are about to.
    pub(super) fn discover_dra(&self, taken: &mut BTreeSet<String>) -> Vec<Proposal> {
        let mut groups = BTreeMap::<Sort<'_>, Vec<&Node>>::new();
        for node in self.all::<Node>() {
            let classes =
                self.all::<Class>().filter(|class| class.spec.selector.selects(&node.labels));
            let sources = Vec::from_iter(classes.filter_map(|class| class.spec.dra.as_ref()));
            let devices = self.devices_on(node.meta.name());
            let offered = Vec::from_iter(
                devices.all().filter(|it| sources.iter().any(|source| source.selects(it))),
            );
            // A card that is on offer under one type need not be under its others.
            let is_new = |device: &&Device| {
                self.rules.dra_drivers.contains(device.driver.as_str())
                    && offered.iter().all(|it| devices.fits(device, &[it]))
            };
            for sort in BTreeSet::from_iter(devices.all().filter(is_new).map(Sort::of)) {
                groups.entry(sort).or_default().push(node);
            }
        }
        groups.into_iter().map(|(sort, nodes)| self.propose_dra(&sort, &nodes, taken)).collect()
    }

    fn propose_dra(
        &self,
        sort: &Sort<'_>,
        nodes: &[&Node],
        taken: &mut BTreeSet<String>,
    ) -> Proposal {
        let suffix =
            sort.any(&["profile", "partitionProfile"]).or(sort.is_vfio().then_some("vfio"));
        let name = class_name(&format!("{} {}", sort.model(), suffix.unwrap_or_default()), taken);
        taken.insert(name.clone());

        let (device_class, mut notes) = (self.likely_device_class(sort), Vec::new());
        match device_class {
            None => notes.push(format!("No DeviceClass seems to be for these devices. Create {}, or correct deviceClassName.", sort.driver)),
            Some(it) if sort.is_vfio() && it.config.is_empty() => notes.push(format!(
                "DeviceClass {} has no config, and KubeVirt needs a VfioDeviceConfig. See docs/dra.md.", it.meta.name()
            )),
            Some(_) => {}
        }
        let source = DraSource {
            driver: sort.driver.to_string(),
            device_class_name: device_class.map_or(sort.driver, |it| it.meta.name()).to_string(),
            attributes: sort
                .attributes
                .iter()
                .map(|(key, value)| ((*key).into(), value.to_string()))
                .collect(),
        };
        let units = nodes
            .iter()
            .map(|node| self.devices_on(node.meta.name()).capacity(&source.clone().into()))
            .sum();
        let spec = GPUClassSpec {
            vendor: sort.vendor().into(),
            model: sort.model(),
            source: ClassSource::dra(source),
            tolerations: gpu_tolerations(nodes, &mut notes),
            ..GPUClassSpec::default()
        };
        let mut class = GPUClass::new(&name, spec);
        // `new` copies those of the definition.
        class.metadata.annotations = None;
        Proposal {
            class,
            nodes: nodes.iter().map(|node| node.meta.name().clone()).collect(),
            units,
            notes,
        }
    }

    /// By the words in its selectors. One with a config is better, since an administrator has made it for a reason.
    fn likely_device_class(&self, sort: &Sort<'_>) -> Option<&DeviceClass> {
        let quotes = |class: &DeviceClass, word: &str| {
            ['\'', '"'].iter().any(|it| class.selectors.contains(&format!("{it}{word}{it}")))
        };
        let of_driver = self.all::<DeviceClass>().filter(|class| quotes(class, sort.driver));
        of_driver.min_by_key(|class| {
            let is_of_type = sort.any(&["type"]).is_some_and(|it| quotes(class, it));
            (!is_of_type, class.config.is_empty(), class.meta.name() != sort.driver)
        })
    }
}
