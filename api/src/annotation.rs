//! The annotation by which a VM or pod asks for GPUs, [`crate::names::CLAIMS_ANNOTATION`].
//!
//! ```
//! use gpuclaim_api::annotation::{Claims, Entry};
//!
//! let short: Claims = "train, eval".parse()?;
//! let long: Claims = r#"[{"claim":"train"},{"claim":"eval"}]"#.parse()?;
//! assert_eq!(short, long);
//! assert_eq!(short.entries()[0], Entry::Claim("train".into()));
//! # Ok::<(), gpuclaim_api::annotation::Error>(())
//! ```

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use crate::names::{CLAIMS_ANNOTATION, MAX_UNITS};

/// The most entries in one annotation.
pub const MAX_ENTRIES: usize = 64;
/// In a claim's name, stands for the index of a pod in a StatefulSet or an Indexed Job, or of a VM in a
/// VirtualMachinePool.
pub const INDEX: &str = "{index}";

/// What Kubernetes allows for all annotations of an object together.
const MAX_BYTES: usize = 256 * 1024;
const EXAMPLE: &str = r#"Write claim names, as in "train, eval", or a list, as in [{"claim":"train"},{"claimTemplate":{"className":"l40s","count":1}}]"#;

/// One source of GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The GPUClaim of this name, in the consumer's namespace.
    Claim(String),
    /// A claim that is made for the consumer and deleted with it.
    Template {
        /// The GPUClass to order from.
        class_name: String,
        /// How many units.
        count: u32,
    },
}

/// A valid value of the annotation. It parses from either spelling and prints as JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claims(Vec<Entry>);

/// Where and why a value is not valid, with an example of one that is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl Claims {
    /// Checks the entries: their number, names, counts and repetitions.
    pub fn new(entries: Vec<Entry>) -> Result<Self, Error> {
        if entries.is_empty() {
            return Err(Error("it names no claim".into()));
        }
        if entries.len() > MAX_ENTRIES {
            return Err(too_many_entries());
        }
        let mut units = 0;
        for (index, entry) in entries.iter().enumerate() {
            units += least_units(entry).map_err(|fault| Error::at(index, fault))?;
            if let Entry::Claim(name) = entry
                && entries[..index].contains(entry)
            {
                return Err(Error::at(index, format!("the claim {name:?} is named twice")));
            }
            if units > MAX_UNITS {
                return Err(Error::at(
                    index,
                    format!("the entries add up to more than {MAX_UNITS} units"),
                ));
            }
        }
        Ok(Self(entries))
    }

    /// The entries, in the order written.
    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    /// Replaces [`INDEX`] with the consumer's index. One that has none passes `None`.
    pub fn with_ordinal(self, ordinal: Option<u32>) -> Result<Self, Error> {
        let resolve = |(index, entry)| match (entry, ordinal) {
            (Entry::Claim(name), Some(ordinal)) => {
                Ok(Entry::Claim(name.replace(INDEX, &ordinal.to_string())))
            }
            (Entry::Claim(name), None) if name.contains(INDEX) => Err(Error::at(
                index,
                format!(
                    "{INDEX} has a value only in a StatefulSet's pod, an Indexed Job's pod or a VirtualMachinePool's VM"
                ),
            )),
            (entry, _) => Ok(entry),
        };
        Self::new(self.0.into_iter().enumerate().map(resolve).collect::<Result<_, _>>()?)
    }
}

/// The units that an entry stands for, at least: a named claim has one or more.
fn least_units(entry: &Entry) -> Result<u32, String> {
    match entry {
        Entry::Claim(name) if name.is_empty() => Err("the claim's name is empty".into()),
        Entry::Claim(name) if !is_subdomain(&name.replace(INDEX, "0")) => Err(format!(
            "{:?} is not a claim's name (lower-case letters, digits, '-' and '.'; commas go between names)",
            excerpt(name)
        )),
        Entry::Claim(_) => Ok(1),
        Entry::Template { class_name, .. } if class_name.len() > 63 || !is_label(class_name) => {
            Err(format!(
                "{:?} is not a class's name (lower-case letters, digits and '-')",
                excerpt(class_name)
            ))
        }
        Entry::Template { count, .. } if !(1..=MAX_UNITS).contains(count) => Err(bad_count(count)),
        Entry::Template { count, .. } => Ok(*count),
    }
}

fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_label)
}

fn is_label(label: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !label.is_empty()
        && !label.starts_with('-')
        && !label.ends_with('-')
        && label.bytes().all(allowed)
}

fn bad_count(count: impl fmt::Display) -> String {
    format!("count is {count}, but must be a whole number from 1 to {MAX_UNITS}")
}

fn too_many_entries() -> Error {
    Error::at(MAX_ENTRIES, format!("there are more than {MAX_ENTRIES} entries"))
}

/// Keeps messages short, whatever the user typed.
fn excerpt(text: &str) -> String {
    const LENGTH: usize = 120;
    let ellipsis = text.chars().nth(LENGTH).map(|_| '…');
    text.chars().take(LENGTH).chain(ellipsis).collect()
}

impl FromStr for Claims {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_BYTES {
            return Err(Error(format!("it is longer than {MAX_BYTES} bytes")));
        }
        let trimmed = text.trim();
        if trimmed.is_empty() {
            return Self::new(Vec::new());
        }
        if trimmed.starts_with('[') || (trimmed.starts_with('{') && !trimmed.starts_with(INDEX)) {
            return Self::new(json_entries(text)?);
        }
        Self::new(
            trimmed
                .split(',')
                .take(MAX_ENTRIES + 1)
                .map(|name| Entry::Claim(name.trim().into()))
                .collect(),
        )
    }
}

fn json_entries(text: &str) -> Result<Vec<Entry>, Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Written {
        claim: Option<String>,
        claim_template: Option<Object<Template>>,
    }

    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Template {
        class_name: String,
        count: Option<serde_json::Number>,
    }

    let written: Vec<Object<Written>> = serde_json::from_str(text).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        let cause = error.to_string();
        let cause =
            cause.strip_suffix(&format!(" at line {line} column {column}")).unwrap_or(&cause);
        Error(format!(
            "at line {line} column {column}: {}",
            excerpt(cause).replace(char::is_control, " ")
        ))
    })?;
    let entry = |(index, Object(written)): (usize, Object<Written>)| match (
        written.claim,
        written.claim_template,
    ) {
        (Some(name), None) => Ok(Entry::Claim(name)),
        (None, Some(Object(Template { class_name, count }))) => {
            let count = count.unwrap_or_else(|| 1.into());
            let units = count.as_u64().and_then(|units| u32::try_from(units).ok());
            Ok(Entry::Template {
                class_name,
                count: units.ok_or_else(|| Error::at(index, bad_count(count)))?,
            })
        }
        (Some(_), Some(_)) => {
            Err(Error::at(index, "it has both claim and claimTemplate; give each its own entry"))
        }
        (None, None) => Err(Error::at(index, "it has neither claim nor claimTemplate")),
    };
    written.into_iter().enumerate().map(entry).collect()
}

/// A struct that must be written as a JSON object: serde would also take an array of its fields.
struct Object<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields))
            }
        }

        deserializer.deserialize_map(Fields(PhantomData)).map(Object)
    }
}

impl fmt::Display for Claims {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |entry: &Entry| match entry {
            Entry::Claim(name) => json!({ "claim": name }),
            Entry::Template { class_name, count } => {
                json!({ "claimTemplate": { "className": class_name, "count": count } })
            }
        };
        self.0.iter().map(entry).collect::<serde_json::Value>().fmt(formatter)
    }
}

impl Error {
    fn at(index: usize, fault: impl fmt::Display) -> Self {
        Self(format!("in entry {}: {fault}", index + 1))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the annotation {CLAIMS_ANNOTATION} is not valid: {}. {EXAMPLE}", self.0)
    }
}

impl std::error::Error for Error {}
