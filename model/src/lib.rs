//! The ledger and every decision of gpuclaim. Nothing here does I/O, is async or reads a clock.
//!
//! ```text
//! objects → ledger → engine → plan → schedule and policy → plan::booking → Write
//!              ├──→ admit      (the webhook)
//!              ├──→ usage      (the controller stores it, the plugin reads it)
//!              └──→ explain    (the plugin)
//! ```
//!
//! Each process has one [`ledger::Ledger`] of its own. The controller's is owned by its [`Engine`].
//! `docs/architecture.md` says in which file each rule is.

pub mod admit;
pub mod backoff;
mod engine;
pub mod explain;
pub mod extender;
pub mod ledger;
pub mod objects;
mod plan;
mod policy;
mod purpose;
mod quantity;
mod read;
mod rules;
mod schedule;
pub mod sticky;
#[cfg(test)]
mod tests;
pub mod usage;
mod wait;
mod words;
mod write;

pub use engine::{Engine, Step};
pub use purpose::Purpose;
pub use read::{Guard, Read};
pub use rules::{RawResourceNames, RouteTo, Rules, WhenNotReady};
pub use write::{Action, Event, Outcome, Regarding, Waited, Write};
