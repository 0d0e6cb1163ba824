//! Claims and pods to which writes fail. Nobody else's order is made to depend on a write to one of them.

use jiff::Timestamp;

use super::{Fact, Ledger, Touched};
use crate::objects::{Claim, Key, Kind, Name};

impl Ledger {
    /// Why writes to the claim fail, in a whole sentence.
    pub(crate) fn write_failure(&self, claim: &Key) -> Option<&Name> {
        self.write_failure_of(Kind::Claim, claim)
    }

    /// The same for a claim, a claim set, a ResourceClaim or a placeholder.
    pub(crate) fn write_failure_of(&self, kind: Kind, key: &Key) -> Option<&Name> {
        self.note(Fact::Unwritable(kind, key));
        self.unwritable.get(&(kind, key.clone()))
    }

    pub(crate) fn has_unwritable_claim(&self, namespace: &Name) -> bool {
        let first = self.unwritable.range((Kind::Claim, Key::new(namespace.clone(), ""))..).next();
        first.is_some_and(|((kind, key), _)| *kind == Kind::Claim && key.namespace == *namespace)
    }

    /// Where pods cannot be woken, no room is made or kept for them: they would never take it.
    pub(crate) fn can_wake_pods(&self, namespace: &Name) -> bool {
        self.note(Fact::Unwakeable(namespace));
        !self.unwakeable.contains(namespace)
    }

    pub(crate) fn note_can_wake_pods(&mut self, namespace: Name, can_wake: bool) -> Touched {
        let mut touched = Touched::default();
        let could_wake = !self.unwakeable.remove(&namespace);
        if can_wake != could_wake {
            touched.announce(Fact::Unwakeable(&namespace));
        }
        self.unwakeable.extend((!can_wake).then_some(namespace));
        touched
    }

    pub(crate) fn note_unwritable(
        &mut self,
        target: &(Kind, Key),
        why: Option<Name>,
        now: Timestamp,
    ) -> Touched {
        let (kind, key) = target;
        if self.unwritable.get(target) == why.as_ref() {
            return Touched::default();
        }
        self.unwritable.remove(target);
        self.unwritable.extend(why.map(|why| (target.clone(), why)));
        self.touched.announce(Fact::Unwritable(*kind, key));
        self.touched.nodes.extend(self.get(key).and_then(Claim::earmark).cloned());
        self.touched.may_repack = true;
        let resource_claim = self.store.object(*kind, key).filter(|_| *kind == Kind::ResourceClaim);
        self.stale_nodes.extend(resource_claim.map(|it| self.device_nodes(it)).unwrap_or_default());
        self.catch_up(now)
    }
}
