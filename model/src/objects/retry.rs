//! KubeVirt's failure to create a VM's VMI, or a VMI's launcher.

use gpuclaim_api::names::GROUP;
use serde::Deserialize;

use super::meta::WireMeta;
use super::{Meta, Name};

/// Of a VM or VMI that is refused, or that we have woken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Retry {
    /// When the refusals began, as KubeVirt wrote it. `None` once they have ended.
    pub refused_since: Option<Name>,
    /// The value of our annotation.
    pub mark: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct KubeVirtCondition {
    #[serde(rename = "type")]
    kind: Name,
    status: Name,
    reason: Name,
    message: String,
    last_transition_time: Option<String>,
}

impl KubeVirtCondition {
    /// Whether it says that KubeVirt cannot go on.
    pub fn is_failure(&self) -> bool {
        matches!((&*self.kind, &*self.status), ("Failure", "True") | ("Synchronized", "False"))
    }
}

impl Retry {
    /// `kind` is the condition that tells of the refusal. It keeps the first error, so a workload that
    /// names claims may be refused by us whatever it says.
    pub(super) fn read(
        metadata: &WireMeta,
        conditions: &[KubeVirtCondition],
        kind: &str,
        names_claims: bool,
    ) -> Option<Box<Self>> {
        let refusal = conditions.iter().find(|it| {
            it.kind == kind
                && it.is_failure()
                && it.reason == "FailedCreate"
                && (names_claims || it.message.contains(GROUP))
        });
        let since =
            |it: &KubeVirtCondition| it.last_transition_time.as_deref().unwrap_or_default().into();
        let retry =
            Self { refused_since: refusal.map(since), mark: metadata.annotations.retry.clone() };
        (retry.refused_since.is_some() || retry.mark.is_some()).then(|| retry.into())
    }

    /// A VM or VMI is patched only while it has a [`Retry`], so its version matters only then. Its deletion must show too.
    pub(super) fn meta(retry: Option<&Self>, metadata: &WireMeta) -> Meta {
        let meta = if retry.is_some() { metadata.versioned() } else { metadata.unversioned() };
        if meta.is_deleting && retry.is_none() {
            Meta { version: Name::shared("deleting"), ..meta }
        } else {
            meta
        }
    }
}
