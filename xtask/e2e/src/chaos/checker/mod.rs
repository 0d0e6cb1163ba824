//! Judges the promises from the API's objects alone. It shares no code with the product.

mod changes;
mod facts;
mod history;
mod rest;
mod safety;
#[cfg(test)]
mod tests;

pub use self::changes::EXPECTED;
pub use self::facts::{Limit, Site, State};
pub use self::history::Recorder;
pub use self::rest::unsettled;
pub use self::safety::{Testimony, Verdict, judge};
