//! The scenarios. Those of a setup start in the order of this list, so the slow ones come first.

mod simulator;

use crate::harness::Scenario;

pub fn all() -> Vec<Scenario> {
    [simulator::scenarios()].into_iter().flatten().collect()
}
