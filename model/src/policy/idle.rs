//! What an idle claim does with its units: keep them, with a placeholder or without, or lend them.

use gpuclaim_api::WhenIdle;

use crate::ledger::Ledger;
use crate::objects::{Claim, Class, PODS, Resources};

impl Claim {
    pub fn lends(&self, class: &Class) -> bool {
        !self.is_template
            && !self.is_of_gang()
            && self.when_idle.map_or(class.spec.lends_by_default, |it| it == WhenIdle::Lend)
    }

    /// What its placeholder asks for beside so many units. `None` if it has no placeholder while idle.
    pub(crate) fn placeholder_load(&self, class: &Class, units: u64) -> Option<Resources> {
        let has_one = !self.is_template && !self.is_of_gang() && !self.lends(class);
        let mut load = class.spec.placeholder.as_ref().filter(|_| has_one)?.times(units);
        load.add(&PODS, 1);
        Some(load)
    }
}

impl Ledger {
    /// Whether other pods may have its units while it is idle, so that a start begins with a hand-over.
    pub(crate) fn is_shared_when_idle(&self, claim: &Claim) -> bool {
        self.class(&claim.class).is_some_and(|class| {
            claim.lends(class)
                || claim.status.lent.is_some()
                || claim.placeholder_load(class, 0).is_some()
        })
    }
}
