//! Tells when claims are bound or pods are scheduled, at as little cost to the API server as can be.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream};
use gpuclaim_e2e::client::Client;
use gpuclaim_e2e::kinds::{CLAIM, Kind};
use gpuclaim_e2e::object::Object;
use serde::Deserialize;

pub struct Placements {
    client: kube::Client,
    uri: String,
    version: String,
    lines: BoxStream<'static, std::io::Result<String>>,
    seen: BTreeSet<String>,
    patience: Duration,
}

#[derive(Deserialize)]
struct Event {
    object: Placed,
}

#[derive(Deserialize)]
struct Placed {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
}

impl Placements {
    pub async fn start(
        client: &Client,
        kind: Kind,
        namespace: &str,
        patience: Duration,
    ) -> Result<Self> {
        let path = kind.path(namespace);
        let list = client.read(&format!("{path}?limit=1")).await?;
        let field = if kind == CLAIM { "status.nodeName" } else { "spec.nodeName" };
        let mut this = Self {
            client: client.kube(),
            uri: format!("{path}?watch=true&fieldSelector={field}!%3D"),
            version: list.text("/metadata/resourceVersion").into(),
            lines: stream::empty().boxed(),
            seen: BTreeSet::new(),
            patience,
        };
        this.open().await?;
        Ok(this)
    }

    /// When one more object was seen to have a node.
    pub async fn next(&mut self) -> Result<Instant> {
        let seen = tokio::time::timeout(self.patience, self.next_new()).await;
        seen.with_context(|| format!("only {} got a node", self.seen.len()))?
    }

    /// When the first and the last of so many were seen.
    pub async fn span(&mut self, count: usize) -> Result<(Instant, Instant)> {
        let first = self.next().await?;
        let mut last = first;
        for _ in 1..count {
            last = self.next().await?;
        }
        Ok((first, last))
    }

    async fn next_new(&mut self) -> Result<Instant> {
        loop {
            // A busy API server ends a watch that it has fallen behind on.
            let Some(line) = self.lines.try_next().await? else {
                self.open().await?;
                continue;
            };
            let at = Instant::now();
            let Event { object: Placed { metadata } } =
                serde_json::from_str(&line).with_context(|| format!("the watch says {line}"))?;
            self.version = metadata.resource_version;
            if self.seen.insert(metadata.name) {
                return Ok(at);
            }
        }
    }

    /// For an object that was placed before the watch began, and will change.
    pub fn ignore(&mut self, name: &str) {
        self.seen.insert(name.into());
    }

    async fn open(&mut self) -> Result<()> {
        let request = http::Request::get(format!("{}&resourceVersion={}", self.uri, self.version));
        self.lines = self.client.request_stream(request.body(Vec::new())?).await?.lines().boxed();
        Ok(())
    }
}
