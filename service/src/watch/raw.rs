//! An object of any kind as unparsed JSON, with the little metadata that the watcher needs.

use std::borrow::Cow;

use kube::core::{DynamicResourceScope, ObjectMeta};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Identity, Source};

#[derive(Clone, Debug)]
pub(super) struct Raw {
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

impl Raw {
    pub(super) fn json(&self) -> &str {
        self.json.get()
    }

    pub(super) fn identity(&self) -> Identity {
        Identity {
            namespace: self.metadata.namespace.clone(),
            name: self.metadata.name.clone().unwrap_or_default(),
        }
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            name: Option<String>,
            namespace: Option<String>,
            resource_version: Option<String>,
        }

        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Object { metadata: Metadata { name, namespace, resource_version } } =
            serde_json::from_str(json.get()).map_err(D::Error::custom)?;
        Ok(Self {
            metadata: ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() },
            json,
        })
    }
}

impl kube::Resource for Raw {
    type DynamicType = Source;
    type Scope = DynamicResourceScope;

    /// Only URLs are built from this type, and those need no kind.
    fn kind(source: &Source) -> Cow<'_, str> {
        source.plural.into()
    }

    fn group(source: &Source) -> Cow<'_, str> {
        source.group.into()
    }

    fn version(source: &Source) -> Cow<'_, str> {
        source.version.into()
    }

    fn plural(source: &Source) -> Cow<'_, str> {
        source.plural.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
