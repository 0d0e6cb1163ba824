//! Which resource names are GPUs, and which ones KubeVirt permits.

use super::{Fact, Ledger};
use crate::objects::{Class, KubeVirt, Permitted};

/// Device plugins name a PCI function after its entry in the PCI ID database. These are beside the GPU, on
/// its card or its board.
const COMPANIONS: [&str; 4] = ["audio", "nvswitch", "usb", "ucsi"];

fn is_companion(name: &str) -> bool {
    let name = name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    COMPANIONS.iter().any(|word| name.contains(word))
}

impl Ledger {
    /// KubeVirt's table of devices. With none, it permits all.
    pub(crate) fn permitted(&self) -> Option<&Permitted> {
        self.rules.kubevirt(self.store.all::<KubeVirt>())?.permitted.as_ref()
    }

    /// Whether KubeVirt lets a VM have units of the class. Its table does not apply to DRA.
    pub(crate) fn permits(&self, class: &Class) -> bool {
        class.is_dra()
            || self.permitted().is_none_or(|table| table.names.contains(&class.spec.resource))
    }

    /// Whether anything says that this resource name is a GPU's.
    pub fn is_gpu(&self, name: &str) -> bool {
        self.note(Fact::ReportedNames);
        if self.is_class_resource(name) {
            return true;
        }
        if self.rules.ignored_resource_names.contains(name) {
            return false;
        }
        // A vendor ID is only a hint, which agents overrule.
        let is_in_table = |table: &Permitted| {
            table.mediated_names.contains(name)
                || (table.nvidia_names.contains(name) && self.reported_names.is_empty())
        };
        let is_seen =
            self.reported_names.contains_key(name) || self.permitted().is_some_and(is_in_table);
        self.rules.resource_names.contains(name) || (is_seen && !is_companion(name))
    }

    /// Whether it could be a GPU's, going by the name alone.
    pub(crate) fn looks_like_gpu(&self, name: &str) -> bool {
        self.rules.guards(name) && !is_companion(name)
    }
}
