//! The local cluster: Kubernetes' real control plane and our services, as processes on loopback.
//!
//! Every process is a child of the [`keeper`] and dies with it. The commands and the keeper talk
//! through files in the cluster's [`Folder`].

mod balancer;
mod chart;
mod checkout;
mod control;
mod control_plane;
mod credentials;
mod folder;
pub mod installed;
pub mod keeper;
mod member;
mod ports;
mod process;
mod services;
pub mod switch;
mod up;
mod wait;

pub use self::control::{down, start, stop};
pub use self::folder::Folder;
pub use self::up::{BINARIES_VARIABLE, UpOptions, up};

pub const NAMESPACE: &str = "gpuclaim-system";
pub const RELEASE: &str = "gpuclaim";
const REPLICAS: [u16; 2] = [0, 1];
/// The name of the process that starts and ends all others.
const KEEPER: &str = "keeper";
