//! The connection to the API server. Every call has a deadline, and its warnings are shown.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use gpuclaim_model::objects::Kind;
use gpuclaim_service::feed;
use gpuclaim_service::retry::root_cause;
use http::{Method, header};
use jiff::{SignedDuration, Timestamp};
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::flags::{DryRun, object_name, time_limit};
use crate::output;

const PAGE: u32 = 500;
const MOST_ATTEMPTS: u32 = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The kubeconfig [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace [default: that of the context]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = object_name)]
    namespace: Option<String>,
    /// Act as this user
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// Act as a member of this group; may be repeated
    #[arg(long = "as-group", global = true, value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
    /// How long one call may take
    #[arg(long, global = true, value_name = "TIME", default_value = "1m", value_parser = time_limit)]
    request_timeout: Duration,
}

impl Connection {
    fn flags(&self) -> String {
        let path = self
            .kubeconfig
            .as_ref()
            .map(|it| std::path::absolute(it).unwrap_or(it.clone()).display().to_string());
        let single = [("kubeconfig", &path), ("context", &self.context), ("as", &self.user)];
        let single = single.into_iter().filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
        let all = single.chain(self.groups.iter().map(|group| ("as-group", group)));
        all.map(|(flag, value)| format!(" --{flag}={}", crate::text::quoted(value))).collect()
    }
}

/// Why a call gave no result. The code is 0 if the server did not answer.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: u16,
    pub message: String,
}

impl Failure {
    pub fn is_forbidden(&self) -> bool {
        self.code == 403
    }

    pub fn is_missing(&self) -> bool {
        self.code == 404
    }
}

