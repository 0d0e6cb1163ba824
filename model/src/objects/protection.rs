//! A node's annotations against scale-down, and which of them are ours.

use gpuclaim_api::names::{PROTECTED_ANNOTATION, SCALE_DOWN_ANNOTATIONS};
use serde_json::{Map, Value, json};

use super::Name;
use super::meta::WireAnnotations;

/// The default is that of a node with none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Protection {
    settings: [Setting; SCALE_DOWN_ANNOTATIONS.len()],
    /// Whether it has our list of those that we set.
    pub is_marked: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Setting {
    is_present: bool,
    is_true: bool,
    is_listed: bool,
}

impl Setting {
    /// One that somebody has given another value since is theirs.
    fn is_ours(self) -> bool {
        self.is_listed && self.is_true
    }
}

impl Protection {
    pub(super) fn read(annotations: &WireAnnotations) -> Self {
        let (list, values) = (
            &annotations.protected,
            [&annotations.scale_down_disabled, &annotations.do_not_disrupt],
        );
        let setting = |index: usize| Setting {
            is_present: values[index].is_some(),
            is_true: values[index].as_deref() == Some("true"),
            is_listed: list
                .iter()
                .flat_map(|it| it.split(','))
                .any(|key| key == SCALE_DOWN_ANNOTATIONS[index]),
        };
        Self { settings: std::array::from_fn(setting), is_marked: list.is_some() }
    }

    /// Differs for any two that differ.
    pub(super) fn version(self) -> Name {
        if self == Self::default() { Name::default() } else { Name::shared(&format!("{self:?}")) }
    }

    /// The merge patch for its annotations. `None` if they are as they should be.
    pub fn change(self, is_wanted: bool) -> Option<Value> {
        let (mut patch, mut ours, mut is_list_right) = (Map::new(), Vec::new(), true);
        for (key, setting) in SCALE_DOWN_ANNOTATIONS.into_iter().zip(self.settings) {
            let will_be_ours = is_wanted && (setting.is_ours() || !setting.is_present);
            if will_be_ours != setting.is_ours() {
                patch.insert(key.into(), json!(will_be_ours.then_some("true")));
            }
            is_list_right &= will_be_ours == setting.is_listed;
            ours.extend(will_be_ours.then_some(key));
        }
        if !is_list_right || self.is_marked == ours.is_empty() {
            patch.insert(
                PROTECTED_ANNOTATION.into(),
                json!((!ours.is_empty()).then(|| ours.join(","))),
            );
        }
        (!patch.is_empty()).then(|| patch.into())
    }
}
