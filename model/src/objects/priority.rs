//! PriorityClass.

use serde::Deserialize;

use super::Meta;
use super::meta::WireMeta;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "WirePriority")]
pub struct PriorityClass {
    pub meta: Meta,
    pub value: i32,
    pub is_default: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with metadata")]
struct WirePriority {
    metadata: WireMeta,
    #[serde(default)]
    value: i32,
    #[serde(default)]
    global_default: bool,
}

impl From<WirePriority> for PriorityClass {
    fn from(WirePriority { metadata, value, global_default }: WirePriority) -> Self {
        Self { meta: metadata.unversioned(), value, is_default: global_default }
    }
}
