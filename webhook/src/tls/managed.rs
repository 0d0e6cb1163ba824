//! Certificates that need no set-up: kept in a Secret that the replicas share, and published as `caBundle`.
//!
//! Every replica does the same and none leads. All writes are conditional, so the loser of a race reads again.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use gpuclaim_service::retry::{Backoff, CallError, within};
use gpuclaim_service::{Check, Lenient};
use jiff::Timestamp;
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{
    Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
};
use kube::{Client, ResourceExt};
use serde_json::Value;

use super::keyring::{Keyring, Recollection, Terms};
use super::{Certificates, TlsError};

const CALL_DEADLINE: Duration = Duration::from_secs(10);
/// A hook that Helm has just added has no `caBundle` for up to this long.
const LONGEST_POLL: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const MANAGER: &str = "gpuclaim-webhook";
const CONFIGURATION_KINDS: [&str; 2] =
    ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];

#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error("cannot {action}: {cause}")]
    Call { action: String, cause: CallError },
    #[error(
        "the Secret {0} lacks the label {MANAGED_BY}={MANAGER}, so it is left alone: delete it, or \
         use it with tls.mode=secret"
    )]
    Foreign(String),
    #[error("cannot issue a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error(transparent)]
    Install(#[from] TlsError),
}

pub(super) struct Managed {
    pub client: Client,
    pub namespace: String,
    pub secret: String,
    /// The name of both webhook configurations.
    pub configuration: String,
    pub terms: Terms,
    pub overlap: Duration,
    pub certificates: Certificates,
}

/// A keyring that was found published at every look from `since` to `until`.
struct Published {
    keyring: Keyring,
    since: Instant,
    until: Instant,
}

impl Managed {
    /// Runs for ever. Once ready it stays so, since what is served outlasts trouble with the API server.
    pub(super) async fn run(self, check: Check) {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        let (mut published, mut last_problem) = (None, None);
        loop {
            let pause = match self.sync(published.as_ref()).await {
                Ok(now) => {
                    (published, last_problem) = (Some(now), None);
                    check.ready();
                    backoff.reset();
                    LONGEST_POLL.min(self.overlap / 4)
                }
                // Another replica was faster.
                Err(SyncError::Call { cause, .. }) if cause.code() == Some(409) => {
                    backoff.pause(None)
                }
                Err(error) => {
                    let cause = error.to_string();
                    if published.is_none() {
                        check.not_ready(&cause);
                    }
                    if last_problem.as_ref() != Some(&cause) {
                        tracing::warn!(cause, "cannot keep the certificate current; trying again");
                    }
                    last_problem = Some(cause);
                    backoff.pause(match error {
                        SyncError::Call { cause, .. } => cause.retry_after(),
                        _ => None,
                    })
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn sync(&self, last: Option<&Published>) -> Result<Published, SyncError> {
        // Read before the Secret: if a newer bundle is published meanwhile, our older one then conflicts.
        let mut configurations = Vec::new();
        for kind in CONFIGURATION_KINDS {
            let action = format!("read the {kind} {}", self.configuration);
            configurations
                .push((kind, call(action, self.api(kind).get(&self.configuration)).await?));
        }
        let keyring = self.advance(last).await?;
        let mut was_published = true;
        for (kind, configuration) in configurations {
            was_published &= !self.publish(kind, &configuration, &keyring.bundle()).await?;
        }
        if last.is_none_or(|last| last.keyring.current != keyring.current) {
            let current = &keyring.current;
            self.certificates.install(current.certificate.as_bytes(), current.key.as_bytes())?;
        }
        let until = Instant::now();
        let unbroken = last.filter(|last| was_published && last.keyring == keyring);
        Ok(Published { since: unbroken.map_or(until, |last| last.since), until, keyring })
    }

    /// Reads the Secret, and takes the next step of a renewal if one is due.
    async fn advance(&self, last: Option<&Published>) -> Result<Keyring, SyncError> {
        let secrets = Api::<Lenient<Secret>>::namespaced(self.client.clone(), &self.namespace);
        let name = format!("{}/{}", self.namespace, self.secret);
        let stored = call(format!("read the Secret {name}"), secrets.get_opt(&self.secret)).await?;
        let exists = stored.is_some();
        let mut secret = stored.map_or_else(|| self.new_secret(), |stored| stored.0);
        if secret.labels().get(MANAGED_BY).is_none_or(|manager| manager != MANAGER) {
            return Err(SyncError::Foreign(name));
        }
        let data = secret.data.take().unwrap_or_default();
        // A replica that was cut off may have missed a whole renewal, and must not bring the old key back.
        let known =
            last.filter(|last| last.until.elapsed() < self.overlap).map(|last| Recollection {
                keyring: &last.keyring,
                is_settled: last.until - last.since >= self.overlap,
            });
        let keyring = Keyring::plan(&data, known, &self.terms, Timestamp::now())?;
        if *secret.data.insert(keyring.data()) != data {
            let params = PostParams { field_manager: Some(MANAGER.into()), dry_run: false };
            let action = format!("write the Secret {name}");
            if exists {
                call(action, secrets.replace(&self.secret, &params, &Lenient(secret))).await?;
            } else {
                call(action, secrets.create(&params, &Lenient(secret))).await?;
            }
            let keys = Vec::from_iter(keyring.data().into_keys()).join(",");
            tracing::info!(secret = name, keys, "stored certificates");
        }
        Ok(keyring)
    }

    /// Gives every hook this bundle, and says whether any lacked it.
    async fn publish(
        &self,
        kind: &str,
        configuration: &DynamicObject,
        bundle: &str,
    ) -> Result<bool, SyncError> {
        let set = |path: &[&str], value: Value| {
            PatchOperation::Add(AddOperation {
                path: PointerBuf::from_tokens(path.iter().copied()),
                value,
            })
        };
        let bundle = Value::from(BASE64_STANDARD.encode(bundle));
        let hooks = configuration.data["webhooks"].as_array().into_iter().flatten().enumerate();
        let mut operations: Vec<_> = hooks
            .filter(|(_, hook)| hook["clientConfig"]["caBundle"] != bundle)
            .map(|(index, _)| {
                set(&["webhooks", &index.to_string(), "clientConfig", "caBundle"], bundle.clone())
            })
            .collect();
        if operations.is_empty() {
            return Ok(false);
        }
        operations
            .push(set(&["metadata", "resourceVersion"], configuration.resource_version().into()));
        // A manager of our own, and no field but this: Helm, Flux and Argo CD have nothing to set back.
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let (api, patch) = (self.api(kind), Patch::<()>::Json(json_patch::Patch(operations)));
        let action = format!("write caBundle in the {kind} {}", self.configuration);
        call(action, api.patch(&self.configuration, &params, &patch)).await?;
        tracing::info!(kind, name = self.configuration, "wrote caBundle");
        Ok(true)
    }

    fn new_secret(&self) -> Secret {
        let mut secret = Secret { type_: Some("kubernetes.io/tls".into()), ..Secret::default() };
        secret.metadata.name = Some(self.secret.clone());
        secret.labels_mut().insert(MANAGED_BY.into(), MANAGER.into());
        secret
    }

    fn api(&self, kind: &str) -> Api<Lenient<DynamicObject>> {
        let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind);
        Api::all_with(self.client.clone(), &ApiResource::from_gvk(&kind))
    }
}

async fn call<T>(
    action: String,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, SyncError> {
    within(CALL_DEADLINE, call).await.map_err(|cause| SyncError::Call { action, cause })
}
