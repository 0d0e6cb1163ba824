//! The limit of promises 2 and 3 for a pod that cannot finish terminating, on a node that has failed.

use std::collections::BTreeSet;

use super::facts::{Claim, Pod, State};

/// The pods whose claims have rightly left them, so that their replacements can start.
#[derive(Default)]
pub struct Abandoned(BTreeSet<String>);

impl Abandoned {
    pub fn see(&mut self, old: &Claim, new: &Claim, state: &State, downed: &BTreeSet<String>) {
        let has_left = old.phase == "Lost" && new.consumer != old.consumer;
        let is_stuck = |pod: &Pod| pod.is_deleting && pod.is_replaced && downed.contains(&pod.node);
        if has_left && state.pods.get(&old.consumer).is_some_and(is_stuck) {
            self.0.insert(old.consumer.clone());
        }
    }

    pub fn contains(&self, pod: &Pod) -> bool {
        self.0.contains(&pod.consumer)
    }
}
