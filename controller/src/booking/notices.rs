//! Writes to the ConfigMaps in which tenants are told what they cannot read themselves.

use gpuclaim_api::names::EXCLUDE_FROM_BACKUP_LABEL;
use gpuclaim_model::explain::notice::{MARK, is_ours};
use gpuclaim_service::Lenient;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ObjectMeta;
use kube::{Api, ResourceExt};

use crate::reconciler::{Calls, Failure};

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Create(ConfigMap),
    Replace(ConfigMap),
    Delete(ObjectMeta),
}

pub(super) fn blank(name: &str) -> ConfigMap {
    let labels = [MARK, (EXCLUDE_FROM_BACKUP_LABEL, "true")];
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
        ..ObjectMeta::default()
    };
    ConfigMap { metadata, ..ConfigMap::default() }
}

impl Step {
    /// A tenant's own ConfigMap of the same name is left alone.
    pub fn towards(wanted: Option<ConfigMap>, seen: Option<&ConfigMap>) -> Option<Self> {
        let Some(seen) = seen else { return wanted.map(Self::Create) };
        if !is_ours(seen) || seen.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let Some(ConfigMap { metadata, data, binary_data, .. }) = wanted else {
            return Some(Self::Delete(seen.metadata.clone()));
        };
        let mut new = ConfigMap { data, binary_data, ..seen.clone() };
        metadata.annotations.into_iter().for_each(|more| new.annotations_mut().extend(more));
        match seen.immutable {
            _ if new == *seen => None,
            // It takes no update, so the next pass makes a new one.
            Some(true) => Some(Self::Delete(new.metadata)),
            _ => Some(Self::Replace(new)),
        }
    }

    /// Each write is conditional on what was seen, so a stale view cannot harm another's ConfigMap.
    pub async fn send(self, calls: &Calls, namespace: &str) -> Result<(), Failure> {
        let api = Api::<Lenient<ConfigMap>>::namespaced(calls.client.clone(), namespace);
        let post = Calls::post_params();
        match self {
            Self::Create(new) => {
                calls.write("create a ConfigMap", api.create(&post, &Lenient(new))).await.map(drop)
            }
            Self::Replace(new) => {
                let (name, new) = (new.name_any(), Lenient(new));
                calls.write("update a ConfigMap", api.replace(&name, &post, &new)).await.map(drop)
            }
            Self::Delete(seen) => {
                let (name, unchanged) =
                    (seen.name.as_deref().unwrap_or_default(), Calls::if_unchanged(&seen));
                calls.write("delete a ConfigMap", api.delete(name, &unchanged)).await.map(drop)
            }
        }
    }
}
