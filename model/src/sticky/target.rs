//! Which workload a state is about, and which kinds of workload are served.

use std::collections::BTreeSet;
use std::fmt;

use gpuclaim_api::persistent_pod_state::PersistentPodState;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::labels;

/// A kind of workload, in any version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct WorkloadKind {
    pub group: String,
    pub kind: String,
}

impl WorkloadKind {
    fn new(group: &str, kind: &str) -> Self {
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

/// The setting `persistentPodState.workloads`: the kinds that are served beside the built-in ones.
///
/// It is read from a list of `{group, kind}` or from Kruise's whitelist, `{"workloads": [...]}`, either
/// of which may be JSON in a string. As in Kruise, field names are in any case and `version` is ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "Value")]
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

impl TryFrom<Value> for WorkloadKinds {
    type Error = String;

    fn try_from(setting: Value) -> Result<Self, String> {
        read_kinds(setting)
            .map(Self)
            .map_err(|fault| format!("{fault}; write a list such as [{{\"group\":\"example.com\",\"kind\":\"Database\"}}]"))
    }
}

fn read_kinds(setting: Value) -> Result<BTreeSet<WorkloadKind>, String> {
    let setting = match setting {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => {
            serde_json::from_str(&text).map_err(|error| format!("not JSON ({error})"))?
        }
        other => other,
    };
    let list = if setting.is_object() {
        let [list] = fields(&setting, ["workloads"])?;
        list
    } else {
        &setting
    };
    match list {
        Value::Null => Ok(BTreeSet::new()),
        Value::Array(entries) => entries.iter().map(read_kind).collect(),
        other => Err(format!("{other} is no list")),
    }
}

fn read_kind(entry: &Value) -> Result<WorkloadKind, String> {
    let [group, kind, _] = fields(entry, ["group", "kind", "version"])?;
    let group = if group.is_null() { Some("") } else { group.as_str() }
        .filter(|group| group.is_empty() || labels::is_domain(group))
        .ok_or_else(|| format!("{group} is no API group"))?;
    let kind = kind
        .as_str()
        .filter(|kind| !kind.is_empty() && kind.bytes().all(|byte| byte.is_ascii_alphanumeric()))
        .ok_or_else(|| format!("{entry} needs a kind of letters and digits"))?;
    Ok(WorkloadKind::new(group, kind))
}

/// The values of an object's fields, whatever the case of their names; null for those it lacks.
fn fields<'a, const N: usize>(
    object: &'a Value,
    names: [&str; N],
) -> Result<[&'a Value; N], String> {
    let mut values = [&Value::Null; N];
    for (name, value) in object.as_object().ok_or_else(|| format!("{object} is no object"))? {
        let index = names.iter().position(|known| known.eq_ignore_ascii_case(name));
        values[index.ok_or_else(|| format!("unknown field {name:?}"))?] = value;
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_setting_is_a_list_or_the_whitelist_of_kruise() {
        let expected = WorkloadKinds([WorkloadKind::new("example.com", "Database")].into());
        let list = json!([{"group": "example.com", "kind": "Database"}]);
        let whitelist =
            json!({"Workloads": [{"Group": "example.com", "version": "v1", "KIND": "Database"}]});
        for setting in [
            json!(list.to_string()),
            json!(whitelist.to_string()),
            json!(expected),
            list,
            whitelist,
        ] {
            assert_eq!(serde_json::from_value::<WorkloadKinds>(setting).unwrap(), expected);
        }
        for setting in [json!(null), json!(""), json!([]), json!({}), json!("{}")] {
            assert_eq!(WorkloadKinds::try_from(setting), Ok(WorkloadKinds::default()));
        }
    }

    #[test]
    fn a_bad_setting_is_refused_with_its_fault_and_an_example() {
        for (setting, fault) in [
            (json!("Database"), "not JSON"),
            (json!(3), "3 is no list"),
            (json!(["Database"]), "\"Database\" is no object"),
            (json!([{"group": "example.com"}]), "needs a kind"),
            (json!([{"group": "example.com/v1", "kind": "Database"}]), "is no API group"),
            (json!([{"grup": "example.com", "kind": "Database"}]), "unknown field \"grup\""),
            (json!({"group": "example.com"}), "unknown field \"group\""),
        ] {
            let message = WorkloadKinds::try_from(setting).unwrap_err();
            assert!(
                message.contains(fault) && message.contains("write a list such as"),
                "{message}"
            );
        }
    }
}
