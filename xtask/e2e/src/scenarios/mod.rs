//! The scenarios. Those of a setup start in the order of this list, so the slow ones come first.

mod helm;
mod roles;
mod simulator;

use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    [simulator::scenarios(), roles::scenarios(), helm::scenarios()].into_iter().flatten().collect()
}
