//! Which workload a state is about, and which kinds of workload are served.

use std::collections::BTreeSet;
use std::fmt;

use gpuclaim_api::persistent_pod_state::PersistentPodState;

/// A kind of workload, in any version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkloadKind {
    pub group: String,
    pub kind: String,
}

impl WorkloadKind {
    pub fn new(group: &str, kind: &str) -> Self {
        Self { group: group.into(), kind: kind.into() }
    }

    /// `None` if `api_version` is malformed.
    pub(super) fn parse(api_version: &str, kind: &str) -> Option<Self> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        (!version.is_empty() && !version.contains('/')).then(|| Self::new(group, kind))
    }

    pub(super) fn virtual_machine() -> Self {
        Self::new("kubevirt.io", "VirtualMachine")
    }

    pub(super) fn is_virtual_machine_instance(&self) -> bool {
        self.group == "kubevirt.io" && self.kind == "VirtualMachineInstance"
    }
}

impl fmt::Display for WorkloadKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() { "" } else { "." };
        write!(formatter, "{}{dot}{}", self.kind, self.group)
    }
}

/// A workload within a namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: WorkloadKind,
    pub name: String,
}

impl Target {
    pub fn of(state: &PersistentPodState) -> Option<Self> {
        let target = &state.spec.target_ref;
        Some(Self {
            kind: WorkloadKind::parse(&target.api_version, &target.kind)?,
            name: target.name.clone(),
        })
    }

    /// Whether `state` is in force for this workload.
    pub fn has(&self, state: &PersistentPodState) -> bool {
        state.spec.target_ref.name == self.name
            && state.metadata.deletion_timestamp.is_none()
            && Self::of(state).is_some_and(|target| target.kind == self.kind)
    }
}

/// The kinds that are served: the built-in ones, and those that it was collected from.
#[derive(Clone, Debug, Default)]
pub struct WorkloadKinds(BTreeSet<WorkloadKind>);

impl WorkloadKinds {
    const BUILT_IN: [(&str, &str); 3] = [
        ("apps", "StatefulSet"),
        ("apps.kruise.io", "StatefulSet"),
        ("kubevirt.io", "VirtualMachine"),
    ];

    /// Every kind that is served.
    pub fn all(&self) -> BTreeSet<WorkloadKind> {
        Self::BUILT_IN
            .iter()
            .map(|(group, kind)| WorkloadKind::new(group, kind))
            .chain(self.0.clone())
            .collect()
    }

    pub fn serves(&self, kind: &WorkloadKind) -> bool {
        Self::BUILT_IN.contains(&(&kind.group, &kind.kind)) || self.0.contains(kind)
    }
}

impl FromIterator<WorkloadKind> for WorkloadKinds {
    fn from_iter<I: IntoIterator<Item = WorkloadKind>>(more: I) -> Self {
        Self(more.into_iter().collect())
    }
}
