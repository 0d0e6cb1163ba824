//! Reads our two webhook configurations, and writes those fields of their hooks that the chart leaves out.

use std::time::Duration;

use gpuclaim_service::Lenient;
use gpuclaim_service::retry::{CallError, within};
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::Value;

/// A field manager of our own. It owns no field of the chart, so Helm, Flux and Argo CD set nothing back.
pub(crate) const MANAGER: &str = "gpuclaim-webhook";
const KINDS: [&str; 2] = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];
const CALL_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub(crate) struct FailedCall {
    action: String,
    pub cause: CallError,
}

/// One configuration, as it was read.
pub(crate) struct Configuration {
    kind: &'static str,
    api: Api<Lenient<DynamicObject>>,
    object: DynamicObject,
}

/// A new value for one field of the hook at index `hook`.
#[derive(Debug, PartialEq)]
pub(crate) struct HookChange {
    pub hook: usize,
    pub field: &'static [&'static str],
    pub value: Value,
}

impl Configuration {
    /// The mutating and the validating configuration of this name.
    pub async fn read_both(client: &Client, name: &str) -> Result<Vec<Self>, FailedCall> {
        let mut both = Vec::new();
        for kind in KINDS {
            let gvk = GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind);
            let api = Api::all_with(client.clone(), &ApiResource::from_gvk(&gvk));
            let Lenient(object) = call(format!("read the {kind} {name}"), api.get(name)).await?;
            both.push(Self { kind, api, object });
        }
        Ok(both)
    }

    pub fn hooks(&self) -> &[Value] {
        self.object.data["webhooks"].as_array().map_or(&[], Vec::as_slice)
    }

    /// Makes all changes in one write, which conflicts if the configuration has changed since it was read.
    pub async fn write(&self, what: &str, changes: Vec<HookChange>) -> Result<(), FailedCall> {
        let set = |path: &[&str], value| {
            let path = PointerBuf::from_tokens(path.iter().copied());
            PatchOperation::Add(AddOperation { path, value })
        };
        let version = self.object.resource_version();
        let mut operations = vec![set(&["metadata", "resourceVersion"], version.into())];
        for HookChange { hook, field, value } in changes {
            operations.push(set(&[&["webhooks", &hook.to_string()], field].concat(), value));
        }
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
        let (name, patch) =
            (self.object.name_any(), Patch::<()>::Json(json_patch::Patch(operations)));
        let action = format!("write {what} in the {} {name}", self.kind);
        call(action, self.api.patch(&name, &params, &patch)).await?;
        tracing::info!(kind = self.kind, name, "wrote {what}");
        Ok(())
    }
}

/// A call to the API server, with a deadline. `action` completes "cannot …".
pub(crate) async fn call<T>(
    action: String,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, FailedCall> {
    within(CALL_DEADLINE, call).await.map_err(|cause| FailedCall { action, cause })
}
