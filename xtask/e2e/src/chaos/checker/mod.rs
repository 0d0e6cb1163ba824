//! Judges the promises from the API's objects alone. It shares no code with the product.

mod abandoned;
mod cards;
mod changes;
pub mod devices;
mod facts;
mod history;
mod loans;
mod owners;
mod replay;
mod rest;
mod safety;
mod sets;
mod takeovers;
#[cfg(test)]
mod tests;
pub mod usage;

pub use self::cards::{LONGEST_LAG_SECONDS, misreported};
pub use self::changes::EXPECTED;
pub use self::facts::{Limit, Site, State, labels};
pub use self::history::Recorder;
pub use self::replay::{EXPECTED_OF_IDLE_CLAIMS, EXPECTED_TRIALS, Testimony, Verdict, judge};
pub use self::rest::unsettled;
