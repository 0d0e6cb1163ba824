//! Reads objects that the API server stores and our types refuse.
//!
//! Kubernetes takes any time up to the end of the year 9999, and jiff's last one is 26 hours earlier.
//! Whoever may write an object may also fill its `managedFields`. Neither must hide the object from us, or
//! fail a list that has it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Deref;

use jiff::Timestamp;
use kube::Resource;
use kube::core::ObjectMeta;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

const EARLIEST: &str = "1970-01-01T00:00:00Z";
const LATEST: &str = "9999-12-30T00:00:00Z";
/// How Kubernetes' conventions and our own API end the name of a time.
const TIME_SUFFIXES: [&str; 4] = ["Time", "Timestamp", "At", "Since"];
/// Maps whose keys are the user's.
const FREE_TEXT: [&str; 3] = ["annotations", "data", "labels"];

/// A `K` for `kube::Api`, whose replies are read with [`parse`].
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Lenient<K>(pub K);

/// If `read` refuses the object, it gets a second try: without `managedFields`, and with each time that is
/// out of range replaced by one at that end of the range.
pub fn parse<T, E>(json: &str, read: impl Fn(&str) -> Result<T, E>) -> Result<T, E> {
    read(json).or_else(|error| simplified(json).and_then(|json| read(&json).ok()).ok_or(error))
}

fn simplified(json: &str) -> Option<String> {
    // Unparsed, since `managedFields` can be nested deeper than a `Value` may be.
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let mut fields: Fields = serde_json::from_str(json).ok()?;
    let mut metadata: Fields = serde_json::from_str(fields.remove("metadata")?.get()).ok()?;
    metadata.remove("managedFields");
    let mut object = serde_json::to_value(fields).ok()?;
    object["metadata"] = serde_json::to_value(metadata).ok()?;
    limit_times("", &mut object);
    Some(object.to_string())
}

fn limit_times(name: &str, value: &mut Value) {
    match value {
        Value::Object(fields) if !FREE_TEXT.contains(&name) => {
            fields.iter_mut().for_each(|(name, value)| limit_times(name, value));
        }
        Value::Array(items) => items.iter_mut().for_each(|item| limit_times(name, item)),
        Value::String(text) if is_unreadable_time(name, text) => {
            // An offset can carry a time into the year before 0, or after 9999.
            if text.starts_with("-0001-") {
                *text = EARLIEST.into();
            } else if text.starts_with("9999-12-") || text.starts_with("10000-") {
                *text = LATEST.into();
            }
        }
        _ => {}
    }
}

fn is_unreadable_time(name: &str, text: &str) -> bool {
    TIME_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) && text.parse::<Timestamp>().is_err()
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(source)?;
        parse(json.get(), |json| serde_json::from_str(json)).map(Self).map_err(D::Error::custom)
    }
}

impl<K> Deref for Lenient<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.0
    }
}

impl<K: Resource> Resource for Lenient<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;

    fn read(json: &str) -> Result<Value, serde_json::Error> {
        assert!(serde_json::from_str::<Pod>(json).is_err(), "it needs no leniency");
        serde_json::from_str::<Lenient<Pod>>(json).map(|pod| json!(pod))
    }

    #[test]
    fn a_time_out_of_range_is_read_as_the_end_of_the_range_and_text_is_kept() {
        for (stored, expected) in [
            ("9999-12-31T00:00:00Z", LATEST),
            ("10000-01-01T09:00:00Z", LATEST),
            ("-0001-12-31T14:00:00Z", EARLIEST),
        ] {
            let pod = |time| {
                json!({
                    "apiVersion": "v1", "kind": "Pod",
                    "metadata": {"name": "a", "annotations": {"dueAt": stored}},
                    "status": {"conditions": [{"type": "T", "status": "True", "lastProbeTime": time}]},
                })
            };
            assert_eq!(read(&pod(stored).to_string()).unwrap(), pod(expected));
        }
    }

    #[test]
    fn managed_fields_of_any_depth_are_dropped() {
        let fields = r#"{"f:a":"#.repeat(200) + "{}" + &"}".repeat(200);
        let json =
            format!(r#"{{"metadata":{{"name":"a","managedFields":[{{"fieldsV1":{fields}}}]}}}}"#);
        assert_eq!(read(&json).unwrap()["metadata"], json!({"name": "a"}));
    }

    #[test]
    fn other_faults_keep_their_error() {
        let error = read(r#"{"metadata": {}, "spec": {"containers": 7}}"#).unwrap_err();
        assert!(error.to_string().contains("expected a sequence"), "{error}");
        assert!(read(r#"{"metadata": {}, "status": {"startTime": "soon"}}"#).is_err());
    }
}
