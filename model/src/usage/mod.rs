//! Stored usage: who held what, and when.
//!
//! ```text
//! ledger → Meter → Holdings → Book → GPUUsage records → report
//!                                            └─→ copy (for the tenant) ─→ report
//! ```
//!
//! A record has the unit-seconds of each day up to one time, and the units that have been held since. So it is
//! written only when those change and at a month's end, and its reader adds the time that has passed.

mod account;
mod book;
pub mod copy;
mod lines;
mod meter;
mod month;
pub mod record;
mod report;
#[cfg(test)]
mod tests;

pub use self::book::{Book, Draft};
pub use self::lines::Item;
pub use self::meter::{Holding, Holdings, Meter, Payer};
pub use self::month::{Month, day_of};
pub use self::report::{Dimension, Period, Report, Row, report};
