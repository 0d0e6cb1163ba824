//! Each node's units, one claim after another.

use serde::Serialize;

use super::NodeUsage;
use crate::ledger::{Ledger, Link};
use crate::objects::{Claim, Key, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum UnitState {
    InUse,
    Lent,
    Idle,
    /// Free, and saved up for one order.
    Earmarked,
    Free,
    Lost,
    Closed,
}

/// Units of one node that are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch<'a> {
    pub state: UnitState,
    /// Zero only for an earmark on a node that has no free unit yet.
    pub units: u64,
    /// `None` for units that are nobody's, or in use with no claim of this class.
    pub claim: Option<&'a Key>,
}

impl Ledger {
    /// A lent unit is shown with its lender.
    pub fn stretches(&self, class: &Name, usage: &NodeUsage) -> Vec<Stretch<'_>> {
        let claims = |link: fn(Name) -> Link| {
            self.store.linked::<Claim>(link(usage.node.clone())).filter(|it| it.class == *class)
        };
        // What no claim of the class accounts for.
        let mut rest = usage.units;
        let mut all = Vec::new();
        let mut add = |state, left: &mut u64, most: u64, claim| {
            let units = most.min(*left);
            *left -= units;
            all.extend((units > 0).then_some(Stretch { state, units, claim }));
        };
        for claim in claims(Link::HeldOn) {
            let (key, status, lent) =
                (Some(&claim.meta.key), &claim.status, claim.status.lent.unwrap_or(0));
            if status.attached.is_some() {
                add(UnitState::InUse, &mut rest.in_use, status.own_units(), key);
            } else {
                add(UnitState::Lent, &mut rest.lent, lent, key);
                add(UnitState::Idle, &mut rest.idle, status.own_units().saturating_sub(lent), key);
            }
        }
        for claim in claims(Link::LostOn) {
            add(UnitState::Lost, &mut rest.lost, claim.units(), Some(&claim.meta.key));
        }
        let earmark = claims(Link::EarmarksNode).next().map(|claim| Stretch {
            state: UnitState::Earmarked,
            units: std::mem::take(&mut rest.free),
            claim: Some(&claim.meta.key),
        });
        for (state, mut units) in [
            (UnitState::InUse, rest.in_use),
            (UnitState::Lent, rest.lent),
            (UnitState::Idle, rest.idle),
            (UnitState::Free, rest.free),
            (UnitState::Lost, rest.lost),
            (UnitState::Closed, rest.closed),
        ] {
            add(state, &mut units, u64::MAX, None);
        }
        all.extend(earmark);
        all.sort_by_key(|it| it.state);
        all
    }
}
