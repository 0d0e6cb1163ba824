//! A Workload in little memory. Nothing that an update has to write back is lost.

use gpuclaim_model::objects::Name;
use kube::ResourceExt;
use kube::core::DynamicObject;

use super::record::{PREFIX, Usage};

#[derive(Clone, Debug, PartialEq)]
pub enum Packed {
    /// A record to which nobody has added anything, as nearly all are.
    Plain {
        usage: Usage,
        uid: Option<Name>,
        version: Option<Name>,
    },
    Other(Box<DynamicObject>),
}

impl Packed {
    /// Keeps the Workloads that are, or are in the way of, a usage record.
    pub fn of(mut workload: DynamicObject) -> Option<Self> {
        if !workload.name_any().starts_with(PREFIX) {
            return None;
        }
        // The API server ignores these in an update.
        (workload.metadata.creation_timestamp, workload.metadata.generation) = (None, None);
        let (uid, version) =
            (workload.uid().map(Name::from), workload.resource_version().map(Name::from));
        let plain = Usage::billed_by(&workload).map(|usage| Self::Plain { usage, uid, version });
        let plain = plain.filter(|plain| plain.unpack().as_ref() == Some(&workload));
        Some(plain.unwrap_or_else(|| Self::Other(workload.into())))
    }

    pub fn unpack(&self) -> Option<DynamicObject> {
        match self {
            Self::Plain { usage, uid, version } => {
                let mut record = usage.record()?;
                record.metadata.uid = uid.clone().map(String::from);
                record.metadata.resource_version = version.clone().map(String::from);
                Some(record)
            }
            Self::Other(workload) => Some((**workload).clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_plain_record_is_small_and_what_others_added_is_kept() {
        let claim = json!({
            "metadata": {"name": "train", "namespace": "shop", "uid": "u1"},
            "spec": {"className": "h100"},
            "status": {"phase": "Bound", "heldCount": 2},
        });
        let mut record =
            Usage::of(serde_json::from_value(claim).unwrap()).unwrap().record().unwrap();
        record.metadata.resource_version = Some("7".into());
        let packed = Packed::of(record.clone()).unwrap();
        assert!(matches!(packed, Packed::Plain { .. }));
        assert_eq!(packed.unpack().as_ref(), Some(&record));

        record.annotations_mut().insert("invoice".into(), "7".into());
        assert_eq!(Packed::of(record.clone()).unwrap().unpack(), Some(record));
    }
}
