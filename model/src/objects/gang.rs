//! The marks by which a pod says that it is one of several that must all have GPUs.

use gpuclaim_api::names::MAX_MEMBERS;

use super::meta::WireMeta;
use super::{Name, Owner, digest};

const KUEUE_GROUP: &str = "kueue.x-k8s.io/pod-group-name";
const LEADER_WORKER_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-key";
const LEADER_WORKER_NAME: &str = "leaderworkerset.sigs.k8s.io/name";
/// Leaves room for a digest in the 63 characters of a claim set's name.
const MOST_TITLE_BYTES: usize = 52;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gang {
    /// The name of the GPUClaimSet that is made for it.
    pub set: Name,
    pub size: usize,
    /// The pods' owner, if our own annotation makes the gang. `None` for a group of Kueue or LeaderWorkerSet.
    pub owner: Option<Owner>,
    /// A node label under each value of which only one of its pods can run.
    pub apart_by: Option<Name>,
    pub has_succeeded: bool,
}

/// `None` unless it is a number of members that a claim set can have.
pub(crate) fn gang_size(text: &str) -> Option<usize> {
    text.trim().parse().ok().filter(|size| (1..=MAX_MEMBERS as usize).contains(size))
}

impl Gang {
    pub(super) fn read(metadata: &WireMeta) -> Option<Self> {
        let (annotations, labels) = (&metadata.annotations, &metadata.labels);
        let new = |title: &str, id: String, size, owner| Self {
            set: set_name(title, &id),
            size,
            owner,
            apart_by: None,
            has_succeeded: false,
        };
        if let Some(size) = &annotations.gang_size {
            let owner = metadata.controller()?;
            return Some(new(
                &owner.name,
                owner.uid.to_string(),
                gang_size(size)?,
                Some(owner.clone()),
            ));
        }
        // A group of one has nobody to wait for.
        let size = |text: &Option<Name>| gang_size(text.as_ref()?).filter(|size| *size > 1);
        let of_kueue = || {
            let group = labels.get(KUEUE_GROUP).or(annotations.kueue_group.as_ref())?;
            Some(new(group, format!("kueue/{group}"), size(&annotations.kueue_size)?, None))
        };
        let of_leader = || {
            let (group, size) =
                (labels.get(LEADER_WORKER_GROUP)?, size(&annotations.leader_worker_size)?);
            Some(new(
                labels.get(LEADER_WORKER_NAME).map_or("", |it| it),
                format!("lws/{group}"),
                size,
                None,
            ))
        };
        of_kueue().or_else(of_leader)
    }
}

/// The title is there for people, and may be any text.
fn set_name(title: &str, id: &str) -> Name {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    let title: String = title.chars().take(MOST_TITLE_BYTES).map(plain).collect();
    let title = Some(title.trim_matches('-')).filter(|it| !it.is_empty()).unwrap_or("gang");
    Name::shared(&format!("{title}-{}", digest(id)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_title_gives_a_name_that_a_claim_set_may_have(title in ".{0,80}") {
            let name = set_name(&title, "id");
            prop_assert!(name.len() <= 63);
            prop_assert!(name.parse::<gpuclaim_api::annotation::Claims>().is_ok(), "{name}");
        }
    }
}
