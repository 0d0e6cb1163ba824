//! Parsers for the values of settings. Each takes YAML, or the text of a variable or flag.

use std::collections::BTreeSet;
use std::time::Duration;

use config::ValueKind;
use serde::de::DeserializeOwned;
use serde::de::value::StrDeserializer;
use serde_json::Value;

use super::Workload;

type Parsed<T> = Result<T, String>;

/// Refuses a number, since YAML has lost its spelling: `007` arrives as 7.
fn text(value: ValueKind) -> Parsed<String> {
    if matches!(value, ValueKind::I64(_) | ValueKind::Float(_)) {
        return Err(format!("YAML reads it as the number {value}; put it in quotes"));
    }
    scalar(value)
}

fn scalar(value: ValueKind) -> Parsed<String> {
    let text = config::Value::new(None, value).into_string();
    text.map(|text| text.trim().to_owned()).map_err(|_| "expected a single value".into())
}

pub(super) fn boolean(value: ValueKind) -> Parsed<bool> {
    let text = scalar(value)?;
    config::Value::from(text.as_str())
        .into_bool()
        .map_err(|_| format!("{text:?} is neither true nor false"))
}

pub(super) fn choice<T: DeserializeOwned>(value: ValueKind) -> Parsed<T> {
    let text = scalar(value)?.to_ascii_lowercase().escape_debug().to_string();
    T::deserialize(StrDeserializer::<serde::de::value::Error>::new(&text))
        .map_err(|error| error.to_string().replacen("unknown variant", "unknown choice", 1))
}

pub(super) fn duration(value: ValueKind) -> Parsed<Duration> {
    gpuclaim_api::parse_duration(&scalar(value)?).map_err(|error| error.to_string())
}

/// In the form that [`duration`] reads.
pub(super) fn show_duration(duration: &Duration) -> Value {
    let (mut rest, mut text) = (duration.as_millis(), String::new());
    for (unit, length) in
        [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000), ("ms", 1)]
    {
        if rest >= length {
            text += &format!("{}{unit}", rest / length);
            rest %= length;
        }
    }
    if text.is_empty() { "0s".into() } else { text.into() }
}

pub(super) fn namespace(value: ValueKind) -> Parsed<String> {
    let name = text(value)?;
    if is_dns_label(&name) {
        return Ok(name);
    }
    Err(format!("{name:?} is not a namespace name: up to 63 lower-case letters, digits and dashes"))
}

pub(super) fn namespace_or_empty(value: ValueKind) -> Parsed<String> {
    let name = text(value)?;
    if name.is_empty() { Ok(name) } else { namespace(name.into()) }
}

pub(super) fn namespaces(value: ValueKind) -> Parsed<BTreeSet<String>> {
    list(value)?.into_iter().map(|name| namespace(name.into())).collect()
}

pub(super) fn prefixes(value: ValueKind) -> Parsed<Vec<String>> {
    let check = |prefix: String| match prefix.split_once('/') {
        Some((domain, rest)) if is_domain(domain) && rest.chars().all(is_name_letter) => Ok(prefix),
        _ => Err(format!("{prefix:?} is not a prefix such as nvidia.com/ (with the slash)")),
    };
    list(value)?.into_iter().map(check).collect()
}

pub(super) fn drivers(value: ValueKind) -> Parsed<BTreeSet<String>> {
    let check = |name: String| match is_domain(&name) {
        true => Ok(name),
        false => Err(format!("{name:?} is not a driver's name such as gpu.nvidia.com")),
    };
    list(value)?.into_iter().map(check).collect()
}

pub(super) fn resource_names(value: ValueKind) -> Parsed<BTreeSet<String>> {
    let check = |name: String| match name.split_once('/') {
        Some((domain, rest))
            if is_domain(domain) && !rest.is_empty() && rest.chars().all(is_name_letter) =>
        {
            Ok(name)
        }
        _ => Err(format!("{name:?} is not a resource name such as nvidia.com/gpu")),
    };
    list(value)?.into_iter().map(check).collect()
}

/// A YAML list; or text, as `a,b`, as JSON, or as Helm's `{a,b}`.
fn list(value: ValueKind) -> Parsed<Vec<String>> {
    match value {
        ValueKind::Array(items) => items.into_iter().map(|item| text(item.kind)).collect(),
        ValueKind::Table(_) => Err("expected a list, not a map".into()),
        single => {
            let text = text(single)?;
            if text.starts_with('[')
                && let Ok(items) = serde_json::from_str(&text)
            {
                return Ok(items);
            }
            let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
            let items = between('{', '}').or_else(|| between('[', ']')).unwrap_or(&text).split(',');
            Ok(items.map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect())
        }
    }
}

/// A list of `{group, kind}`, or Kruise's `{"workloads": [...]}`, whose field names may be in any case.
pub(super) fn workloads(value: ValueKind) -> Parsed<Vec<Workload>> {
    const EXAMPLE: &str =
        r#"expected a list such as [{"group": "kubevirt.io", "kind": "VirtualMachine"}]"#;
    let json = match value {
        ValueKind::String(text) if text.trim().is_empty() => return Ok(Vec::new()),
        ValueKind::String(text) => {
            serde_json::from_str(&text).map_err(|error| format!("{error}; {EXAMPLE}"))?
        }
        yaml => {
            config::Value::new(None, yaml).try_deserialize().map_err(|error| error.to_string())?
        }
    };
    let list = match &json {
        Value::Object(fields)
            if fields.keys().all(|name| name.eq_ignore_ascii_case("workloads")) =>
        {
            fields.values().next().unwrap_or(&Value::Null)
        }
        other => other,
    };
    match list {
        Value::Null => Ok(Vec::new()),
        Value::Array(entries) => {
            let parse = |(index, entry)| {
                workload(entry).map_err(|problem| format!("entry {}: {problem}", index + 1))
            };
            entries.iter().enumerate().map(parse).collect()
        }
        _ => Err(EXAMPLE.into()),
    }
}

fn workload(entry: &Value) -> Parsed<Workload> {
    let (mut group, mut kind) = ("", "");
    for (name, value) in entry.as_object().ok_or("expected a map with `group` and `kind`")? {
        let value = value.as_str().ok_or_else(|| format!("{name:?} must be text"))?.trim();
        match name.to_ascii_lowercase().as_str() {
            "group" => group = value,
            "kind" => kind = value,
            // Kruise's whitelist has it, and ignores it too.
            "version" => {}
            _ => return Err(format!("unknown field {name:?}; the fields are `group` and `kind`")),
        }
    }
    if !group.is_empty() && !is_domain(group) {
        return Err(format!(
            "{group:?} is not an API group such as kubevirt.io (without a version)"
        ));
    }
    if kind.is_empty() || !kind.chars().all(|letter| letter.is_ascii_alphanumeric()) {
        return Err(format!("{kind:?} is not a kind such as VirtualMachine"));
    }
    Ok(Workload { group: group.into(), kind: kind.into() })
}

fn is_dns_label(text: &str) -> bool {
    let letters_fit = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    (1..=63).contains(&text.len()) && letters_fit && !text.starts_with('-') && !text.ends_with('-')
}

fn is_domain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

fn is_name_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_' | '.')
}
