//! The table of settings, from which they are both read and documented.

use config::ValueKind;
use serde_json::{Value, json};

use super::{Settings, VARIABLE_PREFIX, values};

/// One setting.
pub struct Key {
    /// As written after `--set`; in the file, each dot is one level of nesting.
    pub name: &'static str,
    pub help: &'static str,
    /// The value in force, as it could be written in the file.
    pub get: fn(&Settings) -> Value,
    pub(super) set: fn(&mut Settings, ValueKind) -> Result<(), String>,
}

impl Key {
    /// The environment variable: `kubevirt.namespace` is `GPUCLAIM_KUBEVIRT_NAMESPACE`.
    pub fn variable(&self) -> String {
        let mut variable = String::from(VARIABLE_PREFIX);
        for letter in self.name.chars() {
            if letter.is_ascii_uppercase() {
                variable.push('_');
            }
            variable.push(if letter == '.' { '_' } else { letter.to_ascii_uppercase() });
        }
        variable
    }
}

macro_rules! key {
    ($name:literal, $($field:ident).+, $parse:expr, $help:literal) => {
        key!($name, $($field).+, $parse, |value| json!(value), $help)
    };
    ($name:literal, $($field:ident).+, $parse:expr, $show:expr, $help:literal) => {
        Key {
            name: $name,
            help: $help,
            get: |settings| $show(&settings.$($field).+),
            set: |settings, value| $parse(value).map(|parsed| settings.$($field).+ = parsed),
        }
    };
}

/// Every setting.
pub const KEYS: &[Key] = &[
    key!(
        "enabled",
        rules.enabled,
        values::boolean,
        "With `false`, nothing new is booked. Admission is unchanged, held claims still start, and detaching, \
         finalizers and usage records go on."
    ),
    key!(
        "rawResourceNames",
        rules.raw_resource_names,
        values::choice,
        "What happens to a pod or VM that asks for a class's resource name with no claim. `booked`: it gets a \
         claim of its own. `forbidden`: it is refused. `allowed`: it passes with a warning, and can take the GPUs \
         of a stopped VM."
    ),
    key!(
        "resourceNamePrefixes",
        rules.resource_name_prefixes,
        values::prefixes,
        "The pod webhook is called for requests whose resource name starts with one of these."
    ),
    key!(
        "resourceNames",
        rules.resource_names,
        values::resource_names,
        "More resource names to treat as GPUs, beside those of classes, GPUNodes and KubeVirt's \
         `permittedHostDevices`."
    ),
    key!(
        "ignoredResourceNames",
        rules.ignored_resource_names,
        values::resource_names,
        "Resource names under the prefixes that are not GPUs, such as network cards."
    ),
    key!(
        "draDrivers",
        rules.dra_drivers,
        values::drivers,
        "The DRA drivers of GPUs. The webhook is asked about each allocation of their devices, which waits while \
         it is down. A class of any other driver is `Unguarded`."
    ),
    key!(
        "exemptNamespaces",
        rules.exempt_namespaces,
        values::namespaces,
        "Namespaces whose workloads gpuclaim never admits or refuses. Its own namespace is always added."
    ),
    key!(
        "whenNotReady",
        rules.when_not_ready,
        values::choice,
        "What happens to a VM's pod whose claims are not attached yet. `gate`: it waits at the scheduling gate. \
         `deny`: it is refused, and KubeVirt tries again."
    ),
    key!(
        "routeTo",
        rules.route_to,
        values::choice,
        "Which scheduler places new GPU pods. `gpuclaim`: ours, while it runs. `default-scheduler`: the \
         cluster's own, which must have the controller as its extender. `none`: the controller chooses the node, \
         and pins the pod."
    ),
    key!(
        "lostCapacityGrace",
        rules.lost_capacity_grace,
        values::duration,
        values::show_duration,
        "How long a node may be not Ready, or serve fewer units than are held on it, before its claims move or \
         become Lost. Keep it longer than a kubelet restart."
    ),
    key!(
        "starvationAfter",
        rules.starvation_after,
        values::duration,
        values::show_duration,
        "How long the oldest order of a class may wait for capacity before a node is earmarked for it. Units \
         that come free there then go to no newer order."
    ),
    key!(
        "replanEvery",
        rules.replan_every,
        values::duration,
        values::show_duration,
        "How often the controller plans everything again in its spare time, in case it has missed a change. \
         That also brings reasons for waiting up to date. Less than `1s` counts as `1s`."
    ),
    key!(
        "usageRetention",
        rules.usage_retention,
        values::duration,
        values::show_duration,
        "For how long after its month has ended a `GPUUsage` is kept."
    ),
    key!(
        "repack.enabled",
        rules.repacks,
        values::boolean,
        "Move idle claims of `Move` classes when that makes room for an order or a start that waits."
    ),
    key!(
        "protectNodes",
        rules.protects_nodes,
        values::boolean,
        "Annotate each node that holds a claim, so that Cluster Autoscaler and Karpenter do not remove it."
    ),
    key!(
        "kubevirt.namespace",
        rules.kubevirt_namespace,
        values::namespace_or_empty,
        "Where KubeVirt runs; only launchers made by its controller account are believed. Empty: the namespace \
         of the oldest `KubeVirt` object."
    ),
    key!(
        "persistentPodState.enabled",
        persistent_pod_state.enabled,
        values::boolean,
        "Serve OpenKruise's PersistentPodState, on a cluster that does not run Kruise."
    ),
    key!(
        "persistentPodState.workloads",
        persistent_pod_state.workloads,
        values::workloads,
        "More owner kinds for sticky placement, as a list of `{group, kind}` or as Kruise's whitelist JSON. \
         StatefulSets of `apps` and `apps.kruise.io` need no entry."
    ),
];
