//! GPUUsage records of the past, which no test can wait for.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Build, World};
use crate::kinds::{NAMESPACE, USAGE};
use crate::object::{Object, blank};

impl World {
    /// Stores one for this namespace, in the month of `as_of`. Only a controller that starts later reads it.
    pub async fn store_usage(&self, as_of: Timestamp, lines: &[String]) -> Result<Value> {
        let (namespace, month) = (&self.namespace, as_of.strftime("%Y-%m").to_string());
        let uid = self.get(&NAMESPACE.key("", namespace)).await?.uid().to_owned();
        let key = USAGE.key("", &format!("{namespace}.{uid:.8}.{month}"));
        let open = lines.iter().any(|line| line.contains(" now=")).then_some("true");
        let labels = json!({"gpu.cozystack.io/month": month, "gpu.cozystack.io/namespace": namespace, "gpu.cozystack.io/open": open});
        let spec = json!({"namespace": namespace, "namespaceUid": uid, "month": month, "asOf": format!("{as_of:.0}"), "lines": lines});
        self.create(blank(&key).labelled(labels).spec(spec)).await
    }
}
