//! The pods that stand in for the owners of idle and waiting claims.

use gpuclaim_api::names::PLACEHOLDER_LABEL;

use super::meta::WireMeta;
use super::resource_claim::claim_id;
use super::{ClaimId, Name, Pod, Resources};

/// What a pod says of itself. Anybody can say that, so the ledger believes it only in our namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placeholder {
    pub claim: ClaimId,
    /// Stands for the spec that it was made with.
    pub digest: Name,
    pub is_running: bool,
    /// What the kubelet gives as the reason why it does not run.
    pub fault: Option<Name>,
}

impl Placeholder {
    pub(super) fn read(
        metadata: &WireMeta,
        is_running: bool,
        fault: Option<Name>,
    ) -> Option<Box<Self>> {
        let claim = claim_id(metadata.annotations.held_for.as_deref()?)?;
        Some(Box::new(Self {
            claim,
            digest: metadata.labels.get(PLACEHOLDER_LABEL)?.clone(),
            is_running,
            fault,
        }))
    }
}

impl Pod {
    /// Whether it is a placeholder that waits at its gate, for another to end or for an owner to start.
    pub(crate) fn is_successor(&self) -> bool {
        self.pending.iter().flat_map(|it| &it.gates).any(|gate| gate == PLACEHOLDER_LABEL)
    }

    pub(crate) fn nominated(&self) -> Option<&Name> {
        self.pending.as_ref()?.nominated.as_ref()
    }

    /// A placeholder counts as asking for nothing, since its claim is charged for all that it does ask for.
    pub(crate) fn check_placeholder(&mut self, our_namespace: &str) {
        if self.meta.namespace() != our_namespace {
            self.placeholder = None;
        } else if self.placeholder.is_some() {
            self.requests = Resources::default();
        }
    }
}
