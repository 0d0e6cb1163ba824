//! An API client for JSON objects, in which every call has a deadline and warnings can be read.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use crate::kinds::{Key, Kind};
use crate::object::Object;

const DEADLINE: Duration = Duration::from_secs(45);
pub const JSON: &str = "application/json";
pub const MERGE_PATCH: &str = "application/merge-patch+json";
/// Merges lists such as conditions by key. Built-in kinds only.
pub const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";

/// Why a call failed: the API server's status code and message, or code 0 if there was no answer.
#[derive(Clone, Debug)]
pub struct Failure {
    pub code: u16,
    pub message: String,
}

impl Failure {
    fn unanswered(error: impl std::fmt::Display) -> Self {
        Self { code: 0, message: error.to_string() }
    }

    /// The caller's copy was out of date: the object has changed or is gone.
    pub fn is_stale(&self) -> bool {
        matches!(self.code, 404 | 409)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (HTTP {})", self.message, self.code)
    }
}

impl std::error::Error for Failure {}

pub type Answer<T = Value> = Result<T, Failure>;

#[derive(Debug)]
pub struct Reply {
    pub object: Value,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub struct Client {
    config: kube::Config,
    inner: kube::Client,
}

impl Client {
    pub async fn from_kubeconfig(path: &Path) -> anyhow::Result<Self> {
        let file = Kubeconfig::read_from(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Self::new(kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)
    }

    fn new(mut config: kube::Config) -> anyhow::Result<Self> {
        // The cluster is on this machine, whatever proxy the environment names.
        config.proxy_url = None;
        config.disable_compression = true;
        Ok(Self { inner: config.clone().try_into()?, config })
    }

    /// The same client, impersonating `user`.
    pub fn acting_as(&self, user: &str) -> anyhow::Result<Self> {
        let mut config = self.config.clone();
        config.auth_info.impersonate = Some(user.to_owned());
        Self::new(config)
    }

    /// A client of the same cluster whose only credential is `token`.
    pub fn with_token(&self, token: &str) -> anyhow::Result<Self> {
        let mut config = self.config.clone();
        config.auth_info =
            kube::config::AuthInfo { token: Some(token.into()), ..Default::default() };
        Self::new(config)
    }

    pub fn kube(&self) -> kube::Client {
        self.inner.clone()
    }

    /// Any call. A null `body` sends none, and a reply that is not JSON comes back as a string.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Answer<Reply> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request =
            http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let request = request.body(body.into()).map_err(Failure::unanswered)?;
        let exchange = async {
            let (head, body) = self.inner.send(request).await?.into_parts();
            Ok::<_, kube::Error>((head, body.collect_bytes().await?))
        };
        let timed = tokio::time::timeout(DEADLINE, exchange).await.map_err(Failure::unanswered)?;
        let (head, bytes) = timed.map_err(Failure::unanswered)?;
        let object = serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| json!(String::from_utf8_lossy(&bytes)));
        if !head.status.is_success() {
            let message =
                object["message"].as_str().map_or_else(|| object.to_string(), str::to_owned);
            return Err(Failure { code: head.status.as_u16(), message });
        }
        let warnings = head.headers.get_all("warning").iter();
        let warnings = warnings
            .map(|warning| String::from_utf8_lossy(warning.as_bytes()).into_owned())
            .collect();
        Ok(Reply { object, warnings })
    }

    pub async fn post(&self, path: &str, body: &Value) -> Answer {
        Ok(self.call(Method::POST, path, JSON, body).await?.object)
    }

    pub async fn read(&self, path: &str) -> Answer {
        Ok(self.call(Method::GET, path, JSON, &Value::Null).await?.object)
    }

    pub async fn get(&self, key: &Key) -> Answer<Option<Value>> {
        match self.read(&key.path()).await {
            Err(Failure { code: 404, .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Of all namespaces if `namespace` is empty.
    pub async fn list(&self, kind: Kind, namespace: &str) -> Answer<Vec<Value>> {
        // The items of a built-in kind come without it.
        let head = json!({"apiVersion": kind.api_version, "kind": kind.name});
        let list = self.read(&kind.path(namespace)).await?;
        Ok(list.items("/items").iter().map(|item| item.clone().with(head.clone())).collect())
    }

    pub async fn create(&self, object: &Value) -> Answer {
        self.post(&kind_of(object)?.path(object.namespace()), object).await
    }

    /// What admission makes of `object`, which is not stored.
    pub async fn dry_run(&self, object: &Value) -> Answer<Reply> {
        let path = format!("{}?dryRun=All", kind_of(object)?.path(object.namespace()));
        self.call(Method::POST, &path, JSON, object).await
    }

    /// Server-side apply: creates the object, or makes it say this.
    pub async fn apply(&self, object: &Value) -> Answer {
        let path = format!("{}?fieldManager=e2e&force=true", object.key(kind_of(object)?).path());
        Ok(self.call(Method::PATCH, &path, "application/apply-patch+yaml", object).await?.object)
    }

    pub async fn patch(&self, key: &Key, patch: Value) -> Answer {
        Ok(self.call(Method::PATCH, &key.path(), MERGE_PATCH, &patch).await?.object)
    }

    /// On pods and nodes, conditions merge by type.
    pub async fn patch_status(&self, key: &Key, patch: Value) -> Answer {
        let content_type = if key.kind.api_version == "v1" { STRATEGIC_PATCH } else { MERGE_PATCH };
        Ok(self
            .call(Method::PATCH, &format!("{}/status", key.path()), content_type, &patch)
            .await?
            .object)
    }

    /// Succeeds if the object is already gone.
    pub async fn delete(&self, key: &Key) -> Answer<()> {
        self.delete_with(key, json!({"propagationPolicy": "Background"})).await
    }

    pub async fn delete_with(&self, key: &Key, options: Value) -> Answer<()> {
        match self.call(Method::DELETE, &key.path(), JSON, &options).await {
            Ok(_) | Err(Failure { code: 404, .. }) => Ok(()),
            Err(failure) => Err(failure),
        }
    }
}

/// Makes `patch` fail with a conflict unless the object is still as `seen`.
pub fn if_unchanged(seen: &Value, patch: Value) -> Value {
    let mut patch = patch;
    patch["metadata"]["resourceVersion"] = seen.at("/metadata/resourceVersion").clone();
    patch
}

pub fn kind_of(object: &Value) -> Answer<Kind> {
    let name = object.text("/kind");
    Kind::named(name)
        .ok_or_else(|| Failure::unanswered(format!("kind {name:?} is not listed in kinds.rs")))
}
