//! A reconciler's calls to the API server: each has a deadline, and none writes outside the leader's term.

use std::time::Duration;

use gpuclaim_service::retry::{CallError, within};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::core::{ListMeta, ObjectMeta};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::Instant;

use crate::leader::Term;

pub(super) const NAME: &str = "gpuclaim-controller";
const PAGE: u32 = 100;
const READ_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("this replica no longer leads")]
    Deposed,
    #[error("cannot {action}: {error}")]
    Call { action: &'static str, error: CallError },
}

impl Failure {
    /// Whether it only shows that somebody else was quicker.
    pub(crate) fn is_routine(&self) -> bool {
        match self {
            Self::Deposed => true,
            Self::Call { error, .. } => matches!(error.code(), Some(404 | 409)),
        }
    }

    /// Whether the same call may pass later.
    pub(crate) fn is_passing(&self) -> bool {
        match self {
            Self::Deposed => false,
            Self::Call { error, .. } => error.code().is_none_or(|code| code == 429 || code >= 500),
        }
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        if let Self::Call { error, .. } = self { error.retry_after() } else { None }
    }
}

/// How much of each object a list has.
#[derive(Clone, Copy)]
pub enum Detail {
    Whole,
    Metadata,
}

#[derive(Clone)]
pub struct Calls {
    pub client: kube::Client,
    pub term: Term,
}

impl Calls {
    pub async fn read<T>(
        &self,
        action: &'static str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        within(READ_DEADLINE, call).await.map_err(|error| Failure::Call { action, error })
    }

    /// Reads one object. `None` only if the server says that this very object is gone: a bare 404 may be
    /// about its kind.
    pub async fn look_up<T>(
        &self,
        action: &'static str,
        get: impl Future<Output = kube::Result<T>>,
    ) -> Result<Option<T>, Failure> {
        let names_object = |status: &kube::core::Status| {
            status.details.as_ref().is_some_and(|it| !it.name.is_empty())
        };
        let call = async {
            match get.await {
                Err(kube::Error::Api(status)) if status.code == 404 && names_object(&status) => {
                    Ok(None)
                }
                other => other.map(Some),
            }
        };
        self.read(action, call).await
    }

    /// In pages, unless it comes from the API server's cache. An object that cannot be read is logged and left out.
    pub async fn list<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        mut params: ListParams,
        detail: Detail,
    ) -> Result<Vec<T>, Failure> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
            items: Option<Vec<Box<RawValue>>>,
        }

        let (collection, mut all) = (kube::core::Request::new(path), Vec::new());
        params.limit = params.resource_version.is_none().then_some(PAGE);
        loop {
            let request = match detail {
                Detail::Whole => collection.list(&params),
                Detail::Metadata => collection.list_metadata(&params),
            };
            let call = async {
                self.client.request::<Page>(request.map_err(kube::Error::BuildRequest)?).await
            };
            let page = self.read(action, call).await?;
            for item in page.items.iter().flatten() {
                match serde_json::from_str(item.get()) {
                    Ok(object) => all.push(object),
                    Err(error) => {
                        tracing::warn!(path, %error, "skipping an object that cannot be read")
                    }
                }
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    pub async fn write<T>(
        &self,
        action: &'static str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        let left = self.term.turn_to_write().await.ok_or(Failure::Deposed)? - Instant::now();
        within(left, call).await.map_err(|error| Failure::Call { action, error })
    }

    pub fn post_params() -> PostParams {
        PostParams { field_manager: Some(NAME.into()), ..PostParams::default() }
    }

    /// Deletes an object only if it is still as it was seen.
    pub fn if_unchanged(seen: &ObjectMeta) -> DeleteParams {
        let preconditions = Preconditions {
            uid: seen.uid.clone(),
            resource_version: seen.resource_version.clone(),
        };
        DeleteParams::default().preconditions(preconditions)
    }
}
