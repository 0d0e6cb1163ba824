//! Puts one service of a local cluster behind the faulty proxy, for the length of a scenario.

use std::fs;

use anyhow::Result;
use serde_json::Value;

use super::Local;
use crate::chaos::proxy::Proxy;

impl Local {
    /// Restarts `service` behind a proxy that has no faults yet, and runs `body`. It leaves the service
    /// stopped, and the harness starts it again without the proxy.
    pub async fn behind_proxy(
        &self,
        service: &str,
        body: impl AsyncFnOnce(&Proxy) -> Result<()>,
    ) -> Result<()> {
        let proxy = Proxy::start(&self.path("kubeconfig"), 0).await?;
        let file = self.path(&format!("{service}.kubeconfig"));
        let direct = fs::read_to_string(&file)?;
        let mut proxied: Value = serde_json::from_str(&direct)?;
        proxied["clusters"][0]["cluster"]["server"] = proxy.url().into();

        self.stop(service).await?;
        fs::write(&file, proxied.to_string())?;
        let outcome = async {
            self.start(service).await?;
            body(&proxy).await
        }
        .await;
        fs::write(&file, direct)?;
        self.stop(service).await?;
        outcome
    }
}
