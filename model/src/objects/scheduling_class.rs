//! Cozystack's SchedulingClass, which limits all pods of a tenant to some nodes.

use serde::Deserialize;

use super::meta::Wire;
use super::needs::{WireAffinity, WireNodeAffinity};
use super::{Labels, Meta, Needs};

/// Cozystack's scheduler applies it, so it shows in no pod's selector or affinity.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<WireSpec>")]
pub struct SchedulingClass {
    pub meta: Meta,
    /// Its node selector and required node affinity.
    pub needs: Needs,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    node_selector: Labels,
    node_affinity: WireNodeAffinity,
}

impl From<Wire<WireSpec>> for SchedulingClass {
    fn from(Wire { metadata, spec, .. }: Wire<WireSpec>) -> Self {
        let affinity =
            WireAffinity { node_affinity: spec.node_affinity, ..WireAffinity::default() };
        let needs = Needs::new(spec.node_selector, affinity, Vec::new(), Vec::new());
        Self { meta: metadata.unversioned(), needs }
    }
}
