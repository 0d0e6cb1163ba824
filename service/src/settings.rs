//! Settings: defaults, then a YAML file, then `GPUCLAIM_*` variables, then `--set` flags.
//!
//! Every layer is checked in full, so a mistake is reported even when a later layer overrides it.

mod keys;
#[cfg(test)]
mod tests;
mod values;

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use config::{FileFormat, Format, Map, Value, ValueKind};
use gpuclaim_model::Rules;
use gpuclaim_model::sticky::{WorkloadKind, WorkloadKinds};
use serde::Serialize;

pub use keys::{KEYS, Key};

const VARIABLE_PREFIX: &str = "GPUCLAIM_";
/// As much as a ConfigMap holds.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What the platform team chose.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    rules: Rules,
    pub persistent_pod_state: PersistentPodStateSettings,
}

/// Sticky placement.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PersistentPodStateSettings {
    pub enabled: bool,
    /// Owner kinds beside the StatefulSets.
    pub workloads: Vec<Workload>,
}

impl PersistentPodStateSettings {
    /// Every kind that sticky placement serves.
    pub fn kinds(&self) -> WorkloadKinds {
        self.workloads.iter().map(|more| WorkloadKind::new(&more.group, &more.kind)).collect()
    }
}

/// A kind that owns pods. The core group is the empty string.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Workload {
    pub group: String,
    pub kind: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("cannot read the settings in {}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("unknown setting {key:?} in {origin}: {hint}")]
    UnknownKey { key: String, origin: String, hint: String },
    #[error("bad value for `{key}` in {origin}: {problem}")]
    BadValue { key: String, origin: String, problem: String },
    #[error("--set {0:?} has no value: write --set KEY=VALUE")]
    NoValue(String),
}

impl Settings {
    /// Reads all layers. `variables` is the whole environment; `flags` are `KEY=VALUE` pairs.
    pub fn load(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        flags: &[String],
    ) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        if let Some(path) = file {
            let table = read_yaml(path)
                .map_err(|problem| SettingsError::File { path: path.into(), problem })?;
            settings.set_table("", table, &path.display().to_string())?;
        }
        for (name, value) in variables {
            settings.set_variable(&name.to_string_lossy(), &value.to_string_lossy())?;
        }
        for flag in flags {
            let (name, value) =
                flag.split_once('=').ok_or_else(|| SettingsError::NoValue(flag.clone()))?;
            settings.set(name.trim(), value.into(), "--set")?;
        }
        Ok(settings)
    }

    /// The defaults and one YAML text, such as a service's ConfigMap holds. `origin` names it in errors.
    pub fn from_yaml(text: &str, origin: &str) -> Result<Self, SettingsError> {
        let table = parse_yaml(text)
            .map_err(|problem| SettingsError::File { path: origin.into(), problem })?;
        let mut settings = Self::default();
        settings.set_table("", table, origin).map(|()| settings)
    }

    /// The settings that decisions depend on. In a started service, its own namespace is exempt.
    pub fn rules(&self) -> Rules {
        self.rules.clone()
    }

    /// Every key with the value in force, nested as in the file.
    pub fn to_json(&self) -> serde_json::Value {
        let mut all = serde_json::Value::Null;
        for key in KEYS {
            let place = key.name.split('.').fold(&mut all, |group, name| &mut group[name]);
            *place = (key.get)(self);
        }
        all
    }

    pub(crate) fn exempt(&mut self, namespace: &str) {
        self.rules.exempt_namespaces.insert(namespace.into());
        self.rules.own_namespace = namespace.into();
    }

    fn set_table(
        &mut self,
        prefix: &str,
        table: Map<String, Value>,
        origin: &str,
    ) -> Result<(), SettingsError> {
        // Sorted, so that the same file always gives the same error.
        let mut entries: Vec<_> = table.into_iter().collect();
        entries.sort_by(|(a, _), (b, _)| a.cmp(b));
        entries
            .into_iter()
            .try_for_each(|(name, value)| self.set(&format!("{prefix}{name}"), value, origin))
    }

    fn set_variable(&mut self, name: &str, value: &str) -> Result<(), SettingsError> {
        if !name.starts_with(VARIABLE_PREFIX) {
            return Ok(());
        }
        let letters = |name: &str| name.replace('_', "").to_ascii_uppercase();
        if let Some(key) = KEYS.iter().find(|key| letters(&key.variable()) == letters(name)) {
            return self.set(key.name, value.into(), name);
        }
        let hint = if name.contains("_SERVICE_") || name.contains("_PORT") {
            "Kubernetes sets such variables for Services; give the pod `enableServiceLinks: false`"
                .into()
        } else {
            suggest(name, KEYS.iter().map(Key::variable), VARIABLE_PREFIX)
        };
        Err(SettingsError::UnknownKey { key: name.into(), origin: "the environment".into(), hint })
    }

    fn set(&mut self, name: &str, value: Value, origin: &str) -> Result<(), SettingsError> {
        let bad_value =
            |problem| SettingsError::BadValue { key: name.into(), origin: origin.into(), problem };
        let group = format!("{name}.");
        let key = KEYS.iter().find(|key| key.name == name);
        match (key, KEYS.iter().find(|key| key.name.starts_with(&group)), value.kind) {
            (None, None, _) => {
                let hint = suggest(name, KEYS.iter().map(|key| key.name.into()), "");
                Err(SettingsError::UnknownKey { key: name.into(), origin: origin.into(), hint })
            }
            // As in Helm values, a key without a value keeps its default.
            (_, _, ValueKind::Nil) => Ok(()),
            (Some(key), _, kind) => (key.set)(self, kind).map_err(bad_value),
            (None, Some(_), ValueKind::Table(table)) => self.set_table(&group, table, origin),
            (None, Some(member), _) => {
                Err(bad_value(format!("it is a group of keys, such as `{}`", member.name)))
            }
        }
    }
}

fn read_yaml(path: &Path) -> Result<Map<String, Value>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > MAX_FILE_BYTES {
        return Err("the file is larger than 1 MiB".into());
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    parse_yaml(&text.ok_or("the file is not UTF-8 text; save it as UTF-8")?)
}

fn parse_yaml(text: &str) -> Result<Map<String, Value>, String> {
    let text = text.trim_start_matches('\u{feff}');
    if text
        // YAML also ends a line at a lone CR.
        .split(['\n', '\r'])
        .map(str::trim)
        .all(|line| line.is_empty() || line == "---" || line.starts_with('#'))
    {
        return Ok(Map::new());
    }
    FileFormat::Yaml
        .parse(None, text)
        .map_err(|error| format!("it is not one YAML map of keys to values: {error}"))
}

/// The closest known name, or else all of them. `common` is a start that they all share.
fn suggest(unknown: &str, known: impl Iterator<Item = String>, common: &str) -> String {
    let letters =
        |name: &str| name.trim_start_matches(common).replace(['_', '-'], "").to_lowercase();
    let unknown = letters(&unknown.chars().take(100).collect::<String>());
    let likeness = |name: &String| strsim::jaro_winkler(&unknown, &letters(name));
    let known: Vec<_> = known.collect();
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(closest) if likeness(closest) > 0.85 => format!("did you mean `{closest}`?"),
        _ => format!("the settings are {}", known.join(", ")),
    }
}
