//! What is allowed, however much room there is. Admission, planning and the plugin all ask here.

mod expiry;
mod idle;
mod moves;
mod order;
mod priority;
mod rank;
mod tie;
mod usage;

pub(crate) use self::moves::{Immovable, may_be_repacked, obstacle_to_move};
pub(crate) use self::order::{Order, Unorderable, obstacles_to_order};
pub(crate) use self::priority::{capped, claim_priority, consumer_priority};
pub(crate) use self::rank::{Rank, Tier, rank};
pub(crate) use self::tie::obstacle_to_tie;
pub(crate) use self::usage::{Unusable, User, obstacles_to_use};
