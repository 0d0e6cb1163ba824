//! The placeholders that a claim has, and the one that it should have.

use super::{Ledger, Link};
use crate::objects::{Claim, Key, Name, Pod, Resources, digest, fitted};

impl Ledger {
    /// Those for any claim of this name.
    pub(crate) fn placeholders_of(&self, claim: &Key) -> impl Iterator<Item = &Pod> + use<'_> {
        self.store.linked(Link::Holds(claim.clone()))
    }

    /// What an idle claim is charged on its node beside GPUs.
    pub(crate) fn placeholder_charge(&self, claim: &Claim, node: &Name) -> Option<Resources> {
        let is_idle_there = claim.home() == Some(node) && claim.status.attached.is_none();
        claim.placeholder_load(
            self.class(&claim.class).filter(|_| is_idle_there)?,
            claim.status.held,
        )
    }

    /// The name stands for the claim, its node and its size, so a pod with any other is out of date.
    pub(crate) fn placeholder_key(&self, claim: &Claim) -> Option<Key> {
        self.placeholder_named("placeholder-", claim)
    }

    /// Of the pod that keeps the room from the placeholder's end until the owner is bound.
    pub(crate) fn start_placeholder_key(&self, claim: &Claim) -> Option<Key> {
        self.placeholder_named("starting-", claim)
    }

    fn placeholder_named(&self, prefix: &str, claim: &Claim) -> Option<Key> {
        let each = self.class(&claim.class)?.spec.placeholder.as_ref()?;
        let amounts =
            Vec::from_iter(each.iter().map(|(name, amount)| format!("{name}={amount}"))).join(",");
        let node = claim.home().map_or("", |node| node);
        let suffix = format!(
            "-{}",
            digest(&format!("{} {node} {} {amounts}", claim.meta.uid, claim.units()))
        );
        let name = format!("{}-{}", claim.meta.namespace(), claim.name());
        Some(Key::new(self.rules.own_namespace.as_str(), fitted(prefix, &name, &suffix)))
    }
}
