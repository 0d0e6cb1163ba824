//! What each claim's last user needed of a node, taken from the pods and not from the claim's `lastUse`.

use std::collections::BTreeMap;

use super::facts::{Labels, Site, State};

/// By a claim's UID: the selector of the last pod that ran on it, and those of later pods that it was
/// attached to but that never ran. Any of them may count as its last use.
#[derive(Default)]
pub struct LastUses(BTreeMap<String, Vec<Labels>>);

impl LastUses {
    pub fn follow(&mut self, state: &State) {
        for (uid, claim) in &state.claims {
            for pod in state.pods.values().filter(|pod| pod.consumer == claim.consumer) {
                if !pod.node.is_empty() {
                    self.0.insert(uid.clone(), vec![pod.selector.clone()]);
                } else if let Some(uses) = self.0.get_mut(uid)
                    && !uses.contains(&pod.selector)
                {
                    uses.push(pod.selector.clone());
                }
            }
        }
    }

    /// For a claim that has changed unseen, and so may have had another user.
    pub fn forget(&mut self, claim: &str) {
        self.0.remove(claim);
    }

    /// Whether the claim's last user could run on the node. `None` if no pod has run on the claim.
    pub fn suits(&self, site: &Site, claim: &str, node: &str) -> Option<bool> {
        Some(self.0.get(claim)?.iter().any(|selector| site.suits(node, selector)))
    }
}
