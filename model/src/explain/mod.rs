//! Read-only questions to the ledger. The answers come from the same placement and planners as the
//! controller's decisions.

mod budgets;
mod claim_sets;
mod discover;
mod discover_dra;
mod drain;
mod keep;
mod map;
mod notes;
mod queue;
mod repack;
mod simulate;
mod slips;
mod survey;
mod usage;
mod why;

pub use self::budgets::{Allowance, BudgetBook, BudgetKind, BudgetView, notice};
pub use self::claim_sets::SetUsage;
pub use self::discover::Proposal;
pub use self::drain::{DrainForecast, Fate, Occupant, Prospect};
pub use self::keep::{Keep, NotKeepable};
pub use self::map::{Stretch, UnitState};
pub use self::queue::{Waiter, published};
pub use self::repack::{Rebooking, RepackForecast};
pub use self::survey::NodeGroup;
pub use self::usage::{ClassUsage, NodeUsage, Units};
pub use self::why::{Asked, BudgetNeed, Cause, Why};
use crate::ledger::Ledger;
use crate::objects::{ConsumerRef, Key, Kind};

impl Ledger {
    pub fn keys(&self, kind: Kind) -> impl Iterator<Item = &Key> {
        self.store.of_kind(kind).map(|object| &object.meta().key)
    }
}

/// As kubectl names it, such as `vm/trainer`.
pub fn reference(consumer: &ConsumerRef) -> String {
    format!("{}/{}", if consumer.kind == Kind::Vmi { "vm" } else { "pod" }, consumer.key.name)
}
