//! The custom resources of gpuclaim, GPU reservations for Kubernetes, with their well-known names and
//! the claims annotation.
//!
//! The crate brings no client and picks no Kubernetes version: enable a version feature of
//! `k8s-openapi` in your binary. Later releases may add fields, so end struct literals with
//! `..Default::default()`.
//!
//! ```
//! use gpuclaim_api::{GPUClaim, GPUClaimSpec};
//!
//! let spec = GPUClaimSpec { class_name: "h100".into(), count: 2, ..Default::default() };
//! let claim = GPUClaim::new("train", spec);
//! assert!(!claim.phase().is_held());
//! ```

#![warn(missing_docs)]
#![allow(clippy::duplicated_attributes, reason = "printer columns repeat their type")]

pub mod annotation;
mod budget;
mod claim;
mod claim_set;
mod class;
pub mod conditions;
mod dra;
mod duration;
mod formats;
mod idle;
mod last_use;
pub mod names;
mod node;
pub mod persistent_pod_state;
mod queue;
mod usage;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube_core::CustomResourceExt;

pub use budget::{GPUBudget, GPUBudgetSpec, GPUBudgetStatus};
pub use claim::{
    AttachedTo, ClaimFor, ClaimPhase, GPUClaim, GPUClaimSpec, GPUClaimStatus, RejectedNode,
};
pub use claim_set::{
    Booking, GPUClaimSet, GPUClaimSetSpec, GPUClaimSetStatus, GPUClaimTemplate, Placement,
};
pub use class::{
    ClassSource, DevicePluginSource, FeatureState, GPUClass, GPUClassSpec, GPUClassStatus, Mode,
    OnCordon, TaintEffect, Toleration, TolerationOperator, VirtualGPUDisplay, VirtualGPUOptions,
};
pub use dra::{DraSource, HeldDevice, ReservedDevice};
pub use duration::{DurationError, parse_duration};
pub use idle::{OnExpiry, Placeholder, WhenIdle};
pub use last_use::LastUse;
pub use node::{Device, DeviceFunction, DeviceUser, GPUNode, GPUNodeSpec, GPUNodeStatus};
pub use queue::{Queue, QueueEntry};
pub use usage::{GPUUsage, GPUUsageSpec, UsageAmounts, UsageBudget, UsageLine, UsageLineError};

/// The definitions of all kinds in [`names::GROUP`].
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        GPUClass::crd(),
        GPUClaim::crd(),
        GPUNode::crd(),
        GPUBudget::crd(),
        GPUClaimSet::crd(),
        GPUUsage::crd(),
    ]
}
