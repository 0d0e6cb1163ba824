//! The ConfigMap in which a namespace has a copy of its records, since tenants cannot read those. Each is under its
//! month, as compressed JSON. No bill relies on it.

use std::collections::BTreeMap;
use std::io::{self, Read};

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use gpuclaim_api::GPUUsageSpec;
use k8s_openapi::ByteString;

pub const NAME: &str = "gpuclaim-usage";
/// On it: a JSON object with the `resourceVersion` of each month's record, also of those that it has no room for.
pub const VERSIONS_ANNOTATION: &str = "gpu.cozystack.io/usage-versions";
/// Half of what a ConfigMap holds.
const MOST_BYTES: usize = 512 << 10;
/// No record is this long, and a tenant can put anything in its place.
const MOST_UNPACKED_BYTES: u64 = 2 << 20;

/// By month.
pub type Versions = BTreeMap<String, String>;

pub fn versions(annotations: Option<&BTreeMap<String, String>>) -> Versions {
    let text = annotations.and_then(|all| all.get(VERSIONS_ANNOTATION));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

pub fn pack(record: &GPUUsageSpec) -> io::Result<ByteString> {
    let mut bytes = Vec::new();
    GzEncoder::new(&*serde_json::to_vec(record)?, Compression::default())
        .read_to_end(&mut bytes)?;
    Ok(ByteString(bytes))
}

pub fn unpack(bytes: &ByteString) -> io::Result<GPUUsageSpec> {
    let mut json = Vec::new();
    GzDecoder::new(&*bytes.0).take(MOST_UNPACKED_BYTES).read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

/// Drops the oldest months until the rest fit.
pub fn trim(months: &mut BTreeMap<String, ByteString>) {
    while months.values().map(|bytes| bytes.0.len()).sum::<usize>() > MOST_BYTES {
        months.pop_first();
    }
}