/// One change to one object.
pub enum Write<'a> {
    Create(&'a Value),
    MergePatch(&'a Value),
    JsonPatch(&'a Value),
    /// With these preconditions.
    Delete(&'a Value),
}

pub struct Cluster {
    pub client: kube::Client,
    pub namespace: String,
    pub server: String,
    /// Those that take another command to the same cluster as the same user, each after a space.
    pub flags: String,
    pub deadline: Duration,
    /// How far the server's clock is ahead of ours.
    skew: Cell<SignedDuration>,
}

pub fn object_path(kind: Kind, namespace: &str, name: &str) -> String {
    format!("{}/{name}", feed::path(kind, namespace))
}

/// Repeats a read and its conditional write, since controllers write to the same objects.
pub async fn again_on_conflict(attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    for _ in 1..MOST_ATTEMPTS {
        match attempt().await {
            Err(error) if error.downcast_ref::<Failure>().is_some_and(|it| it.code == 409) => {}
            outcome => return outcome,
        }
    }
    attempt().await
}

impl Cluster {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let mut config = configuration(connection).await?;
        if connection.user.is_some() {
            config.auth_info.impersonate.clone_from(&connection.user);
            config.auth_info.impersonate_groups = Some(connection.groups.clone());
        }
        let namespace = connection.namespace.as_ref().unwrap_or(&config.default_namespace);
        let namespace = object_name(if namespace.is_empty() { "default" } else { namespace })
            .map_err(|_| anyhow!("the context's namespace {namespace:?} is no name. Pass -n"))?;
        let server = config.cluster_url.to_string();
        let client = config.try_into().map_err(|error| {
            anyhow!("cannot use the kubeconfig's credentials: {}", root_cause(&error))
        })?;
        let deadline = connection.request_timeout;
        Ok(Self {
            client,
            namespace,
            server,
            flags: connection.flags(),
            deadline,
            skew: Cell::default(),
        })
    }

    /// By the server's clock, which dates the objects.
    pub fn now(&self) -> Timestamp {
        Timestamp::now().saturating_add(self.skew.get()).unwrap_or_else(|_| Timestamp::now())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Failure> {
        match self.call(Method::GET, path, "application/json", &Value::Null).await {
            Err(failure) if failure.is_missing() => Ok(None),
            answer => answer.map(|(object, _)| Some(object)),
        }
    }

    /// In all namespaces if `namespace` is empty. Each page is dropped once `read` has seen it.
    pub async fn list<T>(
        &self,
        kind: Kind,
        namespace: &str,
        read: impl Fn(&str) -> serde_json::Result<T>,
    ) -> Result<Vec<T>, Failure> {
        let (path, endpoint) = (feed::path(kind, namespace), kind.endpoint());
        self.list_at(&path, endpoint.kind, kind.label_selector(), read).await?.ok_or_else(|| {
            let project = if kind.is_optional() { endpoint.group } else { "gpuclaim" };
            let message =
                format!("the cluster has no {}. Is {project} installed?", endpoint.plural);
            Failure { code: 404, message }
        })
    }

    /// The same for any collection. `None` if it is not served.
    pub async fn list_at<T>(
        &self,
        collection: &str,
        kind: &str,
        label_selector: Option<&str>,
        read: impl Fn(&str) -> serde_json::Result<T>,
    ) -> Result<Option<Vec<T>>, Failure> {
        let label_selector = label_selector.map(String::from);
        let params = ListParams { label_selector, limit: Some(PAGE), ..ListParams::default() };
        self.list_with(collection, kind, params, read).await
    }

    pub async fn list_with<T>(
        &self,
        collection: &str,
        kind: &str,
        mut params: ListParams,
        read: impl Fn(&str) -> serde_json::Result<T>,
    ) -> Result<Option<Vec<T>>, Failure> {
        #[derive(Deserialize)]
        struct Page {
            metadata: kube::core::ListMeta,
            items: Option<Vec<Box<RawValue>>>,
        }

        let mut objects = Vec::new();
        loop {
            let request = kube::core::Request::new(collection).list(&params);
            let path = request.map_err(|error| self.unanswered(&error))?.uri().to_string();
            let Some(page) = self.get::<Page>(&path).await? else { return Ok(None) };
            for item in page.items.iter().flatten() {
                match read(item.get()) {
                    Ok(object) => objects.push(object),
                    Err(error) => output::aside(format!(
                        "Warning: a {kind} is left out, since it cannot be read: {error}"
                    )),
                }
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(Some(objects));
            }
        }
    }

    /// Returns the server's object, or null if nothing was sent.
    pub async fn write(
        &self,
        path: &str,
        write: Write<'_>,
        dry_run: DryRun,
    ) -> Result<Value, Failure> {
        let (object, warnings) = self.write_quietly(path, write, dry_run).await?;
        warnings.iter().for_each(|warning| output::aside(format!("Warning: {warning}")));
        Ok(object)
    }

    /// Returns the warnings too, instead of showing them.
    pub async fn write_quietly(
        &self,
        path: &str,
        write: Write<'_>,
        dry_run: DryRun,
    ) -> Result<(Value, Vec<String>), Failure> {
        let query = match dry_run {
            DryRun::Client => return Ok(Default::default()),
            DryRun::Server => "?fieldManager=kubectl-gpu&dryRun=All",
            DryRun::None => "?fieldManager=kubectl-gpu",
        };
        let (method, content_type, body) = match write {
            Write::Create(object) => (Method::POST, "application/json", object.clone()),
            Write::MergePatch(it) => (Method::PATCH, "application/merge-patch+json", it.clone()),
            Write::JsonPatch(it) => (Method::PATCH, "application/json-patch+json", it.clone()),
            // A deletion with a body takes all its options from there, and none from the query.
            Write::Delete(preconditions) => {
                let dry_run = Vec::from_iter((dry_run == DryRun::Server).then_some("All"));
                let options =
                    serde_json::json!({"preconditions": preconditions, "dryRun": dry_run});
                (Method::DELETE, "application/json", options)
            }
        };
        self.call(method, &format!("{path}{query}"), content_type, &body).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<(T, Vec<String>), Failure> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header(header::CONTENT_TYPE, content_type).body(body.into());
        let request = request.map_err(|error| self.unanswered(&error))?;
        let exchange = async {
            let (head, body) = self.client.send(request).await?.into_parts();
            self.set_clock(&head.headers);
            Ok::<_, kube::Error>((head, body.collect_bytes().await?))
        };
        let timed = tokio::time::timeout(self.deadline, exchange).await;
        let timed = timed.map_err(|error| self.unanswered(&error))?;
        let (head, bytes) = timed.map_err(|error| self.unanswered(&error))?;
        if !head.status.is_success() {
            let status: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let message = match (head.status.as_u16(), status["message"].as_str()) {
                (401, _) => {
                    format!("{} does not accept your credentials. Log in again", self.server)
                }
                (_, Some(message)) => message.into(),
                _ => format!("{} answers {}", self.server, head.status),
            };
            return Err(Failure { code: head.status.as_u16(), message });
        }
        let warnings = head.headers.get_all(header::WARNING).iter().map(|warning| {
            let text = String::from_utf8_lossy(warning.as_bytes());
            let quoted = text.splitn(3, ' ').last().unwrap_or_default();
            serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned())
        });
        let object = serde_json::from_slice(&bytes).map_err(|error| self.unanswered(&error))?;
        Ok((object, warnings.collect()))
    }

    fn set_clock(&self, headers: &http::HeaderMap) {
        let date = headers.get(header::DATE).and_then(|date| date.to_str().ok());
        if let Some(Ok(date)) = date.map(jiff::fmt::rfc2822::parse) {
            self.skew.set(date.timestamp().duration_since(Timestamp::now()));
        }
    }

    fn unanswered(&self, error: &(dyn std::error::Error + 'static)) -> Failure {
        let message =
            format!("no answer from the API server at {}: {}", self.server, root_cause(error));
        Failure { code: 0, message }
    }
}

async fn configuration(connection: &Connection) -> Result<kube::Config> {
    let file = match &connection.kubeconfig {
        Some(path) => Kubeconfig::read_from(path),
        None => Kubeconfig::read(),
    };
    let file = match (file, kube::Config::incluster()) {
        (Ok(file), _) => file,
        (Err(_), Ok(own)) if connection.kubeconfig.is_none() && connection.context.is_none() => {
            return Ok(own);
        }
        (Err(error), _) => {
            return Err(anyhow!(
                "cannot read the kubeconfig, which --kubeconfig or KUBECONFIG names: {error}"
            ));
        }
    };
    let known = || file.contexts.iter().map(|context| context.name.as_str());
    if let Some(name) = connection.context.as_ref().filter(|it| known().all(|name| name != *it)) {
        return Err(anyhow!(crate::text::not_found("context", name, known())));
    }
    let options = KubeConfigOptions { context: connection.context.clone(), ..Default::default() };
    kube::Config::from_custom_kubeconfig(file, &options).await.context("cannot use the kubeconfig")
}
