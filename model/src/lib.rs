//! The ledger and every decision of gpuclaim. Nothing here does I/O, is async or reads a clock.

pub mod admit;
mod engine;
pub mod explain;
pub mod ledger;
pub mod objects;
mod placement;
mod plan;
mod purpose;
mod quantity;
mod read;
mod rules;
pub mod sticky;
#[cfg(test)]
mod tests;
mod words;
mod write;

pub use engine::{Engine, Step};
pub use purpose::Purpose;
pub use read::{Guard, Read};
pub use rules::{RawResourceNames, Rules, WhenNotReady};
pub use write::{Action, Event, Outcome, Regarding, Waited, Write};
