//! Certificates that need no set-up: kept in a Secret that the replicas share, and published as `caBundle`.
//!
//! Every replica does the same and none leads. All writes are conditional, so the loser of a race reads again.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use gpuclaim_service::retry::Backoff;
use gpuclaim_service::{Check, Lenient};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, PostParams};
use kube::{Client, ResourceExt};
use serde_json::Value;

use super::keyring::{Keyring, Recollection, Terms};
use super::{Certificates, TlsError};
use crate::configurations::{Configuration, FailedCall, HookChange, MANAGER, call};

/// A hook that Helm has just added has no `caBundle` for up to this long.
const LONGEST_POLL: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

#[derive(Debug, thiserror::Error)]
enum SyncError {
    #[error(transparent)]
    Call(#[from] FailedCall),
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
                Err(SyncError::Call(failure)) if failure.cause.code() == Some(409) => {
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
                        SyncError::Call(failure) => failure.cause.retry_after(),
                        _ => None,
                    })
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn sync(&self, last: Option<&Published>) -> Result<Published, SyncError> {
        // Read before the Secret: if a newer bundle is published meanwhile, our older one then conflicts.
        let configurations = Configuration::read_both(&self.client, &self.configuration).await?;
        let keyring = self.advance(last).await?;
        let mut was_published = true;
        for configuration in configurations {
            was_published &= !publish(&configuration, &keyring.bundle()).await?;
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

    fn new_secret(&self) -> Secret {
        let mut secret = Secret { type_: Some("kubernetes.io/tls".into()), ..Secret::default() };
        secret.metadata.name = Some(self.secret.clone());
        secret.labels_mut().insert(MANAGED_BY.into(), MANAGER.into());
        secret
    }
}

/// Gives every hook this bundle, and says whether any lacked it.
async fn publish(configuration: &Configuration, bundle: &str) -> Result<bool, FailedCall> {
    let bundle = Value::from(BASE64_STANDARD.encode(bundle));
    let changes: Vec<_> = (configuration.hooks().iter().enumerate())
        .filter(|(_, hook)| hook["clientConfig"]["caBundle"] != bundle)
        .map(|(hook, _)| HookChange {
            hook,
            field: &["clientConfig", "caBundle"],
            value: bundle.clone(),
        })
        .collect();
    if changes.is_empty() {
        return Ok(false);
    }
    configuration.write("caBundle", changes).await?;
    Ok(true)
}
