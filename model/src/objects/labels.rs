//! Labels, and selectors made of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::Name;
use super::pool::Pool;

/// A pool keeps a group for a while after its last use, so a huge one stays out.
const SHARED_SIZES: std::ops::Range<usize> = 8..512;

/// Labels that follow each other and have one prefix. It is never empty.
type Group = Arc<[(Name, Name)]>;

/// Sorted by key. A node has a label for each feature of its processor, so equal groups are shared.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "Option<BTreeMap<Name, Name>>")]
pub struct Labels(Box<[Group]>);

impl From<Option<BTreeMap<Name, Name>>> for Labels {
    fn from(labels: Option<BTreeMap<Name, Name>>) -> Self {
        static GROUPS: Pool<Group> = Pool::new(|group| Arc::strong_count(group) > 1);
        fn prefix((key, _): &(Name, Name)) -> Option<&str> {
            Some(key.split_once('/')?.0)
        }
        let labels: Vec<_> = labels.into_iter().flatten().collect();
        let share = |group: &[_]| {
            if SHARED_SIZES.contains(&group.len()) { GROUPS.share(group) } else { group.into() }
        };
        Self(labels.chunk_by(|a, b| prefix(a) == prefix(b)).map(share).collect())
    }
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&Name> {
        let begun = self.0.partition_point(|group| group[0].0.as_str() <= key);
        let group = self.0[..begun].last()?;
        let index = group.binary_search_by(|(known, _)| known.as_str().cmp(key)).ok()?;
        Some(&group[index].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Name, Name)> {
        self.0.iter().flat_map(|group| group.iter())
    }

    /// Whether every one of these is among `labels`.
    pub fn selects(&self, labels: &Self) -> bool {
        self.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn labels_read_as_the_map_that_they_were_made_of(
            map in prop::collection::btree_map("[ab/]{0,3}", "[xy]", 0..12),
            key in "[ab/]{0,3}",
        ) {
            let labels = Labels::deserialize(serde_json::json!(map))?;
            prop_assert_eq!(labels.get(&key).map(Name::as_str), map.get(&key).map(String::as_str));
            prop_assert!(labels.iter().map(|(key, _)| key).eq(map.keys()));
        }
    }
}
