//! Sticky placement: the rules of `PersistentPodState`.
//!
//! The controller records where a workload's pods run, and the webhook sends their successors back.
//! This module knows nothing of GPUs; the ledger sees only the selectors that it leaves on pods.

mod generate;
mod inject;
mod labels;
mod member;
mod record;
mod stranded;
mod target;
#[cfg(test)]
mod testing;
mod validate;
mod workload;

pub use generate::{Generation, generate};
pub use inject::inject;
pub use labels::{Labels, is_object_name};
pub use member::{Member, Place, Stage};
pub use record::{missing_label, record};
pub use stranded::{DeadEnd, StrandedPod, dead_ends, stranded_pods};
pub use target::{Target, WorkloadKind, WorkloadKinds};
pub use validate::validate;
pub use workload::Workload;
