//! The ledger and every decision of gpuclaim. Nothing here does I/O, is async or reads a clock.

pub mod ledger;
pub mod objects;
mod quantity;
mod rules;
pub mod sticky;

pub use rules::{RawResourceNames, Rules, WhenNotReady};
